"""A green context gives the caller's work a share of the SMs, and a default stream of its own."""

import contextlib
import gc
import re

import pytest
import torch
from operands import (
    BF16,
    assert_linear_contract,
    assert_moe_contract,
    assert_same_bytes,
    assert_swiglu_contract,
    each,
    random_experts,
    random_floats,
    random_fp4,
    random_routing,
    runs_hopper_kernels,
)

import fp4kit

green_contexts = pytest.importorskip("torch.cuda.green_contexts")
pytestmark = pytest.mark.gpu
BUSY_CYCLES = 20_000_000


@contextlib.contextmanager
def share_of_the_gpu(way, multiprocessors):
    """torch enters a green context by making it current, or through one of its streams."""
    torch.cuda.synchronize()
    context = green_contexts.GreenContext.create(num_sms=multiprocessors, device_id=0)
    with contextlib.ExitStack() as stack:
        if way == "stream":
            stack.enter_context(torch.cuda.stream(context.Stream()))
        else:
            context.set_context()
            stack.callback(context.pop_context)
        yield
        torch.cuda.current_stream().synchronize()


each_way = each("way", ["current", "stream"])


@each_way
@each("backend", [None, "triton"])
@each("m", [1, 64, 600])
def test_a_matmul_waits_for_torchs_work_and_is_waited_for(way, backend, m):
    w, new = random_fp4("nvfp4", (1024, 1024), "cuda"), random_floats((m, 1024), BF16, "cuda")
    x, copy = torch.zeros_like(new), torch.zeros(m, 1024, device="cuda")
    with fp4kit.use_backend(backend), share_of_the_gpu(way, 32):
        for values in torch.zeros_like(new), new:  # The first round loads the kernels, which synchronizes.
            torch.cuda._sleep(BUSY_CYCLES)
            copy.copy_(fp4kit.linear(x.copy_(values), w, out_dtype=torch.float32))
    assert_linear_contract(copy, new, w)


@each_way
@each("multiprocessors", [8, 40])
@each("m", [1, 16, 48, 300])
def test_every_op_keeps_its_contract(way, multiprocessors, m, format):
    gate, up = (random_fp4(format, (384, 4096), "cuda") for _ in range(2))
    x, experts = random_floats((m, 4096), BF16, "cuda"), random_experts(format, "cuda")
    routed = random_floats((m, 128), BF16, "cuda"), *experts, *random_routing((m,), "cuda")
    fp4kit.linear(x, gate)  # A plan for the whole GPU is there already.
    with share_of_the_gpu(way, multiprocessors):
        results = fp4kit.linear(x, gate), fp4kit.swiglu(x, gate, up), fp4kit.moe(*routed)
        quantized = fp4kit.quantize(x, format)
    assert_linear_contract(results[0], x, gate)
    assert_swiglu_contract(results[1], x, gate, up)
    assert_moe_contract(results[2], *routed)
    assert_same_bytes(quantized, fp4kit.quantize(x, format))


@pytest.mark.skipif(not runs_hopper_kernels(), reason="reads the grids of the CUDA kernels")
@each_way
def test_a_persistent_grid_fits_the_share(way):
    x, w = random_floats((1, 4096), BF16, "cuda"), random_fp4("nvfp4", (4096, 4096), "cuda")

    def blocks():
        return int(re.search(r"(\d+) blocks", fp4kit.explain(x, w).launches[0])[1])

    whole = blocks()
    with share_of_the_gpu(way, 32):
        assert blocks() <= 32 < whole
    assert blocks() == whole


@each("backend", [None, "triton"])
def test_kernels_outlive_the_context_that_first_ran_them(backend):
    x, w = random_floats((5, 352), torch.float16, "cuda"), random_fp4("mxfp4", (72, 352), "cuda")
    with fp4kit.use_backend(backend):
        with share_of_the_gpu("current", 16):
            fp4kit.linear(x, w)
        gc.collect()
        assert_linear_contract(fp4kit.linear(x, w), x, w)
        with share_of_the_gpu("current", 16):
            result = fp4kit.linear(x, w)
    assert_linear_contract(result, x, w)


@each("m", [1, 64])
def test_a_graph_is_captured_on_a_share(m):
    x, w = random_floats((m, 1024), BF16, "cuda"), random_fp4("nvfp4", (512, 1024), "cuda")
    graph = torch.cuda.CUDAGraph()
    with share_of_the_gpu("stream", 24):
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            result = fp4kit.linear(x, w)
        x.copy_(random_floats((m, 1024), BF16, "cuda"))
        graph.replay()
    assert_linear_contract(result, x, w)
