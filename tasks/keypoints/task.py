"""The keypoints LightningModule."""

import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from taskzoo.core.data import DataModule
from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.pictures import stacked
from taskzoo.core.protocols import offers
from taskzoo.core.published import Imported, Signature
from taskzoo.core.task import Task
from taskzoo.core.tiling import MAX_TILE
from taskzoo.datamodules.keypoints import drawing
from taskzoo.datamodules.keypoints.batch import KeypointBatch, KeypointInput
from taskzoo.datamodules.keypoints.geometry import SIZE_MULTIPLE
from taskzoo.datamodules.keypoints.phantoms import PhantomItem, write_phantoms
from taskzoo.datamodules.keypoints.settings import build_settings, check_shared_keys, parse_colours
from taskzoo.datamodules.keypoints.targets import TargetStyle
from taskzoo.errors import UserError, check_within
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.losses.heatmap import heatmap_losses
from taskzoo.losses.weights import loss_weights
from taskzoo.metrics.images import SampleMean
from taskzoo.metrics.keypoints import measure
from taskzoo.models.hrnet import pretrained
from taskzoo.tasks.keypoints import anatomy, baseline, decoding
from taskzoo.tasks.keypoints.finder import Finder
from taskzoo.tasks.keypoints.heatmaps import Heatmaps, by_stride, run_model
from taskzoo.tasks.keypoints.names import choose_names, match_by_name, with_names
from taskzoo.tasks.keypoints.prediction import KeypointPrediction
from taskzoo.tasks.keypoints.previews import preview_row
from taskzoo.tasks.keypoints.protocol import HeatmapModel, StatesInputChannels
from taskzoo.tasks.keypoints.scores import Judge, score_names
from taskzoo.tasks.keypoints.writer import KeypointWriter, Namer

log = logging.getLogger(__name__)

DEMO_FRAMES_SAVED = 6
#: `pck_threshold` and the sigmas of OKS are shares of an object's size.
SHARE_RANGE = (1e-6, 100)
ERROR_SCORE = re.compile(r"(curve_)?error_px/.*|.*_(error|bias|sd)_(mm|px)", re.DOTALL)
OUTPUT_NAMES = {4: "heatmaps_quarter", 2: "heatmaps_half"}


