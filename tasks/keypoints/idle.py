"""Finds the task's keys that have no effect beside its others, each with the cause and the fix."""

from collections.abc import Iterable

from taskzoo.errors import suggestion
from taskzoo.tasks.keypoints.animals.top_down import TopDown
from taskzoo.tasks.keypoints.findings import Namer


def of_targets(namer: Namer, is_weighted: bool) -> dict[str, str]:
    """`is_weighted` says whether the `sum` loss is computed."""
    idle: dict[str, str] = {}
    for shape, kind, names in (("dot", "point", namer.points), ("curve", "curve", namer.curves)):
        keys = [f"targets.{shape}_{key}" for key in ("sd", "weight", "weight_sd")]
        if not names:
            idle |= dict.fromkeys(keys, f"No keypoint is a {kind}. Leave it out.")
        elif not is_weighted:
            idle |= dict.fromkeys(keys[1:], "It shapes the sum loss. Add task.losses.sum=1, or leave it out.")
    return idle


def of_animals(top_down: TopDown | None) -> dict[str, str]:
    if top_down is None:
        keys = ("animal_size", "centre_keypoints", "min_centre_confidence", "track_gap")
        return dict.fromkeys(
            keys, "It is for several animals. Use experiment=keypoints_animals, or leave it out."
        )
    idle = {"oks_sigmas": "task.animals scores no OKS. Leave it out."}
    if top_down.linking.count is not None:
        idle["track_gap"] = "With a count of animals, no track ends. Set task.animals=auto, or leave it out."
    return idle


def of_colours(namer: Namer, coloured: Iterable[str]) -> dict[str, str]:
    return {
        f"colours.{name}": f"There is no such keypoint. {suggestion(name, namer.names)}"
        for name in coloured
        if name not in namer.names
    }
