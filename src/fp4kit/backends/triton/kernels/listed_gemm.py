"""Unrelated NVFP4 x NVFP4 products in one launch, each with its own tensors and sizes.

The list is in the arguments, so a launch needs no copy from the host. Scales are in cuBLAS's layout.

`listed_gemm` is for FP4 tensor cores. It loads through pointers, as TMA would need four descriptors for each
product, encoded on every call. Other GPUs expand the tokens, and then take decoding_gemm.py's loop.

A program takes one tile through all of K. The bounds are those of blackwell_gemm.py and decoding_gemm.py.
"""

# Strides are plain constants here, as Triton cannot call `Stride`.
# mypy: disable-error-code="arg-type"

import triton
import triton.language as tl

from ....core.problems import Gating
from ..arguments import Geometry, Layout, ListedAddresses, ListedSizes, OperandLayout, PerRow
from .block_scaled import block_scaled_dot, scales_of_tiles
from .decode import scale_values, scaled_values
from .decoding_gemm import decoded_sums
from .loads import load_codes, load_scales
from .operands import BFLOAT16, FLOAT16, NVFP4, LinearArgs, Operand, Projection, clamped_range, float_pointers
from .signs import repair_strip
from .tiles import Tile, quarters_of, store_outputs

_SIDE = tl.constexpr(128)  # of listed_gemm's tile, which is the height of the scales' tiles


