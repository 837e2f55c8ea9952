"""The scores of a flow: against the truth where there is one, and against the frames."""

from collections.abc import Mapping

from torch import Tensor
from torchmetrics import Metric

from taskzoo.core.scoring import SampleMean
from taskzoo.datamodules.flow.batch import FlowBatch
from taskzoo.metrics.flow import RATES, FlowErrors, WindError, error_sums, photometric_error, wind_sums
from taskzoo.tasks.flow.loss import observed_pixels


def build_metrics(is_unsupervised: bool) -> dict[str, Metric]:
    photometric: dict[str, Metric] = {"photometric": SampleMean()} if is_unsupervised else {}
    return photometric | {"errors": FlowErrors(), "rmsvd": WindError()}


def update_metrics(
    metrics: Mapping[str, Metric], batch: FlowBatch, flow: Tensor, is_unsupervised: bool
) -> None:
    if is_unsupervised:
        metrics["photometric"].update(_photometric(batch, flow))
        if not batch.valid.any():
            return
    metrics["errors"].update(flow, batch.flow, batch.valid, batch.per_image)
    if batch.wind_scale is not None:
        metrics["rmsvd"].update(flow, batch.flow, batch.valid, batch.wind_scale)


def sample_scores(batch: FlowBatch, flow: Tensor, is_unsupervised: bool) -> dict[str, Tensor]:
    scores = {"photometric": _photometric(batch, flow)} if is_unsupervised else {}
    if is_unsupervised and not batch.valid.any():
        return scores
    sums, counts = error_sums(flow, batch.flow, batch.valid)
    scores.update(zip(("epe", *RATES), sums.T / counts, strict=True))
    if batch.wind_scale is not None:
        squares, pixels = wind_sums(flow, batch.flow, batch.valid, batch.wind_scale)
        scores["rmsvd"] = (squares / pixels).sqrt()
    return scores


def _photometric(batch: FlowBatch, flow: Tensor) -> Tensor:
    return photometric_error(flow, batch.first, batch.second, observed_pixels(batch))
