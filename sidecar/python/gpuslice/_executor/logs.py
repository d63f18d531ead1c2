"""What a shared model logs goes to its caller's handlers, at the levels that its sharer had set."""

from __future__ import annotations

import logging
import threading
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
