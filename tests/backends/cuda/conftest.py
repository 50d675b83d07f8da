"""Fixtures that override the cost model."""

import dataclasses

import moe_routes
import pytest
from operands import runs_hopper_kernels

from fp4kit.backends.common.counting import ceil_div
from fp4kit.backends.cuda.heuristics import costs, gemm_config, gemv_config, grouped_config
from fp4kit.backends.cuda.heuristics.config import Decoding
from fp4kit.backends.cuda.heuristics.gemm_config import GemmConfig, Tiling
from fp4kit.backends.cuda.jit import driver
from fp4kit.dispatch import plan_cache


@pytest.fixture(params=[tile for tile in gemm_config.GEMM_TILES if not tile.fp8], ids=str)
def gemm_tile(request):
    return request.param


@pytest.fixture(
    params=[tile for tile in gemm_config.GEMM_TILES if tile.may_multicast and not tile.fp8], ids=str
)
def multicast_tile(request):
    return request.param


class Force:
    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch

    def gemv(self, split_k=1, block_m=16, *, streams=False):
        """With `streams`, x is streamed if it can be. What gemv cannot take gets the first candidate."""

        def choose(shape, gpu):
            m_blocks = ceil_div(shape.m, block_m)
            gemv = gemv_config.configure_gemv(shape, gpu, m_blocks, split_k, streams and shape.can_stream_x)
            return gemv or next(costs.candidates(shape, gpu))

        self._install(choose)

    def gemm(self, tile, split_k=1, *, interleaved=False, stream_k=None, multicast=False):
        """`stream_k` is how many workers share the first two tiles, or about how many share each tile."""

        def choose(shape, gpu):
            in_order = Decoding.IN_ORDER in shape.decodings and not interleaved
            decoding = (
                Decoding.TO_FP8 if tile.fp8 else Decoding.IN_ORDER if in_order else Decoding.INTERLEAVED
            )
            assert decoding in shape.decodings
            tiling = Tiling.of(shape, tile, multicast=multicast and shape.plain_output and tile.may_multicast)
            if split_k > 1:
                return gemm_config.with_split_k(tiling, decoding, split_k)
            if stream_k is None:
                return gemm_config.data_parallel(shape, gpu, tiling, decoding)
            tiles = tiling.count
            if tile.k_slices > 1:
                return GemmConfig(tiling, decoding, tiles * stream_k, tiles, tiles * stream_k)
            if shape.plain_output and tiles > stream_k + 2:
                return GemmConfig(tiling, decoding, stream_k + 1, 2, stream_k)
            return GemmConfig(tiling, decoding, tiles + stream_k, tiles, tiles + stream_k)

        self._install(choose)

    def route(self, name):
        """Forces one of the ways in which accumulators reach an output, and returns its kernel's name."""
        sliced = gemm_config.GEMM_TILES[0]
        unsliced = next(tile for tile in gemm_config.GEMM_TILES if tile.block_n == 128)
        large = next(tile for tile in gemm_config.GEMM_TILES if tile.may_multicast)
        {
            "gemv": lambda: self.gemv(),
            "gemv-split-k": lambda: self.gemv(split_k=2, block_m=4),
            "gemv-streamed-x": lambda: self.gemv(streams=True),
            "gemm": lambda: self.gemm(unsliced),
            "gemm-split-k": lambda: self.gemm(sliced, 2, interleaved=True),
            "gemm-stream-k": lambda: self.gemm(sliced, stream_k=2),
            "gemm-multicast": lambda: self.gemm(large, multicast=True),
        }[name]()
        return name[:4]

    def grouped_tile(self, tile, *, interleaved=False):
        def choose_decoding(shape, *_):
            in_order = Decoding.IN_ORDER in shape.decodings and not interleaved
            return Decoding.IN_ORDER if in_order and not tile.fp8 else tile.decodings[-1]

        self._replace(grouped_config, "choose_decoding", choose_decoding)
        self._replace(grouped_config, "choose_tile", lambda *_: tile)
        self._replace(grouped_config, "choose", lambda *_: tile)

    def moe(self, route, *tiles, **options):
        moe_routes.force(self._monkeypatch, route, *tiles, **options)

    def multiprocessors(self, count):
        real = driver.capacity
        self._replace(driver, "capacity", lambda on: dataclasses.replace(real(on), multiprocessors=count))

    def _install(self, choose):
        self._replace(costs, "choose", choose)

    def _replace(self, module, name, replacement):
        self._monkeypatch.setattr(module, name, replacement)
        for dispatcher in plan_cache.ALL:
            self._monkeypatch.setattr(dispatcher, "_plans", {})


@pytest.fixture
def force(monkeypatch):
    if not runs_hopper_kernels():
        pytest.skip("needs the Hopper kernels")
    return Force(monkeypatch)


@pytest.fixture(
    params=[
        "gemv",
        "gemv-split-k",
        "gemv-streamed-x",
        "gemm",
        "gemm-split-k",
        "gemm-stream-k",
        "gemm-multicast",
    ]
)
def route(request, force):
    """Forces each route in turn, and gives its kernel's name. K must exceed 256."""
    return force.route(request.param)
