"""One kind of call to one model: how to make it, and the programs that may stand in for it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from gpuslice._call import LASTING, OPERATION
from gpuslice._executor import named
from gpuslice._executor.requests import Request
from gpuslice._layout import Layout, Leaf, Placement
from gpuslice._tensors import best_device, is_module

if TYPE_CHECKING:
    from gpuslice._executor.batching.padding import Padded
    from gpuslice._executor.batching.program import Guards, Program

_MOST_SHAPES = 512
_MOST_PATIENCE = 256
# The most ways that the calls of one shape may go, by what the model reads from their masks and indices.
_MOST_WAYS = 4
# A model is said to keep state once this many calls in a row have changed it. Fewer may fill a cache.
_STATEFUL = 3
RAGGED = "its tensors differ in their first axis"


class Terms(NamedTuple):
    target: Any
    options: dict[str, Any]
    # Whether tensors go to the card even if their caller had them on the host.
    wants_card: bool


class Way(NamedTuple):
    guards: Guards | None
    program: Program
    # Whether all of it stays right when only the elements of the model's tensors change.
    is_live: bool


class Route:
    def __init__(self, key: bytes, terms: Terms) -> None:
        self.key, self.layout = key, Layout(key)
        leaves, options = self.layout.leaves, terms.options
        header, _, self.structure = self.layout.structure.partition(b"\n")
        # For each leaf, its keyword or position, unless the structure says that.
        self.places: Sequence[int | str] | None = None
        self.is_named = not header
        self.number, self.member, keywords, self.modes, self._were_on_card = json.loads(
            header or '[0, "", null, [], []]'
        )
        if self.is_named:
            self.places = named.bind(
                terms.target, [leaf.name or "" for leaf in leaves], bool(options["inputs"])
            )
        elif keywords is not None:
            self.places = [*range(len(leaves) - len(keywords)), *keywords]
        self.is_operation = self.member.startswith(OPERATION)
        # The sidecar never puts calls together if it cannot count their rows.
        first_axes = {leaf.shape[:1] for leaf in leaves if leaf.kind in ("tensor", "array")}
        self.is_ragged = len(first_axes) > 1 and not self.is_operation
        self._wants_card = terms.wants_card and (not self.is_operation or self.member.startswith(LASTING))
        # Whether arrays become tensors, and whether the model has not said that it wants that.
        as_tensors = is_module(terms.target)
        self.converts = not self.is_operation and (
            options["tensors"] or (as_tensors and not options["arrays"])
        )
        self.guesses = self.converts and not options["tensors"] and not self.is_named
        self.devices = [self.device_of(number, leaf) for number, leaf in enumerate(leaves)]
        self.on_card = "cuda" in self.devices
        self.returns_arrays = self.converts and {leaf.kind for leaf in leaves} == {"array"}
        self._placements: dict[tuple[int, int], Placement] = {}
        self._seen: dict[tuple[int, int], None] = {}
        self.calls = self.changing_calls = 0
        # Some batch has had several of its calls.
        self.has_company = False
        # A watched call did nothing that anyone outside could see.
        self.is_quiet = False
        self._ways: dict[tuple[int, int], list[Way]] = {}
        self.padded: list[Padded] = []
        # What its rows are padded to. Short rows are padded only as far as the longest that has come.
        self.width = 0 if self.layout.width <= 128 else self.layout.width
        # How many calls to let pass before it records again, and how many have.
        self._patience = self._passed = 0
        self.forget(only_stale=False)

    def device_of(self, number: int, leaf: Leaf) -> str | None:
        """Where the model gets a leaf as a tensor, or None if it gets an array."""
        if leaf.kind == "tensor" or (leaf.kind == "array" and (self.converts or leaf.dtype == "bfloat16")):
            return best_device() if self._wants_card or number in self._were_on_card else "cpu"
        return None

    def placement(self, rows: int, length: int) -> Placement:
        """The leaves of one call, as its caller sent them."""
        found = self._placements.get((rows, length))
        if found is None:
            if len(self._placements) >= _MOST_SHAPES:
                self._placements.clear()
            found = self.layout.placement(rows, length)
            if self.layout.stacked:
                found = Placement([leaf._replace(shape=leaf.shape[1:]) for leaf in found.leaves])
            self._placements[rows, length] = found
        return found

    def arguments(self, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        placed = dict(zip(self.places or (), values))
        kwargs = {place: value for place, value in placed.items() if isinstance(place, str)}
        return [placed[position] for position in range(len(placed) - len(kwargs))], kwargs

    def program_for(self, request: Request) -> Program | None:
        for guards, program, _ in self._ways.get((request.rows, request.length), ()):
            if guards is None or guards.hold(
                self.placement(request.rows, request.length).views(request.segment.memory)
            ):
                return program
        return None

    def program_for_all(self, rows: int, length: int) -> Program | None:
        """The one that every call of this shape gets, whatever its data, unless it is padded."""
        for guards, program, _ in self._ways.get((rows, length), ()):
            return None if guards is not None or program.width else program
        return None

    def programs(self) -> set[Program]:
        return {way.program for ways in self._ways.values() for way in ways}

    def is_worth_recording(self, request: Request) -> bool:
        """Not its first call, which may fill caches, and not a shape that may never come again."""
        shape = request.rows, request.length
        is_known = shape in self._seen or bool(self.layout.width and self.calls)
        self._seen[shape] = None
        if len(self._seen) > _MOST_SHAPES:
            del self._seen[next(iter(self._seen))]
        has_room = len(self._ways.get(shape, ())) < _MOST_WAYS and len(self._ways) < _MOST_SHAPES
        self._passed += 1
        return (
            is_known
            and has_room
            and self._passed > self._patience
            and not self.refusal
            and not self.changing_calls
        )

    def add(self, request: Request, way: Way) -> None:
        self._ways.setdefault((request.rows, request.length), []).append(way)

    def widen(self, length: int) -> set[Program]:
        """Returns the programs that are too narrow from now on."""
        if length <= self.width:
            return set()
        narrow = {program for program in self.programs() if program.width}
        self.width, self.padded = -(-length // 32) * 32, []
        for ways in self._ways.values():
            ways[:] = [way for way in ways if way.program not in narrow]
        return narrow

    def refuse(self, why: str) -> None:
        """The programs that it has stay right, but it gets no more."""
        self._refusal = why

    def discard(self, program: Program, why: str) -> None:
        for ways in self._ways.values():
            ways[:] = [way for way in ways if way.program is not program]
        if program.width:
            self.padding_refusal, self.padded = why, []
        else:
            self.refuse(why)

    @property
    def refusal(self) -> str:
        return "its calls change its state" if self.changing_calls >= _STATEFUL else self._refusal

    @property
    def batch_refusal(self) -> str:
        if self.is_ragged:
            return RAGGED
        return "" if self.is_concatenated else self.refusal

    def forget(self, only_stale: bool) -> set[Program]:
        """The model has changed. Returns the programs that may no longer stand in for it."""
        before = self.programs()
        for ways in self._ways.values():
            ways[:] = [way for way in ways if only_stale and way.is_live]
        self.padded = []
        if not only_stale:
            self._refusal = self.padding_refusal = self.graph_refusal = ""
            self.is_concatenated = False
            # With `batch: true`: a call's own results, and whether calls could not be put together.
            self.lone: tuple[int, bytes, tuple[Leaf, ...]] | None = None
            self.promise_failure = ""
        dropped = before - self.programs()
        if dropped:
            # Recording costs several calls' time, and is wasted on a model that changes again at once.
            was_used = any(program.shapes for program in dropped)
            self._patience, self._passed = 0 if was_used else min(4 * self._patience + 1, _MOST_PATIENCE), 0
        return dropped

    def notes(self, batches: bool, replays: bool) -> list[str]:
        found = []
        if batches and self.padding_refusal and not self.padded:
            found.append(f"is batched only with rows of one length: {self.padding_refusal}")
        if batches and self.promise_failure:
            found.append(f"is not batched: {self.promise_failure}")
        uses_host = not all(program.stays_on_card for program in self.programs())
        why = self.graph_refusal or self.refusal or ("some of its work is on the host" if uses_host else "")
        if replays and self.on_card and why:
            found.append(f"runs without CUDA graphs: {why}")
        return found
