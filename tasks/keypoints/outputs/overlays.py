"""Draws the results over their image, or over every frame of their video."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from taskzoo.core.data.workers import read_ahead
from taskzoo.datamodules.keypoints import media
from taskzoo.datamodules.keypoints.drawing import animal_colour, as_image
from taskzoo.io.images import Appearance, Pixels, read_appearance, write_pixels
from taskzoo.io.video import is_video, write_video
from taskzoo.tasks.keypoints.findings import Findings
from taskzoo.tasks.keypoints.linking import Linking
from taskzoo.tasks.keypoints.outputs.results import Result

#: Frames a second for a cine that does not say.
DEFAULT_RATE = 25


def _drawn(picture: Image.Image, result: Result, objects: Iterable[Findings]) -> Image.Image:
    """Draw the objects, with a legend of the animals in view and of the keypoints."""
    shown = [each for each in objects if each.found]
    animals = sorted(each.individual for each in shown if each.individual is not None)
    legend = [(Linking.name(number), animal_colour(number)) for number in animals]
    return result.namer.draw(picture, shown, (*legend, *result.namer.colours.items()) if shown else ())


def write_overlay(path: Path, result: Result) -> None:
    """Draw in 8 bits, as a large frame would take gigabytes in float32."""
    picture = media.read(result.file, normalise="auto")  # or a dim frame would be black
    drawn = _drawn(as_image(picture), result, result)
    zoom = drawn.width / picture.pixels.shape[1]
    bands = np.asarray(drawn)
    drawn.close()
    alpha = None if picture.alpha is None or path.suffix == ".jpg" else bands[..., 3]
    appearance = read_appearance(result.file) if media.is_plain_image(result.file) else Appearance()
    write_pixels(path, bands[..., :3], alpha, appearance.scaled(zoom, zoom))


def write_labelled_video(path: Path, result: Result, crf: int) -> None:
    def frames() -> Iterator[Pixels]:
        for place, number in enumerate(result.frames):
            objects = map(result.findings, result.rows_at(place))
            picture = media.read(result.file, number, normalise="auto")
            yield np.asarray(_drawn(as_image(picture), result, objects))

    duration = result.seconds[-1] - result.seconds[0]
    rate = (len(result.frames) - 1) / duration if duration > 0 else DEFAULT_RATE
    source = result.file if is_video(result.file) else None
    write_video(path, read_ahead(frames()), source, rate, crf, result.frames)
