"""A replay does what the public call would, on each later call's own tensors."""

import itertools
import random
import weakref
from types import SimpleNamespace

import moe_routes
import pytest
import simulator
import torch
from operands import (
    BF16,
    assert_equal,
    each,
    random_floats,
    random_fp4,
    random_routing,
    runs_hopper_kernels,
)
from torch.utils._python_dispatch import TorchDispatchMode

import fp4kit
from fp4kit.backends.common import abi, dry_run
from fp4kit.backends.cuda.heuristics import moe_config
from fp4kit.backends.cuda.jit import driver, replay
from fp4kit.core.problems import Linear, MoE, Projection, Prologue
from fp4kit.dispatch import plan_cache, replays
from fp4kit.runtime.device import GpuFacts

ROUTES = "slot_gemv", *moe_routes.NAMES, "fp8"


def projections(codes, scales, bias):
    """Gate and up are views of the same tensors, as they are in a server."""
    halves = zip(codes.chunk(2, -2), scales.chunk(2, -2), bias.chunk(2, -1), strict=True)
    return [Projection(fp4kit.FP4Tensor(codes, scales, "mxfp4"), bias) for codes, scales, bias in halves]


def swiglu_call(m, device, activations=None, n=256, k=512):
    w = random_fp4("mxfp4", (2 * n, k), device)
    x, bias = random_floats((m, k), BF16, device), random_floats((2 * n,), BF16, device)
    problem = Linear(x, *projections(w.codes, w.scales, bias), Prologue.of(activations))
    return (x, w.codes, w.scales, bias), problem


def moe_call(m, device, activations=None):
    w, down = (random_fp4("mxfp4", (5, n, 256), device) for n in (512, 256))
    x, bias = random_floats((m, 256), BF16, device), random_floats((5, 512), BF16, device)
    ids, weights = random_routing((m,), device)
    stacks = *projections(w.codes, w.scales, bias), Projection(down)
    tensors = x, ids, weights, w.codes, w.scales, bias, *abi.tensors(down)
    problem = MoE(x, *stacks, ids, weights, Prologue.of(activations))
    return [own for own in tensors if own is not None], problem


def plan_of(problem):
    return (plan_cache.moe if isinstance(problem, MoE) else plan_cache.linear).eager_plan(problem)


def recorded(tensors, problem):
    cache = replays.Replays()
    cache.record("a name", tensors, problem, plan_of(problem))
    return cache


def calls_on_route(monkeypatch, route, m, device):
    in_fp8 = route == "fp8"
    moe_routes.force(monkeypatch, route, *[moe_config.FP8_TILES[0]] * 2 * in_fp8)
    return [moe_call(m, device, "fp8" if in_fp8 else None) for _ in range(3)]


