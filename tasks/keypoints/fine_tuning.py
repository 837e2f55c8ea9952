"""What a fine-tuning run takes over from its weights: each keypoint's head, and settings such as the lengths."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from taskzoo.core.protocols import offers
from taskzoo.core.weights import warn_of_other_names
from taskzoo.io.kinds import some
from taskzoo.tasks.keypoints import anatomy
from taskzoo.tasks.keypoints.protocol import AdaptsKeypoints

log = logging.getLogger(__name__)


def match_by_name(
    model: nn.Module, state: dict[str, Tensor], earlier: Sequence[str] | None, names: Sequence[str]
) -> dict[str, Tensor]:
    """Fit `state`, which learnt the keypoints `earlier`, to `names`, or warn that the model cannot."""
    if not earlier:
        log.warning("The weights name no keypoints, so their heatmaps are taken to be in this run's order.")
        return state
    old = [str(name) for name in earlier]
    if offers(model, AdaptsKeypoints):
        return model.adapt_keypoints(state, old, names)
    warn_of_other_names(model, "keypoints", "a head", old, names)
    return state


def kept_arguments(args: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `earlier` whose keypoints the new labels have, for the keys that `args` leaves unset."""
    names = set(args.get("keypoint_names") or ())
    curves = set(args.get("curve_names") or ())

    def exist(points: Any) -> bool:
        return set(map(str, points)) <= names - curves

    def entries(key: str) -> dict[str, Any]:
        return {str(name): value for name, value in (earlier.get(key) or {}).items()}

    kept: dict[str, Any] = {
        "lengths": {name: ends for name, ends in entries("lengths").items() if exist(ends)},
        "curve_anchors": {
            name: anchors
            for name, anchors in entries("curve_anchors").items()
            if name in curves and exist(anchors)
        },
        "oks_sigmas": {name: sigma for name, sigma in entries("oks_sigmas").items() if name in names},
        "skeleton": list(filter(exist, earlier.get("skeleton") or ())),
        "data_skeleton": list(filter(exist, earlier.get("data_skeleton") or ())),
    }
    lost = [name for name in entries("lengths") if name not in kept["lengths"]]
    if lost and args.get("lengths") is None:
        log.info(
            "The labels lack an end of these lengths of the weights, so they are not measured: %s.",
            some(lost),
        )
    lengths = anatomy.choose_lengths(args.get("lengths") or kept["lengths"] or None, names - curves)
    kept["chambers"] = {
        name: fields
        for name, fields in entries("chambers").items()
        if fields and fields.get("contour") in (None, *curves) and fields.get("diameter") in (None, *lengths)
    }
    unset = {
        key
        for key in kept
        if args.get(key) is None or (key in ("data_skeleton", "chambers") and not args[key])
    }
    colours = {name: colour for name, colour in entries("colours").items() if name in names}
    return {key: kept[key] for key in unset if kept[key]} | {"colours": colours | (args.get("colours") or {})}
