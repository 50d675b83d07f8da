"""The private names of torch that fp4kit uses, each with a fallback that is slower but right.

Any release of torch may rename or change a private name. They are used only where the public way costs host
time, or where there is none.
"""

import contextlib
import ctypes
import functools
import pkgutil
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.autograd import forward_ad


def _find(name: str, fallback: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return fallback


def _predicate(name: str) -> Callable[[], int]:
    """A test of torch's state. The fallback always says yes, which sends its caller the general way."""
    with contextlib.suppress(TypeError):  # It is missing, or it now takes arguments.
        (predicate := _find(name))()
        return predicate  # type: ignore[no-any-return]
    return lambda: True


has_dispatch_modes = _predicate("torch._C:_len_torch_dispatch_stack")
is_jit_tracing = _predicate("torch._C:_is_tracing")
has_functorch_transforms = _predicate("torch._C:_are_functorch_transforms_active")
is_any_autocast_enabled = _predicate("torch._C:_is_any_autocast_enabled")

# The fallback leaves the modes on, so a caller that needs real tensors must check that it gets them.
disable_current_modes: Callable[[], contextlib.AbstractContextManager[Any]] = _find(
    "torch.utils._python_dispatch:_disable_current_modes", contextlib.nullcontext
)


def may_have_tangents() -> bool:
    """False only outside forward-mode differentiation."""
    return getattr(forward_ad, "_current_level", 0) >= 0


_function_modes = _find("torch.overrides:_get_current_function_mode_stack", lambda: [None])
_DeviceMode = _find("torch.utils._device:DeviceContext", ())


def may_have_function_modes() -> bool:
    """False only if no `TorchFunctionMode` is active, other than the one that sets the default device."""
    return not all(isinstance(mode, _DeviceMode) for mode in _function_modes())


def may_have_global_hooks() -> bool:
    """False only if no forward or backward hook is registered for all modules."""
    module = torch.nn.modules.module
    try:
        return bool(
            module._global_forward_hooks
            or module._global_forward_pre_hooks
            or module._global_backward_hooks
            or module._global_backward_pre_hooks
        )
    except AttributeError:
        return True


def current_device() -> int:
    """The index of the current GPU."""
    try:
        return torch._C._cuda_getDevice()
    except (AttributeError, TypeError):
        return torch.cuda.current_device()


def current_raw_stream(device_index: int) -> int:
    """The driver's handle of the current stream. The public way builds a Stream object for each call."""
    try:
        return torch._C._cuda_getCurrentRawStream(device_index)
    except (AttributeError, TypeError):
        return int(torch.cuda.current_stream(device_index).cuda_stream)


def abandon_capture(device_index: int, pool: Any) -> None:
    """Tells the allocator that a failed capture is over. Otherwise it never returns its cache to CUDA."""
    # The RuntimeError comes from a release of torch that has already done this.
    with contextlib.suppress(AttributeError, TypeError, RuntimeError):
        torch._C._cuda_endAllocateToPool(device_index, pool)
        torch._C._cuda_releasePool(device_index, pool)


def _allocator(kind: str) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """`torch.empty_strided` on the current device of this kind, if possible without torch's dispatcher."""
    # The CPU's function is tried for both, as they share their code and importing must not start CUDA.
    with contextlib.suppress(Exception):
        sample = _find("torch._C._dynamo.guards:_empty_strided_cpu")((2, 3), (1, 2), torch.int16)
        works = (sample.shape, sample.stride(), sample.dtype) == ((2, 3), (1, 2), torch.int16)
        if works and (fast := _find(f"torch._C._dynamo.guards:_empty_strided_{kind}")):
            return fast  # type: ignore[no-any-return]
    return lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype, device=kind)


empty_strided_cpu, empty_strided_cuda = _allocator("cpu"), _allocator("cuda")

_TensorGuards = _find("torch._C._dynamo.guards:TensorGuards")


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Compares its arguments with these tensors in C++, and refuses any call that has one tensor twice.

    Call it only if `tensor_guards_work()` is true.
    """
    sizes, strides = [list(each.shape) for each in tensors], [list(each.stride()) for each in tensors]
    guards = _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guards.check  # type: ignore[no-any-return]


@functools.cache
def tensor_guards_work() -> bool:
    """Whether a guard can be built, and tells tensors apart. One that did not would pick a wrong plan."""

    def sample(rows: int = 2, pitch: int = 4, **options: Any) -> torch.Tensor:
        defaults: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}
        return torch.empty_strided((rows, 3), (pitch, 1), **(defaults | options))

    others = (
        sample(rows=3),
        sample(pitch=5),
        sample(dtype=torch.int32),
        sample(device="meta"),
        sample(requires_grad=True),
    )
    try:
        accepts = tensor_guard([sample()])
        return accepts(sample()) is True and not any(map(accepts, others))
    except Exception:
        return False


@functools.cache
def parallel_for_address() -> int | None:
    """The address of the C function that runs work on torch's threads. Without it, kernels use one thread."""
    try:
        # A look-up in torch's extension module also searches the libraries that it needs.
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value
    except (AttributeError, OSError):
        return None


# torch has no public pytree module. The fallback registers nothing, so torch.export then refuses an FP4Tensor
# as an input, and all else works.
pytree: Any = _find("torch.utils._pytree", SimpleNamespace(register_pytree_node=lambda *_, **__: None))

# torch documents dispatch modes, but under a private name. With the fallback, tracing a decoding step fails,
# and `generate` runs the step without a CUDA graph.
DispatchMode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode", object)
