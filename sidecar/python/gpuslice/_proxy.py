"""What a program has in place of its model, and of the objects in it."""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import json
import operator
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gpuslice import _containers, _operators, _scope
from gpuslice._handle import PART, Handle, checked_timeout
from gpuslice._tensors import import_torch, is_tensor, loaded_torch


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Method:
    """A method of a shared model, or of an object in it."""

    _is_outside = True
    _gpuslice: tuple[Handle, int, str]

    def __init__(self, handle: Handle, number: int = 0, name: str = "") -> None:
        object.__setattr__(self, "_gpuslice", (handle, number, name))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls it in the engine. Tensors and arrays may be anywhere in the arguments and the results."""
        handle, number, name = self._gpuslice
        return handle.call(number, name, args, kwargs)

    async def call_async(self, /, *args: Any, **kwargs: Any) -> Any:
        """The same, for asyncio. Leave the arguments unchanged until it has returned."""
        handle, number, name = self._gpuslice
        return await handle.call_async(number, name, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Method, self._gpuslice

    def _gpuslice_refer(self, handle: Handle, is_kept: bool) -> Any:
        return (PART, *self._gpuslice[1:]) if self._gpuslice[0].key == handle.key else None


def _operate(part: Method, operation: str, *args: Any) -> Any:
    handle, number, _ = part._gpuslice
    return handle.operate(number, operation, *args)


def _forwarded(function: Any, operation: str = "?apply") -> Any:
    return lambda self, *args: _operate(self, operation, function, *args)


class Part(Method):
    """An object in a shared model. What is done to it is done in the engine."""

    # The key of the original's class, if that is known.
    _gpuslice_class = ""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return _original(self._gpuslice_class) or type(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_gpuslice")) and not name.startswith("__sklearn_"):
            raise AttributeError(f"the proxy of a shared model has no attribute {name!r}")
        handle, number, _ = self._gpuslice
        if (number, name) not in handle.methods:
            found = handle.operate(number, "?attribute", name)
            if found[0] == "value":
                return found[1]
            if found[0] == "absent":
                raise AttributeError(found[1])
            handle.methods.add((number, name))
        return Method(handle, number, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._gpuslice[0].methods.discard((self._gpuslice[1], name))
        _operate(self, "?!apply", setattr, name, value)

    def __delattr__(self, name: str) -> None:
        self._gpuslice[0].methods.discard((self._gpuslice[1], name))
        _operate(self, "?apply", delattr, name)

    __len__ = _forwarded(len)
    __contains__ = _forwarded(operator.contains)
    __getitem__ = _forwarded(operator.getitem)
    __delitem__ = _forwarded(operator.delitem)
    __setitem__ = _forwarded(operator.setitem, "?!apply")

    def __iter__(self) -> Iterator[Any]:
        items: list[Any] = _operate(self, "?apply", list)
        return iter(items)

    def __deepcopy__(self, memo: object) -> Any:
        """A plain copy, in this process."""
        return _operate(self, "?copy")

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # A proxy would mean nothing once the run has ended, so a file gets a copy.
        if sys._getframe(1).f_globals.get("__name__") == "torch.serialization":
            return operator.getitem, ((_operate(self, "?copy"),), 0)
        return self.__reduce__()


class Object(Part):
    """One that is no module, such as a configuration."""

    @property
    def __dict__(self) -> Any:  # type: ignore[override]
        return _containers.bind(*self._gpuslice[:2], _operate(self, "?apply", vars), "__dict__")

    __repr__ = _forwarded(repr)
    __str__ = _forwarded(str)
    __bool__ = _forwarded(bool)
    __eq__ = _forwarded(operator.eq)
    __hash__ = _forwarded(hash)

    def __copy__(self) -> Any:
        return _operate(self, "?copy")

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((_operate(self, "?copy"),), 0)


class _UnlessOwn:
    """What a module's proxy has under a name, by which another kind of model may mean something else."""

    def __init__(self, usual: Any) -> None:
        self._usual = usual

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: Any, owner: Any = None) -> Any:
        if model is not None and not _is_of_module(model):
            with contextlib.suppress(AttributeError):
                return Part.__getattr__(model, self._name)
        return self._usual.__get__(model, owner)


def _is_of_module(model: Model) -> bool:
    """The proxy of a declared model has to ask."""
    known = vars(model)
    if "_gpuslice_asked" not in known:
        is_sure = model._gpuslice_class or not model._gpuslice_is_module
        known["_gpuslice_asked"] = model._gpuslice_is_module if is_sure else _operate(model, "?is module")
    return bool(known["_gpuslice_asked"])


