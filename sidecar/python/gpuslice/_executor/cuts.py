"""Where to cut a batch of packed tokens, so that the card gets the most done.

A card works through a matrix product in waves of tiles, so a batch's time rises in steps. One token past a
step can cost half as much again. The steps depend on the model and the card, so they are measured.
"""

from __future__ import annotations

import collections
import itertools
import statistics
from collections.abc import Sequence

# A count of tokens has a known time once it has been timed this often. One time may be far off.
_TIMINGS = 3
# Seconds after which it must be timed again. It may have been slow only because a neighbour had the card.
_FRESH = 5.0
# A cut must get this much more done in a second, and keep this much of the tokens.
_GAIN, _KEPT = 1.1, 2 / 3


def packed_tokens(lengths: Sequence[int], width: int) -> int:
    """Rounded up, as each count needs a graph. It is 0 if too little of the batch is padding."""
    real = sum(lengths)
    step = 32 if real <= 128 else 64 if real <= 512 else max(128, 1 << real.bit_length() - 4)
    tokens = -(-real // step) * step
    return tokens if 8 * tokens <= 7 * len(lengths) * width else 0


class Cuts:
    """For one program, whose rows are padded to `width`."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._times: dict[int, collections.deque[float]] = {}
        self._timed_at: dict[int, float] = {}

    def note(self, tokens: int, seconds: float, now: float) -> None:
        self._times.setdefault(tokens, collections.deque(maxlen=_TIMINGS)).append(seconds)
        self._timed_at[tokens] = now

    def count_to_run(self, lengths: Sequence[int], now: float) -> int:
        """How many of the first calls. A batch whose time is not known runs whole, and so gets timed."""
        chosen, best = len(lengths), _GAIN * self._speed(lengths, now)
        sums = list(itertools.accumulate(lengths))
        for count in range(len(lengths) - 1, 0, -1):
            if not best or sums[count - 1] < _KEPT * sums[-1]:
                break
            if (speed := self._speed(lengths[:count], now)) > best:
                chosen, best = count, speed
        return chosen

    def _speed(self, lengths: Sequence[int], now: float) -> float:
        """In real tokens a second, or 0 if it is not known."""
        tokens = packed_tokens(lengths, self._width)
        times = self._times.get(tokens, ())
        is_known = tokens and len(times) == _TIMINGS and now - self._timed_at[tokens] < _FRESH
        return sum(lengths) / max(statistics.median(times), 1e-9) if is_known else 0.0
