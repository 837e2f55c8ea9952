"""Reads YOLO-pose data sets, as Ultralytics and Roboflow lay them out."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from taskzoo.core.data import SPLITS
from taskzoo.core.data.split_names import SPLIT_WORDS
from taskzoo.datamodules.keypoints.formats.context import Context
from taskzoo.datamodules.keypoints.formats.figures import Figure, LabelledImage
from taskzoo.datamodules.keypoints.formats.image_finder import ImageFinder
from taskzoo.datamodules.keypoints.formats.values import brief, composed, read_yaml
from taskzoo.errors import DataError
from taskzoo.io.files import list_files, relative_name
from taskzoo.io.images import IMAGE_SUFFIXES, probe_image
from taskzoo.io.text import parse_number, read_text

BOX_VALUES = 4
MOST_KEYPOINTS = 10_000
#: A share beyond this is no point just outside the image, but a number of pixels.
LARGEST_SHARE = 2


class Layout(NamedTuple):
    """What the YAML file says about each line of the labels."""

    classes: dict[int, str]
    keypoints: dict[int, list[str]]  # by class
    values_per_point: int


def find_settings(finder: ImageFinder) -> list[Path]:
    """Return the YAML files in the root that describe a pose data set."""
    files = (file for file in sorted(finder.root.glob("[!.]*")) if file.suffix.lower() in (".yaml", ".yml"))
    return [file for file in files if file.is_file() and "kpt_shape" in read_text(file)]


def read_data_set(files: list[Path], context: Context) -> dict[str, list[LabelledImage]]:
    """Return the images of each split that the YAML file names."""
    file, *rivals = files
    if rivals:
        raise DataError(f"{file} and {rivals[0]} both describe the labels. Set data.labels_file to one.")
    settings = read_yaml(file)
    try:
        layout = _layout(settings, context)
        listed = {split: _listed(file, settings, split, context) for split in SPLITS}
    except DataError as error:
        raise DataError(f"{file}: {error}") from None
    if listed["val"] == listed["train"]:
        context.notes.guess(
            "{some} names the same images as train and val, so they are split anew.", file.name
        )
        listed["val"] = []
    _report_orphans([image for images in listed.values() for image in images], context)
    return {split: list(_images(images, layout, context)) for split, images in listed.items() if images}


def _whole(value: Any, what: str) -> int:
    number = parse_number(value, what)
    if not (number.is_integer() and 0 <= number <= MOST_KEYPOINTS):
        raise DataError(
            f"{what} holds {brief(value)}, but must be a whole number from 0 to {MOST_KEYPOINTS:,}."
        )
    return int(number)


def _by_class(value: Any, what: str) -> dict[int, Any]:
    entries = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    return {_whole(key, what): each for key, each in entries}


def _layout(settings: Any, context: Context) -> Layout:
    shape = settings.get("kpt_shape") if isinstance(settings, dict) else None
    if not (isinstance(shape, list) and len(shape) == 2 and shape[1] in ("2", "3")):
        raise DataError("kpt_shape must be the number of keypoints and 2 or 3, as in [17, 3].")
    count = _whole(shape[0], "kpt_shape")
    classes = {key: str(name) for key, name in _by_class(settings.get("names"), "names").items()}
    classes = classes or {key: str(key) for key in range(_whole(settings.get("nc", 1), "nc"))}
    stated = settings.get("kpt_names") or {}
    if isinstance(stated, list) and all(isinstance(each, str) for each in stated):
        stated = dict.fromkeys(classes, stated)
    elif isinstance(stated, dict):  # some exports give a class by its name
        numbers = {name: key for key, name in classes.items()}
        stated = {numbers.get(key, key): names for key, names in stated.items()}
    stated = _by_class(stated, "kpt_names")
    keypoints = {}
    for key, title in classes.items():
        names = stated.get(key) or [str(number + 1) for number in range(count)]
        if not (isinstance(names, list) and len(names) == len(set(map(composed, names))) == count):
            raise DataError(f"kpt_names must list {count} different names for the class {title}.")
        if key not in stated:
            context.notes.guess(
                "kpt_names does not name the keypoints of {some}, so they are numbered from 1.", title
            )
        keypoints[key] = list(map(composed, names))
        for name in keypoints[key]:
            context.schema.add(name)
    partners = [_whole(each, "flip_idx") for each in _by_class(settings.get("flip_idx"), "flip_idx").values()]
    if partners:
        if sorted(partners) != list(range(count)) or any(
            partners[each] != at for at, each in enumerate(partners)
        ):
            raise DataError(f"flip_idx must give each of the {count} keypoints its partner's place, from 0.")
        pairs = {
            (names[at], names[each])
            for names in keypoints.values()
            for at, each in enumerate(partners)
            if at < each
        }
        # Exporters write the plain order where nobody has said which keypoints trade places.
        context.schema.flip_pairs = [list(pair) for pair in sorted(pairs)] or None
    return Layout(classes, keypoints, int(shape[1]))


def _subsets(settings: dict[str, Any], split: str, context: Context) -> list[Any]:
    """Return what the YAML file lists for a split. CVAT has a key for each subset, under whatever name it has."""
    usual = settings.get(split) or (split == "val" and settings.get("validation")) or []
    found = [usual]
    for key, value in settings.items() if context.uses_all_fields else ():
        if value == f"{key}.txt":
            named = SPLIT_WORDS.get(key.lower()) or context.split_names.of_labels(key)
            if named is None:
                context.notes.guess("The subset(s) {some} name no split, so they are trained on.", key)
            found += [value] if (named or "train") == split else []
        elif SPLIT_WORDS.get(key.lower()) == split and not usual and not isinstance(value, dict):
            found.append(value)
    return found


def _listed(file: Path, settings: dict[str, Any], split: str, context: Context) -> list[Path]:
    """Return a split's images. It may be a folder, a text file of paths, or a list of those."""
    stated = os.path.expanduser(str(settings.get("path", "")).replace("\\", "/"))
    # `path` is often one on another machine, and then the folder of the data stands in.
    bases = [file.parent, context.finder.root]
    bases.insert(0 if context.uses_all_fields else 2, file.parent / stated)
    subsets = (each if isinstance(each, list) else [each] for each in _subsets(settings, split, context))
    images: list[Path] = []
    for entry in map(str, chain.from_iterable(subsets)):
        if entry.lower() in ("", "null", "~"):
            continue
        rivals = _locate(entry, bases)
        place = next(rivals, None)
        if place is None and split == "test":
            context.notes.warn("The test images of the YAML file do not exist: {some}.", entry)
        elif place is None:
            raise DataError(f"its {split} images, {entry}, do not exist. Give their path from {file.parent}.")
        else:
            images += list_files(place, IMAGE_SUFFIXES) if place.is_dir() else _in_list(place, bases, context)
            context.notes.warn(
                "The YAML file may mean two places, so check its path: {some}.",
                *(f"{place} is read, and not {each}" for each in rivals if not each.samefile(place)),
            )
    return list(dict.fromkeys(images)) if context.uses_all_fields else images


