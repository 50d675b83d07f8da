"""Plans quantize and dequantize."""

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
    x, rule, global_scale, scale_layout = problem.x, problem.rule, problem.global_scale, problem.scale_layout
    allocate, padding = conversions.quantization_allocator(problem), conversions.padding_byte(scale_layout)
    q = allocate(global_scale)
    arguments = structs.Quantization(
        x=matrices(x),
        q=matrices(q),
        extent=extent(x.shape, 1),
        rule_carry=MX_RULE_CARRY.get(rule or "even", MX_RULE_CARRY["even"]),
        least_squares=rule == "mse",
        finds_global_scale=global_scale is None and q.global_scale is not None,
    )
    slots = arguments.x.values, *arguments.q.pointers
    call = Call("quantize", "quantize", arguments, slots, x.numel())

    def run(problem: Quantization) -> FP4Tensor:
        q = allocate(problem.global_scale)
        if scale_layout != "plain":
            q.scales.view(torch.uint8).fill_(padding)
        call(problem.x, q.codes, q.scales, q.global_scale)
        return q

    explanation = Explanation("cpu", "quantize", f"writes {scale_layout} scales directly", (str(call),))
    return Plan(
        run, explanation, variants.self_test("quantize", conversions.SELF_TEST_SIZES, plan_quantization)
    )


def plan_dequantization(problem: Dequantization) -> Plan[Dequantization, torch.Tensor]:
    q, dtype = problem.q, problem.dtype
    result = torch.empty(q.shape, dtype=dtype, device="meta")
    arguments = structs.Dequantization(matrices(q), matrices(result), extent(q.shape, 1))
    slots = *arguments.q.pointers, arguments.result.values
    call = Call("dequantize", "dequantize", arguments, slots, result.numel())
    allocate = memory.allocator(q.shape, dtype, q.device)

    def run(problem: Dequantization) -> torch.Tensor:
        result = allocate()
        call(*abi.tensors(problem.q), result)
        return result

    explanation = Explanation("cpu", "dequantize", "one pass over any layout", (str(call),))
    return Plan(
        run, explanation, variants.self_test("dequantize", conversions.SELF_TEST_SIZES, plan_dequantization)
    )
