"""What a shared model logs goes to its caller's handlers, at the levels that its sharer had set.

What any model warns of goes back with its results, so a replay warns as the recorded call did.
"""

from __future__ import annotations

import functools
import logging
import threading
import warnings
from typing import Any

from gpuslice import _callbacks
from gpuslice._executor import draws
from gpuslice._executor.caller import current
from gpuslice._kinds import VALUES


class Thread(threading.local):
    # By the logger's name. A declared model sets up its own logging.
    levels: dict[str, int] | None = None


thread = Thread()


def _level(logger: logging.Logger, levels: dict[str, int]) -> int:
    name, own = logger.name, logging.root.manager.loggerDict
    while name:
        if level := levels.get(name) or getattr(own.get(name), "level", 0):
            return int(level)
        name = name.rpartition(".")[0]
    return levels.get("root", logging.NOTSET)


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    fields = {**vars(record), "msg": record.getMessage(), "args": None, "exc_info": None}
    if record.exc_info:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    return {name: value if type(value) in VALUES else str(value) for name, value in fields.items()}


def prepare_warnings() -> None:
    """The filters that count are the caller's, and those that the model adds."""
    usual = warnings.showwarning

    @functools.lru_cache(maxsize=1024)
    def show_once(text: str, category: type[Warning], file: str, line: int) -> None:
        if not issubclass(category, (DeprecationWarning, PendingDeprecationWarning, ImportWarning)):
            usual(text, category, file, line)

    def show(
        message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None
    ) -> None:
        caller, warning = current.caller, (str(message), category, filename, lineno)
        if caller is None or not caller.note_warning(*warning):
            show_once(*warning)

    warnings.simplefilter("always")
    # The collector raises these, in whichever call it happens to run.
    warnings.simplefilter("ignore", ResourceWarning)
    warnings.showwarning = show


def prepare() -> None:
    is_enabled, handle = logging.Logger.isEnabledFor, logging.Logger.handle

    def is_enabled_for_model(logger: logging.Logger, level: int) -> bool:
        return is_enabled(logger, level) if thread.levels is None else level >= _level(logger, thread.levels)

    def handle_in_caller(logger: logging.Logger, record: logging.LogRecord) -> None:
        caller = current.caller
        if thread.levels is None or caller is None or caller.has_left or not draws.thread.may_ask:
            return handle(logger, record)
        try:
            fields = _fields(record)
        except Exception:
            return handle(logger, record)  # It reports the fault in its own way.
        caller.ask(_callbacks.log, fields)

    logging.Logger.isEnabledFor = is_enabled_for_model  # type: ignore[assignment, method-assign]
    logging.Logger.handle = handle_in_caller  # type: ignore[assignment, method-assign]
