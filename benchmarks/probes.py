"""Callbacks that measure a real `train` command from the inside, and the means to run one with them."""

import copy
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from taskzoo.core.distributed import gather_objects
from taskzoo.core.task import Task
from taskzoo.core.trainable import total_loss
from taskzoo.engine.distributed.processes import command_line

WARM_UP_STEPS = 3


def train(*arguments: str) -> float:
    """Run the command quietly and offline, where it can import this package's callbacks. Return its seconds."""
    env = os.environ | {"WANDB_MODE": "offline", "PYTHONPATH": str(Path(__file__).parents[1])}
    start = time.perf_counter()
    subprocess.run([*command_line("train"), *arguments], check=True, env=env, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def added(callback: type[Callback], file: Path) -> list[str]:
    """Return the settings that add a probe, which writes to `file`."""
    return [f"+callbacks.probe._target_={__name__}.{callback.__name__}", f"+callbacks.probe.file={file}"]


def probe(callback: type[Callback], *arguments: str) -> dict[str, float]:
    """Train with `callback`, and return what it found."""
    with tempfile.TemporaryDirectory() as folder:
        found = Path(folder, "found.json")
        train(*arguments, *added(callback, found), "trainer.limit_val_batches=1", f"run_dir={folder}/run")
        return dict(json.loads(found.read_text()))


class Probe(Callback):
    def __init__(self, file: str) -> None:
        self.file = Path(file)

    def found(self, **values: float) -> None:
        self.file.write_text(json.dumps(values))


class Validations(Probe):
    """The step, the time and the scores of each validation."""

    def __init__(self, file: str) -> None:
        super().__init__(file)
        self.seen: list[dict[str, float]] = []

    def on_validation_end(self, trainer: Trainer, _task: LightningModule) -> None:
        if not trainer.sanity_checking:
            scores = {name: float(value) for name, value in trainer.callback_metrics.items()}
            self.seen.append(scores | {"step": trainer.global_step, "time": time.time()})
            self.file.write_text(json.dumps(self.seen))


def storage_bytes(tensors: Iterable[Tensor | None]) -> int:
    storages = (tensor.untyped_storage() for tensor in tensors if tensor is not None)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class HeldMemory(Probe):
    """The most weights and optimizer state that any rank holds."""

    def on_before_optimizer_step(self, trainer: Trainer, task: LightningModule, _optimizer: Any) -> None:
        outer: Any = trainer.optimizers[0]
        inner = getattr(outer, "optim", getattr(outer, "optimizer", outer))
        assert isinstance(task, Task)
        parameters = list(task.model.parameters())
        masters = [
            *getattr(outer, "single_partition_of_fp32_groups", ()),
            *getattr(outer, "fp32_partitioned_groups_flat", ()),
        ]
        held = {
            "weights": storage_bytes([*(getattr(each, "ds_tensor", each) for each in parameters), *masters]),
            "optimizer": storage_bytes(each for state in inner.state.values() for each in state.values()),
        }
        ranks = gather_objects(held)
        if trainer.is_global_zero:
            self.found(**{key: max(rank[key] for rank in ranks) for key in held})


class BareLoop(Probe):
    """After each of the run's steps, takes one of a bare loop over a copy of the task and a cached batch."""

    def setup(self, trainer: Trainer, task: LightningModule, stage: str) -> None:
        assert isinstance(task, Task)
        without_trainer = {id(trainer): None}
        self.copy = copy.deepcopy(task, without_trainer).to(trainer.strategy.root_device)
        self.optimizer = task.optimization.make_optimizer(list(self.copy.model.parameters()))
        self.ratios: dict[str, list[float]] = {}
        self.resumed = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, task: LightningModule, _outputs: Any, batch: Any, _index: int
    ) -> None:
        paused = self._now(task)
        with trainer.precision_plugin.train_step_context():
            loss = total_loss(self.copy.loss(batch))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        ratio = (paused - self.resumed) / (self._now(task) - paused)
        if trainer.global_step > WARM_UP_STEPS:
            # The first epoch also decodes each file into the cache.
            part = "later epochs" if trainer.current_epoch else "first epoch"
            self.ratios.setdefault(part, []).append(ratio)
        self.resumed = time.perf_counter()

    @staticmethod
    def _now(task: LightningModule) -> float:
        if task.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def on_train_end(self, *_: Any) -> None:
        # A step is compared with the bare one beside it, as the machine's speed drifts.
        self.found(**{name: statistics.median(ratios) - 1 for name, ratios in self.ratios.items()})
