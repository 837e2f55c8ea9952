"""Gathers the runs that repeat one experiment, and finds the keys that tell experiments apart."""

import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from taskzoo.commands.compare.runs import TRAINED, Run
from taskzoo.commands.repeats import REPEAT_KEYS, SPLIT_KEYS, Spread


@dataclass(frozen=True, eq=False)
class Group:
    """Runs that differ only in seed or split."""

    label: str
    runs: Sequence[Run]

    def spread(self, metric: str) -> Spread:
        return Spread.of(run.metrics.get(metric) for run in self.runs)

    def values(self, key: str) -> str:
        """Return the values that the runs have for `key`, as text."""
        return ", ".join(dict.fromkeys(_as_typed(run.keys[key]) for run in self.runs if key in run.keys))


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Return the groups in the order of their first runs, labelled A, B, and so on."""
    groups: list[list[Run]] = []
    for run in runs:
        group = next((each for each in groups if _repeats(each[0], run)), None)
        if group is None:
            groups.append([run])
        else:
            group.append(run)
    return [Group(_letters(number), group) for number, group in enumerate(groups)]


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
