"""One contestant of a benchmark, in a process of its own: its allocator settings and memory are its own."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.case import Case
from benchmarks.worker import Worker
from taskzoo.commands.benchmark import peak_memory
from taskzoo.core.kernels import inference_kernels
from taskzoo.core.step.gradients import clip_gradients, step_if_finite
from taskzoo.core.trainable import total_loss
from taskzoo.engine import hardware
from taskzoo.engine.blocks import wrap_blocks

RATE = 1e-5
AGREEMENT = 1e-3


class Answer(NamedTuple):
    loss: float
    output: list[float]  # a sample of it; empty where inference is not compared


@dataclass(frozen=True)
class Setting:
    ours: bool
    precision: str = "32"
    compiled: bool = False

    def __str__(self) -> str:
        return f"{'ours' if self.ours else 'peer'}, {self.precision}{', compiled' * self.compiled}"


def load_case(task: str, tiny: bool = False) -> Case:
    case: Case = import_module(f"benchmarks.cases.{task}").make_case(tiny)
    return case


def timed(work: Callable[[], object], accelerator: str) -> float:
    start = time.perf_counter()
    work()
    if accelerator == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


class Contestant:
    def __init__(self, task_name: str, setting: Setting, accelerator: str, tiny: bool = False) -> None:
        torch.manual_seed(0)
        self.case = load_case(task_name, tiny)
        self.setting = setting
        self.accelerator = accelerator
        self.last_loss = torch.tensor(torch.nan)
        task = self.case.task()
        self.loss: Callable[[Any], torch.Tensor]
        self.infer: Callable[[Any], Any]
        self.batch = self._fresh_batch()
        if setting.ours:
            self.module: Any = task.to(accelerator)
            self.loss = lambda batch: total_loss(task.loss(batch))
            self.infer = lambda batch: self.case.infer and self.case.infer(task, batch)
            trained = [each for each in task.model.parameters() if each.requires_grad]
        else:
            peer = self.case.peer(task)
            for frozen in peer.frozen:
                frozen.to(accelerator)
            self.module, self.loss = peer.trained.to(accelerator), peer.loss
            self.infer = lambda batch: peer.infer and peer.infer(batch)
            trained = list(peer.trained.parameters())
        self.optimizer = torch.optim.Adam(trained, RATE, fused=True if setting.ours else None)

    def _fresh_batch(self) -> Any:
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.accelerator), self.case.batch())

    def answer(self) -> Answer:
        """The loss and the output in eval mode and true float32, by which the sides are seen to agree."""
        self.module.eval()
        with torch.no_grad(), inference_kernels():
            output = self.infer(self.batch)
            sample = [] if output is None else output.flatten()[::97].tolist()
            return Answer(float(self.loss(self.batch)), sample)

    def time_inference(self) -> float:
        self.module.eval()
        if self.setting.ours:
            hardware.tune_for_inference(self.accelerator)
        with torch.no_grad():
            return timed(lambda: self.infer(self.batch), self.accelerator)

    def count_flops(self) -> int:
        self.module.train()
        with FlopCounterMode(display=False) as counter:
            torch.autograd.backward(self.loss(self.batch))
        self.optimizer.zero_grad()
        return int(counter.get_total_flops())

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
        elif self.setting.compiled:
            self.module.compile()

    def time_step(self) -> float:
        return timed(self._step, self.accelerator)

    def _step(self) -> None:
        batch = self._fresh_batch() if self.case.fresh_batches else self.batch
        precision = self.setting.precision
        with torch.autocast(self.accelerator, hardware.DTYPES[precision], enabled=precision != "32"):
            loss = self.loss(batch)
        self.last_loss = loss.detach()
        self.optimizer.zero_grad()
        torch.autograd.backward(loss)
        if self.setting.ours:
            step_if_finite(self.optimizer, clip_gradients(self.optimizer, clip=None))
        else:
            self.optimizer.step()

    def peak_memory(self) -> int:
        return peak_memory(self.accelerator)


def start_side(task: str, setting: Setting, accelerator: str) -> Worker:
    """Return a Contestant in a process of its own."""
    return Worker(partial(Contestant, task, setting, accelerator))


def disagreement(ours: Answer, theirs: Answer) -> str | None:
    """Say how two sides' answers differ, or return None if they compute the same function."""
    gap = max((abs(a - b) for a, b in zip(ours.output, theirs.output, strict=True)), default=0.0)
    if abs(ours.loss - theirs.loss) <= AGREEMENT * abs(theirs.loss) and gap <= AGREEMENT:
        return None
    return f"the sides differ (loss {ours.loss} against {theirs.loss}; outputs by {gap})"
