"""Gives the checks the real card, names their groups, and prints what each measured as soon as it ends."""

import os

import pytest

MARKERS = {
    "parks": "parks over and over, which stalls other processes' driver calls, so it runs apart",
    "crowded": "starts dozens of processes, so it runs apart",
    "timed": "reports a time, so it has the machine to itself",
}


class FigurePrinter:
    def __init__(self, config):
        self.config = config

    def pytest_runtest_logreport(self, report):
        if report.when != "call":
            return
        terminal = self.config.pluginmanager.get_plugin("terminalreporter")
        terminal.write(f"\n{report.outcome} in {report.duration:.0f} s: {report.head_line}\n")
        for _, text in report.user_properties:
            terminal.write(f"    {text}\n", flush=True)


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(FigurePrinter(config))


@pytest.fixture
def host_environment():
    return os.environ


@pytest.fixture
def machine(host):
    """This one, with its real card."""
    return host


@pytest.fixture
def figure(record_property):
    """Call it with a line of measurements, which is printed whether the check passes or fails."""
    return lambda text: record_property("figure", text)
