"""Super-resolution scores by the protocol of the papers."""

from collections.abc import Callable

import torch
from torch import Tensor

from taskzoo.metrics.images import psnr, ssim

BT601 = (65.481, 128.553, 24.966)


def eight_bit_levels(image: Tensor) -> Tensor:
    return (image.clamp(0, 1) * 255).round()


def unrounded_levels(image: Tensor) -> Tensor:
    """For deep data, which is neither rounded to 8 bits nor clipped."""
    return image * 255


def luma(levels: Tensor) -> Tensor:
    """Return BT.601 Y, unrounded, of NCHW levels in 0..255.

    Grey stays as it is, as in the papers: Y's range of 16..235 would add 1.32 dB to its PSNR.
    """
    if levels.shape[1] == 1:
        return levels.double()
    weighted = [channel.double() * weight for channel, weight in zip(levels.unbind(1), BT601, strict=True)]
    return 16 + (weighted[0] + weighted[1] + weighted[2])[:, None] / 255


def paper_scores(
    prediction: Tensor, truth: Tensor, border: int, levels: Callable[[Tensor], Tensor] = eight_bit_levels
) -> dict[str, Tensor]:
    """Return each image's PSNR and SSIM on Y or grey without its border, and its MAE on 0..1, all of `levels`."""
    first = levels(prediction)
    second = levels(truth)
    mae = (first - second).abs().flatten(1).mean(1, dtype=torch.float64) / 255
    first = luma(_without_border(first, border))
    second = luma(_without_border(second, border))
    return {"psnr": psnr(first, second, 255), "ssim": ssim(first, second, 255), "mae": mae}


def rgb_psnr(
    prediction: Tensor, truth: Tensor, border: int, levels: Callable[[Tensor], Tensor] = eight_bit_levels
) -> Tensor:
    """Return each image's PSNR over all channels, which unlike that on Y shows a wrong colour."""
    first, second = (_without_border(levels(each), border) for each in (prediction, truth))
    return psnr(first, second, 255)


def _without_border(images: Tensor, border: int) -> Tensor:
    has_room = border and min(images.shape[-2:]) > 2 * border
    return images[..., border:-border, border:-border] if has_room else images
