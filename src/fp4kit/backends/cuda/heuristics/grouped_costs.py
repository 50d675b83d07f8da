"""Predicts how many microseconds grouped_gemm takes.

The constants are a least-squares fit to timings on an H100 80GB HBM3, made by tools/tune_experts.py.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ...common.counting import ceil_div
from .config import Capacity, Decoding
from .costs import WEIGHT_BYTES, slower
from .gemm_config import GemmTile

# Microseconds, for a count of what the name says.
CONSTANTS: Mapping[str, float] = {
    "launch": 4.89,
    "memory_us": 1.16,
    "tile": 0.18,
    "10000_outputs": 1.01,
    "1000_wgmma_in_order": 3.5,
    "1000_wgmma_token": 0.198,
    "1000_wgmma_token_at_least": 0.282,
}
# For 1000 wgmma instructions of one SM, by tile, before the terms above.
WGMMA_US: Mapping[str, float] = {
    "32x128": 18.2,
    "32x192": 16.4,
    "64x128": 18.3,
    "128x128": 21.5,
    "128x192": 18.7,
    "256x128": 29.0,
}


class Group(NamedTuple):
    tokens: int
    lines: int  # rows of weights, of both projections together
    k: int


def predicted_us(groups: Mapping[Group, float], tile: GemmTile, decoding: Decoding, gpu: Capacity) -> float:
    """`groups` counts those of each size."""
    tiles = busy_us = weight_bytes = 0.0
    for group, count in groups.items():
        token_tiles, row_tiles = ceil_div(group.tokens, tile.tokens), ceil_div(group.lines, tile.lines)
        fewest, fuller = divmod(ceil_div(group.tokens, tile.widths.step), token_tiles)
        for units, alike in (fewest + 1, fuller), (fewest, token_tiles - fuller):
            busy_us += count * alike * row_tiles * _tile_us(tile, decoding, units * tile.widths.step, group.k)
        tiles += count * token_tiles * row_tiles
        weight_bytes += count * group.lines * group.k * WEIGHT_BYTES
    reading_us = CONSTANTS["memory_us"] * weight_bytes / gpu.memory_bytes_per_us

    def round_us(blocks: int) -> float:
        return slower(busy_us, blocks * reading_us) / tiles if blocks else 0.0

    rounds, rest = divmod(round(tiles), gpu.multiprocessors)
    return CONSTANTS["launch"] + rounds * round_us(gpu.multiprocessors) + round_us(rest)


def _tile_us(tile: GemmTile, decoding: Decoding, width: int, k: int) -> float:
    c = CONSTANTS
    in_order = c["1000_wgmma_in_order"] * (decoding is Decoding.IN_ORDER)
    issuing = WGMMA_US[str(tile)] + in_order + c["1000_wgmma_token"] * width
    rate = slower(issuing, c["1000_wgmma_token_at_least"] * width)
    return (
        c["tile"] + k / 16 * tile.lines / 64 * rate / 1000 + width * tile.lines / 10000 * c["10000_outputs"]
    )
