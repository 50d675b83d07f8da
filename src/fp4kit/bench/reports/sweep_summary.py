"""The sweep's summary: how we stand against a rival in each band of M, and the cases where we stand worst."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ..case import Case
from ..runner import OURS, Result
from ..suites import MAX_TOKENS, Suite

_BANDS = ((1, 16), (17, 64), (65, 256), (257, MAX_TOKENS))
_WORST_CASES = 10


@dataclass(frozen=True)
class Band:
    min_m: int
    max_m: int
    cases: int
    speedup: float  # the geometric mean


@dataclass(frozen=True)
class Standing:
    case: Case
    kernel: str
    speedup: float


@dataclass(frozen=True)
class Summary:
    rival: str
    left_out: int  # cases in which we or the rival failed
    bands: list[Band]
    worst: list[Standing]


def summarize(results: Sequence[Result]) -> Summary | None:
    """Against Humming, or without it against the other rival. None if no rival was timed in a sweep."""
    sweep = [result for result in results if result.case.suite is Suite.SWEEP]
    rivals = sorted({name for result in sweep for name in result.timings} - {OURS})
    if not rivals:
        return None
    rival = "humming" if "humming" in rivals else rivals[0]
    standings = [
        Standing(result.case, result.kernel, result.timings[rival].us / result.timings[OURS].us)
        for result in sweep
        if result.timings.keys() >= {OURS, rival}
    ]
    bands = [
        Band(low, high, len(speedups), statistics.geometric_mean(speedups))
        for low, high in _BANDS
        if (speedups := [standing.speedup for standing in standings if low <= standing.case.m <= high])
    ]
    worst = sorted(standings, key=lambda standing: standing.speedup)[:_WORST_CASES]
    return Summary(rival, len(sweep) - len(standings), bands, worst)
