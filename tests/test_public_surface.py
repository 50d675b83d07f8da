import inspect
import operator
import os
import subprocess
import sys

import pytest

import fp4kit
from fp4kit import gpumode, layouts, parallel

PUBLIC = {
    fp4kit: "Calibration Explanation FP4Experts FP4Linear FP4Tensor GenerationReport dequantize explain "
    "gpumode grouped_linear last_generation layouts linear load_model moe parallel quantize quantize_model "
    "release_graphs save_model swiglu use_backend",
    parallel: "load_model shard",
    gpumode: "moe_mxfp4 mxfp4_mm nvfp4_dual_gemm nvfp4_gemm nvfp4_gemv nvfp4_group_gemm",
    layouts: "from_aiter_codes from_aiter_scales from_cublas_scales from_gguf "
    "to_aiter_codes to_aiter_scales to_cublas_scales to_gguf",
}
ACTIVATIONS = "activations=None, activation_rule=None"
PRODUCT_KEYWORDS = f"{ACTIVATIONS}, out_dtype=None, out=None, allow_fp8=False"
EXPERT_KEYWORDS = (
    "gate_bias=None, up_bias=None, down_bias=None, gating='swiglu', swiglu_alpha=None, swiglu_limit=None, "
    f"{ACTIVATIONS}"
)
RECIPE_KEYWORDS = f"rule=None, include=None, exclude=None, {ACTIVATIONS}, share_global_scales=True"
SIGNATURES = {
    "FP4Tensor": "(codes, scales, format, global_scale=None, *, scale_layout='plain', code_layout='plain')",
    "quantize": "(x, format='nvfp4', *, rule=None, global_scale=None, scale_layout='plain')",
    "use_backend": "(name)",
    "last_generation": "(model)",
    "release_graphs": "(model)",
    "dequantize": "(q, dtype=torch.float32)",
    "linear": f"(x, w, bias=None, *, {PRODUCT_KEYWORDS})",
    "swiglu": f"(x, gate, up, *, gate_bias=None, up_bias=None, {PRODUCT_KEYWORDS})",
    "explain": f"(x, w, bias=None, *, up=None, up_bias=None, {PRODUCT_KEYWORDS}, "
    "offsets=None, down=None, topk_ids=None)",
    "grouped_linear": f"(x, w, offsets, bias=None, *, {ACTIVATIONS}, out_dtype=None, out=None)",
    "moe": f"(x, gate, up, down, topk_ids, topk_weights, *, {EXPERT_KEYWORDS}, out_dtype=None, out=None)",
    "FP4Experts": f"(gate, up, down, *, {EXPERT_KEYWORDS}, activation_scales=(None, None, None))",
    "FP4Linear": f"(weight, bias=None, *, {ACTIVATIONS}, activation_scale=None)",
    "FP4Linear.from_linear": f"(linear, format='nvfp4', *, rule=None, {ACTIVATIONS})",
    "FP4Config": f"(format=None, *, {RECIPE_KEYWORDS})",
    "quantize_model": f"(model, format=None, *, {RECIPE_KEYWORDS}, calibrate=False)",
    "Calibration": "(data=None, *, tokenizer=None, tokens=None, seed=0, device=None, fold=True)",
    "load_model": f"(name_or_path, *, device=None, dtype=None, {ACTIVATIONS}, trust_remote_code=False, "
    "**options)",
    "save_model": "(model, path, *, to=None, tokenizer=None, overwrite=False, shard_bytes=5000000000)",
    "gpumode.moe_mxfp4": "(data, *, activation_rule='rceil')",
    "parallel.load_model": "(name_or_path, mesh, plan=None, **options)",
    "parallel.shard": "(model, mesh, plan=None)",
}

CPU_PROGRAM = """
import sys, torch
before = set(sys.modules)
import fp4kit
x = torch.ones(2, 32)
fp4kit.linear(x, fp4kit.quantize(x))
assert not torch.cuda.is_initialized()
loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
assert not loaded & {"cuda", "triton", "typer", "rich", "transformers"}, loaded
"""


@pytest.mark.parametrize("module", PUBLIC, ids=lambda module: module.__name__)
def test_public_names_exist_and_are_documented(module):
    assert sorted(module.__all__) == PUBLIC[module].split()
    for name in module.__all__:
        assert getattr(module, name).__doc__, name


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    parameters = inspect.signature(operator.attrgetter(name)(fp4kit)).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    assert str(bare) == SIGNATURES[name]


@pytest.mark.once_on_cpu
def test_importing_and_cpu_work_start_no_cuda(device):
    # The check has more force where there is a GPU to start, so it runs with the GPU tests too.
    command, unforced = [sys.executable, "-c", CPU_PROGRAM], os.environ | {"FP4KIT_BACKEND": ""}
    child = subprocess.run(command, env=unforced, capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stderr
