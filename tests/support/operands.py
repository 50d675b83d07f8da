"""Operands for the tests, and checks of results against the oracle.

Random data comes from torch's CPU generator, which every test starts from the same seed, so that every
device gets the same values.
"""

import contextlib
import inspect
import math
import re

import fp8_oracle
import oracle
import pytest
import torch

from fp4kit import FP4Tensor, quantize
from fp4kit.core.problems import Epilogue, Linear, LinearList, Projection
from fp4kit.dispatch import routing
from fp4kit.runtime.device import BLACKWELL, gpu_facts, is_gpu

BF16, FP16, FP32 = FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# What `random_tokens` takes: a float dtype or an FP4 format.
TOKEN_KINDS = (*FLOAT_DTYPES, "nvfp4", "mxfp4")
SCALE_LAYOUTS = ("plain", "cublas", "aiter")
# Pairs of a scale layout and a code layout.
SHUFFLED_LAYOUTS = [("cublas", "plain"), ("aiter", "plain"), ("plain", "aiter"), ("aiter", "aiter")]
ARRANGEMENTS = ("padded_rows", "odd_row_stride", "misaligned", "transposed", "column_strided")

# A token count and dtype for each kernel that Hopper takes.
ROUTES = {"gemv": (3, BF16), "gemm": (70, BF16), "float32": (5, FP32)}
each_route = pytest.mark.parametrize(("m", "dtype"), ROUTES.values(), ids=ROUTES)
few_and_many_tokens = pytest.mark.parametrize("m", [3, 70])
# On a GPU, a layer of experts has a route of its own for a token or two.
each_moe_route = pytest.mark.parametrize("m", [1, 2, 19])

_POISON = 0xFF  # NaN in every float dtype and as either kind of scale
_GUARD_ELEMENTS = 1024
_MAX_FP8_MOE_ERROR = 0.03
SCALE_BYTES = {
    "nvfp4": [byte for byte in range(256) if byte & 0x7F != 0x7F],
    "mxfp4": range(127 - 24, 127),  # more binades than E4M3 has; sums of all 254 would overflow
}


def runs_hopper_kernels():
    hopper = torch.cuda.is_available() and gpu_facts(torch.device("cuda", 0)).is_hopper
    return hopper and routing.forced.get() in (None, "cuda")


def checks_content(device):
    """Whether invalid ids and offsets raise. They give NaN on a GPU, and on a CPU that stands in for one."""
    return not is_gpu(torch.device(device))


def lowest_e8m0(device):
    """In a rehearsal, Triton emulates FP4 tensor cores, and reads the byte 0 as a scale of 0."""
    gpu = gpu_facts(torch.device("cuda", 0)) if device == "cuda" else None
    return int(gpu is not None and gpu.rehearses and gpu.architecture in (*BLACKWELL, "gfx950"))


def each(name, values):
    """`parametrize` with readable ids for dtypes, shapes and functions."""
    names = tuple(name.split())
    texts = (value.__name__ if inspect.isfunction(value) else str(value) for value in values)
    # An address would differ between xdist's workers, which must all collect the same ids.
    ids = [re.sub(r" at 0x\w+|torch\.|[ ']", "", text) for text in texts]
    return pytest.mark.parametrize(names if len(names) > 1 else name, values, ids=ids)


def random_bytes(shape, choices=range(256)):
    return torch.tensor(choices, dtype=torch.uint8)[torch.randint(len(choices), shape, dtype=torch.int32)]


def random_global_scale(shape, device):
    """No powers of two; brings weights with full-range E4M3 scales to about 1, so results fit float16."""
    return ((1 + torch.rand(shape)) * 2.0**-10).to(device)


