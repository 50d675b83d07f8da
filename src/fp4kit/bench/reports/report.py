"""Turns the results into tables and into the JSON document."""

import json
import statistics
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from ...runtime import files
from ..cases import Case
from ..runner import OURS, Result
from ..suites import BY_LAYER_SUITES, CPU_SUITES, LAYER_TOKENS, QUANTIZE_SUITES, TITLES
from . import sweep_summary
from .tables import new_table

WIDTH = 106
_SAVED_FIELDS = "kernel", "explanation", "error_share", "failures", "weight_bytes"

Figures = dict[str, float]


def figures(result: Result) -> Figures:
    """Returns every time that was measured and the ratios between them, under their JSON keys."""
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
    """Only figures that every result has get a mean, since one that skipped a case could not be compared."""
    rows = [figures(result) for result in results]
    shared = [key for key in rows[0] if all(key in row for row in rows)]
    return {key: statistics.geometric_mean(row[key] for row in rows) for key in shared}


def table(results: Sequence[Result]) -> Table:
    """All the results must be of one suite."""
    suite = results[0].case.suite
    measured = {key for result in results for key in figures(result)}
    headers = {f"{OURS}_us": OURS, f"{OURS}_host_us": "host", "floor_us": "floor", "times_floor": "x floor"}
    for name in dict.fromkeys(name for result in results for name in result.timings if name != OURS):
        headers |= {f"{name}_us": name, f"speedup_over_{name}": "speed-up"}
    headers["speedup_over_one_thread"] = "over 1 thread"
    keys = [key for key in headers if key in measured]

    shape = "shape" if suite in QUANTIZE_SUITES else "MxNxK"
    threads = ["threads"] if suite in CPU_SUITES else []
    grid = new_table(
        shape, *threads, "kernel", *(headers[key] for key in keys), left=[shape], folded="kernel"
    )

    def cells(row: Figures) -> list[str]:
        return [
            format(row[key], ".1f" if key.endswith("_us") else ".2f") if key in row else "-" for key in keys
        ]

    def kernel(result: Result) -> Text:
        return Text("FAILED", "bold red") if OURS in result.failures else Text(result.kernel)

    if suite in CPU_SUITES:  # These have no means, because a mean over thread counts would say nothing.
        for result in results:
            grid.add_row(str(result.case), str(result.case.threads), kernel(result), *cells(figures(result)))
        return grid

    groups = list(_by_m(results).values())
    if suite in BY_LAYER_SUITES:
        groups = [list(group) for _, group in groupby(results, lambda one: (one.case.layer, one.case.format))]
    for group in groups:
        if suite in BY_LAYER_SUITES:
            grid.add_row(group[0].case.layer, group[0].case.format, style="bold")
        for result in group:
            grid.add_row(str(result.case), kernel(result), *cells(figures(result)))
        grid.add_row("geometric mean", "", *cells(geometric_means(group)), style="bold", end_section=True)
    if len(groups) > 1:
        grid.add_row("mean over all M", "", *cells(geometric_means(results)), style="bold")
    return grid


def suite_title(case: Case) -> Text:
    note = "; the baselines get bfloat16" if case.token_type == "float16" else ""
    return Text.assemble((case.suite, "bold"), ": ", TITLES[case.suite].format_map(vars(case)), note)


def document(results: Sequence[Result], setting: dict[str, Any]) -> dict[str, Any]:
    cases = [
        vars(result.case)
        | {key: getattr(result, key) for key in _SAVED_FIELDS}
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
    return content if summary is None else content | {"sweep": summary}


def write_json(path: Path, content: dict[str, Any]) -> None:
    files.write_whole(path, (json.dumps(content, indent=2) + "\n").encode())


def _by_m(results: Sequence[Result]) -> dict[int | None, list[Result]]:
    """Groups the results of models' layers by M. Any other suite is one group, whose key is None."""
    if results[0].case.suite not in LAYER_TOKENS:
        return {None: list(results)}
    ordered = sorted(results, key=lambda result: result.case.m)
    return {m: list(group) for m, group in groupby(ordered, lambda result: result.case.m)}
