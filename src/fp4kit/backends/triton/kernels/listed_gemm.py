"""Runs a list of unrelated NVFP4 x NVFP4 GEMMs in one launch. Each entry has its own tensors and sizes.

Layout. The list, of CAPACITY entries, is passed in the kernel's arguments, so nothing has to be copied from
the host first. Each entry owns a range of programs, and a program takes one tile through all of K. Codes are
plain, scales are in cuBLAS's layout, outputs are float16, and there is no bias or global scale.

Blackwell runs `listed_gemm` and then `repair_list_signs`. The first loads through pointers, because TMA would
need four descriptors for each entry, encoded on every call. Other GPUs run `dequantize_list` and then
`listed_decoding_gemm`.

Bounds. They are those of blackwell_gemm.py and of decoding_gemm.py.
"""

# Triton cannot call `Stride`, so the strides in this file are plain numbers.
# mypy: disable-error-code="arg-type"

import triton
import triton.language as tl

from ....core.problems import Gating
from ..arguments import EntryAddresses, EntrySizes, Geometry, Layout, OperandLayout, PerRow, ProjectionLayout
from .block_scaled import block_scaled_dot, unswizzle_scales
from .decode import decode_and_scale, decode_scales
from .decoding_gemm import decoding_mainloop
from .epilogue import epilogue, split_in_quarters
from .loads import load_codes, load_scales
from .operands import BFLOAT16, FLOAT16, NVFP4, Gemm, Operand, Projection, clamped_range, float_pointers
from .scheduler import Tile
from .signs import repair_gemm

_BLOCK_MN = tl.constexpr(128)  # The tile of `listed_gemm` is square, and as high as a tile of scales.


