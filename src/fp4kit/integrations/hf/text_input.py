"""Loads a checkpoint's tokenizer, and tokenizes a prompt."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers

from ...checkpoints.errors import CheckpointError
from ...checkpoints.files.folder import check_is_downloaded

_ADVICE = "If the model was saved without one, add it with the tokenizer's save_pretrained."


def load_tokenizer(name_or_path: str | os.PathLike[str], trust_remote_code: bool) -> Any:
    for file in Path(name_or_path).glob("tokenizer.*"):
        check_is_downloaded(file)
    try:
        loaded = transformers.AutoTokenizer.from_pretrained(name_or_path, trust_remote_code=trust_remote_code)
    except Exception as error:  # The type of the error depends on what is missing.
        message = f"{name_or_path} has no tokenizer that loads. {_ADVICE} transformers says: {error}"
        raise CheckpointError(message) from error
    if len(loaded) <= len(loaded.all_special_ids):  # With no files, some classes make an empty tokenizer.
        raise CheckpointError(f"{name_or_path} has no tokenizer. {_ADVICE}")
    return loaded


def tokens_of_prompt(tokenizer: Any, prompt: str, chat: bool) -> torch.Tensor:
    if chat and tokenizer.chat_template:
        return tokens_of_chat(tokenizer, [{"role": "user", "content": prompt}])
    prompt.encode()  # Bytes that were not UTF-8 in the terminal raise here, and not in the tokenizer.
    return _batch(tokenizer(prompt).input_ids)


def tokens_of_chat(tokenizer: Any, messages: list[dict[str, str]]) -> torch.Tensor:
    messages[-1]["content"].encode()
    return _batch(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))


def _batch(ids: list[int]) -> torch.Tensor:
    if not ids:
        raise ValueError("the prompt is empty")
    return torch.tensor([ids])
