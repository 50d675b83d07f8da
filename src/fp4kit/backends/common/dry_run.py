"""A dry run finds out which GPU kernels some calls need, and neither compiles nor launches them."""

import contextlib
from collections.abc import Hashable, Iterator
from contextvars import ContextVar

_needed: ContextVar[set[Hashable] | None] = ContextVar("fp4kit_dry_run", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[set[Hashable]]:
    """Yields the set that gains the kernels. The results of calls within the block mean nothing.

    A plan that has run before runs as usual, since its kernels are compiled already.
    """
    kernels: set[Hashable] = set()
    token = _needed.set(kernels)
    try:
        yield kernels
    finally:
        _needed.reset(token)


def is_active() -> bool:
    return _needed.get() is not None


def skips(kernel: Hashable) -> bool:
    """A launch asks this before it first loads its kernel. In a dry run, the kernel is recorded."""
    if (kernels := _needed.get()) is not None:
        kernels.add(kernel)
    return kernels is not None
