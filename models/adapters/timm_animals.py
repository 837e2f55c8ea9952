"""Two networks on any backbone of timm: one finds the animals in a frame, and the other each one's keypoints."""

from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor, nn

from taskzoo.core.arguments import RemembersArguments
from taskzoo.core.bounds import BelowOne, Width, bounded
from taskzoo.errors import parse_size
from taskzoo.models.adapters.timm_heatmaps import DEFAULT_CROP, HEATMAP_STRIDE, TimmHeatmaps
from taskzoo.models.keypoint_rows import move_rows
from taskzoo.models.small_heatmaps import SmallHeatmaps

#: Frames are scaled for the centre network, so that this is always deep enough to see a whole animal.
CENTRES_COARSEST_STRIDE = 8
#: The side of the crops that the centre network learns from, as `FindsCentres` says.
CENTRE_CROP = 128
#: The one `backbone` that is not timm's.
SMALL = "small"


class TimmAnimals(nn.Module, RemembersArguments):
    """A centre network and a pose network, which share no weights.

    Args:
        keypoint_count: How many keypoints an animal has. It comes from the labels.
        backbone: The name of any network of timm's, or `small`. That one is our own, needs no extra and no download,
            and is enough for animals as plain as the demo's.
        pretrained: Whether a new run starts from the backbone's published weights, which it downloads once.
        head_width: The channels of each network's head. None is 64, or 256 over a ViT, or 16 over `small`.
        coarsest_stride: The pose network leaves out the backbone's stages beyond it.
        drop_path: The backbone's stochastic depth.
        data_crop_size: It follows `data.crop_size`, which is what the pose network sees of each animal.
    """

    in_channels = 3

    @bounded("model")
    def __init__(
        self,
        keypoint_count: Width,
        backbone: str = "resnet18.a1_in1k",
        pretrained: bool = True,
        head_width: Width | None = None,
        coarsest_stride: Annotated[int, Field(ge=HEATMAP_STRIDE, le=64)] = 16,
        drop_path: BelowOne = 0.0,
        data_crop_size: int | Sequence[int] | Literal["auto"] = "auto",
    ) -> None:
        super().__init__()

        def network(count: int, stride: int, crop: int | Sequence[int]) -> TimmHeatmaps | SmallHeatmaps:
            if backbone == SMALL:
                return SmallHeatmaps(count, head_width, stride)
            return TimmHeatmaps(count, 3, backbone, pretrained, "auto", head_width, stride, drop_path, crop)

        self.keypoint_count = keypoint_count
        self.crop_size = parse_size(
            "data.crop_size", DEFAULT_CROP if data_crop_size == "auto" else data_crop_size
        )
        self.centres = network(1, CENTRES_COARSEST_STRIDE, CENTRE_CROP)
        self.poses = network(keypoint_count, coarsest_stride, self.crop_size)
        self.heatmap_strides = self.poses.heatmap_strides
        # A ViT runs at any size, but its position embeddings then mean other distances than in training.
        self.centres_take_any_size = isinstance(self.centres, SmallHeatmaps) or not (
            self.centres.fixed_input_size or self.centres.reads_tokens
        )

    def load_pretrained(self) -> None:
        for network in (self.centres, self.poses):
            if isinstance(network, TimmHeatmaps):
                network.load_pretrained()

    def idle_arguments(self) -> dict[str, str]:
        if isinstance(self.poses, SmallHeatmaps):
            return {"drop_path": "It is for timm's backbones. Name one with model.backbone, or leave it out."}
        return self.poses.idle_arguments()

    def blocks(self) -> list[nn.Module]:
        """They alternate, so that layer-wise decay slows the early blocks of both networks."""
        pairs = zip_longest(self.centres.blocks(), self.poses.blocks())
        return [block for block in chain.from_iterable(pairs) if block is not None]

    def adapt_keypoints(
        self, state: Mapping[str, Tensor], old: Sequence[str], new: Sequence[str]
    ) -> dict[str, Tensor]:
        """Fit `state`, which learnt the keypoints `old`, to this network, whose keypoints are `new`."""
        rows = ("poses.head.output.weight", "poses.head.output.bias")
        return move_rows(state, old, self.state_dict(), new, rows)

    def forward(self, image: Tensor, centres: bool = False) -> Tensor:
        heatmaps: Tensor = (self.centres if centres else self.poses)(image)
        return heatmaps
