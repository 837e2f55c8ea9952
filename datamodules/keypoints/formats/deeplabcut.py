"""Reads the tables of DeepLabCut and Lightning Pose projects."""

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from taskzoo.datamodules.keypoints.formats.context import Context
from taskzoo.datamodules.keypoints.formats.figures import Figure, LabelledImage
from taskzoo.datamodules.keypoints.formats.image_finder import ImageFinder, folded
from taskzoo.datamodules.keypoints.formats.values import BLANKS, composed, read_yaml
from taskzoo.datamodules.keypoints.labels import TO_OUR_PIXELS
from taskzoo.errors import DataError
from taskzoo.io.files import relative_name
from taskzoo.io.text import parse_number, read_text

FRAMES_FOLDER = "labeled-data"
#: The individual that owns the keypoints of no animal, such as an arena's corners.
NO_ANIMAL = "single"
#: The scorer of the drafts that `predict` writes.
DRAFTS_SCORER = "taskzoo"
DRAFTS = f"CollectedData_{DRAFTS_SCORER}.csv"
HEADER_START = re.compile(r'^ *"?scorer"? *([,;\t|])', re.IGNORECASE | re.MULTILINE)


class Table(NamedTuple):
    """A parsed file."""

    columns: dict[tuple[str, str], dict[str, int]]  # by individual and body part, where each coordinate is
    rows: list[tuple[int, list[str]]]  # each with its line number
    path_width: int  # how many columns the image's path takes
    width: int


def find_tables(finder: ImageFinder) -> list[Path]:
    """Return the tables that may hold the labels of a project, or of one of its folders of frames."""
    root = finder.root
    joined = [file for file in _csv_files(root, "[!.]*") if _holds_labels(file)]
    tables = joined + _csv_files(root, f"{FRAMES_FOLDER}/*/CollectedData*")
    return tables or _csv_files(root, "*/CollectedData*")


def choose_tables(files: list[Path], context: Context) -> list[Path]:
    """Return those of `find_tables` that count, with moved drafts last, and say which do not."""
    root = context.finder.root
    scorer = _settings(root).get("scorer")
    joined = [file for file in files if file.parent == root]
    parts = [file for file in files if file.parent != root]
    reads_drafts = context.listing_rules > 3
    own = f"CollectedData_{scorer}.csv"
    chosen = [
        file
        for file in (joined if joined and (not reads_drafts or _are_joined(joined, parts, scorer)) else parts)
        if file.name == own or not file.with_name(own).is_file()
    ]
    if reads_drafts:
        chosen = [file for file in chosen if not _is_drafts(file)] + [
            file for file in files if _is_drafts(file)
        ]
    context.notes.warn(
        "{count} table(s) beside the project's own are not read: {some}. To train on one, name it with "
        "data.labels_file.",
        *(relative_name(file, root) for file in files if file not in chosen),
    )
    return chosen


def _is_drafts(file: Path) -> bool:
    """The tables of later rounds need a longer name, to lie beside the first."""
    return file.name.startswith(DRAFTS.removesuffix(".csv"))


def _are_joined(joined: list[Path], parts: list[Path], scorer: str | None) -> bool:
    """Tell Lightning Pose's tables, which join those of the videos and may leave them in place, from stray copies."""
    folders = {file.parent.name for file in parts if not _is_drafts(file)}
    if not parts or any(file.name.lower() == "collecteddata.csv" for file in joined):
        return True
    named = set(re.split(r"[\\/,;\t|\n\"]", "\n".join(map(read_text, joined))))
    return folders <= named and (scorer is None or not folders)


def refuse_hdf5_alone(root: Path) -> None:
    """Say what to do about a project whose labels exist only in DeepLabCut's other form."""
    for file in root.glob(f"{FRAMES_FOLDER}/*/CollectedData*.h5"):
        raise DataError(
            f"{file}: only the CSV form of these labels is read. Saving them in DeepLabCut writes both."
        )


def _csv_files(root: Path, pattern: str) -> list[Path]:
    return sorted(root.glob(f"{pattern}.[cC][sS][vV]"))


def _holds_labels(file: Path) -> bool:
    if file.name.lower().startswith("collecteddata"):
        return True
    try:
        text = read_text(file)
    except DataError:
        return False
    return bool(HEADER_START.search(text)) and "likelihood" not in text


def _settings(root: Path) -> dict[str, Any]:
    file = root / "config.yaml"
    settings = read_yaml(file) if file.is_file() else {}
    return settings if isinstance(settings, dict) else {}


def read_tables(files: list[Path], context: Context) -> dict[str, list[LabelledImage]]:
    """Return the images of each split. Only a table beside labeled-data can name a split."""
    root = context.finder.root
    splits: dict[str, list[LabelledImage]] = defaultdict(list)
    for file in root.glob(f"{FRAMES_FOLDER}/*/CollectedData*.h5"):
        if files[0].parent != root and not file.with_suffix(".csv").is_file():
            context.notes.warn("{count} table(s) exist only as HDF5, which is not read: {some}.", str(file))
    beside_frames = [file for file in files if file.parent == root and not _is_drafts(file)]
    labelled: set[Path] = set()
    for file in files:
        table = _parse(file)
        if context.listing_rules > 3:
            table = _without_landmarks(table, context)
        for individual, part in table.columns:
            context.schema.add(part)
            is_new = individual not in ("", NO_ANIMAL, *context.schema.individuals)
            if is_new and (not _is_drafts(file) or file == files[0]):
                context.schema.individuals.append(individual)
        split = "train"
        if file in beside_frames and len(beside_frames) > 1:
            # Lightning Pose keeps frames from other videos than the training ones in a table with this ending.
            split = (
                "test" if file.stem.endswith("_new") else context.split_names.of_labels(file.name) or "train"
            )
        for image in _images(file, table, context):
            if _is_drafts(file) and image.file in labelled and context.listing_rules > 3:
                context.notes.warn(
                    "{count} draft(s) are of labelled images, and are left out: {some}.", image.place
                )
            else:
                splits[split].append(image)
                labelled.update([image.file] if image.figures else [])
    bones = _settings(root).get("skeleton")
    for bone in bones if isinstance(bones, list) else ():
        context.schema.join(*map(composed, bone) if isinstance(bone, list) else ())
    return splits


