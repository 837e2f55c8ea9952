"""Reads another tracker's boxes, which stand in for the centres and the identities of a video's animals."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from taskzoo.datamodules.keypoints import media
from taskzoo.datamodules.keypoints.batch import Tracked
from taskzoo.datamodules.keypoints.labels import KeypointItem
from taskzoo.errors import DataError, UserError
from taskzoo.io.text import parse_number, read_table, read_text

COLUMNS = ("frame", "id", "x", "y", "width", "height")
SUFFIXES = (".csv", ".txt")
LARGEST_ID = 2**31


@dataclass(frozen=True, slots=True)
class TrackedClip(KeypointItem):
    """A stretch of a video, with the tracker's animals by frame."""

    tracked: Mapping[int, list[Tracked]] = field(default_factory=dict)


def with_tracks(items: Sequence[KeypointItem], path: Path) -> list[KeypointItem]:
    """Give each stretch its boxes. `path` is the table of a single video, or a folder of tables named as the videos."""
    videos = dict.fromkeys(item.files[0] for item in items)
    if still := next((item for item in items if not item.is_clip), None):
        raise UserError(
            f"data.tracks_file names frames of videos, and {still.files[0]} is a still. Leave one out."
        )
    if len(videos) > 1 and not path.is_dir():
        raise UserError(
            f"data.tracks_file: one table cannot serve {len(videos)} videos. Name a folder that has NAME.csv for each."
        )
    tables = {video: _table_of(video, path) for video in videos}
    tracks = {video: read_tracks(table, len(media.times(video))) for video, table in tables.items()}
    clips: list[KeypointItem] = []
    for item in items:
        assert item.origin and item.origin.frames
        video = item.files[0]
        tracked = {
            frame: tracks[video][frame] for frame in range(*item.origin.frames) if frame in tracks[video]
        }
        # As one of the item's files, a changed table is noticed by a resumed `predict`.
        files = (video, tables[video])
        clips.append(TrackedClip(item.name, item.source, files, origin=item.origin, tracked=tracked))
    return clips


def _table_of(video: Path, path: Path) -> Path:
    options = [path / f"{video.stem}{suffix}" for suffix in SUFFIXES] if path.is_dir() else [path]
    if found := next(filter(Path.is_file, options), None):
        return found
    raise UserError(f"data.tracks_file: {options[0]} does not exist. It must hold the boxes of {video.name}.")


def read_tracks(file: Path, frame_count: int) -> dict[int, list[Tracked]]:
    """Return the animals of each frame, counted from 0."""
    tracks: dict[int, list[Tracked]] = defaultdict(list)
    is_mot = re.match(r"\s*\d[\d.]*[\s,;]+-?\d", read_text(file)) is not None
    first = int(is_mot)
    for number, cells in enumerate(_mot_rows(file) if is_mot else _table_rows(file), 1):
        place = f"{file}, box {number}"
        if len(cells) < len(COLUMNS):
            raise DataError(f"{place}: it needs {', '.join(COLUMNS)}.")
        frame, individual, x, y, width, height = (parse_number(cell, place) for cell in cells[: len(COLUMNS)])
        if frame % 1 or not first <= frame < frame_count + first:
            counting = (
                "a table without a header counts from 1" if is_mot else "a table with a header counts from 0"
            )
            raise DataError(
                f"{place}: the video has no frame {frame:g}. It has {frame_count:,}, and {counting}."
            )
        if individual % 1 or not 0 <= individual < LARGEST_ID:
            raise DataError(
                f"{place}: its id {individual:g} must be a whole number from 0 up. Run the tracker first."
            )
        animals = tracks[int(frame) - first]
        if any(each.individual == individual for each in animals):
            raise DataError(f"{place}: frame {frame:g} has the id {individual:g} twice. Remove one.")
        animals.append(Tracked(int(individual), x + width / 2, y + height / 2))
    return dict(tracks)


def _mot_rows(file: Path) -> Iterator[list[str]]:
    """MOTChallenge's layout has no header. A spreadsheet that writes decimal commas parts the cells otherwise."""
    for line in read_text(file).splitlines():
        if line.strip(" \t,;"):
            yield re.split(r"[;\t]" if re.search(r"[;\t]", line) else r"[\s,]+", line.strip())


def _table_rows(file: Path) -> Iterator[list[str]]:
    return ([row[column] for column in COLUMNS] for row in read_table(file, COLUMNS))
