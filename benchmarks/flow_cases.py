"""The cases of PWC-Net, MaskFlowNet and SEA-RAFT, each beside a plain loop of the same network."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.case import Case, Peer
from benchmarks.cases.flow import BATCH, SIDE, batch
from benchmarks.plain_flow import Plain, PlainSEARAFT
from taskzoo.datamodules.flow.batch import FlowBatch
from taskzoo.losses.flow import multiscale_loss
from taskzoo.tasks.flow import OpticalFlow


def make_case(title: str, model: type[nn.Module], peer: Callable[[OpticalFlow], Peer], tiny: bool) -> Case:
    return Case(
        title=f"{title}, {BATCH} x {SIDE} x {SIDE}",
        peer_name="a plain loop of the same network",
        model=model,
        task=lambda: OpticalFlow(model(), iterations=None, loss="auto"),
        batch=partial(batch, 1, 128) if tiny else partial(batch, BATCH, SIDE),
        peer=peer,
        target_default=1.0,
        target_float32=1.0,
        infer=lambda ours, batch: ours.predict(batch),
    )


def pyramid_peer(kind: type[Plain], ours: OpticalFlow) -> Peer:
    plain = kind(ours.model)
    return Peer(
        plain,
        loss=lambda batch: multiscale_loss(plain(batch.first, batch.second), batch.flow, batch.valid),
        infer=lambda batch: functional.interpolate(
            plain(batch.first, batch.second)[0], scale_factor=4, mode="bilinear"
        ),
    )


def sea_raft_peer(ours: OpticalFlow) -> Peer:
    plain = PlainSEARAFT(ours.model)

    def loss(batch: FlowBatch) -> Tensor:
        total = torch.zeros((), device=batch.flow.device)
        for estimate in plain(batch.first, batch.second, ours.iterations):
            flow, logits, log_scales = estimate.chunk(3, 1)
            log_scales = torch.cat([log_scales[:, :1].clamp(0, 10), log_scales[:, 1:].clamp(0, 0)], 1)[
                :, None
            ]
            errors = (flow - batch.flow).abs()[:, :, None] * torch.exp(-log_scales)
            costs = -(logits.log_softmax(1)[:, None] - math.log(2) - log_scales - errors).logsumexp(2)
            total = ours.objective.gamma * total + (costs * batch.valid[:, None]).sum() / (
                2 * batch.valid.sum()
            )
        return total

    return Peer(plain, loss, infer=lambda batch: plain(batch.first, batch.second, ours.iterations)[-1][:, :2])
