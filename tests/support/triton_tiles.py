"""Parameters for tests that force each of Triton's tiles."""

import pytest

from fp4kit.runtime.device import GpuFacts

PORTABLE = "sm_89", "sm_90", "gfx942"
UNSIGNED = {"nvfp4": range(0x7F), "mxfp4": None}


def each_tile(pairs):
    ids = [f"{architecture}-{tile.block_m}x{tile.block_n}-{tile.warps}" for architecture, tile in pairs]
    return pytest.mark.parametrize(("architecture", "tile"), pairs, ids=ids)


def tiles(listing, *architectures):
    """Returns each distinct tile, paired with an architecture that has it."""
    found = {tile: name for name in architectures for tile in listing(GpuFacts.typical(name))}
    return [(name, tile) for tile, name in found.items()]
