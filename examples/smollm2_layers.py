"""Send a real model's weights and activations through quantize, linear and swiglu.

Records what a few layers of SmolLM2 see on a short text, runs their projections in NVFP4 and MXFP4, and
checks every result against float64. Recording needs transformers, which is in the `models` extra.

    python examples/smollm2_layers.py
    python examples/smollm2_layers.py --save layers.safetensors    # record only
    python examples/smollm2_layers.py --load layers.safetensors    # run only; needs no network
"""

import itertools
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import typer
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

import fp4kit

TEXT = (
    "A four-bit float has one sign bit, two exponent bits and one mantissa bit, so it can name only fifteen "
    "numbers. That is far too few for a whole matrix, but enough for a short run of neighbouring weights "
    "that share a scale. One format gives every sixteen values an eight-bit float; the other gives every "
    "thirty-two a power of two. Either way the model shrinks to little more than a quarter of its size, and "
    "since writing a token means reading every weight once, it also writes faster. The price is a small "
    "error in each layer. How small depends on the numbers that really flow through the network, which have "
    "outliers that random test data lacks."
)
# Each op stands for these modules of a Llama layer. The modules of one op read the same input.
PROJECTIONS = {
    "q": ["self_attn.q_proj"],
    "o": ["self_attn.o_proj"],
    "gate, up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}

# A recording has keys such as "0.mlp.down_proj.weight" and "0.mlp.down_proj.input".
Recording = dict[str, torch.Tensor]


class Outcome(NamedTuple):
    kernel: str
    share_of_bound: float
    quantization_error: float


def record(name: str) -> Recording:
    """The weights and inputs of the first, middle and last layers, in bfloat16."""
    try:
        from transformers import (  # It is slow to import, and --load does not need it.
            AutoModel,
            AutoTokenizer,
        )
    except ModuleNotFoundError:
        raise SystemExit("Recording needs transformers; run: pip install transformers") from None

    # Most CPUs run float32 much faster than bfloat16.
    model = AutoModel.from_pretrained(name, dtype=torch.float32)
    recording: Recording = {}

    def keep(key: str, module: torch.nn.Linear, inputs: tuple[torch.Tensor]) -> None:
        recording[f"{key}.weight"] = module.weight.detach().bfloat16()
        recording[f"{key}.input"] = inputs[0][0].bfloat16().contiguous()

    layers = model.get_submodule("layers")
    for index in {0, len(layers) // 2, len(layers) - 1}:
        for path in itertools.chain(*PROJECTIONS.values()):
            layers[index].get_submodule(path).register_forward_pre_hook(partial(keep, f"{index}.{path}"))
    with torch.no_grad():
        model(AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids)
    return recording


def operands(recording: Recording) -> dict[str, list[list[torch.Tensor]]]:
    """For each op, the input and the weights that it has in each layer."""
    found = defaultdict(list)
    for layer in sorted({key.partition(".")[0] for key in recording}):
        for name, paths in PROJECTIONS.items():
            weights = [recording[f"{layer}.{path}.weight"] for path in paths]
            found[name].append([recording[f"{layer}.{paths[0]}.input"], *weights])
    return found


def in_float64(x: torch.Tensor, *weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The result of linear (one weight) or swiglu (two), and the error that the contract allows in bf16."""
    x = x.cpu().double()
    weights64 = [w.cpu().double() for w in weights]
    outputs = [x @ w.T for w in weights64]
    slacks = [2**-13 * x.abs() @ w.abs().T for w in weights64]
    value, slack = outputs[0], slacks[0]
    if len(weights) == 2:
        gate = torch.nn.functional.silu(value)
        gate_slack = 1.1 * slack  # SiLU's slope stays under 1.1.
        value = gate * outputs[1]
        slack = gate.abs() * slacks[1] + gate_slack * (outputs[1].abs() + slacks[1])
    bf16 = torch.finfo(torch.bfloat16)
    return value, bf16.eps * (value.abs() + bf16.smallest_normal) + slack


def run(x: torch.Tensor, weights: list[torch.Tensor], format: str, activations: str | None) -> Outcome:
    quantized = [fp4kit.quantize(w, format) for w in weights]
    if len(quantized) == 1:
        y = fp4kit.linear(x, quantized[0], activations=activations)
        explanation = fp4kit.explain(x, quantized[0], activations=activations)
    else:
        gate, up = quantized
        y = fp4kit.swiglu(x, gate, up, activations=activations)
        explanation = fp4kit.explain(x, gate, up=up, activations=activations)

    # The contract is about the matmul of the quantized values. What quantizing costs is a separate figure.
    rounded_x = x if activations is None else fp4kit.dequantize(fp4kit.quantize(x, activations))
    exact, bound = in_float64(rounded_x, *map(fp4kit.dequantize, quantized))
    unquantized, _ = in_float64(x, *weights)
    y = y.cpu().double()
    share = float(((y - exact).abs() / bound).max())
    assert share <= 1, f"{explanation.kernel} broke the numerical contract: {share:.3g} times the bound"
    error = float((y - unquantized).norm() / unquantized.norm())
    return Outcome("reference" if explanation.backend == "reference" else explanation.kernel, share, error)


def report(inputs: dict[str, list[list[torch.Tensor]]], device: str) -> Table:
    table = Table(box=box.HORIZONTALS, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False)
    for header in ("op", "weights", "tokens", "kernel"):
        table.add_column(header, overflow="fold")
    for header in ("M", "of bound", "FP4 error"):
        table.add_column(header, justify="right")
    cases = list(itertools.product(inputs, ("nvfp4", "mxfp4"), (False, True), (slice(-1, None), slice(None))))
    progress = Console(stderr=True)
    for name, format, quantize_x, rows in track(
        cases, "running", console=progress, transient=True, disable=not progress.is_terminal
    ):
        activations = format if quantize_x else None
        layers = [(x[rows].to(device), [w.to(device) for w in weights]) for x, *weights in inputs[name]]
        kernels, shares, errors = zip(*(run(*layer, format, activations) for layer in layers), strict=True)
        x, weights = layers[0]
        op = f"{'linear' if len(weights) == 1 else 'swiglu'} {name}"
        figures = str(len(x)), f"{max(shares):.1%}", f"{max(errors):.1%}"
        table.add_row(op, format, activations or "bf16", kernels[0], *figures)
    return table


def main(
    model: Annotated[
        str, typer.Option(help="A Llama-style model: its name on the Hugging Face Hub, or a folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    save: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write the recorded layers here, and stop.")
    ] = None,
    load: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Use layers that --save wrote.")
    ] = None,
) -> None:
    """Run real layers in NVFP4 and MXFP4, and check the results against float64."""
    console = Console(markup=False, highlight=False, emoji=False)
    if save is not None and not save.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {save.parent}", param_hint="--save")
    try:
        recording = record(model) if load is None else load_file(load)
        inputs = operands(recording)
        if not inputs:
            raise ValueError("it is empty")
    except (OSError, ValueError, KeyError, AttributeError, SafetensorError) as error:
        message = f"found no Llama-style layers in {load or model}: {error}"
        raise typer.BadParameter(message, param_hint="--load" if load else "--model") from None
    if save is not None:
        try:
            save_file(recording, save)
        except SafetensorError as error:
            raise typer.BadParameter(f"cannot write {save}: {error}", param_hint="--save") from None
        console.print(f"Wrote {save}", soft_wrap=True)
        return

    device = "cuda" if torch.cuda.is_available() else "cpu"
    console.print(report(inputs, device))
    console.print(
        f"\nEvery result on {device} meets the numerical contract.\n"
        f"Each row is the worst of {len(inputs['q'])} layers.\n"
        "of bound: the largest error against float64, as a share of what is allowed.\n"
        "FP4 error: the distance from the unquantized layer's output, over its norm."
    )


if __name__ == "__main__":
    typer.run(main)
