"""One sample's draw from the ranges of the damage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from scipy.special import j1

from taskzoo.datamodules.pairs.ranges import MAY_ANTIALIAS, PassRanges, Ranges
from taskzoo.datamodules.pairs.real_world.noise import QUANTILES
from taskzoo.io.images import Pixels

Size = tuple[int, int]

#: The blur of each entry of `kernel_prob`: its profile, and whether it is the same in all directions.
BLURS = [
    (profile, is_round) for profile in ("gaussian", "generalised", "plateau") for is_round in (True, False)
]
#: How a sample that stays clean is reduced. Away from the borders, this is MATLAB's way.
CLEAN_METHOD = "antialiased bicubic"


@dataclass(frozen=True)
class Resize:
    size: Size
    method: str  # see `resize_methods`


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
    first = _draw_pass(ranges.first, ranges.antialias, shape, random, keyed_noise)
    first = replace(first, quality=_draw_quality(ranges.first, random))
    second = _draw_pass(ranges.second, ranges.antialias, (*final, channels), random, keyed_noise)
    if random.random() < 0.5:
        finish = _draw_finish(ranges, final, random)
        finish = replace(finish, quality=_draw_quality(ranges.second, random))
    else:
        second = replace(second, quality=_draw_quality(ranges.second, random))
        finish = _draw_finish(ranges, final, random)
    return Damage((height, width), (first, second), finish)


def no_damage(size: Size, scale: int) -> Damage:
    """Return the damage of a sample that stays clean, and is only reduced."""
    final = (size[0] // scale, size[1] // scale)
    silence = Noise(is_grey=True, is_gaussian=True, strength=0)
    passes = Pass(None, Resize(size, "bilinear"), silence), Pass(None, Resize(final, CLEAN_METHOD), silence)
    return Damage(size, passes, Finish(Resize(final, "bilinear"), None))


def happens(chance: float, random: Generator) -> bool:
    """A certain answer draws nothing, so that a step which is always or never taken leaves the other draws alone."""
    return chance >= 1 or (chance > 0 and random.random() < chance)


def resize_methods(modes: Sequence[str], antialias: bool) -> list[str]:
    return [f"antialiased {mode}" if antialias and mode in MAY_ANTIALIAS else mode for mode in modes]


def _draw_pass(
    ranges: PassRanges, antialias: bool, shape: tuple[int, ...], random: Generator, keyed_noise: bool
) -> Pass:
    kernel = draw_kernel(ranges, random) if random.random() < ranges.blur_prob else None
    least, most = ranges.resize_range
    factor = random.uniform(*[(1, most), (least, 1), (1, 1)][_draw_index(ranges.resize_prob, random)])
    size = (max(1, int(shape[0] * factor)), max(1, int(shape[1] * factor)))
    resize = Resize(size, str(random.choice(resize_methods(ranges.resize_mode_list, antialias))))
    return Pass(kernel, resize, draw_noise(ranges, (*size, shape[2]), random, keyed_noise))


def _draw_finish(ranges: Ranges, size: Size, random: Generator) -> Finish:
    resize = Resize(size, str(random.choice(resize_methods(ranges.resize_mode_list3, ranges.antialias))))
    if random.random() >= ranges.final_sinc_prob:
        return Finish(resize, None)
    side = _draw_side(ranges.final_kernel_range, random)
    return Finish(resize, sinc_kernel(side, random.uniform(math.pi / 3, math.pi)))


def _draw_quality(ranges: PassRanges, random: Generator) -> int | None:
    least, most = ranges.jpeg_range
    return int(random.integers(least, most, endpoint=True)) if happens(ranges.jpeg_prob, random) else None


def _draw_index(weights: Sequence[float], random: Generator) -> int:
    return int(random.choice(len(weights), p=np.divide(weights, sum(weights))))


def _draw_side(sides: Sequence[int], random: Generator) -> int:
    return int(random.choice(range(sides[0], sides[1] + 1, 2)))


def _draw_exponent(limits: Sequence[float], is_peaked: bool, random: Generator) -> float:
    least, most = (limits[0], 1) if is_peaked else (1, limits[1])
    return least if least == most else random.uniform(least, most)


def draw_noise(ranges: PassRanges, shape: tuple[int, ...], random: Generator, keyed: bool) -> Noise:
    is_grey = random.random() < ranges.gray_noise_prob
    is_gaussian = random.random() < ranges.gaussian_noise_prob
    shape = (*shape[:2], 1) if is_grey else shape
    key = 0
    values: Pixels | None = None
    if keyed:
        key = int(random.integers(2**31))
    elif is_gaussian:
        values = random.standard_normal(shape, np.float32)
    else:
        values = random.integers(QUANTILES, size=shape, dtype=np.int32)
    least, most = ranges.noise_range if is_gaussian else ranges.poisson_scale_range
    return Noise(is_grey, is_gaussian, random.uniform(least, most) / (255 if is_gaussian else 1), key, values)


def draw_kernel(ranges: PassRanges, random: Generator) -> Pixels:
    side = _draw_side(ranges.kernel_range, random)
    if random.random() < ranges.sinc_prob:
        return sinc_kernel(side, random.uniform(math.pi / 3 if side < 13 else math.pi / 5, math.pi))
    profile, is_round = BLURS[_draw_index(ranges.kernel_prob, random)]
    least, most = ranges.blur_sigma
    along = random.uniform(least, most)
    across = along if is_round else random.uniform(least, most)
    angle = random.uniform(-math.pi, math.pi)
    y, x = _offsets(side)
    distance = ((x * math.cos(angle) + y * math.sin(angle)) / along) ** 2
    distance += ((y * math.cos(angle) - x * math.sin(angle)) / across) ** 2
    is_peaked = random.random() < 0.5
    if profile == "plateau":
        return _normalised(1 / (1 + distance ** _draw_exponent(ranges.betap_range, is_peaked, random)))
    if profile == "generalised":
        distance **= _draw_exponent(ranges.betag_range, is_peaked, random)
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
