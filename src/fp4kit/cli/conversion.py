"""`fp4kit convert`."""

from typing import Annotated

import typer

from ..checkpoints import folder, rewriting
from ..checkpoints.reader import Checkpoint
from .common import new_console, reporting_errors
from .models import TO_HELP, Output, Overwrite, ShardSize, Source, check_dialect, write_checkpoint


def convert_command(
    source: Source,
    destination: Output,
    to: Annotated[str, typer.Option(metavar="NAME", help=TO_HELP)],
    shard_mb: ShardSize = None,
    overwrite: Overwrite = False,
) -> None:
    """Write an FP4 checkpoint in another producer's format. Its codes and block scales do not change."""
    check_dialect(to)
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
        written = write_checkpoint("converting", checkpoint, model, destination, to, shard_mb, overwrite)
        new_console().print(written, soft_wrap=True)


def _dense_linears(checkpoint: Checkpoint) -> set[str]:
    """Converting works without transformers, which only adds the names that some layers have in memory."""
    try:
        from ..integrations import streaming
    except ImportError:
        return set()
    return streaming.unquantized_linears(checkpoint)
