"""Whether two images show the same thing: by ArcFace for faces, and by MoCo for other domains."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torchvision.models import resnet50

from taskzoo.core.weights import load_exactly
from taskzoo.errors import UserError
from taskzoo.io.downloads import fetch_url
from taskzoo.io.tensor_files import read_weights
from taskzoo.losses.feature_distance import FeatureDistance
from taskzoo.models.arcface import ARCFACE_SOURCE, FACE_SIZE, ArcFace
from taskzoo.models.deterministic import adaptive_average

ALIGNED_SIZE = 256  # the side at which the face's box is given
MOCO_SIZE = 224
MOCO_URL = "https://dl.fbaipublicfiles.com/moco/moco_checkpoints/moco_v2_800ep/moco_v2_800ep_pretrain.pth.tar"


class IdentityDistance(FeatureDistance):
    """1 minus the cosine of ArcFace embeddings, for square images aligned as FFHQ's are."""

    def __init__(self, network: ArcFace) -> None:
        super().__init__()
        self.network = network

    @classmethod
    def pretrained(cls, file: str | Path | None) -> "IdentityDistance":
        """Load `model_ir_se50.pth`."""
        if not file:
            raise UserError(
                f"task.losses.id needs ArcFace. Download {ARCFACE_SOURCE}, and name it with task.arcface_file=FILE."
            )
        network = ArcFace()
        load_exactly(network, read_weights(file).tensors("state_dict"), file)
        network.fold_batch_norms()
        return cls(network).to(memory_format=torch.channels_last)

    def extract(self, image: Tensor) -> list[Tensor]:
        if image.shape[-1] != ALIGNED_SIZE:
            image = adaptive_average(image, ALIGNED_SIZE)
        return [self.network(adaptive_average(image[:, :, 35:223, 32:220], FACE_SIZE))]


class MoCoDistance(FeatureDistance):
    """1 minus the cosine of a self-supervised ResNet-50's pooled features."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    @classmethod
    def pretrained(cls, file: str | Path | None = None) -> "MoCoDistance":
        """Load a MoCo checkpoint's query encoder, from `file` or else by downloading MoCo v2."""
        file = file or fetch_url(MOCO_URL, what="MoCo v2", advice="Or name a copy with task.moco_file=FILE.")
        tensors = read_weights(file).tensors("state_dict")
        query = {
            key.removeprefix("encoder_q."): tensors[key] for key in tensors if key.startswith("encoder_q.")
        }
        network = resnet50().eval()
        network.fc = nn.Identity()
        state = {key: value for key, value in (query or tensors).items() if not key.startswith("fc.")}
        load_exactly(network, state, file)
        for parent in list(network.modules()):
            # torchvision registers each BatchNorm straight after the convolution that feeds it.
            children = list(parent.named_children())
            for (name, layer), (next_name, norm) in zip(children, children[1:], strict=False):
                if isinstance(norm, nn.BatchNorm2d) and isinstance(layer, nn.Conv2d):
                    setattr(parent, name, fuse_conv_bn_eval(layer, norm))
                    setattr(parent, next_name, nn.Identity())
        return cls(network).to(memory_format=torch.channels_last)

    def extract(self, image: Tensor) -> list[Tensor]:
        return [functional.normalize(self.network(functional.interpolate(image, MOCO_SIZE)).float())]
