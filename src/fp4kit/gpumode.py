"""Entry points for the GPU MODE kernel tasks, each a drop-in for a submission's `custom_kernel`.

In the NVFP4 tasks the batch axis L is last in shape and slowest in memory, and the float16 output `c` is
filled and returned. They pass each scale tensor both plain and blocked. The GEMMs read the blocked one
on Blackwell, whose tensor cores take it, and the group GEMM always. Otherwise the plain one is read.
"""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from .core import validation
from .core.checks import check_tensor
from .core.formats import CODE_DTYPES, FLOAT_DTYPES, MXFP4, NVFP4
from .core.problems import Epilogue, Linear, LinearList, Projection
from .core.tensor import FP4Tensor
from .dispatch import plan_cache
from .dispatch.direct_launches import outputs_lie_apart
from .ops import library
from .ops.functional import linear, moe
from .runtime.device import BLACKWELL, gpu_facts, is_gpu

__all__ = ["moe_mxfp4", "mxfp4_mm", "nvfp4_dual_gemm", "nvfp4_gemm", "nvfp4_gemv", "nvfp4_group_gemm"]

_OUTPUT_DTYPES = (torch.float16,)
_TO_FLOAT16 = Epilogue(out_dtype=torch.float16)
_MOE_ENTRIES = (
    "hidden_states, gate_up_weight, down_weight, gate_up_weight_scale, down_weight_scale, "
    "gate_up_weight_shuffled, down_weight_shuffled, gate_up_weight_scale_shuffled, "
    "down_weight_scale_shuffled, topk_weights, topk_ids, config"
)
_SEQUENCES = tuple, list
_Entry = TypeVar("_Entry")


def nvfp4_gemv(data: Sequence[torch.Tensor]) -> torch.Tensor:
    """`(a, b, sfa, sfb, sfa_b, sfb_b, c)`: `c[M, 1, L] = a b[0]^T`. Further rows of `b` are padding."""
    a, b, sfa, sfb, _, _, c = _unpack(data, "a, b, sfa, sfb, sfa_b, sfb_b, c")
    if not _try_repeat("gemv", tensors := (b, sfb, a, sfa, c)):
        vector, matrix = _nvfp4("b", b, sfb), _nvfp4("a", a, sfa)
        vector.codes, vector.scales = vector.codes[:, :1], vector.scales[:, :1]
        _multiply("gemv", tensors, {"b": vector, "a": matrix}, _batch_first("c", c, _OUTPUT_DTYPES).mT)
    return c


def nvfp4_gemm(data: Sequence[torch.Tensor]) -> torch.Tensor:
    """`(a, b, sfa, sfb, sfa_b, sfb_b, c)`: `c[M, N, L] = a b^T`."""
    a, b, sfa, sfb, sfa_b, sfb_b, c = _unpack(data, "a, b, sfa, sfb, sfa_b, sfb_b, c")
    if not _try_repeat("gemm", tensors := (a, sfa, b, sfb, c)):
        operands = {"a": _matrix("a", a, sfa, sfa_b), "b": _matrix("b", b, sfb, sfb_b)}
        _multiply("gemm", tensors, operands, _batch_first("c", c, _OUTPUT_DTYPES))
    return c


def nvfp4_dual_gemm(data: Sequence[torch.Tensor]) -> torch.Tensor:
    """`(a, b1, b2, sfa, sfb1, sfb2, sfa_b, sfb1_b, sfb2_b, c)`: `c = silu(a b1^T) * (a b2^T)`."""
    names = "a, b1, b2, sfa, sfb1, sfb2, sfa_b, sfb1_b, sfb2_b, c"
    a, b1, b2, sfa, sfb1, sfb2, sfa_b, sfb1_b, sfb2_b, c = _unpack(data, names)
    if not _try_repeat("dual", tensors := (a, sfa, b1, sfb1, b2, sfb2, c)):
        operands = {
            "a": _matrix("a", a, sfa, sfa_b),
            "b1": _matrix("b1", b1, sfb1, sfb1_b),
            "b2": _matrix("b2", b2, sfb2, sfb2_b),
        }
        _multiply("dual", tensors, operands, _batch_first("c", c, _OUTPUT_DTYPES))
    return c


