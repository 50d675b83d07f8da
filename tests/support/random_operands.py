"""Operands whose values, strides and addresses all come from a seed. They are made on the CPU."""

import math
import random

import oracle
import torch
from guard_bands import POISON, placed, poisoned
from operands import BF16, FLOAT_DTYPES, FP32, SCALE_BYTES, random_bytes

from fp4kit import FP4Tensor

# Kernels are compiled for the weights' alignment, and unusual weights all take one general kernel.
WEIGHT_STYLES = {"dense": 80, "aligned": 8, "shifted": 3, "padded": 3, "permuted": 3, "repeated": 3}
STYLES = {"dense": 50, "aligned": 15, "shifted": 10, "padded": 10, "permuted": 10, "repeated": 5}
_CODES_BELOW_2 = 0xBB


def weighted(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


class Draw(random.Random):
    """No choice depends on a size, so that a seed gives the same kind of case at any size."""

    def __init__(self, seed, lowest_e8m0=0):
        super().__init__(seed)
        torch.manual_seed(seed)
        self._lowest_e8m0 = lowest_e8m0

    def chance(self, probability):
        return self.random() < probability

    def stored(self, tensor, style=None):
        return placed(tensor, style or weighted(self, STYLES), self)

    def output(self, shape, dtype):
        style = weighted(self, STYLES)
        return poisoned(shape, dtype, "dense" if style == "repeated" else style, self)

    def floats(self, shape, dtype, exponent=0, nan=False):
        values = torch.randn(shape) * 2.0 ** torch.randint(-4, 2, shape) * 2.0**exponent
        return self.stored(_sprinkled(values, math.nan if nan else 0).to(dtype))

    def any_floats(self, shape, dtype):
        """Blocks of every size that the dtype has, with exact ties, zeros, and at times NaN and Inf."""
        info, blocks = torch.finfo(dtype), (*shape[:-1], shape[-1] // 16, 1)
        lowest, highest = int(math.log2(info.smallest_normal * info.eps)), int(math.log2(info.max))
        low, high = sorted(self.randint(lowest, highest) for _ in range(2))
        low, high = self.choice([(low, high), (max(lowest, high - 8), high), (-3, 3)])
        values = torch.randint(-24, 25, shape) / 4 if self.chance(0.3) else torch.randn(shape)
        sizes = torch.randint(low, high + 1, blocks).double().exp2() * (torch.rand(blocks) > 0.05)
        values = (values.unflatten(-1, (blocks[-2], 16)) * sizes).flatten(-2).clamp(info.min, info.max)
        special = self.choice([0, 0, 0, -0.0, math.nan, math.inf, -math.inf, info.max])
        return self.stored(_sprinkled(values, special).to(dtype))

    def bias(self, shape):
        """For weights of `shape`, or None."""
        dtype, whole = self.choice(FLOAT_DTYPES), self.chance(0.7)
        bias = self.floats(shape[:-1] if whole else shape[-2:-1], dtype)
        return bias if self.chance(0.5) else None

    def scale_bytes(self, format, exponent, spread):
        """To draw from: E8M0's up to 2^exponent, and E4M3's all, or a run of them."""
        if format == "mxfp4":
            return range(max(self._lowest_e8m0, 127 + exponent - spread), max(128 + exponent, 2))
        start = self.randrange(0x7F - 8)
        return SCALE_BYTES[format] if self.chance(0.7) else range(start, start + 9)

    def global_scale(self, rows, exponent):
        """About 2^exponent, in any shape that broadcasts; or None, where that is about 1."""
        kind, style = weighted(self, {"one": 6, "rows": 2, "matrices": 2}), weighted(self, STYLES)
        shape = {"one": (), "rows": rows, "matrices": (*rows[:-1], 1)[: len(rows)]}[kind]
        scale = self.stored((1 + torch.rand(shape)) * 2.0**exponent, style)
        return None if self.chance(0.5) and exponent >= -12 and exponent <= 4 else scale

    def fp4(self, format, shape, scale_bytes, global_scale, storage, nan=False):
        """`storage` is the layouts of scales and codes, and then their styles."""
        scale_layout, code_layout, scale_style, code_style = storage
        *rows, k = shape
        codes = random_bytes((*rows, k // 2))
        scales = random_bytes((*rows, k // oracle.BLOCK[format]), scale_bytes)
        if format == "mxfp4" and max(scale_bytes) > 252:  # weights must fit float32
            codes &= _CODES_BELOW_2
        scales = oracle.shuffle_scales(_sprinkled(scales, POISON) if nan else scales, scale_layout, POISON)
        codes = self.stored(oracle.shuffle_codes(codes, code_layout), _allowed(code_style, code_layout))
        scales = self.stored(scales, _allowed(scale_style, scale_layout))
        codes = codes.view(self.choice((torch.uint8, torch.float4_e2m1fn_x2)))
        scales = scales.view(self.choice((torch.uint8, oracle.SCALE_DTYPE[format])))
        return FP4Tensor(
            codes, scales, format, global_scale, scale_layout=scale_layout, code_layout=code_layout
        )

    def tokens(self, kind, shape, exponent=0, spread=24, nan=False):
        """About 2^exponent, which must be 0 unless the kind `reaches_far`."""
        if not isinstance(kind, str):
            return self.floats(shape, kind, exponent, nan)
        layout = weighted(self, {"plain": 6, "cublas": 2, "aiter": 1})
        storage = layout, "plain", weighted(self, STYLES), weighted(self, STYLES)
        global_scale = self.global_scale(shape[:-1], -8 if kind == "nvfp4" else 0)
        return self.fp4(kind, shape, self.scale_bytes(kind, exponent, spread), global_scale, storage, nan)


def reaches_far(kind):
    return kind in (BF16, FP32, "mxfp4")


def _allowed(style, layout):
    """A vendor's buffer is contiguous."""
    return style if layout == "plain" or style == "shifted" else "dense"


def _sprinkled(tensor, value):
    if tensor.numel():
        tensor.view(-1)[torch.randint(tensor.numel(), (2,))] = value
    return tensor
