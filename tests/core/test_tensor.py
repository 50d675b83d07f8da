import copy
import pickle

import oracle
import pytest
import torch
from numpy import s_
from operands import (
    SHUFFLED_LAYOUTS,
    assert_equal,
    assert_same_bytes,
    each,
    random_bytes,
    random_fp4,
    random_global_scale,
)
from torch.utils import _pytree as pytree

from fp4kit import FP4Tensor, dequantize


def with_float4_codes(q):
    q.codes = q.codes.view(torch.float4_e2m1fn_x2)
    return q


def assert_view(view, base):
    for part in "codes", "scales":
        assert getattr(view, part).untyped_storage() is getattr(base, part).untyped_storage()
        assert getattr(view, part).dtype == getattr(base, part).dtype


def test_keeps_its_arguments():
    codes, scales, global_scale = random_bytes((2, 3, 16)), random_bytes((2, 3, 2)), torch.ones(2, 1)
    q = FP4Tensor(codes, scales, "nvfp4", global_scale)
    assert q.codes is codes
    assert q.scales is scales
    assert q.global_scale is global_scale
    assert (q.format, q.scale_layout, q.code_layout) == ("nvfp4", "plain", "plain")
    assert (q.shape, q.ndim, q.device) == ((2, 3, 32), 3, codes.device)
    assert not isinstance(q, torch.Tensor)


def test_number_becomes_a_float32_global_scale(device):
    q = random_fp4("nvfp4", (2, 32), device, global_scale=0.1)
    assert q.global_scale.device == q.device
    assert_equal(q.global_scale, torch.tensor(0.1))


def test_repr_describes_it():
    text = repr(random_fp4("mxfp4", (16, 64), "cpu", scale_layout="cublas", code_layout="aiter"))
    for detail in "mxfp4", "(16, 64)", "cpu", "scale_layout=cublas", "code_layout=aiter":
        assert detail in text


@each("scale_layout code_layout", [("plain", "plain"), *SHUFFLED_LAYOUTS])
def test_to_moves_every_part(device, format, scale_layout, code_layout):
    q = with_float4_codes(
        random_fp4(format, (16, 64), "cpu", scale_layout=scale_layout, code_layout=code_layout)
    )
    moved = q.to(device)
    assert {part.device.type for part in pytree.tree_leaves(moved)} == {device}
    assert_same_bytes(moved, q)
    assert q.to("meta").device.type == "meta"


@each("global_shape", [(), (4, 1), (6,), (4, 6)])
@each("index", [1, -1, s_[1:3], s_[:, 2], s_[1, 2], s_[:, ::2], s_[..., 1:, :], s_[...], s_[None], s_[2:2]])
def test_integers_and_slices_give_views(device, index, global_shape):
    q = random_fp4("nvfp4", (4, 6, 32), device, global_scale=random_global_scale(global_shape, device))
    view = with_float4_codes(q)[index]
    assert_view(view, q)
    assert_equal(oracle.decode(view), oracle.decode(q)[index])


@each("index", [[2, 0, 2], torch.tensor([3, 1]), s_[:, [5, 0]]])
def test_integer_arrays_gather(device, index):
    q = random_fp4("nvfp4", (4, 6, 32), device, global_scale=random_global_scale((4, 1), device))
    assert_equal(oracle.decode(with_float4_codes(q)[index]), oracle.decode(q)[index])


@each("scale_layout code_layout", SHUFFLED_LAYOUTS)
@each("index", [1, s_[1:], s_[:, :16], s_[2, 128:], s_[:, 128:176], s_[:, 256:256]])
def test_shuffled_tensors_give_views_of_whole_tiles(device, index, scale_layout, code_layout):
    q = random_fp4("mxfp4", (3, 288, 96), device, scale_layout=scale_layout, code_layout=code_layout)
    assert_view(q[index], q)
    assert_equal(dequantize(q[index]), oracle.decode(q)[index].float())


@each("buffer_shape", [(-1,), (160, 384), (5, 24, 32, 4, 4)])
def test_vendor_scales_may_have_any_shape(device, buffer_shape):
    q = random_fp4("nvfp4", (576, 1536), device, scale_layout="cublas")
    reshaped = FP4Tensor(q.codes, q.scales.view(buffer_shape), "nvfp4", q.global_scale, scale_layout="cublas")
    assert_equal(dequantize(reshaped), oracle.decode(q).float())


def test_layout_is_never_guessed_from_the_size(device):
    # At this shape the plain and the tiled scales have the same shape too.
    plain = random_fp4("nvfp4", (128, 64), device)
    tiled = FP4Tensor(plain.codes, plain.scales, "nvfp4", plain.global_scale, scale_layout="cublas")
    for q in plain, tiled:
        assert_equal(dequantize(q), oracle.decode(q).float())
    assert not torch.equal(dequantize(plain), dequantize(tiled))


def test_is_a_pytree(format):
    q = random_fp4(format, (16, 64), "cpu", scale_layout="cublas", code_layout="aiter")
    leaves, spec = pytree.tree_flatten(q)
    assert len(leaves) == (3 if format == "nvfp4" else 2)
    assert_same_bytes(pytree.tree_unflatten(leaves, spec), q)
    assert pytree.tree_map(lambda leaf: leaf.shape, q).codes == (16, 32)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda q: pickle.loads(pickle.dumps(q))])
def test_can_be_copied(duplicate):
    q = FP4Tensor(random_bytes((3, 16)), random_bytes((3, 2)), "nvfp4", 0.5)
    twin = duplicate(q)
    assert twin.codes.data_ptr() != q.codes.data_ptr()
    assert_same_bytes(twin, q)
