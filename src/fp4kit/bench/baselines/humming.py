"""The Humming baseline. Humming is the fastest other library of FP4 kernels for Hopper, and is optional."""

import contextlib
import itertools
import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from ...core.formats import FORMATS
from ...core.problems import Gating, MoE, Projection
from ...reference.bounds import Dequantize
from ...reference.verify import reason
from ..cases import Case
from ..operands import BlankOperands, nbytes
from ..precompile import thread_pool
from ..suites import Routing
from ..timing import Timer, Timing
from ..workloads import Call
from . import epilogues
from .job import Baseline, Job, Matmul, stacks_of

# Humming's third type, masked, is left out: it is for tokens that come sorted and padded from other GPUs.
_MOE_GEMM_TYPES = ("indexed", "grouped_contiguous")
_PDL_SETTINGS = (False, True)
_SCALE_TYPES = {"nvfp4": "float8e4m3", "mxfp4": "float8e8m0"}
# These ask a layer, and Humming's kernel that prepares its input, for E4M3 with a scale for each token.
_FP8_INPUT = {"dtype": "float8e4m3", "group_size": 0}
_TO_FP8 = {"quant_mode": "dynamic_token", "quant_dtype": "float8e4m3", "group_scale_dtype": "float32"}
_ANY_M = (0, 1 << 30)

Tensors = dict[str, torch.Tensor]


def takes_fp8(format: str) -> bool:
    """Humming's FP8 activations need blocks of at least 32 weights, which rules out NVFP4."""
    return format == "mxfp4"


def prepare(stacks: Sequence[Projection], dequantize: Dequantize, fp8: bool = False) -> Baseline:
    """The baseline takes the best time of PDL off and on and, for an MoE layer, of both types of GEMM.

    With `fp8` it is Humming's W4A8, and its time includes quantizing the activations.
    """
    layers = [_layer(stack, fp8) for stack in stacks]
    configs = [layer.humming_config for layer in layers]
    weight_bytes = sum(nbytes(stack.w) for stack in stacks)
    first = [layer.state_dict() for layer in layers]

    @cache
    def copy(index: int) -> list[Tensors]:
        # Copying the repacked tensors is far cheaper than making a layer.
        return (
            [{name: tensor.clone() for name, tensor in state.items()} for state in first] if index else first
        )

    def time_setting(job: Job, timer: Timer, gemm_type: str, pdl: bool) -> Timing:
        def calls_on(index: int, ids: torch.Tensor | None = None) -> list[Call]:
            if ids is not None:
                return [_moe_call(job, configs, gemm_type, pdl, fp8, copy(index), ids)]
            gemms = zip(job.xs, configs, copy(index), strict=True)
            return [partial(_gemm(config, gemm_type, len(x), pdl), x, **state) for x, config, state in gemms]

        return job.time(timer, calls_on, weight_bytes, fp8)

    def time(job: Job, timer: Timer) -> Timing:
        kinds = _MOE_GEMM_TYPES if isinstance(job.problem, MoE) else ["dense"]
        settings = itertools.product(kinds, _PDL_SETTINGS)
        return _best(
            {kind + ", PDL" * pdl: partial(time_setting, job, timer, kind, pdl) for kind, pdl in settings}
        )

    return time


