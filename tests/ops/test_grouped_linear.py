"""`grouped_linear` over group sizes, dtypes, layouts and invalid offsets."""

import math

import pytest
import torch
from operands import (
    ARRANGEMENTS,
    BF16,
    FLOAT_DTYPES,
    FP16,
    FP32,
    SHUFFLED_LAYOUTS,
    TOKEN_KINDS,
    arrange,
    arrange_fp4,
    assert_grouped_contract,
    assert_same_bytes,
    checks_content,
    each,
    guarded_output,
    offsets_of,
    poison_experts,
    quantize_on_cpu,
    random_floats,
    random_fp4,
    random_global_scale,
    random_tokens,
)

from fp4kit import FP4Tensor, explain, grouped_linear

pytestmark = pytest.mark.usefixtures("poisoned_allocations")

FEW, MANY = (2, 0, 1), (3, 0, 70)
small_and_large_groups = each("sizes", [FEW, MANY])


def operands(format, sizes, device, kind=BF16, n=40, k=128, spare=0, **options):
    x = random_tokens(kind, (sum(sizes) + spare, k), device)
    return x, random_fp4(format, (len(sizes), n, k), device, **options), offsets_of(sizes, device)


def check(x, w, offsets, bias=None, arrangement="contiguous"):
    dtype = BF16 if isinstance(x, FP4Tensor) else x.dtype
    with guarded_output((len(x), w.shape[1]), dtype, w.device, arrangement) as out:
        assert grouped_linear(x, w, offsets, bias, out=out) is out
    assert_grouped_contract(out, x, w, offsets, bias)


@each(
    "sizes",
    [
        (1,),
        (1, 1, 1, 1),
        (0, 0, 5, 0),
        (1, 2, 3, 4, 5, 7, 8, 9),
        (15, 16, 17, 0, 31, 32, 33),
        (63, 1, 64, 65),
        (129, 0, 128, 2),
        (1, 300, 1),
        (255, 257, 1025),
    ],
)
def test_every_group_size(device, format, sizes):
    check(*operands(format, sizes, device, n=72, k=256))


@pytest.mark.heavy
@each("kind", [BF16, "fp4"])
def test_no_group_size_between_the_tiles_is_wrong(device, format, kind):
    sizes = torch.randperm(137).tolist()
    check(*operands(format, sizes, device, format if kind == "fp4" else kind))


@small_and_large_groups
@each("n k", [(1, 32), (67, 96), (131, 192), (264, 64), (17, 2880), (8, 8224)])
def test_shapes_off_the_tile_grid(device, format, n, k, sizes):
    check(*operands(format, sizes, device, n=n, k=k), random_floats((3, n), BF16, device))


@small_and_large_groups
@each("kind", [BF16, FP32, "nvfp4"])
@each("n k", [(1, 16), (130, 464), (4304, 48), (40, 80)])
def test_odd_number_of_nvfp4_blocks(device, kind, n, k, sizes):
    check(*operands("nvfp4", sizes, device, kind, n, k))


@each("scale_layout", ["cublas", "aiter"])
@each("k", [80, 96])
def test_padding_never_reaches_the_result(device, scale_layout, k):
    x, w, offsets = operands("nvfp4", (1, 33, 129), device, n=130, k=k, scale_layout=scale_layout)
    check(x, w, offsets)
    check(random_fp4("nvfp4", x.shape, device, scale_layout=scale_layout), w, offsets)
    result = grouped_linear(x, w, offsets, activations="nvfp4")
    assert_grouped_contract(result, quantize_on_cpu(x).to(device), w, offsets)


@each("experts used", [(300, 7), (1030, 40), (65539, 40)])
def test_many_groups(device, experts, used):
    sizes = torch.zeros(experts, dtype=torch.int64)
    sizes[torch.randperm(experts)[:used]] = torch.randint(1, 5, (used,))
    sizes[-1] = 2
    check(*operands("nvfp4", sizes.tolist(), device, n=16, k=64))


@small_and_large_groups
@each("kind", TOKEN_KINDS)
def test_token_and_output_dtypes(device, format, kind, sizes):
    x, w, offsets = operands(format, sizes, device, kind)
    for out_dtype in None, FP16, FP32:
        result = grouped_linear(x, w, offsets, out_dtype=out_dtype)
        assert result.dtype == (out_dtype or (kind if kind in FLOAT_DTYPES else BF16))
        assert result.is_contiguous()
        assert_grouped_contract(result, x, w, offsets)


