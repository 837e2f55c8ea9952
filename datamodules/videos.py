"""Tells which numbered files are frames of one video. Those are so alike that they must share a split."""

import logging
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import cv2
import numpy as np

from taskzoo.errors import DataError
from taskzoo.io.files import natural_key
from taskzoo.io.images import Pixels, probe_image, read_pixels

log = logging.getLogger(__name__)

_FRAME_NAME = re.compile(r"(.*?(?:frame|slice|[._](?:mp4|avi|mov|mkv|webm))[\W_]*)\d+", re.IGNORECASE)
_VIDEO_NAME = re.compile(
    r"(?<![a-z])((video|vid|clip|scene|seq|sequence)[\W_]*\d.*\d|(videos|clips|frames|sequences|labeled-data)(?![a-z]))",
    re.IGNORECASE,
)
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")
#: How many files are compared with the next of their sequence.
PROBES = 8
#: On real video, neighbours score about 0.8 and distant frames 0.35. Digits of one class score 0.8 in any order.
ALIKE = 0.7
NEARLY_EQUAL = 0.95
MORE_ALIKE = 0.15
#: Unrelated photos score about 0.1, so above this, files may be frames that were picked far apart.
SAME_SCENE = 0.22
THUMBNAIL = 32

#: What stays together when validation data is held out.
GroupBy = Literal["auto", "file", "sequence", "folder"]


def sequence_of(name: str) -> str | None:
    """Return what a numbered file shares with its sequence, as `clips/a_#` for `clips/a_07.png`."""
    folder, slash, file = name.rpartition("/")
    stem = file.rpartition(".")[0] or file
    if frame := _FRAME_NAME.match(stem):
        return f"{folder}{slash}{frame[1]}#"
    pattern, numbers = _LAST_NUMBER.subn("#", stem)
    return folder + slash + pattern if numbers else None


def is_named_as_video(name: str) -> bool:
    """Tell whether a numbered file's path says so, as `frame_07.png` and `video2/07.png` do."""
    return bool(_FRAME_NAME.match(name.rpartition("/")[2]) or _VIDEO_NAME.search(name))


class Videos(NamedTuple):
    #: The video of each file that is a frame, by the file's name.
    of_frame: dict[str, str]
    #: Those that may as well be photos of one kind, such as faces or digits.
    guessed: set[str]


def find_videos(files: Mapping[str, Path], trust_names: bool = True) -> Videos:
    """Find the frames among `files`, judging by names and then by a few pictures."""
    sequences = numbered_sequences(list(files))
    named = {key for key, names in sequences.items() if trust_names and is_named_as_video(names[0])}
    unnamed = {key: [files[name] for name in names] for key, names in sequences.items() if key not in named}
    probes = _probe(list(unnamed.values()))
    followed = sum(probe.is_followed for probe in probes)
    guessed: set[str] = set()
    if followed < 0.75 * len(probes):
        if followed > 0.25 * len(probes) or statistics.median(probe.near for probe in probes) >= SAME_SCENE:
            guessed = set(unnamed)
        else:
            sequences = {key: sequences[key] for key in sequences if key in named}
            log.info(
                "Numbered files count as separate pictures. For frames of videos, set data.group_by=sequence."
            )
    return Videos({name: key for key, names in sequences.items() for name in names}, guessed)


def spans_in(videos: Mapping[str, str], reach: int = 1) -> dict[str, tuple[int, int]]:
    """Give each frame its `Place.span`, by the order of the names. `reach` frames on either side are too alike."""
    counts: Counter[str] = Counter()
    spans = {}
    for name in sorted(videos, key=natural_key):
        position = counts[videos[name]]
        spans[name] = position, position + reach
        counts[videos[name]] += 1
    return spans


def numbered_sequences(names: Sequence[str]) -> dict[str, list[str]]:
    """Return the sequences of two or more files, each in the order of `names`."""
    sequences = defaultdict(list)
    for name in names:
        sequences[sequence_of(name)].append(name)
    return {key: members for key, members in sequences.items() if key and len(members) > 1}


class Probe(NamedTuple):
    """How like a file is to the next of its sequence, and to a distant one."""

    near: float = 0.0
    far: float = 0.0

    @property
    def is_followed(self) -> bool:
        return self.near >= NEARLY_EQUAL or (self.near >= ALIKE and self.near - self.far >= MORE_ALIKE)


def _probe(sequences: list[list[Path]]) -> list[Probe]:
    """Try evenly spread files."""
    places = [(files, index) for files in sequences for index in range(len(files) - 1)]
    count = min(PROBES, len(places))
    return [_compare(*places[(2 * probe + 1) * len(places) // (2 * count)]) for probe in range(count)]


def _compare(files: list[Path], index: int) -> Probe:
    distant = files[0] if index >= len(files) / 2 else files[-1]
    try:
        size = probe_image(files[index])[:2]
        if size != probe_image(files[index + 1])[:2]:
            return Probe()
        this = _details(files[index])
        near = _likeness(this, _details(files[index + 1]))
        if near < ALIKE and min(size) < THUMBNAIL:  # any two such small pictures are somewhat alike
            return Probe()
        return Probe(near, _likeness(this, _details(distant)))
    except DataError:  # the loader will report it
        return Probe()


def _details(file: Path) -> Pixels:
    """Return a thumbnail without its broad shading, which unrelated photos share."""
    size = (THUMBNAIL, THUMBNAIL)
    thumbnail = cv2.resize(read_pixels(file, 1), size, interpolation=cv2.INTER_AREA).astype(np.float32)
    return np.asarray(thumbnail - cv2.blur(thumbnail, (7, 7)))


def _likeness(first: Pixels, second: Pixels) -> float:
    """Return the best correlation over shifts of up to a tenth of the side. A flat image is like nothing."""
    centre = second[3:-3, 3:-3]
    return float(cv2.matchTemplate(first, centre, cv2.TM_CCOEFF_NORMED).max()) if np.ptp(centre) else 0.0
