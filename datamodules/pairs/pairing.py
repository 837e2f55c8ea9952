"""Finds image pairs: in the folder layouts of DIV2K, the benchmarks and BasicSR, or side by side.

Folder names decide first (`SURE_FOLDERS`, then `MAYBE_FOLDERS`), and otherwise the marks in the files' names.
Within a layout, files pair by stem, or else by the stem without its marks.
"""

import functools
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

from taskzoo.core.items import Item
from taskzoo.datamodules.image_folder import SPLIT_FOLDERS, mention_unused, split_images
from taskzoo.datamodules.pairs.file_names import may_mark_low, read_marks
from taskzoo.errors import DataError, Report, UserError
from taskzoo.io.files import as_unpacked, is_folder, list_files, relative_name
from taskzoo.io.images import ImageInfo
from taskzoo.io.kinds import some

log = logging.getLogger(__name__)


class FolderNames(NamedTuple):
    """What the folders of the two sides are called. Partners share the `family`, as in DIV2K_train_HR."""

    high: re.Pattern[str]
    low: re.Pattern[str]


def _folder_names(high: str, low: str) -> FolderNames:
    family = "(?:(?P<family>.*)[_-])?"
    return FolderNames(
        re.compile(rf"{family}(?:{high})(?P<sub>_sub)?", re.IGNORECASE),
        re.compile(rf"{family}(?:{low})(?P<kind>[_-].*|bic.*|x\d+)?", re.IGNORECASE),
    )


_RESOLUTION = "(?:[ _-]?res(?:olution)?)?"
SURE_FOLDERS = _folder_names(r"hr|gt|gtmod\d+", "lr")
#: These also name folders of plain photos, so they count only where both sides are there and share a file's name.
MAYBE_FOLDERS = _folder_names(
    f"hq|high{_RESOLUTION}|targets?|sharp|clean|ground[ _-]?truth",
    f"lq|low{_RESOLUTION}|inputs?|blur|blurry|noisy",
)
SCALE_FOLDER = re.compile(r"x(?P<scale>\d+)(?P<sub>_sub)?", re.IGNORECASE)

Group = tuple[str, ...]
Format = Literal["auto", "photos", "paired"]


class SideNames(NamedTuple):
    """What a task's messages call the key for the inputs' folder, an input and its truth."""

    key: str = "lr_root"
    low: str = "low-resolution"
    high: str = "high-resolution"

    @property
    def advice(self) -> str:
        return f"Name the pair that you mean: data.root=HR_FOLDER data.{self.key}=LR_FOLDER"

    def roots(self, *folders: tuple[Path | None, str | Path | None]) -> dict[Path, Path]:
        """Map each folder of truth to that of its inputs, given the two for training and then for validation."""
        found: dict[Path, Path] = {}
        for prefix, (high, low) in zip(("", "val_"), folders, strict=True):
            if low is not None and high is None:
                raise UserError(
                    f"data.{prefix}{self.key} needs its {self.high} folder too: data.{prefix}root=DIR."
                )
            if low is not None and high is not None:
                found.setdefault(high, Path(low).expanduser())
        return found


@dataclass(frozen=True, slots=True)
class Pair(Item):
    """`files` is the high-resolution image, then the low-resolution one if there is a file for it."""

    box: tuple[int, int, int] | None = None  # top, left and side, where only a square of it is meant
    plane: int | None = None  # where the files are stacks

    @property
    def has_input(self) -> bool:
        """Whether its input is a file, rather than made from the truth."""
        return len(self.files) > 1


class Located(NamedTuple):
    """An image, and what its folders say about it."""

    file: Path
    inner: tuple[str, ...]  # the folders between the HR or LR folder and the file
    sub_images: bool = False  # whether it is one of BasicSR's crops, in a folder that ends in _sub
    kind: str = ""  # the rest of an LR folder's name, which says how it was reduced, such as _bicubic


class Sides(NamedTuple):
    """The images of an HR folder and of the LR folders beside it."""

    highs: list[Located]
    lows: list[Located]


def make_pair(root: Path, high: Path, low: Path | None = None) -> Pair:
    """Return the item for a high-resolution image under `root`, and its partner if it has one."""
    name = relative_name(high, root)
    # BasicSR's sub-images 0001_s001, 0001_s002, ... are one photo, and must share a split.
    source = re.sub(r"_s\d+(\.\w+)$", r"\1", name)
    return Pair(name, source, (high,) if low is None else (high, low))


