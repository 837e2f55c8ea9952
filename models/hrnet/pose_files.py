"""Reads the official HRNet pose files (Sun et al., 2019), whose network is timm's HRNet under one convolution."""

import logging
import re

import torch

from taskzoo.core.published import Imported, TypedArgs
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.models.adapters.vitpose import IMAGENET_MEAN, IMAGENET_STD, PUBLISHED_SIZE

log = logging.getLogger(__name__)

#: What mmpose puts before the authors' names.
PREFIX = re.compile(r"^(backbone|head|keypoint_head)\.")


def recognise(file: WeightsFile, args: TypedArgs) -> Imported | None:
    """Translate `file` if it holds such a network."""
    state = {
        PREFIX.sub("", key): value for key, value in file.tensors("state_dict", "best_state_dict").items()
    }
    if not {"final_layer.weight", "stage4.2.fuse_layers.0.1.0.weight"} <= state.keys():
        return None
    ours = {
        key.replace("final_layer.", "head.output.")
        if key.startswith("final_layer.")
        else f"backbone.{key}": value
        for key, value in state.items()
    }
    ours["mean"] = torch.tensor(IMAGENET_MEAN).view(1, 3, 1, 1)
    ours["std"] = torch.tensor(IMAGENET_STD).view(1, 3, 1, 1)
    keypoint_count, width = state["final_layer.weight"].shape[:2]
    model_args = {
        "keypoint_count": keypoint_count,
        "backbone": f"hrnet_w{width}",
        "pretrained": False,
        "head": "linear",
        "data_crop_size": _crop_size(file.path.name),
    }
    return Imported("timm", model_args, ours)


def _crop_size(name: str) -> list[int]:
    """No tensor shows the size that the network was trained at, but the published names do."""
    if match := re.search(r"(?<!\d)(256|384)x(192|256|288|384)(?!\d)", name):
        return [int(match[1]), int(match[2])]
    log.info("%s does not name its input size, so data.crop_size is 256 x 192 unless you give one.", name)
    return list(PUBLISHED_SIZE)
