"""Finds each image's millimetres per pixel: as typed, in a table of videos, or in its DICOM header."""

import logging
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from taskzoo.datamodules.keypoints import media
from taskzoo.datamodules.keypoints.formats.values import BLANKS
from taskzoo.datamodules.keypoints.frames import unity_frame
from taskzoo.datamodules.keypoints.labels import KeypointItem
from taskzoo.datamodules.keypoints.notes import Notes
from taskzoo.errors import DataError, UserError, check_within
from taskzoo.io.dicom import MM_PER_CM, DicomInfo, Region, Spacing, probe_dicom
from taskzoo.io.images import read_appearance
from taskzoo.io.text import parse_number, read_table
from taskzoo.io.video import is_video, probe_video

log = logging.getLogger(__name__)

COLUMNS = ("FileHash", "PhysicalDeltaX", "PhysicalDeltaY")
TABLE_NAME = "*database_physical.csv"
#: Millimetres per pixel, from below an electron microscope's to beyond a satellite's.
SPACING_RANGE = (1e-9, 10**9)
#: Pixels count as square if their sides differ by less than this share.
SQUARE_TOLERANCE = 0.01

#: A value of `data.pixel_spacing`: one for square pixels, or x and y.
Stated = float | Sequence[float]


def parse_spacing(value: Stated) -> Spacing:
    """Return `data.pixel_spacing` along x and y."""
    sides = list(value) if isinstance(value, Sequence) else [value, value]
    if len(sides) != 2 or not all(isinstance(each, int | float) for each in sides):
        raise UserError(f"data.pixel_spacing={value} must be the mm per pixel, or two of them as [x,y].")
    for side in sides:
        check_within("data.pixel_spacing", side, *SPACING_RANGE)
    return float(sides[0]), float(sides[1])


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
        self._rows: dict[str, Spacing | None] = {}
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

    def get(self, file: Path) -> Spacing | None:
        """Look an image up by the longest end of its path, with or without its suffix, then by its video."""
        if not self._rows:
            return None
        paths = (file.parts, (*file.parts[:-1], file.stem))
        keys = ["/".join(parts[start:]).lower() for start in range(len(file.parts)) for parts in paths]
        if match := unity_frame(file.name):
            keys.append(match[1])
        return next((self._rows[key] for key in keys if key in self._rows), None)


def record_of_spacing(pixel_spacing: Stated | None, roots: Iterable[Path | None]) -> dict[str, Any]:
    """Return what a run keeps of `data.pixel_spacing`: the value, and the folders that it describes."""
    folders = [os.path.realpath(root) for root in roots if root is not None]
    return {} if pixel_spacing is None else {"pixel_spacing": {"mm": pixel_spacing, "folders": folders}}


@dataclass(frozen=True)
class Calibrator:
    """Gives each file its spacing, from the first of these sources that has one, and else from its header."""

    typed: Stated | None
    of_run: Mapping[str, Any]  # the `record_of_spacing` of the weights, in `eval` and `predict`
    table: SpacingTable
    notes: Notes
    is_lenient: bool = False  # then oblong pixels do not stop the run

    def calibrate(self, items: list[KeypointItem]) -> list[KeypointItem]:
        """Return the items with their spacing or their regions."""
        found = {file: self._of_file(file) for file in dict.fromkeys(item.files[0] for item in items)}
        calibrated = []
        for item in items:
            spacing, regions = found[item.files[0]]
            if spacing or regions:
                item = replace(item, spacing=spacing, regions=regions)
            else:
                self._note_lacking(item.origin.stem if item.origin else item.name)
            calibrated.append(item)
        return calibrated

    def _of_file(self, file: Path) -> tuple[Spacing | None, tuple[Region, ...]]:
        header = _dicom_header(file)
        stated = self._stated(file) or self.table.get(file)
        if header is None:
            return stated, ()
        if header.doubt and (header.regions or not stated):
            self.notes.warn(
                f"{{count}} DICOM file(s) have no spacing to trust, as {header.doubt}, so their lengths are in px: "
                "{some}.",
                str(file),
            )
        if not header.regions:
            return stated or header.spacing, ()
        # The user's spacing replaces the planes' scale, but makes no distance of a strip's time.
        return None, tuple(
            each._replace(spacing=each.spacing and (stated or each.spacing)) for each in header.regions
        )

    def _stated(self, file: Path) -> Spacing | None:
        """Return `data.pixel_spacing` as it was typed, or as the run had it if the file is one of its own."""
        folders = self.of_run.get("folders", ())
        is_runs_own = any(Path(os.path.realpath(file.parent)).is_relative_to(each) for each in folders)
        if not (value := self.typed or (is_runs_own and self.of_run["mm"])):
            return None
        aspect = 1 if isinstance(value, Sequence) else pixel_aspect(file)
        if math.isclose(aspect, 1, rel_tol=SQUARE_TOLERANCE):
            return parse_spacing(value)
        if self.typed and not self.is_lenient:
            raise UserError(
                f"data.pixel_spacing={value} is one value for both axes, but the pixels of {file} are {aspect:.3g} "
                "times as wide as high. Give both, as in 'data.pixel_spacing=[x,y]'."
            )
        return None

    def _note_lacking(self, name: str) -> None:
        if self.table.files:
            self.notes.warn(
                "{count} sample(s) have no pixel spacing in the table, so their lengths are in px: {some}.",
                name,
            )
        if "mm" in self.of_run:
            self.notes.warn(
                f"The run's data.pixel_spacing={self.of_run['mm']} describes only the folders that it trained on, so "
                "{count} other input(s) have their lengths in px: {some}. If it holds for them too, give it again.",
                name,
            )


def _dicom_header(file: Path) -> DicomInfo | None:
    try:
        return probe_dicom(file) if media.is_dicom_file(file) else None
    except DataError:  # the start-up check reports it
        return None


def pixel_aspect(file: Path) -> float:
    """Return the width of a file's pixels over their height."""
    try:
        if media.is_dicom_file(file):
            return probe_dicom(file).pixel_aspect
        if stack := media.stack_in(file):
            across, down = (stack.calibration and stack.calibration.pixel_size) or (1, 1)
            return across / down
        if is_video(file):
            return float(probe_video(file).pixel_aspect)
        across, down = read_appearance(file).dpi or (1, 1)
    except DataError:  # the start-up check reports it
        return 1
    return down / across
