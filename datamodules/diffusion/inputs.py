"""The images that `predict` changes, and their masks. An item's files are its image and, if it has one, its mask."""

import contextlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from taskzoo.datamodules.diffusion.batch import EditRequest, ImageItem
from taskzoo.datamodules.resizing import central_region, in_range, read_at_size
from taskzoo.errors import DataError, UserError
from taskzoo.io.files import is_folder, list_files, name_inputs, relative_name
from taskzoo.io.images import IMAGE_SUFFIXES, Appearance, Normalise, probe_image, read_normalised, read_tensor
from taskzoo.io.kinds import some

log = logging.getLogger(__name__)


def list_inputs(
    inputs: Sequence[Path], masks: Path | None, count: int | None, size: tuple[int, int], channels: int
) -> list[ImageItem]:
    """Return one item for each image, or `count` numbered ones."""
    if masks is not None and not masks.exists():
        raise UserError(f"task.mask_file: {masks} does not exist. Name an image, or a folder of them.")
    endings = [""] if count is None else [f"_{copy:05d}" for copy in range(count)]
    named = name_inputs(inputs, IMAGE_SUFFIXES, [f"{{}}{endings[0]}.png"], ["previews/grid.png"])
    named = [
        (stem, file) for stem, file in named if not (masks and file.resolve().is_relative_to(masks.resolve()))
    ]
    _report_changes([file for _, file in named], size, channels)
    by_stem = _masks_by_stem(masks) if masks and is_folder(masks) else None
    items: list[ImageItem] = []
    for stem, file in named:
        mask = masks if by_stem is None else by_stem.get(stem)
        if masks and mask is None:
            raise UserError(f"task.mask_file: {masks} has no mask for {file}. Add one named {stem}.png.")
        files = (file,) if mask is None else (file, mask)
        for ending in endings:
            items.append(ImageItem(stem + ending, stem, files, row=len(items)))
    return items


def _masks_by_stem(folder: Path) -> dict[str, Path]:
    masks: dict[str, Path] = {}
    for file in list_files(folder, IMAGE_SUFFIXES):
        if masks.setdefault(stem := os.path.splitext(relative_name(file, folder))[0], file) != file:
            raise UserError(f"task.mask_file: {masks[stem]} and {file} are masks of one image. Remove one.")
    return masks


def _report_changes(files: Sequence[Path], size: tuple[int, int], channels: int) -> None:
    resized = []
    greyed = []
    for file in files:
        with contextlib.suppress(DataError):  # `check_input` reports it
            info = probe_image(file)
            resized += [file] * ((info.height, info.width) != size)
            greyed += [file] * (info.channels > channels)
    if resized:
        log.warning(
            "%d image(s) are cropped and scaled to the model's %d x %d, and are written at that size: %s.",
            *(len(resized), size[1], size[0], some(resized)),
        )
    if greyed:
        log.warning("%d image(s) lose their colour, since the model is grey: %s.", len(greyed), some(greyed))


def check_input(item: ImageItem) -> None:
    image, *masks = map(probe_image, item.files)
    for mask in masks:
        if mask[:2] != image[:2]:
            raise DataError(
                f"{item.files[0]} is {image.width} x {image.height}, but its mask {item.files[1]} is "
                f"{mask.width} x {mask.height}. Give them one size."
            )


def read_input(
    item: ImageItem, seed: int, channels: int, size: tuple[int, int], normalise: Normalise
) -> EditRequest:
    file, *masks = item.files
    image = in_range(read_at_size(file, channels, size, normalise, keep=False))
    hole = _read_hole(masks[0], size) if masks else torch.ones(1, *size, dtype=torch.bool)
    appearance = Appearance(levels=read_normalised(file, normalise)[1])
    return EditRequest(
        item.name, seed, item.row, image, hole, probe_image(file).dtype != np.uint8, appearance
    )


def _read_hole(file: Path, size: tuple[int, int]) -> Tensor:
    """Return the pixels that the mask's white touches, once it is cropped and scaled like its image."""
    white = central_region(read_tensor(file, 1), size) > 0.5
    if white.all() or not white.any():
        raise DataError(
            f"{file} is all {'white' if white.any() else 'dark'} in the region that the model sees. Make it white "
            "where the image is to be repainted, and black elsewhere. Transparency is not read."
        )
    return functional.adaptive_max_pool2d(white.float(), size).bool()
