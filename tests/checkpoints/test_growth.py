"""Work grows in step with the number of layers, experts and shards. It is counted, not timed."""

import cProfile
import gc
import shutil
from collections import Counter
from functools import partialmethod

import folders
import pytest

import fp4kit
from fp4kit.checkpoints.files import shards

transformers = pytest.importorskip("transformers")
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_experts_per_tok": 1}
# A model of each size, and the number of its shards.
MODELS = {
    "layers and shards": lambda size: (
        "llama",
        {"num_hidden_layers": size, "attention_bias": True},
        4 * size,
    ),
    "experts": lambda size: ("qwen3_moe", {"num_experts": 2 * size, "moe_intermediate_size": 32}, 1),
    "stacked experts": lambda size: ("gpt_oss", {"num_local_experts": 2 * size}, 1),
}


def work(folder, kind, settings, files, counts):
    """For each step: the calls of any function, and what `counts` has."""
    source = folders.dense(folder / "dense", kind, **SIZES | settings)
    folders.store(source, folders.tensors(source), files)
    steps = {
        "quantize": lambda: folders.succeed("quantize", source, folder / "fp4", "--device", "cpu"),
        "inspect": lambda: folders.succeed("inspect", folder / "fp4"),
        "convert": lambda: folders.succeed("convert", folder / "fp4", folder / "out", "--to", "modelopt"),
        "load_model": lambda: fp4kit.load_model(folder / "out"),
    }
    found = {}
    for name, step in steps.items():
        counts.clear()
        gc.collect()  # Otherwise, the finalizers of earlier garbage would be counted.
        with cProfile.Profile() as profile:
            step()
        found |= {(name, what): count for what, count in counts.items()}
        # pstats would count only one of the functions that share a file, a line and a name.
        found[name, "calls"] = sum(entry.callcount for entry in profile.getstats())
    shutil.rmtree(folder)
    return found


@pytest.fixture
def counts(monkeypatch):
    """The entries of headers that are parsed, the bytes that are read, and the tries of patterns."""
    counted, safe_open = Counter(), shards.safe_open

    def counting_open(*arguments):
        counted["entries"] += len((handle := safe_open(*arguments)).keys())
        return handle

    def counting_read(self, read, *arguments, **options):
        counted["bytes"] += (tensor := read(self, *arguments, **options)).nbytes
        return tensor

    def counting_adjust(model, report):
        counted["patterns"] += len(model._keys_to_ignore_on_load_missing) * len(report.missing_keys)
        return adjust(model, report)

    adjust = transformers.PreTrainedModel._adjust_missing_and_unexpected_keys
    monkeypatch.setattr(transformers.PreTrainedModel, "_adjust_missing_and_unexpected_keys", counting_adjust)
    monkeypatch.setattr(shards, "safe_open", counting_open)
    for name in "read", "read_bytes":
        monkeypatch.setattr(shards.Shards, name, partialmethod(counting_read, getattr(shards.Shards, name)))
    return counted


@pytest.mark.slow(ci=1)
@pytest.mark.parametrize("model", MODELS)
def test_ten_times_the_growth_is_ten_times_the_work(model, counts, tmp_path):
    """Differences leave out the fixed costs, behind which a square could hide. The first run imports."""
    _, least, small, large = (work(tmp_path / "run", *MODELS[model](size), counts) for size in (2, 2, 6, 42))
    for measure, base in least.items():
        assert large[measure] - base <= 11 * (small[measure] - base), measure


@pytest.mark.parametrize("flag", ["--no-share-global-scales", "--share-global-scales"])
def test_quantizing_reads_each_weight_once(flag, counts, tmp_path):
    """With shared scales, the later layers of a group are also read for their largest weight."""
    source = folders.dense(tmp_path / "dense")
    folders.succeed("quantize", source, tmp_path / "fp4", "--device", "cpu", flag)
    again = ("k_proj.weight", "v_proj.weight", "up_proj.weight") if flag == "--share-global-scales" else ()
    sizes = (own.nbytes * (1 + key.endswith(again)) for key, own in folders.tensors(source).items())
    assert counts["bytes"] == sum(sizes)
