"""Draws points, curves and measured lengths over an image."""

import colorsys
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from taskzoo.core import pictures
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.datamodules.keypoints.notes import printable
from taskzoo.io.images import Picture, Pixels, from_tensor, to_tensor

GOLDEN_TURN = 0.381966
BONE_COLOUR = (120, 220, 255)
LEGEND_GROUND = (0, 0, 0, 160)
STRIPS = 64  # a deep image is converted in so many parts, and is never whole in float32
#: The first animals' colours are Okabe and Ito's, which colour-blind people can tell apart.
ANIMAL_COLOURS = (
    (230, 159, 0),
    (86, 180, 233),
    (0, 158, 115),
    (204, 121, 167),
    (240, 228, 66),
    (0, 114, 178),
)
LONGEST_NAME = 24

#: Names with their colours.
Legend = tuple[tuple[str, tuple[int, ...]], ...]


class Animal(NamedTuple):
    """One of several. Its bones, and a ring around each of its points, have its colour."""

    colour: tuple[int, ...]
    points: Array  # n x 2
    bones: Sequence[Array]


def animal_colour(number: int) -> tuple[int, ...]:
    if number < len(ANIMAL_COLOURS):
        return ANIMAL_COLOURS[number]
    return tuple(round(255 * c) for c in colorsys.hsv_to_rgb(number * GOLDEN_TURN % 1, 0.7, 0.95))


def palette(names: Sequence[str], given: Mapping[str, Sequence[float]]) -> dict[str, tuple[int, ...]]:
    """Each keypoint's given colour, or a hue far from its neighbours'."""
    colours = (
        given.get(name) or colorsys.hsv_to_rgb(n * GOLDEN_TURN % 1, 0.85, 1) for n, name in enumerate(names)
    )
    return {name: tuple(round(255 * c) for c in colour) for name, colour in zip(names, colours, strict=True)}


def middle_frame(image: Tensor) -> Tensor:
    """The labelled frame of one network input, in 0..1."""
    start = len(image) // 2 - 1
    return image[start : start + 3] + 0.5


def as_image(picture: Picture) -> Image.Image:
    """Return a picture of any depth as 8-bit RGB, with its alpha if it has one."""
    image = _eight_bits(picture.pixels)
    image = image if image.mode == "RGB" else image.convert("RGB")
    if picture.alpha is not None:
        image.putalpha(_eight_bits(picture.alpha[..., None]))
    return image


def _eight_bits(pixels: Pixels) -> Image.Image:
    if pixels.dtype != np.uint8:
        strips = np.array_split(pixels, min(len(pixels), STRIPS))
        pixels = np.concatenate([from_tensor(to_tensor(strip)) for strip in strips])
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def overlay(
    image: Tensor,
    shapes: Mapping[str, Sequence[Array]],
    colours: Mapping[str, tuple[int, ...]],
    lengths: Iterable[tuple[str, Array]] = (),
    least: int = 512,
    skeleton: Sequence[Sequence[str]] = (),
) -> Tensor:
    """Do `annotate` for C x H x W in 0..1."""
    picture = Image.fromarray(from_tensor(pictures.as_rgb(image)))
    return to_tensor(np.asarray(annotate(picture, shapes, colours, lengths, least, bones(shapes, skeleton))))


def bones(shapes: Mapping[str, Sequence[Array]], skeleton: Sequence[Sequence[str]]) -> list[Array]:
    """Return the lines of one object's skeleton, for those pairs of names that both have a single position."""
    present = (bone for bone in skeleton if all(len(shapes.get(end, ())) == 1 for end in bone))
    lines = (np.array([shapes[end][0][0] for end in bone]) for bone in present)
    return [line for line in lines if np.isfinite(line).all()]