def _without_landmarks(table: Table, context: Context) -> Table:
    """Leave out the keypoints of no animal, unless a sample is a lone animal's whole frame."""
    animals = {individual for individual, _ in table.columns} - {NO_ANIMAL}
    if len(animals) < (1 if context.finds_animals else 2):
        return table
    context.notes.warn(
        "{count} of the keypoints are uniquebodyparts, which belong to no animal and are left out: {some}.",
        *(part for individual, part in table.columns if individual == NO_ANIMAL),
    )
    return table._replace(columns={key: each for key, each in table.columns.items() if key[0] != NO_ANIMAL})


def _parse(file: Path) -> Table:
    text = read_text(file)
    if (start := HEADER_START.search(text)) is None:
        raise DataError(f"{file}: no row begins with scorer, so it is no DeepLabCut table.")
    above = text.count("\n", 0, start.start())
    reader = csv.reader(
        io.StringIO(text[start.start() :], newline=""), delimiter=start[1], skipinitialspace=True, strict=True
    )
    try:
        rows = [(above + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        line = above + reader.line_num
        raise DataError(
            f"{file}: it is cut off or has a stray quotation mark (line {line}: {error})."
        ) from None
    rows = [(line, cells) for line, cells in rows if any(cells)]
    header = {cells[0].lower(): cells for _, cells in rows[:4]}
    if not header.keys() >= {"bodyparts", "coords"}:
        raise DataError(
            f"{file}: the rows below scorer must be bodyparts and coords, or individuals and those."
        )
    columns = _columns(file, header)
    places = [place for coordinates in columns.values() for place in coordinates.values()]
    return Table(columns, rows[4 if "individuals" in header else 3 :], min(places), max(places) + 1)


def _columns(file: Path, header: dict[str, list[str]]) -> dict[tuple[str, str], dict[str, int]]:
    def cell(row: str, place: int) -> str:
        return "".join(header.get(row, [])[place : place + 1])

    columns: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for place in range(1, max(len(header["coords"]), len(header["bodyparts"]))):
        part = composed(cell("bodyparts", place))
        coordinate = cell("coords", place).lower()
        if not (part or coordinate):
            continue
        coordinates = columns[composed(cell("individuals", place)), part]
        if not (part and coordinate) or coordinate in coordinates:
            raise DataError(f"{file}: column {place + 1} must name a body part and a coordinate of its own.")
        coordinates[coordinate] = place
    for (_, part), coordinates in columns.items():
        if not coordinates.keys() >= {"x", "y"}:
            raise DataError(f"{file}: {part} needs a column x and a column y.")
    if not columns:
        raise DataError(f"{file}: its header names no body part.")
    if any("likelihood" in coordinates for coordinates in columns.values()):
        raise DataError(
            f"{file}: it holds a network's predictions. Name a table of labels, such as CollectedData.csv."
        )
    return columns


def _images(file: Path, table: Table, context: Context) -> Iterator[LabelledImage]:
    for line, cells in table.rows:
        name = "/".join(filter(None, cells[: table.path_width])).replace("\\", "/")
        place = f"{file}, line {line} ({name})"
        try:
            figures = _figures(table, cells)
            # DeepLabCut's tools have changed in whether they obey an EXIF rotation.
            yield LabelledImage(place, _find(name, file, context.finder), figures, labelled_as=None)
        except DataError as error:
            context.report(DataError(f"{place}: {error}"))


def _figures(table: Table, cells: list[str]) -> list[Figure]:
    if len(cells) < table.width or any(cells[table.width :]):
        raise DataError(f"it has {len(cells)} cell(s) under a header of {table.width}. Mend that line.")
    animals = {individual for individual, _ in table.columns} - {NO_ANIMAL}
    figures: dict[str, Figure] = {}
    for (individual, part), places in table.columns.items():
        pair = [cells[places[axis]] for axis in "xy"]
        if not all(cell.lower() in BLANKS for cell in pair):
            position = np.array([[parse_number(cell, f"keypoint {part}") for cell in pair]])
            owner = individual if len(animals) > 1 else "".join(animals)
            figures.setdefault(owner, Figure(individual=owner or None)).add(part, position + TO_OUR_PIXELS)
    return list(figures.values())


def _find(name: str, table: Path, finder: ImageFinder) -> Path:
    """Every video has an img0001.png, so a frame is never taken from a folder other than its own or its table's."""
    wanted = PurePosixPath(name)
    beside = table.parent / wanted.name
    if not wanted.name:
        raise DataError("it names no image.")
    has_own_folder = table.parent != finder.root or finder.root.parent.name == FRAMES_FOLDER
    is_here = wanted.parent.name in ("", table.parent.name) or not os.path.isdir(finder.root / wanted.parent)
    if has_own_folder and is_here and os.path.isfile(beside):
        return beside  # its folder may have been renamed since
    found = finder.find(name)
    folder = wanted.parent.name or table.parent.name
    if folded(found.parent.name) != folded(folder) and (wanted.parent.name or table.parent != finder.root):
        raise DataError(f"there is no such image in {folder}. Add it, or remove its labels.")
    return found
