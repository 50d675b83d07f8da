from dataclasses import replace

import pytest
import torch

from fp4kit.bench import runner
from fp4kit.bench.baselines import dense
from fp4kit.bench.cases import cases_of
from fp4kit.bench.suites import Suite
from fp4kit.ops import library

CASES = cases_of([Suite.OFFLINE])
BASELINES = {"mse": {"default_rule"}, "linear": {"dense"}, "moe": {"dense", "forward"}}


def measure(case, device):
    small = replace(case.shrunk(), m=min(case.m, 4))
    return runner.Runner(torch.device(device), {"dense": dense.prepare}).measure(small)


@pytest.mark.once_on_cpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_case_is_checked_and_timed(case, device):
    result = measure(case, device)
    assert result.failures == {}
    assert set(result.timings) == {runner.OURS, *BASELINES[str(case).split()[0]]}


@pytest.mark.parametrize("case", CASES[-2:], ids=str)
def test_a_wrong_gradient_is_not_timed(case, monkeypatch):
    right = library.input_gradient
    monkeypatch.setattr(library, "input_gradient", lambda problem: right(problem) * 1.1)
    result = measure(case, "cpu")
    assert "is off by" in result.failures[runner.OURS]
    assert result.timings == {}
