"""Describes a whole MoE layer to the kernels: its two matmuls, and the tensors between its steps."""

import math
from typing import NamedTuple

import torch

from ...core.problems import Linear, MoE
from ...runtime import memory
from ..common import abi, linear_plans, permute_plans
from ..common.counting import ceil_div
from ..common.interface import Declined, NeedsCopy
from .grouped import require_hopper
from .heuristics.config import Decoding, Shape
from .traits import scales_end_on_words, tensor_core_obstacle, variant_of
from .variants import Variant


class Matmul(NamedTuple):
    """One of a layer's two matmuls. Its M counts the slots, and its batch entries are the experts."""

    p: abi.LinearArgs
    variant: Variant
    shape: Shape


class Layer:
    """Raises Declined unless x has 16 bits and the tensor cores can take both matmuls."""

    def __init__(self, problem: MoE) -> None:
        x, ids = problem.x, problem.ids
        self.gpu = require_hopper(ids.device)
        if not isinstance(x, torch.Tensor) or x.itemsize != 2:
            raise Declined("the activations must be bfloat16 or float16")
        if problem.prologue.needs_own_pass or (problem.prologue.activations and x.dtype != torch.bfloat16):
            raise Declined("the activations must be quantized in a pass of their own")
        self.problem = problem
        self.device = device = ids.device
        self.routing = permute_plans.describe(ids, problem.experts)

        # kernels/moe/slot_values.cuh describes down's values. Their rows are padded, so that the kernels can
        # store whole vectors.
        slots, inner = ids.numel(), problem.gate.w.shape[1]
        values_dtype = torch.bfloat16 if problem.may_round_slots else torch.float32
        padded_n = 8 * ceil_div(problem.result_shape[-1], 8)
        self.new_hidden = memory.allocator((slots, inner), x.dtype, device)
        self.new_values = memory.allocator((slots, padded_n), values_dtype, device)
        self.new_per_slot = memory.allocator((slots,), torch.int32, device)
        self.new_result = memory.allocator(problem.result_shape, problem.result_dtype, device)

        prologue = problem.prologue
        self.gate_up = self._matmul(
            Linear(x, problem.gate, problem.up, prologue, problem.epilogue), inner, x.dtype
        )
        self.down = self._matmul(
            Linear(self.new_hidden(), problem.down, None, prologue), padded_n, values_dtype
        )
        described_x = self.gate_up.p.x
        if not (ids.is_contiguous() and described_x.vectorized and described_x.values.has_narrow_pitch):
            raise NeedsCopy

    def _matmul(self, problem: Linear, out_columns: int, out_dtype: torch.dtype) -> Matmul:
        if obstacle := tensor_core_obstacle(problem):
            raise Declined(obstacle)
        # With any offsets, the problem is described as a grouped GEMM.
        p = linear_plans.describe(problem._replace(offsets=self.problem.ids.new_empty(0)))
        p.m = self.problem.ids.numel()
        p.out = abi.Strided(0, 0, out_columns * out_dtype.itemsize, out_dtype.itemsize)
        p.out_kind = abi.KINDS[out_dtype]
        variant = variant_of(problem, p, self.gpu)
        shape = Shape(
            p.batches,
            p.m,
            p.n,
            p.k,
            projections=1 + variant.gated,
            decodings=tuple(Decoding) if problem.prologue.fp8_activations else Shape.decodings,
            gemv_stage_bytes=variant.gemv_stage_bytes if _may_read_whole_words(problem) else None,
            float32_out=out_dtype == torch.float32,
            has_windows=variant.has_windows,
        )
        return Matmul(p, variant, shape)


def _may_read_whole_words(problem: Linear) -> bool:
    """Whether gemv's whole-word copies of the scales stay inside their tensor.

    If the rows of gate and up alternate in one tensor, the gate's scales may end within a word, because the
    rest of that word belongs to up's last row.
    """
    if problem.up is None:
        return scales_end_on_words(problem)
    gate, up = problem.w.scales, problem.up.w.scales
    rows_alternate = (
        gate.dim() == 3
        and gate.stride() == up.stride() == (2 * math.prod(gate.shape[1:]), 2 * gate.shape[2], 1)
        # A cached plan may depend on an address only modulo 16.
        and (up.data_ptr() - gate.data_ptr() - gate.shape[2]) % 16 == 0
    )
    return scales_end_on_words(problem._replace(projection=problem.up) if rows_alternate else problem)
