"""One contestant of a benchmark, in a process of its own: its allocator settings and memory are its own."""

import multiprocessing
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.case import Case
from taskzoo.commands.benchmark import peak_memory
from taskzoo.core.trainable import total_loss
from taskzoo.engine import hardware
from taskzoo.engine.blocks import wrap_blocks
from taskzoo.engine.distributed.precision import step_if_finite

RATE = 1e-5


@dataclass(frozen=True)
class Setting:
    ours: bool
    precision: str = "32"
    compiled: bool = False

    def __str__(self) -> str:
        return f"{'ours' if self.ours else 'peer'}, {self.precision}{', compiled' * self.compiled}"


def load_case(task: str) -> Case:
    case: Case = import_module(f"benchmarks.cases.{task}").CASE
    return case


def timed(work: Callable[[], object], accelerator: str) -> float:
    start = time.perf_counter()
    work()
    if accelerator == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


class Contestant:
    def __init__(self, task_name: str, setting: Setting, accelerator: str) -> None:
        torch.manual_seed(0)
        self.case, self.setting, self.accelerator = load_case(task_name), setting, accelerator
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

    def answer(self) -> tuple[float, list[float]]:
        """The loss and a sample of the output in eval mode, by which the sides are seen to agree."""
        self.module.eval()
        with torch.no_grad():
            output = self.infer(self.batch)
            return float(self.loss(self.batch)), [] if output is None else output.flatten()[::97].tolist()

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
            wrap_blocks(self.module.model, self.setting.compiled, checkpoint_them=False)

    def time_step(self) -> float:
        return timed(self._step, self.accelerator)

    def _step(self) -> None:
        batch, precision = (
            self._fresh_batch() if self.case.fresh_batches else self.batch,
            self.setting.precision,
        )
        with torch.autocast(self.accelerator, hardware.DTYPES[precision], enabled=precision != "32"):
            loss = self.loss(batch)
        self.optimizer.zero_grad()
        torch.autograd.backward(loss)
        if self.setting.ours:
            step_if_finite(self.optimizer, clip=None)
        else:
            self.optimizer.step()

    def peak_memory(self) -> int:
        return peak_memory(self.accelerator)


def _serve(connection: Connection, *arguments: Any) -> None:
    warnings.simplefilter("ignore")
    contestant = Contestant(*arguments)
    while method := connection.recv():
        connection.send(getattr(contestant, method)())


class Side:
    """Calls a Contestant's methods in its process."""

    def __init__(self, task: str, setting: Setting, accelerator: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, task, setting, accelerator))
        self.process.start()
        theirs.close()

    def call(self, method: str) -> Any:
        self.connection.send(method)
        return self.connection.recv()

    def close(self) -> None:
        if self.process.is_alive():
            self.connection.send(None)
        self.process.join()
