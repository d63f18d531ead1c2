"""The controller owns the webhooks' certificate."""

import json
import time
from base64 import b64decode, b64encode

import pytest
from kit.commands import Refused, output
from kit.waiting import wait_until

YEAR = 365 * 24 * 3600


def stored(install):
    return b64decode(install.namespace.get("secret", "gpuslice").get("data", {}).get("tls.crt", ""))


def is_trusted(install, certificate):
    kinds = ["mutatingwebhookconfiguration/gpuslice", "validatingwebhookconfiguration/gpuslice"]
    hooks = (hook for item in install.namespace.items(*kinds) for hook in item["webhooks"])
    return all(certificate in b64decode(hook["clientConfig"].get("caBundle", "")) for hook in hooks)


def expiries(install):
    scrapes = (install.namespace.metrics(pod["metadata"]["name"]) for pod in install.pods("controller"))
    return [scrape.value("gpuslice_certificate_expiry_timestamp_seconds") for scrape in scrapes]


def restarts(install):
    return {
        pod["metadata"]["uid"]: pod["status"]["containerStatuses"][0]["restartCount"]
        for pod in install.pods("controller")
    }


def store(install, data):
    install.namespace.kubectl(
        "patch", "secret", "gpuslice", "--type=merge", f"--patch={json.dumps({'data': data})}"
    )


def test_an_upgrade_keeps_the_certificate(install):
    before = stored(install)
    install.apply()
    assert before and stored(install) == before and is_trusted(install, before)


def test_a_certificate_near_its_end_is_renewed_with_no_restart_and_no_refusal(
    install, namespace, pods, tmp_path
):
    before, (expiry, *_) = restarts(install), expiries(install)
    files = {name: tmp_path / name for name in ("tls.crt", "tls.key")}
    request = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-days", "30", "-subj", "/CN=old"]
    output("openssl", *request, "-out", files["tls.crt"], "-keyout", files["tls.key"])
    store(install, {name: b64encode(path.read_bytes()).decode() for name, path in files.items()})

    def all_serve_a_new_one():
        try:
            namespace.admit(pods.pod("p", memory="1Gi"))
        except Refused as refusal:
            pytest.fail(f"a pod was refused meanwhile: {refusal}")
        return min(expiries(install)) > expiry

    wait_until(all_serve_a_new_one, "every replica to serve a new certificate")
    assert expiries(install) == pytest.approx([time.time() + YEAR] * len(before), abs=600)
    assert is_trusted(install, stored(install)) and restarts(install) == before


def test_an_emptied_secret_gets_a_new_certificate_that_the_api_server_trusts(install):
    before = stored(install)
    store(install, None)
    wait_until(lambda: stored(install) not in (b"", before), "a new certificate")
    wait_until(lambda: is_trusted(install, stored(install)), "it to be published")
    install.await_webhook()
