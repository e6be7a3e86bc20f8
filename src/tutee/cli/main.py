"""The commands. Each imports what it needs when it runs, so that `--help` and usage errors answer at once."""

import os
import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from tutee.cli.options import with_training_options
from tutee.errors import InputError, Stopped, TrainingError, printable

app = typer.Typer(
    add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)

Data = Annotated[list[str] | None, typer.Argument(help="A folder of images.", metavar="DATA", show_default=False)]


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Turn a folder of unlabelled images into a trained vision backbone, with evidence that it is good."""
    if version:
        print(f"tutee {metadata.version('tutee')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="The run's folder.", metavar="RUN")] = Path("runs/demo"),
    seed: int = 0,
) -> None:
    """Train on bundled photographs: offline, in about a minute."""
    from tutee.demo.run import demo

    demo(out, seed)


@app.command()
@with_training_options
def pretrain(
    data: Data = None,
    *,
    out: Annotated[
        Path | None, typer.Option(help="The run's folder. The same command again resumes.", metavar="RUN")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and stop.")] = False,
    options: dict[str, Any],
) -> None:
    """Train a backbone on your images."""
    from tutee import api

    api.pretrain(data or None, out, dry_run=dry_run, **options)


def run(arguments: list[str]) -> int:
    """Run one command line, and return its exit status."""
    try:
        return app(arguments, prog_name="tutee", standalone_mode=False) or 0
    except Stopped as stopped:
        print(stopped, file=sys.stderr)
        return 1
    except (InputError, TrainingError) as error:
        message, status = str(error), 2 if isinstance(error, InputError) else 1
    except OSError as error:
        message, status = str(error), 1
    except Exception as error:
        if not hasattr(error, "format_message"):  # typer's usage errors, whose classes it does not export.
            raise
        message, status = error.format_message(), 2
    rank = f"rank {os.environ['RANK']}: " if "RANK" in os.environ else ""
    print(f"{rank}error: {printable(' '.join(message.splitlines()))}", file=sys.stderr)
    return status


def main() -> None:
    sys.exit(run(sys.argv[1:]))
