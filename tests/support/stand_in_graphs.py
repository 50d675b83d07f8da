"""A stand-in for CUDA graphs on the CPU. It shares no code with the package's own tracing.

Like a real capture, it records the lowest-level operators with their very tensors, changes no tensor, and
refuses to read values on the host or to copy from it. A replay runs those operators and no other Python.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fp4kit import reference
from fp4kit.integrations.graphs import capture

aten = torch.ops.aten
MEMORY = capture.Memory(available=2**33, total=2**34)
_FORBIDDEN = (
    aten._local_scalar_dense.default,
    aten.lift_fresh.default,
    aten.nonzero.default,
    aten.equal.default,
)


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = []
        self.overwritten = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in _FORBIDDEN or (func is aten.index.Tensor and any(map(_is_mask, args[1]))):
            raise RuntimeError(f"{func} is not permitted when stream is capturing")
        # On a GPU these two are one kernel each.
        if func not in (
            aten.rms_norm.default,
            aten.scaled_dot_product_attention.default,
            aten.one_hot.default,
        ):
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if func._schema.is_mutable:
            target = kwargs.get("out", args[0])
            self.overwritten.append((target, target.clone()))
        result = func(*args, **kwargs)
        operands = {_memory(own) for own in tree_leaves((args, kwargs)) if isinstance(own, torch.Tensor)}
        is_view = result is not None and all(_memory(own) in operands for own in tree_leaves(result))
        if func._schema.is_mutable or not is_view:
            # A graph knows addresses, so it misses a later assignment to `.data`.
            args = [own.detach() if isinstance(own, torch.Tensor) else own for own in args]
            self.launches.append((func, args, kwargs, result))
        return result

    def replay(self):
        for func, args, kwargs, result in self.launches:
            new = func(*args, **kwargs)
            if result is not None and not func._schema.is_mutable:
                for target, source in zip(tree_leaves(result), tree_leaves(new), strict=True):
                    target.copy_(source)


def _is_mask(index):
    return index is not None and index.dtype == torch.bool


def record(run):
    with Recording() as recording:
        run()
    for tensor, before in reversed(recording.overwritten):
        tensor.copy_(before)
    recording.overwritten.clear()
    return recording


def install(monkeypatch):
    monkeypatch.setattr(reference, "check_ids", lambda ids, experts: None)  # It reads only a CPU's ids.
    monkeypatch.setattr(capture, "is_supported", lambda device: True)
    monkeypatch.setattr(capture, "memory", lambda device: MEMORY)
    monkeypatch.setattr(capture, "capture", lambda run, device: capture.Graph(record(run).replay, 0))
