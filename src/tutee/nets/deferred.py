"""Building networks without holding their large weights, which are made later, one stage at a time.

The meta device would lose what a model's own code does to initialise it. Here each large weight is a stand-in, a single
zero spread over its shape, and what is done to it is written down with the state of the random generator. Replaying
that gives the bits of an ordinary build. A use that is not understood makes the weight at once, at a cost in memory.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

LEAST_ELEMENTS = 2**14
_RANDOM = {"uniform_", "normal_", "kaiming_uniform_"}
_OVERWRITING = {*_RANDOM, "zero_", "fill_", "constant_", "copy_"}
_ADJUSTING = {"erfinv_", "mul_", "div_", "add_", "clamp_"}
_SAME_ELEMENTS = {"detach", "view"}
_DESCRIBING = {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "device", "layout", "grad", "grad_fn"}
_DESCRIBING |= {"requires_grad", "requires_grad_", "is_meta", "is_cpu", "is_leaf", "is_floating_point", "__hash__"}


class _Write(NamedTuple):
    """One change in place, to the weight seen in some shape."""

    apply: Callable[[Tensor], Any]
    shape: torch.Size
    generator: Tensor


@dataclass
class _Recipe:
    """How to make one weight."""

    zero: Tensor
    elements: int
    writes: list[_Write] = field(default_factory=list)
    made: Tensor | None = None

    @torch.no_grad()
    def make(self) -> Tensor:
        if self.made is not None:
            return self.made
        values = self.zero.new_empty(self.elements)
        with torch.random.fork_rng(devices=[]):
            for write in self.writes:
                torch.set_rng_state(write.generator)
                write.apply(values.view(write.shape))
        return values


class _Recorder(TorchFunctionMode):
    """Intercepts the torch calls of a build, and records those on stand-ins, which it knows by their address."""

    def __init__(self) -> None:
        super().__init__()
        self.recipes: dict[int, _Recipe] = {}
        self._scratch = torch.empty(0, dtype=torch.uint8)  # One for all, since glibc seldom reuses an aligned block.

    def stand_in(self, like: Tensor, writes: Iterable[_Write] = ()) -> Tensor:
        spread = torch.zeros(1, dtype=like.dtype).expand(like.shape)
        self.recipes[spread.data_ptr()] = _Recipe(spread[(0,) * like.ndim], like.numel(), list(writes))
        return spread

    def recipe_of(self, value: Any) -> _Recipe | None:
        dense = isinstance(value, Tensor) and value.layout == torch.strided
        return self.recipes.get(value.data_ptr()) if dense else None

    def _real(self, value: Any) -> Any:
        """Return an argument with each stand-in replaced by its weight, which is made now."""
        if type(value) in (list, tuple):
            return type(value)(map(self._real, value))
        recipe = self.recipe_of(value)
        if recipe is None:
            return value
        recipe.made = recipe.make()
        return recipe.made.view(value.shape)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = dict(kwargs or {})
        name = _operation_name(func)
        if name == "data":
            return func(*args, **named)
        if args:
            target, *rest = args
        else:  # `nn.init` passes its tensor by name.
            target = named.pop("tensor", None)
            rest = []
        recipe = self.recipe_of(target)
        if recipe and name in _DESCRIBING | _SAME_ELEMENTS:
            return func(*args, **(kwargs or {}))
        if recipe and recipe.made is None:
            if name == "clone" and named == {"memory_format": torch.preserve_format}:  # As deepcopy does it.
                return self.stand_in(target, recipe.writes)
            if self._can_replay(name, rest, named):
                write = _Write(lambda x: func(x, *rest, **named), target.shape, torch.get_rng_state())
                self._record(recipe, name, write, target)
                return target
        return func(*map(self._real, args), **{key: self._real(value) for key, value in (kwargs or {}).items()})

    def _can_replay(self, name: str, rest: list[Any], named: dict[str, Any]) -> bool:
        """Whether an operation with these further arguments is a change in place that can be repeated later."""
        if name not in _OVERWRITING | _ADJUSTING:
            return False
        if name == "copy_" and not (self.recipe_of(rest[0]) or rest[0].requires_grad):
            return True
        return not any(isinstance(value, Tensor | torch.Generator) for value in (*rest, *named.values()))

    def _record(self, recipe: _Recipe, name: str, write: _Write, target: Tensor) -> None:
        if name in _OVERWRITING:
            recipe.writes = [write]
        else:
            recipe.writes = [*recipe.writes, write]
        if name in _RANDOM:  # Later draws must find the generator where this one leaves it.
            write.apply(self._scratch.resize_(target.nbytes).view(target.dtype).view(target.shape))


def _operation_name(func: Any) -> str:
    """Return the name of a torch function, or of the attribute that it reads or sets."""
    if func.__name__ in ("__get__", "__set__"):
        return func.__self__.__name__
    return func.__name__


@contextlib.contextmanager
def deferring_weights(networks: Callable[[], Iterable[nn.Module]]) -> Iterator[None]:
    """Wrap the building of networks, so that their large weights read as zero until `make_weights` is called.

    `networks` is called after the build, and returns the networks that were built.
    """
    recorder = _Recorder()
    builder = threading.get_ident()

    def replace(module: nn.Module, name: str, weight: nn.Parameter | None) -> None:
        empty = isinstance(module, nn.Linear | nn.Conv2d) and name == "weight" and not hasattr(module, name)
        large = empty and weight is not None and weight.is_cpu and weight.numel() >= LEAST_ELEMENTS
        if large and weight is not None and threading.get_ident() == builder:
            weight.data = recorder.stand_in(weight)

    with register_module_parameter_registration_hook(replace), recorder:
        yield
    for network in networks():
        for tensor in (*network.parameters(), *network.buffers()):
            if recipe := recorder.recipe_of(tensor):
                vars(tensor)["recipe"] = recipe


def make_weights(module: nn.Module) -> None:
    for tensor in (*module.parameters(), *module.buffers()):
        if recipe := vars(tensor).pop("recipe", None):
            tensor.data = recipe.make().view(tensor.shape)
