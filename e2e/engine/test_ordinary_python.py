"""What programs do with a local model gives the same with a shared one."""

import collections
import dataclasses
import enum
import functools
import io
import json
import logging
import multiprocessing
import threading
import types
import typing
import warnings
import weakref

import gpuslice
import numpy as np
import pytest
import torch
from nets import Apply, encoder, mlp, sentence
from tools import ON_CARD, assert_same_answers, entry, together
from torch import nn


def as_local(program):
    """Makes a test that runs `program(share)` with and without the engine."""

    def test():
        results = []
        for share in (lambda model: model, gpuslice.share):
            torch.manual_seed(0)
            np.random.seed(0)
            results.append(program(share))
        assert results[1] == results[0]

    return test


@as_local
def test_submodules_are_found_by_their_class(share):
    def initialize(part):
        if type(part) == nn.Linear:  # noqa: E721
            part.weight.fill_(1)

    model = share(nn.Sequential(nn.Linear(4, 16, bias=False), nn.Dropout()).eval())
    model.apply(initialize)
    for part in model.modules():
        if isinstance(part, nn.Dropout):
            part.train()
    return model(torch.ones(4)).tolist(), isinstance(model, nn.Sequential), type(model[0]).__name__


@as_local
def test_parameters_say_whether_they_are_trainable(share):
    def count():
        return sum(each.numel() for each in model.parameters() if each.requires_grad)

    local = mlp()
    local[0].bias.requires_grad = False
    model = share(local)
    before = count()
    model[2].requires_grad_(False)
    return before, count()


@as_local
def test_a_parameter_in_hand_follows_a_load(share):
    model = share(nn.Linear(2, 2))
    weight = model.weight
    model.load_state_dict(nn.Linear(2, 2).state_dict())
    return weight.tolist()


@as_local
def test_forward_skips_the_hooks(share):
    local = nn.Identity()
    local.register_forward_hook(lambda module, inputs, output: output * 0)
    return share(local).forward(torch.ones(1)).item()


@as_local
def test_an_object_keeps_its_own_meaning_for_a_modules_names(share):
    class Net:
        gradient, device = 1, "npu"

        def forward(self):
            return self.gradient

        def __call__(self):
            return -1

        def __sklearn_is_fitted__(self):
            return True

        def zero_grad(self):
            self.gradient = 0

        def parameters(self):
            return [1, 2]

    model = share(Net())
    assert model.__sklearn_is_fitted__()
    return model.forward(), model.zero_grad(), model.forward(), model.parameters(), model.device


@as_local
def test_a_lazy_module_gets_its_shape(share):
    return share(nn.LazyLinear(2))(torch.ones(3)).shape


@dataclasses.dataclass(order=True)
class Label:
    name: str


@as_local
def test_a_models_objects_have_their_operators_and_attributes(share):
    config, counts = types.SimpleNamespace(size=1), collections.Counter("aab")
    model = share(
        Apply(lambda self: self.config.size, labels=[Label("b"), Label("a")], config=config, counts=counts)
    )
    vars(model.config).update(size=2)
    model.counts += collections.Counter("b")
    first, second = model.labels
    same = first is model.labels[0]
    return (
        model(),
        dict(vars(model.config)),
        first < second,
        dataclasses.asdict(first),
        same,
        dict(model.counts),
    )


@as_local
def test_views_of_one_array_stay_views(share):
    class Policy:
        def __init__(self):
            self.flat = np.zeros(6)
            self.weight, self.bias = self.flat[:4].reshape(2, 2).T, self.flat[:3:-1]

        def act(self, flat):
            self.flat[:] = flat
            return self.weight[0] + self.bias

    return share(Policy()).act(np.arange(6)).tolist()


