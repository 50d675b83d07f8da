"""What each op must give, from ml_dtypes' number types and the layouts' offset formulas.

Nothing here calls fp4kit: of an FP4Tensor, only the attributes are read.
"""

import itertools
import math

import ml_dtypes
import numpy as np
import torch

BLOCK = {"nvfp4": 16, "mxfp4": 32}
SCALE_DTYPE = {"nvfp4": torch.float8_e4m3fn, "mxfp4": torch.float8_e8m0fnu}
SCALE_PADDING = {"cublas": (128, 4), "aiter": (256, 8)}
SCALE_FILL = {"cublas": 0, "aiter": 0x7F}
GATINGS = {"swiglu": (1.0, math.inf, 0.0), "gpt-oss": (1.702, 7.0, 1.0)}  # alpha, limit, and a shift of up
_EPS = torch.finfo(torch.float32).eps


def _table(dtype, size):
    return torch.from_numpy(np.arange(size, dtype=np.uint8).view(dtype).astype(np.float64))


CODE_VALUES = _table(ml_dtypes.float4_e2m1fn, 16)
SCALE_VALUES = {"nvfp4": _table(ml_dtypes.float8_e4m3fn, 256), "mxfp4": _table(ml_dtypes.float8_e8m0fnu, 256)}


def pack(nibbles):
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def unpack(codes):
    return torch.stack((codes & 15, codes >> 4), -1).flatten(-2)


def _grid(rows, columns, device):
    return torch.arange(rows, device=device)[:, None], torch.arange(columns, device=device)


def _padded_shape(layout, rows, columns):
    row_multiple, column_multiple = SCALE_PADDING[layout]
    return rows + -rows % row_multiple, columns + -columns % column_multiple


