"""The wheel, the tarball and a git URL each give a `gpuslice run` that works."""

import os
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from kit.paths import ROOT

# A build of the product may be part of any of these.
pytestmark = pytest.mark.timeout(1200)
# `PACKAGES_COLD=1` compiles the git URL from nothing, as a user's machine does. That takes minutes.
COLD = bool(os.environ.get("PACKAGES_COLD"))


@pytest.fixture(scope="module")
def wheel(make):
    return make("wheel")


@pytest.fixture(scope="module")
def tarball(make):
    return make("tarball")


def with_this_checkouts_cache(folder):
    """Cargo takes a source that is older than its output as built, so the clone's files are made old."""
    hook = folder / "post-checkout"
    hook.write_text("#!/bin/sh\nfind . -exec touch --no-dereference --date=2000-01-01 {} +\n")
    hook.chmod(0o755)
    return {
        "CARGO_TARGET_DIR": os.environ.get("CARGO_TARGET_DIR", str(ROOT / "target")),
        "LINKER_DIR": os.environ.get("LINKER_DIR", str(ROOT / ".tools/venv/bin")),
        **{"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "core.hooksPath", "GIT_CONFIG_VALUE_0": str(folder)},
    }


def test_from_the_wheel_it_works_and_uninstalls_without_a_trace(wheel, pip, assert_it_works):
    pip("install", "--no-compile", wheel)
    assert_it_works(pip.prefix, pip.prefix / "bin/python")
    assert_it_works(pip.prefix, sys.executable)  # As after pipx: this Python does not have the package.
    pip("uninstall", "--yes", "gpuslice")
    assert [path for path in pip.prefix.rglob("*gpuslice*") if path.is_file()] == []


def test_from_the_tarball_it_works_wherever_it_is_unpacked(tarball, tool, tmp_path, assert_it_works):
    tool("tar", "--extract", "--file", tarball, "--directory", tmp_path, "--strip-components=1")
    assert_it_works(tmp_path, sys.executable)


def test_from_a_git_url_it_works(repository, pip, tmp_path, assert_it_works):
    cache = {"CARGO_TARGET_DIR": str(tmp_path / "target")} if COLD else with_this_checkouts_cache(tmp_path)
    pip("install", "--no-compile", f"git+{repository.as_uri()}", env=cache)
    assert_it_works(pip.prefix, pip.prefix / "bin/python")


def test_both_carry_the_whole_client_the_completions_and_the_licence(
    wheel, tarball, version, assert_whole_client
):
    assert wheel.name == f"gpuslice-{version}-py3-none-manylinux_2_17_x86_64.manylinux2014_x86_64.whl"
    with zipfile.ZipFile(wheel) as zipped, tarfile.open(tarball) as tarred:
        for names in (zipped.namelist(), tarred.getnames()):
            assert_whole_client(names)
            assert {"LICENSE", "_gpuslice", "gpuslice.fish"} <= {Path(name).name for name in names}