@pytest.mark.skipif(ON_CARD, reason="an array cannot be on the card, so there the write raises")
@as_local
def test_an_array_stays_a_view_of_its_tensor(share):
    def step(self):
        self.array += 1
        return self.tensor.tolist()

    tensor = torch.zeros(3)
    return share(Apply(step, array=tensor.numpy()[1:], tensor=tensor))()


class Color(enum.Enum):
    RED = CRIMSON = (1, "r")

    def __init__(self, number, letter):
        self.letter = letter


class Fielded(type):
    def __new__(cls, name, bases, body, **options):
        return super().__new__(cls, name, bases, {**body, "fields": body["FIELDS"].split()}, **options)


class Plugin(metaclass=Fielded):
    FIELDS = ""

    def __init_subclass__(cls, key):
        cls.key = key


class Blur(Plugin, key="blur"):
    FIELDS = "a b"


class Pair(typing.NamedTuple):
    first: int
    second: int = 2


class Private:
    __slots__ = ("__value",)

    def __init__(self):
        self.__value = 3

    def value(self):
        return self.__value


@as_local
def test_classes_of_all_kinds_arrive_whole(share):
    def look(private):
        plugins = [(each.key, each.fields) for each in Plugin.__subclasses__()]
        return Color["CRIMSON"].letter, plugins, private.value(), Pair(1).second, Private()

    *found, private = share(look)(Private())
    return found, private.value()


MISSING = object()


@as_local
def test_a_sentinel_is_itself_on_both_sides(share):
    is_missing, result = share(lambda value: (value is MISSING, MISSING))(MISSING)
    return is_missing, result is MISSING


def test_a_result_that_has_yet_to_run_is_refused_by_name():
    with pytest.raises(gpuslice.InvalidCall, match="returned a generator"):
        gpuslice.share(lambda: (number for number in range(3)))()


@as_local
def test_the_proxy_of_a_script_can_be_part_of_another_shared_model(share):
    inner = share(torch.jit.script(nn.ReLU()))
    return share(nn.Sequential(inner))(-torch.ones(1)).item()


@functools.singledispatch
def kind_of(value):
    return "other"


kind_of.register(int, lambda value: "whole")


@as_local
def test_weak_references_and_thread_locals_are_kept(share):
    class Tree:
        def grow(self):
            self.size += 1
            return self.leaf.parent().size, self.leaf.owner.size, self.local.value, kind_of(1)

    tree = Tree()
    tree.size, tree.local = 1, threading.local()
    tree.leaf, tree.local.value = (
        types.SimpleNamespace(parent=weakref.ref(tree), owner=weakref.proxy(tree)),
        5,
    )
    return share(tree).grow()


def test_a_cached_singleton_keeps_its_settings_and_its_changes_are_seen():
    @functools.lru_cache
    def settings():
        return types.SimpleNamespace(calls=0)

    def count(self, x):
        settings().calls += 1
        return x + settings().calls

    settings().calls = 100
    rounds = together(gpuslice.share(Apply(count)), [torch.zeros(1) for _ in range(8)])
    assert sorted(int(each) for results in rounds for each in results) == list(range(101, 133))


def test_a_change_to_a_cached_result_is_made_in_every_call():
    @functools.cache
    def counter(name):
        return [0]

    def count(self, x):
        counter("calls")[0] += 1
        return x + counter("calls")[0]

    rounds = together(gpuslice.share(Apply(count)), [torch.zeros(1) for _ in range(8)])
    assert sorted(int(each) for results in rounds for each in results) == list(range(1, 33))


@as_local
def test_numpys_hidden_generator_follows_the_seed(share):
    """This is how scikit-learn draws."""
    kept = np.random.mtrand._rand
    return share(lambda: (np.random.mtrand._rand.rand(), kept.rand()))(), np.random.rand()


@as_local
def test_a_callback_shows_its_attributes_as_they_are(share):
    class Transform:
        def __init__(self):
            self.options, self.ids, self.mean = {}, [1], np.ones(2)

        def __call__(self):
            pass

    def look(t):
        return (
            isinstance(t.options, dict),
            t.ids == [1],
            f"{t.ids}",
            [0] + t.ids,
            (np.ones(2) + t.mean).tolist(),
        )  # noqa: RUF005

    return share(look)(Transform())


