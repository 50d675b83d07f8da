"""The real vLLM, with `quantization="fp4kit"`, gives the log-probabilities of `load_model`.

On a CPU the engines run eagerly in float32, so the two must agree closely. On a GPU they run in bfloat16 and
in CUDA graphs. Compiling takes long, so only some engines do it.
"""

from typing import NamedTuple

import folders
import pytest
import served_models as models
import servers
import torch
from served_models import converted, produced, quantized, with_an_older_version, with_scales_as, without

import fp4kit

pytestmark = servers.NEEDS_VLLM

DEVICE = "cuda" if servers.ON_GPU else "cpu"
PROMPTS = [
    torch.randint(3, 128, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in (5, 41, 24)
]
TWO_RANKS = {"tensor_parallel_size": 2}
EXPERTS_APART = TWO_RANKS | {"enable_expert_parallel": True}
EAGER = {"enforce_eager": True, "compilation_config": {}}
RELOADS = {"reloads": True}
BF16_CACHE = {"kv_cache_dtype": "bfloat16", "dtype": "bfloat16"}
DIALECTS = "compressed-tensors", "modelopt", "quark"
FORMATS = "nvfp4", "mxfp4"


class Case(NamedTuple):
    write: object
    options: dict = {}  # noqa: RUF012  (vLLM's)
    job: dict = {}  # noqa: RUF012  (those of engines.py)
    only_on: str = DEVICE


def with_activations(format, **options):
    return {"additional_config": {"fp4kit": {"activations": format, **options}}}


FROM_PRODUCERS = (
    *("ct_nvfp4", "ct_mxfp4", "quark_nvfp4", "quark_mxfp4", "gpt_oss_mxfp4"),
    *("modelopt_nvfp4", "modelopt_w4a16", "modelopt_mxfp4", "modelopt_nvfp4_moe", "modelopt_mixtral"),
    *("modelopt_nvfp4_gpt_oss",),
)
EXACT = {
    **{name: Case(produced(name)) for name in FROM_PRODUCERS},
    **{f"experts {to} {f}": Case(quantized("qwen3_moe", f, to)) for to in DIALECTS for f in FORMATS},
    "gpt-oss quark": Case(converted("gpt_oss_mxfp4", "quark")),
    "converted from MLX": Case(models.converted_from_mlx, only_on="cpu"),
    "llama 4": Case(quantized("llama4_text", "nvfp4", "modelopt", num_experts_per_tok=1), EAGER),
    "shared experts": Case(quantized("qwen2_moe")),
    "a dense layer and an FP4 head": Case(
        quantized(
            "llama", "nvfp4", None, "--include=*", "--include=lm_head", "--exclude=layers.0.mlp.down_proj"
        )
    ),
    "layers listed apart": Case(models.with_layers_listed_apart, only_on="cpu"),
    "another limit": Case(quantized("gpt_oss", "mxfp4", swiglu_limit=0.5), only_on="cpu"),
    "reloaded": Case(with_an_older_version(produced("modelopt_nvfp4_moe")), job=RELOADS),
    "reloaded after dummies": Case(
        with_an_older_version(produced("modelopt_nvfp4_moe")), {"load_format": "dummy"}, RELOADS, "cpu"
    ),
    "LoRA beside experts": Case(
        produced("modelopt_nvfp4_moe"),
        {"enable_lora": True, "lora_target_modules": ["qkv_proj"], "dtype": "bfloat16"},
        only_on="cpu",
    ),
    "only hf_quant_config.json": Case(models.with_only_the_old_config, only_on="cpu"),
    "NVFP4 scales as bytes": Case(with_scales_as(produced("modelopt_nvfp4_moe"), torch.uint8), only_on="cpu"),
    "MXFP4 scales as E8M0": Case(with_scales_as(produced("ct_mxfp4"), torch.float8_e8m0fnu), only_on="cpu"),
    "bfloat16": Case(produced("modelopt_nvfp4_moe"), {"dtype": "bfloat16"}, only_on="cpu"),
    "offloaded experts": Case(produced("modelopt_nvfp4_moe"), EAGER | {"cpu_offload_gb": 1}, only_on="cuda"),
    "sleep mode": Case(produced("modelopt_nvfp4_moe"), {"enable_sleep_mode": True}, only_on="cuda"),
    "a draft layer": Case(
        models.with_a_draft_layer,
        {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}},
        only_on="cuda",
    ),
    "an activation rule": Case(
        quantized("qwen3_moe", "mxfp4"), with_activations("mxfp4", activation_rule="rceil")
    ),
    **{
        f"{name} with {format} activations": Case(produced(name), with_activations(format))
        for name, format in (
            *(("ct_nvfp4", "nvfp4"), ("quark_nvfp4", "nvfp4"), ("modelopt_nvfp4_moe", "nvfp4")),
            *(("quark_mxfp4", "mxfp4"), ("gpt_oss_mxfp4", "mxfp4")),
            *(("ct_mxfp4", "fp8"), ("modelopt_w4a16", "fp8"), ("modelopt_nvfp4_moe", "fp8")),
        )
    },
}
# Half of an inner size of 96 is not whole MXFP4 blocks, so those ranks get shares of 64 and 32.
SHARDED = {
    "dense": Case(produced("ct_nvfp4"), TWO_RANKS),
    "biases": Case(produced("modelopt_mxfp4"), TWO_RANKS),
    "reloaded padding": Case(
        with_an_older_version(quantized("gpt_oss", "mxfp4", intermediate_size=96)), TWO_RANKS, RELOADS
    ),
    "reloaded experts": Case(with_an_older_version(quantized("qwen3_moe")), EXPERTS_APART, RELOADS),
    **{
        f"{name} by {way}": Case(write, options)
        for way, options in (("tensors", TWO_RANKS), ("experts", EXPERTS_APART))
        for name, write in (
            ("nvfp4 experts", quantized("qwen3_moe")),
            ("mxfp4 experts", quantized("qwen3_moe", "mxfp4")),
            ("gpt-oss", quantized("gpt_oss", "mxfp4", intermediate_size=96)),
            ("modelopt gpt-oss", produced("modelopt_nvfp4_gpt_oss")),
        )
    },
}
SHARDED = {f"two ranks, {name}": case._replace(only_on="cpu") for name, case in SHARDED.items()}
AS_BY_DEFAULT = {"enforce_eager": False, "compilation_config": {}}
# vLLM 0.36 runs Llama on transformers' model code, and Qwen3 on its own. Their graphs differ.
COMPILED = {
    "compiled": Case(produced("quark_nvfp4"), AS_BY_DEFAULT, {"counts_swiglus": True}),
    "compiled qwen": Case(
        quantized("qwen3", "mxfp4"), AS_BY_DEFAULT | {"dtype": "bfloat16"}, {"counts_swiglus": True}
    ),
}
EXACT = {
    "compiled experts": Case(produced("modelopt_nvfp4_moe"), AS_BY_DEFAULT),
    "compiled gpt-oss": Case(produced("gpt_oss_mxfp4"), AS_BY_DEFAULT, only_on="cuda"),
} | EXACT
# With so few tokens only the forced reference rounds, and it cannot run in a CUDA graph.
IN_FP8 = {
    f"{name} in FP8": Case(write, with_activations("fp8") | options, {"backend": "reference"} | job, "cpu")
    for name, write, options, job in (
        ("experts", produced("modelopt_nvfp4_moe"), {}, {}),
        ("compiled", quantized("qwen3", "mxfp4"), AS_BY_DEFAULT, {"counts_swiglus": True}),
    )
}
BESIDE_FP8 = {
    "ct_mixed": Case(produced("ct_mixed"), BF16_CACHE, only_on="cuda"),
    "quark_mixed": Case(produced("quark_mixed"), BF16_CACHE, only_on="cuda"),
    "modelopt_mixed": Case(produced("modelopt_mixed"), {"attention_backend": "TRITON_ATTN"}, only_on="cuda"),
}
OTHERS = {
    "not asked for": Case(folders.dense, {"quantization": None}, only_on="cpu"),
    "dummy weights": Case(produced("modelopt_nvfp4_moe"), {"load_format": "dummy"}, only_on="cpu"),
}
REFUSALS = {
    "has no quantization_config": Case(folders.dense),
    "quant_method is 'torchao'": Case(produced("torchao_nvfp4")),
    "quant_method is 'auto-round'": Case(produced("auto_round_nvfp4")),
    "quant_method is 'mlx'": Case(produced("mlx_nvfp4_mixtral")),
    "'NVFP4_AWQ' is not implemented": Case(produced("modelopt_awq")),
    "activation is 'relu2_no_mul'": Case(produced("modelopt_nemotron_h")),
    "vLLM 0.26 to 0.36, and this is 0.25.1": Case(produced("ct_nvfp4"), job={"version": "0.25.1"}),
    "and this is 0.37.0rc1": Case(produced("ct_nvfp4"), job={"version": "0.37.0rc1"}),
    "qkv_proj: some of weight_scale is NaN, or missing": Case(
        without(produced("ct_nvfp4"), "1.self_attn.k_proj.weight_scale")
    ),
    "gate_up_proj: some of weight_packed is missing": Case(
        without(produced("ct_mxfp4"), "1.mlp.up_proj.weight_packed")
    ),
    "experts: weight_scale_2 is missing": Case(
        without(produced("modelopt_nvfp4_moe"), "experts.3.up_proj.weight_scale_2")
    ),
    "experts: some of weight is missing": Case(
        without(produced("modelopt_nvfp4_moe"), "experts.1.down_proj.weight")
    ),
    "down_proj: the config says that it is nvfp4": Case(models.with_a_dense_layer_undeclared),
    "gets 48 of its 96 inputs": Case(quantized("llama", "mxfp4"), TWO_RANKS),
    "need a calibrated input_scale": Case(produced("modelopt_w4a16"), with_activations("nvfp4")),
    "cannot reload the experts": Case(with_an_older_version(produced("modelopt_nvfp4_gpt_oss")), job=RELOADS),
    "experts take no LoRA": Case(produced("modelopt_nvfp4_moe"), {"enable_lora": True, "dtype": "bfloat16"}),
    "got 'fp6'": Case(produced("ct_nvfp4"), with_activations("fp6")),
    "must be None for fp8": Case(produced("ct_nvfp4"), with_activations("fp8", activation_rule="mse")),
    "got 'rceil'": Case(produced("ct_nvfp4"), with_activations("nvfp4", activation_rule="rceil")),
}
REFUSALS = {message: case._replace(only_on="cpu") for message, case in REFUSALS.items()}
CASES = COMPILED | IN_FP8 | BESIDE_FP8 | EXACT | SHARDED | OTHERS | REFUSALS


