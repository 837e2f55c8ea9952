"""Writes DeepLabCut's tables: a video's whole tracks, and a project with drafts to correct."""

import contextlib
import csv
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import yaml

from taskzoo.core.outputs import OutputFolder
from taskzoo.datamodules.keypoints.formats.deeplabcut import DRAFTS, DRAFTS_SCORER, FRAMES_FOLDER
from taskzoo.datamodules.keypoints.labels import TO_OUR_PIXELS
from taskzoo.io.files import OUTPUT_MARKER, atomic_write
from taskzoo.tasks.keypoints.outputs.drafts import Drafts, Still
from taskzoo.tasks.keypoints.outputs.results import Result
from taskzoo.tasks.keypoints.outputs.tables import rounded

log = logging.getLogger(__name__)

#: With so many times as many tracks as animals in view, they have probably broken into pieces.
MANY_TRACKS = 5


def write_tracks(path: Path, result: Result) -> None:
    """Write a row for each frame of a video, as DeepLabCut's analysis does. An animal out of view has blanks."""
    names = result.namer.points
    channels = [result.namer.names.index(name) for name in names]
    individuals, columns = result.tracks()
    shift = (TO_OUR_PIXELS, TO_OUR_PIXELS, 0)
    filled = ",%.2f,%.2f,%.3f" * len(names)  # several times as quick as the csv module
    with _table(path, 1, individuals, names, ("x", "y", "likelihood")) as file:
        for place, frame in enumerate(result.frames):
            cells = [",,," * len(names)] * max(len(individuals), 1)
            for row in result.rows_at(place):
                cells[columns[row]] = filled % tuple((result.peaks[row, channels] - shift).ravel().tolist())
            file.write(f"{frame}{''.join(cells).replace('nan', '')}\r\n")
    if len(individuals) > MANY_TRACKS * (most := np.bincount(result.places).max(initial=0)):
        log.warning(
            "%s has %d tracks, but at most %d animals at once. If they are always the same, set task.animals=%d.",
            *(result.file, len(individuals), most, most),
        )


def write_project(folder: OutputFolder, drafts: Drafts) -> None:
    """Write a project into dlc/, with each video's whole tracks in dlc/videos."""
    folder.path(f"dlc/{OUTPUT_MARKER}").touch()
    individuals = _individuals(drafts)
    by_folder = defaultdict(list)
    for still in drafts.stills:
        still.save(folder.path(f"dlc/{FRAMES_FOLDER}/{still.folder}/{still.name}"))
        by_folder[still.folder].append(still)
    names = drafts.namer.points
    for name, stills in by_folder.items():
        with _table(folder.path(f"dlc/{FRAMES_FOLDER}/{name}/{DRAFTS}"), 3, individuals, names, "xy") as file:
            csv.writer(file).writerows(_label_row(still, names, len(individuals) or 1) for still in stills)
    for name, result in drafts.videos.items():
        if len(result.peaks) and result.namer.points:
            write_tracks(folder.path(f"dlc/videos/{name}DLC_{DRAFTS_SCORER}.csv"), result)
    with atomic_write(folder.path("dlc/config.yaml")) as temporary:
        settings = _settings(folder.root.absolute() / "dlc", individuals, list(by_folder), drafts)
        temporary.write_text(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), encoding="utf-8")


def _individuals(drafts: Drafts) -> list[str]:
    """Return the project's names, and as many more as an image needs. A project of one animal has none."""
    names = list(drafts.individuals)
    most = max((len(still.rows) for still in drafts.stills), default=0)
    spare = (name for number in range(most) if (name := f"individual{number + 1}") not in names)
    return [*names, *spare][: max(len(names), most)] if names or most > 1 else []


def _label_row(still: Still, names: Sequence[str], count: int) -> list[Any]:
    """An animal keeps its columns from frame to frame, unless the tracks outnumber them."""
    tracks = [] if still.result.individuals is None else still.result.individuals[still.rows].tolist()
    columns = tracks if tracks and max(tracks) < count else range(len(still.rows))
    cells = np.full((count, len(names), 2), np.nan)
    for column, findings in zip(columns, map(still.findings, still.rows), strict=True):
        cells[column] = findings.positions(names) - TO_OUR_PIXELS
    return [FRAMES_FOLDER, still.folder, still.name, *(rounded(value, 2) for value in cells.flat)]


@contextlib.contextmanager
def _table(
    path: Path, index_width: int, individuals: Sequence[str], names: Sequence[str], coordinates: Sequence[str]
) -> Iterator[TextIO]:
    """Begin a table. DeepLabCut compares its names with the config's, so they get no guards for spreadsheets."""
    columns = [
        (DRAFTS_SCORER, one, name, axis)
        for one in individuals or [""]
        for name in names
        for axis in coordinates
    ]
    titles = ("scorer", "individuals", "bodyparts", "coords")
    with (
        atomic_write(path) as temporary,
        temporary.open("w", newline="", encoding="utf-8", errors="replace") as file,
    ):
        for title, cells in zip(titles, zip(*columns, strict=True), strict=True):
            if title != "individuals" or individuals:
                csv.writer(file).writerow([title, *[""] * (index_width - 1), *cells])
        yield file


def _settings(path: Path, individuals: list[str], videos: Sequence[str], drafts: Drafts) -> dict[str, Any]:
    namer = drafts.namer
    parts: dict[str, Any] = {"bodyparts": namer.points}
    if individuals:
        parts = {"individuals": individuals, "uniquebodyparts": [], "multianimalbodyparts": namer.points}
        parts["bodyparts"] = "MULTI!"
    return {
        "Task": "predictions",
        "scorer": DRAFTS_SCORER,
        "multianimalproject": bool(individuals),
        "project_path": str(path),
        # DeepLabCut finds the folders by these names.
        "video_sets": {f"videos/{name}.mp4": {} for name in videos},
        **parts,
        "skeleton": [list(bone) for bone in namer.skeleton],
        "pcutoff": namer.min_confidence,
        "dotsize": 6,
        "colormap": "rainbow",
    }
