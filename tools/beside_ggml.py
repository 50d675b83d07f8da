"""Times a GEMV (M = 1) with 4096 x 4096 weights on one thread, in fp4kit and in ggml.

    python tools/beside_ggml.py FOLDER      # FOLDER holds libggml-base.so and libggml-cpu.so

ggml runs on the weights as stored and, where it can repack them, on those too. The quicker one counts.
"""

import argparse
import ctypes
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_bool, c_int64, c_size_t, c_void_p
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fp4kit

SIZE = 4096
BURSTS = 100
BURST_CALLS = 20
TYPES = {"float32": 0, "mxfp4": 39, "nvfp4": 40}  # These numbers are from ggml.h.
MAX_ERROR = 0.02  # This is relative, in norm. It is large because ggml rounds the activations to 8 bits.

Call = Callable[[], torch.Tensor]


class Parameters(ctypes.Structure):
    _fields_ = (("memory_size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class Ggml:
    """Offers ggml's functions without their prefix. Each returns a pointer, unless `gives` names a type."""

    def __init__(self, folder: Path) -> None:
        ctypes.CDLL(str(folder / "libggml-base.so"))
        self._library = ctypes.CDLL(str(folder / "libggml-cpu.so"))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any, gives: Any = None) -> Any:
            function = getattr(self._library, f"ggml_{name}")
            function.restype = gives or c_void_p
            return function(*arguments) if gives else c_void_p(function(*arguments))

        return call


def buffer_types(ggml: Ggml, device: c_void_p) -> Iterator[c_void_p]:
    yield ggml.backend_cpu_buffer_type()
    address = ggml.backend_reg_get_proc_address(ggml.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
    extras = ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address.value)(device)
    yield from map(c_void_p, itertools.takewhile(bool, extras))


def ggml_calls(ggml: Ggml, x: torch.Tensor, w: fp4kit.FP4Tensor) -> Iterator[Call]:
    """Yields a call for each of ggml's buffer types that can multiply these weights."""
    blocks = fp4kit.layouts.to_gguf(w.codes, w.scales, w.format)
    backend = ggml.backend_cpu_init()
    device = ggml.backend_get_device(backend)
    ggml.backend_cpu_set_n_threads(backend, 1)

    def transfer(function: Callable[..., Any], tensor: c_void_p, ours: torch.Tensor) -> torch.Tensor:
        function(tensor, c_void_p(ours.data_ptr()), c_size_t(0), c_size_t(ours.nbytes))
        return ours

    def run(graph: c_void_p, result: c_void_p) -> torch.Tensor:
        ggml.backend_graph_compute(backend, graph)
        return transfer(ggml.backend_tensor_get, result, torch.empty(1, SIZE))

    for buffer_type in buffer_types(ggml, device):
        # The weights have a context of their own, because only they go into the buffer type under test.
        w_context, context = (ggml.init(Parameters(2**24, None, True)) for _ in range(2))
        weights = ggml.new_tensor_2d(w_context, TYPES[w.format], c_int64(SIZE), c_int64(SIZE))
        token = ggml.new_tensor_2d(context, TYPES["float32"], c_int64(SIZE), c_int64(1))
        result = ggml.mul_mat(context, weights, token)
        graph = ggml.new_graph(context)
        ggml.backend_alloc_ctx_tensors_from_buft(w_context, buffer_type)
        ggml.backend_alloc_ctx_tensors(context, backend)
        if ggml.backend_dev_supports_op(device, result, gives=c_bool):
            transfer(ggml.backend_tensor_set, weights, blocks)
            transfer(ggml.backend_tensor_set, token, x.float())
            ggml.build_forward_expand(graph, result)
            yield partial(run, graph, result)


def burst_ms(call: Call) -> float:
    start = time.perf_counter()
    for _ in range(BURST_CALLS):
        call()
    return 1000 * (time.perf_counter() - start) / BURST_CALLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    ggml = Ggml(parser.parse_args().folder.resolve())
    torch.set_num_threads(1)
    for format in "nvfp4", "mxfp4":
        w = fp4kit.quantize(torch.randn(SIZE, SIZE), format, global_scale=1.0 if format == "nvfp4" else None)
        x = torch.randn(1, SIZE, dtype=torch.bfloat16)
        calls = [partial(fp4kit.linear, x, w), *ggml_calls(ggml, x, w)]
        exact = x.float() @ fp4kit.dequantize(w).T
        if not all((call() - exact).norm() < MAX_ERROR * exact.norm() for call in calls):
            raise SystemExit(f"a wrong result in {format}")
        # The libraries take turns, so that the machine's other load affects them alike.
        bursts = [[burst_ms(call) for call in calls] for _ in range(BURSTS)]
        ours, *theirs = map(statistics.median, zip(*bursts, strict=True))
        times = " and repacked ".join(f"{ms:.2f}" for ms in theirs)
        print(f"{format}: fp4kit {ours:.2f} ms, ggml {times} ms, speed-up {min(theirs) / ours:.2f}")


if __name__ == "__main__":
    main()
