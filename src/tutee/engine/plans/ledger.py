"""Adding up a step's sums and counts, and dividing once."""

from collections.abc import Callable

import torch
from torch import Tensor

from tutee.errors import InputError
from tutee.methods.base import Loss, Sum


class Ledger:
    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.terms: list[str] = []
        self.totals: dict[str, Tensor] = {}
        self.counts: dict[str, Tensor] = {}
        self.nominal: float | Tensor = 1.0
        """The first term's nominal count for the whole batch."""

    def add(self, loss: Loss, images: int) -> Tensor:
        """Record one pass over `images` images, and return its share of the batch's loss."""
        shares = []
        for name, term in loss.terms.items():
            nominal = term.nominal if isinstance(term.count, Tensor) else term.count
            if nominal is None and len(loss.terms) > 1:
                raise InputError(
                    f"the loss term '{name}' is one of several and its count is a tensor: give Sum.nominal"
                )
            whole = (nominal or images) * self.batch_size / images
            if name not in self.terms:
                self.nominal = self.nominal if self.terms else whole
                self.terms.append(name)
            shares.append(term.total / whole)
        for name, entry in (loss.terms | loss.statistics).items():
            self._record(name, entry)
        return sum(shares[1:], shares[0])

    def _record(self, name: str, entry: Sum) -> None:
        total = entry.total.detach()
        count = entry.count.to(total.dtype) if isinstance(entry.count, Tensor) else total.new_full((), entry.count)
        self.totals[name] = self.totals[name] + total if name in self.totals else total
        self.counts[name] = self.counts[name] + count if name in self.counts else count

    def reduce(self, add_over_ranks: Callable[[Tensor], object]) -> None:
        """Add up all ranks' entries, in one message."""
        entries = [*self.totals.values(), *self.counts.values()]
        flat = torch.cat([entry.flatten() for entry in entries])
        add_over_ranks(flat)
        pieces = iter(flat.split([entry.numel() for entry in entries]))
        for book in (self.totals, self.counts):
            for name, entry in book.items():
                book[name] = next(pieces).view(entry.shape)

    def pack(self) -> dict[str, Tensor]:
        """As tensors, for ranks that computed no loss."""
        packed = {
            f"{'term' if name in self.terms else 'statistic'}/{name}": total for name, total in self.totals.items()
        }
        packed |= {f"count/{name}": count for name, count in self.counts.items()}
        return packed | {"nominal/": torch.zeros_like(self.counts[self.terms[0]]) + self.nominal}

    def unpack(self, packed: dict[str, Tensor]) -> None:
        self.nominal = packed.pop("nominal/")
        for path, value in packed.items():
            kind, name = path.split("/", 1)
            (self.counts if kind == "count" else self.totals)[name] = value
            self.terms += [name] * (kind == "term")

    def means(self) -> dict[str, Tensor]:
        """A mean over nothing is zero."""
        return {name: total / self.counts[name].clamp_min(1) for name, total in self.totals.items()}

    def correction(self) -> Tensor:
        """The factor that takes gradients from the first term's nominal count to its true one."""
        return torch.div(self.nominal, self.counts[self.terms[0]].clamp_min(1))
