import pytest

from fp4kit.backends.triton import config


@pytest.fixture
def force(monkeypatch):
    """Takes a Triton tile and the rest of a `Config`."""
    return lambda *chosen: monkeypatch.setattr(config, "choose", lambda *_, **__: config.Config(*chosen))
