"""ViTPose, as transformers builds it, and its published files."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from taskzoo.core.arguments import RemembersArguments
from taskzoo.core.bounds import BelowOne, Depth, DepthOrZero, Epsilon, Width, bounded
from taskzoo.core.published import Imported, TypedArgs
from taskzoo.errors import UserError, import_extra, parse_size
from taskzoo.io.tensor_files import WeightsFile, read_weights
from taskzoo.io.text import read_json
from taskzoo.models.keypoint_rows import move_rows

PATCH = 16
PUBLISHED_SIZE = (256, 192)
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
#: What the published configs call COCO's keypoints, or transformers any that have no names.
PLACEHOLDER_NAME = re.compile(r"LABEL_\d+|Nose|[LR]_(Eye|Ear|Shoulder|Elbow|Wrist|Hip|Knee|Ankle)")


@dataclass(frozen=True)
class _DropPath:
    """A forward hook that drops a residual branch for some samples, which transformers' ViTPose cannot."""

    rate: float

    def __call__(self, branch: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        if not branch.training:
            return output
        return output * nn.functional.dropout(output.new_ones(len(output), 1, 1), self.rate)


class ViTPose(nn.Module, RemembersArguments):
    """Maps pixel / 255 - 0.5, at one size only, to one heatmap per keypoint. The defaults are ViTPose-B's.

    Args:
        keypoint_count: The number of heatmaps. The data sets it.
        in_channels: 3, or 9 with `task.neighbour_offset`. The data sets it.
        width: The channels of each token.
        depth: The number of transformer blocks.
        heads: The number of attention heads. It must divide `width`.
        mlp_ratio: How many times wider than `width` each block's MLP is.
        simple_decoder: Whether the head is one convolution after interpolation, and not two transposed ones.
        experts: Above 1 it is ViTPose+, whose blocks have this many experts, one for each data set.
        expert_width: How many of a block's channels the experts make.
        expert: The expert to use. 0 is COCO's in the published files.
        drop_path: The stochastic depth of the last block. Raise it against overfitting.
        norm_eps: The epsilon of the layer norms.
        data_crop_size: Follows `data.crop_size`, the only size that the network takes.
    """

    heatmap_strides = (4,)
    has_linear_output = True
    mean: Tensor
    std: Tensor

    @bounded("model")
    def __init__(
        self,
        keypoint_count: Width,
        in_channels: Width = 3,
        width: Width = 768,
        depth: Depth = 12,
        heads: Depth = 12,
        mlp_ratio: Annotated[int, Field(ge=1, le=16)] = 4,
        simple_decoder: bool = False,
        experts: Depth = 1,
        expert_width: Width = 192,
        expert: DepthOrZero = 0,
        drop_path: BelowOne = 0.0,
        norm_eps: Epsilon = 1e-12,
        data_crop_size: int | Sequence[int] | Literal["auto"] = "auto",
    ) -> None:
        super().__init__()
        transformers = import_extra("transformers", "transformers", "model=vitpose")
        if width % heads or in_channels % 3:
            raise UserError("model.width must be a multiple of model.heads, and model.in_channels of 3.")
        if expert >= experts or (experts > 1 and expert_width >= width):
            raise UserError(
                "model.expert must be below model.experts, and model.expert_width below model.width."
            )
        size = PUBLISHED_SIZE if data_crop_size == "auto" else data_crop_size
        self.fixed_input_size = parse_size("data.crop_size", size, PATCH, PATCH)
        self.keypoint_count = keypoint_count
        self.in_channels = in_channels
        self.experts = experts
        self.expert = expert
        backbone = transformers.VitPoseBackboneConfig(
            image_size=list(self.fixed_input_size),
            num_channels=in_channels,
            hidden_size=width,
            num_hidden_layers=depth,
            num_attention_heads=heads,
            mlp_ratio=mlp_ratio,
            num_experts=experts,
            part_features=expert_width,
            layer_norm_eps=float(norm_eps),
            out_indices=[depth],
        )
        config = transformers.VitPoseConfig(
            backbone_config=backbone, use_simple_decoder=simple_decoder, num_labels=keypoint_count
        )
        network = transformers.VitPoseForPoseEstimation(config)
        # Holding the two parts directly gives the tensors the names that they have in the published files.
        self.backbone: Any = network.backbone
        self.head = network.head
        for number, layer in enumerate(self.backbone.encoder.layer):
            if rate := drop_path * number / max(1, depth - 1):
                layer.attention.output.register_forward_hook(_DropPath(rate))
                layer.mlp.register_forward_hook(_DropPath(rate))
        for name, values in (("mean", IMAGENET_MEAN), ("std", IMAGENET_STD)):
            self.register_buffer(name, torch.tensor(values * (in_channels // 3)).view(1, -1, 1, 1), False)

    def idle_arguments(self) -> dict[str, str]:
        cause = "There is only one expert. Raise model.experts, or leave it out."
        return {"expert_width": cause} if self.experts == 1 else {}

    def blocks(self) -> list[nn.Module]:
        return list(self.backbone.encoder.layer)

    def cell_grid(self, side: int, cells: int) -> tuple[float, float]:
        """The first and the last cell lie on the centres of the first and the last pixel, as in UDP."""
        return 0.5, (side - 1) / (cells - 1)

    def adapt_keypoints(
        self, state: Mapping[str, Tensor], old: Sequence[str], new: Sequence[str]
    ) -> dict[str, Tensor]:
        """Fit `state`, which learnt the keypoints `old`, to this network, whose keypoints are `new`."""
        return move_rows(state, old, self.state_dict(), new, ("head.conv.weight", "head.conv.bias"))

    def forward(self, image: Tensor) -> Tensor:
        expert = torch.full((image.shape[0],), self.expert, device=image.device)
        tokens = self.backbone.embeddings((image + 0.5 - self.mean) / self.std)
        for layer in self.backbone.encoder.layer:
            tokens = layer(tokens, expert)
        patches = [side // PATCH for side in self.fixed_input_size]
        heatmaps: Tensor = self.head(self.backbone.layernorm(tokens).mT.unflatten(2, patches))
        return heatmaps


def recognise(file: WeightsFile, args: TypedArgs) -> Imported | None:
    """Translate a folder that transformers has saved a ViTPose in, or the weights file inside it."""
    is_folder = file.path.is_dir()
    if not (is_folder or "backbone.embeddings.patch_embeddings.projection.weight" in file.contents):
        return None
    config_file = (file.path if is_folder else file.path.parent) / "config.json"
    config = read_json(config_file) if config_file.is_file() else None
    if not (isinstance(config, dict) and config.get("model_type") == "vitpose"):
        if is_folder or "head.conv.weight" not in file.contents:
            return None
        raise UserError(
            f"{file.path} holds a ViTPose, whose size only its config.json tells. Put that beside it."
        )
    model_args = _arguments(config, config_file)
    state = _tensors_in(file.path) if is_folder else file.tensors()
    # Blocks after the one that the head reads have no effect.
    unread = (re.match(r"backbone\.encoder\.layer\.(\d+)\.", key) for key in list(state))
    for match in filter(None, unread):
        if int(match[1]) >= model_args["depth"]:
            del state[match.string]
    model_args["keypoint_count"] = len(state["head.conv.weight"])
    labels = config.get("id2label") or {}
    names = [str(labels[key]) for key in sorted(labels, key=int)]
    has_names = len(names) == model_args["keypoint_count"] and not all(map(PLACEHOLDER_NAME.fullmatch, names))
    return Imported("vitpose", model_args, state, {"keypoint_names": names if has_names else None})


def _arguments(config: dict[str, Any], config_file: Path) -> dict[str, Any]:
    transformers = import_extra("transformers", "transformers", f"Reading {config_file.parent}")
    stated = config.get("backbone_config") or {}
    backbone = transformers.VitPoseBackboneConfig().to_dict() | {"out_indices": None} | stated
    is_usual = (
        backbone["hidden_act"] == "gelu" and backbone["qkv_bias"] and config.get("scale_factor", 4) == 4
    )
    if not (is_usual and backbone["patch_size"] in (PATCH, [PATCH, PATCH], (PATCH, PATCH))):
        raise UserError(
            f"{config_file} describes a ViTPose that is not supported. It must have patches of {PATCH} px, "
            "GELU, biases in its attention and a scale_factor of 4, as all published ones have."
        )
    last = (backbone["out_indices"] or [-1])[-1]
    return {
        "in_channels": backbone["num_channels"],
        "width": backbone["hidden_size"],
        "depth": last % (backbone["num_hidden_layers"] + 1),
        "heads": backbone["num_attention_heads"],
        "mlp_ratio": backbone["mlp_ratio"],
        "simple_decoder": config.get("use_simple_decoder", True),
        "experts": backbone["num_experts"],
        "expert_width": backbone["part_features"] or 1,
        "norm_eps": backbone["layer_norm_eps"],
        "data_crop_size": list(parse_size(f"{config_file}: image_size", backbone["image_size"])),
    }


def _tensors_in(folder: Path) -> dict[str, Tensor]:
    files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    if not files:
        raise UserError(f"{folder} has a ViTPose's config.json, but no model.safetensors. Download that too.")
    return {key: tensor for file in files for key, tensor in read_weights(file).tensors().items()}
