"""Measures a loop that is already running: its pace, and then what the device does in a step."""

import itertools
import json
import os
import signal
import time
from collections import Counter
from collections.abc import Generator, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch.profiler import DeviceType, ProfilerActivity, profile, supported_activities
from torch.utils._pytree import tree_map_only

from benchmarks.sides import autocast, count_flops
from taskzoo.commands.benchmark import peak_memory
from taskzoo.core.protocols import HasKernels, offers
from taskzoo.core.task import Task
from taskzoo.core.trainable import total_loss
from taskzoo.io.files import atomic_write

KERNELS_SHOWN = 10
PROFILED_STEPS = 2
LEAST_STEPS = 3


@dataclass
class Pace:
    samples_per_second: float
    first_step: float  # seconds from the start to its end
    peak_bytes: int
    busy: float | None = None
    launches: float = 0  # in a step
    kernels: list[tuple[str, float, float]] = field(default_factory=list)  # name, ms a step, launches a step
    flops_per_sample: float | None = None

    def write(self, folder: Path) -> None:
        with atomic_write(folder / "pace.json") as temporary:
            temporary.write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        file = folder / "pace.json"
        return cls(**json.loads(file.read_text())) if file.exists() else None

    def add_profile(self, spans: Iterable[tuple[float, float, str]], steps: int, samples: int) -> None:
        """`spans` are the start, the end (both in microseconds) and the name of all that the device ran."""
        totals: dict[str, float] = {}
        counts: Counter[str] = Counter()
        busy = 0.0
        reached = -float("inf")
        for start, end, name in sorted(spans):
            totals[name] = totals.get(name, 0) + end - start
            counts[name] += 1
            busy += max(0, end - max(start, reached))  # streams overlap
            reached = max(reached, end)
        # Against the pace without the profiler, which slows the host and hardly the device.
        self.busy = busy / 1e6 / samples * self.samples_per_second if counts else None
        self.launches = counts.total() / steps
        longest = sorted(totals, key=totals.__getitem__, reverse=True)[:KERNELS_SHOWN]
        self.kernels = [(name, totals[name] / 1e3 / steps, counts[name] / steps) for name in longest]


class Meter:
    """Call `step` after each step, until it returns the pace. The host waits for the GPU only between stretches."""

    def __init__(self, folder: Path, accelerator: str, seconds: float, started: float) -> None:
        self.folder = folder
        self.accelerator = accelerator
        self.seconds = seconds
        self._stages = self._measure(started)
        next(self._stages)

    def step(self, samples: int) -> Pace | None:
        try:
            return self._stages.send(samples)
        except StopIteration as end:
            pace: Pace = end.value
            return pace

    def _now(self) -> float:
        if self.accelerator == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def _stretch(self, least_steps: int, seconds: float) -> Generator[None, int, tuple[int, int, float]]:
        """Let steps pass. Return their number, their samples and their seconds."""
        start = self._now()
        samples = 0
        for steps in itertools.count(1):
            samples += yield
            if steps >= least_steps and time.perf_counter() - start >= seconds:
                break
        return steps, samples, self._now() - start

    def _measure(self, started: float) -> Generator[None, int, Pace]:
        yield
        first_step = time.time() - started
        yield from self._stretch(LEAST_STEPS, self.seconds)  # a loader has filled its queue meanwhile
        _, samples, seconds = yield from self._stretch(LEAST_STEPS, self.seconds)
        on_gpu = self.accelerator == "cuda"
        # Reserved, since a recorded step's memory does not count as allocated.
        memory = torch.cuda.memory_reserved() if on_gpu else peak_memory("cpu")
        pace = Pace(samples / seconds, first_step, memory)
        pace.write(self.folder)  # already, as the profiler needs more of the driver than the run does
        os.environ["TEARDOWN_CUPTI"] = "0"  # as torch sets it beside CUDA graphs of its own
        sees_gpu = on_gpu and ProfilerActivity.CUDA in supported_activities()
        with profile(activities=[ProfilerActivity.CUDA if sees_gpu else ProfilerActivity.CPU]) as profiler:
            steps, samples, _ = yield from self._stretch(PROFILED_STEPS, 0)
        device = DeviceType.CUDA if on_gpu else DeviceType.CPU
        spans = [
            (event.time_range.start, event.time_range.end, event.name)
            for event in profiler.events()
            if event.device_type == device and not (event.is_user_annotation or event.cpu_parent)
        ]
        pace.add_profile(spans, steps, samples)
        pace.write(self.folder)
        return pace


class Metering(Callback):
    """Measures a real `train` or `predict`, and then stops it as a scheduler would."""

    recordable = True  # or the run would do without CUDA graphs

    def __init__(self, folder: str, precision: str, seconds: float, started: float) -> None:
        self.arguments = Path(folder), seconds, started
        self.precision = precision
        self.meter: Meter | None = None

    def setup(self, trainer: Trainer, _task: LightningModule, stage: str) -> None:
        folder, seconds, started = self.arguments
        self.meter = Meter(folder, trainer.strategy.root_device.type, seconds, started)

    def on_train_batch_end(
        self, trainer: Trainer, task: LightningModule, _outputs: Any, batch: Any, index: int
    ) -> None:
        parts = trainer.accumulate_grad_batches
        if self.meter and (index + 1) % parts == 0 and (pace := self.meter.step(parts * len(batch.name))):
            pace.flops_per_sample = self._count_flops(task, batch)
            pace.write(self.meter.folder)
            self._stop()

    def on_predict_batch_end(
        self, _trainer: Trainer, _task: LightningModule, _outputs: Any, batches: Any, *_: Any
    ) -> None:
        if self.meter and batches and self.meter.step(sum(len(batch.name) for batch in batches)):
            self._stop()

    def _stop(self) -> None:
        self.meter = None
        signal.raise_signal(signal.SIGTERM)

    def _count_flops(self, task: LightningModule, batch: Any) -> int:
        """On the plain path, since the counter cannot see into kernels; on one sample, as little memory is left."""
        assert isinstance(task, Task)
        if offers(task.model, HasKernels):
            task.model.use_kernels(False)
        first = tree_map_only(torch.Tensor, lambda tensor: tensor[:1], batch)

        def loss() -> torch.Tensor:
            with autocast(task.device.type, self.precision):
                return total_loss(task.loss(first))

        with torch.compiler.set_stance("force_eager"):
            return count_flops(loss)
