"""Imports and uses fp4kit beside a torch whose private names are missing or changed.

It reads one change's name from each line of its input, and answers with a line of JSON: a traceback, or null.
Each change gets a forked process, so that torch is imported only once.
"""

import contextlib
import ctypes
import importlib
import json
import multiprocessing
import sys
import traceback
import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

GUARDS = "torch._C._dynamo.guards"


def without_name(module, name):
    return lambda patch: patch.delattr(importlib.import_module(module), name, raising=False)


def without_module(path):
    def remove(patch):
        parent, _, name = path.rpartition(".")
        patch.delattr(importlib.import_module(parent), name)
        patch.setitem(sys.modules, path, None)

    return remove


def replaced(module, name, value):
    return lambda patch: patch.setattr(importlib.import_module(module), name, value, raising=False)


class LibraryWithoutParallelFor(ctypes.CDLL):
    def __getitem__(self, name):
        return super().__getitem__(name.replace("torch_parallel_for", "no_such_function"))


class GuardsWithOtherArguments:
    def __init__(self, tensors, *, dynamic):
        pass


class GuardsWithAnotherCheck:
    def __init__(self, *tensors, **options):
        pass

    def check(self, state, tensors):
        return True


class GuardsThatAcceptAll(GuardsWithAnotherCheck):
    def check(self, *tensors):
        return True


MISSING = {
    name: without_name(module, name)
    for module, name in (
        (GUARDS, "TensorGuards"),
        ("torch.utils._python_dispatch", "TorchDispatchMode"),
        (GUARDS, "_empty_strided_cpu"),
        (GUARDS, "_empty_strided_cuda"),
        ("torch._C", "_are_functorch_transforms_active"),
        ("torch._C", "_is_tracing"),
        ("torch.overrides", "_get_current_function_mode_stack"),
        ("torch._C", "_len_torch_dispatch_stack"),
        ("torch._C", "_is_any_autocast_enabled"),
        ("torch.utils._python_dispatch", "_disable_current_modes"),
    )
} | {
    "torch_parallel_for": replaced("ctypes", "CDLL", LibraryWithoutParallelFor),
    "_dynamo.guards": without_module(GUARDS),
    "_python_dispatch": without_module("torch.utils._python_dispatch"),
    "_pytree": without_module("torch.utils._pytree"),
}
CHANGES = MISSING | {
    "TensorGuards takes other arguments": replaced(GUARDS, "TensorGuards", GuardsWithOtherArguments),
    "TensorGuards checks other arguments": replaced(GUARDS, "TensorGuards", GuardsWithAnotherCheck),
    "TensorGuards accepts all": replaced(GUARDS, "TensorGuards", GuardsThatAcceptAll),
    "_empty_strided_cpu takes other arguments": replaced(GUARDS, "_empty_strided_cpu", lambda sizes: None),
    "_is_tracing takes other arguments": replaced("torch._C", "_is_tracing", lambda thread: False),
    "all are missing": lambda patch: [change(patch) for change in MISSING.values()],
}


def check(change):
    # After a real rename torch's own code would use the new name, so the old one is back for the calls. By
    # then fp4kit must have chosen its fallbacks.
    with pytest.MonkeyPatch.context() as patch:
        CHANGES[change](patch)
        from fp4kit.core import torch_internals

        torch_internals.parallel_for_address()
    torch.manual_seed(0)
    torch.set_num_threads(2)
    check_ops()
    check_gradients()
    check_transforms_and_modes()
    check_layer()
    if change in ("_disable_current_modes", "all are missing"):
        check_self_test()
    if change == "all are missing":
        check_compiling()


