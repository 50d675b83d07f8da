"""Predicts how many microseconds each way to run a matmul takes, and chooses the quickest.

tools/tune.py fits the constants by least squares to timings on an H100 80GB HBM3, both of Hopper's own
kernels and of those built for Ampere. Other chips borrow them.
"""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ...common.counting import ceil_div
from . import gemm_config, gemv_config, mma_gemm_config
from .config import REMEMBERED_CHOICES, Capacity, Decoding, Shape, XSource
from .gemm_config import GemmConfig, GemmTile
from .gemv_config import GemvConfig
from .mma_gemm_config import MmaGemmConfig

Config = GemvConfig | GemmConfig | MmaGemmConfig

# Most of these are the microseconds for one of what the name says. A "factor" multiplies a time.
CONSTANTS: Mapping[str, float] = {
    "gemv": 2.1,
    "gemv_late_start": 0.0852,
    "gemv_split_k": 0.0943,
    "gemv_1000_copied_values": 0.033,
    "gemv_1000_converted_values": 0.0553,
    "gemv_streamed_x": 0.107,
    "gemv_1000_streamed_values": 0.0254,
    "gemv_warp_step": 0.589,
    "gemv_warp_step_second_m_tile": 0.0579,
    "gemv_1000_outputs": 0.545,
    "gemv_memory_factor": 1.05,
    "gemm": 2.12,
    "gemm_memory_factor": 1.08,
    "gemm_contention_factor": 0.306,
    "gemm_multicast": 0.0356,
    "gemm_multicast_contention_factor": 0.298,
    "gemm_10000_outputs": 0.7,
    "mma_gemm": 1.73,
    "mma_gemm_copy_latency": 0.775,
    "mma_gemm_memory_factor": 1.1,
    "mma_gemm_missing_cta_factor": 0.177,
    "mma_gemm_reduce": 1.85,
    "mma_gemm_reduce_megabyte": 0.319,
    "interleave_x": 0.721,
    "interleave_x_million_values": 1.04,
    "fp8_prepare": 2.69,
    "fp8_prepare_megabyte": 0.3,
    "fp8_scan_million_weights": 0.0204,
    "fp8_scan_million_rows": 12.1,
    "fp8_short_promotion_factor": 1.05,
    "split_k": 0.236,
    "split_k_cta": 0.0783,
    "split_k_10000_accumulators": 1.75,
    "reduce": 1.59,
    "reduce_megabyte": 0.275,
}
# For each tile, these are the microseconds of 1000 wgmma instructions on one SM, at the largest wgmma N.
# There is a time for each of the tile's decodings, and last the time that each token fewer saves.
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
    "128x64-fp8": (44.3, 0.049),
    "128x128-fp8": (41.1, 0.0854),
    "176x128-fp8": (47.0, 0.0602),
    "256x128-fp8": (54.6, 0.0929),
}
# For each of mma_gemm's tiles, these are the microseconds that a busy SM takes for one k-tile of a CTA, and
# for the rest of that CTA's work.
MMA_TILE_US: Mapping[str, tuple[float, ...]] = {
    "32x64": (0.494, 0.974),
    "48x64": (0.703, 1.77),
    "64x32": (0.435, 1.14),
    "64x48": (0.588, 1.38),
    "64x128": (1.46, 2.82),
    "64x192": (1.09, 3.48),
    "96x128": (0.989, 2.7),
    "128x128": (1.29, 3.21),
    "128x256": (2.39, 5.95),
}

BYTES_PER_WEIGHT = 0.55
# Each further launch costs host time, and may be one more kernel to compile, so it must gain this much.
LAUNCH_HANDICAP = 1.03
# FP8 costs accuracy, and must not be slower than the exact kernels even where the prediction is off.
FP8_HANDICAP = 1.05
# With so few tokens, the host sets the pace unless a CUDA graph is used. So for these ranges of M, quantizing
# the activations in a launch of their own must gain more.
_QUANTIZING_HANDICAPS = {range(1, 17): 1.4, range(17, 33): 1.1}


def candidates(shape: Shape, gpu: Capacity) -> Iterator[Config]:
    """On Hopper, there is always at least one."""
    if shape.m <= gemv_config.GEMV_MAX_M:
        yield from gemv_config.gemv_candidates(shape, gpu)
    if gpu.is_hopper:
        yield from gemm_config.gemm_candidates(shape, gpu)
    elif shape.suits_mma_gemm and shape.m >= mma_gemm_config.MMA_GEMM_MIN_M:
        yield from mma_gemm_config.mma_gemm_candidates(shape, gpu)


