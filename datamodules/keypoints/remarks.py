"""What the start-up report says about labels that were read, whatever their format."""

import logging
import os
from collections.abc import Collection, Iterable, Iterator, Sequence

from taskzoo.datamodules.keypoints import media, scenes
from taskzoo.datamodules.keypoints.formats.image_finder import ImageFinder
from taskzoo.datamodules.keypoints.labels import KeypointItem
from taskzoo.datamodules.keypoints.notes import Notes, printable
from taskzoo.datamodules.keypoints.scenes import Scene
from taskzoo.errors import DataError, UserError
from taskzoo.io.files import relative_name
from taskzoo.io.images import Normalise, image_facts

log = logging.getLogger(__name__)


def on_images(finders: Iterable[ImageFinder], items: Iterable[KeypointItem], notes: Notes) -> None:
    """Count the images and videos in the data's folders that no sample uses."""
    used = {os.path.abspath(item.files[0]).casefold() for item in items}
    for finder in finders:
        for files, sentence in (
            (finder.images, "{count} image(s) have no usable labels, so they are no samples: {some}."),
            (finder.videos, "No sample is read from {count} video(s): {some}."),
        ):
            unused = (file for file in files if os.path.abspath(file).casefold() not in used)
            notes.warn(sentence, *(relative_name(file, finder.root) for file in unused))


def on_sample(item: KeypointItem, scene: Scene, notes: Notes) -> None:
    """Note the labels of one sample that cannot be learnt or scored as they stand."""
    height, width = scene.size
    if outside := scenes.reaching_out(scene.labels, 0, 0, width, height):
        scenes.check_positions(item, scene)
        notes.warn(
            "{count} label(s) reach outside their image. They are kept and scored, though no prediction lies "
            "there: {some}.",
            *(f"{name} in {item.name}" for name in outside),
        )
    if not scene.labels:
        notes.warn(
            "{count} frame(s) have no usable label, so they teach and score nothing: {some}.", item.name
        )


def check_points(item: KeypointItem, points: Collection[str]) -> None:
    """Refuse a line as the label of one of `points`. It would be trained on as a curve, and never be scored."""
    for name, strokes in item.labels.items():
        if strokes and name in points and len(strokes[0].points) > 1:
            raise DataError(
                f"{item.files[0]}, keypoint {name}: it is a point, but its label has several positions. Keep one, "
                "or list it in task.curve_names."
            )


def on_orientation(item: KeypointItem, scene: Scene, orientation: int, notes: Notes) -> None:
    """Note how the labels were fitted to an image that is rotated, or whose size they state swapped."""
    if orientation > 1:
        notes.guess(
            "{count} image(s) have an EXIF rotation, and the labels are taken to be made on the "
            + ("stored image: {some}." if scene.is_turned else "upright image: {some}."),
            str(item.files[0]),
        )
    elif item.labelled_size not in (None, scene.size):
        notes.guess(
            "The labels state the width and height of {count} image(s) swapped: {some}.", str(item.files[0])
        )


def on_coverage(names: Sequence[str], train: Iterable[KeypointItem], notes: Notes) -> None:
    """Name the keypoints that training never shows."""
    unseen = dict.fromkeys(names)
    for item in train:
        for name, strokes in item.all_labels().items():
            if strokes:
                unseen.pop(name, None)
        if not unseen:
            return
    notes.warn(
        "{count} keypoint(s) have a position in no training sample, so they are not learnt: {some}.", *unseen
    )


def on_cut_labels(counts: Sequence[int], framing: str) -> None:
    """Warn of the labels that the centred training crop cuts off, given their count in each sample."""
    if any(counts):
        log.warning(
            "The centred training crop cuts off %d label(s) in %d of %d samples. Raise %s to keep them.",
            sum(counts),
            sum(map(bool, counts)),
            len(counts),
            "data.box_padding" if framing == "box" else "data.crop_size and data.train_size",
        )


def facts_of_file(item: KeypointItem, normalise: Normalise) -> Iterator[tuple[str, str]]:
    """Yield what `check` counts about a sample's image."""
    if item.files and media.is_plain_image(item.files[0]):
        yield from image_facts(media.image_in(item.files[0]), normalise, name=str(item.files[0]))
    yield "pixel spacing", "known" if item.spacing else "by region" if item.regions else "unknown"


def facts_of_labels(scene: Scene, names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield what `check` counts about each keypoint."""
    for name in names:
        label = scene.labels.get(name)
        yield f"keypoint {printable(name)}", "unlabelled" if label is None else "labelled" if label else "off"


def refuse_shares(items: Iterable[KeypointItem]) -> None:
    """Refuse labels that all lie within the first pixel, since they are shares of the image's sides."""
    examples = set()
    for item in items:
        for stroke in (stroke for strokes in item.all_labels().values() for stroke in strokes):
            if (abs(stroke.points) > 1).any():
                return
            if (stroke.points % 1).any():
                examples.add(item.name)
    if len(examples) > 1:
        raise UserError(
            f"Every label, as in {min(examples)}, has an x and a y of at most 1, so they seem to be shares of the "
            "image. Multiply them by its width and height: positions must be in pixels."
        )
