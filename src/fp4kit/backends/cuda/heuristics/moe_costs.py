"""Predicts how many microseconds each route takes for a whole MoE layer, and chooses the quickest.

Only the device knows how many tokens each expert gets. So the choice is for the mean of two routings: one
in which all experts are equally popular, and one in which they follow Zipf's law. tools/tune_moe.py fits the
constants by least squares to timings on an H100 80GB HBM3.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from statistics import NormalDist, fmean

from ...common.counting import ceil_div
from . import costs, moe_config
from .config import REMEMBERED_CHOICES, Capacity, Decoding, Shape
from .costs import BYTES_PER_WEIGHT, smooth_max
from .gemm_config import GemmTile
from .gemv_config import GEMV_BLOCK_K, GEMV_WARPS
from .moe_config import GROUP_TOKENS, UNIT_TILES, GemmRoute, GemvStep, MoeGemvRoute, Route, SlotGemvRoute

# These are the microseconds for one of what the name says, except that a factor multiplies a time.
CONSTANTS: Mapping[str, float] = {
    "slot_gemv": 3.23,
    "slot_gemv_warp_step": 0.923,
    "moe_gemv": 7.71,
    "moe_gemv_warp_step": 0.791,
    "moe_gemv_1000_slots": 1.03,
    "gemv_memory_factor": 1.22,
    "grouped_gemm": 18.7,
    "gemm_memory_factor": 1.09,
    "wide_gemm_memory_factor": 1.13,
    "idle_wave_factor": 0.746,
    "copied_megabyte": 0.496,
    "unpermuted_megabyte": 0.505,
    "tile": 0.311,
    "10000_values": 0.244,
    "10000_hidden_values": 0.894,
    "10000_interleaved_values": 0.535,
    "10000_fp8_values": 0.203,
    "fp8_prepare_factor": 1.5,
    "1000_wgmma_in_order": 4.81,
    "1000_wgmma_token": 0.155,
    "1000_wgmma_token_at_least": 0.307,
    "1000_wgmma_gathered_token": 0.0132,
}
# For each tile, these are the microseconds of 1000 wgmma instructions on one SM, before the terms above.
WGMMA_US: Mapping[str, float] = {
    "32x128": 18.7,
    "32x192": 15.9,
    "64x128": 18.4,
    "64x192": 17.4,
    "128x192": 21.9,
    "256x128": 31.4,
    "32x128-gather": 19.5,
    "64x128-gather": 19.4,
    "96x128-gather": 23.8,
    "192x128-gather": 31.5,
    "192x192-fp8": 23.8,
    "256x128-fp8": 35.0,
    "192x128-fp8-gather": 33.9,
}

_FURTHER_LAUNCHES_US = 5.0  # This is an estimate for three, at the 1.7 us that a small launch costs.
_ZIPF_EXPONENTS = 0.0, 0.7
_QUANTILES = [NormalDist().inv_cdf((i + 0.5) / 8) for i in range(8)]

# This says how many experts there are with each number of tokens, which is rounded up to a multiple of 8.
Loads = Mapping[int, float]


def loads_of(tokens_of_experts: Iterable[int]) -> Loads:
    return Counter(8 * ceil_div(tokens, 8) for tokens in tokens_of_experts if tokens)


def likely_loads(experts: int, top_k: int, slots: int, zipf_exponent: float) -> Loads:
    """Takes the experts in bands of like popularity, and their loads from a normal approximation."""
    tokens = slots / top_k
    bands = [range(1 << i, min(2 << i, experts + 1)) for i in range(experts.bit_length())]
    popularities = [(ranks[0] * ranks[-1]) ** (-zipf_exponent / 2) for ranks in bands]
    total = sum(len(ranks) * popularity for ranks, popularity in zip(bands, popularities, strict=True))
    loads: defaultdict[int, float] = defaultdict(float)
    for ranks, popularity in zip(bands, popularities, strict=True):
        chance = min(top_k * popularity / total, 1)  # that one token chooses one of these experts
        occupied = 1 - (1 - chance) ** tokens
        deviation = math.sqrt(tokens * chance * (1 - chance))
        for quantile in _QUANTILES:
            load = max(1, round(tokens * chance / occupied + quantile * deviation))
            loads[8 * ceil_div(load, 8)] += len(ranks) * occupied / len(_QUANTILES)
    return loads


def likely_routings(gate_up: Shape, top_k: int) -> list[Loads]:
    return [likely_loads(gate_up.batches, top_k, gate_up.m, exponent) for exponent in _ZIPF_EXPONENTS]


def choose(gate_up: Shape, down: Shape, top_k: int, gpu: Capacity, in_steps: bool = False) -> Route:
    """With `in_steps`, a GemmRoute stands for the layer's steps planned one by one, with further launches."""
    return _choose_for_bucket(gate_up.bucketed(), down.bucketed(), top_k, gpu, in_steps)