@pytest.fixture
def hopper(monkeypatch):
    """Hopper's plans run on the CPU's tensors, and each launch only adds its addresses to `launches`."""
    gpu = SimpleNamespace(launches=[], stream=0, context="primary")
    simulator.pretend(monkeypatch, GpuFacts.typical("sm_90"), without=("cpu", "cublas"))

    def enqueue(launch, *_):
        gpu.launches.append([own.data for _, own in (*launch._used_pointers, *launch._used_maps)])

    stand_ins = {
        "_driver": lambda: SimpleNamespace(cuCtxGetCurrent=lambda: (0, gpu.context)),
        "_context": lambda index: "primary",
        "_enter_device": lambda index: False,
        "_load": lambda *_: 1,
        "current_raw_stream": lambda index: gpu.stream,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(driver, name, stand_in)
    monkeypatch.setattr(driver.Launch, "_make_config", lambda _: None)
    monkeypatch.setattr(driver.Launch, "_enqueue", enqueue)
    monkeypatch.setattr(driver.TensorMap, "point_to", lambda own, address: setattr(own, "data", address))
    return gpu


class OnlyAllocations(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert "empty" in operator.__name__, f"a replay would leave out {operator}"
        return operator(*args, **kwargs or {})


def assert_the_same_launches(hopper, first, second):
    """Each input has its address, and tensors that are in use at the same time lie apart."""
    cache, (tensors, problem) = recorded(*first), second
    steps = []  # It keeps every tensor of the usual call alive, so each has an address of its own.

    def keep(launch, given):
        steps.append([given[at] for at, _ in (*launch._used_pointers, *launch._used_maps)])

    plan, token = plan_of(problem), driver.observer.set(keep)
    with OnlyAllocations():
        expected = plan.run(problem)
    driver.observer.reset(token)
    hopper.launches.clear()
    result = cache.run("a name", tensors)
    assert (result.shape, result.stride(), result.dtype) == (
        expected.shape,
        expected.stride(),
        expected.dtype,
    )

    inputs = {own.untyped_storage().data_ptr() for own in tensors}
    moved, uses = {}, {}
    for step, (own_tensors, addresses) in enumerate(zip(steps, hopper.launches, strict=True)):
        for tensor, address in zip(own_tensors, addresses, strict=True):
            if tensor.untyped_storage().data_ptr() in inputs:
                assert address == tensor.data_ptr()
            else:
                assert moved.setdefault(tensor, address) == address
                assert address % 64 == 0
                uses.setdefault(tensor, []).append(step)
    assert moved[expected] == result.data_ptr()
    for a, b in itertools.combinations(moved, 2):
        if uses[a][0] <= uses[b][-1] and uses[b][0] <= uses[a][-1]:
            assert moved[a] + a.nbytes <= moved[b] or moved[b] + b.nbytes <= moved[a]


@each("route m", [("slot_gemv", 1), *((route, 16) for route in ROUTES[1:])])
def test_the_addresses_of_experts(hopper, monkeypatch, route, m):
    assert_the_same_launches(hopper, *calls_on_route(monkeypatch, route, m, "cpu")[:2])


@each("m activations", [(1, None), (300, None), (300, "mxfp4"), (2048, "fp8")])
def test_the_addresses_of_swiglu(hopper, m, activations):
    assert_the_same_launches(hopper, *(swiglu_call(m, "cpu", activations) for _ in range(2)))


def test_scratch_is_reused_within_a_call(hopper, monkeypatch):
    moe_routes.force(monkeypatch, "copied")
    (((_, found),),) = recorded(*moe_call(256, "cpu"))._plans.values()
    # The copies of x, the hidden values and the slots' results have this size each.
    assert 2 * 768 * 512 <= found._new_scratch().nbytes < 2.1 * 768 * 512


def test_blocks_that_are_in_use_together_never_overlap():
    rng = random.Random(0)
    for _ in range(300):
        blocks = [replay._Block(index, rng.randint(1, 3000)) for index in range(rng.randint(1, 8))]
        uses = {block: sorted(rng.choices(range(5), k=2)) for block in blocks}
        offsets, size = replay._pack(uses)
        for step in range(5):
            live = sorted((offsets[own], own.size) for own in blocks if uses[own][0] <= step <= uses[own][1])
            assert all(a + length <= b for (a, length), (b, _) in itertools.pairwise([*live, (size, 0)]))
            assert all(start % 512 == 0 for start, _ in live)


def test_only_a_call_of_the_same_kind_is_replayed(hopper):
    tensors, problem = swiglu_call(3, "cpu")
    cache, (x, *weights) = recorded(tensors, problem), tensors
    unaligned = torch.empty(x.numel() + 1, dtype=BF16)[1:].view(x.shape)
    for other in x[:2], x.half(), x.T.contiguous().T, unaligned, x.clone().requires_grad_(), x.to("meta"):
        assert cache.run("a name", (other, *weights)) is None
    assert cache.run("a name", (x, *weights[:2])) is None
    assert cache.run("a name", (x, *weights[:2], weights[2].float())) is None
    assert cache.run("another name", tensors) is None
    for scope in fp4kit.use_backend("triton"), torch.no_grad():
        with scope:
            assert cache.run("a name", tensors) is None
    for hopper.stream, hopper.context in (1, "primary"), (0, "green"), (0, "primary"):
        assert (cache.run("a name", tensors) is None) == ((hopper.stream, hopper.context) != (0, "primary"))
    weights[0].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage that was resized to 0"):
        cache.run("a name", tensors)


def test_what_a_replay_would_get_wrong_is_not_recorded(hopper):
    tensors, problem = swiglu_call(3, "cpu")
    _, *weights = tensors
    assert not recorded(tensors[:-1], problem)._plans
    assert not recorded((*tensors, weights[0][256:]), problem)._plans
    assert not recorded(tensors, problem._replace(out=torch.empty(3, 256, dtype=BF16)))._plans
    copied = torch.empty(2, 4, 512, dtype=BF16)[:, :3]
    assert not recorded((copied, *weights), problem._replace(x=copied))._plans
    with fp4kit.use_backend("reference"):
        assert not recorded(tensors, problem)._plans
    plan_of(problem)
    with dry_run.collecting():
        assert not recorded(tensors, problem)._plans
    hopper.context = "green"
    assert not recorded(tensors, problem)._plans


def test_the_cache_is_bounded_and_holds_no_tensor(hopper, monkeypatch):
    monkeypatch.setattr(replays, "_MAX_KEYS", 3)
    cache, references = replays.Replays(), []
    for m, hopper.stream in itertools.product(range(1, 6), range(10)):
        tensors, problem = swiglu_call(m, "cpu")
        result = cache.record("a name", tensors, problem, plan_of(problem))
        references += [weakref.ref(own.untyped_storage()) for own in (*tensors, result)]
        assert len(cache._plans) <= 3
        assert max(map(len, cache._plans.values())) <= replays._MAX_REPLAYS
    del tensors, problem, result
    assert not any(reference() for reference in references)


def assert_the_same_results(calls):
    """Replays and usual calls take turns on the same launches, eagerly and in a graph."""
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        cache = recorded(*calls[0])
        for tensors, problem in 2 * calls:
            assert_equal(cache.run("a name", tensors), plan_of(problem).run(problem))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            results = [cache.run("a name", tensors) for tensors, _ in calls]
        graph.replay()
        for result, (_, problem) in zip(results, calls, strict=True):
            assert_equal(result, plan_of(problem).run(problem))


@pytest.mark.gpu
@each("poisoned", [False, True])
@each("route m", [("slot_gemv", 1), *itertools.product(ROUTES[1:], (16, 700))])
def test_the_results_of_experts(monkeypatch, request, poisoned, route, m):
    if not runs_hopper_kernels():
        pytest.skip("needs the Hopper kernels")
    if poisoned:
        request.getfixturevalue("poisoned_allocations")
    assert_the_same_results(calls_on_route(monkeypatch, route, m, "cuda"))


@pytest.mark.gpu
@pytest.mark.usefixtures("poisoned_allocations")
@each("m activations", [*itertools.product((1, 16, 129, 2048), (None, "fp8"))])
@each("n k", [(256, 512), (2048, 8192)])
def test_the_results_of_swiglu(m, activations, n, k):
    calls = [swiglu_call(m, "cuda", activations, n, k) for _ in range(3)]
    if plan_of(calls[0][1]).explanation.backend != "cuda":
        pytest.skip("another back end takes this call")
    assert_the_same_results(calls)
