"""RAFT beside torchvision's `raft_large`."""

import torch
from torch import Tensor, nn
from torchvision.models.optical_flow import raft_large

from benchmarks.case import Case, Peer
from taskzoo.datamodules.flow import FlowBatch
from taskzoo.models.raft import RAFT
from taskzoo.models.raft.pretrained import from_torchvision
from taskzoo.tasks.flow import OpticalFlow

BATCH = 2
SIDE = 256
ITERATIONS = 12


def seeded_peer() -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network: nn.Module = raft_large()
    return network


def task() -> OpticalFlow:
    model = RAFT()
    model.load_state_dict(from_torchvision(seeded_peer().state_dict()))
    return OpticalFlow(model, iterations=ITERATIONS)


def batch() -> FlowBatch:
    generator = torch.Generator().manual_seed(0)
    first, second = torch.rand(2, BATCH, 3, SIDE, SIDE, generator=generator)
    return FlowBatch(
        name=[str(index) for index in range(BATCH)],
        seed=torch.arange(BATCH),
        first=first,
        second=second,
        flow=5 * torch.randn(BATCH, 2, SIDE, SIDE, generator=generator),
        valid=torch.rand(BATCH, SIDE, SIDE, generator=generator) < 0.9,
        wind_scale=torch.empty(BATCH, 2, 0, 1),
        per_image=torch.zeros(BATCH, dtype=torch.bool),
    )


def peer(ours: OpticalFlow) -> Peer:
    network = seeded_peer()

    def flows(batch: FlowBatch) -> list[Tensor]:
        return list(network(2 * batch.first - 1, 2 * batch.second - 1, num_flow_updates=ITERATIONS))

    def loss(batch: FlowBatch) -> Tensor:
        counts = batch.valid & (batch.flow.square().sum(1).sqrt() < (ours.max_flow or torch.inf))
        errors = ((torch.stack(flows(batch)) - batch.flow).abs() * counts[:, None]).mean((1, 2, 3, 4))
        ages = torch.arange(ITERATIONS - 1, -1, -1, device=errors.device)
        return (errors * torch.pow(ours.gamma, ages)).sum()

    return Peer(network, loss, infer=lambda batch: flows(batch)[-1])


CASE = Case(
    title=f"RAFT, {BATCH} x {SIDE} x {SIDE}, {ITERATIONS} iterations",
    peer_name="torchvision raft_large",
    model=RAFT,
    task=task,
    batch=batch,
    peer=peer,
    target_default=1.8,
    target_float32=1.1,
    infer=lambda ours, batch: ours.predict(batch),
)