def each(cases):
    return pytest.mark.parametrize("name", [name for name, case in cases.items() if case.only_on == DEVICE])


@pytest.fixture(scope="module")
def served(request, tmp_path_factory):
    """Runs the engines of all the selected tests in one batch. Each result also has its job."""
    root = tmp_path_factory.mktemp("engines")
    tests = [item for item in request.session.items if item.module is request.module]
    names = {item.callspec.params["name"] for item in tests}
    defaults = {"dtype": "float32", "enforce_eager": True}
    if servers.ON_GPU:
        defaults = {
            "dtype": "bfloat16",
            "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
        }
        defaults["kernel_config"] = {"enable_flashinfer_autotune": False, "enable_cutedsl_warmup": False}
    jobs = {}
    for number, (name, case) in enumerate(CASES.items()):
        if name in names:
            case.write(folder := root / f"model-{number}")
            jobs[name] = {"model": folder, "prompts": PROMPTS, "options": defaults | case.options, **case.job}
    return {name: jobs[name] | result for name, result in servers.run_engines(jobs, root).items()}


def succeeded(result):
    assert "error" not in result, result["log"]
    return result


def errors(result):
    """For each position, the largest error against `load_model` in float32, and its own in bfloat16."""
    options = result["options"].get("additional_config", {}).get("fp4kit", {})

    def log_probabilities(dtype):
        model = folders.load(result["model"], dtype=dtype, **options)
        logits = [folders.logits(model, torch.tensor([tokens[:-1]]))[0] for tokens in result["tokens"]]
        return torch.cat(logits).log_softmax(-1)

    expected = log_probabilities(torch.float32)
    found = torch.cat([torch.tensor(steps) for steps in result["logprobs"]])
    return [(own - expected).abs().amax(-1) for own in (found, log_probabilities(torch.bfloat16))]


