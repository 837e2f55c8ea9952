"""The losses between images that need no network, against their formulas in NumPy and against other libraries."""

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage
from skimage import color, measure
from torchmetrics.functional.image import multiscale_structural_similarity_index_measure

from taskzoo.losses import pixels
from taskzoo.losses.images import PIXEL_LOSSES


def pair(*shape, seed=0):
    """A target with detail at every scale, and a prediction whose error is uneven and differs by sample."""
    random = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(random.normal(size=shape), (0, 0, 3, 3))
    target = (0.5 + 2 * field + 0.05 * random.normal(size=shape)).clip(0, 1)
    error = ndimage.gaussian_filter(random.normal(size=shape), (0, 0, 1, 1)) * target
    prediction = target + error * random.uniform(0.1, 0.6, (shape[0], 1, 1, 1))
    return torch.tensor(prediction).float(), torch.tensor(target).float()


def ms_ssim_of_planes(first, second):
    def local(plane):
        return ndimage.gaussian_filter(plane, 1.5, radius=5)[5:-5, 5:-5]

    total = 1
    for scale, weight in enumerate([0.0448, 0.2856, 0.3001, 0.2363, 0.1333]):
        x, y = (measure.block_reduce(each, 2**scale, np.mean) for each in (first, second))
        mx, my = local(x), local(y)
        term = (2 * (local(x * y) - mx * my) + 9e-4) / (local(x * x) - mx**2 + local(y * y) - my**2 + 9e-4)
        if scale == 4:
            term *= (2 * mx * my + 1e-4) / (mx**2 + my**2 + 1e-4)
        total *= term.mean() ** weight
    return total


def test_ms_ssim_is_wangs_and_torchmetrics():
    prediction, target = pair(2, 2, 176, 192)
    planes = (each.flatten(0, 1).double().numpy() for each in (prediction, target))
    wanted = 1 - np.mean(list(map(ms_ssim_of_planes, *planes)))
    assert wanted > 0.02
    assert float(pixels.ms_ssim(prediction, target)) == pytest.approx(wanted, abs=2e-5)
    # torchmetrics averages channels within each scale, and its last scale includes a reflected border.
    grey = prediction[:1, :1], target[:1, :1]
    theirs = 1 - multiscale_structural_similarity_index_measure(*grey, data_range=1.0)
    assert float(pixels.ms_ssim(*grey)) == pytest.approx(float(theirs), abs=2e-3)


def test_colour_compares_scikit_images_chroma_in_blocks():
    prediction, target = pair(2, 3, 16, 24)
    ours, theirs = (
        color.rgb2ycbcr(each.numpy(), channel_axis=1)[:, 1:] / 255 for each in (prediction, target)
    )
    wanted = np.abs(measure.block_reduce(ours - theirs, (1, 1, 4, 4), np.mean)).mean()
    assert float(pixels.colour(prediction, target)) == pytest.approx(wanted, rel=1e-4)
    assert pixels.colour(target + 0.2, target) < 1e-6


def test_fft_compares_numpys_spectra():
    prediction, target = pair(2, 3, 15, 22)
    difference = np.fft.rfft2(prediction.numpy()) - np.fft.rfft2(target.numpy())
    wanted = np.abs([difference.real, difference.imag]).mean()
    assert float(pixels.fft(prediction, target)) == pytest.approx(wanted, rel=1e-4)


def test_ldl_follows_the_papers_map():
    prediction, target = pair(2, 3, 20, 17)
    average = target + 0.02
    residual = (prediction - target).abs().sum(1).double().numpy()
    windows = sliding_window_view(np.pad(residual, ((0, 0), (3, 3), (3, 3)), "reflect"), (7, 7), (1, 2))
    weights = windows.var((3, 4), ddof=1) * residual.var((1, 2), ddof=1, keepdims=True) ** 0.2
    is_better = residual < 3 * 0.02
    assert 0.1 < is_better.mean() < 0.9
    for given, counted in (((), weights), ((average,), weights * ~is_better)):
        wanted = np.abs(counted[:, None] * prediction.numpy() - counted[:, None] * target.numpy()).mean()
        assert float(pixels.ldl(prediction, target, *given)) == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("name", PIXEL_LOSSES)
def test_a_loss_is_a_mean_over_samples_with_finite_gradients_at_any_size(name):
    loss, random = PIXEL_LOSSES[name], np.random.default_rng(0)
    for seed, size in enumerate([(1, 1), (2, 9), *random.integers(3, 40, (3, 2))]):
        prediction, target = pair(3, 3 if name == "colour" or seed % 2 else 1, *size, seed=seed)
        alone = [loss(*each) for each in zip(prediction.split(1), target.split(1), strict=True)]
        torch.testing.assert_close(loss(prediction, target), torch.stack(alone).mean())
        assert loss(target, target) <= 1.01e-3  # Charbonnier's floor
        for output in (prediction, target, 1 - target, torch.zeros_like(target)):
            output = output.clone().requires_grad_()
            assert torch.autograd.grad(loss(output, target), output)[0].isfinite().all()


@pytest.mark.parametrize("name", ["ms_ssim", "colour", "fft", "ldl"])
def test_autocast_changes_nothing(name):
    prediction, target = pair(2, 3, 24, 20)
    with torch.autocast("cpu", torch.bfloat16):
        value = PIXEL_LOSSES[name](prediction.bfloat16(), target)
    assert value.dtype == torch.float32
    assert value == PIXEL_LOSSES[name](prediction.bfloat16().float(), target) > 0
