import pytest
import stand_in_graphs

pytest.register_assert_rewrite("generating")


def _trust(module, monkeypatch):
    from fp4kit.integrations.hf.decoding import trust

    monkeypatch.setattr(trust, "_TRUSTED", trust._TRUSTED | {module.__name__.partition(".")[0]})


@pytest.fixture(autouse=True)
def _graphs(device, monkeypatch):
    if device == "cpu":
        stand_in_graphs.install(monkeypatch)
        _trust(stand_in_graphs, monkeypatch)  # It replaces a function that a step can call.


@pytest.fixture
def trusted(request, monkeypatch):
    """The test's own code then stands for that of a library, and may become part of a graph."""
    _trust(request.module, monkeypatch)


@pytest.fixture
def small_caches(monkeypatch):
    """A short answer then outgrows its first cache, of 16 tokens."""
    from fp4kit.integrations.hf.decoding import steps

    monkeypatch.setattr(steps, "_LEAST_CAPACITY", 16)
    monkeypatch.setattr(steps, "_ROOM", 4)
