"""Finds frame pairs and their flow in the folder layouts of the standard benchmarks."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from taskzoo.datamodules.flow.batch import FlowItem
from taskzoo.datamodules.flow.formats import FLOW_SUFFIXES
from taskzoo.datamodules.image_folder import SPLIT_FOLDERS
from taskzoo.errors import DataError, Report, UserError
from taskzoo.io.files import relative_name
from taskzoo.io.images import IMAGE_SUFFIXES
from taskzoo.io.kinds import some
from taskzoo.io.text import read_text

log = logging.getLogger(__name__)


SINTEL_PASSES = ("clean", "final")
CHAIRS_SPLIT_FILE = "FlyingChairs_train_val.txt"


class Listing:
    """A folder's files, by folder and lower-case stem."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.images: dict[Path, dict[str, Path]] = defaultdict(dict)
        self.flows: dict[Path, dict[str, Path]] = defaultdict(dict)
        #: Maps an image to another that has the same folder and stem.
        self.namesakes: dict[Path, Path] = {}
        for parent, inside in groupby(files, os.path.dirname):
            images = self.images[Path(parent)]
            flows = self.flows[Path(parent)]
            for file in inside:
                stem, suffix = os.path.splitext(file.name.lower())
                if suffix in IMAGE_SUFFIXES and (kept := images.setdefault(stem, file)) is not file:
                    self.namesakes[kept] = file
                # A PNG beside a .flo or PFM of its name is a picture of that flow.
                if suffix in FLOW_SUFFIXES and not (suffix == ".png" and stem in flows):
                    flows[stem] = file
        self.folders = list(self.images)


class Wanted(NamedTuple):
    """The files that one sample needs, each as a folder and a stem. Samples of one `source` stay together."""

    source: Path
    first: tuple[Path, str]
    second: tuple[Path, str]
    flow: tuple[Path, str]


def _numbers(stems: dict[str, Path], pattern: str) -> list[str]:
    found = {match[1] for match in map(re.compile(pattern).fullmatch, stems) if match}
    return sorted(found, key=lambda number: (int(number), number))


def _next(number: str) -> str:
    return f"{int(number) + 1:0{len(number)}}"


def _sintel(listing: Listing) -> Iterator[Wanted]:
    with_truth = {folder.parent.parent for folder in listing.folders if folder.parent.name == "flow"}
    for scene in listing.folders:
        if scene.parent.name in SINTEL_PASSES and scene.parent.parent in with_truth:
            truth = scene.parent.parent / "flow" / scene.name
            frames = _numbers(listing.images[scene], r"frame_(\d+)")
            starts = {*(frames[:-1] or frames), *_numbers(listing.flows[truth], r"frame_(\d+)")}
            for number in sorted(starts, key=int):
                this = f"frame_{number}"
                following = f"frame_{_next(number)}"
                yield Wanted(truth, (scene, this), (scene, following), (truth, this))


def _kitti(listing: Listing) -> Iterator[Wanted]:
    for truth in listing.folders:
        if truth.name == "flow_occ":
            cameras = [truth.with_name(name) for name in ("image_2", "colored_0", "image_0")]
            frames = next((folder for folder in cameras if listing.images[folder]), cameras[0])
            for number in _numbers(listing.images[frames] | listing.flows[truth], r"(\d+)_1[01]"):
                this = f"{number}_10"
                yield Wanted(truth / number, (frames, this), (frames, f"{number}_11"), (truth, this))


def _chairs(listing: Listing) -> Iterator[Wanted]:
    for folder in listing.folders:
        for number in _numbers(listing.images[folder] | listing.flows[folder], r"(\d+)_(img1|img2|flow)"):
            yield Wanted(folder / number, *((folder, f"{number}_{end}") for end in ("img1", "img2", "flow")))


def _middlebury(listing: Listing) -> Iterator[Wanted]:
    for scene in listing.folders:
        if scene.parent.name == "other-gt-flow":
            continue
        # The official download keeps the truth in a tree of its own, and only for some of the scenes.
        official = scene.parent.name.startswith(("other-data", "eval-data"))
        truth = scene.parent.with_name("other-gt-flow") / scene.name if official else scene
        numbers = _numbers(listing.flows[truth], r"flow(\d+)")
        if official and not numbers:
            continue
        for number in numbers or _numbers(listing.images[scene], r"frame(\d+)")[:1]:
            first = (scene, f"frame{number}")
            second = (scene, f"frame{_next(number)}")
            yield Wanted(truth, first, second, (truth, f"flow{number}"))


LAYOUTS = {"sintel": _sintel, "kitti": _kitti, "chairs": _chairs, "middlebury": _middlebury}


def layouts_in(listing: Listing) -> list[str]:
    """Return the layouts of which `listing` holds any part."""
    return [name for name, layout in LAYOUTS.items() if next(layout(listing), None)]


def split_of(folder: Path, root: Path) -> str:
    """Return the split that the folders between `root` and `folder` name."""
    names = (part.lower() for part in relative_name(folder, root).split("/"))
    return next((SPLIT_FOLDERS[name] for name in names if name in SPLIT_FOLDERS), "train")


def find_pairs(
    root: Path, listing: Listing, layout: str, sintel_pass: str, report: Report
) -> dict[str, list[FlowItem]]:
    """List the complete samples by split, and report those that lack a file."""
    chairs_split = _read_chairs_split(root) if layout == "chairs" else []
    found: dict[str, list[FlowItem]] = defaultdict(list)
    unlisted = []
    for source, *places in LAYOUTS[layout](listing):
        if layout == "sintel" and sintel_pass not in ("both", places[0][0].parent.name):
            continue
        kinds = (listing.images, listing.images, listing.flows)
        files = [kind[folder].get(stem) for kind, (folder, stem) in zip(kinds, places, strict=True)]
        present = tuple(file for file in files if file)
        if len(present) < len(files):
            folder, stem = places[files.index(None)]
            lacks = "partner frame" if None in files[:2] else "flow file"
            if present:
                report(DataError(f"{present[0]} has no {lacks}: {folder / stem}.* is missing. Restore it."))
            continue
        if twin := next((file for file in present[:2] if file in listing.namesakes), None):
            report(DataError(f"{twin} and {listing.namesakes[twin].name} claim the same frame. Remove one."))
            continue
        split = split_of(places[0][0], root)
        if chairs_split and 1 <= int(source.name) <= len(chairs_split):
            split = chairs_split[int(source.name) - 1]
        elif chairs_split:
            unlisted.append(relative_name(present[0], root))
        scene = relative_name(source, root)
        found[split].append(FlowItem(relative_name(present[0], root), scene, present, layout))
    if unlisted:
        message = "%d pair(s) have no line in %s, so their folder decides their split: %s."
        log.warning(message, len(unlisted), CHAIRS_SPLIT_FILE, some(unlisted))
    return dict(found)


def _read_chairs_split(root: Path) -> list[str]:
    """Return each pair's split from the official list, which lies in the data's folder or beside it."""
    for file in (root / CHAIRS_SPLIT_FILE, root.parent / CHAIRS_SPLIT_FILE):
        if file.is_file():
            marks = read_text(file).split()
            if not set(marks) <= {"1", "2"}:
                raise UserError(f"{file} must hold one line per pair: 1 for training, 2 for validation.")
            log.info("The split follows %s.", file)
            return ["train" if mark == "1" else "val" for mark in marks]
    return []
