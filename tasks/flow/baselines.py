"""Flow without a network: one steady flow for all samples, and classical methods."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import cv2
import torch
from torch import Tensor
from torch.nn import functional

from taskzoo.datamodules.flow.batch import FlowBatch
from taskzoo.models.piv import CrossCorrelation

#: DIS stops at the finest level of its pyramid that has at most this many pixels, which keeps it cheap.
DIS_PIXELS = 2**19
#: The smallest side of that level. OpenCV crashes on frames with no room for its patches.
DIS_SIDE = 32


def fit_means(batches: Iterable[FlowBatch]) -> dict[str, Tensor]:
    """Return the mean truth: of photos in pixels, and of winds in m/s. It is zero where none is known."""
    means: dict[str, list[Tensor]] = defaultdict(list)
    for batch in batches:
        fields = batch.flow if batch.wind_scale is None else batch.flow * batch.wind_scale
        samples = zip(fields.cpu(), batch.valid.cpu(), strict=True)
        means[mean_name(batch.wind_scale is not None)] += [
            field[:, known].mean(1) for field, known in samples if known.any()
        ]
    return {name: torch.stack(each or [torch.zeros(2)]).mean(0) for name, each in means.items()}


def mean_name(of_winds: bool) -> str:
    return "mean_wind" if of_winds else "mean_flow"


def steady_flow(means: Mapping[str, Tensor], batch: FlowBatch) -> Tensor | None:
    """Answer with the mean of `fit_means`, or None if it saw no truth of this kind."""
    mean = means.get(mean_name(batch.wind_scale is not None))
    if mean is None or not mean.any():
        return None
    flow = mean.to(batch.flow)[:, None, None].expand_as(batch.flow)
    # The same wind moves more pixels towards the poles. That factor is undefined at a pole and on a projection.
    return flow if batch.wind_scale is None else (flow / batch.wind_scale).nan_to_num(0, 0, 0)


def dis_flow(batch: FlowBatch) -> Tensor:
    """Return the flow by dense inverse search (Kroeger et al. 2016), at OpenCV's best preset."""
    pairs = torch.stack([batch.first.mean(1), batch.second.mean(1)], 1).float().cpu()
    return torch.stack([_dis(pair) for pair in pairs]).to(batch.flow)


def correlation_flow(batch: FlowBatch) -> Tensor:
    return CrossCorrelation().forward(batch.first, batch.second)


#: The choices of `task.classical_method`, each with the name under which it is scored.
CLASSICAL_METHODS = {"dis": ("DIS", dis_flow), "cross_correlation": ("cross-correlation", correlation_flow)}


def _dis(pair: Tensor) -> Tensor:
    height, width = pair.shape[1:]
    level = 0
    while height * width > DIS_PIXELS * 4**level:
        level += 1
    below, right = (max(0, (DIS_SIDE << level) - side) for side in (height, width))
    # It reads 8 bits, so dim frames are stretched first.
    pair = (pair - pair.min()) / (pair.max() - pair.min()).clamp(min=1e-9)
    padded = functional.pad(pair, (0, right, 0, below), "replicate")
    first, second = (padded * 255).round().byte().contiguous().numpy()
    search = cv2.DISOpticalFlow.create(cv2.DISOpticalFlow_PRESET_MEDIUM)
    search.setFinestScale(level)
    flow = search.calc(first, second, None)  # type: ignore[call-overload]
    return torch.from_numpy(flow[:height, :width]).permute(2, 0, 1)