@triton.jit
def listed_gemm(
    addresses: "tuple[ListedAddresses, ...]",
    sizes: "tuple[ListedSizes, ...]",
    CAPACITY: tl.constexpr,
    STEP_K: tl.constexpr,
    REHEARSAL: tl.constexpr,
) -> None:
    a, s = _own_entry(addresses, sizes, CAPACITY)
    p, tile = _product(a, s, _fp4(a.x, a.x_scales, s.x_pitch, s.k)), _own_tile(s, _SIDE, _SIDE, STEP_K)
    tokens, rows = (
        clamped_range(tile.first_token, _SIDE, s.tokens),
        clamped_range(tile.first_row, _SIDE, s.rows),
    )
    sums = tl.zeros((_SIDE, _SIDE), tl.float32)
    for step in range(tile.end_step):
        x, w = load_codes(p.x, tokens, step, s.k, STEP_K), load_codes(p.gate.weights, rows, step, s.k, STEP_K)
        x_scales = _load_tiled_scales(p.x, tile.first_token, step, s.k, STEP_K)
        w_scales = _load_tiled_scales(p.gate.weights, tile.first_row, step, s.k, STEP_K)
        sums = block_scaled_dot(x, x_scales, w, w_scales, sums, NVFP4, REHEARSAL)
    quarters = quarters_of(sums)
    for i in tl.static_range(4):
        first_row = tile.first_row + i * (_SIDE // 4)
        store_outputs(p, tile.first_token, first_row, quarters[i], quarters[i], False, False, True)


@triton.jit
def repair_listed_signs(
    addresses: "tuple[ListedAddresses, ...]",
    sizes: "tuple[ListedSizes, ...]",
    CAPACITY: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    """See signs.py."""
    a, s = _own_entry(addresses, sizes, CAPACITY)
    p = _product(a, s, _fp4(a.x, a.x_scales, s.x_pitch, s.k))
    repair_strip(p, tl.program_id(0) - s.first_program, False, STRIP, STRIP)


@triton.jit
def expand_listed_tokens(
    addresses: "tuple[ListedAddresses, ...]",
    sizes: "tuple[ListedSizes, ...]",
    CAPACITY: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP_K: tl.constexpr,
) -> None:
    a, s = _own_entry(addresses, sizes, CAPACITY)
    x, program, steps = (
        _fp4(a.x, a.x_scales, s.x_pitch, s.k),
        tl.program_id(0) - s.first_program,
        tl.cdiv(s.k, STEP_K),
    )
    tokens, step = program // steps * TOKENS + tl.arange(0, TOKENS), program % steps
    sources, columns = tl.minimum(tokens, s.tokens - 1), step * STEP_K + tl.arange(0, STEP_K)
    scales = scale_values(load_scales(x, sources, step, s.k, NVFP4, STEP_K), NVFP4).to(tl.bfloat16)
    values = scaled_values(load_codes(x, sources, step, s.k, STEP_K), scales)
    inside = (tokens < s.tokens)[:, None] & (columns < s.k // 64 * 64)[None, :]
    tl.store(float_pointers(_expanded(a, s), tokens, columns, BFLOAT16), values, inside)


@triton.jit
def listed_decoding_gemm(
    addresses: "tuple[ListedAddresses, ...]",
    sizes: "tuple[ListedSizes, ...]",
    CAPACITY: tl.constexpr,
    TOKENS: tl.constexpr,
    LINES: tl.constexpr,
    STEP_K: tl.constexpr,
    RUN_K: tl.constexpr,
) -> None:
    a, s = _own_entry(addresses, sizes, CAPACITY)
    p, tile = _product(a, s, _expanded(a, s)), _own_tile(s, TOKENS, LINES, STEP_K)
    sums = decoded_sums(p, tile, 1, NVFP4, BFLOAT16, False, True, TOKENS, LINES, STEP_K, RUN_K)
    store_outputs(p, tile.first_token, tile.first_row, sums, sums, False, False, True)


@triton.jit
def _own_entry(
    addresses: "tuple[ListedAddresses, ...]", sizes: "tuple[ListedSizes, ...]", CAPACITY: tl.constexpr
) -> tuple[ListedAddresses, ListedSizes]:
    a, s = addresses[0], sizes[0]
    for i in tl.static_range(1, CAPACITY):
        if tl.program_id(0) >= sizes[i].first_program:
            a, s = addresses[i], sizes[i]
    return a, s


@triton.jit
def _own_tile(s: ListedSizes, TOKENS: tl.constexpr, ROWS: tl.constexpr, STEP_K: tl.constexpr) -> Tile:
    """Neighbouring programs share their weights."""
    program, token_tiles = tl.program_id(0) - s.first_program, tl.cdiv(s.tokens, TOKENS)
    zero = tl.zeros((), tl.int32)
    return Tile(
        zero,
        program % token_tiles * TOKENS,
        program // token_tiles * ROWS,
        zero,
        zero,
        tl.cdiv(s.k, STEP_K),
        s.k,
    )


@triton.jit
def _product(a: ListedAddresses, s: ListedSizes, x: Operand) -> LinearArgs:
    w, none = _fp4(a.w, a.w_scales, s.w_pitch, s.k), PerRow(0, 0, 0)
    projection, out = Projection(w, _null(), none), PerRow(0, s.out_pitch, FLOAT16)
    g = Geometry(x.layout, w.layout, none, w.layout, none, out, 1, s.tokens, s.rows, s.k, Gating())
    return LinearArgs(x, projection, projection, a.out, g)


@triton.jit
def _fp4(codes: tl.tensor, scales: tl.tensor, pitch: tl.tensor, k: tl.tensor) -> Operand:
    """As arguments.py describes plain codes, and scales in cuBLAS's layout with no padding along K."""
    tiles = Layout(0, 16, 256, 4, 8 * k.to(tl.int64), 1, 512, 1024, 2048)
    return Operand(codes, scales, _null(), OperandLayout(_plain(pitch), tiles, PerRow(0, 0, 0)))


@triton.jit
def _expanded(a: ListedAddresses, s: ListedSizes) -> Operand:
    layout = _plain(2 * tl.cast(s.k, tl.int64))
    return Operand(a.workspace + s.expanded, _null(), _null(), OperandLayout(layout, layout, PerRow(0, 0, 0)))


@triton.jit
def _plain(pitch: tl.tensor) -> Layout:
    return Layout(0, pitch, 16 * pitch, 32 * pitch, 128 * pitch, 1, 4, 8, 16)


@triton.jit
def _null() -> tl.tensor:
    return tl.zeros((), tl.int64).to(tl.pointer_type(tl.uint8))


@triton.jit
def _load_tiled_scales(
    q: Operand, first_row: tl.tensor, step: tl.tensor, k: tl.tensor, STEP_K: tl.constexpr
) -> tl.tensor:
    BYTES: tl.constexpr = 128 * STEP_K // 16
    start = q.scales + first_row // 128 * q.layout.scales.rows_128 + step.to(tl.int64) * BYTES
    places = tl.arange(0, BYTES)[None, :]
    inside = places < tl.minimum(k - step * STEP_K, STEP_K) // 64 * 512
    tiles = tl.load(tl.multiple_of(start, 16).to(tl.pointer_type(tl.float8e4nv)) + places, inside, 0.0)
    return scales_of_tiles(tiles, 1, STEP_K // 64)
