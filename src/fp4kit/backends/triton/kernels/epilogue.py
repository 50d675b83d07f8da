"""The epilogue that all the GEMMs share: global scales, bias, gating and the store. It also holds split-K.

With split-K, each program stores its raw float32 accumulators into `partials`, a dense array of
[split, batch, projection, M, N]. The kernel `split_k_reduce` then adds them in a fixed order, so that results
are reproducible, and runs the epilogue. Grouped GEMMs never split K.

In this file, accumulators are [M, N]. `up_acc` is read only if GATED. ALIGNED_OUT promises that N is a
multiple of 8 and that the rows of `out` are 16-byte aligned, which lets the compiler vectorize the stores.
"""

import triton
import triton.language as tl

from ..arguments import Addresses, Geometry, Schedule
from .operands import Gemm, Projection, clamped_range, gemm_at, load_biases, load_global_scales, store_floats
from .scheduler import Tile


@triton.jit
def epilogue(
    gemm: Gemm,
    first_m: tl.tensor,
    first_n: tl.tensor,
    acc: tl.tensor,
    up_acc: tl.tensor,
    GATED: tl.constexpr,
    GROUPED: tl.constexpr,
    ALIGNED_OUT: tl.constexpr,
    MAY_BE_FLOAT32: tl.constexpr = True,
) -> None:
    """Turns accumulators that cover all of K into outputs, and stores them."""
    BLOCK_M: tl.constexpr = acc.shape[0]
    BLOCK_N: tl.constexpr = acc.shape[1]
    geometry = gemm.geometry

    # Apply the global scales and the bias.
    x_scales = load_global_scales(gemm.x, clamped_range(first_m, BLOCK_M, geometry.m))
    offs_n = clamped_range(first_n, BLOCK_N, geometry.n)
    values = _scale_and_add_bias(acc, x_scales, gemm.gate, offs_n)

    # Apply the gating. Only grouped GEMMs take any other than plain SwiGLU.
    if GATED and GROUPED:
        limit = geometry.gating.limit
        up = _scale_and_add_bias(up_acc, x_scales, gemm.up, offs_n)
        # These clamps keep NaN, which `tl.minimum` and `tl.maximum` would drop.
        gate = tl.where(values > limit, limit, values)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
        values = gate * _sigmoid(geometry.gating.alpha * gate) * (up + geometry.gating.shift)
    elif GATED:
        values = values * _sigmoid(values) * _scale_and_add_bias(up_acc, x_scales, gemm.up, offs_n)

    # Round to the output's dtype, and store.
    _, mask = _dense_offsets(geometry, first_m, first_n, BLOCK_M, BLOCK_N, ALIGNED_OUT)
    row_ptrs = gemm.out + (first_m + tl.arange(0, BLOCK_M)) * geometry.out.row
    if ALIGNED_OUT:
        row_ptrs = tl.multiple_of(row_ptrs, 16)
    store_floats(row_ptrs, first_n + tl.arange(0, BLOCK_N), values, mask, geometry.out.kind, MAY_BE_FLOAT32)


@triton.jit
def store_tile(
    gemm: Gemm,
    partials: tl.tensor,
    schedule: Schedule,
    tile: Tile,
    acc: tl.tensor,
    up_acc: tl.tensor,
    GATED: tl.constexpr,
    GROUPED: tl.constexpr,
    ALIGNED_OUT: tl.constexpr,
) -> None:
    """Runs the epilogue, or with split-K leaves the accumulators in `partials` for `split_k_reduce`."""
    if GROUPED or schedule.split_k == 1:
        epilogue(gemm, tile.first_m, tile.first_n, acc, up_acc, GATED, GROUPED, ALIGNED_OUT)
    else:
        geometry = gemm.geometry
        offsets, mask = _dense_offsets(
            geometry, tile.first_m, tile.first_n, acc.shape[0], acc.shape[1], ALIGNED_OUT
        )
        matrix = (tile.split * geometry.batches + tile.batch) * (1 + GATED)
        tl.store(_partial_matrix(partials, geometry, matrix, ALIGNED_OUT) + offsets, acc, mask)
        if GATED:
            tl.store(_partial_matrix(partials, geometry, matrix + 1, ALIGNED_OUT) + offsets, up_acc, mask)


