"""Predicts how many microseconds grouped_gemm takes.

tools/tune_experts.py fits the constants by least squares to timings on an H100 80GB HBM3.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ...common.counting import ceil_div
from .config import Capacity, Decoding
from .costs import BYTES_PER_WEIGHT, smooth_max
from .gemm_config import GemmTile

# These are the microseconds for one of what the name says, except that the factor multiplies a time.
CONSTANTS: Mapping[str, float] = {
    "launch": 4.89,
    "memory_factor": 1.16,
    "tile": 0.18,
    "10000_outputs": 1.01,
    "1000_wgmma_in_order": 3.5,
    "1000_wgmma_token": 0.198,
    "1000_wgmma_token_at_least": 0.282,
}
# For each tile, these are the microseconds of 1000 wgmma instructions on one SM, before the terms above.
WGMMA_US: Mapping[str, float] = {
    "32x128": 18.2,
    "32x192": 16.4,
    "64x128": 18.3,
    "128x128": 21.5,
    "128x192": 18.7,
    "256x128": 29.0,
    "128x128-fp8": 32.7,
    "256x128-fp8": 45.4,
}


class Group(NamedTuple):
    m: int
    n: int  # the weight rows of both projections together
    k: int


def predicted_us(groups: Mapping[Group, float], tile: GemmTile, decoding: Decoding, gpu: Capacity) -> float:
    """`groups` says how many groups there are of each size."""
    tiles = busy_us = weight_bytes = 0.0
    step = tile.wgmma_ns.step
    for group, count in groups.items():
        m_tiles = ceil_div(group.m, tile.block_m)
        n_tiles = ceil_div(group.n, tile.block_n)
        # The kernel spreads a group's tokens evenly over its tiles, in steps of the wgmma N.
        min_steps, fuller_tiles = divmod(ceil_div(group.m, step), m_tiles)
        for steps, such_tiles in (min_steps + 1, fuller_tiles), (min_steps, m_tiles - fuller_tiles):
            busy_us += count * such_tiles * n_tiles * _tile_us(tile, decoding, steps * step, group.k)
        tiles += count * m_tiles * n_tiles
        weight_bytes += count * group.n * group.k * BYTES_PER_WEIGHT
    reading_us = CONSTANTS["memory_factor"] * weight_bytes / gpu.memory_bytes_per_us

    def wave_us(ctas: int) -> float:
        """The time of a wave of average tiles, whose CTAs share the memory's bandwidth."""
        return smooth_max(busy_us, ctas * reading_us) / tiles if ctas else 0.0

    full_waves, last_wave = divmod(round(tiles), gpu.multiprocessors)
    return CONSTANTS["launch"] + full_waves * wave_us(gpu.multiprocessors) + wave_us(last_wave)


def _tile_us(tile: GemmTile, decoding: Decoding, wgmma_n: int, k: int) -> float:
    c = CONSTANTS
    in_order = c["1000_wgmma_in_order"] * (decoding is Decoding.IN_ORDER)
    issuing = WGMMA_US[str(tile)] + in_order + c["1000_wgmma_token"] * wgmma_n
    rate = smooth_max(issuing, c["1000_wgmma_token_at_least"] * wgmma_n)
    mainloop = k / (32 if tile.fp8 else 16) * tile.block_n / 64 * rate / 1000
    epilogue = wgmma_n * tile.block_n / 10000 * c["10000_outputs"]
    return c["tile"] + mainloop + epilogue
