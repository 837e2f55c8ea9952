"""Places a scene in the network's input, as `task.framing` says."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from taskzoo.datamodules.keypoints import geometry, views
from taskzoo.datamodules.keypoints.animals.tracks import TrackedClip
from taskzoo.datamodules.keypoints.batch import KeypointInput
from taskzoo.datamodules.keypoints.geometry import Distortion, Size
from taskzoo.datamodules.keypoints.labels import Array, KeypointItem
from taskzoo.datamodules.keypoints.notes import Notes
from taskzoo.datamodules.keypoints.scenes import Scene, reaching_out
from taskzoo.datamodules.keypoints.video_frames import PackedFrames
from taskzoo.errors import DataError, Report, UserError
from taskzoo.io.images import Pixels

#: A larger input for `predict` stays a Canvas. In float32 each pixel takes 12 bytes, and batching copies it.
MOST_WHOLE_PIXELS = 2048**2
AUTO_FRAMINGS = {
    "box": "box, so the network is shown each object's true box. If you will have none to predict in, choose fit",
    "fit": "fit, as each image has one object, and no box smaller than itself",
    "frame": "frame, so pixels keep their size",
}


@dataclass(frozen=True)
class Framer:
    """Gives views, each a matrix from source pixels to the input, and that input's size."""

    framing: str
    crop: Size
    training_size: Size
    box_padding: float

    def whole_view(self, scene: Scene) -> tuple[Array, Size]:
        """The view for scoring and predicting, which cuts nothing off a frame."""
        size = geometry.padded_size(scene.size, self.crop) if self.framing == "frame" else self.crop
        return self._place(scene, size), size

    def whole_input(
        self, item: KeypointItem, seed: int, frames: Sequence[Pixels | None], scene: Scene
    ) -> KeypointInput:
        """Return the whole view of `frames` as a sample for `predict`."""
        matrix, size = self.whole_view(scene)
        make = views.fitted_input if self.framing == "fit" else views.network_input
        image = (views.FrameCanvas if self._is_large(size) else make)(frames, matrix, size)
        origin = item.origin
        if origin and origin.box and scene.annotation:  # the box has turned upright with its image
            origin = origin._replace(box=scene.annotation.box.tolist())
        view = views.view_fields(scene, matrix)
        fields: list[Any] = [item.name, seed, image, *view, item.files[0], origin, item.regions]
        return KeypointInput(*fields)

    def video_input(
        self, item: KeypointItem, seed: int, frames: Sequence[Pixels | None], scene: Scene
    ) -> KeypointInput | PackedFrames:
        """Do `whole_input` for a video. Frames far larger than the input are better shrunk before they are sent."""
        matrix, size = self.whole_view(scene)
        shown = frames[len(frames) // 2]
        assert shown is not None
        if (
            self.framing == "box"
            or self._is_large(size)
            or views.must_average(matrix)
            or shown.dtype != np.uint8
        ):
            return self.whole_input(item, seed, frames, scene)
        filled = [np.zeros_like(shown) if each is None else each for each in frames]
        pixels = torch.from_numpy(np.stack(filled))
        view = views.view_fields(scene, matrix)
        return PackedFrames(
            item.name, seed, pixels, *view, item.files[0], item.origin, item.regions, (matrix, size)
        )

    def _is_large(self, size: Size) -> bool:
        return self.framing == "frame" and size[0] * size[1] > MOST_WHOLE_PIXELS

    def training_view(
        self, scene: Scene, distortion: Distortion, rng: np.random.Generator | None = None
    ) -> tuple[Array, Size]:
        """The view for training. With `rng`, a frame larger than the crop is cropped anywhere."""
        distorted = geometry.distort(self.crop, self.training_size, distortion)
        return distorted @ self._place(scene, self.crop, rng), self.training_size

    def count_cut(self, scene: Scene) -> int:
        """How many labels the centred, undistorted training view cuts off."""
        (zoom, _, x), (_, _, y), _ = self._place(scene, self.crop).tolist()
        height, width = self.training_size
        left = ((self.crop[1] - width) / 2 - x) / zoom
        top = ((self.crop[0] - height) / 2 - y) / zoom
        return len(reaching_out(scene.labels, left, top, left + width / zoom, top + height / zoom))

    def _place(self, scene: Scene, crop: Size, rng: np.random.Generator | None = None) -> Array:
        if self.framing == "frame":
            return geometry.place_frame(scene.size, crop, rng)
        if self.framing == "fit":
            return geometry.place_box(scene._replace(annotation=None).region, crop, 1)
        return geometry.place_box(scene.region, crop, self.box_padding)


def stored_input(
    item: KeypointItem, seed: int, frames: Sequence[Pixels | None], scene: Scene, number: int = 0
) -> KeypointInput:
    """Return a sample for `predict` under `task.animals`."""
    tracked = item.tracked.get(number, []) if isinstance(item, TrackedClip) else None
    view = views.view_fields(scene, np.eye(3))
    image = torch.from_numpy(np.require(np.asarray(frames[0]), requirements=("C", "W")))
    fields: list[Any] = [item.name, seed, image, *view, item.files[0], item.origin, item.regions, tracked]
    return KeypointInput(*fields)


def choose_framing(items: Sequence[KeypointItem], notes: Notes) -> str:
    """Return what `task.framing=auto` stands for, and say so."""
    objects = Counter(item.image for item in items if item.annotation)
    is_boxed = any(item.annotation and item.annotation.is_boxed(item.labelled_size) for item in items)
    framing = "frame" if not objects else "box" if is_boxed or max(objects.values()) > 1 else "fit"
    notes.guess("task.framing=auto chose {some}.", AUTO_FRAMINGS[framing])
    return framing


def with_boxes(items: list[KeypointItem], notes: Notes, advice: str) -> list[KeypointItem]:
    """Keep the objects that have a box. In a whole frame they are far smaller than the network expects."""
    boxless = dict.fromkeys(
        item.name for item in items if not (item.annotation and item.annotation.has_extent)
    )
    if items and not any(
        item.annotation and item.annotation.marks_a_part(item.labelled_size) for item in items
    ):
        raise UserError(
            f"task.framing=box needs a box around each object, and {items[0].files[0]} has none smaller than "
            f"itself. {advice} If each image is already cut to one object, add data.image_is_box=true."
        )
    notes.warn("{count} object(s) have no box with an extent, and are left out: {some}.", *boxless)
    return [item for item in items if item.name not in boxless]


def one_per_image(items: list[KeypointItem], framing: str, report: Report) -> list[KeypointItem]:
    """Report images with several objects, since without a box nothing says which one is meant."""
    counts = Counter(item.image for item in items if item.annotation)
    for item in {item.image: item for item in items}.values():
        if (count := counts[item.image]) > 1:
            cause = f"task.framing={framing} takes one object per image, and it has {count}"
            report(
                DataError(f"{item.files[0]}: {cause}. Use experiment=keypoints_animals, or task.framing=box.")
            )
    return [item for item in items if counts[item.image] < 2]
