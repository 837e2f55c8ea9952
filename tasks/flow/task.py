"""The optical flow task."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import Metric

from taskzoo.core.bounds import MAX_WIDTH, FloatOrInfinity
from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.pictures import panels, stacked
from taskzoo.core.protocols import offers
from taskzoo.core.published import Imported, Signature
from taskzoo.core.task import Task
from taskzoo.core.tiling import check_tiling, run_tiled
from taskzoo.datamodules.flow import FlowBatch, FlowInput
from taskzoo.datamodules.flow.pictures import flow_colours
from taskzoo.datamodules.flow.winds import CONVERSIONS, equalise
from taskzoo.errors import UserError, check_choice, check_within
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.losses.flow import DISTANCES, mask_truth, multiscale_loss, sequence_loss
from taskzoo.metrics.flow import RATES, FlowErrors, WindError, error_sums, wind_sums
from taskzoo.models.flow_output import FlowOutput
from taskzoo.models.flownet import pretrained as flownet
from taskzoo.models.raft import pretrained as raft
from taskzoo.tasks.flow.protocol import (
    AdaptsWeights,
    FixedChannels,
    FlowModel,
    Iterative,
    Staged,
    checked_flow,
    checked_output,
    opts_into,
)
from taskzoo.tasks.flow.steady_flow import fit_mean_flow
from taskzoo.tasks.flow.writer import FlowWriter

MAX_ITERATIONS = 1000
MAX_LENGTH = 10**9
#: Above 1, earlier stages weigh more than the final flow.
MAX_GAMMA = 2


class OpticalFlow(Task[FlowBatch, Tensor]):
    """Trains a model on pairs of frames. Predictions are N x 2 x H x W, in pixels: x, then y.

    Args:
        model: Any module that meets `FlowModel`.
        channels: The channels of each frame. None takes the model's, or 3 if it does not say.
        iterations: How often an `Iterative` model, such as RAFT, refines its flow.
        train_iterations: The same in training. None means `iterations`.
        loss: The distance from the true flow: `l1`, `l2`, `charbonnier` or `rmsvd`.
        gamma: The weight of each full-size stage against the next.
        max_flow: The length in pixels from which true flow is left out of the loss. None keeps all, as
            the loss on a pyramid always does.
        wind_conversion: How winds become flow, `spherical` or `windflow`.
        tile: A frame with more pixels than a square of this side is predicted in such squares. None runs
            whole frames.
        tile_overlap: How many pixels neighbouring tiles share.
        shared: The arguments of every task, such as `ema_decay` and `extra_losses`.
    """

    model_protocol = FlowModel
    batch_type = FlowBatch
    lead_metric = "epe"
    higher_is_better = ("within_*",)
    optional_metrics: ClassVar[tuple[str, ...]] = ("rmsvd",)  # only winds have it
    inherited = ("channels", "wind_conversion")
    baseline_name = "zero flow"
    baseline_samples = 16  # only to see whether their mean flow would be a harder baseline
    preview_titles = ("flow",)

    def __init__(
        self,
        model: nn.Module,
        channels: int | None = None,
        iterations: int = 12,
        train_iterations: int | None = None,
        loss: str = "l1",
        gamma: float = 0.8,
        max_flow: FloatOrInfinity | None = 400.0,
        wind_conversion: str = "spherical",
        tile: int | None = 768,
        tile_overlap: int = 128,
        **shared: Any,
    ) -> None:
        super().__init__(model, **shared)
        if offers(model, FixedChannels):
            if channels not in (None, model.channels):
                name = type(model).__name__
                raise UserError(
                    f"task.channels={channels}, but {name}.channels is {model.channels}. Make them equal."
                )
            channels = model.channels
        self.channels = 3 if channels is None else channels
        check_within("task.channels", self.channels, 1, MAX_WIDTH)
        self.iterations = iterations
        self.train_iterations = iterations if train_iterations is None else train_iterations
        check_within("task.iterations", iterations, 1, MAX_ITERATIONS)
        check_within("task.train_iterations", self.train_iterations, 1, MAX_ITERATIONS)
        check_within("task.gamma", gamma, 0, MAX_GAMMA)
        check_choice("task.loss", loss, DISTANCES)
        check_choice("task.wind_conversion", wind_conversion, CONVERSIONS)
        if max_flow is not None and not max_flow > 0:
            raise UserError(f"task.max_flow={max_flow} must be above 0 pixels; null keeps all flow.")
        if max_flow is not None and max_flow != math.inf:
            check_within("task.max_flow", max_flow, 0, MAX_LENGTH)
        check_tiling(tile, tile_overlap)
        if taken := self.extra_losses.keys() & {"sequence", "multiscale", "final"}:
            raise UserError(
                f"task.losses.{min(taken)} is the name of one of flow's own terms. Choose another."
            )
        self.distance = DISTANCES[loss]
        self.gamma = gamma
        self.max_flow = max_flow
        self.wind_conversion = wind_conversion
        self.tile = tile
        self.tile_overlap = tile_overlap
        self._is_iterative = opts_into(model, Iterative, "iterated_flow")
        self._is_staged = opts_into(model, Staged, "staged_flow")

    def forward(self, *frames: Tensor) -> Tensor:
        flow = self.network(*frames, self.iterations) if self._is_iterative else self.network(*frames)
        return checked_flow(self.network, frames[0], flow)

    # Training.

    def loss(self, batch: FlowBatch) -> dict[str, Tensor]:
        output = self._training_output(batch.first, batch.second)
        error = torch.hypot(*(output.flow.detach() - batch.flow).unbind(1))
        self.report("epe", error.where(batch.valid, 0).sum() / batch.valid.sum())
        return self._stage_terms(output, batch) | self._masked_extra_terms(output.flow, batch)

    def _training_output(self, first: Tensor, second: Tensor) -> FlowOutput:
        network: Any = self.network
        if self._is_iterative:
            return checked_output(network, first, network.iterated_flow(first, second, self.train_iterations))
        if self._is_staged:
            return checked_output(network, first, network.staged_flow(first, second))
        flow = self.forward(first, second)
        return FlowOutput(flow, stages=[flow])

    def _stage_terms(self, output: FlowOutput, batch: FlowBatch) -> dict[str, Tensor]:
        truth = (batch.flow, batch.valid)
        if output.pyramid_stride is None:
            return {
                "sequence": sequence_loss(output.stages, *truth, self.distance, self.gamma, self.max_flow)
            }
        finest_first = output.stages[::-1]
        return {"multiscale": multiscale_loss(finest_first, *truth, self.distance, output.pyramid_stride)}

    def _masked_extra_terms(self, flow: Tensor, batch: FlowBatch) -> dict[str, Tensor]:
        """Return the user's own losses, with both flows zero wherever the truth does not count."""
        if not self.extra_losses:
            return {}
        truth, weight = mask_truth(batch.flow, batch.valid, self.max_flow)
        return self.extra_terms(flow.where(weight > 0, 0), truth)

    def adapt_weights(self, state: dict[str, Tensor], args: Mapping[str, Any]) -> dict[str, Tensor]:
        return self.model.adapt_weights(state) if offers(self.model, AdaptsWeights) else state

    # Scoring.

    def predict(self, batch: FlowBatch | FlowInput) -> Tensor:
        height, width = batch.first.shape[2:]
        if self.tile is None or height * width <= self.tile**2:
            return self.forward(batch.first, batch.second)
        function = self._forward_equalised if _has_winds(batch) else self.forward
        return run_tiled(function, (batch.first, batch.second), self.tile, self.tile_overlap)

    def _forward_equalised(self, first: Tensor, second: Tensor) -> Tensor:
        """Training equalises each patch, so a tile of a global frame gets its own contrast as well."""
        pairs = torch.stack([first[:, 0], second[:, 0]], 1).cpu().numpy()
        images = torch.stack([torch.from_numpy(equalise(pair)) for pair in pairs], 1).to(first)
        return self.forward(*images[:, :, None].expand(-1, -1, first.shape[1], -1, -1))

    def validation_loss(self, batch: FlowBatch, prediction: Tensor) -> dict[str, Tensor]:
        # Only the final flow is scored, because the stages would take a second pass that could not be tiled.
        final = sequence_loss([prediction], batch.flow, batch.valid, self.distance, max_flow=self.max_flow)
        return {"final": final} | self._masked_extra_terms(prediction, batch)

    def build_metrics(self) -> dict[str, Metric]:
        return {"errors": FlowErrors(), "rmsvd": WindError()}

    def update_metrics(self, metrics: Mapping[str, Metric], batch: FlowBatch, prediction: Tensor) -> None:
        metrics["errors"].update(prediction, batch.flow, batch.valid, batch.per_image)
        if _has_winds(batch):
            metrics["rmsvd"].update(prediction, batch.flow, batch.valid, batch.wind_scale)

    def sample_scores(self, batch: FlowBatch, prediction: Tensor) -> dict[str, Tensor]:
        sums, counts = error_sums(prediction, batch.flow, batch.valid)
        scores = dict(zip(("epe", *RATES), sums.T / counts, strict=True))
        if _has_winds(batch):
            squares, pixels = wind_sums(prediction, batch.flow, batch.valid, batch.wind_scale)
            scores["rmsvd"] = (squares / pixels).sqrt()
        return scores

    def fit_baseline(self, batches: Iterable[FlowBatch]) -> dict[str, Tensor]:
        return {"mean_flow": fit_mean_flow(batches)}

    def baseline(self, batch: FlowBatch) -> Tensor:
        return torch.zeros_like(batch.flow)

    def preview(self, batch: FlowBatch, prediction: Tensor) -> dict[str, Tensor]:
        rows = []
        for index in range(min(len(prediction), self.preview_samples)):
            flow = prediction[index]
            truth = batch.flow[index]
            valid = batch.valid[index]
            everywhere = torch.ones_like(valid)
            ours, true = flow_colours(torch.stack([flow, truth]), torch.stack([everywhere, valid]))
            error = torch.hypot(*(flow - truth)).where(valid, 0)[None]
            white = float(torch.hypot(*truth).max().clamp(min=1))
            frames = {"first": batch.first[index], "second": batch.second[index]}
            rows.append(
                panels(frames | {"ours": ours, "truth": true, f"error 0-{white:.0f} px": error / white})
            )
        return {"flow": stacked(rows)}

    # Predicting and exporting.

    def writer(self, folder: OutputFolder) -> Writer:
        return FlowWriter(folder, self.wind_conversion)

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

    @classmethod
    def recognise(cls, file: WeightsFile, args: Mapping[str, Any]) -> Imported | None:
        return raft.recognise(file) or flownet.recognise(file)


def _has_winds(batch: FlowBatch | FlowInput) -> bool:
    """Whether the batch can turn flow into m/s. Photos and training crops come with no rows of `wind_scale`."""
    return batch.wind_scale.numel() > 0
