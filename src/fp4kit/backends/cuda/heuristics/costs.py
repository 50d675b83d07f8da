"""Predicts how many microseconds each way to run a product takes, and chooses the quickest.

The constants are a least-squares fit to timings on an H100 80GB HBM3, made by tools/tune.py, of its own
kernels and of those built for Ampere. Other chips borrow them.
"""

from collections.abc import Iterator, Mapping

from ...common.counting import ceil_div
from . import gemm_config, gemv_config
from .config import Capacity, Decoding, Shape, TokenSource
from .gemm_config import GemmConfig, GemmTile
from .gemv_config import GemvConfig

# Microseconds, for a count of what the name says.
CONSTANTS: Mapping[str, float] = {
    "gemv": 2.1,
    "gemv_late_start": 0.0852,
    "gemv_split": 0.0943,
    "gemv_1000_copied_values": 0.033,
    "gemv_1000_converted_values": 0.0553,
    "gemv_streaming": 0.107,
    "gemv_1000_streamed_values": 0.0254,
    "gemv_warp_step": 0.589,
    "gemv_warp_step_second_token_tile": 0.0579,
    "gemv_1000_outputs": 0.545,
    "gemv_memory_us": 1.05,
    "gemm": 2.12,
    "gemm_memory_us": 1.08,
    "gemm_busy_share": 0.306,
    "gemm_paired": 0.0356,
    "gemm_paired_busy_share": 0.298,
    "gemm_10000_outputs": 0.7,
    "staging": 0.721,
    "staging_million_values": 1.04,
    "folding": 3.26,
    "folding_million_values": 0.306,
    "cluster": 0.236,
    "cluster_block": 0.0783,
    "cluster_10000_sums": 1.75,
    "summing": 1.59,
    "summing_megabyte": 0.275,
}
# For 1000 wgmma instructions of one SM, by tile: with each decoding, and what each token fewer saves.
WGMMA_US: Mapping[str, tuple[float, ...]] = {
    "32x64": (24.7, 20.7, 0.0463),
    "64x64": (30.4, 27.5, 0.0956),
    "128x64": (37.5, 35.0, 0.0764),
    "64x128": (30.3, 26.2, 0.112),
    "128x128": (36.4, 33.2, 0.0836),
    "160x128": (40.1, 37.9, 0.122),
    "192x128": (42.9, 42.5, 0.17),
    "256x128": (49.0, 49.1, 0.17),
    "32x192": (26.9, 23.4, 0.0895),
    "64x192": (28.9, 25.6, 0.0743),
    "128x192": (34.5, 32.4, 0.0754),
    "152x128-fp8": (44.7, 0.0859),
}

WEIGHT_BYTES = 0.55
# A further launch costs host time, and may be one more kernel to compile, so it must gain this much.
LAUNCH_HANDICAP = 1.03
# Instead, for quantizing so few tokens apart, as the host then sets the pace unless a graph is used.
_QUANTIZING_HANDICAPS = {range(1, 17): 1.4, range(17, 33): 1.1}


def candidates(shape: Shape, gpu: Capacity) -> Iterator[GemvConfig | GemmConfig]:
    """There is always one on Hopper."""
    if shape.tokens <= gemv_config.GEMV_MOST_TOKENS:
        yield from gemv_config.gemv_candidates(shape, gpu)
    if gpu.is_hopper:
        yield from gemm_config.gemm_candidates(shape, gpu)


def choose(shape: Shape, gpu: Capacity) -> GemvConfig | GemmConfig | None:
    handicaps = _QUANTIZING_HANDICAPS if shape.source is TokenSource.QUANTIZE_MXFP4 else {}
    handicap = next((each for tokens, each in handicaps.items() if shape.tokens in tokens), LAUNCH_HANDICAP)

    def cost(candidate: GemvConfig | GemmConfig) -> float:
        stages = isinstance(candidate, GemmConfig) and candidate.decoding is not Decoding.IN_ORDER
        further = stages + (candidate.partial_bytes > 0)
        return predicted_us(shape, candidate, gpu) * handicap**further

    return min(candidates(shape, gpu), key=cost, default=None)


def predicted_us(shape: Shape, candidate: GemvConfig | GemmConfig, gpu: Capacity) -> float:
    if isinstance(candidate, GemvConfig):
        return _gemv_us(shape, candidate, gpu) + _summing_us(candidate.partial_bytes)
    passing_us = first_pass_us(shape.batches * shape.tokens * shape.k, candidate.decoding)
    return _gemm_us(shape, candidate, gpu) + passing_us + _sharing_us(shape, candidate)


