"""Divides a model into blocks, such as its decoder layers, and keeps one of them on the device at a time."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

# A model up to this size stays on the device whole, which spares a copy of its weights for each token.
_RESIDENT_BYTES = 2 << 30
_LISTS = torch.nn.ModuleList, torch.nn.Sequential


def find_blocks(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Returns the members of the outermost lists of modules."""
    found = []
    for child in module.children():
        is_block = isinstance(module, _LISTS) and not isinstance(child, torch.nn.ModuleList)
        found += [child] if is_block else find_blocks(child)
    return list(dict.fromkeys(found))


def has_parameters(module: torch.nn.Module) -> bool:
    return any(True for _ in module.parameters(recurse=False))


def owners(model: torch.nn.Module) -> dict[torch.nn.Module, torch.nn.Module]:
    """Maps each block, and each module with parameters that lies in only one block, to that block."""
    blocks = find_blocks(model)
    counts = Counter(module for block in blocks for module in block.modules())
    return {
        module: block
        for block in blocks
        for module in block.modules()
        if counts[module] == 1 and (module is block or has_parameters(module))
    }


def placed(tensor: torch.Tensor, device: torch.device | None) -> torch.Tensor:
    """Returns the tensor on the device, in the dtype in which calibration computes there."""
    device = device or tensor.device
    # Most CPUs only emulate 16-bit matmuls, and the scales that test a fold would overflow float16.
    widens = tensor.dtype == torch.float16 or (tensor.dtype == torch.bfloat16 and device.type == "cpu")
    return tensor.to(device, torch.float32 if widens else None, non_blocking=tensor.is_pinned())


def _staged(tensor: torch.Tensor, device: torch.device | None) -> torch.Tensor:
    """Sampling fetches every block for every token, and the driver's own staging has only one thread."""
    return tensor.pin_memory() if tensor.is_cpu and device is not None and device.type == "cuda" else tensor


@contextlib.contextmanager
def swapped(changes: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Iterator[None]:
    """Gives a model's tensors other data for a while. Ties and the original memory stay as they are."""
    with contextlib.ExitStack() as undo:
        for tensor, data in changes:
            undo.callback(setattr, tensor, "data", tensor.data)
            tensor.data = data
        yield


@contextlib.contextmanager
def plain_modes(is_inference: bool) -> Iterator[None]:
    """Turns off gradients and autocast, and sets inference mode."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.inference_mode(is_inference))
        undo.enter_context(torch.no_grad())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu", "mps")):
            undo.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextlib.contextmanager
def running_on(model: torch.nn.Module, device: torch.device | None) -> Iterator[None]:
    """Lets the model run for inference on the device, or where it is, and then restores it.

    A block is copied to the device when it is called, and takes the place of the block before it.
    """
    tensors = {block: _tensors(block) for block in find_blocks(model)}
    counts = Counter(id(tensor) for own in tensors.values() for tensor in own)
    is_small = sum(tensor.nbytes for tensor in _tensors(model)) <= _RESIDENT_BYTES
    resident = [tensor for tensor in _tensors(model) if is_small or counts[id(tensor)] != 1]
    resident_ids = set(map(id, resident))
    current = None

    def fetch(block: torch.nn.Module, *_: Any) -> None:
        nonlocal current
        if block is not current:
            fetched.close()
            own = (tensor for tensor in tensors[block] if id(tensor) not in resident_ids)
            changes = ((tensor, placed(_staged(tensor.data, device), device)) for tensor in own)
            fetched.enter_context(swapped(changes))
            current = block

    with contextlib.ExitStack() as undo, contextlib.ExitStack() as fetched:
        undo.enter_context(plain_modes(torch.is_inference_mode_enabled()))
        if torch.get_default_device().type != "cpu":  # Otherwise, this would only slow every op down.
            undo.enter_context(torch.device("cpu"))
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        undo.enter_context(swapped((tensor, placed(tensor.data, device)) for tensor in resident))
        # Some models call the parts of a block, and never the block itself.
        for module, block in () if is_small else owners(model).items():
            undo.enter_context(module.register_forward_pre_hook(partial(fetch, block), prepend=True))
        yield


def _tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]
