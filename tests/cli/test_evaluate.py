"""`fp4kit evaluate`, against float64 formulas on dense models that hold the quantized values."""

import copy
import json
import math
import re
import statistics

import folders
import pytest
import tiny
import torch
from folders import run, succeed

import fp4kit
from fp4kit.models.recipe import matches

transformers = pytest.importorskip("transformers")

from fp4kit.integrations.hf import evaluation, ranking, sampling  # noqa: E402

LENGTH = 32
TEXT = "The quick brown fox jumps over the lazy dog, and then it runs back to its den in the woods."
WINDOWS = torch.tensor(list(TEXT.encode())).split(LENGTH)
LAYER = "model.layers.1"
UNITS = "self_attn.q_proj self_attn.k_proj self_attn.v_proj", "self_attn.o_proj"
UNITS += "mlp.gate_proj mlp.up_proj", "mlp.down_proj"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return folders.dense(tmp_path_factory.mktemp("dense"), max_position_embeddings=LENGTH)


@pytest.fixture(scope="module")
def quantized(dense, tmp_path_factory):
    return quantize(dense, tmp_path_factory.mktemp("fp4"))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    file = tmp_path_factory.mktemp("text") / "text.txt"
    file.write_text(TEXT)
    return file


@pytest.fixture
def evaluate(tmp_path):
    def call(model, against, *options):
        file = tmp_path / "results.json"
        result = succeed("evaluate", model, "--against", against, "--device", "cpu", "--json", file, *options)
        return json.loads(file.read_text()), " ".join(result.output.split())

    return call


def quantize(source, folder, *options):
    succeed("quantize", source, folder, "--device", "cpu", "--rule", "nearest", *options)
    return folder


def reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)


def twin(dense, quantized, names=("*",)):
    """The dense model in float64, with the stored values of the named modules of the quantized one."""
    model, stored = reference(dense), folders.tensors(quantized)
    for key, weight in model.state_dict().items():
        if any(matches(key, name) for name in names):
            if f"{key}_packed" in stored:
                parts = stored[f"{key}_packed"], stored[f"{key}_scale"], 1 / stored[f"{key}_global_scale"]
                weight.copy_(folders.decode(*parts))
            elif f"{key}_scale" in stored:
                weight.copy_(folders.decode(stored[key], stored[f"{key}_scale"], stored[f"{key}_scale_2"]))
            else:
                weight.copy_(stored[key])
    return model


@torch.no_grad()
def expected(model, dense, windows):
    rows = []
    for window in windows:
        q, p = (own(window[None]).logits[0, :-1].double().softmax(-1) for own in (model, dense))
        picked = range(len(p)), window[1:]
        rows.append(
            [(p * (p / q).log()).sum(1), q.argmax(1) == p.argmax(1), -q[picked].log(), -p[picked].log()]
        )
    results, n = {}, len(rows)
    for name, column in zip(evaluation.Comparison._fields, zip(*rows, strict=True), strict=True):
        value = float(torch.cat(column).double().mean())
        residuals = [float((own.double() - value).sum()) * n / len(torch.cat(column)) for own in column]
        error = statistics.stdev(residuals) / math.sqrt(n)
        if "perplexity" in name:
            value, error = math.exp(value), math.exp(value) * error
        results[name] = pytest.approx({"value": value, "standard_error": error}, rel=1e-4, abs=1e-7)
    return results


def refusal(model, against, *options, status=1):
    result = run("evaluate", model, "--against", against, "--device", "cpu", *options)
    assert (result.exit_code, result.stdout) == (status, "")
    return " ".join(result.stderr.replace("│", "").split())


def test_figures(dense, quantized, text, evaluate, monkeypatch):
    monkeypatch.setattr(evaluation, "_CHUNK", 5 * 128)
    results, said = evaluate(quantized, dense, "--text", text)
    wanted = expected(twin(dense, quantized), reference(dense), WINDOWS)
    assert {name: results[name] for name in wanted} == wanted
    assert [results[name] for name in ("windows", "tokens", "seed", "ranking")] == [3, len(TEXT), None, None]
    assert "KL divergence {value:.4g} {standard_error:.2g}".format_map(results["kl"]) in said
    assert "dense perplexity {value:.2f} {standard_error:.2f}".format_map(results["dense_perplexity"]) in said


def test_sampled_text(dense, quantized, evaluate):
    results, said = evaluate(quantized, dense, "--windows", 2)
    windows = sampling.sample_tokens(reference(dense).float(), 2, LENGTH, 1)
    assert results["kl"] == expected(twin(dense, quantized), reference(dense), windows)["kl"]
    assert "The dense model sampled them" in said
    assert evaluate(quantized, dense, "--windows", 2, "--seed", 2)[0]["kl"] != results["kl"]