def check_ops():
    import operands as given
    import oracle

    from fp4kit import dequantize, linear, moe, quantize, swiglu

    # It is large enough for several threads. The tokens differ only in what a guard must notice.
    w, x = given.random_fp4("nvfp4", (256, 512), "cpu"), given.random_floats((4, 512), given.BF16, "cpu")
    for tokens in (x, given.arrange(x, "transposed"), x.half(), x.view(2, 2, 512)) * 2:
        given.assert_linear_contract(linear(tokens, w), tokens, w)
    with given.guarded_output((4, 256), given.BF16, "cpu") as out:
        assert swiglu(x, w, w, out=out) is out
        given.assert_swiglu_contract(out, x, w, w)
    q = quantize(x, "mxfp4")
    given.assert_equal(q.codes, oracle.quantize(x, "mxfp4")[0])
    given.assert_equal(dequantize(q), oracle.decode(q).float())
    layer = x[:, :128], *given.random_experts("nvfp4", "cpu"), *given.random_routing((4,), "cpu")
    given.assert_moe_contract(moe(*layer), *layer)


def small_product():
    """Tokens, a function of them that has had a warm call, and its dense weights. All sums are exact."""
    from fp4kit import dequantize, linear, quantize

    x, w = torch.randint(-4, 5, (3, 64)).float(), quantize(torch.randn(8, 64), "mxfp4")
    linear(x, w)
    return x, lambda tokens: linear(tokens, w), dequantize(w)


def check_gradients():
    x, product, dense = small_product()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        product(forward_ad.make_dual(x, x))
    (gradient,) = torch.autograd.grad(product(x.requires_grad_()).sum(), x)
    assert torch.equal(gradient, dense.sum(0).expand(3, -1))


def check_transforms_and_modes():
    x, product, dense = small_product()
    seen, other = [], x.flip(0)

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator.name())
            return operator(*args, **kwargs or {})

    with Recorder():
        result = product(x)
    assert "fp4kit::_linear" in seen
    assert torch.equal(result, x @ dense.T)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = product(x)
    assert (fake.fake_mode, fake.shape) == (mode, (3, 8))
    for transformed in torch.vmap(product), make_fx(product)(x):
        assert torch.equal(transformed(other), other @ dense.T)
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none.
        # It raises at a view as another dtype. It must never record the result as a constant instead.
        with contextlib.suppress(RuntimeError):
            assert torch.equal(torch.jit.trace(product, x)(other), other @ dense.T)


def check_layer():
    from fp4kit import FP4Linear, dequantize, quantize

    w = quantize(torch.randn(8, 64), "mxfp4")
    layer, dense = FP4Linear(w), dequantize(w)
    assert layer(torch.ones(3, 64)).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(torch.ones(3, 64)).dtype == torch.bfloat16
    assert torch.equal(torch.cat(layer.weight.chunk(2)).float(), dense)
    with pytest.raises(RuntimeError, match="read-only"):
        layer.weight[0].zero_()


def check_self_test():
    """A kernel that cannot be tested among fake tensors must not count as a failed one."""
    import simulator
    from operands import random_fp4

    from fp4kit import explain

    x, w = random_fp4("mxfp4", (3, 256), "cpu"), random_fp4("mxfp4", (16, 256), "cpu")
    # The simulator skips where Triton cannot be installed.
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(pytest.skip.Exception):
        simulator.simulate(patch, "gfx950", self_test=True)
        with FakeTensorMode(allow_non_fake_inputs=True):
            explain(x, w)
        assert explain(x, w).backend == "triton-fp4"


def check_compiling():
    x, product, dense = small_product()
    assert torch.equal(torch.compile(product, backend="aot_eager", fullgraph=True)(x), x @ dense.T)


def failure(change):
    warnings.simplefilter("ignore")
    try:
        check(change)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return None


def answer(change):
    print(json.dumps(failure(change)), flush=True)


if __name__ == "__main__":
    importlib.import_module("torch._dynamo")  # Its first use would import it again in every child.
    for line in sys.stdin:
        child = multiprocessing.get_context("fork").Process(target=answer, args=(line.strip(),))
        child.start()
        child.join()
        if child.exitcode:
            print(json.dumps(f"The process ended with status {child.exitcode}."), flush=True)
