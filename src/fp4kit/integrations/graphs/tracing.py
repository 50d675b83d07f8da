"""Records the operators that a function runs, and refuses whatever a CUDA graph could not repeat.

The function runs for real, so a refusal is an ordinary exception, and no capture has begun. In inference mode
torch shows composite operators whole, such as `linear` and `scaled_dot_product_attention`, so a trace is the
same on every device.
"""

import contextlib
import functools
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ...core.torch_internals import DispatchMode
from ...dispatch import routing

aten = torch.ops.aten


class CannotCapture(Exception):
    """Its message tells the user why there is no graph."""


@dataclass(frozen=True)
class Value:
    """What is known of a node's tensor. The tensor itself is not kept, as all of them would fill the GPU."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    is_contiguous: bool
    # These are the times of the writes to its memory. Tensors that share their memory share this list.
    writes: list[int] = field(repr=False)


@dataclass
class Trace:
    """Each node's `meta` has its "time", its "value" if it is a tensor, and "has_effect" if it must stay."""

    graph: fx.Graph
    inputs: dict[fx.Node, torch.Tensor]  # These existed before the function ran, or are constants.
    constants: set[fx.Node]

    def is_same(self, other: "Trace") -> bool:
        if list(map(_text, self.graph.nodes)) != list(map(_text, other.graph.nodes)):
            return False
        return all(
            (ours.is_meta or torch.equal(ours, theirs))
            if node in self.constants
            else place(ours) == place(theirs)
            for (node, ours), theirs in zip(self.inputs.items(), other.inputs.values(), strict=True)
        )

    def function(self, modules: dict[str, Any] | None = None) -> Callable[[], object]:
        # A GraphModule would leave its generated source in a cache that is never emptied.
        interpreter = fx.Interpreter(torch.nn.ModuleDict(modules), graph=self.graph)
        return functools.partial(interpreter.run, *self.inputs.values())


def trace(
    run: Callable[[], object], device: torch.device, writable: Iterable[torch.Tensor], probe: bool = False
) -> Trace:
    """Runs a function that leaves its results in the `writable` tensors.

    With `probe`, CUDA also reports the operators that wait for the GPU inside. Any operator may do that on
    its first use, so only a function that has run before should be probed.
    """
    recorder = _Recorder(device, set(map(storage, writable)), probe and device.type == "cuda")
    with torch.inference_mode(), _HostReads(), recorder:
        run()
    if recorder.refusal is not None:  # The function has caught the exception.
        raise recorder.refusal
    recorder.trace.graph.output(None).meta["has_effect"] = True
    return recorder.trace


def storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def place(tensor: torch.Tensor) -> tuple[Any, ...]:
    """All that a graph has recorded of a tensor."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def arguments(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operator's arguments by name, with their defaults."""
    declared = func._schema.arguments
    given = dict(zip((own.name for own in declared), args, strict=False)) | kwargs
    return {own.name: given.get(own.name, own.default_value) for own in declared}


def _text(node: fx.Node) -> str:
    return f"{node.target}{node.args}{node.kwargs}"


def _tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _waits(what: object) -> CannotCapture:
    return CannotCapture(f"the model waits for the GPU in each step, in {what}")


