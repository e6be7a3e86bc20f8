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


class NetworkNeeded(InputError):
    """The weights belong to the user's own network, which has not been given."""


class UnreadableImage(InputError):
    """One image cannot be decoded, or does not fit the rest of the data."""


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """Return the error for a name that does not exist. It suggests the nearest name, or lists them if they are few."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.6)
    if nearest:
        return InputError(f"unknown {what} '{name}'; did you mean '{nearest[0]}'?")
    if 0 < len(choices) <= 20:
        return InputError(f"unknown {what} '{name}'; choose from {', '.join(choices)}")
    return InputError(f"unknown {what} '{name}'")


def first_line(error: BaseException) -> str:
    """Return what another library's exception says, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def is_exhaustion(error: BaseException) -> bool:
    """Return whether the error says that memory ran out."""
    if isinstance(error, RuntimeError):  # torch raises no MemoryError.
        phrases = ("can't allocate memory", "not enough memory", "out of memory", "size calculation overflowed")
        return any(phrase in str(error) for phrase in phrases)
    return isinstance(error, MemoryError)


def some(names: Iterable[str], most: int = 4) -> str:
    """List the first few names, and say how many more there are."""
    listed = list(names)
    shown = ", ".join(listed[:most])
    if len(listed) > most:
        return f"{shown} and {len(listed) - most} more"
    return shown


def printable(text: str) -> str:
    """Escape the control characters, and the bytes that are not text, which a file's name may hold."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def require(purpose: str, *packages: str, **modules: str) -> None:
    """Refuse a feature whose optional packages are missing, before any work is done.

    Args:
        purpose: The feature, as the message names it.
        packages: Packages that are imported by the name that pip knows them by.
        modules: Other packages, each as `module="name in pip"`.
    """
    wanted = {package: package for package in packages} | modules
    missing = [package for module, package in wanted.items() if importlib.util.find_spec(module) is None]
    if missing:
        raise InputError(f"{purpose} needs more packages: pip install {' '.join(missing)}")
