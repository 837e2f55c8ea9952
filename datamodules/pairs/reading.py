"""Reads the two sides of a pair, from images or from the planes of stacks."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from taskzoo.core.bicubic import reduce_pixels
from taskzoo.datamodules.pairs import crops
from taskzoo.datamodules.pairs.levels import levels_of
from taskzoo.datamodules.pairs.pairing import Pair
from taskzoo.io.cache import cached_array
from taskzoo.io.images import Levels, Normalise, Pixels, read_counts, read_image, with_channels
from taskzoo.io.images.stacks import probe_stack

SMALL_FILE_BYTES = 32_000  # decoding such a file is about as quick as opening a cached copy


@dataclass(frozen=True)
class PairReader:
    """Gives H x W x C pixels: in the file's depth or, where the pair has levels, as floats of about 0..1.

    With `neighbours`, those planes follow a plane's own channel. A single image stands in for its neighbours.
    """

    scale: int
    channels: int
    normalise: Normalise
    neighbours: int

    def high(self, item: Pair) -> Pixels:
        levels = levels_of(item, self.normalise)
        pixels = self._read(item.files[0], item.plane, levels.high if levels else None)
        if item.box:
            top, left, side = item.box
            pixels = pixels[top : top + side, left : left + side]
        pixels = crops.mirror_up_to(pixels, self.scale)
        height, width = (length - length % self.scale for length in pixels.shape[:2])
        return pixels[:height, :width]

    def low(self, item: Pair, high: Pixels) -> Pixels:
        if not item.has_input:
            return high if self.scale == 1 else reduce_pixels(high, self.scale)
        levels = levels_of(item, self.normalise)
        return self._read(item.files[1], item.plane, levels.low if levels else None)

    def pair(self, item: Pair) -> list[Pixels]:
        high = self.high(item)
        return [self.low(item, high), high]

    def cached_high(self, item: Pair) -> Pixels:
        """As `high`, but mapped from the cache, so that a crop reads only its own rows."""
        return self._cached(item, "high", lambda: self.high(item))

    def cached_pair(self, item: Pair) -> list[Pixels]:
        high = self.cached_high(item)
        if self.scale == 1 and not item.has_input:
            return [high, high]
        return [self._cached(item, "low", lambda: self.low(item, high)), high]

    def _cached(self, item: Pair, side: str, make: Callable[[], Pixels]) -> Pixels:
        file = item.files[0]
        if not file.is_file() or file.stat().st_size < SMALL_FILE_BYTES:
            return make()
        return cached_array(item.files, f"sr-{self}-{item.box}-{item.plane}-{side}", make)

    def _read(self, file: Path, plane: int | None, levels: Levels | None) -> Pixels:
        if plane is not None and (stack := probe_stack(file)):
            read = stack.read if levels else stack.read_in_range
            planes = [read(number) for number in stack.with_neighbours(plane, self.neighbours)]
        else:
            planes = [(read_counts if levels else read_image)(file).pixels] * (1 + 2 * self.neighbours)
        planes = [with_channels(levels.to_unit(each) if levels else each, self.channels) for each in planes]
        return np.concatenate(planes, 2) if self.neighbours else planes[0]
