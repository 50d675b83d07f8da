"""Stops a function before it runs users' code, and notes which other code it has run.

A graph repeats only the operators. It would miss the side effects of users' code, and whatever that code
reads from a global variable or a closure.
"""

import itertools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from ...core.torch_internals import DispatchMode
from .capture import without_collection
from .lookups import Lookups
from .tracing import CannotCapture

# These call users' handlers and import hooks, which take no part in computing a step.
_BYSTANDERS = "logging", "warnings", "_py_warnings", "importlib"


def can_watch() -> bool:
    return _free_hook() is not None


def watch(run: Callable[[], Any], is_trusted: Callable[[str], bool], lookups: Lookups) -> Any:
    """Calls `run`, but raises `CannotCapture` before it enters the code of a module that is not trusted."""
    if (set_hook := _free_hook()) is None:
        raise CannotCapture("a profiler and a debugger are both active")
    watcher = _Watcher(is_trusted, lookups, set_hook)
    # The garbage collector would run the finalizers of users' objects in the middle of the function.
    with without_collection(), watcher:
        set_hook(watcher.notice)
        try:
            result = run()
        finally:
            set_hook(None)
            lookups.record()
    if watcher.refusal is not None:  # The function has caught the exception.
        raise CannotCapture(watcher.refusal)
    return result


def _free_hook() -> Callable[[Any], None] | None:
    """Each thread has two hooks that see calls. One that is in use cannot always be put back, so it stays."""
    if sys.getprofile() is None:
        return sys.setprofile
    return sys.settrace if sys.gettrace() is None else None


class _Watcher(DispatchMode):
    def __init__(
        self, is_trusted: Callable[[str], bool], lookups: Lookups, set_hook: Callable[[Any], None]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.refusal: str | None = None
        self._is_trusted, self._lookups, self._set_hook = is_trusted, lookups, set_hook

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Looks away during an operator, which may call any library to build or to launch its kernel."""
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # A subclass of tensors may be users' code.
        self._set_hook(None)
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self._set_hook(self.notice)

    def notice(self, frame: FrameType, event: str, argument: Any) -> None:
        if event != "call":
            return
        if self._is_trusted(module := _module_of(frame)):
            self._lookups.add(frame)
        elif not _is_bystander(frame):
            self.refusal = f"the step would run {frame.f_code.co_qualname} of {module or 'unknown code'}"
            raise CannotCapture(self.refusal)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _is_bystander(frame: FrameType) -> bool:
    """Whether the call is part of logging, of an import or of handling a signal, inside the watched code."""
    while (caller := frame.f_back) is not None and frame.f_code is not watch.__code__:
        # A signal's handler is passed the frame that it has interrupted.
        values = (own if type(own) is tuple else (own,) for own in frame.f_locals.values())
        if any(own is caller for own in itertools.chain.from_iterable(values)):
            return True
        if _module_of(caller).partition(".")[0] in _BYSTANDERS:
            return True
        frame = caller
    return False
