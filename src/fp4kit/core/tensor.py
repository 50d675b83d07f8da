"""FP4Tensor: packed codes with their scales, held as they came."""

import json
import math
import numbers
from typing import Any, TypeGuard

import torch
from torch.utils.weak import WeakIdKeyDictionary

from . import swizzles
from .checks import check_blocks, check_broadcasts, check_device, check_name, check_tensor
from .formats import CODE_DTYPES, FORMATS, MXFP4
from .torch_internals import disable_current_modes, pytree

_EXPORT_SAVES_E8M0 = bool(torch.__version__ >= "2.13")


class FP4Tensor:
    """A block-scaled FP4 tensor of logical shape [..., K]. Nothing is copied or repacked.

    An element's value is `e2m1(code) * block scale * global scale`.

    Args:
        codes: [..., K/2], uint8 or float4_e2m1fn_x2, low nibble first.
        scales: [..., K/block], the format's float8 dtype or its bits as uint8. In a vendor's layout,
            the vendor's padded buffer in any contiguous shape. aiter's takes [E, N, K] as [E * N, K].
        format: "nvfp4" (E4M3 scale per 16) or "mxfp4" (E8M0 scale per 32).
        global_scale: a float32 multiplier that broadcasts against `codes.shape[:-1]`, or a number.
        scale_layout: "plain", "cublas" or "aiter".
        code_layout: "plain" or "aiter".
    """

    __slots__ = ("code_layout", "codes", "format", "global_scale", "scale_layout", "scales")

    def __init__(
        self,
        codes: torch.Tensor,
        scales: torch.Tensor,
        format: str,
        global_scale: torch.Tensor | float | None = None,
        *,
        scale_layout: str = "plain",
        code_layout: str = "plain",
    ) -> None:
        check_tensor("codes", codes, CODE_DTYPES)
        global_scale = number_to_tensor(global_scale, codes)
        self.codes = codes
        self.scales = scales
        self.format = format
        self.global_scale = global_scale
        self.scale_layout = scale_layout
        self.code_layout = code_layout
        self._check()

    @property
    def shape(self) -> torch.Size:
        """The logical shape, [..., K]."""
        return torch.Size((*self.codes.shape[:-1], self.codes.shape[-1] * 2))

    @property
    def ndim(self) -> int:
        return self.codes.dim()

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "FP4Tensor":
        """Move to another device. Use `dequantize` to change the dtype."""
        if not isinstance(device, torch.device | str | int) or isinstance(device, bool):
            raise TypeError(f"device must be a torch.device, str or int, got {device!r}")

        def move(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(device, non_blocking=non_blocking)

        global_scale = None if self.global_scale is None else move(self.global_scale)
        return self._like(
            move(self.codes.view(torch.uint8)), move(self.scales.view(torch.uint8)), global_scale
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "FP4Tensor":
        """Index any axis but the last. Integers and slices give views, except of scales that share tiles."""
        index = self._leading_index(index)
        codes, scales = self.codes.view(torch.uint8), self._scale_bytes()
        if self.scale_layout == "plain" and self.code_layout == "plain":
            scales = scales[index]
        else:
            scales = scales[self._swizzled_scale_index(index)]
        global_scale = self.global_scale
        if global_scale is not None and global_scale.dim() > 0:
            global_scale = global_scale.expand(codes.shape[:-1])[index]
        return self._like(codes[index], scales, global_scale)

    def __repr__(self) -> str:
        details = [self.format, f"shape={tuple(self.shape)}", f"device={self.device}"]
        if self.global_scale is not None:
            details.append(f"global_scale of shape {tuple(self.global_scale.shape)}")
        details += [f"scale_layout={self.scale_layout}"] * (self.scale_layout != "plain")
        details += [f"code_layout={self.code_layout}"] * (self.code_layout != "plain")
        return f"FP4Tensor({', '.join(details)})"

    @staticmethod
    def _unchecked(
        codes: torch.Tensor,
        scales: torch.Tensor,
        format: str,
        global_scale: torch.Tensor | None = None,
        scale_layout: str = "plain",
        code_layout: str = "plain",
    ) -> "FP4Tensor":
        """Skips the checks, for hot paths. Every op checks its operands anyway, once for each signature."""
        q = FP4Tensor.__new__(FP4Tensor)
        q.codes, q.scales, q.format, q.global_scale = codes, scales, format, global_scale
        q.scale_layout, q.code_layout = scale_layout, code_layout
        return q

    def _check(self) -> None:
        check_name("format", self.format, FORMATS)
        check_name("scale_layout", self.scale_layout, swizzles.SCALE_LAYOUTS)
        check_name("code_layout", self.code_layout, swizzles.CODE_LAYOUTS)
        format, codes = FORMATS[self.format], self.codes
        check_tensor("codes", codes, CODE_DTYPES)
        check_blocks("codes, unpacked,", self.shape if self.ndim else (), format.name, format.block)
        if self.code_layout == "aiter":
            swizzles.check_aiter_codes(codes)
            swizzles.AITER_CODES.matrices("codes", codes, codes.shape[:-2], *codes.shape[-2:])

        check_tensor("scales", self.scales, (format.scale_dtype, torch.uint8))
        check_device("scales", self.scales.device, "codes", codes.device)
        plain_shape = (*codes.shape[:-1], self.shape[-1] // format.block)
        if self.scale_layout != "plain":
            swizzle = swizzles.SCALE_SWIZZLES[self.scale_layout]
            # Telling a stack's paddings apart would fix a trace's sizes. Each op checks them when it runs.
            if not (swizzle.pads_stack_once and self.ndim > 2 and torch.compiler.is_compiling()):
                swizzle.view("scales", self.scales, *self._scale_sizes())
        elif self.scales.shape != plain_shape:
            raise ValueError(
                f"scales must have shape {plain_shape} for {format.name} codes of shape "
                f"{tuple(codes.shape)}, got {tuple(self.scales.shape)}"
            )

        if self.global_scale is not None:
            check_global_scale(self.global_scale, "codes", codes)

    def _scale_bytes(self) -> torch.Tensor:
        """The scales as uint8; in a vendor's layout, as [..., padded rows, padded columns].

        This is a view, unless `_shares_scale_tiles`.
        """
        if self.scale_layout == "plain":
            return self.scales.view(torch.uint8)
        return swizzles.SCALE_SWIZZLES[self.scale_layout].matrices(
            "scales", self.scales, *self._scale_sizes()
        )

    def _shares_scale_tiles(self) -> bool:
        """Whether a tile holds scales of two matrices, as in aiter's layout unless 32 divides their rows."""
        swizzle = swizzles.SCALE_SWIZZLES.get(self.scale_layout)
        return (
            swizzle is not None
            and swizzle.view("scales", self.scales, *self._scale_sizes()).dim() < self.ndim
        )

    def _scale_sizes(self) -> tuple[tuple[int, ...], int, int]:
        """The batch, rows and columns of the scales, without any padding."""
        rows = self.codes.shape[-2] if self.ndim > 1 else 1
        return tuple(self.codes.shape[:-2]), rows, self.shape[-1] // FORMATS[self.format].block

    def _padded_like_own(self, scales: torch.Tensor) -> torch.Tensor:
        """Other scale bytes for these codes and this layout, padded and shaped as this tensor's own are.

        A module can so load a state whose experts were padded each on its own or all at once, whichever it
        holds itself. Scales that do not fit the codes are returned as they are, for the caller to refuse.
        """
        if self.scale_layout == "plain" or scales.shape == self.scales.shape:
            return scales
        swizzle, sizes = swizzles.SCALE_SWIZZLES[self.scale_layout], self._scale_sizes()
        try:
            plain = swizzle.undo(swizzle.matrices("scales", scales.contiguous(), *sizes), *sizes[1:])
        except ValueError:
            return scales
        result = torch.full(self.scales.shape, swizzle.fill, dtype=torch.uint8, device=scales.device)
        view = swizzle.view("scales", result, *sizes)
        swizzled = swizzle.apply(plain) if self._shares_scale_tiles() else swizzle.apply_to_each(plain)
        view.copy_(swizzled[..., : view.shape[-2], :])
        return result

    def _plain(self) -> "FP4Tensor":
        """The same values in the plain layouts. Whatever was swizzled is copied."""
        codes, scales = self.codes, self.scales
        if self.code_layout == "aiter":
            codes = swizzles.AITER_CODES.undo(codes.view(torch.uint8), *codes.shape[-2:]).view(codes.dtype)
        if self.scale_layout != "plain":
            shape = (*codes.shape[:-1], self.shape[-1] // FORMATS[self.format].block)
            swizzle = swizzles.SCALE_SWIZZLES[self.scale_layout]
            scales = swizzle.undo(self._scale_bytes(), math.prod(shape[-2:-1]), shape[-1]).view(shape)
        return FP4Tensor(codes, scales, self.format, self.global_scale)

    def _like(
        self, codes: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor | None
    ) -> "FP4Tensor":
        return FP4Tensor(
            codes.view(self.codes.dtype),
            scales.view(self.scales.dtype),
            self.format,
            global_scale,
            scale_layout=self.scale_layout,
            code_layout=self.code_layout,
        )

    def _leading_index(self, index: Any) -> tuple[Any, ...]:
        """One entry for each axis but the last, and any `None` that the caller put among them."""
        entries = list(index) if isinstance(index, tuple) else [index]
        for entry in entries:
            if isinstance(entry, list | torch.Tensor | bool) and torch.as_tensor(entry).dtype in _MASK_DTYPES:
                raise TypeError("index must hold integers, slices or integer tensors, got a mask")
        unindexed = self.ndim - sum(entry is not None and entry is not ... for entry in entries)
        at = next((at for at, entry in enumerate(entries) if entry is ...), len(entries))
        entries[at : at + 1] = [slice(None)] * unindexed
        if unindexed < 0 or not isinstance(entries[-1], slice) or entries[-1] != slice(None):
            raise ValueError(
                f"index must leave the last axis of shape {tuple(self.shape)} whole, got {index!r}"
            )
        return tuple(entries[:-1])

    def _swizzled_scale_index(self, index: tuple[Any, ...]) -> tuple[Any, ...]:
        """Swizzled rows are interleaved, so a view takes them in whole tiles."""
        if self.ndim == 1 and not index:
            return index
        scale_swizzle = swizzles.SCALE_SWIZZLES.get(self.scale_layout)
        tile_rows = (scale_swizzle or swizzles.AITER_CODES).tile_rows
        if isinstance(index[-1], slice):
            start, stop, step = index[-1].indices(self.codes.shape[-2])
            if step == 1 and start % tile_rows == 0:
                stop = max(start, stop)
                return (*index[:-1], slice(start, stop + (-stop % tile_rows if scale_swizzle else 0)))
        raise ValueError(
            f"index must take rows in one run that starts at a multiple of {tile_rows}, as {self!r} is "
            f"shuffled, got {index[-1]!r}; fp4kit.layouts converts to the plain layouts"
        )


_MASK_DTYPES = (torch.bool, torch.uint8)


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def number_to_tensor(global_scale: Any, beside: torch.Tensor) -> torch.Tensor | None:
    """Makes a tensor of a number. Anything else is returned as it is, for `check_global_scale` to check."""
    if not is_number(global_scale):
        return global_scale  # type: ignore[no-any-return]
    if not (global_scale == 0 or 2.0**-149 <= abs(global_scale) <= torch.finfo(torch.float32).max):
        raise ValueError(f"global_scale must be finite and within float32's range, got {global_scale}")
    # A fill, unlike a copy from the host, can be captured in a CUDA graph.
    return torch.full((), global_scale, dtype=torch.float32, device=beside.device)


def check_global_scale(global_scale: torch.Tensor, owner: str, values: torch.Tensor) -> None:
    if not isinstance(global_scale, torch.Tensor):
        raise TypeError(f"global_scale must be a number or a torch.Tensor, got {type(global_scale).__name__}")
    check_tensor("global_scale", global_scale, (torch.float32,))
    check_device("global_scale", global_scale.device, owner, values.device)
    check_broadcasts("global_scale", global_scale.shape, values.shape[:-1], f"{owner}.shape[:-1]")


def exports_e8m0_as_bytes() -> bool:
    """Whether a torch.export is tracing that could not save a graph with E8M0 tensors."""
    # Under torch.compile, torch 2.11 also says that it is exporting.
    return (
        not _EXPORT_SAVES_E8M0 and torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
    )


def _flatten_with_keys(q: FP4Tensor) -> tuple[list[tuple[Any, Any]], tuple[str, str, str]]:
    """Tensors of a dtype that torch.export cannot save become bytes, which every op takes as well."""
    codes = _as_bytes(q.codes, torch.float4_e2m1fn_x2)
    scales = q.scales if _EXPORT_SAVES_E8M0 else _as_bytes(q.scales, MXFP4.scale_dtype)
    leaves = [("codes", codes), ("scales", scales)]
    leaves += [("global_scale", q.global_scale)] * (q.global_scale is not None)
    return [(pytree.GetAttrKey(name), leaf) for name, leaf in leaves], (
        q.format,
        q.scale_layout,
        q.code_layout,
    )


def _flatten(q: FP4Tensor) -> tuple[list[Any], tuple[str, str, str]]:
    leaves, context = _flatten_with_keys(q)
    return [leaf for _, leaf in leaves], context


def _unflatten(leaves: Any, context: tuple[str, str, str]) -> FP4Tensor:
    (codes, scales, *global_scale), (format, scale_layout, code_layout) = leaves, context
    may_be_e8m0 = format == MXFP4.name and not _EXPORT_SAVES_E8M0 and _has_dtype(scales, torch.uint8)
    if may_be_e8m0 and not torch.compiler.is_exporting():
        as_bytes, scales = scales, scales.view(MXFP4.scale_dtype)
        if _has_memory(as_bytes):
            _byte_views[scales] = as_bytes
    return FP4Tensor._unchecked(
        codes, scales, format, next(iter(global_scale), None), scale_layout, code_layout
    )


def _has_dtype(leaf: Any, dtype: torch.dtype) -> bool:
    """The leaf need not be a tensor, since tree_map may have put anything there."""
    return isinstance(leaf, torch.Tensor) and leaf.dtype == dtype


def _has_memory(leaf: torch.Tensor) -> bool:
    return not torch.compiler.is_compiling() and type(leaf) is torch.Tensor and not leaf.is_meta


_byte_views = WeakIdKeyDictionary()


def _as_bytes(leaf: Any, dtype: torch.dtype) -> Any:
    """Gives the same view each time, as torch.export finds an input's dynamic sizes by its identity."""
    if not _has_dtype(leaf, dtype):
        return leaf
    if not _has_memory(leaf):
        return leaf.view(torch.uint8)
    with disable_current_modes():  # Under a fake mode, the view of a real tensor would be fake.
        view = leaf.detach().view(torch.uint8)
        if leaf not in _byte_views or not _byte_views[leaf].is_set_to(view):
            _byte_views[leaf] = view
    return _byte_views[leaf]


pytree.register_pytree_node(
    FP4Tensor,
    _flatten,
    _unflatten,
    serialized_type_name="fp4kit.FP4Tensor",
    # JSON would give the tuple back as a list, and a loaded program would then refuse every FP4Tensor.
    to_dumpable_context=json.dumps,
    from_dumpable_context=lambda text: tuple(json.loads(text)),
    flatten_with_keys_fn=_flatten_with_keys,
)
# An exported program keeps its example inputs as a pickle, which torch loads with `weights_only`. An
# FP4Tensor is safe there, as restoring one runs no code and every op checks its operands.
torch.serialization.add_safe_globals([FP4Tensor])
