"""Writes enlarged images, stacks and videos like their inputs: in depth, channels, profile and size, or in time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.datamodules.sr.batch import UpscaleBatch
from taskzoo.io.images import Pixels, write_pixels
from taskzoo.io.images.stacks import StackWriter, probe_stack
from taskzoo.io.video import VideoWriter, probe_video


class Upscaled(NamedTuple):
    """Enlarged images in their inputs' depth and counts: uint8, uint16 or float32."""

    image: Tensor  # N x C x H x W
    alpha: Tensor | None  # N x 1 x H x W


class UpscaledVideos(NamedTuple):
    """What `taskzoo.predict` gives for a video or stack. Frames are enlarged as they are taken, so any number fits."""

    frames: list[Iterator[Tensor]]  # for each of N videos: C x H x W, in the input's depth


class UpscaledWriter(Writer):
    is_thread_safe = True

    def __init__(self, folder: OutputFolder, scale: int) -> None:
        super().__init__(folder)
        self.scale = scale
        self._videos: dict[str, VideoWriter | StackWriter] = {}

    def options_in_use(self, has_stills: bool, has_videos: bool) -> set[str]:
        return {key for key, acts in (("output_format", has_stills), ("video_quality", has_videos)) if acts}

    def needed(self, batch: Any, prediction: Upscaled) -> tuple[Any, Upscaled]:
        return batch._replace(low=None, alpha=None), prediction

    def add(self, batch: UpscaleBatch, prediction: Upscaled) -> None:
        for index, (name, file) in enumerate(zip(batch.name, batch.file, strict=True)):
            pixels = prediction.image[index].permute(1, 2, 0).numpy()
            if batch.appearance is None:
                self._video(name, file).write(pixels)
                continue
            alpha = None if prediction.alpha is None else prediction.alpha[index, 0].numpy()
            path = self.folder.path(self.folder.options.image_name(name + _usual_suffix(file, pixels)))
            write_pixels(path, pixels, alpha, batch.appearance[index])

    def _video(self, name: str, source: Path) -> VideoWriter | StackWriter:
        if name in self._videos:
            return self._videos[name]
        if stack := probe_stack(source):
            path = self.folder.path(self.folder.options.image_name(name + source.suffix.lower()))
            self._videos[name] = StackWriter(path, stack, self.scale)
        else:
            options = self.folder.options
            numbers = options.frames_of(source, probe_video(source).frames)
            path = self.folder.path(f"{name}.mp4")
            self._videos[name] = VideoWriter(path, source, crf=options.crf, numbers=numbers)
        return self._videos[name]

    def finish_video(self, name: str, records: list[None]) -> None:
        self._videos.pop(name).finish()

    def discard_videos(self) -> None:
        while self._videos:
            self._videos.popitem()[1].discard()


def _usual_suffix(file: Path, pixels: Pixels) -> str:
    if (suffix := file.suffix.lower()) in (".tif", ".tiff"):
        return suffix
    return ".tif" if pixels.dtype.kind == "f" else ".png"
