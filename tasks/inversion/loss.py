"""The weighted terms that an encoder is trained on, and that refinement lowers."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from taskzoo.core.paths import is_missing
from taskzoo.errors import UserError
from taskzoo.losses.feature_distance import FeatureDistance
from taskzoo.losses.images import PERCEPTUAL, PerceptualNetworks
from taskzoo.losses.lpips import SMALLEST_SIDE
from taskzoo.losses.weighted_sum import WeightedSum

log = logging.getLogger(__name__)

TERMS = ("mse", "lpips", "id", "moco", "w_norm", "delta", "gan")
#: What `auto` means for an encoder with deltas.
E4E_WEIGHTS = {"delta": 2e-4, "gan": 0.1}
NETWORK_FILES = {name: PERCEPTUAL[name].files[0] for name in TERMS if name in PERCEPTUAL}


class InversionLoss:
    """The terms of `task.losses` for images in -1..1. Their networks are loaded only when asked for."""

    def __init__(
        self,
        losses: Mapping[str, Any] | None,
        files: Mapping[str, str | Path | None],
        has_extra_losses: bool,
        has_deltas: bool,
    ) -> None:
        if losses is not None:
            automatic = [name for name in E4E_WEIGHTS if losses.get(name) == "auto"]
            losses = {**losses, **{name: E4E_WEIGHTS[name] if has_deltas else 0.0 for name in automatic}}
        self.weighted = WeightedSum(losses, TERMS, has_extra_losses)
        self.weights = self.weighted.weights
        self.adversarial_weight = self.weights.pop("gan", 0.0)
        if not (has_extra_losses or self.weights.keys() - E4E_WEIGHTS.keys()):
            raise UserError("task.losses: no term looks at the image. Turn one on, as in task.losses.mse=1.")
        self.files = files
        self.left_out: list[str] = []  # weighted terms whose networks could not be loaded
        self.perceptual = PerceptualNetworks(files)
        self.networks = cast(dict[str, FeatureDistance], self.perceptual.loaded)

    def load_weighted(self, height: int, width: int) -> list[nn.Module]:
        """Load the networks of the weighted terms for images of this size, and return the new ones."""
        missing = [name for name in NETWORK_FILES if name in self.weights and name not in self.networks]
        return [self._load(name, height, width) for name in missing]

    def load_for_scoring(self, height: int, width: int, trunk_key: str) -> list[nn.Module]:
        """Load the networks that are weighted or whose file is named, and return the new ones.

        Scoring goes on without a network in two cases: it cannot be downloaded and other terms remain, or its
        file is gone and was named only to start the trunk (`trunk_key`).
        """
        loaded = []
        for name, key in NETWORK_FILES.items():
            is_metric = name != "moco" and self.files[key]
            if name in self.networks or not (name in self.weights or is_metric):
                continue
            if key == trunk_key and name not in self.weights and is_missing(self.files[key]):
                log.warning("Scoring without task.%s, because %s no longer exists.", key, self.files[key])
                continue
            try:
                loaded.append(self._load(name, height, width))
            except UserError as error:
                if self.files[key] or self.files["lpips_file"] or len(self.weights.keys() - {"delta"}) == 1:
                    raise
                log.warning("Scoring without %s, which is left out of the loss too. %s", name, error)
                del self.weights[name]
                self.left_out.append(name)
        return loaded

    def _load(self, name: str, height: int, width: int) -> nn.Module:
        way_out = f"set task.losses.{name}=0 task.{NETWORK_FILES[name]}=null"
        if name == "lpips" and height < SMALLEST_SIDE:
            raise UserError(
                f"task.image_size={width} is too small for LPIPS, which needs {SMALLEST_SIDE} rows. "
                f"Raise it, or {way_out}."
            )
        if name == "id" and height != width:
            raise UserError(
                f"task.car_crop=true: ArcFace needs square pictures of faces, so {way_out}. "
                "task.losses.moco does its job in other domains."
            )
        network = self.perceptual.load(name, way_out)
        if name == "lpips" and (score := network.score_name) != name:
            log.warning("These are not LPIPS's published files, so their score is called %s.", score)
        return network

    @torch.no_grad()
    def target_features(self, target: Tensor) -> dict[str, list[Tensor]]:
        return {name: each.extract(target) for name, each in self.networks.items() if name in self.weights}

    def terms(
        self,
        image: Tensor,
        target: Tensor,
        offsets: Tensor | None,
        wanted: Mapping[str, list[Tensor]] | None = None,
    ) -> dict[str, Tensor]:
        """Return each weighted term per image.

        `offsets` are the codes minus the generator's average. None leaves out the terms on the codes.
        """
        wanted = self.target_features(target) if wanted is None else wanted
        values = {"mse": (image - target).square().mean((1, 2, 3))} if "mse" in self.weights else {}
        for name in (name for name in self.weights if name in NETWORK_FILES):
            values[name] = self.networks[name].compare(self.networks[name].extract(image), wanted[name])
        if offsets is not None and "w_norm" in self.weights:
            values["w_norm"] = torch.linalg.vector_norm(offsets, dim=(1, 2))
        if offsets is not None and "delta" in self.weights:
            values["delta"] = torch.linalg.vector_norm(offsets[:, 1:] - offsets[:, :1], dim=2).sum(1)
        return self.weighted(values)
