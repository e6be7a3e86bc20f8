"""A backbone as it is rebuilt: an architecture's name and JSON arguments."""

import contextlib
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import timm
import torch
from torch import Tensor

from tutee.config.limits import MOST_BLOCKS
from tutee.nets.backbones import own_makers
from tutee.nets.backbones.own_makers import Maker
from tutee.nets.backbones.own_network import PREFIX
from tutee.nets.layers.channels_last import guard_fragile_convolutions
from tutee.system.errors import InputError, first_line, unknown

_MINI_RESNET = {
    "layers": [0, 1, 1, 0],
    "channels": [32, 128, 256, 256],
    "stem_type": "deep",
    "stem_width": 16,
    "down_kernel_size": 3,
    "block_reduce_first": 32,
}

_MIT_DEPTHS = [[2, 2, 2, 2], [2, 2, 2, 2], [3, 4, 6, 3], [3, 4, 18, 3], [3, 8, 27, 3], [3, 6, 40, 3]]

AS_INIT = "as-init"
"""The name of a backbone that only its starting weights describe."""

_INPUT_ARGS = ("img_size", "dynamic_img_size", "strict_img_size", "in_chans")
_TIMM_INTERFACE = ("forward_features", "forward_head", "num_features", "pretrained_cfg")

# Backbones that timm can build but has no name for.
ALIASES: dict[str, tuple[str, dict[str, Any]]] = {
    "resnet_mini": ("resnet18", _MINI_RESNET),
    "vit_mini": ("vit_tiny_patch16_224", {"patch_size": 4, "embed_dim": 128, "depth": 4, "num_heads": 4}),
    "vit_mini_patch8": ("vit_tiny_patch16_224", {"patch_size": 8, "embed_dim": 128, "depth": 4, "num_heads": 4}),
    "vit_mini_stem": (
        "vit_tiny_r_s16_p8_224",
        {"patch_size": 2, "embed_dim": 128, "depth": 2, "num_heads": 4, "global_pool": "avg"},
    ),
    "vit_large_patch14_swiglu": (
        "vit_giant_patch14_dinov2",
        {"embed_dim": 1024, "depth": 24, "num_heads": 16, "mlp_ratio": 2 * 2736 / 1024},
    ),
    **{
        f"mit_b{n}": (f"pvt_v2_b{n}", {"depths": depths, "mlp_ratios": [4] * 4}) for n, depths in enumerate(_MIT_DEPTHS)
    },
}


@dataclass(frozen=True)
class Architecture:
    """What `timm.create_model` needs to build a backbone again, or the name of a user's own network."""

    name: str
    args: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def named(cls, name: str) -> "Architecture":
        if name in ALIASES:
            return cls(*ALIASES[name])
        if own_makers.is_own(name):
            own_makers.maker_of(name)  # This refuses a network that is not at hand.
            return cls(name)
        architecture, _, tag = name.removeprefix("timm/").partition(".")
        if "/" in architecture:
            raise InputError(f"'{name}' is not an architecture; start from trained weights with --init")
        if not timm.is_model(architecture):
            raise unknown("backbone", name, [*ALIASES, *timm.list_models()])
        if tag:
            raise InputError(f"'{name}' names weights; start from them with --init, or give --backbone {architecture}")
        return cls(architecture)

    def with_args(self, args: Mapping[str, Any]) -> "Architecture":
        try:
            merged = json.loads(json.dumps({**self.args, **args}))
        except (TypeError, ValueError):
            raise InputError(f"backbone.args may hold only numbers, text and lists, not {args!r:.80}") from None
        if (others := merged.keys() - set(_INPUT_ARGS)) and self.own_maker:
            raise InputError(f"backbone.args.{min(others)} is for timm's models, and not for {self.own_maker.title}")
        for name in merged.keys() & {"depth", "depths", "layers"}:
            counts = merged[name] if isinstance(merged[name], list) else [merged[name]]
            if sum(count for count in counts if isinstance(count, int)) > MOST_BLOCKS:
                raise InputError(f"backbone.args.{name} is over the limit of {MOST_BLOCKS:,} blocks")
        return Architecture(self.name, merged)

    def create(self, **training_args: Any) -> Any:
        """The model without a classifier. `training_args` do not change its weights' shapes."""
        if self.own_maker:
            return self.own_maker.backbone(self.args)
        return self._create_by_timm(training_args)

    @property
    def own_maker(self) -> Maker | None:
        """What builds the network, unless it is a backbone with timm's whole interface."""
        if own_makers.is_own(self.name):
            return own_makers.maker_of(self.name)
        return _registered_by_user(self.name)

    def stored_state(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return a model's tensors as a file has them. Those of an own network are under that network's own names."""
        if not self.own_maker:
            return dict(state)
        state = self.own_maker.traits.with_aliases(state, PREFIX)
        return {key.removeprefix(PREFIX): tensor for key, tensor in state.items()} | self.own_maker.unused_state()

    def held_state(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Invert `stored_state`."""
        if not self.own_maker:
            return dict(stored)
        unused = self.own_maker.unused_state()
        return {PREFIX + key: tensor for key, tensor in stored.items() if key not in unused}

    def _create_by_timm(self, training_args: Mapping[str, Any]) -> Any:
        try:
            model = timm.create_model(self.name, **{**training_args, **self.args, "num_classes": 0})
        except Exception as error:  # timm checks few arguments, so a bad one can fail in any way.
            raise InputError(f"timm cannot build {self.name} with {dict(self.args)}: {first_line(error)}") from None

        if not hasattr(model, "forward_features"):
            raise InputError(f"{self.name} with {dict(self.args)} is not a whole backbone; leave out features_only")
        guard_fragile_convolutions(model)
        return model

    @property
    def label(self) -> str | None:
        """The name that `named` would rebuild it from, if there is one."""
        shape = {key: value for key, value in self.args.items() if key not in _INPUT_ARGS}
        for alias, known in ALIASES.items():
            if known == (self.name, shape):
                return alias
        return None if shape else self.name

    @functools.cached_property
    def meta_model(self) -> Any:
        """The model without storage where that is possible, to ask about its shapes."""
        if not self.own_maker:
            with contextlib.suppress(InputError), torch.device("meta"):  # A few constructors read values back.
                return self.create()
        with torch.random.fork_rng(devices=[]):
            return self.create()

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self.name, "args": self.args}


def _registered_by_user(name: str) -> Maker | None:
    if not timm.is_model(name):
        return None
    function = timm.model_entrypoint(name)
    return None if function.__module__.startswith("timm.") else _maker_of_registered(name, function)


@functools.cache
def _maker_of_registered(name: str, function: object) -> Maker | None:
    """Return the maker of a network that the user has registered with timm, unless it has timm's whole interface."""
    maker = Maker(name, functools.partial(timm.create_model, name))
    with torch.random.fork_rng(devices=[]):
        network = maker.network()
    return None if all(hasattr(network, attribute) for attribute in _TIMM_INTERFACE) else maker
