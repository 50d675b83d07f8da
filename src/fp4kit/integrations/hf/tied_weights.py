"""Unties the weights of quantized layers, whatever the config says."""

from collections.abc import Collection
from typing import Any

from transformers import PreTrainedModel


def untie(model: Any, paths: Collection[str]) -> bool:
    """Unties the modules at these paths. Returns whether the config had to change."""

    def lasting(ties: dict[str, str], prefix: str) -> dict[str, str]:
        return {
            target: source
            for target, source in ties.items()
            if not any((prefix + name).rpartition(".")[0] in paths for name in (target, source))
        }

    if lasting(model.all_tied_weights_keys, "") == model.all_tied_weights_keys:
        return False
    for path, module in model.named_modules():
        if isinstance(module, PreTrainedModel):
            ties = lasting(module.all_tied_weights_keys, f"{path}." if path else "")
            vars(module).update(all_tied_weights_keys=ties, _tied_weights_keys=dict(ties))
    # tie_word_embeddings also ties an encoder's embeddings to a decoder's, and makes T5 scale its logits, so
    # it stays set while any tie remains.
    if model.all_tied_weights_keys:
        return False
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return True
