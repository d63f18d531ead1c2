"""Orders the checks, and prints what each one measured as soon as it ends."""

import itertools

import pytest

MARKERS = {
    "long": "takes most of a minute, so it starts first",
    "crowded": "starts dozens of processes, so it runs apart from the small checks",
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


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """xdist deals the first checks two at a time, so alternate long and short to give no worker two long."""
    long = [item for item in items if item.get_closest_marker("long")]
    short = [item for item in items if item not in long]
    items[:] = [item for pair in itertools.zip_longest(long, short) for item in pair if item]


@pytest.fixture
def figure(record_property):
    """Call it with a line of measurements, which is printed whether the check passes or fails."""
    return lambda text: record_property("figure", text)
