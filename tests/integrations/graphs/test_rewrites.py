"""The rewrites keep a trace's results, and apply exactly where they should."""

import pytest
import torch
import torch.nn.functional as F

from fp4kit.integrations.graphs import fused_ops, rewrites, tracing

pytestmark = pytest.mark.once_on_cpu


def rewritten(function, shapes, device, dtype=torch.float32):
    """Traces the function, checks the rewritten trace on other values, and names the fused ops in it."""
    generator = torch.Generator().manual_seed(0)

    def draw():
        return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]

    inputs = draw()
    result = torch.empty_like(function(*(own.clone() for own in inputs)))
    trace = tracing.trace(lambda: result.copy_(function(*inputs)), result.device, [result, *inputs])
    rewrites.rewrite(trace, rewrites.ALL)
    others = draw()
    for own, other in zip(inputs, others, strict=True):
        own.copy_(other)
    trace.function()()
    if dtype == torch.float32:
        torch.testing.assert_close(result, function(*others))
    else:
        exact = function(*(own.double() for own in others))
        assert (result - exact).norm() <= 1.25 * (function(*others) - exact).norm()
    targets = [node.target for node in trace.graph.nodes]
    return [own.__name__ for own in targets if getattr(own, "__module__", None) == fused_ops.__name__]


def normalized(x, power=2, axis=-1):
    x = x.float()
    return x * torch.rsqrt(x.pow(power).mean(axis, keepdim=True) + 1e-6)


def written_meanwhile(x, w):
    result = normalized(x)
    x.add_(1)
    return w * result


def written_inside(x, w):
    variance = x.pow(2).mean(-1, keepdim=True)
    variance.add_(1)
    return w * (x * torch.rsqrt(variance + 1e-6))


NORMS = {
    "llama": lambda x, w: w * normalized(x).to(x.dtype),
    "gpt-oss": lambda x, w: (w * normalized(x)).to(x.dtype),
    "gemma": lambda x, w: (normalized(x) * (1 + w.float())).type_as(x),
    "no weight": lambda x, w: normalized(x).to(x.dtype),
    "gated": lambda x, w: normalized(x).to(x.dtype) * x.sigmoid(),
    "transposed": lambda x, w: (w * normalized(x.transpose(0, 1))).to(x.dtype).transpose(0, 1).reshape(-1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("norm", NORMS)
def test_norms(norm, dtype, device):
    assert rewritten(NORMS[norm], [(3, 5, 64), (64,)], device, dtype) == ["rms_norm"]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w: x * torch.pow(x.pow(2).mean(-1, keepdim=True) + 1e-6, -0.5) * w, ["rms_norm"]),
        (written_meanwhile, ["rms_norm"]),  # Only the weight stays apart.
        (written_inside, []),
        (lambda x, w: w * normalized(x, power=4), []),
        (lambda x, w: w * normalized(x, axis=1), []),
        (lambda x, w: x * torch.rsqrt((x + w).pow(2).mean(-1, keepdim=True) + 1e-6), []),
        (lambda x, w: x * torch.rsqrt(torch.add(x.pow(2).mean(-1, keepdim=True), 0.5, alpha=2)), []),
    ],
)
def test_other_forms_of_a_norm(function, expected, device):
    assert rewritten(function, [(3, 5, 64), (64,)], device) == expected


def by_sum(x, cos, sin, sign=-1):
    first, second = x[..., :16], x[..., 16:]
    return x * cos + torch.cat((-second, first) if sign < 0 else (second, -first), dim=-1) * sin


