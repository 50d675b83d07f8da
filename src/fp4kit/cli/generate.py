"""`fp4kit generate`."""

import contextlib
import importlib
import math
import sys
from typing import Annotated, Any

import torch
import typer

from ..checkpoints.files import folder
from ..checkpoints.progress import printable
from ..core.formats import ACTIVATIONS
from ..core.validation import check_activations
from ..integrations.pretrained import load_model
from .common import DeviceName, blaming, check_choice, choose_device, reporting_errors
from .models import DTYPES, Activations, Source, TrustRemoteCode


def generate_command(
    context: typer.Context,
    source: Source,
    prompt: Annotated[
        str | None,
        typer.Argument(
            metavar="[PROMPT]",
            help="What to answer, or to continue.",
            show_default="a chat in a terminal, or else standard input",
        ),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="Stop after this many.")] = 128,
    temperature: Annotated[
        float, typer.Option(min=0, metavar="T", help="0 always takes the likeliest token.")
    ] = 0,
    seed: Annotated[int, typer.Option(min=0, max=2**63, metavar="N", help="For a temperature above 0.")] = 0,
    chat: Annotated[bool, typer.Option(help="Use the tokenizer's chat template, if it has one.")] = True,
    graph: Annotated[bool, typer.Option(help="On a GPU, replay the steps from a CUDA graph.")] = True,
    compiled: Annotated[
        bool,
        typer.Option(
            "--compile", help="On a GPU, take some time to compile the steps, which then run faster."
        ),
    ] = False,
    tokenizer_source: Annotated[
        str | None,
        typer.Option("--tokenizer", metavar="SOURCE", help="Take the tokenizer from here instead."),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"{', '.join(DTYPES)}.", show_default="the config's")
    ] = None,
    activations: Activations = None,
    activation_rule: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="How to choose those inputs' scales.", show_default="the format's"),
    ] = None,
    device_name: DeviceName = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Generate text, or chat, with an FP4 checkpoint. The speed goes to standard error."""
    device = choose_device(context, device_name, None)
    check_choice("--dtype", "dtype", dtype, DTYPES)
    check_choice("--activations", "activations", activations, ACTIVATIONS)
    with blaming("--activation-rule"):
        check_activations(activations, activation_rule)
    if not math.isfinite(temperature):
        raise typer.BadParameter("it must be finite", param_hint="--temperature")
    if compiled and not graph:
        raise typer.BadParameter("it needs a graph, so leave out --no-graph", param_hint="--compile")
    with reporting_errors():
        from ..integrations.hf import generation, loading, text_input

        loading.keep_bars_out_of_logs()
        path = folder.find(source)
        tokenizer = text_input.load_tokenizer(tokenizer_source or path, trust_remote_code)
        if prompt is None and not sys.stdin.isatty() and not (prompt := sys.stdin.read().rstrip()):
            raise ValueError("there is no PROMPT, and standard input is empty")
        if prompt is None and not (chat and tokenizer.chat_template):
            raise ValueError("a chat needs the tokenizer's chat template; give a PROMPT to continue instead")
        tokens = None if prompt is None else text_input.tokens_of_prompt(tokenizer, prompt, chat)
        model = load_model(
            path,
            device=device,
            dtype=DTYPES[dtype] if dtype else None,
            activations=activations,
            activation_rule=activation_rule,
            trust_remote_code=trust_remote_code,
        )
        if compiled:
            model.generation_config.cache_implementation = "static"  # This is how transformers asks for it.
        if not graph:
            model.generation_config.disable_compile = True
        torch.manual_seed(seed)
        generator = generation.Generator(model, tokenizer, max_new_tokens, temperature, _show)
        if tokens is None:
            _converse(generation.Chat(generator), device)
        else:
            _report(generator.answer(tokens), device)


def _converse(chat: Any, device: torch.device) -> None:
    with contextlib.suppress(ImportError):  # Importing it lets `input` edit lines. Windows needs none.
        importlib.import_module("readline")
    typer.echo("Ctrl-C takes a message back while it is being answered, and Ctrl-D ends the chat.", err=True)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if not (message := input("> ").strip()):
                continue
            try:
                _report(chat.answer(message), device)
            except KeyboardInterrupt:
                typer.echo()
            except ValueError as error:
                typer.echo(f"Error: {printable(str(error))}", err=True)
    typer.echo()


def _report(answer: Any, device: torch.device) -> None:
    typer.echo()
    rate = f", {1 / answer.gap:.1f} a second" if answer.gap else ""
    loop = ""
    if (report := answer.report) is not None and (report.replays or device.type == "cuda"):
        loop = f", in the plain loop: {report.reason}" if report.reason else f", from a {report.loop}"
    typer.echo(f"{answer.tokens} tokens on {device}{rate}{loop}.", err=True)


def _show(text: str) -> None:
    typer.echo(printable(text), nl=False)
