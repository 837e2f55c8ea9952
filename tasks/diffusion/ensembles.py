"""Several samples for one image: their mean and spread, their scores, their pictures and their files."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from taskzoo.core.outputs import Writer
from taskzoo.core.pictures import beside, captioned, grid
from taskzoo.datamodules.diffusion.batch import PairRequest
from taskzoo.io.images import write_image
from taskzoo.metrics.images import crps, psnr, ssim
from taskzoo.tasks.diffusion.pictures import tile

GRID_ROWS = 16
#: White pixels that part the rows which stand side by side.
ROW_MARGIN = 20


class Ensemble(NamedTuple):
    """What is drawn for B images, in 0..1."""

    samples: Tensor  # B x K x C x H x W
    mean: Tensor  # B x C x H x W
    spread: Tensor  # like `mean`: the samples' standard deviation, which is 0 for a single one

    @classmethod
    def of(cls, samples: Tensor) -> "Ensemble":
        """Take samples in -1..1."""
        samples = (samples + 1) / 2
        return cls(samples, samples.mean(1), samples.std(1, correction=min(1, samples.shape[1] - 1)))

    def scores(self, target: Tensor) -> dict[str, Tensor]:
        """Return each image's scores against its `target` in -1..1. A sample's is the average over them."""
        truth = (target + 1) / 2
        scores = {"crps": crps(self.samples, truth)}
        for name, measure in (
            ("psnr", psnr),
            ("ssim", ssim),
            ("mae", lambda one, other: crps(one[:, None], other)),
        ):
            scores[name] = torch.stack([measure(each, truth) for each in self.samples.unbind(1)]).mean(0)
            scores[f"{name}_mean"] = measure(self.mean, truth)
        return scores


def ensemble_row(conditions: Tensor, drawn: Ensemble, row: int, targets: Tensor | None = None) -> Tensor:
    """Show one image's condition, what was drawn for it, and any target. Those two are in -1..1."""
    samples = drawn.samples[row]
    size = samples.shape[2:]
    images = {
        "input": (functional.interpolate(conditions[row : row + 1], size)[0] + 1) / 2,
        "sample": samples[0],
    }
    if len(samples) > 1:
        images |= {"another": samples[1], "mean": drawn.mean[row], "spread x4": 4 * drawn.spread[row]}
    if targets is not None:
        images["target"] = (targets[row] + 1) / 2
    return beside([captioned(tile(image), caption) for caption, image in images.items()])


def ensemble_grid(rows: Sequence[Tensor]) -> Tensor:
    rows = [functional.pad(row, (0, ROW_MARGIN), value=1) for row in rows]
    return grid(rows, math.ceil(math.sqrt(len(rows) * rows[0].shape[1] / rows[0].shape[2])))


class EnsembleWriter(Writer):
    """Writes each input's numbered samples and, where there are several, their mean and spread."""

    shared_files = ("previews/grid.png",)
    is_thread_safe = True

    def options_in_use(self, has_stills: bool, has_videos: bool) -> set[str]:
        return {"output_format"}

    def add(self, batch: PairRequest, prediction: Ensemble) -> list[Tensor | None]:
        rows = []
        for row, (name, number) in enumerate(zip(batch.name, batch.number.tolist(), strict=True)):
            appearance = batch.appearance[row]
            images = {f"{copy:05d}": (each, appearance) for copy, each in enumerate(prediction.samples[row])}
            if len(images) > 1:
                from_zero = appearance.levels._replace(black=0, white=appearance.levels.span)
                images["mean"] = prediction.mean[row], appearance
                images["spread"] = prediction.spread[row], appearance._replace(levels=from_zero)
            for part, (image, look) in images.items():
                file = self.folder.options.image_name(f"{name}_{part}{look.usual_suffix}")
                write_image(self.folder.path(file), image, appearance=look)
            rows.append(ensemble_row(batch.condition, prediction, row) if number < GRID_ROWS else None)
        return rows

    def finish(self, records: list[Any]) -> None:
        if rows := [each for each in records if each is not None]:
            write_image(self.folder.path("previews/grid.png"), ensemble_grid(rows))
