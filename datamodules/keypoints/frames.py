"""Reads from an image's name which video it is from, and finds its neighbours."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from taskzoo.io.files import relative_name

UNITY_FRAME = re.compile(r"(\d\d-[0-9a-f]{64})-\d{4,}")
NUMBERED = re.compile(r"(.*?)(\d{1,18})")
VIDEO_FIELDS = ("vid_id", "video_id")


def unity_frame(name: str) -> re.Match[str] | None:
    """Match a Unity frame name, whatever folder, suffix or copy mark it has. Group 1 is the video."""
    if len(name) < 72:  # no such name is shorter, and this test is quicker than the pattern
        return None
    stem = re.split(r"[\\/]", name)[-1].split(".")[0]
    return UNITY_FRAME.fullmatch(re.sub(r"_\(\d\)", "", stem).lower())


def stated_video(file: Path, entry: Mapping[str, Any]) -> str | None:
    """Return the video that an image is from, if its Unity name or its `entry` in the labels says so."""
    if match := unity_frame(file.name):
        return match[1]
    stated = (entry.get(field) for field in VIDEO_FIELDS)
    return next((f"video {each}" for each in stated if each not in (None, "")), None)


def source_of(file: Path, root: Path, numbered: bool) -> str:
    """The source that the file's name alone gives. `numbered` files are frames of a video."""
    if match := unity_frame(file.name):
        return match[1]
    name = relative_name(file, root)
    match = NUMBERED.fullmatch(file.stem) if numbered else None
    return name.removesuffix(file.name) + match[1] if match else name


def neighbour(file: Path, offset: int) -> Path | None:
    """The file whose name ends in this one's frame number plus `offset`, if there is one."""
    match = NUMBERED.fullmatch(file.stem)
    if match is None or (number := int(match[2]) + offset) < 0:
        return None
    candidates = (file.with_stem(f"{match[1]}{number:0{width}d}") for width in (len(match[2]), 1))
    return next((candidate for candidate in candidates if candidate.is_file()), None)
