"""The plan that a run prints before it trains."""

from tutee.runs.messages import recipe_lines, size_text
from tutee.training.build import BuiltRun


def describe(built: BuiltRun, budget: float | None = None) -> dict[str, str]:
    """Return the plan's lines by their headings. `budget` is the run's time, in seconds."""
    return {
        "Data": _data(built),
        "Backbone": _backbone(built),
        **recipe_lines(built.method, budget),
        "Runs on": _runtime(built),
        **built.layout.describe(built.method),
    }


def _data(built: BuiltRun) -> str:
    inputs = built.resolved.inputs
    data = built.resolved.settings.data
    line = f"{len(inputs.train):,} images of about {size_text(inputs.survey.typical_size)}"
    line += f", {data.channels} x {data.dtype}"
    if inputs.val:
        line += f"; {len(inputs.val):,} held out"
    return line


def _backbone(built: BuiltRun) -> str:
    backbone = built.resolved.settings.backbone
    weights = built.method.student.weights()
    parameters = sum(weight.numel() for name, weight in weights.items() if name.startswith("backbone."))
    line = f"{backbone.init or backbone.name}, {parameters / 1e6:.1f}M parameters"
    if backbone.size:
        line += f", judged and exported at {size_text(backbone.size)}"
    return line


def _runtime(built: BuiltRun) -> str:
    settings = built.resolved.settings
    runtime = settings.runtime
    parts = [
        str(built.device),
        runtime.precision,
        f"micro-batches of {settings.micro_batch_size}",
        f"{built.workers} workers",
    ]
    if runtime.compile:
        parts.append("compiled")
    if runtime.recompute:
        parts.append("recomputing")
    if not runtime.fast:
        parts.append("plain paths")

    line = ", ".join(parts)
    if built.device.type == "cuda" and runtime.precision == "fp32":
        line += "; --precision auto is usually much faster"
    return line
