"""Results as tables and as JSON."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from ...runtime import files
from ..case import Case
from ..runner import OURS, Result
from ..suites import BY_LAYER_SUITES, CPU_SUITES, LAYER_TOKENS, MAX_TOKENS, QUANTIZE_SUITES, TITLES
from . import sweep_summary
from .tables import new_grid

WIDTH = 106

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
    if ours is not None and result.one_thread_us is not None:
        found["speedup_over_one_thread"] = result.one_thread_us / ours.us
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
    headers["speedup_over_one_thread"] = "over 1 thread"
    keys = [key for key in headers if key in measured]

    grid = new_grid()
    grid.add_column("shape" if suite in QUANTIZE_SUITES else "MxNxK", no_wrap=True)
    if suite in CPU_SUITES:
        grid.add_column("threads", justify="right")
    grid.add_column("kernel", overflow="fold")
    for key in keys:
        grid.add_column(headers[key], justify="right", no_wrap=True)

    def cells(row: Figures) -> list[str]:
        return [
            format(row[key], ".1f" if key.endswith("_us") else ".2f") if key in row else "-" for key in keys
        ]

    def kernel(result: Result) -> Text:
        return Text("FAILED", "bold red") if OURS in result.failures else Text(result.kernel)

    if suite in CPU_SUITES:  # a mean over thread counts would say nothing
        for result in results:
            grid.add_row(str(result.case), str(result.case.threads), kernel(result), *cells(figures(result)))
        return grid

    by_layer = suite in BY_LAYER_SUITES
    groups = _by_layer(results) if by_layer else list(_by_m(results).values())
    for group in groups:
        if by_layer:
            grid.add_row(group[0].case.layer, group[0].case.format, style="bold")
        for result in group:
            grid.add_row(str(result.case), kernel(result), *cells(figures(result)))
        grid.add_row("geometric mean", "", *cells(geometric_means(group)), style="bold", end_section=True)
    if len(groups) > 1:
        grid.add_row("mean over all M", "", *cells(geometric_means(results)), style="bold")
    return grid


def title(case: Case) -> Text:
    """That of the case's suite."""
    rivals = "; the rivals get bfloat16" if case.token_type == "float16" else ""
    return Text.assemble(
        (case.suite, "bold"), ": ", TITLES[case.suite].format(token_type=case.token_type), rivals
    )


def summary_tables(summary: sweep_summary.Summary) -> Group:
    bands, worst = new_grid(), new_grid()
    bands.add_column("M")
    bands.add_column("cases", justify="right")
    for header in ("layer", "format", "MxNxK", "kernel"):
        worst.add_column(header)
    for grid in (bands, worst):
        grid.add_column("speed-up", justify="right")
    for band in summary.bands:
        label = f"{band.min_m} to {band.max_m}" if band.max_m < MAX_TOKENS else f"{band.min_m} and up"
        bands.add_row(label, str(band.cases), f"{band.speedup:.2f}")
    for standing in summary.worst:
        case = standing.case
        worst.add_row(case.layer, case.format, str(case), Text(standing.kernel), f"{standing.speedup:.2f}")
    left_out = f" (failed and left out: {summary.left_out})" if summary.left_out else ""
    heading = Text(f"Geometric-mean speed-up over {summary.rival}{left_out}", "bold")
    return Group(heading, bands, "", Text(f"Worst cases against {summary.rival}", "bold"), worst)


def document(results: Sequence[Result], setting: dict[str, Any]) -> dict[str, Any]:
    cases = [
        vars(result.case)
        | {"kernel": result.kernel, "explanation": result.explanation}
        | {
            "error_share": result.error_share,
            "failures": result.failures,
            "weight_bytes": result.weight_bytes,
        }
        | {f"{name}_settings": timing.settings for name, timing in result.timings.items() if timing.settings}
        | figures(result)
        for result in results
    ]
    means = []
    for suite, members in groupby(results, lambda result: result.case.suite):
        if suite in CPU_SUITES:
            continue
        whole = list(members)
        for m, group in (_by_m(whole) | {None: whole}).items():
            means.append({"suite": suite, "m": m, "cases": len(group), **geometric_means(group)})
    content = {**setting, "cases": cases, "geometric_means": means}
    summary = sweep_summary.summarize(results)
    return content if summary is None else content | {"sweep": asdict(summary)}


def write_json(path: Path, content: dict[str, Any]) -> None:
    files.write_whole(path, (json.dumps(content, indent=2) + "\n").encode())


def _by_m(results: Sequence[Result]) -> dict[int | None, list[Result]]:
    """The results of models' layers by M; any other suite's together, under None."""
    if results[0].case.suite not in LAYER_TOKENS:
        return {None: list(results)}
    ordered = sorted(results, key=lambda result: result.case.m)
    return {m: list(group) for m, group in groupby(ordered, lambda result: result.case.m)}


def _by_layer(results: Sequence[Result]) -> list[list[Result]]:
    return [
        list(group) for _, group in groupby(results, lambda result: (result.case.layer, result.case.format))
    ]
