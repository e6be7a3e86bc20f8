"""Checking the arguments of the Python API against their annotations."""

import functools
import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, ParamSpec, TypeVar

from pydantic import AfterValidator, BeforeValidator, ConfigDict, ValidationError, validate_call

from tutee.system.errors import InputError

Arguments = ParamSpec("Arguments")
Item = TypeVar("Item")
Result = TypeVar("Result")


def _without_zero_byte(path: Any) -> Any:
    if "\0" in os.fspath(path):
        raise ValueError("a path cannot hold a zero byte")
    return path


def _listed(value: Any) -> Any:
    if isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping):
        return list(value)
    return value


PathLike = Annotated[str | os.PathLike[str], AfterValidator(_without_zero_byte)]
OneOrMore = Annotated[Item | Sequence[Item], BeforeValidator(_listed)]
"""One value, or any collection of them, such as a list, a set or an array."""


def checking_arguments(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a wrong argument an `InputError` that names it."""
    # Deferred, so that a command does not wait for the checks of all the other verbs to be built.
    validated = validate_call(config=ConfigDict(arbitrary_types_allowed=True, defer_build=True))(function)
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*given: Arguments.args, **named: Arguments.kwargs) -> Result:
        signature.bind(*given, **named)  # A missing or a surplus argument is Python's own TypeError.
        try:
            return validated(*given, **named)
        except ValidationError as error:
            if error.title not in (function.__name__, function.__qualname__):  # It came from within the call.
                raise
            raise _refusal(error, list(signature.parameters)) from None

    return checked


def _refusal(error: ValidationError, parameters: list[str]) -> InputError:
    first, *_ = problems = error.errors()
    place = first["loc"][0]
    name = parameters[place] if isinstance(place, int) else place
    reasons = dict.fromkeys(problem["msg"].lower() for problem in problems if problem["loc"][0] == place)
    return InputError(f"{name} = {first['input']!r:.60}: {'; or '.join(reasons)}")
