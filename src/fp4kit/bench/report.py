"""Results as tables and as JSON."""

import json
import os
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from .runner import OURS, Result
from .suites import LLAMA_FORMATS, TITLES, Suite

WIDTH = 100

Figures = dict[str, float]


def figures(result: Result) -> Figures:
    """Every figure that was measured, and the ratios that follow."""
    ours = result.timings.get(OURS)
    found: Figures = {}
    for name, timing in result.timings.items():
        found[f"{name}_us"] = timing.us
        if timing.host_us is not None:
            found[f"{name}_host_us"] = timing.host_us
        if ours is not None and name != OURS:
            found[f"speedup_over_{name}"] = timing.us / ours.us
    if ours is not None and result.floor_us is not None:
        found |= {"floor_us": result.floor_us, "times_floor": ours.us / result.floor_us}
    return found


def geometric_means(results: Sequence[Result]) -> Figures:
    """Of the figures that every result has: a mean that skipped a case would compare with no other."""
    rows = [figures(result) for result in results]
    shared = [key for key in rows[0] if all(key in row for row in rows)]
    return {key: statistics.geometric_mean(row[key] for row in rows) for key in shared}


def table(results: Sequence[Result]) -> Table:
    """The results of one suite."""
    suite = results[0].case.suite
    measured = {key for result in results for key in figures(result)}
    headers = {f"{OURS}_us": OURS, f"{OURS}_host_us": "host", "floor_us": "floor", "times_floor": "x floor"}
    for name in dict.fromkeys(name for result in results for name in result.timings if name != OURS):
        headers |= {f"{name}_us": name, f"speedup_over_{name}": "speed-up"}
    keys = [key for key in headers if key in measured]

    grid = Table(box=box.HORIZONTALS, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False)
    grid.add_column("shape" if suite is Suite.QUANTIZE else "MxNxK", no_wrap=True)
    grid.add_column("kernel", overflow="fold")
    for key in keys:
        grid.add_column(headers[key], justify="right", no_wrap=True)

    def cells(row: Figures) -> list[str]:
        return [
            format(row[key], ".1f" if key.endswith("_us") else ".2f") if key in row else "-" for key in keys
        ]

    groups = _groups(results)
    for group in groups.values():
        for result in group:
            kernel = Text("FAILED", "bold red") if OURS in result.failures else Text(result.kernel)
            grid.add_row(str(result.case), kernel, *cells(figures(result)))
        grid.add_row("geometric mean", "", *cells(geometric_means(group)), style="bold", end_section=True)
    if len(groups) > 1:
        grid.add_row("mean over all M", "", *cells(geometric_means(results)), style="bold")
    return grid


def title(suite: Suite) -> Text:
    return Text.assemble((suite, "bold"), f": {TITLES[suite]}")


def document(results: Sequence[Result], setting: dict[str, Any]) -> dict[str, Any]:
    cases = [
        asdict(result.case)
        | {"kernel": result.kernel, "explanation": result.explanation}
        | {"error_share": result.error_share, "failures": result.failures}
        | figures(result)
        for result in results
    ]
    means = []
    for suite, members in groupby(results, lambda result: result.case.suite):
        whole = list(members)
        for m, group in (_groups(whole) | {None: whole}).items():
            means.append({"suite": suite, "m": m, **geometric_means(group)})
    return {**setting, "cases": cases, "geometric_means": means}


def check_writable(path: Path) -> None:
    """Raise ValueError unless `write_json` could write there."""
    try:
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise ValueError(f"cannot write {path}: it is not a writable, regular file")
        tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Whole or not at all: the file is written beside its place, then renamed."""
    path = Path(os.path.realpath(path))
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_text(json.dumps(content, indent=2) + "\n")
        draft.replace(path)


def _groups(results: Sequence[Result]) -> dict[int | None, list[Result]]:
    """A Llama suite's results by M; any other suite's together, under None."""
    if results[0].case.suite not in LLAMA_FORMATS:
        return {None: list(results)}
    return {m: list(group) for m, group in groupby(results, lambda result: result.case.m)}
