"""One model in the executor: where it is, what has changed in it, and what is known about its calls."""

from __future__ import annotations

import threading
import time
from typing import Any, BinaryIO, Callable

from gpuslice._executor.graphs import Graphs
from gpuslice._executor.journal import Journal
from gpuslice._executor.link import Link
from gpuslice._executor.loading import Loaded
from gpuslice._executor.route import Route, Terms
from gpuslice._executor.state import Changed, State
from gpuslice._raised import headline
from gpuslice._tensors import best_device, bytes_of, import_torch, is_module, loaded_torch

# Each value of an argument that is no tensor makes a route.
_MOST_ROUTES = 256
_MOST_NOTES = 8
# Changes that took longer than this to save are next saved when the model is idle. In seconds.
_QUICK_SAVE = 0.005


class Served:
    def __init__(self, link: Link, order: dict[str, Any], loaded: Loaded, saved: dict[int, BinaryIO]) -> None:
        self._link = link
        self.target, self.scope, self.surroundings, self.is_declared, self.came_from_host = loaded
        self.name: str = order["name"]
        self.options: dict[str, Any] = order["options"]
        self.is_module = is_module(self.target)
        self.state = State(self.target, self.scope)
        self._journal = Journal(self.state, self.scope)
        if saved:
            self._journal.restore(saved)
        self.graphs = Graphs()
        self._routes: dict[bytes, Route] = {}
        self._reported: object = None
        # Held while it runs or changes. Another thread may move it to the host.
        self.lock = threading.RLock()
        self.flights = 0
        self.last_used = time.monotonic()
        self._on_host: list[tuple[Any, Any]] = []
        # After running out of memory: the most rows in a batch, and until when.
        self.row_limit = (0, 0.0)
        # The share whose call has changed it, and which has it to itself from then on.
        self.owner: int | None = None
        # The share whose calls have run since its large objects were last compared.
        self.unchecked: int | None = None
        self.is_unsaved = self._is_said_unsaved = False
        self._saves_quickly, self._save_failure = True, ""
        # Counts the times that what was known about its calls was dropped.
        self.epoch = 0
        self._note_mode()

    def _note_mode(self) -> None:
        # An exported module cannot change its mode, whatever its flags say.
        has_mode = self.is_module and "GraphModule" not in type(self.target).__name__
        parts = self.target.modules() if has_mode else ()
        is_training = any(getattr(part, "training", False) for part in parts)
        self.batches: bool = not is_training if self.options["batch"] is None else self.options["batch"]
        self.replays = not is_training and self.options["graphs"] is not False

    def route(self, key: bytes) -> Route:
        route = self._routes.pop(key, None) or Route(key, self._terms())
        self._routes[key] = route
        if len(self._routes) > _MOST_ROUTES:
            self.graphs.drop(self._routes.pop(next(iter(self._routes))).programs())
        return route

    def known_route(self, key: bytes) -> Route | None:
        return self._routes.get(key)

    def has_programs(self) -> bool:
        return any(route.programs() for route in self._routes.values())

    def _terms(self) -> Terms:
        devices = {storage.device.type for storage in self.state.storages.values()}
        is_on_card = "cuda" in devices or (self.is_declared and not devices)
        return Terms(
            self.target, self.options, wants_card=self.is_module or self.options["tensors"] or is_on_card
        )

    def note_changes(self, share: int, is_deliberate: bool = False) -> Changed:
        """After the model's code has run, and before its caller hears of that."""
        changed = self.state.check(large_too=is_deliberate)
        self._follow(changed, share)
        if is_deliberate:
            self.unchecked = None
        elif self.state.has_large:
            self.unchecked = share
        if self.is_unsaved and (self._saves_quickly or is_deliberate):
            self.save()
        if (self.is_unsaved or self.unchecked is not None) and not self._is_said_unsaved:
            self._is_said_unsaved = True
            self._link.report(op="unsaved")
        return changed

    def check_all(self, share: int, before_dropping: Callable[[], None]) -> None:
        """Finds changes that a check after a call would miss: in large objects, or by another thread."""
        by, self.unchecked = self.unchecked, None
        changed = self.state.check(large_too=by is not None, buffers_too=False)
        if changed:
            before_dropping()
        self._follow(changed, share if by is None else by)
        if self.is_unsaved and not self._is_said_unsaved:
            self._is_said_unsaved = True
            self._link.report(op="unsaved")

    def _follow(self, changed: Changed, share: int) -> None:
        if not changed:
            return
        self.is_unsaved = True
        if self.owner is None:
            self.owner = share
            self._link.report(op="changed", by=share)
        self.epoch += 1
        for route in self._routes.values():
            self.graphs.drop(route.forget(only_stale=changed is Changed.ELEMENTS))
        if changed is Changed.MORE:
            self._note_mode()

    def has_chores(self) -> bool:
        return (self._is_said_unsaved or self.is_unsaved) and not self._save_failure

    def do_chores(self) -> None:
        """When it is idle."""
        if self.unchecked is not None:
            self.check_all(self.unchecked, before_dropping=lambda: None)
        if self.is_unsaved:
            self.save()
        elif self._is_said_unsaved:
            self._is_said_unsaved = False
            self._link.report(op="saved", numbers=self._journal.numbers)
        self.report()

    def save(self) -> None:
        began = time.monotonic()
        try:
            file = self._journal.save()
        except Exception as error:
            self._saves_quickly, self._save_failure = False, headline(error)
            return
        with file:
            self._link.report(file, op="saved", numbers=self._journal.numbers)
        self.is_unsaved = self._is_said_unsaved = False
        self._saves_quickly, self._save_failure = time.monotonic() - began < _QUICK_SAVE, ""

    @property
    def is_on_host(self) -> bool:
        return bool(self._on_host)

    def _on_card(self) -> list[Any]:
        return [storage for storage in self.state.storages.values() if storage.device.type == "cuda"]

    def can_move(self) -> bool:
        return not (self.is_on_host or self.flights or self.has_chores()) and bool(self._on_card())

    def move_to_host(self, others: list[Served]) -> None:
        """Its storages are emptied and stay what they are, so all that refers to them stays right."""
        self.graphs.clear()
        self.state.forget_elements()
        for storage in self._on_card():
            is_shared = any(storage._cdata in other.state.by_storage for other in others)
            if storage.resizable() and not is_shared:
                self._on_host.append((storage, bytes_of(storage).cpu()))
                storage.resize_(0)
        self.report()

    def move_to_card(self) -> None:
        """If this raises, it still counts as being on the host."""
        while self._on_host:
            storage, elements = self._on_host[-1]
            storage.resize_(elements.numel())
            bytes_of(storage).copy_(elements)
            self._on_host.pop()
        self.state.note_tensors()
        self.report()

    def report(self) -> None:
        """Tells the sidecar what `status` shows, if that has changed."""
        routes = list(self._routes.values())
        refusals = [why for route in routes if (why := route.batch_refusal)]
        if not self.batches:
            is_off = self.options["batch"] is False
            refusals = ["batch is off" if is_off else "it is in training mode; call eval()"]
        is_batched = self.batches and any(
            route.is_concatenated or (route.programs() and not route.is_ragged) for route in routes
        )
        notes = [f"is not batched: {refusal}" for refusal in refusals]
        notes += [note for route in routes for note in route.notes(self.batches, self.replays)]
        if time.monotonic() < self.row_limit[1]:
            notes.append(f"ran out of memory, so its batches have at most {self.row_limit[0]} rows for now")
        if self._save_failure:
            notes.append(f"has changes that would be lost in a restart: {self._save_failure}")
        torch = loaded_torch()
        wants_card = self.is_module or self.options["tensors"]
        uses_card = wants_card or any(route.on_card for route in routes) or self._on_card()
        on_card = torch is not None and torch.cuda.is_initialized() and uses_card
        if wants_card and best_device() == "cpu":
            cause = "PyTorch finds no card" if import_torch().version.cuda else "this PyTorch has no CUDA"
            notes.append(f"runs on the CPU: {cause}")
        facts = {
            "device": "host" if self.is_on_host else "card" if on_card else "cpu",
            "batching": ("some" if is_batched else "no")
            if refusals
            else ("yes" if is_batched else "untested"),
            "graphs": len(self.graphs),
            "notes": [note.encode(errors="replace").decode() for note in dict.fromkeys(notes)][:_MOST_NOTES],
        }
        if facts != self._reported:
            self._reported = facts
            self._link.report(op="facts", facts=facts)
