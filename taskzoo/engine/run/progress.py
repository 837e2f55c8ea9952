"""What a run has achieved so far. Each checkpoint holds it."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from taskzoo.core.scoring import Scores
from taskzoo.errors import check_choice


def improves(value: float, best: float | None, mode: str, by: float = 0.0) -> bool:
    if best is None or not math.isfinite(best):
        return True
    return value > best + by if mode == "max" else value < best - by


@dataclass
class RunProgress:
    step: int = 0
    validated_step: int | None = None
    #: If a callback ended the run early, the length that it had then. A longer one lets it go on.
    stopped_early_of: int | None = None
    samples: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    baseline: dict[str, float] = field(default_factory=dict)
    #: By name, the strongest first. A checkpoint may hold only `baseline`.
    baselines: dict[str, dict[str, float]] = field(default_factory=dict)
    best_step: int | None = None
    best_metrics: dict[str, float] = field(default_factory=dict)
    #: Each metric's own best value, at whichever step.
    records: dict[str, float] = field(default_factory=dict)
    seconds_per_step: float | None = None
    #: Steps that changed nothing, as their loss or gradient was not finite.
    skipped_steps: int = 0
    #: What `metrics` were computed on, and how. See `Scores`.
    inputs: str = ""
    definitions: dict[str, str] = field(default_factory=dict)

    def record(self, scores: Scores, monitor: str, mode: str, maximises: Callable[[str], bool]) -> None:
        check_choice("checkpoint.monitor", monitor, scores.metrics)
        self.validated_step = self.step
        self.samples = len(scores.rows)
        self.metrics = scores.metrics
        self.baseline = scores.baseline
        self.baselines = scores.baselines
        self.inputs = scores.inputs
        self.definitions = scores.definitions
        if improves(scores.metrics[monitor], self.best_metrics.get(monitor), mode):
            self.best_step = self.step
            self.best_metrics = scores.metrics
        for name, value in scores.metrics.items():
            if improves(value, self.records.get(name), "max" if maximises(name) else "min"):
                self.records[name] = value

    def restart_best(self, step: int | None, metrics: dict[str, float], kept: Collection[str] = ()) -> None:
        """Forget the scores that later ones cannot be compared with. The metrics in `kept` keep their records."""
        self.best_step = step
        self.best_metrics = metrics
        self.records = metrics | {name: value for name, value in self.records.items() if name in kept}

    def result(self, status: str, task: str) -> dict[str, Any]:
        return {
            "status": status,
            "task": task,
            "step": self.step,
            "seconds_per_step": self.seconds_per_step,
            "skipped_steps": self.skipped_steps,
            "samples": self.samples,
            "metrics": self.metrics,
            "baseline": self.baseline,
            "baselines": self.baselines,
            "best": {"step": self.best_step, "metrics": self.best_metrics},
        }
