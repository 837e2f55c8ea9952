"""One side of a comparison of training steps: ours, or the peer."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.case import Case
from taskzoo.commands.benchmark import peak_memory
from taskzoo.core.kernels import inference_kernels
from taskzoo.core.step.gradients import clip_gradients, step_if_finite
from taskzoo.core.trainable import total_loss
from taskzoo.engine import hardware
from taskzoo.engine.blocks import wrap_blocks

RATE = 1e-5
AGREEMENT = 1e-3

BatchT = TypeVar("BatchT")


class Answer(NamedTuple):
    loss: float
    output: list[float]  # a sample of it; empty where inference is not compared


@dataclass(frozen=True)
class Setting:
    ours: bool
    precision: str = "32"
    compiled: bool = False

    def __str__(self) -> str:
        return f"{'float32' if self.precision == '32' else self.precision}{', compiled' * self.compiled}"


def load_case(task: str, tiny: bool = False) -> Case:
    case: Case = import_module(f"benchmarks.cases.{task}").make_case(tiny)
    return case


def timed(work: Callable[[], object], accelerator: str) -> float:
    start = time.perf_counter()
    work()
    if accelerator == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def matmul_peak(accelerator: str, precision: str, side: int) -> float:
    """The best FLOP/s of a large matrix product, as torch's BLAS and as a 1 x 1 convolution runs it."""
    matrix = torch.randn(side, side, device=accelerator, dtype=hardware.DTYPES[precision])
    pixels, kernel = matrix.view(1, 64, -1, side).permute(0, 3, 1, 2), matrix[:, :, None, None]
    routes = (lambda: matrix @ matrix, lambda: torch.conv2d(pixels, kernel))
    return 2 * side**3 / min(timed(route, accelerator) for route in routes for _ in range(5))


def autocast(accelerator: str, precision: str) -> torch.autocast:
    return torch.autocast(accelerator, hardware.DTYPES[precision], enabled=precision != "32")


def on_device(batch: BatchT, accelerator: str) -> BatchT:
    moved: BatchT = tree_map_only(torch.Tensor, lambda tensor: tensor.to(accelerator), batch)
    return moved


def count_flops(loss: Callable[[], torch.Tensor]) -> int:
    """Count the matrix products and convolutions of `loss` and its backward pass, which leaves gradients."""
    with FlopCounterMode(display=False) as counter:
        torch.autograd.backward(loss())
    return int(counter.get_total_flops())


class Contestant:
    def __init__(self, case: Case, setting: Setting, accelerator: str = "cpu") -> None:
        torch.manual_seed(0)
        self.case = case
        self.setting = setting
        self.accelerator = accelerator
        task = case.task()
        self.loss: Callable[[Any], torch.Tensor]
        self.infer: Callable[[Any], Any]
        self.batch = self._fresh_batch()
        if setting.ours:
            self.module: Any = task.to(accelerator)
            self.loss = lambda batch: total_loss(task.loss(batch))
            self.infer = lambda batch: case.infer and case.infer(task, batch)
            trained = [each for each in task.model.parameters() if each.requires_grad]
        else:
            peer = case.peer(task)
            for frozen in peer.frozen:
                frozen.to(accelerator)
            self.module, self.loss, self.infer = peer.trained.to(accelerator), peer.loss, peer.infer
            trained = list(peer.trained.parameters())
        self.optimizer = torch.optim.Adam(trained, RATE, fused=True if setting.ours else None)

    def _fresh_batch(self) -> Any:
        return on_device(self.case.batch(self.case.shape), self.accelerator)

    def answer(self) -> Answer:
        """The loss and the output in eval mode and true float32, by which the sides are seen to agree."""
        self.module.eval()
        with torch.no_grad(), inference_kernels():
            sample = self.infer(self.batch).flatten()[::97].tolist() if self.case.infer else []
            return Answer(float(self.loss(self.batch)), sample)

    def time_inference(self) -> float:
        if self.setting.ours:
            hardware.tune_for_inference(self.accelerator)
        with torch.no_grad():
            return timed(lambda: self.infer(self.batch), self.accelerator)

    def count_flops(self) -> int:
        self.module.train()
        return count_flops(lambda: self._loss(self.batch))

    def begin_training(self) -> None:
        self.module.train()
        if self.setting.ours:
            hardware.tune_for_training(self.accelerator, deterministic=False)
            wrap_blocks(
                self.module.model,
                self.setting.compiled,
                checkpoint_them=False,
                accelerator=self.accelerator,
                frozen=self.module.network_set.frozen,
            )

    def time_step(self) -> float:
        return timed(self._step, self.accelerator)

    def _loss(self, batch: Any) -> torch.Tensor:
        with autocast(self.accelerator, self.setting.precision):
            return self.loss(batch)

    def _step(self) -> None:
        loss = self._loss(self._fresh_batch() if self.case.fresh_batches else self.batch)
        self.optimizer.zero_grad()
        torch.autograd.backward(loss)
        if self.setting.ours:
            step_if_finite(self.optimizer, clip_gradients(self.optimizer, clip=None))
        else:
            self.optimizer.step()

    def peak_memory(self) -> int:
        return peak_memory(self.accelerator)


def disagreement(ours: Answer, theirs: Answer) -> str | None:
    """Say how two sides' answers differ, or return None if they compute the same function."""
    gap = max((abs(a - b) for a, b in zip(ours.output, theirs.output, strict=True)), default=0.0)
    if abs(ours.loss - theirs.loss) <= AGREEMENT * abs(theirs.loss) and gap <= AGREEMENT:
        return None
    return f"the sides differ (loss {ours.loss} against {theirs.loss}; outputs by {gap})"
