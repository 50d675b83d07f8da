"""A kernel that we could not run is tried once, and a bad one gives way. Triton's interpreter runs them."""

import warnings

import pytest
import simulator
import torch
from operands import (
    BF16,
    FP16,
    FP32,
    assert_equal,
    assert_linear_contract,
    assert_moe_contract,
    each,
    offsets_of,
    random_experts,
    random_floats,
    random_fp4,
    random_list,
    random_routing,
    random_tokens,
)
from torch._subclasses import FakeTensorMode
from typer.testing import CliRunner

from fp4kit import cli, dequantize, explain, linear, moe, quantize, reference
from fp4kit.backends.triton import gemm, launch
from fp4kit.bench import check_cases
from fp4kit.core.plans import Sizes
from fp4kit.dispatch import plan_cache, selftest


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that ran on a simulated MI355X."""
    simulator.simulate(monkeypatch, "gfx950", self_test=True)
    names, run = [], launch.Launch.__call__

    def record(self, *arguments, **options):
        names.append(self.kernel.name)
        run(self, *arguments, **options)

    monkeypatch.setattr(launch.Launch, "__call__", record)
    return names


def operands(m=3):
    return random_fp4("mxfp4", (m, 256), "cpu"), random_fp4("mxfp4", (16, 256), "cpu")


def break_function(monkeypatch, module, name, change):
    """Spoils what a kernel's helper returns."""
    module = pytest.importorskip(f"fp4kit.backends.triton.kernels.{module}")
    helper = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: change(helper(*arguments)))


def test_a_good_kernel_is_tried_once_and_silently(launched):
    with warnings.catch_warnings(action="error"):
        for m in (3, 3, 4):
            x, w = operands(m)
            assert_linear_contract(linear(x, w), x, w)
    assert launched == ["mfma_gemm"] * 4


def test_it_is_tried_again_for_what_takes_another_branch(launched):
    linear(*operands())
    linear(*operands(), out_dtype=FP16)
    assert launched == ["mfma_gemm"] * 4


def test_float32_swiglu_passes_where_biases_outweigh_the_sums(launched):
    x, w, bias = random_floats((3, 64), FP32, "cpu"), random_fp4("nvfp4", (16, 64), "cpu"), torch.ones(16)
    assert explain(x, w, bias, up=w, up_bias=bias).backend == "triton"


def test_it_leaves_the_random_generator_and_ignores_the_default_dtype(launched):
    x, w = operands()
    state = torch.get_rng_state()
    torch.set_default_dtype(torch.float16)
    try:
        assert explain(x, w).backend == "triton-fp4"
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(state, torch.get_rng_state())


def layer():
    return (
        random_floats((2, 256), BF16, "cpu"),
        *random_experts("mxfp4", "cpu", k=256),
        *random_routing((2,), "cpu"),
    )


@pytest.mark.slow
def test_a_layers_kernels_pass(launched):
    arguments = layer()
    assert_moe_contract(moe(*arguments, activations="mxfp4"), *arguments, activations="mxfp4")
    assert launched[-6:] == [
        "quantize",
        "rank_slots",
        "moe_permute",
        "mfma_gemm",
        "mfma_gemm",
        "moe_unpermute",
    ]


@pytest.mark.slow(ci=1)
@pytest.mark.parametrize(
    ("kernel", "module", "helper", "change"),
    [
        ("moe_permute", "moe_permute", "_count_before", lambda count: count * 0),
        ("moe_unpermute", "moe_permute", "load_floats", lambda weight: weight * 0 + 1),
        ("decoding_gemm", "scheduler", "max_m_tiles", lambda tiles: tiles - 3),
    ],
    ids=["moe_permute", "moe_unpermute", "decoding_gemm"],
)
@pytest.mark.usefixtures("poisoned_allocations")
def test_a_broken_step_of_a_layer_gives_way(launched, monkeypatch, kernel, module, helper, change):
    break_function(monkeypatch, module, helper, change)
    arguments = layer()
    with pytest.warns(RuntimeWarning, match=f"{kernel} kernel failed"):
        result = moe(*arguments)
    assert_moe_contract(result, *arguments)