def _scale_offsets(layout, rows, columns, device):
    r, c = _grid(rows, columns, device)
    width = _padded_shape(layout, rows, columns)[1]
    if layout == "cublas":
        return 512 * (r // 128 * (width // 4) + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
    tile = 32 * width * (r // 32) + 256 * (c // 8)
    return tile + 64 * (c % 4) + 4 * (r % 16) + 2 * (c % 8 // 4) + r % 32 // 16


def _aiter_code_offsets(rows, columns, device):
    r, c = _grid(rows, columns, device)
    return 16 * columns * (r // 16) + 256 * (c // 16) + 16 * (r % 16) + c % 16


def shuffle_scales(scales, layout, fill=None, separately=False):
    """Bytes [..., rows, columns] in `layout`, padded with `fill` or else as its vendor does.

    aiter takes a stack as one matrix, unless its matrices are given to it `separately`.
    """
    if layout == "plain":
        return scales
    scales = torch.atleast_2d(scales)
    if layout == "aiter" and not separately:
        scales = scales.flatten(0, -2)
    *batch, rows, columns = scales.shape
    padded = _padded_shape(layout, rows, columns)
    flat = scales.new_full((*batch, math.prod(padded)), SCALE_FILL[layout] if fill is None else fill)
    flat[..., _scale_offsets(layout, rows, columns, scales.device)] = scales
    return flat.view(*batch, *padded)


def shuffle_codes(codes, layout):
    if layout == "plain":
        return codes
    flat = codes.flatten(-2).clone()
    flat[..., _aiter_code_offsets(*codes.shape[-2:], codes.device)] = codes
    return flat.view(codes.shape)


def decode(q):
    """The float64 values of an FP4Tensor in any layout, or of a float tensor, on its device."""
    if isinstance(q, torch.Tensor):
        return q.detach().double()
    codes, scales, block = q.codes.view(torch.uint8), q.scales.view(torch.uint8), BLOCK[q.format]
    device, columns = codes.device, codes.shape[-1] * 2 // block
    if codes.numel() == 0:
        return torch.zeros((*codes.shape[:-1], columns * block), dtype=torch.float64, device=device)
    if q.code_layout == "aiter":
        codes = codes.flatten(-2)[..., _aiter_code_offsets(*codes.shape[-2:], device)]
    if q.scale_layout != "plain":
        as_one_matrix = q.scale_layout == "aiter" and scales.dim() <= 2
        batch = () if as_one_matrix else codes.shape[:-2]
        offsets = _scale_offsets(q.scale_layout, math.prod(codes.shape[len(batch) : -1]), columns, device)
        scales = scales.reshape(*batch, -1)[..., offsets].view(*codes.shape[:-1], columns)
    values = CODE_VALUES.to(device)[unpack(codes).int()].unflatten(-1, (columns, block))
    values = values.mul_(SCALE_VALUES[q.format].to(device)[scales.int()].unsqueeze(-1)).flatten(-2)
    return values if q.global_scale is None else values.mul_(q.global_scale.detach().unsqueeze(-1))


def linear(x, w, bias=None):
    """The float64 result, and the error that the contract allows before the last rounding."""
    x, w = decode(x), decode(w)
    exact = x @ w.mT
    if bias is not None:
        exact += decode(bias).unsqueeze(-2) if bias.dim() == 2 else decode(bias)
    return exact, 2.0**-13 * (x.abs() @ w.abs().mT)


def swiglu(x, gate, up, gate_bias=None, up_bias=None, alpha=1.0, limit=math.inf, shift=0.0):
    return gated(linear(x, gate, gate_bias), linear(x, up, up_bias), alpha, limit, shift)


def gated(gate, up, alpha=1.0, limit=math.inf, shift=0.0):
    """Takes two results of `linear`, and carries their errors through a float32 activation.

    Clamping enlarges no error, and alpha only stretches the SiLU, which keeps its steepest slope.
    """
    steepest_silu, activation_roundings = 1.1, 4
    (g, g_error), (u, u_error) = _in_float32(*gate), _in_float32(*up)
    g, u = torch.where(g > limit, limit, g), torch.where(u.abs() > limit, u.sign() * limit, u) + shift
    silu = g * (alpha * g).sigmoid()
    exact = silu * u
    error = steepest_silu * g_error * (u.abs() + u_error) + silu.abs() * u_error
    return exact, error + activation_roundings * _EPS * exact.abs()


def _in_float32(exact, error):
    return exact, error + _EPS * exact.abs()


def bias_of(expert, bias, w):
    return None if bias is None else bias.expand(w.shape[:-1])[expert]


def grouped_linear(x, w, offsets, bias=None):
    """`linear` for each group, and exact zeros after the last."""
    x, w = decode(x), decode(w)
    exact, error = x.new_zeros(2, len(x), w.shape[1])
    for group, (start, end) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
        if end > start:
            exact[start:end], error[start:end] = linear(x[start:end], w[group], bias_of(group, bias, w))
    return exact, error


def moe(
    x,
    gate,
    up,
    down,
    topk_ids,
    topk_weights,
    *,
    gate_bias=None,
    up_bias=None,
    down_bias=None,
    gating="swiglu",
    swiglu_alpha=None,
    swiglu_limit=None,
    activations=None,
    activation_rule=None,
    rounds_slots=False,
):
    """Like `linear`, for a layer of experts. A token with an id past the last expert is NaN.

    Rounding and quantizing are not continuous, so each hidden value is followed as the range of all that the
    contract lets it become. The result is that of the ranges' middles.
    """
    alpha, limit, shift = GATINGS[gating]
    activation = swiglu_alpha or alpha, swiglu_limit or limit, shift
    is_float = isinstance(x, torch.Tensor)
    tokens = quantized(x, activations, activation_rule) if activations and is_float else decode(x)
    gate, up, down = decode(gate), decode(up), decode(down)
    tokens = tokens.unsqueeze(-2).expand(*topk_ids.shape, tokens.shape[-1])
    choosers = {e: topk_ids == e for e in topk_ids.unique().tolist() if 0 <= e < len(gate)}

    hidden, slack = tokens.new_zeros(2, *topk_ids.shape, gate.shape[1])
    for e, slots in choosers.items():
        biases = bias_of(e, gate_bias, gate), bias_of(e, up_bias, up)
        hidden[slots], slack[slots] = swiglu(tokens[slots], gate[e], up[e], *biases, *activation)
    hidden_dtype = x.dtype if is_float else torch.bfloat16
    low, high = ((hidden + side * slack).float().to(hidden_dtype).double() for side in (-1, 1))
    if activations and hidden.numel():
        ends = _quantized_range(low.cpu(), high.cpu(), activations, activation_rule)
        low, high = (end.to(hidden.device) for end in ends)
    middle, radius = (low + high) / 2, (high - low) / 2

    values, errors = tokens.new_zeros(2, *topk_ids.shape, down.shape[1])
    for e, slots in choosers.items():
        values[slots], error = _in_float32(*linear(middle[slots], down[e], bias_of(e, down_bias, down)))
        errors[slots] = error + (1 + 2.0**-12) * radius[slots] @ down[e].abs().T
    if rounds_slots:
        errors += 2.0**-8 * (values.abs() + errors) + 2.0**-126
    values[topk_ids.long() >= len(gate)] = math.nan
    weights = torch.where(topk_ids < 0, 0, decode(topk_weights)).unsqueeze(-1)
    roundings = topk_ids.shape[-1] * _EPS * (values.abs() + errors)
    return (weights * values).sum(-2), (weights.abs() * (errors + roundings)).sum(-2)


def quantized(x, format, rule=None):
    """The float64 values that a float tensor has after `quantize`."""
    codes, scales = quantize(x, format, rule)
    values = CODE_VALUES[unpack(codes).int()]
    values *= SCALE_VALUES[format][scales.int()].repeat_interleave(BLOCK[format], -1)
    return (values * (float(automatic_global_scale(x)) if format == "nvfp4" else 1)).to(x.device)


def _quantized_range(low, high, format, rule):
    """The least and most that each element can be after `quantize`, if it lies from `low` to `high` before.

    The global scale and the block scales rise with the magnitudes. With one block scale, a code is monotonic
    in its element and in the global scale. So each possible block scale is tried, at the ends of both.
    """
    assert rule != "mse", "its block scales do not rise with the magnitudes"
    sizes = torch.maximum(low, -high), torch.maximum(-low, high)
    smallest, largest = (size.clamp(min=2.0**-126) for size in sizes)  # a block of zeros has its own rule
    g = [float(automatic_global_scale(size)) if format == "nvfp4" else 1.0 for size in (smallest, largest)]
    first, last = quantize(smallest, format, rule, g[1])[1], quantize(largest, format, rule, g[0])[1]
    candidates = []
    for step in range(int((last - first).max()) + 1):
        scale = SCALE_VALUES[format][torch.minimum(first.int() + step, last)]
        scale = scale.repeat_interleave(BLOCK[format], -1)
        for end, divisor in itertools.product((low, high), g):
            nibbles = round_to_codes((end.float() / (scale * divisor).float()).numpy())
            candidates += [CODE_VALUES[torch.from_numpy(nibbles).int()] * scale * factor for factor in g]
    return torch.stack(candidates).aminmax(dim=0)


def round_to_codes(values):
    """NumPy floats to E2M1 nibbles."""
    return values.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)


def automatic_global_scale(x):
    magnitudes = x.float().abs().cpu().numpy()
    amax = magnitudes[np.isfinite(magnitudes)].max(initial=np.float32(0))
    # A ratio that underflows must not become a zero divisor.
    return max(amax / np.float32(2688), np.float32(2.0**-149)) if amax else np.float32(1)


def _modelopt(blocks, amax, g):
    """ModelOpt's NVFP4 rule, in its order of float32 operations."""
    scale = (amax / (np.float32(6) * g)).clip(2.0**-9, 448)
    scale = np.where(amax == 0, np.float32(1), scale).astype(ml_dtypes.float8_e4m3fn)
    # Zeros stay zeros where the divisor underflows.
    return np.where(blocks == 0, blocks, blocks / (scale.astype(np.float32) * g)), scale.view(np.uint8)


def _power_of_two(blocks, amax, rule):
    """With amax = m 2^e, the scale is 2^(e - 2), or twice that if the rule rounds m up."""
    fraction, exponent = np.frexp(amax.astype(np.float64))
    m, e = 2 * fraction, exponent - 1
    bump = {"floor": 0, "even": m >= 1.75, "rceil": m > 1.5, "ceil": m > 1}[rule]
    byte = np.where(amax == 0, 0, (e - 2 + bump + 127).clip(0, 254))
    return blocks / np.exp2(byte - 127.0), byte.astype(np.uint8)


def _least_squares(blocks, plain, format, g):
    """The rule "mse": of the scale bytes near the plain rule's, the one whose float32 values err least.

    A tie goes to the plain rule's byte, and otherwise to the lowest.
    """
    below, above, lowest, highest = {"nvfp4": (2, 6, 1, 0x7E), "mxfp4": (1, 1, 0, 0xFE)}[format]
    steps = [0, *range(-below, 0), *range(1, above + 1)]
    candidates = np.stack([plain.astype(int) + step for step in steps]).clip(lowest, highest)
    scales = SCALE_VALUES[format].float().numpy()[candidates]
    quotients = np.where(blocks == 0, blocks, blocks / (scales * g))
    values = CODE_VALUES.float().numpy()[round_to_codes(quotients)] * scales * g
    best = np.square(values.astype(np.float64) - blocks).sum(-1, keepdims=True).argmin(0)[None]
    quotients, scale_bytes = (np.take_along_axis(own, best, 0)[0] for own in (quotients, candidates))
    return quotients, scale_bytes.astype(np.uint8)


@np.errstate(all="ignore")
def quantize(x, format, rule=None, global_scale=None):
    """Packed codes and plain scale bytes, on the CPU. A block with NaN or Inf is zeros with a NaN scale."""
    *rows, k = x.shape
    blocks = x.float().cpu().numpy().reshape(*rows, k // BLOCK[format], BLOCK[format])
    amax = np.abs(blocks).max(-1, keepdims=True)
    if format == "nvfp4":
        g = automatic_global_scale(x) if global_scale is None else global_scale
        g = torch.as_tensor(g, dtype=torch.float32).cpu().numpy()[..., None, None]
        (quotients, scales), nan_byte = _modelopt(blocks, amax, g), 0x7F
    else:
        g, plain_rule = np.float32(1), "even" if rule in (None, "mse") else rule
        (quotients, scales), nan_byte = _power_of_two(blocks, amax, plain_rule), 0xFF
    if rule == "mse":
        quotients, scales = _least_squares(blocks, scales, format, g)
    finite = np.isfinite(amax)
    nibbles = np.where(finite, round_to_codes(quotients), 0).reshape(*rows, k)
    return torch.from_numpy(pack(nibbles)), torch.from_numpy(np.where(finite, scales, nan_byte)[..., 0])
