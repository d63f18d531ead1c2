"""Noting the tensor operations of one call, while it runs for real."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from typing import Any

from gpuslice._executor import draws, kernels
from gpuslice._executor.batching import analysis, padding
from gpuslice._executor.batching.pickles import PickleWatch
from gpuslice._executor.batching.program import Program
from gpuslice._executor.batching.steps import Level, Memory, Recording, Step, Value, name_of
from gpuslice._executor.eager import Run
from gpuslice._executor.failures import Refused
from gpuslice._executor.kernels import items, mapped, named_arguments
from gpuslice._executor.requests import Request
from gpuslice._executor.route import Route, Way
from gpuslice._executor.state import Rebindings, State
from gpuslice._executor.watch import Watch, only_computes
from gpuslice._executor.watch import name_of as function_name
from gpuslice._parcel import fits_a_frame
from gpuslice._raised import headline
from gpuslice._structure import Flat
from gpuslice._tensors import import_torch, is_dense, is_tensor

torch = import_torch()
aten = torch.ops.aten

_MOST_STEPS = 20_000
# Noted whole, and not as what PyTorch makes of them for these shapes, so a batch gets its own best kernels.
_WHOLE = ("linear", "layer_norm", "batch_norm", "scaled_dot_product_attention", "lstm.input", "gru.input")
# These read an argument's elements with no operation to show for it.
_PEEKING = (
    *("lstm.data", "gru.data", "rnn_tanh.data", "rnn_relu.data", "_pad_packed_sequence", "ctc_loss.Tensor"),
    *("tensor_split.tensor_indices_or_sections", "_pack_padded_sequence"),
)
# These depend on how a tensor lies in memory, which differs in a batch.
_PHYSICAL = {
    "as_strided",
    "as_strided_",
    "as_strided_scatter",
    "as_strided_copy",
    "set_",
    "resize_",
    "resize_as_",
}
_PHYSICAL |= {"_print", "record_stream", "is_pinned", "_pin_memory", "is_set_to"}
# These use nothing of their first argument but its shape and type.
_FILLING = {"zeros_like": 0, "ones_like": 1, "empty_like": 0, "new_zeros": 0, "new_ones": 1, "new_empty": 0}
# Python calls these methods of a native object with no event.
_UNSEEN = {"__call__", "__next__", "__getitem__"}
_SCRIPT_EFFECTS = (
    "SetAttr",
    "Print",
    "PythonOp",
    "tolist",
    "CallMethod",
    "append",
    "_set_item",
    "pop",
    "data",
)


class _Thread(threading.local):
    recorder: Any = None


_thread = _Thread()


def _intercepted(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    recorder = _thread.recorder
    if op in _peeking:
        recorder.refuse(f"{name_of(op)} depends on the data")
    # A whole operation comes here before autocast has had its say.
    elif op is aten._local_scalar_dense.default or not torch._C._is_any_autocast_enabled():
        return recorder.note(op, args, kwargs)
    return op(*args, **kwargs)


_peeking = set(map(kernels.operation, _PEEKING)) - {None}
_interception = kernels.Interception(
    "TESTING_ONLY_GenericWrapper",
    # `torch.tensor([x, y])` reads its numbers where no dispatch mode sees it.
    {aten._local_scalar_dense.default, *map(kernels.operation, _WHOLE), *_peeking},
    _intercepted,
)


def _notice_reads(name: str) -> None:
    """Native code, such as `map`, calls a native method with no event."""
    usual = getattr(torch.Tensor, name)

    @functools.wraps(usual)
    def read(*args: Any, **kwargs: Any) -> Any:
        if _thread.recorder is not None and _thread.recorder.is_noting():
            _thread.recorder.refuse(f"it reads a tensor with {name}()")
        return usual(*args, **kwargs)

    setattr(torch.Tensor, name, read)


_notice_reads("tolist")
_notice_reads("numpy")


@functools.cache
def _is_composite(op: Any) -> bool:
    """Natively. Calling one that only Python has registered crashes the process."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return bool(
        torch._C._dispatch_has_kernel(op.name()) and has_kernel(op.name(), "CompositeImplicitAutograd")
    )


@functools.cache
def _written_arguments(op: Any) -> list[str]:
    return [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]


class _Mode(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[misc, name-defined]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = _thread.recorder
        if recorder is None:
            return op(*args, **(kwargs or {}))
        if recorder.is_noting() and _is_composite(op):
            # In inference mode these arrive whole, and some return their own argument.
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **(kwargs or {}))
        return recorder.note(op, args, kwargs or {})


def filled(shape: Any, strides: Any, dtype: Any, device: Any, value: Any) -> Any:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device).fill_(value)


