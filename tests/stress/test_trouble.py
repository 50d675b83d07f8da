"""Real kernels, where their cache is contended, damaged or unwritable, and where memory runs out."""

import itertools
import multiprocessing
import os
import warnings

import pytest
import torch
from chains import all_bytes, dense_chain, dense_operands, expert_chain, expert_operands
from operands import BF16, assert_linear_contract, each, random_floats, random_fp4, runs_hopper_kernels

from fp4kit import FP4Tensor, explain, linear
from fp4kit.dispatch import plan_cache
from fp4kit.runtime import memory

PROCESSES = 8


def multiply_in_a_child(device, folder, start):
    """Gives its warnings."""
    os.environ["FP4KIT_CACHE_DIR"] = str(folder)
    torch.set_num_threads(1)
    x, w = random_floats((3, 256), BF16, device), random_fp4("nvfp4", (72, 256), device)
    start.wait(timeout=600)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert explain(x, w).backend == device
        assert_linear_contract(linear(x, w), x, w)
    return [str(warning.message) for warning in caught if "fp4kit" in str(warning.message)]


@pytest.fixture
def children(device):
    """Starts new processes, all of which make their first call at the same moment."""
    if os.environ.get("FP4KIT_BACKEND") or (device == "cuda" and not runs_hopper_kernels()):
        pytest.skip("needs the kernels that fp4kit's own cache holds")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fp4kit"])

    def run(folder, count):
        with context.Manager() as manager, context.Pool(count) as pool:
            return pool.starmap(multiply_in_a_child, [(device, folder, manager.Barrier(count))] * count, 1)

    return run


def entries(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.once_on_cpu
def test_processes_fill_an_empty_cache_and_mend_a_damaged_one(children, tmp_path):
    folder = tmp_path / "new" / "cache"
    assert children(folder, PROCESSES) == [[]] * PROCESSES
    whole = entries(folder)
    assert {name.rpartition(".")[2] for name in whole} == {"bin"}
    written = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    assert children(folder, 1) == [[]]
    assert {path: path.stat().st_mtime_ns for path in folder.iterdir()} == written

    for name, content in whole.items():
        (folder / name).write_bytes(content[: len(content) // 2])
    assert children(folder, 2) == [[], []]
    assert {name: len(content) for name, content in entries(folder).items()} == {
        name: len(content) for name, content in whole.items()
    }


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.once_on_cpu
def test_an_unwritable_cache_gives_warnings_and_the_right_result(children, tmp_path):
    (tmp_path / "file").touch()
    (messages,) = children(tmp_path / "file" / "cache", 1)
    assert len(set(messages)) == 1
    assert "Set FP4KIT_CACHE_DIR" in messages[0]


def test_a_result_that_cannot_fit_and_then_a_good_call(device):
    x, w, huge = random_floats((3, 64), BF16, device), random_fp4("nvfp4", (8, 64), device), 2**24
    tall = FP4Tensor(w.codes[:1].expand(huge, -1), w.scales[:1].expand(huge, -1), "nvfp4")
    with pytest.raises(RuntimeError, match=r"out of memory|can't allocate memory"):
        linear(x[:1].expand(huge, -1), tall)
    assert_linear_contract(linear(x, w), x, w)


@pytest.mark.once_on_cpu
@each("m", [1, 300])
@each("chain", [dense_chain, expert_chain])
@each("planned", [False, True])
def test_each_allocation_fails_in_turn(device, monkeypatch, chain, m, planned):
    """Neither a plan nor a launch is left half made, whichever of a call's allocations fails."""
    if explain(*dense_operands("mxfp4", m, BF16, device)[::2]).backend == "reference":
        pytest.skip("the reference keeps nothing between calls")
    operands = dense_operands if chain is dense_chain else expert_operands
    given, name = operands("mxfp4", m, BF16, device), f"_empty_strided_{device}"
    expected, allocate = all_bytes(chain(*given)), getattr(memory, name)

    def fails_after(successes):
        calls = itertools.count()

        def allocate_or_fail(*arguments):
            if next(calls) == successes:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return allocate(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(memory, name, allocate_or_fail)
            try:
                chain(*given)
            except torch.OutOfMemoryError:
                return True
        return False

    for successes in itertools.count(0, 1 if device == "cuda" else 7):
        for dispatcher in () if planned else plan_cache.ALL:
            monkeypatch.setattr(dispatcher, "_plans", {})
        if not fails_after(successes):
            break
        assert torch.equal(all_bytes(chain(*given)), expected)
    assert successes > 5
