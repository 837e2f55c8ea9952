"""What `predict` is told of a PIV recording besides its frames: its scale, and its masks."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from taskzoo.datamodules.flow.augment import Size
from taskzoo.datamodules.flow.batch import FlowItem
from taskzoo.errors import DataError, UserError
from taskzoo.io.files import list_files, relative_name
from taskzoo.io.images import IMAGE_SUFFIXES, probe_image, read_image
from taskzoo.measures.vectors import Marks, Scale

#: A mask with no larger value numbers its regions, and all but 0 are masked.
MOST_LABELS = 63


class Setup(NamedTuple):
    """The scale and the mask of one pair."""

    scale: Scale = Scale()
    mask: Path | None = None


def with_masks(items: Sequence[FlowItem], masks: Path, sizes: Mapping[Path, Size]) -> list[FlowItem]:
    """Add each pair's mask as its last file, so that a resumed `predict` notices a changed one.

    `masks` is one image for all, or a folder with one for each pair. `sizes` are by first frame.
    """
    if not masks.exists():
        raise UserError(f"data.mask: {masks} does not exist. Name an image, or a folder of them.")
    if masks.is_file() and read_mask(masks).all():
        raise UserError(f"data.mask: {masks} hides the whole frame. Make it black where there is flow.")
    files = list_files(masks, IMAGE_SUFFIXES) if masks.is_dir() else []
    by_stem = {os.path.splitext(relative_name(file, masks))[0]: file for file in files}
    masked = []
    for item in items:
        if (size := sizes.get(item.files[0])) is None:  # a NetCDF field marks its own missing values
            masked.append(item)
            continue
        mask = by_stem.get(item.name) if masks.is_dir() else masks
        if mask is None:
            raise DataError(
                f"data.mask: {masks} has no image {item.name}.*. Name each mask like its first frame."
            )
        if (found := probe_image(mask)[:2]) != size:
            raise DataError(
                f"data.mask: {mask} is {found[1]} x {found[0]}, but {item.files[0]} is {size[1]} x {size[0]}. "
                "Draw the mask on a copy of a frame."
            )
        masked.append(replace(item, files=(*item.files, mask)))
    return masked


def read_mask(file: Path) -> Marks:
    """Return the H x W pixels to leave out: those that are bright, or painted on a transparent layer."""
    picture = read_image(file)
    values = picture.pixels.max(2)
    alpha = np.ones(values.shape) if picture.alpha is None else picture.alpha.reshape(values.shape)
    is_opaque = alpha > alpha.max() / 2
    is_bright = is_opaque & (values > (values.max() / 2 if values.max() > MOST_LABELS else 0))
    return np.asarray(is_bright if is_bright.any() or is_opaque.all() else is_opaque)
