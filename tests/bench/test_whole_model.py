import dataclasses
import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fp4kit import cli
from fp4kit.bench import whole_model
from fp4kit.nn.fusion import fused_mlp as fusion

pytest.importorskip("transformers")
pytestmark = [pytest.mark.once_on_cpu, pytest.mark.heavy]

STORED = Path(__file__).parents[1] / "data" / "stored" / "0.1.0" / "bench-model.json"
TINY = whole_model.Setup(
    "Tiny", 256, 512, 2, 4, 2, 128, False, prefill=32, prompt=8, decoded=4, compiled=False
)


def bench(monkeypatch, device, *arguments, setup=TINY):
    monkeypatch.setattr(whole_model, "setup", lambda _: setup)
    command = ["bench", "--suite", "model", "--device", device, *map(str, arguments)]
    return CliRunner().invoke(cli.app, command, catch_exceptions=False)


def test_every_kind_of_weights_is_checked_and_saved(device, monkeypatch, tmp_path):
    setup = dataclasses.replace(TINY, compiled=device == "cuda")
    assert bench(monkeypatch, device, "--json", tmp_path / "model.json", setup=setup).exit_code == 0
    document, stored = (json.loads(path.read_text()) for path in (tmp_path / "model.json", STORED))
    results = document["results"]
    assert set(document) >= set(stored)
    assert set(results[0]) >= set(stored["results"][0])
    assert [own["weights"] for own in results] == ["bfloat16", "nvfp4", "mxfp4"]
    assert all(own["error"] < 0.03 for own in results)
    assert results[1]["memory_bytes"] < results[0]["memory_bytes"]


def test_wrong_logits_fail_it(device, monkeypatch):
    swiglu = fusion.swiglu
    monkeypatch.setattr(fusion, "swiglu", lambda *args, **options: -swiglu(*args, **options))
    result = bench(monkeypatch, device)
    assert result.exit_code == 1
    assert "logits were wrong" in result.output


def test_it_runs_alone(monkeypatch):
    assert bench(monkeypatch, "cpu", "--suite", "cpu").exit_code == 2
