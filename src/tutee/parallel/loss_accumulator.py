"""Adding up a step's sums and counts over micro-batches and ranks, and dividing once.

A backward pass has to start before the batch's counts are known, so each term is divided by a guess at its count. If
all guesses are off by one factor, `correction` repairs the gradient. If not, `miscounted` says so, and the step runs
its passes again with the counts that it now knows. Either way the gradient is that of the whole batch's means.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from tutee.methods.base import Loss, Reduced, Sum
from tutee.system.errors import InputError

_BOOKS = ("totals", "counts", "guesses", "divisors")


def _divisor(count: Tensor) -> Tensor:
    """Return the count, or one where it is zero, so that a mean over nothing is zero."""
    return count.where(count != 0, 1)


class LossAccumulator:
    """The loss terms and statistics of one step. `known` holds the terms' true divisors, on a second attempt."""

    def __init__(self, batch_size: int, known: Mapping[str, Tensor] | None = None) -> None:
        self.batch_size = batch_size
        self.totals: dict[str, Tensor] = {}
        self.counts: dict[str, Tensor] = {}
        self.guesses: dict[str, Tensor] = {}
        """For each term, what this replica's backward passes divided it by."""
        self.divisors: dict[str, Tensor] = {}
        """For each term, what they should have divided it by."""
        self._guessed: dict[str, Tensor | float] = dict(known or {})
        self._mean_guess: Tensor | None = None

    @property
    def terms(self) -> list[str]:
        return list(self.guesses)

    def add(self, loss: Loss, images: float) -> Tensor | None:
        """Record one pass over `images` images, and return its share of the batch's loss."""
        statistics = loss.statistics.keys() | (self.totals.keys() - self.guesses.keys())
        if shared := statistics & {*loss.terms, *self.guesses}:
            raise InputError(f"'{min(shared)}' names both a loss term and a statistic; rename one")
        shares = []
        for name, term in loss.terms.items():
            if term.total.ndim or (isinstance(term, Reduced) and images < self.batch_size):
                raise InputError(
                    f"the loss term '{name}' cannot be added up over a batch; give `means` one value for each image, "
                    "or `Sum` one total"
                )
            if name not in self._guessed:
                self._guessed[name] = self._guess_divisor(term, images)
            if name not in self.guesses:
                self.guesses[name] = _like(term, self._guessed[name])
            count = term.nominal if term.approximate and term.nominal else term.count
            _add(self.divisors, name, _like(term, count))
            shares.append(term.total / self._guessed[name])
        for name, entry in (loss.terms | loss.statistics).items():
            _add(self.totals, name, entry.total.detach())
            _add(self.counts, name, _like(entry, entry.count))
        return sum(shares[1:], shares[0]) if shares else None

    def _guess_divisor(self, term: Sum, images: float) -> Tensor | float:
        """Estimate a term's count over the whole batch from its count over `images` images."""
        guess = (term.nominal or term.count) * self.batch_size / images
        if isinstance(guess, Tensor):
            return _divisor(_like(term, guess))
        return guess or 1.0

    def add_whole(self, loss: Loss, replicas: int) -> Tensor | None:
        """Record a loss of the whole batch that every replica computes alike, and return it."""

        def part(entries: Mapping[str, Sum]) -> dict[str, Sum]:
            return {name: Sum(s.total / replicas, _like(s, s.count) / replicas) for name, s in entries.items()}

        share = self.add(Loss(part(loss.terms), part(loss.statistics)), self.batch_size / replicas)
        return None if share is None else share * replicas

    def all_reduce(self, add_over_replicas: Callable[[Tensor], object], replicas: int) -> None:
        """Add up all replicas' entries, in one message."""
        books = self.totals, self.counts, self.divisors
        entries = [*(entry for book in books for entry in book.values()), self.guesses[self.terms[0]]]
        flat = torch.cat([entry.flatten() for entry in entries])
        add_over_replicas(flat)
        pieces = iter(flat.split([entry.numel() for entry in entries]))
        for book in books:
            for name, entry in book.items():
                book[name] = next(pieces).view(entry.shape)
        self._mean_guess = next(pieces)[0] / replicas

    def pack(self) -> dict[str, Tensor]:
        """Return all entries as named tensors, to be sent to the ranks of a pipeline that computed no loss."""
        packed = {f"{book}/{name}": value for book in _BOOKS for name, value in getattr(self, book).items()}
        return packed | {"mean guess": self._first_guess()}

    def unpack(self, packed: dict[str, Tensor]) -> None:
        self._mean_guess = packed.pop("mean guess")
        for path, value in packed.items():
            book, name = path.split("/", 1)
            getattr(self, book)[name] = value

    def means(self) -> dict[str, Tensor]:
        return {name: total / _divisor(self.counts[name]) for name, total in self.totals.items()}

    def true_divisors(self) -> dict[str, Tensor]:
        return {name: _divisor(count) for name, count in self.divisors.items()}

    def correction(self) -> Tensor:
        """The factor that takes the gradient from the guessed counts to the true ones; the same on every rank."""
        return self._first_guess() / _divisor(self.divisors[self.terms[0]])

    def miscounted(self) -> Tensor:
        """Whether some term on this replica needs another factor than `correction`."""
        factors = torch.stack([self.guesses[name] / count for name, count in self.true_divisors().items()])
        return ((factors / self.correction() - 1).abs() > 16 * torch.finfo(factors.dtype).eps).any()

    def _first_guess(self) -> Tensor:
        return self.guesses[self.terms[0]] if self._mean_guess is None else self._mean_guess


def _like(entry: Sum, count: Tensor | float) -> Tensor:
    """Return the count as a tensor of the type, and on the device, of the entry's total."""
    if isinstance(count, Tensor):
        return count.detach().to(entry.total.dtype)
    return entry.total.new_full((), count)


def _add(book: dict[str, Tensor], name: str, value: Tensor) -> None:
    if name in book:
        book[name] = book[name] + value
    else:
        book[name] = value
