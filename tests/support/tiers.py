"""Chooses the test cases of a tier: "quick" for `./run test`, "ci" for `.ci/run`, and "full".

Each tier contains the one before it. A case is in the quick tier unless one of these rules defers it:

- Its test is marked `slow(quick=0, ci=None)`. The two numbers say how many of the test's cases each of those
  tiers runs, and None means all.
- It runs on another CPU set-up than the machine's best. Then each tier runs a share of the test's cases.

Cases that need a GPU are never deferred.
"""

import math
import zlib
from collections import defaultdict

TIERS = "quick", "ci", "full"
# These set-ups run in another process, and need compilers and tools that a newcomer may lack.
BRIDGED = "emulated-neon", "sanitized"


def chosen(config):
    """A test that is named on the command line runs whole."""
    return "full" if any("::" in argument for argument in config.args) else config.getoption("--tier")


def split(items, tier, best_cpu):
    """The cases that the tier runs, and those that it leaves out."""
    tests = defaultdict(list)
    for item in items:
        if not item.get_closest_marker("gpu"):
            setup = item.callspec.params["device"] if item.get_closest_marker("cpu") else best_cpu
            slow = item.get_closest_marker("slow")
            limits = None if slow is None else (slow.kwargs.get("quick", 0), slow.kwargs.get("ci"))
            tests[item.nodeid.partition("[")[0], setup, limits].append(item)
    deferred = set()
    for (_, setup, limits), cases in tests.items():
        count = _count(len(cases), tier, None if setup == best_cpu else setup, limits)
        if count < len(cases):
            deferred |= set(cases) - set(_varied_sample(cases, count))
    return [item for item in items if item not in deferred], [item for item in items if item in deferred]


def _count(total, tier, other_setup, limits):
    """How many of a test's cases run on one CPU set-up."""
    if tier == "full":
        return total
    limit = None if limits is None else limits[TIERS.index(tier)]
    count = total if limit is None else min(total, limit)
    if other_setup is None:
        return count
    if tier == "quick":
        return 0 if other_setup in BRIDGED else count // 8
    return math.ceil(count / (6 if other_setup in BRIDGED else 3))


def _varied_sample(cases, count):
    """Each next case is the one with the most parameter values that the sample does not have yet."""
    waiting = sorted(cases, key=lambda item: zlib.crc32(item.nodeid.encode()))
    values = {item: set(item.name.partition("[")[2].rstrip("]").split("-")) for item in waiting}
    seen = set()
    for _ in range(count):
        best = max(waiting, key=lambda item: len(values[item] - seen))
        waiting.remove(best)
        seen |= values[best]
        yield best
