"""The verbs of the command line, for Python."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tutee.config.request import build_request
from tutee.engine import pretrain as engine
from tutee.engine.setup import Job
from tutee.errors import InputError

PathLike = str | os.PathLike[str]


def pretrain(
    data: Any = None,
    out: PathLike | None = None,
    *,
    dry_run: bool = False,
    quiet: bool = False,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train a backbone on `data` in the folder `out`, or resume the run that is there.

    Args:
        data: A folder of images.
        out: The run's folder.
        dry_run: Print the plan, write nothing, and return the resolved settings.
        quiet: Print nothing.
        settings: Any settings, as {"section.key": value}.
        **options: The command line's options, such as `method`, `batch_size`, `recipe`, `config` or `fast=False`.

    Returns:
        The content of summary.json.
    """
    job = Job(build_request(data=data, settings=settings, **options))
    if not out and not dry_run:
        raise InputError("give the run's folder with --out")
    return engine.pretrain(job, Path(out) if out else None, quiet, dry_run)