def test_repairing_negative_scales_does_not_hide_a_broken_grouped_kernel(monkeypatch):
    simulator.simulate(monkeypatch, "sm_100", self_test=True)
    break_function(monkeypatch, "blackwell_gemm", "clamped_range", lambda rows: rows - (rows == 70))
    x, w = random_fp4("nvfp4", (40, 64), "cpu"), random_fp4("nvfp4", (2, 16, 64), "cpu")
    monkeypatch.setattr(gemm.Choice, "self_test_sizes", lambda *_, **__: Sizes(20, 144, 192))
    with pytest.warns(RuntimeWarning, match="blackwell_gemm kernel failed"):
        assert explain(x, w, offsets=offsets_of((1, 39), "cpu")).backend == "triton"


@pytest.mark.slow
def test_a_list_whose_kernel_misses_products_goes_one_at_a_time(launched, monkeypatch):
    problem = random_list([(3, 16, 64), (5, 8, 128)], "cpu")
    assert plan_cache.linear_list.plan(problem).explanation.kernel == "listed_decoding_gemm"
    simulator.simulate(monkeypatch, "gfx950", self_test=True)
    break_function(
        monkeypatch, "listed_gemm", "_find_tile", lambda tile: tile._replace(first_n=tile.first_n * 0)
    )
    with pytest.warns(RuntimeWarning, match="listed_decoding_gemm kernel failed"):
        results = plan_cache.linear_list.plan(problem).run(problem)
    for out, entry in zip(results, problem, strict=True):
        assert_linear_contract(out, entry.x, entry.w)


@pytest.mark.slow(ci=1)
@each("count", [2, 9])
def test_a_list_is_tried_up_to_its_last_place(launched, monkeypatch, count):
    kernels = pytest.importorskip("fp4kit.backends.triton.kernels.listed_gemm")
    find = kernels._find_entry
    monkeypatch.setattr(kernels, "_find_entry", lambda a, s, capacity: find(a, s, capacity - 1))
    with pytest.warns(RuntimeWarning, match=r"(?s)listed_decoding_gemm kernel failed.*(times the bound|NaN)"):
        plan = plan_cache.linear_list.plan(random_list([(3, 16, 64)] * count, "cpu"))
    assert plan.explanation.reason == "one matmul at a time"


BREAKAGES = {
    "swapped nibbles": ("_load_weights", lambda pair: (pair[0] << 4 | pair[0] >> 4, pair[1])),
    "a dropped bit of scales": ("load_scales", lambda scales: scales & 0xFE),
    "the top bit of scales": ("load_scales", lambda scales: scales & 0x7F),
    "NaN scales": ("load_scales", lambda scales: scales ^ (scales == 0xFF).to(scales.dtype) * 0x7F),
    "one wrong row": ("clamped_range", lambda rows: rows - (rows == 18)),
}


@pytest.mark.slow(quick=2)
@each("breakage", list(BREAKAGES))
def test_a_broken_kernel_gives_one_warning_and_the_next_back_end(launched, monkeypatch, breakage):
    break_function(monkeypatch, "mfma_gemm", *BREAKAGES[breakage])
    with pytest.warns(
        RuntimeWarning, match=r"(?s)mfma_gemm kernel failed .*gfx950.*(times the bound|NaN)"
    ) as said:
        results = [(linear(*pair), *pair) for pair in (operands(3), operands(3), operands(4))]
    assert len(said) == 1
    assert launched.count("mfma_gemm") == 1
    for result in results:
        assert_linear_contract(*result)
    explanation = explain(*operands())
    assert explanation.backend == "triton"
    assert "not triton-fp4: it failed its self-test" in explanation.reason


