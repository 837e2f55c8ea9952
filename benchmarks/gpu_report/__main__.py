"""Checks and times taskzoo on this machine's GPU, and writes one Markdown file that you can send us.

It uses no network, and ends within its time limit: what matters most runs first, and the rest is marked.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from benchmarks.gpu_report.commands import LOG
from benchmarks.gpu_report.jobs import PARTS, Job, stages
from benchmarks.gpu_report.machine import START_METHOD, Machine, Probe, prepare_forking, software
from benchmarks.gpu_report.meter import Pace
from benchmarks.gpu_report.page import Outcome, Page, Row, Verdict
from benchmarks.gpu_report.recipes import RECIPES
from benchmarks.worker import Failed, OutOfTime, Worker, answering

DEFAULT_SECONDS = 525  # which leaves 15 of 9 minutes for ending


def _options() -> argparse.Namespace:
    known = ", ".join(RECIPES)
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(RECIPES), help=f"of {known}; by default, all")
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=PARTS, help="peers goes with train or predict"
    )
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    parser.add_argument(
        "--seconds", type=int, default=DEFAULT_SECONDS, help="time limit; default: %(default)s"
    )
    parser.add_argument("--jobs", type=int, help="checks on the GPU at once; by default, as many as fit")
    parser.add_argument("--tiny", action="store_true", help="time tiny networks, only to try the report out")
    parser.add_argument("--cpu", action="store_true", help="do that on the CPU")
    options = parser.parse_args()
    if unknown := set(options.recipes) - set(RECIPES):
        parser.error(f"{min(unknown)} is not a recipe. Choose from: {known}.")
    if set(options.only) == {"peers"}:
        parser.error("--only peers needs train or predict beside it.")
    if options.seconds < 1 or (options.jobs is not None and options.jobs < 1):
        parser.error("--seconds and --jobs must be at least 1.")
    if options.output.is_dir() or not os.access(options.output.parent, os.W_OK):
        parser.error(f"--output {options.output} must be a file in a folder that you can write to.")
    return options


def run_jobs(page: Page, jobs: Sequence[Job], at_once: int, deadline: float) -> None:
    queue = [job for job in jobs if not job.obstacle]
    running: dict[Worker, Job] = {}
    try:
        while (queue or running) and time.monotonic() < deadline:
            while queue and len(running) < at_once:
                job = queue.pop(0)
                running[worker := Worker(partial(copy, job), START_METHOD)] = job
                worker.ask("run")
            for worker in answering(running, deadline):
                _finish(page, worker, running.pop(worker))
    finally:
        for worker, job in running.items():
            _finish(page, worker, job)


def _finish(page: Page, worker: Worker, job: Job) -> None:
    with worker:
        try:
            outcome = Outcome(Verdict.PASSED, worker.answer(deadline=0))
        except Failed as error:
            outcome = Outcome(Verdict.FAILED, str(error))
        except OutOfTime:
            log = job.folder / LOG
            outcome = Outcome(Verdict.OUT_OF_TIME, log.read_text(errors="replace") if log.exists() else "")
    page.note(job.row, replace(outcome, pace=Pace.read(job.folder)))


def _fill(page: Page, options: argparse.Namespace) -> None:
    end = page.started + options.seconds
    try:
        with Worker(partial(Probe, options.cpu, options.tiny), START_METHOD) as probe:
            machine: Machine = probe.call("machine", end)
    except (Failed, OutOfTime) as error:
        cause = str(error).partition("\nTo run on the CPU")[0] or "It did not answer within the time limit."
        page.note(Row("machine", "Has a usable device"), Outcome(Verdict.FAILED, cause))
        print(f"{cause}\nWithout a GPU, --cpu tries the report out.", file=sys.stderr)
        return
    page.describe(machine)
    prepare_forking()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.environ.update(HF_HUB_OFFLINE="1", TASKZOO_CACHE_DIR=str(Path(scratch, "cache")))
        planned = list(stages(list(dict.fromkeys(options.recipes)), options.only, machine, Path(scratch)))
        for job in (job for jobs, _ in planned for job in jobs):
            page.note(
                job.row, Outcome(Verdict.SKIPPED if job.obstacle else Verdict.WAITING, job.obstacle or "")
            )
        for number, (jobs, share) in enumerate(planned, 1):
            deadline = end if number == len(planned) else min(end, time.monotonic() + share * options.seconds)
            run_jobs(page, jobs, options.jobs or machine.jobs, deadline)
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
    verdicts = {outcome.verdict for outcome in page.outcomes.values()}
    is_good = page.state == "Finished" and Verdict.PASSED in verdicts and Verdict.FAILED not in verdicts
    sys.exit(0 if is_good else 1)


if __name__ == "__main__":
    main()
