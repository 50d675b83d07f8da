"""Plans quantize and dequantize: kernels/quantize.c and kernels/dequantize.c."""

import torch

from ...core.formats import MX_RULE_CARRY
from ...core.plans import Explanation, Plan
from ...core.problems import Dequantization, Quantization
from ...core.tensor import FP4Tensor
from ...runtime import memory
from ..common import abi, conversions
from ..common.conversions import extent, matrices
from . import structs, variants
from .calls import Call


def plan_quantization(problem: Quantization) -> Plan[Quantization, FP4Tensor]:
    x = problem.x
    scale_layout = problem.scale_layout
    padding = conversions.padding_byte(scale_layout)
    allocate = conversions.quantization_allocator(problem)
    q = allocate(problem.global_scale)
    arguments = structs.Quantization(
        x=matrices(x),
        q=matrices(q),
        extent=extent(x.shape, 1),
        rule_carry=MX_RULE_CARRY.get(problem.rule or "even", MX_RULE_CARRY["even"]),
        least_squares=problem.rule == "mse",
        finds_global_scale=problem.global_scale is None and q.global_scale is not None,
    )
    pointers = arguments.x.values, *arguments.q.pointers
    call = Call("quantize", "quantize", arguments, pointers, x.numel())

    def run(problem: Quantization) -> FP4Tensor:
        q = allocate(problem.global_scale)
        if scale_layout != "plain":
            q.scales.view(torch.uint8).fill_(padding)
        call(problem.x, q.codes, q.scales, q.global_scale)
        return q

    explanation = Explanation("cpu", "quantize", f"writes {scale_layout} scales directly", (str(call),))
    self_test = variants.self_test("quantize", conversions.SELF_TEST_SIZES, plan_quantization)
    return Plan(run, explanation, self_test)


def plan_dequantization(problem: Dequantization) -> Plan[Dequantization, torch.Tensor]:
    q = problem.q
    result = torch.empty(q.shape, dtype=problem.dtype, device="meta")
    arguments = structs.Dequantization(matrices(q), matrices(result), extent(q.shape, 1))
    pointers = *arguments.q.pointers, arguments.result.values
    call = Call("dequantize", "dequantize", arguments, pointers, result.numel())
    allocate = memory.allocator(q.shape, problem.dtype, q.device)

    def run(problem: Dequantization) -> torch.Tensor:
        result = allocate()
        call(*abi.tensors(problem.q), result)
        return result

    explanation = Explanation("cpu", "dequantize", "one pass over any layout", (str(call),))
    self_test = variants.self_test("dequantize", conversions.SELF_TEST_SIZES, plan_dequantization)
    return Plan(run, explanation, self_test)
