"""`fp4kit quantize`, `convert` and `generate`."""

import math
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.filesize import decimal

from ..arguments import check_name
from ..checkpoints import dialects, folder, output, rewriting, writer
from ..checkpoints.reader import Checkpoint
from ..formats import FORMATS
from ..models.error_log import ErrorLog
from ..models.recipe import Recipe
from ..pretrained import load_model
from .common import (
    DeviceName,
    blaming,
    choose_device,
    new_console,
    new_table,
    printable,
    reporting_errors,
    with_progress,
)

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

Source = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A checkpoint's folder, or a name on the Hugging Face Hub.")
]
_Output = Annotated[Path, typer.Argument(metavar="OUTPUT", help="A folder that is new or empty.")]
_Overwrite = Annotated[
    bool,
    typer.Option("--overwrite", help="Replace an OUTPUT that holds a checkpoint, with all that is in it."),
]
_ShardSize = Annotated[
    int | None,
    typer.Option(
        "--shard-mb", min=1, metavar="MB", help="The size of a file.", show_default="the source's, up to 5000"
    ),
]
_TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the checkpoint's own model code.")
]
_TO_HELP = f"The checkpoint format to write: {', '.join(dialects.WRITABLE)}."


def quantize_command(
    context: typer.Context,
    source: Source,
    destination: _Output,
    format: Annotated[str, typer.Option(metavar="NAME", help="nvfp4 or mxfp4.")] = "nvfp4",
    rule: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="How block scales are chosen. mse is slower, and has less error. "
            "MXFP4 also has floor, ceil and rceil.",
            show_default="nearest, or for MXFP4 even",
        ),
    ] = None,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help=_TO_HELP, show_default="compressed-tensors, except for gpt-oss and Llama 4"
        ),
    ] = None,
    include: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Quantize only these modules, such as mlp or 'layers.1*'. Repeat for several.",
            show_default="all but the output layer and routers",
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Leave these modules as they are. Repeat for several."),
    ] = None,
    share_global_scales: Annotated[
        bool,
        typer.Option(
            "--share-global-scales",
            help="One NVFP4 global scale for q, k and v, and one for gate and up, as vLLM needs.",
        ),
    ] = False,
    perplexity_file: Annotated[
        Path | None,
        typer.Option(
            "--perplexity",
            metavar="FILE",
            help="Measure both models on this UTF-8 text. That loads each of them whole.",
        ),
    ] = None,
    windows: Annotated[
        int, typer.Option(min=1, metavar="N", help="Use at most this many runs of 512 tokens of it.")
    ] = 8,
    device_name: DeviceName = None,
    shard_mb: _ShardSize = None,
    overwrite: _Overwrite = False,
    trust_remote_code: _TrustRemoteCode = False,
) -> None:
    """Quantize a checkpoint to FP4, a shard at a time, and report each layer's error."""
    device, console, errors = choose_device(context, device_name, None), new_console(), ErrorLog()
    with blaming("--format or --rule"):
        recipe = Recipe.of(format, rule, include or None, exclude, share_global_scales=share_global_scales)
    _check_dialect(to)
    with reporting_errors():
        from ..integrations import loading, perplexity, streaming, tokenizing

        loading.keep_bars_out_of_logs()
        checkpoint = Checkpoint(folder.find(source))
        if perplexity_file is not None:
            tokenizer = tokenizing.load_tokenizer(checkpoint.folder, trust_remote_code)
            tokens = tokenizing.tokens_of_file(tokenizer, perplexity_file, windows * perplexity.WINDOW)
        model = streaming.quantized_checkpoint(checkpoint, recipe, device, errors.record, trust_remote_code)
        written = _write("quantizing", checkpoint, model, destination, to, shard_mb, overwrite)
        _print_errors(console, errors)
        console.print(written, soft_wrap=True)
        if perplexity_file is not None:
            before, after = (
                perplexity.of_checkpoint(
                    own, tokens, device, trust_remote_code, partial(with_progress, "window")
                )
                for own in (checkpoint.folder, destination)
            )
            console.print(f"Perplexity on {len(tokens)} tokens: {before:.2f} before, {after:.2f} after.")


def convert_command(
    source: Source,
    destination: _Output,
    to: Annotated[str, typer.Option(metavar="NAME", help=_TO_HELP)],
    shard_mb: _ShardSize = None,
    overwrite: _Overwrite = False,
) -> None:
    """Write an FP4 checkpoint in another producer's format. Its codes and block scales do not change."""
    _check_dialect(to)
    with reporting_errors():
        checkpoint = Checkpoint(folder.find(source))
        folder.inside(checkpoint.folder, folder.CONFIG)
        if not any(matrix.is_fp4 for matrix in checkpoint.matrices.values()):
            raise ValueError(
                f"{checkpoint.folder} has no FP4 weights to convert; `fp4kit quantize` makes them"
            )
        model = rewriting.with_matrices(
            checkpoint, list(checkpoint.matrices.values()), _dense_linears(checkpoint)
        )
        new_console().print(
            _write("converting", checkpoint, model, destination, to, shard_mb, overwrite), soft_wrap=True
        )


