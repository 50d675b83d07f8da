import pytest

from fp4kit.backends.triton import config


@pytest.fixture
def force(monkeypatch):
    """Gives a function that makes the planners choose a `Config` of its arguments."""
    return lambda *chosen: monkeypatch.setattr(config, "choose", lambda *_, **__: config.Config(*chosen))
