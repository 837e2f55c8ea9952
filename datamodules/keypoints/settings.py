"""Checks of the config keys that the data and the task share."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, TypeVar

from taskzoo.datamodules.keypoints.geometry import SIZE_MULTIPLE, Augmentation, Size
from taskzoo.datamodules.keypoints.targets import TargetStyle
from taskzoo.errors import UserError, parse_size, suggestion

log = logging.getLogger(__name__)

FRAMINGS = ("auto", "frame", "fit", "box")
SMALLEST_CROP = 2 * SIZE_MULTIPLE  # any smaller, and BatchNorm would see one value in a batch of one

SettingsT = TypeVar("SettingsT", Augmentation, TargetStyle)


def build_settings(kind: type[SettingsT], key: str, values: Mapping[str, Any] | None) -> SettingsT:
    known = [each.name for each in fields(kind)]
    for name, value in (values or {}).items():
        if name not in known:
            raise UserError(f"{key}.{name} is not a key. {suggestion(name, known)}")
        if not isinstance(value, int | float):
            raise UserError(f"{key}.{name}={value} must be a number.")
    return kind(**(values or {}))


def parse_crop(key: str, value: object) -> Size:
    return parse_size(key, value, SIZE_MULTIPLE, SMALLEST_CROP)


def check_names(wanted: Sequence[str], labelled: Sequence[str]) -> None:
    """Say where the network's keypoints and the labels' differ. They are matched by name."""
    if not set(wanted) & set(labelled):
        raise UserError(
            f"The labels name none of the network's keypoints: it has {', '.join(wanted[:4])}, and they "
            f"have {', '.join(labelled[:4])}. For published weights, put their keys.json beside them, or "
            "list their names in channel order with task.keypoint_names=[a,b]."
        )
    if missing := [name for name in wanted if name not in labelled]:
        log.warning("The labels lack these keypoints of the network: %s.", ", ".join(missing))
    if unused := [name for name in labelled if name not in wanted]:
        log.warning("Ignoring labels that the network has no keypoint for: %s.", ", ".join(unused))
