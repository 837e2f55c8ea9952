"""Finds frame pairs and their flow in the folder layouts of the standard benchmarks."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

from taskzoo.datamodules.flow.batch import FlowItem
from taskzoo.datamodules.flow.formats import FLO5, FLOW_SUFFIXES
from taskzoo.datamodules.image_folder import SPLIT_FOLDERS
from taskzoo.errors import DataError, Report, UserError
from taskzoo.io.files import as_unpacked, relative_name
from taskzoo.io.images import IMAGE_SUFFIXES
from taskzoo.io.kinds import some
from taskzoo.io.text import read_text

log = logging.getLogger(__name__)


SINTEL_PASSES = ("clean", "final")
Format = Literal[
    "auto", "g5nr", "frames", "sintel", "kitti", "chairs", "middlebury", "things", "hd1k", "spring"
]
SintelPass = Literal["both", "clean", "final"]
CHAIRS_SPLIT_FILE = "FlyingChairs_train_val.txt"
_THINGS_PASS = re.compile(r"frames_(clean|final)pass(_webp)?")


class FileIndex:
    """A folder's files, by folder and lower-case stem."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.images: dict[Path, dict[str, Path]] = defaultdict(dict)
        self.flows: dict[Path, dict[str, Path]] = defaultdict(dict)
        #: Maps an image to another that has the same folder and stem.
        self.namesakes: dict[Path, Path] = {}
        for parent, inside in groupby(files, lambda file: os.path.dirname(as_unpacked(file))):
            images = self.images[Path(parent)]
            flows = self.flows[Path(parent)]
            for file in inside:
                stem, suffix = os.path.splitext(file.name.lower())
                if suffix in IMAGE_SUFFIXES and (kept := images.setdefault(stem, file)) is not file:
                    self.namesakes[kept] = file
                # A PNG beside a .flo or PFM of its name is a picture of that flow.
                if suffix in (*FLOW_SUFFIXES, FLO5) and not (suffix == ".png" and stem in flows):
                    flows[stem] = file
        self.folders = list(self.images)


class Wanted(NamedTuple):
    """The files that one sample needs, each as a folder and a stem. Samples of one `source` stay together."""

    source: Path
    first: tuple[Path, str]
    second: tuple[Path, str]
    flow: tuple[Path, str]
    #: `clean` or `final`, where a scene is rendered in both ways.
    rendering: str | None = None
    is_backward: bool = False


def _numbers(stems: dict[str, Path], pattern: str) -> list[str]:
    found = {match[1] for match in map(re.compile(pattern).fullmatch, stems) if match}
    return sorted(found, key=lambda number: (int(number), number))


def _next(number: str, step: int = 1) -> str:
    return f"{int(number) + step:0{len(number)}}"


def _steps(numbers: Sequence[str], is_backward: bool) -> Iterator[tuple[str, str]]:
    """Yield each frame's number with that of the one after it, or before it."""
    for number in numbers[1:] if is_backward else numbers[:-1]:
        yield number, _next(number, -1 if is_backward else 1)


def _sintel(index: FileIndex) -> Iterator[Wanted]:
    with_truth = {folder.parent.parent for folder in index.folders if folder.parent.name == "flow"}
    for scene in index.folders:
        if scene.parent.name in SINTEL_PASSES and scene.parent.parent in with_truth:
            truth = scene.parent.parent / "flow" / scene.name
            frames = _numbers(index.images[scene], r"frame_(\d+)")
            starts = {*(frames[:-1] or frames), *_numbers(index.flows[truth], r"frame_(\d+)")}
            for number in sorted(starts, key=int):
                this = f"frame_{number}"
                following = f"frame_{_next(number)}"
                yield Wanted(truth, (scene, this), (scene, following), (truth, this), scene.parent.name)


def _kitti(index: FileIndex) -> Iterator[Wanted]:
    for truth in index.folders:
        if truth.name == "flow_occ":
            cameras = [truth.with_name(name) for name in ("image_2", "colored_0", "image_0")]
            frames = next((folder for folder in cameras if index.images[folder]), cameras[0])
            for number in _numbers(index.images[frames] | index.flows[truth], r"(\d+)_1[01]"):
                this = f"{number}_10"
                yield Wanted(truth / number, (frames, this), (frames, f"{number}_11"), (truth, this))


def _chairs(index: FileIndex) -> Iterator[Wanted]:
    for folder in index.folders:
        for number in _numbers(index.images[folder] | index.flows[folder], r"(\d+)_(img1|img2|flow)"):
            first, second, flow = ((folder, f"{number}_{end}") for end in ("img1", "img2", "flow"))
            yield Wanted(folder / number, first, second, flow)


def _middlebury(index: FileIndex) -> Iterator[Wanted]:
    for scene in index.folders:
        if scene.parent.name == "other-gt-flow":
            continue
        # The official download keeps the truth in a tree of its own, and only for some of the scenes.
        official = scene.parent.name.startswith(("other-data", "eval-data"))
        truth = scene.parent.with_name("other-gt-flow") / scene.name if official else scene
        numbers = _numbers(index.flows[truth], r"flow(\d+)")
        if official and not numbers:
            continue
        for number in numbers or _numbers(index.images[scene], r"frame(\d+)")[:1]:
            first = (scene, f"frame{number}")
            second = (scene, f"frame{_next(number)}")
            yield Wanted(truth, first, second, (truth, f"flow{number}"))


