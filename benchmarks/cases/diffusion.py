"""The CIFAR-10 UNet beside diffusers' UNet2DModel of the same shape."""

import tempfile
from pathlib import Path

import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from torch import Tensor
from torch.nn import functional

from benchmarks.case import Case, Peer
from taskzoo.datamodules.diffusion import DiffusionBatch
from taskzoo.io.tensor_files import read_weights
from taskzoo.models.unet import UNet
from taskzoo.tasks.diffusion import Diffusion

BATCH = 16


def _diffusers_unet() -> UNet2DModel:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return UNet2DModel(
            sample_size=32,
            block_out_channels=(128, 256, 256, 256),
            down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
            attention_head_dim=64,
            dropout=0.1,
        )


def task() -> Diffusion:
    """Our default network, given the peer's seeded weights by the importer that users have."""
    with tempfile.TemporaryDirectory() as folder:
        DDPMPipeline(_diffusers_unet(), DDPMScheduler()).save_pretrained(folder)
        imported = Diffusion.recognise(read_weights(Path(folder)), {})
    assert imported is not None
    model = UNet()
    model.load_state_dict(imported.state)
    return Diffusion(model)


def batch() -> DiffusionBatch:
    generator = torch.Generator().manual_seed(0)
    numbers = torch.arange(BATCH)
    return DiffusionBatch(
        name=[str(number) for number in range(BATCH)],
        seed=numbers,
        image=torch.rand(BATCH, 3, 32, 32, generator=generator) * 2 - 1,
        label=torch.zeros_like(numbers),
        noise=torch.randn(BATCH, 3, 32, 32, generator=generator),
        time=torch.rand(BATCH, generator=generator),
        label_draw=torch.ones(BATCH),
        place=torch.stack([numbers, torch.full_like(numbers, BATCH)], 1),
    )


def peer(_ours: Diffusion) -> Peer:
    network = _diffusers_unet()
    scheduler = DDPMScheduler()

    def loss(batch: DiffusionBatch) -> Tensor:
        steps = (batch.time * 1000).long()
        output = network(scheduler.add_noise(batch.image, batch.noise, steps), steps).sample
        return functional.mse_loss(output.float(), batch.noise)

    return Peer(network, loss)


CASE = Case(
    title="CIFAR-10 UNet, batch 16",
    peer_name="diffusers UNet2DModel",
    model=UNet,
    task=task,
    batch=batch,
    peer=peer,
    target_default=1.6,
    target_float32=1.0,
)
