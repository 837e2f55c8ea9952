"""The pictures of a validation."""

import torch
from torch import Tensor

from taskzoo.core.pictures import fit, panels
from taskzoo.datamodules.flow.batch import FlowBatch
from taskzoo.datamodules.flow.pictures import flow_colours, longest, with_key
from taskzoo.models.warping import warp


def preview_row(batch: FlowBatch, prediction: Tensor, index: int) -> Tensor:
    """Show one sample's flow beside the truth or, without one, beside what it leaves unexplained."""
    first = batch.first[index]
    second = batch.second[index]
    flow = prediction[index]
    truth = batch.flow[index]
    valid = batch.valid[index]
    flows = torch.stack([flow, truth])
    ours, true = flow_colours(flows, torch.stack([torch.ones_like(valid), valid]))
    shown = {"first": first, "second": second, "ours": with_key(fit(ours), longest(flows))}
    if not valid.any():
        difference = (warp(second[None], flow[None])[0] - first).abs().mean(0, keepdim=True)
        return panels(shown | {"mismatch 0-0.25": 4 * difference})
    error = torch.hypot(*(flow - truth)).where(valid, 0)[None]
    white = max(1.0, longest(truth))
    return panels(shown | {"truth": true, f"error 0-{white:.0f} px": error / white})