def test_a_model_against_itself_on_one_window(dense, text, evaluate):
    results, said = evaluate(dense, dense, "--text", text, "--windows", 1)
    assert results["kl"] == {"value": 0, "standard_error": None}
    assert (results["top1_agreement"]["value"], results["perplexity"]) == (1, results["dense_perplexity"])
    assert "one window, which gives no standard error" in said


def test_several_texts_are_all_used(dense, quantized, evaluate, tmp_path):
    for letter in "ab":
        (tmp_path / letter).write_text(letter * 4 * LENGTH)
    results, _ = evaluate(
        quantized, dense, "--text", tmp_path / "a", "--text", tmp_path / "b", "--windows", 2
    )
    windows = [torch.full((LENGTH,), ord(letter)) for letter in "ab"]
    assert results["kl"] == expected(twin(dense, quantized), reference(dense), windows)["kl"]


@pytest.mark.filterwarnings("ignore:.*no calibrated activation scale")
def test_fp8_activations_are_rounded_even_on_a_cpu(dense, quantized, text, evaluate):
    results, output = evaluate(quantized, dense, "--text", text, "--activations", "fp8")
    assert "the slower reference rounds them" in output
    exact, _ = evaluate(quantized, dense, "--text", text)
    assert results["activations"] == "fp8"
    assert 1e-3 < abs(results["kl"]["value"] / exact["kl"]["value"] - 1) < 0.5


def test_activations(dense, quantized, text, evaluate):
    results, _ = evaluate(quantized, dense, "--text", text, "--activations", "nvfp4")
    model = fp4kit.load_model(quantized, dtype=torch.float32, activations="nvfp4")
    assert results["kl"] == expected(model, reference(dense), WINDOWS)["kl"]


def test_masked_tokens():
    masked, plain = torch.tensor([[0.0, 0, -math.inf]]), torch.zeros(1, 3)
    assert evaluation.divergence(masked, masked) == 0
    assert evaluation.divergence(plain, masked) == pytest.approx(math.log(1.5))
    assert evaluation.divergence(masked, plain) == math.inf


def test_ranking(dense, quantized, text, evaluate, tmp_path):
    results, said = evaluate(quantized, dense, "--text", text, "--rank")
    units = results["ranking"].pop("units")
    assert results["ranking"] == {"windows": 2, "tokens": 2 * LENGTH, "decoder_layers": False}
    names = [[f"model.layers.{n}.{name}" for name in unit.split()] for n in (0, 1) for unit in UNITS]
    assert sorted(unit["names"] for unit in units) == sorted(names)
    assert units == sorted(units, key=lambda unit: -unit["kl"]["value"])
    for unit in units:
        assert (
            unit["kl"] == expected(twin(dense, quantized, unit["names"]), reference(dense), WINDOWS[:2])["kl"]
        )
    assert re.findall(r"model\.layers\S+", said) == [name for unit in units for name in unit["names"]]

    options = (f"--exclude={name}" for name in units[0]["names"])
    rest = evaluate(quantize(dense, tmp_path / "rest", *options), dense, "--text", text, "--rank")[0]
    assert rest["ranking"]["units"] == units[1:]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("post_attention_layernorm", ["mlp.gate_proj", "mlp.up_proj"]),
        ("mlp.up_proj", ["mlp.down_proj"]),
        ("self_attn.v_proj", ["self_attn.o_proj"]),
    ],
)
def test_folded_scales_rank_decoder_layers(before, after, dense, text, evaluate, tmp_path):
    folded = folders.copy(dense, tmp_path / "folded")
    first = folders.tensors(dense)[f"{LAYER}.{before}.weight"]
    scales = torch.linspace(0.8, 1.25, len(first))
    # Each head of v_proj serves two heads of o_proj.
    columns = scales.view(2, 1, 16).expand(2, 2, 16).flatten() if "v_proj" in before else scales
    changes = {f"{LAYER}.{name}.weight": lambda weight: (weight * columns).bfloat16() for name in after}
    changes[f"{LAYER}.{before}.weight"] = (first / scales.view(-1, *[1] * (first.dim() - 1))).bfloat16()
    folders.change(folded, changes)
    model = quantize(folded, tmp_path / "fp4")
    results, said = evaluate(model, dense, "--text", text, "--rank")
    assert results["ranking"]["decoder_layers"]
    assert re.search(f"Whole decoder layers are ranked.*{LAYER}.{before}", said)
    assert {tuple(unit["names"]): unit["kl"] for unit in results["ranking"]["units"]} == {
        (name,): expected(twin(dense, model, [name]), reference(dense), WINDOWS[:2])["kl"]
        for name in ("model.layers.0", LAYER)
    }