def nvfp4_group_gemm(data: Sequence[Sequence[Any]]) -> list[torch.Tensor]:
    """Four lists, of each group's `(a, b, c)`, `(sfa, sfb)`, `(sfa_b, sfb_b)` and `(M, N, K, L)`.

    Returns the list of `c`. The plain scales may be on the CPU, so the blocked ones are read.
    """
    lists = _unpack(data, "tensors, plain scales, blocked scales, sizes")
    for each in lists:
        if not (isinstance(each, _SEQUENCES) and len(each) == len(lists[0])):
            raise ValueError("data must hold four lists with one entry for each group")
    sizes, tensors = _sizes_and_tensors(lists)
    if _try_repeat(sizes, tensors):
        return tensors[4::5]  # Each group's `c` is the last of its five tensors.
    groups = [_group(index, *entries) for index, entries in enumerate(zip(*lists, strict=True))]
    if problem := LinearList(matmul for _, own in groups for matmul in own):
        plan = None
        if not any(map(library.is_traced, problem)):
            plan = plan_cache.linear_list.eager_plan(problem)
        if plan is not None and outputs_lie_apart(problem):
            plan.run(problem)
            plan_cache.direct.remember(sizes, tensors, problem, plan)
            torch.autograd.graph.increment_version([c for c, _ in groups])
        else:
            validation.check_linear_list(problem)
            for matmul in problem:
                linear(matmul.x, matmul.w, out_dtype=torch.float16, out=matmul.out)
    return [c for c, _ in groups]


def mxfp4_mm(data: Sequence[torch.Tensor]) -> torch.Tensor:
    """`(A, B, B_q, B_shuffle, B_scale_sh)`: a new bfloat16 `[M, N]`, A quantized to MXFP4 times `B_q^T`."""
    a, _, b_q, _, b_scale_sh = _unpack(data, "A, B, B_q, B_shuffle, B_scale_sh")
    check_tensor("A", a, FLOAT_DTYPES)
    check_tensor("B_q", b_q, CODE_DTYPES)
    check_tensor("B_scale_sh", b_scale_sh, (MXFP4.scale_dtype, torch.uint8))
    w = FP4Tensor._unchecked(b_q, b_scale_sh, "mxfp4", scale_layout="aiter")
    try:
        return linear(a, w, activations="mxfp4", out_dtype=torch.bfloat16)
    except ValueError as error:
        raise ValueError(
            f"A, B_q and B_scale_sh do not fit together as x, codes and scales: {error}"
        ) from None


def moe_mxfp4(data: Sequence[Any], *, activation_rule: str = "rceil") -> torch.Tensor:
    """The task's twelve entries, from `hidden_states` to `config`: a new bfloat16 `[M, d_hidden]`.

    It is `moe`, with the tokens and the hidden values quantized to MXFP4 by `activation_rule`. The task's
    reference is aiter, whose rule is "rceil", and was "even" before June 2026. Only the raw weights are read.
    """
    x, gate_up, down, gate_up_scale, down_scale, *_, weights, ids, config = _unpack(data, _MOE_ENTRIES)
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a dict, got {type(config).__name__}")
    hidden, hidden_pad = _size_and_padded(config, "d_hidden")
    inner, inner_pad = _size_and_padded(config, "d_expert")
    gate_up = _padded_experts("gate_up_weight", gate_up, gate_up_scale, 2 * inner_pad, hidden_pad)
    down = _padded_experts("down_weight", down, down_scale, hidden_pad, inner_pad)
    # The task fills the padding with random weights, so it must be left out.
    gate, up = (_trimmed(gate_up, first, inner, hidden) for first in (0, inner_pad))
    down = _trimmed(down, 0, hidden, inner)
    try:
        return moe(
            x,
            gate,
            up,
            down,
            ids,
            weights,
            activations="mxfp4",
            activation_rule=activation_rule,
            out_dtype=torch.bfloat16,
        )
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"data does not fit the arguments of moe, whose x is hidden_states: {error}"
        ) from None


