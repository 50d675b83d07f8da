"""Humming, the fastest other library of FP4 kernels for Hopper. It is an optional extra."""

import contextlib
import importlib.util
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import torch

from ...core.problems import Gating, MoE
from ...reference.bounds import Dequantize
from ...reference.verify import reason
from ..case import Case
from ..operands import BlankOperands, nbytes
from ..precompile import thread_pool
from ..timing import Timer, Timing
from ..workloads import Call
from . import humming_calls
from .dense import Experts, Job, Rival, Rivalled, Stack, stacks_of
from .humming_calls import EXPERT_GEMM_TYPES

_PDL_SETTINGS = (False, True)


def is_installed() -> bool:
    return importlib.util.find_spec("humming") is not None


def precompile(cases: Iterable[Case], device: torch.device) -> None:
    """Compile the kernels of all the cases side by side; one after another they take minutes.

    Errors are dropped here, because each comes again when its case runs and is reported there.
    """
    layers: defaultdict[Case, list[int]] = defaultdict(list)
    for case in cases:
        if case.m:
            layers[replace(case, m=1, groups=(1,) * bool(case.groups))] += case.groups or [case.m]
    # Each job compiles its own kernels in parallel too.
    with thread_pool(max(1, (os.cpu_count() or 1) // 2)) as pool:
        for case, ms in layers.items():
            with contextlib.suppress(Exception):
                for compilation in _compilations(case, ms, device):
                    pool.submit(compilation)


def humming(stacks: Sequence[Stack], dequantize: Dequantize) -> Rival:
    """The best of programmatic dependent launch off and on, and for experts, of its types of GEMM."""
    layers = [humming_calls.layer(stack) for stack in stacks]
    configs, weight_bytes = [layer.humming_config for layer in layers], sum(nbytes(w) for w, _ in stacks)
    # Copying the repacked tensors is far cheaper than making a layer.
    copy = cache(
        lambda index: [
            {name: tensor.clone() for name, tensor in layer.state_dict().items()} for layer in layers
        ]
    )

    def time_setting(job: Job, timer: Timer, gemm_type: str, pdl: bool) -> Timing:
        if isinstance(job, Experts):
            call = partial(humming_calls.experts_call, job.problem, configs, gemm_type, pdl, job.x)
            return job.time(timer, lambda index, ids: call(copy(index), ids), weight_bytes)

        def matmuls_on_copy(index: int) -> list[Call]:
            return [
                partial(humming_calls.gemm(config, gemm_type, len(gemm.x), pdl), gemm.x, **state)
                for gemm, config, state in zip(job, configs, copy(index), strict=True)
            ]

        return job.time(timer, matmuls_on_copy, weight_bytes)

    def time(job: Job, timer: Timer) -> Timing:
        settings = itertools.product(
            EXPERT_GEMM_TYPES if isinstance(job, Experts) else ["dense"], _PDL_SETTINGS
        )
        return _best(
            {kind + ", PDL" * pdl: partial(time_setting, job, timer, kind, pdl) for kind, pdl in settings}
        )

    return time


def _best(settings: dict[str, Callable[[], Timing]]) -> Timing:
    """Raises only if all of them do."""
    timings, outcomes = [], dict[str, float | str]()
    for name, time in settings.items():
        try:
            timings.append(time())
            outcomes[name] = timings[-1].us
        except Exception as error:
            outcomes[name] = reason(error)
    if not timings:
        raise RuntimeError("; ".join(f"{name}: {failure}" for name, failure in outcomes.items()))
    return replace(min(timings, key=lambda timing: timing.us), settings=outcomes)


def _compilations(case: Case, ms: list[int], device: torch.device) -> Iterator[Call]:
    """`case` has one token."""
    from humming.kernel.humming import HummingKernel

    problem = case.workload(BlankOperands(device)).problem
    assert isinstance(problem, Rivalled)
    top_k = problem.ids.shape[1] if isinstance(problem, MoE) else 0
    for stack in stacks_of(problem):
        config = humming_calls.layer(stack).humming_config
        for gemm_type in EXPERT_GEMM_TYPES if top_k else ["dense"]:
            options = humming_calls.options(config, gemm_type, [m * max(top_k, 1) for m in ms], _PDL_SETTINGS)
            yield partial(HummingKernel.prepare_kernels, config.to_str(), device=device, **options)
    if isinstance(problem, MoE):
        # A first call compiles these for every M.
        zeros = partial(torch.zeros, dtype=torch.bfloat16, device=device)
        positions = torch.arange(top_k, dtype=torch.int32, device=device).unsqueeze(0)
        for pdl in _PDL_SETTINGS:
            yield partial(
                humming_calls.activation(problem.epilogue.gating or Gating(), pdl), zeros(1, 2 * case.n)
            )
            yield partial(humming_calls.scatter, zeros(1, case.k), positions, pdl)
