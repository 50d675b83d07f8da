"""Makes the CPU stand in for a GPU, whose Triton kernels then run in Triton's interpreter.

That tests planning, addressing and arithmetic, but nothing that the compiler or the chip does. The
interpreter gets bfloat16 wrong and has no block-scaled dot, so those come from ml_dtypes here. It also fails
an access outside the tensors of a launch, and a false promise of alignment.
"""

import contextlib
import sys
import types

import ml_dtypes
import numpy as np
import oracle
import pytest
import torch
from torch.utils._pytree import tree_leaves

from fp4kit.backends.common import abi
from fp4kit.backends.cuda.heuristics.config import Capacity
from fp4kit.backends.cuda.jit import driver
from fp4kit.backends.triton import arguments, compiler, launch
from fp4kit.dispatch import plan_cache, routing, selftest
from fp4kit.runtime import device

CPU = torch.device("cpu")
_ends = {}  # For each tensor whose address was taken, this maps the address to the end of its memory.
_spans = {}  # This holds the entries of `_ends` that the running kernel was given.


def pretend(monkeypatch, gpu, without=(), on=CPU):
    """Plans for tensors `on` a device become those of `gpu`, without the named back ends."""
    monkeypatch.setitem(device._known, on, gpu)
    backends = {name: backend for name, backend in routing._BACKENDS.items() if name not in without}
    monkeypatch.setattr(routing, "_BACKENDS", backends)
    if on == CPU:
        clusters = range(1, 9 if gpu.is_hopper else 2)
        resident = {cluster: gpu.multiprocessors // cluster * cluster for cluster in clusters}
        capacity = Capacity(gpu.multiprocessors, resident, 2e6, gpu.shared_bytes)
        monkeypatch.setattr(driver, "capacity", lambda _: capacity)
    for dispatcher in plan_cache.ALL:
        monkeypatch.setattr(dispatcher, "_plans", {})
    monkeypatch.setattr(selftest, "_failures", {})
    monkeypatch.setattr(selftest, "_passes", set())


def simulate(monkeypatch, architecture, self_test=False):
    pytest.importorskip("triton")
    pretend(monkeypatch, device.GpuFacts.typical(architecture), without=("cuda", "cublas"))
    if not self_test:
        monkeypatch.setattr(selftest, "require_pass", lambda *_: None)
    address, addresses = arguments.address, arguments.addresses

    def recorded(tensor):
        if tensor is not None:
            _ends[tensor.data_ptr()] = tensor.data_ptr() + abi.span(tensor)
        return tensor

    _ends.clear()
    monkeypatch.setattr(arguments, "address", lambda tensor: address(recorded(tensor)))
    monkeypatch.setattr(arguments, "addresses", lambda tensors: addresses([*map(recorded, tensors)]))
    monkeypatch.setattr(launch.Launch, "__call__", _interpret)


def _interpret(self, *addresses, descriptors=()):
    from triton.runtime import interpreter

    kernel = self.kernel
    function = kernel.function  # This imports the kernel's modules, which `_interpreting` then patches.
    builder = interpreter.interpreter_builder
    _spans.clear()
    _spans.update((start, _ends[start]) for start in tree_leaves(addresses) if start)
    with _interpreting(), np.errstate(all="ignore"):
        values = *addresses, *self._fixed, *descriptors
        kinds = [kind for name, kind in compiler.signature(kernel).items() if not name.isupper()]
        given = [_argument(*pair) for pair in zip(values, kinds, strict=True)]
        builder.set_grid_dim(self._programs, 1, 1)
        for program in range(self._programs):
            builder.set_grid_idx(program, 0, 0)
            function.fn(*given, **kernel.constant_values)


def _argument(value, kind):
    import triton.language as tl
    from triton.runtime import interpreter

    if kind == "constexpr":
        return None
    if isinstance(kind, tuple):
        return getattr(kind, "_make", tuple)(_argument(*pair) for pair in zip(value, kind, strict=True))
    if kind.startswith("tensordesc"):
        assert kind.endswith(f"{value.block_shape}>")
        value.base = value.base.view(torch.float8_e4m3fn if "fp8" in kind else torch.uint8)
        return interpreter._implicit_cvt(value)
    bits = np.array([value], {"*u8": np.uint64, "i64": np.int64, "i32": np.int32, "fp32": np.float32}[kind])
    return tl.tensor(interpreter.TensorHandle(bits, tl.str_to_ty(kind, None)), tl.str_to_ty(kind, None))


@contextlib.contextmanager
def _interpreting():
    import triton.language as tl
    from triton.runtime import interpreter, jit

    builder = interpreter.interpreter_builder
    handle = interpreter.TensorHandle
    load, store, binary = builder.create_masked_load, builder.create_masked_store, builder.binary_op

    def numbers(x):
        return x.data.view(ml_dtypes.bfloat16).astype(np.float32) if x.dtype.is_bf16() else x.data

    def of_type(values, dtype):
        if dtype.is_bf16():
            return handle(values.astype(ml_dtypes.bfloat16).view(np.uint16), dtype)
        return handle(values.astype(interpreter._get_np_dtype(dtype)), dtype)

    def binary_op(a, b, op):
        if a.dtype.scalar.is_bf16():
            return of_type(op(numbers(a), numbers(b)), a.dtype)
        result = binary(a, b, op)
        # The interpreter gives a comparison its operands' type. Broadcasting then turns a mask into integers,
        # which the loads and stores of Triton 3.9 refuse.
        return handle(result.data, tl.int1) if result.data.dtype == bool else result

    def dot(a, b, acc, *_):
        return of_type(numbers(a).astype(np.float64) @ numbers(b) + acc.data, tl.float32)

    def dot_scaled(a, a_scales, a_format, b, b_scales, b_format, acc):
        assert a_format == b_format == "e2m1"
        product = _block_scaled(a.handle.data, a_scales) @ _block_scaled(b.handle.data.T, b_scales).T
        return tl.tensor(of_type(product + acc.handle.data, tl.float32), acc.type)

    def loop(*bounds, **_):
        return (_argument(index, "i32") for index in range(*bounds))

    def multiple_of(x, divisor):
        assert (x.handle.data % int(divisor) == 0).all(), f"not multiples of {divisor}"
        return x

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit.JITFunction, "__call__", lambda self, *args, **kwargs: self.fn(*args, **kwargs))
        for name, replacement in {
            "cast_impl": lambda x, to: of_type(numbers(x), to.scalar),
            "get_bf16": lambda value: of_type(np.array([value]), tl.bfloat16),
            "binary_op": binary_op,
            "create_dot": dot,
            "create_masked_load": lambda at, mask, *rest, **hints: load(
                _checked(at, mask), mask, *rest, **hints
            ),
            "create_masked_store": lambda at, x, mask, *rest: store(_checked(at, mask), x, mask, *rest),
        }.items():
            patch.setattr(builder, name, replacement, raising=False)
        scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        scope.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
        scope.set_attr(tl, "dot_scaled", dot_scaled)
        scope.set_attr(tl, "multiple_of", multiple_of)
        for module in (tl, *(m for name, m in sys.modules.items() if "backends.triton.kernels." in name)):
            scope.set_attr(module, "range", loop)
        try:
            yield
        finally:
            scope.restore()


def _block_scaled(codes, scales):
    """Decodes a tile as the tensor cores do, which ignore the sign of an E4M3 scale."""
    format, mask = ("nvfp4", 0x7F) if scales.dtype.is_fp8() else ("mxfp4", 0xFF)
    values = oracle.CODE_VALUES.numpy()[np.stack((codes & 15, codes >> 4), -1).reshape(len(codes), -1)]
    return values * oracle.SCALE_VALUES[format].numpy()[scales.handle.data & mask].repeat(
        oracle.BLOCK[format], 1
    )


def _checked(pointers, mask):
    size = pointers.get_element_ty().primitive_bitwidth // 8
    addresses = pointers.data[np.asarray(mask.data, bool)]
    assert (addresses % size == 0).all(), "a misaligned access"
    for start, end in _spans.items():
        addresses = addresses[(addresses < start) | (addresses + size > end)]
    assert not len(addresses), f"an access outside the tensors, at {addresses[0]:#x}"
    return pointers