def _changes_nothing(tensor: Any, named: dict[str, Any]) -> bool:
    """Pooling sets the strides of axes of size 1, to mark its result as channels-last."""
    is_in_place = list(tensor.shape) == named["size"] and named["storage_offset"] in (
        None,
        tensor.storage_offset(),
    )
    return is_in_place and all(
        n == 1 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), named["stride"])
    )


class Recorder:
    """A context manager around one call of the model. It changes nothing in that call."""

    def __init__(self, state: State, inputs: list[Any]) -> None:
        self._state, self._watch, self.pickling = state, Watch(), PickleWatch()
        self._refusal, self._depth = "", 0
        self._values: dict[int, tuple[Any, Value]] = {}
        self._given: dict[Value, Any] = {}
        self._model_memory: dict[int, Memory] = {}
        self._borrowed: dict[Memory, tuple[Any, Any]] = {}
        self._steps: list[Step] = []
        self._inputs = [self._add(each, Memory(Level.CALL, is_given=True)) for each in inputs]
        self._constants = self._check_model()

    @property
    def is_quiet(self) -> bool:
        return self._watch.is_quiet

    def _check_model(self) -> dict[int, Any]:
        """Refuses what the model could use unseen. Returns its scripts' constant tensors."""
        constants, graph = {}, self._state.graph
        for function in graph.native_functions:
            # A partial calls it with no event.
            if not only_computes(function) and function.__module__ in ("time", "posix", "builtins"):
                self.refuse(f"it holds {function_name(function)}")
        for node in graph.opaque:
            cls = type(node.value)
            if cls.__name__ == "ScriptModule":
                for script in (
                    node.value._get_method(name).inlined_graph for name in node.value._method_names()
                ):
                    if any(f"::{word}" in str(script) for word in _SCRIPT_EFFECTS):
                        self.refuse("its script may change its state")
                    found = (each.output().toIValue() for each in script.findAllNodes("prim::Constant"))
                    constants.update({id(each): each for each in found if is_tensor(each)})
            elif node.fingerprint is None and not _UNSEEN.isdisjoint(dir(cls)):
                self.refuse(f"it holds a {cls.__name__}, which cannot be looked into")
        return constants

    def __enter__(self) -> None:
        self._stack = contextlib.ExitStack()
        if self._refusal:
            self._watch.is_quiet = False
            return
        self._rebindings, self._draws, _thread.recorder = Rebindings.count, draws.hidden_states(), self
        _interception.switch(on=True)
        # A fused kernel is no operation.
        self._stack.enter_context(torch.jit.optimized_execution(False))
        self._stack.enter_context(_Mode())
        self._watch.__enter__()

    def __exit__(self, *raised: object) -> None:
        if _thread.recorder is self:
            self._watch.__exit__()
            self._stack.close()
            _interception.switch(on=False)
            _thread.recorder = None
            if Rebindings.count != self._rebindings:
                self.refuse("it assigns to a tensor's .data")
            if draws.hidden_states() != self._draws:
                self.refuse("it draws random numbers")

    def refuse(self, why: str) -> None:
        self._refusal = self._refusal or self._watch.refusal or why

    def is_noting(self) -> bool:
        return not (self._depth or self._refusal or self._watch.refusal)

    def note(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs an operation."""
        if not self.is_noting():
            return op(*args, **kwargs)
        self._watch.pause()
        self._depth += 1
        try:
            step = None
            with self._refusing():
                step = self._before(op, args, kwargs)
            try:
                with contextlib.nullcontext() if step is None else torch._C._DisableTorchDispatch():
                    result = op(*args, **kwargs)
            except BaseException:
                # The model may catch it, and then it has learnt something of the data.
                self.refuse(f"it goes on after an error in {name_of(op)}")
                raise
            if step is not None:
                with self._refusing():
                    self._after(step, [each for each in items((args, kwargs)) if is_tensor(each)], result)
            return result
        finally:
            self._depth -= 1
            self._watch.resume()

    def _refusing(self) -> _Refusing:
        return _Refusing(self)

    def _before(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step:
        name, named = name_of(op), named_arguments(op, args, kwargs)
        if name in ("as_strided", "as_strided_") and _changes_nothing(args[0], named):
            return Step(aten.alias.default, (self._value(args[0]),), {}, [], [])
        if op.namespace != "aten" or name in _PHYSICAL or len(self._steps) >= _MOST_STEPS:
            raise Refused(
                "a call has too many operations" if len(self._steps) >= _MOST_STEPS else f"it uses {op}"
            )
        if "batch_norm" in name and named.get("training") and named.get("running_mean") is not None:
            raise Refused("its calls change its state")
        if name == "lift_fresh":
            return Step(aten.clone.default, (self._constant(args[0]),), {}, [], [])
        if name in _FILLING or name in ("full_like", "new_full"):
            return Step(filled, (named.get("fill_value", _FILLING.get(name)),), {}, [], [])
        written = [
            self._value(each)
            for each in items([named[name] for name in _written_arguments(op)])
            if is_tensor(each)
        ]
        if torch.Tag.inplace_view in op.tags:
            op = kernels.out_of_place(op)
            if op is None or self._value(args[0]).memory.is_given:
                raise Refused(f"it reshapes a tensor in place with {name}")
            written = []
        args, kwargs = mapped(
            (tuple(args), kwargs), lambda each: self._value(each) if is_tensor(each) else each
        )
        return Step(op, args, kwargs, [], written)

    def _after(self, step: Step, arguments: list[Any], result: Any) -> None:
        is_lifted = step.op is aten.clone.default and result is arguments[0]
        storages = {
            each.untyped_storage()._cdata: value.memory for each, value in zip(arguments, step.inputs())
        }
        for each in items(result):
            if is_tensor(each):
                if not is_dense(each):
                    raise Refused("it uses sparse, nested or quantized tensors")
                storage = each.untyped_storage()
                memory = (
                    Memory(Level.FIXED)
                    if is_lifted
                    else storages.setdefault(storage._cdata, Memory(Level.FIXED))
                )
                step.results.append(self._add(each, memory))
                if is_lifted and not storage.resizable():
                    self._borrowed[memory] = each, self._given[step.args[0]]
            else:
                step.results.append(each)
        if step.op is filled:
            (value,) = step.results
            step = step._replace(args=(value.shape, value.strides, value.dtype, value.device, *step.args))
        for before in step.written:
            before.memory.is_written = True
            if before.memory.is_given or before.memory in self._borrowed:
                raise Refused("it changes its arguments or its state in place")
            if any(after.memory is before.memory and after.shape != before.shape for after in step.outputs()):
                raise Refused("it resizes a tensor")
        self._steps.append(step)

    def _add(self, tensor: Any, memory: Memory) -> Value:
        value = Value(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, memory)
        self._values[id(tensor)] = weakref.ref(tensor), value
        return value

    def _constant(self, tensor: Any) -> Value:
        value = Value(
            tensor.shape, tensor.stride(), tensor.dtype, tensor.device, Memory(Level.FIXED, is_given=True)
        )
        self._given[value] = tensor.clone()
        return value

    def _value(self, tensor: Any) -> Value:
        known = self._values.get(id(tensor))
        if known is not None and known[0]() is tensor:
            # An array may change under a tensor that was made from it.
            borrowed = self._borrowed.get(known[1].memory)
            if borrowed is not None and not torch.equal(*borrowed):
                raise Refused("it changes an array that a tensor was made from")
            return known[1]
        if not is_dense(tensor) or not (id(tensor) in self._state.numbers or id(tensor) in self._constants):
            raise Refused("it uses a tensor that is neither an argument nor one of its own plain ones")
        memory = self._model_memory.setdefault(
            tensor.untyped_storage()._cdata, Memory(Level.MODEL, is_given=True)
        )
        value = self._add(tensor, memory)
        self._given[value] = tensor
        return value

    def program(self, route: Route, request: Request, run: Run, results: Flat) -> None:
        """Gives the route a program for calls like this one, or the reason why it has none."""
        try:
            route.add(request, self._way(route, request, run, results))
        except Refused as refused:
            route.refuse(str(refused))
        except Exception as error:
            route.refuse(f"its operations could not be followed: {headline(error)}")

    def _way(self, route: Route, request: Request, run: Run, results: Flat) -> Way:
        for is_so, why in [
            (run.caller.has_drawn, "it draws random numbers"),
            (run.caller.has_called_back, "it calls back to its caller"),
            (run.patches or run.rewritten, "it changes its arguments"),
            (self._refusal or self._watch.refusal, self._refusal or self._watch.refusal),
            (
                run.has_other_tensors or not all(map(is_tensor, run.outputs)),
                "it returns arrays or unusual tensors",
            ),
            (self.pickling.refusal, self.pickling.refusal),
            (not fits_a_frame(results), "it returns too many objects"),
        ]:
            if is_so:
                raise Refused(why)
        outputs = list(map(self._value, run.outputs))
        recording, guards, is_live = analysis.prepare(
            Recording(self._inputs, self._given, self._steps, outputs)
        )
        if route.layout.width:
            try:
                return Way(guards, padding.program_for(route, recording, request.length, results), False)
            except Refused as refused:
                route.padding_refusal = str(refused)
            except Exception as error:
                route.padding_refusal = f"its length could not be followed: {headline(error)}"
        return Way(guards, Program(recording, results.structure, results.leaves), is_live)


class _Refusing:
    """Nothing that goes wrong in the noting may reach the model."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        if isinstance(error, Exception):
            self._recorder.refuse(
                str(error) if kind is Refused else f"its operations could not be followed: {error!r}"
            )
        return isinstance(error, Exception)
