"""The Markdown file. It is written anew after each result, so a report that is killed still leaves one."""

import re
import statistics
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from benchmarks.sides import Setting
from benchmarks.worker import OutOfTime
from taskzoo.io.files import atomic_write

DETAIL_LINES = 40
ERROR_LINE = re.compile(r"([\w.]*(Error|Exception|Failed)|what\(\)):")


class Verdict(StrEnum):
    FAILED = "failed"
    OUT_OF_TIME = "out of time"
    WAITING = "not run yet"
    SKIPPED = "skipped"
    PASSED = "passed"


@dataclass(frozen=True)
class Timing:
    setting: Setting
    seconds: list[float]  # of each step
    first_step: float
    peak_bytes: int

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    note: str = ""  # of a failure, its whole output
    timing: Timing | None = None

    @classmethod
    def of(cls, error: Exception) -> "Outcome":
        """The outcome of a worker that gave no answer."""
        return cls(Verdict.OUT_OF_TIME if isinstance(error, OutOfTime) else Verdict.FAILED, str(error))

    @property
    def gist(self) -> str:
        """The note's last line that names an error, or else its last line."""
        lines = [line.strip() for line in self.note.strip().splitlines()]
        errors = [line for line in lines if ERROR_LINE.match(line) and "Traceback" not in line]
        return (errors or lines or [""])[-1][:300]


class Page:
    """Rows are keyed by task and title, and keep the order in which they were first noted."""

    def __init__(self, file: Path, started: float) -> None:
        self.file = file
        self.started = started
        self.heading = "taskzoo GPU report"
        self.caveat = ""
        self.state = "Still running, or killed"
        self.facts: dict[str, str] = {}
        self.cases: dict[str, str] = {}
        self.checks: dict[tuple[str, str], Outcome] = {}
        self.timings: dict[tuple[str, Setting], Outcome] = {}

    def note(self, task: str, what: str | Setting, outcome: Outcome) -> None:
        """Record the outcome of a check, or of timing a setting."""
        if isinstance(what, Setting):
            self.timings[task, what] = outcome
        else:
            self.checks[task, what] = outcome
        if outcome.verdict != Verdict.WAITING:
            print(f"{time.monotonic() - self.started:4.0f} s  {task}: {what}: {outcome.verdict}", flush=True)
            self.write()

    def give_up_on_the_rest(self) -> None:
        """Mark what the time limit has left no room for."""
        for (task, what), outcome in self._outcomes():
            if outcome.verdict == Verdict.WAITING:
                self.note(task, what, Outcome(Verdict.OUT_OF_TIME, "never started"))

    def _outcomes(self) -> list[tuple[tuple[str, str | Setting], Outcome]]:
        return [*self.checks.items(), *self.timings.items()]

    def rows(self) -> list[tuple[str, Outcome]]:
        return [(f"{task}: {what}", outcome) for (task, what), outcome in self._outcomes()]

    def summary(self) -> str:
        counts = Counter(outcome.verdict for _, outcome in self.rows())
        tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])
        return f"{self.state} after {time.monotonic() - self.started:.0f} s: {tally or 'nothing has run'}."

    def write(self) -> None:
        failures = [(name, each) for name, each in self.rows() if each.verdict == Verdict.FAILED]
        checks = [[title, task, each.verdict, each.gist] for (task, title), each in self.checks.items()]
        parts = [f"# {self.heading}", self.caveat, f"**{self.summary()}**"]
        parts += _section("Failures", "\n".join(f"- {name}: {_code(each.gist)}" for name, each in failures))
        parts += _section("Machine", _table(["", ""], self.facts.items()))
        parts += _section("Checks", _table(["Check", "Task", "Result", "Finding"], checks))
        parts += _section("Training steps", self._timings())
        parts += _section("Output of the failures", "\n\n".join(_output(*each) for each in failures))
        with atomic_write(self.file) as temporary:
            temporary.write_text("\n\n".join(filter(None, parts)) + "\n", encoding="utf-8")

    def _timings(self) -> str:
        if not self.timings:
            return ""
        header = ["Task", "Side", "ms a step", "Speed-up", "First step, s", "Peak GB", "Note"]
        rows = [
            [task, str(setting), *self._figures(task, each)] for (task, setting), each in self.timings.items()
        ]
        about = (
            "A step is the forward pass, the backward pass and Adam, with one side using the device at a time. Times "
            "are the median and range after warm-up, and speed-ups are over the uncompiled peer in the same "
            "precision. Peers keep torch's default settings. The first step includes any compiling, during which "
            "the sides share the cores."
        )
        cases = "\n".join(f"- `{task}`: {title}" for task, title in self.cases.items())
        return "\n\n".join([_table(header, rows), about, cases])

    def _figures(self, task: str, outcome: Outcome) -> list[str]:
        if (timing := outcome.timing) is None:
            return ["", "", "", "", ": ".join(filter(None, [outcome.verdict, outcome.gist]))]
        peer = self.timings[task, Setting(ours=False, precision=timing.setting.precision)].timing
        return [
            f"{1000 * timing.median:.1f} ({1000 * min(timing.seconds):.1f}-{1000 * max(timing.seconds):.1f})",
            f"{peer.median / timing.median:.2f}x" if peer else "",
            f"{timing.first_step:.1f}",
            f"{timing.peak_bytes / 1e9:.1f}",
            outcome.gist,
        ]


def _section(title: str, body: str) -> list[str]:
    return [f"## {title}", body] if body else []


def _code(text: str) -> str:
    return "`" + text.replace("`", "'") + "`"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = [[cell.replace("|", "\\|") for cell in row] for row in rows]
    lines = [header, ["---"] * len(header), *body] if body else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _output(name: str, outcome: Outcome) -> str:
    lines = outcome.note.strip().splitlines()
    shown = lines if len(lines) <= DETAIL_LINES else [lines[0], "...", *lines[-DETAIL_LINES:]]
    return f"### {name}\n\n" + "\n".join(f"    {line}" for line in shown)
