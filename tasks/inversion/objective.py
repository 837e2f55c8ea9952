"""The weighted terms that an encoder is trained on, and that refinement lowers."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from taskzoo.errors import UserError
from taskzoo.losses.feature_distance import FeatureDistance
from taskzoo.losses.identity import IdentityDistance, MoCoDistance
from taskzoo.losses.lpips import LPIPS, SMALLEST_SIDE
from taskzoo.losses.weights import loss_weights
from taskzoo.models.arcface import ARCFACE_SOURCE
from taskzoo.tasks.inversion.paths import existing, is_missing

log = logging.getLogger(__name__)

TERMS = ("mse", "lpips", "id", "moco", "w_norm", "delta", "gan")
#: What `auto` means for an encoder with deltas.
E4E_WEIGHTS = {"delta": 2e-4, "gan": 0.1}
NETWORK_FILES = {"lpips": "alexnet_file", "id": "arcface_file", "moco": "moco_file"}


class Objective:
    """Knows each term's weight and where its network comes from. It loads none until asked."""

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
        weights = loss_weights(losses, TERMS, has_extra_losses=has_extra_losses)
        self.weights = {name: weight for name, weight in weights.items() if weight}
        self.adversarial_weight = self.weights.pop("gan", 0.0)
        if not (has_extra_losses or self.weights.keys() - E4E_WEIGHTS.keys()):
            raise UserError("task.losses: no term looks at the image. Turn one on, as in task.losses.mse=1.")
        self.files = files
        self.left_out: list[str] = []  # weighted terms whose networks could not be had
        self.networks: dict[str, FeatureDistance] = {}
        self.lpips_name = "lpips"

    def load_weighted(self, height: int, width: int) -> list[FeatureDistance]:
        """Load the networks of the weighted terms for images of this size, and return the new ones."""
        missing = [name for name in NETWORK_FILES if name in self.weights and name not in self.networks]
        self.networks |= {name: self._load(name, height, width) for name in missing}
        return [self.networks[name] for name in missing]

    def load_for_scoring(self, height: int, width: int, trunk_key: str) -> list[FeatureDistance]:
        """Load the networks that are weighted or whose file is named, and return the new ones.

        If one cannot be downloaded and other terms remain, scoring goes on without it. So it does if the file
        of `trunk_key` is gone and no loss needs it, since it was named in order to start the trunk.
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
                self.networks[name] = self._load(name, height, width)
            except UserError as error:
                if self.files[key] or self.files["lpips_file"] or len(self.weights.keys() - {"delta"}) == 1:
                    raise
                log.warning("Scoring without %s, which is left out of the loss too. %s", name, error)
                del self.weights[name]
                self.left_out.append(name)
            else:
                loaded.append(self.networks[name])
        return loaded

    def _load(self, name: str, height: int, width: int) -> FeatureDistance:
        def file(key: str) -> str | Path | None:
            return existing(key, self.files[key], f", or do without: task.losses.{name}=0 task.{key}=null")

        if name == "moco":
            return MoCoDistance.pretrained(file("moco_file"))
        if name == "lpips":
            if height < SMALLEST_SIDE:
                raise UserError(
                    f"task.image_size={width} is too small for LPIPS, which needs {SMALLEST_SIDE} rows. "
                    "Raise it, or set task.losses.lpips=0 task.alexnet_file=null."
                )
            network = LPIPS.pretrained(file("alexnet_file"), file("lpips_file"))
            self.lpips_name = network.score_name
            if self.lpips_name != "lpips":
                log.warning(
                    "These are not LPIPS's published files, so their score is called %s.", self.lpips_name
                )
            return network
        if height != width:
            raise UserError(
                "task.car_crop=true: ArcFace needs square pictures of faces. Set task.losses.id=0 "
                "task.arcface_file=null; task.losses.moco does its job in other domains."
            )
        if not (arcface := file("arcface_file")):
            raise UserError(
                f"task.losses.id={self.weights['id']} needs ArcFace. Download {ARCFACE_SOURCE}, and name it "
                "with task.arcface_file=FILE. Or turn the loss off with task.losses.id=0."
            )
        return IdentityDistance.pretrained(arcface)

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
        terms = {}
        for name, weight in self.weights.items():
            if name == "mse":
                term = (image - target).square().mean((1, 2, 3))
            elif name in NETWORK_FILES:
                term = self.networks[name].compare(self.networks[name].extract(image), wanted[name])
            elif offsets is None:
                continue
            elif name == "w_norm":
                term = torch.linalg.vector_norm(offsets, dim=(1, 2))
            else:
                term = torch.linalg.vector_norm(offsets[:, 1:] - offsets[:, :1], dim=2).sum(1)
            terms[name] = weight * term
        return terms