class _HostReads(TorchFunctionMode):
    """Catches the ways of reading a tensor's values that need no operator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__):
            raise _waits(func.__name__)
        return func(*args, **(kwargs or {}))


class _Recorder(DispatchMode):
    def __init__(self, device: torch.device, writable: set[int], probe: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.trace = Trace(fx.Graph(), {}, set())
        self.refusal: CannotCapture | None = None
        self._device, self._writable, self._probe = device, writable, probe
        self._nodes: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call, unused-ignore]
        self._writes: dict[int, list[int]] = {}  # The keys are the addresses of the inputs' storages.
        self._time = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # The subclass then runs operators on plain tensors, which are recorded.
        try:
            return self._run(func, args, kwargs or {})
        except CannotCapture as refusal:
            self.refusal = CannotCapture(*refusal.args)  # The traceback would keep the tensors alive.
            raise

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is aten.lift_fresh.default:  # This is how `torch.tensor` hands over what it has made.
            return self._constant(args[0])
        # Neither changes anything. torch calls the second when PEFT registers a parametrization.
        if func is aten.detach_.default or (
            func is aten.set_.source_Tensor and place(args[0]) == place(args[1])
        ):
            return args[0]
        tensors = list(_tensors((*args, *kwargs.values())))
        written = self._written(func, args, kwargs) if func._schema.is_mutable else []
        if _is_random(func, args, kwargs):
            raise CannotCapture(f"the model draws random numbers, in {func}; is it in training mode?")
        if tensors and not written and all(self._node(own) in self.trace.constants for own in tensors):
            return self._constant(func(*args, **kwargs))
        if _has_dynamic_shape(func, args):
            raise _waits(func)
        with _probing(func, tensors) if self._probe else contextlib.nullcontext():
            result = func(*args, **kwargs)
        results = list(_tensors([result]))
        if result is not None and not results:
            raise _waits(func)
        if any(own.device != self._device for own in results) and not tensors:
            return self._constant(result)
        for tensor in *tensors, *results:
            is_scalar = tensor.dim() == 0 and self._nodes.get(tensor) in self.trace.constants
            if tensor.device != self._device and not is_scalar:
                raise CannotCapture(f"the model uses a tensor on {tensor.device} in each step, in {func}")
        if written or not tensors or result is not tensors[0]:  # Many casts and copies have nothing to do.
            self._record(func, args, kwargs, tensors, written, result)
        return result

    def _written(self, func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
        given = arguments(func, args, kwargs)
        names = [own.name for own in func._schema.arguments if own.alias_info and own.alias_info.is_write]
        written = list(_tensors(given[name] for name in names))
        for tensor in written:
            is_input = self._node(tensor).meta["value"].writes is self._writes.get(storage(tensor))
            if is_input and storage(tensor) not in self._writable:
                raise CannotCapture(f"the model keeps state outside its cache, and changes it in {func}")
        return written

    def _record(
        self, func: Any, args: Any, kwargs: Any, tensors: list[Any], written: list[Any], result: Any
    ) -> None:
        def to_node(value: Any) -> Any:
            return self._node(value) if isinstance(value, torch.Tensor) else value

        self._time += 1
        graph = self.trace.graph
        node = graph.call_function(func, *fx.node.map_aggregate((args, kwargs), to_node))
        node.meta.update(time=self._time, has_effect=bool(written) or result is None)
        for tensor in written:
            self._node(tensor).meta["value"].writes.append(self._time)
        if written and result is written[0] and torch.Tag.inplace_view not in func.tags:
            return  # Later operators go on using the tensor's first node, as the function itself did.
        shared = {storage(own): self._node(own).meta["value"].writes for own in tensors}
        if isinstance(result, torch.Tensor):
            self._bind(result, node, shared.get(storage(result), []))
            return
        for index, part in enumerate(result or ()):
            if isinstance(part, torch.Tensor):
                item = graph.call_function(operator.getitem, (node, index))
                item.meta["time"] = self._time
                self._bind(part, item, shared.get(storage(part), []))

    def _bind(self, tensor: torch.Tensor, node: fx.Node, writes: list[int]) -> None:
        self._nodes[tensor] = node
        node.meta["value"] = Value(
            tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.is_contiguous(), writes
        )

    def _node(self, tensor: torch.Tensor) -> fx.Node:
        """A tensor that no recorded operator has made becomes an input."""
        if (node := self._nodes.get(tensor)) is None:
            inputs, graph = self.trace.inputs, self.trace.graph
            with graph.inserting_after(next(reversed(inputs))) if inputs else graph.inserting_before():
                node = graph.placeholder(f"input_{len(inputs)}")
            inputs[node] = tensor
            node.meta["time"] = 0
            self._bind(tensor, node, self._writes.setdefault(storage(tensor), []))
        return node

    def _constant(self, result: Any) -> Any:
        """What the host has computed from Python's values is computed once, and is no part of the graph."""
        self.trace.constants.update(map(self._node, _tensors([result])))
        return result


def _is_random(func: Any, args: Any, kwargs: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return False
    given = arguments(func, args, kwargs)
    if func is aten.dropout.default:
        return bool(given["train"] and given["p"])
    return bool(given.get("dropout_p", True))


def _has_dynamic_shape(func: Any, args: Any) -> bool:
    """The host must read the GPU's values to learn the shape of such an operator's result."""
    if func is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    return func in (aten.where.default, aten.nonzero_numpy.default) or (
        torch.Tag.dynamic_output_shape in func.tags and func is not aten.one_hot.default
    )


_probed: set[tuple[Any, ...]] = set()


@contextlib.contextmanager
def _probing(func: Any, tensors: list[torch.Tensor]) -> Iterator[None]:
    """Makes CUDA raise an error if the operator waits for the GPU.

    That setting affects all threads, so each kind of call is probed only once in a process.
    """
    kind = func, routing.forced.get(), *((own.dtype, own.device, own.dim()) for own in tensors)
    if kind in _probed or (torch.Tag.pointwise in func.tags and all(own.dim() for own in tensors)):
        yield
        return
    mode = torch.cuda.get_sync_debug_mode()
    _set_sync_debug_mode(2)
    try:
        yield
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        raise _waits(func) from None
    finally:
        _set_sync_debug_mode(mode)
    _probed.add(kind)


def _set_sync_debug_mode(mode: int) -> None:
    with warnings.catch_warnings(action="ignore"):  # torch would tell our user that this is a prototype.
        torch.cuda.set_sync_debug_mode(mode)
