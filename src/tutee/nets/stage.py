"""A network as a list of stages, so that a plan can shard, recompute, compile or cut it between any two."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
import torch.compiler.config
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tutee.nets.layers.dropping import KeyedDrop, KeyedDropPath
from tutee.system import keyed
from tutee.system.devices import sent
from tutee.system.errors import unknown

Flow = dict[str, Tensor]
"""What passes between stages. Each entry is a stream that the stages transform, such as the crops of one size,
unless its name starts with an underscore: those are carried along for a later stage or the loss."""

PACKED = "_packed."
"""Begins the name of a carried entry whose rows are not images, such as the masked patches of a micro-batch."""

Tap = Callable[[str, Tensor, "Context"], Tensor]
"""Sees each named result, and returns the value to go on with."""

_COMPILED_VARIANTS = 128
_FACTORS = "_drop_factors."


class Context:
    """Tells a stage which images of which step it is given, and gives it their random numbers."""

    def __init__(
        self, seed: int, step: int, positions: np.ndarray, device: torch.device, tap: Tap | None = None
    ) -> None:
        self.step = step
        self.positions = positions
        """Each image's place in the step's whole batch."""
        self.device = device
        self.tap = tap
        self._seed = seed
        self._keys = keyed.key(seed, "step", step, positions)

    def __len__(self) -> int:
        return len(self.positions)

    def keys(self, purpose: str, views: int = 1) -> keyed.Keys:
        """One key for each row of a stream with this many views of each image."""
        return keyed.key(self._keys[None], purpose, np.arange(views)[:, None]).ravel()

    def uniform(self, purpose: str, count: int) -> np.ndarray:
        """(images, count) random numbers in [0, 1), the same under every plan."""
        return keyed.uniform(self.keys(purpose), count)

    def shared(self, purpose: str, count: int) -> np.ndarray:
        """(count,) random numbers in [0, 1) that belong to the step, and so are the same for all its images."""
        return keyed.uniform(keyed.key(self._seed, "shared", self.step, purpose), count)[0]

    def tapped(self, prefix: str, flow: Flow) -> Flow:
        if self.tap is None:
            return flow
        return {
            name: x if name.startswith(PACKED) else self.tap(f"{prefix}/{name}", x, self) for name, x in flow.items()
        }

    def tensor(self, values: np.ndarray, dtype: torch.dtype | None = None) -> Tensor:
        """Host values on the device, without waiting for it."""
        return sent(torch.as_tensor(np.ascontiguousarray(values), dtype=dtype), self.device)


class Stage(nn.Module):
    """Applies its parts, in order, to each stream.

    Parts are mounted under their full dotted names, so `state_dict()` has the same keys however a network is cut.
    """

    def __init__(self, name: str, parts: Mapping[str, nn.Module | Tensor | None], only: str | None = None) -> None:
        super().__init__()
        self.name = name
        self.only = only
        """The one stream that this stage works on, where that is present; all of them if None."""
        self.beside: str | None = None
        """The stage whose rank a pipeline must give this one too."""
        self.is_frozen = False
        """Part of a teacher that was trained elsewhere: never updated, and not stored in checkpoints."""
        self.unused = False
        """Whether nothing reads its output, so that `runtime.fast` skips it."""
        self.recompute = False
        self.written: list[str] = []
        """The entries that the last call wrote. Identity cannot tell: sharding wraps the carried ones too."""
        self.chain = [part for part in parts.values() if isinstance(part, nn.Module)]
        for path, part in parts.items():
            if part is not None:
                self._mount(path, part)
        self.drops = [(path, module) for path, module in self.named_modules() if isinstance(module, KeyedDrop)]

    def _mount(self, path: str, part: nn.Module | Tensor) -> None:
        *folders, leaf = path.split(".")
        holder: nn.Module = self
        for folder in folders:
            if not hasattr(holder, folder):
                holder.add_module(folder, nn.Module())
            holder = holder.get_submodule(folder)
        if isinstance(part, nn.Module | nn.Parameter):
            setattr(holder, leaf, part)
        else:
            holder.register_buffer(leaf, part, persistent=False)

    def tensor(self, path: str) -> Tensor | None:
        """Return the tensor that is mounted at a path now. It is looked up each time, since sharding swaps them."""
        found: Any = self
        for name in path.split("."):
            found = getattr(found, name, None)
        return found

    def compute(self, x: Tensor, /, *args: Any) -> Any:
        """Do the stage's arithmetic, on tensors alone. This is the part that gets compiled."""
        for module in self.chain:
            x = module(x)
        return x

    def run(self, stream: str, flow: Flow) -> Flow:
        """The entries that this stage writes for one stream."""
        return {stream: self.compute(flow[stream])}

    def spent(self, stream: str) -> tuple[str, ...]:
        """Carried entries that no later stage needs."""
        return ()

    def forward(self, flow: Flow, context: Context) -> Flow:
        if self.only:
            streams = [name for name in flow if name == self.only]
        else:
            streams = [name for name in flow if not name.startswith("_")]
        self.written = []
        for stream in streams:
            if self.recompute and torch.is_grad_enabled():
                written = checkpoint(
                    self._run_keyed,
                    stream,
                    flow,
                    context,
                    use_reentrant=False,
                    preserve_rng_state=False,
                    context_fn=lambda: (contextlib.nullcontext(), spare_buffers(self)),
                )
            else:
                written = self._run_keyed(stream, flow, context)
            self.written += written
            flow = {name: value for name, value in flow.items() if name not in self.spent(stream)} | written
        return flow

    def _run_keyed(self, stream: str, flow: Flow, context: Context) -> Flow:
        x = flow[stream]
        factors = flow.get(_FACTORS + stream)
        for path, drop in self.drops:
            if isinstance(drop, KeyedDropPath) and factors is not None and factors.shape[1] == len(x):
                drop.factors = factors[drop.place]
            elif drop.training:
                drop.draw(_keys_of(path, stream, x, context), x.device)
        return self.run(stream, flow)

    def compile_arithmetic(self, **options: Any) -> None:
        self.compute = _compiled(self.compute, options)  # type: ignore[method-assign]

    @property
    def needs_context(self) -> bool:
        """Whether it draws anything on the host beyond its stochastic depth."""
        has_dropout = not all(isinstance(drop, KeyedDropPath) for _, drop in self.drops)
        return has_dropout or type(self).forward is not Stage.forward

    def as_teacher(self) -> Self:
        """A copy that takes no gradient and drops nothing. Its BatchNorm still follows the batch."""
        twin = copy.deepcopy(self).requires_grad_(False)
        for _, drop in twin.drops:
            drop.eval()
        return twin


