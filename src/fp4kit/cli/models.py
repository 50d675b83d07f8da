"""What the commands on models share: their options, and the writing of a checkpoint."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.filesize import decimal

from ..checkpoints import card_section, carry_over, dialects, writer
from ..checkpoints.files import model_card, output, side_files
from ..checkpoints.progress import with_progress
from ..checkpoints.reader import Checkpoint
from .common import check_choice

Source = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A checkpoint's folder, or a name on the Hugging Face Hub.")
]
Output = Annotated[Path, typer.Argument(metavar="OUTPUT", help="A folder that is new or empty.")]
Overwrite = Annotated[
    bool,
    typer.Option("--overwrite", help="Replace an OUTPUT that holds a checkpoint, with all that is in it."),
]
ShardSize = Annotated[
    int | None,
    typer.Option(
        "--shard-mb", min=1, metavar="MB", help="The size of a file.", show_default="the source's, up to 5000"
    ),
]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the checkpoint's own model code.")
]
Activations = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="nvfp4, mxfp4 or fp8: quantize the layers' inputs too.",
        show_default="only the weights are quantized",
    ),
]
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
DENSE = "dense"
TO_HELP = f"The checkpoint format to write: {', '.join(dialects.WRITABLE)}."


def check_dialect(to: str | None) -> None:
    check_choice("--to", "the format", to, dialects.WRITABLE)


def write_checkpoint(
    label: str,
    checkpoint: Checkpoint,
    describe: Callable[[], writer.Model],
    destination: Path,
    to: str | None,
    shard_mb: int | None,
    overwrite: bool,
) -> str:
    """Returns a line that says what was written.

    `describe` may take long, so it is called only once the destination is known to be usable.
    """
    shard_bytes = carry_over.shard_bytes(checkpoint) if shard_mb is None else shard_mb * 10**6
    # The source's files may be links into the output, or lie in a subfolder that is the output.
    links = filter(Path.is_symlink, checkpoint.folder.iterdir())
    sources = checkpoint.folder, *checkpoint.shards.files, *links
    with output.new_folder(destination, overwrite, sources) as draft:
        model = describe()
        if side_files.copy_side_files(checkpoint, draft):
            model = carry_over.without_lost_draft_layers(model, draft)
        progress = partial(with_progress, label)
        if to == DENSE:
            writer.write_dense(model, draft, shard_bytes, progress)
            section = card_section.of_dequantized(checkpoint.matrices.values(), model.config["dtype"])
        else:
            to = writer.write(model, draft, to, shard_bytes, progress)
            section = card_section.of_fp4(model, to)
        source = model_card.read(draft), model_card.hub_name(checkpoint.folder)
        model_card.write(draft, model_card.new_card(section, *source))
        after = sum(file.stat().st_size for file in draft.glob("*.safetensors"))
    before = sum(file.stat().st_size for file in checkpoint.shards.files)
    return f"Wrote {destination} as {to}: {decimal(after)}, from {decimal(before)}."
