"""The keypoints LightningModule."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torchmetrics import Metric

from taskzoo.core.bounds import Fraction, bounded
from taskzoo.core.data import DataModule
from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.pictures import stacked
from taskzoo.core.pipeline import batch_size_of
from taskzoo.core.published import Signature
from taskzoo.core.task import Task
from taskzoo.core.tiling import MAX_TILE
from taskzoo.core.tolerances import Limited
from taskzoo.datamodules.keypoints import KeypointData, demo, drawing
from taskzoo.datamodules.keypoints.batch import KeypointBatch, KeypointInput
from taskzoo.datamodules.keypoints.geometry import SIZE_MULTIPLE
from taskzoo.datamodules.keypoints.mirror import partners_for_flip_test
from taskzoo.datamodules.keypoints.settings import (
    AnimalCount,
    AnimalSize,
    build_settings,
    check_shared_keys,
    parse_colours,
)
from taskzoo.datamodules.keypoints.targets import TargetStyle
from taskzoo.errors import UserError
from taskzoo.losses import heatmap
from taskzoo.losses.weighted_sum import WeightedSum
from taskzoo.metrics.images import SampleMean
from taskzoo.tasks.keypoints import anatomy, checks, fine_tuning, grids, idle, published
from taskzoo.tasks.keypoints.animals import previews as animal_previews
from taskzoo.tasks.keypoints.animals.finder import Networks
from taskzoo.tasks.keypoints.animals.scores import AnimalScorer
from taskzoo.tasks.keypoints.animals.top_down import TopDown, pixels_of
from taskzoo.tasks.keypoints.baseline import Baselines
from taskzoo.tasks.keypoints.finder import ShapeFinder
from taskzoo.tasks.keypoints.findings import Namer
from taskzoo.tasks.keypoints.heart.chambers import choose_chambers
from taskzoo.tasks.keypoints.heart.scores import ChamberScorer
from taskzoo.tasks.keypoints.heatmaps import Heatmaps, by_stride
from taskzoo.tasks.keypoints.lengths import measured, training_errors
from taskzoo.tasks.keypoints.loss import HeatmapLoss
from taskzoo.tasks.keypoints.outputs.writer import KeypointWriter, OutputSettings
from taskzoo.tasks.keypoints.prediction import AnimalPrediction, KeypointPrediction, joined
from taskzoo.tasks.keypoints.previews import preview_row
from taskzoo.tasks.keypoints.protocol import HeatmapModel
from taskzoo.tasks.keypoints.scores import Scorer, score_names

EXAMPLE_SIZE = (64, 96)
TILE_STEP = 4 * SIZE_MULTIPLE
#: A share of an object's size.
Share = Annotated[float, Field(ge=1e-6, le=100)]
ERROR_SCORE = re.compile(r"(curve_)?error_px/.*|.*_(error|bias|sd)_(mm2?|px[23]?|ml|percent)", re.DOTALL)


class Keypoints(Task[KeypointBatch, Any]):
    """Predicts one heatmap for each named point or curve, and measures lengths between points.

    It answers with a `KeypointPrediction`, or under `animals` with an `AnimalPrediction`.

    Args:
        model: Any module that meets `HeatmapModel`.
        keypoint_names: The points and curves to find, in the order of the heatmaps. They come from the labels or
            the weights. Without either, they are numbered from 1.
        curve_names: Those of the names that are curves. They come from the labels, or else are the names that
            start with `curve-`.
        colours: The colours in pictures, as red, green and blue from 0 to 1: `{nose: [1, 0.5, 0]}`.
        framing: How an image reaches the network. `frame` keeps the size of its pixels, `fit` scales all of it to
            the crop, and `box` scales each object's box to the crop. `auto` goes by the labels.
        neighbour_offset: Above 0, the network also sees the frames this far before and after. The images' names
            must then end in the frame's number.
        targets: The Gaussians that the network learns to draw. `dot_sd` and `curve_sd` are their widths in heatmap
            cells. The other four shape the weights of the `sum` loss.
        losses: The weight of each loss; 0 only logs it, and `null` skips it. `clamp` is the squared error of the
            labelled keypoints' heatmaps, and `sum` the same with more weight near the labels. `kl` compares the
            heatmaps as distributions, which pulls hard on a map that is still empty.
        loss_keypoints: The names to train on, if not all.
        log_lengths: Whether to score the lengths on training batches too.
        lengths: The two ends of each length to measure: `{body: [nose, tail]}`. Without any, Unity's `lvid`,
            `septum` and `posterior_wall` are measured where their points exist.
        curve_anchors: The points that a curve must run through, in order: `{outline: [a, b, c]}`. Those of Unity's
            curves are built in. A curve without any follows the strongest ridge of its heatmap.
        min_confidence: A point or curve with less confidence counts as not found.
        pck_threshold: The error that `pck` allows, as a share of the longer side of the object's box, or else of
            the box around its labels.
        oks_sigmas: Each keypoint's sigma in the OKS scores: `{paw: 0.08}`. COCO's 17 are built in, and others
            have 0.05.
        tile: An image with a longer side, in pixels, goes through the network in tiles. Lower it to save memory.
        flip_test: Whether to average each answer with that for the mirrored image, at twice the cost. It needs
            weights that were trained with flips, or names in left and right pairs.
        skeleton: The pairs of points that pictures join, if not the labels' own: `[[nose, neck], [neck, tail]]`.
        output_formats: The formats in which `predict` also writes its answers as labels to correct.
        frames_to_correct: How many frames of each video go into those labels. The most doubtful are taken.
        smooth_frames: Each found point of a video moves to its median over this odd number of frames. That removes
            short jumps, and also trims a fast motion's extremes. Curves are not smoothed.
        animals: Finds several animals in each frame, and tracks them. Give their number if it is fixed, or else
            `auto`. `experiment=keypoints_animals` sets it, with a model that suits.
        animal_size: The diameter, in pixels, of the circle around an animal's centre that holds its points. It
            comes from the labels.
        centre_keypoints: The points whose mean is an animal's centre. They come from the labels.
        min_centre_confidence: A centre with less confidence is no animal. Lower it if animals are missed.
        track_gap: With `animals=auto`, a track ends after so many frames out of sight.
        data_skeleton: The labels' own skeleton. The data sets it.
        data_flip_pairs: The names that traded places when training flipped an image. The data sets it.
        data_individuals: What the labels' DeepLabCut project calls its animals. The data sets it.
        chambers: The heart chambers whose volumes and beats to measure: `{lv: {contour: CURVE}}`. An entry may also
            have `diameter`, `biplane`, `min_confidence` and `min_found`, which the heart's page describes.
        **shared: The arguments of every task, such as `ema_decay`.
    """

    model_protocol = HeatmapModel
    batch_type = KeypointBatch
    lead_metric = "error_px"
    higher_is_better = ("pck", "*detection_rate", "oks_*", "*_samples", "idf1")
    optional_metrics: ClassVar[tuple[str, ...]] = ("oks",)  # only COCO's labels have the boxes that it needs
    weight_readers = (published.unity_network, published.pose_network)
    inherited = ("neighbour_offset", "framing")
    carried = ("targets",)
    fixed_on_resume = ("keypoint_names", "curve_names", "animal_size", "centre_keypoints")
    baseline_name = "training mean"
    baseline_samples = 256
    preview_titles = ("keypoints",)
    prediction_units: ClassVar = {"points": "px", "lengths": "mm or px, as length_units says"}

    partners: Tensor
    length_ends: Tensor

    @bounded("task")
    def __init__(
        self,
        model: nn.Module,
        *,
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
        min_confidence: Fraction = 0.05,
        pck_threshold: Share = 0.05,
        oks_sigmas: Mapping[str, Share] | None = None,
        tile: Annotated[int, Field(ge=TILE_STEP, le=MAX_TILE, multiple_of=TILE_STEP)] = 1536,
        flip_test: bool = False,
        skeleton: Sequence[Sequence[str]] | None = None,
        output_formats: Sequence[Literal["coco", "dlc", "slp"]] = (),
        frames_to_correct: Annotated[int, Field(ge=1, le=10**9)] = 20,
        smooth_frames: Annotated[int, Field(ge=1, le=101)] = 1,
        animals: AnimalCount = None,
        animal_size: AnimalSize = None,
        centre_keypoints: Sequence[str] | None = None,
        min_centre_confidence: Fraction = 0.25,
        track_gap: Annotated[int, Field(ge=0, le=10**9)] = 50,
        data_skeleton: Sequence[Sequence[str]] | None = None,
        data_flip_pairs: Sequence[Sequence[str]] | None = None,
        data_individuals: Sequence[str] | None = None,
        chambers: Mapping[str, Any] | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(model, **shared)
        check_shared_keys(framing, neighbour_offset, animals)
        names = anatomy.choose_names(keypoint_names, model)
        self.in_channels = 9 if neighbour_offset else 3
        self.weighted = WeightedSum(losses, heatmap.TERMS, bool(self.extra_losses))
        computed = [*self.weighted.weights, *self.weighted.unweighted]
        checks.check_model(model, neighbour_offset, framing, computed, animals)
        sigmas = {str(name): sigma for name, sigma in (oks_sigmas or {}).items()}
        anatomy.named("task.oks_sigmas", list(sigmas), names)
        if curve_names is None:
            curve_names = [name for name in names if name.startswith("curve-")]
        curves = anatomy.named("task.curve_names", curve_names, names)
        points = [name for name in names if name not in curves]

        self.keypoint_names = names
        self.grid = grids.ModelGrid(model, len(names))
        self._has_linear_output = checks.has_linear_output(model)
        self.framing = framing
        self.neighbour_offset = neighbour_offset
        self.style = build_settings(TargetStyle, "task.targets", targets)
        self.objective = HeatmapLoss(computed, names, loss_keypoints)
        self.lengths = anatomy.choose_lengths(lengths, points)
        self.routes = anatomy.choose_routes(curve_anchors, curves, points)
        self.log_lengths = log_lengths
        self.min_confidence = min_confidence
        self.tile = tile
        #: With a writer, `predict` leaves tracing and lengths to the writer's threads, and so needs no host sync.
        self.has_writer = False
        self.finder = ShapeFinder(names, self.routes, self.style, min_confidence)
        scored = score_names(list(self.lengths), has_curves=bool(curves))
        self.chambers = choose_chambers(chambers, curves, self.lengths, bool(animals))
        of_chambers = ChamberScorer(self.chambers, names, self.lengths)
        self.scorer = Scorer(names, curves, scored, min_confidence, pck_threshold, sigmas, of_chambers)
        self.prediction_columns = dict.fromkeys(("points", "confidence"), list(names))
        self.top_down = None
        if animals:
            keys = (animals, animal_size, centre_keypoints, min_centre_confidence, track_gap)
            self.top_down = TopDown(model, self.scorer, self.style.dot_sd, tile, *keys)
        else:
            by_length = dict.fromkeys(("lengths", "length_confidence", "length_units"), list(self.lengths))
            self.prediction_columns |= {"heatmaps": list(names), **by_length}
        self.colours = parse_colours(colours)
        palette = drawing.palette(names, self.colours)
        if skeleton is None:
            skeleton = [bone for bone in data_skeleton or () if set(bone) <= set(points)]
        bones = anatomy.choose_skeleton(skeleton, points)
        self.namer = Namer(names, curves, self.lengths, min_confidence, palette, bones)
        self.outputs = OutputSettings(
            output_formats, frames_to_correct, smooth_frames, data_individuals or ()
        )
        self.flip_test = flip_test
        partners = partners_for_flip_test(names, data_flip_pairs) if flip_test else range(len(names))
        self.register_buffer("partners", torch.tensor(partners), persistent=False)
        ends = [[names.index(end) for end in pair] for pair in self.lengths.values()]
        self.register_buffer("length_ends", torch.tensor(ends).long().view(-1, 2), persistent=False)
        # Outside the engine, auto is not resolved. It means box where the labels have boxes.
        self.training_baselines = Baselines(
            names, curves, ends, sees_box=framing in ("box", "auto") and not animals
        )

    def idle_arguments(self) -> dict[str, str]:
        found = idle.of_targets(self.namer, "sum" in self.objective.terms)
        if self.log_lengths and not self.lengths:
            found["log_lengths"] = "There are no lengths. Name them with task.lengths, or leave it out."
        if not self.outputs.output_formats:
            found["frames_to_correct"] = "No labels to correct are written. Add 'task.output_formats=[dlc]'."
        return found | idle.of_animals(self.top_down) | idle.of_colours(self.namer, self.colours)

    def _heatmaps(self, image: Tensor) -> Heatmaps:
        return self.grid.run(self.network, image)

    # Training.

    def loss(self, batch: KeypointBatch) -> dict[str, Tensor]:
        heatmaps = self._heatmaps(batch.image)
        losses = self._mean_losses(batch, heatmaps)
        for name in self.weighted.unweighted:
            self.report(f"loss_{name}", losses[name])
        self.report("labels_cut_off", batch.cut.mean())
        if self.log_lengths and self.lengths:
            for name, error in training_errors(batch, heatmaps, self.finder, self.scorer, self.length_ends):
                self.report(name, error)
        return self.weighted(losses) | self._further_terms(batch, heatmaps)

    def validation_loss(self, batch: KeypointBatch, prediction: Any) -> dict[str, Tensor]:
        heatmaps = (
            self._heatmaps(batch.image) if self.top_down else by_stride(prediction.heatmaps, batch.image)
        )
        return self.weighted(self._mean_losses(batch, heatmaps)) | self._further_terms(batch, heatmaps)

    def _mean_losses(self, batch: KeypointBatch, heatmaps: Heatmaps) -> dict[str, Tensor]:
        return {name: each.mean() for name, each in self.objective.losses(batch, heatmaps).items()}

    def _further_terms(self, batch: KeypointBatch, heatmaps: Heatmaps) -> dict[str, Tensor]:
        terms = self.extra_terms(*self.objective.finest_pair(batch, heatmaps)) if self.extra_losses else {}
        return terms | self.top_down.loss(self.network, batch) if self.top_down else terms

    # Predicting.

    def predict(self, batch: KeypointBatch | KeypointInput) -> Any:
        if self.top_down:
            return self.top_down.find(self._networks(self.top_down), batch)
        shapes = self.finder.find(
            self._final_heatmaps, batch, self.tile, batch_size_of(self), not self.has_writer
        )
        none = shapes.confidence[:, :0]
        found = KeypointPrediction(shapes.points, shapes.confidence, none, none, [], (), ridges=shapes.ridges)
        if self.has_writer:
            return found
        found = self.finder.finish(batch, found._replace(heatmaps=shapes.heatmaps))
        return measured(batch, found, self.length_ends)

    def infer(self, batch: KeypointInput) -> Any:
        prediction = self.predict(batch)
        is_video = any(origin and origin.frames for origin in getattr(batch, "origin", None) or ())
        return prediction._replace(heatmaps=()) if is_video and not self.top_down else prediction

    def limited_results(self, batch: KeypointInput) -> list[Limited]:
        if self.top_down:
            return self.top_down.finder.limited(
                self._networks(self.top_down), pixels_of(batch), self.min_confidence
            )
        shapes = self.finder.find(self._final_heatmaps, batch, self.tile, batch_size_of(self), False)
        return self.finder.limited(shapes)

    def join_frames(self, batches: Iterator[Any]) -> Any:
        return (AnimalPrediction.joined if self.top_down else joined)(list(batches))

    def link_clips(self, clips: Sequence[Any], frames: Sequence[range]) -> Sequence[Any]:
        return self.top_down.linked(clips, frames) if self.top_down else clips

    def _networks(self, top_down: TopDown) -> Networks:
        return Networks(
            partial(top_down.centre_maps, self.network), self._final_heatmaps, batch_size_of(self)
        )

    def _final_heatmaps(self, image: Tensor) -> Heatmaps:
        heatmaps = self._heatmaps(image)
        if self.flip_test:
            heatmaps = grids.with_flip_test(heatmaps, self._heatmaps(image.flip(3)), self.partners)
        if self._has_linear_output:
            heatmaps = {stride: maps.clamp(0, 1) for stride, maps in heatmaps.items()}
        return heatmaps

    def writer(self, folder: OutputFolder) -> Writer:
        self.has_writer = True
        linking = self.top_down.linking if self.top_down else None
        return KeypointWriter(folder, self.finder, self.namer, self.outputs, linking, self.chambers)

    # Scoring.

    @classmethod
    def maximises(cls, metric: str) -> bool:
        # Users name keypoints and lengths, so error_px/soil_samples or oks_gap_error_mm could match a pattern.
        return super().maximises(metric) and not ERROR_SCORE.fullmatch(metric)

    @property
    def _active_scorer(self) -> Scorer | AnimalScorer:
        return self.top_down.scorer if self.top_down else self.scorer

    def build_metrics(self) -> dict[str, Metric]:
        logged = () if self.top_down else self.weighted.unweighted
        return self._active_scorer.build_metrics() | {f"loss_{name}": SampleMean() for name in logged}

    def update_metrics(self, metrics: Mapping[str, Metric], batch: KeypointBatch, prediction: Any) -> None:
        self._active_scorer.update(metrics, batch, prediction, self.length_ends)
        if not self.top_down and prediction.heatmaps and self.weighted.unweighted:
            losses = self.objective.losses(batch, by_stride(prediction.heatmaps, batch.image))
            for name in self.weighted.unweighted:
                metrics[f"loss_{name}"].update(losses[name])

    def sample_scores(self, batch: KeypointBatch, prediction: Any) -> dict[str, Tensor]:
        return self._active_scorer.rows(batch, prediction, self.length_ends)

    def metric_definitions(self) -> dict[str, str]:
        return self._active_scorer.definitions()

    def scored_inputs(self, batch: KeypointBatch) -> list[Tensor]:
        """Return what two runs must share to be comparable: the labels and the view, but not the scaled image."""
        return [
            batch.points,
            batch.absent,
            batch.frame_size,
            batch.spacing,
            self.training_baselines.views(batch),
        ]

    def fit_baseline(self, batches: Iterable[KeypointBatch]) -> dict[str, Tensor]:
        return self.training_baselines.fit(batches)

    def has_fitted_baseline(self) -> bool:
        return self.training_baselines.suits(self.baseline_state)

    def baselines(self, batch: KeypointBatch) -> dict[str, Any]:
        answers = self.training_baselines.answers(self.baseline_state, batch)
        return {
            name: AnimalPrediction.of_one(each) if self.top_down else each for name, each in answers.items()
        }

    def baseline(self, batch: KeypointBatch) -> Any:
        return self.baselines(batch).get(self.baseline_name)

    def preview(self, batch: KeypointBatch, prediction: Any) -> dict[str, Tensor]:
        row = animal_previews.preview_row if self.top_down else preview_row
        shown = range(min(len(batch.name), self.preview_samples))
        return {"keypoints": stacked([row(batch, prediction, index, self.namer) for index in shown])}

    def summary_pictures(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        return self.scorer.summary_pictures(rows)

    # Weights and exports.

    def example_inputs(self, count: int) -> tuple[Tensor, ...]:
        if self.top_down:
            raise UserError(
                "task.animals: ONNX holds one graph, and this model is two networks with a search between them. "
                "Export to .safetensors, which predict takes."
            )
        return (torch.rand(count, self.in_channels, *(self.grid.fixed_size or EXAMPLE_SIZE)) - 0.5,)

    @torch.no_grad()
    def signature(self) -> Signature:
        return self.grid.signature(
            self.network, self.example_inputs(1)[0].to(self.device), self.keypoint_names
        )

    def adapt_weights(self, state: dict[str, Tensor], args: Mapping[str, Any]) -> dict[str, Tensor]:
        return fine_tuning.match_by_name(self.model, state, args.get("keypoint_names"), self.keypoint_names)

    @classmethod
    def adapt_arguments(cls, args: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
        return fine_tuning.kept_arguments(args, earlier)

    @classmethod
    def prepare(cls, args: Mapping[str, Any], data: DataModule[Any, Any], run_dir: Path) -> dict[str, Any]:
        """Tell the model the crop's size, and save a few held-out phantoms for the demo to predict on."""
        demo.save_examples(run_dir, data.items.get("val", ()))
        return {"data_crop_size": list(data.crop)} if isinstance(data, KeypointData) else {}
