"""How Humming is called: its layers, its tuning, and a layer of experts made of its kernels."""

import itertools
import json
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from ...core.formats import FORMATS
from ...core.problems import Gating, MoE
from ..workloads import Call
from . import epilogues
from .dense import Stack

# The masked type is for tokens that come sorted and padded from other GPUs.
EXPERT_GEMM_TYPES = ("indexed", "grouped_contiguous")

_SCALE_TYPES = {"nvfp4": "float8e4m3", "mxfp4": "float8e8m0"}
_ANY_M = (0, 1 << 30)

Tensors = dict[str, torch.Tensor]  # a layer's state


def layer(stack: Stack) -> Any:
    from humming.layer import HummingLayer

    w, bias = stack
    spec, (*experts, n, k) = FORMATS[w.format], w.shape
    weight_config = {"dtype": "float4e2m1", "group_size": spec.block, "scale_dtype": _SCALE_TYPES[w.format]}
    tensors = {
        "weight": w.codes.clone().view(torch.int32),
        "weight_scale": w.scales.clone().view(spec.scale_dtype),
    }
    if bias is not None:
        tensors["bias"] = bias
    if w.global_scale is not None and w.global_scale.shape == w.shape[:-1]:
        weight_config["scale_2_type"], tensors["weight_scale_2"] = "channel", w.global_scale.bfloat16()
    elif w.format == "nvfp4":
        weight_config["scale_2_type"] = "tensor"
        ones = torch.ones(experts or 1, device=w.device)
        tensors["weight_scale_2"] = ones if w.global_scale is None else ones * w.global_scale.flatten()
    made = HummingLayer(
        shape_n=n,
        shape_k=k,
        weight_config=weight_config,
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        num_experts=experts[0] if experts else None,
        has_bias=bias is not None,
        torch_dtype=torch.bfloat16,
    )
    for name, tensor in tensors.items():
        setattr(made, name, torch.nn.Parameter(tensor, requires_grad=False))
    made.transform()
    return made


def options(config: Any, gemm_type: str, ms: Iterable[int], pdl_settings: Iterable[bool]) -> dict[str, Any]:
    """Humming's own choices for these counts of rows. Left alone, it compiles those of every count.

    A GEMM takes the options of one count and one setting. Those of several are only for compiling.
    """
    choices = [_choice(config, gemm_type, m) for m in ms]
    rows = [[*_ANY_M, choice | {"use_pdl": pdl}] for pdl, choice in itertools.product(pdl_settings, choices)]
    compute = None if gemm_type == "dense" else json.dumps({"gemm_type": gemm_type})
    return {"compute_config": compute, "tuning_config": json.dumps(rows)}


def gemm(config: Any, gemm_type: str, m: int, pdl: bool) -> Callable[..., torch.Tensor]:
    """What HummingLayer.forward calls. It takes the tokens, and a layer's state by name."""
    from humming.forward import humming_forward

    return partial(humming_forward, config, **options(config, gemm_type, [m], [pdl]))


def activation(gating: Gating, pdl: bool) -> Callable[[torch.Tensor], Any]:
    """Its result is the first of a tuple."""
    from humming.ops import process_input

    alpha, limit, shift = gating
    gate, up = "a", "b"
    if limit < math.inf:
        gate, up = f"fminf(a, {limit}f)", f"fminf(fmaxf(b, -{limit}f), {limit}f)"
    source = f"__fdividef({gate}, 1.0f + __expf(-{alpha}f * {gate})) * ({up} + {shift}f)"
    return partial(process_input, activation_type="binary_split", activation_impl=source, use_pdl=pdl)


def scatter(x: torch.Tensor, positions: torch.Tensor, pdl: bool) -> Any:
    """Copies each token to the rows that `positions` [M, top k] gives it."""
    from humming.ops import process_input

    return process_input(x, layout="scatter", scatter_idx=positions, use_pdl=pdl)[0]


def experts_call(
    problem: MoE,
    configs: list[Any],
    gemm_type: str,
    pdl: bool,
    x: torch.Tensor,
    states: list[Tensors],
    ids: torch.Tensor,
) -> Call:
    """The steps that vLLM takes. Humming has no kernel that sorts the slots, so that is not timed."""
    slots, top_k, steps = ids.numel(), ids.shape[1], epilogues.on(x.device)
    order, counts = ids.flatten().argsort(stable=True), ids.flatten().bincount(minlength=problem.experts)
    routing: list[dict[str, Any]]
    if gemm_type == "indexed":
        heights = [_choice(config, gemm_type, slots)["block_shape"][0] for config in configs]
        routing, positions = [_blocks(order, counts, height) for height in heights], None
        routing[0]["top_k"] = top_k
    else:
        routing = [{"expert_layout": torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()}] * 2
        positions = order.argsort().int()
    expand, contract = (
        partial(gemm(config, gemm_type, slots, pdl), valid_shape_m=slots, **state, **own)
        for config, state, own in zip(configs, states, routing, strict=True)
    )
    activate, places = (
        activation(problem.epilogue.gating or Gating(), pdl),
        None if positions is None else positions.view_as(ids),
    )

    def call() -> Any:
        y = expand(x if places is None else scatter(x, places, pdl))
        return steps.weighted_sum(contract(activate(y)[0]), problem.weights, positions)

    return call


def _choice(config: Any, gemm_type: str, m: int) -> dict[str, Any]:
    from humming.tune import get_heuristics_config

    return dict(get_heuristics_config(config, shape_m=m, gemm_type=gemm_type))


def _blocks(order: torch.Tensor, counts: torch.Tensor, height: int) -> Tensors:
    """Each expert's slots, filled up to whole blocks of a tile's height with an index past the last slot."""
    padding = -counts % height
    places = torch.arange(len(order), device=order.device) + (padding.cumsum(0) - padding).repeat_interleave(
        counts
    )
    owners = torch.repeat_interleave((counts + padding) // height)
    rows = order.new_full((len(owners) * height,), len(order)).scatter_(0, places, order).int()
    return {
        "sorted_ids": rows,
        "expert_ids": owners.int(),
        "num_tokens_padded": rows.new_full((1,), len(rows)),
    }