@functools.lru_cache(REMEMBERED_CHOICES)
def _choose_for_bucket(gate_up: Shape, down: Shape, top_k: int, gpu: Capacity, in_steps: bool) -> Route:
    routings = likely_routings(gate_up, top_k)

    def best_gemm_route(decoding: Decoding) -> GemmRoute:
        """The two matmuls' times add up, so each tile can be chosen on its own."""

        def total_us(shape: Shape, tile: GemmTile) -> float:
            us = sum(_gemm_us(shape, tile, decoding, top_k, loads, gpu) for loads in routings)
            return us * costs.FP8_HANDICAP**tile.fp8

        first = min(moe_config.gate_up_tiles(gate_up), key=functools.partial(total_us, gate_up))
        second = min(moe_config.down_tiles(down, decoding), key=functools.partial(total_us, down))
        return GemmRoute(first, second, decoding)

    def mean_us(route: Route) -> float:
        further_us = _FURTHER_LAUNCHES_US * (in_steps and isinstance(route, GemmRoute))
        us = further_us + fmean(predicted_us(gate_up, down, top_k, route, loads, gpu) for loads in routings)
        # Gate and up are about two thirds of a layer, and so get that much of the handicap.
        share_in_fp8 = (2 * route.gate_up.fp8 + route.down.fp8) / 3 if isinstance(route, GemmRoute) else 0
        return us * math.pow(costs.FP8_HANDICAP, share_in_fp8)

    gemm_routes = map(best_gemm_route, moe_config.down_decodings(down))
    routes: list[Route] = [*moe_config.gemv_routes(gate_up, down, top_k, gpu), *gemm_routes]
    return min(routes, key=mean_us)


def predicted_us(gate_up: Shape, down: Shape, top_k: int, route: Route, loads: Loads, gpu: Capacity) -> float:
    c = CONSTANTS
    if isinstance(route, SlotGemvRoute):
        return (
            c["slot_gemv"] + _slot_gemv_us(gate_up, route.gate_up, gpu) + _slot_gemv_us(down, route.down, gpu)
        )
    unpermute = down.m * down.n * _value_bytes(down) / 1e6 * c["unpermuted_megabyte"]
    if isinstance(route, MoeGemvRoute):
        matmuls = _moe_gemv_us(gate_up, route.gate_up, loads, gpu) + _moe_gemv_us(
            down, route.down, loads, gpu
        )
        return c["moe_gemv"] + down.m / 1000 * c["moe_gemv_1000_slots"] + matmuls + unpermute
    steps = (gate_up, route.gate_up), (down, route.down)
    matmuls = sum(_gemm_us(shape, tile, route.down_decoding, top_k, loads, gpu) for shape, tile in steps)
    return c["grouped_gemm"] + matmuls + unpermute


def _value_bytes(shape: Shape) -> int:
    return 4 if shape.float32_out else 2


def _reading_us(shape: Shape, experts: float, gpu: Capacity) -> float:
    return experts * shape.projections * shape.n * shape.k * BYTES_PER_WEIGHT / gpu.memory_bytes_per_us


def _slot_gemv_us(shape: Shape, step: GemvStep, gpu: Capacity) -> float:
    c = CONSTANTS
    return smooth_max(
        step.warp_steps * c["slot_gemv_warp_step"], c["gemv_memory_factor"] * _reading_us(shape, shape.m, gpu)
    )


