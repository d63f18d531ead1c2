"""The proxy stands in for the module."""

import copy
import gc
import pickle
import threading
import time

import gpuslice
import numpy as np
import pytest
import torch
from nets import Apply, mlp
from tools import assert_close, assert_same_answers, entry, wait_until
from torch import nn


def test_it_takes_the_calls_that_existing_code_makes():
    local, x = Apply(lambda self, x: self.net(x), net=mlp(), size=8), torch.randn(3, 8)
    shared = gpuslice.share(local)
    assert shared.to("cuda").eval().share_memory().cuda().cpu().requires_grad_(False) is shared
    assert gpuslice.share(shared) is shared
    assert_close(shared.forward(x.to(next(shared.parameters()).device)), local(x))
    assert_close(shared.net(x), local.net(x))
    assert_close(shared.state_dict(), local.state_dict())
    assert (shared.size, shared.training, hasattr(shared, "absent")) == (8, False, False)
    assert_close(shared.double()(x.double()), local.double()(x.double()))


def test_what_would_be_silently_wrong_is_refused():
    shared = gpuslice.share(mlp())
    with torch.enable_grad(), pytest.raises(gpuslice.InvalidCall, match="no gradient"):
        shared(torch.randn(1, 8, requires_grad=True))
    with pytest.raises(gpuslice.InvalidCall, match="only forward hooks"):
        shared.register_full_backward_hook(print)
    with pytest.raises(gpuslice.InvalidCall, match="shared memory"):
        gpuslice.share(mlp().share_memory())


def test_it_is_a_module_among_others():
    local, x = mlp(), torch.randn(3, 8)
    whole, plain = nn.Sequential(gpuslice.share(local), nn.Tanh()), nn.Sequential(local, nn.Tanh())
    assert isinstance(whole[0], nn.Module) and isinstance(whole[0], gpuslice.Model)
    assert [name for name, _ in whole.named_modules()] == [name for name, _ in plain.named_modules()]
    assert (len(whole[0]), len(list(whole[0]))) == (3, 3)
    plain[0][2].bias += 1
    whole.load_state_dict(plain.state_dict())
    assert_close(dict(whole.named_parameters()), dict(plain.named_parameters()))
    assert_close(whole.double().eval()(x.double()), plain.double()(x.double()))


def test_a_copy_or_a_saved_file_is_a_plain_model(tmp_path):
    local, x = mlp(), torch.randn(3, 8)
    shared = gpuslice.share(local)
    torch.save(shared, tmp_path / "model")
    torch.save(shared.state_dict(), tmp_path / "weights")
    copies = copy.deepcopy(shared), torch.load(tmp_path / "model", weights_only=False)
    shared[2].bias.add_(1)
    assert_close(torch.load(tmp_path / "weights"), local.state_dict())
    for made in copies:
        assert type(made) is nn.Sequential and type(made[0].weight) is nn.Parameter
        assert_close(made(x), local(x))


def test_a_model_with_a_thousand_tensors_takes_and_gives_its_weights():
    local = nn.Sequential(*[nn.Linear(2, 2) for _ in range(500)])
    shared = gpuslice.share(local)
    local[-1].bias += 1
    shared.load_state_dict(local.state_dict())
    assert_close(shared.state_dict(), local.state_dict())


@pytest.mark.parametrize(
    "value",
    [
        torch.randn(4, 6).T,
        torch.randn(2, 3).bfloat16(),
        torch.randn(2, dtype=torch.complex64).conj(),
        torch.tensor(True),
        torch.empty(0, 3),
        {"a": [torch.arange(3), None], "b": (1.5, torch.ones(2, 2).half())},
        list(range(20_000)),
        torch.ones(3 << 20),
    ],
    ids=["strided", "bfloat16", "conjugate", "scalar", "empty", "nested", "long", "large"],
)
def test_any_value_goes_there_and_back(value):
    echo = gpuslice.share(Apply(lambda self, value: value))
    for _ in range(5):
        result = echo(value=value)
        assert (
            result == value
            if isinstance(value, list)
            else torch.testing.assert_close(result, value, rtol=0, atol=0) is None
        )


def test_arrays_give_arrays_and_results_outlive_the_next_call():
    local, x = mlp(), np.random.rand(2, 8).astype(np.float32)
    shared = gpuslice.share(local)
    first, second = shared(x), shared(x * 0)
    assert isinstance(first, np.ndarray) and not np.array_equal(first, second)
    assert_close(torch.from_numpy(first), local(torch.from_numpy(x)))


