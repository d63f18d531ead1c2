"""A batch is cut short of a step in its time, and the calls that were cut off get their own answers."""

import multiprocessing
import random

import gpuslice
import pytest
import torch
from gpuslice._executor.cuts import Cuts, packed_tokens
from nets import encoder, sentence
from tools import assert_close, entry, wait_until


def timed(seconds, now=0.0, times=3):
    cuts = Cuts(128)
    for tokens in range(128, 4097, 128):
        for _ in range(times):
            cuts.note(tokens, seconds(tokens), now)
    return cuts


def stepped(tokens):
    return 0.007 if tokens <= 1408 else 0.0104


@pytest.mark.parametrize(("calls", "run"), [(18, 18), (20, 20), (21, 20), (26, 20), (28, 28)])
def test_a_batch_just_past_a_step_is_cut_there(calls, run):
    assert timed(stepped).count_to_run([70] * calls, 1.0) == run


def test_a_time_that_rises_evenly_cuts_off_only_the_rounding():
    cuts, chance = timed(lambda tokens: 0.001 + tokens * 5e-6), random.Random(1)
    for _ in range(300):
        lengths = [chance.randint(16, 128) for _ in range(chance.randint(16, 32))]
        kept = lengths[: cuts.count_to_run(lengths, 1.0)]
        assert packed_tokens(lengths, 128) - packed_tokens(kept, 128) <= 256


def test_a_cut_keeps_two_thirds_of_the_tokens():
    cuts = timed(lambda tokens: 0.001 if tokens <= 640 else 1.0)
    assert (cuts.count_to_run([64] * 14, 1.0), cuts.count_to_run([64] * 16, 1.0)) == (10, 16)


def test_times_that_are_few_old_or_stray_cut_nothing():
    stray = timed(lambda tokens: 0.007)
    stray.note(1536, 1.0, 0.0)
    for cuts, now in [(timed(stepped, times=2), 1.0), (timed(stepped), 6.0), (stray, 1.0)]:
        assert cuts.count_to_run([70] * 21, now) == 21


def cut_in_half(is_on):
    """In the executor. Returns how many cuts there have been."""
    from gpuslice._executor.cuts import Cuts

    def half(self, lengths, now):
        Cuts.made += len(lengths) > 1
        return -(-len(lengths) // 2)

    if not hasattr(Cuts, "usual"):
        Cuts.usual, Cuts.made = Cuts.count_to_run, 0
    Cuts.count_to_run = half if is_on else Cuts.usual
    return Cuts.made


def compare(shared, length):
    torch.set_num_threads(1)
    torch.manual_seed(length)
    call = sentence(length)
    expected = LOCAL[0](**call)
    for _ in range(100):
        assert_close(shared(**call), expected)


LOCAL = []


@pytest.mark.card
def test_calls_that_are_cut_off_get_their_own_answers_once():
    LOCAL[:] = [encoder()]
    shared, cutting, rounds = gpuslice.share(LOCAL[0], name="cut"), gpuslice.share(cut_in_half), []

    def has_cut():
        rounds.append(pool.starmap(compare, [(shared, length) for length in range(10, 50, 2)], 1))
        return cutting(True) > 20

    cutting(True)
    try:
        with multiprocessing.get_context("fork").Pool(20) as pool:
            wait_until(has_cut)
    finally:
        cutting(False)
    assert entry("cut")["requests"] == 2000 * len(rounds)