def spread(result):
    """An unrelated distribution would be several times this far away."""
    return torch.tensor(result["logprobs"][0]).std(-1).mean()


def assert_agrees(result):
    error, rounding = errors(succeeded(result))
    if result["options"]["dtype"] == "float32":
        assert error.max() < 1e-4
    else:
        # In 16 bits, a near tie in the routing sends a token to another expert now and then.
        ties = len(error) // 10 if "FP4KitMoEMethod" in result["methods"].values() else 0
        assert (error > 2 * rounding.quantile(0.9)).sum() <= ties, (error, rounding)
        assert error.max() < max(spread(result) / 2, 2 * rounding.max()), (error, rounding)
        assert error.median() < 1.5 * rounding.median()
    assert any(method.startswith("FP4Kit") for method in result["methods"].values())


@each(EXACT | SHARDED)
def test_vllm_gives_load_models_log_probabilities(name, served):
    assert_agrees(served[name])


@each({name: EXACT[name] for name in FROM_PRODUCERS})
def test_the_weights_are_held_once_and_as_stored(name, served):
    result = succeeded(served[name])
    stored = sum(
        tensor.nbytes for tensor in folders.tensors(result["model"]).values() if tensor.itemsize == 1
    )
    assert result["packed_bytes"] == stored


@each(COMPILED)
def test_the_compiler_fuses_swiglu(name, served):
    assert_agrees(served[name])
    assert served[name]["swiglus"] > 0