def first_pass_us(token_values: int, decoding: Decoding) -> float:
    if decoding is Decoding.IN_ORDER:
        return 0.0
    name = "staging" if decoding is Decoding.PERMUTED else "folding"
    return CONSTANTS[name] + token_values / 1e6 * CONSTANTS[f"{name}_million_values"]


def _wgmma_us(tile: GemmTile, decoding: Decoding, width: int) -> float:
    """For 1000 instructions."""
    *rates, token_rate = WGMMA_US[str(tile)]
    return rates[tile.decodings.index(decoding)] - token_rate * (tile.tokens - width)


def _gemv_us(shape: Shape, gemv: GemvConfig, gpu: Capacity) -> float:
    c, waves = CONSTANTS, ceil_div(gemv.blocks, gpu.multiprocessors)
    fills_sm = gemv.shared_bytes > gpu.shared_budget(2) or (gemv.streams_tokens and gemv.token_tiles > 1)
    starts_late = fills_sm or not gemv.brief
    starting = c["gemv"] + c["gemv_late_start"] * starts_late + c["gemv_split"] * (gemv.split > 1)
    values = gemv.group_tokens * gemv.steps * gemv_config.GEMV_STEP_K / 1000
    staging = values * c["gemv_1000_copied_values" if shape.source.copies else "gemv_1000_converted_values"]
    if gemv.streams_tokens:
        staging = c["gemv_streaming"] + values * c["gemv_1000_streamed_values"]
    step = c["gemv_warp_step"] + c["gemv_warp_step_second_token_tile"] * (gemv.token_tiles - 1)
    storing = 16 * gemv.most_tiles * gemv.group_tokens / 1000 * c["gemv_1000_outputs"]
    streaming = slower(waves * gemv.warp_steps * step, c["gemv_memory_us"] * _memory_us(shape, gpu))
    return starting + waves * (staging + storing) + streaming


def _gemm_us(shape: Shape, gemm: GemmConfig, gpu: Capacity) -> float:
    c, tile = CONSTANTS, gemm.tile
    tiles, steps, width = gemm.tiling.count, gemm.tiling.steps, gemm.tiling.width
    places = gpu.places(gemm.tiling.paired)
    whole_tiles = ceil_div(tiles - gemm.shared_tiles, places)  # of the busiest SM
    busiest = whole_tiles * steps + gemm.shared_steps
    busy = tiles * steps / (busiest * places)  # L2 and the power budget are shared

    rate = _wgmma_us(tile, gemm.decoding, width)
    wgmmas = busiest * tile.step_k // (32 if tile.fp8 else 16) * tile.lines / 64
    busy_share = c["gemm_paired_busy_share" if gemm.tiling.paired else "gemm_busy_share"]
    multiplying = wgmmas / 1000 * rate * (1 + busy_share * width / 128 * busy)

    straddles = gemm.sharing_blocks % max(gemm.shared_tiles, 1) > 0
    segments = whole_tiles + (gemm.shared_tiles > 0) + straddles
    restarts = max(whole_tiles - 1, 0) * (gemm.blocks > places) * c["gemm"]
    storing = width * tile.lines / 10000 * c["gemm_10000_outputs"]
    streaming = slower(multiplying, c["gemm_memory_us"] * _memory_us(shape, gpu))
    return c["gemm"] + c["gemm_paired"] * gemm.tiling.paired + restarts + streaming + segments * storing


def _sharing_us(shape: Shape, gemm: GemmConfig) -> float:
    c = CONSTANTS
    if gemm.cluster > 1:
        sent = gemm.tiling.octets * gemm.tile.warpgroups * 512 * (1 - 1 / gemm.cluster) / 10000
        return c["cluster"] + gemm.cluster * c["cluster_block"] + sent * c["cluster_10000_sums"]
    return _summing_us(gemm.partial_bytes)


def _summing_us(partial_bytes: int) -> float:
    c = CONSTANTS
    return c["summing"] + partial_bytes / 1e6 * c["summing_megabyte"] if partial_bytes else 0.0


def _memory_us(shape: Shape, gpu: Capacity) -> float:
    return shape.batches * shape.projections * shape.rows * shape.k * WEIGHT_BYTES / gpu.memory_bytes_per_us


def slower(first_us: float, second_us: float) -> float:
    """Of two things that overlap, but not perfectly."""
    return float((first_us**8 + second_us**8) ** (1 / 8))
