"""Each image's scores: those of the papers, and the further ones of `task.metrics`."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from taskzoo.datamodules.sr.batch import CountedBatch, PairBatch
from taskzoo.losses.images import PerceptualNetworks
from taskzoo.metrics.sr import eight_bit_levels, paper_scores, rgb_psnr, unrounded_levels

#: The first three are always scored, whether or not they are named.
MetricName = Literal["psnr", "ssim", "mae", "psnr_rgb", "lpips", "dists"]
PERCEPTUAL_METRICS = ("lpips", "dists")


def image_scores(
    prediction: Tensor, batch: PairBatch, scale: int, metrics: Sequence[str], networks: PerceptualNetworks
) -> dict[str, Tensor]:
    border = scale if scale > 1 else 0  # the papers on restoration remove no border
    truth, levels, in_counts = batch.high, eight_bit_levels, {}
    if isinstance(batch, CountedBatch):
        in_counts["rmse"] = (prediction.double() - truth).square().flatten(1).mean(1).sqrt() * batch.span
        if batch.extent is not None:  # the file's own range takes the place of its type's
            darkest, brightest = batch.extent[..., None, None, None].unbind(1)
            prediction, truth = ((each - darkest) / (brightest - darkest) for each in (prediction, truth))
            levels = unrounded_levels
    scores = paper_scores(prediction, truth, border, levels) | in_counts
    if "psnr_rgb" in metrics:
        scores["psnr_rgb"] = rgb_psnr(prediction, truth, border, levels)
    for name, network in networks.loaded.items():
        if name in metrics:
            scores[str(network.score_name)] = networks.distance(name, _as_saved(prediction), _as_saved(truth))
    return scores


def _as_saved(image: Tensor) -> Tensor:
    """Return RGB in 0..1, as an 8-bit file would hold it."""
    return (eight_bit_levels(image).float() / 255).expand(-1, 3, -1, -1)
