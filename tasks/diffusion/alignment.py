"""Representation alignment (REPA, Yu et al. 2025): a block's tokens learn DINOv2's of the clean image."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.datamodules.diffusion.batch import DiffusionBatch
from taskzoo.errors import UserError
from taskzoo.models.image_features import Dinov2Patches
from taskzoo.models.outputs import shape_in_words
from taskzoo.tasks.diffusion.model_checks import require_transformer
from taskzoo.tasks.diffusion.protocol import ShowsTokens

#: The paper's, which a narrow or a shallow network does not reach.
PROJECTOR_WIDTH = 2048
BLOCK = 8
#: Features up to this size in all are cached. ImageNet's would take 500 GB, so each step computes its own.
CACHED_BYTES = 2 * 10**9


class Alignment:
    """Holds the frozen teacher. The task keeps the projector, which is trained.

    Args:
        source: A DINOv2, as a folder or `hf:owner/name`. None is DINOv2-small.
        block: The block whose output is aligned, counted from 1. None is a third of the way, and 8 at most.
    """

    teacher: Dinov2Patches

    def __init__(self, model: nn.Module, source: str | Path | None, block: int | None) -> None:
        shown = require_transformer(model, ShowsTokens, "task.losses.repa")
        self.width = shown.width
        self.patch_size = shown.size_multiple
        self.source = source
        self.block = block

    def load_teacher(self, shape: Sequence[int]) -> nn.Module:
        """`shape` is that of what the model denoises."""
        self.teacher = Dinov2Patches(self.source, (shape[1] // self.patch_size, shape[2] // self.patch_size))
        return self.teacher

    def new_projector(self) -> nn.Module:
        inner = min(PROJECTOR_WIDTH, 4 * self.width)
        return nn.Sequential(
            nn.Linear(self.width, inner),
            nn.SiLU(),
            nn.Linear(inner, inner),
            nn.SiLU(),
            nn.Linear(inner, self.teacher.width),
        )

    def supply(self, data: DiffusionData, device: torch.device) -> None:
        """Have the training samples bring their features where those are few, and otherwise their pixels."""
        teacher = self.teacher.to(device)
        size = 2 * teacher.token_count * teacher.width * (1 + data.flip) * len(data.items["train"])
        is_cached = size <= CACHED_BYTES and not data.pairs  # whose crops differ each time
        data.use_features(teacher if is_cached else None, teacher.hash)

    def loss(self, projector: nn.Module, hidden: Sequence[Tensor], batch: DiffusionBatch) -> Tensor:
        """One minus the mean cosine, which has the gradient of the paper's negative cosine."""
        block = self.block or min(BLOCK, (len(hidden) + 2) // 3)
        if not 1 <= block <= len(hidden):
            raise UserError(
                f"task.repa_block={block}, but the network shows {len(hidden)} block(s). Lower it."
            )
        wanted = self.teacher(batch.image) if batch.features is None else batch.features
        if (tokens := hidden[block - 1]).shape != (shape := (*wanted.shape[:2], self.width)):
            raise UserError(
                f"model: task.losses.repa needs hidden tokens of {shape_in_words(shape)}, one for each patch, "
                f"and got {shape_in_words(tokens.shape)}."
            )
        return 1 - functional.cosine_similarity(projector(tokens).float(), wanted.float(), dim=2).mean()
