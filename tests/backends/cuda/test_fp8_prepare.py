"""The launch before a matmul on FP8 tensor cores, on its own."""

import math
from typing import NamedTuple

import fp8_oracle
import ml_dtypes
import numpy as np
import oracle
import pytest
import torch
from operands import (
    ARRANGEMENTS,
    BF16,
    FLOAT_DTYPES,
    FP16,
    FP32,
    SHUFFLED_LAYOUTS,
    arrange,
    arrange_fp4,
    assert_equal,
    each,
    random_bytes,
    random_floats,
    random_fp4,
)

from fp4kit import FP4Tensor, explain
from fp4kit.backends.common import abi
from fp4kit.backends.cuda.launch import fp8_launches

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("force", "poisoned_allocations")]

DEVICE = torch.device("cuda", 0)


class Plain(NamedTuple):
    """An MXFP4 tensor [batch, row, column] as plain bytes on the CPU."""

    codes: torch.Tensor
    scales: torch.Tensor
    global_scale: torch.Tensor | None = None

    def stored(self, scale_layout="plain", code_layout="plain"):
        return FP4Tensor(
            oracle.shuffle_codes(self.codes, code_layout).to(DEVICE),
            oracle.shuffle_scales(self.scales, scale_layout, 0xFF, separately=True).to(DEVICE),
            "mxfp4",
            None if self.global_scale is None else self.global_scale.to(DEVICE),
            scale_layout=scale_layout,
            code_layout=code_layout,
        )


