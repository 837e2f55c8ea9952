"""Finds image pairs in the folder layouts of DIV2K, the benchmarks and BasicSR."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from taskzoo.core.items import Item
from taskzoo.datamodules.image_folder import SPLIT_FOLDERS
from taskzoo.errors import DataError, Report, UserError
from taskzoo.io.files import relative_name

log = logging.getLogger(__name__)

HIGH_FOLDER = re.compile(r"(?:(?P<family>.*)[_-])?(?:hr|gt|gtmod\d+)(?P<sub>_sub)?", re.IGNORECASE)
LOW_FOLDER = re.compile(r"(?:(?P<family>.*)[_-])?lr(?P<kind>[_-].*|bic.*|x\d+)?", re.IGNORECASE)
SCALE_FOLDER = re.compile(r"x(?P<scale>\d+)(?P<sub>_sub)?", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Pair(Item):
    """`files` is the high-resolution image, then the low-resolution one if there is a file for it."""

    box: tuple[int, int, int] | None = None  # top, left and side, where only a square of it is meant


class Located(NamedTuple):
    """An image, and what its folders say about it."""

    file: Path
    group: tuple[str, ...]  # the parent folders and name prefix that an HR folder shares with its LR folder
    inner: tuple[str, ...]  # the folders between the HR or LR folder and the file
    sub_images: bool = False  # whether it is one of BasicSR's crops, in a folder that ends in _sub
    kind: str = ""  # the rest of an LR folder's name, which says how it was reduced, such as _bicubic


def make_pair(root: Path, high: Path, low: Path | None = None) -> Pair:
    """Return the item for a high-resolution image under `root`, and its partner if it has one."""
    name = relative_name(high, root)
    # BasicSR's sub-images 0001_s001, 0001_s002, ... are one photo, and must share a split.
    source = re.sub(r"_s\d+(\.\w+)$", r"\1", name)
    return Pair(name, source, (high,) if low is None else (high, low))


def pair_folders(
    root: Path, highs: Sequence[Path], low_root: Path, lows: Sequence[Path], scale: int, report: Report
) -> list[Pair]:
    """Pair two folders that were named separately."""
    inside_low_root = set(lows)
    located = [Located(file, (), _folders(file, root)) for file in highs if file not in inside_low_root]
    reduced = [_locate_low(file, (), _folders(file, low_root), "", scale) for file in lows]
    pairs = _match(located, [low for low in reduced if low], scale, report)
    return [make_pair(root, high.file, low) for high, low in pairs]


def pair_layout(
    root: Path, files: Sequence[Path], scale: int, report: Report
) -> dict[str, list[Pair]] | None:
    """Pair the images of a known layout by split, or return None if `root` has no HR folder."""
    highs: dict[tuple[str, ...], list[Located]] = defaultdict(list)
    lows: dict[tuple[str, ...], list[Located]] = defaultdict(list)
    unplaced = []
    for file in files:
        folders = _folders(file, root)
        for depth, folder in enumerate(folders):
            if match := HIGH_FOLDER.fullmatch(folder) or LOW_FOLDER.fullmatch(folder):
                group = (*folders[:depth], match["family"] or "")
                inner = folders[depth + 1 :]
                if match.re is HIGH_FOLDER:
                    highs[group].append(Located(file, group, inner, bool(match["sub"])))
                elif low := _locate_low(file, group, inner, (match["kind"] or "").lower(), scale):
                    lows[group].append(low)
                break
        else:
            unplaced.append(file)
    if not highs:
        return None
    if unplaced:
        log.warning(
            "%d images outside the HR and LR folders are not used, such as %s. data.format=photos uses all.",
            len(unplaced),
            unplaced[0],
        )
    found: dict[str, list[Pair]] = defaultdict(list)
    for group, located in highs.items():
        # Crops lie beside the whole photos that they were cut from, so only the crops are used.
        sub_images = any(high.sub_images for high in located)
        located = [high for high in located if high.sub_images == sub_images]
        reduced = _one_kind([low for low in lows[group] if low.sub_images == sub_images])
        pairs: Sequence[tuple[Located, Path | None]] = [(high, None) for high in located]
        if reduced:
            pairs = _match(located, reduced, scale, report)
        else:
            parent = located[0].file.parent
            log.info("No x%d images match %s, so they are made by bicubic reduction.", scale, parent)
        for high, low_file in pairs:
            found[_split_of((*group, *high.inner[:1]))].append(make_pair(root, high.file, low_file))
    return dict(found)


def _folders(file: Path, root: Path) -> tuple[str, ...]:
    return tuple(relative_name(file, root).split("/")[:-1])


def _split_of(folders: Sequence[str]) -> str:
    words = (word for folder in folders for word in re.split(r"[_-]", folder.lower()))
    return next((SPLIT_FOLDERS[word] for word in words if word in SPLIT_FOLDERS), "train")


def _locate_low(
    file: Path, group: tuple[str, ...], inner: tuple[str, ...], kind: str, scale: int
) -> Located | None:
    """Return None for an image in the folder of another scale."""
    sub_images = kind.endswith("_sub")
    stated = re.search(r"x(?P<scale>\d+)", kind)
    if inner and (folder := SCALE_FOLDER.fullmatch(inner[0])):
        sub_images = sub_images or bool(folder["sub"])
        stated = folder
        inner = inner[1:]
    if stated and int(stated["scale"]) != scale:
        return None
    return Located(file, group, inner, sub_images, kind)


def _one_kind(lows: list[Located]) -> list[Located]:
    kinds = sorted({low.kind for low in lows})
    if len(kinds) < 2:
        return lows
    bicubic = [low for low in lows if "bic" in low.kind]
    if len({low.kind for low in bicubic}) != 1:
        raise UserError(
            f"{lows[0].file.parent} is one of several LR folders for the same images. "
            "Name the pair that you mean: data.root=HR_FOLDER data.lr_root=LR_FOLDER."
        )
    log.info("Of several LR folders, the bicubic one is used. data.lr_root names another.")
    return bicubic


def _match(
    highs: Sequence[Located], lows: Sequence[Located], scale: int, report: Report
) -> list[tuple[Located, Path]]:
    """Pair by stem, with an optional x<scale> on the low side; never by position."""
    stems = {(high.inner, high.file.stem) for high in highs}
    partners: dict[tuple[tuple[str, ...], str], list[Path]] = defaultdict(list)
    for low in lows:
        stem = low.file.stem
        if (low.inner, stem) not in stems:
            stem = re.sub(rf"_?[xX]{scale}(_s\d+)?$", r"\1", stem)
        if (low.inner, stem) in stems:
            partners[low.inner, stem].append(low.file)
        else:
            report(
                DataError(f"{low.file} has no high-resolution image named {stem}. Add it or remove this one.")
            )
    pairs = []
    for high in highs:
        candidates = partners[high.inner, high.file.stem]
        if len(candidates) > 1:
            candidates = [file for file in candidates if file.suffix == high.file.suffix] or candidates
        if len(candidates) == 1:
            pairs.append((high, candidates[0]))
        elif candidates:
            report(DataError(f"{high.file} matches both {candidates[0]} and {candidates[1]}. Remove one."))
        else:
            wanted = f"{high.file.stem} or {high.file.stem}x{scale}"
            report(
                DataError(
                    f"{high.file} has no low-resolution image named {wanted}. Add it or remove this one."
                )
            )
    return pairs
