"""What the node plugin offers, picks, checks and cleans up."""

import json
from contextlib import contextmanager

import pytest
from kit.cluster.install import ACCESS
from kit.cluster.kube import Namespace
from kit.cluster.plugin import RECORD, Plugin
from kit.cluster.process import WORKLOAD, answers, fills_budget
from kit.commands import Refused
from kit.sizes import WHOLE_CARD
from kit.waiting import wait_for, wait_until


@contextmanager
def unchecked(install):
    """Lets pods with the label `unchecked` past the validating webhooks, as static pods go."""

    def select(selector):
        kind = ["validatingwebhookconfiguration", "gpuslice"]
        places = range(len(install.namespace.get(*kind)["webhooks"]))
        patch = [{"op": "add", "path": f"/webhooks/{at}/objectSelector", "value": selector} for at in places]
        install.namespace.kubectl("patch", *kind, "--type=json", f"--patch={json.dumps(patch)}")

    select({"matchExpressions": [{"key": "unchecked", "operator": "DoesNotExist"}]})
    try:
        yield
    finally:
        select({})


def bind(namespace, pod, node, plan):
    """Does the scheduler's part, for a pod that it is kept from placing. Returns the pod's UID."""
    nobody = {"labelSelector": {"matchLabels": {"no": "such"}}, "topologyKey": "kubernetes.io/hostname"}
    pod["spec"]["affinity"] = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [nobody]}}
    uid = namespace.create(pod)["metadata"]["uid"]
    metadata = {
        "name": pod["metadata"]["name"],
        "annotations": {"placement.gpuslice.io/plan": ",".join(plan)},
    }
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": {"name": node.name}}
    namespace.create(binding)
    return uid


def test_what_the_driver_reserves_is_not_offered(install, node):
    assert Plugin(install, node.name).await_offer(*[WHOLE_CARD] * 4) == [""] * 4
    Plugin(install, node.name).await_allocatable(4 * WHOLE_CARD)


def test_pods_of_one_slice_count_each_get_their_own_plan_or_else_cards_that_fit(
    empty_cards, install, namespace, pods, node
):
    cards = node.uuids()
    gone = "GPU-00000000-0000-0000-0000-000000000000"
    plans = {"one": [cards[3]], "two": [cards[0], cards[2]], "other": [cards[1]], "astray": [cards[0], gone]}
    uids = {}
    for name, plan in plans.items():
        pod = pods.pod(name, memory=f"{2048 // len(plan)}Mi", cards=str(len(plan)))
        uids[name] = bind(namespace, pod, node, plan)
    namespace.await_ready(*plans)

    got = {name: [card["uuid"] for card in namespace.status(name)["cards"]] for name in plans}
    assert len(set(got["astray"]) & set(cards)) == 2
    assert got == plans | {"astray": got["astray"]}
    given = {uids[name]: got[name] for name in plans}
    wait_until(lambda: given.items() <= Plugin(install, node.name).record()["given"].items(), "the record")
    nodes = [name for name in namespace.exec("two", "ls", "/dev").split() if name[-1].isdigit()]
    assert nodes == ["nvidia0", "nvidia2"]
    assert fills_budget(*answers(namespace.exec("two", *WORKLOAD, "fill")), 1024)


def test_a_budget_that_no_card_can_hold_is_refused_and_never_split(namespace, pods, node):
    bind(namespace, pods.pod("p", memory="8Gi"), node, node.uuids()[:1])
    namespace.kubectl("wait", "--for=jsonpath={.status.phase}=Failed", "--timeout=90s", "pod/p")
    assert "needs 8192 MiB on each of 1 cards" in namespace.get("pod", "p")["status"]["message"]


def test_a_token_without_slices_never_starts_on_a_neighbours_grant(install, namespace, pods):
    namespace.start(pods.pod("neighbour", memory="1Gi"))
    bare = pods.pod("bare", pods.container(resources={"limits": {ACCESS: "1"}}))
    bare["metadata"]["labels"] = {"unchecked": ""}
    with unchecked(install):
        wait_until(lambda: namespace.create(bare), "the pod to be let in")
    wait_until(lambda: "slices that are not exactly its own" in namespace.events("bare"), "the refusal")
    reason = "{.status.containerStatuses[0].state.waiting.reason}"
    namespace.kubectl("wait", f"--for=jsonpath={reason}=CreateContainerConfigError", "pod/bare")


