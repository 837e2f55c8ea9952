"""The lengths, skeleton and other keypoint settings that a fine-tuning run takes over from its weights."""

import logging
from collections.abc import Mapping
from typing import Any

from taskzoo.io.kinds import some
from taskzoo.tasks.keypoints import anatomy

log = logging.getLogger(__name__)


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
    if args.get("lengths") is None and (
        lost := [name for name in entries("lengths") if name not in kept["lengths"]]
    ):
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
