import pytest
import stand_in_graphs

pytest.register_assert_rewrite("generating")


@pytest.fixture(autouse=True)
def _graphs(device, monkeypatch):
    if device == "cpu":
        stand_in_graphs.install(monkeypatch)


@pytest.fixture
def small_caches(monkeypatch):
    """A short answer then outgrows its first cache, of 16 tokens."""
    from fp4kit.integrations.hf.decoding import steps

    monkeypatch.setattr(steps, "_LEAST_CAPACITY", 16)
    monkeypatch.setattr(steps, "_ROOM", 4)
