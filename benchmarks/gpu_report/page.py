"""The Markdown file. It is written anew after each result, so a report that is killed still leaves one."""

import re
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_report.machine import Machine
from benchmarks.gpu_report.meter import Pace
from taskzoo.io.files import atomic_write

DETAIL_LINES = 40
ERROR_LINE = re.compile(r"([\w.]*(Error|Exception|Failed)|what\(\)):")
OURS, AUTHORS, TUNED = "ours", "peer, as its authors run it", "peer, tuned"
ABOUT_TIMINGS = """\
One side has the device at a time. Ours is the real command on made-up files, with its loader and its writers. A peer
takes the recipe's batch from the device's memory, and loads and writes nothing. As its authors run it, it is eager, in
float32 and with torch's defaults. Tuned, it has our training precision, channels-last, cuDNN's tuning, fused Adam and
`torch.compile`. "Busy" is the time of a sample's kernels and copies over a sample's time, and "of peak" sets the FLOPs
of matrix products and convolutions against the matmul peak. The first step includes the start, any trial and compiling.
"""


class Verdict(StrEnum):
    FAILED = "failed"
    OUT_OF_TIME = "out of time"
    WAITING = "not run yet"
    SKIPPED = "skipped"
    PASSED = "passed"


class Row(NamedTuple):
    name: str  # of a recipe
    title: str  # of a check, or the command that is timed
    side: str = ""  # of a timing

    def __str__(self) -> str:
        return ": ".join(filter(None, self))


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    note: str = ""  # of a failure, its whole output
    pace: Pace | None = None

    @property
    def gist(self) -> str:
        """The note's last line that names an error, or else its last line."""
        lines = [line.strip() for line in self.note.strip().splitlines()]
        errors = [line for line in lines if ERROR_LINE.match(line) and "Traceback" not in line]
        return (errors or lines or [""])[-1][:600]


class Page:
    """Rows keep the order in which they were first noted."""

    def __init__(self, file: Path, started: float) -> None:
        self.file = file
        self.started = started
        self.heading = "taskzoo GPU report"
        self.caveat = ""
        self.state = "Still running, or killed"
        self.facts: dict[str, str] = {}
        self.peak = 0.0
        self.outcomes: dict[Row, Outcome] = {}

    def describe(self, machine: Machine) -> None:
        self.heading = f"taskzoo on {machine.name}"
        self.facts = machine.facts
        self.peak = machine.peak
        if machine.accelerator == "cpu":
            self.caveat = (
                "This is a trial with `--cpu`, on tiny and unlike networks. It says nothing about any GPU."
            )
        elif machine.is_tiny:
            self.caveat = "This is a trial with `--tiny`, so its times say nothing about the real networks."

    def note(self, row: Row, outcome: Outcome) -> None:
        self.outcomes[row] = outcome
        if outcome.verdict != Verdict.WAITING:
            print(f"{time.monotonic() - self.started:4.0f} s  {row}: {outcome.verdict}", flush=True)
            self.write()

    def give_up_on_the_rest(self) -> None:
        """Mark what the time limit has left no room for."""
        for row, outcome in self.outcomes.items():
            if outcome.verdict == Verdict.WAITING:
                self.outcomes[row] = Outcome(Verdict.OUT_OF_TIME, "never started")

    def summary(self) -> str:
        counts = Counter(outcome.verdict for outcome in self.outcomes.values())
        tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])
        return f"{self.state} after {time.monotonic() - self.started:.0f} s: {tally or 'nothing has run'}."

    def write(self) -> None:
        rows = self.outcomes.items()
        failures = [f"- {row}: {_code(each.gist)}" for row, each in rows if each.verdict == Verdict.FAILED]
        checks = [[row.title, row.name, each.verdict, each.gist] for row, each in rows if not row.side]
        outputs = [_output(row, each) for row, each in rows if "\n" in each.note]
        kernels = [_kernels(row, each.pace) for row, each in rows if row.side == OURS and each.pace]
        timings = "\n\n".join(
            _section("Training", self._timings("train")) + _section("Predicting", self._timings("predict"))
        )
        parts = [f"# {self.heading}", self.caveat, f"**{self.summary()}**"]
        parts += _section("Failures", "\n".join(failures))
        parts += _section("Machine", _table(["", ""], self.facts.items()))
        parts += [timings, timings and ABOUT_TIMINGS.strip()]
        parts += _section("Checks", _table(["Check", "Task", "Result", "Finding"], checks))
        parts += _section("The longest kernels", "\n\n".join(kernels))
        parts += _section("Output of what did not pass", "\n\n".join(outputs))
        with atomic_write(self.file) as temporary:
            temporary.write_text("\n\n".join(filter(None, parts)) + "\n", encoding="utf-8")

    def _timings(self, command: str) -> str:
        header = [
            "Recipe",
            "Side",
            "Samples a second",
            "Our speed-up",
            "Busy",
            "Of peak",
            "First step, s",
            "GB",
        ]
        rows = [row for row in self.outcomes if row.title == command]
        names = [row.name for row in rows]
        rows.sort(key=lambda row: names.index(row.name))
        return _table([*header, "Note"], ([row.name, row.side, *self._figures(row)] for row in rows))

    def _figures(self, row: Row) -> list[str]:
        outcome = self.outcomes[row]
        note = ": ".join(filter(None, [outcome.verdict * (outcome.verdict != Verdict.PASSED), outcome.gist]))
        if (pace := outcome.pace) is None:
            return [*[""] * 6, note]
        rate = pace.samples_per_second
        ours = self.outcomes[row._replace(side=OURS)].pace
        return [
            f"{rate:.4g}",
            f"{ours.samples_per_second / rate:.2f}x" if ours and row.side != OURS else "",
            "not seen" if pace.busy is None else f"{pace.busy:.0%}",
            f"{pace.flops_per_sample * rate / self.peak:.1%}" if pace.flops_per_sample else "",
            f"{pace.first_step:.0f}",
            f"{pace.peak_bytes / 1e9:.1f}",
            note,
        ]


def _kernels(row: Row, pace: Pace) -> str:
    rows = [[_code(name[:160]), f"{ms:.3f}", f"{count:g}"] for name, ms, count in pace.kernels]
    table = _table(["Kernel", "ms a step", "Launches"], rows)
    about = f"A step has {pace.launches:,.0f} launches.\n\n{table}" if rows else "The profiler saw no kernel."
    return f"### {row.name}: {row.title}\n\n{about}"


def _section(title: str, body: str) -> list[str]:
    return [f"## {title}", body] if body else []


def _code(text: str) -> str:
    return "`" + text.replace("`", "'") + "`"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = [[cell.replace("|", "\\|") for cell in row] for row in rows]
    lines = [header, ["---"] * len(header), *body] if body else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _output(row: Row, outcome: Outcome) -> str:
    lines = outcome.note.strip().splitlines()
    shown = lines if len(lines) <= DETAIL_LINES else [lines[0], "...", *lines[-DETAIL_LINES:]]
    return f"### {row}\n\n" + "\n".join(f"    {line}" for line in shown)
