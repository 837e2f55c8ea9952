"""Any backbone of timm under a heatmap head."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.core.arguments import RemembersArguments
from taskzoo.core.bounds import BelowOne, Width, bounded
from taskzoo.errors import UserError, parse_size
from taskzoo.models.adapters.timm_backbone import create_backbone, pretrained_state
from taskzoo.models.heatmap_heads import Doubling, FeaturePyramid
from taskzoo.models.keypoint_rows import move_rows

HEATMAP_STRIDE = 4
DEFAULT_CROP = 256
PYRAMID_WIDTH = 64
DOUBLING_WIDTH = 256
TRIAL_SIZE = (64, 64)
BLOCK_NAMES = ("Block", "Bottleneck", "Residual", "HighResolutionModule")


class TimmHeatmaps(nn.Module, RemembersArguments):
    """Maps pixel / 255 - 0.5 to one heatmap per keypoint, at about a quarter of the input's size.

    Args:
        keypoint_count: The number of heatmaps. The data sets it.
        in_channels: 3, or 9 with `task.neighbour_offset`. The data sets it.
        backbone: Any of timm's names, such as `resnet18.a1_in1k` or `vit_small_patch14_dinov2.lvd142m`.
        pretrained: Whether a new run downloads the backbone's published weights, and starts from them.
        head: `auto` is a feature pyramid, or transposed convolutions if the backbone has one stride only, as a ViT
            has. `linear` is the single layer of the official HRNet pose files, which has no sigmoid.
        head_width: The head's channels, if not 64 for the pyramid and 256 for the convolutions.
        coarsest_stride: The pyramid leaves out the backbone's stages beyond this stride, which makes it quicker.
            An HRNet keeps them all.
        drop_path: The backbone's stochastic depth. Raise it against overfitting.
        data_crop_size: Follows `data.crop_size`, for backbones that take one size only.
    """

    mean: Tensor
    std: Tensor

    @bounded("model")
    def __init__(
        self,
        keypoint_count: Width,
        in_channels: Width = 3,
        backbone: str = "resnet50.a1_in1k",
        pretrained: bool = True,
        head: Literal["auto", "linear"] = "auto",
        head_width: Width | None = None,
        coarsest_stride: Annotated[int, Field(ge=HEATMAP_STRIDE, le=64)] = 32,
        drop_path: BelowOne = 0.0,
        data_crop_size: int | Sequence[int] | Literal["auto"] = "auto",
    ) -> None:
        super().__init__()
        if in_channels % 3:
            raise UserError(f"model.in_channels={in_channels} must be 3 for each frame.")
        self.keypoint_count = keypoint_count
        self.in_channels = in_channels
        self.backbone_name = backbone
        self.pretrained = pretrained
        self.has_linear_output = head == "linear"

        crop = parse_size("data.crop_size", DEFAULT_CROP if data_crop_size == "auto" else data_crop_size)
        self.timm_arguments = _arguments_for(
            backbone, crop, HEATMAP_STRIDE if head == "linear" else coarsest_stride
        )
        self.timm_arguments["in_chans"] = in_channels
        if drop_path:  # not every backbone takes the argument
            self.timm_arguments["drop_path_rate"] = drop_path
        self.fixed_input_size = crop if "img_size" in self.timm_arguments else None
        self.backbone = self._create()
        described: Any = self.backbone
        if head == "linear" and backbone.startswith("hrnet"):
            last = described.stage4[-1]
            last.fuse_layers = last.fuse_layers[:1]  # the official files lack the others, which nothing reads
        channels = described.feature_info.channels()
        stride = described.feature_info.reduction()[0]
        self.is_channels_last = getattr(described, "output_fmt", None) == "NHWC"

        self.head: nn.Module
        doublings = 0
        if head == "linear":
            self.head = Doubling(channels[0], channels[0], keypoint_count, doublings)
        elif len(channels) > 1:
            self.head = FeaturePyramid(channels, head_width or PYRAMID_WIDTH, keypoint_count)
        else:
            doublings = max(0, math.ceil(math.log2(stride / HEATMAP_STRIDE)))
            self.head = Doubling(channels[0], head_width or DOUBLING_WIDTH, keypoint_count, doublings)
        self.reads_tokens = doublings > 0
        self.heatmap_strides = (stride / 2**doublings,)

        # The normalisation is saved, as a name without a tag may mean other weights in a later timm.
        for name in ("mean", "std"):
            values = torch.tensor(described.pretrained_cfg[name]).expand(3).repeat(in_channels // 3)
            self.register_buffer(name, values.view(1, -1, 1, 1))
        if not (self.mean.is_meta or self.mean.is_inference()):
            self._freeze_unused()

    def _create(self) -> nn.Module:
        try:
            return create_backbone(self.backbone_name, **self.timm_arguments)
        except (AssertionError, RuntimeError, TypeError) as error:
            raise UserError(
                f"model.backbone={self.backbone_name} cannot give feature maps with these settings ({error}). "
                "Choose another backbone, or leave model.drop_path out."
            ) from None

    def _freeze_unused(self) -> None:
        """Some backbones keep layers that no chosen map depends on, and DDP would wait for their gradients."""
        parameters = list(self.backbone.parameters())
        self.eval()
        try:
            with torch.enable_grad():
                heatmaps = self(
                    self.mean.new_zeros(1, self.in_channels, *(self.fixed_input_size or TRIAL_SIZE))
                )
                gradients = torch.autograd.grad(heatmaps.sum(), parameters, allow_unused=True)
        except (AssertionError, RuntimeError, ValueError) as error:
            raise UserError(
                f"model.backbone={self.backbone_name} does not run on a trial image ({error}). "
                "Choose another backbone, or another data.crop_size."
            ) from None
        self.train()
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)

    def load_pretrained(self) -> None:
        if self.pretrained:
            published = pretrained_state(self.backbone_name, **self.timm_arguments)
            self.backbone.load_state_dict({key: published[key] for key in self.backbone.state_dict()})

    def idle_arguments(self) -> dict[str, str]:
        if self.has_linear_output:
            cause = "model.head=linear is one layer on the finest map. Leave one of the two out."
            return dict.fromkeys(("head_width", "coarsest_stride"), cause)
        described: Any = self.backbone
        if len({each["reduction"] for each in described.feature_info.info}) == 1:
            return {"coarsest_stride": f"{self.backbone_name} has maps of one stride only. Leave it out."}
        return {}

    def blocks(self) -> list[nn.Module]:
        return list(_repeated_units(self.backbone)) or [self.backbone]

    def cell_grid(self, side: int, cells: int) -> tuple[float, float]:
        """The official HRNet files put a cell on the centre of its first pixel, and not on that pixel's corner."""
        return 0.5 if self.has_linear_output else 0.0, self.heatmap_strides[0]

    def adapt_keypoints(
        self, state: Mapping[str, Tensor], old: Sequence[str], new: Sequence[str]
    ) -> dict[str, Tensor]:
        """Fit `state`, which learnt the keypoints `old`, to this network, whose keypoints are `new`."""
        return move_rows(state, old, self.state_dict(), new, ("head.output.weight", "head.output.bias"))

    def forward(self, image: Tensor) -> Tensor:
        normalised = (image + 0.5 - self.mean) / self.std
        features = self.backbone(normalised.contiguous(memory_format=torch.channels_last))
        if self.is_channels_last:
            features = [each.permute(0, 3, 1, 2) for each in features]
        if self.reads_tokens:
            # timm leaves the final norm out, and a few of a ViT's tokens are huge without one.
            tokens = features[0].movedim(1, 3)
            features = [functional.layer_norm(tokens, tokens.shape[3:]).movedim(3, 1)]
        # In half precision the sigmoid's tails, which are most of a heatmap, would round away.
        output: Tensor = self.head(features).float()
        return output if self.has_linear_output else output.sigmoid()


