"""Drawn mice: labelled on clean floors in project/ and on littered ones in test/, and one clip of each in videos/."""

import csv
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import yaml
from scipy.ndimage import gaussian_filter

from taskzoo.datamodules.keypoints.animals.arena import ARENA_SCHEMA, SHAPE, SIDE, arena_item, draw_arena
from taskzoo.datamodules.keypoints.animals.body import poses_of
from taskzoo.datamodules.keypoints.formats.deeplabcut import DRAFTS, FRAMES_FOLDER
from taskzoo.datamodules.keypoints.labels import TO_OUR_PIXELS
from taskzoo.io.images import Pixels, write_pixels
from taskzoo.io.video import write_video

MICE = ("mouse1", "mouse2", "mouse3")
VIDEO_FRAMES = 200
LABELLED = range(0, VIDEO_FRAMES, 20)
SCORER = "drawn"


def write(folder: Path) -> None:
    (folder / "videos").mkdir()
    for video in ("clean5", "littered6"):
        write_clip(folder / "videos" / f"{video}.mp4")
    write_project(folder / "project", ("clean1", "clean2", "clean3", "clean4"))
    write_project(folder / "test", ("littered7", "littered8", "littered9"))


def write_clip(file: Path) -> None:
    write_video(file, (_frame(file.stem, number) for number in range(VIDEO_FRAMES)))


def write_project(project: Path, videos: Iterable[str]) -> None:
    for video in videos:
        folder = project / FRAMES_FOLDER / video
        folder.mkdir(parents=True)
        for number in LABELLED:
            write_pixels(folder / f"img{number:06d}.png", _frame(video, number))
        _write_truth(folder / f"CollectedData_{SCORER}.csv")
    settings = {"scorer": SCORER, "multianimalproject": True, "individuals": MICE}
    settings |= {"multianimalbodyparts": list(SHAPE), "skeleton": ARENA_SCHEMA.skeleton}
    (project / "config.yaml").write_text(yaml.safe_dump(settings), encoding="utf-8")


def copy_drawn_truth(drafts: str | Path) -> None:
    """Stand in for a person who corrects the drafts of these videos: write the positions that were drawn."""
    for table in Path(drafts).glob(f"{FRAMES_FOLDER}/*/{DRAFTS}"):
        _write_truth(table)


def _clip(video: str) -> int:
    """A video's name is its kind of floor, and the number of its clip."""
    return int(video.removeprefix("clean").removeprefix("littered"))


def _frame(video: str, number: int) -> Pixels:
    return draw_frame(_clip(video), number, has_litter=video.startswith("littered"))


def draw_frame(clip: int, number: int, has_litter: bool) -> Pixels:
    pixels = draw_arena(clip, number)
    if has_litter:
        blots = gaussian_filter(np.random.default_rng(clip).normal(size=(SIDE, SIDE, 1)), (2, 2, 0))
        pixels = (pixels * (1 - 0.6 * (blots / blots.std() - 0.8).clip(0, 1))).astype(np.uint8)
    return pixels.repeat(3, 2)


def _write_truth(table: Path) -> None:
    """Label each frame that lies beside `table`."""
    video, scorer = table.parent.name, table.stem.removeprefix("CollectedData_")
    columns = [(scorer, mouse, name, axis) for mouse in MICE for name in SHAPE for axis in "xy"]
    header = zip(("scorer", "individuals", "bodyparts", "coords"), zip(*columns, strict=True), strict=True)
    rows = [[title, "", "", *cells] for title, cells in header]
    for image in sorted(table.parent.glob("img*.png")):
        animals = arena_item(_clip(video), int(image.stem.removeprefix("img"))).animals
        labels = {each.individual: each.labels for each in animals}
        poses = poses_of([labels.get(str(number), {}) for number in range(len(MICE))], list(SHAPE))
        cells = ["" if np.isnan(value) else f"{value - TO_OUR_PIXELS:.2f}" for value in poses.flat]
        rows.append([FRAMES_FOLDER, video, image.name, *cells])
    with table.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
