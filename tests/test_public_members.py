"""Whatever has no underscore is kept for ever, so each such member and flag is listed here and documented."""

import copy
import re
from pathlib import Path

import pytest
import torch
import typer.main
from blocks import MLP, Attention
from torch import nn

import fp4kit
from fp4kit import cli
from fp4kit.nn import shards
from fp4kit.nn.general_experts import FP4Stack, GeneralExperts, MixedStack, UnroutedExperts

DOCS = Path(__file__).parent.parent / "docs"
_HELD = "codes scales global_scale activation_scale"
_PROJECTION = " ".join(f"gate_{name}" for name in (*_HELD.split(), "bias"))
MEMBERS = {
    "FP4Tensor": "codes scales format global_scale scale_layout code_layout shape ndim device to",
    "Explanation": "backend kernel reason launches in_fp8",
    "GenerationReport": "loop reason replays captures kept_bytes",
    "Calibration": "data tokenizer tokens seed device fold",
    "FP4Linear": f"{_HELD} fp4_weight activations activation_rule from_linear",
    "FP4Experts": f"gate {_PROJECTION} gating swiglu_alpha swiglu_limit activations activation_rule",
    "FP4Config": "format rule include exclude activations activation_rule share_global_scales quant_method",
}
SECTIONS = {name: ("api", name) for name in MEMBERS} | {
    "Explanation": ("api", "explain"),
    "GenerationReport": ("generation", "Which loop ran"),
    "Calibration": ("calibration", "Options"),
    "FP4Config": ("models", "from_pretrained"),
}
_WRITING = "--to --shard-mb --overwrite"
_CALIBRATING = "--calibrate --text --tokens --seed --fold --no-fold --activations"
FLAGS = {
    "quantize": "--format --rule --include --exclude --share-global-scales --perplexity --windows --device "
    f"--trust-remote-code --no-share-global-scales {_WRITING} {_CALIBRATING}",
    "evaluate": "--against --text --windows --seed --activations --rank --rank-windows --json --device "
    "--trust-remote-code",
    "convert": f"--drop-unused-scales --dtype --trust-remote-code {_WRITING}",
    "inspect": "--all",
    "generate": "--max-new-tokens --temperature --seed --chat --no-chat --graph --no-graph --compile "
    "--tokenizer --dtype --activations --activation-rule --device --trust-remote-code",
}
KERNEL_FLAGS = {
    "check": "--device --backend --summary",
    "bench": "--suite --tokens --dtype --json --chart --device --backend --rivals --no-rivals --cublas "
    "--no-cublas --humming --no-humming --layer --routing",
    "chart": "",
    "compile": "--arch --dump --all",
}


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def added(thing, base):
    return public(thing) - public(base)


def section(page, title):
    text = (DOCS / f"{page}.md").read_text(encoding="utf-8")
    return re.search(rf"^#+ {title}\n(.*?)(?=^#|\Z)", text, re.DOTALL | re.MULTILINE)[1]


@pytest.fixture
def stack():
    return fp4kit.quantize(torch.randn(2, 32, 32))


def test_tensors_and_explanations(stack):
    assert public(fp4kit.GenerationReport("plain")) == set(MEMBERS["GenerationReport"].split())
    assert public(stack) == set(MEMBERS["FP4Tensor"].split())
    assert public(fp4kit.explain(torch.ones(1, 32), stack[0])) == set(MEMBERS["Explanation"].split())


def test_linear(stack):
    layer = fp4kit.FP4Linear(stack[0])
    assert added(layer, nn.Linear(1, 1)) == set(MEMBERS["FP4Linear"].split())
    assert not added(layer.weight, torch.Tensor)


def test_experts(stack):
    names = MEMBERS["FP4Experts"].split()
    expected = {re.sub("^gate", role, name) for name in names for role in ("gate", "up", "down")}
    assert added(fp4kit.FP4Experts(stack, stack, stack), nn.Module()) == expected


def test_calibration():
    assert public(fp4kit.Calibration()) == set(MEMBERS["Calibration"].split())


def test_config():
    mixin = pytest.importorskip("transformers.utils.quantization_config").QuantizationConfigMixin
    assert added(fp4kit.FP4Config(), mixin) == set(MEMBERS["FP4Config"].split())


@pytest.mark.parametrize("make", [MLP, Attention])
def test_fusion_adds_nothing(make):
    fused = fp4kit.quantize_model(copy.deepcopy(dense := make()))
    assert type(fused) is not type(dense)
    assert public(fused) == public(dense)


def test_sharding_adds_nothing():
    for kind in shards.ColumnShard, shards.GatheredShard, shards.RowShard:
        assert not added(kind, fp4kit.FP4Linear)
    assert not added(shards.ExpertShard, fp4kit.FP4Experts)


def test_other_experts(stack):
    stacks = {"up": MixedStack([nn.Linear(32, 32)] * 2), "down": FP4Stack(stack, None, None, None)}
    for kind in GeneralExperts, UnroutedExperts:
        assert added(kind(stacks, nn.Tanh()), nn.Module()) == {"stacks"}
    assert added(stacks["down"], nn.Module()) == {*_HELD.split(), "bias", "activations", "activation_rule"}
    assert not added(stacks["up"], nn.ModuleList())


@pytest.mark.parametrize("name", MEMBERS)
def test_members_are_documented(name):
    code = " ".join(re.findall(r"`+([^`]+)`+", section(*SECTIONS[name])))
    assert set(MEMBERS[name].split()) <= set(re.findall(r"\w+", code))


@pytest.mark.parametrize("command", FLAGS | KERNEL_FLAGS)
def test_flags(command):
    parameters = typer.main.get_command(cli.app).commands[command].params
    flags = {flag for own in parameters for flag in (*own.opts, *own.secondary_opts) if flag.startswith("-")}
    assert flags == set((FLAGS | KERNEL_FLAGS)[command].split())


def test_flags_are_documented():
    text = (
        section("models", "Commands")
        + section("calibration", "Options")
        + section("evaluation", "Evaluation")
    )
    documented = set(re.findall(r"--\w[\w-]*", text)) - {"--help"}
    assert documented == set(" ".join(FLAGS.values()).split())