FORMS = {
    "traced": lambda model, x: torch.jit.trace(model, x),
    "scripted": lambda model, x: torch.jit.script(model),
    "frozen": lambda model, x: torch.jit.freeze(torch.jit.script(model)),
    "exported": lambda model, x: torch.export.export(model, (x,)).module(),
    "normed": lambda model, x: nn.utils.parametrizations.weight_norm(model[0]).eval(),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("form", FORMS)
def test_a_module_in_any_form_is_shared_and_batched(form):
    local = FORMS[form](mlp(), torch.randn(2, 8))
    shared = gpuslice.share(local, name=form)
    assert_same_answers(shared, local, list(torch.randn(8, 2, 8)))
    assert entry(form)["batching"] == "yes", entry(form)


def test_an_object_is_used_through_its_methods():
    class Encoder:
        def __init__(self):
            self.net = mlp()

        def encode(self, rows):
            return self.net(torch.from_numpy(rows)).detach().numpy()

    local, rows = Encoder(), np.ones((2, 8), np.float32)
    np.testing.assert_allclose(gpuslice.share(local).encode(rows), local.encode(rows), rtol=1e-5)


def test_the_models_own_exception_can_be_caught():
    class TooLong(KeyError):
        def __init__(self, limit):
            super().__init__(f"over {limit}")
            self.limit = limit

    def refuse(self):
        raise TooLong(3)

    with pytest.raises(TooLong, match="in refuse") as caught:
        gpuslice.share(Apply(refuse))()
    assert (caught.value.limit, caught.value.args) == (3, ("over 3",))
    assert isinstance(caught.value, gpuslice.ModelError)


def test_weights_are_a_snapshot_until_they_are_loaded():
    local, x = mlp(), torch.randn(1, 8)
    shared, before = gpuslice.share(local), local(x)
    local[2].bias += 1
    for _ in range(5):
        assert_close(shared(x), before)
    assert shared.load_state_dict(local.state_dict()) == ([], [])
    assert_close(shared(x), before + 1)


def test_weights_that_do_not_fit_change_nothing():
    local, x = mlp(), torch.randn(1, 8)
    shared = gpuslice.share(local)
    with pytest.raises(gpuslice.ModelError, match="size mismatch for 2.weight"):
        shared.load_state_dict(mlp(outputs=5).state_dict())
    assert_close(shared(x), local(x))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model: model(torch.ones(1, 7)), r"(?s)cannot be multiplied.*with float32\[1, 7\]"),
        (lambda model: model(torch.ones(1, 8).double()), r"(?s)dtype.*with float64\[1, 8\]"),
        (lambda model: model(inptu=torch.ones(1, 8)), "unexpected keyword argument 'inptu'"),
        (lambda model: gpuslice.model("nit"), 'no model named "nit"; the engine has .*net'),
        (lambda model: gpuslice.share(nn.ReLU(), arrays=True, tensors=True), "both true"),
        (lambda model: gpuslice.share(nn.ReLU(), name="a b"), "is not a model's name"),
        (lambda model: gpuslice.share(nn.ReLU(), max_batch=0), "max-batch is 0"),
        (lambda model: model(torch.ones(1).expand(1 << 29)), "2048 MiB, and the limit is 1024 MiB"),
    ],
)
def test_a_mistake_gets_a_clear_error_and_the_model_goes_on(call, words):
    gc.collect()
    shared = gpuslice.share(mlp(), name="net")
    with pytest.raises(gpuslice.Error, match=words) as caught:
        call(shared)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert shared(torch.ones(1, 8)).shape == (1, 4)


def test_an_answer_that_comes_after_its_timeout_reaches_no_other_call(tmp_path):
    def echo_once_open(x):
        while not (tmp_path / "open").exists():
            time.sleep(0.01)
        return x

    shared = gpuslice.share(echo_once_open)
    with pytest.raises(TimeoutError, match="within 0.05 s"):
        shared.with_timeout(0.05)(np.zeros(1))
    # The next call is on its way before the late answer is.
    threading.Timer(0.4, (tmp_path / "open").touch).start()
    assert shared(np.ones(1)) == 1


def test_a_model_is_released_with_its_last_holder():
    shared = gpuslice.share(mlp(), name="brief")
    found = gpuslice.model("brief")
    del shared
    assert found(torch.ones(1, 8)).shape == (1, 4)
    del found
    wait_until(lambda: entry("brief") is None)
