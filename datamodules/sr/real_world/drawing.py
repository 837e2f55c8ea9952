"""The ranges of the damage, and one sample's draw from them. No pool has to mix a batch."""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator
from scipy.special import j1

from taskzoo.datamodules.sr.real_world.noise import QUANTILES
from taskzoo.io.images import Pixels

Range = tuple[float, float]
Size = tuple[int, int]

KERNEL_SIDES = range(7, 22, 2)
#: The chance of each blur but the sinc, by its profile and by whether it is the same in all directions.
BLUR_CHANCES = {
    ("gaussian", True): 0.45,
    ("gaussian", False): 0.25,
    ("generalised", True): 0.12,
    ("generalised", False): 0.03,
    ("plateau", True): 0.12,
    ("plateau", False): 0.03,
}
#: The last two do not antialias, and that is part of the damage.
RESIZE_METHODS = (cv2.INTER_AREA, cv2.INTER_LINEAR, cv2.INTER_CUBIC)


@dataclass(frozen=True)
class PassRanges:
    """The ranges of one round of blur, resizing, noise and JPEG. The defaults are those of the first."""

    blur_chance: float = 1.0
    blur_sigma: Range = (0.2, 3.0)
    sinc_chance: float = 0.1
    resize_chances: tuple[float, float, float] = (0.2, 0.7, 0.1)  # up, down, neither
    resize_factor: Range = (0.15, 1.5)
    grey_noise_chance: float = 0.4
    gaussian_chance: float = 0.5  # the rest is Poisson noise
    noise_sigma: Range = (1, 30)  # in levels of 255
    poisson_scale: Range = (0.05, 3.0)
    jpeg_quality: tuple[int, int] = (30, 95)


@dataclass(frozen=True)
class Ranges:
    """Real-ESRGAN's. The first pass resizes to a multiple of the photo's size, and the second of the final size."""

    first: PassRanges = PassRanges()
    second: PassRanges = PassRanges(
        blur_chance=0.8,
        blur_sigma=(0.2, 1.5),
        resize_chances=(0.3, 0.4, 0.3),
        resize_factor=(0.3, 1.2),
        noise_sigma=(1, 25),
        poisson_scale=(0.05, 2.5),
    )
    final_sinc_chance: float = 0.8


@dataclass(frozen=True)
class Resize:
    size: Size
    method: int  # one of RESIZE_METHODS


@dataclass(frozen=True)
class Noise:
    is_grey: bool
    is_gaussian: bool
    strength: float  # Gaussian noise's deviation on 0..1, or Poisson noise's scale
    #: The key that every pixel's value follows from, unless `values` has them: standard normals or quantiles.
    key: int = 0
    values: Pixels | None = None


@dataclass(frozen=True)
class Pass:
    """Its steps in order. None leaves a step out."""

    kernel: Pixels | None
    resize: Resize
    noise: Noise
    quality: int | None = None


@dataclass(frozen=True)
class Finish:
    """As `Pass`. The second JPEG comes either before the finish or at its end."""

    resize: Resize
    kernel: Pixels | None
    quality: int | None = None


@dataclass(frozen=True)
class Damage:
    """Everything that is random in the damage of one image of `size`."""

    size: Size
    passes: tuple[Pass, Pass]
    finish: Finish


