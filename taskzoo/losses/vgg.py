"""A feature and style loss on ImageNet VGG-16 with BatchNorm (after Johnson et al. 2016)."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import VGG16_BN_Weights, vgg

from taskzoo.core.weights import load_exactly
from taskzoo.io.downloads import fetch_url
from taskzoo.io.tensor_files import read_weights

LAYER_WEIGHTS = {22: 5.0, 32: 15.0, 42: 2.0}
STYLE_WEIGHT = 5000.0
SMALLEST_SIDE = 16  # four poolings come before the last layer


def _gram(features: Tensor) -> Tensor:
    flat = features.flatten(2).float()
    with torch.autocast(flat.device.type, enabled=False):  # the sums overflow float16
        return flat @ flat.mT / (flat.shape[1] * flat.shape[2])


class VGGFeatureLoss(nn.Module):
    """L1 distances of features and of their Gram matrices, for images in 0..1."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.features = vgg.make_layers(vgg.cfgs["D"], batch_norm=True)[: max(LAYER_WEIGHTS) + 1]
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1), persistent=False)

    @classmethod
    def pretrained(cls, file: str | Path | None) -> "VGGFeatureLoss":
        """Load torchvision's `vgg16_bn` weights, from `file` or else by download."""
        source = file or fetch_url(
            VGG16_BN_Weights.IMAGENET1K_V1.url,
            what="VGG-16 for the feature loss",
            advice="Name a copy with task.vgg_file=FILE, or turn the loss off with task.losses.vgg=0.",
        )
        loss = cls()
        tensors = read_weights(source).tensors("state_dict")
        state = {key: value for key, value in tensors.items() if not key.startswith("classifier.")}
        load_exactly(loss, state, source)
        return loss

    def _taps(self, image: Tensor) -> list[Tensor]:
        height, width = image.shape[-2:]
        padding = (0, max(0, SMALLEST_SIDE - width), 0, max(0, SMALLEST_SIDE - height))
        features = (functional.pad(image, padding) - self.mean) / self.std
        features = features.contiguous(memory_format=torch.channels_last)
        taps = []
        for index, layer in enumerate(self.features):
            features = layer(features)
            if index in LAYER_WEIGHTS:
                taps.append(features)
        return taps

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        with torch.no_grad():
            wanted = self._taps(target)
        terms = [
            weight * functional.l1_loss(ours, theirs)
            + STYLE_WEIGHT * weight**2 * functional.l1_loss(_gram(ours), _gram(theirs))
            for weight, ours, theirs in zip(
                LAYER_WEIGHTS.values(), self._taps(prediction), wanted, strict=True
            )
        ]
        return torch.stack(terms).sum()
