"""A seeded run on full cards: each pod that could fit by preemption runs, and no victim is needless."""

import random
from dataclasses import dataclass

import pytest
from kit.cluster.plugin import PLAN
from kit.sizes import CARD_MIB, SLICE_MIB
from kit.waiting import wait_until

SLICES = CARD_MIB // SLICE_MIB
RANKS = 4


@dataclass(frozen=True)
class Held:
    rank: int
    slices: int
    cards: tuple[str, ...]


class Cluster:
    """What each pod holds, kept beside the real cluster and by none of its code."""

    def __init__(self, namespace, pods, nodes):
        self.namespace, self.pods = namespace, pods.anywhere()
        self.nodes = [node.uuids() for node in nodes]
        self.held = {}
        self.made = 0

    def free(self, card, gone=()):
        return SLICES - sum(
            pod.slices for name, pod in self.held.items() if card in pod.cards and name not in gone
        )

    def has_room(self, slices, cards, gone):
        return any(sum(self.free(card, gone) >= slices for card in node) >= cards for node in self.nodes)

    def pod(self, rank, slices, cards, **annotations):
        self.made += 1
        pod = self.pods.pod(
            f"p{self.made}", memory=f"{slices * SLICE_MIB}Mi", cards=str(cards), **annotations
        )
        pod["spec"]["priorityClassName"] = f"{self.namespace.name}-{rank}"
        return pod

    def fill(self, chance):
        """Adds pods of the lower ranks, on cards that they name, until no card has room for another."""
        new = []
        for node in self.nodes:
            while roomy := [card for card in node if self.free(card) >= SLICES // 3]:
                cards = tuple(chance.sample(roomy, min(chance.randint(1, 3), len(roomy))))
                slices = chance.randint(SLICES // 3, min(SLICES * 2 // 3, *map(self.free, cards)))
                rank = chance.randrange(RANKS - 1)
                new.append(self.pod(rank, slices, len(cards), **{"card-models": ",".join(cards)}))
                self.held[new[-1]["metadata"]["name"]] = Held(rank, slices, cards)
        if new:
            self.namespace.start(*new)

    def evicted(self):
        staying = (pod for pod in self.namespace.items("pods") if "deletionTimestamp" not in pod["metadata"])
        return self.held.keys() - {pod["metadata"]["name"] for pod in staying}

    def ask(self, rank, slices, cards):
        """Creates a pod, checks what becomes of it and the others, and returns the victims if it runs."""
        pod = self.pod(rank, slices, cards)
        name = pod["metadata"]["name"]
        lesser = {name for name, other in self.held.items() if other.rank < rank}
        if not self.has_room(slices, cards, lesser):
            self.namespace.create(pod)
            wait_until(lambda: "0/2 nodes are available" in self.namespace.events(name), "its refusal")
            self.namespace.kubectl("delete", "pod", name)
            assert not self.evicted()
            return None

        self.namespace.start(pod)
        victims = self.evicted()
        assert victims <= lesser and self.has_room(slices, cards, victims)
        assert [spared for spared in victims if self.has_room(slices, cards, victims - {spared})] == []
        plan = self.namespace.get("pod", name)["metadata"]["annotations"][PLAN]
        self.held = {name: other for name, other in self.held.items() if name not in victims}
        self.held[name] = Held(rank, slices, tuple(plan.split(",")))
        assert all(self.free(card) >= 0 for node in self.nodes for card in node)
        return victims

    def retire(self, rank):
        """Ends the pods of this rank, which nothing could evict."""
        if names := [name for name, pod in self.held.items() if pod.rank == rank]:
            self.namespace.kubectl("delete", "pod", *names)
            self.held = {name: pod for name, pod in self.held.items() if name not in names}


@pytest.fixture
def cluster(empty_cards, namespace, pods, nodes):
    names = [f"{namespace.name}-{rank}" for rank in range(RANKS)]
    for rank, name in enumerate(names):
        namespace.kubectl("create", "priorityclass", name, f"--value={rank}")
    yield Cluster(namespace, pods, nodes)
    namespace.kubectl("delete", "priorityclass", *names)


@pytest.mark.timeout(1500)
def test_each_pod_that_could_fit_by_preemption_runs_with_no_needless_victim(cluster, full):
    chance, outcomes = random.Random(16), []
    for _ in range(10 if full else 1):
        cluster.retire(RANKS - 1)
        cluster.fill(chance)
        for _ in range(6 if full else 3):
            outcomes.append(
                cluster.ask(
                    chance.randrange(1, RANKS), chance.randint(SLICES // 2, SLICES), chance.randint(1, 3)
                )
            )
    ran = [victims for victims in outcomes if victims is not None]
    print(f"{len(ran)} of {len(outcomes)} pods could fit and ran, for {sum(map(len, ran))} victims")
    assert sum(map(bool, ran)) >= 2 and not cluster.evicted()
