"""Damages one image with OpenCV and Pillow. Images are H x W x C float32 in 0..1."""

import cv2
import numpy as np
from PIL import Image

from taskzoo.datamodules.pairs.real_world.drawing import Damage, Noise, Resize
from taskzoo.datamodules.pairs.real_world.noise import (
    GAUSSIAN_ROW,
    QUANTILES,
    hashed_quantiles,
    quantile_table,
)
from taskzoo.io.images import Pixels
from taskzoo.io.images.pixels import with_channels

#: The unsharp mask's Gaussian, and the difference from it above which a pixel counts as detail.
MASK_SIDE, MASK_SIGMA, MASK_THRESHOLD = 51, 8, 10 / 255
#: OpenCV's bilinear and bicubic do not antialias, and that is part of the damage. Pillow's methods do.
BY_OPENCV = {"area": cv2.INTER_AREA, "bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
BY_PILLOW = {
    "antialiased bilinear": Image.Resampling.BILINEAR,
    "antialiased bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}


def damaged(image: Pixels, damage: Damage) -> Pixels:
    """Return the damaged image, in 8 bits."""
    for each in damage.passes:
        image = resized(filtered(image, each.kernel), each.resize)
        if each.noise.strength:
            image = image + noise_for(image, each.noise)
        image = compressed(image.clip(0, 1), each.quality)
    finish = damage.finish
    return eight_bits(compressed(filtered(resized(image, finish.resize), finish.kernel), finish.quality))


def sharpened(image: Pixels) -> Pixels:
    """Return the image under Real-ESRGAN's unsharp mask, which leaves smooth areas as they are."""

    def blurred(values: Pixels) -> Pixels:
        return np.atleast_3d(cv2.GaussianBlur(values, (MASK_SIDE, MASK_SIDE), MASK_SIGMA))

    detail = image - blurred(image)
    share = blurred((np.abs(detail) > MASK_THRESHOLD).astype(np.float32))
    result: Pixels = image + share * (np.clip(image + detail / 2, 0, 1) - image)
    return result


def filtered(image: Pixels, kernel: Pixels | None) -> Pixels:
    if kernel is None:
        return image
    return np.atleast_3d(cv2.filter2D(image, -1, kernel, borderType=cv2.BORDER_REFLECT_101))


def resized(image: Pixels, resize: Resize) -> Pixels:
    size, method = resize.size[::-1], resize.method
    if method in BY_OPENCV:
        return np.atleast_3d(cv2.resize(image, size, interpolation=BY_OPENCV[method]))
    if method in BY_PILLOW:
        planes = (Image.fromarray(plane) for plane in image.transpose(2, 0, 1))
        return np.dstack([np.asarray(plane.resize(size, BY_PILLOW[method])) for plane in planes])
    # In whole numbers, since each library's rounding breaks the ties between two nearest pixels in its own way.
    sides = zip(image.shape[:2], resize.size, strict=True)
    rows, columns = (np.arange(1, 2 * new, 2) * old // (2 * new) for old, new in sides)
    return np.asarray(image.take(rows, 0).take(columns, 1))


def noise_for(image: Pixels, noise: Noise) -> Pixels:
    """Return what is added to `image`, with one channel if all share it."""
    if noise.is_gaussian and noise.values is not None:
        return noise.values * noise.strength
    if noise.is_grey:
        image = with_channels(image, 1)
    quantiles = noise.values
    if quantiles is None:
        row, column, channel = np.ix_(*(np.arange(length, dtype=np.int32) for length in image.shape))
        quantiles = hashed_quantiles(noise.key, row, column, channel)
    rows = GAUSSIAN_ROW if noise.is_gaussian else eight_bits(image)
    added: Pixels = quantile_table().take(rows * np.int32(QUANTILES) + quantiles) * noise.strength
    return added


def compressed(image: Pixels, quality: int | None) -> Pixels:
    """Return the image as it comes back from a JPEG file with 4:2:0 chroma."""
    if quality is None:
        return image
    _, encoded = cv2.imencode(".jpg", eight_bits(image)[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])
    decoded = cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED)
    assert decoded is not None
    return np.atleast_3d(decoded)[..., ::-1] / np.float32(255)


def eight_bits(image: Pixels) -> Pixels:
    return np.asarray(np.rint(image.clip(0, 1) * 255), np.uint8)
