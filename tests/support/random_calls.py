"""A random call of each op, with the check of its result against the oracle."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import oracle
import torch
from guard_bands import poisoned
from operands import (
    BF16,
    FLOAT_DTYPES,
    FP16,
    FP32,
    SCALE_BYTES,
    assert_equal,
    assert_fp8_contract,
    assert_fp8_moe_contract,
    assert_grouped_contract,
    assert_linear_contract,
    assert_moe_contract,
    assert_same_bytes,
    assert_swiglu_contract,
)
from random_operands import WEIGHT_STYLES, reaches_far, weighted

import fp4kit


class Setting(NamedTuple):
    """What kernels are compiled for. A run of cases shares it, or each would need a kernel of its own."""

    format: str
    kind: torch.dtype | str
    activations: str | None
    storage: tuple[str, str, str, str]
    k_unit: int

    @classmethod
    def of(cls, seed):
        rng = random.Random(seed)
        format = rng.choice(("nvfp4", "mxfp4"))
        kind = weighted(rng, {BF16: 8, FP16: 4, FP32: 1.5, "nvfp4": 2, "mxfp4": 2})
        activations = weighted(rng, {None: 5, "nvfp4": 1, "mxfp4": 1.5}) if kind in FLOAT_DTYPES else None
        layouts = (
            weighted(rng, {"plain": 8, "cublas": 1.5, "aiter": 1}),
            weighted(rng, {"plain": 12, "aiter": 1}),
        )
        storage = *layouts, weighted(rng, WEIGHT_STYLES), weighted(rng, WEIGHT_STYLES)
        k_unit = weighted(rng, {16: 1.5, 32: 3, 64: 2, 128: 2, 512: 4})
        in_32s = "mxfp4" in (format, kind, activations) or layouts[1] == "aiter"
        if kind in FLOAT_DTYPES and activations is None and rng.random() < 0.3:
            activations = "fp8"
        return cls(format, kind, activations, storage, max(k_unit, 32 * in_32s))

    @property
    def may_use_fp8(self):
        return self.activations == "fp8" or self.format == "mxfp4" in (self.kind, self.activations)

    @property
    def n_unit(self):
        return 16 if self.storage[1] == "aiter" else 1


class Sizes(NamedTuple):
    """N and K count their setting's units."""

    matrices: int
    m: int
    n: int
    k: int


@dataclass
class Call:
    function: Callable
    arguments: tuple
    options: dict
    check: Callable  # takes the result, then the arguments and options
    explain: Callable | None = None  # takes the arguments and options

    def verify(self, result, in_fp8):
        """`in_fp8` is that of the call's explanation on the device."""
        options = self.options
        if options.get("activations") != "fp8":
            self.check(result, *self.arguments, **options)
            return
        settings = "activations", "allow_fp8", "out", "out_dtype"
        options = {name: value for name, value in options.items() if name not in settings}
        if self.function is fp4kit.moe:
            assert_fp8_moe_contract(result, in_fp8, *self.arguments, **options)
            return
        options |= {"heavy_tailed": True, "may_recompute": self.arguments[1].format == "mxfp4"}
        assert_fp8_contract(result, in_fp8, self.function.__name__, *self.arguments, **options)


def _weights(draw, setting, shape, exponent, spread, factor, nan=False, format=None):
    """Block scales reach 2^exponent if they are E8M0, and the global scale brings them to 2^factor."""
    format = format or setting.format
    global_scale = draw.global_scale(shape[:-1], factor - (exponent if format == "mxfp4" else 9))
    scale_bytes = draw.scale_bytes(format, exponent, spread)
    return draw.fp4(format, shape, scale_bytes, global_scale, setting.storage, nan)


def _gate_and_up(draw, setting, shape, weights):
    """`weights` makes them from a shape. They are apart, or views of one tensor."""
    arrangement = draw.choice(("apart", "concatenated", "interleaved"))
    if arrangement == "apart" or setting.storage[:2] != ("plain", "plain"):
        return weights(shape), weights(shape)
    n, fused = shape[-2], weights((*shape[:-2], 2 * shape[-2], shape[-1]))
    rows = (
        (slice(n), slice(n, None))
        if arrangement == "concatenated"
        else (slice(0, None, 2), slice(1, None, 2))
    )
    return tuple(fused[..., own, :] for own in rows)


def _product_operands(draw, setting, tokens_shape):
    """Tokens, a maker of weights, and whether FP8 tensor cores meet the contract on them.

    Any E8M0 byte can come up. Tokens or the global scale then undo it, so that all sums fit float32.
    """
    kind, spread = setting.kind, weighted(draw, {2: 6 if setting.may_use_fp8 else 1, 8: 1, 24: 2, 40: 1})
    far = setting.format == "mxfp4" and draw.chance(0.4)
    exponent = draw.choice((-127, -126, 126, 127, *(draw.randint(-127, 127) for _ in range(8)))) * far
    by_tokens = reaches_far(kind) and setting.activations != "nvfp4"
    exponent = exponent if by_tokens else max(-70, min(exponent, 90))
    tokens_exponent = max(-80, min(-exponent, 100)) * by_tokens
    x = draw.tokens(kind, tokens_shape, tokens_exponent, min(spread, 24), draw.chance(0.05))
    nan, factor = draw.chance(0.08), -tokens_exponent - 4
    return x, lambda shape: _weights(draw, setting, shape, exponent, spread, factor, nan), spread == 2


