"""Reads SLEAP's .slp files, whose labels name frames of videos, images, or frames inside the file itself."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

from taskzoo.datamodules.keypoints.formats.context import Context
from taskzoo.datamodules.keypoints.formats.figures import Figure, LabelledImage
from taskzoo.datamodules.keypoints.formats.image_finder import ImageFinder, in_usual_places
from taskzoo.datamodules.keypoints.formats.values import composed
from taskzoo.datamodules.keypoints.labels import TO_OUR_PIXELS
from taskzoo.datamodules.keypoints.mirror import check_sides
from taskzoo.errors import DataError, UserError, import_extra
from taskzoo.io.files import relative_name
from taskzoo.io.images import IMAGE_SUFFIXES
from taskzoo.io.kinds import format_of

#: SLEAP suggests saving a project again and again, as labels.v001.slp, labels.v002.slp and so on.
VERSION = re.compile(r"(.*?)(?:\.v(\d+))?(?:\.pkg)?\.slp", re.IGNORECASE | re.DOTALL)
#: SLEAP fills these folders with copies of the labels, and with its networks' answers.
GENERATED = {"models", "predictions"}
HDF5_SUFFIXES = (".slp", ".h5", ".hdf5")


def find_projects(finder: ImageFinder) -> list[Path]:
    """Return the last version of each file in the usual places, or else in any subfolder."""
    files = in_usual_places(finder.root, ".slp") or [
        file for file in finder.sleap_files if GENERATED.isdisjoint(file.relative_to(finder.root).parts)
    ]
    versions = defaultdict(list)
    for file in files:
        match = VERSION.fullmatch(file.name)
        assert match
        # Of a project and its package, the project is the one that people go on editing.
        versions[file.parent, match[1]].append((int(match[2] or -1), -len(file.name), file))
    return [max(each)[-1] for each in versions.values()]


def read_projects(files: list[Path], context: Context) -> dict[str, list[LabelledImage]]:
    """Return the labelled frames of each split, which a file's name gives."""
    splits: dict[str, list[LabelledImage]] = defaultdict(list)
    symmetries = []
    is_labelled = False
    for file in files:
        project = _load(file)
        for skeleton in project.skeletons:
            for name in skeleton.node_names:
                context.schema.add(composed(name))
            for edge in skeleton.edge_names:
                context.schema.join(*map(composed, edge))
            symmetries += [tuple(sorted(map(composed, pair))) for pair in skeleton.symmetry_names]
        is_labelled |= any(frame.user_instances for frame in project.labeled_frames)
        split = context.split_names.of_labels(relative_name(file, context.finder.root))
        splits[split or "train"] += _frames(file, project, context)
    if not is_labelled:
        raise UserError(
            f"{files[0]} holds no labelled frame. A network's predictions are no labels: in SLEAP, double-click "
            "each to make it one."
        )
    _take_symmetries([list(pair) for pair in dict.fromkeys(symmetries)], context)
    return splits


def _load(file: Path) -> Any:
    sleap_io = import_extra("sleap_io", "sleap", f"Reading {file}")
    try:
        # Opening the videos would follow any address that the file names.
        return sleap_io.load_slp(str(file.absolute()), open_videos=False)
    except Exception as error:  # h5py and sleap-io raise many kinds
        cause = f"it is {kind}" if (kind := format_of(file)) else str(error).partition("\n")[0][:200]
        raise DataError(f"{file}: sleap-io cannot read it ({cause}). Save it again in SLEAP.") from None


def _take_symmetries(pairs: list[list[str]], context: Context) -> None:
    """SLEAP does not ask for all pairs, so a list with gaps leaves the matter to the names."""
    try:
        check_sides(context.schema.names, pairs, "")
    except UserError:
        return
    context.schema.flip_pairs = pairs or None


def _frames(file: Path, project: Any, context: Context) -> Iterator[LabelledImage]:
    by_video = defaultdict(list)
    for frame in project.labeled_frames:
        if frame.user_instances or frame.is_negative:
            by_video[id(frame.video)].append(frame)
        place = f"{file.name}, frame {frame.frame_idx}"
        if frame.user_instances and frame.unused_predictions:
            context.notes.warn(
                "{count} labelled frame(s) also hold a predicted animal, which is no label, so it counts as "
                "background: {some}. In SLEAP, double-click it or delete it.",
                place,
            )
        elif frame.predicted_instances and not frame.user_instances:
            context.notes.guess("{count} frame(s) hold only predictions, which are no labels: {some}.", place)
    context.finder.expect(name for video in project.videos for name in _names(video))
    for frames in by_video.values():
        try:
            yield from _frames_of_video(file, sorted(frames, key=lambda each: each.frame_idx), context)
        except DataError as error:
            context.report(DataError(f"{file} ({_names(frames[0].video)[0]}): {error}"))


def _names(video: Any) -> list[str]:
    """Return the path of a video, or of each of its images. An address only lends its path."""
    names = video.filename if isinstance(video.filename, list) else [video.filename]
    return [unquote(urlsplit(name).path).lstrip("/") if "://" in name else name for name in names]


def _frames_of_video(file: Path, frames: list[Any], context: Context) -> Iterator[LabelledImage]:
    video = frames[0].video
    stated = video.backend_metadata
    names = _names(video)
    is_images = isinstance(video.filename, list) or names[0].lower().endswith(IMAGE_SUFFIXES)
    shown = None if is_images else _find_video(file, video, context.finder)
    # In a video that SLEAP shows cropped, positions count from the crop's corner.
    shift = np.add(stated.get("crop", (0, 0))[:2], TO_OUR_PIXELS)
    for frame in frames:
        number = int(frame.frame_idx)
        place = f"{file}, frame {number}"
        try:
            figures = _figures(frame, shift, context)
            if shown is not None:
                yield shown._replace(place=place, figures=figures, frame=number)
            elif number < len(names):
                image = context.finder.find(names[number], [file.parent])
                yield LabelledImage(place, image, figures, labelled_as=None)
            else:
                raise DataError(f"its video has only {len(names)} image(s).")
        except DataError as error:
            context.report(DataError(f"{place} ({names[min(number, len(names) - 1)]}): {error}"))


def _find_video(file: Path, video: Any, finder: ImageFinder) -> LabelledImage:
    """Return what all frames of the video share."""
    stated = video.backend_metadata
    is_embedded = stated.get("filename") == "."
    found = file if is_embedded else finder.find(_names(video)[0], [file.parent], "video")
    dataset = (stated.get("dataset") or "") if found.suffix.lower() in HDF5_SUFFIXES else None
    if dataset is not None and stated.get("input_format") == "channels_first":
        raise DataError(
            "its frames are stored channels first. Export a labels package (.pkg.slp) from SLEAP."
        )
    shape = stated.get("source_shape" if "crop" in stated else "shape")
    size = (int(shape[1]), int(shape[2])) if shape and all(shape[1:3]) else None
    name = f"{relative_name(found, finder.root)}/{(dataset or '').removesuffix('/video')}".rstrip("/")
    return LabelledImage("", found, [], size, video=name, dataset=dataset, labels_file=file)


def _figures(frame: Any, shift: Any, context: Context) -> list[Figure]:
    if not frame.user_instances:  # marked as showing no animal
        return [Figure(dict.fromkeys(context.schema.names, ()))]
    figures = []
    for instance in frame.user_instances:
        figure = Figure(individual=instance.track.name if instance.track else None)
        for name, point in zip(instance.skeleton.node_names, instance.numpy(), strict=True):
            if not np.isnan(point).any():
                figure.add(name, point[None] + shift)
        figures.append(figure)
    return figures
