"""What `FP4Linear.weight` gives to code that was written for nn.Linear."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..functional import dequantize
from ..tensor import FP4Tensor

_READ_ONLY = (
    "an FP4Linear's weight is read-only. Keep adapters unmerged, or merge them before quantizing the model"
)


class DenseView(torch.Tensor):
    """Has a dense weight's shape, dtype and device, but no memory. An op that reads it gets a dense copy.

    Most readers want only the dtype. A write raises, where on a copy it would be lost in silence.
    """

    _is_hf_initialized = True
    _source: FP4Tensor

    def __new__(cls, source: FP4Tensor, dtype: torch.dtype) -> "DenseView":
        view: DenseView = torch.Tensor._make_wrapper_subclass(
            cls, source.shape, dtype=dtype, device=source.device
        )
        view._source = source
        return view

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DenseView({self._source!r}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "__set__" or (func.__name__ == "__setitem__" and isinstance(args[0], cls)):
            raise RuntimeError(_READ_ONLY)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override, unused-ignore]
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0]._source, args[0].dtype)
        parameters = func._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | (kwargs or {})
        for parameter in parameters:
            written = parameter.alias_info is not None and parameter.alias_info.is_write
            if written and any(
                isinstance(leaf, cls) for leaf in pytree.tree_leaves(given.get(parameter.name))
            ):
                raise RuntimeError(_READ_ONLY)
        args, kwargs = pytree.tree_map_only(cls, cls._expand, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _expand(self) -> torch.Tensor:
        return dequantize(self._source, self.dtype)
