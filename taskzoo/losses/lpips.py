"""LPIPS version 0.1 on AlexNet (Zhang et al., 2018)."""

from importlib.resources import files
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import AlexNet, AlexNet_Weights

from taskzoo.core.weights import load_exactly
from taskzoo.io.downloads import fetch_url
from taskzoo.io.files import file_hash
from taskzoo.io.tensor_files import read_weights
from taskzoo.losses.feature_distance import FeatureDistance

WIDTHS = (64, 192, 384, 256, 256)
SMALLEST_SIDE = 31
#: torchmetrics ships the authors' learned heads, byte for byte.
HEADS = "functional/image/lpips_models/alex.pth"
#: How the hashes of torchvision's AlexNet begin, in its present and its first file format.
ALEXNET_HASHES = ("7be5be79", "4df8aa71")


def as_input(image: Tensor) -> Tensor:
    """Bring an image in 0..1 to -1..1, and pad it to the smallest size that AlexNet takes."""
    below, right = (max(0, SMALLEST_SIDE - length) for length in image.shape[2:])
    return functional.pad(2 * image - 1, (0, right, 0, below), "replicate")


class LPIPS(FeatureDistance):
    """The learned perceptual distance. Its weights are empty until loaded, so build it with `pretrained`."""

    shift: Tensor
    scale: Tensor
    #: What to call its scores. Only the published weights give LPIPS.
    score_name = "other_lpips"

    def __init__(self) -> None:
        super().__init__()
        with torch.device("meta"):  # the classifier would take 230 MB
            features = AlexNet().features[:-1]
        self.features: nn.Sequential = features.to_empty(device="cpu")
        self.heads = nn.ParameterDict(
            {f"lin{index}": torch.empty(1, width, 1, 1) for index, width in enumerate(WIDTHS)}
        )
        self.register_buffer("shift", torch.tensor([-0.030, -0.088, -0.188]).view(3, 1, 1), persistent=False)
        self.register_buffer("scale", torch.tensor([0.458, 0.448, 0.450]).view(3, 1, 1), persistent=False)

    @classmethod
    def pretrained(
        cls, alexnet_file: str | Path | None = None, heads_file: str | Path | None = None
    ) -> "LPIPS":
        """Load torchvision's AlexNet and the learned heads, each from its file or else its usual source."""
        alexnet_file = alexnet_file or fetch_url(
            AlexNet_Weights.IMAGENET1K_V1.url,
            what="AlexNet for LPIPS",
            advice="Or name a copy with task.alexnet_file=FILE.",
        )
        published_heads = str(files("torchmetrics") / HEADS)
        heads_file = heads_file or published_heads
        loss = cls()
        backbone = read_weights(alexnet_file).tensors("state_dict")
        state = {key.removeprefix("features."): backbone[key] for key in backbone if "classifier." not in key}
        load_exactly(loss.features, state, alexnet_file)
        heads = read_weights(heads_file).tensors()
        load_exactly(
            loss.heads, {key.removesuffix(".model.1.weight"): heads[key] for key in heads}, heads_file
        )
        alexnet_hash, *heads_hashes = (
            file_hash(Path(each).expanduser()) for each in (alexnet_file, heads_file, published_heads)
        )
        if alexnet_hash.startswith(ALEXNET_HASHES) and len(set(heads_hashes)) == 1:
            loss.score_name = "lpips"
        return loss.to(memory_format=torch.channels_last)

    def extract(self, image: Tensor) -> list[Tensor]:
        features = (image - self.shift) / self.scale
        taps = []
        for layer in self.features:
            features = layer(features)
            if isinstance(layer, nn.ReLU):
                # The norm's gradient is zero at a pixel with no activation, where a square root's is NaN.
                norm = torch.linalg.vector_norm(features, dim=1, keepdim=True, dtype=torch.float32)
                taps.append(features / (norm + 1e-10))
        return taps

    def compare(self, features: list[Tensor], wanted: list[Tensor]) -> Tensor:
        layers = [
            ((ours - theirs).square().mean((2, 3)) * head.flatten()).sum(1)
            for ours, theirs, head in zip(features, wanted, self.heads.values(), strict=True)
        ]
        return torch.stack(layers).sum(0)
