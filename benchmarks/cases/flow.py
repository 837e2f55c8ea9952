"""RAFT beside torchvision's `raft_large`."""

from functools import partial

import torch
from torch import Tensor, nn
from torchvision.models.optical_flow import raft_large

from benchmarks.case import Case, Peer, Shape
from taskzoo.datamodules.flow.batch import FlowBatch
from taskzoo.models.raft import RAFT
from taskzoo.models.raft.pretrained import from_torchvision
from taskzoo.tasks.flow import OpticalFlow

ITERATIONS = 12


def seeded_peer() -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network: nn.Module = raft_large()
    return network


def task(iterations: int) -> OpticalFlow:
    model = RAFT()
    model.load_state_dict(from_torchvision(seeded_peer().state_dict()))
    return OpticalFlow(model, iterations=iterations)


def batch(shape: Shape) -> FlowBatch:
    count, *sides = shape
    generator = torch.Generator().manual_seed(0)
    first, second = torch.rand(2, count, 3, *sides, generator=generator)
    return FlowBatch(
        name=[str(index) for index in range(count)],
        seed=torch.arange(count),
        first=first,
        second=second,
        flow=5 * torch.randn(count, 2, *sides, generator=generator),
        valid=torch.rand(count, *sides, generator=generator) < 0.9,
        wind_scale=None,
        per_image=torch.zeros(count, dtype=torch.bool),
    )


def peer(ours: OpticalFlow) -> Peer:
    network = seeded_peer()

    def flows(batch: FlowBatch) -> list[Tensor]:
        return list(network(2 * batch.first - 1, 2 * batch.second - 1, num_flow_updates=ours.iterations))

    def loss(batch: FlowBatch) -> Tensor:
        counts = batch.valid & (batch.flow.square().sum(1).sqrt() < (ours.objective.max_flow or torch.inf))
        errors = ((torch.stack(flows(batch)) - batch.flow).abs() * counts[:, None]).mean((1, 2, 3, 4))
        ages = torch.arange(ours.iterations - 1, -1, -1, device=errors.device)
        return (errors * torch.pow(ours.objective.gamma, ages)).sum()

    return Peer(network, loss, infer=lambda batch: flows(batch)[-1])


def make_case(tiny: bool) -> Case:
    return Case(
        title=f"RAFT, {ITERATIONS} iterations",
        peer_name="torchvision raft_large",
        model=RAFT,
        task=partial(task, 2 if tiny else ITERATIONS),
        batch=batch,
        shape=Shape(1, 128, 128) if tiny else Shape(2, 256, 256),
        peer=peer,
        targets=(1.1, 1.8),
        infer=lambda ours, batch: ours.predict(batch),
    )
