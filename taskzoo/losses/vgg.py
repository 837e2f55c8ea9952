"""Losses in the features of ImageNet VGG networks, for images in 0..1."""

from collections.abc import Collection
from pathlib import Path
from typing import ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import VGG16_BN_Weights, VGG19_Weights, WeightsEnum, vgg

from taskzoo.core.weights import load_exactly
from taskzoo.io.downloads import fetch_url
from taskzoo.io.files import file_hash
from taskzoo.io.tensor_files import read_weights

LAYER_WEIGHTS = {22: 5.0, 32: 15.0, 42: 2.0}
STYLE_WEIGHT = 5000.0
VGG19_LAYER_WEIGHTS = {2: 0.1, 7: 0.1, 16: 1.0, 25: 1.0, 34: 1.0}
SMALLEST_SIDE = 16  # four poolings come before the last layer


def _gram(features: Tensor) -> Tensor:
    flat = features.flatten(2).float()
    with torch.autocast(flat.device.type, enabled=False):  # the sums overflow float16
        return flat @ flat.mT / (flat.shape[1] * flat.shape[2])


class VGGTrunk(nn.Module):
    """The first layers of one of torchvision's VGG networks, under their keys there."""

    #: The weights that `pretrained` downloads, what they are for, and the argument that names a copy.
    published: ClassVar[WeightsEnum]
    purpose: ClassVar[str]
    argument: ClassVar[str]
    #: Whether it holds the published weights. Only then does a score take its paper's name.
    is_published = False
    mean: Tensor
    std: Tensor

    def __init__(self, features: nn.Sequential) -> None:
        super().__init__()
        self.features = features
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1), persistent=False)

    @classmethod
    def pretrained(cls, file: str | Path | None) -> Self:
        """Load torchvision's weights, from `file` or else by download."""
        advice = f"Or name a copy with task.{cls.argument}=FILE."
        source = file or fetch_url(cls.published.url, what=cls.purpose, advice=advice)
        trunk = cls()  # type: ignore[call-arg]
        weights = read_weights(source)
        # torchvision's file names end in the start of their SHA-256.
        trunk.is_published = (
            weights.path.is_file() and f"-{file_hash(weights.path)[:8]}." in cls.published.url
        )
        tensors = weights.tensors("state_dict")
        state = {key: value for key, value in tensors.items() if not key.startswith("classifier.")}
        load_exactly(trunk, state, source)
        return trunk

    def normalised(self, image: Tensor) -> Tensor:
        """Grey becomes three channels here."""
        return ((image - self.mean) / self.std).contiguous(memory_format=torch.channels_last)

    def taps(self, image: Tensor, indices: Collection[int]) -> list[Tensor]:
        """Return the outputs of these layers."""
        height, width = image.shape[-2:]
        padding = (0, max(0, SMALLEST_SIDE - width), 0, max(0, SMALLEST_SIDE - height))
        features = self.normalised(functional.pad(image, padding))
        taps = []
        for index, layer in enumerate(self.features):
            features = layer(features)
            if index in indices:
                taps.append(features)
        return taps


class VGGFeatureLoss(VGGTrunk):
    """L1 distances of the features of `vgg16_bn` and of their Gram matrices (after Johnson et al. 2016)."""

    published = VGG16_BN_Weights.IMAGENET1K_V1
    purpose = "VGG-16 for the feature loss"
    argument = "vgg_file"

    def __init__(self) -> None:
        super().__init__(vgg.make_layers(vgg.cfgs["D"], batch_norm=True)[: max(LAYER_WEIGHTS) + 1])

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        with torch.no_grad():
            wanted = self.taps(target, LAYER_WEIGHTS)
        terms = [
            weight * functional.l1_loss(ours, theirs)
            + STYLE_WEIGHT * weight**2 * functional.l1_loss(_gram(ours), _gram(theirs))
            for weight, ours, theirs in zip(
                LAYER_WEIGHTS.values(), self.taps(prediction, LAYER_WEIGHTS), wanted, strict=True
            )
        ]
        return torch.stack(terms).sum()


class VGG19Loss(VGGTrunk):
    """Real-ESRGAN's perceptual loss: L1 distances of five layers of `vgg19`, before their activations."""

    published = VGG19_Weights.IMAGENET1K_V1
    purpose = "VGG-19 for the perceptual loss"
    argument = "vgg19_file"

    def __init__(self) -> None:
        super().__init__(vgg.make_layers(vgg.cfgs["E"])[: max(VGG19_LAYER_WEIGHTS) + 1])
        for index in list(VGG19_LAYER_WEIGHTS)[:-1]:
            self.features[index + 1] = nn.ReLU()  # torchvision's works in place, and would overwrite the tap

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        with torch.no_grad():
            wanted = self.taps(target, VGG19_LAYER_WEIGHTS)
        distances = map(functional.l1_loss, self.taps(prediction, VGG19_LAYER_WEIGHTS), wanted)
        terms = [weight * each for weight, each in zip(VGG19_LAYER_WEIGHTS.values(), distances, strict=True)]
        return torch.stack(terms).sum()
