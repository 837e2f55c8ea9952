"""The terms that compare two images, by name: on their pixels, or in the features of a frozen network."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from taskzoo.core.paths import existing
from taskzoo.errors import UserError
from taskzoo.losses import lpips, pixels
from taskzoo.losses.dists import DISTS
from taskzoo.losses.identity import IdentityDistance, MoCoDistance
from taskzoo.losses.vgg import VGG19Loss, VGGFeatureLoss

#: Each takes a prediction and a target.
PIXEL_LOSSES: dict[str, Callable[..., Tensor]] = {
    "l1": functional.l1_loss,
    "charbonnier": pixels.charbonnier,
    "mse": functional.mse_loss,
    "ms_ssim": pixels.ms_ssim,
    "colour": pixels.colour,
    "fft": pixels.fft,
    "ldl": pixels.ldl,
}


def check_channels(terms: Iterable[str], channels: int) -> None:
    """Refuse a term of `task.losses` that cannot compare images of so many channels."""
    for name in terms:
        if (name == "colour" and channels != 3) or (name in PERCEPTUAL and channels not in (1, 3)):
            needed = "RGB" if name == "colour" else "RGB or grey"
            raise UserError(f"task.losses.{name} needs {needed}, but task.channels={channels}. Set it to 0.")


def _signed(image: Tensor) -> Tensor:
    return 2 * image - 1


class Perceptual(NamedTuple):
    """A distance that needs a frozen network."""

    load: Callable[..., nn.Module]
    files: tuple[str, ...]  # the task's arguments that `load` takes
    to_input: Callable[[Tensor], Tensor] = lambda image: image  # from an image in 0..1


PERCEPTUAL = {
    "vgg": Perceptual(VGGFeatureLoss.pretrained, ("vgg_file",)),
    "vgg19": Perceptual(VGG19Loss.pretrained, ("vgg19_file",)),
    "dists": Perceptual(DISTS.pretrained, ("vgg16_file",), lambda image: image.expand(-1, 3, -1, -1)),
    "lpips": Perceptual(lpips.LPIPS.pretrained, ("alexnet_file", "lpips_file"), lpips.as_input),
    "id": Perceptual(IdentityDistance.pretrained, ("arcface_file",), _signed),
    "moco": Perceptual(MoCoDistance.pretrained, ("moco_file",), _signed),
}


class PerceptualNetworks:
    """The networks that a task has loaded, for its losses and its scores. `files` are its arguments by name."""

    def __init__(self, files: Mapping[str, str | Path | None]) -> None:
        self.files = files
        self.loaded: dict[str, nn.Module] = {}

    def load(self, name: str, way_out: str) -> nn.Module:
        """Load one of `PERCEPTUAL`. If that fails, `way_out` tells the user how to do without it."""
        load, keys, _ = PERCEPTUAL[name]
        try:
            self.loaded[name] = load(*(existing(key, self.files.get(key)) for key in keys))
        except UserError as error:
            raise UserError(f"{error} To do without it, {way_out}.") from error
        return self.loaded[name]

    def distance(self, name: str, prediction: Tensor, target: Tensor) -> Tensor:
        """Compare images in 0..1 with a loaded network."""
        to_input = PERCEPTUAL[name].to_input
        distance: Tensor = self.loaded[name](to_input(prediction), to_input(target))
        return distance
