"""How the networks that are not timm's backbones are made: those that the user has given, and torchvision's.

A run stores only a network's name. The code behind it always comes from the user, in the present process.
"""

import copy
import functools
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tutee.nets.backbones.own_network import OwnNetwork, Traits
from tutee.system.errors import InputError, NetworkNeeded, first_line, unknown

OWN = "own/"
TORCHVISION = "torchvision/"

# The `features` of these families is the whole network before its pooling, so it gives a map.
_WITH_FEATURE_MAP = ("mobilenet", "efficientnet", "convnext", "squeezenet", "vgg", "alexnet")
_CLASSIFIERS = ("fc", "classifier", "head", "heads")
_PLAIN_VALUES = (bool, int, float, str, type(None))


class Maker:
    """Builds one network again and again. Messages call it `title`."""

    def __init__(self, title: str, build: Callable[[], nn.Module]) -> None:
        self.title = title
        self._build = build
        self.is_in_use = False
        """Whether the present verb has built it."""

    def network(self) -> nn.Module:
        self.is_in_use = True
        try:
            network = self._build()
        except Exception as error:  # The user's code may fail in any way.
            raise InputError(f"{self.title} cannot be built: {type(error).__name__}: {first_line(error)}") from None
        if not isinstance(network, nn.Module):
            raise InputError(f"{self.title} must return an nn.Module, and returns a {type(network).__name__}")
        return network.cpu().float()

    @functools.cached_property
    def traits(self) -> Traits:
        with torch.random.fork_rng(devices=[]):
            return Traits.of(self.network(), self.title)

    def backbone(self, args: Mapping[str, Any]) -> OwnNetwork:
        return OwnNetwork(self.network(), self.title, self.traits, args)

    def unused_state(self) -> dict[str, Tensor]:
        """Return the tensors that the network's `load_state_dict` asks for, beyond those of the backbone."""
        return {}

    def building_lines(self, loading: str) -> list[str]:
        """Return Python code that makes `model`. `loading` is the line that loads its weights."""
        return [f"model = ...  # your own {self.title}", loading]


class TorchvisionMaker(Maker):
    """One of torchvision's classifiers, without its last layers. Zeros stand in for those in the weights' file."""

    def __init__(self, name: str) -> None:
        super().__init__(TORCHVISION + name, self._without_classifier)
        self._name = name

    def whole(self) -> nn.Module:
        from torchvision.models import get_model

        return get_model(self._name)

    @functools.cached_property
    def _shapes(self) -> dict[str, Tensor]:
        with torch.random.fork_rng(devices=[]):
            return {key: torch.empty_like(tensor, device="meta") for key, tensor in self.whole().state_dict().items()}

    @property
    def _classifier(self) -> str:
        return next(name for name in _CLASSIFIERS if any(key.startswith(f"{name}.") for key in self._shapes))

    def _without_classifier(self) -> nn.Module:
        model: Any = self.whole()
        if self._name.startswith(_WITH_FEATURE_MAP):
            return nn.Sequential(OrderedDict(features=model.features))
        setattr(model, self._classifier, nn.Identity())
        return model

    def unused_state(self) -> dict[str, Tensor]:
        unused = (key for key in self._shapes if key.startswith(f"{self._classifier}."))
        return {key: torch.zeros_like(self._shapes[key], device="cpu") for key in unused}

    def building_lines(self, loading: str) -> list[str]:
        cutting = f"model.{self._classifier} = torch.nn.Identity()"
        if self._name.startswith(_WITH_FEATURE_MAP):
            cutting = "model = model.features"
        return ["import torchvision", f"model = torchvision.models.{self._name}()", loading, cutting]


GIVEN: dict[str, Maker] = {}
"""The networks that the user has given in this process, by name."""


def copying(network: nn.Module) -> Maker:
    """Return a maker of copies of the network as it is now. The user's own object is never changed."""
    title = type(network).__name__
    template = Maker(title, functools.partial(copy.deepcopy, network)).network()
    return Maker(title, functools.partial(copy.deepcopy, template))


def register(maker: Maker) -> str:
    """Make a network known, and return its name. That has a digest of its shapes, and then one of its other traits."""
    with torch.random.fork_rng(devices=[]):
        network = maker.network()
    _ = maker.traits  # What cannot be a backbone is refused here.
    shapes = [(key, tuple(tensor.shape)) for key, tensor in network.state_dict().items()]
    name = f"{OWN}{type(network).__name__}-{_digest(shapes)}-{_digest(list(map(_description, network.modules())))}"
    GIVEN[name] = maker
    return name


def _description(module: nn.Module) -> object:
    """Return what tells a layer from another with the same shapes, in a form that is the same in every process."""
    options = {key: value for key, value in vars(module).items() if not key.startswith("_") and key != "training"}
    description: list[object] = [type(module).__name__, {key: _plain(value) for key, value in options.items()}]
    code = getattr(module.forward, "__code__", None)
    if code and not type(module).__module__.startswith("torch."):
        description += [code.co_names, _plain(code.co_consts)]
    return description


def _plain(value: object) -> object:
    """Return a value without anything that holds an address."""
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return list(map(_plain, value.items()))
    return value if isinstance(value, _PLAIN_VALUES) else getattr(value, "__name__", None)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:6]


def is_own(name: str) -> bool:
    return name.startswith((OWN, TORCHVISION))


def maker_of(name: str) -> Maker:
    """Return the maker of a name that `is_own`.

    A network with the same shapes will do, since it may have been renamed or tidied. Whoever reads stored weights into
    it checks that it still gives the same features.
    """
    if name.startswith(TORCHVISION):
        return _torchvision_maker(name.removeprefix(TORCHVISION))
    if name in GIVEN:
        return GIVEN[name]
    title, _, shapes = name.removeprefix(OWN).rpartition("-")[0].rpartition("-")
    for other, maker in reversed(GIVEN.items()):
        if other.split("-")[-2] == shapes:
            return maker
    raise NetworkNeeded(
        f"the backbone is your own {title}, and tutee runs no code that a file names; give a network with the same "
        "layers again, as --backbone package.module:function, as MODEL@package.module:function, or as backbone="
    )


@functools.cache
def _torchvision_maker(name: str) -> Maker:
    import torchvision.models

    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        raise unknown("torchvision model", name, known)
    return TorchvisionMaker(name)
