"""Opening all that a request refers to: its inputs, and the run that its folder may hold already."""

import logging
import os
from dataclasses import dataclass

from tutee.runs.folder import RunFolder
from tutee.system import terminal
from tutee.system.errors import InputError, LaterFormat
from tutee.training.inputs import OpenedInputs, open_inputs
from tutee.training.remarks import Remarks
from tutee.training.request import TrainingRequest
from tutee.training.resume import Resumed, resume

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenedRun:
    """A run's folder and inputs, before anything is written."""

    folder: RunFolder
    was_started: bool
    """Whether the folder held a run when it was opened."""
    inputs: OpenedInputs
    remarks: Remarks
    resumed: Resumed | None = None
    """None for a new run, which under --overwrite may replace one that was started."""


def open_run(request: TrainingRequest) -> OpenedRun:
    folder = RunFolder(request.out or os.devnull)  # A dry run needs no folder.
    if request.out:
        folder.check_ours(request.overwrite)
    _ = request.method_type  # An unknown name is refused before a large folder is indexed.

    was_started = folder.started
    with terminal.waiting("Opening the images and the models"):
        if was_started:
            try:
                return _open_resumed(request, folder)
            except InputError as error:
                if isinstance(error, LaterFormat) or not request.overwrite:
                    raise
                logger.warning(f"The training in {folder.path} cannot go on, and starts again: {error}.")
        remarks = Remarks()
        with remarks.collecting():
            inputs = open_inputs(request)
    return OpenedRun(folder, was_started, inputs, remarks)


def _open_resumed(request: TrainingRequest, folder: RunFolder) -> OpenedRun:
    remarks = Remarks()
    with remarks.collecting():
        inputs = open_inputs(request, folder)
        resumed = resume(request, inputs, folder)
    return OpenedRun(folder, True, inputs, remarks, resumed)