class Keypoints(Task[KeypointBatch, KeypointPrediction]):
    """Predicts one heatmap for each named point or curve, and measures lengths between points.

    Args:
        model: Any module that meets `HeatmapModel`.
        keypoint_names: The heatmaps' names, in channel order. None numbers the model's from 1.
        curve_names: Those that are curves rather than points. None takes the names that start with "curve-".
        colours: Red, green and blue in 0..1 by name, for the pictures.
        framing: How the data brings an image to the model: auto, frame, fit or box.
        neighbour_offset: Above 0, the frames this far before and after are shown too, as 9 channels.
        targets: The fields of `TargetStyle`: how wide the targets are, and how the sum loss weighs them.
        losses: The weights of `clamp` and `sum`. 0 only logs a loss, and None skips it.
        loss_keypoints: The names to train on. None is all.
        log_lengths: Whether to score the lengths on training batches too.
        lengths: The two points of each length to measure. None takes Unity's, where their points exist.
        curve_anchors: The points that each curve runs through, besides those of Unity's curves.
        min_confidence: The height below which a peak counts as not found.
        pck_threshold: The error that `pck` allows, as a share of the longer side of the box or frame.
        oks_sigmas: The sigma of each keypoint in OKS, besides COCO's.
        tile: The side in pixels above which an image is run in tiles. It is a multiple of 128.
        **shared: The arguments of every task, such as `ema_decay`.
    """

    model_protocol = HeatmapModel
    batch_type = KeypointBatch
    lead_metric = "error_px"
    higher_is_better = ("pck", "*detection_rate", "oks_*", "*_samples")
    optional_metrics: ClassVar[tuple[str, ...]] = ("oks",)  # only COCO's labels have the boxes that it needs
    inherited = ("neighbour_offset",)
    fixed_on_resume = ("keypoint_names", "curve_names", "framing")
    baseline_name = "training mean"
    baseline_samples = 256
    preview_titles = ("keypoints",)

    trained_channels: Tensor
    length_ends: Tensor

    def __init__(
        self,
        model: nn.Module,
        keypoint_names: Sequence[str] | None = None,
        curve_names: Sequence[str] | None = None,
        colours: Mapping[str, Sequence[float]] | None = None,
        framing: str = "auto",
        neighbour_offset: int = 0,
        targets: Mapping[str, float] | None = None,
        losses: Mapping[str, float | None] | None = None,
        loss_keypoints: Sequence[str] | None = None,
        log_lengths: bool = False,
        lengths: Mapping[str, Sequence[str]] | None = None,
        curve_anchors: Mapping[str, Sequence[str]] | None = None,
        min_confidence: float = 0.05,
        pck_threshold: float = 0.05,
        oks_sigmas: Mapping[str, float] | None = None,
        tile: int = 1536,
        **shared: Any,
    ) -> None:
        super().__init__(model, **shared)
        check_shared_keys(framing, neighbour_offset)
        names = choose_names(keypoint_names, model)
        self.in_channels = 9 if neighbour_offset else 3
        if offers(model, StatesInputChannels) and model.in_channels != self.in_channels:
            raise UserError(
                f"task.neighbour_offset={neighbour_offset} does not fit a network with {model.in_channels} "
                "input channels: 3 go with 0, and 9 with a count of frames such as 5."
            )
        check_within("task.pck_threshold", pck_threshold, *SHARE_RANGE)
        check_within("task.min_confidence", min_confidence, 0, 1)
        check_within("task.tile", tile, 4 * SIZE_MULTIPLE, MAX_TILE)
        if tile % (4 * SIZE_MULTIPLE):
            raise UserError(f"task.tile={tile} must be a multiple of {4 * SIZE_MULTIPLE}.")
        sigmas = {str(name): sigma for name, sigma in (oks_sigmas or {}).items()}
        for name in anatomy.named("task.oks_sigmas", list(sigmas), names):
            check_within(f"task.oks_sigmas.{name}", sigmas[name], *SHARE_RANGE)
        if curve_names is None:
            curve_names = [name for name in names if name.startswith("curve-")]
        curves = anatomy.named("task.curve_names", curve_names, names)
        points = [name for name in names if name not in curves]

        self.keypoint_names = names
        self.framing = framing
        self.neighbour_offset = neighbour_offset
        self.style = build_settings(TargetStyle, "task.targets", targets)
        self.loss_weights = loss_weights(losses, ("clamp", "sum"), has_extra_losses=bool(self.extra_losses))
        self.lengths = anatomy.choose_lengths(lengths, points)
        self.routes = anatomy.choose_routes(curve_anchors, curves, points)
        self.log_lengths = log_lengths
        self.min_confidence = min_confidence
        self.tile = tile
        #: Whether a prediction for a large frame includes its heatmaps, which grow with the frame.
        self.keeps_large_heatmaps = True
        self.finder = Finder(names, self.routes, self.style, min_confidence)
        scored = score_names(list(self.lengths), has_curves=bool(curves))
        self.judge = Judge(names, curves, scored, min_confidence, pck_threshold, sigmas)
        palette = drawing.palette(names, parse_colours(colours))
        self.namer = Namer(names, curves, self.lengths, min_confidence, palette)
        self.trains_all = loss_keypoints is None
        trained = names if self.trains_all else anatomy.named("task.loss_keypoints", loss_keypoints, names)
        if not trained:
            raise UserError("task.loss_keypoints is empty. Name keypoints, or set it to null for all.")
        ends = [[names.index(end) for end in pair] for pair in self.lengths.values()]
        channels = [names.index(name) for name in trained]
        self.register_buffer("trained_channels", torch.tensor(channels), persistent=False)
        self.register_buffer(
            "length_ends", torch.tensor(ends, dtype=torch.long).view(-1, 2), persistent=False
        )

    def _heatmaps(self, image: Tensor) -> Heatmaps:
        return run_model(self.network, image, len(self.keypoint_names))

    # Training.

    def loss(self, batch: KeypointBatch) -> dict[str, Tensor]:
        heatmaps = self._heatmaps(batch.image)
        losses = self._losses(batch, heatmaps)
        for name, weight in self.loss_weights.items():
            if not weight:
                self.report(f"loss_{name}", losses[name].mean())
        self.report("labels_cut_off", batch.cut.mean())
        if self.log_lengths and self.lengths:
            self._report_lengths(batch, heatmaps)
        return self._weighted(losses) | self._extra_terms(batch, heatmaps)

    def validation_loss(self, batch: KeypointBatch, prediction: KeypointPrediction) -> dict[str, Tensor]:
        heatmaps = by_stride(prediction.heatmaps, batch.image)
        return self._weighted(self._losses(batch, heatmaps)) | self._extra_terms(batch, heatmaps)

    def _weighted(self, losses: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: weight * losses[name].mean() for name, weight in self.loss_weights.items() if weight}

    def _losses(self, batch: KeypointBatch, heatmaps: Heatmaps) -> dict[str, Tensor]:
        """Return each sample's losses, summed over the strides."""
        fits = batch.known.shape[1] == len(self.trained_channels)
        if not fits or ("sum" in self.loss_weights and not batch.weights_half.numel()):
            raise UserError(
                "The data must get the same keypoint_names, losses and loss_keypoints as the task."
            )
        totals: dict[str, Tensor] = {}
        for stride, maps in heatmaps.items():
            targets, weights = _targets_and_weights(batch, stride)
            losses = heatmap_losses(self.loss_weights, self._trained(maps), targets, batch.known, weights)
            totals = {name: totals[name] + losses[name] for name in losses} if totals else losses
        return totals

    def _extra_terms(self, batch: KeypointBatch, heatmaps: Heatmaps) -> dict[str, Tensor]:
        """Call the user's losses on the finest maps. A keypoint without a label is zero on both sides."""
        if not self.extra_losses:
            return {}
        stride = min(heatmaps)
        targets, _ = _targets_and_weights(batch, stride)
        known = batch.known[..., None, None]
        return self.extra_terms(self._trained(heatmaps[stride]) * known, targets / 255 * known)

    def _trained(self, maps: Tensor) -> Tensor:
        return maps if self.trains_all else maps.index_select(1, self.trained_channels)

    @torch.no_grad()
    def _report_lengths(self, batch: KeypointBatch, heatmaps: Heatmaps) -> None:
        with torch.autocast(self.device.type, enabled=False):
            # Only the ends of lengths are decoded. The other keypoints stay at zero, and are never read.
            channels = self.length_ends.flatten()
            of_ends = {stride: maps.index_select(1, channels) for stride, maps in heatmaps.items()}
            ends, heights = self.finder.peaks(batch, of_ends, decoding.fuse(*of_ends.values()))
            points = torch.zeros_like(batch.points).index_copy_(1, channels, ends)
            confidence = torch.zeros_like(batch.points[..., 0]).index_copy_(1, channels, heights)
            found = self._measured(batch, points, confidence)
        _, measured, errors = self.judge.length_errors(batch, found, self.length_ends)
        for unit, rows in self.judge.by_unit(batch).items():
            means = errors.abs().where(measured & rows, math.nan).nanmean(0)
            for name, mean in zip(self.judge.lengths, means, strict=True):
                self.report(f"{name}_error_{unit}", mean)

    # Predicting.

    def predict(self, batch: KeypointBatch | KeypointInput) -> KeypointPrediction:
        shapes = self.finder.find(self._heatmaps, batch, self.tile, self.keeps_large_heatmaps)
        found = self._measured(batch, shapes.points, shapes.confidence)
        return found._replace(curves=shapes.curves, heatmaps=shapes.heatmaps)

    def _measured(
        self, batch: KeypointBatch | KeypointInput, points: Tensor, confidence: Tensor
    ) -> KeypointPrediction:
        lengths = measure(points, self.length_ends, batch.spacing)
        length_confidence = confidence[:, self.length_ends].amin(2)
        return KeypointPrediction(points, confidence, lengths, length_confidence, curves=[], heatmaps=())

    def writer(self, folder: OutputFolder) -> Writer:
        self.keeps_large_heatmaps = False  # no file shows them
        return KeypointWriter(folder, self.namer)

    # Scoring.

    @classmethod
    def maximises(cls, metric: str) -> bool:
        # Users name keypoints and lengths, so error_px/soil_samples or oks_gap_error_mm could match a pattern.
        return super().maximises(metric) and not ERROR_SCORE.fullmatch(metric)

    def build_metrics(self) -> dict[str, Metric]:
        logged = {f"loss_{name}": SampleMean() for name, weight in self.loss_weights.items() if not weight}
        return self.judge.build_metrics() | logged

    def update_metrics(
        self, metrics: Mapping[str, Metric], batch: KeypointBatch, prediction: KeypointPrediction
    ) -> None:
        self.judge.update(metrics, batch, prediction, self.length_ends)
        if prediction.heatmaps and not all(self.loss_weights.values()):
            for name, losses in self._losses(batch, by_stride(prediction.heatmaps, batch.image)).items():
                if not self.loss_weights[name]:
                    metrics[f"loss_{name}"].update(losses)

    def sample_scores(self, batch: KeypointBatch, prediction: KeypointPrediction) -> dict[str, Tensor]:
        return self.judge.rows(batch, prediction, self.length_ends)

    def fit_baseline(self, batches: Iterable[KeypointBatch]) -> dict[str, Tensor]:
        return baseline.fit(batches)

    def baseline(self, batch: KeypointBatch) -> KeypointPrediction | None:
        """Each keypoint at its mean place in what the network is shown, and each length at its mean."""
        sees_box = self.framing in ("box", "auto")  # auto is box wherever the labels have boxes
        return baseline.answer(self.baseline_state, batch, self.length_ends, sees_box)

    def on_validation_start(self) -> None:
        super().on_validation_start()
        if self.baseline_state and not baseline.is_complete(self.baseline_state):
            log.warning(
                "These weights hold no training means of lengths, nor of places in the frame for labels with "
                "boxes, so those scores have no baseline. Resuming their run for one step adds them."
            )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        fitted = self.baseline_state
        super().on_load_checkpoint(checkpoint)
        # A run that resumes has its training data, so an older state gives way to a fresh fit.
        if not baseline.is_complete(self.baseline_state) and (fitted or self.under_engine):
            self.baseline_state = fitted

    def preview(self, batch: KeypointBatch, prediction: KeypointPrediction) -> dict[str, Tensor]:
        shown = range(min(len(batch.name), self.preview_samples))
        return {"keypoints": stacked([preview_row(batch, prediction, index, self.namer) for index in shown])}

    # Weights and exports.

    def example_inputs(self, count: int) -> tuple[Tensor, ...]:
        return (torch.rand(count, self.in_channels, 64, 96) - 0.5,)

    @torch.no_grad()
    def signature(self) -> Signature:
        # A model does not state its strides, so a blank image is run to find them.
        strides = self._heatmaps(torch.zeros(1, self.in_channels, 64, 96, device=self.device))
        channels = f"0..1, channels: {', '.join(self.keypoint_names)}"
        outputs = {
            OUTPUT_NAMES[
                stride
            ]: f"N x K x H/{stride} x W/{stride} with cell i at position {stride} i, {channels}"
            for stride in strides
        }
        return Signature(
            {"image": f"N x {self.in_channels} x H x W, pixel / 255 - 0.5"}, outputs, SIZE_MULTIPLE
        )

    @classmethod
    def recognise(cls, file: WeightsFile, args: Mapping[str, Any]) -> Imported | None:
        imported = pretrained.recognise(file)
        return None if imported is None else with_names(imported, file.path, args)

    def adapt_weights(self, state: dict[str, Tensor], args: Mapping[str, Any]) -> dict[str, Tensor]:
        return match_by_name(self.model, state, args.get("keypoint_names"), self.keypoint_names)

    @classmethod
    def prepare(cls, args: Mapping[str, Any], data: DataModule[Any, Any], run_dir: Path) -> dict[str, Any]:
        """Save a few held-out phantoms, so that the demo has something to predict on."""
        phantoms = [item for item in data.items.get("val", ()) if isinstance(item, PhantomItem)]
        if phantoms:
            write_phantoms(run_dir / "phantoms", phantoms[:DEMO_FRAMES_SAVED])
        return {}


def _targets_and_weights(batch: KeypointBatch, stride: int) -> tuple[Tensor, Tensor]:
    if stride == 4:
        return batch.targets_quarter, batch.weights_quarter
    return batch.targets_half, batch.weights_half