def _keys_of(path: str, stream: str, x: Tensor, context: Context) -> keyed.Keys:
    return context.keys(f"{path}/{stream}", len(x) // len(context))


def _compiled(function: Callable[..., Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    # Stages share their code, and each shape and role of it counts as a recompilation. Past the limit of 8 they would
    # silently run eagerly.
    if getattr(torch.compiler.config, "recompile_limit", _COMPILED_VARIANTS) < _COMPILED_VARIANTS:
        torch.compiler.config.recompile_limit = _COMPILED_VARIANTS
    return torch.compile(function, dynamic=False, **options)


@contextlib.contextmanager
def spare_buffers(module: nn.Module) -> Iterator[None]:
    """Run on copies of the buffers, so that an extra pass leaves no mark on BatchNorm's statistics."""
    originals = [(m, name, buffer) for m in module.modules() for name, buffer in m.named_buffers(recurse=False)]
    for owner, name, buffer in originals:
        setattr(owner, name, buffer.clone())
    try:
        yield
    finally:
        for owner, name, buffer in originals:
            setattr(owner, name, buffer)


class Network(nn.Module):
    """A student or a teacher: stages that a flow passes through in order."""

    def __init__(self, stages: Iterable[Stage], role: str = "student") -> None:
        super().__init__()
        self.role = role
        self.skip_unused = False
        self.stages = list(stages)
        self._registered = nn.ModuleList(self.stages)
        self._graph: Callable[[list[Stage], Flow, Context], Flow] | None = None

    def compile_whole(self, **options: Any) -> None:
        """Compile the stages as one graph, as far as the first that needs the host."""
        self._graph = _compiled(self._through, options)

    def forward(self, flow: Flow, context: Context) -> Flow:
        graph = None if context.tap or any(stage.recompute for stage in self.stages) else self._graph
        factors = self._drop_factors(flow, context) if graph or context.device.type != "cpu" else {}
        flow = flow | factors
        rest = self.stages
        if graph:
            leading = list(itertools.takewhile(lambda stage: not stage.needs_context, self.stages))
            flow = graph(leading, flow, context)
            rest = self.stages[len(leading) :]
        flow = self._through(rest, flow, context)
        return {name: x for name, x in flow.items() if name not in factors}

    def _drop_factors(self, flow: Flow, context: Context) -> Flow:
        """Draw the stochastic depth of all stages, so that each stream needs one upload."""
        drops = [(path, drop) for stage in self.stages for path, drop in stage.drops if isinstance(drop, KeyedDropPath)]
        if not any(drop.training for _, drop in drops):
            return {}
        for place, (_, drop) in enumerate(drops):
            drop.place = place
        tables = {}
        for stream, x in flow.items():
            if not stream.startswith("_"):
                table = np.stack([drop.drawn(_keys_of(path, stream, x, context)) for path, drop in drops])
                tables[_FACTORS + stream] = context.tensor(table)
        return tables

    def _through(self, stages: list[Stage], flow: Flow, context: Context) -> Flow:
        for stage in stages:
            if stage.unused and self.skip_unused:
                continue
            flow = stage(flow, context)
            if context.tap and not stage.unused:
                written = {name: flow[name] for name in stage.written}
                flow = flow | context.tapped(f"{self.role}/{stage.name}", written)
        return flow

    def weights(self) -> dict[str, nn.Parameter]:
        """The parameters by name, without a frozen teacher's."""
        return {name: p for stage in self.stages if not stage.is_frozen for name, p in stage.named_parameters()}

    def statistics(self) -> dict[str, Tensor]:
        """The buffers that training changes, by name."""
        stored = {name for stage in self.stages if not stage.is_frozen for name in stage.state_dict()}
        return {name: b for stage in self.stages for name, b in stage.named_buffers() if name in stored}

    def heads(self) -> list[Stage]:
        """The stages after the backbone."""
        return [stage for stage in self.stages if stage.name.partition(".")[0] != "backbone"]

    def moving_average(self, up_to: str | None = None) -> "Network":
        """An EMA teacher that starts as a copy of this network, or of its stages as far as the one named `up_to`."""
        names = [stage.name for stage in self.stages]
        if up_to is not None and up_to not in names:
            raise unknown("stage", up_to, names)
        last = names.index(up_to or names[-1])
        return Network((stage.as_teacher() for stage in self.stages[: last + 1]), "teacher")
