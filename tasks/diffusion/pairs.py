"""The condition of `task.condition=image`: several samples for each given image, at any size."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.protocols import offers, require
from taskzoo.core.seeds import derive_seed
from taskzoo.core.tiling import run_tiled
from taskzoo.datamodules.diffusion.batch import DiffusionBatch, PairRequest, Request
from taskzoo.errors import UserError
from taskzoo.io.images import LUMA
from taskzoo.tasks.diffusion.conditions import Condition
from taskzoo.tasks.diffusion.ensembles import Ensemble, EnsembleWriter, ensemble_grid, ensemble_row
from taskzoo.tasks.diffusion.model_checks import Given
from taskzoo.tasks.diffusion.pipeline import Pipeline
from taskzoo.tasks.diffusion.protocol import StatesConditionChannels, TakesImage

#: The value that stands for no image. It lies outside -1..1, or flat grey would mean "draw anything".
BLANK = -2.0
#: Tiles overlap by this share of their shorter side.
OVERLAP = 0.25


class GivenImage(Condition):
    """The model is given `condition`, enlarged `scale` times to the size of what it denoises."""

    edits_inputs = False
    scores = ("crps", *(name + of for of in ("", "_mean") for name in ("psnr", "ssim", "mae")))

    def __init__(
        self, channels: int, scale: int, depth: str | None, samples: int, dropout: float, guidance: float
    ) -> None:
        super().__init__(dropout, guidance)
        self.channels = channels
        self.scale = scale
        self.samples = samples
        self.definitions = {"*_mean": f"samples {samples}"}
        self.notes = {"condition_channels": channels, "scale": scale, "target_depth": depth}

    def check(self, model: nn.Module) -> None:
        require(model, TakesImage, "task.condition=image")
        taken = model.condition_channels if offers(model, StatesConditionChannels) else self.channels
        if not self.channels or taken != self.channels:
            raise UserError(
                f"task.condition=image, but task.condition_channels={self.channels} and the network takes {taken}. "
                "A condition is learnt in training."
            )

    def of(self, batch: DiffusionBatch) -> Given:
        return {"condition": self.enlarged(batch.condition)}

    def blank(self, given: Given) -> Given:
        return {"condition": torch.full_like(given["condition"][:1, :, :1, :1], BLANK)}

    def encode(self, words: Sequence[str], device: torch.device) -> Given:
        raise UserError("This model draws for given images. Call taskzoo.predict(task, image).")

    def example(self, count: int, size: tuple[int, int]) -> Given:
        return {"condition": torch.rand(count, self.channels, *size) * 2 - 1}

    def meanings(self) -> dict[str, str]:
        enlarged = f", enlarged {self.scale} times by torch's bicubic" if self.scale > 1 else ""
        return {
            "condition": f"B x {self.channels} x H x W: an image in -1..1{enlarged}, or all {BLANK:g} for none"
        }

    def enlarged(self, images: Tensor) -> Tensor:
        if self.scale == 1:
            return images
        large: Tensor = functional.interpolate(images, scale_factor=self.scale, mode="bicubic")
        return large

    def ensemble(self, pipeline: Pipeline, batch: DiffusionBatch) -> Ensemble:
        return self.draw(pipeline, batch.condition, batch.seed.tolist(), len(batch.name))

    def infer(self, pipeline: Pipeline, batch: Request) -> Ensemble:
        assert isinstance(batch, PairRequest)
        return self.draw(pipeline, batch.condition, batch.seed.tolist(), int(batch.tiles_at_once[0]))

    def writer(self, folder: OutputFolder) -> Writer:
        return EnsembleWriter(folder)

    def preview(
        self, pipeline: Pipeline, batch: DiffusionBatch, drawn: Ensemble | None, count: int
    ) -> dict[str, Tensor]:
        assert drawn is not None
        shown = range(min(count, len(batch.name)))
        rows = [ensemble_row(batch.condition, drawn, row, batch.image) for row in shown]
        first = {name: each[:1] for name, each in self.of(batch).items()}
        return pipeline.preview(1, first) | {"samples": ensemble_grid(rows)}

    def baseline_scores(self, batch: DiffusionBatch, mean: Tensor) -> dict[str, dict[str, Tensor]]:
        """Score the conditions themselves, and the mean image."""
        images = self.enlarged(batch.condition)
        if images.shape[1] > batch.image.shape[1]:
            images = (images * images.new_tensor(LUMA).view(3, 1, 1)).sum(1, keepdim=True)
        answers = {"input": images, "mean image": mean.to(images.device)}
        return {
            name: Ensemble.of(each.expand_as(batch.image)[:, None]).scores(batch.image)
            for name, each in answers.items()
        }

    def draw(self, pipeline: Pipeline, images: Tensor, seeds: Sequence[int], tiles_at_once: int) -> Ensemble:
        """Draw for conditions of any size in -1..1. Each sample follows from its image and seed alone.

        The network sees tiles of the size that it was trained on. They are blended at every step of one trajectory
        over the whole image, so neighbours agree on what they draw (MultiDiffusion, Bar-Tal et al. 2023).
        """
        tile = pipeline.space.shape[1:]
        height, width = (side * self.scale for side in images.shape[2:])
        canvases = self.enlarged(_mirrored_up_to(images, [side // self.scale for side in tile]))
        overlap = int(OVERLAP * min(tile))

        def denoise(noisy: Tensor, position: float, condition: Tensor) -> Tensor:
            def run(noisy: Tensor, condition: Tensor) -> Tensor:
                return pipeline.denoise(noisy, position, {"condition": condition})

            return run_tiled(run, (noisy, condition), tile, overlap, batch_size=tiles_at_once)

        draws = [
            (row, derive_seed(seed, "sample", copy))
            for row, seed in enumerate(seeds)
            for copy in range(self.samples)
        ]
        together = max(1, tiles_at_once * math.prod(tile) // math.prod(canvases.shape[2:]))
        parts = []
        for start in range(0, len(draws), together):
            rows, own_seeds = zip(*draws[start : start + together], strict=True)
            given = partial(denoise, condition=canvases[list(rows)])
            parts.append(
                pipeline.run(own_seeds, pipeline.sampler, given, size=canvases.shape[2:])[
                    ..., :height, :width
                ]
            )
        samples = torch.cat(parts).unflatten(0, (len(images), self.samples))
        return Ensemble.of(samples.clamp(-1, 1) if pipeline.sampler.clip else samples)


def _mirrored_up_to(images: Tensor, size: Sequence[int]) -> Tensor:
    """Extend small images as training does, however small they are."""
    for axis, side in zip((2, 3), size, strict=True):
        while (length := images.shape[axis]) < side:
            images = torch.cat([images, images.flip(axis)], axis).narrow(axis, 0, min(side, 2 * length))
    return images