def random_fp4(
    format,
    shape,
    device,
    *,
    scale_bytes=None,
    code_bytes=range(256),
    global_scale="auto",
    scale_layout="plain",
    code_layout="plain",
):
    """All 16 codes with every finite E4M3 scale or 24 binades of E8M0, and NaN in any padding.

    `scale_bytes` and `code_bytes` are sequences to draw from instead. `global_scale` "auto" is a random
    scalar for NVFP4 and None for MXFP4.
    """
    *rows, k = shape
    codes = random_bytes((*rows, k // 2), code_bytes)
    scales = random_bytes((*rows, k // oracle.BLOCK[format]), scale_bytes or SCALE_BYTES[format])
    if isinstance(global_scale, str):
        global_scale = random_global_scale((), device) if format == "nvfp4" else None
    return FP4Tensor(
        oracle.shuffle_codes(codes, code_layout).to(device),
        oracle.shuffle_scales(scales, scale_layout, _POISON).to(device).view(oracle.SCALE_DTYPE[format]),
        format,
        global_scale,
        scale_layout=scale_layout,
        code_layout=code_layout,
    )


def constant_fp4(format, shape, device, code, scale, global_scale=None):
    """Every element is the E2M1 value `code`, and every block scale is `scale`."""
    nibble = oracle.CODE_VALUES.tolist().index(code)
    byte = oracle.SCALE_VALUES[format].tolist().index(scale)
    return random_fp4(
        format, shape, device, scale_bytes=[byte], code_bytes=[nibble * 0x11], global_scale=global_scale
    )


def random_floats(shape, dtype, device):
    return (torch.randn(shape) * 2.0 ** torch.randint(-4, 2, shape)).to(dtype).to(device)


def random_tokens(kind, shape, device):
    return random_fp4(kind, shape, device) if isinstance(kind, str) else random_floats(shape, kind, device)


def offsets_of(sizes, device):
    return torch.tensor(sizes, dtype=torch.int32).cumsum(0, dtype=torch.int32).to(device)


def random_experts(format, device, experts=5, k=128, inner=64, n=72, **options):
    """Gate, up and down. The options are those of `random_fp4`."""
    shapes = (experts, inner, k), (experts, inner, k), (experts, n, inner)
    return [random_fp4(format, shape, device, **options) for shape in shapes]


def random_biases(gate, up, down, dtype=BF16):
    """As keyword arguments of `moe`."""
    projections = {"gate_bias": gate, "up_bias": up, "down_bias": down}
    return {name: 4 * random_floats(w.shape[:-1], dtype, w.device) for name, w in projections.items()}


def random_routing(tokens, device, experts=5, top_k=3):
    """Each token's distinct ids, and weights that do not sum to 1. `tokens` is a shape."""
    ids = torch.rand(*tokens, experts).argsort(-1)[..., :top_k].contiguous()
    return ids.to(device), (0.1 + torch.rand(ids.shape)).to(device)


def random_list(sizes, device):
    """A `LinearList` with these (M, N, K), whose outputs hold NaN."""

    def product(m, n, k):
        options = {"scale_layout": "cublas", "global_scale": None, "scale_bytes": range(0x40)}
        x, w = (random_fp4("nvfp4", (rows, k), device, **options) for rows in (m, n))
        return Linear(
            x,
            Projection(w),
            epilogue=Epilogue(FP16),
            out=torch.full((m, n), math.nan, dtype=FP16, device=device),
        )

    return LinearList(product(*own) for own in sizes)


def poison_experts(w, experts):
    """In place, so that any result that they reach is NaN."""
    w.codes.view(torch.uint8)[experts] = _POISON
    w.scales.view(torch.uint8)[experts] = _POISON
    if w.global_scale is not None and w.global_scale.dim() == 2:
        w.global_scale[experts] = math.nan


def quantize_on_cpu(x, *args, **options):
    """Even while a GPU's back end is forced."""
    with routing.use_backend(None):
        return quantize(x.cpu(), *args, **options)


def _poisoned_view(shape, dtype, device, arrangement):
    """A view of `shape` in the middle of a poisoned buffer, and that buffer's bytes."""
    *batch, rows, columns = shape if len(shape) > 1 else (1, *shape)
    row_stride, column_stride = {
        "contiguous": (columns, 1),
        "misaligned": (columns, 1),
        "padded_rows": (columns + 64, 1),
        "odd_row_stride": (columns + 1, 1),
        "transposed": (1, rows),
        "column_strided": (2 * columns, 2),
    }[arrangement]
    matrix = max(rows * row_stride, columns * column_stride)
    strides = [matrix * math.prod(batch[axis + 1 :]) for axis in range(len(batch))]
    strides = [*strides, row_stride, column_stride][-len(shape) :]
    size = matrix * math.prod(batch) + 2 * _GUARD_ELEMENTS
    buffer = torch.full((size * dtype.itemsize,), _POISON, dtype=torch.uint8, device=device)
    offset = _GUARD_ELEMENTS + (arrangement == "misaligned")
    return buffer.view(dtype).as_strided(shape, strides, offset), buffer


def _bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def arrange(tensor, arrangement):
    """The same values with other strides or alignment, and poison between and around them."""
    bits = _bits(tensor)
    view, _ = _poisoned_view(bits.shape, bits.dtype, bits.device, arrangement)
    return view.copy_(bits).view(tensor.dtype)


def arrange_fp4(q, codes="contiguous", scales="contiguous"):
    return FP4Tensor(arrange(q.codes, codes), arrange(q.scales, scales), q.format, q.global_scale)


@contextlib.contextmanager
def guarded_output(shape, dtype, device, arrangement="contiguous"):
    """An output full of NaN. Leaving the block checks that nothing beside it was written."""
    out, buffer = _poisoned_view(shape, dtype, device, arrangement)
    yield out
    outside = buffer.clone()
    _bits(outside.view(dtype)).as_strided(shape, out.stride(), out.storage_offset()).fill_(-1)
    assert (outside == _POISON).all(), "bytes outside the output were written"


def assert_equal(actual, expected):
    """Equal shapes, dtypes and values, on any devices. NaN equals NaN, and -0 equals 0."""
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def assert_same_bytes(actual, expected):
    """For two tensors, or for two FP4Tensors, padding included."""
    if not isinstance(expected, FP4Tensor):
        assert actual.dtype == expected.dtype
        assert_equal(_bits(actual), _bits(expected))
        return
    for name in ("format", "scale_layout", "code_layout"):
        assert getattr(actual, name) == getattr(expected, name)
    assert_same_bytes(actual.scales, expected.scales)
    assert_same_bytes(actual.codes, expected.codes)
    assert (actual.global_scale is None) == (expected.global_scale is None)
    if expected.global_scale is not None:
        assert_equal(actual.global_scale, expected.global_scale)


def assert_linear_contract(result, x, w, bias=None):
    """Each element is within `eps |ref| + smallest subnormal + 2^-13 sum|x w|` of float64."""
    assert_within(result, *oracle.linear(x, w, bias))


def assert_swiglu_contract(result, x, gate, up, gate_bias=None, up_bias=None):
    assert_within(result, *oracle.swiglu(x, gate, up, gate_bias, up_bias))


def assert_grouped_contract(result, x, w, offsets, bias=None):
    assert_within(result, *oracle.grouped_linear(x, w, offsets, bias))
    assert not result[max(offsets.tolist(), default=0) :].any(), "rows past the last offset are not zeros"


def assert_moe_contract(result, *operands, **options):
    """With FP4 activations the float32 sum can lie at the very end of its range, and is rounded there."""
    # The contract lets any kernel round the slots of a bfloat16 layer. Only Hopper's do, so the others are
    # held to the tighter bound.
    is_bfloat16 = isinstance(operands[0], torch.Tensor) and operands[0].dtype == result.dtype == BF16
    middle, radius = oracle.moe(*operands, rounds_slots=is_bfloat16 and runs_hopper_kernels(), **options)
    assert_within(result, middle, radius * (1 + torch.finfo(result.dtype).eps / 2))


def assert_fp8_contract(result, in_fp8, op, *operands, heavy_tailed=False, may_recompute=False, **biases):
    """Checks `linear`, `swiglu` or `grouped_linear` with `activations="fp8"`, on random data.

    With `may_recompute`, an element may instead be that of the exact route, as for extreme MXFP4 scales.
    """
    assert_within(result, *getattr(fp8_oracle.GUARANTEE, op)(*operands, **biases))
    exact = getattr(oracle, op)(*operands, **biases)
    rounded = fp8_oracle.ROUNDED
    if heavy_tailed:
        rounded = rounded._replace(sum_error=fp8_oracle.HEAVY_TAILED_SUM_ERROR)
    expected = getattr(rounded, op)(*operands, **biases) if in_fp8 else exact
    if may_recompute:
        recomputed = _is_within(result, *exact)
        expected = [torch.where(recomputed, *pair) for pair in zip(exact, expected, strict=True)]
    assert_within(result, *expected)


def assert_fp8_moe_contract(result, in_fp8, *operands, **options):
    """The bound is wide, so the result must also be near one of the routes that round, in norm.

    A hidden value may round to its neighbour. If each did so at random, the error would be 3.8%.
    """
    assert_within(result, *fp8_oracle.moe(fp8_oracle.GUARANTEE, fp8_oracle.GUARANTEE, *operands, **options))
    if not in_fp8:
        assert_moe_contract(result, *operands, **options)
        return
    info, shares = torch.finfo(result.dtype), []
    for route in fp8_oracle.moe_routes(*operands, **options):
        judged = route.isfinite() & result.isfinite()
        errors = (result - route)[judged].abs() - info.eps * info.smallest_normal
        shares.append(float(errors.clamp(min=0).norm() / route[judged].norm().clamp(min=2.0**-1000)))
    assert min(shares) <= _MAX_FP8_MOE_ERROR, shares


def assert_sorted_by_expert(gathered, x, ids, experts):
    rows, offsets, positions = gathered
    keys = [id if 0 <= id < experts else math.inf for id in ids.flatten().tolist()]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    assert offsets.tolist() == [sum(key <= expert for key in keys) for expert in range(experts)]
    assert_equal(positions[order], torch.arange(len(keys), dtype=torch.int32))
    assert_same_bytes(rows, x[[slot // ids.shape[-1] for slot in order]])


def _bound(dtype, exact, error):
    info = torch.finfo(dtype)
    return error + info.eps * exact.abs() + info.eps * info.smallest_normal


def _is_within(result, exact, error):
    got, bound = result.detach().double(), _bound(result.dtype, exact, error)
    overflowed = (exact.abs() + bound > torch.finfo(result.dtype).max) & (got == exact.sign() * math.inf)
    return torch.where(exact.isnan(), got.isnan(), ((got - exact).abs() <= bound) | overflowed)


def assert_within(result, exact, error):
    """`error` is what each element may be off by before its last rounding."""
    assert result.shape == exact.shape
    assert result.device == exact.device
    right = _is_within(result, exact, error)
    if not right.all():
        bound = _bound(result.dtype, exact, error)
        wrong = (~right).nonzero()
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong)} of {tuple(right.shape)} elements break the contract, at indices from "
            f"{wrong.amin(0).tolist()} to {wrong.amax(0).tolist()}. At {first}: got {result[first].item()}, "
            f"expected {exact[first].item()} +- {bound[first].item():.3g}"
        )
