"""Plans made of smaller problems, each of which has a plan of its own."""

import torch

from ...core.plans import Explanation, Plan
from ...core.problems import (
    Epilogue,
    Linear,
    LinearList,
    MoE,
    Permute,
    Prologue,
    Unpermute,
    float_dtype,
)
from ...core.tensor import FP4Tensor
from . import conversions, permute_plans
from .interface import Planner


def moe(problem: MoE, planner: Planner) -> Plan[MoE, torch.Tensor]:
    """Permutes the tokens by expert, takes them through two grouped GEMMs, and unpermutes the results."""
    experts, inner, _ = problem.gate.w.shape
    hidden_dtype, result_dtype = float_dtype(problem.x), problem.result_dtype
    # Quantizing before the tokens are repeated is less work, and gives NVFP4 the global scale of all of x.
    quantizes = problem.prologue.activations is not None and isinstance(problem.x, torch.Tensor)
    swizzled = isinstance(problem.x, FP4Tensor) and {problem.x.scale_layout, problem.x.code_layout} != {
        "plain"
    }
    # FP4 tokens reach the first GEMM already quantized, whereas each GEMM rounds its own input to FP8.
    x_prologue = Prologue(fp8_activations=problem.prologue.fp8_activations)
    to_hidden = problem.epilogue._replace(out_dtype=hidden_dtype)
    to_float32 = Epilogue(out_dtype=torch.float32)

    def plain_x(p: MoE) -> torch.Tensor | FP4Tensor:
        return p.x._plain() if swizzled and isinstance(p.x, FP4Tensor) else p.x

    def gate_up_step(p: MoE, tokens: torch.Tensor | FP4Tensor, offsets: torch.Tensor) -> Linear:
        return Linear(tokens, p.gate, p.up, x_prologue, to_hidden, offsets)

    def down_step(p: MoE, hidden: torch.Tensor, offsets: torch.Tensor) -> Linear:
        return Linear(hidden, p.down, None, p.prologue, to_float32, offsets)

    def unpermute_step(p: MoE, values: torch.Tensor, positions: torch.Tensor) -> Unpermute:
        return Unpermute(values, p.ids, p.weights, positions, experts, result_dtype, p.out)

    def blank(columns: int, dtype: torch.dtype) -> torch.Tensor:
        return problem.ids.new_empty((problem.ids.numel(), columns), dtype=dtype)

    # Each step is planned on unfilled tensors that are laid out like its real inputs.
    quantize, x = None, plain_x(problem)
    if quantizes:
        quantization = problem.prologue.quantization(x)
        quantize = planner(quantization)
        x = conversions.quantization_allocator(quantization)(None)
    permute_step = Permute(x, problem.ids, experts)
    permuted = permute_plans.permuted_allocator(permute_step)(x)
    permute = planner(permute_step)
    gate_up = planner(gate_up_step(problem, permuted.tokens, permuted.offsets))
    down = planner(down_step(problem, blank(inner, hidden_dtype), permuted.offsets))
    values = blank(problem.result_shape[-1], torch.float32)
    unpermute = planner(unpermute_step(problem, values, permuted.positions))

    def run(p: MoE) -> torch.Tensor:
        x = plain_x(p) if quantize is None else quantize.run(p.prologue.quantization(p.x))
        # The steps' results share one name, so each is freed as soon as the next step has run.
        rows, offsets, positions = permute.run(Permute(x, p.ids, experts))
        rows = gate_up.run(gate_up_step(p, rows, offsets))
        rows = down.run(down_step(p, rows, offsets))
        result: torch.Tensor = unpermute.run(unpermute_step(p, rows, positions))
        return result

    steps = {
        "quantize": quantize,
        "permute": permute,
        "gate and up": gate_up,
        "down": down,
        "unpermute": unpermute,
    }
    launches = tuple(
        f"{name}: {launch}" for name, step in steps.items() if step for launch in _launches(step.explanation)
    )
    main = gate_up.explanation
    in_fp8 = main.in_fp8 or down.explanation.in_fp8
    return Plan(run, Explanation(main.backend, main.kernel, main.reason, launches, in_fp8))


def one_by_one(problem: LinearList, planner: Planner) -> Plan[LinearList, list[torch.Tensor]]:
    plans = [planner(entry) for entry in problem]

    def run(problem: LinearList) -> list[torch.Tensor]:
        return [plan.run(entry) for plan, entry in zip(plans, problem, strict=True)]

    first = plans[0].explanation
    launches = tuple(launch for plan in plans for launch in _launches(plan.explanation))
    return Plan(run, Explanation(first.backend, first.kernel, "one matmul at a time", launches))


def _launches(explanation: Explanation) -> tuple[str, ...]:
    return explanation.launches or ("PyTorch ops",)
