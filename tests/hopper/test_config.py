"""The choice of kernels and tiles, for an H100's capacity. No GPU is needed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4kit.backends.cuda import config
from fp4kit.backends.cuda.config import Capacity, GemmConfig, GemvConfig, Shape, TokenSource, ceil_div

RESIDENT = {1: (132, 132, 117, 120, 110, 102, 105, 120), 2: (264, 264, 237, 248, 235, 234, 224, 240)}
H100 = Capacity(132, {(per_sm, at + 1): n for per_sm, row in RESIDENT.items() for at, n in enumerate(row)})
SLOT_BYTES = 2304


def choose(shape, source=TokenSource.COPY_BFLOAT16, gpu=H100):
    return config.choose(shape, source, SLOT_BYTES, gpu)


def sizes(most):
    return st.integers(0, most.bit_length() - 1).flatmap(lambda bits: st.integers(1 << bits, 2 << bits))


@settings(derandomize=True, max_examples=500, deadline=None)
@given(
    st.builds(
        Shape, sizes(2**17), sizes(2**13), sizes(2**20), sizes(2**12).map(lambda n: 32 * n), st.integers(1, 2)
    ),
    st.sampled_from(TokenSource),
)
def test_every_choice_can_be_launched(shape, source):
    chosen = choose(shape, source)
    if isinstance(chosen, GemvConfig):
        tiles = ceil_div(shape.rows * shape.projections, 16)
        # Every block has `most_tiles` or one fewer, and none is idle.
        assert (
            0 < tiles - (chosen.most_tiles - 1) * chosen.blocks_per_batch <= chosen.blocks_per_batch <= tiles
        )
        assert shape.tokens <= 8 * chosen.tile.token_tiles
        assert chosen.shared_bytes <= 227 * 1024
    else:
        assert 1 <= chosen.split <= min(8, ceil_div(shape.k, chosen.tile.step_k))


@pytest.mark.parametrize("tile", config.GEMM_TILES)
def test_tiles_fit_their_share_of_an_sm(tile):
    assert tile.blocks_per_sm * (tile.shared_bytes + 1024) <= 228 * 1024


@pytest.mark.parametrize("k", [576, 2880, 4096, 14336, 28672])
@pytest.mark.parametrize("source", TokenSource)
def test_one_token_takes_the_gemv_and_many_the_gemm(k, source):
    assert isinstance(choose(Shape(1, source.parts, 4096, k), source), GemvConfig)
    assert isinstance(choose(Shape(1, 64, 4096, k), source), GemmConfig)


def test_a_token_too_long_for_shared_memory_takes_the_gemm():
    assert isinstance(choose(Shape(1, 1, 4096, 2**17)), GemmConfig)


def test_k_is_split_only_when_tiles_are_too_few():
    assert choose(Shape(1, 64, 1024, 8192)).split > 1
    assert choose(Shape(1, 4096, 8192, 8192)).split == 1


@pytest.mark.parametrize(("float32_out", "longest"), [(True, 3072), (False, 16384)])
@pytest.mark.parametrize("k", [2048, 4096, 14336, 28672, 2**18])
def test_the_tensor_cores_never_accumulate_too_long_a_run(float32_out, longest, k):
    chosen = choose(Shape(1, 4096, 8192, k, float32_out=float32_out))
    assert chosen.tile.sums_in_runs or k / chosen.split <= longest


def test_clusters_that_do_not_fit_are_never_chosen():
    no_clusters = Capacity(132, {key: n if key[1] == 1 else 0 for key, n in H100.resident_blocks.items()})
    assert choose(Shape(1, 64, 1024, 8192), gpu=no_clusters).split == 1
