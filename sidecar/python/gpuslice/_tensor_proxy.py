"""Copies of a model's tensors. A write to one, or to a view of one, is made to the original too."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from gpuslice._errors import Gone, InvalidCall
from gpuslice._handle import PART, Handle
from gpuslice._tensors import import_torch, plain

torch = import_torch()

_WRITING = {
    f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
}
_RESHAPING = {"resize_", "resize_as_", "set_", "as_strided_", "squeeze_", "unsqueeze_", "t_", "transpose_"}


class _Source:
    """A tensor in the engine, and this process's copy of it."""

    def __init__(self, handle: Handle, number: int, view: Any, elements: Any) -> None:
        self.handle, self.number, self.view, self.elements = handle, number, view, elements

    def fetch(self) -> None:
        with contextlib.suppress(Gone):
            now = self.handle.operate(self.number, "?read", self.view)
            if (now.shape, now.dtype) != (self.elements.shape, self.elements.dtype):
                raise InvalidCall("this copy of a model's tensor has its old type or shape; get it again")
            self.elements.copy_(now)

    def store(self) -> None:
        with contextlib.suppress(Gone):
            self.handle.operate(self.number, "?write", self.view, self.elements)


def _proxies(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _proxies(value)
        elif type(value) is Tensor:
            yield value


class Tensor(torch.Tensor):  # type: ignore[misc, name-defined]
    _is_transparent = True
    _source: _Source
    # It stands for one of the model's tensors, and not for a view of one.
    _is_whole = _is_trainable = False

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        proxies = list(_proxies((*args, *kwargs.values())))
        is_in_place = name in _WRITING or name == "__setitem__" or (name[-1:] == "_" and name[-2:] != "__")
        targets = [*args[:1], kwargs.get("tensor")] if is_in_place or kwargs.get("inplace") else []
        written = list(_proxies([*targets, kwargs.get("out")]))
        if name in _RESHAPING and any(each._is_whole for each in written):
            raise InvalidCall(f"{name} cannot change a shared model's tensor in place; assign to its .data")
        with torch._C.DisableTorchFunctionSubclass():
            if function == torch.Tensor.data.__set__ and type(args[0]) is Tensor:
                return args[0]._replace(args[1])
            for source in {each._source for each in written}:
                source.fetch()
            versions = [each._version for each in proxies]
            result = function(*args, **kwargs)
            written += [each for each, version in zip(proxies, versions) if each._version != version]
            for source in {each._source for each in written}:
                source.store()
            return _keep_bound(result, proxies)

    @property
    def requires_grad(self) -> bool:
        """What the original says. No gradient flows through the copy."""
        return self._is_whole and self._source.handle.trainable.get(self._source.number, self._is_trainable)

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if self._is_whole:
            self._source.handle.trainable[self._source.number] = wanted

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    def _replace(self, data: Any) -> None:
        source, elements = self._source, plain(data).cpu()
        # `p.data += 1` ends by assigning what `p.data` already is.
        if (elements.data_ptr(), elements.shape, elements.stride()) == (
            self.data_ptr(),
            self.shape,
            self.stride(),
        ):
            return
        if not self._is_whole:
            raise InvalidCall("cannot set .data of a view of a shared model's tensor; copy into it")
        with contextlib.suppress(Gone):
            source.handle.operate(source.number, "?!apply", setattr, "data", elements)
        self._source = _Source(source.handle, source.number, None, _outside_inference(elements))
        self.data = self._source.elements

    def __repr__(self) -> str:
        return repr(plain(self))

    def __format__(self, specification: str) -> str:
        return format(plain(self), specification)

    def __deepcopy__(self, memo: object) -> Any:
        return self._unbound(plain(self).clone())

    def __reduce_ex__(self, protocol: object) -> Any:
        return self._unbound(plain(self)).__reduce_ex__(protocol)

    def _unbound(self, elements: Any) -> Any:
        is_parameter = vars(self).get("_is_param", False)
        return torch.nn.Parameter(elements, self.requires_grad) if is_parameter else elements

    def _gpuslice_refer(self, handle: Handle, is_kept: bool) -> Any:
        """Assigning one of a model's tensors to the model ties the two."""
        source = self._source
        is_tie = is_kept and self._is_whole and source.handle.key == handle.key
        return (PART, source.number, "", self._unbound(plain(self))) if is_tie else None


def _keep_bound(result: Any, proxies: list[Tensor]) -> Any:
    if type(result) in (list, tuple):
        return type(result)(_keep_bound(each, proxies) for each in result)
    if type(result) is torch.Tensor and result.layout is torch.strided:
        storage = result.untyped_storage()._cdata
        for each in proxies:
            if each.untyped_storage()._cdata == storage:
                return _on(each._source, result)
    elif hasattr(result, "flags") and getattr(result, "base", None) is not None:
        # Writes through numpy would not be noticed.
        result.flags.writeable = False
    return result


def _on(source: _Source, elements: Any) -> Tensor:
    made: Tensor = elements.as_subclass(Tensor)
    made._source = source
    return made


def _outside_inference(elements: Any) -> Any:
    """A copy that counts its versions."""
    with torch.inference_mode(False):
        return elements.clone()


def bind(
    handle: Handle, elements: Any, number: int, view: Any, is_parameter: bool, is_trainable: bool
) -> Tensor:
    """`view` says how it lies in the storage of the model's tensor `number`, or is None for that tensor."""
    with torch.inference_mode(False), torch.no_grad(), torch._C.DisableTorchFunctionSubclass():
        known: Tensor | None = None if view else handle.tensors.get(number)
        if known is not None and (known.shape, known.dtype) == (elements.shape, elements.dtype):
            known._source.elements.copy_(elements)
            return known
        elements = elements.clone() if elements.is_inference() else elements
        made = _on(_Source(handle, number, view, elements), elements)
    if view is None:
        made._is_whole, made._is_param, made._is_trainable = True, is_parameter, is_trainable
        if is_parameter:
            handle.tensors[number] = made
    return made
