"""The verbs of the command line, for Python. Each imports its command late, so only training loads the trainer."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tutee.api_answers import _fit as _fit
from tutee.api_answers import check as check
from tutee.api_answers import embed as embed
from tutee.api_answers import evaluate as evaluate
from tutee.api_answers import export as export
from tutee.api_answers import fit as fit
from tutee.api_answers import predict as predict
from tutee.arguments import checking_arguments
from tutee.data.workers import without_opencv_threads
from tutee.request import Request
from tutee.runs.loggers import Callback
from tutee.system.devices import restoring_torch
from tutee.system.errors import InputError

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike] | None


@contextlib.contextmanager
def _as_a_guest() -> Iterator[None]:
    """Around every verb. The threads and flags that it sets belong to the caller's process, and are put back."""
    with restoring_torch(), without_opencv_threads():
        yield


@checking_arguments
def pretrain(
    data: Any = None,
    out: PathLike | None = None,
    *,
    dry_run: bool = False,
    quiet: bool = False,
    callback: Callable[[dict[str, float]], Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train a backbone on `data` in the folder `out`, or resume the run that is there.

    Args:
        data: A path, a list of paths, or a torch Dataset.
        out: The run's folder.
        dry_run: Print the plan, write nothing, and return the resolved settings.
        quiet: Print nothing.
        callback: Called with each row of metrics.jsonl.
        settings: Any settings, as {"section.key": value}.
        **options: The command line's options, such as `method`, `val=0.2`, `labels`, `overwrite` or `fast=False`.

    Returns:
        The content of summary.json.
    """
    return _train(time.time(), data, out, dry_run, quiet, callback, options | {"settings": settings}, adapting=False)


@checking_arguments
def adapt(
    data: Any = None,
    out: PathLike | None = None,
    *,
    dry_run: bool = False,
    quiet: bool = False,
    callback: Callable[[dict[str, float]], Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Continue a trained model on `data`: by default facebook/dinov2-small, for ten minutes.

    It takes the arguments of `pretrain`, such as `init` and `time="30m"`, and chooses the input size, the batch, the
    augmentation and the blocks that train from the data and the measured speed.
    """
    return _train(time.time(), data, out, dry_run, quiet, callback, options | {"settings": settings}, adapting=True)


@_as_a_guest()
def _train(
    began: float,
    data: Any,
    out: PathLike | None,
    dry_run: bool,
    quiet: bool,
    callback: Callable[[dict[str, float]], Any] | None,
    options: Mapping[str, Any],
    adapting: bool,
) -> dict[str, Any]:
    """`began` is when the command started, which for the command line is before it imported torch."""
    request = replace(Request.of(data, adapting=adapting, **options), began=began)
    if callback and not callable(callback):
        raise InputError("callback must be a function that takes a row of metrics")
    if not out and not dry_run:
        raise InputError("give the run's folder with --out")
    from tutee.commands import pretrain as command
    from tutee.runs.folder import RunFolder

    _join_slurm_tasks(request)

    folder, loggers = Path(out).expanduser() if out else None, [Callback(callback)] if callback else []
    if adapting:
        request = request.for_adapting(resuming=folder is not None and RunFolder(folder).started)
    return command.pretrain(request, folder, quiet, dry_run, loggers)


def _join_slurm_tasks(request: Request) -> None:
    from tutee.parallel.cluster import adopt_slurm_tasks

    if request.asked("runtime.devices") != 1:
        adopt_slurm_tasks()


@checking_arguments
@_as_a_guest()
def align(
    data: Any = None,
    *,
    steps: int | None = None,
    record: PathLike | None = None,
    against: PathLike | None = None,
    only: str | Sequence[str] = (),
    tolerances: Mapping[str, float] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Check that a set-up computes the same training as one plain fp64 process on the CPU.

    Args:
        data: As for `pretrain`; seeded random images if None.
        steps: How many steps to compare; 3 if None.
        record: Only save the set-up's tensors, in this new folder.
        against: Take such a record as the reference.
        only: Compare the tensors whose names contain these shell patterns.
        tolerances: Replacements for the precision's own, by name.
        **options: As for `pretrain`.

    Returns:
        "aligned", "first_divergence" (a tensor's name, or None) and "rows".
    """
    from tutee.commands.align import run as command

    folders = (Path(folder) if folder else None for folder in (record, against))
    patterns = [only] if isinstance(only, str) else only
    _join_slurm_tasks(request := Request.of(data, **options))
    if options.get("batch_size") is None and "train.batch_size" not in (options.get("settings") or {}):
        request.given.get("train", {}).pop("batch_size", None)  # A recipe's would take the reference hours.
    return command.align(request, steps, next(folders), next(folders), patterns, tolerances)
