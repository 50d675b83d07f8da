"""Compiled code on disk, shared safely between processes.

An entry is written under a private name and renamed, so readers see all of it or none. Processes that miss
together each compile, and write the same bytes. An entry starts with a digest of its name and content, so one
that is damaged or misplaced is rebuilt.
"""

import hashlib
import os
import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    user_caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("FP4KIT_CACHE_DIR") or user_caches / "fp4kit").expanduser()


def load_or_build(name: str, inputs: str, build: Callable[[], bytes]) -> bytes:
    """`inputs` must spell out everything that the built bytes depend on."""
    try:
        folder = directory()
    except RuntimeError:
        _warn_of("has no home folder for its kernel cache")
        return build()
    path = folder / f"{name}-{hashlib.sha256(inputs.encode()).hexdigest()[:32]}.bin"
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == _digest(path, entry[_DIGEST_BYTES:]):
            return entry[_DIGEST_BYTES:]
    content = build()
    _store(path, _digest(path, content) + content)
    return content


def _digest(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _store(path: Path, entry: bytes) -> None:
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(entry)
        draft.replace(path)
    except OSError as error:
        _warn_of(f"cannot write to its kernel cache {path.parent} ({error.strerror})")
    finally:
        with suppress(OSError):
            draft.unlink()


def _warn_of(trouble: str) -> None:
    advice = "Set FP4KIT_CACHE_DIR to a writable folder."
    warnings.warn(
        f"fp4kit {trouble}, so every process compiles again. {advice}", RuntimeWarning, stacklevel=1
    )
