"""The `benchmark` command: a few real training steps, timed."""

import logging
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch.utils.flop_counter import FlopCounterMode

from taskzoo.core.data import AnyData
from taskzoo.core.data.samples import collate
from taskzoo.core.task import AnyTask, Task
from taskzoo.core.task.optional import HasStandIns, as_in_a_run
from taskzoo.engine import preparation
from taskzoo.engine.callbacks.clock import WARM_UP_STEPS, StepClock
from taskzoo.engine.config.layers import names_data
from taskzoo.engine.config.settings import BenchmarkSettings
from taskzoo.engine.configure import Invocation
from taskzoo.engine.distributed.cluster import Cluster
from taskzoo.engine.distributed.listing import share_listing
from taskzoo.engine.distributed.strategies import always_connects
from taskzoo.engine.fast import paths, trial
from taskzoo.engine.fast.batch_size import fitted
from taskzoo.engine.plan import Plan
from taskzoo.engine.preparation import Prepared
from taskzoo.engine.run import console
from taskzoo.engine.run.folder import RunFolder, claimed_folder
from taskzoo.engine.trainer import training_trainer

log = logging.getLogger(__name__)


class _Pace(Callback):
    """Controls a run that neither validates nor saves. Each step waits for the GPU, so that its time is its own."""

    def __init__(self, cluster: Cluster, seconds: float) -> None:
        self.cluster = cluster
        self.seconds = seconds
        self.deadline = 0.0

    def on_train_batch_end(
        self, trainer: Trainer, _task: LightningModule, _outputs: Any, _batch: Any, index: int
    ) -> None:
        if self.cluster.accelerator == "cuda" and (index + 1) % trainer.accumulate_grad_batches == 0:
            torch.cuda.synchronize()

    def after_step(self, trainer: Trainer) -> bool:
        if trainer.global_step == 1:  # which may have compiled
            self.deadline = time.monotonic() + self.seconds
        else:
            trainer.should_stop = bool(self.cluster.all_reduce_max([time.monotonic() > self.deadline])[0])
        return False

    def after_validation(self, trainer: Trainer) -> None:
        raise AssertionError("a benchmark never validates")

    def after_training(self, trainer: Trainer) -> bool:
        return False


def peak_memory(accelerator: str) -> int:
    """Bytes of this process: tensors on its GPU, or else all that was resident."""
    if accelerator == "cuda":
        return torch.cuda.max_memory_allocated()
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def flops_per_sample(task: AnyTask, data: AnyData) -> int:
    """Count the matrix products and convolutions of one forward and backward pass."""
    count = min(2, data.batch_size)  # some networks normalise over the batch, and cannot train on one sample
    batch = collate([data.dataset("train")[0]] * count)
    batch = as_in_a_run(task, task.transfer_batch_to_device(batch, task.device, 0))
    with FlopCounterMode(display=False) as counter:
        torch.autograd.backward(task.step_loss(batch))
    task.zero_grad()
    return int(counter.get_total_flops()) // count


def benchmark(invocation: Invocation[BenchmarkSettings]) -> None:
    asked = invocation.settings
    with (
        Cluster(asked, invocation.request, always_connects(asked)) as cluster,
        tempfile.TemporaryDirectory() as scratch,
    ):
        own: list[Prepared] = []

        def decide() -> tuple[BenchmarkSettings, Plan]:
            if asked.run_dir:
                with claimed_folder(asked.run_dir, asked.task.name):
                    pass
            settings = _runnable(asked, Path(scratch))
            runnable = replace(invocation, settings=settings)
            decided = preparation.decide(runnable, cluster, RunFolder(Path(scratch)))
            own.append(fitted(paths.checked(decided, cluster), cluster, invocation.request))
            console.announce(preparation.headline(own[0], cluster))
            if untried := trial.candidates(own[0], cluster):
                own[0] = replace(own[0], plan=trial.run_trial(runnable, own[0], cluster, untried))
            return settings, own[0].plan

        settings, plan = cluster.share(decide)
        listing = share_listing(cluster, own[0].data if own else None)
        prepared = (
            own[0] if own else preparation.follow(replace(invocation, settings=settings), plan, listing)
        )
        result = _measure(prepared, settings, cluster)
        if cluster.rank == 0:
            _print(result)
            if asked.run_dir:
                RunFolder(asked.run_dir).write(
                    "result.json", {"status": "finished", "task": asked.task.name, **result}
                )


def _runnable(settings: BenchmarkSettings, scratch: Path) -> BenchmarkSettings:
    """Return settings that need neither weights nor data, since neither changes the time of a step."""
    changes: dict[str, Any] = {"from_scratch": True}
    if settings.preset == "full" and not names_data(settings.data):
        log.info(
            "No data was given, so the bundled data feeds the steps. Give data.root to time your loader too."
        )
        task = settings.task.subclass_of(Task)
        stand_ins: dict[str, Any] = {}
        if isinstance(task, HasStandIns):
            stand_ins = task.stand_ins(settings.task.arguments, scratch)
        changes["task"] = settings.task.with_known(stand_ins)
        changes["model"] = settings.model.with_known(stand_ins)
        changes["data"] = settings.data.with_known(stand_ins | {"demo": True})
    return settings.model_copy(update=changes)


def _measure(prepared: Prepared, settings: BenchmarkSettings, cluster: Cluster) -> dict[str, float]:
    plan = prepared.plan
    batching = plan.batching
    prepared.task.to(cluster.device)
    flops = flops_per_sample(prepared.task, prepared.data) * batching.total
    if cluster.accelerator == "cuda":
        torch.cuda.reset_peak_memory_stats()
    short = replace(plan, timing=replace(plan.timing, max_steps=WARM_UP_STEPS + settings.steps))
    pace = _Pace(cluster, settings.max_seconds)
    clock = StepClock()
    trainer = training_trainer(replace(prepared, plan=short), cluster, pace, [pace, clock])
    trainer.limit_val_batches = 0
    trainer.fit(prepared.task, datamodule=prepared.data)
    times = [seconds for seconds, _ in clock.warm()]
    seconds = statistics.median(times)
    return {
        "steps": len(times),
        "seconds_per_step": seconds,
        "fastest_step": min(times),
        "slowest_step": max(times),
        "first_step": clock.steps[0][0],
        "samples_per_second": batching.total / seconds,
        "data_wait": clock.recent(len(times))[1],
        "peak_memory_bytes": peak_memory(cluster.accelerator),
        "flops_per_second": flops / seconds,
    }


def _print(result: dict[str, float]) -> None:
    spread = " to ".join(console.number(result[key]) for key in ("fastest_step", "slowest_step"))
    rows = [
        [f"seconds per step (median of {result['steps']}; {spread})", result["seconds_per_step"]],
        ["first step, with any compiling (s)", result["first_step"]],
        ["samples per second", result["samples_per_second"]],
        ["waiting for data (%)", 100 * result["data_wait"]],
        ["peak memory per process (GB)", result["peak_memory_bytes"] / 1e9],
        ["GFLOP/s over all devices", result["flops_per_second"] / 1e9],
    ]
    log.info("%s", console.table(["", ""], rows))
