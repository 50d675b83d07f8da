"""Times a model's shape in vLLM, on fp4kit's kernels and on vLLM's own. docs/serving.md has the results.

    python tools/serving_speed.py llama-8b
    python tools/serving_speed.py gpt-oss-20b --kernels fp4kit marlin triton --profile --soak 2000
    python tools/serving_speed.py llama-8b --prefill-only --kernels fp4kit-fp8 fp4kit-mxfp4-fp8 vllm-fp8

Run it where vLLM and fp4kit are installed. Each choice of kernels is an engine in a process of its own. All
start together and share the GPU's memory, and then they take turns to be timed.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}

BATCHES = 1, 16, 64
_engine: Any = None  # Each engine's process has its own.


class Choice(NamedTuple):
    options: dict[str, Any]  # These are vLLM's.
    weights: str = "own"  # `serving_models.config_of` lists the values.


_FP4KIT: dict[str, Any] = {"quantization": "fp4kit"}
_FP4KIT_IN_FP8 = _FP4KIT | {"additional_config": {"fp4kit": {"activations": "fp8"}}}
KERNELS = {
    "fp4kit": Choice(_FP4KIT),
    "marlin": Choice({"linear_backend": "marlin", "moe_backend": "marlin"}),
    "humming": Choice({"linear_backend": "humming", "moe_backend": "humming"}),
    "triton": Choice({"moe_backend": "triton"}),  # This is OpenAI's kernel, which takes only gpt-oss.
    "fp4kit-fp8": Choice(_FP4KIT_IN_FP8),
    "fp4kit-mxfp4": Choice(_FP4KIT, "mxfp4"),
    "fp4kit-mxfp4-fp8": Choice(_FP4KIT_IN_FP8, "mxfp4"),
    "vllm-fp8": Choice({"quantization": "fp8", "load_format": "dummy"}, "fp8"),  # FP8 weights and activations
}


class Remote:
    """An engine in another process. Importing vLLM takes long, so only those processes do it."""

    def __init__(self, kernels: str, options: argparse.Namespace) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.started: Future[float] = self._process.submit(_start, kernels, options)

    def __call__(self, method: str, *arguments: int) -> Any:
        return self._process.submit(_call, method, *arguments).result()


def _start(kernels: str, options: argparse.Namespace) -> float:
    global _engine
    start = time.perf_counter()
    log = os.open(options.logs / f"{options.shape}-{kernels}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    import serving_engine
    import serving_models

    choice = KERNELS[kernels]
    with tempfile.TemporaryDirectory() as folder:
        config = serving_models.config_of(options.shape, options.layers, choice.weights)
        Path(folder, "config.json").write_text(json.dumps(config))
        _engine = serving_engine.Engine(folder, choice.options, options.prefill, options.prefill_only)
    seconds = time.perf_counter() - start
    # vLLM's own kernels may compile when they are first used.
    _engine.prefill_seconds(options.prefill)
    if not options.prefill_only:
        for batch in BATCHES:
            _engine.decode_seconds(batch, 1)
        _engine.new_prefill_seconds()
    return seconds


def _call(method: str, *arguments: int) -> Any:
    return getattr(_engine, method)(*arguments)


def start_engines(options: argparse.Namespace) -> dict[str, Remote]:
    engines = {kernels: Remote(kernels, options) for kernels in options.kernels}
    deadline = time.monotonic() + options.timeout
    for kernels, engine in list(engines.items()):
        try:
            print(f"{kernels} started in {engine.started.result(max(deadline - time.monotonic(), 0)):.0f} s")
        except Exception as error:
            print(f"{kernels} did not start, and its log is in {options.logs}: {error!r:.600}")
            if kernels == options.kernels[0]:
                raise
            del engines[kernels]
    return engines


def compare(engines: dict[str, Remote], options: argparse.Namespace) -> None:
    """Prints the medians, and the first engine's speed over the best of the others."""
    cases = {f"Batch {batch}": ("decode_seconds", batch, options.steps) for batch in BATCHES}
    cases[f"Prefill of {options.prefill}"] = "prefill_seconds", options.prefill
    cases[f"Prefill of a new length near {options.prefill * 3 // 8}"] = ("new_prefill_seconds",)
    print(f"\n| {options.shape} | {' | '.join(engines)} | Speed-up | Spread |")
    print("|---|" + "--:|" * (len(engines) + 2))
    for title, case in cases.items():
        rounds = [[engine(*case) for engine in engines.values()] for _ in range(options.rounds)]
        samples = list(zip(*rounds, strict=True))
        first, *others = medians = [statistics.median(own) for own in samples]
        is_decoding = case[0] == "decode_seconds"
        cells = (
            f"{case[1] / own:.0f} tokens/s" if is_decoding else f"{1000 * own:.1f} ms" for own in medians
        )
        spread = max(max(own) / min(own) for own in samples) - 1
        print(f"| {title} | {' | '.join(cells)} | {min(others, default=first) / first:.3f} | {spread:.0%} |")

    weights = KERNELS[options.kernels[0]].weights
    results = {
        name: own("log_probabilities") for name, own in engines.items() if KERNELS[name].weights == weights
    }
    first = results.pop(options.kernels[0])
    for name, own in results.items():
        difference = statistics.median(abs(a - b) for a, b in zip(first, own, strict=True))
        print(f"Median difference in log-probability between {name} and the first: {difference:.3f}")


