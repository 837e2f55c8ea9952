"""What the report runs, with the most telling first."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.gpu_report.checks import FAST_PATHS, OTHERS, Check, Checks
from benchmarks.gpu_report.commands import LOG, print_to
from benchmarks.gpu_report.machine import Machine
from benchmarks.gpu_report.ours import OurRun
from benchmarks.gpu_report.page import AUTHORS, OURS, TUNED, Row
from benchmarks.gpu_report.peers import PeerRun
from benchmarks.gpu_report.recipes import RECIPES

PARTS = ("checks", "train", "predict", "peers")
#: The shares of the time limit that a stage may take, so that a hang leaves time for the others.
SHARE_FOR_CHECKS = 0.25
SHARE_FOR_A_TIMING = 0.6


@dataclass(frozen=True)
class Job:
    """One row's work: a method of what `build` returns, which gives its finding or raises."""

    row: Row
    build: Callable[[], Any]
    method: str
    folder: Path  # for its output and its pace
    obstacle: str | None

    def run(self) -> str:
        self.folder.mkdir()
        print_to(self.folder / LOG)
        return str(getattr(self.build(), self.method)())


def stages(
    names: Sequence[str], parts: Collection[str], machine: Machine, scratch: Path
) -> Iterator[tuple[list[Job], float]]:
    """Yield the jobs that may share the device, and their share of the time. Compiling a peer takes longest."""

    def checks(listed: Sequence[Check]) -> Iterator[tuple[list[Job], float]]:
        pairs = [(check, name) for check in listed for name in names if name in check.tasks]
        if pairs and "checks" in parts:
            yield [_check(*pair, machine, scratch) for pair in pairs], SHARE_FOR_CHECKS

    def timings(some: Sequence[str], command: str, *sides: str) -> Iterator[tuple[list[Job], float]]:
        for row in (Row(name, command, side) for name in some for side in sides):
            if command in parts and (row.side == OURS or ("peers" in parts and RECIPES[row.name].make_case)):
                yield [_timing(row, machine, scratch)], SHARE_FOR_A_TIMING

    first, others = names[:1], names[1:]
    yield from checks(FAST_PATHS)
    yield from timings(first, "train", OURS, AUTHORS, TUNED)
    yield from checks(OTHERS)
    yield from timings(first, "predict", OURS, AUTHORS)
    yield from timings(others, "train", OURS, AUTHORS)
    yield from timings(others, "predict", OURS, AUTHORS)
    yield from timings(others, "train", TUNED)
    yield from timings(names, "predict", TUNED)


def _check(check: Check, task: str, machine: Machine, scratch: Path) -> Job:
    folder = scratch / f"{task}_{check.method}"
    lacking = next((machine.lacks[need] for need in check.needs if need in machine.lacks), None)
    return Job(Row(task, check.title), partial(Checks, task, machine, folder), check.method, folder, lacking)


def _timing(row: Row, machine: Machine, scratch: Path) -> Job:
    recipe = RECIPES[row.name]
    folder = scratch / f"{row.name}_{row.title}_{(OURS, AUTHORS, TUNED).index(row.side)}"
    build: Callable[[], Any]
    if row.side == OURS or recipe.make_case is None:
        build = partial(OurRun, recipe, machine, folder, scratch / row.name)
        package = recipe.package
    else:
        build = partial(PeerRun, recipe, machine, folder, row.side == TUNED)
        package = recipe.make_case(machine.is_tiny).peer_package
    obstacle = machine.lacks.get("compiler") if row.side == TUNED else None
    if package and not find_spec(package):
        obstacle = f"{package} is not installed; the peers extra has it"
    return Job(row, build, row.title, folder, obstacle)
