"""Starting the ranks of one machine through torch's elastic launcher, and saying which of them failed."""

import contextlib
import json
import logging
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from tutee.parallel.stopping import stop_signals
from tutee.system.errors import Collapsed, InputError, Stopped, TrainingError, first_line
from tutee.system.urls import SECRETS

Result = TypeVar("Result")
_OURS = {kind.__name__: kind for kind in (InputError, Stopped, Collapsed, TrainingError)}


def _rank_main(
    reports: Path, secrets: dict[str, Any], work: Callable[..., Result], arguments: tuple[Any, ...]
) -> Result:
    SECRETS.update(secrets)
    rank = int(os.environ["RANK"])
    try:
        return work(*arguments)
    except BaseException as error:
        kind = next((name for name, ours in _OURS.items() if isinstance(error, ours)), type(error).__name__)
        report = {
            "time": time.time(),
            "rank": rank,
            "kind": kind,
            "message": first_line(error),
            "trace": traceback.format_exc(),
        }
        draft = reports / f"{rank}.draft"
        draft.write_text(json.dumps(report))
        draft.rename(draft.with_suffix(".json"))
        sys.stdout.flush()
        # The launcher blames the first exit that it sees and ends the other ranks. So wait for the first rank to write
        # its summary, and for a killed rank, whose closed connection this error may be, to be gone.
        if rank or kind not in _OURS:
            time.sleep(2)
        os._exit(1)  # A normal exit could wait on a process group that is broken.


def _explain(reports: Path, failure: ChildFailedError | SignalException) -> Exception:
    """Return the error that made the job fail.

    The other ranks fail too, on a closed connection, so the cause is a death by signal or else the earliest error.
    """
    told = sorted((json.loads(path.read_text()) for path in reports.glob("*.json")), key=lambda report: report["time"])
    if told and told[0]["kind"] in _OURS:
        return _OURS[told[0]["kind"]](told[0]["message"])
    if isinstance(failure, SignalException):
        return Stopped("Stopped.")
    exits = {rank: process.exitcode for rank, process in failure.failures.items()}
    silent = {rank: code for rank, code in exits.items() if rank not in {report["rank"] for report in told}}
    if silent:
        rank, code = min(silent.items(), key=lambda item: item[1] == -signal.SIGTERM)
        if code != -signal.SIGTERM or not told:
            cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            return TrainingError(f"rank {rank} {cause}")
    print(told[0]["trace"], file=sys.stderr)
    return TrainingError(f"rank {told[0]['rank']} failed: {told[0]['kind']}: {told[0]['message']}")


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Silence the launcher, which logs every exit at length, and afterwards restore the signal handlers."""
    names = [name for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]
    handlers = {number: signal.getsignal(number) for number in (getattr(signal, name) for name in names)}
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(level)
        for number, handler in handlers.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)


def launch(ranks: int, work: Callable[..., Result], *arguments: Any) -> Result:
    """Call `work(*arguments)` in `ranks` new processes, and return the first one's result."""
    try:
        pickle.dumps(arguments)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            f"with several devices, the dataset, the network and the callback must be picklable: {first_line(error)}"
        ) from None
    with tempfile.TemporaryDirectory(prefix="tutee-") as folder, _leaving_no_trace():
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            rdzv_configs={"is_host": True},
            local_addr="127.0.0.1",
            max_restarts=0,
            start_method="spawn",
            logs_specs=DefaultLogsSpecs(log_dir=folder),
        )
        config.signals_to_handle = ",".join(number.name for number in stop_signals())
        try:
            return elastic_launch(config, _rank_main)(Path(folder), SECRETS, work, arguments)[0]
        except (ChildFailedError, SignalException) as failure:
            raise _explain(Path(folder), failure) from None
