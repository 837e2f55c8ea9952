"""Chooses `predict`'s fast paths, by trying each on the job's own first inputs in a child process."""

import copy
import hashlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from taskzoo.core.data import AnyData
from taskzoo.core.task import AnyTask
from taskzoo.core.tolerances import Limited, StatesLimits
from taskzoo.engine import hardware
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.fast.predictor import FastPaths, Predictor, on_device, use_kernels
from taskzoo.engine.fast.verdicts import Verdict, code_digest, from_child, remembered, seconds_per_call
from taskzoo.errors import UserError

log = logging.getLogger(__name__)

#: Each is a list of batches.
Steps = Sequence[Sequence[Any]]

#: The second shows what is gained on shapes that were not compiled.
TRIAL_STEPS = 2
#: The trial itself runs some twenty steps.
STEPS_THAT_REPAY = 100
#: How long the network must take over the whole job on one device.
SECONDS_THAT_REPAY = {"precision": 120, "kernels": 120, "compile": 600}
#: A child that hangs may cost a quarter of the job, or this long, within `trial_seconds`.
LEAST_CHILD_SECONDS = 60
LEAST_SPEEDUP = 1.05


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
        seconds = min(self.seconds, max(LEAST_CHILD_SECONDS, job_seconds / 4))
        facts = {"code": code_digest(task), "inputs": _digest(steps), **self.facts}

        def verdict_on(fast: FastPaths) -> Verdict:
            job = (self.make_task, steps, self.device, asked.precision, fast)
            decide = partial(from_child, compare, *job, seconds=seconds)
            return remembered(facts | {"paths": [asked, fast]}, decide, self.device)

        return _fastest(asked, keys, verdict_on)


def _fastest(asked: FastPaths, keys: Sequence[str], verdict_on: Callable[[FastPaths], Verdict]) -> FastPaths:
    """Try the paths of `keys` in turn, keep each that is faster than the best so far, and say what is gained."""
    chosen, speedup = asked, 1.0
    refusals = []

    def consider(fast: FastPaths) -> None:
        nonlocal chosen, speedup
        verdict = verdict_on(fast)
        if "gain" in verdict and verdict["gain"] >= LEAST_SPEEDUP * speedup:
            chosen, speedup = fast, verdict["gain"]
        else:
            reason = verdict.get("failure") or verdict.get("disagreement", "is no faster")
            refusals.append(f"{fast.in_words()} {reason}")

    half = asked._replace(precision="16") if "precision" in keys else asked
    if half != asked:
        consider(half)
    # Kernels need half precision. They round less often, so they may keep limits that it misses alone.
    if "kernels" in keys and half.precision != "32":
        consider(half._replace(kernels=True))
    if "compile" in keys:
        consider(chosen._replace(compile=True))
    gain = f"with {chosen.in_words()}: the network is {speedup:.1f} times as fast"
    log.info("Predicting %s.", "; ".join(["plainly" if chosen == asked else gain, *refusals]))
    return chosen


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
) -> Verdict:
    """In the child: check the results of the `fast` paths against the plain ones, and time both."""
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
    if fault := "overflows" if predictor.has_overflowed() else first_excess(expected, found):
        return Verdict(disagreement=fault)
    return Verdict(gain=plain_seconds / seconds_per_step(task, steps))


def first_excess(expected: Sequence[Limited], found: Sequence[Limited]) -> str | None:
    for plain, fast in zip(expected, found, strict=True):
        if (distance := plain.distance(fast)) > plain.limit:
            return f"differs by {distance:.2g} {plain.unit}, where {plain.limit:g} is allowed"
    return None


@torch.no_grad()
def seconds_per_step(task: AnyTask, steps: Steps) -> float:
    def infer_all() -> None:
        for step in steps:
            for batch in on_device(task, step):
                task.run_inference(task.infer, batch)

    return seconds_per_call(infer_all, task.device, rounds=1) / len(steps)  # a step may take many seconds
