"""Real-ESRGAN's model of what happens to pictures in the wild (Wang et al. 2021).

Images are H x W x C float32 in 0..1. Each sample draws everything for itself, so no pool has to mix a batch.
"""

import functools
import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from scipy.special import j1, pdtr

from taskzoo.io.images import Pixels
from taskzoo.io.images.pixels import with_channels

Range = tuple[float, float]

KERNEL_SIDES = range(7, 22, 2)
SINC_CHANCE = 0.1
#: The chance of each other blur, by its profile and by whether it is the same in all directions.
BLUR_CHANCES = {
    ("gaussian", True): 0.45,
    ("gaussian", False): 0.25,
    ("generalised", True): 0.12,
    ("generalised", False): 0.03,
    ("plateau", True): 0.12,
    ("plateau", False): 0.03,
}
GREY_NOISE_CHANCE = 0.4
#: The photons of a white pixel. The authors count an image's distinct levels instead, which comes to this for
#: photos, but drowns a flat crop in noise.
PHOTONS = 256
QUANTILES = 2048
JPEG_QUALITIES = (30, 95)
FINAL_SINC_CHANCE = 0.8


class Pass(NamedTuple):
    """The ranges of one round of blur, resizing and noise."""

    blur_chance: float
    blur_sigma: Range
    resize_chances: tuple[float, float, float]  # up, down, neither
    resize_factor: Range
    noise_sigma: Range  # in levels of 255
    poisson_scale: Range


FIRST = Pass(1.0, (0.2, 3.0), (0.2, 0.7, 0.1), (0.15, 1.5), (1, 30), (0.05, 3.0))
SECOND = Pass(0.8, (0.2, 1.5), (0.3, 0.4, 0.3), (0.3, 1.2), (1, 25), (0.05, 2.5))


def degrade(image: Pixels, scale: int, random: Generator) -> Pixels:
    """Return a damaged copy that is `scale` times smaller, in 8 bits."""
    height, width = image.shape[:2]
    final = (height // scale, width // scale)
    image = _random_jpeg(_one_pass(image, FIRST, (height, width), random), random)
    image = _one_pass(image, SECOND, final, random)
    if random.random() < 0.5:
        image = _random_jpeg(_finish(image, final, random), random)
    else:
        image = _finish(_random_jpeg(image, random), final, random)
    return eight_bits(image)


def _one_pass(image: Pixels, ranges: Pass, size: tuple[int, int], random: Generator) -> Pixels:
    """Blur, resize to a random multiple of `size`, and add noise."""
    if random.random() < ranges.blur_chance:
        image = filtered(image, draw_kernel(ranges.blur_sigma, random))
    least, most = ranges.resize_factor
    factor = random.uniform(*random.choice([(1, most), (least, 1), (1, 1)], p=ranges.resize_chances))
    image = _resized(image, (max(1, int(size[0] * factor)), max(1, int(size[1] * factor))), random)
    noisy: Pixels = image + draw_noise(image, ranges, random)
    return noisy.clip(0, 1)


def _finish(image: Pixels, size: tuple[int, int], random: Generator) -> Pixels:
    image = _resized(image, size, random)
    if random.random() < FINAL_SINC_CHANCE:
        side = int(random.choice(KERNEL_SIDES))
        image = filtered(image, sinc_kernel(side, random.uniform(math.pi / 3, math.pi)))
    return image


def _resized(image: Pixels, size: tuple[int, int], random: Generator) -> Pixels:
    # The last two do not antialias, and that is part of the damage.
    method = int(random.choice([cv2.INTER_AREA, cv2.INTER_LINEAR, cv2.INTER_CUBIC]))
    return np.atleast_3d(cv2.resize(image, size[::-1], interpolation=method))


# Blur.


def filtered(image: Pixels, kernel: Pixels) -> Pixels:
    return np.atleast_3d(cv2.filter2D(image, -1, kernel, borderType=cv2.BORDER_REFLECT_101))


def draw_kernel(sigma: Range, random: Generator) -> Pixels:
    side = int(random.choice(KERNEL_SIDES))
    if random.random() < SINC_CHANCE:
        return sinc_kernel(side, random.uniform(math.pi / 3 if side < 13 else math.pi / 5, math.pi))
    profile, is_round = list(BLUR_CHANCES)[random.choice(len(BLUR_CHANCES), p=list(BLUR_CHANCES.values()))]
    along = random.uniform(*sigma)
    across = along if is_round else random.uniform(*sigma)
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


def sharpened(image: Pixels) -> Pixels:
    """Return the image under Real-ESRGAN's unsharp mask, which leaves smooth areas as they are."""

    def blurred(values: Pixels) -> Pixels:
        return np.atleast_3d(cv2.GaussianBlur(values, (51, 51), 8))

    detail = image - blurred(image)
    share = blurred((np.abs(detail) > 10 / 255).astype(np.float32))
    result: Pixels = image + share * (np.clip(image + detail / 2, 0, 1) - image)
    return result


# Noise and compression.


def draw_noise(image: Pixels, ranges: Pass, random: Generator) -> Pixels:
    """Return Gaussian or Poisson noise for `image`, with one channel if all are to share it."""
    if random.random() < GREY_NOISE_CHANCE:
        image = with_channels(image, 1)
    if random.random() < 0.5:
        return random.standard_normal(image.shape, np.float32) * (random.uniform(*ranges.noise_sigma) / 255)
    quantiles = random.integers(QUANTILES, size=image.shape, dtype=np.int32)
    places = eight_bits(image) * np.int32(QUANTILES) + quantiles
    return _poisson_errors().take(places) * random.uniform(*ranges.poisson_scale)


@functools.cache
def _poisson_errors() -> Pixels:
    """Return evenly spaced quantiles of each level's shot noise. Picking one is far quicker than NumPy's draw."""
    expected = np.arange(256)[:, None] * (PHOTONS / 255)
    chances = (np.arange(QUANTILES) + 0.5) / QUANTILES
    counts = np.stack([np.searchsorted(row, chances) for row in pdtr(np.arange(2 * PHOTONS), expected)])
    errors: Pixels = ((counts - expected) / PHOTONS).astype(np.float32)
    return errors


def eight_bits(image: Pixels) -> Pixels:
    return np.asarray(np.rint(image.clip(0, 1) * 255), np.uint8)


def compressed(image: Pixels, quality: int) -> Pixels:
    """Return the image as it comes back from a JPEG file with 4:2:0 chroma."""
    _, encoded = cv2.imencode(".jpg", eight_bits(image)[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])
    decoded = cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED)
    assert decoded is not None
    return np.atleast_3d(decoded)[..., ::-1] / np.float32(255)


def _random_jpeg(image: Pixels, random: Generator) -> Pixels:
    return compressed(image, int(random.integers(*JPEG_QUALITIES, endpoint=True)))