@small_and_large_groups
@each("activations", ["nvfp4", "mxfp4"])
def test_activations_of_all_groups_are_quantized_together(device, format, activations, sizes):
    x, w, offsets = operands(format, sizes, device, FP16, spare=1)
    x[0] *= 50
    result = grouped_linear(x, w, offsets, activations=activations)
    assert result.dtype == FP16
    assert_grouped_contract(result, quantize_on_cpu(x, activations).to(device), w, offsets)


@small_and_large_groups
@each("scale_shape bias_shape", [((3, 1), (3, 40)), ((3, 40), (40,)), ((40,), (1, 40))])
@each("kind", [BF16, FP32, "fp4"])
def test_global_scales_and_biases(device, format, kind, scale_shape, bias_shape, sizes):
    x, w, offsets = operands(format, sizes, device, format if kind == "fp4" else kind)
    w.global_scale = random_global_scale(scale_shape, device)
    w.global_scale[0] *= 10
    for dtype in FLOAT_DTYPES:
        check(x, w, offsets, random_floats(bias_shape, dtype, device))


@small_and_large_groups
def test_global_scale_for_each_token(device, format, sizes):
    x, w, offsets = operands(format, sizes, device, "nvfp4")
    x.global_scale = random_global_scale((2 * len(x),), device)[::2]
    check(x, w, offsets, random_floats((3, 40), FP32, device))


@small_and_large_groups
@each("scale_layout code_layout", SHUFFLED_LAYOUTS)
def test_shuffled_weights(device, format, scale_layout, code_layout, sizes):
    check(*operands(format, sizes, device, n=144, k=96, scale_layout=scale_layout, code_layout=code_layout))


@each("scale_layout code_layout", SHUFFLED_LAYOUTS)
def test_groups_start_inside_the_tiles_of_shuffled_tokens(device, format, scale_layout, code_layout):
    _, w, offsets = operands(format, (3, 130, 9), device)
    x = random_fp4(format, (144, 128), device, scale_layout=scale_layout, code_layout=code_layout)
    check(x, w, offsets)


@small_and_large_groups
@each("arrangement", ARRANGEMENTS)
def test_each_operand_has_its_own_strides(device, arrangement, sizes):
    x, w, offsets = operands("nvfp4", sizes, device, spare=2)
    bias = arrange(random_floats((3, 40), BF16, device), arrangement)
    check(arrange(x, arrangement), w, arrange(offsets, arrangement), bias, arrangement)
    check(x, arrange_fp4(w, arrangement, arrangement), offsets)
    result = grouped_linear(arrange(x, arrangement), w, offsets, activations="nvfp4")
    assert_grouped_contract(result, quantize_on_cpu(x).to(device), w, offsets)
    check(arrange_fp4(random_fp4("nvfp4", x.shape, device), arrangement, arrangement), w, offsets)


@small_and_large_groups
def test_views_of_experts_and_rows(device, sizes):
    # Rows of 6 scales, as of gpt-oss's 90, are not aligned to words.
    x, _, offsets = operands("mxfp4", sizes, device, k=192)
    stack = random_fp4("mxfp4", (6, 66, 192), device)
    shared = FP4Tensor(stack.codes[0].expand(3, -1, -1), stack.scales[0].expand(3, -1, -1), "mxfp4")
    for w in stack[1::2], stack[3:, 33:], stack[:3, 1::2], shared:
        check(x, w, offsets)


@each("sizes", [(0, 2, 0, 0, 1, 0), (0, 33, 0, 0, 70, 0)])
def test_empty_groups_reach_no_result(device, format, sizes):
    x, w, offsets = operands(format, sizes, device, spare=3, global_scale=random_global_scale((6, 1), device))
    bias, empty = random_floats((6, 40), BF16, device), [0, 2, 3, 5]
    poison_experts(w, empty)
    bias[empty] = math.nan
    check(x, w, offsets, bias)


