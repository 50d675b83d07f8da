"""fp4kit stays right when a release of torch renames or changes a private name."""

import json
import subprocess
import sys
from types import SimpleNamespace

import changed_torch
import pytest
import torch
from operands import each

from fp4kit.core import torch_internals


@pytest.fixture(scope="module")
def failure_after():
    command = [sys.executable, changed_torch.__file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(change):
            print(change, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


@pytest.mark.slow(ci=6)
@each("change", list(changed_torch.CHANGES))
def test_fp4kit_imports_and_stays_right(failure_after, change):
    failure = failure_after(change)
    assert failure is None, failure


def test_the_stream_and_the_device_come_from_the_public_functions(monkeypatch):
    monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream", raising=False)
    monkeypatch.delattr(torch._C, "_cuda_getDevice", raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: SimpleNamespace(cuda_stream=100 + index))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert (torch_internals.current_raw_stream(2), torch_internals.current_device()) == (102, 3)


def test_tangents_are_assumed_if_torch_does_not_tell(monkeypatch):
    assert not torch_internals.may_have_tangents()
    monkeypatch.delattr(torch.autograd.forward_ad, "_current_level")
    assert torch_internals.may_have_tangents()


@each("kind", ["forward", "forward_pre", "backward", "backward_pre"])
def test_global_hooks_are_seen_or_else_assumed(monkeypatch, kind):
    module = torch.nn.modules.module
    # Registering a backward hook sets this for good.
    monkeypatch.setattr(module, "_global_is_full_backward_hook", None)
    assert not torch_internals.may_have_global_hooks()
    with getattr(module, f"register_module_{kind.replace('back', 'full_back')}_hook")(lambda *_: None):
        assert torch_internals.may_have_global_hooks()
    monkeypatch.delattr(module, f"_global_{kind}_hooks")
    assert torch_internals.may_have_global_hooks()