def by_halves(x, cos, sin):
    first, second = torch.chunk(x, 2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(("rotate", "size"), [(by_sum, 32), (by_halves, 16)])
def test_rotations_share_their_matrix(rotate, size, rows, dtype, device):
    def both(q, k, cos, sin):
        return torch.cat([rotate(own, cos.unsqueeze(1), sin.unsqueeze(1)) for own in (q, k)], 1)

    shapes = (3, 4, 1, 32), (3, 2, 1, 32), (rows, 1, size), (rows, 1, size)
    assert rewritten(both, shapes, device, dtype) == ["rotation_matrix", "rotate", "rotate"]


@pytest.mark.parametrize(
    ("function", "x", "angles"),
    [
        (by_sum, (3, 4, 2, 32), (3, 1, 2, 32)),
        (by_sum, (3, 4, 1, 32), (3, 4, 1, 32)),
        (by_sum, (1, 4, 1, 32), (3, 1, 1, 32)),
        (by_sum, (3, 4, 1, 48), (3, 1, 1, 48)),
        (lambda *args: by_sum(*args, sign=1), (3, 4, 1, 32), (3, 1, 1, 32)),
    ],
    ids=["two tokens", "angles for each head", "broadcast", "uneven", "backwards"],
)
def test_near_misses_of_a_rotation(function, x, angles, device):
    assert rewritten(function, (x, angles, angles), device) == []


def repeated(x):
    return x[:, :, None, :, :].expand(-1, -1, 3, -1, -1).reshape(len(x), -1, *x.shape[2:])


def tiled(x):
    return x[:, None].expand(-1, 3, -1, -1, -1).reshape(len(x), -1, *x.shape[2:])


def attend(q, k, v, mask, **options):
    return F.scaled_dot_product_attention(q, k, v, mask > -1, **options)


ATTENTIONS = {
    "repeated": lambda q, k, v, mask: attend(q, repeated(k), repeated(v), mask, scale=0.3),
    "tiled": lambda q, k, v, mask: attend(q, tiled(k), tiled(v), mask),
    "grouped": lambda q, k, v, mask: attend(q, k, v, mask, enable_gqa=True),
    "packed": lambda q, k, v, mask: attend(q.view(2, 2, 3, 64), k, v, mask).reshape(q.shape),
}
ATTENTION_SHAPES = (2, 6, 1, 64), (2, 2, 256, 64), (2, 2, 256, 64), (2, 1, 1, 256)


@pytest.mark.parametrize("attention", ATTENTIONS)
def test_attention(attention, device):
    assert rewritten(ATTENTIONS[attention], ATTENTION_SHAPES, device) == ["additive_mask", "attention"]


@pytest.mark.parametrize("has_cudnn", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_attention_in_16_bits(dtype, has_cudnn, device):
    """The scores would overflow float16. The probabilities and the result are each rounded once."""
    torch.manual_seed(0)
    q, k, v, mask = (torch.randn(shape).to(device, dtype) for shape in ATTENTION_SHAPES)
    q, k, scale = 128 * q, 128 * k, 2.0**-17
    backends = torch.nn.attention.SDPBackend
    with torch.nn.attention.sdpa_kernel([backends.MATH, *[backends.CUDNN_ATTENTION] * has_cudnn]):
        found = fused_ops.attention(q, k, v, fused_ops.additive_mask(mask > -1, dtype), scale)
    exact = attend(q.double(), k.double(), v.double(), mask, scale=scale, enable_gqa=True)
    assert (found - exact).norm() < torch.finfo(dtype).eps * exact.norm()


def test_attention_with_a_mask_for_each_head_stays(device):
    assert rewritten(ATTENTIONS["repeated"], (*ATTENTION_SHAPES[:3], (2, 6, 1, 256)), device) == []


@pytest.mark.parametrize(("repeat", "count"), [(repeated, 2), (tiled, 0)])
def test_attention_that_is_written_out(repeat, count, device):
    def function(q, k, v, mask):
        return torch.matmul((torch.matmul(q, repeat(k).transpose(2, 3)) / 8 + mask).softmax(-1), repeat(v))

    assert rewritten(function, ATTENTION_SHAPES, device) == ["grouped_matmul"] * count


def test_equal_operators_are_merged_only_if_no_write_tells_them_apart(device):
    def function(x):
        before, first, second = x.exp(), x.sin(), x.sin()
        first.mul_(2)
        x[0].add_(1)
        return before * x.exp() + first * second

    assert rewritten(function, [(3, 8)], device) == []
