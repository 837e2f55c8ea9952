"""Whether two `result.json` hold scores that may be ranked or subtracted."""

import math
from collections.abc import Mapping
from typing import Any

from taskzoo.core.checkpoint import STARTING_MODEL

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
    """Whether a baseline that both have scores differently."""
    # A result without `baselines` holds only the one that its task calls `baseline_name`.
    name = first.get("scoring", {}).get("baseline_name") or second.get("scoring", {}).get("baseline_name")
    ours, theirs = (each.get("baselines") or {name: each.get("baseline", {})} for each in (first, second))
    shared = (ours.keys() & theirs.keys()) - {STARTING_MODEL}
    pairs = ((ours[each].get(metric), theirs[each].get(metric)) for each in shared)
    return any(None not in pair and not math.isclose(*pair, rel_tol=BASELINE_TOLERANCE) for pair in pairs)
