"""Tells which numbered files are frames of one video. Those are so alike that they must share a split."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np

from taskzoo.errors import DataError
from taskzoo.io.images import Pixels, probe_image, read_pixels

log = logging.getLogger(__name__)

_FRAME_NAME = re.compile(r"(.*?(?:frame|slice|[._](?:mp4|avi|mov|mkv|webm))[\W_]*)\d+", re.IGNORECASE)
_VIDEO_NAME = re.compile(
    r"(?<![a-z])((video|vid|clip|scene|seq|sequence)[\W_]*\d.*\d|(videos|clips|frames|sequences)(?![a-z]))",
    re.IGNORECASE,
)
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")
#: How many files are compared with the next of their sequence.
PROBES = 8
#: On real video, neighbours score about 0.8 and distant frames 0.35. Digits of one class score 0.8 in any order.
ALIKE = 0.7
NEARLY_EQUAL = 0.95
MORE_ALIKE = 0.15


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


def find_videos(files: Mapping[str, Path], trust_names: bool = True) -> dict[str, str]:
    """Map each name in `files` that is a frame to its video, judging by names and then by a few pictures."""
    sequences = numbered_sequences(list(files))
    videos = {key for key, names in sequences.items() if trust_names and is_named_as_video(names[0])}
    unnamed = [[files[name] for name in names] for key, names in sequences.items() if key not in videos]
    alike, probed = _probe(unnamed)
    if probed and len(alike) >= 0.75 * probed:
        videos = set(sequences)
    elif len(alike) > 0.25 * probed:
        log.warning(
            "%d of %d numbered files that were tried look like the next one, such as %s. If they are frames of "
            "videos, keep each video in one split with data.group_by=sequence.",
            len(alike),
            probed,
            alike[0],
        )
    elif probed:
        log.info(
            "Numbered files count as separate pictures. For frames of videos, set data.group_by=sequence."
        )
    return {name: key for key, names in sequences.items() if key in videos for name in names}


def numbered_sequences(names: Sequence[str]) -> dict[str, list[str]]:
    """Return the sequences of two or more files, each in the order of `names`."""
    sequences = defaultdict(list)
    for name in names:
        sequences[sequence_of(name)].append(name)
    return {key: members for key, members in sequences.items() if key and len(members) > 1}


def _probe(sequences: list[list[Path]]) -> tuple[list[Path], int]:
    """Try evenly spread files. Return those that look like a frame before the next, and how many were tried."""
    places = [(files, index) for files in sequences for index in range(len(files) - 1)]
    count = min(PROBES, len(places))
    tried = [places[(2 * probe + 1) * len(places) // (2 * count)] for probe in range(count)]
    return [files[index] for files, index in tried if _is_followed(files, index)], count


def _is_followed(files: list[Path], index: int) -> bool:
    distant = files[0] if index >= len(files) / 2 else files[-1]
    try:
        if probe_image(files[index])[:2] != probe_image(files[index + 1])[:2]:
            return False
        this = _details(files[index])
        near = _likeness(this, _details(files[index + 1]))
        return near >= NEARLY_EQUAL or (
            near >= ALIKE and near - _likeness(this, _details(distant)) >= MORE_ALIKE
        )
    except DataError:  # the loader will report it
        return False


def _details(file: Path) -> Pixels:
    """Return a thumbnail without its broad shading, which unrelated photos share."""
    thumbnail = cv2.resize(read_pixels(file, 1), (32, 32), interpolation=cv2.INTER_AREA).astype(np.float32)
    return np.asarray(thumbnail - cv2.blur(thumbnail, (7, 7)))


def _likeness(first: Pixels, second: Pixels) -> float:
    """Return the best correlation over shifts of up to a tenth of the side. A flat image is like nothing."""
    centre = second[3:-3, 3:-3]
    return float(cv2.matchTemplate(first, centre, cv2.TM_CCOEFF_NORMED).max()) if np.ptp(centre) else 0.0
