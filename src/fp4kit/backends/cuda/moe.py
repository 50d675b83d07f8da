"""Plans a whole MoE layer, on the route that the cost model chooses. docs/kernels.md describes the routes.

A layer that is declined here is planned step by step. No plan's `run` may refer to its `Layer`, because the
plan cache would then keep the first call's tokens and weights alive.
"""

from collections.abc import Callable

import torch

from ...core.plans import Explanation, Plan
from ...core.problems import Linear, MoE
from ...runtime import memory
from ..common import abi
from ..common.interface import Declined
from ..common.linear_plans import tensors
from .heuristics import moe_costs
from .heuristics.config import Output
from .heuristics.moe_config import TILES, GemmRoute, MoeGemvRoute, SlotGemvRoute
from .jit import driver
from .launch import grouped_launches, moe_launches
from .launch.fp8_launches import Preparation
from .launch.structs import Copy, Divisor, Part
from .moe_layer import Layer

MoEPlan = Plan[MoE, torch.Tensor]
# The first half of a GemmRoute fills in the offsets, the experts' order and the slots' positions, and returns
# the hidden values. It comes with the names of its launches.
_FirstHalf = tuple[Callable[[MoE, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor], tuple[str, ...]]


def plan_moe(problem: MoE) -> MoEPlan:
    layer = Layer(problem)
    capacity = driver.capacity(layer.device)
    obstacle = _gemm_obstacle(layer)
    shapes = layer.gate_up.shape, layer.down.shape
    route = moe_costs.choose(*shapes, layer.routing.top_k, capacity, in_steps=obstacle is not None)
    if isinstance(route, SlotGemvRoute):
        return _plan_slot_gemv(layer, route)
    if isinstance(route, MoeGemvRoute):
        return _plan_moe_gemv(layer, route)
    if obstacle is not None:
        raise Declined(obstacle)
    return _plan_grouped_gemm(layer, route)


def _plan_slot_gemv(layer: Layer, route: SlotGemvRoute) -> MoEPlan:
    new_hidden, new_result = layer.new_hidden, layer.new_result
    gate_up, down = (
        moe_launches.slot_gemv(matmul.p, matmul.variant, step, layer.routing, layer.problem)
        for matmul, step in zip((layer.gate_up, layer.down), route, strict=True)
    )

    def run(p: MoE) -> torch.Tensor:
        hidden = new_hidden()
        gate_up(*tensors(Linear(p.x, p.gate, p.up), hidden), p.ids, None, None)
        result = new_result() if p.out is None else p.out
        down(*tensors(Linear(hidden, p.down), None), p.ids, p.weights, result)
        return result

    launches = f"gate and up: {gate_up}", f"down and unpermute: {down}"
    return Plan(run, Explanation("cuda", "slot_gemv", "with one token, each slot is a gemv", launches))


def _plan_moe_gemv(layer: Layer, route: MoeGemvRoute) -> MoEPlan:
    new_hidden, new_values, new_result = layer.new_hidden, layer.new_values, layer.new_result
    gate_up, down = (
        moe_launches.moe_gemv(matmul.p, matmul.variant, step, layer.routing, layer.device)
        for matmul, step in zip((layer.gate_up, layer.down), route, strict=True)
    )
    unpermute = moe_launches.unpermute(layer.problem, layer.routing, layer.down.p.out)

    def run(p: MoE) -> torch.Tensor:
        hidden = new_hidden()
        gate_up(*tensors(Linear(p.x, p.gate, p.up), hidden), p.ids)
        values = new_values()
        down(*tensors(Linear(hidden, p.down), values), p.ids)
        result = new_result() if p.out is None else p.out
        unpermute(values, p.ids, p.weights, None, result)
        return result

    launches = f"gate and up: {gate_up}", f"down: {down}", f"unpermute: {unpermute}"
    reason = f"with {layer.routing.tokens} tokens, each expert is likely to get few"
    return Plan(run, Explanation("cuda", "moe_gemv", reason, launches))


def _gemm_obstacle(layer: Layer) -> str | None:
    """Says why the layer cannot take a GemmRoute, or returns None."""
    if layer.problem.prologue.activations or layer.gate_up.p.k % 64:
        return "only activations that stay as they are can be interleaved, in whole chunks of 64 columns"
    for p, variant, shape in layer.gate_up, layer.down:
        if variant.has_windows:
            return "a row that leaves its scale window is recomputed from activations in order"
        if not all(tile.is_accurate(p.k, shape.float32_out) for tile in TILES):
            return "K is too long for tiles that do not promote their accumulators"
    down = layer.down.p.projections[0]
    if not (down.bias.has_narrow_pitch and down.weights.global_scale.has_narrow_pitch):
        return "down's biases or global scales are 4 GiB or more apart"
    return None


def _plan_grouped_gemm(layer: Layer, route: GemmRoute) -> MoEPlan:
    second, new_values, new_result = layer.down, layer.new_values, layer.new_result
    sort_and_multiply, first_launches = (_first_half_in_fp8 if route.gate_up.fp8 else _first_half)(
        layer, route
    )
    output = Output.SLOT_VALUES if layer.problem.may_round_slots else Output.PLAIN_FLOAT32
    down, down_launches = grouped_launches.moe_down(
        second.p, second.variant, route.down, route.down_decoding, output, layer.device
    )
    unpermute = moe_launches.unpermute(layer.problem, layer.routing, second.p.out)
    new_per_slot = layer.new_per_slot
    new_per_expert = memory.allocator((layer.routing.experts,), torch.int32, layer.device)

    def run(p: MoE) -> torch.Tensor:
        # Each large tensor is freed as soon as the step that reads it has been launched.
        offsets, order, positions = new_per_expert(), new_per_expert(), new_per_slot()
        hidden = sort_and_multiply(p, offsets, order, positions)
        values = new_values()
        down(*tensors(Linear(hidden, p.down), values), offsets, order, None)
        del hidden
        result = new_result() if p.out is None else p.out
        unpermute(values, p.ids, p.weights, positions, result)
        return result

    launches = *first_launches, *(f"down: {launch}" for launch in down_launches), f"unpermute: {unpermute}"
    reason = f"with {layer.routing.tokens} tokens, these TMA and wgmma tiles are predicted to be quickest"
    return Plan(
        run, Explanation("cuda", "grouped_gemm", reason, launches, route.gate_up.fp8 or route.down.fp8)
    )


def _first_half(layer: Layer, route: GemmRoute) -> _FirstHalf:
    first, gathers = layer.gate_up, route.gate_up.gathers_x
    new_hidden, new_per_slot = layer.new_hidden, layer.new_per_slot
    slots, k = first.p.m, first.p.k
    new_copies = memory.allocator((slots, k), torch.int16, layer.device)
    copy = Copy.NOTHING if gathers else Copy.INTERLEAVED_VECTORS
    x_part = Part(first.p.x.values, units=Divisor.of(k // 8), copy=copy)
    permute = moe_launches.permute(layer.routing, [x_part], k, layer.device)
    gate_up, launches = grouped_launches.moe_gate_and_up(
        first.p, layer.routing.tokens, first.variant, route.gate_up, route.interleaves_hidden, layer.device
    )

    def run(p: MoE, offsets: torch.Tensor, order: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        assert isinstance(p.x, torch.Tensor)
        copies = None if gathers else new_copies()
        x_rows = new_per_slot() if gathers else None
        permute(p.ids, offsets, positions, p.x, None, None, copies, None, None, order, x_rows)
        hidden = new_hidden()
        x = p.x if copies is None else copies
        gate_up(*tensors(Linear(x, p.gate, p.up), hidden), offsets, order, x_rows)
        return hidden

    return run, (f"permute: {permute}", *(f"gate and up: {launch}" for launch in launches))


def _first_half_in_fp8(layer: Layer, route: GemmRoute) -> _FirstHalf:
    """Each token is rounded once, before it is repeated, so that moe_permute moves only its FP8 bytes."""
    first, gathers = layer.gate_up, route.gate_up.gathers_x
    new_hidden, new_per_slot = layer.new_hidden, layer.new_per_slot
    unsorted = abi.LinearArgs.from_buffer_copy(first.p)
    unsorted.m = layer.routing.tokens
    prepare = Preparation(unsorted, 1, True, first.variant.fp8_kind, layer.device)
    new_copies = memory.allocator((first.p.m, prepare.columns), torch.uint8, layer.device)
    scales_part = Part(prepare.scales.tokens, units=Divisor.of(4), copy=Copy.BYTES)
    x_part = Part(
        prepare.x, units=Divisor.of(prepare.columns // 16), copy=Copy.NOTHING if gathers else Copy.VECTORS
    )
    permute = moe_launches.permute(layer.routing, [scales_part, x_part], first.p.k, layer.device)
    gate_up, launches = grouped_launches.moe_gate_and_up(
        first.p, unsorted.m, first.variant, route.gate_up, route.interleaves_hidden, layer.device, prepare
    )

    def run(p: MoE, offsets: torch.Tensor, order: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        hidden = new_hidden()
        operands = tensors(Linear(p.x, p.gate, p.up), hidden)
        x, token_scales, row_scales = prepare(operands)
        copies = None if gathers else new_copies()
        sorted_scales, x_rows = new_per_slot(), new_per_slot()
        permute(p.ids, offsets, positions, token_scales, x, None, sorted_scales, copies, None, order, x_rows)
        gate_up(*operands, offsets, order, x_rows, x if copies is None else copies, sorted_scales, row_scales)
        return hidden

    names = f"quantize: {prepare.launch}", f"permute: {permute}"
    return run, (*names, *(f"gate and up: {launch}" for launch in launches))
