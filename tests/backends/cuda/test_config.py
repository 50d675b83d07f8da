"""The choice of kernels and tiles, for an H100's capacity. No GPU is needed."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4kit.backends.common.counting import ceil_div
from fp4kit.backends.cuda.heuristics import costs, gemm_config
from fp4kit.backends.cuda.heuristics.config import Capacity, Decoding, Shape, TokenSource
from fp4kit.backends.cuda.heuristics.gemm_config import GemmConfig
from fp4kit.backends.cuda.heuristics.gemv_config import GemvConfig
from fp4kit.backends.cuda.launch import structs

H100 = Capacity(132, dict(enumerate((132, 132, 117, 120, 110, 102, 105, 120), 1)), 3.35e6)


def choose(*sizes, gpu=H100, **traits):
    return costs.choose(Shape(*sizes, **traits), gpu)


def sizes(most):
    return st.integers(0, most.bit_length() - 1).flatmap(lambda bits: st.integers(1 << bits, 2 << bits))


shapes = st.builds(
    Shape,
    st.one_of(st.just(1), sizes(2**9)),
    sizes(2**13),
    sizes(2**17),
    sizes(2**12).map(lambda n: 32 * n),
    st.integers(1, 2),
    st.sampled_from(TokenSource),
    st.just(tuple(Decoding)),
    st.sampled_from([None, 2304, 3200]),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)


def check_gemv(shape, gemv):
    tiles = ceil_div(shape.rows * shape.projections, 16)
    # Every cluster has `most_tiles` or one fewer, and none is idle.
    assert 0 < tiles - (gemv.most_tiles - 1) * gemv.team_clusters <= gemv.team_clusters <= tiles
    assert (
        gemv.blocks
        == shape.batches * ceil_div(shape.tokens, gemv.group_tokens) * gemv.team_clusters * gemv.split
    )
    assert gemv.split * gemv.steps * 256 >= shape.k
    assert (gemv.token_tiles, gemv.depth) in ((1, 2), (1, 3), (2, 2))
    assert gemv.shared_bytes <= 227 * 1024
    assert not gemv.streams_tokens or (shape.streamable_tokens and gemv.depth == 2)


def check_gemm(shape, gemm):
    tiles, steps = gemm.tiling.count, gemm.tiling.steps
    assert gemm.tiling.token_tiles <= shape.tokens <= gemm.tiling.token_tiles * gemm.tile.tokens
    whole = tiles - gemm.shared_tiles
    # No block is idle, and none has more than two shared segments.
    assert gemm.shared_tiles <= gemm.sharing_blocks <= min(gemm.blocks, gemm.shared_tiles * steps)
    assert gemm.blocks <= max(gemm.sharing_blocks, whole)
    if gemm.tiling.paired:
        assert gemm.cluster == gemm.tile.k_groups == 1
        assert shape.plain_output
    assert gemm.tiling.row_tiles * gemm.tiling.height * gemm.tile.lines >= shape.rows * shape.projections
    if gemm.cluster > 1:
        assert (whole, gemm.blocks) == (0, tiles * gemm.cluster)
    if gemm.tile.k_groups > 1 or not shape.plain_output:
        assert (whole, gemm.blocks) in ((tiles, tiles), (0, gemm.sharing_blocks))
    if gemm.tile.k_groups > 1:
        assert gemm.sharing_blocks % tiles == 0
    assert gemm.partial_bytes <= 16 * shape.batches * shape.tokens * (shape.k + shape.rows)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(shapes, st.sampled_from([132, 114, 78, 16]))
def test_every_candidate_can_be_launched(shape, multiprocessors):
    resident = {cluster: blocks * multiprocessors // 132 for cluster, blocks in H100.resident_blocks.items()}
    gpu = Capacity(multiprocessors, resident, 3e6)
    candidates = list(costs.candidates(shape, gpu))
    assert costs.choose(shape, gpu) in candidates
    for candidate in candidates:
        (check_gemv if isinstance(candidate, GemvConfig) else check_gemm)(shape, candidate)


@settings(derandomize=True, max_examples=2000, deadline=None)
@given(sizes(2**29), st.one_of(sizes(2**29), st.integers(2**31 - 9, 2**31 - 1)))
def test_a_divisor_divides_exactly(divisor, near):
    d = structs.Divisor.of(divisor)
    for n in near, near - near % divisor, max(near - near % divisor - 1, 0):
        assert n * d.multiplier >> d.shift == n // divisor


@pytest.mark.parametrize("tile", gemm_config.GEMM_TILES, ids=str)
def test_tiles_fit_an_sm_and_have_a_cost(tile):
    assert tile.shared_bytes <= 227 * 1024
    assert 128 * (tile.warpgroups + 1) * tile.registers <= 65536
    assert len(costs.WGMMA_US[str(tile)]) == len(tile.decodings) + 1


@pytest.mark.parametrize("k", [576, 2880, 4096, 14336, 28672])
@pytest.mark.parametrize("source", TokenSource)
def test_one_token_takes_the_gemv_and_many_the_gemm(k, source):
    assert isinstance(choose(1, 1, 4096, k, source=source), GemvConfig)
    assert isinstance(choose(1, 64, 4096, k, source=source), GemmConfig)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(4, 2880, 512), (16, 2112, 7168), (32, 4096, 512), (8, 8192, 4096)]
)
def test_few_tokens_are_quantized_in_the_products_own_launch(m, n, k):
    traits = {"source": TokenSource.QUANTIZE_MXFP4, "decodings": (Decoding.PERMUTED,)}
    assert isinstance(choose(1, m, n, k, **traits), GemvConfig)


def test_a_token_too_long_for_shared_memory_is_streamed_or_takes_the_gemm():
    assert choose(1, 1, 4096, 2**18, streamable_tokens=True).streams_tokens
    assert isinstance(choose(1, 1, 4096, 2**18), GemmConfig)


def test_k_is_split_only_when_tiles_are_too_few():
    assert choose(1, 64, 1024, 8192).shared_tiles > 0
    assert choose(1, 4096, 8192, 8192).cluster == 1


def test_fp8_is_chosen_where_it_is_allowed_and_pays():
    assert choose(1, 4096, 4096, 4096, decodings=(Decoding.PERMUTED, Decoding.FOLDED)).tile.fp8
    assert not choose(1, 4096, 4096, 4096, decodings=(Decoding.PERMUTED,)).tile.fp8


@pytest.mark.parametrize(("float32_out", "longest"), [(True, 3072), (False, 16384)])
@pytest.mark.parametrize("k", [2048, 4096, 14336, 28672, 2**18])
def test_the_tensor_cores_never_accumulate_too_long_a_run(float32_out, longest, k):
    chosen = choose(1, 4096, 8192, k, float32_out=float32_out)
    assert chosen.tile.run_k == 3072 or k <= longest


def test_clusters_that_do_not_fit_are_never_chosen():
    gpu = dataclasses.replace(H100, resident_blocks=dict.fromkeys(range(2, 9), 0) | {1: 132})
    assert choose(1, 64, 1024, 8192, gpu=gpu).cluster == 1
    assert choose(1, 1, 1024, 8192, gpu=gpu).split == 1
    assert not choose(1, 8192, 8192, 8192, gpu=gpu).tiling.paired
