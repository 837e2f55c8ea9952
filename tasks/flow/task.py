"""The optical flow task."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchmetrics import Metric

from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.pictures import panels, stacked
from taskzoo.core.published import Imported, Signature
from taskzoo.core.task import Task
from taskzoo.core.tiling import check_tiling, run_tiled
from taskzoo.datamodules.flow import FlowBatch, FlowInput
from taskzoo.datamodules.flow.pictures import flow_colours
from taskzoo.datamodules.flow.winds import CONVERSIONS, equalise
from taskzoo.errors import UserError, check_at_least, check_choice
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.losses.flow import DISTANCES, multiscale_loss, sequence_loss
from taskzoo.metrics.flow import RATES, FlowErrors, WindError, error_sums, wind_sums
from taskzoo.models.flownet import FINEST_STRIDE, FlowNetS
from taskzoo.models.raft import RAFT
from taskzoo.tasks.flow import published
from taskzoo.tasks.flow.writer import FlowWriter


class OpticalFlow(Task[FlowBatch, Tensor, RAFT | FlowNetS]):
    """Predictions are N x 2 x H x W, in pixels: along columns, then along rows.

    `iterations`, `train_iterations`, `gamma` and `max_flow` concern RAFT. A frame with more pixels than a
    square of side `tile` is predicted in such squares.
    """

    batch_type = FlowBatch
    lead_metric = "epe"
    higher_is_better = ("within_*",)
    inherited = ("channels", "wind_conversion")
    baseline_name = "zero flow"
    preview_titles = ("flow",)

    def __init__(
        self,
        model: RAFT | FlowNetS,
        channels: int | None = None,
        iterations: int = 12,
        train_iterations: int | None = None,
        loss: str = "l1",
        gamma: float = 0.8,
        max_flow: float | None = 400.0,
        wind_conversion: str = "spherical",
        tile: int | None = 768,
        tile_overlap: int = 128,
        **shared: Any,
    ) -> None:
        super().__init__(model, **shared)
        self.channels = model.channels
        self.iterations = iterations
        self.train_iterations = iterations if train_iterations is None else train_iterations
        check_choice("task.channels", channels, (None, model.channels))
        check_at_least("task.iterations", iterations)
        check_at_least("task.train_iterations", self.train_iterations)
        check_choice("task.loss", loss, DISTANCES)
        check_choice("task.wind_conversion", wind_conversion, CONVERSIONS)
        if max_flow is not None and not max_flow > 0:
            raise UserError(f"task.max_flow={max_flow} must be above 0 pixels; null keeps all flow.")
        check_tiling(tile, tile_overlap)
        self.distance, self.gamma, self.max_flow = DISTANCES[loss], gamma, max_flow
        self.wind_conversion, self.tile, self.tile_overlap = wind_conversion, tile, tile_overlap

    # Training.

    def loss(self, batch: FlowBatch) -> dict[str, Tensor]:
        truth = batch.flow, batch.valid
        if isinstance(self.model, FlowNetS):
            scales = self.network(batch.first, batch.second, all_outputs=True)
            return {"multiscale": multiscale_loss(scales, *truth, self.distance, FINEST_STRIDE)}
        flows = self.network(batch.first, batch.second, self.train_iterations, all_outputs=True)
        error, known = torch.hypot(*(flows[-1].detach() - batch.flow).unbind(1)), batch.valid
        self.report("epe", error.where(known, 0).sum() / known.sum())
        return {"sequence": sequence_loss(flows, *truth, self.distance, self.gamma, self.max_flow)}

    def adapt_weights(self, state: dict[str, Tensor], args: Mapping[str, Any]) -> dict[str, Tensor]:
        return published.adapt_channels(state, self.channels)

    # Scoring.

    def forward(self, *frames: Tensor) -> Tensor:
        options = {} if isinstance(self.model, FlowNetS) else {"iterations": self.iterations}
        flow: Tensor = self.network(*frames, **options)
        return flow

    def predict(self, batch: FlowBatch | FlowInput) -> Tensor:
        height, width = batch.first.shape[2:]
        if self.tile is None or height * width <= self.tile**2:
            return self.forward(batch.first, batch.second)
        function = self._forward_equalised if batch.wind_scale.numel() else self.forward
        return run_tiled(function, (batch.first, batch.second), self.tile, self.tile_overlap)

    def _forward_equalised(self, first: Tensor, second: Tensor) -> Tensor:
        """Training equalises each patch, so a tile of a global frame gets its own contrast as well."""
        pairs = torch.stack([first[:, 0], second[:, 0]], 1).cpu().numpy()
        images = torch.stack([torch.from_numpy(equalise(pair)) for pair in pairs], 1).to(first)
        return self.forward(*images[:, :, None].expand(-1, -1, self.channels, -1, -1))

    def validation_loss(self, batch: FlowBatch, prediction: Tensor) -> dict[str, Tensor]:
        # The final flow alone: the other outputs would take a second pass, which could not be tiled.
        final = sequence_loss([prediction], batch.flow, batch.valid, self.distance, max_flow=self.max_flow)
        return {"final": final}

    def build_metrics(self) -> dict[str, Metric]:
        return {"errors": FlowErrors(), "rmsvd": WindError()}

    def update_metrics(self, metrics: Mapping[str, Metric], batch: FlowBatch, prediction: Tensor) -> None:
        metrics["errors"].update(prediction, batch.flow, batch.valid, batch.per_image)
        if batch.wind_scale.numel():
            metrics["rmsvd"].update(prediction, batch.flow, batch.valid, batch.wind_scale)

    def sample_scores(self, batch: FlowBatch, prediction: Tensor) -> dict[str, Tensor]:
        sums, counts = error_sums(prediction, batch.flow, batch.valid)
        scores = dict(zip(("epe", *RATES), sums.T / counts, strict=True))
        if batch.wind_scale.numel():
            scores["rmsvd"] = torch.div(
                *wind_sums(prediction, batch.flow, batch.valid, batch.wind_scale)
            ).sqrt()
        return scores

    def baseline(self, batch: FlowBatch) -> Tensor:
        return torch.zeros_like(batch.flow)

    def preview(self, batch: FlowBatch, prediction: Tensor) -> dict[str, Tensor]:
        rows = []
        for index in range(min(len(prediction), self.preview_samples)):
            flow, truth, valid = prediction[index], batch.flow[index], batch.valid[index]
            ours, true = flow_colours(torch.stack([flow, truth]), torch.stack([valid | True, valid]))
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
        # A smooth texture that moves, so that it still matches once resized. Between frames that do not,
        # a trained RAFT amplifies float32's rounding to whole pixels.
        texture = torch.rand(count, self.channels, 32, 48, device=self.device)
        first = functional.interpolate(texture, scale_factor=4, mode="bilinear")
        return first, first.roll((2, 3), (2, 3))

    def signature(self) -> Signature:
        image = f"N x {self.channels} x H x W in 0..1" + (", RGB" if self.channels == 3 else "")
        flow = "N x 2 x H x W in pixels, x then y: first at p matches second at p + flow(p)"
        return Signature({"first": image, "second": image}, {"flow": flow}, size_multiple=1)

    @classmethod
    def recognise(cls, file: WeightsFile, args: Mapping[str, Any]) -> Imported | None:
        return published.recognise(file)
