"""Single-image super-resolution."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from taskzoo.core import bicubic
from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.pictures import panels, stacked
from taskzoo.core.published import Imported, Signature
from taskzoo.core.task import Task
from taskzoo.core.tiling import check_tiling, run_tiled
from taskzoo.datamodules.sr import SuperResolutionBatch, UpscaleBatch
from taskzoo.errors import UserError, check_choice
from taskzoo.io.images import write_pixels
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.losses.pixels import PIXEL_LOSSES
from taskzoo.losses.vgg import VGGFeatureLoss
from taskzoo.losses.weights import loss_weights
from taskzoo.metrics.images import SampleMean
from taskzoo.metrics.sr import paper_scores
from taskzoo.models.swinir import SwinIR, layout

PREVIEW_SIDE = 96  # of the low-resolution square that a preview shows
FEATURE_LOSS_SIDE = 512  # of the square that it covers in validation, where images may have any size


class Upscaled(NamedTuple):
    """Enlarged images in their inputs' depth: uint8, uint16, or float32 in 0..1."""

    image: Tensor  # N x C x H x W
    alpha: Tensor | None  # N x 1 x H x W


class SuperResolution(Task[SuperResolutionBatch, Tensor]):
    batch_type = SuperResolutionBatch
    lead_metric = "psnr"
    higher_is_better = ("psnr", "ssim")
    inherited = ("scale", "channels")
    baseline_name = "bicubic"
    preview_titles = ("comparison",)

    def __init__(
        self,
        model: nn.Module,
        scale: int = 2,
        channels: int = 3,
        losses: Mapping[str, float | None] | None = None,
        vgg_file: str | Path | None = None,
        tile: int | None = 256,
        tile_overlap: int = 32,
        padding: str = "model",
        **shared: Any,
    ) -> None:
        super().__init__(model, **shared)
        check_choice("task.padding", padding, ("model", "paper"))
        check_tiling(tile, tile_overlap)
        weights = loss_weights(losses, (*PIXEL_LOSSES, "vgg"))
        self.loss_weights = {name: weight for name, weight in weights.items() if weight}
        self.scale, self.channels, self.vgg_file = scale, channels, vgg_file
        self.tile, self.tile_overlap, self.padding = tile, tile_overlap, padding
        self.vgg: VGGFeatureLoss | None = None

    def load_frozen(self, stage: str) -> None:
        if stage != "predict" and "vgg" in self.loss_weights and self.vgg is None:
            self.vgg = self.keep_frozen(VGGFeatureLoss.pretrained(self.vgg_file))

    def loss(self, batch: SuperResolutionBatch) -> dict[str, Tensor]:
        return self._terms(self.network(batch.low), batch.high)

    def validation_loss(self, batch: SuperResolutionBatch, prediction: Tensor) -> dict[str, Tensor]:
        return self._terms(prediction, batch.high, FEATURE_LOSS_SIDE)

    def _terms(self, output: Tensor, truth: Tensor, feature_side: int | None = None) -> dict[str, Tensor]:
        weights = self.loss_weights
        terms = {name: loss(output, truth) for name, loss in PIXEL_LOSSES.items() if name in weights}
        if self.vgg is not None:
            terms["vgg"] = self.vgg(_centre(output, feature_side), _centre(truth, feature_side))
        return {name: weights[name] * term for name, term in terms.items()}

    def upscale(self, low: Tensor) -> Tensor:
        """Enlarge N x C x H x W images of any size, grey or colour, keeping their channels. No clamping."""
        return self._tiled(low, self._enlarge)

    def _tiled(
        self, low: Tensor, enlarge: Callable[[Tensor], Tensor], depth: torch.dtype | None = None
    ) -> Tensor:
        finish = (lambda rows: rows) if depth is None else partial(_in_depth, depth=depth)
        tile = self.tile or max(low.shape[2:])
        return run_tiled(enlarge, [low], tile, self.tile_overlap, self.scale, finish)

    def _enlarge(self, low: Tensor) -> Tensor:
        channels, height, width = low.shape[1:]
        if channels > self.channels:
            return torch.cat([self._enlarge(channel) for channel in low.split(1, 1)], 1)
        if self.padding == "paper":
            window = getattr(self.network, "window", 8)
            for axis, length in ((2, height), (3, width)):
                indices = torch.arange((length // window + 1) * window, device=low.device)
                low = low.index_select(axis, bicubic.mirrored(indices, length))
        output: Tensor = self.network(low.expand(-1, self.channels, -1, -1))
        output = output[..., : height * self.scale, : width * self.scale]
        return output if channels == self.channels else output.mean(1, keepdim=True)

    def predict(self, batch: SuperResolutionBatch) -> Tensor:
        return self.upscale(batch.low)

    def baseline(self, batch: SuperResolutionBatch) -> Tensor:
        return bicubic.resize(batch.low.double(), self.scale)

    def build_metrics(self) -> dict[str, Metric]:
        return {name: SampleMean() for name in ("psnr", "ssim", "mae")}

    def sample_scores(self, batch: SuperResolutionBatch, prediction: Tensor) -> dict[str, Tensor]:
        return paper_scores(prediction, batch.high, border=self.scale)

    def preview(self, batch: SuperResolutionBatch, prediction: Tensor) -> dict[str, Tensor]:
        count, scale = self.preview_samples, self.scale
        images = {
            "input": batch.low[:count].repeat_interleave(scale, 2).repeat_interleave(scale, 3),
            "bicubic": bicubic.resize(batch.low[:count], scale),
            "ours": prediction[:count],
            "truth": batch.high[:count],
        }
        squares = {caption: _centre(image, PREVIEW_SIDE * scale) for caption, image in images.items()}
        rows = [panels(dict(zip(squares, row, strict=True))) for row in zip(*squares.values(), strict=True)]
        return {"comparison": stacked(rows)}

    def infer(self, batch: UpscaleBatch) -> Upscaled:
        depth, smoothly = batch.depth.dtype, partial(bicubic.resize, factor=self.scale)
        alpha = self._tiled(batch.alpha, smoothly, depth) if batch.alpha.shape[1] else None
        return Upscaled(self._tiled(batch.low, self._enlarge, depth), alpha)

    def writer(self, folder: OutputFolder) -> Writer:
        return UpscaledWriter(folder)

    def example_inputs(self, count: int) -> tuple[Tensor, ...]:
        return (torch.rand(count, self.channels, 44, 52),)

    def signature(self) -> Signature:
        return Signature(
            {"image": f"N x {self.channels} x H x W, 0..1"},
            {"upscaled": f"N x {self.channels} x {self.scale}H x {self.scale}W, about 0..1, not clamped"},
            size_multiple=1,
        )

    def published_layout(self) -> dict[str, Any]:
        if not isinstance(self.network, SwinIR):
            return super().published_layout()
        return layout.published_checkpoint(self.network)

    @classmethod
    def recognise(cls, file: WeightsFile, args: Mapping[str, Any]) -> Imported | None:
        tensors = file.tensors("params_ema", "params", "state_dict")
        if not layout.is_swinir(tensors):
            return None
        try:
            model_args = layout.infer_arguments(tensors)
        except KeyError as missing:
            raise UserError(
                f"{file.path} is not a whole super-resolution SwinIR: it lacks {missing}."
            ) from None
        task_args = {key: model_args[key] for key in cls.inherited}
        return Imported("swinir", model_args, layout.learned_tensors(tensors), task_args)


class UpscaledWriter(Writer):
    def add(self, batch: UpscaleBatch, prediction: Upscaled) -> None:
        for index, (name, suffix) in enumerate(zip(batch.name, batch.suffix, strict=True)):
            alpha = None if prediction.alpha is None else prediction.alpha[index, 0].numpy()
            write_pixels(
                self.folder.path(name + suffix), prediction.image[index].permute(1, 2, 0).numpy(), alpha
            )


def _in_depth(image: Tensor, depth: torch.dtype) -> Tensor:
    image = image.float().clamp(0, 1)
    return image if depth.is_floating_point else image.mul_(torch.iinfo(depth).max).round_().to(depth)


def _centre(images: Tensor, side: int | None) -> Tensor:
    if side is None:
        return images
    top, left = (max(0, (length - side) // 2) for length in images.shape[-2:])
    return images[..., top : top + side, left : left + side]
