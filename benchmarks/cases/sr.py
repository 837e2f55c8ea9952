"""Lightweight SwinIR beside its authors' architecture, as spandrel ships it."""

from functools import partial

import torch
from torch.nn import functional

from benchmarks.case import Case, Peer
from taskzoo.core.published import published_layout
from taskzoo.datamodules.sr.batch import SuperResolutionBatch
from taskzoo.models.swinir import SwinIR
from taskzoo.tasks.sr import SuperResolution


def make_batch(side: int) -> SuperResolutionBatch:
    random = torch.Generator().manual_seed(0)
    low, high = (torch.rand(4, 3, each, each, generator=random) for each in (side, 2 * side))
    return SuperResolutionBatch([""] * 4, torch.arange(4), low, high)


def make_peer(task: SuperResolution) -> Peer:
    from spandrel import MAIN_REGISTRY

    network = MAIN_REGISTRY.load(published_layout(task.network)["params"]).model
    return Peer(
        network,
        loss=lambda batch: functional.l1_loss(network(batch.low), batch.high),
        infer=lambda batch: network(batch.low),
    )


def make_case(tiny: bool) -> Case:
    return Case(
        title="lightweight SwinIR, 4 x 64 x 64",
        peer_name="spandrel's SwinIR",
        model=SwinIR,
        task=lambda: SuperResolution(SwinIR(width=12, depths=[2], heads=2) if tiny else SwinIR()),
        batch=partial(make_batch, 16 if tiny else 64),
        peer=make_peer,
        target_default=3.0,
        target_float32=1.3,
        infer=lambda task, batch: task.predict(batch),
        peer_package="spandrel",
    )
