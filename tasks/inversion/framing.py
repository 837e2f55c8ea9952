"""Notices photos that are not framed as the generator's images are, which no encoder can make up for.

A generator that was trained on aligned images puts its edges in the same places every time. Photos are compared
with that layout by their own edges, so that other colours, lighting or a painter's style do not count.
"""

import logging
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from taskzoo.core.data import AnyData
from taskzoo.datamodules.inversion import car_rows
from taskzoo.models.stylegan2 import StyleGAN2

log = logging.getLogger(__name__)

PHOTOS = 64
DRAWS = 16  # few, as a CPU takes about a second for each at 1024 px
FEWEST_PHOTOS = 4
SIDE = 32
#: Below this agreement among its own images, a generator has no framing to speak of. Aligned faces have 0.25.
LEAST_OWN_AGREEMENT = 0.15
#: Photos get a warning if their agreement is below this share of the generator's by this many standard errors.
SHARE = 0.5
STANDARD_ERRORS = 2


class Agreement(NamedTuple):
    """Mean correlations with the layout of the generator's edges."""

    own: float
    photos: float
    error: float  # the standard error of the latter

    @property
    def is_plainly_unlike(self) -> bool:
        return (
            self.own >= LEAST_OWN_AGREEMENT and self.photos + STANDARD_ERRORS * self.error < SHARE * self.own
        )


def edge_layout(images: Tensor) -> Tensor:
    """Return where each image has its edges, as a centred unit vector."""
    small = functional.interpolate(images, (SIDE, SIDE), mode="bilinear", antialias=True)
    # Without the border, whose one-sided differences are larger and would give every image a frame.
    strength = torch.stack(torch.gradient(small, dim=(2, 3)))[..., 1:-1, 1:-1].square().sum((0, 2)).sqrt()
    layout = functional.avg_pool2d(strength, 2).flatten(1)
    return functional.normalize(layout - layout.mean(1, keepdim=True))


def agreement(drawn: Tensor, photos: Tensor) -> Agreement:
    """Compare two sets of layouts. A drawn one is left out of the mean that it is compared with."""
    total = drawn.sum(0)
    own = (drawn * functional.normalize(total - drawn)).sum(1)
    scores = photos @ functional.normalize(total, dim=0)
    return Agreement(float(own.mean()), float(scores.mean()), float(scores.std() / len(scores) ** 0.5))


@torch.no_grad()
def warn_of_framing(generator: StyleGAN2, data: AnyData, car_crop: bool) -> None:
    """Warn if the training photos are plainly framed otherwise than the generator's images."""
    photos = [edge_layout(batch.image) for batch in data.plain_training_batches(PHOTOS)]
    if sum(map(len, photos)) < FEWEST_PHOTOS:
        return
    rows = car_rows(generator.size) if car_crop else slice(None)
    images = (generator(generator.draw_codes(seed)) for seed in torch.arange(DRAWS)[:, None])
    found = agreement(
        torch.cat([edge_layout(each[:, :, rows].clamp(-1, 1)) for each in images]), torch.cat(photos)
    )
    if found.is_plainly_unlike:
        log.warning(
            "The photos in %s are framed unlike the generator's images: their edges agree with its layout by %.2f, "
            "and its own by %.2f. Reconstructions will be poor. Crop and align the photos as the generator's "
            "training images were, such as with FFHQ's alignment for faces.",
            data.root,
            found.photos,
            found.own,
        )
