"""The failures that reach a user as one line rather than a traceback."""

import difflib
import importlib.util
from collections.abc import Iterable


class InputError(ValueError):
    """Something the user gave cannot be used. The command line exits with 2."""


class TrainingError(RuntimeError):
    """Work that started could not finish. The command line exits with 1."""


class Stopped(TrainingError):
    """The run was asked to stop, and has saved a checkpoint."""


class Collapsed(TrainingError):
    """The run was stopped because its features have collapsed."""


class LaterFormat(InputError):
    """A later release stored this, so it must not be rebuilt as if it were damaged."""


class UnreadableImage(InputError):
    """One image cannot be decoded, or does not fit the rest of the data."""


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that does not exist, with the nearest that does."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(name, choices, n=1, cutoff=0.6):
        return InputError(f"unknown {what} '{name}'; did you mean '{nearest[0]}'?")
    listing = f"; choose from {', '.join(choices)}" if 0 < len(choices) <= 20 else ""
    return InputError(f"unknown {what} '{name}'{listing}")


def first_line(error: BaseException) -> str:
    """What another library's exception says, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def is_exhaustion(error: BaseException) -> bool:
    """Whether memory ran out. torch says so in a RuntimeError."""
    words = ("can't allocate memory", "not enough memory", "out of memory", "size calculation overflowed")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(w in str(error) for w in words))


def some(names: Iterable[str], most: int = 4) -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more


def printable(text: str) -> str:
    """File names may hold control characters, or bytes that are not text."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def require(purpose: str, *packages: str, **modules: str) -> None:
    """Refuse, before any work, a feature whose optional packages are missing. `modules` have other names in pip."""
    wanted = dict(zip(packages, packages, strict=True)) | modules
    if missing := " ".join(package for module, package in wanted.items() if importlib.util.find_spec(module) is None):
        raise InputError(f"{purpose} needs more packages: pip install {missing}")
