"""Writes enlarged images and videos like their inputs: in depth, channels, profile and print size, or in time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from taskzoo.core.outputs import Writer
from taskzoo.datamodules.sr.batch import UpscaleBatch, VideoBatch
from taskzoo.io.images import write_pixels
from taskzoo.io.video import probe_video, write_video


class Upscaled(NamedTuple):
    """Enlarged images in their inputs' depth: uint8, uint16, or float32 in 0..1."""

    image: Tensor  # N x C x H x W
    alpha: Tensor | None  # N x 1 x H x W


class UpscaledVideos(NamedTuple):
    """Each frame is decoded and enlarged when it is asked for, so a video of any length fits in memory."""

    frames: list[Iterator[Tensor]]  # for each of N videos: 3 x H x W, uint8 or uint16


def in_depth(image: Tensor, depth: torch.dtype) -> Tensor:
    image = image.float().clamp(0, 1)
    return image if depth.is_floating_point else image.mul_(torch.iinfo(depth).max).round_().to(depth)


class UpscaledWriter(Writer):
    def add(self, batch: Any, prediction: Upscaled | UpscaledVideos) -> None:
        if isinstance(prediction, UpscaledVideos):
            self._add_videos(batch, prediction)
        else:
            self._add_images(batch, prediction)

    def _add_images(self, batch: UpscaleBatch, prediction: Upscaled) -> None:
        for index, (name, suffix) in enumerate(zip(batch.name, batch.suffix, strict=True)):
            pixels = prediction.image[index].permute(1, 2, 0).numpy()
            alpha = None if prediction.alpha is None else prediction.alpha[index, 0].numpy()
            appearance = batch.appearance[index] if batch.appearance else None
            write_pixels(self.folder.path(name + suffix), pixels, alpha, appearance)

    def _add_videos(self, batch: VideoBatch, prediction: UpscaledVideos) -> None:
        for name, file, frames in zip(batch.name, batch.file, prediction.frames, strict=True):
            counted = tqdm(frames, name, probe_video(file).frames, unit="frame", disable=None, leave=False)
            pixels = (frame.cpu().permute(1, 2, 0).numpy() for frame in counted)
            write_video(self.folder.path(f"{name}.mp4"), pixels, source=file)
