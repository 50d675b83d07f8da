"""Plans made of smaller problems, each of which has a plan of its own."""

import torch

from ...core.problems import (
    Explanation,
    Linear,
    LinearList,
    MoE,
    Permute,
    Plan,
    Quantization,
    Unpermute,
    float_dtype,
)
from ...core.tensor import FP4Tensor
from . import conversions, permute_plans
from .interface import Planner


def moe(problem: MoE, planner: Planner) -> Plan[MoE, torch.Tensor]:
    """Gathers each expert's tokens, takes them through two grouped products, and combines the results."""
    experts, inner, _ = problem.gate.shape
    hidden_dtype, result_dtype = float_dtype(problem.x), problem.result_dtype
    # Quantizing before the tokens are repeated is less work, and gives NVFP4 the global scale of all of x.
    quantizes = problem.activations is not None and isinstance(problem.x, torch.Tensor)
    unshuffles = isinstance(problem.x, FP4Tensor) and {problem.x.scale_layout, problem.x.code_layout} != {
        "plain"
    }

    def quantization(p: MoE) -> Quantization:
        assert isinstance(p.x, torch.Tensor)
        assert p.activations is not None
        return Quantization(p.x, p.activations)

    def given_tokens(p: MoE) -> torch.Tensor | FP4Tensor:
        return p.x._plain() if unshuffles and isinstance(p.x, FP4Tensor) else p.x

    def gate_and_up(p: MoE, tokens: torch.Tensor | FP4Tensor, offsets: torch.Tensor) -> Linear:
        projections = p.gate, p.gate_bias, p.up, p.up_bias
        return Linear(tokens, *projections, None, hidden_dtype, None, False, offsets, p.gating)

    def down(p: MoE, hidden: torch.Tensor, offsets: torch.Tensor) -> Linear:
        return Linear(
            hidden, p.down, p.down_bias, None, None, p.activations, torch.float32, None, False, offsets
        )

    def combination(p: MoE, values: torch.Tensor, positions: torch.Tensor) -> Unpermute:
        return Unpermute(values, p.ids, p.weights, positions, experts, result_dtype, p.out)

    def blank(columns: int, dtype: torch.dtype) -> torch.Tensor:
        return problem.ids.new_empty((problem.ids.numel(), columns), dtype=dtype)

    quantize = planner(quantization(problem)) if quantizes else None
    x = (
        conversions.quantization_allocator(quantization(problem))(None)
        if quantizes
        else given_tokens(problem)
    )
    gathering = Permute(x, problem.ids, experts)
    tokens, offsets, positions = permute_plans.permuted_allocator(gathering)(x)
    gather, expand = planner(gathering), planner(gate_and_up(problem, tokens, offsets))
    contract = planner(down(problem, blank(inner, hidden_dtype), offsets))
    combine = planner(combination(problem, blank(problem.down.shape[1], torch.float32), positions))

    def run(p: MoE) -> torch.Tensor:
        x = given_tokens(p) if quantize is None else quantize.run(quantization(p))
        # With one name, each step's input is freed as soon as it has run.
        rows, offsets, positions = gather.run(Permute(x, p.ids, experts))
        rows = expand.run(gate_and_up(p, rows, offsets))
        rows = contract.run(down(p, rows, offsets))
        result: torch.Tensor = combine.run(combination(p, rows, positions))
        return result

    steps = {
        "quantize": quantize,
        "gather": gather,
        "gate and up": expand,
        "down": contract,
        "combine": combine,
    }
    launches = tuple(
        f"{name}: {launch}" for name, step in steps.items() if step for launch in _launches(step.explanation)
    )
    main = expand.explanation
    return Plan(run, Explanation(main.backend, main.kernel, main.reason, launches))


def one_by_one(problem: LinearList, planner: Planner) -> Plan[LinearList, list[torch.Tensor]]:
    plans = [planner(product) for product in problem]

    def run(problem: LinearList) -> list[torch.Tensor]:
        return [plan.run(product) for plan, product in zip(plans, problem, strict=True)]

    first, launches = (
        plans[0].explanation,
        (launch for plan in plans for launch in _launches(plan.explanation)),
    )
    return Plan(run, Explanation(first.backend, first.kernel, "one product at a time", tuple(launches)))


def _launches(explanation: Explanation) -> tuple[str, ...]:
    return explanation.launches or ("PyTorch ops",)
