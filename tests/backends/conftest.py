import pytest
import simulator
import torch

from fp4kit.runtime.device import gpu_facts


@pytest.fixture
def as_chip(device, monkeypatch):
    """Makes `device` run an architecture's code: simulated on the CPU, and rehearsed on an H100."""

    def become(architecture):
        if device == "cpu":
            return simulator.simulate(monkeypatch, architecture)
        on = torch.device("cuda", 0)
        gpu = gpu_facts(on)
        if gpu.real_architecture not in ("sm_90", architecture):
            pytest.skip(f"needs an H100 or a real {architecture}")
        return simulator.pretend(monkeypatch, gpu.rehearsing(architecture), on=on)

    return become
