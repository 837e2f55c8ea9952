"""Each image's scores: those of the papers, and the further ones of `task.metrics`."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor, nn
from torch.nn import functional

from taskzoo.errors import UserError, check_choice
from taskzoo.losses import lpips
from taskzoo.losses.dists import DISTS
from taskzoo.metrics.sr import eight_bit_levels, paper_scores, rgb_psnr

#: The first three are always there, and naming them does no harm.
METRICS = ("psnr", "ssim", "mae", "psnr_rgb", "lpips", "dists")


class Scorer:
    """`SuperResolution` documents the arguments."""

    def __init__(
        self,
        metrics: Sequence[str],
        scale: int,
        alexnet_file: str | Path | None,
        vgg16_file: str | Path | None,
    ) -> None:
        if isinstance(metrics, str):
            raise UserError(f"task.metrics={metrics} must be a list, as in task.metrics=[{metrics}].")
        for name in metrics:
            check_choice("task.metrics", name, METRICS)
        self.metrics = metrics
        self.border = scale if scale > 1 else 0  # the papers on restoration remove none
        self.alexnet_file = alexnet_file
        self.vgg16_file = vgg16_file
        self.lpips: lpips.LPIPS | None = None
        self.dists: DISTS | None = None

    def load(self) -> list[nn.Module]:
        """Load the networks of the perceptual scores, and return them."""
        if "lpips" in self.metrics:
            self.lpips = lpips.LPIPS.pretrained(self.alexnet_file, without="take lpips out of task.metrics")
        if "dists" in self.metrics:
            self.dists = DISTS.pretrained(self.vgg16_file)
        return [network for network in (self.lpips, self.dists) if network is not None]

    def scores(self, prediction: Tensor, truth: Tensor) -> dict[str, Tensor]:
        scores = paper_scores(prediction, truth, self.border)
        if "psnr_rgb" in self.metrics:
            scores["psnr_rgb"] = rgb_psnr(prediction, truth, self.border)
        if self.lpips is not None:
            scores[self.lpips.score_name] = self.lpips(_for_lpips(prediction), _for_lpips(truth))
        if self.dists is not None:
            name = "dists" if self.dists.is_published else "other_dists"
            scores[name] = self.dists(_as_saved(prediction), _as_saved(truth))
        return scores


def _as_saved(image: Tensor) -> Tensor:
    """Return RGB in 0..1, as an 8-bit file would hold it."""
    return (eight_bit_levels(image).float() / 255).expand(-1, 3, -1, -1)


def _for_lpips(image: Tensor) -> Tensor:
    below, right = (max(0, lpips.SMALLEST_SIDE - length) for length in image.shape[2:])
    return functional.pad(2 * _as_saved(image) - 1, (0, right, 0, below), "replicate")
