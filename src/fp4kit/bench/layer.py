"""What is made from a layer's weights, once for all its values of M."""

from collections.abc import Mapping
from functools import cache

from .. import reference
from ..core.problems import MoE
from . import experts
from .baselines.dense import Job, Rival, Rivalled, RivalMaker, Stack, job_of, stacks_of
from .operands import clone, nbytes
from .timing import Timer, Timing
from .workloads import Weights, Workload


class Layer:
    """Each part is made when first needed. All workloads given to it must have these weights."""

    def __init__(self, weights: Weights, rivals: Mapping[str, RivalMaker]) -> None:
        self.weights, self._nbytes = weights, sum(map(nbytes, weights))
        self.dequantize = cache(reference.dequantize)
        self._copy = cache(lambda index: tuple(map(clone, weights)))
        self._rival_makers = rivals
        self._rivals: dict[str, Rival] = {}
        self._stacks: list[Stack] = []

    def bytes_read(self, workload: Workload) -> int:
        problem = workload.problem
        return experts.active_bytes(problem, self._nbytes) if isinstance(problem, MoE) else self._nbytes

    def time(self, workload: Workload, timer: Timer) -> Timing:
        problem, bind, copy = workload.problem, workload.bind, self._copy
        if isinstance(problem, MoE):
            return experts.time_in_turns(
                problem, timer, lambda index, ids: bind(*copy(index), ids=ids), self._nbytes
            )
        return timer(lambda index: bind(*copy(index)), self._nbytes)

    def job(self, problem: Rivalled) -> Job:
        self._stacks = self._stacks or stacks_of(problem)
        return job_of(problem, self._stacks, self.dequantize)

    def time_rival(self, name: str, job: Job, timer: Timer) -> Timing:
        if name not in self._rivals:
            self._rivals[name] = self._rival_makers[name](self._stacks, self.dequantize)
        return self._rivals[name](job, timer)
