"""Batching never changes an answer."""

import os
import time

import gpuslice
import numpy as np
import pytest
import torch
from nets import Apply, encoder, mlp, sentence
from tools import ON_CARD, assert_close, assert_same_answers, command, entry, notes, together
from torch import nn


def rows(count=12, shape=(1, 8)):
    return [torch.randn(shape) for _ in range(count)]


def was_batched(name):
    return entry(name)["batches"] < entry(name)["requests"]


@pytest.mark.parametrize("shapes", [[(1, 8)], [(2, 8), (3, 8), (5, 8)], [(8,)], [(1, 8), (8,), (2, 3, 8)]])
def test_compatible_calls_are_batched_and_each_gets_its_own_rows(shapes):
    local = mlp()
    shared = gpuslice.share(local, name="rows")
    assert_same_answers(shared, local, [torch.randn(shape) for shape in shapes * 8])
    assert was_batched("rows")
    assert (entry("rows")["batching"], entry("rows")["device"]) == ("yes", "card" if ON_CARD else "cpu")


def test_results_are_split_along_whichever_axis_has_the_rows():
    local = Apply(
        lambda self, x: (self.lstm(x), self.scale * 2),
        lstm=nn.LSTM(8, 6, 2, batch_first=True),
        scale=torch.ones(3),
    )
    shared = gpuslice.share(local, name="lstm")
    assert_same_answers(shared, local, rows(shape=(2, 5, 8)))
    assert was_batched("lstm")


def test_a_squeeze_gives_one_row_the_shape_that_it_always_had():
    local = Apply(lambda self, x: self.net(x).squeeze(), net=mlp())
    assert_same_answers(gpuslice.share(local), local, rows(6, (2, 8)) + rows(6, (1, 8)))


def test_a_model_that_resizes_images_is_batched_beside_pytorchs_own_decompositions():
    def resize(self, x):
        import torch._decomp  # noqa: F401

        return nn.functional.interpolate(x, scale_factor=2)

    shared = gpuslice.share(Apply(resize), name="resizing")
    assert_same_answers(shared, Apply(resize), rows(shape=(1, 2, 3, 3)))
    assert was_batched("resizing")


MIXERS = {
    "sequence-first": lambda: Apply(lambda self, x: self.lstm(x)[0], lstm=nn.LSTM(8, 6)),
    "centring": lambda: Apply(lambda self, x: x - x.mean(0)),
    "faint": lambda: Apply(lambda self, x: x + 8e-4 * x.roll(1, 0)),
    "causal": lambda: Apply(lambda self, x: x.cumsum(0)),
    "scaled-by-count": lambda: Apply(lambda self, x: x / len(x)),
    "batch-statistics": lambda: nn.BatchNorm1d(3, track_running_stats=False).eval(),
    "loss": lambda: Apply(lambda self, x: (x, x.sum())),
}


@pytest.mark.parametrize("name", MIXERS)
@pytest.mark.parametrize("identical", [False, True])
def test_a_model_that_mixes_rows_is_batched_and_mixes_only_a_calls_own(name, identical):
    local = MIXERS[name]()
    shared = gpuslice.share(local, name=name)
    assert_same_answers(shared, local, rows(1, (2, 3, 8)) * 8 if identical else rows(8, (2, 3, 8)))
    assert (entry(name)["batching"], was_batched(name)) == ("yes", True)


def caught(self, x):
    try:
        return torch.linalg.cholesky(x[:, :1])
    except torch.linalg.LinAlgError:
        return x[:, :1]


UNSAFE = {
    "branch": (lambda self, x: x / 2 if x.max() > 1 else x, "reads the data"),
    "number": (lambda self, x: (x, x.sum().sign().item()), "reads the data"),
    "list": (lambda self, x: x + len(set(x.sign().flatten().tolist())), "tolist"),
    "numpy": (lambda self, x: x + float(x.cpu().numpy().max()), "numpy"),
    "new-tensor": (lambda self, x: torch.tensor([x.min(), x.max()]), "reads the data"),
    "selection": (lambda self, x: x[x > 0], "depends on the data"),
    "clock": (lambda self, x: x + (time.time() < 0), "time.time"),
    "file": (lambda self, x: x + os.path.exists("/nowhere"), "stat"),
    "caught": (lambda self, x: caught(self, -x.abs()), "after an error"),
}


