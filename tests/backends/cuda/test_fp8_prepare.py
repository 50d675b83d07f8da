"""The launches before and after an MXFP4 matmul on FP8 tensor cores, each on its own."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
import oracle
import pytest
import torch
from operands import (
    ARRANGEMENTS,
    BF16,
    FLOAT_DTYPES,
    FP32,
    SHUFFLED_LAYOUTS,
    arrange,
    arrange_fp4,
    assert_equal,
    assert_linear_contract,
    assert_swiglu_contract,
    each,
    guarded_output,
    random_bytes,
    random_floats,
)

from fp4kit import FP4Tensor
from fp4kit.backends.common import abi
from fp4kit.backends.cuda.launch import fp8_launches

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("force")]

DEVICE = torch.device("cuda", 0)
POISON, GUARD = 0xA5, 256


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
    """Returns each row's max scale, its row scale, and whether it is lossy."""
    max_scale = q.scales.amax(-1)
    exact = oracle.SCALE_VALUES["mxfp4"][max_scale.int()] * (1 if q.global_scale is None else q.global_scale)
    row_scale = exact.float()
    nonzero = (q.codes & 0x77).unflatten(-1, (-1, 16)).amax(-1) > 0
    too_small = (nonzero & (max_scale.unsqueeze(-1) - q.scales > 26)).any(-1)
    underflows = (exact != 0) & (row_scale.abs() < 2.0**-64) & nonzero.any(-1)
    return max_scale, row_scale, (too_small | underflows | (row_scale.abs() > 2.0**64)) & ~exact.isnan()


def fp8_bytes(q):
    shift = (q.scales.amax(-1, keepdim=True) - q.scales).clamp(max=26).double().repeat_interleave(32, -1)
    values = oracle.CODE_VALUES[oracle.unpack(q.codes).int()] * 2 ** (13 - shift)
    plain = torch.from_numpy(values.numpy().astype(ml_dtypes.float8_e5m2).view(np.uint8))
    digits = torch.nn.functional.pad(plain, (0, -plain.shape[-1] % 128)).reshape(-1, 4, 4, 2, 4)
    return torch.einsum("ntwhj->nwhtj", digits).flatten()


class Call:
    """A matmul's arguments, and its workspace after fp8_prepare."""

    def __init__(self, x, weights, biases=(None, None), out=None):
        shape, self.gated = weights[0].shape, len(weights) == 2
        projections = tuple(
            abi.Projection(
                abi.operand(w, 1), abi.per_row(bias, shape, 1), abi.KINDS[getattr(bias, "dtype", BF16)]
            )
            for w, bias in zip(weights, biases, strict=False)
        )
        target = (abi.Strided(), 0) if out is None else (abi.strided(out, out.shape, 1), abi.KINDS[out.dtype])
        self.p = abi.LinearArgs(abi.operand(x, 1), projections, *target, shape[0], x.shape[1], *shape[1:])
        self.layout = fp8_launches.workspace(self.p, self.gated)
        self.memory = torch.full((self.layout.size + GUARD,), POISON, dtype=torch.uint8, device=DEVICE)
        first, second = map(abi.tensors, (*weights, None)[:2])
        self.tensors = *abi.tensors(x), *first, biases[0], *second, biases[1], out, self.memory
        fp8_launches.prepare(self.p, self.gated, DEVICE)(*self.tensors)


def check_prepare(x, weights, stored_x=None, stored_weights=None):
    call = Call(x.stored() if stored_x is None else stored_x, stored_weights or [w.stored() for w in weights])
    layout, memory = call.layout, call.memory.cpu()

    def expect(offset, values, alignment=16):
        region = memory[offset : offset + values.nbytes]
        assert offset % alignment == 0
        assert_equal(region.view(values.dtype), values.flatten())
        region.fill_(POISON)

    _, row_scales, lossy = row_facts(x)
    expect(0, fp8_bytes(x))
    expect(layout.token_scales, row_scales)
    expect(layout.lossy_tokens, lossy.byte())
    for projection, w in enumerate(weights):
        max_scales, row_scales, lossy = row_facts(w)
        expect(layout.max_scales[projection], max_scales)
        expect(layout.row_scales[projection], row_scales)
        bits = torch.from_numpy(np.packbits(lossy.numpy(), -1, bitorder="little"))
        expect(layout.lossy_rows[projection], bits, alignment=1)
    expect(layout.flags_end, torch.zeros(layout.size - layout.flags_end, dtype=torch.uint8), alignment=1)
    assert (memory == POISON).all(), "bytes between or after the regions were written"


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
    check_prepare(x, [w], stored_x, [stored_w])


