"""Runs of ops, in which each reads what the one just before it wrote, or overwrites what that one read.

A kernel may start before the one before it has ended, so no op of torch's comes between two of ours.
"""

import itertools

import oracle
import torch
from operands import BF16, FP32, offsets_of, random_experts, random_floats, random_fp4, random_routing
from torch.utils import _pytree as pytree

from fp4kit import FP4Tensor, dequantize, grouped_linear, linear, moe, quantize, swiglu

K, EXPERTS = 512, 8
MANY_ROUNDS = 10_002


class _Steps(list):
    def __init__(self, between):
        self._between = between

    def __call__(self, result):
        self._between()
        self.append(result)
        return result


def all_bytes(results):
    return torch.cat([part.reshape(-1).view(torch.uint8) for part in pytree.tree_leaves(results)])


class Rounds:
    """Repeats a chain with no pause, and counts the rounds whose bits are those with a wait after each op.

    Rounds take turns at three sets of operands and reuse their memory, so an early read finds other values.
    """

    TURNS = 3
    # The host is slower than the kernels, so the GPU is held back while so many rounds queue up.
    _QUEUED, _HOLD_CYCLES = 18, 10_000_000

    def __init__(self, chain, new_operands):
        self._chain, self._operands = chain, [new_operands() for _ in range(self.TURNS)]
        self._right = torch.zeros((), dtype=torch.int64, device=self._operands[0][0].device)
        results = [chain(*own, between=self._wait) for own in self._operands]
        floats = [result for own in results for result in own if isinstance(result, torch.Tensor)]
        assert all(result.isfinite().all() for result in floats)
        self._expected = list(map(all_bytes, results))
        assert not any(itertools.starmap(torch.equal, itertools.combinations(self._expected, 2)))

    def run(self, count):
        for turn in itertools.islice(itertools.cycle(range(self.TURNS)), count):
            self._right += (all_bytes(self._chain(*self._operands[turn])) == self._expected[turn]).all()

    def run_queued(self, count):
        for start in range(0, count, self._QUEUED):
            torch.cuda._sleep(self._HOLD_CYCLES)
            self.run(min(self._QUEUED, count - start))

    def run_in_a_graph(self, count):
        graph = self.graph()
        for _ in range(count // self.TURNS):
            graph.replay()

    def graph(self):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.run(self.TURNS)
        return graph

    @property
    def right(self):
        self._wait()
        return int(self._right)

    def _wait(self):
        if self._right.is_cuda:
            torch.cuda.synchronize()


def dense_operands(format, m, dtype, device="cuda", k=K):
    """Each product keeps the size of its tokens, so that the whole chain fits float16."""
    x, dense = random_floats((m, k), dtype, device), random_floats((k, k), BF16, device) / k**0.5
    global_scale = (1 + torch.rand((), device=device)) / k**0.5 * (2.0**-9 if format == "nvfp4" else 1)
    return x, dense, random_fp4(format, (k, k), device, global_scale=global_scale)


def dense_chain(x, dense, w, between=lambda: None):
    """Our kernels write tokens, a bias, and the codes, scales and global scales of weights and tokens."""
    step = _Steps(between)
    fresh = step(quantize(dense, w.format, global_scale=1e-4 if w.format == "nvfp4" else None))
    y = step(linear(x, fresh))
    y = step(swiglu(y, w, fresh))
    y = step(linear(y, w, y[0], activations=w.format, out_dtype=x.dtype))
    tokens = step(quantize(y, w.format))
    y = step(linear(tokens, w, out_dtype=x.dtype, allow_fp8=True))  # that route has launches of its own
    step(linear(y, fresh))
    step(linear(x, w, out=y))
    step(dequantize(step(quantize(y, w.format))))
    factors = step(linear(x, fresh, out_dtype=FP32))[0]
    step(linear(x, FP4Tensor(fresh.codes, fresh.scales, w.format, factors), out_dtype=FP32))
    step(linear(tokens, step(quantize(dense, w.format))))
    return list(step)


def routed_inputs(m, device="cuda"):
    """Tokens, ids, weights and offsets. Some slots are empty, and some rows may be in no group."""
    ids, weights = random_routing((m,), device, EXPERTS)
    ids[1::3, 1] = -1
    sizes = torch.randint(EXPERTS + 1, (m,)).bincount(minlength=EXPERTS)[:EXPERTS]
    return random_floats((m, K), BF16, device) / 4, ids, weights, offsets_of(sizes.tolist(), device)


def routed_weights(format, device="cuda"):
    return random_experts(format, device, EXPERTS, K, 128, K)


def routed_chain(stacks, activations, x, ids, weights, offsets):
    """Each op may also be given the scratch that the one before freed."""
    first = moe(x, *stacks, ids, weights, activations=activations)
    second = moe(first, *stacks, ids, weights)
    return first, second, grouped_linear(second, stacks[0], offsets)


def _as_fp4(integers):
    """It dequantizes to floats with these bits, for a float32 subnormal's bits count its units of 2^-149."""
    counts = integers.flatten().cpu()
    codes = oracle.pack(torch.tensor([2] + [0] * 15, dtype=torch.uint8)).repeat(len(counts), 1)
    ones = torch.full((len(counts), 1), oracle.SCALE_VALUES["nvfp4"].tolist().index(1), dtype=torch.uint8)
    units = torch.where(counts < 0, -(2**31) + 1, counts).int().view(FP32)
    return FP4Tensor(codes, ones, "nvfp4", units).to(integers.device)


def expert_operands(format, m, dtype, device="cuda"):
    x, ids, weights, offsets = routed_inputs(m, device)
    dense = random_floats((EXPERTS, 128, K), BF16, device) / 8
    return x.to(dtype), dense, routed_weights(format, device), ids.int(), _as_fp4(ids), weights, offsets


def expert_chain(x, dense, stacks, ids, encoded_ids, weights, offsets, between=lambda: None):
    """Our kernels write the experts, their tokens, the ids and the routing weights."""
    step, (gate, up, down) = _Steps(between), stacks
    y = step(moe(x, step(quantize(dense, gate.format)), up, down, ids, weights))
    y = step(moe(y, gate, up, down, ids, weights, activations="mxfp4"))
    y = step(moe(x, gate, up, down, ids, y[:, : ids.shape[1]]))
    written_ids = step(dequantize(encoded_ids)).view(torch.int32)[:, 0].view(ids.shape)
    y = step(moe(x, gate, up, down, written_ids, weights))
    step(grouped_linear(y, gate, offsets))
    step(grouped_linear(x, step(quantize(dense, gate.format)), offsets))
    step(grouped_linear(step(quantize(y, gate.format)), up, offsets))
    return list(step)