class Model(Part):
    """A model in the engine. It is callable and picklable, and works in any thread and after a fork.

    In a process that has imported PyTorch, the proxy of a module is a `torch.nn.Module` too.
    """

    def __repr__(self) -> str:
        handle, number, _ = self._gpuslice
        return f"<gpuslice.Model {handle.key!r}{f', part {number}' if number else ''}>"

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and _identity(self) == _identity(other)

    def __hash__(self) -> int:
        return hash(_identity(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return proxy, (*self._gpuslice[:2], self._gpuslice_is_module, self._gpuslice_class)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        handle, number, _ = self._gpuslice
        return handle.call(number, "forward", args, kwargs)

    def with_timeout(self, seconds: float | None) -> Model:
        """The same model, with calls that raise `Timeout` after this long."""
        handle, number, _ = self._gpuslice
        other = Handle(handle.key, checked_timeout(seconds), handle.hold())
        other.hooks, other.trainable = handle.hooks, handle.trainable
        return proxy(other, number, self._gpuslice_is_module, self._gpuslice_class)

    def load_state_dict(self, weights: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Changes the weights for all holders, between two batches. If it raises, nothing has changed."""
        if not isinstance(weights, Mapping):
            raise TypeError(
                f"load_state_dict takes a mapping of names to tensors, not {type(weights).__name__}"
            )
        copy: Any = collections.OrderedDict(
            (name, value.detach() if is_tensor(value) else value) for name, value in weights.items()
        )
        copy._metadata = getattr(weights, "_metadata", None)
        keys = IncompatibleKeys(*_operate(self, "?!assign" if assign else "?load", copy, strict))
        self._gpuslice[0].refresh_parameters()
        return keys

    @_UnlessOwn
    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        """Each is fetched when it is reached."""
        handle, number, _ = self._gpuslice
        for name, parameter in handle.operate(number, "?parameters", *args, **kwargs):
            yield name, handle.operate(parameter, "?fetch")

    @_UnlessOwn
    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        return (value for _, value in self.named_parameters(recurse=recurse))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Sets the mode for all holders."""
        handle, number, _ = self._gpuslice
        result = handle.operate(number, "?mode", "train", *args, **kwargs)
        return self if result is None else result

    def eval(self, *args: Any, **kwargs: Any) -> Any:
        handle, number, _ = self._gpuslice
        result = handle.operate(number, "?mode", "eval", *args, **kwargs)
        return self if result is None else result

    def to(self, *args: Any, **kwargs: Any) -> Model:
        """Converts the weights for all holders if a type is given. The device is the engine's to choose."""
        for value in (*args, *kwargs.values()):
            dtype = getattr(value, "dtype", value)
            if loaded_torch() is not None and isinstance(dtype, loaded_torch().dtype):
                _operate(self, "?convert", dtype)
        return self

    def half(self) -> Model:
        return self.to(import_torch().float16)

    def bfloat16(self) -> Model:
        return self.to(import_torch().bfloat16)

    def float(self) -> Model:
        return self.to(import_torch().float32)

    def double(self) -> Model:
        return self.to(import_torch().float64)

    @_UnlessOwn  # type: ignore[prop-decorator]
    @property
    def device(self) -> Any:
        """Where inputs are best kept."""
        return import_torch().device("cpu")

    def _nothing_to_do(self, *args: Any, **kwargs: Any) -> Model:
        return self

    cpu = cuda = share_memory = _nothing_to_do
    requires_grad_, zero_grad = _UnlessOwn(_nothing_to_do), _UnlessOwn(_nothing_to_do)


def _identity(model: Model) -> tuple[int | str, int]:
    return model._gpuslice[0].key, model._gpuslice[1]


@functools.cache
def _with_torch(name: str) -> Any:
    return importlib.import_module(f"gpuslice.{name}")


def _original(key: str) -> Any:
    """A function would be taken apart if its proxy passed for one."""
    is_native = not key or key.startswith(("builtins:", "functools:"))
    return None if is_native else _scope.of_this_process.loaded_class(key)


class _Likeness(type):
    """For `type(part) == nn.Linear`. The hash differs, so that no cache takes one class for the other."""

    def __eq__(cls, other: object) -> bool:
        return cls is other or (other is not None and other is _original(vars(cls)["_gpuslice_class"]))

    __hash__ = type.__hash__


@functools.lru_cache(maxsize=1024)
def _like(base: type, key: str, operators: tuple[str, ...] = ()) -> Any:
    def send(part: Part, name: str, /, *args: Any, **kwargs: Any) -> Any:
        handle, number, _ = part._gpuslice
        return handle.operate(number, "?!apply", _operators.apply, name, *args, **kwargs)

    attributes = {"_gpuslice_class": key, **_operators.methods(operators, send)}
    if hasattr(_original(key), "__dataclass_fields__"):
        attributes["__dataclass_fields__"] = _original(key).__dataclass_fields__
    name = key.rstrip("'").rpartition(":")[2].rpartition(".")[2]
    return _Likeness(name, (base,), attributes) if key else base


@functools.cache
def _teach_json() -> None:
    """Its encoder goes by an object's real type, and would say that a `Counter` is not serializable."""
    usual = json.JSONEncoder.default

    def default(self: json.JSONEncoder, o: Any) -> Any:
        is_container = isinstance(o, Object) and issubclass(o.__class__, (dict, list))
        return _operate(o, "?copy") if is_container else usual(self, o)

    json.JSONEncoder.default = default  # type: ignore[method-assign]


def _object(handle: Handle, number: int, key: str, operators: tuple[str, ...]) -> Any:
    if issubclass(_original(key) or object, (dict, list)):
        _teach_json()
    return handle.objects.setdefault(number, _like(Object, key, operators)(handle, number))


def proxy(handle: Handle, number: int, may_be_module: bool, key: str = "") -> Model:
    is_module = may_be_module and loaded_torch() is not None
    made: Model = _like(_with_torch("_module_proxy").ModuleProxy if is_module else Model, key)(handle, number)
    object.__setattr__(made, "_gpuslice_is_module", may_be_module)
    return made


def _tensor(handle: Handle, elements: Any, *place: Any) -> Any:
    if is_tensor(elements):
        return _with_torch("_tensor_proxy").bind(handle, elements, *place)
    return _read_only(handle, elements)


def _read_only(handle: Handle, array: Any) -> Any:
    array.flags.writeable = False
    return array


Handle.makers.update(
    module=proxy, object=_object, container=_containers.bind, tensor=_tensor, array=_read_only
)
