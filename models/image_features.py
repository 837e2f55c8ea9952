"""Frozen networks in whose features generated images are compared with real ones."""

import io
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.errors import UserError, import_extra
from taskzoo.io.downloads import fetch_hub, fetch_url
from taskzoo.io.files import file_hash
from taskzoo.io.tensor_files import read_weights

INCEPTION_FILE = "weights-inception-2015-12-05-6726825d.pth"
INCEPTION_URL = f"https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/{INCEPTION_FILE}"
INCEPTION_HASH = "6726825d"
DINOV2 = "facebook/dinov2-small"
DINOV2_HASH = "ae1e99fcefd534ed"  # of its model.safetensors


class ImageFeatures(nn.Module):
    """Takes B x (1 or 3) x H x W in -1..1, rounded as an 8-bit file would be, to B x `width`."""

    width: int
    #: The start of the hash of a file of weights that is not the published one. Empty for that one.
    other_weights = ""

    def forward(self, images: Tensor) -> Tensor:
        return self.extract(((images + 1) * 127.5).round().clamp(0, 255).expand(-1, 3, -1, -1))

    def extract(self, levels: Tensor) -> Tensor:
        raise NotImplementedError


def _hash_if_other(file: Path, published: str) -> str:
    return "" if (found := file_hash(file)).startswith(published) else found[:12]


class InceptionFeatures(ImageFeatures):
    """The pooled features of TensorFlow's Inception of 2015-12-05, with TensorFlow's way of resizing.

    Args:
        file: The weights, as torch-fidelity publishes them. None downloads them.
    """

    width = 2048

    def __init__(self, file: str | Path | None = None) -> None:
        super().__init__()
        port = import_extra("torch_fidelity.feature_extractor_inceptionv3", "fid", "FID or KID")
        advice = f"Download {INCEPTION_URL} on another machine, and name it with task.inception_file=FILE."
        file = file or fetch_url(INCEPTION_URL, what="the Inception weights for FID and KID", advice=advice)
        # torch-fidelity unpickles whatever it is given, so it gets only tensors that were read safely.
        tensors = io.BytesIO()
        torch.save(read_weights(file).tensors(), tensors)
        tensors.seek(0)
        try:
            self.network = port.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], tensors)
        except RuntimeError as error:
            raise UserError(
                f"task.inception_file: {file} is not the Inception that defines FID (torchvision's and "
                f"timm's give other numbers). {advice}"
            ) from error
        self.other_weights = _hash_if_other(Path(file).expanduser(), INCEPTION_HASH)

    def extract(self, levels: Tensor) -> Tensor:
        features: Tensor = self.network(levels.to(torch.uint8))[0]
        return features


class Dinov2Features(ImageFeatures):
    """The class token of DINOv2-small for the whole image at 224 x 224.

    Args:
        root: The folder with its `config.json` and `model.safetensors`. None downloads them.
    """

    width = 384
    mean: Tensor
    deviation: Tensor

    def __init__(self, root: str | Path | None = None) -> None:
        super().__init__()
        transformers = import_extra("transformers", "dinov2", "fd_dinov2")
        advice = f"Download {DINOV2} on another machine, and name its folder with task.dinov2_root=DIR."
        try:
            folder = Path(root or fetch_hub(DINOV2, ["config.json", "model.safetensors"])).expanduser()
        except UserError as error:
            raise UserError(f"{error}\n{advice}") from error
        if not all((folder / name).is_file() for name in ("config.json", "model.safetensors")):
            raise UserError(f"task.dinov2_root: {folder} lacks config.json or model.safetensors. {advice}")
        try:
            self.network, report = transformers.Dinov2Model.from_pretrained(
                folder, use_safetensors=True, output_loading_info=True
            )
        except Exception as error:  # transformers and safetensors raise many kinds
            raise UserError(f"task.dinov2_root: {folder} cannot be read ({error}). {advice}") from error
        if report["missing_keys"] or self.network.config.hidden_size != self.width:
            raise UserError(f"task.dinov2_root: {folder} holds another network than {DINOV2}. {advice}")
        self.other_weights = _hash_if_other(folder / "model.safetensors", DINOV2_HASH)
        for name, values in (("mean", (0.485, 0.456, 0.406)), ("deviation", (0.229, 0.224, 0.225))):
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)

    def extract(self, levels: Tensor) -> Tensor:
        resized = functional.interpolate(levels, (224, 224), mode="bicubic", antialias=True).clamp(0, 255)
        features: Tensor = self.network((resized - self.mean) / self.deviation).pooler_output
        return features