@pytest.mark.parametrize("name", UNSAFE)
def test_a_model_that_cannot_be_shown_safe_runs_unbatched_and_status_says_why(name):
    function, why = UNSAFE[name]
    shared = gpuslice.share(Apply(function), name=name)
    assert_same_answers(shared, Apply(function), rows(8))
    assert (entry(name)["batching"], was_batched(name)) == ("no", False)
    assert f"model {name} is not batched: " in command("status") and why in notes(name)


class Listed:
    def __init__(self, x):
        self.x = x

    def __getstate__(self):
        return self.x.tolist()

    def __setstate__(self, state):
        self.x = torch.tensor(state)


class Scaled:
    def __init__(self, x):
        self.x, self.scale = x, float(x.abs().max())

    def __reduce__(self):
        return Scaled, (self.x,)


@pytest.mark.parametrize(
    ("function", "sent", "read", "why"),
    [
        (lambda self, x: Listed(x * 2), lambda x: x, lambda result: result.x, "tolist()"),
        (lambda self, given: given.x / given.scale, Scaled, lambda result: result, "abs()"),
    ],
    ids=["result", "argument"],
)
def test_what_pickling_reads_from_a_tensor_is_read_for_each_call(function, sent, read, why):
    shared, calls = gpuslice.share(Apply(function), name="pickled"), list(map(sent, rows(8)))
    for results in together(shared, calls):
        assert_close(list(map(read, results)), [read(function(None, call)) for call in calls])
    assert f"pickling of its arguments or results calls {why}" in notes("pickled")


def test_a_recurrent_policy_is_batched_though_its_state_has_a_row_for_each_layer():
    local = nn.GRU(8, 16, num_layers=2).eval()
    shared = gpuslice.share(local, name="layers")
    calls = [(torch.randn(1, 1, 8), torch.randn(2, 1, 16)) for _ in range(8)]
    for results in together(shared, calls):
        assert_close(results, [local(*call) for call in calls])
    assert was_batched("layers")


@pytest.mark.parametrize(("width", "batch"), [(8, None), (8, True), (1, True)])
def test_calls_whose_rows_cannot_be_told_run_one_by_one_and_status_says_why(width, batch):
    shared = gpuslice.share(lambda x, y: x @ y.T + x.ndim, name="ragged", batch=batch)
    calls = [(np.random.rand(2, width), np.random.rand(3, width)) for _ in range(8)]
    for results in together(shared, calls):
        np.testing.assert_allclose(results, [x @ y.T + 2 for x, y in calls])
    assert "is not batched: its tensors differ in their first axis" in notes("ragged")


def test_a_models_output_appears_once_for_each_call(tmp_path):
    def log(self, x):
        with open(tmp_path / "log", "a") as file:
            file.write(".")
        return x * 2

    together(gpuslice.share(Apply(log)), rows())
    assert (tmp_path / "log").read_text() == "." * 48


def test_a_branch_on_a_mask_is_taken_for_each_call_by_itself():
    local = Apply(lambda self, x, keep: x if keep.all() else x * keep + 1)
    calls = [{"x": torch.randn(1, 4), "keep": torch.tensor([[1, 1, 1, number % 2]])} for number in range(12)]
    shared = gpuslice.share(local, name="masks")
    assert_same_answers(shared, local, calls)
    assert was_batched("masks")


def test_a_model_in_training_mode_is_batched_only_after_eval():
    shared = gpuslice.share(mlp().train(), name="training")
    together(shared, rows())
    assert not was_batched("training") and "call eval()" in notes("training")
    assert shared.eval() is shared
    together(shared, rows())
    assert was_batched("training")


def test_a_model_that_keeps_state_runs_exactly_once_for_each_call():
    def count(self, x):
        self.calls += 1
        return x * 0 + self.calls

    shared = gpuslice.share(Apply(count, calls=0), name="stateful")
    seen = [int(result[0, 0]) for results in together(shared, rows()) for result in results]
    assert sorted(seen) == list(range(1, 49))
    assert "its calls change its state" in notes("stateful")


def test_new_weights_count_in_the_next_batch():
    local = Apply(lambda self, x: x + self.gate * x.mean(0), gate=nn.Parameter(torch.zeros(())))
    shared = gpuslice.share(local, name="gated")
    assert_same_answers(shared, local, rows())
    assert entry("gated")["batching"] == "yes"
    local.gate.fill_(1)
    shared.load_state_dict(local.state_dict())
    assert_same_answers(shared, local, rows())


def test_a_weight_that_python_reads_counts_in_the_next_batch():
    local = Apply(lambda self, x: x * self.scale.item(), scale=nn.Parameter(torch.ones(())))
    shared = gpuslice.share(local, name="read")
    for _ in range(2):
        assert_same_answers(shared, local, rows())
        local.scale += 1
        shared.load_state_dict(local.state_dict())
    assert was_batched("read")


