"""The controller owns the webhooks' certificate."""

from harness.install import CHART
from harness.kube import until


def stored(install):
    return install.namespace.get("secret", "gpuslice").get("data", {}).get("tls.crt")


def published(install):
    kinds = ["mutatingwebhookconfiguration/gpuslice", "validatingwebhookconfiguration/gpuslice"]
    configurations = install.namespace.get(*kinds)["items"]
    return {hook["clientConfig"].get("caBundle") for item in configurations for hook in item["webhooks"]}


def test_an_upgrade_keeps_the_certificate(install):
    before = stored(install)
    install.namespace.helm("upgrade", "gpuslice", CHART, "--reuse-values")
    assert before and stored(install) == before and published(install) == {before}


def test_an_emptied_secret_gets_a_new_certificate_that_the_api_server_trusts(install):
    before = stored(install)
    install.namespace.kubectl("patch", "secret", "gpuslice", "--type=merge", '--patch={"data": null}')
    until("a new certificate", lambda: stored(install) not in (None, before))
    until("it to be published", lambda: published(install) == {stored(install)})
    install.await_webhook()
