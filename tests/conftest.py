import contextlib
import os

import bridge
import pytest
import simulator
import torch

from fp4kit.backends.cpu import variants
from fp4kit.dispatch import plan_cache, routing
from fp4kit.runtime.device import BLACKWELL, gpu_facts

pytest.register_assert_rewrite("operands")
import operands  # noqa: E402

VARIANTS = {v.name: v for v in (variants.AVX512, variants.AVX2, variants.NEON, variants.PORTABLE)}

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores


def pytest_addoption(parser):
    parser.addoption(
        "--kernels",
        choices=("quick", "thorough", "all"),
        default="quick",
        help="compile a few kernels; all, but only a large sample of Hopper's CUDA ones; or all",
    )
    parser.addoption(
        "--simulate",
        metavar="ARCH",
        help="run the CPU's cases on this architecture's Triton kernels, in Triton's interpreter; it is slow",
    )
    parser.addoption(
        "--cpu",
        action="append",
        choices=(*VARIANTS, "reference"),
        help="run the CPU's cases on these, not on all that it has; neon is emulated if need be",
    )
    parser.addoption("--fuzz", type=int, default=160, metavar="N", help="run N random calls on each device")
    parser.addoption(
        "--sanitize", metavar="KINDS", help="run the CPU's cases under -fsanitize=KINDS, such as address"
    )


def pytest_generate_tests(metafunc):
    """`device` stands for the GPU, each of the CPU's instruction sets, and the reference on the CPU."""
    parametrized = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "device" not in metafunc.fixturenames or any("device" in names for names in parametrized):
        return
    marks, option = {mark.name for mark in metafunc.definition.iter_markers()}, metafunc.config.getoption
    cpus = option("--cpu") or [*(variant.name for variant in variants.available()), "reference"]
    kernels_only = "cpu_kernels_only" in marks
    if kernels_only or option("--sanitize"):
        cpus = [name for name in cpus if name != "reference"]
    cpus = [pytest.param(name, marks=pytest.mark.cpu) for name in cpus]
    if option("--simulate") or "once_on_cpu" in marks or "as_chip" in metafunc.fixturenames:
        cpus = [] if kernels_only else ["cpu"]
    gpus = [] if kernels_only else [pytest.param("cuda", marks=pytest.mark.gpu)]
    metafunc.parametrize("device", gpus if "gpu" in marks else cpus + gpus, indirect=True, scope="session")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session")
def device(request):
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture(autouse=True)
def _cpu_code(request, monkeypatch):
    name = request.node.callspec.params["device"] if request.node.get_closest_marker("cpu") else None
    if name in VARIANTS:
        variant, sanitizers = VARIANTS[name], request.config.getoption("--sanitize")
        monkeypatch.setattr(variants, "chosen", lambda: variant)
        for dispatcher in plan_cache.ALL:
            monkeypatch.setattr(dispatcher, "_plans", {})
        if sanitizers or variant not in variants.available():
            bridge.install(monkeypatch, variant, sanitizers)
    with routing.use_backend("reference") if name == "reference" else contextlib.nullcontext():
        yield


@pytest.fixture(scope="session", params=["nvfp4", "mxfp4"])
def format(request):
    return request.param


@pytest.fixture(autouse=True)
def _architecture(request, monkeypatch):
    if architecture := request.config.getoption("--simulate"):
        simulator.simulate(monkeypatch, architecture)
    elif torch.cuda.is_available():
        architecture = gpu_facts(torch.device("cuda", 0)).architecture
    if architecture in BLACKWELL:
        # Outputs that meet a negative scale are computed again, which would hide the tensor cores' own.
        monkeypatch.setitem(operands.SCALE_BYTES, "nvfp4", range(0x7F))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def poisoned_allocations():
    """In this mode `torch.empty` gives NaN floats and 0xFF bytes, so unwritten scratch and padding show."""
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    yield
    torch.set_deterministic_debug_mode(previous)