def _moe_gemv_us(shape: Shape, step: GemvStep, loads: Loads, gpu: Capacity) -> float:
    """An expert with several groups is read for each."""
    c = CONSTANTS
    groups = sum(count * ceil_div(tokens, GROUP_TOKENS) for tokens, count in loads.items())
    sm_units = math.ceil(groups * step.units / gpu.multiprocessors)
    warp_steps = sm_units * UNIT_TILES * ceil_div(shape.k, GEMV_BLOCK_K) / GEMV_WARPS
    return smooth_max(
        warp_steps * c["moe_gemv_warp_step"], c["gemv_memory_factor"] * _reading_us(shape, groups, gpu)
    )


def _gemm_us(
    shape: Shape, tile: GemmTile, down_decoding: Decoding, top_k: int, loads: Loads, gpu: Capacity
) -> float:
    """The time includes the copies of x, and any pass that prepares it."""
    c = CONSTANTS
    gated = shape.projections > 1
    n_tiles = ceil_div(shape.n * shape.projections, tile.block_n)
    step = tile.wgmma_ns.step
    memory_factor = c["gemm_memory_factor" if tile.block_n <= 128 else "wide_gemm_memory_factor"]
    x_bytes = shape.k * (1 if tile.fp8 else 2) * (not tile.gathers_x)
    token_bytes = shape.n * _value_bytes(shape) + x_bytes

    # 1. Add up the tiles. The groups run in the order of their size, so each is bound by its own limit.
    tiles = total_us = busy_us = 0.0
    for tokens, count in loads.items():
        m_tiles = ceil_div(tokens, tile.block_m)
        wgmma_n = ceil_div(tokens, step) * step / m_tiles
        group_us = m_tiles * n_tiles * _tile_us(shape, tile, down_decoding, wgmma_n)
        memory_us = _reading_us(shape, 1, gpu) + (tokens - 4) * token_bytes / gpu.memory_bytes_per_us
        tiles += count * m_tiles * n_tiles
        busy_us += count * group_us
        total_us += count * smooth_max(group_us / gpu.multiprocessors, memory_factor * memory_us)

    # 2. Add the idle part of the last wave. It varies with the number of experts that get a token.
    spread = math.sqrt(max(1 / sum(loads.values()) - 1 / shape.batches, 0))
    idle = fmean(-tiles * (1 + spread * quantile) / gpu.multiprocessors % 1 for quantile in _QUANTILES)
    total_us += idle * busy_us / tiles * c["idle_wave_factor"]

    # 3. Add the work on x.
    distinct_tokens = shape.m // top_k if gated else shape.m
    if tile.fp8:
        total_us += c["fp8_prepare_factor"] * costs.prepare_us(shape, distinct_tokens, Decoding.TO_FP8)
    elif tile.gathers_x:
        total_us += costs.prepare_us(shape, distinct_tokens, Decoding.INTERLEAVED)
    return total_us + gated * shape.m * x_bytes / 1e6 * c["copied_megabyte"]


def _tile_us(shape: Shape, tile: GemmTile, down_decoding: Decoding, wgmma_n: float) -> float:
    c = CONSTANTS
    issuing = WGMMA_US[str(tile)] + c["1000_wgmma_token"] * wgmma_n
    if shape.projections > 1:
        interleaves = down_decoding is Decoding.INTERLEAVED
        outputs_us = c["10000_hidden_values"] + interleaves * c["10000_interleaved_values"]
    else:
        issuing += c["1000_wgmma_in_order"] * (down_decoding is Decoding.IN_ORDER)
        outputs_us = c["10000_values"] * _value_bytes(shape) / 2
    outputs_us += tile.fp8 * c["10000_fp8_values"]
    rate = smooth_max(issuing, c["1000_wgmma_token_at_least"] * wgmma_n)
    rate += tile.gathers_x * c["1000_wgmma_gathered_token"] * wgmma_n
    return (
        c["tile"]
        + shape.k / (32 if tile.fp8 else 16) * tile.block_n / 64 * rate / 1000
        + wgmma_n * tile.block_n / 10000 * outputs_us
    )
