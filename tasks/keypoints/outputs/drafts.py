"""Which images go into the label sets that people correct, and how their pixels are saved."""

import logging
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from taskzoo.datamodules.keypoints import media
from taskzoo.datamodules.keypoints.drawing import as_image
from taskzoo.datamodules.keypoints.formats import handles
from taskzoo.datamodules.keypoints.labels import points_along
from taskzoo.io.files import atomic_write
from taskzoo.io.images import Appearance, jpeg, read_appearance, write_pixels
from taskzoo.io.stems import fit_stems
from taskzoo.tasks.keypoints.findings import Findings, Namer
from taskzoo.tasks.keypoints.outputs.results import Result
from taskzoo.tasks.keypoints.prediction import Curve

log = logging.getLogger(__name__)

JPEG_SUFFIXES = (".jpg", ".jpeg")


class Still(NamedTuple):
    """An image to correct. `rows` are those of its objects in `result`."""

    folder: str
    name: str
    result: Result
    rows: range
    frame: int = 0

    def findings(self, row: int) -> Findings:
        """Return one of `rows`, with each curve's handles among its points."""
        findings = self.result.findings(row)
        for curve in self.result.namer.curves:
            line, confidence = findings.shapes[curve]
            places = points_along(line, np.linspace(0, 1, handles.COUNT))[:, None]
            for name, place in zip(handles.handles_of(curve), places, strict=True):
                findings.shapes[name] = Curve(place, confidence)
                if curve in findings.found:
                    findings.found[name] = [place]
        return findings

    def save(self, path: Path) -> None:
        """Write the pixels that the network saw, and how to show them. Labels get shared, so no other metadata."""
        file = self.result.file
        if path.suffix.lower() in JPEG_SUFFIXES:
            with atomic_write(path, durable=False) as temporary:
                temporary.write_bytes(jpeg.without_metadata(file.read_bytes()))
            return
        pixels, alpha, _ = media.read(file, self.frame)
        if pixels.dtype.kind == "f":
            picture = media.read(file, self.frame, normalise="auto")
            pixels, alpha = np.asarray(as_image(picture._replace(alpha=None))), None
        write_pixels(
            path, pixels, alpha, read_appearance(file) if media.is_plain_image(file) else Appearance()
        )


class Drafts(NamedTuple):
    """All that a label set is written from."""

    stills: list[Still]
    videos: dict[str, Result]  # by the folder of their frames
    namer: Namer  # it has handles in place of the curves
    individuals: Sequence[str] = ()  # what the labelling project calls its animals


def choose_drafts(
    results: Sequence[Result], pick: Callable[[Result], list[int]], namer: Namer, individuals: Sequence[str]
) -> Drafts:
    """Take every image, and of each video the frames at the places that `pick` gives."""
    origins = [
        (result.stem if result.is_video else _folder_of(result.stem), result.is_video) for result in results
    ]
    # DeepLabCut has one level of folders, and validation holds out whole ones.
    wanted = {origin: origin[0].replace("/", "_") for origin in origins}
    folders = dict(zip(wanted, fit_stems(list(wanted.values()), ["{}"]), strict=True))
    drafts = Drafts([], {}, _with_handles(namer), individuals)
    for folder, result in zip(map(folders.__getitem__, origins), results, strict=True):
        if not result.is_video:
            name = PurePosixPath(result.stem).name + (result.file.suffix if _stays_jpeg(result) else ".png")
            drafts.stills.append(Still(folder, name, result, result.rows_at(0)))
            continue
        drafts.videos[folder] = result
        if not (places := pick(result)):
            log.warning("%s: no frame shows anything, so none is among the frames to label.", result.file)
        for place in places:
            frame = result.frames[place]
            drafts.stills.append(Still(folder, f"img{frame:06d}.png", result, result.rows_at(place), frame))
    return drafts


def _with_handles(namer: Namer) -> Namer:
    """The skeleton joins them, so that a labelling tool shows the curve."""
    rows = list(map(handles.handles_of, namer.curves))
    bones = [bone for row in rows for bone in pairwise(row)]
    names = [*namer.points, *(name for row in rows for name in row)]
    return namer._replace(names=names, curves=(), skeleton=[*namer.skeleton, *bones])


def _folder_of(stem: str) -> str:
    return stem.rpartition("/")[0] or "images"


def _stays_jpeg(result: Result) -> bool:
    """Tools disagree on whether to obey an EXIF rotation, so a rotated photo is written upright, as a PNG."""
    if result.file.suffix.lower() not in JPEG_SUFFIXES or result.medium.orientation > 1:
        return False
    with result.file.open("rb") as file:
        return file.read(len(jpeg.START)) == jpeg.START