def _things(index: FileIndex) -> Iterator[Wanted]:
    """FlyingThings3D, as RAFT uses it: the left camera, forwards and backwards."""
    for frames in index.folders:
        # As in frames_cleanpass/TRAIN/A/0000/left.
        rendering = _THINGS_PASS.fullmatch(frames.parts[-5]) if len(frames.parts) >= 5 else None
        if rendering is None or frames.name != "left":
            continue
        scene = frames.parents[4].joinpath("optical_flow", *frames.parts[-4:-1])
        for is_backward, direction in ((False, "future"), (True, "past")):
            for number, other in _steps(_numbers(index.images[frames], r"(\d+)"), is_backward):
                truth = (scene / f"into_{direction}" / "left", f"opticalflowinto{direction}_{number}_l")
                yield Wanted(scene, (frames, number), (frames, other), truth, rendering[1], is_backward)


def _hd1k(index: FileIndex) -> Iterator[Wanted]:
    for frames in index.folders:
        if frames.parts[-2:] == ("hd1k_input", "image_2"):
            truth = frames.parents[1] / "hd1k_flow_gt" / "flow_occ"
            matches = filter(None, map(re.compile(r"(\d+)_(\d+)").fullmatch, index.images[frames]))
            for sequence, inside in groupby(matches, lambda match: match[1]):
                for number, other in _steps([match[2] for match in inside], is_backward=False):
                    this = f"{sequence}_{number}"
                    yield Wanted(
                        truth / sequence, (frames, this), (frames, f"{sequence}_{other}"), (truth, this)
                    )


def _spring(index: FileIndex) -> Iterator[Wanted]:
    """Both cameras, in each direction whose flow was downloaded."""
    folders = set(index.folders)
    for frames in index.folders:
        if frames.name not in ("frame_left", "frame_right"):
            continue
        for is_backward, direction in ((False, "FW"), (True, "BW")):
            truth = frames.with_name(frames.name.replace("frame", f"flow_{direction}"))
            numbers = _numbers(index.images[frames], rf"{frames.name}_(\d+)") if truth in folders else []
            for number, other in _steps(numbers, is_backward):
                first, second = ((frames, f"{frames.name}_{each}") for each in (number, other))
                yield Wanted(
                    frames.parent, first, second, (truth, f"{truth.name.lower()}_{number}"), None, is_backward
                )


FIRST_LAYOUTS = {"sintel": _sintel, "kitti": _kitti, "chairs": _chairs, "middlebury": _middlebury}
#: A run that began under the first listing rules does not know the further ones.
LAYOUTS = FIRST_LAYOUTS | {"things": _things, "hd1k": _hd1k, "spring": _spring}


def renderings_of(frame: Path, layout: str) -> list[Path]:
    """Return `frame` and, where Sintel or FlyingThings3D has it, the same frame in the other pass."""
    if layout not in ("sintel", "things"):
        return [frame]
    folder = frame.parents[1 if layout == "sintel" else 4]
    names = {re.sub("clean|final", rendering, folder.name) for rendering in SINTEL_PASSES}
    files = (folder.with_name(name) / frame.relative_to(folder) for name in sorted(names))
    return [file for file in files if file.exists()]


def layouts_in(index: FileIndex, names: Iterable[str], with_truth: bool) -> list[str]:
    """Return those of the layouts `names` of which `index` holds any part or, `with_truth`, any flow."""

    def counts(wanted: Wanted) -> bool:
        return not with_truth or wanted.flow[1] in index.flows[wanted.flow[0]]

    return [name for name in names if any(map(counts, LAYOUTS[name](index)))]


def split_of(folder: Path, root: Path) -> str:
    """Return the split that the folders between `root` and `folder` name."""
    names = (part.lower() for part in relative_name(folder, root).split("/"))
    return next((SPLIT_FOLDERS[name] for name in names if name in SPLIT_FOLDERS), "train")


def find_pairs(
    root: Path, index: FileIndex, layout: str, sintel_pass: str, report: Report, needs_truth: bool
) -> dict[str, list[FlowItem]]:
    """List the complete samples by split, and report those that lack a file."""
    chairs_split = _read_chairs_split(root) if layout == "chairs" else []
    found: dict[str, list[FlowItem]] = defaultdict(list)
    unlisted = []
    for source, first, second, flow, rendering, is_backward in LAYOUTS[layout](index):
        if sintel_pass != "both" and rendering not in (None, sintel_pass):
            continue
        places = (first, second, flow)
        kinds = (index.images, index.images, index.flows)
        files = [kind[folder].get(stem) for kind, (folder, stem) in zip(kinds, places, strict=True)]
        present = tuple(file for file in files if file)
        if None in (files if needs_truth else files[:2]):
            folder, stem = places[files.index(None)]
            lacks = "partner frame" if None in files[:2] else "flow file"
            advice = "Restore it." if None in files[:2] else "Restore it, or use task.loss=unsupervised."
            if present:
                report(DataError(f"{present[0]} has no {lacks}: {folder / stem}.* is missing. {advice}"))
            continue
        if twin := next((file for file in present[:2] if file in index.namesakes), None):
            report(DataError(f"{twin} and {index.namesakes[twin].name} claim the same frame. Remove one."))
            continue
        split = split_of(first[0], root)
        if chairs_split and 1 <= int(source.name) <= len(chairs_split):
            split = chairs_split[int(source.name) - 1]
        elif chairs_split:
            unlisted.append(relative_name(present[0], root))
        name = relative_name(present[0], root) + " (backward)" * is_backward
        found[split].append(FlowItem(name, relative_name(source, root), present, layout))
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