@triton.jit
def store_tile_in_quarters(
    gemm: Gemm,
    partials: tl.tensor,
    schedule: Schedule,
    tile: Tile,
    acc: tl.tensor,
    up_acc: tl.tensor,
    GATED: tl.constexpr,
    GROUPED: tl.constexpr,
) -> None:
    """Does the work of `store_tile` for a large tile with aligned outputs, in four subtiles along N."""
    quarters = split_in_quarters(acc)
    up_quarters = split_in_quarters(up_acc)
    for i in tl.static_range(4):
        first_n = tile.first_n + i * (acc.shape[1] // 4)
        subtile = Tile(
            tile.batch, tile.first_m, first_n, tile.split, tile.first_step, tile.end_step, tile.end_k
        )
        store_tile(gemm, partials, schedule, subtile, quarters[i], up_quarters[i], GATED, GROUPED, True)


@triton.jit
def split_k_reduce(
    ptrs: Addresses,
    partials: tl.tensor,
    geometry: Geometry,
    schedule: Schedule,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The second launch of a split-K GEMM. A program finishes one tile of the output."""
    # Find the tile.
    m_tiles = tl.cdiv(geometry.m, BLOCK_M)
    n_tiles = tl.cdiv(geometry.n, BLOCK_N)
    batch_and_m_tile = tl.program_id(0) // n_tiles
    first_n = tl.program_id(0) % n_tiles * BLOCK_N
    batch = batch_and_m_tile // m_tiles
    first_m = batch_and_m_tile % m_tiles * BLOCK_M
    offsets, mask = _dense_offsets(geometry, first_m, first_n, BLOCK_M, BLOCK_N, False)

    # Add the splits, in order.
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    up_acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for split in tl.range(schedule.split_k, loop_unroll_factor=4):
        matrix = (split * geometry.batches + batch) * (1 + GATED)
        acc += tl.load(_partial_matrix(partials, geometry, matrix, False) + offsets, mask, 0.0)
        if GATED:
            up_acc += tl.load(_partial_matrix(partials, geometry, matrix + 1, False) + offsets, mask, 0.0)

    epilogue(gemm_at(ptrs, geometry, batch), first_m, first_n, acc, up_acc, GATED, False, False)


@triton.jit
def split_gate_and_up(acc: tl.tensor, GATED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Separates accumulators whose columns alternate between gate and up. Unless GATED, both are `acc`."""
    if GATED:
        gate, up = acc.reshape(acc.shape[0], acc.shape[1] // 2, 2).split()
    else:
        gate, up = acc, acc
    return gate, up


@triton.jit
def split_in_quarters(acc: tl.tensor) -> tuple[tl.tensor, ...]:
    """Splits accumulators along N. The scales and biases of a whole large tile would not fit in registers."""
    left, right = _split_in_halves(acc)
    first, second = _split_in_halves(left)
    third, fourth = _split_in_halves(right)
    return first, second, third, fourth


@triton.jit
def _split_in_halves(acc: tl.tensor) -> tuple[tl.tensor, ...]:
    left, right = acc.reshape(acc.shape[0], 2, acc.shape[1] // 2).permute(0, 2, 1).split()
    return left, right


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    decay = tl.exp(-tl.abs(x))  # The exponent is never positive, so this cannot overflow.
    return tl.where(x < 0, decay, 1.0) / (1.0 + decay)


@triton.jit
def _scale_and_add_bias(
    acc: tl.tensor, x_scales: tl.tensor, projection: Projection, offs_n: tl.tensor
) -> tl.tensor:
    """Returns `acc * x's global scale * w's global scale + bias`.

    No intermediate value may leave float32's range where the result does not. So a large scale and a small
    one are multiplied with each other first, while two large or two small ones are applied in turn.
    """
    x_scale = x_scales[:, None]
    w_scale = load_global_scales(projection.weights, offs_n)[None, :]
    one_is_small = (tl.abs(x_scale) < 1.0) != (tl.abs(w_scale) < 1.0)
    scaled = tl.where(one_is_small, acc * (x_scale * w_scale), acc * w_scale * x_scale)
    return scaled + load_biases(projection, offs_n)[None, :]


@triton.jit
def _dense_offsets(
    geometry: Geometry,
    first_m: tl.tensor,
    first_n: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ALIGNED_OUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a tile's offsets in a dense [M, N] matrix, and the mask of those that lie inside it."""
    offs_m = first_m + tl.arange(0, BLOCK_M)
    offs_n = first_n + tl.arange(0, BLOCK_N)
    # The rounding leaves N as it is, and shows the compiler that it is a multiple of 8.
    n = geometry.n // 8 * 8 if ALIGNED_OUT else geometry.n
    mask = (offs_m < geometry.m)[:, None] & (offs_n < n)[None, :]
    return (offs_m.to(tl.int64) * n)[:, None] + offs_n[None, :], mask


@triton.jit
def _partial_matrix(
    partials: tl.tensor, geometry: Geometry, index: tl.tensor, ALIGNED_OUT: tl.constexpr
) -> tl.tensor:
    """Returns a pointer to one [M, N] matrix of `partials`. `index` counts [split, batch, projection]."""
    start = partials.to(tl.pointer_type(tl.float32)) + index.to(tl.int64) * geometry.m * geometry.n
    return tl.multiple_of(start, 16) if ALIGNED_OUT else start
