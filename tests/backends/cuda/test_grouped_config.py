"""The choices for groups of tokens, for an H100's capacity. No GPU is needed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4kit.backends.common.counting import ceil_div, max_m_tiles
from fp4kit.backends.cuda.heuristics import grouped_config
from fp4kit.backends.cuda.heuristics.config import Capacity, Decoding, Output, Shape
from fp4kit.backends.cuda.heuristics.gemm_config import ACCURATE_K

H100 = Capacity(132, dict(enumerate((132, 132, 117, 120, 110, 102, 105, 120), 1)), 3.35e6)
seeded = settings(derandomize=True, deadline=None, max_examples=200)


def choose(shape, output=Output.PLAIN_16_BITS):
    return grouped_config.choose(
        grouped_config.likely_outcomes(shape), Decoding.IN_ORDER, output, shape.float32_out, H100
    )


@pytest.mark.parametrize("tile", grouped_config.TILES + grouped_config.FP8_TILES, ids=str)
def test_tiles_fit_shared_memory(tile):
    assert grouped_config.shared_bytes(tile, Output.ANY_OUTPUT) <= H100.shared_bytes


@seeded
@given(st.lists(st.integers(0, 700), min_size=1, max_size=40), st.integers(0, 99), st.integers(1, 3000))
def test_no_offsets_overfill_a_ctas_list(sizes, spare_tokens, n_tiles):
    tokens = sum(sizes) + spare_tokens or 1
    for tile in grouped_config.TILES:
        most = n_tiles * max_m_tiles(tokens, len(sizes), tile.block_m)
        tiles = n_tiles * sum(ceil_div(size, tile.block_m) for size in sizes)
        assert tiles <= most <= grouped_config.grid_size(most, H100) * grouped_config.MAX_WAVES


@seeded
@given(st.integers(1, 4096), st.integers(1, 2**20), st.integers(1, 2**15), st.integers(1, 999))
def test_float32_outputs_get_accurate_tiles(groups, tokens, rows, steps):
    shape = Shape(groups, tokens, rows, 32 * steps, float32_out=True)
    assert choose(shape).promote_k > 0 or shape.k <= ACCURATE_K


@pytest.mark.parametrize(("groups", "tokens"), [(1, 500), (32, 4), (32, 64), (128, 128), (128, 32768)])
def test_likely_groups_hold_the_tokens(groups, tokens):
    likely = grouped_config.likely_groups(Shape(groups, tokens, 64, 64))
    assert sum(likely.values()) <= min(groups, tokens) + 1e-6
    assert sum(group.m * count for group, count in likely.items()) == pytest.approx(tokens, rel=0.15)


def test_tiles_grow_with_the_groups():
    block_ms = [choose(Shape(32, 32 * mean, 2880, 2880, 2)).block_m for mean in (2, 32, 512)]
    assert block_ms[0] <= 64
    assert block_ms[1] <= 128 <= block_ms[2]


def test_the_general_epilogue_never_gets_the_largest_tile():
    shape = Shape(32, 32 * 4096, 4096, 2048, 2)
    assert choose(shape).block_m == 256
    assert choose(shape, Output.ANY_OUTPUT).block_m == 128


def test_x_is_interleaved_only_while_decoding_takes_longer():
    def decoding(mean, rows):
        return grouped_config.choose_decoding(Shape(32, 32 * mean, rows, 4096), Output.PLAIN_16_BITS, H100)

    assert decoding(30, 14336) is Decoding.INTERLEAVED
    assert decoding(30, 256) is decoding(1000, 4096) is Decoding.IN_ORDER