def annotate(
    picture: Image.Image,
    shapes: Mapping[str, Sequence[Array]],
    colours: Mapping[str, tuple[int, ...]],
    lengths: Iterable[tuple[str, Array]] = (),
    least: int = 512,
    bones: Iterable[Array] = (),
    animals: Sequence[Animal] = (),
    legend: Legend = (),
) -> Image.Image:
    """Draw bones, polylines, points and captioned lines on `picture`, or on a copy enlarged towards `least` pixels."""
    zoom = max(1, least // max(picture.size))
    if zoom > 1:
        picture = picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(picture)
    unit = max(1, round(max(picture.size) / 500))

    def vertices(line: Array) -> list[tuple[float, float]]:
        return [(x, y) for x, y in (line * zoom - 0.5).round().tolist()]

    def dot(x: float, y: float, radius: float, colour: tuple[int, ...], outline: str | None) -> None:
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour, outline=outline)

    if legend:  # first, so that it hides no point
        key = _drawn_legend(legend, unit, picture.height // 2)
        picture.paste(key, (4 * unit, 4 * unit), key)
    for ends in bones:
        pen.line(vertices(ends), fill=BONE_COLOUR, width=unit)
    for animal in animals:
        for ends in animal.bones:
            pen.line(vertices(ends), fill=animal.colour, width=unit)
        for x, y in vertices(animal.points):
            dot(x, y, 2 * unit + 1, animal.colour, None)
    lengths = list(lengths)
    for _, ends in lengths:
        pen.line(vertices(ends), fill="white", width=unit)
    lines = [
        (name, line) for name, instances in shapes.items() for line in instances if np.isfinite(line).all()
    ]
    for name, line in sorted(lines, key=lambda entry: -len(entry[1])):
        if len(line) > 1:
            pen.line(vertices(line), fill=colours[name], width=2 * unit, joint="curve")
        elif animals:
            dot(*vertices(line)[0], unit, colours[name], None)
        else:
            dot(*vertices(line)[0], 3 * unit, colours[name], "black")
    for caption, ends in lengths:
        font = pictures.font(13 * unit)
        x, y = vertices(ends.mean(0, keepdims=True))[0]
        room = picture.width - font.getlength(caption)
        place = (max(0, min(x + 8 * unit, room)), y)
        pen.text(place, caption, "white", font, "lm", stroke_width=unit, stroke_fill="black")
    return picture


@lru_cache(maxsize=16)
def _drawn_legend(legend: Legend, unit: int, room: int) -> Image.Image:
    """Return as much of a legend as fits a height of `room`. A video's frames share it."""
    step = 11 * unit
    fitting = max(room // step, 2)
    if len(legend) > fitting:
        legend = (*legend[: fitting - 1], (f"and {len(legend) - fitting + 1} more", LEGEND_GROUND))
    names = [printable(name)[:LONGEST_NAME] for name, _ in legend]
    font = pictures.font(9 * unit)
    width = step + 2 * unit + round(max(map(font.getlength, names)))
    key = Image.new("RGBA", (width, step * len(names)), LEGEND_GROUND)
    pen = ImageDraw.Draw(key)
    for row, (name, (_, colour)) in enumerate(zip(names, legend, strict=True)):
        y = (row + 0.5) * step
        pen.rectangle((unit, y - 3 * unit, 7 * unit, y + 3 * unit), fill=colour)
        pen.text((step, y), name, "white", font, "lm")
    return key


def tinted(image: Tensor, heatmaps: Tensor, colours: Sequence[tuple[int, ...]]) -> Tensor:
    """Return `image` with each cell in the colour of its strongest heatmap. The maps are at stride 2."""
    strength, channel = heatmaps.float().cpu().nan_to_num().max(0)
    tint = (torch.tensor(colours) / 255)[channel].permute(2, 0, 1)
    # Cell i sits between pixels 2 i - 1 and 2 i.
    rows, columns = (((torch.arange(2 * side) + 1) // 2).clamp(max=side - 1) for side in strength.shape)
    return torch.lerp(pictures.as_rgb(image), tint[:, rows][:, :, columns], 0.8 * strength[rows][:, columns])