def check_sizes(item: Pair, high: ImageInfo, low: ImageInfo, scale: int) -> None:
    if (high.height // scale, high.width // scale) != (low.height, low.width):
        raise DataError(
            f"{item.files[1]} is {low.width} x {low.height}, but {item.files[0]} at task.scale={scale} needs "
            f"{high.width // scale} x {high.height // scale}. Check the scale, or make that image again."
        )


def without_inputs(found: dict[str, list[Pair]], root: Path, degradation: object) -> dict[str, list[Pair]]:
    """Drop the partners that lie in a data set's layout, as DIV2K has them, for inputs of our own."""
    if any(item.has_input for items in found.values() for item in items):
        message = "%s: the inputs are made by %s, so its own are not read. data.format=paired reads them."
        log.warning(message, root, degradation)
    return {split: [replace(item, files=item.files[:1]) for item in found[split]] for split in found}


class Pairing:
    """Pairs the images under one folder by name, never by position, and says what it did.

    Args:
        root: the folder.
        scale: files and folders that state another scale are left out.
        report: takes each image that lacks its partner.
        listing_rules: the DataModule's. Those of 1 know only HR, GT and LR folders and `x<scale>`.
        names: for the messages.
    """

    def __init__(self, root: Path, scale: int, report: Report, listing_rules: int, names: SideNames) -> None:
        self.names = names
        self.root = root
        self.scale = scale
        self.report = report
        self.listing_rules = listing_rules
        self.all_namings = listing_rules > 1
        self._reported: set[Path] = set()

    def find(
        self, suffixes: Sequence[str], low_root: Path | None, format: Format, made_by: object | None
    ) -> dict[str, list[Pair]]:
        """List `root` by split: with the partners in `low_root` or in its own layout, or else as plain photos."""
        root, (key, low, _) = self.root, self.names
        files = list_files(root, suffixes)
        if low_root:
            if not is_folder(low_root):
                raise UserError(f"data.{key}: {low_root} is not a folder. Name the {low} images.")
            return {"train": self.of_two_folders(files, low_root, list_files(low_root, suffixes))}
        by_split = split_images(root, files)
        files = [item.files[0] for items in by_split.values() for item in items]
        if format != "photos" and (paired := self.of_layout(files)) is not None:
            return paired
        if format == "paired":
            raise UserError(f"{root} has no HR folder. Name the two folders: data.root=HR data.{key}=LR.")
        if files and made_by:
            log.info("%s: %s photo(s), whose inputs are made by %s.", root, f"{len(files):,}", made_by)
        return {
            split: [make_pair(root, item.files[0]) for item in items] for split, items in by_split.items()
        }

    def of_two_folders(self, highs: Sequence[Path], low_root: Path, lows: Sequence[Path]) -> list[Pair]:
        """Pair `root` with a folder that was named separately."""
        inside_low_root = set(lows)
        located = [Located(file, _folders(file, self.root)) for file in highs if file not in inside_low_root]
        reduced = [self._locate_low(file, _folders(file, low_root), "") for file in lows]
        pairs = [
            make_pair(self.root, high.file, low) for high, low in self._match(located, filter(None, reduced))
        ]
        self._explain(pairs, low_root, lows)
        return pairs

    def of_layout(self, files: Sequence[Path]) -> dict[str, list[Pair]] | None:
        """Pair the images of a known layout by split, or return None if they are plain photos."""
        groups = self._by_folder(files) or (self._by_marks(files) if self.all_namings else {})
        if not groups:
            return None
        found: dict[str, list[Pair]] = defaultdict(list)
        for group, (highs, lows) in groups.items():
            # Crops lie beside the whole photos that they were cut from, so only the crops are used.
            sub_images = any(high.sub_images for high in highs)
            highs = [high for high in highs if high.sub_images == sub_images]
            lows = _one_kind([low for low in lows if low.sub_images == sub_images], self.names)
            pairs: Sequence[tuple[Located, Path | None]] = (
                self._match(highs, lows) if lows else [(high, None) for high in highs]
            )
            for high, low in pairs:
                found[_split_of((*group, *high.inner[:1]))].append(make_pair(self.root, high.file, low))
        self._explain([pair for pairs in found.values() for pair in pairs], self.root, files)
        return dict(found)

    def _explain(self, pairs: Sequence[Pair], folder: Path, files: Sequence[Path]) -> None:
        if paired := [pair for pair in pairs if pair.has_input]:
            example = f"{paired[0].name} with {relative_name(paired[0].files[1], folder)}"
            log.info("%s: %s pair(s), such as %s.", self.root, f"{len(paired):,}", example)
        if alone := [pair.name for pair in pairs if not pair.has_input]:
            message = "%s: %s image(s) have no x%d folder, so their inputs are made from them: %s."
            log.info(message, self.root, f"{len(alone):,}", self.scale, some(alone))
        used = self._reported.union(*(pair.files for pair in pairs))
        unused = [file for file in files if file not in used]
        advice = (
            f"data.{self.names.key} names other partners, and data.format=photos takes every image as truth"
        )
        mention_unused(folder, unused, f"are in no pair at task.scale={self.scale}", advice)

    def _by_folder(self, files: Sequence[Path]) -> dict[Group, Sides]:
        """Group the images of HR and LR folders by the parent folders and the name prefix that those share."""
        groups = self._grouped_by(files, SURE_FOLDERS)
        if not self.all_namings:
            return {group: sides for group, sides in groups.items() if sides.highs}
        for group, sides in self._grouped_by(files, SURE_FOLDERS, MAYBE_FOLDERS).items():
            is_complete = group in groups and all(groups[group])
            if not is_complete and _share_a_name(*sides):
                groups[group] = sides
        with_highs = {group: sides for group, sides in groups.items() if sides.highs}
        if not with_highs:
            self._check_stray_lows([low for sides in groups.values() for low in sides.lows], files)
        # Some benchmarks keep a copy of both sides for each scale, as X2/HR and X2/LR.
        return {group: sides for group, sides in with_highs.items() if self._suits_scale(group)} or with_highs

    def _grouped_by(self, files: Sequence[Path], *namings: FolderNames) -> dict[Group, Sides]:
        groups: dict[Group, Sides] = defaultdict(lambda: Sides([], []))
        for _, group in groupby(files, lambda file: os.path.dirname(as_unpacked(file))):
            inside = list(group)
            folders = _folders(inside[0], self.root)
            depth, match = _first_match(folders, namings)
            if match is None:
                continue
            sides = groups[(*folders[:depth], match["family"] or "")]
            inner = folders[depth + 1 :]
            if any(match.re is naming.high for naming in namings):
                sides.highs.extend(Located(file, inner, bool(match["sub"])) for file in inside)
            else:
                lows = (self._locate_low(file, inner, (match["kind"] or "").lower()) for file in inside)
                sides.lows.extend(filter(None, lows))
        return dict(groups)

    def _suits_scale(self, folders: Sequence[str]) -> bool:
        return all(
            int(match["scale"]) == self.scale for match in map(SCALE_FOLDER.fullmatch, folders) if match
        )

    def _check_stray_lows(self, lows: list[Located], files: Sequence[Path]) -> None:
        """Stop where an LR folder has partners in a folder of unknown name, since both would count as truth."""
        if not lows:
            return
        inside = {low.file for low in lows}
        if _share_a_name([Located(file, ()) for file in files if file not in inside], lows):
            raise UserError(
                f"{lows[0].file.parent} looks like the low-resolution side of another folder, but none is named "
                f"HR or GT. {self.names.advice}. data.format=photos takes every image as truth."
            )
        self._refuse_lows_as_truth([low.file for low in lows])

    def _by_marks(self, files: Sequence[Path]) -> dict[Group, Sides]:
        """Group images that lie side by side, as `a_HR` or `a` beside `a_LR` or `a_x2`."""
        if not any(may_mark_low(file.name) for file in files):
            return {}
        sides: dict[str | None, list[Located]] = defaultdict(list)
        for file in files:
            _, side, scale = read_marks(file.stem)
            if scale in (None, self.scale):
                sides[side or ("scaled" if scale else None)].append(Located(file, _folders(file, self.root)))
        lows = sides["low"] or sides["scaled"]
        if _share_a_name(sides["high"], lows):
            return {(): Sides(sides["high"], lows)}
        # Among many photos, a few may have such names by chance.
        subjects = {_subject(low) for low in lows}
        partnered = [high for high in sides[None] if _subject(high) in subjects] if lows else []
        if 2 * len(partnered) > len(sides[None]):
            return {(): Sides(sides[None], lows)}
        if sides["low"] or partnered:
            self._refuse_lows_as_truth([low.file for low in lows])
        elif stated := [file for file in files if read_marks(file.stem).side == "low"]:
            raise UserError(
                f"{stated[0]} is marked as low resolution, but not for task.scale={self.scale}. "
                "Set that key to its scale, or take every image as truth with data.format=photos."
            )
        return {}

    def _locate_low(self, file: Path, inner: tuple[str, ...], kind: str) -> Located | None:
        """Return None for an image in the folder of another scale."""
        sub_images = kind.endswith("_sub")
        stated = re.search(r"x(?P<scale>\d+)", kind)
        if inner and (folder := SCALE_FOLDER.fullmatch(inner[0])):
            sub_images = sub_images or bool(folder["sub"])
            stated = folder
            inner = inner[1:]
        if stated and int(stated["scale"]) != self.scale:
            return None
        return Located(file, inner, sub_images, kind)

    def _match(self, highs: Sequence[Located], lows: Iterable[Located]) -> list[tuple[Located, Path]]:
        """Pair by stem, or else by the stem without its marks."""
        stems = {(high.inner, high.file.stem) for high in highs}

        @functools.cache  # most layouts never need it
        def by_subject() -> dict[tuple[tuple[str, ...], str], set[str]]:
            index = defaultdict(set)
            for high in highs if self.all_namings else ():
                index[_subject(high)].add(high.file.stem)
            return index

        partners: dict[tuple[tuple[str, ...], str], list[Path]] = defaultdict(list)
        for low in lows:
            plain = re.sub(rf"_?[xX]{self.scale}(_s\d+)?$", r"\1", low.file.stem)
            wanted = [stem for stem in (low.file.stem, plain) if (low.inner, stem) in stems][:1]
            wanted = wanted or sorted(by_subject()[_subject(low)])
            if len(wanted) == 1:
                partners[low.inner, wanted[0]].append(low.file)
            elif wanted:
                self._refuse(low.file, f"matches both {wanted[0]} and {wanted[1]}. Rename it.")
            else:
                self._refuse(
                    low.file, f"has no {self.names.high} image named {plain}. Add it or remove this one."
                )
        pairs = []
        for high in highs:
            candidates = self._likeliest(partners[high.inner, high.file.stem], high.file)
            if len(candidates) == 1:
                pairs.append((high, candidates[0]))
            elif candidates:
                self._refuse(high.file, f"matches both {candidates[0]} and {candidates[1]}. Remove one.")
            else:
                names = f"{high.file.stem} or {high.file.stem}x{self.scale}"
                self._refuse(
                    high.file, f"has no {self.names.low} image named {names}. Add it or remove this one."
                )
        return pairs

    def _likeliest(self, lows: list[Path], high: Path) -> list[Path]:
        """Of several partners, prefer those that state no other scale, and then those of the same type."""
        if len(lows) > 1:
            lows = [low for low in lows if read_marks(low.stem).scale in (None, self.scale)] or lows
            lows = [low for low in lows if low.suffix == high.suffix] or lows
        return lows

    def _refuse_lows_as_truth(self, files: Sequence[Path]) -> None:
        cause = (
            f"{len(files):,} image(s) are named like low-resolution ones, but have no partner: {some(files)}."
        )
        if self.listing_rules > 2:
            raise UserError(f"{cause} Move them out, or take every image as truth with data.format=photos.")
        log.warning("%s The run goes on taking them as truth.", cause)

    def _refuse(self, file: Path, cause: str) -> None:
        self._reported.add(file)
        self.report(DataError(f"{file} {cause}"))


def _folders(file: Path, root: Path) -> tuple[str, ...]:
    return tuple(relative_name(file, root).split("/")[:-1])


def _first_match(folders: Sequence[str], namings: Sequence[FolderNames]) -> tuple[int, re.Match[str] | None]:
    for naming in namings:
        for depth, folder in enumerate(folders):
            if match := naming.high.fullmatch(folder) or naming.low.fullmatch(folder):
                return depth, match
    return 0, None


def _subject(image: Located) -> tuple[tuple[str, ...], str]:
    return image.inner, read_marks(image.file.stem).subject


def _share_a_name(highs: Sequence[Located], lows: Sequence[Located]) -> bool:
    subjects = {_subject(low)[1] for low in (lows if highs else ())}
    return bool(subjects) and any(_subject(high)[1] in subjects for high in highs)


def _split_of(folders: Sequence[str]) -> str:
    words = (word for folder in folders for word in re.split(r"[_-]", folder.lower()))
    return next((SPLIT_FOLDERS[word] for word in words if word in SPLIT_FOLDERS), "train")


def _one_kind(lows: list[Located], names: SideNames) -> list[Located]:
    """Of several LR folders, such as DIV2K's `_bicubic` and `_unknown`, take the bicubic one."""
    if len({low.kind for low in lows}) < 2:
        return lows
    bicubic = [low for low in lows if "bic" in low.kind]
    if len({low.kind for low in bicubic}) != 1:
        raise UserError(
            f"{lows[0].file.parent} is one of several LR folders for the same images. {names.advice}."
        )
    return bicubic