def _in_list(file: Path, bases: list[Path], context: Context) -> Iterator[Path]:
    lines = list(filter(None, map(str.strip, read_text(file).splitlines())))
    context.finder.expect(lines)
    for line in lines:
        image = next(_locate(line, [file.parent, *bases]), None)
        if image is None and context.uses_all_fields:
            with suppress(DataError):  # the list may have been made on another machine
                image = context.finder.find(line)
        if image is None:
            context.report(DataError(f"{file}, {line}: it does not exist. Add it, or remove that line."))
        else:
            yield image


def _locate(entry: str, bases: list[Path]) -> Iterator[Path]:
    """Roboflow begins its paths with ../, and CVAT with data/, although neither means it."""
    entry = entry.replace("\\", "/")
    spellings = (entry.removeprefix("../"), entry, entry.removeprefix("data/"))
    places = (os.path.normpath(base / spelling) for spelling in spellings for base in bases)
    return (Path(place) for place in places if os.path.exists(place))


def _labels_of(image: Path) -> Path:
    """The last folder called images becomes labels. Without one, the labels lie beside the image."""
    parts = list(image.with_suffix(".txt").parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return Path(*parts) if Path(*parts).parent.is_dir() else image.with_suffix(".txt")


def _report_orphans(images: list[Path], context: Context) -> None:
    """Count the label files that belong to no listed image, and refuse one that belongs to two."""
    owners: dict[Path, Path] = {}
    for image in images:
        if (other := owners.setdefault(_labels_of(image), image)) != image:
            raise DataError(
                f"{_labels_of(image)} may belong to {other.name} or to {image.name}. Remove one of them."
            )
    root = context.finder.root
    present = (file for pattern in ("labels", "*/labels") for file in root.glob(f"{pattern}/**/[!.]*.txt"))
    context.notes.warn(
        "{count} label file(s) belong to no listed image, and are left out: {some}.",
        *sorted(relative_name(file, root) for file in present if file not in owners),
    )


def _images(images: list[Path], layout: Layout, context: Context) -> Iterator[LabelledImage]:
    for image in images:
        file = _labels_of(image)
        if not file.is_file() or not file.stat().st_size:
            continue  # YOLO's way to say that the image shows no object
        try:
            info = probe_image(image)
            lines = list(map(str.split, read_text(file).splitlines()))
            size = (info.width, info.height)
            figures = [
                _figure(words, layout, size, f"{file}, line {at + 1}")
                for at, words in enumerate(lines)
                if words
                and not (context.uses_all_fields and words in lines[:at])  # Ultralytics drops repeats too
            ]
        except DataError as error:
            context.report(error)
        else:
            yield LabelledImage(str(file), image, figures)


def _figure(words: list[str], layout: Layout, size: tuple[int, int], place: str) -> Figure:
    key = _whole(words[0], place)
    if key not in layout.classes:
        raise DataError(f"{place}: the YAML file names no class {key}.")
    names = layout.keypoints[key]
    if len(words) != (wanted := 1 + BOX_VALUES + len(names) * layout.values_per_point):
        raise DataError(
            f"{place}: it has {len(words)} values, but kpt_shape asks for {wanted}. Mend that line."
        )
    values = np.array(
        [math.nan if word.lower() == "nan" else parse_number(word, place) for word in words[1:]]
    )
    centre, sides = values[:BOX_VALUES].reshape(2, 2)
    points = values[BOX_VALUES:].reshape(len(names), -1)
    # Without visibilities, a point that is not labelled is written as 0 0 or with a negative position.
    is_placed = (points[:, :2] >= 0).all(1) & points[:, :2].any(1)
    is_labelled = points[:, 2] > 0 if layout.values_per_point == 3 else is_placed
    if not (np.abs([centre, sides, *points[is_labelled, :2]]) <= LARGEST_SHARE).all() or (sides < 0).any():
        raise DataError(
            f"{place}: its positions must be shares of the image's width and height, from 0 to 1."
        )
    box = np.concatenate([(centre - sides / 2) * size, sides * size]) if sides.any() else None
    figure = Figure(box=box, category=layout.classes[key])
    for number in np.flatnonzero(is_labelled):
        figure.add(names[number], points[number, None, :2] * size)
    return figure
