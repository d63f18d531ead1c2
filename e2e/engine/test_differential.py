"""Random models, called by several callers at once, do all that the plain models do and nothing else.

SEEDS=FIRST:LAST chooses the models, for a longer run.
"""

import copy
import multiprocessing
import os
import pickle
import random

import gpuslice
import numpy as np
import pytest
import torch
from grammar import IMPURE, STATEFUL, Random, draw
from tools import entry, together

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:60").split(":")))
ROUNDS, CALLERS = 5, 12
# These come last, one after another, so that those which may have a slot get one.
REPEATS = 16


def seeded_call(model, call, seed):
    """The outcome, the arguments after it, and the caller's next random numbers."""
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    try:
        outcome = model(**call)
    except ValueError as error:
        outcome = error
    return outcome, call, (torch.rand(()).item(), random.random(), np.random.rand())


def in_a_worker(pickled):
    """By plain pickles, since a pool would put the tensors in shared memory."""
    return pickle.dumps(seeded_call(*pickle.loads(pickled)))


def comparable(outcome, call):
    arguments = {name: value.get_state() if name == "generator" else value for name, value in call.items()}
    arguments["notes"] = arguments.get("notes", ["before"])[1:]
    return (
        {"raised": torch.tensor(isinstance(outcome, ValueError))}
        | arguments
        | (outcome if isinstance(outcome, dict) else {})
    )


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6)


@pytest.fixture(scope="module")
def workers():
    with multiprocessing.get_context("fork").Pool(4, torch.set_num_threads, (1,)) as pool:
        yield pool


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_model_does_what_the_plain_one_does(seed, workers):
    plain, choose = Random(seed), random.Random(seed)
    shared = gpuslice.share(plain, name=f"random-{seed}")
    calls = [plain.make_call(choose, number) for number in range(ROUNDS * CALLERS + REPEATS)]
    own = pickle.loads(pickle.dumps(calls))
    if plain.has(draw):
        # Threads have one generator between them, so these callers are processes.
        sent = [pickle.dumps((shared, call, number)) for number, call in enumerate(calls)]
        got = list(map(pickle.loads, workers.map(in_a_worker, sent, 1)))
    else:
        rounds = [together(shared, calls[n * CALLERS : (n + 1) * CALLERS], 1)[0] for n in range(ROUNDS)]
        rounds.append([seeded_call(shared, call, 0)[0] for call in calls[-REPEATS:]])
        got = [(outcome, call, None) for outcome, call in zip(sum(rounds, []), calls)]

    order = list(shared.order) if plain.has(*STATEFUL) else range(len(calls))
    assert sorted(order) == list(range(len(calls)))
    for number in order:
        outcome, call, draws = got[number]
        if not isinstance(outcome, (dict, ValueError)):
            raise outcome
        if not own[number]["x"].isnan().any():
            wanted, wanted_call, wanted_draws = seeded_call(plain, own[number], number)
            assert_same(comparable(outcome, call), comparable(wanted, wanted_call))
            assert draws in (None, wanted_draws)
    after = copy.deepcopy(shared)
    assert (after.seen, after.log) == (plain.seen, plain.log)
    assert_same(after.state_dict(), plain.state_dict())
    if not plain.has(*IMPURE):
        found = entry(f"random-{seed}")
        assert found["batching"] == "yes" and not any("replay raised" in note for note in found["notes"]), (
            found["notes"]
        )