def test_files_and_iterators_go_on_from_where_the_model_left_them(tmp_path):
    (tmp_path / "lines").write_text("a\nb\n")
    with open(tmp_path / "lines") as file:
        numbers, words = iter([1]), map(str, [1, 2])
        read = gpuslice.share(lambda *each: (each[0].readline(), list(each[1]), next(each[2])))
        assert read(file, numbers, words) == ("a\n", [1], "1")
        assert (file.read(), list(numbers), list(words)) == ("b\n", [], ["2"])


@as_local
def test_a_shared_counter_is_counted_under_its_lock(share):
    def count(counter):
        with counter.get_lock():
            counter.value += 1

    counter = multiprocessing.Value("i", 0)
    share(count)(counter)
    return counter.value


class Image:
    """Like Pillow's, its pixels are in a native object that has no pickle."""

    def __init__(self, pixels=b"\0"):
        self.pixels = memoryview(bytearray(pixels))

    def __getstate__(self):
        return bytes(self.pixels)

    __setstate__ = __init__


@as_local
def test_drawing_on_an_image_and_masking_an_array_are_written_back(share):
    def draw(image, array):
        image.pixels[0], array[0], array[1] = 9, np.ma.masked, 5

    image, array = Image(), np.ma.array([1.0, 2.0])
    share(draw)(image, array)
    return image.pixels[0], array.tolist()


@as_local
def test_a_module_gets_a_table_with_its_arrays(share):
    frame = type("Frame", (), {"__module__": "numpy", "__array__": lambda self: self.values})()
    frame.values = np.ones(2)
    return share(Apply(lambda self, frame: type(frame.values).__name__))(frame)


@pytest.mark.parametrize("is_passed", [False, True])
def test_what_a_model_logs_reaches_its_callers_handlers(is_passed):
    def forward(given):
        (given or logging.getLogger("app.model")).info("got %s", [1])
        logging.getLogger("app.model").debug("unwanted")

    logger, text = logging.getLogger("app"), io.StringIO()
    logger.handlers = [logging.StreamHandler(text)]
    logger.setLevel(logging.INFO)
    gpuslice.share(forward)(logger if is_passed else None)
    assert text.getvalue() == "got [1]\n"


def test_what_a_call_stores_on_an_enums_member_is_stored_in_every_call():
    def count(self, x):
        self.color.calls = getattr(self.color, "calls", 0) + 1
        return x + self.color.calls

    rounds = together(gpuslice.share(Apply(count, color=Color.RED)), [torch.zeros(1) for _ in range(8)])
    assert sorted(int(each) for results in rounds for each in results) == list(range(1, 33))


class Even:
    bit = 0


class Odd:
    bit = 1


def flip(parity):
    parity.__class__ = Even if parity.bit else Odd
    return parity.bit


def test_a_call_that_swaps_an_objects_class_swaps_it_every_time():
    shared = gpuslice.share(Apply(lambda self, x: x + flip(self.parity), parity=Even()))
    rounds = together(shared, [torch.zeros(1) for _ in range(8)])
    assert [sum(map(int, results)) for results in rounds] == [4] * 4


@as_local
def test_an_arguments_new_class_is_written_back(share):
    parity = Even()
    return share(flip)(parity), type(parity)


@as_local
def test_inference_mode_holds_in_the_call(share):
    model = share(
        Apply(lambda self, x, **options: (torch.is_inference_mode_enabled(), (x + 1).is_inference()))
    )
    with torch.inference_mode():
        inside = model(torch.ones(1)), model(torch.ones(1), pickled=True)
    return inside, model(torch.ones(1))


