"""Compares a model's heatmaps with a batch's targets."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from taskzoo.datamodules.keypoints.batch import KeypointBatch
from taskzoo.errors import UserError
from taskzoo.losses.heatmap import heatmap_losses
from taskzoo.tasks.keypoints import anatomy
from taskzoo.tasks.keypoints.heatmaps import Heatmaps


class HeatmapLoss(nn.Module):
    """The task's own losses. It is a module only so that its list of channels follows the task's device.

    Args:
        terms: the losses to compute.
        names: all keypoints, in channel order.
        trained: those that the losses cover. None is all.
    """

    channels: Tensor

    def __init__(self, terms: Sequence[str], names: Sequence[str], trained: Sequence[str] | None) -> None:
        super().__init__()
        self.terms = terms
        self.trains_all = trained is None
        trained = names if trained is None else anatomy.named("task.loss_keypoints", trained, names)
        if not trained:
            raise UserError("task.loss_keypoints is empty. Name keypoints, or set it to null for all.")
        channels = torch.tensor([names.index(name) for name in trained])
        self.register_buffer("channels", channels, persistent=False)

    def losses(self, batch: KeypointBatch, heatmaps: Heatmaps) -> dict[str, Tensor]:
        """Return each sample's losses, summed over the strides."""
        fits = batch.known.shape[1] == len(self.channels)
        if not fits or ("sum" in self.terms and not batch.weights_half.numel()):
            raise UserError(
                "The data must get the same keypoint_names, losses and loss_keypoints as the task."
            )
        totals: dict[str, Tensor] = {}
        for stride, maps in heatmaps.items():
            targets, weights = _targets_and_weights(batch, stride)
            losses = heatmap_losses(self.terms, self._trained(maps), targets, batch.known, weights)
            totals = {name: totals[name] + losses[name] for name in losses} if totals else losses
        return totals

    def finest_pair(self, batch: KeypointBatch, heatmaps: Heatmaps) -> tuple[Tensor, Tensor]:
        """Return the finest maps and their targets, for a user's loss. An unlabelled keypoint is zero in both."""
        stride = min(heatmaps)
        targets, _ = _targets_and_weights(batch, stride)
        known = batch.known[..., None, None]
        return self._trained(heatmaps[stride]) * known, targets / 255 * known

    def _trained(self, maps: Tensor) -> Tensor:
        return maps if self.trains_all else maps.index_select(1, self.channels)


def _targets_and_weights(batch: KeypointBatch, stride: int) -> tuple[Tensor, Tensor]:
    if stride == 4:
        return batch.targets_quarter, batch.weights_quarter
    return batch.targets_half, batch.weights_half
