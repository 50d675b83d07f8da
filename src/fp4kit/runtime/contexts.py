"""The CUDA context in which the caller's work runs. A green context has only a share of the GPU's SMs."""

import functools
import importlib.util
from typing import Any, NamedTuple

import torch

from ..core.torch_internals import current_raw_stream


class Share(NamedTuple):
    """A green context's part of the GPU.

    Two contexts with equally many SMs can group them differently, so the context's handle is part of it.
    """

    context: int
    multiprocessors: int


def current_share(device_index: int) -> Share | None:
    """The share of the current stream's green context, or None if the stream has the whole GPU.

    For the default stream, the driver answers with the thread's current context.
    """
    if (cuda := _driver_with_green_contexts()) is None:
        return None
    status, context = cuda.cuStreamGetGreenCtx(current_raw_stream(device_index))
    if status or not int(context):  # The call fails in a thread that has no context yet.
        return None
    status, resource = cuda.cuGreenCtxGetDevResource(context, cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    if status:
        raise RuntimeError(f"asking for the green context's SMs failed with {status.name}")
    return Share(int(context), int(resource.sm.smCount))


def may_lack_context() -> bool:
    """False only if this thread has a current context."""
    cuda = _driver_with_green_contexts()
    return cuda is None or not int(cuda.cuCtxGetCurrent()[1] or 0)


@functools.cache
def _driver_with_green_contexts() -> Any:
    """The driver's bindings, or None. Green contexts came with CUDA 12.4, and AMD has none."""
    if torch.version.cuda is None or not torch.cuda.is_available():
        return None
    if importlib.util.find_spec("cuda") is None or importlib.util.find_spec("cuda.bindings") is None:
        return None
    from cuda.bindings import driver

    return driver if driver.cuDriverGetVersion()[1] >= 12040 else None
