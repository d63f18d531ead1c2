"""A snapshot is of its caller at the moment of `share`."""

import importlib
import os
import sys
import textwrap

import gpuslice
import pytest
import torch
from nets import Apply, encoder, sentence
from tools import assert_close
from torch import nn


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a module of the user's and imports it anew."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    before = set(sys.modules)

    def written(name, source):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return importlib.reload(sys.modules[name]) if name in sys.modules else importlib.import_module(name)

    yield written
    for name in set(sys.modules) - before:
        if str(tmp_path) in (getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""):
            del sys.modules[name]


USES = {
    "module": "import flags\ndef run(): return flags.SCALE",
    "function": "from flags import scale\ndef run(): return scale()",
    "late-import": "def run():\n    import flags\n    return flags.SCALE",
    "late-name": "def run():\n    from flags import SCALE\n    return SCALE",
    "by-name": "import flags\ndef run(): return getattr(flags, 'SC' + 'ALE'.upper(), 0)",
    "class": "from flags import Settings\ndef run(): return Settings.scale",
}


@pytest.mark.parametrize("use", USES)
def test_each_model_has_the_globals_of_its_own_moment(write, use):
    flags = write("flags", "SCALE = 1\ndef scale(): return SCALE\nclass Settings: scale = 1")
    net, shared = write("net", USES[use]), []
    for scale in (2, 3):
        flags.SCALE = flags.Settings.scale = scale
        shared.append(gpuslice.share(net.run))
    flags.SCALE = flags.Settings.scale = 4
    assert [model() for model in shared] == [2, 3]


def test_a_models_functions_share_their_globals_and_closures(write):
    source = """
        total = 0
        class Counter:
            def __init__(self):
                own = 0
                def add():
                    nonlocal own
                    own += 1
                self.add_own, self.own = add, lambda: own
            def add(self):
                global total
                total += 1
                self.add_own()
            def read(self):
                return total, self.own()
    """
    shared = gpuslice.share(write("counting", source).Counter())
    shared.add(), shared.add()
    assert shared.read() == (2, 2)


def test_a_global_that_cannot_be_pickled_comes_from_a_new_import(write):
    source = """
        import functools, sqlite3, threading
        base, lock, SCALE = sqlite3.connect(":memory:", check_same_thread=False), threading.Lock(), 1
        @functools.cache
        def two(): return base.execute("select 2").fetchone()[0]
        def run():
            with lock:
                return two() * SCALE
    """
    net = write("stored", source)
    net.SCALE = 5
    assert gpuslice.share(net.run)() == 10


def test_each_model_has_the_variables_and_folder_of_its_own_moment(tmp_path, monkeypatch):
    shared = []
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        monkeypatch.setenv("FLAVOUR", name)
        shared.append(gpuslice.share(lambda: (os.getenv("FLAVOUR"), os.path.basename(os.getcwd()))))
    assert [model() for model in shared * 2] == [("one", "one"), ("two", "two")] * 2


def test_a_patch_to_an_installed_class_counts_for_its_own_model_alone(monkeypatch):
    local, call = encoder(), sentence(5)
    before, wanted = gpuslice.share(local), local(**call).pooler_output
    monkeypatch.setattr(type(local.pooler), "forward", lambda self, states: states[:, 1])
    after = gpuslice.share(local)
    for _ in range(2):
        assert_close(after(**call).pooler_output, local(**call).pooler_output)
        assert_close(before(**call).pooler_output, wanted)


def test_each_model_has_its_sharers_default_type():
    ones = Apply(lambda self: torch.ones(1))
    single = gpuslice.share(ones)
    torch.set_default_dtype(torch.float64)
    try:
        double = gpuslice.share(ones)
    finally:
        torch.set_default_dtype(torch.float32)
    assert [model().dtype for model in (double, single) * 2] == [torch.float64, torch.float32] * 2


def test_a_cell_that_is_run_twice_shares_its_latest_class_and_name():
    shared = []
    for factor in (2, 3):

        class Draft(nn.Module):
            scale = factor

            def forward(self, x):
                return x * self.scale

        shared.append(gpuslice.share(Draft(), name="draft"))
    assert [int(model(torch.ones(1))) for model in (*shared, gpuslice.model("draft"))] == [2, 3, 3]


def test_a_function_that_belongs_to_no_module_can_be_shared() -> None:
    made = eval("lambda x: x + 1", {})
    assert made.__module__ is None
    assert gpuslice.share(made)(1) == 2
