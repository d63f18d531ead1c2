"""The plugin alone, in folders of its own. This needs no cluster."""

from contextlib import closing
from http.client import HTTPConnection

from kit.paths import PLUGIN, ROOT
from kit.place import flags
from kit.ports import free_port, metrics
from kit.waiting import wait_until


def test_with_no_nvml_the_probe_fails_and_names_the_value_to_check(host, tmp_path):
    names = ["plugin_dir", "pod_resources_dir", "pods_dir", "builds_dir", "driver_dir"]
    port, folders = free_port(), {name: tmp_path / name for name in names}
    for folder in folders.values():
        folder.mkdir()
    host.start(PLUGIN, "node", *flags({**folders, "prefix": ROOT / "dist", "metrics_port": port}))

    def fails():
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/healthz")
            response = connection.getresponse()
            return response.status == 503 and b"check the chart's driver.libraryDir" in response.read()

    wait_until(fails, "the probe to fail", despite=OSError)
    assert metrics(port).value("gpuslice_node_offering_cards") == 0
