"""Order of execution: threads, side streams, CUDA graphs, and ops that feed one another."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from chains import EXPERTS, K, dense_chain, dense_operands, routed_chain, routed_inputs, routed_weights
from operands import (
    BF16,
    ROUTES,
    assert_grouped_contract,
    assert_linear_contract,
    assert_moe_contract,
    assert_same_bytes,
    assert_swiglu_contract,
    each,
    each_route,
    few_and_many_tokens,
    quantize_on_cpu,
    random_floats,
    random_fp4,
    runs_hopper_kernels,
)

from fp4kit import grouped_linear, linear, moe, quantize
from fp4kit.dispatch import routing

BUSY_CYCLES = 50_000_000
# So many tokens can take FP8 tensor cores, or decoded panels.
each_route_and_many = each("m dtype", [*ROUTES.values(), (600, BF16)])


def assert_same_as_synchronized(results, *operands):
    for result, expected in zip(results, dense_chain(*operands, between=torch.cuda.synchronize), strict=True):
        assert_same_bytes(result, expected)


def capture_and_replay(format, m, dtype):
    x, dense, w = dense_operands(format, m, dtype)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = dense_chain(x, dense, w)
    # Replay launches back to back, so a kernel that starts early reads the previous round's values.
    for size in 4, 1, 0.25:
        new_x, new_dense, new_w = dense_operands(format, m, dtype)
        x.copy_(new_x * size)
        dense.copy_(new_dense)
        w.codes.copy_(new_w.codes)
        if w.global_scale is not None:
            w.global_scale.copy_(new_w.global_scale)
        graph.replay()
        assert_same_as_synchronized(results, x, dense, w)


@each_route
def test_results_feed_later_ops(device, format, m, dtype):
    x, dense, w = dense_operands(format, m, dtype, device)
    fresh, first, hidden, third, tokens, *_ = dense_chain(x, dense, w)
    assert_linear_contract(first, x, fresh)
    assert_swiglu_contract(hidden, first, w, fresh)
    assert_linear_contract(third, quantize(hidden, format), w, hidden[0])
    assert_same_bytes(tokens, quantize_on_cpu(third, format))


@few_and_many_tokens
def test_fresh_threads(device, m):
    # A new thread has no current CUDA context until something makes one current.
    w = random_fp4("nvfp4", (136, K), device)
    inputs = [random_floats((m, K), BF16, device) for _ in range(8)]
    outputs = [torch.empty_like(linear(x, w)).fill_(torch.nan) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x, out: linear(x, w, out=out), inputs, outputs))
    for x, out in zip(inputs, outputs, strict=True):
        assert_linear_contract(out, x, w)


def test_fresh_thread_plans_a_new_shape(device):
    x, w = random_floats((43, 352), BF16, device), random_fp4("mxfp4", (88, 352), device)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(linear, x, w, activations="mxfp4").result()
    assert_linear_contract(result, quantize(x, "mxfp4"), w)


@pytest.mark.gpu
@each_route_and_many
def test_side_stream(format, m, dtype):
    x, dense, w = dense_operands(format, m, dtype)
    late_x, late_dense = torch.zeros_like(x), torch.zeros_like(dense)
    dense_chain(late_x, late_dense, w)  # compiling later would give the stream time to catch up
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        results = dense_chain(late_x.copy_(x), late_dense.copy_(dense), w)
    torch.cuda.synchronize()
    assert_same_as_synchronized(results, x, dense, w)


@pytest.mark.gpu
@each_route
def test_concurrent_streams_share_no_scratch(format, m, dtype):
    problems = [dense_operands(format, m, dtype) for _ in range(3)]
    dense_chain(*problems[0])
    torch.cuda.synchronize()
    results = []
    torch.cuda._sleep(BUSY_CYCLES)
    for problem in problems:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())  # so that all start together
        with torch.cuda.stream(stream):
            results.append(dense_chain(*problem))
    torch.cuda.synchronize()
    for result, problem in zip(results, problems, strict=True):
        assert_same_as_synchronized(result, *problem)


@pytest.mark.gpu
@each_route_and_many
def test_graph_replay_on_new_inputs(format, m, dtype):
    dense_chain(*dense_operands(format, m, dtype))
    capture_and_replay(format, m, dtype)


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.skipif(
    not runs_hopper_kernels(), reason="other kernels stay out of a graph until they are tested"
)
def test_first_call_of_a_process_inside_a_capture():
    script = "import test_streams as t; [t.capture_and_replay('nvfp4', m, t.BF16) for m in (3, 70)]"
    here = Path(__file__).parent
    script = f"import sys; sys.path.append({str(here.parent / 'support')!r}); {script}"
    child = subprocess.run(
        [sys.executable, "-c", script], cwd=here, capture_output=True, text=True, check=False
    )
    assert child.returncode == 0, child.stderr


each_layer = each("m activations", [(1, None), (2, "mxfp4"), (16, None), (150, None), (16, "nvfp4")])


def assert_routed_contract(results, stacks, activations, x, ids, weights, offsets):
    first, second, third = results
    assert_moe_contract(first, x, *stacks, ids, weights, activations=activations)
    assert_moe_contract(second, first, *stacks, ids, weights)
    assert_grouped_contract(third, second, stacks[0], offsets)


def overwrite(tensors, values):
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


@each("m", [1, 9])
def test_threads_with_their_own_routing(device, m):
    stacks, inputs = routed_weights("nvfp4", device), [routed_inputs(m, device) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda own: routed_chain(stacks, None, *own), inputs))
    for result, own in zip(results, inputs, strict=True):
        assert_routed_contract(result, stacks, None, *own)


@pytest.mark.gpu
@each_layer
def test_graph_replay_on_new_routing(format, m, activations):
    stacks, inputs = routed_weights(format), routed_inputs(m)
    routed_chain(stacks, activations, *inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = routed_chain(stacks, activations, *inputs)
    _, ids, _, offsets = inputs
    for change in (
        lambda: None,
        lambda: (ids.fill_(EXPERTS - 1), offsets.fill_(m)),
        lambda: (ids.fill_(-1), offsets.zero_()),
        lambda: None,
    ):
        overwrite(inputs, routed_inputs(m))
        change()
        graph.replay()
        assert_routed_contract(results, stacks, activations, *inputs)


@pytest.mark.gpu
def test_a_graph_may_hold_a_layer_without_tokens():
    stacks, (x, ids, weights, offsets) = routed_weights("nvfp4"), routed_inputs(3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        offsets.zero_()
        results = moe(x[:0], *stacks, ids[:0], weights[:0]), grouped_linear(x[:0], stacks[0], offsets)
    graph.replay()
    assert [len(result) for result in results] == [0, 0]


@pytest.mark.gpu
@each("m", [1, 16, 150])
def test_invalid_routing_leaves_no_trace_in_the_next_replay(m):
    stacks, inputs = routed_weights("nvfp4"), routed_inputs(m)
    routed_chain(stacks, None, *inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = routed_chain(stacks, None, *inputs)
    inputs[1][0, 0], inputs[3][-1] = EXPERTS, m + 1
    graph.replay()
    assert results[0][0].isnan().all()
    assert results[0][1:].isfinite().all()
    assert results[2].isnan().all()
    overwrite(inputs, routed_inputs(m))
    graph.replay()
    assert_routed_contract(results, stacks, None, *inputs)


@pytest.mark.gpu
@each_layer
def test_routing_on_concurrent_side_streams(format, m, activations):
    stacks, problems = routed_weights(format), [routed_inputs(m) for _ in range(3)]
    late = [[torch.zeros_like(tensor) for tensor in inputs] for inputs in problems]
    routed_chain(stacks, activations, *late[0])
    torch.cuda.synchronize()
    results, start = [], torch.cuda.Stream()
    with torch.cuda.stream(start):
        torch.cuda._sleep(BUSY_CYCLES)  # a launch on the default stream would run at once, on zeros
    for own, inputs in zip(late, problems, strict=True):
        stream = torch.cuda.Stream()
        stream.wait_stream(start)
        with torch.cuda.stream(stream):
            overwrite(own, inputs)
            results.append(routed_chain(stacks, activations, *own))
    torch.cuda.synchronize()
    for result, inputs in zip(results, problems, strict=True):
        assert_routed_contract(result, stacks, activations, *inputs)


@pytest.mark.gpu
@pytest.mark.skipif(routing.forced.get() == "reference", reason="it reads the offsets on the host")
@each_layer
def test_routing_never_waits_for_the_gpu(format, m, activations):
    stacks, inputs = routed_weights(format), routed_inputs(m)
    previous = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = routed_chain(stacks, activations, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode(previous)
    assert_routed_contract(results, stacks, activations, *inputs)
