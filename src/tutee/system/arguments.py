"""Checking the arguments of the Python API against their annotations."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeVar

from pydantic import AfterValidator, ConfigDict, ValidationError, validate_call

from tutee.system.errors import InputError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _without_zero_byte(path: Any) -> Any:
    if "\0" in os.fspath(path):
        raise ValueError("a path cannot hold a zero byte")
    return path


PathLike = Annotated[str | os.PathLike[str], AfterValidator(_without_zero_byte)]


def checking_arguments(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a wrong argument an `InputError` that names it."""
    validated = validate_call(config=ConfigDict(arbitrary_types_allowed=True))(function)
    parameters = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def checked(*given: Arguments.args, **named: Arguments.kwargs) -> Result:
        try:
            return validated(*given, **named)
        except ValidationError as error:
            if error.title not in (function.__name__, function.__qualname__):  # It came from within the call.
                raise
            problem = error.errors()[0]
            name = problem["loc"][0]
            if isinstance(name, int) and name < len(parameters):
                name = parameters[name]
            raise InputError(f"{name} = {problem['input']!r:.60}: {problem['msg'].lower()}") from None

    return checked
