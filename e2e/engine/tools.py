"""What the tests have in common."""

import asyncio
import contextlib
import functools
import json
import os
import signal
import subprocess
import threading

import torch
from kit import proc, waiting

GPUSLICE = os.path.join(os.environ["GPUSLICE_DIR"], "gpuslice")


def command(*arguments):
    return subprocess.run([GPUSLICE, *arguments], check=True, capture_output=True, text=True).stdout


def status():
    """The command leaves the engine out if the sidecar is off the CPU for a second."""

    def with_the_engine():
        report = json.loads(command("status", "--json"))
        return report.get("engine") and report

    return waiting.wait_until(with_the_engine, "the engine to answer")


ON_CARD = bool(status()["cards"])


def entry(name):
    return next((model for model in status()["engine"]["models"] if model["name"] == name), None)


def notes(name):
    return "\n".join(entry(name)["notes"])


def executors():
    return [p for p in status()["processes"] if "gpuslice._executor" in p["command"] and p["state"] != "dead"]


def executor():
    (found,) = executors()
    return found


@contextlib.contextmanager
def stopped(pids):
    """For a second at most, in case the caller blocks on one of them."""

    def send(number):
        for pid in pids:
            proc.signal(pid, number)

    send(signal.SIGSTOP)
    at_last = threading.Timer(1, send, [signal.SIGCONT])
    at_last.start()
    try:
        yield
    finally:
        at_last.cancel()
        at_last.join()
        send(signal.SIGCONT)


# Some waits are for a new executor, which imports PyTorch.
wait_until = functools.partial(
    waiting.wait_until, what=lambda: f"a change in\n{command('status')}", patience=4 * waiting.PATIENCE
)


def together(model, calls, rounds=4):
    """Makes the calls at once, so that they can be batched. Returns each round's results or exceptions."""

    def begin(call):
        if isinstance(call, dict):
            return model.call_async(**call)
        return model.call_async(*call) if type(call) is tuple else model.call_async(call)

    async def one_round(pids):
        # On a busy machine, the executor could otherwise answer each call before the next is sent.
        with stopped(pids):
            results = asyncio.gather(*map(begin, calls), return_exceptions=True)
            await asyncio.sleep(0.005)
        return await results

    async def all_rounds(pids):
        return [await one_round(pids) for _ in range(rounds)]

    return asyncio.run(all_rounds([found["pid"] for found in executors()]))


def assert_close(actual, expected):
    """The card may compute in TF32."""
    tolerance = 5e-3 if ON_CARD else 1e-4
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_same_answers(shared, local, calls, rounds=4):
    expected = [local(**call) if isinstance(call, dict) else local(call) for call in calls]
    for results in together(shared, calls, rounds):
        for result, wanted in zip(results, expected):
            if isinstance(result, BaseException):
                raise result
            assert_close(result, wanted)
