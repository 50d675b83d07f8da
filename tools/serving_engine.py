"""One vLLM engine of tools/serving_speed.py, with the measurements that it can make of itself."""

import collections
import contextlib
import gc
import itertools
import math
import random
import time
from typing import Any
from unittest import mock

import psutil
import serving_models
import torch
from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

PROMPT_TOKENS = 128
MAX_BATCH = 64


class Engine:
    def __init__(self, folder: str, options: dict[str, Any], max_prompt: int, prefill_only: bool) -> None:
        """`options` are vLLM's. With `prefill_only`, the engine prepares only for the longest prompt."""
        self._max_prompt = max_prompt
        settings = {
            "load_format": serving_models.LOAD_FORMAT,
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "max_model_len": max(max_prompt, PROMPT_TOKENS) + 128,
            "max_num_seqs": MAX_BATCH,
            "max_num_batched_tokens": MAX_BATCH * PROMPT_TOKENS,
            # Several engines share the GPU, so each takes only the cache that it needs.
            "gpu_memory_utilization": 0.05,
            "kv_cache_memory_bytes": 2 << 30,
            "compilation_config": {"cudagraph_capture_sizes": [1, 4, 16, 64, 256]},
            "kernel_config": {"enable_flashinfer_autotune": False, "enable_cutedsl_warmup": False},
        }
        with contextlib.ExitStack() as stack:
            if prefill_only:
                # A long prefill runs in no CUDA graph, and fp4kit can compile its few kernels on first use.
                settings["compilation_config"] = {"cudagraph_mode": "NONE"}
                settings |= {"max_num_seqs": 1, "max_num_batched_tokens": settings["max_model_len"]}
                stack.enter_context(mock.patch("fp4kit.dispatch.warm_up.warm_up"))
            self._llm = LLM(folder, **settings | options)
        if options.get("load_format") == "dummy":
            self._llm.apply_model(serving_models.refill_fp8_model)
        self._engine = self._llm.llm_engine
        self._random = random.Random(0)
        self._new_lengths = itertools.count(self._max_prompt * 3 // 8 + 1)
        self._names = map(str, itertools.count())

    def decode_seconds(self, batch: int, steps: int) -> float:
        """The mean time of a step, once every request of the batch has had its prefill."""
        self._start_decoding(batch, steps)
        start = time.perf_counter()
        for _ in range(steps):
            self._engine.step()
        seconds = time.perf_counter() - start
        assert self._engine.get_num_unfinished_requests() == batch
        self._finish()
        return seconds / steps

    def prefill_seconds(self, tokens: int) -> float:
        self._add(tokens, 1)
        start = time.perf_counter()
        self._finish()
        return time.perf_counter() - start

    def new_prefill_seconds(self) -> float:
        """Times a prompt of a length that no step has had yet, as a server's prompts mostly are."""
        return self.prefill_seconds(next(self._new_lengths))

    def log_probabilities(self) -> list[float]:
        """Those of a fixed prompt's own tokens, on which all kernels should nearly agree."""
        sampling = SamplingParams(max_tokens=1, prompt_logprobs=1, detokenize=False)
        prompt = [*range(100, 100 + PROMPT_TOKENS)]
        (result,) = self._llm.generate([{"prompt_token_ids": prompt}], sampling, use_tqdm=False)
        return [
            step[token].logprob for token, step in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)
        ]

    def profile(self, batch: int, tokens: int) -> list[tuple[str, float, float]]:
        """Each kernel's launches and microseconds in a decoding step or, with `tokens`, in a prefill.

        Kernels overlap under PDL, so each counts from the end of the one before it to its own end.
        """
        steps = 1 if tokens else 8
        if not tokens:
            self._start_decoding(batch, steps)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            torch.cuda.synchronize()
            if tokens:
                self.prefill_seconds(tokens)
            for _ in range(0 if tokens else steps):
                self._engine.step()
            torch.cuda.synchronize()
        self._finish()
        events = [each for each in profiler.events() if each.device_type == torch.autograd.DeviceType.CUDA]
        events.sort(key=lambda event: event.time_range.end)
        times = collections.defaultdict(list)
        for before, event in itertools.pairwise(events):
            times[event.name[:70]].append(event.time_range.end - before.time_range.end)
        rows = [(name, len(own) / steps, sum(own) / steps) for name, own in times.items()]
        return sorted(rows, key=lambda row: -row[2])

    def soak(self, requests: int) -> dict[str, Any]:
        """Serves requests of random lengths as they arrive, and reports what grew or was compiled."""
        from fp4kit.backends.cuda.jit import compiler
        from fp4kit.backends.triton import launch
        from fp4kit.dispatch import plan_cache

        memory = []
        finished = 0
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        with contextlib.ExitStack() as stack:
            # Every kernel passes one of these when it is first used, even if it comes from the disk cache.
            builders = (compiler, "image"), (launch, "compile_kernel")
            spies = [stack.enter_context(mock.patch.object(*own, wraps=getattr(*own))) for own in builders]
            for _ in range(4):
                finished += self._serve(requests // 4)
                gc.collect()
                sizes = psutil.Process().memory_info().rss, torch.cuda.memory_allocated()
                memory.append([size >> 20 for size in (*sizes, torch.cuda.memory_reserved())])
        return {
            "requests finished": finished,
            "kernels loaded or compiled": sum(spy.call_count for spy in spies),
            "graphs compiled": torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs,
            "entries in the plan caches": sum(len(cache._plans) for cache in plan_cache.ALL),
            "MiB of the host, allocated and reserved on the GPU, after each quarter": memory,
        }

    def _serve(self, requests: int) -> int:
        finished = 0
        while requests or self._engine.has_unfinished_requests():
            arrivals = min(requests, self._random.randrange(5))
            for _ in range(arrivals):
                tokens = int(math.exp(self._random.uniform(0, math.log(self._max_prompt))))
                self._add(tokens, self._random.randint(1, 24), logprobs=1)
            requests -= arrivals
            for result in self._engine.step() if self._engine.has_unfinished_requests() else ():
                assert math.isfinite(result.outputs[0].cumulative_logprob)
                finished += result.finished
        return finished

    def _start_decoding(self, batch: int, steps: int) -> None:
        # vLLM schedules ahead of the GPU, so a few steps at each end are not typical.
        for _ in range(batch):
            self._add(PROMPT_TOKENS, steps + 10)
        for _ in range(6):
            self._engine.step()

    def _add(self, tokens: int, new_tokens: int, **options: int) -> None:
        prompt = self._random.choices(range(self._llm.model_config.get_vocab_size()), k=tokens)
        sampling = SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, **options
        )
        # A server builds each step's replies in another process. Here that would hold up the engine.
        sampling.output_kind = RequestOutputKind.FINAL_ONLY
        self._engine.add_request(next(self._names), {"prompt_token_ids": prompt}, sampling)

    def _finish(self) -> None:
        while self._engine.has_unfinished_requests():
            self._engine.step()