def precompile(cases: Iterable[Case], device: torch.device) -> None:
    """Compiles the kernels of all the cases in parallel, since one after another they take minutes.

    Errors are dropped here, because each comes again when its case runs and is reported there.
    """
    layers: defaultdict[Case, list[int]] = defaultdict(list)
    for case in cases:
        if case.m and (takes_fp8(case.format) or not case.prologue.fp8_activations):
            # The routing does not change the kernels, so each layer is built once.
            one_token = replace(case, m=1, groups=(1,) * bool(case.groups), routing=Routing.EVEN)
            layers[one_token] += case.groups or [case.m]
    # Half as many workers as cores are enough, because each compiles its own kernels in parallel too.
    with thread_pool(max(1, (os.cpu_count() or 1) // 2)) as pool:
        for case, ms in layers.items():
            with contextlib.suppress(Exception):
                for compilation in _compilations(case, ms, device):
                    pool.submit(compilation)


def _compilations(case: Case, ms: list[int], device: torch.device) -> Iterator[Call]:
    """Yields the calls that compile a layer's kernels for all of `ms`. The `case` itself has one token."""
    from humming.kernel.humming import HummingKernel

    fp8 = case.prologue.fp8_activations
    problem = case.workload(BlankOperands(device)).problem
    assert isinstance(problem, Matmul)
    top_k = problem.ids.shape[1] if isinstance(problem, MoE) else 0
    for stack in stacks_of(problem):
        config = _layer(stack, fp8).humming_config
        for gemm_type in _MOE_GEMM_TYPES if top_k else ["dense"]:
            options = _options(config, gemm_type, [m * max(top_k, 1) for m in ms], _PDL_SETTINGS)
            yield partial(HummingKernel.prepare_kernels, config.to_str(), device=device, **options)
    # The first call of each of these compiles it for every M.
    zeros = partial(torch.zeros, dtype=torch.bfloat16, device=device)
    positions = torch.arange(top_k, dtype=torch.int32, device=device).unsqueeze(0)
    for pdl in _PDL_SETTINGS:
        if fp8:
            yield partial(_process, zeros(1, case.k), pdl, fp8)
        if top_k:
            yield partial(_process, zeros(1, 2 * case.n), pdl, fp8, **_activation(case.moe_layer.activation))
            yield partial(_process, zeros(1, case.k), pdl, fp8, layout="scatter", scatter_idx=positions)


def _best(settings: dict[str, Callable[[], Timing]]) -> Timing:
    """Times every setting, and raises only if all of them fail."""
    timings = []
    outcomes: dict[str, float | str] = {}
    for name, time in settings.items():
        try:
            timings.append(time())
            outcomes[name] = timings[-1].us
        except Exception as error:
            outcomes[name] = reason(error)
    if not timings:
        raise RuntimeError("; ".join(f"{name}: {failure}" for name, failure in outcomes.items()))
    return replace(min(timings, key=lambda timing: timing.us), settings=outcomes)


def _layer(stack: Projection, fp8: bool) -> Any:
    from humming.layer import HummingLayer

    w, bias = stack.w, stack.bias
    spec = FORMATS[w.format]
    *experts, n, k = w.shape
    weight_config = {"dtype": "float4e2m1", "group_size": spec.block, "scale_dtype": _SCALE_TYPES[w.format]}
    # Humming repacks into tensors of its own, and leaves these as they are.
    tensors = {
        "weight": w.codes.contiguous().view(torch.int32),
        "weight_scale": w.scales.contiguous().view(spec.scale_dtype),
    }
    if bias is not None:
        tensors["bias"] = bias
    if w.global_scale is not None and w.global_scale.shape == w.shape[:-1]:
        weight_config["scale_2_type"] = "channel"
        tensors["weight_scale_2"] = w.global_scale.bfloat16()
    elif w.format == "nvfp4":
        weight_config["scale_2_type"] = "tensor"
        ones = torch.ones(experts or 1, device=w.device)
        tensors["weight_scale_2"] = ones if w.global_scale is None else ones * w.global_scale.flatten()
    made = HummingLayer(
        shape_n=n,
        shape_k=k,
        weight_config=weight_config,
        input_config=dict(_FP8_INPUT) if fp8 else None,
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


def _options(config: Any, gemm_type: str, ms: Iterable[int], pdl_settings: Iterable[bool]) -> dict[str, Any]:
    """Returns Humming's own tuning for just these values of M. Without it, Humming compiles for every M.

    To run a GEMM, pass one M and one PDL setting. Several are only for compiling.
    """
    choices = [_choice(config, gemm_type, m) for m in ms]
    rows = [[*_ANY_M, choice | {"use_pdl": pdl}] for pdl, choice in itertools.product(pdl_settings, choices)]
    compute = None if gemm_type == "dense" else json.dumps({"gemm_type": gemm_type})
    return {"compute_config": compute, "tuning_config": json.dumps(rows)}


def _gemm(config: Any, gemm_type: str, m: int, pdl: bool) -> Callable[..., torch.Tensor]:
    """Returns what HummingLayer.forward calls, which takes x and then a layer's tensors by name.

    A W4A8 layer first quantizes x, unless x is in FP8 already and comes with its `input_scale`.
    """
    from humming.forward import humming_forward

    return partial(humming_forward, config, use_pdl=pdl, **_options(config, gemm_type, [m], [pdl]))


def _activation(gating: Gating) -> dict[str, Any]:
    """Returns the options with which `_process` computes a gated activation."""
    alpha, limit, shift = gating
    gate, up = "a", "b"
    if limit < math.inf:
        gate, up = f"fminf(a, {limit}f)", f"fminf(fmaxf(b, -{limit}f), {limit}f)"
    source = f"__fdividef({gate}, 1.0f + __expf(-{alpha}f * {gate})) * ({up} + {shift}f)"
    return {"activation_type": "binary_split", "activation_impl": source}


def _process(
    x: torch.Tensor, pdl: bool, fp8: bool, **options: Any
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Runs Humming's kernel that prepares a GEMM's input. With `fp8` it also quantizes, and gives scales."""
    from humming.ops import process_input

    values, _, token_scales = process_input(x, use_pdl=pdl, **options, **(_TO_FP8 if fp8 else {}))
    return values, token_scales if fp8 else None


def _moe_call(
    job: Job,
    configs: list[Any],
    gemm_type: str,
    pdl: bool,
    fp8: bool,
    states: list[Tensors],
    ids: torch.Tensor,
) -> Call:
    """The call takes vLLM's steps. Humming has no kernel to sort the slots, so sorting is not timed."""
    problem, x = job.problem, job.xs[0]
    assert isinstance(problem, MoE)
    slots = ids.numel()
    order = ids.flatten().argsort(stable=True)
    counts = ids.flatten().bincount(minlength=problem.experts)
    positions = None
    routing: list[dict[str, Any]]
    if gemm_type == "indexed":
        heights = [_choice(config, gemm_type, slots)["block_shape"][0] for config in configs]
        routing = [_blocks(order, counts, height) for height in heights]
        routing[0]["top_k"] = ids.shape[1]
    else:
        routing = [{"expert_layout": torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()}] * 2
        positions = order.argsort().int()
    gate_up, down = (
        partial(_gemm(config, gemm_type, slots, pdl), valid_shape_m=slots, **state, **own)
        for config, state, own in zip(configs, states, routing, strict=True)
    )
    activation = _activation(job.gating)
    steps = epilogues.on(x.device)
    places = None if positions is None else positions.view_as(ids)

    def call() -> Any:
        # The scatter copies each token to the rows of its slots.
        rows, scales = (
            (x, None) if places is None else _process(x, pdl, fp8, layout="scatter", scatter_idx=places)
        )
        rows, scales = _process(gate_up(rows, input_scale=scales), pdl, fp8, **activation)
        return steps.weighted_sum(down(rows, input_scale=scales), problem.weights, positions)

    return call


def _choice(config: Any, gemm_type: str, m: int) -> dict[str, Any]:
    from humming.tune import get_heuristics_config

    return dict(get_heuristics_config(config, shape_m=m, gemm_type=gemm_type))


def _blocks(order: torch.Tensor, counts: torch.Tensor, height: int) -> Tensors:
    """Pads each expert's slots to a multiple of `height`, Humming's BLOCK_M, with an index out of range."""
    padding = -counts % height
    padding_before = (padding.cumsum(0) - padding).repeat_interleave(counts)
    places = torch.arange(len(order), device=order.device) + padding_before
    owners = torch.repeat_interleave((counts + padding) // height)
    rows = order.new_full((len(owners) * height,), len(order)).scatter_(0, places, order).int()
    total = rows.new_full((1,), len(rows))
    return {"sorted_ids": rows, "expert_ids": owners.int(), "num_tokens_padded": total}
