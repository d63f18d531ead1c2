"""Pods of mixed sizes and card counts come and go in bursts, on more than the cards can hold at once."""

import pytest
from kit.cluster.churn import Churn
from kit.cluster.install import SLICES
from kit.cluster.leftovers import await_clean
from kit.cluster.verdict import Shape
from kit.commands import Refused
from kit.sizes import CARD_MIB
from kit.waiting import wait_until


@pytest.mark.timeout(1500)
def test_churning_pods_all_run_on_their_own_cards_and_leave_nothing(
    namespace, witnesses, install, nodes, full
):
    churn = Churn(namespace, witnesses, burst=20, total=200 if full else 28)
    churn.run()
    assert churn.failures == {} and churn.completed == churn.total
    assert namespace.items("events", "--field-selector=reason=UnexpectedAdmissionError") == []
    assert namespace.items("events", "--field-selector=reason=FailedScheduling"), (
        "no pod had to wait for room"
    )
    assert witnesses.verdict.fullest == CARD_MIB

    for node in nodes:
        namespace.create(witnesses.pod(f"whole-{node.name}", Shape(CARD_MIB, cards=4)))
    assert all(witness.holds() for witness in witnesses.await_living("whole", len(nodes)))
    assert witnesses.verdict.faults == []
    namespace.kubectl("delete", "pods", "--all")
    await_clean(install, nodes)


def test_a_quota_on_slices_counts_every_card_once(namespace, pods):
    counted = f"requests.{SLICES}"

    def used():
        return namespace.get("quota", "slices")["status"].get("used", {}).get(counted)

    namespace.kubectl("create", "quota", "slices", f"--hard={counted}=12")
    wait_until(used, "the quota to count")
    namespace.create(pods.pod("first", pods.container("a"), pods.container("b"), memory="1Gi", cards="2"))
    with pytest.raises(Refused, match="exceeded quota"):
        namespace.create(pods.pod("large", memory="1025Mi"))
    namespace.create(pods.pod("fits", memory="1Gi"))
    wait_until(lambda: used() == "12", "both to be counted")
    namespace.kubectl("delete", "pod", "first")
    wait_until(lambda: namespace.create(pods.pod("large", memory="1025Mi")), "the slices to be free")
