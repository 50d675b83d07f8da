"""What only the quantizing kernel can get wrong: groups of rows, and its division by multiplying."""

import pytest
import torch
from operands import ARRANGEMENTS, BF16, FLOAT_DTYPES, SCALE_LAYOUTS, arrange, assert_same_bytes, each

from fp4kit import quantize, reference
from fp4kit.backends.cuda import convert
from fp4kit.dispatch import plan_cache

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


def test_every_divisor_at_every_tie():
    """A block's scale is 1, so its row's global scale divides. The other ties are these times powers of 2."""
    divisors = (torch.arange(1 << 23, dtype=torch.int32, device="cuda") + 0x3F800000).view(torch.float32)
    ties = (divisors[:, None] * torch.tensor([0.25, 0.75, 1.25, 1.75], device="cuda")).view(torch.int32)
    neighbours = torch.cat((ties - 1, ties, ties + 1), -1).view(torch.float32)
    x = torch.cat((neighbours, 6 * divisors[:, None].expand(-1, 4)), -1)
    q, expected = quantize(x, "nvfp4", global_scale=divisors), reference.quantize(x, global_scale=divisors)
    assert torch.equal(q.codes.view(torch.uint8), expected.codes)
