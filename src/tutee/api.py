"""The verbs of the command line, for Python. Each imports its command late, so only training loads the trainer."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tutee.api_answers import _fit as _fit
from tutee.api_answers import check as check
from tutee.api_answers import embed as embed
from tutee.api_answers import evaluate as evaluate
from tutee.api_answers import export as export
from tutee.api_answers import fit as fit
from tutee.api_answers import predict as predict
from tutee.arguments import checking_arguments
from tutee.data.workers import without_opencv_threads
from tutee.runs.loggers import Callback
from tutee.system.devices import restoring_torch
from tutee.system.errors import InputError

if TYPE_CHECKING:
    from tutee.training.request import TrainingRequest

PathLike = str | os.PathLike[str]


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
    return _train(
        time.time(),
        data,
        out,
        adapting=False,
        dry_run=dry_run,
        quiet=quiet,
        callback=callback,
        settings=settings,
        **options,
    )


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
    return _train(
        time.time(),
        data,
        out,
        adapting=True,
        dry_run=dry_run,
        quiet=quiet,
        callback=callback,
        settings=settings,
        **options,
    )


@_as_a_guest()
def _train(
    began: float,
    data: Any,
    out: PathLike | None,
    /,
    *,
    dry_run: bool,
    quiet: bool = False,
    callback: Callable[[dict[str, float]], Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """`began` is when the command started, which for the command line is before it imported torch."""
    from tutee.commands.pretrain import pretrain
    from tutee.training.request import Display

    if callback and not callable(callback):
        raise InputError("callback must be a function that takes a row of metrics")
    request = replace(
        _training_request(data, options),
        out=Path(out).expanduser() if out else None,
        dry_run=dry_run,
        display=Display(quiet=quiet),
        loggers=[Callback(callback)] if callback else [],
        began=began,
    )
    result = pretrain(request)
    if dry_run or result.summary is None:
        return result.settings.table()
    return result.summary.model_dump(mode="json")


def _training_request(data: Any, options: Mapping[str, Any]) -> "TrainingRequest":
    """Check the options. Under srun, the tasks become the ranks of one job, unless each is to use one device."""
    from tutee.parallel.cluster import adopt_slurm_tasks
    from tutee.training.request import TrainingRequest

    request = TrainingRequest.of(data, **options)
    if request.given.runtime.devices != 1:
        adopt_slurm_tasks()
    return request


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
    from tutee.commands.align.run import AlignOptions, Recorded, align

    request = _training_request(data, options)
    names_a_batch = options.get("batch_size") is not None or "train.batch_size" in (options.get("settings") or {})
    if not names_a_batch:  # That of a recipe or a file would take the reference hours.
        request = replace(request, given=request.given.without("train", "batch_size"))
    result = align(
        request,
        AlignOptions(
            steps=steps,
            record=Path(record) if record else None,
            against=Path(against) if against else None,
            only=[only] if isinstance(only, str) else only,
            tolerances=tolerances or {},
        ),
    )
    if result is None:
        return {}
    if isinstance(result, Recorded):
        return {"record": str(result.folder)}
    return {"aligned": result.first_divergence is None, "first_divergence": result.first_divergence, **asdict(result)}


def _bench(data: Any, *, steps: int | None, trace: Path | None, **options: Any) -> dict[str, Any]:
    """Return what `tutee bench --json` prints. It is empty on all ranks but the first."""
    from tutee.commands.bench import bench

    benchmark = bench(_training_request(data, options), steps, trace)
    if benchmark is None:
        return {}
    result = {**asdict(benchmark.speeds), "setup": benchmark.setup}
    if benchmark.trace:
        result["trace"] = os.fspath(benchmark.trace)
    return result | {"limit": benchmark.limit, "advice": benchmark.advice}
