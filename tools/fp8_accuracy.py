"""Measures the error of MXFP4 x MXFP4 with `allow_fp8=True`, as a share of the contract's bound.

    python examples/smollm2_layers.py --save layers.safetensors
    python tools/fp8_accuracy.py layers.safetensors

The last column counts the matmuls that took that route, which only Hopper has.
"""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import torch
import typer
from safetensors.torch import load_file

from fp4kit import FP4Tensor, explain, linear, quantize
from fp4kit.core.problems import Epilogue, Linear, Projection
from fp4kit.reference.bounds import expect

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# On Hopper, these sizes are large enough that the cost model prefers FP8.
M, N = (4096, 4096) if DEVICE.type == "cuda" else (256, 256)
DTYPES = torch.bfloat16, torch.float16

Operands = tuple[torch.Tensor, torch.Tensor]  # activations and weights


def gaussian() -> Iterator[Operands]:
    torch.manual_seed(0)
    for k in 256, 1024, 4096, 16384:
        yield torch.randn(M, k, device=DEVICE), torch.randn(N, k, device=DEVICE)


def recorded(file: Path) -> Iterator[Operands]:
    recording = load_file(file)
    for key in recording:
        if key.endswith(".weight"):
            yield recording[key.removesuffix("weight") + "input"], recording[key]


def lopsided() -> Iterator[Operands]:
    """Yields dot products that start with 1, and add thousands of terms near the last bit that is kept."""
    sizes = itertools.product((1.0, 1.5), range(5, 11))
    rows = torch.tensor([mantissa * 2.0**-depth for mantissa, depth in sizes])[:, None].repeat(1, 4096)
    rows[:, :32] = 0  # beside the large value, a small one would be quantized away
    rows[:, 0] = 1
    yield rows, rows


def repeated(rows: torch.Tensor, count: int) -> FP4Tensor:
    """Rows are quantized each on its own, so copies of them change the shape but no error."""
    return quantize(rows[torch.arange(max(count, len(rows))) % len(rows)].to(DEVICE), "mxfp4")


def report(name: str, data: Iterable[Operands]) -> None:
    shares, in_fp8 = [], []
    for activations, weights in data:
        x, w = repeated(activations, M), repeated(weights, N)
        for dtype in DTYPES:
            expected = expect(Linear(x, Projection(w), epilogue=Epilogue(dtype)))
            shares.append(expected.worst_share(linear(x, w, out_dtype=dtype, allow_fp8=True)))
            launches = explain(x, w, out_dtype=dtype, allow_fp8=True).launches
            in_fp8.append(any("KIND=E5M2" in launch for launch in launches))
    # Unlike Python's max, torch's keeps a NaN.
    worst = "".join(f"{share:10.2f}" for share in torch.tensor(shares).view(-1, len(DTYPES)).amax(0))
    print(f"{name:10}{worst}{f'{sum(in_fp8)} of {len(in_fp8)}':>12}", flush=True)


def main(
    layers: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="A real model's recorded layers.")
    ],
) -> None:
    print(f"{'data':10}{'bfloat16':>10}{'float16':>10}{'in FP8':>12}")
    report("Gaussian", gaussian())
    report("recorded", recorded(layers))
    report("lopsided", lopsided())


if __name__ == "__main__":
    typer.run(main)
