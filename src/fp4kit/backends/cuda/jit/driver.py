"""Loads and launches kernels through the CUDA driver, on torch's current stream."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import torch

from ....core.torch_internals import current_raw_stream
from ....runtime.contexts import Share
from ....runtime.device import GpuFacts, gpu_facts, share_of
from ...common import dry_run
from ...common.abi import refuse_null
from ..heuristics.config import MAX_CLUSTER, Capacity
from . import compiler
from .compiler import Kernel

# An SM must be idle to change how it divides its memory between L1 and shared memory. These kernels run next
# to matmuls that need the largest carveout, so they ask for it too, or they could not overlap those.
_WITH_MAX_CARVEOUT = (
    *("gemv", "gemv_reduce", "gemm_reduce", "interleave_x", "fp8_prepare"),
    *("slot_gemv", "moe_gemv", "moe_permute", "moe_unpermute", "interleave_listed_x"),
)
_TENSOR_MAP_BYTES = 128  # This is also the alignment that cuda.h gives a descriptor.
# While this is set, each launch calls it with itself and its tensors.
observer: ContextVar[Callable[..., None] | None] = ContextVar("fp4kit_launch_observer", default=None)


class Pointer(Protocol):
    """A place in a kernel's arguments that takes a tensor's address."""

    data: int


class Launch:
    """A kernel with its grid and arguments, which lack only the addresses. It compiles on first call."""

    def __init__(
        self,
        kernel: Kernel,
        device: torch.device,
        arguments: Sequence[Any],
        pointers: Sequence[Pointer],
        *,
        blocks: int,
        threads: int,
        shared_bytes: int = 0,
        cluster: int = 1,
        blocks_y: int = 1,
        aliases: Sequence[tuple[int, Pointer]] = (),
        function: str | None = None,
        then: "Launch | None" = None,
    ) -> None:
        """`pointers` are the places in `arguments` that take the tensors of a call, in their order.

        `aliases` are further such places, each with the index of the tensor that it takes too. The grid is
        `blocks` by `blocks_y`. `function` names an entry point of the kernel's file other than its main one.
        `then` is launched right after this, and its addresses must lie in the same argument structures.
        """
        self._kernel = kernel
        self._name = function or kernel.name
        self._then = then
        self._gpu = gpu_facts(device)
        self._device_index = device.index
        self._pointers = pointers
        self._aliases = aliases
        self._blocks = blocks
        self._blocks_y = blocks_y
        self._cluster = cluster
        self._threads = threads
        self._shared_bytes = shared_bytes
        # The driver gets only addresses, so these two attributes keep the memory behind them alive.
        self._arguments = arguments
        self._addresses = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        self._parameters = ctypes.addressof(self._addresses)
        self._lock = threading.Lock()  # All threads write their addresses into the same arguments.
        self._function: Any = None
        self._connection: tuple[Any, Any] | None = None
        self._stream: int | None = None

    def __str__(self) -> str:
        clusters = f" in clusters of {self._cluster}" if self._cluster > 1 else ""
        name = self._kernel if self._name == self._kernel.name else self._name
        return f"{name}, {self._blocks * self._blocks_y} blocks of {self._threads} threads{clusters}"

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        """Takes a tensor for each pointer, and None for those that were absent when the plan was made."""
        if self._connection is None:
            if dry_run.skips(self._kernel):
                return
            self._connection = _driver(), _context(self._device_index)
        if (observe := observer.get()) is not None:
            observe(self, tensors)
        cuda, primary = self._connection
        switching = cuda.cuCtxGetCurrent()[1] != primary and _enter_device(self._device_index)
        try:
            with self._lock:
                if self._function is None:
                    self._prepare(tensors)
                for at, pointer in self._used_pointers:
                    tensor: Any = tensors[at]
                    pointer.data = tensor.data_ptr() or refuse_null(tensor)
                for at, tensor_map in self._used_maps:
                    tensor = tensors[at]
                    if (address := tensor.data_ptr() or refuse_null(tensor)) != tensor_map.data:
                        tensor_map.point_to(address)
                self._enqueue(cuda, current_raw_stream(self._device_index))
        finally:
            if switching:
                cuda.cuCtxPopCurrent()

    def repeater(self, places: Sequence[Any]) -> Callable[[Sequence[int], int], None]:
        """A function that launches again, on a list of base addresses and a stream of the primary context.

        For each tensor of an earlier call, `places` has the index of its base and its offset from that.
        """
        cuda = _driver()
        pointers = [(pointer, places[at]) for at, pointer in self._used_pointers]
        maps = [(tensor_map, places[at]) for at, tensor_map in self._used_maps]

        def repeat(bases: Sequence[int], stream: int) -> None:
            with self._lock:
                for pointer, (base, offset) in pointers:
                    pointer.data = bases[base] + offset
                for tensor_map, (base, offset) in maps:
                    if (address := bases[base] + offset) != tensor_map.data:
                        tensor_map.point_to(address)
                self._enqueue(cuda, stream)

        return repeat

    def resident_clusters(self) -> int:
        """How many of its clusters the current stream's SMs can hold at once."""
        cuda = _driver()
        switching = _enter_device(self._device_index)
        try:
            function = _load(self._kernel, self._name, self._device_index, self._gpu)
            config = self._make_config()
            config.hStream = current_raw_stream(self._device_index)
            status, count = cuda.cuOccupancyMaxActiveClusters(function, config)
            # A green context may take only small clusters, or none.
            is_too_large = status == cuda.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE
            return 0 if is_too_large else int(_succeeded((status, count))[0])
        finally:
            if switching:
                cuda.cuCtxPopCurrent()

    def _prepare(self, tensors: Sequence[torch.Tensor | None]) -> None:
        pointers = (*self._aliases, *zip(range(len(tensors)), self._pointers, strict=True))
        used = [(at, pointer) for at, pointer in pointers if tensors[at] is not None]
        self._used_pointers = [(at, pointer) for at, pointer in used if not isinstance(pointer, TensorMap)]
        self._used_maps = [(at, pointer) for at, pointer in used if isinstance(pointer, TensorMap)]
        self._config = self._make_config()
        if self._then is not None:
            self._then._prepare(())
        self._function = _load(self._kernel, self._name, self._device_index, self._gpu)

    def _enqueue(self, cuda: Any, stream: int) -> None:
        if stream != self._stream:
            self._move_to(stream)
        (status,) = cuda.cuLaunchKernelEx(self._config, self._function, self._parameters, 0)
        if (then := self._then) is not None and not status:
            (status,) = cuda.cuLaunchKernelEx(then._config, then._function, then._parameters, 0)
        if status:
            raise _error(f"launching {self}", status)

    def _move_to(self, stream: int) -> None:
        if self._then is not None:
            self._then._move_to(stream)
        self._config.hStream = self._stream = stream

    def _make_config(self) -> Any:
        cuda = _driver()
        pdl = cuda.CUlaunchAttribute()
        pdl.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        pdl.value.programmaticStreamSerializationAllowed = 1
        cluster = cuda.CUlaunchAttribute()
        cluster.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x = self._cluster
        cluster.value.clusterDim.y = 1
        cluster.value.clusterDim.z = 1
        # A kernel that is built without `pdl_wait` must not overlap the one before it.
        waits = compiler.instruction_set(self._gpu) >= 90
        attributes = [pdl] * waits + [cluster] * (self._cluster > 1)
        config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = self._blocks, self._blocks_y, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self._threads, 1, 1
        config.sharedMemBytes = self._shared_bytes
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config


