"""Loads and launches kernels through the CUDA driver, on torch's current stream."""

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from ....core.torch_internals import current_raw_stream
from ....runtime.contexts import Share
from ....runtime.device import GpuFacts, gpu_facts, share_of
from ...common.abi import refuse_null
from ..heuristics.config import MAX_CLUSTER, Capacity
from . import compiler
from .compiler import Kernel

# An SM must be idle to change its share of shared memory, so these take what their neighbours need.
_BESIDE_PRODUCTS = (
    *("gemv", "gemv_sum", "gemm_sum", "stage_tokens"),
    *("slot_gemv", "gather", "combine", "stage_listed_tokens"),
)
_TENSOR_MAP_BYTES = 128  # and the alignment that cuda.h gives one


class Slot(Protocol):
    """A place in a kernel's arguments that takes a tensor's address."""

    data: int


class Launch:
    """A kernel with its grid and arguments, ready but for the addresses. Compiles when first called."""

    def __init__(
        self,
        kernel: Kernel,
        device: torch.device,
        arguments: Sequence[Any],
        slots: Sequence[Slot],
        *,
        blocks: int,
        threads: int,
        shared_bytes: int = 0,
        cluster: int = 1,
        layers: int = 1,
        mirrors: Sequence[tuple[int, Slot]] = (),
        function: str | None = None,
        then: "Launch | None" = None,
    ) -> None:
        """`function` is another one of the kernel's file. `then` follows, and shares this one's arguments.

        The grid is `blocks` by `layers`. `mirrors` are further slots, each with the index of the one whose
        tensor it takes too.
        """
        self._name, self._then = function or kernel.name, then
        self._kernel, self._gpu, self._device_index = kernel, gpu_facts(device), device.index
        self._arguments, self._slots, self._mirrors = arguments, slots, mirrors
        self._blocks, self._layers, self._cluster = blocks, layers, cluster
        self._threads, self._shared_bytes = threads, shared_bytes
        self._pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        self._parameters = ctypes.addressof(self._pointers)
        self._lock = threading.Lock()  # threads share the arguments' memory
        self._function: Any = None
        self._connection: tuple[Any, Any] | None = None
        self._stream: int | None = None

    def __str__(self) -> str:
        clusters = f" in clusters of {self._cluster}" if self._cluster > 1 else ""
        name = self._kernel if self._name == self._kernel.name else self._name
        return f"{name}, {self._blocks * self._layers} blocks of {self._threads} threads{clusters}"

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        """One tensor for each slot; `None` for those that were absent when the arguments were made."""
        if self._connection is None:
            self._connection = _driver(), _context(self._device_index)
        cuda, primary = self._connection
        switching = cuda.cuCtxGetCurrent()[1] != primary and _enter_device(self._device_index)
        try:
            with self._lock:
                if self._function is None:
                    self._prepare(tensors)
                for at, slot in self._used_slots:
                    tensor: Any = tensors[at]
                    slot.data = tensor.data_ptr() or refuse_null(tensor)
                stream = current_raw_stream(self._device_index)
                if stream != self._stream:
                    self._move_to(stream)
                (status,) = cuda.cuLaunchKernelEx(self._config, self._function, self._parameters, 0)
                if (then := self._then) is not None and not status:
                    (status,) = cuda.cuLaunchKernelEx(then._config, then._function, then._parameters, 0)
        finally:
            if switching:
                cuda.cuCtxPopCurrent()
        if status:
            raise _error(f"launching {self}", status)

    def resident_clusters(self) -> int:
        """How many of its clusters the current stream's SMs can hold at once."""
        cuda, switching = _driver(), _enter_device(self._device_index)
        try:
            function, config = (
                _load(self._kernel, self._name, self._device_index, self._gpu),
                self._make_config(),
            )
            config.hStream = current_raw_stream(self._device_index)
            status, count = cuda.cuOccupancyMaxActiveClusters(function, config)
            # A green context may take only small clusters, or none.
            is_too_large = status == cuda.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE
            return 0 if is_too_large else int(_succeeded((status, count))[0])
        finally:
            if switching:
                cuda.cuCtxPopCurrent()

    def _prepare(self, tensors: Sequence[torch.Tensor | None]) -> None:
        slots = (*self._mirrors, *zip(range(len(tensors)), self._slots, strict=True))
        self._used_slots = [(at, slot) for at, slot in slots if tensors[at] is not None]
        self._config = self._make_config()
        if self._then is not None:
            self._then._prepare(())
        self._function = _load(self._kernel, self._name, self._device_index, self._gpu)

    def _move_to(self, stream: int) -> None:
        if self._then is not None:
            self._then._move_to(stream)
        self._config.hStream = self._stream = stream

    def _make_config(self) -> Any:
        cuda = _driver()
        overlap, cluster = cuda.CUlaunchAttribute(), cuda.CUlaunchAttribute()
        overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        cluster.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = (
            self._cluster,
            1,
            1,
        )
        # A kernel that cannot wait for the one before must not overlap it.
        waits = compiler.instruction_set(self._gpu) >= 90
        attributes = [overlap] * waits + [cluster] * (self._cluster > 1)
        config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = self._blocks, self._layers, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self._threads, 1, 1
        config.sharedMemBytes = self._shared_bytes
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config


