"""Chains of our kernels give the same bits however they overlap, on any streams and threads."""

import contextvars
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from chains import MANY_ROUNDS, Rounds, dense_chain, dense_operands, expert_chain, expert_operands
from operands import BF16, FP16, FP32, each

pytestmark = pytest.mark.heavy

# tests/backends/cuda forces the ways to run a product that these sizes leave out.
CHAINS = {
    "one-token": (dense_chain, lambda device: dense_operands("nvfp4", 1, BF16, device)),
    "some-tokens": (dense_chain, lambda device: dense_operands("mxfp4", 70, FP16, device)),
    "many-tokens": (dense_chain, lambda device: dense_operands("mxfp4", 2304, BF16, device, k=1024)),
    "float32": (dense_chain, lambda device: dense_operands("nvfp4", 5, FP32, device)),
    "slots": (expert_chain, lambda device: expert_operands("mxfp4", 1, BF16, device)),
    "groups": (expert_chain, lambda device: expert_operands("nvfp4", 40, BF16, device)),
    "float32-groups": (expert_chain, lambda device: expert_operands("nvfp4", 9, FP32, device)),
}


def rounds_of(name, device="cuda"):
    chain, operands = CHAINS[name]
    return Rounds(chain, lambda: operands(device))


@pytest.mark.gpu
@each("run", [Rounds.run_queued, Rounds.run_in_a_graph])
@each("name", CHAINS)
def test_ten_thousand_rounds(name, run):
    rounds = rounds_of(name)
    run(rounds, MANY_ROUNDS)
    assert rounds.right == MANY_ROUNDS


@pytest.mark.gpu
@each("name", CHAINS)
def test_graphs_on_two_streams(name):
    both, replays = [rounds_of(name) for _ in range(2)], 300
    work = [(rounds.graph(), torch.cuda.Stream()) for rounds in both]
    for graph, stream in work * replays:
        with torch.cuda.stream(stream):
            graph.replay()
    assert [rounds.right for rounds in both] == [Rounds.TURNS * replays] * 2


@each("name", ["one-token", "some-tokens", "slots", "groups"])
def test_threads_that_share_their_plans(device, name):
    """On a GPU, two of them share the default stream, and two have their own."""
    count = 300 if device == "cuda" else 2

    def work(index, rounds):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" and index > 1 else None):
            rounds.run(count)

    all_rounds = [rounds_of(name, device) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(contextvars.copy_context().run, work, *own) for own in enumerate(all_rounds)]
    assert [run.exception() for run in runs] == [None] * 4
    assert [rounds.right for rounds in all_rounds] == [count] * 4
