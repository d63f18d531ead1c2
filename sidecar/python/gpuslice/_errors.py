"""What a call of the engine can raise."""

from __future__ import annotations

import builtins
import contextlib
import functools
from collections.abc import Iterable
from typing import Any, cast


class Error(RuntimeError):
    """Any failure of the engine."""


class Unavailable(Error):
    """There is no engine, or it lost the request. The call may or may not have run."""


class Overloaded(Error):
    """A queue or a table is full. The call did not run."""


class UnknownModel(Error, LookupError):
    """The engine has no such model."""


class InvalidCall(Error, ValueError):
    """The request is malformed or too large, or one of its arguments cannot work as in a local call."""


class Gone(InvalidCall):
    """A part that was got from a proxy has since been taken out of the model."""


class Timeout(Error, TimeoutError):
    """No answer came in time. The call may still run."""


class ModelError(Error):
    """The model raised an exception. The message has its traceback.

    It is also of that exception's own class, with its arguments and attributes, so `except` keeps working.
    """

    _message = ""
    _also: type = Exception

    def __str__(self) -> str:
        return self._message or super().__str__()

    def __reduce__(self) -> tuple[Any, ...]:
        return model_error, ([self._also], str(self), self.args, vars(self))


# These would end the caller's loop without a word.
_UNFIT = (StopIteration, StopAsyncIteration)


@functools.lru_cache(maxsize=256)
def _joined(base: Any) -> type[ModelError]:
    return type("ModelError", (ModelError, base), {"_also": base, "__module__": "gpuslice"})


def model_error(
    classes: Iterable[Any], message: str, args: tuple[Any, ...], attributes: dict[str, Any]
) -> ModelError:
    """An error that is also of the first of `classes` that allows it. No constructor of the user's runs."""
    error = ModelError()
    for base in classes:
        if isinstance(base, type) and issubclass(base, Exception) and not issubclass(base, _UNFIT):
            with contextlib.suppress(TypeError):
                kind = layout = _joined(cast(Any, base))
                while layout.__module__ != "builtins":
                    layout = cast(Any, layout.__base__)
                error = layout.__new__(kind)
                break
    error.args = args
    for name, value in attributes.items():
        with contextlib.suppress(AttributeError, TypeError):
            object.__setattr__(error, name, value)
    error._message = message
    return error


def from_failure(failure: dict[str, Any]) -> Error:
    kinds = {"invalid": InvalidCall, "unknown": UnknownModel, "full": Overloaded, "unavailable": Unavailable}
    detail, message = failure.get("detail") or {}, failure["message"]
    if failure["code"] == "model":
        return model_error([getattr(builtins, detail.get("builtin", ""), None)], message, (message,), {})
    return kinds.get(failure["code"], Error)(message)


for _kind in (Error, Unavailable, Overloaded, UnknownModel, InvalidCall, Timeout, ModelError):
    _kind.__module__ = "gpuslice"
