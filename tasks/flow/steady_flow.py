"""Notices data whose motion is mostly one way, such as a jet stream, where zero flow is too easy to beat."""

import logging
from collections.abc import Iterable

import torch
from torch import Tensor

from taskzoo.datamodules.flow import FlowBatch

log = logging.getLogger(__name__)

#: The mean flow is worth a warning if its error is below this share of zero flow's.
CLEARLY_BETTER = 0.9
VECTORS_KEPT = 10_000


def fit_mean_flow(batches: Iterable[FlowBatch]) -> Tensor:
    """Return the mean of the known flow, x then y, and warn if always answering it clearly beats zero flow."""
    known = (flow[:, valid] for batch in batches for flow, valid in zip(batch.flow, batch.valid, strict=True))
    samples = [
        each[:, :: 1 + each.shape[1] // VECTORS_KEPT].double().clone() for each in known if each.numel()
    ]
    if not samples:
        return torch.zeros(2)
    means = torch.stack([sample.mean(1, keepdim=True) for sample in samples])
    mean = means.mean(0)[:, 0]
    if len(samples) > 1:
        # Each sample is answered with the mean of the others, since a few would fit their own by chance.
        others = (means.sum(0) - means) / (len(samples) - 1)
        steady = float(torch.cat(list(map(torch.sub, samples, others)), 1).norm(dim=0).mean())
        still = float(torch.cat(samples, 1).norm(dim=0).mean())
        if steady < CLEARLY_BETTER * still:
            log.warning(
                "Zero flow is a weak baseline for this data. On %d training samples its epe is %.3g, and that of "
                "always answering their mean flow (%.3g, %.3g) is %.3g.",
                len(samples),
                still,
                *mean.tolist(),
                steady,
            )
    return mean.float()
