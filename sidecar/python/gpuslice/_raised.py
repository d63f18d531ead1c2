"""An exception on its way to another process."""

from __future__ import annotations

import contextlib
import os
import traceback
from typing import NamedTuple

from gpuslice import _errors, _pickling
from gpuslice._scope import Scope

# A failure must fit in a frame even if JSON spells each character in twelve bytes.
LONGEST = 5000
_PACKAGE = os.path.dirname(__file__)
# What built-in exceptions keep outside `args` and `__dict__`.
_FIELDS = ("errno", "strerror", "filename", "name", "encoding", "start", "end", "reason", "msg", "lineno")


def headline(error: BaseException) -> str:
    lines = traceback.format_exception_only(type(error), error)[0].strip().splitlines()
    return lines[0][:300]


def explain(error: BaseException, context: str) -> str:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(_PACKAGE):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    if len(text) > LONGEST:
        text = f"{text[: LONGEST // 5]}\n...\n{text[-LONGEST * 4 // 5 :]}"
    # A file's name may not be valid Unicode.
    return f"{headline(error)}\n{context[:700]}\n{text}".rstrip().encode(errors="replace").decode()


class Raised(NamedTuple):
    # Its class and the bases of that, each by its key.
    classes: list[str]
    message: str
    details: bytes
    # It began as this exception of the other side's, in a callback.
    token: int | None

    @classmethod
    def of(cls, error: BaseException, context: str, scope: Scope, token: int | None = None) -> Raised:
        keys = list(map(scope.name_of, type(error).__mro__))
        if type(error) in (_errors.Error, _errors.InvalidCall, _errors.Gone):
            return cls(keys[:1], str(error)[:LONGEST], b"", token)
        attributes = {
            **{name: getattr(error, name) for name in _FIELDS if hasattr(error, name)},
            **vars(error),
        }
        try:
            kept = {name: value for name, value in attributes.items() if _pickling.can_pickle(value, scope)}
            details = _pickling.dumps((error.args, kept), scope)
        except Exception:
            details = _pickling.dumps(((headline(error),), {}), scope)
        return cls(keys, explain(error, context), details, vars(error).get("_token", token))

    def rebuild(self, scope: Scope) -> Exception:
        classes = [scope.loaded_class(key) for key in self.classes]
        if not self.details:
            refusal: Exception = classes[0](self.message)
            return refusal
        args, attributes = (self.message,), {}
        # They may hold objects of a package that this process lacks.
        with contextlib.suppress(Exception):
            args, attributes = _pickling.loads(self.details, scope)
        return _errors.model_error(classes, self.message, args, {**attributes, "_token": self.token})
