"""Finds mistakes in how a user's task names its metrics, which would otherwise pick the wrong best checkpoint."""

import difflib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from taskzoo.core.scoring import Scores
from taskzoo.errors import UserError, suggestion

if TYPE_CHECKING:
    from taskzoo.core.task import AnyTask


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def check_attributes(task: type) -> None:
    """When the class is defined."""
    for name in ("higher_is_better", "optional_metrics"):
        if isinstance(patterns := vars(task).get(name), str):
            raise UserError(
                f"{task.__name__}.{name} is text, so each of its letters would count as a metric. "
                f'Add the comma that makes it a tuple: ("{patterns}",).'
            )
        near = difflib.get_close_matches(name, vars(task), n=1, cutoff=0.9)
        if near and near != [name] and isinstance(vars(task)[near[0]], str | tuple | list):
            raise UserError(f"{task.__name__}.{near[0]} has no effect. Did you mean {name}?")


def check_scores(task: "type[AnyTask]", scores: Scores) -> None:
    """After the first validation."""
    for name in scores.unfed:
        if not matches(name, task.optional_metrics):
            raise UserError(
                f"{task.__name__} builds the metric {name} but never feeds it, so it has no score. Give that name "
                "in sample_scores, feed it in update_metrics, or list it in optional_metrics."
            )
    known = (*scores.metrics, *scores.unfed, *scores.rows[0])
    falling = [name for name in scores.metrics if not (task.maximises(name) or name.startswith("loss"))]
    for pattern in _users_patterns(task):
        if falling and not any(fnmatchcase(name, pattern) for name in known):
            raise UserError(
                f"{task.__name__}.higher_is_better names {pattern}, which is no metric. "
                f"{suggestion(pattern, falling)} If only some data has it, list it in optional_metrics."
            )


def has_unchecked_metrics(task: "type[AnyTask]") -> bool:
    """Whether a user's class names metrics that only a validation can show to be there."""
    builds_own = task.build_metrics is not _library_base(task).build_metrics
    return builds_own or any(pattern != task.lead_metric for pattern in _users_patterns(task))


def _library_base(task: "type[AnyTask]") -> "type[AnyTask]":
    """Return the nearest task class that is taskzoo's own, and so is known to be right."""
    ours = (each for each in task.__mro__ if each.__module__.startswith("taskzoo."))
    return next(each for each in ours if hasattr(each, "higher_is_better"))


def _users_patterns(task: "type[AnyTask]") -> list[str]:
    """Return the patterns of `higher_is_better` that a user wrote, and that must match a metric."""
    ours = _library_base(task).higher_is_better
    return [
        each
        for each in task.higher_is_better
        if each not in ours and not matches(each, task.optional_metrics)
    ]
