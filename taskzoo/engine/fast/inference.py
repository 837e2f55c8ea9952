"""Chooses `predict`'s fast paths, by trying each on the job's own first inputs in a child process."""

import copy
import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypedDict, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from taskzoo.core.data import AnyData
from taskzoo.core.task import AnyTask
from taskzoo.core.tolerances import Limited, StatesLimits
from taskzoo.engine import hardware
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.fast.child import ChildFailed, in_child
from taskzoo.engine.fast.predictor import FastPaths, Predictor, on_device, use_kernels
from taskzoo.engine.fast.verdicts import code_digest, remembered
from taskzoo.errors import UserError

log = logging.getLogger(__name__)

#: Each is a list of batches.
Steps = Sequence[Sequence[Any]]

#: The second shows what is gained on shapes that were not compiled.
TRIAL_STEPS = 2
#: The trial itself runs about twenty steps.
STEPS_THAT_REPAY = 100
#: How long the network must take over the whole job on one device.
SECONDS_THAT_REPAY = {"precision": 120, "kernels": 120, "compile": 600}
#: A child that hangs may cost a quarter of the job, or this long, within `trial_seconds`.
LEAST_CHILD_SECONDS = 60
LEAST_SPEEDUP = 1.05
TIMED_SECONDS = 0.5


class Verdict(TypedDict):
    paths: dict[str, Any]
    speedup: float
    refusals: list[str]
    has_failed: bool


def asked_paths(settings: Settings, task: AnyTask, accelerator: str) -> tuple[FastPaths, list[str]]:
    """Return the paths that the keys ask for, and the keys that are left to choose."""

    def value_of(key: str) -> Any:
        """A recipe that turns a path on means its training."""
        value = getattr(settings, key)
        is_typed = key in settings.given and settings.given[key].file is None
        return value if is_typed or value is False else "auto"

    asked = {"precision": settings.precision, "kernels": value_of("kernels"), "compile": value_of("compile")}
    if asked["compile"] == "graphs":
        raise UserError("compile=graphs records a training step, and predict has none. Set compile=true.")
    if not use_kernels(task, False):
        if asked["kernels"] is True:
            raise UserError("kernels=true has no effect. This model has no kernels to switch. Leave it out.")
        asked["kernels"] = False
    precision = hardware.choose_precision(settings.precision, accelerator, training=False)
    if asked["kernels"] is True and precision == "32":
        raise UserError(
            "kernels=true has no effect on predictions in float32. Add precision=16, or leave it out."
        )
    paths = FastPaths(precision, asked["kernels"] is True, asked["compile"] is True)
    return paths, [key for key, value in asked.items() if value == "auto" and accelerator == "cuda"]


def first_steps(data: AnyData) -> Steps:
    """Return the whole job's first steps, which are the same on every rank and after resuming."""
    data = copy.copy(data)
    data.num_workers = 0
    return list(islice(filter(None, data.inference_loader("predict")), TRIAL_STEPS))