def test_the_switch_overrides_the_proof_both_ways():
    sampling = Apply(lambda self, x: x + torch.rand_like(x))
    for name, model, batch in [
        ("checked", sampling, None),
        ("forced", sampling, True),
        ("never", mlp(), False),
    ]:
        shared = gpuslice.share(model, name=name, batch=batch)
        together(shared, rows())
        assert was_batched(name) == (name == "forced")


def test_sentences_of_varied_length_are_padded_into_one_batch():
    local = encoder()
    shared = gpuslice.share(local, name="encoder")
    # No two have one length, and the model has no position for the next multiple of 32.
    assert_same_answers(shared, local, [sentence(length) for length in range(20, 50, 2)], rounds=6)
    assert was_batched("encoder") and "not batched" not in notes("encoder")
    assert type(shared(**sentence(5))) is type(local(**sentence(5)))


def packed_counts(name):
    """In the executor: the counts of packed tokens that a model's batches have had."""
    from gpuslice._executor.models import loaded

    routes = [route for model in loaded if model.name == name for route in model._routes.values()]
    return {size.tokens for route in routes for program in route.programs() for size in program.shapes}


def pool(self, x, attention_mask):
    mixed = self.norm(x + self.linear(x.transpose(0, 1)).transpose(0, 1).tanh())
    flat = torch.addmm(self.linear.bias, mixed.reshape(-1, 8), self.linear.weight).view(x.shape) + 1
    return flat, flat.sum(1), flat.softmax(1)


@pytest.mark.parametrize("count", [1, 3])
def test_packed_tokens_go_back_to_their_own_calls_also_once_longer_rows_have_come(count):
    local = Apply(pool, linear=nn.Linear(8, 8), norm=nn.LayerNorm(8))
    shared = gpuslice.share(local, name=f"packed-{count}")
    for lengths in [(2, 5, 8, 31), (2, 5, 8, 31, 33, 100)]:
        calls = [{"x": torch.randn(count, n, 8), "attention_mask": torch.ones(count, n)} for n in lengths]
        spoilt = {**calls[1], "x": calls[1]["x"] * torch.nan}
        for results in together(shared, [spoilt, *calls]):
            assert_close(results[1:], [local(**call) for call in calls])
        assert any(gpuslice.share(packed_counts)(f"packed-{count}"))


def test_a_model_that_ignores_its_mask_is_not_padded():
    local = Apply(
        lambda self, input_ids, attention_mask: self.table(input_ids).mean(1), table=nn.Embedding(100, 4)
    )
    shared = gpuslice.share(local, name="careless")
    assert_same_answers(shared, local, [sentence(length) for length in (29, 30, 31) * 4])
    assert was_batched("careless") and "padding changes its results" in notes("careless")


def test_a_function_on_arrays_is_batched_on_its_users_promise():
    weights = np.arange(8.0)
    shared = gpuslice.share(lambda x: x @ weights, name="function", batch=True)
    calls = [np.random.rand(1, 8) for _ in range(12)]
    for results in together(shared, calls):
        np.testing.assert_allclose(results, [call @ weights for call in calls])
    assert was_batched("function")


def test_an_exception_reaches_only_the_call_that_caused_it():
    def picky(self, x):
        if x.isnan().any():
            raise ValueError("not a number")
        return x * 2

    shared = gpuslice.share(Apply(picky), name="picky")
    calls = rows()
    together(shared, calls)
    calls[5] = calls[5] * torch.nan
    for results in together(shared, calls):
        error = results.pop(5)
        assert isinstance(error, gpuslice.ModelError) and isinstance(error, ValueError)
        assert 'raise ValueError("not a number")' in str(error) and "in picky" in str(error)
        assert_close(results, [call * 2 for call in calls[:5] + calls[6:]])


@pytest.mark.skipif(ON_CARD, reason="there a bad index spoils the context, which test_card.py covers")
def test_a_bad_index_in_a_batch_fails_only_its_own_call():
    local = nn.Embedding(10, 4).eval()
    shared = gpuslice.share(local, name="table")
    calls = [torch.tensor([[index]]) for index in range(8)]
    for results in [together(shared, calls), together(shared, [*calls, torch.tensor([[99]])])][1]:
        assert isinstance(results.pop(), IndexError)
        assert_close(results, [local(call) for call in calls])
    assert entry("table")["batching"] == "yes"
