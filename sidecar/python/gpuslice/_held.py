"""What a plain pickle refuses, and only a model's own copy can have: locks, weak references and the like."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from gpuslice._scope import Scope

_REENTRANT = type(threading.RLock())
_LOCKS = (type(threading.Lock()), _REENTRANT)


def reduce(value: Any, scope: Scope) -> tuple[Any, ...] | None:
    kind = type(value)
    if kind in _LOCKS:
        # They guard the copy, so they start open.
        return _lock, (kind is _REENTRANT,)
    if kind is threading.local:
        return kind, (), dict(vars(value)) or None, None, None, _fill
    if kind is weakref.ref:
        return _reference, (scope, value())
    if kind in weakref.ProxyTypes:
        return _proxy, (scope, value.__repr__.__self__)
    if kind in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
        return kind, (), (scope, list(value.items())), None, None, _fill_weakly
    return None


def _lock(is_reentrant: bool) -> object:
    return threading.RLock() if is_reentrant else threading.Lock()


def _fill(local: Any, attributes: dict[str, Any]) -> None:
    vars(local).update(attributes)


def _reference(scope: Scope, target: Any) -> Any:
    scope.kept.append(target)
    return weakref.ref(set() if target is None else target)


def _proxy(scope: Scope, target: Any) -> Any:
    scope.kept.append(target)
    return weakref.proxy(target)


def _fill_weakly(mapping: Any, state: tuple[Scope, list[Any]]) -> None:
    state[0].kept.extend(state[1])
    mapping.update(state[1])