def _result_options(draw, setting, shape):
    out_dtype = weighted(draw, {None: 6, **dict.fromkeys(FLOAT_DTYPES, 1)})
    out = draw.output(shape, out_dtype or (BF16 if isinstance(setting.kind, str) else setting.kind))
    return {
        "activations": setting.activations,
        "out_dtype": out_dtype,
        "out": out if draw.chance(0.4) else None,
    }


def _as_multiplied(x, options):
    return x if options["activations"] is None else oracle.quantized(x, options["activations"])


def _dense_shapes(draw, setting, sizes):
    n, k = sizes.n * setting.n_unit, sizes.k * setting.k_unit
    if draw.chance(0.2):
        return (sizes.matrices, sizes.m, k), (sizes.matrices, n, k)
    first = math.gcd(sizes.m, 6)
    three_axes, one_axis = draw.chance(0.2), draw.chance(0.5) and sizes.m == 1
    return (first, sizes.m // first, k) if three_axes else (k,) if one_axis else (sizes.m, k), (n, k)


def linear(draw, setting, sizes):
    tokens_shape, shape = _dense_shapes(draw, setting, sizes)
    x, weights, suits_fp8 = _product_operands(draw, setting, tokens_shape)
    options = _result_options(draw, setting, (*tokens_shape[:-1], shape[-2])) | {"allow_fp8": suits_fp8}

    def check(result, x, w, bias, **options):
        assert_linear_contract(result, _as_multiplied(x, options), w, bias)

    return Call(fp4kit.linear, (x, weights(shape), draw.bias(shape)), options, check, fp4kit.explain)


def swiglu(draw, setting, sizes):
    tokens_shape, shape = _dense_shapes(draw, setting, sizes)
    x, weights, suits_fp8 = _product_operands(draw, setting, tokens_shape)
    options = _result_options(draw, setting, (*tokens_shape[:-1], shape[-2])) | {"allow_fp8": suits_fp8}
    options |= {"gate_bias": draw.bias(shape), "up_bias": draw.bias(shape)}

    def check(result, x, gate, up, gate_bias, up_bias, **options):
        assert_swiglu_contract(result, _as_multiplied(x, options), gate, up, gate_bias, up_bias)

    def explain(x, gate, up, gate_bias, **options):
        return fp4kit.explain(x, gate, gate_bias, up=up, **options)

    return Call(fp4kit.swiglu, (x, *_gate_and_up(draw, setting, shape, weights)), options, check, explain)


def grouped_linear(draw, setting, sizes):
    shape = sizes.matrices, sizes.n * setting.n_unit, sizes.k * setting.k_unit
    x, weights, _ = _product_operands(draw, setting, (sizes.m, shape[-1]))
    # A high power leaves most groups empty and one large.
    ends = (torch.rand(sizes.matrices) ** draw.choice((1, 1, 8)) * (sizes.m + 1)).int().sort().values
    if draw.chance(0.6):
        ends[-1] = sizes.m

    def check(result, x, w, offsets, bias, **options):
        assert_grouped_contract(result, _as_multiplied(x, options), w, offsets, bias)

    def explain(x, w, offsets, bias, **options):
        return fp4kit.explain(x, w, bias, offsets=offsets, **options)

    arguments = x, weights(shape), draw.stored(ends.clamp(max=sizes.m)), draw.bias(shape)
    return Call(
        fp4kit.grouped_linear, arguments, _result_options(draw, setting, (sizes.m, shape[1])), check, explain
    )


def moe(draw, setting, sizes):
    experts, n, k = sizes.matrices, sizes.n * setting.n_unit, sizes.k * setting.k_unit
    inner, top_k = min(setting.k_unit, 128) * draw.randint(1, 3), draw.choice((1, 2, 2, 3, 4, 8))
    tokens = (2, sizes.m // 2) if draw.chance(0.2) and sizes.m % 2 == 0 else (sizes.m,)
    exponent, spread = draw.choice((0, 0, draw.randint(-60, 60))), draw.choice((2, 8, 24))

    def weights(shape, format=None):
        """Hidden values stay near 1, so that they fit float16 and meet the clamps."""
        return _weights(draw, setting, shape, exponent, spread, -4, format=format)

    gate, up = _gate_and_up(draw, setting, (experts, inner, k), weights)
    down = weights((experts, n, inner), draw.choice((*[None] * 8, "nvfp4", None if inner % 32 else "mxfp4")))
    ids = (torch.rand(*tokens, top_k) ** draw.choice((1, 1, 4)) * experts).long()
    ids[torch.rand(ids.shape) < draw.choice((0, 0, 0.1, 0.9))] = draw.choice((-1, -(2**31)))
    routing = (
        draw.stored(ids.to(draw.choice((torch.int32, torch.int64)))),
        draw.floats(ids.shape, draw.choice(FLOAT_DTYPES)),
    )
    options = _result_options(draw, setting, (*tokens, n)) | {
        **{f"{name}_bias": draw.bias(w.shape) for name, w in {"gate": gate, "up": up, "down": down}.items()},
        "gating": draw.choice(tuple(oracle.GATINGS)),
        "swiglu_alpha": draw.choice((None, None, 0.5, 3.0)),
        "swiglu_limit": draw.choice((None, 0.75, 10.0)) or (100.0 if setting.kind is FP16 else None),
    }

    def check(result, *arguments, out, out_dtype, **options):
        assert_moe_contract(result, *arguments, **options)

    def explain(x, gate, up, down, ids, _, gate_bias, **options):
        options = {name: options[name] for name in ("up_bias", "activations", "out_dtype", "out")}
        return fp4kit.explain(x, gate, gate_bias, up=up, down=down, topk_ids=ids, **options)

    x = draw.tokens(setting.kind, (*tokens, k))
    return Call(fp4kit.moe, (x, gate, up, down, *routing), options, check, explain)


def _conversion_shape(draw, setting, sizes):
    rows, k = sizes.n * setting.n_unit, sizes.k * setting.k_unit
    shapes = [(rows, k), (rows, k), (sizes.matrices, rows, k), (2, sizes.matrices, rows, k), (k,)]
    return draw.choice(shapes[:-1] if setting.n_unit > 1 else shapes)


def quantize(draw, setting, sizes):
    format, shape = setting.format, _conversion_shape(draw, setting, sizes)
    options = {"scale_layout": draw.choice(("plain", "plain", "cublas", "aiter"))}
    if format == "nvfp4":
        options["global_scale"] = draw.global_scale(shape[:-1], draw.choice((-8, 0, draw.randint(-100, 100))))
    else:
        options["rule"] = draw.choice((None, "even", "floor", "ceil", "rceil"))

    def check(q, x, format, scale_layout, **options):
        codes, scales = oracle.quantize(x, format, **options)
        assert_same_bytes(q.scales.view(torch.uint8), oracle.shuffle_scales(scales, scale_layout))
        assert_same_bytes(q.codes, codes)
        if format == "nvfp4" and options["global_scale"] is None:
            assert_equal(q.global_scale, torch.tensor(oracle.automatic_global_scale(x)))

    return Call(fp4kit.quantize, (draw.any_floats(shape, draw.choice(FLOAT_DTYPES)), format), options, check)


def dequantize(draw, setting, sizes):
    shape, styles = _conversion_shape(draw, setting, sizes), (None, None)
    global_scale = draw.global_scale(shape[:-1], draw.choice((0, 0, draw.randint(-40, 0))))
    scale_bytes = range(draw.choice((253, 256)))
    q = draw.fp4(setting.format, shape, scale_bytes, global_scale, (*setting.storage[:2], *styles))

    def check(result, q, dtype):
        assert_equal(result, oracle.decode(q).float().to(dtype))

    return Call(fp4kit.dequantize, (q, draw.choice(FLOAT_DTYPES)), {}, check)


def nvfp4_group_gemm(draw, _, sizes):
    """The other tasks only hand views to `linear` or `swiglu`."""
    unit, groups = draw.choice((1, 8, 8)), []
    scale_bytes = [byte for byte in SCALE_BYTES["nvfp4"] if byte & 0x7F < 0x38]  # results fit float16
    for index in range(min(sizes.matrices, 40)):
        own = random.Random(index)
        m, n, k = (size if index == 0 else own.randint(1, max(size, 1)) for size in sizes[1:])
        m, n, k = max(m, 1), unit * -(-max(n, 1) // unit), 64 * max(k, 1)
        storage = "cublas", "plain", "dense", "dense"
        a, b = (draw.fp4("nvfp4", (1, rows, k), scale_bytes, None, storage) for rows in (m, n))
        groups.append((a, b, poisoned((1, m, n), FP16, draw.choice(("dense", "aligned")), draw)))

    def blocked(q):
        return q.scales.view(1, -1, q.shape[-1] // 64, 32, 4, 4).permute(3, 4, 1, 5, 2, 0)

    def function(pairs, out):
        groups = [(a, b, c) for (a, b), c in zip(pairs, out, strict=True)]
        tensors = [tuple(part.permute(1, 2, 0) for part in (a.codes, b.codes, c)) for a, b, c in groups]
        sizes = [(a.shape[1], *b.shape[1:], 1) for a, b in pairs]
        scales = [(blocked(a), blocked(b)) for a, b in pairs]
        fp4kit.gpumode.nvfp4_group_gemm((tensors, [None] * len(pairs), scales, sizes))
        return out

    def check(results, pairs, out):
        for result, pair in zip(results, pairs, strict=True):
            assert_linear_contract(result, *pair)

    return Call(function, ([group[:2] for group in groups],), {"out": [c for *_, c in groups]}, check)
