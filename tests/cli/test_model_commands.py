"""`fp4kit quantize`, `convert`, `inspect` and `generate`."""

import math
import re

import folders
import pytest
import stand_in_graphs
import torch
from folders import DATA, run, succeed

import fp4kit

transformers = pytest.importorskip("transformers")
Q = "model.layers.0.self_attn.q_proj"
TEXT = "The quick brown fox jumps over the lazy dog.\n" * 14
MODELS = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return {kind: folders.dense(tmp_path_factory.mktemp(kind), kind, **own) for kind, own in MODELS.items()}


@pytest.fixture(scope="module")
def quantized(dense, tmp_path_factory):
    succeed("quantize", dense["llama"], out := tmp_path_factory.mktemp("quantized"), "--device", "cpu")
    return out


def reference(folder, quantized=None):
    """A dense model, with the weights that the quantized folder's bytes stand for."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    stored = folders.tensors(quantized) if quantized else {}
    for name in [key.removesuffix(".weight_packed") for key in stored if key.endswith(".weight_packed")]:
        codes, scales, divisor = (
            stored[f"{name}.weight_{key}"] for key in ("packed", "scale", "global_scale")
        )
        model.get_submodule(name).weight.data = folders.decode(codes, scales, 1 / divisor)
    return model.requires_grad_(False)


@pytest.mark.once_on_cpu
@pytest.mark.parametrize(
    ("kind", "flags", "options", "to"),
    [
        *((kind, "", {}, None) for kind in MODELS),
        (
            "llama",
            "--rule nearest --share-global-scales",
            {"rule": "nearest", "share_global_scales": True},
            "modelopt",
        ),
        ("llama", "--include lm_head --include mlp", {"include": ["lm_head", "mlp"]}, None),
        (
            "qwen3_moe",
            "--format mxfp4 --exclude layers.0",
            {"format": "mxfp4", "exclude": "layers.0"},
            "quark",
        ),
        ("gpt_oss", "--format mxfp4 --include experts", {"format": "mxfp4", "include": "experts"}, None),
    ],
)
def test_quantize_gives_the_librarys_bytes(kind, flags, options, to, dense, device, tmp_path):
    succeed(
        "quantize", dense[kind], tmp_path / "a", *flags.split(), *["--to", to] * bool(to), "--device", device
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(dense[kind], use_kernels=False).to(device)
    fp4kit.save_model(fp4kit.quantize_model(model, **options), tmp_path / "b", to=to)
    ours, wanted = folders.contents(tmp_path / "a"), folders.contents(tmp_path / "b")
    assert ours["model.safetensors"] == wanted["model.safetensors"]
    assert folders.config(tmp_path / "a") == folders.config(tmp_path / "b")
    assert ours["tokenizer.json"] == (dense[kind] / "tokenizer.json").read_bytes()


def test_errors_and_perplexity(dense, tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    source, out = dense["llama"], tmp_path / "out"
    result = succeed("quantize", source, out, "--perplexity", tmp_path / "text", "--device", "cpu")
    assert result.stderr == ""
    models, ids = (reference(source), reference(source, out)), torch.tensor([list(TEXT.encode())])
    before, after = (model.get_submodule(Q).weight for model in models)
    assert re.search(rf"{Q} +{(after - before).norm() / before.norm():.2%}", result.stdout)
    said = re.search(rf"on {len(TEXT)} tokens: (\S+) before, (\S+) after", result.stdout).groups()
    for model, own in zip(models, said, strict=True):
        loss = sum(model(part, labels=part).loss * (part.numel() - 1) for part in ids.split(512, 1))
        assert float(own) == pytest.approx(math.exp(loss / (len(TEXT) - 2)), abs=0.006)


@pytest.mark.parametrize(
    "text", [None, b"", b"a", TEXT.encode("utf-16"), TEXT.encode("utf-16-le"), b"caf\xe9s"]
)
def test_bad_text_is_refused_before_any_work(text, dense, tmp_path):
    if text is not None:
        (tmp_path / "text").write_bytes(text)
    result = run("quantize", dense["llama"], tmp_path / "out", "--perplexity", tmp_path / "text")
    assert (result.exit_code, str(tmp_path / "text") in result.stderr) == (1, True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("key", "new"),
    [
        (f"{Q}.weight", lambda weight: weight.index_fill(0, torch.tensor([1]), math.nan)),
        (f"{Q}.weight", lambda weight: weight[:-1]),
        (f"{Q}.weight", torch.flatten),
        (f"{Q}.bias", None),
    ],
)
def test_quantize_names_a_bad_tensor(key, new, dense, tmp_path):
    source = folders.copy(dense["llama"], tmp_path / "source")
    folders.change(source, {key: new})
    result = run("quantize", source, tmp_path / "out")
    assert result.exit_code == 1
    assert str(source / "model.safetensors") in result.stderr
    assert Q in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("quantize {dense} {out} --format int4", 2, "nvfp4"),
        ("quantize {dense} {out} --rule floor", 2, "mse"),
        ("quantize {dense} {out} --to gguf", 2, "quark"),
        ("quantize {dense} {out} --shard-mb 0", 2, "--shard-mb"),
        ("quantize {dense} {out} --device tpu", 2, "--device"),
        ("quantize {dense} {out} --exclude nothing", 1, "'nothing'"),
        ("quantize {dense} {out} --to gpt-oss", 1, "only the experts"),
        ("quantize {fp4} {out}", 1, "already nvfp4"),
        ("quantize {out}/absent {out}", 1, "no folder"),
        ("convert {dense} {out} --to quark", 1, "fp4kit quantize"),
        ("convert {fp4} {out}", 2, "--to"),
        ("convert {fp4}/model.safetensors {out} --to quark", 1, "folder"),
        ("inspect {fp4}/model.safetensors", 1, "folder"),
        ("generate {bare} hello", 1, "tokenizer"),
        ("generate {fp4} hello --dtype int8", 2, "bfloat16"),
        ("generate {fp4} hello --temperature nan", 2, "--temperature"),
        ("generate {fp4} é", 1, "empty"),
    ],
)
def test_refusals(line, status, said, dense, quantized, tmp_path):
    paths = {"dense": dense["llama"], "fp4": quantized, "bare": DATA / "ct_nvfp4", "out": tmp_path / "out"}
    result = run(*(word.format_map(paths) for word in line.split()))
    assert (result.exit_code, said in result.stderr) == (status, True), result.output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["quantize", "convert", "inspect", "generate"])
def test_help(command):
    assert command in succeed("--help").stdout
    assert "SOURCE" in succeed(command, "--help").stdout


def test_progress_shows_only_on_a_terminal(tmp_path, monkeypatch):
    assert succeed("convert", DATA / "ct_mxfp4", tmp_path / "a", "--to", "quark").stderr == ""
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert f"converting {Q}" in succeed("convert", DATA / "ct_nvfp4", tmp_path / "b", "--to", "quark").stderr


@pytest.mark.once_on_cpu
@pytest.mark.parametrize("options", [(), ("--compile",)])
def test_generate(dense, quantized, device, options):
    transformers.logging.enable_progress_bar()
    result = succeed(
        "generate", quantized, "Hi", "--max-new-tokens", 6, "--dtype", "float32", "--device", device, *options
    )
    ids = reference(dense["llama"], quantized).generate(torch.tensor([list(b"Hi")]), max_new_tokens=6)
    shown = (
        chr(own) if 32 <= own < 127 or own in b"\t\n" else ascii(chr(own))[1:-1]
        for own in ids[0, 2:].tolist()
    )
    assert result.stdout == "".join(shown) + "\n"
    assert re.fullmatch(rf"6 tokens on {device}.*", result.stderr.splitlines()[-1])
    assert options or result.stderr.count("\n") == 1  # The compiler has warnings of its own.


def test_generate_takes_a_rule_for_the_activations(quantized):
    command = "generate", quantized, "Hi", "--max-new-tokens", 12, "--device", "cpu"
    usual = succeed(*command, "--activations", "mxfp4").stdout
    assert succeed(*command, "--activations", "mxfp4", "--activation-rule", "ceil").stdout != usual
    assert succeed(*command, "--activations", "fp8").stdout == succeed(*command).stdout
    refused = folders.run(*command, "--activation-rule", "ceil")
    assert refused.exit_code == 2
    assert "--activation-rule" in refused.output


def test_sampling_follows_the_seed(quantized):
    options = "--max-new-tokens", 12, "--temperature", 2, "--seed"
    first, again, other = (succeed("generate", quantized, "Hi", *options, seed).stdout for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("name", folders.LOADABLE)
def test_inspect_counts_every_byte(name):
    said = succeed("inspect", DATA / name).stdout
    size = sum(tensor.nbytes for tensor in folders.tensors(DATA / name).values())
    assert re.search(rf"all +\S+ +{size / 1000:.1f} kB", said)
    assert "0 invalid, 0 suspicious" in said


@pytest.mark.parametrize(
    ("key", "new", "status", "said"),
    [
        ("weight_scale", lambda scales: scales.fill_(math.nan), 1, "1024 of its 1024 block scales are NaN"),
        ("weight_scale", lambda scales: scales.fill_(448), 0, "100% of its block scales are at E4M3's limit"),
        (
            "weight_scale",
            lambda scales: scales.fill_(2**-9),
            0,
            "100% of its block scales are zero or subnormal",
        ),
        ("weight_scale_2", torch.zeros_like, 1, "its global scale is 0"),
        ("weight_scale_2", torch.reciprocal, 0, "inverted"),
        ("input_scale", None, 0, "no activation scale"),
    ],
)
def test_inspect_finds_bad_scales(key, new, status, said, tmp_path):
    folders.change(folder := folders.copy("modelopt_nvfp4", tmp_path / "model"), {f"{Q}.{key}": new})
    result = run("inspect", folder)
    assert result.exit_code == status
    assert re.search(rf"{'Invalid' if status else 'Suspicious'}: {Q}: .*{said}", result.stdout)


@pytest.mark.once_on_cpu
def test_generate_says_which_loop_ran(quantized, device, monkeypatch):
    if device == "cpu":
        stand_in_graphs.install(monkeypatch)
    arguments = "generate", quantized, "Hi", "--max-new-tokens", 6, "--dtype", "float32", "--device", device
    replayed, plain = succeed(*arguments), succeed(*arguments, "--no-graph")
    assert replayed.stdout == plain.stdout
    assert replayed.stderr.endswith("a second, from a graph.\n")
    assert "from a graph" not in plain.stderr
    assert run(*arguments, "--no-graph", "--compile").exit_code == 2