@pytest.mark.slow(quick=1)
@each("kind", [BF16, FP16, FP32, "nvfp4"])
def test_a_kernel_that_loses_small_scales_fails(launched, monkeypatch, kind):
    break_function(
        monkeypatch,
        "decoding_gemm",
        "load_scale_step",
        lambda scales: scales * (scales >= 8).to(scales.dtype),
    )
    x, w = random_tokens(kind, (3, 64), "cpu"), random_fp4("nvfp4", (16, 64), "cpu")
    with pytest.warns(RuntimeWarning, match="times the bound"):
        assert explain(x, w, torch.ones(16)).backend == "reference"


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_fake_tensors_round_the_call_do_not_fail_a_good_kernel(launched):
    x, w = operands()
    with FakeTensorMode(allow_non_fake_inputs=True):
        explain(x, w)
    assert explain(x, w).backend == "triton-fp4"


def test_a_kernel_that_writes_nothing_fails(launched, monkeypatch):
    monkeypatch.setattr(launch.Launch, "__call__", lambda *_, **__: None)
    x, w = random_floats((3, 64), BF16, "cpu"), random_fp4("nvfp4", (16, 64), "cpu")
    with pytest.warns(RuntimeWarning, match="failed its self-test"):
        assert_linear_contract(linear(x, w), x, w)
    assert explain(x, w).backend == "reference"


def test_a_compile_error_is_a_failure_too(launched, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("no such instruction")

    monkeypatch.setattr(launch.Launch, "__call__", refuse)
    _, w = operands()
    with pytest.warns(RuntimeWarning, match=r"(?s)dequantize kernel failed.*no such instruction"):
        assert_equal(dequantize(w), reference.dequantize(w))


def test_a_quantizer_that_misrounds_ties_fails(launched, monkeypatch):
    encode = pytest.importorskip("fp4kit.backends.triton.kernels.encode")
    pack = encode._encode_codes
    monkeypatch.setattr(encode, "_encode_codes", lambda x, sizes, valid: pack(x, sizes * (1 + 2**-22), valid))
    x = random_floats((4, 64), BF16, "cpu")
    with pytest.warns(RuntimeWarning, match="bytes of codes differ"):
        assert_equal(quantize(x, "mxfp4").codes, reference.quantize(x, "mxfp4").codes)


def test_running_out_of_memory_is_no_verdict(launched, monkeypatch):
    def exhaust(*_, **__):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(launch.Launch, "__call__", exhaust)
        with pytest.raises(torch.OutOfMemoryError):
            linear(*operands())
    assert explain(*operands()).backend == "triton-fp4"


def test_an_untried_kernel_stays_out_of_a_graph_but_not_out_of_later_calls(launched, monkeypatch):
    x, w = operands()
    with monkeypatch.context() as patch:
        patch.setattr(selftest, "_is_capturing", lambda device: True)
        with pytest.warns(RuntimeWarning, match="during graph capture"):
            assert_linear_contract(linear(x, w), x, w)
    assert not launched
    linear(x, w)
    monkeypatch.setattr(selftest, "_is_capturing", lambda device: True)
    linear(*operands(4))
    assert launched == ["mfma_gemm"] * 3


@pytest.mark.slow
def test_an_untried_grouped_kernel_fails_a_capture_by_name(launched, monkeypatch):
    arguments = layer()
    with monkeypatch.context() as patch:
        patch.setattr(selftest, "_is_capturing", lambda device: True)
        with (
            warnings.catch_warnings(action="ignore"),
            pytest.raises(RuntimeError, match="once before capturing"),
        ):
            moe(*arguments)
    assert not launched
    assert_moe_contract(moe(*arguments), *arguments)


@each("broken", [False, True])
def test_check_asks_for_a_report_and_counts_a_failed_self_test(launched, monkeypatch, broken):
    cases = [case for case in check_cases.cases() if case.op == "dequantize"][:1]
    monkeypatch.setattr(check_cases, "cases", lambda: cases)
    if broken:
        break_function(monkeypatch, "convert", "decode_and_scale", lambda values: -values)
    with warnings.catch_warnings(action="ignore"):
        result = CliRunner().invoke(cli.app, ["check", "--device", "cpu"], catch_exceptions=False)
    assert result.exit_code == broken
    assert ("Failed its self-test, and was not used: dequantize(" in result.output) == broken
    assert "We have never run on gfx950" in result.output
    assert "fp4kit check --backend triton-fp4" in result.output
