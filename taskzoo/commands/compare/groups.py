"""Gathers the runs that repeat one experiment, and finds the keys that tell experiments apart."""

import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from taskzoo.commands.comparable import OTHER_SAMPLES, obstacle
from taskzoo.commands.compare.runs import TRAINED, Run
from taskzoo.commands.repeats import REPEAT_KEYS, SPLIT_KEYS, Spread


@dataclass(frozen=True, eq=False)
class Group:
    """Runs that differ only in seed or split."""

    label: str
    runs: Sequence[Run]
    #: Copies and reruns of `runs`. They say nothing about other seeds, so they do not count.
    reruns: Sequence[Run] = ()

    def spread(self, metric: str) -> Spread:
        return Spread.of(run.metrics.get(metric) for run in self.runs)

    def values(self, key: str) -> str:
        """Return the values that the runs have for `key`, as text."""
        return ", ".join(dict.fromkeys(_as_typed(run.keys[key]) for run in self.runs if key in run.keys))

    def cell(self, key: str) -> object:
        """Return the same for a table's file, in which a number must not be text."""
        first, *others = (run.keys.get(key) for run in self.runs)
        return (
            first
            if isinstance(first, int | float) and set(map(repr, others)) <= {repr(first)}
            else self.values(key)
        )


def group_runs(runs: Sequence[Run], metric: str) -> list[Group]:
    """Return the groups in the order of their first runs, labelled A, B, and so on."""
    members: list[list[Run]] = []
    for run in runs:
        fitting = [each for each in members if _may_join(each, run, metric)]
        if fitting:
            min(fitting, key=lambda each: each[0].step != run.step).append(run)
        else:
            members.append([run])
    groups = []
    for number, each in enumerate(members):
        reruns = [run for at, run in enumerate(each) if any(_is_same_draw(run, other) for other in each[:at])]
        groups.append(Group(_letters(number), [run for run in each if run not in reruns], reruns))
    return groups


def _may_join(group: Sequence[Run], run: Run, metric: str) -> bool:
    """Another step of a member is another model, and scores of another kind have no mean with the group's."""
    hides_values = any("${oc.env:" in str(value) for value in run.keys.values())

    def is_other_model(member: Run) -> bool:
        return member.step != run.step or (hides_values and member.metrics != run.metrics)

    return _repeats(group[0], run) and not any(
        (_is_same_draw(member, run) and is_other_model(member))
        or obstacle(member.result, run.result, metric) not in (None, OTHER_SAMPLES)
        for member in group
    )


def _is_same_draw(first: Run, second: Run) -> bool:
    """Whether two runs of one experiment had the same luck. An evaluation's own seed gives no other model."""
    keys = [TRAINED + "seed" if first.is_evaluation else "seed"]
    keys += [prefix + key for key in SPLIT_KEYS for prefix in ("", TRAINED)]
    return first.metrics == second.metrics or all(first.keys.get(key) == second.keys.get(key) for key in keys)


def differing_keys(runs: Sequence[Run]) -> list[str]:
    """Return the keys that not all of `runs` agree on. A training key that only echoes its evaluation's is left out."""
    keys = dict.fromkeys(key for run in runs for key in run.keys)
    values = {key: [run.keys.get(key) for run in runs] for key in keys}
    return [
        key
        for key, each in values.items()
        if any(value != each[0] for value in each)
        and not (key.startswith(TRAINED) and values.get(key.removeprefix(TRAINED)) == each)
    ]


def _repeats(first: Run, second: Run) -> bool:
    differing = {key.removeprefix(TRAINED) for key in differing_keys([first, second])}
    if differing <= set(REPEAT_KEYS):
        return True
    # What is read off the training data, such as an epoch's length, changes with the split. So the commands decide.
    return (
        not differing.isdisjoint(SPLIT_KEYS)
        and first.weights.name == second.weights.name
        and _experiment(first.typed) == _experiment(second.typed)
    )


def _experiment(overrides: Iterable[str]) -> dict[str, str]:
    typed = {key.lstrip("+"): value for key, _, value in (each.partition("=") for each in overrides)}
    return {
        key: value for key, value in typed.items() if key not in REPEAT_KEYS and not key.startswith("logger")
    }


def _letters(number: int) -> str:
    higher, last = divmod(number, len(string.ascii_uppercase))
    return (_letters(higher - 1) if higher else "") + string.ascii_uppercase[last]


def _as_typed(value: Any) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
