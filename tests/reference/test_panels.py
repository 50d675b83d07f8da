"""The reference works in panels, whose seams ordinary test sizes never reach."""

import pytest
from operands import BF16, FP32, assert_swiglu_contract, each, random_floats, random_fp4

from fp4kit import reference
from fp4kit.core.problems import Epilogue, Linear, Projection


@each("elements", [1000, 5000, 60000])
@each("layout", [None, "plain", "cublas"])
@each("tokens batch", [((), ()), ((150,), ()), ((2, 3, 5), ()), ((3, 150), (3,)), ((9, 2), (9,))])
@pytest.mark.usefixtures("poisoned_allocations")
def test_a_product_across_panels(monkeypatch, elements, layout, tokens, batch):
    monkeypatch.setattr(reference.panels, "_PANEL_ELEMENTS", elements)
    monkeypatch.setattr(reference.matmul, "_BLOCK_K", 64)
    shape, n = (*tokens, 96), 7 if batch == (9,) else 131
    x = (
        random_fp4("mxfp4", shape, "cpu", scale_layout=layout)
        if layout
        else random_floats(shape, BF16, "cpu")
    )
    gate, up = (random_fp4("nvfp4", (*batch, n, 96), "cpu", scale_layout=layout or "plain") for _ in range(2))
    biases = random_floats((*batch, n), FP32, "cpu"), random_floats((n,), BF16, "cpu")
    result = reference.linear(
        Linear(x, Projection(gate, biases[0]), Projection(up, biases[1]), epilogue=Epilogue(FP32))
    )
    assert_swiglu_contract(result, x, gate, up, *biases)
