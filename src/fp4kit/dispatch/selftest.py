"""Tests a kernel that the project could not run against the reference, before it gets a real problem."""

import contextlib
import os
import threading
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..backends.common.interface import Declined
from ..core.plans import Explanation, SelfTest
from ..core.torch_internals import disable_current_modes
from ..reference import verify
from ..runtime.device import device_name, flushes_subnormals
from . import selftest_inputs


class Postponed(Declined):
    """A self-test copies real tensors to the host, so it must wait while a graph is captured or traced."""


@dataclass(frozen=True)
class _Subject:
    device: torch.device
    kernels: Hashable


_lock = threading.RLock()
_failures: dict[_Subject, str] = {}
# A kernel branches on dtypes and layouts at run time, so it is tested once for each kind of problem.
_passes: set[tuple[_Subject, Hashable]] = set()


def _renew_lock() -> None:
    """A forked child needs a new lock, since it lacks the thread that may hold the old one."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def require_pass(problem: Any, explanation: Explanation, self_test: SelfTest) -> None:
    """Raises Declined if the kernels fail, now or earlier."""
    subject, traits = (
        _Subject(problem.device, self_test.kernels),
        (selftest_inputs.traits(problem), self_test.mode),
    )
    name = f"{explanation.backend} {explanation.kernel}"
    with _lock:
        if subject not in _failures and (subject, traits) not in _passes:
            if _is_capturing(subject.device):
                _warn(
                    f"fp4kit cannot test its {name} kernel during graph capture, so this graph gets a slower "
                    "back end. Make the same call once before capturing it."
                )
                raise Postponed("it is untested, and a graph is being captured")
            if _makes_fake_tensors():
                raise Postponed("it is untested, and new tensors are fake")
            if failure := _failure(problem, self_test):
                _failures[subject] = failure
                _warn(
                    f"fp4kit's {name} kernel failed its self-test on this {device_name(subject.device)}, "
                    "so the next back end runs instead. Please send us the output of `fp4kit check`.\n"
                    f"{failure}"
                )
            else:
                _passes.add((subject, traits))
        if subject in _failures:
            raise Declined(f"it failed its self-test ({_failures[subject].splitlines()[0]})")


def failures(device: torch.device) -> list[str]:
    """The failures of the self-tests that have run on this device so far."""
    return [
        f"{subject.kernels}: {failure}" for subject, failure in _failures.items() if subject.device == device
    ]


def _failure(problem: Any, self_test: SelfTest) -> str | None:
    try:
        with _undisturbed(problem.device):
            # Each test has a new seed. Otherwise an unwritten output could hold the last test's result.
            on_host = selftest_inputs.like(problem, self_test.sizes, seed=len(_passes) + len(_failures))
            small = verify.moved(on_host, problem.device)
            verify.verify_result(on_host, self_test.plan(small).run(small), finite=False)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return verify.reason(error)
    return None


@contextlib.contextmanager
def _undisturbed(device: torch.device) -> Iterator[None]:
    """Fake tensors, a ban on synchronizing, or flushed subnormals would fail a good kernel."""
    with disable_current_modes(), contextlib.ExitStack() as restore:
        if device.type == "cuda" and (mode := torch.cuda.get_sync_debug_mode()):
            torch.cuda.set_sync_debug_mode(0)
            restore.callback(torch.cuda.set_sync_debug_mode, mode)
        if flushes_subnormals():
            torch.set_flush_denormal(False)
            restore.callback(torch.set_flush_denormal, True)
        yield


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _makes_fake_tensors() -> bool:
    """True only under a mode that this release of torch gives us no way to leave."""
    with disable_current_modes():
        return type(torch.empty(0)) is not torch.Tensor


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