@small_and_large_groups
def test_nan_stays_in_its_row_and_group(device, format, sizes):
    x, w, offsets = operands(format, sizes, device)
    x[sizes[0], 5] = math.nan
    w.scales.view(torch.uint8)[0, 7, 1] = 0xFF
    check(x, w, offsets)


@each("sizes spare", [(FEW, 1), (FEW, 140), (MANY, 9), ((0, 0, 0), 1), ((0, 0, 0), 70)])
@each("dtype", [BF16, FP32])
def test_rows_past_the_last_offset_are_zeros(device, dtype, sizes, spare):
    x, w, offsets = operands("nvfp4", sizes, device, dtype, n=67, spare=spare)
    x[sum(sizes) :] = math.nan
    bias = random_floats((3, 67), BF16, device)
    check(x, w, offsets, bias)
    assert_grouped_contract(grouped_linear(x, w, offsets, bias), x, w, offsets, bias)


@each("kind", [BF16, "mxfp4"])
@each(
    "sizes spare n k", [((0, 0), 0, 8, 64), ((), 0, 8, 64), ((), 3, 8, 64), (FEW, 1, 0, 64), (FEW, 1, 8, 0)]
)
def test_empty_operands(device, format, kind, sizes, spare, n, k):
    check(*operands(format, sizes, device, kind, n, k, spare), random_floats((len(sizes), n), BF16, device))


@each("m", [4, 70])
def test_offsets_changed_in_place_are_read_again(device, m):
    x, w, offsets = operands("nvfp4", (m, 0, 0), device)
    for sizes in (m, 0, 0), (0, 0, m), (1, m - 3, 1), (0, 0, 0):
        check(x, w, offsets.copy_(offsets_of(sizes, device)))


@small_and_large_groups
def test_output_over_the_tokens(device, sizes):
    x, w, offsets = operands("nvfp4", sizes, device, n=256, k=256, spare=1)
    original = x.clone()
    assert_grouped_contract(grouped_linear(x, w, offsets, out=x), original, w, offsets)


@small_and_large_groups
def test_output_over_the_offsets(device, sizes):
    x, w, offsets = operands("nvfp4", sizes, device, FP32)
    out = torch.empty(len(x), 40, device=device)
    inside = out.view(torch.int32)[0, :3].copy_(offsets)
    assert_grouped_contract(grouped_linear(x, w, inside, out=out), x, w, offsets)


@small_and_large_groups
def test_same_inputs_give_the_same_bits(device, sizes):
    x, w, offsets = operands("nvfp4", sizes, device, n=24, k=4096)
    first, *others = (grouped_linear(x, w, offsets, out_dtype=FP32) for _ in range(3))
    for other in others:
        assert_same_bytes(other, first)


def check_invalid(x, w, offsets, culprit):
    with guarded_output((len(x), w.shape[1]), BF16, w.device) as out:
        out.fill_(3)
        if checks_content(w.device):
            words = rf"^offsets must not fall.* {len(x)} rows.*offsets\[{culprit}\] = {offsets[culprit]}\b"
            with pytest.raises(ValueError, match=words):
                grouped_linear(x, w, offsets, out=out)
            assert (out == 3).all()
        else:
            assert grouped_linear(x, w, offsets, out=out).isnan().all()


@each("m", [4, 70])
@each(
    "ends culprit",
    [
        ((2, 1, 4), 1),
        ((1, 4, 3), 2),
        ((-1, 2, 4), 0),
        ((1, 2, 71), 2),
        ((1, 2**31 - 1, 4), 1),
        ((2, -(2**31), 4), 1),
    ],
)
def test_invalid_offsets(device, ends, culprit, m):
    x, w, offsets = operands("nvfp4", (1, 1, m - 2), device, n=136)
    check_invalid(x, w, torch.tensor(ends, dtype=torch.int32, device=device), culprit)
    check(x, w, offsets)


@each("culprit", [32, 256, 299])
def test_one_invalid_offset_among_hundreds(device, culprit):
    x, w, offsets = operands("mxfp4", (2, *[0] * 299), device, n=8, k=64)
    offsets[culprit] = 1
    check_invalid(x, w, offsets, culprit)


def test_explain_reads_no_offsets(device):
    x, w, offsets = operands("nvfp4", FEW, device)
    assert explain(x, w, offsets=offsets - 100) == explain(x, w, offsets=offsets)