def generate_command(
    context: typer.Context,
    source: Source,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What to answer, or to continue.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="Stop after this many.")] = 128,
    temperature: Annotated[
        float, typer.Option(min=0, metavar="T", help="0 always takes the likeliest token.")
    ] = 0,
    seed: Annotated[int, typer.Option(min=0, max=2**63, metavar="N", help="For a temperature above 0.")] = 0,
    chat: Annotated[bool, typer.Option(help="Use the tokenizer's chat template, if it has one.")] = True,
    compiled: Annotated[
        bool,
        typer.Option(
            "--compile", help="On a GPU, take a minute to compile the steps, which then run faster."
        ),
    ] = False,
    tokenizer_source: Annotated[
        str | None,
        typer.Option("--tokenizer", metavar="SOURCE", help="Take the tokenizer from here instead."),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"{', '.join(_DTYPES)}.", show_default="the config's")
    ] = None,
    activations: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="nvfp4 or mxfp4: quantize the layers' inputs too.", show_default="neither"
        ),
    ] = None,
    device_name: DeviceName = None,
    trust_remote_code: _TrustRemoteCode = False,
) -> None:
    """Generate text with an FP4 checkpoint. The speed goes to standard error."""
    device = choose_device(context, device_name, None)
    for option, value, choices in ("dtype", dtype, _DTYPES), ("activations", activations, FORMATS):
        if value is not None:
            with blaming(f"--{option}"):
                check_name(option, value, choices)
    if not math.isfinite(temperature):
        raise typer.BadParameter("it must be finite", param_hint="--temperature")
    with reporting_errors():
        from ..integrations import generation, loading, tokenizing

        loading.keep_bars_out_of_logs()
        path = folder.find(source)
        tokenizer = tokenizing.load_tokenizer(tokenizer_source or path, trust_remote_code)
        tokens = tokenizing.tokens_of_prompt(tokenizer, prompt, chat)
        options: dict[str, Any] = {"activations": activations, "trust_remote_code": trust_remote_code}
        model = load_model(path, device=device, dtype=_DTYPES.get(str(dtype)), **options)
        if compiled:
            model.generation_config.cache_implementation = "static"  # with which transformers compiles
        torch.manual_seed(seed)
        count, seconds = generation.stream(
            model,
            tokenizer,
            tokens,
            max_new_tokens,
            temperature,
            lambda text: typer.echo(printable(text), nl=False),
        )
    typer.echo()
    rate = f", {(count - 1) / seconds:.1f} a second after the first" if count > 1 else ""
    typer.echo(f"{count} tokens on {device}{rate}.", err=True)


def _check_dialect(to: str | None) -> None:
    if to is not None:
        with blaming("--to"):
            check_name("the format", to, dialects.WRITABLE)


def _dense_linears(checkpoint: Checkpoint) -> set[str]:
    """Converting works without transformers, which only adds the names that some layers have in memory."""
    try:
        from ..integrations import streaming
    except ImportError:
        return set()
    return streaming.unquantized_linears(checkpoint)


def _write(
    label: str,
    checkpoint: Checkpoint,
    model: writer.Model,
    destination: Path,
    to: str | None,
    shard_mb: int | None,
    overwrite: bool,
) -> str:
    """Returns a line that says what was written."""
    shard_bytes = rewriting.shard_bytes(checkpoint) if shard_mb is None else shard_mb * 10**6
    with output.new_folder(destination, overwrite, checkpoint.folder) as draft:
        rewriting.copy_side_files(checkpoint, draft)
        to = writer.write(model, draft, to, shard_bytes, partial(with_progress, label))
        after = sum(file.stat().st_size for file in draft.glob("*.safetensors"))
    before = sum(file.stat().st_size for file in checkpoint.shards.files)
    return f"Wrote {destination} as {to}: {decimal(after)}, from {decimal(before)}."


def _print_errors(console: Console, errors: ErrorLog) -> None:
    table = new_table("layer", "error")
    for name, error in errors.by_layer().items():
        table.add_row(printable(name), f"{error:.2%}")
    table.add_section()
    table.add_row("all", f"{errors.overall():.2%}")
    console.print(table, "error: the distance from the original weights, over their norm.", sep="\n")
