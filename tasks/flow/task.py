"""The optical flow task."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import Metric

from taskzoo.core.bounds import MAX_STEPS, FloatOrInfinity, Width, bounded
from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.pictures import stacked
from taskzoo.core.pipeline import batch_size_of
from taskzoo.core.protocols import offers
from taskzoo.core.published import Signature
from taskzoo.core.step.loop import datamodule_of
from taskzoo.core.task import Task
from taskzoo.core.tiling import check_tiling
from taskzoo.core.tolerances import Limited
from taskzoo.datamodules.flow import FlowData
from taskzoo.datamodules.flow.batch import UNSUPERVISED, FlowBatch, FlowInput
from taskzoo.datamodules.flow.netcdf.series import Window
from taskzoo.errors import UserError, check_within
from taskzoo.losses.flow import mask_truth
from taskzoo.models.flow_output import FlowOutput
from taskzoo.models.flownet import FlowNetS
from taskzoo.models.flownet import pretrained as flownet
from taskzoo.models.maskflownet import MaskFlowNet
from taskzoo.models.maskflownet import pretrained as maskflownet
from taskzoo.models.pwcnet import PWCNet
from taskzoo.models.pwcnet import pretrained as pwcnet
from taskzoo.models.raft import pretrained as raft
from taskzoo.models.sea_raft import pretrained as sea_raft
from taskzoo.tasks.flow import protocol, scores
from taskzoo.tasks.flow.baselines import CLASSICAL_METHODS, fit_means, mean_name, steady_flow
from taskzoo.tasks.flow.confidence import occlusion, uncertainty
from taskzoo.tasks.flow.inference import Network, run_on_frames
from taskzoo.tasks.flow.loss import TERMS, FlowLoss, both_ways
from taskzoo.tasks.flow.previews import preview_row
from taskzoo.tasks.flow.vectors import VectorSettings
from taskzoo.tasks.flow.writer import FlowWriter

Iterations = Annotated[int, Field(ge=1, le=1000)]


class OpticalFlow(Task[FlowBatch, Tensor]):
    """Trains a model on pairs of frames. Predictions are N x 2 x H x W, in pixels: x, then y.

    Args:
        model: Any module that meets `FlowModel`.
        channels: 1 for grey frames or 3 for RGB; the data is converted. None takes what the weights have, or else 3
            for images and 1 for NetCDF.
        iterations: How often RAFT, SEA-RAFT or PIVNet refines its flow. More are slower, and usually more exact.
            None takes 12, 4 and 6 for these.
        train_iterations: The same in training. None takes `task.iterations`.
        loss: A distance from the true flow, of which `l2` is the end-point error and `rmsvd` is for winds, or
            `unsupervised`, which needs no truth. `auto` is `mixture` for SEA-RAFT, and otherwise `l1`.
        gamma: The weight in the loss of each iteration against the next.
        max_flow: True flow of this many pixels or more is not trained on. None keeps all, as PWC-Net, MaskFlowNet
            and FlowNetS always do.
        wind_conversion: `spherical` divides each wind by a pixel's extent along it. `windflow`, which WindFlow's
            weights select, divides both by its width, and so is wrong by 1 / cos(latitude) for the northward one.
        output_formats: What `predict` writes for images: `flo`, and PIV's vectors as `netcdf` or `openpiv`. An empty
            list means `flo`, or all three where the data has a scale or a mask.
        vector_step: The pixels between PIV's vectors. Each is the mean flow of its square.
        outlier_threshold: A vector is flagged if its residual in the normalised median test, with a noise level of
            0.1 px, exceeds this. None tests nothing.
        min_correlation: A vector is flagged if the frames correlate less than this along it. None tests nothing.
        tile: A frame with more pixels than a square of this side is predicted in such squares. None runs whole frames.
        tile_overlap: How many pixels neighbouring tiles share.
        frame_scale: Outside training, the model sees the frames resized by this factor. The flow is still in the
            input's pixels.
        smoothness: The weight of smooth flow against matching frames, in the unsupervised loss.
        smoothness_order: 1 favours constant flow, and 2 flow that changes linearly.
        visibility: The pixels that the unsupervised loss counts: those that the backward flow reaches (`splat`),
            those that it leads back to (`consistency`), or `all`.
        visibility_from: Before this step, it counts all pixels.
        confidence: The maps that `predict` adds: `occlusion` for any model, and SEA-RAFT's `uncertainty`.
        classical_method: The baseline that matches the frames: OpenCV's `dis`, or PIV's `cross_correlation`.
        shared: The arguments of every task, such as `ema_decay` and `extra_losses`.
    """

    model_protocol = protocol.FlowModel
    batch_type = FlowBatch
    training_only = ("train_iterations",)
    lead_metric = "epe"
    higher_is_better = ("within_*",)
    optional_metrics: ClassVar[tuple[str, ...]] = ("errors", "rmsvd")  # they need true flow, and true winds
    # SEA-RAFT comes before RAFT, because its files also have RAFT's tensor names.
    weight_readers = tuple(family.recognise for family in (sea_raft, raft, flownet, pwcnet, maskflownet))
    inherited = ("channels", "wind_conversion")
    carried = ("iterations", "frame_scale", "tile", "tile_overlap", "classical_method")
    baseline_name = "zero flow"
    baseline_samples = 16
    preview_titles = ("flow",)
    prediction_units = dict.fromkeys(("flow", "uncertainty"), "px")
    prediction_columns: ClassVar = {"flow": ["x", "y"]}

    @bounded("task")
    def __init__(
        self,
        model: nn.Module,
        *,
        channels: Width | None = None,
        iterations: Iterations | None = 12,
        train_iterations: Iterations | None = None,
        loss: Literal["auto", "mixture", "l1", "l2", "charbonnier", "rmsvd", "unsupervised"] = "l1",
        gamma: Annotated[float, Field(ge=0, le=2)] = 0.8,
        max_flow: Annotated[FloatOrInfinity, Field(gt=0)] | None = 400.0,
        wind_conversion: Literal["spherical", "windflow"] = "spherical",
        output_formats: Sequence[Literal["flo", "netcdf", "openpiv"]] = (),
        vector_step: Annotated[int, Field(ge=1, le=1024)] = 8,
        outlier_threshold: Annotated[float, Field(gt=0, le=1000)] | None = 2.0,
        min_correlation: Annotated[float, Field(gt=0, lt=1)] | None = 0.25,
        tile: int | None = 768,
        tile_overlap: int = 128,
        frame_scale: Annotated[float, Field(ge=0.01, le=4)] = 1.0,
        smoothness: Annotated[float, Field(ge=0, le=10_000)] = 2.5,
        smoothness_order: Literal[1, 2] = 1,
        visibility: Literal["splat", "consistency", "all"] = "splat",
        visibility_from: Annotated[int, Field(ge=0, le=MAX_STEPS)] = 0,
        confidence: Sequence[Literal["occlusion", "uncertainty"]] = (),
        classical_method: Literal["dis", "cross_correlation"] = "dis",
        **shared: Any,
    ) -> None:
        super().__init__(model, **shared)
        self.channels = protocol.channels_for(model, channels)
        usual_iterations = model.usual_iterations if offers(model, protocol.UsualIterations) else 12
        self.iterations = usual_iterations if iterations is None else iterations
        self.train_iterations = self.iterations if train_iterations is None else train_iterations
        if max_flow is not None and max_flow != math.inf:
            check_within("task.max_flow", max_flow, 0, 10**9)
        check_tiling(tile, tile_overlap)
        if taken := self.extra_losses.keys() & TERMS:
            raise UserError(
                f"task.losses.{min(taken)} is the name of one of flow's own terms. Choose another."
            )
        self.objective = FlowLoss(
            loss, gamma, max_flow, smoothness, smoothness_order, visibility, visibility_from
        )
        self.vectors = VectorSettings(tuple(output_formats), vector_step, outlier_threshold, min_correlation)
        self.tile = tile
        self.tile_overlap = tile_overlap
        self.frame_scale = frame_scale
        self.wind_conversion = wind_conversion
        self.confidence = tuple(confidence)
        self.classical_method = classical_method
        self._is_iterative = protocol.opts_into(model, protocol.Iterative, "iterated_flow")
        self._is_staged = protocol.opts_into(model, protocol.Staged, "staged_flow")
        self._finds_hidden_pixels = visibility_from == 0

    def idle_arguments(self) -> dict[str, str]:
        is_pyramid = isinstance(self.model, FlowNetS | PWCNet | MaskFlowNet)
        idle = self.objective.idle_arguments(self._is_iterative or (self._is_staged and not is_pyramid))
        if not self._is_iterative:
            cause = f"{type(self.model).__name__} does not refine its flow, as RAFT does. Leave it out."
            idle |= dict.fromkeys(("iterations", "train_iterations"), cause)
        if self.tile is None:
            idle["tile_overlap"] = "task.tile=null runs whole frames. Leave it out."
        if self.extra_losses:
            idle.pop("max_flow", None)  # it also masks the flows that the user's losses get
        if isinstance(self.data_for_inputs, FlowData):
            idle |= self.vectors.idle_arguments(self.data_for_inputs.setups())
        return idle

    def forward(self, *frames: Tensor) -> Tensor:
        flow = self.network(*frames, self.iterations) if self._is_iterative else self.network(*frames)
        return protocol.checked_flow(self.network, frames[0], flow)

    def _whole_output(self, first: Tensor, second: Tensor, iterations: int) -> FlowOutput:
        network: Any = self.network
        if self._is_iterative:
            return protocol.checked_output(network, first, network.iterated_flow(first, second, iterations))
        if self._is_staged:
            return protocol.checked_output(network, first, network.staged_flow(first, second))
        flow = self.forward(first, second)
        return FlowOutput(flow, stages=[flow])

    # Training.

    def set_phase(self, step: int) -> bool:
        self._finds_hidden_pixels = step >= self.objective.visibility_from
        return self._finds_hidden_pixels

    def loss(self, batch: FlowBatch) -> dict[str, Tensor]:
        if self.objective.is_unsupervised:
            output = self._whole_output(*both_ways(batch.first, batch.second), self.train_iterations)
            terms = self.objective.unsupervised(output, batch, self._finds_hidden_pixels)
        else:
            output = self._whole_output(batch.first, batch.second, self.train_iterations)
            terms = self.objective.supervised(output, batch)
        flow = output.flow[: len(batch.first)]
        error = torch.hypot(*(flow.detach() - batch.flow).unbind(1))
        self.report("epe", error.where(batch.valid, 0).sum() / batch.valid.sum())
        return terms | self._masked_extra_terms(flow, batch)

    def _masked_extra_terms(self, flow: Tensor, batch: FlowBatch) -> dict[str, Tensor]:
        """Return the user's own losses, with both flows zero wherever the truth does not count."""
        if not self.extra_losses:
            return {}
        truth, weight = mask_truth(batch.flow, batch.valid, self.objective.max_flow)
        return self.extra_terms(flow.where(weight > 0, 0), truth)

    def adapt_weights(self, state: dict[str, Tensor], args: Mapping[str, Any]) -> dict[str, Tensor]:
        return self.model.adapt_weights(state) if offers(self.model, protocol.AdaptsWeights) else state

    # Scoring.

    @classmethod
    def lead_metric_for(cls, args: Mapping[str, Any]) -> str:
        return "photometric" if args.get("loss") == UNSUPERVISED else cls.lead_metric

    def predict(self, batch: FlowBatch | FlowInput) -> Tensor:
        return self._run(self.forward, batch)

    def _run(self, network: Network, batch: FlowBatch | FlowInput) -> Tensor:
        return run_on_frames(
            network, batch, self.tile, self.tile_overlap, self.frame_scale, batch_size_of(self)
        )

    def validation_loss(self, batch: FlowBatch, prediction: Tensor) -> dict[str, Tensor]:
        return self.objective.of_final_flow(prediction, batch) | self._masked_extra_terms(prediction, batch)

    def build_metrics(self) -> dict[str, Metric]:
        return scores.build_metrics(self.objective.is_unsupervised)

    def update_metrics(self, metrics: Mapping[str, Metric], batch: FlowBatch, prediction: Tensor) -> None:
        scores.update_metrics(metrics, batch, prediction, self.objective.is_unsupervised)

    def sample_scores(self, batch: FlowBatch, prediction: Tensor) -> dict[str, Tensor]:
        return scores.sample_scores(batch, prediction, self.objective.is_unsupervised)

    def scored_inputs(self, batch: FlowBatch) -> list[Tensor]:
        inputs = [batch.first, batch.second, batch.flow, batch.valid, batch.wind_scale]
        return [each for each in inputs if each is not None]

    def fit_baseline(self, batches: Iterable[FlowBatch]) -> dict[str, Tensor]:
        return fit_means(batches)

    def has_fitted_baseline(self) -> bool:
        """Weights that were trained on photos have no mean wind, and those for winds no mean flow."""
        if not (data := datamodule_of(self)):
            return super().has_fitted_baseline()
        return all(
            mean_name(isinstance(item, Window)) in self.baseline_state
            for item in data.items.get("val", [])[:1]
        )

    def baseline(self, batch: FlowBatch) -> Tensor:
        return torch.zeros_like(batch.flow)

    def baselines(self, batch: FlowBatch) -> dict[str, Tensor]:
        name, method = CLASSICAL_METHODS[self.classical_method]
        answers = super().baselines(batch) | {name: method(batch)}
        steady = steady_flow(self.baseline_state, batch)
        return answers if steady is None else answers | {"mean flow": steady}

    def preview(self, batch: FlowBatch, prediction: Tensor) -> dict[str, Tensor]:
        count = min(len(prediction), self.preview_samples)
        return {"flow": stacked([preview_row(batch, prediction, index) for index in range(count)])}

    # Predicting and exporting.

    def infer(self, batch: FlowInput) -> Tensor | FlowOutput:
        """Return the flow or, with `confidence`, a `FlowOutput` whose extras are those maps."""
        if not self.confidence:
            return self.predict(batch)
        answer, *backward = self._passes(batch)
        flow = answer[:, :2]
        maps = {"uncertainty": answer[:, 2:]} if "uncertainty" in self.confidence else {}
        if backward:
            maps["occlusion"] = occlusion(flow, backward[0])
        return FlowOutput(flow, stages=[flow], extras=maps)

    def limited_results(self, batch: FlowInput) -> list[Limited]:
        """Occlusion is a threshold on the flows both ways, so those are limited in its place."""
        return list(map(Limited.positions, self._passes(batch)))

    def _passes(self, batch: FlowInput) -> list[Tensor]:
        """Return the flow with any uncertainty as its third channel, and for occlusion the backward flow."""
        network = self._with_uncertainty if "uncertainty" in self.confidence else self.forward
        answers = [self._run(network, batch)]
        if "occlusion" in self.confidence:
            answers.append(self.predict(batch._replace(first=batch.second, second=batch.first)))
        return answers

    def _with_uncertainty(self, first: Tensor, second: Tensor) -> Tensor:
        output = self._whole_output(first, second, self.iterations)
        return torch.cat([output.flow, uncertainty(self.network, output, self.objective.loss)], 1)

    def writer(self, folder: OutputFolder) -> Writer:
        setups = self.data_for_inputs.setups() if isinstance(self.data_for_inputs, FlowData) else {}
        return FlowWriter(folder, self.wind_conversion, self.vectors, setups)

    def example_inputs(self, count: int) -> tuple[Tensor, ...]:
        # The export is checked on these frames, also after resizing, so they are a smooth texture that moves.
        # Between frames that do not match, a trained RAFT amplifies float32's rounding to whole pixels.
        texture = torch.rand(count, self.channels, 32, 48, device=self.device)
        first = functional.interpolate(texture, scale_factor=4, mode="bilinear")
        return first, first.roll((2, 3), (2, 3))

    def signature(self) -> Signature:
        image = f"N x {self.channels} x H x W in 0..1" + (", RGB" if self.channels == 3 else "")
        flow = "N x 2 x H x W in pixels, x then y: first at p matches second at p + flow(p)"
        return Signature({"first": image, "second": image}, {"flow": flow}, size_multiple=1)
