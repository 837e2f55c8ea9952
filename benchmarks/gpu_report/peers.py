"""Times a recipe's peer on a batch that is already on the device, so that it never waits for a loader."""

import gc
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from benchmarks.case import Case, Shape
from benchmarks.gpu_report.machine import Machine
from benchmarks.gpu_report.meter import Meter, Pace
from benchmarks.gpu_report.recipes import Recipe
from benchmarks.sides import RATE, Answer, autocast, count_flops, disagreement, on_device
from benchmarks.worker import Failed
from taskzoo.core.kernels import inference_kernels
from taskzoo.core.task import AnyTask
from taskzoo.core.trainable import total_loss


class PeerRun:
    """Untuned, a peer runs as its authors run it: eagerly, in float32 and with torch's defaults."""

    def __init__(self, recipe: Recipe, machine: Machine, folder: Path, is_tuned: bool) -> None:
        self.started = time.time()
        self.machine = machine
        self.folder = folder
        self.is_tuned = is_tuned
        torch.manual_seed(0)
        assert recipe.make_case is not None
        self.case: Case = recipe.make_case(machine.is_tiny)
        self.step, self.call = (self.case.shape,) * 2 if machine.is_tiny else (recipe.step, recipe.call)
        self.precision = machine.precision if is_tuned else "32"
        self.peer = self.case.peer(task := self.case.task())
        for network in (self.peer.trained, *self.peer.frozen):
            network.to(machine.accelerator)
            for parameter in network.parameters() if is_tuned else ():
                parameter.data = _channels_last(parameter.data)
                parameter.requires_grad &= network is self.peer.trained
        self._require_agreement(task)
        if is_tuned:
            torch.backends.cudnn.benchmark = True
            torch.set_float32_matmul_precision("high")

    def _require_agreement(self, task: AnyTask) -> None:
        self.peer.trained.eval()
        task.to(self.machine.accelerator).eval()
        batch = self._batch(self.step._replace(samples=1))
        with torch.no_grad(), inference_kernels():
            losses = total_loss(task.loss(batch)), self.peer.loss(batch)
        task.cpu()
        if difference := disagreement(*(Answer(float(loss), []) for loss in losses)):
            raise Failed(difference)

    def _batch(self, shape: Shape) -> Any:
        batch = on_device(self.case.batch(shape), self.machine.accelerator)
        return tree_map_only(torch.Tensor, _channels_last, batch) if self.is_tuned else batch

    def _run(self, function: Callable[[Any], torch.Tensor], batch: Any) -> torch.Tensor:
        with autocast(self.machine.accelerator, self.precision):
            return function(batch)

    def _compiled(self, function: Callable[[Any], torch.Tensor]) -> Callable[[Any], torch.Tensor]:
        return torch.compile(function, dynamic=False) if self.is_tuned else function

    def _measure(self, step: Callable[[], torch.Tensor], samples: int) -> Pace:
        meter = Meter(self.folder, self.machine.accelerator, self.machine.stretch_seconds, self.started)
        if not step().isfinite().all():
            raise Failed("The peer's first result is not finite.")
        while not (pace := meter.step(samples)):
            step()
        return pace

    def train(self) -> str:
        trained = self.peer.trained.train()
        optimizer = torch.optim.Adam(trained.parameters(), RATE, fused=self.is_tuned or None)
        one = self._batch(self.step._replace(samples=1))
        flops = count_flops(lambda: self._run(self.peer.loss, one))

        def step(loss: Callable[[Any], torch.Tensor], batch: Any) -> torch.Tensor:
            optimizer.zero_grad()
            for _ in range(self.step.samples // len(batch.name)):
                torch.autograd.backward(value := self._run(loss, batch))
            optimizer.step()
            return value

        batch = self._largest_batch(lambda batch: step(self.peer.loss, batch))
        loss = self._compiled(self.peer.loss)
        pace = self._measure(lambda: step(loss, batch), self.step.samples)
        pace.flops_per_sample = flops
        pace.write(self.folder)
        return f"batch {len(batch.name)} x {self.step.samples // len(batch.name)}, {self.case.peer_name}"

    def _largest_batch(self, step: Callable[[Any], object]) -> Any:
        """Return the largest micro-batch that fits. It takes two steps, as Adam's state comes with the first."""
        total = self.step.samples
        for size in (each for each in range(total, 0, -1) if total % each == 0):
            batch = self._batch(self.step._replace(samples=size))
            try:
                step(batch)
                step(batch)
                return batch
            except torch.OutOfMemoryError:
                pass
            gc.collect()  # after the handler, whose traceback holds the activations
            torch.cuda.empty_cache()
        raise Failed("Not even one sample fits in the device's memory.")

    @torch.no_grad()
    def predict(self) -> str:
        self.peer.trained.eval()
        batch = self._batch(self.call)
        infer = self._compiled(self.peer.infer)

        def step() -> torch.Tensor:
            return [self._run(infer, batch) for _ in range(self.peer.calls_per_result)][-1]

        self._measure(step, self.call.samples)
        return f"the network alone, on {self.call}"


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    """Not by `Module.to`, which stops at StyleGAN2's weights of five axes."""
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor
