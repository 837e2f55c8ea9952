"""Lightweight SwinIR, and Real-ESRGAN's network, beside their authors' architectures as spandrel ships them."""

from dataclasses import replace
from functools import partial

import torch
from torch.nn import functional

from benchmarks.case import Case, Peer, Shape
from taskzoo.core.published import published_layout
from taskzoo.datamodules.sr.batch import SuperResolutionBatch
from taskzoo.models.adapters.spandrel import SpandrelNetwork
from taskzoo.models.swinir import SwinIR
from taskzoo.tasks.sr import SuperResolution


def make_batch(scale: int, shape: Shape) -> SuperResolutionBatch:
    random = torch.Generator().manual_seed(0)
    count, height, width = shape
    low, high = (torch.rand(count, 3, each * height, each * width, generator=random) for each in (1, scale))
    return SuperResolutionBatch([""] * count, torch.arange(count), low, high)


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
        title="lightweight SwinIR",
        peer_name="spandrel's SwinIR",
        model=SwinIR,
        task=lambda: SuperResolution(SwinIR(width=12, depths=[2], heads=2) if tiny else SwinIR()),
        batch=partial(make_batch, 2),
        shape=Shape(4, 16, 16) if tiny else Shape(4, 64, 64),
        peer=make_peer,
        targets=(1.3, 3.0),
        infer=lambda task, batch: task.predict(batch),
        peer_package="spandrel",
    )


def make_real_case(tiny: bool) -> Case:
    arguments = {"num_filters": 8, "num_blocks": 1} if tiny else {}
    return replace(
        make_case(tiny),
        title="ESRGAN",
        peer_name="spandrel's ESRGAN",
        model=SpandrelNetwork,
        task=lambda: SuperResolution(SpandrelNetwork("ESRGAN", 4, arguments=arguments), scale=4),
        batch=partial(make_batch, 4),
    )
