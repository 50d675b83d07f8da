"""What only the quantizing kernel can get wrong: groups of rows, and its division by multiplying."""

import pytest
import torch
from operands import ARRANGEMENTS, BF16, FLOAT_DTYPES, SCALE_LAYOUTS, arrange, assert_same_bytes, each

from fp4kit import quantize, reference
from fp4kit.backends.cuda import convert
from fp4kit.core.problems import Quantization
from fp4kit.dispatch import plan_cache
from fp4kit.reference.verify import moved

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("force", "poisoned_allocations")]


@pytest.fixture
def grouped_rows(monkeypatch):
    monkeypatch.setattr(convert, "_LARGE_ELEMENTS", 0)
    monkeypatch.setattr(convert, "_LARGE_ROWS", 0)
    monkeypatch.setattr(plan_cache.quantize, "_plans", {})


@each("dtype", FLOAT_DTYPES)
@each("scale_layout", SCALE_LAYOUTS)
@each("rows", [1, 2, 35, 132, 257])
@pytest.mark.usefixtures("grouped_rows")
def test_groups_of_rows(dtype, scale_layout, rows):
    x = torch.randn(3, rows, 80).to(dtype)
    for global_scale in None, torch.tensor(0.01), torch.rand(3, rows) + 0.01:
        on_gpu = None if global_scale is None else global_scale.cuda()
        q = quantize(x.cuda(), "nvfp4", global_scale=on_gpu, scale_layout=scale_layout)
        assert_same_bytes(q, reference.quantize(x, "nvfp4", None, global_scale, scale_layout))


@each("arrangement", ARRANGEMENTS)
@pytest.mark.usefixtures("grouped_rows")
def test_groups_of_strided_rows(arrangement):
    x = torch.randn(2, 23, 48).to(BF16)
    assert_same_bytes(quantize(arrange(x.cuda(), arrangement), "nvfp4"), reference.quantize(x))


@each("architecture", ["sm_90", "sm_80", "sm_100"])
def test_mse_has_a_kernel_that_gives_the_bytes_of_the_reference(device, as_chip, architecture, format):
    """Some rows are zeros, and some have a global scale that cannot be used."""
    as_chip(architecture)
    x = torch.randn(512, 256) * 2.0 ** torch.randint(-12, 12, (512, 1))
    scales = torch.rand(512)
    x[:4], scales[:8] = 0, torch.tensor([0, -1, torch.inf, torch.nan]).repeat(2)
    problem = Quantization(x, format, "mse", scales if format == "nvfp4" else None)
    on_gpu = moved(problem, torch.device(device, 0))
    plan = plan_cache.quantize.plan(on_gpu)
    assert plan.explanation.backend == "cuda"
    assert_same_bytes(plan.run(on_gpu), reference.quantize(*problem))


def test_mse_adds_its_errors_in_the_order_of_the_reference(format):
    """The integers make scales tie, and then the roundings of the tiny terms between them decide."""
    shape = 1 << 14, 128
    x = torch.where(torch.rand(shape) < 0.2, torch.randint(-24, 25, shape), torch.randn(shape) * 2.0**-26)
    scale = torch.ones(()) if format == "nvfp4" else None
    q = quantize(x.cuda(), format, rule="mse", global_scale=None if scale is None else scale.cuda())
    assert_same_bytes(q, reference.quantize(x, format, "mse", scale))


def test_every_divisor_at_every_tie():
    """A block's scale is 1, so its row's global scale divides. The other ties are these times powers of 2."""
    divisors = (torch.arange(1 << 23, dtype=torch.int32, device="cuda") + 0x3F800000).view(torch.float32)
    ties = (divisors[:, None] * torch.tensor([0.25, 0.75, 1.25, 1.75], device="cuda")).view(torch.int32)
    neighbours = torch.cat((ties - 1, ties, ties + 1), -1).view(torch.float32)
    x = torch.cat((neighbours, 6 * divisors[:, None].expand(-1, 4)), -1)
    q, expected = quantize(x, "nvfp4", global_scale=divisors), reference.quantize(x, global_scale=divisors)
    assert torch.equal(q.codes.view(torch.uint8), expected.codes)