class TensorMap:
    """A pointer that is a three-dimensional TMA descriptor. It lies in `maps[index]`, which `storage` makes.

    Sizes and boxes are in elements, innermost first; the two strides and the swizzle are in bytes.
    """

    def __init__(
        self,
        maps: ctypes.Array[Any],
        index: int,
        *,
        element_size: int,
        sizes: tuple[int, int, int],
        strides: tuple[int, int],
        box: tuple[int, int],
        swizzle: int,
    ) -> None:
        self._memory = maps[index]
        # An axis of one entry has no stride of its own, but the driver wants a valid one.
        self._geometry = element_size, sizes, tuple(stride or 16 for stride in strides), (*box, 1), swizzle
        self._descriptor: Any = None
        self.data = 0  # Only `point_to` may change it.

    @staticmethod
    def storage(count: int) -> ctypes.Array[Any]:
        """Allocates room for descriptors. It is aligned, because the driver edits them where they lie."""
        memory = ctypes.create_string_buffer(_TENSOR_MAP_BYTES * (count + 1))
        padding = -ctypes.addressof(memory) % _TENSOR_MAP_BYTES
        return (ctypes.c_char * _TENSOR_MAP_BYTES * count).from_buffer(memory, padding)

    def point_to(self, address: int) -> None:
        if self._descriptor is None:
            encoded = self._encode(address)
            ctypes.memmove(self._memory, encoded.getPtr(), _TENSOR_MAP_BYTES)
            self._replace_address = _driver().cuTensorMapReplaceAddress
            self._descriptor = _driver().CUtensorMap(_ptr=ctypes.addressof(self._memory))
        elif status := self._replace_address(self._descriptor, address)[0]:
            raise _error("the CUDA driver", status)
        self.data = address

    def _encode(self, address: int) -> Any:
        cuda = _driver()
        element_size, sizes, strides, box, swizzle = self._geometry
        swizzle_name = f"{swizzle}B" if swizzle else "NONE"
        (encoded,) = _succeeded(
            cuda.cuTensorMapEncodeTiled(
                getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_size}"),
                3,
                address,
                [*map(cuda.cuuint64_t, sizes)],
                [*map(cuda.cuuint64_t, strides)],
                [*map(cuda.cuuint32_t, box)],
                [*map(cuda.cuuint32_t, (1, 1, 1))],
                cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle_name}"),
                cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
        return encoded


