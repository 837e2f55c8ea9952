"""Frozen networks in whose features generated images are compared with real ones, or a model is taught."""

import io
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.errors import UserError, import_extra
from taskzoo.io.downloads import fetch_url
from taskzoo.io.files import file_hash
from taskzoo.io.tensor_files import read_weights
from taskzoo.models.transformers_folders import build_network, find_folder, parameters_hash, read_folder

INCEPTION_FILE = "weights-inception-2015-12-05-6726825d.pth"
INCEPTION_URL = f"https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/{INCEPTION_FILE}"
INCEPTION_HASH = "6726825d"
DINOV2 = "facebook/dinov2-small"
DINOV2_HASH = "ae1e99fcefd534ed"  # of its model.safetensors
DINOV2_CLASSES = {"dinov2": "Dinov2Model", "dinov2_with_registers": "Dinov2WithRegistersModel"}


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


class _Dinov2(nn.Module):
    """Takes B x 3 x H x W in 0..255 to the class token and the patches' tokens, for `grid` patches."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, key: str, source: str | Path | None, grid: tuple[int, int]) -> None:
        super().__init__()
        import_extra("transformers", "dinov2", "DINOv2")
        try:
            self.folder = find_folder(key, source or f"hf:{DINOV2}")
            self.network = build_network(key, *read_folder(key, self.folder), DINOV2_CLASSES)
        except UserError as error:
            raise UserError(
                f"{error}\nWithout a connection, name a copy of {DINOV2} with {key}=DIR."
            ) from error
        self.width: int = self.network.config.hidden_size
        self.size = [side * self.network.config.patch_size for side in grid]
        for name, values in (("mean", (0.485, 0.456, 0.406)), ("deviation", (0.229, 0.224, 0.225))):
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)

    def forward(self, levels: Tensor) -> Tensor:
        resized = functional.interpolate(levels, self.size, mode="bicubic", antialias=True).clamp(0, 255)
        tokens: Tensor = self.network((resized - self.mean) / self.deviation).last_hidden_state
        return tokens


class Dinov2Features(ImageFeatures):
    """The class token of DINOv2-small for the whole image at 224 x 224.

    Args:
        root: The folder with its `config.json` and `model.safetensors`. None downloads them.
    """

    width = 384

    def __init__(self, root: str | Path | None = None) -> None:
        super().__init__()
        self.dinov2 = _Dinov2("task.dinov2_root", root, (16, 16))
        file = self.dinov2.folder / "model.safetensors"
        if self.dinov2.width != self.width or not file.is_file():
            raise UserError(
                f"task.dinov2_root: {root} holds another network than {DINOV2}. Name a copy of that."
            )
        self.other_weights = _hash_if_other(file, DINOV2_HASH)

    def extract(self, levels: Tensor) -> Tensor:
        features: Tensor = self.dinov2(levels)[:, 0]
        return features


class Dinov2Patches(nn.Module):
    """Takes B x (1 or 3) x H x W in -1..1 to B x `token_count` x `width`: a token for each patch, row by row.

    Args:
        source: A DINOv2 of any size, as a folder or `hf:owner/name`. None is DINOv2-small.
        grid: The rows and columns of patches, to which images are scaled.
    """

    def __init__(self, source: str | Path | None, grid: tuple[int, int]) -> None:
        super().__init__()
        self.dinov2 = _Dinov2("task.repa_encoder", source, grid)
        self.width = self.dinov2.width
        self.token_count = grid[0] * grid[1]
        self.hash = f"{parameters_hash(self.dinov2)}-{grid[0]}x{grid[1]}"

    def blocks(self) -> list[nn.Module]:
        return list(self.dinov2.network.encoder.layer)

    def forward(self, images: Tensor) -> Tensor:
        tokens: Tensor = self.dinov2(((images + 1) * 127.5).expand(-1, 3, -1, -1))
        return tokens[:, -self.token_count :]  # after the class token and any registers
