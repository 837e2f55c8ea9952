"""Damages a batch with tensor operations, as `single` would each of its images.

Nothing waits for the device, and the shapes and the number of launches depend on the ranges, not on what was drawn.
"""

import functools
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from taskzoo.datamodules.pairs.ranges import Ranges
from taskzoo.datamodules.pairs.real_world.canvases import Canvases, filtered, smoothed, upload
from taskzoo.datamodules.pairs.real_world.drawing import CLEAN_METHOD, Damage, Noise, resize_methods
from taskzoo.datamodules.pairs.real_world.jpeg import compressed, eight_bit_levels
from taskzoo.datamodules.pairs.real_world.noise import (
    GAUSSIAN_ROW,
    QUANTILES,
    hashed_quantiles,
    quantile_table,
)
from taskzoo.datamodules.pairs.real_world.resizing import resized
from taskzoo.datamodules.pairs.real_world.single import MASK_SIDE, MASK_SIGMA, MASK_THRESHOLD
from taskzoo.io.images.pixels import LUMA


def damaged(images: Canvases, damages: Sequence[Damage], ranges: Ranges, scale: int) -> Tensor:
    """Return the damaged images on canvases that are `scale` times smaller, rounded to 8 bits, in 0..1."""
    final = images.side // scale
    for index, (limits, side) in enumerate([(ranges.first, images.side), (ranges.second, final)]):
        passes = [damage.passes[index] for damage in damages]
        least, most = limits.resize_range
        shrinking = 2 * (images.side + 1) / (side * least)  # rounding a tiny size down can nearly halve it
        methods = resize_methods(limits.resize_mode_list, ranges.antialias)
        if ranges.clean_prob:
            methods.append(CLEAN_METHOD)
        if limits.blur_prob:
            images = filtered(images, [each.kernel for each in passes], limits.kernel_range[1])
        images = resized(images, [each.resize for each in passes], int(side * most), shrinking, methods)
        images = noisy(images, [each.noise for each in passes])
        if limits.jpeg_prob:
            images = compressed(images, [each.quality for each in passes])
    finishes = [damage.finish for damage in damages]
    methods = resize_methods(ranges.resize_mode_list3, ranges.antialias)
    images = resized(
        images, [each.resize for each in finishes], final, ranges.second.resize_range[1], methods
    )
    if ranges.final_sinc_prob:
        images = filtered(images, [each.kernel for each in finishes], ranges.final_kernel_range[1])
    if ranges.second.jpeg_prob:
        images = compressed(images, [each.quality for each in finishes])
    return eight_bit_levels(images.pixels).div_(255)


def sharpened(images: Canvases) -> Canvases:
    gaussian = upload(cv2.getGaussianKernel(MASK_SIDE, MASK_SIGMA).ravel(), np.float32, images.pixels.device)
    detail = images.pixels - smoothed(images, gaussian)
    share = smoothed(images._replace(pixels=(detail.abs() > MASK_THRESHOLD).float()), gaussian)
    change = (images.pixels + detail / 2).clamp_(0, 1).sub_(images.pixels)
    return images._replace(pixels=change.mul_(share).add_(images.pixels))


def noisy(images: Canvases, noises: Sequence[Noise]) -> Canvases:
    pixels, device = images.pixels, images.pixels.device
    drawn = [(each.key, each.is_grey, each.is_gaussian) for each in noises]
    keys, is_grey, is_gaussian = upload(drawn, np.int32, device).T[..., None, None, None]
    strengths = upload([each.strength for each in noises], np.float32, device).view(-1, 1, 1, 1)
    places, channels = (torch.arange(count, dtype=torch.int32, device=device) for count in pixels.shape[2:])
    quantiles = hashed_quantiles(keys, places[:, None, None], places[:, None], channels * (1 - is_grey))
    light = pixels
    if pixels.shape[3] == 3:
        red, green, blue = (plane * weight for plane, weight in zip(pixels.split(1, 3), LUMA, strict=True))
        light = torch.where(is_grey.bool(), red + green + blue, pixels)
    rows = torch.where(is_gaussian.bool(), GAUSSIAN_ROW, eight_bit_levels(light).int())
    noise = _quantile_table(device)[quantiles.add_(rows, alpha=QUANTILES)]
    return images._replace(pixels=noise.mul_(strengths).add_(pixels).clamp_(0, 1))


@functools.cache
def _quantile_table(device: torch.device) -> Tensor:
    return upload(quantile_table().ravel(), np.float32, device)
