"""Codes without an encoder, from the thumbnails of images that the generator has drawn."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from taskzoo.models.stylegan2 import StyleGAN2

SIDE = 16
MOST_DRAWS = 512
#: A CPU takes about a second for each image of 1024 px, so it draws only this many pixels, in at least 16 images.
PIXELS_AT_ONCE = 2**22
FEWEST_DRAWS = 16
#: The ridge penalty, relative to the thumbnails' mean squared distance from their mean.
RIDGE = 1.0


class CheapEncoders:
    """`render` draws codes as the task compares them."""

    @torch.no_grad()
    def __init__(self, generator: StyleGAN2, render: Callable[[Tensor], Tensor]) -> None:
        device = generator.latent_avg.device
        at_once = max(1, PIXELS_AT_ONCE // generator.size**2)
        count = min(max(at_once, FEWEST_DRAWS), MOST_DRAWS) if device.type == "cpu" else MOST_DRAWS
        self.codes = generator.draw_codes(torch.arange(count, device=device))
        drawn = torch.cat([_thumbnails(render(part)) for part in self.codes.split(max(1, at_once // 4))])
        self.centre = drawn.mean(0)
        self.thumbnails = drawn - self.centre
        gram = (self.thumbnails @ self.thumbnails.T).double()
        gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-6)
        styles = self.codes[:, 0]
        self.mean_style = styles.mean(0)
        self.weights = (
            self.thumbnails.T @ torch.linalg.solve(gram, (styles - self.mean_style).double()).float()
        )

    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        """Return each baseline's codes, by its name."""
        wanted = _thumbnails(images) - self.centre
        return {
            "nearest sample": self.codes[torch.cdist(wanted, self.thumbnails).argmin(1)],
            "linear encoder": (self.mean_style + wanted @ self.weights)[:, None].expand(
                -1, self.codes.shape[1], -1
            ),
        }


def _thumbnails(images: Tensor) -> Tensor:
    return functional.adaptive_avg_pool2d(images.clamp(-1, 1).float(), SIDE).flatten(1)
