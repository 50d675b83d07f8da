"""Every op against float64, on random sizes, strides, addresses, dtypes and scale bytes.

A case is named by its op and seed, and is the same on every run. `--fuzz N` runs N or more on each device.
"""

import dataclasses
import math
import random
import re

import pytest
import random_calls
import tiers
from guard_bands import GuardedCall
from operands import assert_same_bytes, lowest_e8m0
from random_calls import Setting, Sizes
from random_operands import Draw, weighted
from torch.utils import _pytree as pytree

from fp4kit.backends.cuda.jit import driver
from fp4kit.dispatch import plan_cache

SHARES = {
    "linear": 7,
    "swiglu": 3,
    "grouped_linear": 3,
    "moe": 3,
    "quantize": 2,
    "dequantize": 1,
    "nvfp4_group_gemm": 1,
}
CALLS = {"quick": 320, "ci": 2000, "full": 2000}
MOST_RUNS = 200  # each has one setting, and is one test

# Tiles end here, or the choice of kernel changes.
EDGES = Sizes(
    matrices=(2, 8, 32, 132),
    m=(1, 4, 6, 8, 16, 24, 32, 64, 96, 128, 160, 192, 200, 256, 512, 1024),
    n=(8, 16, 64, 128, 192, 256, 16 * 132, 64 * 132, 128 * 132),
    k=(64, 128, 256, 512, 1536, 2048, 3072, 8192, 16384),
)
# Limits to the products of a case, for most cases and for a few. Its weights have a 32nd as many elements.
WORK = {"cpu": (2**23, 2**26), "cuda": (2**27, 2**31)}


def pytest_generate_tests(metafunc):
    ops = [op for op, share in SHARES.items() for _ in range(share)]
    wanted = metafunc.config.getoption("--fuzz") or CALLS[tiers.chosen(metafunc.config)]
    runs = len(ops) * math.ceil(min(MOST_RUNS, wanted / 8) / len(ops))
    cases = [(ops[run % len(ops)], run, math.ceil(wanted / runs)) for run in range(runs)]
    metafunc.parametrize(("op", "run", "count"), cases, ids=[f"{op}-{run}" for op, run, _ in cases])


def random_sizes(rng, op, setting, most_work):
    def near(edges, unit):
        if rng.random() < 0.5:
            return max(1, rng.choice(edges) // unit + rng.choice((-1, 0, 0, 1)))
        return math.ceil(math.exp(rng.uniform(-0.5, math.log(max(edges) / unit))))

    k_unit = 64 if op == "nvfp4_group_gemm" else setting.k_unit
    sizes = list(map(near, EDGES, (1, 1, setting.n_unit, k_unit)))
    if rng.random() < (0.6 if setting.may_use_fp8 else 0.15):
        sizes[1] += 255
    if op in ("linear", "swiglu", "quantize", "dequantize"):
        sizes[0] = min(sizes[0], weighted(rng, {2: 6, 3: 1}))
    while max(sizes) > 1 and work(op, setting, Sizes(*sizes)) > most_work:
        axis = weighted(rng, {0: 3, 1: 1, 2: 3, 3: 3})
        sizes[axis] = -(-sizes[axis] // 3)
    if rng.random() < 0.01:
        sizes[rng.randrange(1, len(sizes))] = 0
    return Sizes(*sizes)


def work(op, setting, sizes):
    matrices, m, n, k = sizes.matrices, sizes.m, sizes.n * setting.n_unit, sizes.k * max(setting.k_unit, 64)
    if op == "moe":
        return 256 * (2 * k + n) * max(4 * m, 32 * matrices) / 4
    if op.endswith("quantize"):
        return 64 * matrices * n * k
    matrices = matrices if op in ("grouped_linear", "nvfp4_group_gemm") else 1  # most have no batch
    tokens = m * (1 if op == "grouped_linear" else matrices)
    return max(tokens * n * k, 32 * matrices * n * k, 64 * tokens * (n + k))


def cases(op, run, count, device):
    """Seeds and their calls. A seventh of the seeds give the two sides of a change of kernel or tile."""
    setting, make = Setting.of(run), getattr(random_calls, op)
    for seed in range(run << 16, (run << 16) + count):
        rng = random.Random(seed)
        most_work = WORK[device][rng.random() < 0.08]
        sizes = random_sizes(rng, op, setting, most_work)

        def call_at(sizes, seed=seed):
            return make(Draw(seed, lowest_e8m0(device)), setting, sizes)

        call = call_at(sizes)
        yield f"seed {seed}, {sizes}, {setting}", call
        if call.explain and seed % 7 == 0 and work(op, setting, sizes) <= WORK[device][0]:
            axis = weighted(rng, {"m": 4, "n": 1, "k": 1})
            for side in sides_of_a_change(call_at, sizes, axis, device):
                yield f"seed {seed}, {side}, {setting}", call_at(side)


def sides_of_a_change(call_at, sizes, axis, device):
    """Two neighbouring sizes of an axis, below the given one, that get different kernels."""

    def kernels(size):
        call = call_at(sizes._replace(**{axis: size}))
        arguments, options = GuardedCall(device).bring((call.arguments, call.options))
        explanation = call.explain(*arguments, **options)
        return explanation.kernel, re.sub(r"\d+ (blocks|programs)", "", str(explanation.launches))

    low, high = 1, getattr(sizes, axis)
    if high <= low or kernels(low) == (highest := kernels(high)):
        return []
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if kernels(middle) == highest else (middle, high)
    return [sizes._replace(**{axis: size}) for size in (low, high)]


def guarded_result(call, device):
    """Returns the result, and whether it was computed in FP8."""
    guarded = GuardedCall(device)
    arguments, options = guarded.bring((call.arguments, call.options))
    with pytest.MonkeyPatch.context() as patch:
        guarded.guard_allocations(patch)
        result = call.function(*arguments, **options)
    assert options.get("out") is None or result is options["out"]
    result = pytree.tree_map(lambda tensor: tensor.to("cpu", copy=True), result)
    guarded.assert_only_wrote(out for out in pytree.tree_leaves(options.get("out")) if out is not None)
    return result, options.get("activations") == "fp8" and call.explain(*arguments, **options).in_fp8


def shrink_the_gpu(monkeypatch, run):
    """With a few SMs, small problems get the tiles and schedules of large ones."""
    if count := random.Random(-run).choice((None, None, 2, 4, 6, 12)):
        real = driver.capacity

        def capacity(device):
            resident = {cluster: count // cluster * cluster for cluster in real(device).resident_blocks}
            return dataclasses.replace(real(device), multiprocessors=count, resident_blocks=resident)

        monkeypatch.setattr(driver, "capacity", capacity)
        for dispatcher in plan_cache.ALL:
            monkeypatch.setattr(dispatcher, "_plans", {})


def test_against_float64(device, monkeypatch, op, run, count):
    shrink_the_gpu(monkeypatch, run)
    failures = []
    for name, call in cases(op, run, count, device):
        try:
            result, in_fp8 = guarded_result(call, device)
            call.verify(result, in_fp8)
            # A second call finds the plan of the first, and has other addresses.
            pytree.tree_map(assert_same_bytes, guarded_result(call, device)[0], result)
        except Exception as error:
            error.add_note(f"The case: {op}, {name}")
            failures.append(error)
    if failures:
        raise ExceptionGroup("cases failed", failures)
