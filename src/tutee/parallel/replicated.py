"""Data parallelism: every rank takes its part of each micro-batch through the whole networks."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from timm.layers import LayerNorm, LayerScale
from torch import Tensor, nn
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from tutee.nets.stage import Network, Stage
from tutee.parallel.loss_accumulator import LossAccumulator
from tutee.parallel.plan import Part, Plan
from tutee.parallel.sync_norm import synchronise_batch_norm
from tutee.runs.checkpoints import Rows
from tutee.system.devices import HALF_TYPES


class Replicated(Plan):
    """What all plans with replicas share."""

    replica_group: Any = None

    def place(self, network: Network) -> Network:
        if self.layout.replicas > 1:
            synchronise_batch_norm(network, self.replica_group)
        return super().place(network)

    def gather_images(self, part: Tensor) -> Tensor:
        parts = [torch.empty_like(part, memory_format=torch.contiguous_format) for _ in range(self.layout.replicas)]
        with self.spans("communication"):
            dist.all_gather(parts, part.contiguous(), group=self.replica_group)
        return torch.cat(parts, 1)

    def over_replicas(self, tensor: Tensor, how: Literal["sum", "max"]) -> Tensor:
        with self.spans("communication"):
            dist.all_reduce(tensor, dist.ReduceOp.SUM if how == "sum" else dist.ReduceOp.MAX, self.replica_group)
        return tensor

    def all_reduce(self, losses: LossAccumulator) -> None:
        with self.spans("communication"):
            losses.all_reduce(lambda flat: dist.all_reduce(flat, group=self.replica_group), self.layout.replicas)


class Ddp(Replicated):
    """Every rank holds everything, and gradients are averaged once a step."""

    def arrange(self) -> None:
        super().arrange()
        # Buffers are already equal on all ranks. The argument that says so was renamed after torch 2.11.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        self.forward = self._ddp = DistributedDataParallel(self.student, **options)

    def accumulating(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        if last:
            return contextlib.nullcontext()
        return self._ddp.no_sync()


def _wide_layer_norm(norm: Any, x: Tensor) -> Tensor:
    """Apply a LayerNorm in fp32 whatever its weights' type, as CUDA's autocast does and the CPU's does not."""
    weight, bias = (None if values is None else values.float() for values in (norm.weight, norm.bias))
    return F.layer_norm(x.float(), norm.normalized_shape, weight, bias, norm.eps)


def _gathering_policy(stage: nn.Module, precision: str) -> MixedPrecisionPolicy:
    """Gather a transformer block's weights in the type that it multiplies in. Shards and gradients stay in fp32.

    Other stages hold few of the weights, and BatchNorm, embeddings or normalised prototypes that need the precision.
    """
    weighted = [module for module in stage.modules() if list(module.parameters(recurse=False))]
    norms = [module for module in weighted if type(module) in (nn.LayerNorm, LayerNorm)]
    plain = all(module in norms or isinstance(module, nn.Linear | LayerScale) for module in weighted)
    if not (precision in HALF_TYPES and norms and plain):
        return MixedPrecisionPolicy()
    for norm in norms:
        norm.forward = functools.partial(_wide_layer_norm, norm)
    return MixedPrecisionPolicy(HALF_TYPES[precision], torch.float32, cast_forward_inputs=False)


class Fsdp(Replicated):
    """Weights, gradients and optimiser state are split along their first axis, and gathered one stage at a time."""

    splits_state = True

    def arrange(self) -> None:
        # It warns that a later in-place change to a stage's output would lose its hook. No stage makes one.
        warnings.filterwarnings("ignore", message=".*FSDP2-wrapped module .* returned a view")
        self._mesh = init_device_mesh(self.device.type, (self.world.size,))
        super().arrange()

    def place(self, network: Network) -> Network:
        if super().place(network).stages:
            fully_shard(network, mesh=self._mesh)
        return network

    def place_stage(self, stage: Stage, role: str) -> None:
        if any(True for _ in stage.parameters()):
            # Resharding matters for the teacher too: an EMA into a gathered copy would be lost.
            policy = _gathering_policy(stage, self.precision.name)
            fully_shard(stage, mesh=self._mesh, reshard_after_forward=True, mp_policy=policy)

    def local(self, tensor: Tensor) -> Tensor:
        sharded = tensor.detach()
        assert isinstance(sharded, DTensor)
        return sharded.to_local()

    def norms(self, parts: Sequence[Tensor]) -> Tensor:
        squares = super().norms(parts).square()
        with self.spans("communication"):
            self.world.add(squares)
        return squares.sqrt()

    def collect(self, parts: Iterable[Part], everywhere: bool) -> dict[str, Tensor]:
        def whole(part: Tensor, like: Tensor | None) -> Tensor:
            if not isinstance(like, DTensor):
                return part
            return DTensor.from_local(
                part, self._mesh, like.placements, shape=like.shape, stride=like.stride()
            ).full_tensor()

        return super().collect(((name, whole(part, like), None) for name, part, like in parts), everywhere)

    def saves(self, name: str, like: Tensor | None) -> bool:
        return like is not None or self.world.first

    def part_of(self, whole: Tensor | Rows, like: Tensor | None) -> Tensor:
        if like is None:
            return super().part_of(whole, like)
        rows = -(-len(whole) // self.world.size)
        return whole[self.world.rank * rows : (self.world.rank + 1) * rows]
