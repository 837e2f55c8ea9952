"""Pairs two groups' scores sample by sample, or says why that would be unfair."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from taskzoo.commands.comparable import OTHER_SAMPLES, baselines_differ, obstacle
from taskzoo.commands.compare.groups import Group
from taskzoo.commands.compare.intervals import (
    Variance,
    half_width,
    variance_of_one_run,
    variance_over_sources,
)
from taskzoo.commands.compare.runs import Run, Sample


class Metric(NamedTuple):
    name: str
    is_maximised: bool


@dataclass(frozen=True)
class Difference:
    """How much `other` scores above `reference`. The numbers are None where the two are not comparable."""

    reference: str
    other: str
    verdict: str
    remarks: tuple[str, ...] = ()
    mean: float | None = None
    samples: int | None = None
    sources: int | None = None
    #: Half the 95% interval for these very models, over other samples like these.
    over_sources: float | None = None
    #: The same for models that are trained anew. None unless some run was repeated with another seed.
    with_seeds: float | None = None


class Split(NamedTuple):
    """The runs of a group that scored one set of samples."""

    runs: list[Run]
    samples: list[dict[str, Sample]]

    def mean_of(self, name: str) -> float:
        return statistics.fmean(each[name].score for each in self.samples)

    def run_scores(self) -> list[float]:
        return [statistics.fmean(sample.score for sample in each.values()) for each in self.samples]


def splits_of(group: Group, metric: str) -> dict[object, Split]:
    """Sort a group's runs by the samples that they scored. Files of one name must have one size too."""
    splits: dict[object, Split] = defaultdict(lambda: Split([], []))
    for run in group.runs:
        samples = run.samples(metric)
        split = splits[run.scoring.get("fingerprint"), frozenset(samples)]
        split.runs.append(run)
        split.samples.append(samples)
    return dict(splits)


def differences(groups: Sequence[Group], metric: Metric) -> list[Difference]:
    """Set each group against the first. A lone group's runs are set against each other instead."""
    if len(groups) > 1:
        return [_difference(groups[0], other, metric) for other in groups[1:]]
    (group,) = groups
    repeats = splits_of(group, metric.name).values()
    noise = variance_of_one_run([split.run_scores() for split in repeats if split.samples[0]])
    splits = splits_of(Group(group.label, [*group.runs, *group.reruns]), metric.name).values()
    return [
        _difference(Group(first.name, [first]), Group(run.name, [run]), metric, noise)
        for first, *others in (split.runs for split in splits)
        for run in others
    ]


def _difference(reference: Group, other: Group, metric: Metric, noise: Variance | None = None) -> Difference:
    ours = splits_of(reference, metric.name)
    theirs = splits_of(other, metric.name)
    pairs = [(ours[key], theirs[key]) for key in ours if key in theirs]
    if reason := _obstacle([*ours.values(), *theirs.values()], pairs, metric.name):
        return Difference(reference.label, other.label, "not comparable", (reason,))
    deltas = [
        second.mean_of(name) - first.mean_of(name) for first, second in pairs for name in first.samples[0]
    ]
    sources = [sample.source for first, _ in pairs for sample in first.samples[0].values()]
    mean = statistics.fmean(deltas)
    of_sources = variance_over_sources(deltas, sources)
    of_seeds = _variance_over_seeds(pairs, noise)
    over_sources = half_width(of_sources) if of_sources else None
    with_seeds = max(over_sources or 0, half_width(of_sources, of_seeds)) if of_sources and of_seeds else None
    margin = over_sources if with_seeds is None else with_seeds
    if margin is None or abs(mean) <= margin:
        verdict = "no clear difference"
    else:
        verdict = f"{other.label} is {'better' if (mean > 0) == metric.is_maximised else 'worse'}"
    remarks = {
        "All samples are from one source, so there is no interval.": of_sources is None,
        "No run is repeated with another seed, so a small difference may be the seed's.": of_seeds is None,
        f"Only the {len(pairs)} split(s) that both scored count.": len(pairs) < max(len(ours), len(theirs)),
        "Their fitted baselines differ, so they did not train on the same data.": any(
            baselines_differ(first.runs[0].result, second.runs[0].result, metric.name)
            for first, second in pairs
        ),
        "They are from an earlier taskzoo: samples are matched by name, and each counts as a source.": (
            not pairs[0][0].runs[0].scoring
        ),
    }
    return Difference(
        reference.label,
        other.label,
        verdict,
        tuple(remark for remark, applies in remarks.items() if applies),
        mean,
        len(deltas),
        len(set(sources)),
        over_sources,
        with_seeds,
    )


def _obstacle(splits: Sequence[Split], pairs: Sequence[tuple[Split, Split]], metric: str) -> str | None:
    if empty := next((split.runs[0] for split in splits if not split.samples[0]), None):
        if not empty.scoring and not empty.is_evaluation:
            return f"{empty.name} is from an earlier taskzoo, and kept no sample's score. Compare eval's folders."
        return f"{empty.name} has no {metric} for single samples. Choose another with metric=."
    if not pairs:
        return OTHER_SAMPLES
    reasons = (
        obstacle(first.runs[0].result, run.result, metric)
        for first, second in pairs
        for run in (*first.runs, *second.runs)
    )
    return next(filter(None, reasons), None)


def _variance_over_seeds(pairs: Sequence[tuple[Split, Split]], noise: Variance | None) -> Variance | None:
    """Return how much the difference varies with the seeds. `noise` is one run's variance, if it is known."""
    noise = noise or variance_of_one_run([split.run_scores() for pair in pairs for split in pair])
    if noise is None:
        return None
    total = sum(len(first.samples[0]) for first, _ in pairs)
    factor = sum((len(split.samples[0]) / total) ** 2 / len(split.runs) for pair in pairs for split in pair)
    return Variance(noise.value * factor, noise.freedom)
