"""DISTS: the similarity of structure and texture in the features of VGG-16 (Ding et al. 2020)."""

from importlib.resources import files

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import VGG16_Weights, vgg

from taskzoo.io.tensor_files import read_weights
from taskzoo.losses.vgg import VGGTrunk

#: The last activation of each stage.
TAPS = (3, 8, 15, 22, 29)
#: torchmetrics ships the authors' learned weights. Its own network can only download VGG-16, and reads no file.
HEADS = "functional/image/dists_models/weights.pt"
EPSILON = 1e-6


class L2Pool(nn.Module):
    """Halves the sides by a weighted root mean square, which aliases less than a maximum."""

    window: Tensor

    def __init__(self) -> None:
        super().__init__()
        taps = torch.tensor([0.25, 0.5, 0.25])
        self.register_buffer("window", torch.outer(taps, taps), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        channels = features.shape[1]
        window = self.window.expand(channels, 1, 3, 3)
        return (
            functional.conv2d(features.square(), window, stride=2, padding=1, groups=channels) + 1e-12
        ).sqrt()


class DISTS(VGGTrunk):
    """Gives one distance for each pair of RGB images in 0..1. Build it with `pretrained`."""

    published = VGG16_Weights.IMAGENET1K_V1
    purpose = "VGG-16 for DISTS"
    argument = "vgg16_file"
    alpha: Tensor
    beta: Tensor

    def __init__(self) -> None:
        layers = vgg.make_layers(vgg.cfgs["D"])[: TAPS[-1] + 1]
        super().__init__(
            nn.Sequential(*(L2Pool() if isinstance(each, nn.MaxPool2d) else each for each in layers))
        )
        heads = read_weights(str(files("torchmetrics") / HEADS)).tensors()
        total = heads["alpha"].sum() + heads["beta"].sum()
        for name in ("alpha", "beta"):
            self.register_buffer(name, heads[name].flatten() / total, persistent=False)

    @property
    def score_name(self) -> str:
        return "dists" if self.is_published else "other_dists"

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        # Stage by stage, so that only one map of each image is held at a time.
        stages = [_similarities(first, second)]
        first = self.normalised(first)
        second = self.normalised(second)
        for index, layer in enumerate(self.features):
            first = layer(first)
            second = layer(second)
            if index in TAPS:
                stages.append(_similarities(first, second))
        texture, structure = torch.cat(stages, 2)
        similarity: Tensor = (texture * self.alpha + structure * self.beta).sum(1)
        return 1 - similarity


def _similarities(first: Tensor, second: Tensor) -> Tensor:
    """Return 2 x N x C: how alike each channel's means are, and how alike its variations."""
    axes = (2, 3)
    variance1, mean1 = torch.var_mean(first, axes, correction=0)
    variance2, mean2 = torch.var_mean(second, axes, correction=0)
    covariance = (first * second).mean(axes) - mean1 * mean2
    texture = (2 * mean1 * mean2 + EPSILON) / (mean1.square() + mean2.square() + EPSILON)
    return torch.stack([texture, (2 * covariance + EPSILON) / (variance1 + variance2 + EPSILON)])
