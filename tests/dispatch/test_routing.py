"""Which back end each architecture gives a call, and how users override that. Nothing runs."""

import os
import re
import subprocess
import sys
import threading

import pytest
import simulator
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from operands import BF16, FP16, FP32, SCALE_LAYOUTS, each, random_list

from fp4kit import FP4Tensor, explain, linear, use_backend
from fp4kit.backends import aot
from fp4kit.backends.common.counting import ceil_div
from fp4kit.backends.triton import config
from fp4kit.backends.triton.config import Shape
from fp4kit.core import swizzles
from fp4kit.core.formats import FORMATS
from fp4kit.core.problems import Dequantization, Quantization
from fp4kit.dispatch import plan_cache, selftest, selftest_inputs
from fp4kit.runtime.device import ARCHITECTURES, BLACKWELL, SM_100_FAMILY, GpuFacts

pytest.importorskip("triton")

OTHER_CHIPS = [name for name in ARCHITECTURES if name != "sm_90"]


def plan_for(monkeypatch, architecture, trials=None):
    """Self-tests pass unrun, and are added to `trials`."""
    simulator.pretend(monkeypatch, GpuFacts.typical(architecture))
    monkeypatch.setattr(
        selftest, "require_pass", lambda *test: ([] if trials is None else trials).append(test)
    )