@each(IN_FP8)
def test_fp8_activations_reach_every_layer(name, served):
    """float32's last bits can move a value to the next FP8 code, so a few positions may differ."""
    result = succeeded(served[name])
    with fp4kit.use_backend("reference"):
        error, _ = errors(result)
    unrounded_error, _ = errors(result)
    assert error.median() < 1e-4 < 1e-3 < unrounded_error.median()
    assert (result["swiglus"] > 0) == result.get("counts_swiglus", False)


@each(BESIDE_FP8)
def test_fp8_layers_stay_with_vllm(name, served):
    """vLLM rounds their activations to FP8, and `load_model` does not."""
    result = succeeded(served[name])
    error, _ = errors(result)
    assert error.max() < spread(result) / 2
    linears = {method for layer, method in result["methods"].items() if layer.endswith("_proj")}
    assert {method.startswith("FP4Kit") for method in linears} == {False, True}


@each({"modelopt_mixed": BESIDE_FP8["modelopt_mixed"]})
def test_the_kv_caches_scales_reach_vllm(name, served):
    result = succeeded(served[name])
    stored = [float(tensor) for key, tensor in folders.tensors(result["model"]).items() if "k_scale" in key]
    assert sorted(result["kv_scales"]) == pytest.approx(sorted(stored), rel=2**-8)  # vLLM keeps bfloat16.


@each({"not asked for": OTHERS["not asked for"]})
def test_the_plugin_stays_out_of_other_models(name, served):
    result = succeeded(served[name])
    assert result["plugin_modules"] == ["fp4kit.integrations.vllm.entry"]
    assert all(method.startswith("Unquantized") for method in result["methods"].values())


@each({"dummy weights": OTHERS["dummy weights"]})
def test_dummy_weights_give_finite_results(name, served):
    assert torch.tensor(succeeded(served[name])["logprobs"][0]).isfinite().all()


@each(REFUSALS)
def test_what_cannot_be_served_fails_at_start_up_by_name(name, served):
    assert name in served[name].get("error", "it started")
