"""The keypoints LightningModule."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchmetrics import Metric

from taskzoo.core.data import DataModule
from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.pictures import panels, stacked
from taskzoo.core.published import Imported, Signature
from taskzoo.core.task import Task
from taskzoo.core.tiling import run_tiled
from taskzoo.datamodules.keypoints import drawing
from taskzoo.datamodules.keypoints.batch import KeypointBatch, KeypointInput
from taskzoo.datamodules.keypoints.geometry import transform
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.datamodules.keypoints.phantoms import PhantomItem, write_phantoms
from taskzoo.datamodules.keypoints.settings import FRAMINGS, build_settings
from taskzoo.datamodules.keypoints.targets import TargetStyle
from taskzoo.errors import UserError, check_at_least, check_choice
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.losses.heatmap import heatmap_losses
from taskzoo.losses.weights import loss_weights
from taskzoo.metrics.images import SampleMean
from taskzoo.metrics.keypoints import measure
from taskzoo.models.hrnet import SIZE_MULTIPLE, HRNet
from taskzoo.tasks.keypoints import anatomy, decoding, published
from taskzoo.tasks.keypoints.prediction import Curve, KeypointPrediction
from taskzoo.tasks.keypoints.scores import Judge
from taskzoo.tasks.keypoints.writer import KeypointWriter, Namer

DEMO_FRAMES_SAVED = 6


class Keypoints(Task[KeypointBatch, KeypointPrediction, HRNet]):
    """Predicts one heatmap for each named point or curve, and measures lengths between points."""

    batch_type = KeypointBatch
    lead_metric = "error_px"
    higher_is_better = ("pck", "*detection_rate", "oks_*", "*_samples")
    inherited = ("neighbour_offset",)
    baseline_name = "mean position"
    baseline_samples = 256
    preview_titles = ("keypoints",)

    trained_channels: Tensor
    length_ends: Tensor

    def __init__(
        self,
        model: HRNet,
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
        names = [str(name) for name in keypoint_names or range(1, model.keypoint_count + 1)]
        if not len(names) == len(set(names)) == model.keypoint_count:
            raise UserError(
                f"task.keypoint_names must list the network's {model.keypoint_count} different names."
            )
        if model.in_channels != (9 if neighbour_offset else 3):
            raise UserError(
                f"task.neighbour_offset={neighbour_offset} does not fit a network with {model.in_channels} "
                "input channels: 3 go with 0, and 9 with a count of frames such as 5."
            )
        check_choice("task.framing", framing, FRAMINGS)
        check_at_least("task.pck_threshold", pck_threshold, 0)
        if not 0 <= min_confidence <= 1:
            raise UserError(f"task.min_confidence={min_confidence} must lie between 0 and 1.")
        if tile <= 0 or tile % (4 * SIZE_MULTIPLE):
            raise UserError(f"task.tile={tile} must be a positive multiple of {4 * SIZE_MULTIPLE}.")
        sigmas = {str(name): sigma for name, sigma in (oks_sigmas or {}).items()}
        for name in anatomy.named("task.oks_sigmas", list(sigmas), names):
            check_at_least(f"task.oks_sigmas.{name}", sigmas[name], 1e-6)
        if curve_names is None:
            curve_names = [name for name in names if name.startswith("curve-")]
        curves = anatomy.named("task.curve_names", curve_names, names)
        points = [name for name in names if name not in curves]

        self.keypoint_names, self.framing, self.neighbour_offset = names, framing, neighbour_offset
        self.style = build_settings(TargetStyle, "task.targets", targets)
        self.loss_weights = loss_weights(losses, ("clamp", "sum"))  # a weight of 0 only logs
        self.lengths = anatomy.choose_lengths(lengths, points)
        self.routes = anatomy.choose_routes(curve_anchors, curves, points)
        self.log_lengths, self.min_confidence, self.tile = log_lengths, min_confidence, tile
        self.judge = Judge(names, curves, list(self.lengths), min_confidence, pck_threshold, sigmas)
        self.namer = Namer(names, curves, self.lengths, min_confidence, drawing.palette(names, colours or {}))
        self.trains_all = loss_keypoints is None
        trained = names if self.trains_all else anatomy.named("task.loss_keypoints", loss_keypoints, names)
        if not trained:
            raise UserError("task.loss_keypoints is empty. Name keypoints, or set it to null for all.")
        ends = [[names.index(end) for end in pair] for pair in self.lengths.values()]
        self.register_buffer("trained_channels", torch.tensor([names.index(name) for name in trained]), False)
        self.register_buffer("length_ends", torch.tensor(ends, dtype=torch.long).view(-1, 2), False)

    # Training.

    def loss(self, batch: KeypointBatch) -> dict[str, Tensor]:
        heatmaps = self.network(batch.image)
        losses = self._losses(batch, heatmaps)
        for name, weight in self.loss_weights.items():
            if not weight:
                self.report(f"loss_{name}", losses[name].mean())
        self.report("labels_cut_off", batch.cut.mean())
        if self.log_lengths and self.lengths:
            self._report_lengths(batch, heatmaps)
        return self._weighted(losses)

    def validation_loss(self, batch: KeypointBatch, prediction: KeypointPrediction) -> dict[str, Tensor]:
        return self._weighted(self._losses(batch, prediction.heatmaps))

    def _weighted(self, losses: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: weight * losses[name].mean() for name, weight in self.loss_weights.items() if weight}

    def _losses(self, batch: KeypointBatch, heatmaps: Sequence[Tensor]) -> dict[str, Tensor]:
        """Each sample's losses, summed over both strides."""
        fits = batch.known.shape[1] == len(self.trained_channels)
        if not fits or ("sum" in self.loss_weights and not batch.weights_half.numel()):
            raise UserError(
                "The data must get the same keypoint_names, losses and loss_keypoints as the task."
            )
        if not self.trains_all:
            heatmaps = [maps.index_select(1, self.trained_channels) for maps in heatmaps]
        names = self.loss_weights.keys()
        quarter = heatmap_losses(
            names, heatmaps[0], batch.targets_quarter, batch.known, batch.weights_quarter
        )
        half = heatmap_losses(names, heatmaps[1], batch.targets_half, batch.known, batch.weights_half)
        return {name: quarter[name] + half[name] for name in names}

    @torch.no_grad()
    def _report_lengths(self, batch: KeypointBatch, heatmaps: Sequence[Tensor]) -> None:
        with torch.autocast(self.device.type, enabled=False):
            # Only the ends' maps are decoded, and the others' rows are never read.
            channels = self.length_ends.flatten()
            quarter, half = (maps.index_select(1, channels) for maps in heatmaps)
            ends, heights = self._points(batch, decoding.fuse(quarter, half), half)
            points = torch.zeros_like(batch.points).index_copy_(1, channels, ends)
            confidence = torch.zeros_like(batch.points[..., 0]).index_copy_(1, channels, heights)
            found = self._measured(batch, points, confidence)
        _, measured, errors = self.judge.length_errors(batch, found, self.length_ends)
        for unit, rows in self.judge.by_unit(batch).items():
            means = errors.abs().where(measured & rows, math.nan).nanmean(0)
            for name, mean in zip(self.lengths, means, strict=True):
                self.report(f"{name}_error_{unit}", mean)

    # Predicting.

    def predict(self, batch: KeypointBatch | KeypointInput) -> KeypointPrediction:
        quarter, half = self._heatmaps(batch.image)
        fused = decoding.fuse(quarter, half)
        found = self._measured(batch, *self._points(batch, fused, half))
        curves = [self._trace(batch, index, maps, found) for index, maps in enumerate(fused)]
        return found._replace(curves=curves, heatmaps=(quarter, half))

    def _heatmaps(self, image: Tensor) -> tuple[Tensor, Tensor]:
        if max(image.shape[-2:]) <= self.tile:
            heatmaps: tuple[Tensor, Tensor] = self.network(image)
            return heatmaps

        def at_stride_four(packed: Tensor) -> Tensor:
            quarter, half = self.network(functional.pixel_shuffle(packed, 4))
            return torch.cat([quarter, functional.pixel_unshuffle(half, 2)], 1)

        joined = run_tiled(
            at_stride_four, [functional.pixel_unshuffle(image, 4)], self.tile // 4, self.tile // 16
        )
        count = len(self.keypoint_names)
        return joined[:, :count], functional.pixel_shuffle(joined[:, count:], 2)

    def _points(
        self, batch: KeypointBatch | KeypointInput, fused: Tensor, half: Tensor
    ) -> tuple[Tensor, Tensor]:
        with torch.autocast(self.device.type, enabled=False):
            return decoding.decode_points(fused, half, batch.to_source, batch.frame_size, self.style.dot_sd)

    def _measured(
        self, batch: KeypointBatch | KeypointInput, points: Tensor, confidence: Tensor
    ) -> KeypointPrediction:
        lengths = measure(points, self.length_ends, batch.spacing)
        return KeypointPrediction(
            points, confidence, lengths, confidence[:, self.length_ends].amin(2), [], ()
        )

    def _trace(
        self, batch: KeypointBatch | KeypointInput, index: int, maps: Tensor, found: KeypointPrediction
    ) -> dict[str, Curve]:
        """Trace one sample's curves that show at all, and those that have a label to be scored against."""
        if not self.routes:
            return {}
        from taskzoo.tasks.keypoints.tracing import CurveTracer  # SciPy and scikit-image are slow to import

        one = slice(index, index + 1)
        allowed = decoding.cells_in_frame(maps.shape[-2:], batch.to_source[one], batch.frame_size[one])[0]
        tracer = CurveTracer(
            dict(zip(self.keypoint_names, (maps * allowed).detach().cpu().numpy(), strict=True)),
            dict(zip(self.keypoint_names, found.points[index].double().tolist(), strict=True)),
            dict(zip(self.keypoint_names, found.confidence[index].tolist(), strict=True)),
            _square(batch.to_source[index]) @ np.diag([decoding.STRIDE, decoding.STRIDE, 1]),
            self.style.curve_sd,
        )
        labelled = batch.truth[index].shapes if isinstance(batch, KeypointBatch) else {}
        return {
            name: tracer.trace(name, route, 0 if name in labelled else self.min_confidence)
            for name, route in self.routes.items()
        }

    def writer(self, folder: OutputFolder) -> Writer:
        return KeypointWriter(folder, self.namer)

    # Scoring.

    def build_metrics(self) -> dict[str, Metric]:
        logged = {f"loss_{name}": SampleMean() for name, weight in self.loss_weights.items() if not weight}
        return self.judge.build_metrics() | logged

    def update_metrics(
        self, metrics: Mapping[str, Metric], batch: KeypointBatch, prediction: KeypointPrediction
    ) -> None:
        self.judge.update(metrics, batch, prediction, self.length_ends)
        if prediction.heatmaps and not all(self.loss_weights.values()):
            for name, losses in self._losses(batch, prediction.heatmaps).items():
                if not self.loss_weights[name]:
                    metrics[f"loss_{name}"].update(losses)

    def sample_scores(self, batch: KeypointBatch, prediction: KeypointPrediction) -> dict[str, Tensor]:
        return self.judge.rows(batch, prediction, self.length_ends)

    def fit_baseline(self, batches: Iterable[KeypointBatch]) -> dict[str, Tensor]:
        places = [(batch.points - batch.region[:, None, :2]) / batch.region[:, None, 2:] for batch in batches]
        return {"mean_position": torch.cat(places).nanmean(0).nan_to_num(0.5)}

    def baseline(self, batch: KeypointBatch) -> KeypointPrediction | None:
        """Each keypoint at its mean place in the box or frame."""
        if "mean_position" not in self.baseline_state:
            return None
        places = self.baseline_state["mean_position"].to(batch.region)
        points = batch.region[:, None, :2] + places * batch.region[:, None, 2:]
        return self._measured(batch, points, torch.ones_like(points[..., 0]))

    def preview(self, batch: KeypointBatch, prediction: KeypointPrediction) -> dict[str, Tensor]:
        rows, colours = [], self.namer.colours
        for index, truth in enumerate(batch.truth[: self.preview_samples]):
            image, to_input = (
                drawing.middle_frame(batch.image[index]),
                np.linalg.inv(_square(batch.to_source[index])),
            )
            findings = self.namer.findings(batch, prediction, index)
            labels, found = (
                {name: [transform(to_input, line) for line in lines] for name, lines in shapes.items()}
                for shapes in (truth.shapes, findings.found)
            )
            captions = [(caption, transform(to_input, ends)) for caption, ends in findings.captions()]
            pictures = {
                "labels": drawing.overlay(image, labels, colours, least=384),
                "prediction": drawing.overlay(image, found, colours, captions, least=384),
                "heatmaps": drawing.overlay(
                    drawing.tinted(image, prediction.heatmaps[1][index], list(colours.values())),
                    {},
                    {},
                    least=384,
                ),
            }
            rows.append(panels(pictures))
        return {"keypoints": stacked(rows)}

    # Weights and exports.

    def example_inputs(self, count: int) -> tuple[Tensor, ...]:
        return (torch.rand(count, self.model.in_channels, 64, 96) - 0.5,)

    def signature(self) -> Signature:
        channels = f"0..1, channels: {', '.join(self.keypoint_names)}"
        return Signature(
            {"image": f"N x {self.model.in_channels} x H x W, pixel / 255 - 0.5"},
            {
                "heatmaps_quarter": f"N x K x H/4 x W/4 with cell i at position 4 i, {channels}",
                "heatmaps_half": "N x K x H/2 x W/2 with cell i at position 2 i, 0..1, the same channels",
            },
            SIZE_MULTIPLE,
        )

    @classmethod
    def recognise(cls, file: WeightsFile, args: Mapping[str, Any]) -> Imported | None:
        return published.recognise(file, args)

    def adapt_weights(self, state: dict[str, Tensor], args: Mapping[str, Any]) -> dict[str, Tensor]:
        old = [str(name) for name in args["keypoint_names"]]
        return published.carry_over(state, old, self.model.state_dict(), self.keypoint_names)

    @classmethod
    def prepare(cls, args: Mapping[str, Any], data: DataModule[Any, Any], run_dir: Path) -> dict[str, Any]:
        """Save a few held-out phantoms, so that the demo has something to predict on."""
        phantoms = [item for item in data.items.get("val", ()) if isinstance(item, PhantomItem)]
        if phantoms:
            write_phantoms(run_dir / "phantoms", phantoms[:DEMO_FRAMES_SAVED])
        return {}


def _square(to_source: Tensor) -> Array:
    return np.vstack([to_source.double().cpu().numpy(), [0, 0, 1]])