@triton.jit
def listed_gemm(
    all_ptrs: "tuple[EntryAddresses, ...]",
    all_sizes: "tuple[EntrySizes, ...]",
    CAPACITY: tl.constexpr,
    BLOCK_K: tl.constexpr,
    REHEARSAL: tl.constexpr,
) -> None:
    # Find the entry and the tile.
    ptrs, sizes = _find_entry(all_ptrs, all_sizes, CAPACITY)
    gemm = _entry_gemm(ptrs, sizes, _fp4_x(ptrs, sizes))
    tile = _find_tile(sizes, _BLOCK_MN, _BLOCK_MN, BLOCK_K)
    offs_m = clamped_range(tile.first_m, _BLOCK_MN, sizes.m)
    offs_n = clamped_range(tile.first_n, _BLOCK_MN, sizes.n)

    # Main loop.
    acc = tl.zeros((_BLOCK_MN, _BLOCK_MN), tl.float32)
    for step in range(tile.end_step):
        x = load_codes(gemm.x, offs_m, step, sizes.k, BLOCK_K)
        w = load_codes(gemm.gate.weights, offs_n, step, sizes.k, BLOCK_K)
        x_scales = _load_scale_tiles(gemm.x, tile.first_m, step, sizes.k, BLOCK_K)
        w_scales = _load_scale_tiles(gemm.gate.weights, tile.first_n, step, sizes.k, BLOCK_K)
        acc = block_scaled_dot(x, x_scales, w, w_scales, acc, NVFP4, REHEARSAL)

    # Epilogue, in four subtiles along N.
    quarters = split_in_quarters(acc)
    for i in tl.static_range(4):
        first_n = tile.first_n + i * (_BLOCK_MN // 4)
        epilogue(gemm, tile.first_m, first_n, quarters[i], quarters[i], False, False, True)


@triton.jit
def repair_list_signs(
    all_ptrs: "tuple[EntryAddresses, ...]",
    all_sizes: "tuple[EntrySizes, ...]",
    CAPACITY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Recomputes the outputs that depend on a negative scale, as signs.py explains."""
    ptrs, sizes = _find_entry(all_ptrs, all_sizes, CAPACITY)
    gemm = _entry_gemm(ptrs, sizes, _fp4_x(ptrs, sizes))
    repair_gemm(gemm, tl.program_id(0) - sizes.first_program, False, BLOCK, BLOCK)


@triton.jit
def dequantize_list(
    all_ptrs: "tuple[EntryAddresses, ...]",
    all_sizes: "tuple[EntrySizes, ...]",
    CAPACITY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Writes the activations of every entry to the workspace as bfloat16, which holds them exactly."""
    # Find the entry and the tile.
    ptrs, sizes = _find_entry(all_ptrs, all_sizes, CAPACITY)
    x = _fp4_x(ptrs, sizes)
    program = tl.program_id(0) - sizes.first_program
    steps = tl.cdiv(sizes.k, BLOCK_K)
    offs_m = program // steps * BLOCK_M + tl.arange(0, BLOCK_M)
    step = program % steps
    clamped_m = tl.minimum(offs_m, sizes.m - 1)
    offs_k = step * BLOCK_K + tl.arange(0, BLOCK_K)

    # Decode and store. K is a multiple of 64, and rounding it shows that to the compiler.
    scales = decode_scales(load_scales(x, clamped_m, step, sizes.k, NVFP4, BLOCK_K), NVFP4).to(tl.bfloat16)
    values = decode_and_scale(load_codes(x, clamped_m, step, sizes.k, BLOCK_K), scales)
    mask = (offs_m < sizes.m)[:, None] & (offs_k < sizes.k // 64 * 64)[None, :]
    tl.store(float_pointers(_dequantized_x(ptrs, sizes), offs_m, offs_k, BFLOAT16), values, mask)


@triton.jit
def listed_decoding_gemm(
    all_ptrs: "tuple[EntryAddresses, ...]",
    all_sizes: "tuple[EntrySizes, ...]",
    CAPACITY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PROMOTE_K: tl.constexpr,
) -> None:
    """Runs the main loop of decoding_gemm.py on the activations that `dequantize_list` has written."""
    ptrs, sizes = _find_entry(all_ptrs, all_sizes, CAPACITY)
    gemm = _entry_gemm(ptrs, sizes, _dequantized_x(ptrs, sizes))
    tile = _find_tile(sizes, BLOCK_M, BLOCK_N, BLOCK_K)
    acc = decoding_mainloop(gemm, tile, 1, NVFP4, BFLOAT16, False, True, BLOCK_M, BLOCK_N, BLOCK_K, PROMOTE_K)
    epilogue(gemm, tile.first_m, tile.first_n, acc, acc, False, False, True)


@triton.jit
def _find_entry(
    all_ptrs: "tuple[EntryAddresses, ...]", all_sizes: "tuple[EntrySizes, ...]", CAPACITY: tl.constexpr
) -> tuple[EntryAddresses, EntrySizes]:
    """Returns the last entry that starts at or before this program. A tuple takes only constant indices."""
    ptrs = all_ptrs[0]
    sizes = all_sizes[0]
    for i in tl.static_range(1, CAPACITY):
        if tl.program_id(0) >= all_sizes[i].first_program:
            ptrs = all_ptrs[i]
            sizes = all_sizes[i]
    return ptrs, sizes


@triton.jit
def _find_tile(
    sizes: EntrySizes, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
) -> Tile:
    """The M tiles vary fastest, so that neighbouring programs share their weights in L2."""
    program = tl.program_id(0) - sizes.first_program
    m_tiles = tl.cdiv(sizes.m, BLOCK_M)
    zero = tl.zeros((), tl.int32)  # It stands for the batch, the split and the first step.
    first_m = program % m_tiles * BLOCK_M
    first_n = program // m_tiles * BLOCK_N
    return Tile(zero, first_m, first_n, zero, zero, tl.cdiv(sizes.k, BLOCK_K), sizes.k)


@triton.jit
def _entry_gemm(ptrs: EntryAddresses, sizes: EntrySizes, x: Operand) -> Gemm:
    """Describes an entry in the general form that the shared main loop and epilogue take."""
    w = _fp4_operand(ptrs.w, ptrs.w_scales, sizes.w_stride, sizes.k)
    no_bias = PerRow(0, 0, 0)
    projection = Projection(w, _null(), no_bias)
    layout = ProjectionLayout(w.layout, no_bias)
    out = PerRow(0, sizes.out_stride, FLOAT16)
    geometry = Geometry(x.layout, layout, layout, out, 1, sizes.m, sizes.n, sizes.k, Gating())
    return Gemm(x, projection, projection, ptrs.out, geometry)


@triton.jit
def _fp4_x(ptrs: EntryAddresses, sizes: EntrySizes) -> Operand:
    x: Operand = _fp4_operand(ptrs.x, ptrs.x_scales, sizes.x_stride, sizes.k)
    return x


@triton.jit
def _fp4_operand(codes: tl.tensor, scales: tl.tensor, row_stride: tl.tensor, k: tl.tensor) -> Operand:
    """The scales' strides are those that ../arguments.py gives cuBLAS's layout, with no padding along K."""
    cublas = Layout(0, 16, 256, 4, 8 * k.to(tl.int64), 1, 512, 1024, 2048)
    return Operand(codes, scales, _null(), OperandLayout(_plain(row_stride), cublas, PerRow(0, 0, 0)))


@triton.jit
def _dequantized_x(ptrs: EntryAddresses, sizes: EntrySizes) -> Operand:
    dense = _plain(2 * tl.cast(sizes.k, tl.int64))
    data = ptrs.workspace + sizes.workspace_offset
    return Operand(data, _null(), _null(), OperandLayout(dense, dense, PerRow(0, 0, 0)))


@triton.jit
def _plain(row_stride: tl.tensor) -> Layout:
    return Layout(0, row_stride, 16 * row_stride, 32 * row_stride, 128 * row_stride, 1, 4, 8, 16)


@triton.jit
def _null() -> tl.tensor:
    return tl.zeros((), tl.int64).to(tl.pointer_type(tl.uint8))


@triton.jit
def _load_scale_tiles(
    q: Operand, first_row: tl.tensor, step: tl.tensor, k: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Loads one step's scales of 128 rows. They are contiguous: a tile of 512 bytes for every 64 columns."""
    BYTES: tl.constexpr = 128 * BLOCK_K // 16
    start = q.scales + first_row // 128 * q.layout.scales.rows_128 + step.to(tl.int64) * BYTES
    offsets = tl.arange(0, BYTES)[None, :]
    mask = offsets < tl.minimum(k - step * BLOCK_K, BLOCK_K) // 64 * 512
    tiles = tl.load(tl.multiple_of(start, 16).to(tl.pointer_type(tl.float8e4nv)) + offsets, mask, 0.0)
    return unswizzle_scales(tiles, 1, BLOCK_K // 64)
