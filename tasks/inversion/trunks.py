"""Starts a new encoder's trunk from a network that was trained on faces or on ImageNet."""

from pathlib import Path

from torch import nn
from torchvision.models import ResNet34_Weights

from taskzoo.core.weights import load_exactly
from taskzoo.io.downloads import fetch_url
from taskzoo.io.tensor_files import read_weights
from taskzoo.models.style_encoder import StyleEncoder

#: For each source: the trunk that it fits, and the `model` option that has it.
TRUNK_STARTS = {
    "arcface": ("ir_se", "style_encoder_irse50"),
    "imagenet": ("resnet", "style_encoder_resnet34"),
}


def start_from_arcface(encoder: StyleEncoder, file: str | Path) -> None:
    tensors = read_weights(file).tensors("state_dict")
    trunk = nn.ModuleDict({"input_layer": encoder.input_layer, "body": encoder.body})
    load_exactly(trunk, {key: tensors[key] for key in tensors if not key.startswith("output_layer.")}, file)


def start_from_imagenet(encoder: StyleEncoder, file: str | Path | None) -> None:
    file = file or fetch_url(
        ResNet34_Weights.IMAGENET1K_V1.url,
        what="ResNet-34",
        advice="Or name a copy with task.imagenet_file=FILE, or do without: task.trunk_start=random.",
    )
    tensors = read_weights(file).tensors("state_dict")
    trunk = nn.ModuleDict({"conv1": encoder.conv1, "bn1": encoder.bn1})
    for stage, (start, end) in enumerate(zip([0, *encoder.stage_ends], encoder.stage_ends, strict=False), 1):
        trunk[f"layer{stage}"] = nn.Sequential(*encoder.body[start:end])
    load_exactly(trunk, {key: tensors[key] for key in tensors if not key.startswith("fc.")}, file)
