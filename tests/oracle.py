"""What each op must give, from ml_dtypes' number types and the layouts' offset formulas.

Nothing here calls fp4kit: of an FP4Tensor, only the attributes are read.
"""

import math

import ml_dtypes
import numpy as np
import torch

BLOCK = {"nvfp4": 16, "mxfp4": 32}
SCALE_DTYPE = {"nvfp4": torch.float8_e4m3fn, "mxfp4": torch.float8_e8m0fnu}
SCALE_PADDING = {"cublas": (128, 4), "aiter": (256, 8)}
SCALE_FILL = {"cublas": 0, "aiter": 0x7F}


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


def shuffle_scales(scales, layout, fill=None):
    """Bytes [..., rows, columns] in `layout`, padded with `fill` or else as its vendor does."""
    if layout == "plain":
        return scales
    scales = torch.atleast_2d(scales)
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
        offsets = _scale_offsets(q.scale_layout, math.prod(codes.shape[-2:-1]), columns, device)
        scales = scales.reshape(*codes.shape[:-2], -1)[..., offsets].view(*codes.shape[:-1], columns)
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


def swiglu(x, gate, up, gate_bias=None, up_bias=None):
    """Like `linear`: the errors of the two float32 linears, carried through a float32 activation."""
    eps, steepest_silu, activation_roundings = torch.finfo(torch.float32).eps, 1.1, 4
    (g, g_error), (u, u_error) = linear(x, gate, gate_bias), linear(x, up, up_bias)
    g_error, u_error = g_error + eps * g.abs(), u_error + eps * u.abs()
    silu = g * g.sigmoid()
    exact = silu * u
    error = steepest_silu * g_error * (u.abs() + u_error) + silu.abs() * u_error
    return exact, error + activation_roundings * eps * exact.abs()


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
        (quotients, scales), nan_byte = _power_of_two(blocks, amax, rule or "even"), 0xFF
    finite = np.isfinite(amax)
    nibbles = np.where(finite, round_to_codes(quotients), 0).reshape(*rows, k)
    return torch.from_numpy(pack(nibbles)), torch.from_numpy(np.where(finite, scales, nan_byte)[..., 0])
