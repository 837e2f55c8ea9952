"""The `benchmark` command: a few real training steps, timed."""

import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from pytorch_lightning import Callback, Trainer
from torch.utils.flop_counter import FlopCounterMode

from taskzoo.core.loading import collate
from taskzoo.core.trainable import total_loss
from taskzoo.engine import build, console, preparation
from taskzoo.engine.callbacks.clock import WARM_UP_STEPS, StepClock
from taskzoo.engine.cluster import Cluster
from taskzoo.engine.config.checks import check_config
from taskzoo.engine.config.nested import Config
from taskzoo.engine.config.request import Request
from taskzoo.engine.config.settings import names_data
from taskzoo.engine.preparation import Built, Decisions
from taskzoo.engine.run_folder import RunFolder, claimed_folder
from taskzoo.engine.strategies.choose import training_trainer
from taskzoo.engine.weights import Weights
from taskzoo.errors import check_at_least

log = logging.getLogger(__name__)


class _Pace(Callback):
    """Makes each step wait for the GPU, so that its time is its own, and ends the run when time is up."""

    def __init__(self, cluster: Cluster, seconds: float) -> None:
        self.cluster, self.seconds, self.deadline = cluster, seconds, 0.0

    def on_train_batch_end(self, trainer: Trainer, task: Any, _outputs: Any, _batch: Any, index: int) -> None:
        if not task.ends_step(index):
            return
        if self.cluster.accelerator == "cuda":
            torch.cuda.synchronize()
        if trainer.global_step == 1:  # which may have compiled
            self.deadline = time.monotonic() + self.seconds
        else:
            trainer.should_stop = bool(self.cluster.largest([time.monotonic() > self.deadline])[0])


def peak_memory(accelerator: str) -> int:
    """Bytes of this process: tensors on its GPU, or else all that was resident."""
    if accelerator == "cuda":
        return torch.cuda.max_memory_allocated()
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def flops_per_sample(built: Built) -> int:
    """Count the matrix products and convolutions of one forward and backward pass."""
    task, batch = built.task, collate([built.data.dataset("train")[0]])
    with FlopCounterMode(display=False) as counter:
        torch.autograd.backward(total_loss(task.loss(task.transfer_batch_to_device(batch, task.device, 0))))
    task.zero_grad()
    return int(counter.get_total_flops())


def benchmark(request: Request, config: Config, weights: Weights | None) -> None:
    check_config(config, "benchmark")
    check_at_least("steps", config["steps"])
    if lacks_data := not names_data(config) and config["preset"] == "full":
        log.info(
            "No data was given, so the bundled data feeds the steps. Give data.root to time your loader too."
        )
        config["data"]["demo"] = True
    config["from_scratch"] = True  # weights do not change the time
    output = config["run_dir"]
    connect = config["strategy"]["name"] != "auto"
    with Cluster(config, request, connect) as cluster, tempfile.TemporaryDirectory() as scratch:
        own: list[Built] = []

        def decide() -> Decisions:
            if output:
                with claimed_folder(config, resuming=False):
                    pass
            if lacks_data:
                stand_ins = build.task_class(config).stand_ins(config["task"], Path(scratch))
                build.pass_on(config, stand_ins, to=("task", "model", "data"))
            decisions, built = preparation.decide(config, cluster, RunFolder(Path(scratch)), weights, request)
            own.append(built)
            return decisions

        decisions = cluster.share(decide)
        built = own[0] if own else preparation.follow(decisions, cluster, weights, request)
        console.announce(preparation.headline(decisions, built, cluster))
        result = _measure(decisions, built, cluster)
        if cluster.rank == 0:
            _print(result)
            if output:
                RunFolder(Path(output)).write(
                    "result.json", {"status": "finished", "task": config["task"]["name"], **result}
                )


def _measure(decisions: Decisions, built: Built, cluster: Cluster) -> dict[str, float]:
    config, batching, clock = decisions.config, decisions.plan.batching, StepClock()
    built.task.to(cluster.device)
    flops = flops_per_sample(built) * batching.total
    if cluster.accelerator == "cuda":
        torch.cuda.reset_peak_memory_stats()
    callbacks = [_Pace(cluster, config["max_seconds"]), clock]
    trainer = training_trainer(
        config, cluster, built.task, batching, callbacks, WARM_UP_STEPS + config["steps"]
    )
    trainer.limit_val_batches = 0
    trainer.fit(built.task, datamodule=built.data)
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