def plugins_account(install, node, namespace, tmp_path):
    """A namespace as the plugin of one node sees it."""
    bound = ["--bound-object-kind=Pod", f"--bound-object-name={install.plugin(node)['metadata']['name']}"]
    config = json.loads(install.namespace.kubectl("config", "view", "--flatten", "--minify", "--output=json"))
    token = install.namespace.kubectl("create", "token", "gpuslice-node", *bound).strip()
    config["users"][0]["user"] = {"token": token}
    (tmp_path / "config").write_text(json.dumps(config))
    return Namespace(str(tmp_path / "config"), namespace.name)


def test_the_plugins_account_can_delete_only_pods_with_slices_on_its_own_node(
    install, namespace, pods, nodes, tmp_path
):
    own, other = (node.name for node in nodes)
    for name, node, annotations in [
        ("ours", own, {"memory": "1Gi"}),
        ("elsewhere", other, {"memory": "1Gi"}),
        ("plain", own, {}),
    ]:
        pod = pods.anywhere().pod(name, **annotations)
        pod["spec"]["nodeName"] = node
        namespace.create(pod)
    account = plugins_account(install, own, namespace, tmp_path)
    for name in ("elsewhere", "plain"):
        with pytest.raises(Refused, match="only pods that hold slices on its own node"):
            account.kubectl("delete", "pod", name, "--wait=false")
    account.kubectl("delete", "pod", "ours", "--wait=false")
    namespace.kubectl("wait", "--for=delete", "--timeout=90s", "pod/ours")


def test_the_plugins_account_can_change_its_own_record_and_nothing_else(install, nodes, tmp_path):
    own, other = (node.name for node in nodes)
    account = plugins_account(install, own, install.namespace, tmp_path)

    def patch(node, change):
        # `kubectl patch` would first read the node, which the account may not.
        target = f"--field-selector=metadata.name={node}"
        found = install.namespace.items("nodes", target)[0]
        (tmp_path / "node").write_text(json.dumps(found))
        account.kubectl(
            "patch", f"--filename={tmp_path}/node", "--dry-run=server", f"--patch={json.dumps(change)}"
        )

    record = {"metadata": {"annotations": {RECORD: "{}"}}}
    patch(own, record)
    with pytest.raises(Refused, match="only its own node"):
        patch(other, record)
    for change in (
        {"metadata": {"labels": {"a": "b"}}},
        {"metadata": {"annotations": {"a": "b"}}},
        {"spec": {"unschedulable": True}},
    ):
        with pytest.raises(Refused, match="only the annotation"):
            patch(own, change)


def test_an_ended_pods_folder_is_removed_and_a_running_pods_is_kept(namespace, pods, node):
    litter = "cd /run/gpuslice/shared && mkdir -m 1700 private && mkfifo private/pipe && ln -s / root"
    namespace.create(pods.pod("ends", pods.container(command=["sh", "-c", litter]), memory="768Mi"))
    namespace.start(pods.pod("stays", memory="1280Mi"))
    namespace.kubectl("wait", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=90s", "pod/ends")
    wait_until(lambda: len(node.pod_folders()) == 1, "one folder to be left")
    (folder,) = node.pod_folders()
    assert json.loads((folder / "grant/grant.json").read_text())["cards"][0]["bytes"] == 1280 << 20
    wait_for(lambda: [copy.name for copy in node.path("/var/lib/gpuslice/pairings").iterdir()], [folder.name])
    wait_until(lambda: not any(node.path("/run/gpuslice-pods/trash").iterdir()), "the trash to be emptied")


def test_a_grant_is_made_again_in_its_own_order_once_the_tmpfs_is_lost(install, namespace, pods, nodes):
    # The simulator's UUIDs are random, and where they are sorted both orders are the same.
    node = min(nodes, key=lambda node: node.uuids() == sorted(node.uuids()))
    namespace.start(pods.on(node.name).pod("p", memory="1Gi", cards="4"))

    def await_order():
        def orders():
            grants = (json.loads((folder / "grant/grant.json").read_text()) for folder in node.pod_folders())
            return [[card["uuid"] for card in grant["cards"]] for grant in grants if len(grant["cards"]) == 4]

        # An earlier pod's folder may go while it is read.
        assert wait_until(orders, "the grant", despite=FileNotFoundError) == [node.uuids()]

    await_order()
    node.path("/run/gpuslice-pods/pods").rename(node.path("/run/gpuslice-pods/trash/lost"))
    install.namespace.kubectl("delete", "pod", install.plugin(node.name)["metadata"]["name"])
    install.await_serving()
    await_order()