@pytest.mark.parametrize("rule", ["even", "floor", "ceil"])
def test_rounding_and_another_dtype_are_not_folding(rule):
    dense = tiny.build("llama")
    with torch.no_grad():
        dense.get_submodule(f"{LAYER}.self_attn.v_proj").weight[:, 0] = 7.5  # Each row has an outlier.
    model = copy.deepcopy(dense).bfloat16().float()
    fp4kit.quantize_model(model, format="mxfp4", rule=rule)
    plan = ranking.plan(model, dense)
    assert (plan.folded, len(plan.units)) == (None, 8)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "gpt2", "llama4_text"])
def test_ranking_of_other_architectures(kind):
    dense = tiny.build(kind)
    model = copy.deepcopy(dense)
    fp4kit.quantize_model(model, format="mxfp4")
    plan = ranking.plan(model, dense)
    assert plan.folded is None
    assert {path for unit in plan.units for path in unit} == tiny.fp4_paths(model)
    unit = next((unit for unit in plan.units if unit[0].endswith(".experts")), plan.units[0])
    cost = ranking.rank(model, dense, plan.units, WINDOWS[:2])[unit]
    assert cost._asdict() == expected(tiny.twin(dense, unit, "mxfp4"), dense, WINDOWS[:2])["kl"]


def test_scales_folded_inside_experts():
    dense = tiny.build("qwen3_moe")
    model = copy.deepcopy(dense)
    experts, scales = model.get_submodule(f"{LAYER}.mlp.experts"), torch.linspace(0.8, 1.25, 96)
    with torch.no_grad():
        experts.gate_up_proj[2, 96:] /= scales[:, None]
        experts.down_proj[2] *= scales
    fp4kit.quantize_model(model, format="mxfp4")
    assert ranking.plan(model, dense) == ([("model.layers.0",), (LAYER,)], f"the rows of {LAYER}.mlp.experts")


def test_differences_outside_the_layers_are_reported(dense, quantized, text, evaluate, tmp_path):
    model = folders.copy(quantized, tmp_path / "model")
    folders.change(model, {"model.norm.weight": lambda weight: 2 * weight})
    assert "are not ranked: model.norm.weight" in evaluate(model, dense, "--text", text, "--rank")[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vocab_size": 160}, "different vocabularies, of 128 and 160 tokens"),
        ({"num_hidden_layers": 1}, "ranking needs one architecture"),
        ({"intermediate_size": 64}, "ranking needs one architecture"),
        ({"kind": "bert"}, "must be a causal language model"),
    ],
)
def test_models_that_do_not_match(settings, message, quantized, tmp_path):
    assert message in refusal(quantized, folders.dense(tmp_path, **settings), "--rank")


def test_other_refusals(dense, quantized, text, tmp_path):
    assert "must be dense" in refusal(dense, quantized)
    assert "nothing to rank" in refusal(dense, dense, "--rank")
    assert "only FP4 layers" in refusal(dense, dense, "--activations", "nvfp4")
    assert "missing" in refusal(quantized, dense, "--text", tmp_path / "missing")
    assert "cannot write" in refusal("./none", "./none", "--json", tmp_path / "no" / "file", status=2)
    assert "would be lost" in refusal(quantized, dense, "--text", text, "--json", text, status=2)
    tiny.build("t5", "Seq2SeqLM").save_pretrained(tmp_path / "t5")
    assert "must be a causal language model" in refusal(tmp_path / "t5", dense)
    renumbered = folders.copy(quantized, tmp_path / "renumbered")
    folders.edit_json(renumbered / "tokenizer.json", lambda own: own["model"]["vocab"].update(a=98, b=97))
    assert "number the tokens differently" in refusal(renumbered, dense)


def test_nan_logits_leave_the_old_results(dense, text, tmp_path):
    model, file = folders.copy(dense, tmp_path / "model"), tmp_path / "results.json"
    folders.change(
        model, {"lm_head.weight": lambda weight: weight.index_fill(0, torch.tensor([9]), math.nan)}
    )
    file.write_text("old")
    assert f"{model} gives logits that are NaN" in refusal(model, dense, "--text", text, "--json", file)
    assert file.read_text() == "old"
