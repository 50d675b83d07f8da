import oracle
import pytest
import torch
from operands import arrange, assert_same_bytes, each, random_bytes
from torchao.prototype.mx_formats.utils import to_blocked

from fp4kit import layouts

each_scale_layout = pytest.mark.parametrize(
    ("layout", "shuffle", "unshuffle"),
    [
        pytest.param("cublas", layouts.to_cublas_scales, layouts.from_cublas_scales, id="cublas"),
        pytest.param("aiter", layouts.to_aiter_scales, layouts.from_aiter_scales, id="aiter"),
    ],
)
MATRICES = [(1, 1), (128, 4), (256, 8), (130, 29), (4304, 3), (33, 90)]


@each_scale_layout
@each("shape", [*MATRICES, (1, 128, 4), (3, 33, 5), (2, 3, 257, 9), (0, 4), (4, 0), (0, 4, 4)])
def test_scales_follow_the_offset_formula_both_ways(device, layout, shuffle, unshuffle, shape):
    plain = random_bytes(shape).to(device)
    assert_same_bytes(shuffle(plain), oracle.shuffle_scales(plain, layout))
    restored = unshuffle(oracle.shuffle_scales(plain, layout, fill=0xFF, separately=True), *shape[-2:])
    assert restored.is_contiguous()
    assert_same_bytes(restored, plain)


@each("shape", MATRICES)
def test_cublas_scales_match_torchao(shape):
    plain = random_bytes(shape)
    theirs = to_blocked(plain)
    assert_same_bytes(layouts.to_cublas_scales(plain).flatten(), theirs.flatten())
    assert_same_bytes(layouts.from_cublas_scales(theirs, *shape), plain)


@each_scale_layout
@each("buffer_shape", [(-1,), (-1, 16), (-1, 32, 4, 4)])
def test_one_matrix_may_come_in_any_shape(layout, shuffle, unshuffle, buffer_shape):
    plain = random_bytes((130, 29))
    assert_same_bytes(unshuffle(shuffle(plain).view(buffer_shape), 130, 29), plain)


@each_scale_layout
def test_scales_keep_their_dtype(device, format, layout, shuffle, unshuffle):
    plain = arrange(random_bytes((33, 5)).to(device), "transposed").view(oracle.SCALE_DTYPE[format])
    shuffled = shuffle(plain)
    assert shuffled.is_contiguous()
    assert_same_bytes(unshuffle(shuffled, 33, 5), plain)


@each("dtype", [torch.uint8, torch.float4_e2m1fn_x2])
@each("shape", [(16, 16), (16, 32), (48, 1440), (2, 3, 32, 48), (0, 16), (16, 0)])
def test_aiter_codes_follow_the_offset_formula_both_ways(device, shape, dtype):
    plain = random_bytes(shape).to(device)
    shuffled = oracle.shuffle_codes(plain, "aiter")
    for arrangement in "contiguous", "transposed":
        to_shuffle, to_restore = (arrange(codes, arrangement).view(dtype) for codes in (plain, shuffled))
        assert_same_bytes(layouts.to_aiter_codes(to_shuffle), shuffled.view(dtype))
        assert_same_bytes(layouts.from_aiter_codes(to_restore), plain.view(dtype))
