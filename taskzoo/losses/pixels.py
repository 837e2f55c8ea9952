"""Losses between N x C x H x W images in 0..1 that need no network. Each is a mean of one value per sample."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

SSIM_WINDOW, SSIM_SIGMA = 11, 1.5
#: The exponent of each of MS-SSIM's scales, from the finest.
SCALE_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
#: What R, G and B add to Cb and to Cr in BT.601, in levels of 255.
CHROMA = ((-37.797, -74.203, 112.0), (112.0, -93.786, -18.214))
COLOUR_BLOCK = 4
LDL_WINDOW = 7


def in_float32(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Keep a loss of tensors from autocast, whose few digits would lose a variance beside its mean."""

    @functools.wraps(loss)
    def exact(*images: Tensor) -> Tensor:
        with torch.autocast(images[0].device.type, enabled=False):
            return loss(*(image.float() for image in images))

    return exact


def charbonnier(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean absolute error, rounded off below 0.001."""
    return ((prediction - target).square() + 1e-6).sqrt().mean()


@in_float32
def ms_ssim(prediction: Tensor, target: Tensor) -> Tensor:
    """1 minus the multi-scale SSIM of each channel (Wang et al. 2003).

    Where a scale is smaller than the window, the window shrinks to it. torchmetrics' needs sides of 176 px.
    """
    pair = torch.cat([prediction, target], 1)
    factors = []
    for index, weight in enumerate(SCALE_WEIGHTS):
        pair = functional.avg_pool2d(pair, 2, ceil_mode=True) if index else pair
        first, second = pair.chunk(2, 1)
        moments = torch.cat([pair, first * second, first.square() + second.square()], 1)
        mean1, mean2, products, squares = _gaussian_mean(moments).chunk(4, 1)
        product, power = mean1 * mean2, mean1.square() + mean2.square()
        similarity = (2 * (products - product) + 0.03**2) / (squares - power + 0.03**2)
        if index == len(SCALE_WEIGHTS) - 1:
            similarity = similarity * (2 * product + 0.01**2) / (power + 0.01**2)
        # A negative similarity has no such power, and at 0 its gradient is infinite.
        factors.append(similarity.mean((2, 3)).clamp(min=1e-6) ** weight)
    return 1 - functools.reduce(torch.mul, factors).mean()


def _gaussian_mean(images: Tensor) -> Tensor:
    """Filter each channel where the window fits."""
    channels = images.shape[1]
    images = images.contiguous()  # channels-last would go to cuDNN, which may round to TF32
    for axis, shape in ((2, (-1, 1)), (3, (1, -1))):
        size = min(SSIM_WINDOW, images.shape[axis])
        offsets = torch.arange(size, device=images.device) - (size - 1) / 2
        taps = torch.softmax(-offsets.square() / (2 * SSIM_SIGMA**2), 0).view(shape)
        images = functional.conv2d(images, taps.repeat(channels, 1, 1, 1), groups=channels)
    return images


@in_float32
def colour(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean absolute error of Cb and Cr, after averaging blocks of 4 x 4. It takes RGB."""
    red, green, blue = functional.avg_pool2d(prediction - target, COLOUR_BLOCK, ceil_mode=True).unbind(1)
    return torch.stack([r * red + g * green + b * blue for r, g, b in CHROMA]).abs().mean() / 255


@in_float32
def fft(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean absolute error of the spectrum's real and imaginary parts.

    It is not normalised, so that published weights of this term apply, and so it grows with the image's side.
    """
    return torch.view_as_real(torch.fft.rfft2(prediction - target)).abs().mean()


@in_float32
def ldl(prediction: Tensor, target: Tensor, average: Tensor | None = None) -> Tensor:
    """Locally discriminative learning (Liang et al. 2022): L1, weighted by how unevenly the error is spread.

    Pixels where `prediction` beats `average`, the output of the model's EMA, count nothing.
    """
    error = (prediction - target).abs().mean(1, keepdim=True)
    # The weights get no gradient, which would be infinite for an even error. The authors add up three channels.
    residual = 3 * error.detach()
    reach, area = LDL_WINDOW // 2, LDL_WINDOW**2
    mode = "reflect" if min(residual.shape[2:]) > reach else "replicate"
    padded = functional.pad(residual, (reach,) * 4, mode)
    means, squares = (functional.avg_pool2d(each, LDL_WINDOW, 1) for each in (padded, padded.square()))
    local = (squares - means.square()).clamp(min=0) * (area / (area - 1))
    whole = residual.var((2, 3), correction=min(1, residual[0].numel() - 1), keepdim=True)
    weights = local * whole**0.2
    if average is not None:
        weights = weights * (error >= (average - target).abs().mean(1, keepdim=True))
    return (weights * error).mean()