def blank(kind, *shape, scale_layout="plain", code_layout="plain"):
    if not isinstance(kind, str):
        return torch.empty(shape, dtype=kind)
    codes = torch.empty(*shape[:-1], shape[-1] // 2, dtype=torch.uint8)
    scales = torch.empty(swizzles.scales_shape(shape, FORMATS[kind].block, scale_layout), dtype=torch.uint8)
    return FP4Tensor(codes, scales, kind, scale_layout=scale_layout, code_layout=code_layout)


def choice(kind, m, format, layout="plain", **options):
    x, w = blank(kind, m, 4096, scale_layout=layout), blank(format, 4096, 4096, scale_layout=layout)
    explanation = explain(x, w, **options)
    return f"{explanation.backend} {explanation.kernel}"


@each("architecture", ARCHITECTURES)
@each("dtype", [BF16, FP16])
def test_weight_only_has_a_kernel_at_every_m(monkeypatch, architecture, format, dtype):
    plan_for(monkeypatch, architecture)
    few = "triton decoding_gemm" if "gfx" in architecture else "cuda gemv"
    many = few if "gfx" in architecture else "cuda gemm" if architecture == "sm_90" else "cuda mma_gemm"
    assert [choice(dtype, m, format) for m in (1, 4, 33, 504)] == [few, few, many, many]
    in_panels = ("gfx" in architecture or architecture in SM_100_FAMILY) and (format, dtype) != (
        "mxfp4",
        FP16,
    )
    for m in 505, 4097:
        assert choice(dtype, m, format) == ("triton panel_gemm" if in_panels else many)


@each("architecture", ["sm_80", "sm_89"])
@each("k out_dtype kernel", [(28672, BF16, "mma_gemm"), (4096, FP32, "mma_gemm"), (8192, FP32, "panel_gemm")])
def test_a_large_prefill_never_splits_k(monkeypatch, architecture, k, out_dtype, kernel):
    """The partial sums would take gigabytes."""
    plan_for(monkeypatch, architecture)
    explanation = explain(blank(BF16, 8192, k), blank("nvfp4", 8192, k), out_dtype=out_dtype)
    assert explanation.kernel == kernel
    assert "reduce" not in " ".join(explanation.launches)


@each("architecture", ["sm_80", "sm_89"])
def test_triton_takes_the_tokens_and_weights_that_mma_gemm_cannot(monkeypatch, architecture):
    plan_for(monkeypatch, architecture)
    assert choice(BF16, 128, "nvfp4", "cublas") == "cuda mma_gemm"
    assert choice(BF16, 128, "mxfp4", "aiter") == "triton decoding_gemm"
    assert choice(BF16, 128, "mxfp4", activations="mxfp4") == "triton decoding_gemm"
    strided = explain(blank(BF16, 256, 128).T, blank("nvfp4", 64, 256))
    assert (strided.kernel, "copy" in strided.launches[0]) == ("mma_gemm", True)


@each(
    "m n projections", [(1024, 4096, 1), (1024, 4104, 1), (8192, 131072, 1), (1500, 14336, 2), (1024, 8, 2)]
)
def test_panels_are_even_and_do_not_grow_with_the_weights(m, n, projections):
    gpu, shape = GpuFacts.typical("sm_90"), Shape(1, m, n, 4096, projections)
    chosen = config.choose_for_panels(shape, gpu)
    rows = chosen.panel_n(shape) * projections
    assert rows % chosen.tile.block_n == 0
    assert min(n * projections, 2048) <= rows <= 4096


@each("architecture longest", [("sm_80", 8192), ("sm_89", 8192), ("sm_90", 16384), ("sm_100", 16384)])
def test_a_panel_skips_promotion_only_as_far_as_the_chip_is_accurate(architecture, longest):
    def is_unpromoted(k, float32_out=False):
        shape = Shape(1, 8192, 8192, k, float32_out=float32_out)
        return (
            config.choose_for_panels(shape, GpuFacts.typical(architecture)).tile.max_unpromoted_k is not None
        )

    assert is_unpromoted(longest)
    assert not is_unpromoted(longest + 64)
    assert not is_unpromoted(4096, float32_out=True)


def test_a_panels_tiles_are_narrow_enough_to_fill_the_gpu():
    gpu = GpuFacts.typical("sm_90")
    block_n = [config.choose_for_panels(Shape(1, m, 28672, 4096), gpu).tile.block_n for m in (512, 4096)]
    assert block_n == [128, 256]


@each("architecture", BLACKWELL)
def test_blackwell_multiplies_fp4_on_its_tensor_cores(monkeypatch, architecture, format):
    plan_for(monkeypatch, architecture)
    native = "triton-fp4 blackwell_gemm"
    assert [choice(format, m, format) for m in (1, 16, 17, 4096)] == ["cuda gemv"] * 2 + [native] * 2
    assert choice(BF16, 128, format, activations=format) == native
    assert choice(format, 4096, format, "cublas", out_dtype=FP16, bias=torch.ones(4096)) == native
    x, w = blank(format, 3, 256, 1024), blank(format, 3, 512, 1024)
    assert explain(x, w).kernel == explain(x, w, up=w).kernel == "blackwell_gemm"


@each("architecture", ["sm_100", "sm_103"])
@each("n k", [(7168, 16384), (4096, 7168), (7168, 2048)])
def test_128_tokens_keep_most_of_148_sms_busy(architecture, n, k):
    gpu, shape = GpuFacts.typical(architecture), Shape(1, 128, n, k)
    programs = config.choose(config.native_tiles(gpu), shape, gpu).programs(shape)
    assert programs / (148 * ceil_div(programs, 148)) >= 0.75


@each("n backend", [(64, "triton"), (1024, "triton-fp4")])
def test_tma_never_gets_a_small_tensor_that_is_not_dense(monkeypatch, n, backend):
    plan_for(monkeypatch, "sm_100")
    x, both = blank("nvfp4", 64, 256), blank("nvfp4", 2 * n, 256)
    assert explain(x, both[0::2], up=both[1::2]).backend == backend
    assert "copy" in explain(x[::2], both).launches[0]


def test_without_cuda_bindings_triton_takes_over(monkeypatch):
    plan_for(monkeypatch, "sm_89")
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert choice(BF16, 1, "nvfp4") == "triton decoding_gemm"


@each("code_layout", ["plain", "aiter"])
def test_gfx950_quantizes_few_tokens_in_the_product_and_reads_aiters_layouts(monkeypatch, code_layout):
    plan_for(monkeypatch, "gfx950")
    w = blank("mxfp4", 2880, 512, scale_layout="aiter", code_layout=code_layout)
    few, many = (explain(blank(BF16, m, 512), w, activations="mxfp4").launches for m in (32, 33))
    assert re.match(r"mfma_gemm\(KIND=BFLOAT16, GATED=0, GROUPED=0, AITER_SCALES=1", few[0])
    assert many[0].startswith("quantize(")
    assert re.match(r"mfma_gemm\(KIND=MXFP4, GATED=0, GROUPED=0, AITER_SCALES=1", many[1])


@each(
    "architecture fp4", [("gfx950", "nvfp4"), ("gfx942", "mxfp4"), ("gfx1100", "mxfp4"), ("sm_89", "nvfp4")]
)
def test_fp4_tokens_are_decoded_without_fp4_tensor_cores(monkeypatch, architecture, fp4):
    plan_for(monkeypatch, architecture)
    assert choice(fp4, 128, fp4) == "triton decoding_gemm"


def test_an_old_gpu_gets_the_reference_and_a_reason(monkeypatch):
    plan_for(monkeypatch, "sm_75")
    explanation = explain(blank(BF16, 1, 64), blank("nvfp4", 16, 64))
    assert explanation.backend == "reference"
    assert "sm_75 has no bfloat16 tensor cores" in explanation.reason


def test_without_triton_many_fp4_tokens_get_the_reference_and_the_reason(monkeypatch):
    plan_for(monkeypatch, "sm_80")
    monkeypatch.setitem(sys.modules, "triton", None)
    assert choice(BF16, 1, "nvfp4") == "cuda gemv"
    assert choice(BF16, 64, "nvfp4") == "cuda mma_gemm"
    explanation = explain(blank("nvfp4", 64, 64), blank("nvfp4", 16, 64))
    assert explanation.backend == "reference"
    assert "Triton is not installed" in explanation.reason


@each("architecture", ARCHITECTURES)
def test_float32_tokens_get_tensor_cores(monkeypatch, architecture, format):
    plan_for(monkeypatch, architecture)
    for m in 1, 512:
        explanation = explain(blank(FP32, m, 4096), blank(format, 4096, 4096))
        assert explanation.kernel == "decoding_gemm"
        assert "ALIGNED_CODES=1" in explanation.launches[0]


def test_without_triton_hopper_takes_float32_tokens_itself(monkeypatch):
    plan_for(monkeypatch, "sm_90")
    monkeypatch.setitem(sys.modules, "triton", None)
    assert choice(FP32, 1, "nvfp4") == "cuda generic"


@each(
    "architecture m kernel",
    [
        ("sm_90", 1, "gemv"),
        ("sm_90", 512, "gemm"),
        ("sm_80", 1, "gemv"),
        ("sm_80", 512, "mma_gemm"),
        ("sm_100", 512, "mma_gemm"),
    ],
)
def test_an_odd_number_of_blocks_stays_on_the_fast_kernels(monkeypatch, architecture, m, kernel):
    trials = []
    plan_for(monkeypatch, architecture, trials)
    assert explain(blank(BF16, m, 4304), blank("nvfp4", 1152, 4304)).kernel == kernel
    assert [self_test.sizes.k % 32 for _, _, self_test in trials] == [16] * (architecture != "sm_90")


@st.composite
def products(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    format, batch, m = (
        one_of(*FORMATS),
        one_of((), (), (3,)),
        one_of(1, 2, 8, 9, 16, 17, 32, 33, 100, 128, 300, 700),
    )
    n, k = one_of(16, 48, 1008, 4096, 28672), one_of(32, 96, 576, 2880, 4096, 14336)
    stored = {
        "scale_layout": one_of("plain", *SCALE_LAYOUTS),
        "code_layout": one_of("plain", "plain", "aiter"),
    }
    kind, w = one_of(BF16, FP16, FP32, *FORMATS), blank(format, *batch, n, k, **stored)
    x = blank(
        kind, *batch, m, k, **{name: one_of("plain", value) for name, value in stored.items() if m % 16 == 0}
    )
    activations = None if isinstance(kind, str) else one_of(None, *FORMATS)
    return x, w, {"up": one_of(None, w), "activations": activations, "out_dtype": one_of(None, FP32)}


@st.composite
def experts(draw):
    """A grouped product or a whole layer."""

    def one_of(*values):
        return draw(st.sampled_from(values))

    format, count, m = one_of(*FORMATS), one_of(1, 8), one_of(1, 2, 16, 33, 300, 2000)
    inner, k, kind = one_of(32, 96, 768), one_of(32, 576, 2048), one_of(BF16, FP16, FP32, format)
    stored = {"scale_layout": one_of(*SCALE_LAYOUTS), "code_layout": one_of("plain", "plain", "aiter")}
    w, down = blank(format, count, inner, k, **stored), blank(format, count, k, inner, **stored)
    grouped = {"offsets": blank(torch.int32, count)}
    layer = {"up": w, "down": down, "topk_ids": blank(one_of(torch.int32, torch.int64), m, one_of(1, 4))}
    activations = None if isinstance(kind, str) else one_of(None, format)
    return blank(kind, m, k), w, {"activations": activations} | one_of(grouped, layer)


@pytest.mark.slow(quick=6)
@each("architecture", OTHER_CHIPS)
@pytest.mark.parametrize(("calls", "examples"), [(products, 100), (experts, 40)], ids=["dense", "experts"])
def test_plans_use_only_listed_kernels_and_each_has_a_trial_of_the_same_ones(
    monkeypatch, architecture, calls, examples
):
    trials = []
    plan_for(monkeypatch, architecture, trials)
    listed = set(map(str, aot.kernels(GpuFacts.typical(architecture))))

    @settings(derandomize=True, max_examples=examples, deadline=None, database=None)
    @given(calls())
    def check(call):
        x, w, options = call
        trials.clear()
        for dispatcher in plan_cache.ALL:
            dispatcher._plans.clear()
        assert_listed_and_tried(explain(x, w, **options), listed, trials)

    check()


def assert_listed_and_tried(explanation, listed, trials):
    def kernels(explanation):
        return {match[0] for launch in explanation.launches if (match := re.search(r"\w+[(<].*[)>]", launch))}

    assert explanation.backend != "reference"
    assert "PyTorch ops" not in str(explanation)
    assert kernels(explanation) <= listed
    small = (
        self_test.plan(selftest_inputs.like(problem, self_test.sizes, 0)) for problem, _, self_test in trials
    )
    assert kernels(explanation) <= set().union(*(kernels(plan.explanation) for plan in small))


def list_explanation(sizes):
    return plan_cache.linear_list.plan(random_list(sizes, "cpu")).explanation


@each("architecture", ARCHITECTURES)
@each("count", [2, 9])
def test_a_list_of_products_takes_one_gemm(monkeypatch, architecture, count):
    trials = []
    plan_for(monkeypatch, architecture, trials)
    explanation = list_explanation([(8 + at, 64, 256) for at in range(count)])
    portable = "grouped_gemm" if architecture == "sm_90" else "listed_decoding_gemm"
    assert explanation.kernel == ("listed_gemm" if architecture in BLACKWELL else portable)
    assert len(explanation.launches) == 2
    if architecture != "sm_90":
        listed = set(map(str, aot.kernels(GpuFacts.typical(architecture))))
        assert_listed_and_tried(explanation, listed, trials)


@each("architecture", ["sm_90", "sm_100"])
def test_a_list_with_an_odd_product_goes_one_at_a_time(monkeypatch, architecture):
    plan_for(monkeypatch, architecture)
    explanation = list_explanation([(8, 64, 256), (8, 33, 256)])
    assert (explanation.backend, explanation.reason) == ("cuda", "one matmul at a time")


@each("architecture", [*BLACKWELL, "gfx950"])
@each("m", [1, 256])
def test_experts_multiply_fp4_on_fp4_tensor_cores(monkeypatch, architecture, m):
    plan_for(monkeypatch, architecture)
    w, ids = blank("mxfp4", 8, 2880, 2880), blank(torch.int64, m, 4)
    explanation = explain(blank(BF16, m, 2880), w, up=w, down=w, topk_ids=ids, activations="mxfp4")
    native = "mfma_gemm" if architecture == "gfx950" else "blackwell_gemm"
    assert re.findall(r"\w+_gemm", " ".join(explanation.launches)) == [native] * 2


def test_a_forced_back_end_gets_every_step_of_a_layer(monkeypatch):
    plan_for(monkeypatch, "sm_90")
    w, ids = blank("mxfp4", 8, 256, 256), blank(torch.int64, 1, 2)
    assert explain(blank(BF16, 1, 256), w, up=w, down=w, topk_ids=ids).kernel == "slot_gemv"
    with use_backend("triton"):
        launches = explain(blank(BF16, 1, 256), w, up=w, down=w, topk_ids=ids).launches
    assert re.findall(r"(\w+)\(", " ".join(launches)) == [
        "rank_slots",
        "moe_permute",
        *["decoding_gemm"] * 2,
        "moe_unpermute",
    ]


@each("architecture", ARCHITECTURES)
def test_conversions(monkeypatch, architecture, format):
    trials = []
    plan_for(monkeypatch, architecture, trials)
    plans = (
        plan_cache.quantize.plan(Quantization(blank(BF16, 8, 64), format, None, None, "aiter")),
        plan_cache.dequantize.plan(Dequantization(blank(format, 8, 64), FP32)),
    )
    for plan in plans:
        assert plan.explanation.backend == ("triton" if "gfx" in architecture else "cuda")
    assert len(plans[0].explanation.launches) == 1 + (format == "nvfp4")
    assert len(trials) == (0 if architecture == "sm_90" else 2)


def test_a_forced_back_end_holds_in_its_block_and_thread_only(monkeypatch):
    plan_for(monkeypatch, "sm_90")
    seen = [choice(BF16, 1, "nvfp4")]
    with use_backend("triton"):
        seen.append(choice(BF16, 1, "nvfp4"))
        with use_backend("reference"):
            seen.append(choice(BF16, 1, "nvfp4"))
        with use_backend(None):
            seen.append(choice(BF16, 1, "nvfp4"))
        thread = threading.Thread(target=lambda: seen.append(choice(BF16, 1, "nvfp4")))
        thread.start()
        thread.join()
    seen.append(choice(BF16, 1, "nvfp4"))
    assert [name.split()[0] for name in seen] == ["cuda", "triton", "reference", "cuda", "cuda", "cuda"]


@each("compiled", [False, True])
def test_a_warm_call_notices_a_forced_back_end(compiled):
    x, w = torch.ones(1, 64), blank("nvfp4", 16, 64)
    op = torch.compile(linear, backend="aot_eager", fullgraph=True) if compiled else linear
    op(x, w)
    with use_backend("triton"), pytest.raises(ValueError, match=r"'triton' is forced, but .* the cpu device"):
        op(x, w)


def test_what_a_forced_back_end_cannot_take_goes_on_with_the_reason(monkeypatch):
    plan_for(monkeypatch, "sm_100")
    with use_backend("triton-fp4"):
        assert choice("nvfp4", 1, "nvfp4") == "triton-fp4 blackwell_gemm"
        explanation = explain(blank(BF16, 1, 64), blank("nvfp4", 16, 64))
    assert explanation.backend == "cuda"
    assert "not triton-fp4: FP4 tensor cores need tokens in the weights' format" in explanation.reason


@each("architecture name", [("sm_90", "triton-fp4"), ("sm_90", "cublas"), ("gfx950", "cuda")])
def test_forcing_a_back_end_that_the_gpu_lacks_is_an_error(monkeypatch, architecture, name):
    plan_for(monkeypatch, architecture)
    with use_backend(name), pytest.raises(ValueError, match=f"'{name}' is forced, but .*{architecture}"):
        choice(BF16, 1, "nvfp4")


def test_an_unknown_name_is_an_error():
    with pytest.raises(ValueError, match=r"name must be .*'triton'.*got 'Triton'"), use_backend("Triton"):
        pass


@pytest.mark.slow(ci=2)
@each(
    "value said",
    [
        ("reference", "it is forced"),
        ("", "cpu gemv"),
        ("cpu", "cpu gemv"),
        ("cuda", "ValueError: the back end 'cuda' is forced"),
        ("fast", "ValueError: FP4KIT_BACKEND must be"),
    ],
)
def test_the_environment_variable(value, said):
    script = "import fp4kit, torch; x = torch.ones(1, 16); print(fp4kit.explain(x, fp4kit.quantize(x)))"
    environment = os.environ | {"FP4KIT_BACKEND": value}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert said in result.stdout + result.stderr
