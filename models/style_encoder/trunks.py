"""Reads the weights that a new encoder's trunk can start from: those learnt on faces, or on ImageNet."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torchvision.models import ResNet34_Weights

from taskzoo.core.weights import load_exactly
from taskzoo.errors import UserError
from taskzoo.io.downloads import fetch_url
from taskzoo.io.tensor_files import read_weights
from taskzoo.models.arcface import ARCFACE_SOURCE

WAY_OUT = "or do without: task.trunk_start=random"


def _load_arcface(layers: nn.Module, file: str | Path | None) -> None:
    if not file:
        raise UserError(
            f"task.trunk_start=arcface needs {ARCFACE_SOURCE}. Name it with task.arcface_file=FILE, {WAY_OUT}."
        )
    _load_without_head(layers, file, "output_layer.")


def _load_imagenet(layers: nn.Module, file: str | Path | None) -> None:
    file = file or fetch_url(
        ResNet34_Weights.IMAGENET1K_V1.url,
        what="ResNet-34",
        advice=f"Or name a copy with task.imagenet_file=FILE, {WAY_OUT}.",
    )
    _load_without_head(layers, file, "fc.")


def _load_without_head(layers: nn.Module, file: str | Path, head: str) -> None:
    tensors = read_weights(file).tensors("state_dict")
    state = {key: value for key, value in tensors.items() if not key.startswith(head)}
    name, stem = next(layers.named_parameters())
    if name in state and state[name].shape == stem[:, :3].shape:
        # ReStyle also reads its own reconstruction, for which the file has no weights.
        state[name] = torch.cat([state[name].to(stem), stem.detach()[:, 3:]], 1)
    load_exactly(layers, state, file)


class TrunkStart(NamedTuple):
    trunk: str  # the `model.trunk` that the weights fit
    model_option: str  # the option of the `model` config group that has that trunk
    load: Callable[[nn.Module, str | Path | None], None]


TRUNK_STARTS = {
    "arcface": TrunkStart("ir_se", "style_encoder_irse50", _load_arcface),
    "imagenet": TrunkStart("resnet", "style_encoder_resnet34", _load_imagenet),
}
