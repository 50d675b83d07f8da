"""Runs the CPU kernels in another process: under a sanitizer, or as Arm code under QEMU.

Python and torch stay as they are. Each tensor of a call travels there, into an allocation of exactly its own
span, so AddressSanitizer also sees an access past the end of a view.
"""

import atexit
import copy
import ctypes
import functools
import os
import shlex
import struct
import subprocess
import tempfile
import threading
import types
from pathlib import Path

from fp4kit.backends.common import abi
from fp4kit.backends.cpu import calls, compiler, variants

ARM_COMPILER = os.environ.get("ARM_CC", "aarch64-linux-gnu-gcc")
ARM_EMULATOR = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"
_direct_call = calls.Call.__call__


def install(monkeypatch, variant, sanitizers):
    bridge = _bridge(variant, sanitizers)
    monkeypatch.setattr(compiler, "library", bridge.library)

    def call(self, *tensors, **options):
        pointers = [(word, t) for word, t in zip(self._pointer_words, tensors, strict=True) if t is not None]
        remote = copy.copy(self)
        remote._function = functools.partial(bridge.call, self._function, len(self._words), pointers)
        _direct_call(remote, *tensors, **options)

    monkeypatch.setattr(calls.Call, "__call__", call)


@functools.cache
def _bridge(variant, sanitizers):
    return _Bridge(variant, sanitizers)


class _Library:
    def __init__(self, path):
        self._path = path

    def __getattr__(self, name):
        return types.SimpleNamespace(path=self._path, name=name)


class _Bridge:
    def __init__(self, variant, sanitizers):
        emulated = variant is variants.NEON and variant not in variants.available()
        self._compiler = shlex.split(ARM_COMPILER) if emulated else compiler._compiler()
        if sanitizers:
            self._compiler += [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-g"]
        self._folder = tempfile.TemporaryDirectory()
        self._lock = threading.Lock()
        program = Path(self._folder.name, "bridge")
        source = Path(__file__).with_suffix(".c")
        subprocess.run([*self._compiler, source, "-o", program, "-pthread", "-ldl"], check=True)
        self._command = [*(ARM_EMULATOR if emulated else ()), program]
        self._process = None
        atexit.register(self._folder.cleanup)

    def library(self, name, variant):
        path = Path(self._folder.name, f"{name}-{variant.name}.so")
        with self._lock:
            if not path.exists():
                path.write_bytes(compiler.build(name, variant, self._compiler))
        return _Library(path)

    def call(self, function, word_count, pointers, words, _, threads):
        """Sends one call in the format that bridge.c describes, and copies back the tensors that changed."""
        contents = [bytes(_memory(tensor)) for _, tensor in pointers]
        request = [struct.pack("2q", threads, len(pointers))]
        for part in (
            f"{function.path}\0".encode(),
            f"{function.name}\0".encode(),
            ctypes.string_at(words, 8 * word_count),
        ):
            request += struct.pack("q", len(part)), part
        for (word, tensor), content in zip(pointers, contents, strict=True):
            request += struct.pack("3q", word, tensor.data_ptr() % 16, len(content)), content
        with self._lock:
            if self._process is None:
                self._process = subprocess.Popen(
                    self._command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    env=os.environ | {"TSAN_OPTIONS": "halt_on_error=1"},
                )
            self._process.stdin.writelines(request)
            self._process.stdin.flush()
            answers = [self._process.stdout.read(len(content)) for content in contents]
            if len(answers[-1]) < len(contents[-1]):
                dead = self._process
                self._process = None
                report = dead.communicate()[1].decode()
                raise AssertionError(f"{function.name} ended with status {dead.returncode}:\n{report}")
        for (_, tensor), before, after in zip(pointers, contents, answers, strict=True):
            if after != before:
                _memory(tensor).raw = after


def _memory(tensor):
    return (ctypes.c_char * abi.span(tensor)).from_address(tensor.data_ptr())
