"""Reads an item's image and its neighbouring frames, and fits the labels to the upright pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from taskzoo.datamodules.keypoints import media
from taskzoo.datamodules.keypoints.frames import neighbour
from taskzoo.datamodules.keypoints.geometry import Size
from taskzoo.datamodules.keypoints.labels import KeypointItem
from taskzoo.datamodules.keypoints.phantoms import PhantomItem
from taskzoo.datamodules.keypoints.samples import Scene, upright_scene
from taskzoo.errors import DataError
from taskzoo.io.images import Normalise, Pixels


@dataclass(frozen=True)
class SceneReader:
    """Its fields are the DataModule's arguments of the same names."""

    neighbour_offset: int
    exif_labels: str
    allow_swapped_size: bool
    normalise: Normalise = "range"

    def neighbours(self, item: KeypointItem) -> list[Path | None]:
        """Return the frames before and after, each None if it does not exist."""
        offsets = (-self.neighbour_offset, self.neighbour_offset) if self.neighbour_offset else ()
        is_still = item.files and item.frame is None
        return [neighbour(item.files[0], offset) if is_still else None for offset in offsets]

    def probe(self, item: KeypointItem) -> tuple[Scene, int]:
        """Return the labels and the image's EXIF orientation, reading only headers."""
        if item.frame is not None:
            if (size := media.probe_frame(item.files[0], item.frame, item.dataset)) is None:
                raise DataError(
                    f"{item.files[0]} has no frame {item.frame}, which is labelled. Restore the video that the "
                    "labels were made on."
                )
            return self._scene(item, size, 1), 1
        info = media.probe(item.files[0])
        if info.seconds is not None:
            raise DataError(
                f"{item.files[0]} is a video, but labels and boxes must name one of its frames as an image."
            )
        scene = self._scene(item, info.size, info.orientation)
        for file in filter(None, self.neighbours(item)):
            _check_neighbour(item, file, media.probe(file).size, scene.size)
        return scene, info.orientation

    def read(self, item: KeypointItem, keep: bool = False) -> tuple[list[Pixels | None], Scene]:
        """Return the frames in time order, and the middle one's labels. `keep` is that of `media.read`."""
        if item.files and item.frame is not None:
            return self._read_labelled_frame(item, item.frame, keep)
        if isinstance(item, PhantomItem):
            pixels = item.pixels()
            orientation = 1
        else:
            picture = media.read(item.files[0], keep=keep, normalise=self.normalise)
            pixels = picture.pixels
            orientation = picture.orientation
        scene = self._scene(item, (pixels.shape[0], pixels.shape[1]), orientation)
        frames: list[Pixels | None] = []
        for file in self.neighbours(item):
            other = None if file is None else media.read(file, keep=keep, normalise=self.normalise).pixels
            if file is not None and other is not None:
                _check_neighbour(item, file, other.shape[:2], scene.size)
            frames.append(other)
        return [*frames[:1], pixels, *frames[1:]], scene

    def _read_labelled_frame(
        self, item: KeypointItem, number: int, keep: bool
    ) -> tuple[list[Pixels | None], Scene]:
        file = item.files[0]
        offset = self.neighbour_offset
        frames = [
            media.read_labelled(file, each, item.dataset, keep, self.normalise)
            if each == number or media.probe_frame(file, each, item.dataset)
            else None
            for each in ((number - offset, number, number + offset) if offset else (number,))
        ]
        height, width, _ = next(each for each in frames if each is not None).shape
        return frames, self._scene(item, (height, width), 1)

    def read_frame(self, item: KeypointItem, number: int) -> tuple[list[Pixels | None], Scene]:
        """Do what `read` does, for one frame of a video."""
        offset = self.neighbour_offset
        count = len(media.times(item.files[0])) if offset else number + 1
        frames = [
            media.read(item.files[0], each, 2 * offset, normalise=self.normalise).pixels
            if 0 <= each < count
            else None
            for each in ((number - offset, number, number + offset) if offset else (number,))
        ]
        height, width, _ = next(each for each in frames if each is not None).shape
        return frames, upright_scene(item, (height, width), 1, "upright")

    def _scene(self, item: KeypointItem, size: Size, orientation: int) -> Scene:
        return upright_scene(item, size, orientation, self.exif_labels, self.allow_swapped_size)


def _check_neighbour(item: KeypointItem, file: Path, size: Sequence[int], expected: Size) -> None:
    if tuple(size) != expected:
        raise DataError(
            f"{file} is not the size of its neighbour {item.files[0].name}. Replace or remove it."
        )
