"""Lightweight SwinIR beside its authors' architecture, as spandrel ships it."""

import torch
from spandrel import MAIN_REGISTRY
from torch.nn import functional

from benchmarks.case import Case, Peer
from taskzoo.datamodules.sr import SuperResolutionBatch
from taskzoo.models.swinir import SwinIR
from taskzoo.tasks.sr import SuperResolution


def make_batch() -> SuperResolutionBatch:
    random = torch.Generator().manual_seed(0)
    low, high = (torch.rand(4, 3, side, side, generator=random) for side in (64, 128))
    return SuperResolutionBatch([""] * 4, torch.arange(4), low, high)


def make_peer(task: SuperResolution) -> Peer:
    network = MAIN_REGISTRY.load(task.published_layout()["params"]).model
    return Peer(
        network,
        loss=lambda batch: functional.l1_loss(network(batch.low), batch.high),
        infer=lambda batch: network(batch.low),
    )


CASE = Case(
    title="lightweight SwinIR, 4 x 64 x 64",
    peer_name="spandrel's SwinIR",
    model=SwinIR,
    task=lambda: SuperResolution(SwinIR()),
    batch=make_batch,
    peer=make_peer,
    target_default=3.0,
    target_float32=1.3,
    infer=lambda task, batch: task.predict(batch),
)
