"""Turns the results into tables and into the JSON document."""

import json
import statistics
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from ...runtime import files
from ..cases import Case
from ..runner import HUMMING, HUMMING_FP8, OURS, Result
from ..suites import (
    BY_LAYER_SUITES,
    CPU_SUITES,
    FP8_SUITES,
    LAYER_TOKENS,
    MAX_TOKENS,
    QUANTIZE_SUITES,
    TITLES,
    Routing,
    Suite,
)
from . import sweep_summary
from .tables import new_table

WIDTH = 106
FP8_WIDTH = 132  # The tables of FP8 activations have more columns.
_SAVED_FIELDS = "kernel", "explanation", "in_fp8", "error_share", "failures", "weight_bytes"
# The MoE summary has a mean over each of these ranges of M: batched decoding, and prefill.
_MOE_BANDS = (16, 256), (2048, MAX_TOKENS)
# A mean over thread counts, or over unrelated ops, would say nothing.
_WITHOUT_MEANS = *CPU_SUITES, Suite.OFFLINE

Figures = dict[str, float]


def figures(result: Result) -> Figures:
    """Returns every time that was measured and the ratios between them, under their JSON keys."""
    ours = result.timings.get(OURS)
    found: Figures = {}
    for name, timing in result.timings.items():
        found[f"{name}_us"] = timing.us
        if timing.host_us is not None:
            found[f"{name}_host_us"] = timing.host_us
        if timing.error is not None:
            found[f"{name}_error"] = timing.error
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
    headers = {f"{OURS}_us": OURS, f"{OURS}_error": "error"}
    if suite not in FP8_SUITES:  # Their tables need the room for the errors and for one more baseline.
        headers |= {f"{OURS}_host_us": "host", "floor_us": "floor"}
    headers["times_floor"] = "x floor"
    for name in dict.fromkeys(name for result in results for name in result.timings if name != OURS):
        label = HUMMING if name == HUMMING_FP8 else name
        headers |= {f"{name}_us": label, f"{name}_error": "error", f"speedup_over_{name}": "speed-up"}
    headers["speedup_over_one_thread"] = "over 1 thread"
    keys = [key for key in headers if key in measured]

    shape = "shape" if suite in (*QUANTIZE_SUITES, Suite.OFFLINE) else "MxNxK"
    threads = ["threads"] if suite in CPU_SUITES else []
    grid = new_table(
        shape, *threads, "kernel", *(headers[key] for key in keys), left=[shape], folded="kernel"
    )

    cells = partial(_cells, keys)

    def kernel(result: Result) -> Text:
        return Text("FAILED", "bold red") if OURS in result.failures else Text(result.kernel)

    if suite in _WITHOUT_MEANS:
        for result in results:
            count = [str(result.case.threads)] if threads else []
            grid.add_row(str(result.case), *count, kernel(result), *cells(figures(result)))
        return grid

    groups = list(_by_m(results).values())
    if suite in BY_LAYER_SUITES:
        groups = [
            list(group) for _, group in groupby(results, lambda one: (one.case.layer, one.case.variant))
        ]
    for group in groups:
        if suite in BY_LAYER_SUITES:
            grid.add_row(group[0].case.layer, group[0].case.variant, style="bold")
        for result in group:
            grid.add_row(str(result.case), kernel(result), *cells(figures(result)))
        grid.add_row("geometric mean", "", *cells(geometric_means(group)), style="bold", end_section=True)
    if suite is Suite.MOE_FP8:  # FP8 gains more in one format than in the other.
        for format in dict.fromkeys(result.case.format for result in results):
            means = geometric_means([result for result in results if result.case.format == format])
            grid.add_row(f"mean of {format}", "", *cells(means), style="bold")
    elif len(groups) > 1:
        grid.add_row("mean over all M", "", *cells(geometric_means(results)), style="bold")
    return grid


def moe_summary(results: Sequence[Result]) -> list[dict[str, Any]]:
    """The means over the layers for each routing: one for each M, and one for each band with several."""
    rows = []
    for routing in Routing:
        own = [one for one in results if one.case.suite is Suite.MOE and one.case.routing == routing]
        ms = sorted({one.case.m for one in own})
        bands = ([m for m in ms if low <= m <= high] for low, high in _MOE_BANDS)
        for span in [[m] for m in ms] + [band for band in bands if len(band) > 1]:
            group = [one for one in own if one.case.m in span]
            means = geometric_means(group)
            if "floor_us" in means:  # A difference can be negative, so its mean is arithmetic.
                means["minus_floor_us"] = statistics.fmean(
                    row[f"{OURS}_us"] - row["floor_us"] for row in map(figures, group)
                )
            rows.append(
                {"routing": routing, "min_m": span[0], "max_m": span[-1], "cases": len(group), **means}
            )
    return rows


def moe_table(summary: Sequence[dict[str, Any]]) -> Table:
    measured = dict.fromkeys(key for row in summary for key in row)
    headers = {f"{OURS}_us": OURS, "minus_floor_us": "minus floor", "times_floor": "x floor"}
    headers |= {key: key.replace("speedup_over_", "speed-up over ") for key in measured if "speedup" in key}
    keys = [key for key in headers if key in measured]
    grid = new_table("routing", "M", "cases", *(headers[key] for key in keys))
    for routing, rows in groupby(summary, lambda row: row["routing"]):
        for row in rows:
            label = "{min_m} to {max_m}" if row["min_m"] < row["max_m"] else "{min_m}"
            grid.add_row(routing, label.format_map(row), str(row["cases"]), *_cells(keys, row))
        grid.add_section()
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
        if suite in _WITHOUT_MEANS:
            continue
        whole = list(members)
        for m, group in (_by_m(whole) | {None: whole}).items():
            means.append({"suite": suite, "m": m, "cases": len(group), **geometric_means(group)})
    content = {**setting, "cases": cases, "geometric_means": means}
    if moe := moe_summary(results):
        content["moe"] = moe
    summary = sweep_summary.summarize(results)
    return content if summary is None else content | {"sweep": summary}


def write_json(path: Path, content: dict[str, Any]) -> None:
    files.write_whole(path, (json.dumps(content, indent=2) + "\n").encode())


def _cells(keys: Sequence[str], row: Figures) -> list[str]:
    specs = {"us": ".1f", "error": ".1%"}
    return [format(row[key], specs.get(key.split("_")[-1], ".2f")) if key in row else "-" for key in keys]


def _by_m(results: Sequence[Result]) -> dict[int | None, list[Result]]:
    """Groups the results of models' layers by M. Any other suite is one group, whose key is None."""
    if results[0].case.suite not in LAYER_TOKENS:
        return {None: list(results)}
    ordered = sorted(results, key=lambda result: result.case.m)
    return {m: list(group) for m, group in groupby(ordered, lambda result: result.case.m)}
