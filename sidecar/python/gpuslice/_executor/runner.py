"""Replaying programs. On the card, a job is in flight from when it is queued until its results land."""

from __future__ import annotations

import collections
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuslice._executor import models, turns
from gpuslice._executor.card import Buffers, Card, pieces_of
from gpuslice._executor.failures import Spoiled, describe, is_out_of_memory
from gpuslice._executor.graphs import BrokenCapture, Graph, mend_after_broken_capture
from gpuslice._executor.jobs import Job, Shape
from gpuslice._executor.link import Link
from gpuslice._executor.served import Served
from gpuslice._layout import Array
from gpuslice._raised import headline
from gpuslice._tensors import loaded_torch, to_array, to_tensor

# A shape gets a graph at its second replay, or this many later if there was no memory for it.
_LATER = 1000
# Graphs have memory of their own, so the other runs' cache is emptied after this many of them in a row.
_SETTLED = 64


class Flight(NamedTuple):
    job: Job
    buffers: Buffers
    arrays: Sequence[Array]
    began: float
    is_graph: bool


class Runner:
    def __init__(self, link: Link, model: Served) -> None:
        self._link, self._model = link, model
        self._card: Card | None = None
        self.flights: collections.deque[Flight] = collections.deque()
        # When the card began the oldest flight.
        self.since = 0.0
        # Calls of the current batch that have not begun.
        self.unbegun = 0
        self.graphs_in_a_row = 0
        # Part of the current batch had no program yet, so what is left has a size that may never come again.
        self.is_leftover = False

    @property
    def card(self) -> Card:
        if self._card is None:
            turns.card.enter(turns.SHARED)
            try:
                self._card = Card.take()
            finally:
                turns.card.leave()
        return self._card

    def close(self) -> None:
        if self._card is not None:
            self._card.give_back()

    def has_room(self) -> bool:
        return not (self.unbegun or self.flights)

    def begin(self, job: Job) -> None:
        """If this raises, none of the job's requests has been answered."""
        began, shape = time.monotonic(), job.shape
        if not shape.program.stays_on_card:
            self.land_all()
            memory = np.empty(shape.inputs.size, np.uint8)
            job.gather(memory)
            job.deal(self.replay_from_host(shape, memory))
            shape.note_time(time.monotonic() - began)
            self.unbegun -= len(job.requests)
            return self._link.done(
                job.requests, shape.program.tail, time.monotonic() - began, self.has_room()
            )
        card, graph = self.card, self._model.graphs.get(shape)
        if graph is None and not self.is_leftover:
            graph = self.capture(shape)
        while len(self.flights) > 1:
            self.land()
        buffers = card.next_buffers()
        if graph is None:
            self.graphs_in_a_row = 0
            with Turn(self._model):
                buffer = card.buffer(shape.inputs.size)
                card.upload(buffers, job, buffer.data_ptr(), bool(self.flights))
                outputs = shape.replay(card.tensors(buffer, shape.inputs))
            pieces = pieces_of(shape.outputs, outputs)
            shape.runs += not self.is_leftover
        else:
            self.count_graphs(1)
            card.upload(buffers, job, graph.address, bool(self.flights))
            graph.replay()
            pieces, graph.last_used = graph.pieces, began
        arrays = card.download(buffers, shape.outputs, pieces, bool(self.flights))
        if not self.flights:
            self.since = time.monotonic()
        self.flights.append(Flight(job, buffers, arrays, began, graph is not None))
        self.unbegun -= len(job.requests)
        self._model.flights += 1

    def count_graphs(self, replayed: int) -> None:
        self.graphs_in_a_row += replayed
        if self.graphs_in_a_row - replayed < _SETTLED <= self.graphs_in_a_row:
            models.empty_cache()

    def replay_from_host(self, shape: Shape, memory: Array) -> list[Array]:
        """The results of a batch whose inputs have been gathered in `memory`."""
        inputs, self.graphs_in_a_row = shape.inputs, 0
        with Turn(self._model):
            tensors = map(to_tensor, inputs.views(memory), inputs.leaves)
            placed = [tensor.to(device) for tensor, device in zip(tensors, shape.program.input_devices)]
            outputs = shape.replay(placed)
            shape.runs += 1
            return list(map(to_array, outputs, shape.outputs.leaves))

    def has_landed(self) -> bool:
        return self.card.has_landed(self.flights[0].buffers)

    def land(self) -> None:
        """Waits for the oldest flight, and answers its requests."""
        job, buffers, arrays, began, is_graph = self.flights.popleft()
        try:
            self.card.await_landing(buffers)
            now, shape = time.monotonic(), job.shape
            shape.note_time(now - self.since)
            if is_graph and shape.tokens:
                shape.program.cuts.note(shape.tokens, now - self.since, now)
            self.since = now
            job.deal(arrays)
        except Exception as error:
            self.check_context(error)
            self._link.failed(job.requests, describe(error, f"finishing a call of {self._model.name}"))
        else:
            self._link.done(job.requests, shape.program.tail, now - began, self.has_room())
        self._model.last_used = time.monotonic()
        self._model.flights -= 1

    def land_all(self) -> None:
        while self.flights:
            self.land()

    def check_context(self, error: BaseException) -> None:
        """After a failure: raises `Spoiled`, or else leaves nothing in flight."""
        torch = loaded_torch()
        if self._card is not None and self._card.is_spoiled():
            raise Spoiled from error
        if self._card is None and torch is not None and torch.cuda.is_initialized():
            try:
                _ = self.card
            except Exception as failure:
                if not is_out_of_memory(failure):
                    raise Spoiled from error
        self.land_all()

    def capture(self, shape: Shape) -> Graph | None:
        """Only a program is captured, so a graph depends on nothing that the program does not."""
        model, route = self._model, shape.route
        is_due = model.replays and not route.graph_refusal and shape.runs > 0 and shape.inputs.size
        if not is_due or not model.graphs.make_room():
            return None
        self.land_all()
        with model.surroundings:
            if not turns.card.enter(object(), wait=False):
                return None
            try:
                model.graphs.capture(self.card, shape)
                shape.expected = 0.0
            except Exception as error:
                self.check_context(error)
                if isinstance(error, BrokenCapture):
                    mend_after_broken_capture()
                if is_out_of_memory(error):
                    shape.runs = -_LATER
                else:
                    route.graph_refusal = f"a capture raised {headline(error)}"
            finally:
                turns.card.leave()
        model.report()
        return model.graphs.get(shape)


class Turn:
    """The model's settings are in force, and no other model is being captured."""

    def __init__(self, model: Served) -> None:
        self._surroundings = model.surroundings

    def __enter__(self) -> None:
        self._surroundings.__enter__()
        turns.card.enter(turns.SHARED)

    def __exit__(self, *raised: Any) -> None:
        turns.card.leave()
        self._surroundings.__exit__()
