"""The super-resolution task."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, cast

import torch
from pydantic import Field
from torch import Tensor, nn

from taskzoo.core import bicubic
from taskzoo.core.adversarial import Adversary
from taskzoo.core.bounds import LearningRate, bounded
from taskzoo.core.checkpoint import STARTING_MODEL
from taskzoo.core.data import AnyData
from taskzoo.core.data.packed import to_unit
from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.pipeline import batch_size_of
from taskzoo.core.protocols import offers
from taskzoo.core.published import Imported, Signature
from taskzoo.core.task import Task
from taskzoo.core.tiling import check_tiling, run_tiled
from taskzoo.core.tolerances import Limited
from taskzoo.datamodules.pairs.degradations import MAX_SCALE
from taskzoo.datamodules.sr.batch import CountedBatch, PairBatch, SuperResolutionBatch, UpscaleBatch, in_depth
from taskzoo.datamodules.sr.module import MAX_NEIGHBOURS
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.losses.images import PERCEPTUAL, PIXEL_LOSSES, PerceptualNetworks, check_channels
from taskzoo.losses.pixels import in_float32
from taskzoo.losses.weighted_sum import WeightedSum
from taskzoo.models.adapters.spandrel import pretrained as spandrel
from taskzoo.models.swinir import pretrained as swinir
from taskzoo.models.unet_discriminator import UNetDiscriminator
from taskzoo.tasks.sr.baselines import back_projected, blurred, filtered
from taskzoo.tasks.sr.previews import centre, comparison
from taskzoo.tasks.sr.protocol import Staged, TakesNeighbours, Upscaler, Windowed, checked_output
from taskzoo.tasks.sr.scores import PERCEPTUAL_METRICS, MetricName, image_scores
from taskzoo.tasks.sr.writer import Upscaled, UpscaledVideos, UpscaledWriter

log = logging.getLogger(__name__)

#: The terms of `losses`, besides `PIXEL_LOSSES` and `gan`.
FEATURE_LOSSES = ("vgg", "vgg19", *PERCEPTUAL_METRICS)
#: Validation images may have any size, so there the feature loss covers only a square of this side.
FEATURE_LOSS_SIDE = 512
#: The window to which SwinIR's test script pads, used for a model that names none of its own.
PAPER_WINDOW = 8
#: Our DataModule gives 1 or 3, but one of the user's own may give more bands.
MAX_CHANNELS = 1024
#: The arguments that only one term of `losses` reads.
TERM_ARGUMENTS = {
    "vgg": ("vgg_file",),
    "vgg19": ("vgg19_file",),
    "gan": ("discriminator_file", "discriminator_width", "discriminator_lr"),
}


class SuperResolution(Task[PairBatch, Tensor]):
    """Trains a model to enlarge images, and scores it by the protocol of the papers.

    Args:
        model: Any module that meets `Upscaler`.
        scale: The factor by which the model enlarges each side. 1 restores an image at its own size.
        channels: The channels that the model takes and gives: 3, or 1 for grey.
        losses: The weight of each term of the loss, as in `task.losses.mse=1`. 0 turns a term off.
        vgg_file: torchvision's `vgg16_bn` weights for the `vgg` term. None downloads them.
        tile: Larger inputs are enlarged in blended squares of this side, in validation too. None runs whole images.
        tile_overlap: How many input pixels neighbouring tiles share.
        padding: `model` leaves padding to the model. `paper` first mirrors the input up to the next
            multiple of the model's window, as SwinIR's test script does.
        vgg19_file: torchvision's `vgg19` weights for the `vgg19` term. None downloads them.
        discriminator_file: A published discriminator, or an earlier run's checkpoint, for the `gan` term. None
            starts a new one, also with `weights=`.
        discriminator_width: The channels of the discriminator's outermost layers.
        discriminator_lr: The discriminator's learning rate. None is `optimizer.lr`.
        metrics: Further scores, of `psnr_rgb`, `lpips` and `dists`.
        alexnet_file: torchvision's AlexNet weights for `lpips`. None downloads them.
        vgg16_file: torchvision's `vgg16` weights for `dists`. None downloads them.
        show_start: Score and show the model that the run began with, as one more baseline. Checkpoints then hold
            its weights too.
        neighbours: How many planes of a stack the model also sees, from before and from after its own.
        shared: The arguments of every task, such as `ema_decay` and `extra_losses`.
    """

    model_protocol = Upscaler
    batch_type = SuperResolutionBatch
    training_only = (*TERM_ARGUMENTS["gan"], "show_start")
    fixed_on_resume = ("show_start",)
    lead_metric = "psnr"
    higher_is_better = ("psnr", "psnr_rgb", "ssim")
    weight_readers = (swinir.recognise,)
    inherited = ("scale", "channels", "neighbours")
    baseline_name = "bicubic"
    preview_titles = ("comparison",)
    prediction_units = dict.fromkeys(("image", "alpha", "frames"), "levels of the input's depth")
    #: Whether training compares with a truth, which `data.noisy` lacks.
    needs_truth: ClassVar[bool] = True

    @bounded("task")
    def __init__(
        self,
        model: nn.Module,
        *,
        scale: Annotated[int, Field(ge=1, le=MAX_SCALE)] = 2,
        channels: Annotated[int, Field(ge=1, le=MAX_CHANNELS)] = 3,
        losses: Mapping[str, float | None] | None = None,
        vgg_file: str | Path | None = None,
        tile: int | None = 256,
        tile_overlap: int = 32,
        padding: Literal["model", "paper"] = "model",
        vgg19_file: str | Path | None = None,
        discriminator_file: str | Path | None = None,
        discriminator_width: Annotated[int, Field(ge=1, le=512)] = 64,
        discriminator_lr: LearningRate | None = None,
        metrics: Sequence[MetricName] = (),
        alexnet_file: str | Path | None = None,
        vgg16_file: str | Path | None = None,
        show_start: bool = False,
        neighbours: Annotated[int, Field(ge=0, le=MAX_NEIGHBOURS)] = 0,
        **shared: Any,
    ) -> None:
        super().__init__(model, **shared)
        check_tiling(tile, tile_overlap)
        if neighbours and not (
            channels == 1 and offers(model, TakesNeighbours) and model.neighbours == neighbours
        ):
            raise UserError(
                f"task.neighbours={neighbours} needs task.channels=1, and a model that takes as many neighbours, "
                "such as model=restoration_unet."
            )
        self.neighbours = neighbours
        self.weighted = WeightedSum(losses, (*PIXEL_LOSSES, *FEATURE_LOSSES, "gan"), bool(self.extra_losses))
        check_channels(self.weighted.weights, channels)
        self.network_set.keeps_start = show_start
        self.perceptual = PerceptualNetworks(
            dict(vgg_file=vgg_file, vgg19_file=vgg19_file, alexnet_file=alexnet_file, vgg16_file=vgg16_file)
        )
        self.further_metrics = metrics
        self.scale = scale
        self.channels = channels
        self.tile = tile
        self.tile_overlap = tile_overlap
        self.padding = padding
        self.discriminator_file = discriminator_file
        self.discriminator_width = discriminator_width
        self.discriminator_lr = discriminator_lr
        self._is_staged = offers(model, Staged)
        self._window = model.window if offers(model, Windowed) else PAPER_WINDOW

    def idle_arguments(self) -> dict[str, str]:
        idle = {
            name: f"task.losses.{term} is 0. Give it a weight, or leave this out."
            for term, names in TERM_ARGUMENTS.items()
            if term not in self.weighted.weights
            for name in names
        }
        for metric in PERCEPTUAL_METRICS:
            if metric not in (*self.further_metrics, *self.weighted.weights):
                cause = (
                    f"Add {metric} to task.metrics or give task.losses.{metric} a weight, or leave it out."
                )
                idle[PERCEPTUAL[metric].files[0]] = cause
        if self.tile is None:
            idle["tile_overlap"] = "task.tile=null runs whole images. Leave it out."
        return idle

    @classmethod
    def review(cls, args: Mapping[str, Any], data: AnyData) -> None:
        if cls.needs_truth and getattr(data, "noisy", False):
            raise UserError("data.noisy=true has no truth to train towards. Use experiment=sr_noise2void.")

    def forward(self, *images: Tensor) -> Tensor:
        (image,) = images
        return checked_output(
            self.network, image, self.network(image), self.scale, self._own_plane(image).shape[1]
        )

    def _own_plane(self, low: Tensor) -> Tensor:
        """Return the inputs without their neighbouring planes."""
        return low[:, : low.shape[1] // (1 + 2 * self.neighbours)] if self.neighbours else low

    # Training.

    def load_frozen(self, stage: str) -> None:
        if self._is_staged:
            cast(Staged, self.model).prepare_for(stage)
        if stage != "fit" and self.tile and getattr(self.model, "discourages_tiles", False):
            log.warning(
                "This network looks at the whole image, so tiles may show seams. task.tile=null runs whole images."
            )
        for name in (name for name in PERCEPTUAL if name not in self.perceptual.loaded):
            if stage != "predict" and name in self.weighted.weights:
                self.keep_frozen(self.perceptual.load(name, f"set task.losses.{name}=0"))
            elif stage == "validate" and name in self.further_metrics:
                self.keep_frozen(self.perceptual.load(name, f"take {name} out of task.metrics"))

    def build_adversary(self) -> Adversary | None:
        if not (weight := self.weighted.weights.get("gan")):
            return None
        discriminator = UNetDiscriminator(self.channels, self.discriminator_width)
        return Adversary(discriminator, weight, self.discriminator_lr, file=self.discriminator_file)

    def loss(self, batch: PairBatch) -> dict[str, Tensor]:
        output = self.forward(batch.low)
        return self._terms(output, batch) | self.adversarial_terms(output, batch.high)

    def validation_loss(self, batch: PairBatch, prediction: Tensor) -> dict[str, Tensor]:
        return self._terms(prediction, batch, FEATURE_LOSS_SIDE)

    def _terms(self, output: Tensor, batch: PairBatch, feature_side: int | None = None) -> dict[str, Tensor]:
        sharpened = getattr(batch, "sharpened", None)
        target = batch.high if sharpened is None else sharpened
        if target.shape[1] == 1:  # grey data is validated as grey, but losses get the model's channels
            output, target = (each.expand(-1, self.channels, -1, -1) for each in (output, target))
        weights = self.weighted.weights
        losses = {name: loss for name, loss in PIXEL_LOSSES.items() if name in weights}
        values = {}
        if "ldl" in losses and self.training and self.ema is not None:  # validation scores the EMA itself
            values["ldl"] = losses.pop("ldl")(output, target, self.ema(batch.low))
        values |= {name: loss(output, target) for name, loss in losses.items()}
        for name in (name for name in self.perceptual.loaded if name in weights):
            distance: Callable[..., Tensor] = partial(self.perceptual.distance, name)
            if name in PERCEPTUAL_METRICS:  # as exact as the scores of those names
                distance = in_float32(distance)
            values[name] = distance(centre(output, feature_side), centre(target, feature_side)).mean()
        return self.weighted(values) | self.extra_terms(output, target)

    # Scoring.

    def upscale(self, low: Tensor) -> Tensor:
        """Enlarge N x C x H x W images of any size, grey or colour, keeping their channels. No clamping."""
        return self._tiled(low, self._enlarge)

    def _tiled(
        self,
        low: Tensor,
        enlarge: Callable[[Tensor], Tensor],
        finish: Callable[[Tensor], Tensor] = lambda rows: rows,
    ) -> Tensor:
        tile = self.tile or max(low.shape[2:])

        def run(tiles: Tensor) -> Tensor:
            return enlarge(to_unit(tiles))

        return run_tiled(run, [low], tile, self.tile_overlap, self.scale, finish, batch_size_of(self))

    def _enlarge(self, low: Tensor) -> Tensor:
        """Run the model on tiles. A grey model takes colours one by one; a colour model takes grey thrice."""
        channels, height, width = self._own_plane(low).shape[1:]
        if channels > self.channels:
            return torch.cat([self._enlarge(low[:, each::channels]) for each in range(channels)], 1)
        if self.padding == "paper":
            low = _mirrored_to_next_multiple(low, self._window)
        output = self.forward(low if self.neighbours else low.expand(-1, self.channels, -1, -1))
        output = output[..., : height * self.scale, : width * self.scale]
        return output if channels == self.channels else output.mean(1, keepdim=True)

    def predict(self, batch: PairBatch) -> Tensor:
        return self.upscale(batch.low)

    def baseline(self, batch: PairBatch) -> Tensor:
        return bicubic.resize(self._own_plane(batch.low).double(), self.scale)

    def baselines(self, batch: PairBatch) -> dict[str, Tensor]:
        answers = super().baselines(batch)
        low = self._own_plane(batch.low)
        if self.scale > 1:
            answers["back-projection"] = back_projected(low, self.scale)
        if low.shape[1] in (1, 3):  # OpenCV filters only grey and colour images
            answers["bilateral filter"] = filtered(low, batch.high, self.scale)
        if isinstance(batch, CountedBatch):
            answers["Gaussian blur"] = blurred(low, batch.high, self.scale)
        if (start := self._predicted_at_start(batch)) is not None:
            answers[STARTING_MODEL] = start
        return answers

    def _predicted_at_start(self, batch: PairBatch) -> Tensor | None:
        if self.network_set.starting_model is None:
            return None
        with self.network_set.as_at_start():
            return self.upscale(batch.low)

    def sample_scores(self, batch: PairBatch, prediction: Tensor) -> dict[str, Tensor]:
        return image_scores(prediction, batch, self.scale, self.further_metrics, self.perceptual)

    def scored_inputs(self, batch: PairBatch) -> list[Tensor]:
        return [each for each in (batch.low, batch.high) if each is not None]

    def preview(self, batch: PairBatch, prediction: Tensor) -> dict[str, Tensor]:
        answers = {STARTING_MODEL: self._predicted_at_start(batch), "ours": prediction, "truth": batch.high}
        return {
            "comparison": comparison(self._own_plane(batch.low)[: self.preview_samples], answers, self.scale)
        }

    # Predicting and exporting.

    def infer(self, batch: UpscaleBatch) -> Upscaled:
        alpha = None
        if batch.alpha is not None:
            finish = partial(in_depth, depth=batch.alpha.dtype)
            alpha = self._tiled(batch.alpha, partial(bicubic.resize, factor=self.scale), finish)
        return Upscaled(self._tiled(batch.normalised(), self._enlarge, batch.in_counts), alpha)

    def limited_results(self, batch: UpscaleBatch) -> list[Limited]:
        return [Limited.image(self.upscale(batch.normalised()))]

    def join_frames(self, batches: Iterator[Upscaled]) -> UpscaledVideos:
        return UpscaledVideos([(frame for batch in batches for frame in batch.image)])

    def writer(self, folder: OutputFolder) -> Writer:
        return UpscaledWriter(folder, self.scale)

    def example_inputs(self, count: int) -> tuple[Tensor, ...]:
        return (torch.rand(count, self.channels + 2 * self.neighbours, 44, 52),)

    def signature(self) -> Signature:
        return Signature(
            {"image": f"N x {self.channels + 2 * self.neighbours} x H x W, 0..1"},
            {"upscaled": f"N x {self.channels} x {self.scale}H x {self.scale}W, about 0..1, not clamped"},
            size_multiple=1,
        )

    @classmethod
    def recognise_by_library(cls, file: WeightsFile) -> Imported | None:
        return spandrel.recognise(file)


def _mirrored_to_next_multiple(images: Tensor, multiple: int) -> Tensor:
    """Pad below and to the right. A side that is a multiple already still grows."""
    for axis in (2, 3):
        length = images.shape[axis]
        indices = torch.arange((length // multiple + 1) * multiple, device=images.device)
        images = images.index_select(axis, bicubic.mirrored(indices, length))
    return images
