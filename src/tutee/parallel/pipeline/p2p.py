"""Sending flows between the ranks of a pipeline, each as one message."""

import json
import math
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from tutee.nets.stage import Flow
from tutee.system.errors import TrainingError

_HEADER_BYTES = 8192
_ALIGNMENT = 16

Header = list[list[Any]]
"""For each tensor: name, type, shape in memory order, that order, and whether it takes a gradient."""


def _layout(flow: Flow) -> Header:
    layout = []
    for name, x in flow.items():
        last = x.ndim == 4 and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)
        order = [0, 2, 3, 1] if last else list(range(x.ndim))
        layout.append(
            [name, str(x.dtype).removeprefix("torch."), [x.shape[axis] for axis in order], order, x.requires_grad]
        )
    return layout


def _buffer(layout: Header, device: torch.device) -> tuple[Tensor, Flow]:
    """Return an empty message for this layout, and each of its tensors as a view into it."""
    sizes = [math.prod(shape) * getattr(torch, dtype).itemsize for _, dtype, shape, *_ in layout]
    slots = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
    message = torch.empty(sum(slots) + _ALIGNMENT, dtype=torch.uint8, device=device)
    views = {}
    start = 0
    for (name, dtype, shape, order, _), size, slot in zip(layout, sizes, slots, strict=True):
        view = message[start : start + size].view(getattr(torch, dtype)).view(shape)
        views[name] = view.permute([order.index(axis) for axis in range(len(order))])
        start += slot
    return message, views


class PointToPoint:
    """Sends and receives flows.

    The first message under each key is preceded by its layout, which both ends then remember.

    There are no tags: messages between two ranks arrive in the order that they were sent. With `strict`, every
    operation waits for its partner, which is the worst that NCCL may do.
    """

    def __init__(self, group: Any, device: torch.device, strict: bool, in_flight: int) -> None:
        self.group = group
        self.device = device
        self.strict = strict
        self.in_flight = in_flight
        self._sent: dict[Hashable, Header] = {}
        self._received: dict[Hashable, Header] = {}
        self._sending: deque[tuple[Any, Tensor]] = deque()

    def _post(self, message: Tensor, peer: int) -> None:
        self._sending.append((dist.isend(message, group=self.group, group_dst=peer), message))
        self.drain(0 if self.strict else self.in_flight)

    def drain(self, keep: int = 0) -> None:
        while len(self._sending) > keep:
            self._sending.popleft()[0].wait()

    @torch.no_grad()
    def send(self, key: Hashable, flow: Flow, peer: int) -> None:
        layout = _layout(flow)
        known = self._sent.get((key, peer))
        if known is None:
            known = self._sent[key, peer] = layout
            header = json.dumps(layout).encode().ljust(_HEADER_BYTES)
            if len(header) > _HEADER_BYTES:
                raise TrainingError(f"too many tensors pass between two ranks: {len(layout)}")
            self._post(torch.frombuffer(bytearray(header), dtype=torch.uint8).to(self.device), peer)
        message, views = _buffer(known, self.device)
        # gloo would take a short message into a longer buffer without a word.
        if {n: (x.shape, x.dtype) for n, x in flow.items()} != {n: (x.shape, x.dtype) for n, x in views.items()}:
            raise TrainingError(f"what passes between ranks changed shape, from {known} to {layout}")
        for name, view in views.items():
            view.copy_(flow[name])
        self._post(message, peer)

    def receive(self, key: Hashable, peer: int) -> Callable[[], Flow]:
        """Start receiving, and return a function that waits for the flow. It may be called only once."""
        if (key, peer) not in self._received:
            header = torch.empty(_HEADER_BYTES, dtype=torch.uint8, device=self.device)
            dist.recv(header, group=self.group, group_src=peer)
            self._received[key, peer] = json.loads(header.cpu().numpy().tobytes())
        layout = self._received[key, peer]
        message, views = _buffer(layout, self.device)
        work: Any = dist.irecv(message, group=self.group, group_src=peer)
        if self.strict:
            work.wait()

        def arrived() -> Flow:
            if not self.strict:  # gloo hangs on a second wait.
                work.wait()
            return {name: views[name].detach().requires_grad_(gradient) for name, *_, gradient in layout}

        return arrived