@dataclass(frozen=True)
class Trial:
    """`make_task` builds the task in a child, and `facts` are all that decides its results besides the inputs."""

    make_task: Callable[[], AnyTask]
    device: torch.device
    seconds: float
    facts: Mapping[str, Any]

    def choose(
        self, task: AnyTask, data: AnyData, ranks: int, asked: FastPaths, keys: Sequence[str]
    ) -> FastPaths:
        """Add to `asked` those of `keys` that the job repays and that pass their trial, and say what is gained."""
        step_count = len(data.inference_loader("predict")) // ranks if isinstance(task, StatesLimits) else 0
        if step_count < STEPS_THAT_REPAY or not (steps := first_steps(data)):
            return asked
        job_seconds = step_count * seconds_per_step(task.to(self.device), steps)
        if not (keys := [key for key in keys if job_seconds >= SECONDS_THAT_REPAY[key]]):
            return asked
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # the child needs as much
        in_time = replace(self, seconds=min(self.seconds, max(LEAST_CHILD_SECONDS, job_seconds / 4)))
        facts = {"predict": [asked, keys, code_digest(task), _digest(steps)], **self.facts}
        verdict = remembered(
            facts, partial(in_time.decide, steps, asked, keys), self.device, lambda it: it["has_failed"]
        )
        chosen = FastPaths(**verdict["paths"])
        gain = f"with {chosen.in_words()}: the network is {verdict['speedup']:.1f} times as fast"
        log.info("Predicting %s.", "; ".join(["plainly" if chosen == asked else gain, *verdict["refusals"]]))
        return chosen

    def decide(self, steps: Steps, asked: FastPaths, keys: Sequence[str]) -> Verdict:
        verdict = Verdict(paths=asked._asdict(), speedup=1.0, refusals=[], has_failed=False)
        half = asked._replace(precision="16") if "precision" in keys else asked
        if half != asked:
            self._try(steps, asked, half, verdict)
        # Kernels need half precision. They round less often, so they may keep limits that it misses alone.
        if "kernels" in keys and half.precision != "32":
            self._try(steps, asked, half._replace(kernels=True), verdict)
        if "compile" in keys:
            self._try(steps, asked, FastPaths(**verdict["paths"])._replace(compile=True), verdict)
        return verdict

    def _try(self, steps: Steps, plain: FastPaths, fast: FastPaths, verdict: Verdict) -> None:
        arguments = (self.make_task, steps, self.device, plain.precision, fast)
        try:
            ((speedup, fault),) = in_child(compare, *arguments, seconds=self.seconds)
        except ChildFailed as failure:
            speedup, fault = 0.0, str(failure)
            verdict["has_failed"] = True
        if fault or speedup < LEAST_SPEEDUP * verdict["speedup"]:
            verdict["refusals"].append(f"{fast.in_words()} {fault or 'is no faster'}")
        else:
            verdict["paths"], verdict["speedup"] = fast._asdict(), speedup


def _digest(steps: Steps) -> str:
    digest = hashlib.sha256()
    for leaf in tree_leaves(steps):
        if isinstance(leaf, Tensor):
            digest.update(str(leaf.shape).encode() + leaf.numpy().tobytes())
        elif isinstance(leaf, str | Path):
            digest.update(os.fsencode(leaf))
    return digest.hexdigest()


@torch.no_grad()
def compare(
    make_task: Callable[[], AnyTask],
    steps: Steps,
    device: torch.device,
    plain_precision: str,
    fast: FastPaths,
) -> Iterator[tuple[float, str | None]]:
    """In the child: yield how many times as fast the paths are, and what is wrong with their results."""
    if device.type == "cuda":
        hardware.select_gpu(device)
    task = make_task().to(device)
    steps = [on_device(task, step) for step in steps]
    batches = [batch for step in steps for batch in step]

    def results() -> list[Limited]:
        limited = cast(StatesLimits, task).limited_results
        return [each for batch in batches for each in task.run_inference(limited, batch)]

    task.inference_dtype = hardware.DTYPES[plain_precision]
    expected = results()
    plain_seconds = seconds_per_step(task, steps)
    predictor = Predictor(task, fast)
    if fast.compile:
        predictor.compile_for(steps, device)
    found = results()
    fault = "overflows" if predictor.has_overflowed() else first_excess(expected, found)
    yield 0.0 if fault else plain_seconds / seconds_per_step(task, steps), fault


def first_excess(expected: Sequence[Limited], found: Sequence[Limited]) -> str | None:
    for plain, fast in zip(expected, found, strict=True):
        if (distance := plain.distance(fast)) > plain.limit:
            return f"differs by {distance:.2g} {plain.unit}, where {plain.limit:g} is allowed"
    return None


@torch.no_grad()
def seconds_per_step(task: AnyTask, steps: Steps) -> float:
    """Return the mean time of `infer` in the quickest of a few rounds. The first may be loading kernels."""
    rounds: list[float] = []
    while len(rounds) < 2 or sum(rounds[1:]) < TIMED_SECONDS:
        start = time.perf_counter()
        for step in steps:
            for batch in on_device(task, step):
                task.run_inference(task.infer, batch)
        if task.device.type == "cuda":
            torch.cuda.synchronize(task.device)
        rounds.append(time.perf_counter() - start)
    return min(rounds) / len(steps)
