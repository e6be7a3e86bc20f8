"""Where metrics and pictures go."""

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from tutee.config.settings import Settings
from tutee.system.errors import InputError, first_line
from tutee.system.files import replacing_file, strict_json, write_bytes

Metrics = Mapping[str, float]


class Logger:
    """Ignores everything; a real logger overrides what it takes."""

    def metrics(self, row: Metrics) -> None:
        pass

    def picture(self, name: str, image: Tensor, step: int) -> None:
        """`image` is (3, H, W) from 0 to 1."""

    def failed(self) -> None:
        """Called before `close` if the run has not finished."""

    def close(self) -> None:
        pass


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Return the rows of a metrics.jsonl, without those that a kill cut short or that are damaged."""
    if not path.is_file():
        return []
    rows = []
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError, KeyError, TypeError):
            row = json.loads(line)
            if isinstance(row["step"], int | float):
                rows.append(row)
    return rows


class JsonLines(Logger):
    """Appends each row to metrics.jsonl. A second row of the same step replaces the first."""

    def __init__(self, path: Path, step: int) -> None:
        """The steps after `step` are about to be done again, so their rows are removed."""
        kept = [strict_json(row) + "\n" for row in read_metrics(path) if row["step"] <= step]
        write_bytes(path, "".join(kept).encode())
        self.path = path
        self._last_step: float | None = None
        self._last_offset = 0

    def metrics(self, row: Metrics) -> None:
        with self.path.open("ab") as file:
            if row["step"] == self._last_step:
                file.truncate(self._last_offset)
            else:
                self._last_step = row["step"]
                self._last_offset = file.tell()
            file.write(f"{strict_json(dict(row))}\n".encode())


class TensorBoard(Logger):
    """Writes metrics and pictures as TensorBoard's event files."""

    def __init__(self, folder: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # Slow to import, and only one rank needs it.

        self.writer = SummaryWriter(str(folder), purge_step=step + 1 if step else None, flush_secs=30)

    def metrics(self, row: Metrics) -> None:
        for name, value in row.items():
            if name != "step":
                self.writer.add_scalar(name, value, int(row["step"]))

    def picture(self, name: str, image: Tensor, step: int) -> None:
        self.writer.add_image(name, image, step)

    def close(self) -> None:
        self.writer.close()


class PictureFiles(Logger):
    """Keeps the newest picture of each name as a PNG file."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def picture(self, name: str, image: Tensor, step: int) -> None:
        from torchvision.utils import save_image  # Slow to import, and every command has a logger.

        self.folder.mkdir(exist_ok=True)
        with replacing_file(self.folder / f"{name}.png") as draft:
            save_image(image, draft, format="png")


class WeightsAndBiases(Logger):
    """Logs to Weights & Biases, where a resume continues the same run.

    Curves go by the metric "step", because the service's own step cannot go back to a checkpoint.
    """

    def __init__(self, folder: Path, settings: Settings, identity: str) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Its telemetry was not asked for.
        import wandb

        self._image = wandb.Image
        self._exit_code = 0
        entity, _, project = str(settings.monitor.wandb).rpartition("/")
        try:
            self.run = wandb.init(
                entity=entity or None,
                project=project,
                name=folder.resolve().name,
                id=identity,
                resume="allow",
                dir=folder,
                config=settings.table(),
                reinit="create_new",
                settings=wandb.Settings(console="off", quiet=True, x_disable_meta=True),  # It has the command line.
            )
        except (wandb.Error, ValueError) as error:
            raise InputError(
                f"Weights & Biases refused the run ({first_line(error)}); check the project's name, "
                "and run `wandb login` or set WANDB_MODE=offline"
            ) from None
        self.run.define_metric("*", step_metric="step")

    def metrics(self, row: Metrics) -> None:
        self.run.log(dict(row))

    def picture(self, name: str, image: Tensor, step: int) -> None:
        from torchvision.transforms.v2.functional import to_pil_image

        self.run.log({"step": step, name: self._image(to_pil_image(image))})

    def failed(self) -> None:
        self._exit_code = 1

    def close(self) -> None:
        self.run.finish(self._exit_code)


class Callback(Logger):
    """Hands each row to the user's function."""

    def __init__(self, function: Callable[[dict[str, float]], Any]) -> None:
        self.function = function

    def metrics(self, row: Metrics) -> None:
        self.function(dict(row))