def _arguments_for(name: str, crop: tuple[int, int], coarsest_stride: int) -> dict[str, Any]:
    """Return what makes timm's network `name` give the maps that a head needs, at any size if it can."""
    with torch.device("meta"):
        outline: Any = create_backbone(name)
    takes = inspect.signature(type(outline).__init__).parameters
    arguments: dict[str, Any] = {"features_only": True}
    if name.startswith("hrnet"):
        # Its branches are the maps. By default they would pass through the classifier's widening layers.
        branches = (1,) if coarsest_stride == HEATMAP_STRIDE else (1, 2, 3, 4)
        return arguments | {"feature_location": "", "out_indices": branches}
    if "dynamic_img_size" in takes:
        arguments |= {key: True for key in ("dynamic_img_size", "dynamic_img_pad") if key in takes}
    elif outline.pretrained_cfg.get("fixed_input_size"):
        arguments["img_size"] = crop
    if not hasattr(outline, "feature_info"):
        raise UserError(f"model.backbone={name} gives no feature maps. Choose another backbone.")
    # Of several maps with one stride, the last has seen the most.
    last_of_stride = {each["reduction"]: index for index, each in enumerate(outline.feature_info)}
    usable = [stride for stride in last_of_stride if stride >= HEATMAP_STRIDE]
    chosen = [stride for stride in usable if stride <= coarsest_stride] or usable[:1]
    return arguments | {"out_indices": tuple(last_of_stride[stride] for stride in chosen)}


def _repeated_units(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_unit = any(word in type(child).__name__ for word in BLOCK_NAMES)
        yield from [child] if is_unit else _repeated_units(child)