def compare_prefills(engines: dict[str, Remote], options: argparse.Namespace) -> None:
    """Prints each engine's median, and that time over the last engine's."""
    rounds = [
        [own("prefill_seconds", options.prefill) for own in engines.values()] for _ in range(options.rounds)
    ]
    samples = dict(zip(engines, zip(*rounds, strict=True), strict=True))
    last = list(engines)[-1]
    print(f"\n| {options.shape} | Prefill of {options.prefill} | Time over {last} | Spread |")
    print("|---|--:|--:|--:|")
    for name, own in samples.items():
        median, spread = statistics.median(own), max(own) / min(own) - 1
        ratio = median / statistics.median(samples[last])
        print(f"| {name} | {1000 * median:.1f} ms | {ratio:.3f} | {spread:.0%} |")


def print_profiles(name: str, engine: Remote, options: argparse.Namespace) -> None:
    batches = () if options.prefill_only else BATCHES
    for batch, tokens in *((batch, 0) for batch in batches), (1, options.prefill):
        rows = engine("profile", batch, tokens)
        step = f"prefill of {tokens}" if tokens else f"step of batch {batch}"
        print(f"\nA {step} on {name}, in launches and us:")
        for kernel, launches, microseconds in rows[:16]:
            print(f"{launches:6.0f} {microseconds:8.0f}  {kernel}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=("llama-8b", "qwen3-30b-a3b", "gpt-oss-20b"))
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=["fp4kit", "marlin", "humming"])
    parser.add_argument("--layers", type=int, help="use fewer layers than the model has")
    parser.add_argument("--prefill", type=int, default=2048, metavar="TOKENS")
    parser.add_argument("--prefill-only", action="store_true", help="time nothing else, and start sooner")
    parser.add_argument("--steps", type=int, default=48, help="decoding steps in each round, at most 100")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--profile", action="store_true", help="list the kernels of each fp4kit engine's steps"
    )
    parser.add_argument(
        "--soak", type=int, metavar="REQUESTS", help="then give the first so many random requests"
    )
    parser.add_argument("--timeout", type=float, default=900, help="seconds for the engines to start")
    parser.add_argument("--logs", type=Path, help="a folder for the engines' logs")
    options = parser.parse_args()
    if options.soak and options.prefill_only:
        parser.error("--soak needs a fully prepared engine, which --prefill-only does not start")
    options.logs = options.logs or Path(tempfile.mkdtemp())
    options.logs.mkdir(parents=True, exist_ok=True)
    sys.stdout.reconfigure(line_buffering=True)
    try:
        engines = start_engines(options)
        (compare_prefills if options.prefill_only else compare)(engines, options)
        first = engines[options.kernels[0]]
        if options.soak:
            print(*(f"{name}: {value}" for name, value in first("soak", options.soak).items()), sep="\n")
        for name, engine in engines.items():
            if options.profile and name.startswith("fp4kit"):
                print_profiles(name, engine, options)
    finally:
        for process in multiprocessing.active_children():
            process.kill()


if __name__ == "__main__":
    main()