def primary_stream(device_index: int) -> int | None:
    """The current stream, or None if the thread's context is not the device's primary one."""
    is_primary = _driver().cuCtxGetCurrent()[1] == _context(device_index)
    return current_raw_stream(device_index) if is_primary else None


def capacity(device: torch.device) -> Capacity:
    return _ask_capacity(device, gpu_facts(device), share_of(device))


@functools.cache
def _ask_capacity(device: torch.device, gpu: GpuFacts, share: Share | None) -> Capacity:
    """Asks the driver, as chips of one model group their SMs differently, and so do green contexts."""

    def resident(cluster: int) -> int:
        if cluster == 1:
            return gpu.multiprocessors
        # Any small kernel will do, once its shared memory leaves room for only one block on an SM.
        kernel = Kernel.of("read_only")
        size = gpu.shared_bytes - 1024
        launch = Launch(
            kernel, device, (), (), blocks=cluster, threads=256, shared_bytes=size, cluster=cluster
        )
        return cluster * min(launch.resident_clusters(), gpu.multiprocessors // cluster)

    def attribute(name: str) -> int:
        cuda = _driver()
        (handle,) = _succeeded(cuda.cuDeviceGet(device.index))
        key = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_succeeded(cuda.cuDeviceGetAttribute(key, handle))[0])

    transfers_per_us = 2 * attribute("MEMORY_CLOCK_RATE") / 1000  # The clock is in kHz.
    return Capacity(
        gpu.multiprocessors,
        {cluster: resident(cluster) for cluster in range(1, (MAX_CLUSTER if gpu.is_hopper else 1) + 1)},
        transfers_per_us * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8,
        gpu.shared_bytes,
    )


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver

    return driver


@functools.cache
def _context(device_index: int) -> Any:
    """The primary context, which torch uses unless the caller has made another one current."""
    (device,) = _succeeded(_driver().cuDeviceGet(device_index))
    return _succeeded(_driver().cuDevicePrimaryCtxRetain(device))[0]


def _enter_device(device_index: int) -> bool:
    """Pushes the primary context if the thread has none of this device, and returns whether it did.

    Any context of the device stays, as torch's own work runs in it, and its default stream is another one.
    """
    cuda = _driver()
    status, device = cuda.cuCtxGetDevice()
    if not status and int(device) == device_index:
        return False
    _succeeded(cuda.cuCtxPushCurrent(_context(device_index)))
    return True


@functools.cache
def _load(kernel: Kernel, name: str, device_index: int, gpu: GpuFacts) -> Any:
    """Loads the image as a library, whose kernels belong to no context and run in that of their stream."""
    cuda = _driver()
    (library,) = _succeeded(cuda.cuLibraryLoadData(compiler.image(kernel, gpu), [], [], 0, [], [], 0))
    (handle,) = _succeeded(cuda.cuLibraryGetKernel(library, f"fp4kit_{name}".encode()))
    attributes = cuda.CUfunction_attribute
    device = cuda.CUdevice(device_index)
    (static_bytes,) = _succeeded(
        cuda.cuKernelGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle, device)
    )
    limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _succeeded(cuda.cuKernelSetAttribute(limit, gpu.shared_bytes - static_bytes, handle, device))
    if name in _WITH_MAX_CARVEOUT:
        carveout = attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        _succeeded(cuda.cuKernelSetAttribute(carveout, 100, handle, device))
    return cuda.CUfunction(int(handle))


def _succeeded(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise _error("the CUDA driver", result[0])
    return result[1:]


def _error(action: str, status: Any) -> RuntimeError:
    """Loading a kernel takes memory too, and callers catch torch's error to free some and try again."""
    kind = torch.OutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
    return kind(f"{action} failed with {status.name}")
