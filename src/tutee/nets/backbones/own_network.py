"""A user's own network behind the interface of a timm model. Trial passes find out what it takes and gives."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tutee.config.presets import IMAGENET_DATA
from tutee.nets.layers.channels_last import guard_fragile_convolutions
from tutee.nets.layers.norms import evaluating
from tutee.nets.layers.opaque import Opaque
from tutee.system.errors import InputError, first_line

PREFIX = "network."
"""What the wrapper puts before the names of the network's own tensors."""

_USUAL_SIDE = 224
_TRIED_SIDES = (64, _USUAL_SIDE, 32, 28, 96, 128, 256, *range(8, 256, 4), 299, 320, 384, 448, 512)


class Traits(NamedTuple):
    """What holds for a network whatever its weights are."""

    channels: int
    side: int
    """That of an input which it takes."""
    takes_any_size: bool
    takes_channels_last: bool
    """Whether images may reach it in the layout in which convolutions are quickest. `Tensor.view` often forbids it."""
    unused: frozenset[str]
    """The parameters that its output does not depend on."""
    aliases: dict[str, str]
    """For each further name of a tensor, its first one. A run keeps every tensor once."""

    def with_aliases(self, state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
        return {prefix + alias: state[prefix + first] for alias, first in self.aliases.items()} | dict(state)

    @classmethod
    def of(cls, network: nn.Module, name: str) -> "Traits":
        """Try the network, which this uses up."""
        if any(isinstance(module, torch.jit.ScriptModule) for module in network.modules()):
            raise InputError(f"{name} is TorchScript; give the nn.Module that it was made from")
        if any(isinstance(weight, nn.UninitializedParameter) for weight in network.parameters()):
            raise InputError(f"{name} has lazy layers; call it once on a batch of images, to give them their shapes")
        if not any(True for _ in network.parameters()):
            raise InputError(f"{name} has no weights")
        first = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)
        channel_counts = (first.in_channels, 3, 1) if first else (3, 1)
        stated_side = (getattr(network, "pretrained_cfg", None) or {}).get("input_size", ())[-1:]
        images, output = _first_that_works(network.eval(), name, _trial_images(channel_counts, stated_side))

        channels, side = images.shape[1:3]
        larger = _output_or_none(network, torch.zeros(2, channels, side + 32, side + 32))
        in_other_layout = _output_or_none(network, images.contiguous(memory_format=torch.channels_last))
        return cls(
            channels=channels,
            side=side,
            takes_any_size=larger is not None and larger.shape[1] == output.shape[1],
            takes_channels_last=in_other_layout is not None,
            unused=_unused_parameters(network, images),
            aliases=_aliases(network),
        )


def _trial_images(channel_counts: tuple[int, ...], first_sides: Sequence[int]) -> Iterator[Tensor]:
    for channels in dict.fromkeys(channel_counts):
        for side in (*first_sides, *_TRIED_SIDES):
            yield torch.zeros(2, channels, side, side)


@torch.no_grad()
def _first_that_works(network: nn.Module, name: str, trials: Iterator[Tensor]) -> tuple[Tensor, Tensor]:
    failures = []
    for images in trials:
        try:
            output = network(images)
        except Exception as error:  # The user's code may refuse an input in any way.
            failures.append(first_line(error))
            continue
        if not isinstance(output, Tensor) or (output.ndim in (2, 4) and len(output) == len(images)):
            return images, _checked(output, name)
        failures.append(_wrong_output(output))
    raise InputError(f"{name} does not work on a batch of square images of any usual size ({failures[0]})")


@torch.no_grad()
def _output_or_none(network: nn.Module, images: Tensor) -> Tensor | None:
    try:
        output = network(images)
    except Exception:
        return None
    return output if len(output) == len(images) else None


def _wrong_output(output: object) -> str:
    kind = f"the shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
    return f"it gives {kind}, where (images, features) or (images, channels, height, width) is needed"


def _checked(output: object, name: str) -> Tensor:
    if not isinstance(output, Tensor) or output.ndim not in (2, 4):
        raise InputError(f"{name} cannot be a backbone: {_wrong_output(output)}")
    return output