def choose(shape: Shape, gpu: Capacity) -> Config | None:
    config = _choose_for_bucket(shape.bucketed(), gpu)
    if not isinstance(config, GemmConfig):  # The other kernels' configs serve a whole bucket as they are.
        return config
    tile_m = ceil_div(shape.m, config.tiling.m_tiles)
    return replace(config, tiling=replace(config.tiling, tile_m=tile_m))


@functools.lru_cache(REMEMBERED_CHOICES)
def _choose_for_bucket(shape: Shape, gpu: Capacity) -> Config | None:
    handicaps = _QUANTIZING_HANDICAPS if shape.source is XSource.QUANTIZE_MXFP4 else {}
    handicap = next((each for ms, each in handicaps.items() if shape.m in ms), LAUNCH_HANDICAP)

    def cost(candidate: Config) -> float:
        prepares_x = isinstance(candidate, GemmConfig) and candidate.decoding is not Decoding.IN_ORDER
        further_launches = prepares_x + (candidate.workspace_bytes > 0)
        in_fp8 = isinstance(candidate, GemmConfig) and candidate.tile.fp8
        return predicted_us(shape, candidate, gpu) * handicap**further_launches * FP8_HANDICAP**in_fp8

    return min(candidates(shape, gpu), key=cost, default=None)


def predicted_us(shape: Shape, candidate: Config, gpu: Capacity) -> float:
    if isinstance(candidate, GemvConfig):
        return _gemv_us(shape, candidate, gpu) + _reduce_kernel_us(candidate.workspace_bytes)
    if isinstance(candidate, MmaGemmConfig):
        return _mma_gemm_us(shape, candidate, gpu)
    preparing = prepare_us(shape, shape.batches * shape.m, candidate.decoding)
    return _gemm_us(shape, candidate, gpu) + preparing + _gemm_reduction_us(candidate)


def prepare_us(shape: Shape, tokens: int, decoding: Decoding) -> float:
    """The time of the pass that a decoding needs before the matmul. In FP8, it also scans the weights."""
    c, values = CONSTANTS, tokens * shape.k / 1e6
    if decoding is Decoding.IN_ORDER:
        return 0.0
    if decoding is Decoding.INTERLEAVED:
        return c["interleave_x"] + values * c["interleave_x_million_values"]
    megabytes = values * (1.5 if shape.source is XSource.EXPAND_FP4 else 3)
    rows = shape.batches * shape.projections * shape.n / 1e6
    scan = rows * (c["fp8_scan_million_rows"] + shape.k * c["fp8_scan_million_weights"])
    return c["fp8_prepare"] + megabytes * c["fp8_prepare_megabyte"] + scan


def smooth_max(first_us: float, second_us: float) -> float:
    """The time of two things that overlap, though not perfectly."""
    return float((first_us**8 + second_us**8) ** (1 / 8))


def _gemv_us(shape: Shape, gemv: GemvConfig, gpu: Capacity) -> float:
    c = CONSTANTS
    waves = ceil_div(gemv.ctas, gpu.multiprocessors)
    fills_sm = gemv.shared_bytes > gpu.shared_budget(2) or (gemv.streams_x and gemv.m_tiles > 1)
    starts_late = fills_sm or not gemv.is_short
    starting = c["gemv"] + c["gemv_late_start"] * starts_late + c["gemv_split_k"] * (gemv.split_k > 1)

    values = gemv.block_m * gemv.k_tiles * gemv_config.GEMV_BLOCK_K / 1000
    if gemv.streams_x:
        loading_x = c["gemv_streamed_x"] + values * c["gemv_1000_streamed_values"]
    elif shape.source.copies:
        loading_x = values * c["gemv_1000_copied_values"]
    else:
        loading_x = values * c["gemv_1000_converted_values"]

    step = c["gemv_warp_step"] + c["gemv_warp_step_second_m_tile"] * (gemv.m_tiles - 1)
    mainloop = smooth_max(waves * gemv.warp_steps * step, c["gemv_memory_factor"] * _memory_us(shape, gpu))
    epilogue = 16 * gemv.max_tiles * gemv.block_m / 1000 * c["gemv_1000_outputs"]
    return starting + waves * (loading_x + epilogue) + mainloop


