"""The sweep summary: our speed-up over one baseline in each band of M, and the cases where it is lowest."""

import statistics
from collections.abc import Sequence
from typing import Any

from rich.console import Group
from rich.text import Text

from ..cases import Case
from ..runner import OURS, Result
from ..suites import MAX_TOKENS, Suite
from .tables import new_table

_BANDS = ((1, 16), (17, 64), (65, 256), (257, MAX_TOKENS))
_WORST_CASES = 10


def summarize(results: Sequence[Result]) -> dict[str, Any] | None:
    """Returns what `--json` saves, against Humming if it ran, or None if the sweep had no baseline."""
    sweep = [result for result in results if result.case.suite is Suite.SWEEP]
    baselines = sorted({name for result in sweep for name in result.timings} - {OURS})
    if not baselines:
        return None
    baseline = "humming" if "humming" in baselines else baselines[0]
    rows: list[dict[str, Any]] = [
        {
            "case": vars(one.case),
            "kernel": one.kernel,
            "speedup": one.timings[baseline].us / one.timings[OURS].us,
        }
        for one in sweep
        if one.timings.keys() >= {OURS, baseline}
    ]
    bands = [
        {"min_m": low, "max_m": high, "cases": len(speedups), "speedup": statistics.geometric_mean(speedups)}
        for low, high in _BANDS
        if (speedups := [row["speedup"] for row in rows if low <= row["case"]["m"] <= high])
    ]
    worst = sorted(rows, key=lambda row: row["speedup"])[:_WORST_CASES]
    return {"rival": baseline, "left_out": len(sweep) - len(rows), "bands": bands, "worst": worst}


def tables(summary: dict[str, Any]) -> Group:
    bands = new_table("M", "cases", "speed-up")
    for band in summary["bands"]:
        label = "{min_m} to {max_m}" if band["max_m"] < MAX_TOKENS else "{min_m} and up"
        bands.add_row(label.format_map(band), str(band["cases"]), f"{band['speedup']:.2f}")
    labels = "layer", "format", "MxNxK"
    worst = new_table(*labels, "kernel", "speed-up", left=labels, folded="kernel")
    for row in summary["worst"]:
        case = Case(**row["case"])
        worst.add_row(case.layer, case.format, str(case), Text(row["kernel"]), f"{row['speedup']:.2f}")
    left_out = f" (failed and left out: {summary['left_out']})" if summary["left_out"] else ""
    heading = Text(f"Geometric-mean speed-up over {summary['rival']}{left_out}", "bold")
    return Group(heading, bands, "", Text(f"Worst cases against {summary['rival']}", "bold"), worst)
