"""The task's member that runs, trains and links under `task.animals`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from taskzoo.core.protocols import require
from taskzoo.datamodules.keypoints.animals.body import ASSUMED_SIZE, CENTRE_CROP, Body
from taskzoo.datamodules.keypoints.animals.crops import CENTRE_STRIDE
from taskzoo.datamodules.keypoints.batch import KeypointBatch, KeypointInput
from taskzoo.errors import UserError
from taskzoo.tasks.keypoints.animals.finder import TINY, AnimalFinder, Networks
from taskzoo.tasks.keypoints.animals.scores import AnimalScorer
from taskzoo.tasks.keypoints.grids import ModelGrid
from taskzoo.tasks.keypoints.linking import Linking
from taskzoo.tasks.keypoints.prediction import AnimalPrediction
from taskzoo.tasks.keypoints.protocol import FindsCentres
from taskzoo.tasks.keypoints.scores import Scorer

#: How far an animal may be from where its track expects it, as a share of its size.
REACH = 0.7


class TopDown:
    """Its arguments are the task's of the same names, and the task's scorer of one animal."""

    def __init__(
        self,
        model: nn.Module,
        scorer: Scorer,
        dot_sd: float,
        tile: int,
        animals: int | str,
        animal_size: float | None,
        centre_keypoints: Sequence[str] | None,
        min_centre_confidence: float,
        track_gap: int,
    ) -> None:
        if scorer.curves:
            raise UserError(
                f"task.animals finds points only, and {scorer.curves[0]} is a curve. List the points in "
                "task.keypoint_names, or use task.framing=box."
            )
        offered = require(model, FindsCentres, "task.animals (try experiment=keypoints_animals)")
        names = scorer.names
        body = Body.named(animal_size or ASSUMED_SIZE, centre_keypoints or names, names)
        count = animals if isinstance(animals, int) else None
        tile = tile if offered.centres_take_any_size else CENTRE_CROP
        self.grid = ModelGrid(model, 1)
        self.finder = AnimalFinder(
            body, offered.crop_size, len(names), count, min_centre_confidence, dot_sd, tile
        )
        self.linking = Linking(count, REACH * body.size, scorer.min_confidence, track_gap)
        self.scorer = AnimalScorer(scorer, body, self.linking)

    def centre_maps(self, network: nn.Module, image: Tensor) -> Tensor:
        heatmaps = self.grid.run(network, image, centres=True)
        return heatmaps[CENTRE_STRIDE] if CENTRE_STRIDE in heatmaps else heatmaps[2][..., ::2, ::2]

    def loss(self, network: nn.Module, batch: KeypointBatch) -> dict[str, Tensor]:
        """With a cross-entropy for each cell, a peak's height does not depend on how many others there are."""
        if batch.centre_image is None or batch.centre_targets is None:
            raise UserError("The data must get the same animals as the task.")
        maps = self.centre_maps(network, batch.centre_image)[:, 0]
        targets, counted = batch.centre_targets[:, 0] / 255, batch.centre_targets[:, 1]
        entropy = -targets * (maps + TINY).log() - (1 - targets) * (1 - maps + TINY).log()
        blob = 2 * math.pi * self.finder.dot_sd**2
        return {"centres": (entropy * counted).sum((1, 2)).mean() / blob}

    def find(self, networks: Networks, batch: KeypointBatch | KeypointInput) -> AnimalPrediction:
        if isinstance(batch, KeypointInput) and batch.tracked is not None:
            return self.finder.at_boxes(networks, pixels_of(batch), batch.tracked)
        return self.finder.find(networks, pixels_of(batch))

    def linked(self, clips: Sequence[AnimalPrediction], frames: Sequence[range]) -> list[AnimalPrediction]:
        """Return the stretches of one video with their animals' identities."""
        linker = self.linking.start()
        linked = []
        for clip, numbers in zip(clips, frames, strict=True):
            individual = clip.individual.cpu().clone()
            for number, peaks, ids in zip(numbers, clip.peaks(), individual, strict=True):
                ids[: len(peaks)] = torch.from_numpy(linker.link(number, peaks, ids[: len(peaks)].numpy()))
            linked.append(clip._replace(individual=individual.to(clip.individual.device)))
        return linked


def pixels_of(batch: KeypointBatch | KeypointInput) -> Tensor:
    pixels = batch.image if isinstance(batch, KeypointInput) else batch.frame
    if not isinstance(pixels, Tensor):
        raise UserError("task.animals predicts on whole frames, which training batches do not have.")
    return pixels
