"""An exported program with FP4Tensors among its inputs or outputs runs after it is saved and loaded."""

import gc
import io
import subprocess
import sys
import weakref

import oracle
import pytest
import torch
from operands import (
    BF16,
    SHUFFLED_LAYOUTS,
    assert_equal,
    assert_linear_contract,
    assert_same_bytes,
    each,
    random_floats,
    random_fp4,
    random_global_scale,
)
from torch.utils import _pytree as pytree

import fp4kit
from fp4kit import FP4Tensor, dequantize, linear, quantize

pytestmark = pytest.mark.once_on_cpu


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, first, second):
        return self.function(first, second)


@pytest.fixture
def reloaded(monkeypatch):
    """torch would load the example inputs again without `weights_only`, if it failed with it."""
    load = torch.load
    monkeypatch.setattr(torch, "load", lambda file, **options: load(file, **options | {"weights_only": True}))

    def reload(function, *args, dynamic_shapes=None, **kwargs):
        file = io.BytesIO()
        program = torch.export.export(Calling(function), args, kwargs, dynamic_shapes=dynamic_shapes)
        torch.export.save(program, file)
        return torch.export.load(io.BytesIO(file.getvalue()))

    return reload


@each("scale_layout code_layout", [("plain", "plain"), *SHUFFLED_LAYOUTS])
@each("scaled", [False, True])
def test_weights_as_an_input(device, reloaded, format, scale_layout, code_layout, scaled):
    def operands():
        layouts = {"scale_layout": scale_layout, "code_layout": code_layout}
        global_scale = random_global_scale((2, 48), device) if scaled else None
        w = random_fp4(format, (2, 48, 64), device, global_scale=global_scale, **layouts)
        return random_floats((2, 5, 64), BF16, device), w

    example, (x, w) = operands(), operands()
    program = reloaded(linear, *example)
    assert_linear_contract(program.module()(x, w), x, w)
    assert_same_bytes(program.example_inputs[0][1], example[1])


@each("code_dtype", [torch.uint8, torch.float4_e2m1fn_x2])
@each("scales_as_bytes", [False, True])
def test_every_dtype_of_codes_and_scales(reloaded, format, code_dtype, scales_as_bytes):
    x, w = random_floats((5, 64), BF16, "cpu"), random_fp4(format, (8, 64), "cpu")
    scales = w.scales.view(torch.uint8) if scales_as_bytes else w.scales
    w = FP4Tensor(w.codes.view(code_dtype), scales, format, w.global_scale)
    assert_linear_contract(reloaded(linear, x, w).module()(x, w), x, w)


def test_keywords_and_containers(reloaded, format):
    x, w = (random_fp4(format, (rows, 64), "cpu") for rows in (5, 8))
    inputs = {"first": [x], "second": {"w": (w,)}}
    program = reloaded(lambda first, second: linear(first[0], second["w"][0]), **inputs)
    assert_linear_contract(program.module()(**inputs), x, w)


@each("scale_layout", ["plain", "cublas", "aiter"])
def test_outputs(reloaded, format, scale_layout):
    def convert(x, w):
        return {"x": quantize(x, format, scale_layout=scale_layout), "w": (w[1], dequantize(w))}

    x = random_floats((3, 32, 64), BF16, "cpu")
    w = random_fp4(format, (3, 32, 64), "cpu", scale_layout=scale_layout)
    result = reloaded(convert, x, w).module()(x, w)
    assert_same_bytes(result["x"], quantize(x, format, scale_layout=scale_layout))
    assert_equal(oracle.decode(result["w"][0]), oracle.decode(w)[1])
    assert_equal(result["w"][1], oracle.decode(w).float())


def test_flattening_keeps_no_tensor_alive():
    q = random_fp4("mxfp4", (8, 64), "cpu")
    q.codes = q.codes.view(torch.float4_e2m1fn_x2)
    watched = [weakref.ref(tensor) for tensor in (q.codes, q.scales, *pytree.tree_leaves(q))]
    del q
    gc.collect()
    assert all(tensor() is None for tensor in watched)


@each("code_dtype", [torch.uint8, torch.float4_e2m1fn_x2])
def test_any_number_of_tokens(reloaded, code_dtype):
    example, x, w = (random_fp4("mxfp4", (rows, 64), "cpu") for rows in (5, 9, 8))
    example.codes = example.codes.view(code_dtype)
    tokens = {0: torch.export.Dim("tokens")}
    program = reloaded(linear, example, w, dynamic_shapes=([tokens, tokens], [None, None]))
    assert_linear_contract(program.module()(x, w), x, w)


def test_a_stack_of_any_length_in_aiters_layout():
    class Rounding(torch.nn.Module):
        def forward(self, x):
            return dequantize(quantize(x, "mxfp4", scale_layout="aiter"), torch.float32)

    lengths = ({1: torch.export.Dim.AUTO},)
    program = torch.export.export(Rounding(), (torch.randn(2, 6, 64),), dynamic_shapes=lengths).module()
    for x in torch.randn(2, 7, 64), torch.randn(2, 160, 64):
        assert torch.equal(program(x), dequantize(quantize(x, "mxfp4"), torch.float32))


def test_another_layout_is_refused(reloaded):
    x, w = random_floats((5, 64), BF16, "cpu"), random_fp4("nvfp4", (128, 64), "cpu")
    tiled = FP4Tensor(w.codes, w.scales, "nvfp4", w.global_scale, scale_layout="cublas")
    with pytest.raises(ValueError, match="tree spec"):
        reloaded(linear, x, w).module()(x, tiled)


@pytest.mark.slow(ci=1)
def test_a_new_process(format, tmp_path):
    x, w = random_floats((5, 64), BF16, "cpu"), random_fp4(format, (8, 64), "cpu")
    program, result = tmp_path / "program.pt2", tmp_path / "result.pt"
    torch.export.save(torch.export.export(Calling(linear), (x, w)), program)
    script = (
        "import sys, fp4kit, torch; program = torch.export.load(sys.argv[1]); "
        "torch.save(program.module()(*program.example_inputs[0]), sys.argv[2])"
    )
    subprocess.run([sys.executable, "-c", script, program, result], check=True)
    assert_linear_contract(torch.load(result), x, w)


def test_an_exported_program_keeps_its_dtype_under_autocast():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first = torch.nn.Linear(64, 64)

        def forward(self, x, w):
            return fp4kit.linear(self.first(x), w).float()

    x, w = torch.randn(3, 64), fp4kit.quantize(torch.randn(8, 64))
    program = torch.export.export(Layer(), (x, w)).module()
    with torch.autocast("cpu"):
        assert program(x, w).dtype == torch.float32