@each("arrangement", ARRANGEMENTS)
@each("dtype k", [(BF16, 160), (FP32, 160), (BF16, 16416)])
def test_prepare_strided_floats(arrangement, dtype, k):
    x = eventful_floats(2, 5, k, dtype)
    check_prepare(
        Plain(*oracle.quantize(x, "mxfp4")), [lossless(2, 3, k)], arrange(x.to(DEVICE), arrangement)
    )


def check_fallback(shape, lossy_tokens, lossy_rows, gated=False, dtype=None, out_dtype=FP32):
    """The lossy ones are given as (batch, token) and (projection, batch, row)."""
    batches, tokens, rows, k = shape
    x, weights = lossless(batches, tokens, k), [lossless(batches, rows, k) for _ in range(1 + gated)]
    weights = [w._replace(global_scale=1 + torch.rand(batches, rows)) for w in weights]
    recomputed, tile_rows = torch.zeros(shape[:3], dtype=torch.bool), 32 if gated else 64
    for batch, token in lossy_tokens:
        x.scales[batch, token, -1] = 40
        recomputed[batch, token // 64 * 64 :][:64] = True
    for projection, batch, row in lossy_rows:
        weights[projection].scales[batch, row, 0] = 40
        recomputed[batch, :, row // tile_rows * tile_rows :][:, :tile_rows] = True
    given = x.stored()
    if dtype is not None:
        given = (oracle.decode(given) * (1 + torch.rand(given.shape).to(DEVICE) / 8)).to(dtype)
        x = Plain(*oracle.quantize(given, "mxfp4"))
        assert row_facts(x)[2].sum() >= len(lossy_tokens)
        for batch, token in row_facts(x)[2].nonzero().tolist():
            recomputed[batch, token // 64 * 64 :][:64] = True
    stored = [w.stored() for w in weights]
    biases = [random_floats((batches, rows), BF16, DEVICE) for _ in weights]

    with guarded_output(shape[:3], out_dtype, DEVICE) as out:
        call = Call(given, stored, (*biases, None)[:2], out)
        torch.cuda.synchronize()
        fp8_launches.fallback(call.p, gated, DEVICE)(*call.tensors)
    recomputed = recomputed.to(DEVICE)
    assert (out[~recomputed].view(torch.uint8) == 0xFF).all(), (
        "a tile without a lossy token or row was written"
    )
    exact, _ = (oracle.swiglu if gated else oracle.linear)(x.stored(), *stored, *biases)
    result = torch.where(recomputed, out, exact.to(out_dtype))
    (assert_swiglu_contract if gated else assert_linear_contract)(result, x.stored(), *stored, *biases)


@each("gated", [False, True])
@each(
    "lossy_tokens lossy_rows",
    [([], []), ([(1, 130)], []), ([], [(0, 0, 63)]), ([], [(-1, 1, 140)]), ([(0, 0), (1, 64)], [(0, 1, 32)])],
)
def test_fallback(gated, lossy_tokens, lossy_rows):
    check_fallback((2, 131, 141, 96), lossy_tokens, lossy_rows, gated)


@each("gated", [False, True])
@each("dtype", [BF16, FP32])
def test_fallback_quantizes_floats(gated, dtype):
    check_fallback((2, 70, 141, 96), [(0, 69)], [(0, 1, 70)], gated, dtype, out_dtype=BF16)


@each("lossy_tokens lossy_rows", [([(0, 16900)], []), ([], [(0, 0, 64)])])
def test_fallback_scans_many_flags_and_tiles(lossy_tokens, lossy_rows):
    check_fallback((1, 17000, 65, 64), lossy_tokens, lossy_rows)