class TensorMap:
    """A slot that writes a three-dimensional TMA descriptor into `maps[index]`, from `storage`.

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
        self._data = 0

    @staticmethod
    def storage(count: int) -> ctypes.Array[Any]:
        """Aligned, as the driver edits descriptors where they lie."""
        memory = ctypes.create_string_buffer(_TENSOR_MAP_BYTES * (count + 1))
        padding = -ctypes.addressof(memory) % _TENSOR_MAP_BYTES
        return (ctypes.c_char * _TENSOR_MAP_BYTES * count).from_buffer(memory, padding)

    @property
    def data(self) -> int:
        return self._data

    @data.setter
    def data(self, address: int) -> None:
        if self._descriptor is None:
            encoded = self._encode(address)
            ctypes.memmove(self._memory, encoded.getPtr(), _TENSOR_MAP_BYTES)
            self._descriptor = _driver().CUtensorMap(_ptr=ctypes.addressof(self._memory))
        elif address != self._data:
            _succeeded(_driver().cuTensorMapReplaceAddress(self._descriptor, address))
        self._data = address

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


def capacity(device: torch.device) -> Capacity:
    return _ask_capacity(device, gpu_facts(device), share_of(device))


@functools.cache
def _ask_capacity(device: torch.device, gpu: GpuFacts, share: Share | None) -> Capacity:
    """Asks the driver, as chips of one model group their SMs differently, and so do green contexts."""

    def resident(cluster: int) -> int:
        if cluster == 1:
            return gpu.multiprocessors
        # Any small kernel will do, once its shared memory leaves room for only one block on an SM.
        kernel, size = Kernel.of("read_only"), gpu.shared_bytes - 1024
        launch = Launch(
            kernel, device, (), (), blocks=cluster, threads=256, shared_bytes=size, cluster=cluster
        )
        return cluster * min(launch.resident_clusters(), gpu.multiprocessors // cluster)

    def attribute(name: str) -> int:
        cuda = _driver()
        (handle,) = _succeeded(cuda.cuDeviceGet(device.index))
        key = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_succeeded(cuda.cuDeviceGetAttribute(key, handle))[0])

    transfers_per_us = 2 * attribute("MEMORY_CLOCK_RATE") / 1000  # the clock is in kHz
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
    """As a library, whose kernels belong to no context, and run in that of the stream that they are given."""
    cuda = _driver()
    (library,) = _succeeded(cuda.cuLibraryLoadData(compiler.image(kernel, gpu), [], [], 0, [], [], 0))
    (handle,) = _succeeded(cuda.cuLibraryGetKernel(library, f"fp4kit_{name}".encode()))
    attributes, device = cuda.CUfunction_attribute, cuda.CUdevice(device_index)
    (static_bytes,) = _succeeded(
        cuda.cuKernelGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle, device)
    )
    limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _succeeded(cuda.cuKernelSetAttribute(limit, gpu.shared_bytes - static_bytes, handle, device))
    if name in _BESIDE_PRODUCTS:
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