def _mma_gemm_us(shape: Shape, config: MmaGemmConfig, gpu: Capacity) -> float:
    """The time of the busiest SM, and of split-K's second kernel."""
    c = CONSTANTS
    k_tile_us, cta_us = MMA_TILE_US[str(config.tile)]
    ctas = ceil_div(config.ctas, gpu.multiprocessors)
    # A CTA that is meant to share its SM cannot keep it busy alone.
    wanted = config.tile.ctas_per_sm
    resident = wanted if config.tile.shared_bytes(config.stages) <= gpu.shared_budget(wanted) else 1
    load = ctas + (ceil_div(ctas, resident) * wanted - ctas) * c["mma_gemm_missing_cta_factor"]
    multiplying = load * (config.k_tiles * k_tile_us + cta_us)
    reducing = c["mma_gemm_reduce"] + config.workspace_bytes / 1e6 * c["mma_gemm_reduce_megabyte"]
    # A narrow tile can multiply its k-tiles sooner than a short ring brings them in.
    waiting = config.k_tiles / (config.stages - 1) * c["mma_gemm_copy_latency"]
    streaming = max(waiting, c["mma_gemm_memory_factor"] * _memory_us(shape, gpu))
    return c["mma_gemm"] + smooth_max(multiplying, streaming) + reducing * (config.split_k > 1)


def _gemm_us(shape: Shape, gemm: GemmConfig, gpu: Capacity) -> float:
    """The time of the busiest worker."""
    c = CONSTANTS
    tile, tiling = gemm.tile, gemm.tiling
    wave = gpu.gemm_workers(tiling.multicast)
    whole_tiles = ceil_div(tiling.count - gemm.stream_k_tiles, wave)
    k_tiles = whole_tiles * tiling.k_tiles + gemm.worker_iterations

    # The SMs share L2 and the power budget, so each is slower when more of them are busy.
    utilization = tiling.count * tiling.k_tiles / (k_tiles * wave)
    contention = c["gemm_multicast_contention_factor" if tiling.multicast else "gemm_contention_factor"]
    wgmmas = k_tiles * tile.block_k // (32 if tile.fp8 else 16) * tile.block_n / 64
    rate = _us_per_1000_wgmma(tile, gemm.decoding, tiling.wgmma_n)
    if tile.fp8 and not shape.source.copies:
        rate *= c["fp8_short_promotion_factor"]
    multiplying = wgmmas / 1000 * rate * (1 + contention * tiling.wgmma_n / 128 * utilization)
    mainloop = smooth_max(multiplying, c["gemm_memory_factor"] * _memory_us(shape, gpu))

    straddles_two_tiles = gemm.stream_k_workers % max(gemm.stream_k_tiles, 1) > 0
    work_units = whole_tiles + (gemm.stream_k_tiles > 0) + straddles_two_tiles
    epilogue = tiling.wgmma_n * tile.block_n / 10000 * c["gemm_10000_outputs"]
    # CTAs that are not persistent pay for starting up in every wave.
    restarts = max(whole_tiles - 1, 0) * (gemm.workers > wave) * c["gemm"]
    return c["gemm"] + c["gemm_multicast"] * tiling.multicast + restarts + mainloop + work_units * epilogue


def _us_per_1000_wgmma(tile: GemmTile, decoding: Decoding, wgmma_n: int) -> float:
    *rates, saving_per_token = WGMMA_US[str(tile)]
    return rates[tile.decodings.index(decoding)] - saving_per_token * (tile.block_m - wgmma_n)


def _gemm_reduction_us(gemm: GemmConfig) -> float:
    if gemm.split_k == 1:
        return _reduce_kernel_us(gemm.workspace_bytes)
    c = CONSTANTS
    sent = gemm.tiling.acc_fragments * gemm.tile.consumer_warpgroups * 512 * (1 - 1 / gemm.split_k) / 10000
    return c["split_k"] + gemm.split_k * c["split_k_cta"] + sent * c["split_k_10000_accumulators"]


def _reduce_kernel_us(workspace_bytes: int) -> float:
    if not workspace_bytes:
        return 0.0
    return CONSTANTS["reduce"] + workspace_bytes / 1e6 * CONSTANTS["reduce_megabyte"]


def _memory_us(shape: Shape, gpu: Capacity) -> float:
    return shape.batches * shape.projections * shape.n * shape.k * BYTES_PER_WEIGHT / gpu.memory_bytes_per_us
