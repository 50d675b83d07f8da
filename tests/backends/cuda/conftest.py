"""Fixtures that override the cost model."""

import dataclasses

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


@pytest.fixture(params=[tile for tile in gemm_config.GEMM_TILES if tile.pairs and not tile.fp8], ids=str)
def paired_tile(request):
    return request.param


class Force:
    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch

    def gemv(self, split=1, most_tokens=16, *, streams=False):
        """It `streams` the tokens if it can. Products that it cannot take go to the first candidate."""

        def choose(shape, gpu):
            groups = ceil_div(shape.tokens, most_tokens)
            gemv = gemv_config.configure_gemv(shape, gpu, groups, split, streams and shape.streamable_tokens)
            return gemv or next(costs.candidates(shape, gpu))

        self._install(choose)

    def gemm(self, tile, cluster=1, *, permuted=False, sharing=None, paired=False):
        """`sharing` is how many blocks share the first two tiles, or about as many for each tile."""

        def choose(shape, gpu):
            in_order = Decoding.IN_ORDER in shape.decodings and not permuted
            decoding = Decoding.FOLDED if tile.fp8 else Decoding.IN_ORDER if in_order else Decoding.PERMUTED
            assert decoding in shape.decodings
            tiling = Tiling.of(shape, tile, paired=paired and shape.plain_output)
            if cluster > 1:
                return gemm_config.in_clusters(tiling, decoding, cluster)
            if sharing is None:
                return gemm_config.whole_tiles(shape, gpu, tiling, decoding)
            tiles = tiling.count
            if tile.k_groups > 1:
                return GemmConfig(tiling, decoding, tiles * sharing, tiles, tiles * sharing)
            if shape.plain_output and tiles > sharing + 2:
                return GemmConfig(tiling, decoding, sharing + 1, 2, sharing)
            return GemmConfig(tiling, decoding, tiles + sharing, tiles, tiles + sharing)

        self._install(choose)

    def route(self, name):
        """Each way in which sums reach an output."""
        short, tall = (
            gemm_config.GEMM_TILES[0],
            next(tile for tile in gemm_config.GEMM_TILES if tile.lines == 128),
        )
        pairing = next(tile for tile in gemm_config.GEMM_TILES if tile.pairs)
        {
            "gemv": lambda: self.gemv(),
            "gemv-split": lambda: self.gemv(split=2, most_tokens=4),
            "gemv-stream": lambda: self.gemv(streams=True),
            "gemm": lambda: self.gemm(tall),
            "gemm-cluster": lambda: self.gemm(short, 2, permuted=True),
            "gemm-sum": lambda: self.gemm(short, sharing=2),
            "gemm-paired": lambda: self.gemm(pairing, paired=True),
        }[name]()
        return name[:4]

    def grouped_tile(self, tile, *, permuted=False):
        def choose_decoding(shape, *_):
            in_order = Decoding.IN_ORDER in shape.decodings and not permuted
            return Decoding.IN_ORDER if in_order else Decoding.PERMUTED

        self._replace(grouped_config, "choose_decoding", choose_decoding)
        self._replace(grouped_config, "choose", lambda *_: tile)

    def slot_gemv(self, wanted, split=1):
        def choose(shape, gpu):
            return gemv_config.configure_gemv(shape, gpu, 1, split, False)

        self._replace(grouped_config, "suits_slot_gemv", lambda *_: wanted)
        self._replace(grouped_config, "choose_for_slots", choose)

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
    params=["gemv", "gemv-split", "gemv-stream", "gemm", "gemm-cluster", "gemm-sum", "gemm-paired"]
)
def route(request, force):
    """Forces each in turn, and is its kernel's name. K must exceed 256."""
    return force.route(request.param)