def _size_and_padded(config: Mapping[str, Any], key: str) -> tuple[int, int]:
    size, padded = config.get(key), config.get(f"{key}_pad")
    if not (isinstance(size, int) and isinstance(padded, int) and 0 < size <= padded) or size % MXFP4.block:
        raise ValueError(
            f"config must have a {key} that is a positive multiple of {MXFP4.block}, and a {key}_pad that is "
            f"no smaller, got {size!r} and {padded!r}"
        )
    return size, padded


def _padded_experts(name: str, codes: torch.Tensor, scales: torch.Tensor, n: int, k: int) -> FP4Tensor:
    """The task describes its scales as [E, N, K/32], but generates them as [E * N, K/32]."""
    check_tensor(name, codes, CODE_DTYPES)
    check_tensor(f"{name}_scale", scales, (MXFP4.scale_dtype, torch.uint8))
    if codes.shape[1:] != (n, k // 2):
        raise ValueError(
            f"{name} must have shape [E, {n}, {k // 2}] for this config, got {tuple(codes.shape)}"
        )
    experts, blocks = codes.shape[0], k // MXFP4.block
    stacked, flat = (experts, n, blocks), (experts * n, blocks)
    if scales.shape not in (stacked, flat):
        raise ValueError(f"{name}_scale must have shape {stacked} or {flat}, got {tuple(scales.shape)}")
    return FP4Tensor._unchecked(codes, scales.view(stacked), "mxfp4")


def _trimmed(w: FP4Tensor, first_row: int, n: int, k: int) -> FP4Tensor:
    codes = w.codes.narrow(1, first_row, n).narrow(2, 0, k // 2)
    scales = w.scales.narrow(1, first_row, n).narrow(2, 0, k // MXFP4.block)
    return FP4Tensor._unchecked(codes, scales, "mxfp4")


def _group(index: int, tensors: Any, _: Any, blocked: Any, sizes: Any) -> tuple[torch.Tensor, list[Linear]]:
    """Its output, and a problem for each of its L entries."""
    try:
        a, b, c = _unpack(tensors, "a, b, c", "its tensors")
        sfa_b, sfb_b = _unpack(blocked, "sfa_b, sfb_b", "its blocked scales")
        m, n, k, batch = _unpack(sizes, "M, N, K, L", "its sizes")
        x, w, out = _blocked("a", a, sfa_b), _blocked("b", b, sfb_b), _batch_first("c", c, _OUTPUT_DTYPES)
        for name, tensor, shape in (
            ("a", a, (m, k // 2, batch)),
            ("b", b, (n, k // 2, batch)),
            ("c", c, (m, n, batch)),
        ):
            if tensor.shape != shape:
                raise ValueError(
                    f"{name} must have shape {shape} for sizes {tuple(sizes)}, got {tuple(tensor.shape)}"
                )
    except (TypeError, ValueError) as error:
        raise type(error)(f"in group {index}, {error}") from None

    def entry(q: FP4Tensor, at: int) -> FP4Tensor:
        return FP4Tensor._unchecked(q.codes[at], q.scales[at], "nvfp4", scale_layout="cublas")

    return c, [
        Linear(entry(x, at), Projection(entry(w, at)), epilogue=_TO_FLOAT16, out=out[at])
        for at in range(batch)
    ]


def _sizes_and_tensors(lists: Sequence[Sequence[Any]]) -> tuple[Hashable, list[Any]]:
    """Returns no tensors while torch compiles, nor for malformed groups, whose fault `_group` then names."""
    entries = itertools.chain(lists[0], lists[2], lists[3])
    if torch.compiler.is_compiling() or not {tuple, list}.issuperset(map(type, entries)):
        return (), []
    sizes = tuple(map(tuple, lists[3]))
    tensors: list[Any] = []
    try:
        hash(sizes)
        for (a, b, c), (sfa_b, sfb_b) in zip(lists[0], lists[2], strict=True):
            tensors += a, sfa_b, b, sfb_b, c
    except (TypeError, ValueError):
        return (), []
    return sizes, tensors


def _try_repeat(name: Hashable, tensors: Sequence[Any]) -> bool:
    """Makes the call if it is like an earlier one. The tasks time eager calls, so views would cost them."""
    return not library.is_traced(tensors) and plan_cache.direct.run(name, tensors)


def _unpack(data: Sequence[_Entry], names: str, argument: str = "data") -> Sequence[_Entry]:
    if not isinstance(data, _SEQUENCES):
        raise TypeError(f"{argument} must be the tuple ({names}), got {type(data).__name__}")
    if len(data) != names.count(",") + 1:
        raise ValueError(f"{argument} must be the tuple ({names}), got {len(data)} entries")
    return data


def _batch_first(argument: str, tensor: torch.Tensor, dtypes: Sequence[torch.dtype]) -> torch.Tensor:
    check_tensor(argument, tensor, dtypes)
    if tensor.dim() != 3:
        raise ValueError(f"{argument} must have shape [rows, columns, L], got {tuple(tensor.shape)}")
    return tensor.permute(2, 0, 1)


def _nvfp4(name: str, codes: torch.Tensor, scales: torch.Tensor) -> FP4Tensor:
    codes = _batch_first(name, codes, CODE_DTYPES)
    return FP4Tensor._unchecked(
        codes, _batch_first(f"sf{name}", scales, (NVFP4.scale_dtype, torch.uint8)), "nvfp4"
    )


def _reads_blocked_scales(device: torch.device) -> bool:
    return is_gpu(device) and gpu_facts(device).architecture in BLACKWELL


def _matrix(name: str, codes: torch.Tensor, plain: torch.Tensor, blocked: torch.Tensor) -> FP4Tensor:
    check_tensor(name, codes, CODE_DTYPES)
    return (
        _blocked(name, codes, blocked) if _reads_blocked_scales(codes.device) else _nvfp4(name, codes, plain)
    )


def _blocked(name: str, codes: torch.Tensor, blocked: torch.Tensor) -> FP4Tensor:
    codes = _batch_first(name, codes, CODE_DTYPES)
    check_tensor(f"sf{name}_b", blocked, (NVFP4.scale_dtype, torch.uint8))
    batch, rows, code_bytes = codes.shape
    down, across = -(-rows // 128), -(-code_bytes // 32)
    if blocked.shape != (shape := (32, 4, down, 4, across, batch)):
        raise ValueError(f"sf{name}_b must have shape {shape}, got {tuple(blocked.shape)}")
    tiles = blocked.permute(5, 2, 4, 0, 1, 3).reshape(batch, 128 * down, 4 * across)
    return FP4Tensor._unchecked(codes, tiles, "nvfp4", scale_layout="cublas")


def _multiply(name: str, tensors: Sequence[Any], operands: dict[str, FP4Tensor], out: torch.Tensor) -> None:
    """The op does the checking, once for each signature; an error is then told in the task's names."""
    x, w, *up = operands.values()
    problem = Linear(x, Projection(w), Projection(up[0]) if up else None, epilogue=_TO_FLOAT16, out=out)
    try:
        plan = None if library.is_traced(problem) else plan_cache.linear.eager_plan(problem)
        (library.linear if plan is None else plan.run)(problem)
    except ValueError as error:
        for own, operand in operands.items():
            try:
                operand._check()
            except ValueError as cause:
                raise ValueError(f"{own} and sf{own}, with L moved first: {cause}") from None
        raise ValueError(
            f"{', '.join(operands)} and c do not fit together as the operands and out of "
            f"{'swiglu' if up else 'linear'}, with L moved first: {error}"
        ) from None
    # `tensors` has the plain scales, so it does not stand for a problem that reads the blocked ones.
    if plan is not None and x.scale_layout == "plain":
        plan_cache.direct.remember(name, tensors, [problem], plan)
