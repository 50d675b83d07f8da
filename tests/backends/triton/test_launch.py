"""What a launch hands to Triton, whose compiled kernel is replaced so that no GPU is needed."""

import contextlib

import pytest
import torch
from operands import each

from fp4kit.backends.triton import launch, moe_permute
from fp4kit.runtime.device import GpuFacts

pytest.importorskip("triton")


@each("current", [0, 1])
def test_a_launch_runs_on_its_own_device_and_that_ones_current_stream(monkeypatch, current):
    devices, streams, calls = [current], {0: 0x50}, []

    @contextlib.contextmanager
    def entering(device):
        devices.append(device.index)
        yield
        devices.pop()

    def run(*arguments, stream):
        calls.append((devices[-1], stream, arguments))

    monkeypatch.setattr(torch.cuda, "device", entering)
    monkeypatch.setattr(launch, "current_device", lambda: devices[-1])
    monkeypatch.setattr(launch, "current_raw_stream", streams.get)
    monkeypatch.setattr(launch, "gpu_facts", lambda _: GpuFacts.typical("sm_90"))
    monkeypatch.setattr(launch, "_load", lambda *_: {(7, 1, 1): run})
    kernel = next(moe_permute.kernels())
    call = launch.Launch(kernel, torch.device("cuda", 1), 7, "fixed")
    for streams[1] in 0, 0x100:
        call("addresses")
    arguments = "addresses", "fixed", *kernel.constant_values.values()
    assert (calls, devices) == ([(1, 0, arguments), (1, 0x100, arguments)], [current])
