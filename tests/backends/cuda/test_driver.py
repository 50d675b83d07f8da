"""What a launch hands to the driver, whose calls are replaced so that no GPU is needed."""

import ctypes

import pytest
import torch
from operands import each

from fp4kit.backends.common import abi
from fp4kit.backends.cuda.jit import driver
from fp4kit.backends.cuda.jit.compiler import Kernel
from fp4kit.runtime import device, memory

bindings = pytest.importorskip("cuda.bindings.driver")

H100 = device.GpuFacts.typical("sm_90")
SUCCESS = bindings.CUresult.CUDA_SUCCESS
NO_CONTEXT, OWN_CONTEXT, OTHER_CONTEXT, GREEN_CONTEXT = 0, 0x1000, 0x2000, 0x3000


def first_word(address):
    return ctypes.c_uint64.from_address(address)


class FakeDriver:
    """Its descriptors start with their tensor's address. The types are those of cuda-bindings."""

    def __init__(self):
        self.contexts, self.launches, self.streams, self.attribute_counts = [OWN_CONTEXT], [], [], []

    def __getattr__(self, name):
        return getattr(bindings, name)

    def cuCtxGetCurrent(self):
        return SUCCESS, bindings.CUcontext(self.contexts[-1])

    def cuCtxGetDevice(self):
        if self.contexts[-1] == NO_CONTEXT:
            return bindings.CUresult.CUDA_ERROR_INVALID_CONTEXT, None
        return SUCCESS, bindings.CUdevice(int(self.contexts[-1] == OTHER_CONTEXT))

    def cuCtxPushCurrent(self, context):
        self.contexts.append(int(context))
        return (SUCCESS,)

    def cuCtxPopCurrent(self):
        return SUCCESS, bindings.CUcontext(self.contexts.pop())

    def cuTensorMapEncodeTiled(self, dtype, rank, address, *geometry):
        descriptor = bindings.CUtensorMap()
        first_word(descriptor.getPtr()).value = address
        return SUCCESS, descriptor

    def cuTensorMapReplaceAddress(self, descriptor, address):
        assert descriptor.getPtr() % 128 == 0
        first_word(descriptor.getPtr()).value = address
        return (SUCCESS,)

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        assert self.contexts[-1] == (GREEN_CONTEXT if self.contexts[0] == GREEN_CONTEXT else OWN_CONTEXT)
        self.attribute_counts.append(config.numAttrs)
        self.streams.append(int(config.hStream))
        arguments = (ctypes.c_void_p * 3).from_address(parameters)
        self.launches.append([first_word(argument).value for argument in arguments])
        return (SUCCESS,)


@pytest.fixture
def fake(monkeypatch):
    fake = FakeDriver()
    monkeypatch.setattr(driver, "_driver", lambda: fake)
    monkeypatch.setattr(driver, "_context", lambda index: bindings.CUcontext(OWN_CONTEXT))
    monkeypatch.setattr(driver, "_load", lambda *_: bindings.CUfunction(1))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
    monkeypatch.setattr(driver, "gpu_facts", lambda _: H100)
    return fake


@pytest.fixture
def launch(fake):
    maps, absent, plain = driver.TensorMap.storage(1), abi.Strided(), abi.Strided()
    mapped = driver.TensorMap(
        maps, 0, element_size=1, sizes=(16, 1, 1), strides=(0, 0), box=(16, 1), swizzle=0
    )
    return launch_of((maps, absent, plain), (mapped, absent, plain))


def launch_of(arguments, pointers, **options):
    kernel, device = Kernel.of("read_only"), torch.device("cuda", 0)
    return driver.Launch(kernel, device, arguments, pointers, blocks=1, threads=32, **options)


def test_every_launch_gets_its_own_addresses(fake, launch):
    a, b = torch.empty(16), torch.empty(16)
    calls = (a, b), (a, a), (b, a), (b, b), (a, b)
    for mapped, plain in calls:
        launch(mapped, None, plain)
    assert fake.launches == [[mapped.data_ptr(), 0, plain.data_ptr()] for mapped, plain in calls]


@each("context", [NO_CONTEXT, OWN_CONTEXT, OTHER_CONTEXT, GREEN_CONTEXT])
def test_the_thread_keeps_its_context_even_after_an_error(fake, launch, context):
    tensor = torch.empty(16)
    launch(tensor, None, tensor)
    fake.contexts = [context]
    launch(tensor, None, tensor)
    with pytest.raises(ValueError, match="memory of its own"):
        launch(tensor, None, tensor.to("meta"))
    assert (fake.contexts, len(fake.launches)) == ([context], 2)


def test_a_driver_without_memory_raises_torchs_error(fake, launch):
    tensors = torch.ones(16), None, torch.ones(1)
    fake.cuLaunchKernelEx = lambda *_: (bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY,)
    with pytest.raises(torch.OutOfMemoryError, match="launching read_only"):
        launch(*tensors)
    del fake.cuLaunchKernelEx
    launch(*tensors)
    assert fake.launches == [[tensors[0].data_ptr(), 0, tensors[2].data_ptr()]]


def test_an_alias_takes_the_tensor_of_its_pointer(fake):
    arguments = first, second, alias = abi.Strided(), abi.Strided(), abi.Strided()
    launch = launch_of(arguments, (first, second), aliases=[(1, alias)])
    a, b = torch.empty(16), torch.empty(16)
    launch(a, b)
    assert fake.launches == [[a.data_ptr(), b.data_ptr(), b.data_ptr()]]


def test_both_launches_follow_the_current_stream(fake, monkeypatch):
    arguments = abi.Strided(), abi.Strided(), abi.Strided()
    launch = launch_of(arguments, (), then=launch_of(arguments, ()))
    for stream in 0, 0x100, 0x100, 0x200, 0:
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index, stream=stream: stream)
        launch()
        assert fake.streams[-2:] == [stream, stream]


@each("shape", [(), (5,), (3, 1, 4)])
def test_an_allocation_is_like_torchs(device, shape):
    expected = torch.empty(shape, dtype=torch.float8_e4m3fn, device=device)
    found = memory.allocator(torch.Size(shape), expected.dtype, expected.device)()
    for name in "shape", "dtype", "device":
        assert getattr(found, name) == getattr(expected, name)
    assert found.stride() == expected.stride()


@each("current deterministic fast", [(1, False, True), (0, False, False), (1, True, False)])
def test_the_fast_allocation_is_for_the_current_device_and_no_fill(
    monkeypatch, request, current, deterministic, fast
):
    if deterministic:
        request.getfixturevalue("poisoned_allocations")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: current, raising=False)
    monkeypatch.setattr(memory, "_empty_strided_cuda", lambda *arguments: True)
    monkeypatch.setattr(torch, "empty", lambda **options: False)
    assert memory.allocator((4,), torch.uint8, torch.device("cuda", 1))() is fast


@each("architecture overlaps", [("sm_80", False), ("sm_89", False), ("sm_90", True), ("sm_100", True)])
def test_only_a_kernel_that_can_wait_overlaps_the_one_before(fake, monkeypatch, architecture, overlaps):
    monkeypatch.setattr(driver, "gpu_facts", lambda _: H100.rehearsing(architecture))
    pointers = [abi.Strided() for _ in range(3)]
    launch = driver.Launch(
        Kernel.of("generic"), torch.device("cuda", 0), pointers, pointers, blocks=1, threads=32
    )
    launch(None, None, None)
    assert fake.attribute_counts == [overlaps]
