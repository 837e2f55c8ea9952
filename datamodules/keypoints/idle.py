"""Finds the keys that have no effect on the data that was listed, each with the cause and the fix."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from taskzoo.datamodules.keypoints.labels import KeypointItem
from taskzoo.datamodules.keypoints.phantoms import PhantomItem

if TYPE_CHECKING:
    from taskzoo.datamodules.keypoints.module import KeypointData

#: Some keys, and why they have no effect.
Causes = Iterator[tuple[Sequence[str], str]]


def idle_arguments(data: "KeypointData") -> dict[str, str]:
    """Return the data's arguments that have no effect, and the task's keys that only the data can judge."""
    items = [item for each in data.items.values() for item in each]
    causes = (*_of_files(data, items), *_of_framing(data), *_of_animals(data), *_of_augmentation(data))
    return {key: cause for keys, cause in causes for key in keys}


def _of_files(data: "KeypointData", items: Sequence[KeypointItem]) -> Causes:
    if any(isinstance(item, PhantomItem) for item in items):
        if not any(item.files for item in items):
            keys = ("format", "spacing_file", "pixel_spacing", "exif_labels")
            yield (
                keys,
                "The phantoms are drawn with their own labels and spacings. Add data.root, or leave it out.",
            )
    else:
        yield ["demo_count"], "It counts the demo's phantoms, and these are your own images. Leave it out."
        yield ["demo_images"], "It chooses the demo's phantoms, and these are your own images. Leave it out."
    if data.pixel_spacing is not None:
        yield ["spacing_file"], "data.pixel_spacing replaces the table. Leave one of the two out."
    if "predict" in data.items:
        if not any(item.is_clip for item in items):
            yield ["task.smooth_frames", "task.frames_to_correct"], "No input is a video. Leave it out."
        if not any(item.annotation for item in items):
            yield ["min_box_score", "labels_file"], "The input is no file of boxes. Leave it out."
        return
    if not any(item.annotation and item.annotation.area for item in items):
        yield ["task.oks_sigmas"], "The labels have no boxes or areas, so there is no OKS. Leave it out."
    if data.neighbour_offset and not any(any(data.reader.neighbours(item)) for item in items):
        cause = "No frame has a neighbour that far off. End each file's name in its frame number, or leave it out."
        yield ["task.neighbour_offset"], cause


def _of_framing(data: "KeypointData") -> Causes:
    if data.framing != "box":
        keys = ["box_padding", "min_box_score", *["image_is_box"] * data.image_is_box]
        yield keys, f"task.framing={data.framing} uses no boxes. Set task.framing=box, or leave it out."
    if data.training_size == data.crop:
        yield ["train_size"], "It is no smaller than data.crop_size. Lower it, or leave it out."


def _of_animals(data: "KeypointData") -> Causes:
    if not data.animals:
        keys = ["tracks_file", "augmentation.pasting"]
        yield keys, "It is for several animals. Use experiment=keypoints_animals, or leave it out."
        return
    yield ["demo_images"], "Under task.animals the demo draws animals. Leave it out."
    yield ["train_size"], "task.animals trains on whole crops. Set data.crop_size, or leave it out."
    if "predict" not in data.items:
        yield ["tracks_file"], "Only predict reads it. Leave it out."
    elif data.tracks_file:
        keys = ["task.animals", "task.min_centre_confidence", "task.track_gap"]
        yield (
            keys,
            "data.tracks_file says where the animals are, and which is which. Leave one of the two out.",
        )


def _of_augmentation(data: "KeypointData") -> Causes:
    if not data.neighbour_offset:
        cause = "No neighbouring frames are shown. Set task.neighbour_offset, or leave it out."
        yield ["augmentation.blank_middle"], cause
    if data.any_heading is True:
        cause = "Images are turned all the way round. Set data.any_heading=false, or leave it out."
        yield ["augmentation.rotation"], cause
    if data.flip is False:
        yield ["flip_pairs"], "data.flip=false turns flips off. Set data.flip=true, or leave it out."
    if not data.augment:
        switches = [key for key in ("flip", "any_heading") if getattr(data, key) is True]
        cause = "data.augment=false turns all augmentation off. Leave one of the two out."
        yield ["augmentation", "flip_pairs", *switches], cause