def draw_damage(
    ranges: Ranges, shape: tuple[int, ...], scale: int, random: Generator, *, keyed_noise: bool
) -> Damage:
    """Draw the damage of an H x W x C image. Without `keyed_noise`, only `single` can do it.

    Stored scores and runs depend on the order of the draws.
    """
    height, width, channels = shape
    final = (height // scale, width // scale)
    first = _draw_pass(ranges.first, (height, width), channels, random, keyed_noise)
    first = replace(first, quality=_draw_quality(ranges.first, random))
    second = _draw_pass(ranges.second, final, channels, random, keyed_noise)
    if random.random() < 0.5:
        finish = _draw_finish(ranges, final, random)
        finish = replace(finish, quality=_draw_quality(ranges.second, random))
    else:
        second = replace(second, quality=_draw_quality(ranges.second, random))
        finish = _draw_finish(ranges, final, random)
    return Damage((height, width), (first, second), finish)


def _draw_pass(ranges: PassRanges, size: Size, channels: int, random: Generator, keyed_noise: bool) -> Pass:
    kernel = draw_kernel(ranges, random) if random.random() < ranges.blur_chance else None
    least, most = ranges.resize_factor
    factor = random.uniform(*random.choice([(1, most), (least, 1), (1, 1)], p=ranges.resize_chances))
    size = (max(1, int(size[0] * factor)), max(1, int(size[1] * factor)))
    resize = Resize(size, int(random.choice(RESIZE_METHODS)))
    return Pass(kernel, resize, draw_noise(ranges, (*size, channels), random, keyed_noise))


def _draw_finish(ranges: Ranges, size: Size, random: Generator) -> Finish:
    resize = Resize(size, int(random.choice(RESIZE_METHODS)))
    if random.random() >= ranges.final_sinc_chance:
        return Finish(resize, None)
    return Finish(resize, sinc_kernel(int(random.choice(KERNEL_SIDES)), random.uniform(math.pi / 3, math.pi)))


def _draw_quality(ranges: PassRanges, random: Generator) -> int:
    return int(random.integers(*ranges.jpeg_quality, endpoint=True))


def draw_noise(ranges: PassRanges, shape: tuple[int, ...], random: Generator, keyed: bool) -> Noise:
    is_grey = random.random() < ranges.grey_noise_chance
    is_gaussian = random.random() < ranges.gaussian_chance
    shape = (*shape[:2], 1) if is_grey else shape
    key = 0
    values: Pixels | None = None
    if keyed:
        key = int(random.integers(2**31))
    elif is_gaussian:
        values = random.standard_normal(shape, np.float32)
    else:
        values = random.integers(QUANTILES, size=shape, dtype=np.int32)
    strength = (
        random.uniform(*ranges.noise_sigma) / 255 if is_gaussian else random.uniform(*ranges.poisson_scale)
    )
    return Noise(is_grey, is_gaussian, strength, key, values)


def draw_kernel(ranges: PassRanges, random: Generator) -> Pixels:
    side = int(random.choice(KERNEL_SIDES))
    if random.random() < ranges.sinc_chance:
        return sinc_kernel(side, random.uniform(math.pi / 3 if side < 13 else math.pi / 5, math.pi))
    profile, is_round = list(BLUR_CHANCES)[random.choice(len(BLUR_CHANCES), p=list(BLUR_CHANCES.values()))]
    along = random.uniform(*ranges.blur_sigma)
    across = along if is_round else random.uniform(*ranges.blur_sigma)
    angle = random.uniform(-math.pi, math.pi)
    y, x = _offsets(side)
    distance = ((x * math.cos(angle) + y * math.sin(angle)) / along) ** 2
    distance += ((y * math.cos(angle) - x * math.sin(angle)) / across) ** 2
    is_peaked = random.random() < 0.5
    if profile == "plateau":
        return _normalised(1 / (1 + distance ** (1 if is_peaked else random.uniform(1, 2))))
    if profile == "generalised":
        distance **= random.uniform(0.5, 1) if is_peaked else random.uniform(1, 4)
    return _normalised(np.exp(-distance / 2))


def sinc_kernel(side: int, cutoff: float) -> Pixels:
    """Return the ideal circular low-pass filter, which rings at edges. `cutoff` is in radians per pixel."""
    radius = np.maximum(np.hypot(*_offsets(side)), 1e-6)
    return _normalised(j1(cutoff * radius) / radius)


def _offsets(side: int) -> Pixels:
    return np.indices((side, side)) - side // 2


def _normalised(kernel: Pixels) -> Pixels:
    # A border that weighs nothing goes, since OpenCV filters several times faster with up to 11 taps a side.
    while np.abs(kernel).sum() - np.abs(kernel[1:-1, 1:-1]).sum() < 1e-4 * kernel.sum():
        kernel = kernel[1:-1, 1:-1]
    # Nor may a far corner become a denormal number.
    return np.where(np.abs(kernel) < 1e-12, 0, kernel / kernel.sum()).astype(np.float32)