def lossless(batches, rows, k):
    """Returns a tensor with blocks of every shift that FP8 can hold, and with no lossy row."""
    scales = random_bytes((batches, rows, k // 32), range(27)) + random_bytes(
        (batches, rows, 1), range(95, 102)
    )
    return Plain(random_bytes((batches, rows, k // 2)), scales)


def eventful(batches, rows, k):
    """Returns a tensor in which most rows have one of the special cases below, at a random block."""
    codes, scales, _ = lossless(batches, rows, k)
    global_scale = 1 + torch.rand(batches, rows)
    blocks, flat_global = codes.view(batches * rows, -1, 16), global_scale.view(-1)
    for row, row_scales in enumerate(scales.flatten(0, 1)):
        block, byte, event = (int(torch.randint(n, ())) for n in (k // 32, 16, 16))
        if event < 5:  # signed zeros, shifted too far or not, and perhaps one nonzero code
            blocks[row, block] &= 0x88
            row_scales[block] = row_scales.max() - (27, 26, 27, 90, 90)[event]
            blocks[row, block, byte] |= (0, 0x01, 0x10, 0, 0x04)[event]
        elif event < 7:  # a row scale that underflows, with and without anything to lose
            row_scales[:], flat_global[row] = 0, 1
            blocks[row] &= 0x88
            blocks[row, block, byte] |= 2 * (event - 5)
        elif event == 7:
            row_scales[block] = 255
        elif event < 13:
            row_scales += 20
            flat_global[row] = (2.0**127, 2.0**-149, 0, -3, math.nan)[event - 8]
    return Plain(codes, scales, global_scale)


def eventful_floats(batches, rows, k, dtype):
    x = random_floats((batches, rows, k), dtype, "cpu")
    for row, blocks in enumerate(x.view(batches * rows, -1, 32)):
        block, event = int(torch.randint(k // 32, ())), row % 8
        if event < 4:
            blocks[block] *= (0, 2.0**-24, 2.0**-28, 2.0**-120)[event]
        elif event < 6:
            blocks[block, row % 32] = (math.inf, math.nan)[event - 4]
        elif event == 6:
            blocks[:] = 0
    return x


def row_facts(q):
    """Returns each row's largest scale byte, and its scale, which is infinite if the row is lossy."""
    max_scale = q.scales.amax(-1)
    exact = oracle.SCALE_VALUES["mxfp4"][max_scale.int()] * (1 if q.global_scale is None else q.global_scale)
    row_scale = exact.float()
    nonzero = (q.codes & 0x77).unflatten(-1, (-1, 16)).amax(-1) > 0
    too_small = (nonzero & (max_scale.unsqueeze(-1) - q.scales > 26)).any(-1)
    underflows = (exact != 0) & (row_scale.abs() < 2.0**-64) & nonzero.any(-1)
    lossy = (too_small | underflows | (row_scale.abs() > 2.0**64)) & ~exact.isnan()
    return max_scale, (row_scale / 2**13).masked_fill(lossy, math.inf)


def fp8_bytes(q):
    shift = (q.scales.amax(-1, keepdim=True) - q.scales).clamp(max=26).double().repeat_interleave(32, -1)
    values = oracle.CODE_VALUES[oracle.unpack(q.codes).int()] * 2 ** (13 - shift)
    plain = torch.from_numpy(values.numpy().astype(ml_dtypes.float8_e5m2).view(np.uint8))
    digits = torch.nn.functional.pad(plain, (0, -plain.shape[-1] % 128)).reshape(-1, 4, 4, 2, 4)
    return torch.einsum("ntwhj->nwhtj", digits).flatten()


def prepared(x, weights, kind):
    """Returns the tokens' bytes, their scales, and the rows' scales and bases as [batch, row, projection]."""
    batches, n, k = weights[0].shape
    projections = tuple(abi.Projection(abi.operand(w, 1)) for w in weights)
    p = abi.LinearArgs(abi.operand(x, 1), projections, batches=batches, m=x.shape[1], n=n, k=k)
    first, second = map(abi.tensors, (*weights, None)[:2])
    prepare = fp8_launches.Preparation(p, batches, len(weights) == 2, kind, DEVICE)
    tokens, token_scales, rows = (
        own.cpu() for own in prepare((*abi.tensors(x), *first, None, *second, None))
    )
    rows = rows.view(torch.int32).view(batches, n, len(weights), 2)
    return tokens, token_scales.view(batches, -1), rows[..., 0].view(FP32), rows[..., 1]


def check_prepare(x, weights, stored_x=None, stored_weights=None):
    stored = x.stored() if stored_x is None else stored_x, stored_weights or [w.stored() for w in weights]
    tokens, token_scales, row_scales, bases = prepared(*stored, abi.Kind.E5M2)
    assert_equal(tokens.flatten(), fp8_bytes(x))
    assert_equal(token_scales, row_facts(x)[1])
    for projection, w in enumerate(weights):
        assert_equal(bases[..., projection], row_facts(w)[0].int())
        assert_equal(row_scales[..., projection], row_facts(w)[1])


@each("k", [32, 96, 128, 512, 2880, 4096, 14336, 32768 + 32, 70016])
@each("batches projections", [(1, 1), (3, 2)])
def test_prepare_shapes(k, batches, projections):
    check_prepare(eventful(batches, 21, k), [eventful(batches, 27, k) for _ in range(projections)])


@each("tokens rows", [(1, 1), (16, 128), (300, 1001)])
def test_prepare_without_global_scales(tokens, rows):
    check_prepare(
        eventful(1, tokens, 512)._replace(global_scale=None),
        [eventful(1, rows, 512)._replace(global_scale=None)],
    )


@each("k", [32, 160, 4096, 14336, 16384 + 32, 40000])
@each("dtype", FLOAT_DTYPES)
def test_prepare_quantizes_floats(k, dtype):
    x = eventful_floats(2, 9, k, dtype)
    check_prepare(Plain(*oracle.quantize(x, "mxfp4")), [lossless(2, 3, k)], x.to(DEVICE))


@each("k", [288, 1024, 33024])
@each("scale_layout code_layout", SHUFFLED_LAYOUTS)
def test_prepare_layouts(k, scale_layout, code_layout):
    rows = 144 if k < 2048 else 16
    x, gate, up = (eventful(2, rows, k) for _ in range(3))
    stored_x, stored_up = (q.stored(scale_layout, code_layout) for q in (x, up))
    check_prepare(x, [gate, up], stored_x, [gate.stored(), stored_up])


@each("arrangement", ARRANGEMENTS)
@each("part", ["codes", "scales"])
def test_prepare_strided_fp4(arrangement, part):
    x, w = eventful(2, 30, 512), eventful(2, 45, 512)
    stored_x, stored_w = (arrange_fp4(q.stored(), **{part: arrangement}) for q in (x, w))
    if explain(x.stored(), stored_w).kernel == "generic":  # Such weights never reach the tensor cores.
        stored_w = w.stored()
    check_prepare(x, [w], stored_x, [stored_w])


@each("arrangement", ARRANGEMENTS)
@each("dtype k", [(BF16, 160), (FP32, 160), (BF16, 16416)])
def test_prepare_strided_floats(arrangement, dtype, k):
    x = eventful_floats(2, 5, k, dtype)
    check_prepare(
        Plain(*oracle.quantize(x, "mxfp4")), [lossless(2, 3, k)], arrange(x.to(DEVICE), arrangement)
    )


@each("k", [32, 160, 512, 1056, 2880, 14336, 16384 + 32, 40000])
@each("dtype arrangement", [(BF16, "contiguous"), (FP16, "contiguous"), (BF16, "transposed")])
def test_prepare_rounds_floats_to_e4m3(k, dtype, arrangement):
    x = eventful_floats(2, 21, k, dtype)
    stored = arrange(x.to(DEVICE), arrangement), [lossless(2, 3, k).stored()]
    tokens, token_scales, _, _ = prepared(*stored, abi.Kind.E4M3)
    in_order = torch.einsum("nwhtj->ntwhj", tokens.view(-1, 4, 2, 4, 4)).reshape(2, 21, -1)
    values = in_order.view(torch.float8_e4m3fn).double() * token_scales.unsqueeze(-1)
    assert_equal(values[..., :k], fp8_oracle.rounded_tokens(x))
    assert not values[..., k:].nan_to_num().any()


@each("k", [32, 96, 576, 1024, 8192 + 64])
@each("scale_layout", ["plain", "cublas"])
def test_prepare_brings_each_nvfp4_rows_largest_scale_between_32_and_64(k, scale_layout):
    """Row r has no scale byte above r, except for its sign, and so the last row has NaN."""
    scales = random_bytes((1, 128, k // 16))
    scales = scales & 0x80 | (scales & 0x7F) % torch.arange(1, 129, dtype=torch.uint8)[:, None]
    scales[0, :, -1] = torch.arange(128)
    codes = random_fp4("nvfp4", (1, 128, k), DEVICE).codes
    stored_scales = oracle.shuffle_scales(scales, scale_layout, 0xFF, separately=True).to(DEVICE)
    w = FP4Tensor(codes, stored_scales, "nvfp4", 3.0, scale_layout=scale_layout)
    _, _, row_scales, bases = prepared(torch.ones(1, 1, k, dtype=BF16, device=DEVICE), [w], abi.Kind.E4M3)
    powers = 2 ** (oracle.SCALE_VALUES["nvfp4"][:128].clamp(min=2.0**-9).log2().floor() - 5)
    assert_equal(row_scales.flatten(), 3 * powers.float())
    assert_equal((bases.flatten()[:-1] << 8).short().view(FP16).double(), 1 / powers[:-1])
