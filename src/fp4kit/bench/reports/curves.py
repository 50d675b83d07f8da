"""The chart's numbers, from the document that `--json` saves: speed-up against M on the Llama layers."""

import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..runner import HUMMING_FP8, OURS
from ..suites import LLAMA_FORMATS, LLAMA_FP8_FORMATS

# Speed-ups are over the first of these that was measured.
_BASELINES = ("cublas", "torch", "humming", "floor")
_IMPLEMENTATIONS = (OURS, *_BASELINES)
_FP8_IMPLEMENTATIONS = (OURS, HUMMING_FP8)
_MAX_FILE_BYTES = 100 << 20


@dataclass(frozen=True)
class FP8Line:
    """One implementation with FP8 activations, which is timed at values of M of its own."""

    tokens: list[int]
    speedups: list[float]
    error: float  # the largest relative error in norm among its cases


@dataclass(frozen=True)
class Panel:
    format: str
    layers: int
    tokens: list[int]
    speedups: dict[str, list[float]]  # A value is NaN unless that implementation has a time for every layer.
    fp8_lines: dict[str, FP8Line]


@dataclass(frozen=True)
class Curves:
    device: str
    token_type: str
    humming_version: str
    baseline: str
    panels: list[Panel]


def load(path: Path) -> Curves:
    """Raises ValueError for a file that `fp4kit bench --json` did not write."""
    try:
        with path.open("rb") as file:
            document = json.loads(file.read(_MAX_FILE_BYTES))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        document = None
    if not _is_document(document):
        raise ValueError(f"{path} is not a file of results from `fp4kit bench --json`")
    return of(document)


def of(document: dict[str, Any]) -> Curves:
    """Raises ValueError if the results hold nothing to draw."""
    cases = [case for case in document["cases"] if case["suite"] in LLAMA_FORMATS]
    if not cases:
        raise ValueError(f"the results hold neither of the suites {' and '.join(LLAMA_FORMATS)}")
    baseline = next((name for name in _BASELINES if any(f"{name}_us" in case for case in cases)), None)
    if baseline is None:
        raise ValueError("the results hold no time of a baseline to compare with")
    panels = [
        _panel(format, members, _fp8_cases(document, format, baseline), baseline)
        for suite, format in LLAMA_FORMATS.items()
        if (members := [case for case in cases if case["suite"] == suite])
    ]
    token_type = str(cases[0].get("token_type", "bfloat16"))
    return Curves(document["device"], token_type, str(document.get("humming", "")), baseline, panels)


def _fp8_cases(document: dict[str, Any], format: str, baseline: str) -> list[dict[str, Any]]:
    if baseline == "floor":  # The floor of these cases is a lower one, so their lines would mislead.
        return []
    return [case for case in document["cases"] if LLAMA_FP8_FORMATS.get(case["suite"]) == format]


def _panel(format: str, cases: list[dict[str, Any]], fp8_cases: list[dict[str, Any]], baseline: str) -> Panel:
    layers = len({(case["n"], case["k"]) for case in cases})
    speedups = _speedups(cases, _IMPLEMENTATIONS, baseline, layers)
    fp8_lines = {
        name: FP8Line(_tokens(fp8_cases), values, max(case.get(f"{name}_error", 0) for case in fp8_cases))
        for name, values in _speedups(fp8_cases, _FP8_IMPLEMENTATIONS, baseline, layers).items()
    }
    return Panel(format, layers, _tokens(cases), speedups, fp8_lines)


def _tokens(cases: list[dict[str, Any]]) -> list[int]:
    return sorted({case["m"] for case in cases})


def _speedups(
    cases: list[dict[str, Any]], names: Iterable[str], baseline: str, layers: int
) -> dict[str, list[float]]:
    """Leaves out the baseline itself, and the implementations that have no point to draw."""

    def speedup(name: str, m: int) -> float:
        ours, base = f"{name}_us", f"{baseline}_us"
        ratios = [case[base] / case[ours] for case in cases if case["m"] == m and case.keys() >= {ours, base}]
        # A mean that skipped a layer could not be compared with the others.
        return statistics.geometric_mean(ratios) if len(ratios) >= layers else math.nan

    speedups = {name: [speedup(name, m) for m in _tokens(cases)] for name in names if name != baseline}
    return {name: values for name, values in speedups.items() if not all(map(math.isnan, values))}


def _is_document(document: Any) -> bool:
    return (
        isinstance(document, dict)
        and isinstance(document.get("device"), str)
        and isinstance(document.get("cases"), list)
        and all(map(_is_case, document["cases"]))
    )


def _is_case(case: Any) -> bool:
    if not (isinstance(case, dict) and isinstance(case.get("suite"), str)):
        return False
    if case["suite"] not in LLAMA_FORMATS | LLAMA_FP8_FORMATS:
        return True
    times = [case.get(f"{name}_us", 1) for name in (*_IMPLEMENTATIONS, HUMMING_FP8)]
    errors = [case.get(f"{name}_error", 0) for name in _FP8_IMPLEMENTATIONS]
    return (
        all(type(size) is int and 0 < size < 2**31 for size in map(case.get, "mnk"))
        and all(type(us) in (int, float) and 1e-6 < us < 1e12 for us in times)
        and all(type(error) in (int, float) and 0 <= error <= 1 for error in errors)
    )
