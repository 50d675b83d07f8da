"""The choice of kernels and tiles, for an H100's capacity. No GPU is needed."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4kit.backends.common.counting import ceil_div
from fp4kit.backends.cuda.heuristics import costs, gemm_config, mma_gemm_config
from fp4kit.backends.cuda.heuristics.config import Capacity, Decoding, Shape, XSource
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
    st.sampled_from(XSource),
    st.just(tuple(Decoding)),
    st.sampled_from([None, 2304, 3200]),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)


def check_gemv(shape, gemv):
    tiles = ceil_div(shape.n * shape.projections, 16)
    # Every cluster has `max_tiles` or one fewer, and none is idle.
    assert 0 < tiles - (gemv.max_tiles - 1) * gemv.n_clusters <= gemv.n_clusters <= tiles
    assert gemv.ctas == shape.batches * ceil_div(shape.m, gemv.block_m) * gemv.n_clusters * gemv.split_k
    assert gemv.split_k * gemv.k_tiles * 256 >= shape.k
    assert (gemv.m_tiles, gemv.stages) in ((1, 2), (1, 3), (2, 2))
    assert gemv.shared_bytes <= 227 * 1024
    assert not gemv.streams_x or (shape.can_stream_x and gemv.stages == 2)


def check_gemm(shape, gemm):
    tiles = gemm.tiling.count
    k_tiles = gemm.tiling.k_tiles
    assert gemm.tiling.m_tiles <= shape.m <= gemm.tiling.m_tiles * gemm.tile.block_m
    whole = tiles - gemm.stream_k_tiles
    # No worker is idle, and none has more than two stream-K work units.
    assert gemm.stream_k_tiles <= gemm.stream_k_workers <= min(gemm.workers, gemm.stream_k_tiles * k_tiles)
    assert gemm.workers <= max(gemm.stream_k_workers, whole)
    if gemm.tiling.multicast:
        assert gemm.split_k == gemm.tile.k_slices == 1
        assert shape.plain_output
    assert (
        gemm.tiling.n_tiles * gemm.tiling.ctas_per_worker * gemm.tile.block_n >= shape.n * shape.projections
    )
    if gemm.split_k > 1:
        assert (whole, gemm.workers) == (0, tiles * gemm.split_k)
    if gemm.tile.k_slices > 1 or not shape.plain_output:
        assert (whole, gemm.workers) in ((tiles, tiles), (0, gemm.stream_k_workers))
    if gemm.tile.k_slices > 1:
        assert gemm.stream_k_workers % tiles == 0
    assert gemm.workspace_bytes <= 16 * shape.batches * shape.m * (shape.k + shape.n)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(shapes, st.sampled_from([132, 114, 78, 16]))
def test_every_candidate_can_be_launched(shape, multiprocessors):
    resident = {cluster: blocks * multiprocessors // 132 for cluster, blocks in H100.resident_blocks.items()}
    gpu = Capacity(multiprocessors, resident, 3e6)
    candidates = list(costs.candidates(shape, gpu))
    assert costs.choose(shape.bucketed(), gpu) in costs.candidates(shape.bucketed(), gpu)
    for candidate in costs.choose(shape, gpu), *candidates:
        (check_gemv if isinstance(candidate, GemvConfig) else check_gemm)(shape, candidate)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(shapes, st.sampled_from([99, 163, 227]))
def test_mma_gemm_fits_covers_k_and_keeps_its_sums_short(shape, shared_kib):
    gpu = Capacity(108, {1: 108}, 2e6, 1024 * shared_kib)
    for config in mma_gemm_config.mma_gemm_candidates(shape, gpu):
        tile, columns = config.tile, config.k_tiles * config.tile.block_k
        assert config.stages >= 2
        assert tile.shared_bytes(config.stages) <= gpu.shared_bytes
        assert (config.split_k - 1) * columns < shape.k <= config.split_k * columns
        assert columns / tile.k_slices <= (1536 if shape.float32_out else 8192)
        assert config.workspace_bytes <= min(2**28, 16 * shape.batches * shape.m * (shape.k + shape.n))
        assert costs.predicted_us(shape, config, gpu) > 0


@settings(derandomize=True, max_examples=2000, deadline=None)
@given(sizes(2**29), st.one_of(sizes(2**29), st.integers(2**31 - 9, 2**31 - 1)))
def test_a_divisor_divides_exactly(divisor, near):
    d = structs.Divisor.of(divisor)
    for n in near, near - near % divisor, max(near - near % divisor - 1, 0):
        assert n * d.multiplier >> d.shift == n // divisor


@pytest.mark.parametrize("tile", gemm_config.GEMM_TILES, ids=str)
def test_tiles_fit_an_sm_and_have_a_cost(tile):
    assert tile.shared_bytes <= 227 * 1024
    assert tile.threads * tile.registers <= 65536
    assert len(costs.WGMMA_US[str(tile)]) == len(tile.decodings) + 1


@pytest.mark.parametrize("k", [576, 2880, 4096, 14336, 28672])
@pytest.mark.parametrize("source", XSource)
def test_one_token_takes_the_gemv_and_many_the_gemm(k, source):
    assert isinstance(choose(1, 1, 4096, k, source=source), GemvConfig)
    assert isinstance(choose(1, 64, 4096, k, source=source), GemmConfig)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(4, 2880, 512), (16, 2112, 7168), (32, 4096, 512), (8, 8192, 4096)]
)
def test_few_tokens_are_quantized_in_the_matmuls_own_launch(m, n, k):
    traits = {"source": XSource.QUANTIZE_MXFP4, "decodings": (Decoding.INTERLEAVED,)}
    assert isinstance(choose(1, m, n, k, **traits), GemvConfig)


def test_a_token_too_long_for_shared_memory_is_streamed_or_takes_the_gemm():
    assert choose(1, 1, 4096, 2**18, can_stream_x=True).streams_x
    assert isinstance(choose(1, 1, 4096, 2**18), GemmConfig)


def test_k_is_split_only_when_tiles_are_too_few():
    assert choose(1, 64, 1024, 8192).stream_k_tiles > 0
    assert choose(1, 4096, 8192, 8192).split_k == 1


def test_fp8_is_chosen_where_it_is_allowed_and_pays():
    assert choose(1, 4096, 4096, 4096, decodings=(Decoding.INTERLEAVED, Decoding.TO_FP8)).tile.fp8
    assert not choose(1, 4096, 4096, 4096, decodings=(Decoding.INTERLEAVED,)).tile.fp8


@pytest.mark.parametrize(("float32_out", "longest"), [(True, 3072), (False, 16384)])
@pytest.mark.parametrize("k", [2048, 4096, 14336, 28672, 2**18])
def test_the_tensor_cores_never_accumulate_too_long_without_promotion(float32_out, longest, k):
    chosen = choose(1, 4096, 8192, k, float32_out=float32_out)
    assert chosen.tile.promote_k == 3072 or k <= longest


def test_clusters_that_do_not_fit_are_never_chosen():
    gpu = dataclasses.replace(H100, resident_blocks=dict.fromkeys(range(2, 9), 0) | {1: 132})
    assert choose(1, 64, 1024, 8192, gpu=gpu).split_k == 1
    assert choose(1, 1, 1024, 8192, gpu=gpu).split_k == 1
    assert not choose(1, 8192, 8192, 8192, gpu=gpu).tiling.multicast
