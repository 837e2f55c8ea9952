"""Reads the table that gives each video's centimetres per pixel."""

import logging
from collections.abc import Iterable
from pathlib import Path

from taskzoo.datamodules.keypoints.frames import unity_frame
from taskzoo.errors import UserError
from taskzoo.io.text import parse_number, read_table

log = logging.getLogger(__name__)

COLUMNS = ("FileHash", "PhysicalDeltaX", "PhysicalDeltaY")
TABLE_NAME = "*database_physical.csv"
BLANKS = ("", "na", "n/a", "nan", "null", "none")
MM_PER_CM = 10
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
