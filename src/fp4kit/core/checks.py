"""Argument checks whose messages name the argument, what was expected and what came."""

from collections.abc import Collection

import torch


def one_of(choices: Collection[object]) -> str:
    *first, last = map(repr, choices)
    return f"{', '.join(first)} or {last}" if first else last


def check_name(argument: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{argument} must be {one_of(choices)}, got {type(value).__name__} {value!r}")
    if value not in choices:
        raise ValueError(f"{argument} must be {one_of(choices)}, got {value!r}")


def check_dtype(argument: str, value: object, dtypes: Collection[torch.dtype]) -> None:
    if value not in dtypes:
        raise TypeError(f"{argument} must be {one_of(dtypes)}, got {value!r}")


def check_tensor(argument: str, value: object, dtypes: Collection[torch.dtype]) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{argument} must be a torch.Tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{argument} must be a dense tensor, got a sparse or nested one")
    if value.dtype not in dtypes:
        raise TypeError(f"{argument} must have dtype {one_of(dtypes)}, got {value.dtype}")


def check_device(argument: str, device: torch.device, other: str, expected: torch.device) -> None:
    if device != expected:
        raise ValueError(f"{argument} must be on {expected}, like {other}, got {device}")


def check_blocks(argument: str, shape: tuple[int, ...], format: str, block: int) -> None:
    if not shape:
        raise ValueError(f"{argument} must have at least 1 dimension, got a scalar")
    if shape[-1] % block:
        raise ValueError(
            f"{argument} must have a last dimension K that is a multiple of the {format} block, {block}, "
            f"got K = {shape[-1]} in shape {tuple(shape)}"
        )


def check_broadcasts(argument: str, shape: tuple[int, ...], target: tuple[int, ...], meaning: str) -> None:
    fits = len(shape) <= len(target) and all(
        size == 1 or size == wanted for size, wanted in zip(shape[::-1], target[::-1], strict=False)
    )
    if not fits:
        raise ValueError(f"{argument} must broadcast to {meaning}, {tuple(target)}, got shape {tuple(shape)}")
