"""Write docs/settings.md from the code: python docs/write_settings.py"""

import json
from pathlib import Path

from tutee.config.tables import OPTIONS, SECTIONS
from tutee.methods import METHODS

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """# Settings

Give any setting with `--set section.key=value` or in a `--config` file. From weakest to strongest: the defaults,
`--recipe`, `--config`, options, `--set`. A value is read as TOML if it parses, and as text otherwise.

The base value below holds unless the [sized defaults](training.md#defaults) replace it, which they do for most of
`method`, `teacher`, `views` and `optimizer`. A run's `config.toml` has the values that it used.

This page is written by `python docs/write_settings.py`.
"""


def section(title, prefix, model):
    flags = {setting: "--" + option.replace("_", "-") for option, setting in OPTIONS.items() if option != "data"}
    lines = [f"\n## {title}\n", "| setting | base value | meaning |", "|---|---|---|"]
    for name, field in model.model_fields.items():
        value = None if field.is_required() else field.get_default(call_default_factory=True)
        shown = "from the data" if field.is_required() else "" if value in (None, (), {}) else f"`{json.dumps(value)}`"
        flag = f" (`{flags[key]}`)" if (key := f"{prefix}.{name}") in flags else ""
        lines.append(f"| `{key}`{flag} | {shown} | {' '.join(field.description.split())} |")
    return "\n".join(lines) + "\n"


def page():
    sections = [section(name, name, model) for name, model in SECTIONS.items()]
    methods = [section(f"method: {name}", "method", method.Options) for name, method in METHODS.items()]
    return "".join([INTRODUCTION, *sections, *methods])


if __name__ == "__main__":
    PAGE.write_text(page())
