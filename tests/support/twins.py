"""Dense models that hold the very values of an FP4 one, whatever its scales and its choice of layers."""

import copy

import oracle
import tiny
import torch

import fp4kit


def dense_twin(dense, model):
    """A copy of `dense`, from which `model` was made."""
    twin = copy.deepcopy(dense)
    for path in tiny.fp4_paths(model):
        own, layer = twin.get_submodule(path), model.get_submodule(path)
        if isinstance(layer, fp4kit.FP4Linear):
            own.weight.data = oracle.decode(layer.fp4_weight).float()
            continue
        gate, up, down = (
            oracle.decode(getattr(layer, role, None) or layer.stacks[role]._weights("")).float()
            for role in ("gate", "up", "down")
        )
        gate_up = torch.stack((gate, up), 1 if getattr(own, "is_concatenated", True) else 2).flatten(1, 2)
        for name, values in ("gate_up_proj", gate_up), ("down_proj", down):
            getattr(own, name).data = (
                values.mT if getattr(own, "is_transposed", True) else values
            ).contiguous()
    return twin


def twins(model_type):
    model = fp4kit.quantize_model(copy.deepcopy(dense := tiny.build(model_type)))
    return model, dense_twin(dense, model)
