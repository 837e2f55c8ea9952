"""Checks of the config keys that the data and the task share."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field

from taskzoo.core.annotations import check_finite, check_kind
from taskzoo.datamodules.keypoints.augmentation import Augmentation
from taskzoo.datamodules.keypoints.geometry import SIZE_MULTIPLE, Size
from taskzoo.datamodules.keypoints.targets import TargetStyle
from taskzoo.errors import UserError, check_choice, check_within, parse_size, suggestion
from taskzoo.io.kinds import some

log = logging.getLogger(__name__)

FRAMINGS = ("auto", "frame", "fit", "box")
SMALLEST_CROP = 2 * SIZE_MULTIPLE  # any smaller, and BatchNorm would see one value in a batch of one
LARGEST_CROP = 8192
LARGEST_OFFSET = 100_000
#: The most that `task.animals` may be, and that a frame has without a count.
MOST_ANIMALS = 512

AnimalCount = Annotated[int, Field(ge=1, le=MOST_ANIMALS)] | Literal["auto"] | None
AnimalSize = Annotated[float, Field(ge=1, le=100_000)] | None

SettingsT = TypeVar("SettingsT", Augmentation, TargetStyle)


def build_settings(kind: type[SettingsT], key: str, values: Mapping[str, Any] | None) -> SettingsT:
    known = {each.name: each.type for each in fields(kind)}
    for name, value in (values or {}).items():
        if name not in known:
            raise UserError(f"{key}.{name} is not a key. {suggestion(name, known)}")
        check_finite(f"{key}.{name}", value, known[name])
        check_kind(f"{key}.{name}", value, known[name])
    return kind(**(values or {}))


def parse_crop(key: str, value: object) -> Size:
    """Return the side or [height, width] in `key` as height and width."""
    size = parse_size(key, value, SIZE_MULTIPLE, SMALLEST_CROP)
    check_within(key, max(size), SMALLEST_CROP, LARGEST_CROP)
    return size


def check_shared_keys(framing: str, neighbour_offset: int, animals: object = None) -> None:
    """Refuse values of the task's keys that the data gets too."""
    check_choice("task.framing", framing, FRAMINGS)
    check_within("task.neighbour_offset", neighbour_offset, 0, LARGEST_OFFSET)
    if animals is not None and framing not in ("auto", "frame"):
        raise UserError(
            f"task.animals cuts its own crops from whole frames. Leave task.framing={framing} out."
        )
    if animals is not None and neighbour_offset:
        raise UserError("task.animals looks at one frame at a time. Leave task.neighbour_offset out.")


def parse_colours(colours: Mapping[str, Sequence[float]] | None) -> dict[str, list[float]]:
    """Return `task.colours` by name."""
    for name, colour in (colours or {}).items():
        is_triple = isinstance(colour, Sequence) and len(colour) == 3
        if not (is_triple and all(isinstance(each, int | float) and 0 <= each <= 1 for each in colour)):
            raise UserError(
                f"task.colours.{name}={colour} must be red, green and blue from 0 to 1, as in [1,0.5,0]."
            )
    return {str(name): list(colour) for name, colour in (colours or {}).items()}


def check_names(wanted: Sequence[str], labelled: Sequence[str]) -> None:
    """Say where the network's keypoints and the labels' differ. They are matched by name."""
    if not set(wanted) & set(labelled):
        raise UserError(
            f"The labels name none of the network's keypoints: it has {some(wanted, 4)}, and they "
            f"have {some(labelled, 4)}. For published weights, put their keys.json beside them, or "
            "list their names in channel order with task.keypoint_names=[a,b]."
        )
    if missing := [name for name in wanted if name not in labelled]:
        log.warning("The labels lack these keypoints of the network: %s.", ", ".join(missing))
    if unused := [name for name in labelled if name not in wanted]:
        log.warning("Ignoring labels that the network has no keypoint for: %s.", ", ".join(unused))
