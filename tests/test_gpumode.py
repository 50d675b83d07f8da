"""The task entry points, on tuples laid out as the tasks lay them out."""

import contextlib
import math

import oracle
import pytest
import simulator
import torch
from operands import (
    ARRANGEMENTS,
    BF16,
    FP16,
    arrange_fp4,
    assert_equal,
    assert_linear_contract,
    assert_moe_contract,
    assert_same_bytes,
    assert_swiglu_contract,
    each,
    guarded_output,
    random_fp4,
)

from fp4kit import FP4Tensor, gpumode
from fp4kit.dispatch import direct_launches, plan_cache, routing

F4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
ZERO, ONE, TWO, THREE = 0x00, 0x38, 0x40, 0x44
ALL_CODES = torch.arange(16, dtype=torch.uint8).repeat(4)
UNIFORM_SCALES = torch.linspace(0, 1, 1000).to(torch.float8_e4m3fn).view(torch.uint8).tolist()
TASK_DATA = {
    "gemv": {"code_bytes": range(4), "scale_bytes": [ZERO, ONE, TWO]},
    "gemm": {"scale_bytes": [ZERO, ONE, TWO, THREE]},
    "dual": {"code_bytes": [byte for byte in range(256) if not byte & 0x44], "scale_bytes": UNIFORM_SCALES},
}
TASK_DATA["group"] = TASK_DATA["dual"] | {"scale_bytes": [ONE, TWO]}
# Every code, and every scale below 0.5 in size, subnormal and negative ones too. The tasks' tolerance is
# absolute near zero, so with larger scales no float32 sum could meet it.
FULL_RANGE = {"scale_bytes": [*range(0x30), *range(0x80, 0xB0)]}
each_data = each("data", ["task", "full_range"])


def operand(task, data, shape, device):
    choices = TASK_DATA[task] if data == "task" else FULL_RANGE
    return random_fp4("nvfp4", shape, device, global_scale=None, **choices)


