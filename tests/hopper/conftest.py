"""Fixtures that override the cost model."""

import pytest
import torch

from fp4kit import dispatch
from fp4kit.backends import cuda
from fp4kit.backends.cuda import config


@pytest.fixture(params=config.GEMM_TILES, ids=lambda tile: f"{tile.tokens}x{tile.lines}")
def gemm_tile(request):
    return request.param


@pytest.fixture
def force(monkeypatch):
    if obstacle := cuda.device_obstacle(torch.device("cuda", 0)):
        pytest.skip(obstacle)

    def force(tile, split=1):
        def choose(shape, source, slot_bytes, gpu):
            if isinstance(tile, config.GemmTile):
                return config.GemmConfig(tile, split)
            return config.configure_gemv(shape, slot_bytes, gpu)

        monkeypatch.setattr(config, "choose", choose)
        if isinstance(tile, config.GemmTile):
            monkeypatch.setattr(config, "choose_gemm", lambda shape, gpu: config.GemmConfig(tile, split))
        monkeypatch.setattr(dispatch.products, "_plans", {})

    return force
