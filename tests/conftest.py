import contextlib
import os
import shutil

import bridge
import moe_routes
import pytest
import simulator
import tiers
import torch

from fp4kit.backends.cpu import variants
from fp4kit.dispatch import plan_cache, routing
from fp4kit.runtime.device import BLACKWELL, gpu_facts

pytest.register_assert_rewrite("operands")
import operands  # noqa: E402

VARIANTS = {v.name: v for v in (*variants.available(), variants.NEON)}

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # The workers already fill the cores.


def pytest_addoption(parser):
    parser.addoption("--tier", choices=tiers.TIERS, default="quick", help="see tests/support/tiers.py")
    parser.addoption("--full", action="store_const", dest="tier", const="full", help="run every test")
    parser.addoption(
        "--all-kernels", action="store_true", help="compile every variant of Hopper's kernels; it takes hours"
    )
    parser.addoption(
        "--simulate",
        metavar="ARCH",
        help="run the CPU's cases on this architecture's Triton kernels, in Triton's interpreter; it is slow",
    )
    parser.addoption(
        "--cpu",
        action="append",
        choices=(*(each.name for each in variants.available()), "reference", *tiers.BRIDGED),
        help="run the CPU's cases only on these set-ups, of which the first counts as the best",
    )
    parser.addoption("--fuzz", type=int, metavar="N", help="run N random calls on each device")
    parser.addoption(
        "--sanitize",
        metavar="KINDS",
        default="address,undefined",
        help="the value of -fsanitize for the set-up `sanitized`",
    )


def cpu_setups(config):
    """The instruction sets that this CPU has, best first, and then the other ways to run the CPU's cases."""
    native = variants.available()
    emulated = [] if variants.NEON in native else ["emulated-neon"]
    return config.getoption("--cpu") or [*(each.name for each in native), "reference", *emulated, "sanitized"]


def pytest_generate_tests(metafunc):
    """`device` stands for the GPU and for each of the CPU's set-ups."""
    parametrized = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "device" not in metafunc.fixturenames or any("device" in names for names in parametrized):
        return
    marks, config = {mark.name for mark in metafunc.definition.iter_markers()}, metafunc.config
    kernels_only = "cpu_kernels_only" in marks
    # Leaving these out here, and not when the tier is chosen, keeps collecting quick.
    unwanted = ["reference"] * kernels_only
    if tiers.chosen(config) == "quick" and not config.getoption("--cpu"):
        unwanted += tiers.BRIDGED
    cpus = [pytest.param(name, marks=pytest.mark.cpu) for name in cpu_setups(config) if name not in unwanted]
    if config.getoption("--simulate") or "once_on_cpu" in marks or "as_chip" in metafunc.fixturenames:
        cpus = [] if kernels_only else ["cpu"]
    gpus = [] if kernels_only else [pytest.param("cuda", marks=pytest.mark.gpu)]
    if "each_hopper_route" in marks:
        gpus += [pytest.param(f"cuda-{name}", marks=pytest.mark.gpu) for name in moe_routes.NAMES]
    metafunc.parametrize("device", gpus if "gpu" in marks else cpus + gpus, indirect=True, scope="session")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    items[:], deferred = tiers.split(items, tiers.chosen(config), cpu_setups(config)[0])
    config.hook.pytest_deselected(items=deferred)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def pytest_terminal_summary(terminalreporter, config):
    if (tier := tiers.chosen(config)) != "full":
        terminalreporter.line(f"This was the {tier} tier. Add --full to run every test.")


@pytest.fixture(scope="session")
def device(request):
    return "cuda" if request.param.startswith("cuda") else "cpu"


@pytest.fixture(autouse=True)
def _hopper_route(request, monkeypatch):
    if request.node.get_closest_marker("each_hopper_route"):
        _, _, name = request.node.callspec.params["device"].partition("cuda-")
        if name and not operands.runs_hopper_kernels():
            pytest.skip("needs the Hopper kernels")
        if name:
            moe_routes.force(monkeypatch, name)


@pytest.fixture(autouse=True)
def cpu_setup(request, monkeypatch):
    """Puts the case's CPU set-up in place, and is its name."""
    name = request.node.callspec.params["device"] if request.node.get_closest_marker("cpu") else None
    variant = (VARIANTS | {"emulated-neon": variants.NEON, "sanitized": variants.available()[0]}).get(name)
    if variant is not None:
        monkeypatch.setattr(variants, "chosen", lambda: variant)
        for plans in plan_cache.ALL:
            monkeypatch.setattr(plans, "_plans", {})
    if name == "emulated-neon" and not shutil.which("qemu-aarch64"):
        pytest.skip("needs qemu-aarch64 and a cross-compiler for Arm")
    if name in tiers.BRIDGED:
        bridge.install(monkeypatch, variant, request.config.getoption("--sanitize") * (name == "sanitized"))
    with routing.use_backend("reference") if name == "reference" else contextlib.nullcontext():
        yield name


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
def threads():
    """A function that sets torch's number of threads until the test ends."""
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)


@pytest.fixture
def poisoned_allocations():
    """In this mode `torch.empty` gives NaN floats and 0xFF bytes, so unwritten scratch and padding show."""
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    yield
    torch.set_deterministic_debug_mode(previous)
