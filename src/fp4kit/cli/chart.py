"""`fp4kit chart`."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ..bench.reports import chart, curves
from ..core import extras
from ..runtime import files
from .common import blaming, fail, new_console, try_writing


def chart_command(
    results: Annotated[Path, typer.Argument(metavar="RESULTS", help="A file from `fp4kit bench --json`.")],
    image: Annotated[Path, typer.Argument(metavar="IMAGE", help="The .svg or .png file to write.")],
) -> None:
    """Draw the Llama suites' speed-ups from saved results. It needs no GPU."""
    with blaming("RESULTS"):
        loaded = curves.load(results)
    with blaming("IMAGE"):
        check_image(image, results)
    if not try_writing(new_console(), image, partial(chart.write, image, loaded)):
        raise typer.Exit(1)


def check_image(image: Path, results: Path | None) -> None:
    """Raises ValueError unless a chart can be written to `image`."""
    if results is not None and os.path.realpath(image) == os.path.realpath(results):
        raise ValueError(f"{image} is the file of the results too")
    if image.suffix.lower() not in (".svg", ".png"):
        raise ValueError(f"{image} must end in .svg or .png")
    files.check_writable(image)
    try:
        extras.require("chart", "matplotlib", "a chart")
    except ImportError as error:
        fail(str(error))
