"""Times training steps. The sides of a group get ready together, which may mean compiling, and then take the
device one by one."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch

from benchmarks.gpu_report.checks import LOSS_TOLERANCE
from benchmarks.gpu_report.machine import START_METHOD, Machine
from benchmarks.gpu_report.page import Outcome, Page, Timing, Verdict
from benchmarks.sides import Answer, Contestant, Setting, disagreement, load_case
from benchmarks.worker import Failed, OutOfTime, Worker
from taskzoo.engine import hardware

WARM_UP_STEPS = 3
TIMED_STEPS = (3, 20)  # the least and the most
TIMED_SECONDS = 2
SECONDS_KEPT_PER_SIDE = 2 * TIMED_SECONDS


class Ready(NamedTuple):
    answer: Answer
    first_step: float
    first_loss: float


class TimedSide(Contestant):
    def get_ready(self) -> Ready:
        answer = self.answer()
        self.begin_training()
        ready = Ready(answer, self.time_step(), float(self.last_loss))
        for _ in range(WARM_UP_STEPS - 1):
            self.time_step()
        if self.accelerator == "cuda":
            torch.cuda.empty_cache()  # the others need the room
            torch.cuda.reset_peak_memory_stats()  # tuning tries large workspaces
        return ready

    def measure(self) -> tuple[list[float], int]:
        self.time_step()  # which fills the cache again
        least, most = TIMED_STEPS
        seconds: list[float] = []
        while len(seconds) < least or (len(seconds) < most and sum(seconds) < TIMED_SECONDS):
            seconds.append(self.time_step())
        return seconds, self.peak_memory()


class Timer:
    def __init__(self, page: Page, machine: Machine, tiny: bool) -> None:
        self.page = page
        self.machine = machine
        self.tiny = tiny
        #: For each task, the first side that got ready. The others must compute what it does.
        self.references: dict[str, Ready] = {}

    def obstacle(self, task: str, setting: Setting) -> str | None:
        """Say why this side cannot run here."""
        package = load_case(task).peer_package
        if not setting.ours and package and not find_spec(package):
            return f"{package} is not installed; the peers extra has it"
        if setting.compiled and (missing := hardware.missing_compiler(self.machine.accelerator)):
            return f"compiling needs {missing}"
        return None

    def time(self, sides: Sequence[tuple[str, Setting]], deadline: float) -> None:
        """Time those of `sides` that can run, as many at once as the machine takes."""
        sides = [side for side in sides if not self.obstacle(*side)]
        for first in range(0, len(sides), self.machine.jobs):
            group = sides[first : first + self.machine.jobs]
            if time.monotonic() < deadline - SECONDS_KEPT_PER_SIDE * len(group):
                self._time_group(group, deadline)

    def _time_group(self, sides: Sequence[tuple[str, Setting]], deadline: float) -> None:
        with ExitStack() as stack:
            workers = {}
            for side in sides:
                build = partial(TimedSide, *side, self.machine.accelerator, self.tiny)
                workers[side] = stack.enter_context(Worker(build, START_METHOD))
                workers[side].ask("get_ready")
            ready: dict[tuple[str, Setting], Ready] = {}
            for side, worker in workers.items():
                try:
                    ready[side] = worker.answer(deadline - SECONDS_KEPT_PER_SIDE * len(sides))
                except (Failed, OutOfTime) as error:
                    self._give_up(side, worker, error)
            for (task, setting), each in ready.items():
                try:
                    seconds, peak = workers[task, setting].call("measure", deadline)
                except (Failed, OutOfTime) as error:
                    self._give_up((task, setting), workers[task, setting], error)
                    continue
                timing = Timing(setting, seconds, each.first_step, peak)
                problem = _difference(each, self.references.setdefault(task, each), setting)
                self.page.note(
                    task, setting, Outcome(Verdict.FAILED if problem else Verdict.PASSED, problem, timing)
                )

    def _give_up(self, side: tuple[str, Setting], worker: Worker, error: Exception) -> None:
        worker.close()
        self.page.note(*side, Outcome.of(error))


def _difference(found: Ready, wanted: Ready, setting: Setting) -> str:
    if not math.isfinite(found.first_loss):
        return f"the first loss is {found.first_loss}"
    if setting.ours and not math.isclose(found.first_loss, wanted.first_loss, rel_tol=LOSS_TOLERANCE):
        return f"the first loss is {found.first_loss:.4g}, and uncompiled it is {wanted.first_loss:.4g}"
    return disagreement(wanted.answer, found.answer) or ""
