"""`fp4kit evaluate`."""

import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import torch
import typer
from rich.console import Console

from ..bench import machine
from ..bench.reports import report
from ..bench.reports.tables import new_table
from ..checkpoints.files import folder
from ..checkpoints.progress import printable, with_progress
from ..core.formats import ACTIVATIONS, FP8
from ..dispatch import routing
from ..runtime import files
from ..runtime.device import gpu_facts, is_gpu
from .common import (
    DeviceName,
    blaming,
    check_choice,
    choose_device,
    new_console,
    reporting_errors,
    try_writing,
)
from .models import Activations, TrustRemoteCode

if TYPE_CHECKING:
    from ..integrations.hf.evaluation import Comparison, Estimate

_SEED = 1  # Calibration's default is 0, and a model must not be judged on the text that calibrated it.
_ROWS = {
    "kl": ("KL divergence", ".4g"),
    "top1_agreement": ("top-1 agreement", ".2%"),
    "perplexity": ("perplexity", ".2f"),
    "dense_perplexity": ("dense perplexity", ".2f"),
}


def evaluate_command(
    context: typer.Context,
    source: Annotated[
        str, typer.Argument(metavar="MODEL", help="A checkpoint's folder, or a name on the Hugging Face Hub.")
    ],
    against: Annotated[str, typer.Option(metavar="DENSE", help="The model that it was made from.")],
    texts: Annotated[
        list[Path] | None,
        typer.Option(
            "--text",
            metavar="FILE",
            help="UTF-8 text, or JSON Lines of texts or chats. Repeat for several.",
            show_default="text that the dense model samples",
        ),
    ] = None,
    count: Annotated[
        int, typer.Option("--windows", min=1, metavar="N", help="Use at most this many runs of 512 tokens.")
    ] = 8,
    seed: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=2**63,
            metavar="N",
            help="For sampling, or for drawing windows from all over the texts.",
            show_default=f"{_SEED}, but a single text is read from its start",
        ),
    ] = None,
    activations: Activations = None,
    rank: Annotated[
        bool, typer.Option("--rank", help="Also measure each layer alone, as a guide to quantize --exclude.")
    ] = False,
    rank_count: Annotated[
        int, typer.Option("--rank-windows", min=1, metavar="N", help="Rank on this many of the windows.")
    ] = 2,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the results here.")] = None,
    device_name: DeviceName = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Measure how far a model's predictions are from those of the dense model."""
    device = choose_device(context, device_name, None)
    check_choice("--activations", "activations", activations, ACTIVATIONS)
    if json is not None:
        with blaming("--json"):
            files.check_writable(json)
            if json.exists() and any(text.exists() and json.samefile(text) for text in texts or ()):
                raise ValueError(f"{json} is also a --text, which would be lost")
    texts = texts or []
    if seed is None and len(texts) != 1:  # The first windows of several texts could all lie in the first.
        seed = _SEED
    console = new_console()
    if (
        activations == FP8
        and routing.forced.get() is None
        and not (is_gpu(device) and gpu_facts(device).is_hopper)
    ):
        # This device's kernels would stay exact, and the result would say nothing about FP8.
        context.with_resource(routing.use_backend("reference"))
        console.print("This device has no kernels for FP8 activations, so the slower reference rounds them.")
    with reporting_errors():
        from ..integrations.hf import corpus, evaluation, loading, ranking, sampling, text_input

        loading.keep_bars_out_of_logs()
        path, dense_path = folder.find(source), folder.find(against)
        length = evaluation.check_pair(path, dense_path, activations, trust_remote_code)
        if texts:
            tokenizer = text_input.load_tokenizer(dense_path, trust_remote_code)
            windows = corpus.token_windows(tokenizer, texts, length, count, seed)
        dense = evaluation.load(dense_path, device, trust_remote_code)
        model = evaluation.load(path, device, trust_remote_code, activations, dense.dtype)
        plan = ranking.plan(model, dense) if rank else None
        if not texts:
            assert seed is not None
            windows = [
                *sampling.sample_tokens(dense, count, length, seed, partial(with_progress, "sampling"))
            ]
        comparison = evaluation.compare(model, dense, windows, partial(with_progress, "window"))
        _print_comparison(console, comparison, windows, is_sampled=not texts)
        document: dict[str, Any] = {
            "fp4kit": machine.version("fp4kit"),
            "model": source,
            "against": against,
            "device": str(device),
            "dtype": str(dense.dtype).removeprefix("torch."),
            "activations": activations,
            "texts": list(map(str, texts)),
            "seed": seed,
            **_sizes(windows),
            **{name: _fields(estimate) for name, estimate in comparison._asdict().items()},
            "ranking": None,
        }
        if plan is not None:
            windows = windows[:rank_count]
            costs = ranking.rank(model, dense, plan.units, windows, partial(with_progress, "ranking"))
            _print_ranking(costs, plan.folded, windows)
            units = [{"names": unit, "kl": _fields(cost)} for unit, cost in costs.items()]
            document["ranking"] = {**_sizes(windows), "decoder_layers": bool(plan.folded), "units": units}
        if json is not None and not try_writing(console, json, partial(report.write_json, json, document)):
            raise typer.Exit(1)


def _sizes(windows: list[torch.Tensor]) -> dict[str, int]:
    return {"windows": len(windows), "tokens": sum(map(len, windows))}


def _fields(estimate: "Estimate") -> dict[str, float | None]:
    """JSON has no infinity, which is the KL of a model that rules out a token that the dense one allows."""
    return estimate._asdict() | ({} if math.isfinite(estimate.value) else {"value": None})


def _cells(estimate: "Estimate", style: str) -> tuple[str, str]:
    value, error = estimate
    return format(value, style), "-" if error is None else format(error, ".2g" if "g" in style else style)


def _extent(windows: list[torch.Tensor]) -> str:
    if len(windows) == 1:
        return f"{len(windows[0])} tokens in one window, which gives no standard error"
    return "{tokens} tokens in {windows} windows".format_map(_sizes(windows))


def _print_comparison(
    console: Console, comparison: "Comparison", windows: list[torch.Tensor], is_sampled: bool
) -> None:
    table = new_table("measure", "value", "standard error")
    for name, (label, style) in _ROWS.items():
        table.add_row(label, *_cells(getattr(comparison, name), style))
    console.print(table)
    origin = " The dense model sampled them." * is_sampled
    console.print(f"KL is in nats a token. Measured on {_extent(windows)}.{origin}")


def _print_ranking(
    costs: dict[tuple[str, ...], "Estimate"], folded: str | None, windows: list[torch.Tensor]
) -> None:
    table = new_table("layers", "KL", "standard error")
    for unit, cost in costs.items():
        table.add_row(printable("\n".join(unit)), *_cells(cost, ".3g"))
    # A name that was folded over two lines could not be copied.
    console = new_console(max(len(name) for unit in costs for name in unit) + 32)
    console.print("", table, sep="\n")
    console.print(f"KL: that of the dense model with only these layers replaced, on {_extent(windows)}.")
    if folded:
        console.print(
            "Whole decoder layers are ranked, since scales seem to be folded from one of their modules into "
            f"the next: see {printable(folded)}."
        )
    console.print("To keep layers dense, give each name of their row to `fp4kit quantize --exclude`.")