def test_calls_in_inference_mode_are_batched():
    convolution = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)
    )
    for local, calls in [
        (mlp(), list(torch.randn(8, 1, 8))),
        (convolution.eval(), list(torch.randn(8, 1, 3, 8, 8))),
        (encoder(), [sentence(length) for length in range(5, 13)]),
    ]:
        shared = gpuslice.share(local, name="inference")
        with torch.inference_mode():
            assert_same_answers(shared, local, calls)
        assert entry("inference")["batching"] == "yes"
        assert not any("batched" in note for note in entry("inference")["notes"])


@as_local
def test_a_new_shape_for_an_argument_leaves_its_other_views_alone(share):
    found = []
    for change in (
        lambda x: x.t_(),
        lambda x: x.t_()[0].add_(10),
        lambda x: x.unsqueeze_(0).mul_(2),
        lambda x: x.set_(x + 1),
        lambda x: setattr(x, "data", x.double()),
    ):
        model = share(lambda x, change=change: change(x) is None)
        for cut in (lambda whole: whole[1], lambda whole: whole[:, 1].t()):
            whole = torch.arange(8.0).reshape(2, 2, 2)
            x = cut(whole)
            model(x)
            found.append((x.tolist(), x.dtype, whole.tolist()))
    return found


def test_a_new_shape_that_an_argument_cannot_take_is_refused_by_name():
    with pytest.raises(gpuslice.InvalidCall, match="argument 1 in place, which cannot take its new shape"):
        gpuslice.share(lambda x: x.resize_(4))(torch.ones(2, 3)[:, :2])


@as_local
def test_an_argument_that_is_returned_is_itself(share):
    same, within = share(lambda x: x), share(lambda x: {"all": [x, x + 1]})
    return [(same(x) is x, within(x)["all"][0] is x) for x in (np.ones(2), torch.ones(2))]


def test_an_argument_that_a_batch_returns_is_itself():
    calls = list(torch.randn(8, 1, 8))
    for forward in (lambda self, x: (x, x + 1), lambda self, x: (x,)):
        shared = gpuslice.share(Apply(forward), name="itself")
        for results in together(shared, calls):
            assert all(result[0] is x for result, x in zip(results, calls))
        assert entry("itself")["batching"] == "yes"


class Drift(DeprecationWarning):
    pass


def drifting(self, x):
    warnings.warn("it drifts", Drift, stacklevel=1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.warn("unwanted", stacklevel=1)
    return x + 1


@as_local
def test_warnings_meet_the_callers_filters(share):
    model, found = share(Apply(drifting)), []
    for action in ("always", "ignore"):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("error")
            warnings.filterwarnings(action, module=__name__)
            model(torch.ones(1)), model(torch.ones(1))
        found.append([(str(each.message), each.category, each.filename, each.lineno) for each in caught])
    with warnings.catch_warnings(), pytest.raises(Drift, match="it drifts"):
        warnings.simplefilter("error")
        model(torch.ones(1))
    return found


def test_a_model_that_warns_is_batched_and_warns_each_caller():
    shared = gpuslice.share(
        Apply(lambda self, x: warnings.warn("old", stacklevel=1) or x + 1), name="warning"
    )
    with pytest.warns(UserWarning, match="old") as caught:
        together(shared, list(torch.randn(8, 1, 8)))
    assert (len(caught), entry("warning")["batching"]) == (32, "yes")


@as_local
def test_a_models_containers_can_be_written_as_json(share):
    groups = collections.defaultdict(list, a=[1])
    model = share(Apply(None, counts=collections.Counter("aab"), table={"groups": groups}))
    return json.dumps(model.counts), json.dumps(model.table), json.dumps(model.table, indent=1)


@as_local
def test_a_module_keeps_its_own_apply(share):
    class Filter(nn.Module):
        def apply(self, x, gain=1):
            return x * gain

    return share(Filter()).apply(torch.ones(2), gain=3).tolist()
