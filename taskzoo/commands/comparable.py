"""Whether two `result.json` hold scores that may be ranked or subtracted."""

import math
from collections.abc import Mapping
from typing import Any

#: Baselines that are further apart than this share were not computed from the same values.
BASELINE_TOLERANCE = 1e-3
OTHER_SAMPLES = (
    "They did not score the same samples. Run eval on each with one data.root that neither has trained on."
)

Result = Mapping[str, Any]


def obstacle(first: Result, second: Result, metric: str) -> str | None:
    """Return why the two values of `metric` do not compare, with the fix, or None if they do."""
    ours, theirs = (each.get("scoring", {}) for each in (first, second))
    if ours.get("fingerprint") != theirs.get("fingerprint") or first.get("samples") != second.get("samples"):
        return OTHER_SAMPLES
    knows_inputs = bool(ours.get("inputs") and theirs.get("inputs"))  # earlier releases did not record them
    if knows_inputs and ours["inputs"] != theirs["inputs"]:
        return (
            "They were given different inputs or labels from the same files, as weights bring their own "
            "preprocessing. Run eval on each with the same data keys; their config.yaml shows which differ."
        )
    if ours.get("definitions", {}).get(metric) != theirs.get("definitions", {}).get(metric):
        return f"Their {metric} is defined differently. Run eval on each again, with the same task keys."
    # On equal inputs, a fitted baseline differs with the training data alone. A loss may differ in its terms.
    is_explained = knows_inputs and ours.get("baseline_is_fitted") and not metric.startswith("loss")
    if baselines_differ(first, second, metric) and not is_explained:
        return (
            f"The baseline's {metric} differs between them, so they were not set the same problem. "
            "Run eval on each again, with the same task and data keys."
        )
    return None


def baselines_differ(first: Result, second: Result, metric: str) -> bool:
    """Whether they have no baseline score in common. A result may hold only one of its task's baselines."""
    ours, theirs = (_baseline_scores(each, metric) for each in (first, second))
    return bool(ours and theirs) and not any(
        math.isclose(one, other, rel_tol=BASELINE_TOLERANCE) for one in ours for other in theirs
    )


def _baseline_scores(result: Result, metric: str) -> list[float]:
    baselines = [result.get("baseline", {}), *result.get("baselines", {}).values()]
    return [each[metric] for each in baselines if each.get(metric) is not None]
