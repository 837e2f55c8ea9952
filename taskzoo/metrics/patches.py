"""A distance between two sets of images that needs no network."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torchmetrics import Metric

PATCH = 7
DIRECTIONS = 64
COARSEST = 8
#: Of a large level, about this many patches along each side are taken.
PATCHES_ALONG = 16
BINS = 512
#: Added to a level's spread, which is 0 for plain images. It is about one grey level.
LEAST_SPREAD = 0.01


class PatchDistance(Metric):
    """The sliced Wasserstein distance between patches of Laplacian pyramids, after Karras et al. (2018).

    Each level's distance is relative to its real patches' spread, and the levels are averaged. Projections are
    counted in histograms, so memory is constant and no batch size or rank changes the result.

    Args:
        side: of the square images, a power of two. `update` takes them as N x 3 x H x W in -1..1.
        names: what the result is called.
    """

    full_state_update = False
    counts: Tensor
    directions: Tensor
    edges: Tensor

    def __init__(self, side: int, names: Sequence[str]) -> None:
        super().__init__()
        self.names = names
        levels = max(1, (side // COARSEST).bit_length())
        self.add_state("counts", torch.zeros(2, levels, DIRECTIONS, BINS, dtype=torch.int64), "sum")
        drawn = torch.randn(DIRECTIONS, 3 * PATCH**2, generator=torch.Generator().manual_seed(0))
        self.register_buffer("directions", functional.normalize(drawn).view(-1, 3, PATCH, PATCH))
        # Fine near 0, where the finest level lies, and as wide as any projection.
        self.register_buffer("edges", 0.02 * torch.linspace(-7.2, 7.2, BINS - 1).sinh())

    def update(self, images: Tensor, real: bool) -> None:
        levels = self.counts[int(real)]
        if not images.isfinite().all():  # they would count as the last bin, and hide a broken network
            levels.fill_(-(2**40))
        first_bins = BINS * torch.arange(DIRECTIONS, device=images.device)[:, None, None]
        for index, counts in enumerate(levels):
            band = images
            if index < len(levels) - 1:
                images = functional.avg_pool2d(images, 2)
                band = band - functional.interpolate(images, scale_factor=2, mode="bilinear")
            side = band.shape[-1]
            stride = (side // PATCHES_ALONG) | 1  # odd, so that patches meet the pixel grid in every phase
            projected = functional.conv2d(band, self.directions, stride=stride, padding=max(0, PATCH - side))
            bins = torch.bucketize(projected.contiguous(), self.edges) + first_bins
            counts += bins.flatten().bincount(minlength=counts.numel()).view_as(counts)

    def compute(self) -> dict[str, Tensor]:
        counts = self.counts.double().where(self.counts >= 0, torch.nan)
        generated, real = (counts.cumsum(-1) / counts.sum(-1, keepdim=True))[..., 1:-1]
        widths = self.edges.diff().double()
        distance = ((generated - real).abs() @ widths).mean(1)
        spread = (torch.minimum(real, 1 - real) @ widths).mean(1)
        return dict.fromkeys(self.names, (distance / (spread + LEAST_SPREAD)).mean())
