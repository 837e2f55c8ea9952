"""Checks and times taskzoo on this machine's GPU, and writes one Markdown file that you can send us.

It uses no network, and ends within its time limit: what matters most runs first, and the rest is marked.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from benchmarks.gpu_report.checks import TITLES, Checks
from benchmarks.gpu_report.machine import START_METHOD, Machine, Probe, prepare_forking, software
from benchmarks.gpu_report.page import Outcome, Page, Verdict
from benchmarks.gpu_report.timing import Timer
from benchmarks.sides import Setting, load_case
from benchmarks.worker import Failed, OutOfTime, Worker, answering
from taskzoo.engine import hardware
from taskzoo.engine.config import tree

DEFAULT_SECONDS = 530  # which leaves 10 of 9 minutes for ending
#: The shares of the time limit by whose end each stage must be done. Compiling gets what is left.
FIRST_CHECKS_END = 0.4
EAGER_STEPS_END = 0.65
LATER_CHECKS_END = 0.75
SHARE_FOR_ONE_TASK = 0.15  # of the uncompiled steps, so that one that hangs leaves time for the others
#: These have the most graphs to compile, so they go last where not all tasks can compile at once.
SLOW_TO_COMPILE = ("diffusion", "keypoints")

Check = tuple[str, str]  # a task, and a method of `Checks`


def _options() -> argparse.Namespace:
    known = tree.options("task")
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("tasks", nargs="*", default=known, help=f"of {', '.join(known)}; by default, all")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    parser.add_argument(
        "--seconds", type=int, default=DEFAULT_SECONDS, help="time limit; default: %(default)s"
    )
    parser.add_argument("--jobs", type=int, help="processes on the GPU at once; by default, as many as fit")
    parser.add_argument("--tiny", action="store_true", help="time tiny networks, only to try the report out")
    parser.add_argument("--cpu", action="store_true", help="do that on the CPU")
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(known):
        parser.error(f"{min(unknown)} is not a task. Choose from: {', '.join(known)}.")
    if options.seconds < 1 or (options.jobs is not None and options.jobs < 1):
        parser.error("--seconds and --jobs must be at least 1.")
    if options.output.is_dir() or not os.access(options.output.parent, os.W_OK):
        parser.error(f"--output {options.output} must be a file in a folder that you can write to.")
    return options


class Report:
    def __init__(self, page: Page, machine: Machine, options: argparse.Namespace, scratch: Path) -> None:
        self.page = page
        self.machine = machine
        self.tasks: list[str] = list(dict.fromkeys(options.tasks))
        self.seconds: int = options.seconds
        self.scratch = scratch
        self.timer = Timer(page, machine, options.tiny or options.cpu)

    def run(self) -> None:
        """Note every row as waiting, and then work through them in the order of their importance."""
        first = self._list_checks(["trains", "resumes", "never_waits"], [("sr", "many_windows")])
        later = self._list_checks(["other_precisions"], [("keypoints", "two_devices"), ("sr", "graphs")])
        timed = self._list_checks([], [("sr", "window_kernel")])
        ours, peer = (Setting(is_ours, self.machine.precision) for is_ours in (True, False))
        compiled = [replace(each, compiled=True) for each in (ours, peer)]
        self._list_timings([ours, compiled[0], peer, compiled[1]])
        self._run_checks(first, self._deadline(FIRST_CHECKS_END))
        for task in self.tasks:
            deadline = min(
                self._deadline(EAGER_STEPS_END), time.monotonic() + SHARE_FOR_ONE_TASK * self.seconds
            )
            self.timer.time([(task, ours), (task, peer)], deadline)
        self._run_checks(later, self._deadline(LATER_CHECKS_END))
        self._run_checks(timed, self._deadline(1))  # with the device to itself
        quick_first = sorted(self.tasks, key=lambda task: task in SLOW_TO_COMPILE)
        for setting in compiled:
            self.timer.time([(task, setting) for task in quick_first], self._deadline(1))

    def _deadline(self, share: float) -> float:
        return self.page.started + share * self.seconds

    def _list_checks(self, of_every_task: Sequence[str], single: Sequence[Check]) -> list[Check]:
        """Put these checks on the page, and return those that this machine can run."""
        checks = [(task, name) for name in of_every_task for task in self.tasks]
        checks += [check for check in single if check[0] in self.tasks]
        obstacles = {
            "never_waits": "it needs a GPU" if self.machine.accelerator == "cpu" else None,
            "window_kernel": self._kernel_obstacle(),
            "graphs": self._kernel_obstacle(),
            "two_devices": "it needs two GPUs" if self.machine.devices < 2 else None,
        }
        for task, name in checks:
            self._list(task, TITLES[name], obstacles.get(name))
        return [(task, name) for task, name in checks if not obstacles.get(name)]

    def _kernel_obstacle(self) -> str | None:
        if self.machine.accelerator == "cpu":
            return "it needs a GPU"
        missing = hardware.missing_compiler(self.machine.accelerator)
        return missing and f"it needs {missing}"

    def _list_timings(self, settings: Sequence[Setting]) -> None:
        for task in self.tasks:
            case = load_case(task)
            title = "a tiny network" if self.timer.tiny else case.title
            self.page.cases[task] = f"{title}, beside {case.peer_name}"
            for setting in settings:
                self._list(task, setting, self.timer.obstacle(task, setting))

    def _list(self, task: str, what: str | Setting, obstacle: str | None) -> None:
        self.page.note(
            task, what, Outcome(Verdict.SKIPPED, obstacle) if obstacle else Outcome(Verdict.WAITING)
        )

    def _run_checks(self, checks: Sequence[Check], deadline: float) -> None:
        queue = list(checks)
        running: dict[Worker, Check] = {}
        try:
            while (queue or running) and time.monotonic() < deadline:
                while queue and len(running) < self.machine.jobs:
                    task, name = queue.pop(0)
                    build = partial(Checks, task, self.machine, self.scratch / f"{task}_{name}")
                    running[worker := Worker(build, START_METHOD)] = task, name
                    worker.ask(name)
                for worker in answering(running, deadline):
                    self._finish(worker, *running.pop(worker))
        finally:
            for worker, check in running.items():
                self._finish(worker, *check)

    def _finish(self, worker: Worker, task: str, name: str) -> None:
        with worker:
            try:
                outcome = Outcome(Verdict.PASSED, worker.answer(deadline=0))
            except (Failed, OutOfTime) as error:
                outcome = Outcome.of(error)
        self.page.note(task, TITLES[name], outcome)


def _fill(page: Page, options: argparse.Namespace) -> None:
    try:
        with Worker(partial(Probe, "cpu" if options.cpu else "cuda"), START_METHOD) as probe:
            machine: Machine = probe.call("machine", page.started + options.seconds)
    except (Failed, OutOfTime) as error:
        cause = str(error).partition("\nTo run on the CPU")[0] or "It did not answer within the time limit."
        page.note("machine", "Has a usable device", Outcome(Verdict.FAILED, cause))
        print(f"{cause}\nWithout a GPU, --cpu tries the report out.", file=sys.stderr)
        return
    machine = replace(machine, jobs=options.jobs or machine.jobs)
    page.heading = f"taskzoo on {machine.name}"
    page.facts = machine.facts | {"Processes at once": str(machine.jobs)}
    if options.cpu:
        page.caveat = "This is a trial with `--cpu`, on tiny networks. It says nothing about any GPU."
    elif options.tiny:
        page.caveat = "This is a trial with `--tiny`, so its times say nothing about the real networks."
    prepare_forking()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.environ.update(HF_HUB_OFFLINE="1", TASKZOO_CACHE_DIR=str(Path(scratch, "cache")))
        Report(page, machine, options, Path(scratch)).run()
    page.give_up_on_the_rest()


def main() -> None:
    options = _options()
    age = time.time() - psutil.Process().create_time()  # the imports count too
    page = Page(options.output, time.monotonic() - age)
    page.facts = software()
    page.write()
    try:
        _fill(page, options)
        page.state = "Finished"
    except KeyboardInterrupt:
        page.state = "Interrupted"
    page.write()
    print(f"{page.summary()} The report is in {page.file}")
    verdicts = {outcome.verdict for _, outcome in page.rows()}
    is_good = page.state == "Finished" and Verdict.PASSED in verdicts and Verdict.FAILED not in verdicts
    sys.exit(0 if is_good else 1)


if __name__ == "__main__":
    main()
