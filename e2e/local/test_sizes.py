"""Sizes and the other settings, on the command line."""

import pytest
from kit.sizes import GIB, MIB


@pytest.mark.parametrize(
    ("size", "cause", "likely"),
    [
        ("", "empty", "4Gi"),
        ("0", "zero", "4Gi"),
        ("-2Gi", "negative", "mean 2Gi"),
        ("4", "no unit", "mean 4Gi"),
        ("4096", "no unit", "mean 4096Mi"),
        ("500m", "milli", "mean 1Gi"),
        ("4gigs", "unknown unit", "mean 4Gi"),
        ("16Ei", "too large", "4Gi"),
        ("18446744073709551616", "too large", "4Gi"),
        ("4Mi", "smaller than one CUDA context", "mean 4Gi"),
    ],
)
def test_a_bad_size_is_refused_with_its_cause_and_the_likely_spelling(machine, size, cause, likely):
    done = machine.gpuslice("run", "--memory", size, "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (125, "")
    (line,) = done.stderr.splitlines()
    assert "--memory" in line and cause in line and likely in line


@pytest.mark.parametrize(
    ("size", "meant"),
    [("16Gi", 16 * GIB), ("4GiB", 4 * GIB), ("4gi", 4 * GIB), ("4 GB", 4 * 10**9), ("1.5Gi", 1536 * MIB)],
)
def test_a_plain_spelling_gives_the_budget_that_it_says(machine, size, meant):
    assert machine.run(memory=size).python().nvml_memory()["total"] == meant


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "--memory"),
        ("--memory 17Gi", "more than"),
        ("--memory 2Gi --reclaim all", "off, caches or processes"),
        ("--memory 2Gi --idle-after soon", "--idle-after"),
        ("--memory 2Gi --cards 2", "this machine has 1"),
        ("--memory 2Gi --cards -1", "not a number of cards"),
        ("--memory 2Gi --cards 0", "no card to budget"),
        ("--memory 2Gi --card 3", "does not name one card"),
        ("--memroy 2Gi", "--memory"),
    ],
)
def test_a_bad_setting_is_refused_before_the_command_runs(machine, flags, cause):
    done = machine.gpuslice("run", *flags.split(), "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (125, "")
    assert cause in done.stderr
