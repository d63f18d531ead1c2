"""What only a real card shows: graphs, failed kernels, and the ladder."""

import copy
import multiprocessing
import random
import subprocess
import sys
import warnings

import gpuslice
import pytest
import torch
from nets import Apply, encoder, mlp, sentence
from tools import (
    assert_close,
    assert_same_answers,
    command,
    entry,
    executor,
    notes,
    status,
    together,
    wait_until,
)
from torch import nn

pytestmark = pytest.mark.card
GIB = 1 << 30
# The graphs of a call that is repeated: one through the sidecar, and then one in a slot.
OF_ONE_CALL = (1, 2)


def held():
    return executor()["cards"][0]["total"]


def heavy(size):
    return Apply(lambda self, x: x + self.weights[-1], weights=nn.Parameter(torch.ones(size // 4)))


def compare_with(model, x, expected):
    torch.set_num_threads(1)
    return max(float(abs(model(x) - expected).max() / abs(expected).max()) for _ in range(100))


def test_resnet_under_load_matches_the_unshared_model():
    import torchvision

    local, images = torchvision.models.resnet50().eval(), torch.randn(24, 1, 3, 224, 224)
    shared = gpuslice.share(local, name="resnet")
    expected = local(images[:, 0]).numpy()
    with multiprocessing.get_context("fork").Pool(24) as pool:
        errors = pool.starmap(compare_with, [(shared, x, y) for x, y in zip(images.numpy(), expected)], 1)
    # Two images' results differ by far more than that.
    assert max(errors) < 2e-3 < abs(expected[0] - expected[1]).max() / abs(expected).max() / 2
    found = entry("resnet")
    assert (found["batching"], found["notes"]) == ("yes", []) and found["graphs"]


def test_an_encoder_gets_graphs_for_sentences_of_varied_length():
    local = encoder()
    shared = gpuslice.share(local, name="sentences")
    assert_same_answers(shared, local, [sentence(length) for length in range(20, 50, 2)], rounds=12)
    assert entry("sentences")["graphs"] and entry("sentences")["notes"] == []


def synchronizing(self, x):
    if x.is_cuda:
        torch.cuda.synchronize()
    return x * 2


UNCAPTURABLE = {
    "branching": lambda self, x: x * 2 if x.sum() > 0 else x * 3,
    "host-result": lambda self, x: x.cpu() * 2,
    "synchronizing": synchronizing,
}


@pytest.mark.parametrize("name", UNCAPTURABLE)
def test_a_model_that_cannot_be_captured_runs_eagerly_and_harms_no_other(name):
    local = Apply(UNCAPTURABLE[name])
    shared = gpuslice.share(local, name=name)
    for x in torch.randn(10, 1, 4):
        assert_close(shared(x), local(x))
    assert entry(name)["graphs"] == 0 and "without CUDA graphs" in notes(name)
    assert gpuslice.share(Apply(lambda self, x: torch.rand_like(x)))(x).shape == x.shape
    other = gpuslice.share(mlp(4), name="other")
    assert_close([other(x) for _ in range(5)][-1], other(x))
    assert entry("other")["graphs"] in OF_ONE_CALL
    passing = gpuslice.share(heavy(GIB // 8))
    before = held()
    del passing
    wait_until(lambda: held() <= before - GIB // 10)


def test_a_graph_does_not_freeze_a_random_choice():
    shared = gpuslice.share(Apply(lambda self, x: x * random.random()))
    assert len({float(shared(torch.ones(1, 1))) for _ in range(20)}) == 20


def test_a_method_that_changes_the_model_ends_its_graphs():
    class Scaled(nn.Module):
        scale = 1

        def forward(self, x):
            return x * self.scale

        def rescale(self, scale):
            self.scale = scale

    shared = gpuslice.share(Scaled().eval(), name="scaled")
    for scale in (2, 3):
        shared.rescale(scale)
        assert [int(shared(torch.ones(1, 1))) for _ in range(6)] == [scale] * 6
        assert entry("scaled")["graphs"] in OF_ONE_CALL


def test_idle_models_move_to_the_host_under_pressure_and_return():
    idle, busy, x = (
        gpuslice.share(heavy(GIB), name="idle"),
        gpuslice.share(mlp(), name="busy"),
        torch.ones(1, 8),
    )
    for _ in range(5):
        assert_close(idle(x), x + 1)
    wanted = 8 * GIB - held() - GIB // 4
    program = f"import torch; x = torch.empty({wanted}, dtype=torch.uint8, device='cuda')"
    with subprocess.Popen([sys.executable, "-c", program]) as neighbour:
        while neighbour.poll() is None:
            busy(x)
    assert neighbour.returncode == 0, command("status")
    assert (entry("idle")["device"], entry("busy")["device"]) == ("host", "card")
    assert status()["counters"]["reclaims"]["models"]["bytes"] >= GIB
    assert_close(idle(x), x + 1)
    assert entry("idle")["device"] == "card"
    before = held()
    del idle
    wait_until(lambda: held() <= before - GIB * 0.95)


def test_a_batch_that_runs_out_of_memory_is_split():
    shared = gpuslice.share(Apply(lambda self, x: x.expand(GIB // 32, 8).clone()[:1] * 2), name="hungry")
    calls = [torch.randn(1, 8) for _ in range(16)]
    for results in together(shared, calls, rounds=8):
        assert_close(results, [call * 2 for call in calls])
    assert entry("hungry")["batches"] < entry("hungry")["requests"] and "ran out of memory" in notes("hungry")


def test_a_graph_is_dropped_when_the_weights_get_new_storage():
    class Policy(nn.Linear):
        def assign(self, vector):
            nn.utils.vector_to_parameters(vector, self.parameters())

    shared = gpuslice.share(Policy(8, 1, bias=False).eval(), name="assigned")
    for value in range(4):
        shared.assign(torch.full((8,), float(value)))
        assert [shared(torch.ones(1, 8)).item() for _ in range(6)] == [8 * value] * 6
        assert entry("assigned")["graphs"] in OF_ONE_CALL


def test_a_graph_gives_way_to_a_hook_and_to_a_mode():
    local, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout(1.0)).eval(), torch.ones(1, 8)
    shared = gpuslice.share(local, name="hooked")
    assert_close([shared(x) for _ in range(6)], [local(x)] * 6)
    assert entry("hooked")["graphs"] in OF_ONE_CALL
    with shared[0].register_forward_hook(lambda module, inputs, output: output + 1):
        assert_close(shared(x), local(x) + 1)
    assert not shared.train()(x).any()


def test_a_parked_executor_wakes_for_the_next_call():
    local, calls = mlp(50_000), [torch.randn(1, 50_000) for _ in range(8)]
    shared = gpuslice.share(local)
    restarts = status()["engine"]["restarts"]
    assert_same_answers(shared, local, calls, rounds=8)
    said = command("reclaim", "--force")
    assert (executor()["state"], held()) == ("parked", 0), said
    assert_same_answers(shared, local, [call * 2 for call in calls], rounds=8)
    assert status()["engine"]["restarts"] == restarts


def test_a_failed_kernel_fails_only_its_own_call():
    local = nn.Embedding(10, 4).eval()
    shared = gpuslice.share(local)
    calls = [torch.tensor([[index]]) for index in range(8)]
    together(shared, calls)
    (results,) = together(shared, [*calls[:3], torch.tensor([[99]]), *calls[3:]], rounds=1)
    assert isinstance(results.pop(3), gpuslice.ModelError)
    assert_close(results, [local(call) for call in calls])


def test_cuda_inputs_work_with_one_warning():
    local, x = mlp(), torch.randn(2, 8, device="cuda")
    on_card = copy.deepcopy(local).cuda()
    shared = gpuslice.share(on_card)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close([shared(x), shared(x)], [on_card(x)] * 2)
    assert ["context" in str(warning.message) for warning in caught] == [True]
