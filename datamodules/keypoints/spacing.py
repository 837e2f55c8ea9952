"""Finds each image's millimetres per pixel: as typed, in a table of videos, or in its DICOM header."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from taskzoo.datamodules.keypoints import media
from taskzoo.datamodules.keypoints.frames import unity_frame
from taskzoo.datamodules.keypoints.labels import KeypointItem
from taskzoo.datamodules.keypoints.notes import Notes
from taskzoo.datamodules.keypoints.values import BLANKS
from taskzoo.errors import DataError, UserError
from taskzoo.io.dicom import MM_PER_CM, probe_dicom
from taskzoo.io.text import parse_number, read_table
from taskzoo.io.video import is_video, probe_video

log = logging.getLogger(__name__)

COLUMNS = ("FileHash", "PhysicalDeltaX", "PhysicalDeltaY")
TABLE_NAME = "*database_physical.csv"
#: Millimetres per pixel, from below an electron microscope's to beyond a satellite's.
SPACING_RANGE = (1e-9, 10**9)


def find_tables(folder: Path) -> list[Path]:
    """Return the tables in `folder`, in its labels folder, and beside a png-cache that it lies in."""
    folder = folder.absolute()
    caches = (each.parent for each in (folder, *folder.parents) if each.name == "png-cache")
    places = (folder, folder / "labels", *caches)
    return [file for place in places for file in sorted(place.glob(TABLE_NAME)) if file.name[0] != "."]


class SpacingTable:
    """Millimetres per pixel along x and y, by video or by image."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.files = list(files)
        self._rows: dict[str, tuple[float, float] | None] = {}
        for file in self.files:
            if not file.is_file():
                raise UserError(f"data.spacing_file: {file} does not exist.")
            log.info("Pixel spacings: %s.", file)
            doubtful = self._read(file)
            if doubtful:
                log.warning(
                    "%s: %d row(s), first %s, are impossible or contradict another, so lengths are in px.",
                    file,
                    len(doubtful),
                    doubtful[0],
                )

    def _read(self, file: Path) -> list[str]:
        doubtful = []
        for row in read_table(file, COLUMNS):
            name, *cells = (row[column].strip() for column in COLUMNS)
            if not name or any(cell.lower() in BLANKS for cell in cells):
                continue
            x, y = (MM_PER_CM * parse_number(cell, f"{file}, row {name}") for cell in cells)
            key = name.replace("\\", "/").lower()
            is_possible = all(SPACING_RANGE[0] <= each <= SPACING_RANGE[1] for each in (x, y))
            if not is_possible or self._rows.setdefault(key, (x, y)) != (x, y):
                self._rows[key] = None
                doubtful.append(name)
        return doubtful

    def get(self, file: Path) -> tuple[float, float] | None:
        """Look an image up by the longest end of its path, with or without its suffix, then by its video."""
        if not self._rows:
            return None
        paths = (file.parts, (*file.parts[:-1], file.stem))
        keys = ["/".join(parts[start:]).lower() for start in range(len(file.parts)) for parts in paths]
        if match := unity_frame(file.name):
            keys.append(match[1])
        return next((self._rows[key] for key in keys if key in self._rows), None)


def record_of_spacing(pixel_spacing: float | None, roots: Iterable[Path | None]) -> dict[str, Any]:
    """Return what a run keeps of `data.pixel_spacing`: the value, and the folders that it describes."""
    folders = [os.path.realpath(root) for root in roots if root is not None]
    return {} if pixel_spacing is None else {"pixel_spacing": {"mm": pixel_spacing, "folders": folders}}


def with_spacing(
    items: list[KeypointItem],
    typed: float | None,
    table: SpacingTable,
    trained_on: Mapping[str, Any],
    notes: Notes,
) -> list[KeypointItem]:
    """Give the items their spacing. `trained_on` is the split record of the weights, in `eval` and `predict`."""
    of_run = trained_on.get("pixel_spacing") or {}

    def find(file: Path) -> tuple[float, float] | None:
        is_runs_own = any(
            Path(os.path.realpath(file.parent)).is_relative_to(each) for each in of_run.get("folders", ())
        )
        if fixed := typed or (is_runs_own and of_run["mm"]):
            return float(fixed), float(fixed)
        return table.get(file) or _from_dicom(file, notes)

    spacings = {file: find(file) for file in dict.fromkeys(item.files[0] for item in items)}
    lacking = [
        item.origin.stem if item.origin else item.name for item in items if not spacings[item.files[0]]
    ]
    notes.warn(
        "{count} video(s) have pixels that are not square, but data.pixel_spacing is one value for both axes, so "
        "their lengths are wrong: {some}. Give both in a table, with data.spacing_file.",
        *(file.name for file in spacings if typed and is_video(file) and probe_video(file).pixel_aspect != 1),
    )
    if table.files:
        notes.warn(
            "{count} sample(s) have no pixel spacing in the table, so their lengths are in px: {some}.",
            *lacking,
        )
    if of_run:
        notes.warn(
            f"The run's data.pixel_spacing={of_run['mm']} describes only the folders that it trained on, so "
            "{count} other input(s) have their lengths in px: {some}. If it holds for them too, give it again.",
            *lacking,
        )
    return [replace(item, spacing=each) if (each := spacings[item.files[0]]) else item for item in items]


def _from_dicom(file: Path, notes: Notes) -> tuple[float, float] | None:
    if media.is_plain_image(file) or is_video(file):
        return None
    try:
        info = probe_dicom(file)
    except DataError:  # the start-up check reports it
        return None
    if info.spacing is None:
        notes.warn(
            f"{{count}} DICOM file(s) have no spacing to trust, as {info.doubt}, so their lengths are in px: {{some}}.",
            file.name,
        )
    return info.spacing