def _unused_parameters(network: nn.Module, images: Tensor) -> frozenset[str]:
    weights = dict(network.requires_grad_().named_parameters())
    with torch.enable_grad():
        output = network.train()(images)
        if not (isinstance(output, Tensor) and output.requires_grad):  # It is of use only as it is.
            return frozenset()
        gradients = torch.autograd.grad(output.sum(), list(weights.values()), allow_unused=True)
    return frozenset(name for name, gradient in zip(weights, gradients, strict=True) if gradient is None)


def _aliases(network: nn.Module) -> dict[str, str]:
    first_names: dict[int, str] = {}
    names = {name: first_names.setdefault(id(x), name) for name, x in network.state_dict(keep_vars=True).items()}
    return {name: first for name, first in names.items() if name != first}


def _fill_in_aliases(model: "OwnNetwork", state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    state |= model.traits.with_aliases(state, prefix + PREFIX)


class OwnNetwork(Opaque):
    """Gives the network's vector, or the mean of its feature map. `network` is the user's module."""

    def __init__(self, network: nn.Module, name: str, traits: Traits, args: Mapping[str, Any]) -> None:
        super().__init__()
        self.network = network.train()
        self.title = name
        self.traits = traits
        if traits.takes_any_size:
            self.dynamic_img_size = True
        if not any(weight.requires_grad for weight in network.parameters()):  # It was frozen for inference.
            network.requires_grad_()
        self.register_load_state_dict_pre_hook(_fill_in_aliases)  # type: ignore[no-untyped-call]
        for weight_name in traits.unused:  # DDP would wait for their gradients.
            network.get_parameter(weight_name).requires_grad_(False)
        guard_fragile_convolutions(network)

        self.pretrained_cfg = _input_config(network, traits)
        output = self._trial(args.get("in_chans", traits.channels), args.get("img_size", (traits.side, traits.side)))
        self.num_features = output.shape[1]
        self.gives_map = output.ndim == 4

    def forward_features(self, images: Tensor) -> Tensor:
        layout = torch.preserve_format if self.traits.takes_channels_last else torch.contiguous_format
        output = self.network(images.clone(memory_format=layout))  # It may change its input in place.
        if isinstance(output, Tensor) and output.ndim == 1:  # `squeeze` has taken a batch of one away too.
            output = output[None]
        return _checked(output, self.title)

    def forward_head(self, features: Tensor) -> Tensor:
        return features.mean((2, 3)) if features.ndim == 4 else features

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))

    def forget_weights(self) -> None:
        """Give torch's layers new random weights. A parameter outside those keeps its values."""
        for layer in self.network.modules():
            for name in ("reset_parameters", "_reset_parameters"):
                if hasattr(layer, name):
                    getattr(layer, name)()

    @torch.no_grad()
    def _trial(self, channels: int, size: tuple[int, int]) -> Tensor:
        traits = self.traits
        try:
            with evaluating(self), torch.random.fork_rng(devices=[]):
                output = self.forward_features(torch.zeros(2, channels, *size))
            if len(output) != 2:
                raise ValueError(_wrong_output(output))
        except Exception as error:
            raise InputError(
                f"{self.title} cannot take {channels} channels of {size[0]}x{size[1]} pixels ({first_line(error)}); "
                f"it takes {traits.channels} channels with --image-size {traits.side}"
            ) from None
        return output


def _input_config(network: nn.Module, traits: Traits) -> dict[str, Any]:
    """Return timm's description of the input. What the network does not state in that form is assumed."""
    side = _USUAL_SIDE if traits.takes_any_size else traits.side
    is_colour = traits.channels == 3
    config = {
        "input_size": (traits.channels, side, side),
        "mean": IMAGENET_DATA["mean"] if is_colour else (0.5,) * traits.channels,
        "std": IMAGENET_DATA["std"] if is_colour else (0.5,) * traits.channels,
        "crop_pct": 1.0,
        "crop_mode": "squash",
        "interpolation": "bicubic",
    }
    stated = getattr(network, "pretrained_cfg", None) or {}
    config |= {key: stated[key] for key in config if key in stated}
    return config | {"fixed_input_size": not traits.takes_any_size}