def task_inputs(*operands):
    """All the codes, then all the plain scales, then all the blocked scales, each with L last."""
    codes = [q.codes.permute(1, 2, 0).view(F4) for q in operands]
    plain = [q.scales.permute(1, 2, 0) for q in operands]
    blocked = []
    for q in operands:
        tiles = oracle.shuffle_scales(q.scales.view(torch.uint8), "cublas")
        tiles = tiles.view(q.shape[0], -(-q.shape[1] // 128), q.shape[-1] // 64, 32, 4, 4)
        blocked.append(tiles.permute(3, 4, 1, 5, 2, 0).view(q.scales.dtype))
    return (*codes, *plain, *blocked)


@contextlib.contextmanager
def task_output(batch, m, n, device):
    with guarded_output((batch, m, n), FP16, device) as out:
        yield out.permute(1, 2, 0)


def assert_task_tolerance(result, exact, tolerance):
    assert result.isfinite().all()
    torch.testing.assert_close(result, exact.to(result.dtype), rtol=tolerance, atol=tolerance)


@each_data
@each("b_rows", [128, 1])
@each("m k batch", [(128, 256, 1), (130, 64, 3), (384, 7168, 2)])
def test_nvfp4_gemv(device, m, k, batch, b_rows, data):
    a, b = (operand("gemv", data, (batch, rows, k), device) for rows in (m, b_rows))
    b.scales.view(torch.uint8)[:, 1:] = 0xFF
    with task_output(batch, m, 1, device) as c:
        assert gpumode.nvfp4_gemv((*task_inputs(a, b), c)) is c
    assert_linear_contract(c.permute(2, 0, 1), a, b[:, :1])
    assert_task_tolerance(c.permute(2, 0, 1), oracle.linear(a, b[:, :1])[0], 1e-3)


@each_data
@each("m n k batch", [(128, 256, 256, 1), (128, 384, 2048, 2), (33, 70, 64, 3)])
def test_nvfp4_gemm(device, m, n, k, batch, data):
    a, b = (operand("gemm", data, (batch, rows, k), device) for rows in (m, n))
    with task_output(batch, m, n, device) as c:
        assert gpumode.nvfp4_gemm((*task_inputs(a, b), c)) is c
    assert_linear_contract(c.permute(2, 0, 1), a, b)
    assert_task_tolerance(c.permute(2, 0, 1), oracle.linear(a, b)[0], 1e-3)


@each_data
@each("m n k batch", [(256, 256, 1024, 1), (128, 128, 256, 2), (33, 70, 64, 3)])
def test_nvfp4_dual_gemm(device, m, n, k, batch, data):
    a, b1, b2 = (operand("dual", data, (batch, rows, k), device) for rows in (m, n, n))
    with task_output(batch, m, n, device) as c:
        assert gpumode.nvfp4_dual_gemm((*task_inputs(a, b1, b2), c)) is c
    assert_swiglu_contract(c.permute(2, 0, 1), a, b1, b2)
    assert_task_tolerance(c.permute(2, 0, 1), oracle.swiglu(a, b1, b2)[0], 1e-3)


def group_operands(sizes, device, data="full_range"):
    return [[operand("group", data, (batch, rows, k), device) for rows in (m, n)] for m, n, k, batch in sizes]


def group_gemm(pairs, outputs):
    """The task's plain scales are on the CPU."""
    inputs = [task_inputs(*pair) for pair in pairs]
    results = gpumode.nvfp4_group_gemm(
        (
            [(*own[:2], c) for own, c in zip(inputs, outputs, strict=True)],
            [(own[2].cpu(), own[3].cpu()) for own in inputs],
            [own[4:] for own in inputs],
            [(a.shape[1], *b.shape[1:], len(a)) for a, b in pairs],
        )
    )
    assert isinstance(results, list)
    assert list(map(id, results)) == list(map(id, outputs))


def check_group_gemm(sizes, device, data="full_range"):
    pairs = group_operands(sizes, device, data)
    with contextlib.ExitStack() as stack:
        outputs = [stack.enter_context(task_output(batch, m, n, device)) for m, n, _, batch in sizes]
        group_gemm(pairs, outputs)
    for c, pair in zip(outputs, pairs, strict=True):
        assert_linear_contract(c.permute(2, 0, 1), *pair)
        assert_task_tolerance(c.permute(2, 0, 1), oracle.linear(*pair)[0], 1e-3)


GROUP_SIZES = {
    "one": [(96, 128, 256, 1)],
    "only_m_differs": [(m, 256, 512, 1) for m in (80, 176, 8)],
    "all_differ": [(40, 384, 256, 1), (130, 72, 64, 1), (1, 128, 2304, 1), (17, 33, 320, 1)],
    "batched": [(24, 136, 128, 3), (130, 40, 256, 2), (5, 64, 64, 1)],
    "over_32": [(1 + group % 3, 8, 64, 1) for group in range(35)],
    "some_empty": [(0, 64, 128, 1), (9, 64, 128, 1), (9, 0, 128, 1), (3, 8, 0, 1), (3, 8, 64, 0)],
    "none": [],
}


@each_data
@pytest.mark.parametrize("sizes", GROUP_SIZES.values(), ids=GROUP_SIZES)
def test_nvfp4_group_gemm(device, sizes, data):
    check_group_gemm(sizes, device, data)


def test_group_gemm_decodes_every_finite_scale(device):
    a, b = operand("group", "task", (1, 64, 64), device), operand("group", "task", (1, 128, 64), device)
    a.codes[:], b.codes[:] = oracle.pack(2 * torch.eye(64, dtype=torch.uint8)), oracle.pack(ALL_CODES)
    a.scales.view(torch.uint8).fill_(ONE)
    b.scales.view(torch.uint8)[:] = torch.arange(128)[:, None].clamp(max=0x7E)
    with task_output(1, 64, 128, device) as c:
        group_gemm([(a, b)], [c])
    assert_equal(c[..., 0].double(), oracle.decode(b)[0].T)


@pytest.mark.gpu
def test_group_gemm_on_a_side_stream():
    sizes = GROUP_SIZES["only_m_differs"]
    pairs, late = (group_operands(sizes, "cuda") for _ in range(2))
    outputs = [torch.zeros(m, n, 1, dtype=FP16, device="cuda") for m, n, _, _ in sizes]
    inputs = [task_inputs(*pair) for pair in late]
    tensors = [(*own[:2], c) for own, c in zip(inputs, outputs, strict=True)]
    task = tensors, [own[2:4] for own in inputs], [own[4:] for own in inputs], sizes
    gpumode.nvfp4_group_gemm(task)  # compiling later would give the stream time to catch up
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        for (a, _), (source, _) in zip(late, pairs, strict=True):
            a.codes.copy_(source.codes)
        gpumode.nvfp4_group_gemm(task)
    torch.cuda.synchronize()
    for c, pair in zip(outputs, late, strict=True):
        assert_linear_contract(c.permute(2, 0, 1), *pair)


def test_group_gemm_of_other_tensors_with_the_same_sizes(device):
    sizes = [(20, 64, 128, 1), (7, 40, 64, 1)]
    first, second = (group_operands(sizes, device) for _ in range(2))
    outputs = [[torch.zeros(m, n, 1, dtype=FP16, device=device) for m, n, _, _ in sizes] for _ in range(2)]
    group_gemm(first, outputs[0])
    group_gemm(second, outputs[1])
    for c, pair in zip(outputs[0] + outputs[1], first + second, strict=True):
        assert_linear_contract(c.permute(2, 0, 1), *pair)


def test_group_gemm_into_columns_of_one_matrix(device):
    pairs = group_operands([(20, 33, 128, 1), (20, 64, 64, 1)], device)
    with task_output(1, 20, 97, device) as c:
        group_gemm(pairs, outputs := c.split((33, 64), 1))
    for own, pair in zip(outputs, pairs, strict=True):
        assert_linear_contract(own.permute(2, 0, 1), *pair)


def test_later_groups_win_where_outputs_overlap(device):
    (a, b), later = pairs = group_operands([(40, 64, 1024, 1), (40, 64, 64, 1)], device)
    with task_output(1, 60, 64, device) as c:
        group_gemm(pairs, [c[:40], c[20:]])
    assert_linear_contract(c[:20].permute(2, 0, 1), a[:, :20], b)
    assert_linear_contract(c[20:].permute(2, 0, 1), *later)


def test_output_over_the_codes_of_an_earlier_group(device):
    (a, b), later = pairs = group_operands([(40, 64, 1024, 1), (40, 256, 64, 1)], device)
    original = FP4Tensor(a.codes.clone(), a.scales, "nvfp4")
    outputs = [torch.zeros(40, 64, 1, dtype=FP16, device=device), a.codes.view(FP16).permute(1, 2, 0)]
    group_gemm(pairs, outputs)
    assert_linear_contract(outputs[0].permute(2, 0, 1), original, b)
    assert_linear_contract(outputs[1].permute(2, 0, 1), *later)


def test_bad_group_leaves_the_earlier_outputs_alone(device):
    pairs, good = group_operands([(8, 8, 64, 1)] * 2, device), torch.ones(8, 8, 1, dtype=FP16, device=device)
    with pytest.raises(ValueError, match=r"^in group 1, c must have shape"):
        group_gemm(pairs, [good, good[:7].clone()])
    with pytest.raises(ValueError, match="overlap"):
        group_gemm(pairs, [good, good[:1].clone().expand(8, 8, 1)])
    assert_same_bytes(good, torch.ones_like(good))


def counting_views(monkeypatch):
    """Returns a list that grows whenever a call goes the long way, through views of its tensors."""
    views, batch_first = [], gpumode._batch_first
    monkeypatch.setattr(gpumode, "_batch_first", lambda *args: views.append(args[0]) or batch_first(*args))
    return views


@each("task", ["gemv", "gemm", "dual_gemm"])
def test_a_repeated_call_makes_no_views_and_reads_its_own_tensors(device, task, monkeypatch):
    views = counting_views(monkeypatch)
    for turn in range(3):
        operands = [
            operand("dual", "full_range", (2, 2, 256), device) for _ in range(2 + (task == "dual_gemm"))
        ]
        if turn == 0:
            operands = operands[:1] * len(operands)  # Equal addresses must not confuse later calls.
        inputs = task_inputs(*operands)
        if task == "gemv":
            operands[1] = operands[1][:, :1]
        views.clear()
        with task_output(2, 2, operands[1].shape[1], device) as c:
            version = c._version
            getattr(gpumode, f"nvfp4_{task}")((*inputs, c))
            assert c._version > version
        contract = assert_swiglu_contract if task == "dual_gemm" else assert_linear_contract
        contract(c.permute(2, 0, 1), *operands)
    assert (
        not views
        or routing.forced.get() in ("reference", "triton")
        or gpumode._reads_blocked_scales(c.device)
    )


@each("codes", ARRANGEMENTS)
def test_a_call_with_other_strides_or_addresses_is_no_repetition(device, codes):
    a, b = (operand("gemm", "full_range", (1, 8, 256), device) for _ in range(2))
    for own in b, arrange_fp4(b, codes), b:
        inputs = [*task_inputs(a, b)]
        inputs[1] = own.codes.permute(1, 2, 0)
        with task_output(1, 8, 8, device) as c:
            gpumode.nvfp4_gemm((*inputs, c))
        assert_linear_contract(c.permute(2, 0, 1), a, b)


def test_a_repeated_call_may_write_over_its_codes(device):
    a, b = (operand("gemm", "task", (1, rows, 1024), device) for rows in (8, 256))
    original = FP4Tensor(a.codes.clone(), a.scales, "nvfp4")
    for codes in torch.empty_like(a.codes), a.codes:
        c = gpumode.nvfp4_gemm((*task_inputs(a, b), codes.view(FP16).permute(1, 2, 0)))
        assert_linear_contract(c.permute(2, 0, 1), original, b)


@pytest.mark.once_on_cpu
def test_addresses_that_passed_for_smaller_tensors_are_checked_again(device):
    a, b = (operand("gemm", "task", (1, rows, 1024), device) for rows in (8, 256))
    expected = FP4Tensor(a.codes.clone(), a.scales, "nvfp4")
    memory = torch.zeros(6144, dtype=torch.uint8, device=device)
    a.codes = memory[2048:].view_as(a.codes).copy_(a.codes)
    inputs = task_inputs(a, b)
    for n in 128, 128, 256, 256:  # Only the wider output reaches the codes.
        a.codes.copy_(expected.codes)
        c = memory[: 16 * n].view(FP16).view(1, 8, n)
        gpumode.nvfp4_gemm(
            (inputs[0], inputs[1][:n], inputs[2], inputs[3][:n], *inputs[4:], c.permute(1, 2, 0))
        )
        assert_linear_contract(c, expected, b[:, :n])


@pytest.mark.once_on_cpu
def test_a_repeated_call_refuses_a_freed_storage(device):
    a, b = (operand("gemm", "task", (1, 8, 64), device) for _ in range(2))
    data = *task_inputs(a, b), torch.zeros(2, 8, 8, 1, dtype=FP16, device=device)[1]
    for _ in range(2):
        gpumode.nvfp4_gemm(data)
    data[-1].untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match="storage"):
        gpumode.nvfp4_gemm(data)


def test_the_checked_addresses_are_bounded(monkeypatch):
    monkeypatch.setattr(direct_launches, "_MAX_CHECKED", 3)
    monkeypatch.setattr(plan_cache.direct, "_checked", set())
    inputs = task_inputs(*(operand("gemm", "task", (1, 8, 64), "cpu") for _ in range(2)))
    for c in torch.zeros(8, 8, 8, 1, dtype=FP16):
        gpumode.nvfp4_gemm((*inputs, c))
        assert len(plan_cache.direct._checked) <= 3


@pytest.mark.once_on_cpu
def test_a_repeated_group_gemm(device, monkeypatch):
    if device == "cpu":
        simulator.simulate(monkeypatch, "sm_89")
    sizes, views = [(8, 16, 64, 1), (16, 16, 128, 1)], counting_views(monkeypatch)
    for turn in range(2):
        views.clear()
        check_group_gemm(sizes, device)
        assert not (turn and views)

    (a, b), later = pairs = group_operands(sizes, device)
    outputs = [torch.zeros(m, n, 1, dtype=FP16, device=device) for m, n, _, _ in sizes]
    group_gemm(pairs, outputs)
    group_gemm(pairs, [outputs[1][:8], outputs[1]])
    assert_linear_contract(outputs[0].permute(2, 0, 1), a, b)
    assert_linear_contract(outputs[1].permute(2, 0, 1), *later)

    inputs = [task_inputs(*pair) for pair in pairs]
    tensors = [(*own[:2], c) for own, c in zip(inputs, outputs, strict=True)]
    for wrong in (16, 16, 64, 1), ([16], 16, 128, 1):
        with pytest.raises(ValueError, match=r"^in group 1, a must have shape"):
            gpumode.nvfp4_group_gemm((tensors, [(), ()], [own[4:] for own in inputs], [sizes[0], wrong]))
    with pytest.raises(ValueError, match=r"^in group 0, its sizes must be the tuple"):
        gpumode.nvfp4_group_gemm(
            (tensors, [(), ()], [own[4:] for own in inputs], [sizes[0][:3], (1, *sizes[1])])
        )


@pytest.mark.once_on_cpu
def test_a_compiled_group_gemm_takes_any_m(device, monkeypatch):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(gpumode.nvfp4_group_gemm, backend=backend, fullgraph=True)
    monkeypatch.setattr(gpumode, "nvfp4_group_gemm", compiled)
    for m in range(3, 7):
        pairs = group_operands([(m, 16, 128, 1)], device)
        group_gemm(pairs, [c := torch.zeros(m, 16, 1, dtype=FP16, device=device)])
        assert_linear_contract(c.permute(2, 0, 1), *pairs[0])
    assert len(graphs) <= 2


def test_blackwell_reads_the_blocked_scales(monkeypatch):
    simulator.simulate(monkeypatch, "sm_100")
    a, b1, b2 = (operand("dual", "task", (2, rows, 128), "cpu") for rows in (130, 24, 24))
    for task, contract, operands in (
        (gpumode.nvfp4_gemm, assert_linear_contract, (a, b1)),
        (gpumode.nvfp4_dual_gemm, assert_swiglu_contract, (a, b1, b2)),
    ):
        inputs, count = [*task_inputs(*operands)], len(operands)
        inputs[count : 2 * count] = [None] * count
        with task_output(2, 130, 24, "cpu") as c:
            task((*inputs, c))
        contract(c.permute(2, 0, 1), *operands)
    inputs[-1] = inputs[-1].permute(5, 2, 4, 0, 1, 3)
    with pytest.raises(ValueError, match=r"^sfb2_b must have shape \(32, 4, 1, 4, 2, 2\)"):
        gpumode.nvfp4_dual_gemm((*inputs, c))


@each_data
@each("m n k", [(4, 2880, 512), (16, 112, 7168), (32, 48, 64), (64, 272, 2048), (256, 384, 1536)])
def test_mxfp4_mm(device, m, n, k, data):
    a = torch.randn(m, k).to(BF16).to(device)
    if data == "task":
        w = FP4Tensor(*oracle.quantize(torch.randn(n, k).to(BF16), "mxfp4"), "mxfp4").to(device)
    else:
        w = random_fp4("mxfp4", (n, k), device)
    unused = torch.full((n, k), torch.nan, dtype=BF16, device=device)
    shuffled = oracle.shuffle_codes(w.codes, "aiter").view(F4)
    scales = oracle.shuffle_scales(w.scales.view(torch.uint8), "aiter", 0xFF).view(torch.float8_e8m0fnu)

    result = gpumode.mxfp4_mm((a, unused, w.codes.view(F4), shuffled, scales))

    x = FP4Tensor(*oracle.quantize(a, "mxfp4", "even"), "mxfp4").to(device)
    assert result.dtype == BF16
    assert_linear_contract(result, x, w)
    assert_task_tolerance(result, oracle.linear(x, w)[0], 1e-2)


def moe_task(device, hidden, inner, routed, top_k, tokens, data="task"):
    """The task's tuple, with one shared expert. aiter's quantizer gives the raw scales two axes."""
    hidden_pad, inner_pad = (size + -size % 256 for size in (hidden, inner))
    x = torch.randn(tokens, hidden, dtype=BF16)
    router = torch.randn(routed, hidden, dtype=BF16) / math.sqrt(hidden)
    scores, chosen = (x @ router.T).softmax(-1).topk(top_k, sorted=False)
    ids = torch.cat((chosen, torch.full((tokens, 1), routed)), 1).int()
    weights = torch.cat((scores.float(), torch.ones(tokens, 1)), 1)

    def stack(n, k, inputs):
        if data == "task":
            dense = torch.randn(routed + 1, n, k, dtype=BF16) / math.sqrt(inputs)
            codes, scales = oracle.quantize(dense, "mxfp4", "rceil")
        else:
            q = random_fp4("mxfp4", (routed + 1, n, k), "cpu")
            codes, scales = q.codes, q.scales.view(torch.uint8)
        codes, scales = codes.to(device), scales.flatten(0, 1).to(device)
        shuffled = oracle.shuffle_codes(codes, "aiter"), oracle.shuffle_scales(scales, "aiter")
        return codes.view(F4), scales.view(E8M0), shuffled[0].view(F4), shuffled[1].view(E8M0)

    pairs = zip(stack(2 * inner_pad, hidden_pad, hidden), stack(hidden_pad, inner_pad, inner), strict=True)
    config = {"d_hidden": hidden, "d_expert": inner, "d_hidden_pad": hidden_pad, "d_expert_pad": inner_pad}
    config |= {"n_routed_experts": routed, "n_shared_experts": 1, "n_experts_per_token": top_k}
    config |= {"total_top_k": top_k + 1, "bs": tokens}
    stacks = (tensor for pair in pairs for tensor in pair)
    return x.to(device), *stacks, weights.to(device), ids.to(device), config


def moe_weights(task):
    """Gate, up and down in float64, decoded from the shuffled tensors, which the task's reference reads."""
    hidden, inner = task[-1]["d_hidden"], task[-1]["d_expert"]
    gate_up, down = (
        oracle.decode(FP4Tensor(codes, scales, "mxfp4", scale_layout="aiter", code_layout="aiter"))
        for codes, scales in zip(task[5:7], task[7:9], strict=True)
    )
    return *(half[:, :inner, :hidden] for half in gate_up.chunk(2, 1)), down[:, :hidden, :inner]


def moe_definition(task, rule):
    """The task's steps, one slot at a time. aiter stores the hidden values in bfloat16."""
    x, *_, weights, ids, _ = task
    gate, up, down = moe_weights(task)
    result = torch.zeros_like(x, dtype=torch.float64)
    for token, row in enumerate(oracle.quantized(x, "mxfp4", rule)):
        for expert, weight in zip(ids[token].tolist(), weights[token].tolist(), strict=True):
            hidden = torch.nn.functional.silu(gate[expert] @ row) * (up[expert] @ row)
            result[token] += weight * (down[expert] @ oracle.quantized(hidden.to(BF16), "mxfp4", rule))
    return result


@each_data
@each("hidden inner routed top_k tokens", [(512, 256, 8, 6, 1), (256, 512, 4, 2, 40), (288, 96, 3, 2, 5)])
def test_moe_mxfp4(device, hidden, inner, routed, top_k, tokens, data):
    task = moe_task(device, hidden, inner, routed, top_k, tokens, data)
    x, *_, weights, ids, _ = task
    result = gpumode.moe_mxfp4(task)
    assert result.dtype == BF16
    assert_moe_contract(
        result, x, *moe_weights(task), ids, weights, activations="mxfp4", activation_rule="rceil"
    )
    if data == "task":  # With full-range weights, one hidden value's next code exceeds any fixed tolerance.
        assert_task_tolerance(result, moe_definition(task, "rceil"), 5e-2)


@pytest.mark.once_on_cpu
def test_moe_mxfp4_meets_the_tolerance_only_with_the_rule_of_the_reference(device):
    task = moe_task(device, 256, 256, 4, 2, 8)
    result = gpumode.moe_mxfp4(task, activation_rule="even")
    assert_task_tolerance(result, moe_definition(task, "even"), 5e-2)
    close = torch.isclose(result.double(), moe_definition(task, "rceil"), rtol=5e-2, atol=5e-2)
    assert close.double().mean() < 0.75


@pytest.mark.once_on_cpu
def test_moe_mxfp4_takes_scales_of_three_axes_and_compiles(device):
    task = [*moe_task(device, 256, 256, 2, 1, 3)]
    expected = gpumode.moe_mxfp4(task)
    task[3:9] = *(scales.unflatten(0, (3, -1)) for scales in task[3:5]), *[None] * 4
    assert_same_bytes(gpumode.moe_mxfp4(task), expected)
    assert_same_bytes(torch.compile(gpumode.moe_mxfp4, fullgraph=True, backend="aot_eager")(task), expected)


def test_moe_mxfp4_names_a_bad_entry():
    task = moe_task("cpu", 256, 256, 2, 1, 3)
    for at, value, error, words in (
        (0, task[0][:, :128], ValueError, r"hidden_states: x must have shape \[\.\.\., 256\]"),
        (1, task[1][:, :256], ValueError, r"^gate_up_weight must have shape \[E, 512, 128\]"),
        (2, None, TypeError, "^down_weight must"),
        (4, task[4].T, ValueError, r"^down_weight_scale must have shape \(3, 256, 8\) or \(768, 8\)"),
        (10, task[9], TypeError, "topk_ids must"),
        (11, None, TypeError, "^config must be a dict"),
        (11, {}, ValueError, "^config must have a d_hidden"),
        (11, task[11] | {"d_expert": 288}, ValueError, "got 288 and 256"),
        (11, task[11] | {"d_expert": 48}, ValueError, "got 48 and 256"),
    ):
        with pytest.raises(error, match=words):
            gpumode.moe_mxfp4((*task[:at], value, *task[at + 1 :]))
    with pytest.raises(ValueError, match=r"config\), got 11 entries"):
        gpumode.moe_mxfp4(task[1:])
