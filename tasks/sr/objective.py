"""The terms of `task.losses` that compare an output with its target."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from taskzoo.losses.pixels import PIXEL_LOSSES
from taskzoo.losses.vgg import VGG19Loss, VGGFeatureLoss, VGGTrunk
from taskzoo.losses.weights import loss_weights
from taskzoo.tasks.sr.previews import centre

FEATURE_LOSSES: dict[str, type[VGGTrunk]] = {"vgg": VGGFeatureLoss, "vgg19": VGG19Loss}


class Objective:
    """Weighs the terms, and holds the frozen networks of those that need one.

    Args:
        losses: `task.losses`. The task itself adds the term `gan`.
        files: the weights of each feature loss, or None to download them.
        has_extra_losses: whether the user has added terms, so that all of these may be off.
    """

    def __init__(
        self,
        losses: Mapping[str, float | None] | None,
        files: Mapping[str, str | Path | None],
        has_extra_losses: bool,
    ) -> None:
        weights = loss_weights(losses, (*PIXEL_LOSSES, *FEATURE_LOSSES, "gan"), has_extra_losses)
        self.weights = {name: weight for name, weight in weights.items() if weight}
        self.files = files
        self.networks: dict[str, nn.Module] = {}

    def load(self) -> list[nn.Module]:
        """Load the networks that are still missing, and return them."""
        missing = [name for name in FEATURE_LOSSES if name in self.weights and name not in self.networks]
        self.networks |= {name: FEATURE_LOSSES[name].pretrained(self.files[name]) for name in missing}
        return [self.networks[name] for name in missing]

    def terms(self, output: Tensor, target: Tensor, feature_side: int | None = None) -> dict[str, Tensor]:
        """Return the weighted terms. The feature losses cover only a central square of `feature_side`."""
        terms = {name: loss(output, target) for name, loss in PIXEL_LOSSES.items() if name in self.weights}
        for name, network in self.networks.items():
            terms[name] = network(centre(output, feature_side), centre(target, feature_side))
        return {name: self.weights[name] * term for name, term in terms.items()}
