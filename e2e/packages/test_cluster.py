"""The image and the chart. The tests on a cluster run them; these show that the packages are whole."""

import json
import shutil
import sys
import tarfile

import pytest
from kit.packages import require
from kit.paths import ROOT, TOOLS

# A build of the product may be part of these.
pytestmark = pytest.mark.timeout(1200)
IMAGE = "example.test:5000/team/gpuslice"


@pytest.fixture
def own_storage(tmp_path):
    """Keeps buildah out of the machine's images and networks."""
    storage, settings = tmp_path / "storage.conf", tmp_path / "containers.conf"
    storage.write_text(f'[storage]\ndriver="vfs"\ngraphroot="{tmp_path}/graph"\nrunroot="{tmp_path}/run"\n')
    settings.write_text(f'[network]\nnetwork_config_dir = "{tmp_path}/networks"\n')
    return {"CONTAINERS_STORAGE_CONF": str(storage), "CONTAINERS_CONF": str(settings)}


def test_the_images_files_work_and_it_does_not_run_as_root(
    make, tool, own_storage, tmp_path, version, assert_it_works
):
    builder = require(shutil.which("buildah"), "buildah")
    archive = make("image", f"IMAGE={IMAGE}", "BASE=scratch", f"BUILDER={builder}", env=own_storage)
    tool("tar", "--extract", "--file", archive, "--directory", tmp_path)
    (manifest,) = json.loads((tmp_path / "manifest.json").read_text())
    for layer in manifest["Layers"]:
        tool("tar", "--extract", "--file", tmp_path / layer, "--directory", tmp_path)
    settings = json.loads((tmp_path / manifest["Config"]).read_text())["config"]
    assert (manifest["RepoTags"], settings["User"]) == ([f"{IMAGE}:{version}"], "65532:65532")
    assert version in tool(f"{tmp_path}{settings['Entrypoint'][0]}", "--version")
    assert_it_works(tmp_path / "usr/local", sys.executable)


def test_the_chart_is_whole_and_pulls_the_image_of_its_version(make, tool, version):
    chart = make("chart", f"IMAGE={IMAGE}")
    assert chart.name == f"gpuslice-{version}.tgz"
    with tarfile.open(chart) as packed:
        files = (path for path in (ROOT / "charts").rglob("*") if path.is_file())
        assert {str(path.relative_to(ROOT / "charts")) for path in files} <= set(packed.getnames())
    helm = shutil.which("helm") or TOOLS / "helm/bin/helm"
    rendered = tool(helm, "template", "gpuslice", chart, "--namespace=gpuslice", "--kube-version=1.34.0")
    assert f"{IMAGE}:{version}" in rendered and f"gpuslice:{version}" not in rendered.replace(IMAGE, "")


@pytest.mark.parametrize("image", ["example.test/gpuslice:1.0", "a|b", "example.test/Team/gpuslice"])
def test_a_name_that_is_no_repository_is_refused(tool, tmp_path, image):
    said = tool("make", "-C", ROOT, "chart", f"IMAGE={image}", f"PACKAGES={tmp_path}", status=2)
    assert "with no tag" in said and not any(tmp_path.iterdir())
