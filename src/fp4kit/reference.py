"""The plain PyTorch definition of every op: the oracle, and the path of devices without kernels.

Work proceeds a panel of rows at a time, so scratch memory grows with neither the weights nor the tokens.
"""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import torch

from . import formats, layouts
from .formats import FORMATS, MXFP4, NVFP4, Format
from .problems import Combination, Gathered, Gathering, Gating, Product
from .tensor import FP4Tensor

_PANEL_ELEMENTS = 1 << 20
_PRODUCT_COLUMNS = 1024  # square panels decode each operand the fewest times
# Offsets from the default scale byte that rule "mse" tries. The default is first, so it wins ties.
_MSE_OFFSETS = {NVFP4: (0, -2, -1, 1, 2, 3, 4, 5, 6), MXFP4: (0, -1, 1)}

_Index = tuple[int | slice, ...]


def quantize(
    x: torch.Tensor,
    format: str = "nvfp4",
    rule: str | None = None,
    global_scale: torch.Tensor | None = None,
    scale_layout: str = "plain",
) -> FP4Tensor:
    spec, x = FORMATS[format], x.detach()
    if spec is NVFP4 and global_scale is None:
        global_scale = automatic_global_scale(x)
    *rows, k = x.shape
    codes = x.new_empty((*rows, k // 2), dtype=torch.uint8)
    scales = x.new_empty((*rows, k // spec.block), dtype=torch.uint8)
    row_scales = (x.new_ones((), dtype=torch.float32) if global_scale is None else global_scale).expand(rows)
    for panel in _panels(x.shape):
        blocks = x[panel].float().unflatten(-1, (-1, spec.block))
        nibbles, scale_bytes = _quantize_blocks(
            blocks, spec, rule, row_scales[panel].detach()[..., None, None]
        )
        codes[panel] = (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).flatten(-2)
        scales[panel] = scale_bytes.squeeze(-1)
    if scale_layout != "plain":
        scales = layouts._SCALE_SHUFFLES[scale_layout].apply(torch.atleast_2d(scales))
    return FP4Tensor(codes, scales.view(spec.scale_dtype), format, global_scale, scale_layout=scale_layout)


def dequantize(q: FP4Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    result = torch.empty(q.shape, dtype=dtype, device=q.device)
    for panel in _panels(q.shape, _row_multiple(q)):
        result[panel] = _values(q[panel], torch.float32)
    return result


def product(problem: Product) -> torch.Tensor:
    """Sums in float64, which neither TF32 settings nor autocast can degrade."""
    x, w = problem.x, problem.w
    if problem.activations is not None:
        assert isinstance(x, torch.Tensor)
        x = quantize(x, problem.activations)
    projections = [
        (q, None if bias is None else bias.detach().expand(w.shape[:-1]))
        for q, bias in ((w, problem.bias), (problem.up, problem.up_bias))
        if q is not None
    ]
    result, gating = w.codes.new_empty(problem.result_shape, dtype=problem.result_dtype), problem.gating
    if problem.offsets is None:
        _multiply(x, projections, gating, result)
    elif (runs := groups(problem.offsets, len(result))) is None:
        result.fill_(math.nan)
    else:
        x = x._plain() if isinstance(x, FP4Tensor) else x
        result.zero_()
        for group, rows in runs:
            own = [(q[group], None if bias is None else bias[group]) for q, bias in projections]
            _multiply(x[rows], own, gating, result[rows])
    return result if problem.out is None else problem.out.copy_(result)


def groups(offsets: torch.Tensor, tokens: int) -> list[tuple[int, slice]] | None:
    """Those that have rows, with their rows. Invalid offsets raise on the CPU, and elsewhere give None."""
    if offsets.is_meta or not (tokens or offsets.is_cpu):  # reading a GPU's would break a graph's capture
        return []
    runs = list(enumerate(itertools.pairwise([0, *offsets.tolist()])))
    for group, (start, end) in runs:
        if not start <= end <= tokens:
            if offsets.device.type != "cpu":
                return None
            raise ValueError(
                f"offsets must not fall, and must lie from 0 to the {tokens} rows of x, "
                f"got offsets[{group}] = {end}" + (f" after {start}" if group else "")
            )
    return [(group, slice(start, end)) for group, (start, end) in runs if end > start]


def gated(gate: torch.Tensor, up: torch.Tensor, gating: Gating | None) -> torch.Tensor:
    alpha, limit, shift = gating or Gating()
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * (alpha * gate).sigmoid() * (up + shift if shift else up)


def gather(problem: Gathering) -> Gathered:
    x, ids, experts = problem
    check_ids(ids, experts)
    (order, offsets, positions), top_k = sort_slots(ids, experts), max(ids.shape[-1], 1)

    def rows(tensor: torch.Tensor) -> torch.Tensor:
        return (
            tensor.detach().reshape(math.prod(x.shape[:-1]), tensor.shape[-1]).index_select(0, order // top_k)
        )

    if isinstance(x, torch.Tensor):
        return Gathered(rows(x), offsets, positions)
    global_scale = x.global_scale
    if global_scale is not None:
        common = global_scale.numel() == 1
        global_scale = (
            global_scale.view(()) if common else rows(global_scale.expand(x.shape[:-1])[..., None])[:, 0]
        )
    tokens = x._like(rows(x.codes.view(torch.uint8)), rows(x._scale_bytes()), global_scale)
    return Gathered(tokens, offsets, positions)


def sort_slots(ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The slots in the order of their experts, the end of each expert's, and each slot's place in it."""
    slots = ids.flatten()
    keys, order = slots.masked_fill(slots < 0, experts).clamp(max=experts).sort(stable=True)
    counting = partial(torch.arange, device=ids.device)
    offsets = torch.searchsorted(keys, counting(experts, dtype=keys.dtype), right=True, out_int32=True)
    positions = torch.empty_like(order, dtype=torch.int32).scatter_(0, order, counting(order.shape[0]).int())
    return order, offsets, positions


def check_ids(ids: torch.Tensor, experts: int) -> None:
    if ids.device.type == "cpu" and ids.numel() and (largest := int(ids.max())) >= experts:
        raise ValueError(f"topk_ids must be below the number of experts, {experts}, got {largest}")


def combine(problem: Combination) -> torch.Tensor:
    values, ids, weights, positions, experts, dtype, out = problem
    rows = values if positions is None else values.index_select(0, positions)
    terms = rows.view(*ids.shape, values.shape[-1]) * weights.detach().float().unsqueeze(-1)
    terms.masked_fill_((ids < 0).unsqueeze(-1), 0).masked_fill_((ids >= experts).unsqueeze(-1), math.nan)
    result = sum(terms.unbind(-2), values.new_zeros(problem.result_shape))
    return result.to(dtype) if out is None else out.copy_(result)


def _multiply(
    x: torch.Tensor | FP4Tensor,
    projections: list[tuple[FP4Tensor, torch.Tensor | None]],
    gating: Gating | None,
    out: torch.Tensor,
) -> None:
    shape = projections[0][0].shape
    for panel in _product_panels(shape[:-1], shape[-1], max(_row_multiple(q) for q, _ in projections)):
        weights = [q[panel]._plain() for q, _ in projections]
        biases = [None if bias is None else bias[panel] for _, bias in projections]
        _multiply_panel(x[panel[:-1]], weights, biases, gating, out[panel[:-1]][..., panel[-1]])


def _multiply_panel(
    x: torch.Tensor | FP4Tensor,
    weights: list[FP4Tensor],
    biases: list[torch.Tensor | None],
    gating: Gating | None,
    out: torch.Tensor,
) -> None:
    """Second weights are the up projection's."""
    *batch, rows, k = weights[0].shape
    for panel in _product_panels(x.shape[:-1], k, _row_multiple(x), rows):
        part, entries = x[panel], panel[: len(batch)]
        tokens = part._plain() if isinstance(part, FP4Tensor) else part.detach()
        sums = out.new_zeros((len(weights), *out[panel].shape), dtype=torch.float64).unbind()
        for start in range(0, k, _PRODUCT_COLUMNS):
            columns = _columns(tokens, start)
            for own, w in zip(sums, weights, strict=True):
                own += columns @ _columns(w[entries], start).mT
        for own, bias in zip(sums, biases, strict=True):
            if bias is not None:
                own += bias[entries] if bias[entries].dim() == 1 else bias[entries].unsqueeze(-2)
        out[panel] = sums[0] if len(sums) == 1 else gated(sums[0], sums[1], gating)


def _product_panels(rows: tuple[int, ...], k: int, row_multiple: int, sums: int = 1) -> Iterator[_Index]:
    """Each row has a run of columns, or its `sums`, in float64, which counts double."""
    return _panels((*rows, 2 * max(min(k, _PRODUCT_COLUMNS), sums)), row_multiple)


def _columns(x: torch.Tensor | FP4Tensor, start: int) -> torch.Tensor:
    """One run of them, in float64."""
    end = start + _PRODUCT_COLUMNS
    if isinstance(x, torch.Tensor):
        return x[..., start:end].double()
    block, codes, scales = FORMATS[x.format].block, x.codes.view(torch.uint8), x._scale_bytes()
    part = x._like(
        codes[..., start // 2 : end // 2], scales[..., start // block : end // block], x.global_scale
    )
    return _values(part, torch.float64)


def _panels(shape: tuple[int, ...], row_multiple: int = 1) -> Iterator[_Index]:
    """Indices of all axes but the last that cover `shape` in pieces of about _PANEL_ELEMENTS."""
    if 0 in shape:
        return
    rank = len(shape) - 1
    if rank == 0:
        yield ()
        return
    axis = next((axis for axis in range(rank) if math.prod(shape[axis + 1 :]) <= _PANEL_ELEMENTS), rank - 1)
    step = max(1, _PANEL_ELEMENTS // math.prod(shape[axis + 1 :]))
    if axis == rank - 1:
        step += -step % row_multiple
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step), *[slice(None)] * (rank - 1 - axis))


def _row_multiple(q: torch.Tensor | FP4Tensor) -> int:
    """Panels of a shuffled tensor hold whole tiles of every layout."""
    return 1 if isinstance(q, torch.Tensor) or q.scale_layout == q.code_layout == "plain" else 128


def _values(q: FP4Tensor, dtype: torch.dtype) -> torch.Tensor:
    q, spec = q._plain(), FORMATS[q.format]
    codes = q.codes.view(torch.uint8)
    elements = _e2m1_values(torch.stack((codes & 15, codes >> 4), -1).flatten(-2)).to(dtype)
    scales = _scale_values(q.scales.view(torch.uint8), spec).to(dtype)
    values: torch.Tensor = (
        elements.unflatten(-1, (scales.shape[-1], spec.block)) * scales.unsqueeze(-1)
    ).flatten(-2)
    return values if q.global_scale is None else values * q.global_scale.detach().unsqueeze(-1)


def _e2m1_values(nibbles: torch.Tensor) -> torch.Tensor:
    # With its sign and magnitude moved to these float16 bits, a code reads as its value times 2^-14.
    wide = nibbles.to(torch.int16)
    return ((wide & 8) << 12 | (wide & 7) << 9).view(torch.float16) * 2.0**14


def _e2m1_nibbles(quotients: torch.Tensor) -> torch.Tensor:
    """Round to nearest, ties to the even code, saturating at 6. NaN becomes a zero."""
    size, magnitudes = quotients.abs(), formats.E2M1_VALUES[:8]
    nibbles = quotients.signbit().to(torch.uint8) << 3
    for code, (below, above) in enumerate(itertools.pairwise(magnitudes), start=1):
        midpoint = (below + above) / 2
        nibbles += size > midpoint if code % 2 else size >= midpoint
    return nibbles


def _scale_values(scale_bytes: torch.Tensor, spec: Format) -> torch.Tensor:
    return scale_bytes.view(spec.scale_dtype).float()


def automatic_global_scale(x: torch.Tensor) -> torch.Tensor:
    amax = x.new_zeros((), dtype=torch.float32)
    for panel in _panels(x.shape):
        amax = torch.maximum(amax, x[panel].abs().nan_to_num(0.0, 0.0).amax().float())
    # On a GPU, torch divides by a Python number by multiplying with its reciprocal.
    ratio = amax / torch.full_like(amax, formats.E2M1_MAX * formats.E4M3_MAX)
    return torch.where(amax == 0, 1.0, ratio.clamp(min=2.0**-149))


def _quantize_blocks(
    blocks: torch.Tensor, spec: Format, rule: str | None, global_scale: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """float32 [..., block] to codes [..., block] and scale bytes [..., 1]."""
    amax = blocks.abs().amax(-1, keepdim=True)
    valid = amax.isfinite()
    if spec is NVFP4:
        valid &= (amax == 0) | ((global_scale > 0) & global_scale.isfinite())
        scale_bytes, nan_byte = _e4m3_scale_bytes(amax, global_scale), formats.E4M3_NAN_BYTE
    else:
        carry = formats.MX_RULE_CARRY["even" if rule in (None, "mse") else rule]
        scale_bytes, nan_byte = _e8m0_scale_bytes(amax, carry), formats.E8M0_NAN_BYTE
    if rule == "mse":
        scale_bytes = _least_squares_scale_bytes(blocks, scale_bytes, spec, global_scale)
    nibbles = _divide_and_round(blocks, _scale_values(scale_bytes, spec) * global_scale)
    return torch.where(valid, nibbles, 0), torch.where(valid, scale_bytes, nan_byte)


def _divide_and_round(blocks: torch.Tensor, divisor: torch.Tensor) -> torch.Tensor:
    # The sign is the element's own, even where the quotient is 0 / 0.
    return _e2m1_nibbles((blocks / divisor).copysign(blocks))


def _e4m3_scale_bytes(amax: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    ratio = (amax / (formats.E2M1_MAX * global_scale)).clamp(formats.E4M3_SMALLEST, formats.E4M3_MAX)
    return torch.where(amax == 0, formats.E4M3_ONE_BYTE, ratio.to(torch.float8_e4m3fn).view(torch.uint8))


def _e8m0_scale_bytes(amax: torch.Tensor, carry: int) -> torch.Tensor:
    # The largest code, 6, has exponent 2.
    return (((amax.view(torch.int32) + carry) >> 23) - 2).clamp(0, 254).to(torch.uint8)


def _least_squares_scale_bytes(
    blocks: torch.Tensor, default: torch.Tensor, spec: Format, global_scale: torch.Tensor
) -> torch.Tensor:
    lowest, highest = (1, formats.E4M3_NAN_BYTE - 1) if spec is NVFP4 else (0, formats.E8M0_NAN_BYTE - 1)
    best, least = default, torch.full_like(default, math.inf, dtype=torch.float64)
    for offset in _MSE_OFFSETS[spec]:
        candidate = (default.int() + offset).clamp(lowest, highest).to(torch.uint8)
        scale = _scale_values(candidate, spec)
        restored = (
            _e2m1_values(_divide_and_round(blocks, scale * global_scale)).float() * scale * global_scale
        )
        error = (restored.double() - blocks).square()
        while error.shape[-1] > 1:  # a fixed order of summation gives the same bytes on every device
            error = error[..., 0::2] + error[..., 1::2]
        best, least = torch.where(error < least, candidate, best), torch.fmin(error, least)
    return best
