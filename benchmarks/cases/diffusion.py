"""The CIFAR-10 UNet beside diffusers' UNet2DModel of the same shape."""

import tempfile
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.case import Case, Peer, Shape
from taskzoo.datamodules.diffusion.batch import DiffusionBatch
from taskzoo.io.tensor_files import read_weights
from taskzoo.models.unet import UNet
from taskzoo.tasks.diffusion import Diffusion

WIDTHS = (128, 256, 256, 256)
TINY_WIDTHS = (64, 64, 64, 64)
HEADS = 4
SAMPLING_STEPS = 20  # as in the recipe


def _diffusers_unet(widths: Sequence[int]) -> Any:
    from diffusers import UNet2DModel

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return UNet2DModel(
            sample_size=32,
            block_out_channels=widths,
            down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
            attention_head_dim=widths[1] // HEADS,
            dropout=0.1,
        )


def task(widths: Sequence[int]) -> Diffusion:
    """Our network. Where the peer is installed, it gets the peer's seeded weights by the importer that users have."""
    model = UNet(widths=widths, heads=HEADS)
    if find_spec("diffusers"):
        from diffusers import DDPMPipeline, DDPMScheduler

        with tempfile.TemporaryDirectory() as folder:
            DDPMPipeline(_diffusers_unet(widths), DDPMScheduler()).save_pretrained(folder)
            imported = Diffusion.recognise(read_weights(Path(folder)), {})
        assert imported is not None
        model.load_state_dict(imported.state)
    return Diffusion(model)


def batch(shape: Shape) -> DiffusionBatch:
    count, *sides = shape
    generator = torch.Generator().manual_seed(0)
    numbers = torch.arange(count)
    return DiffusionBatch(
        name=[str(number) for number in range(count)],
        seed=numbers,
        image=torch.rand(count, 3, *sides, generator=generator) * 2 - 1,
        label=torch.zeros_like(numbers),
        noise=torch.randn(count, 3, *sides, generator=generator),
        time=torch.rand(count, generator=generator),
        label_draw=torch.ones(count),
        place=torch.stack([numbers, torch.full_like(numbers, count)], 1),
    )


def peer(widths: Sequence[int], _ours: Diffusion) -> Peer:
    from diffusers import DDPMScheduler

    network = _diffusers_unet(widths)
    scheduler = DDPMScheduler()

    def loss(batch: DiffusionBatch) -> Tensor:
        steps = (batch.time * 1000).long()
        output = network(scheduler.add_noise(batch.image, batch.noise, steps), steps).sample
        return functional.mse_loss(output.float(), batch.noise)

    def denoise(batch: DiffusionBatch) -> Tensor:
        output: Tensor = network(batch.noise, (batch.time * 1000).long()).sample
        return output

    return Peer(network, loss, denoise, calls_per_result=2 if widths == TINY_WIDTHS else SAMPLING_STEPS)


def make_case(tiny: bool) -> Case:
    widths = TINY_WIDTHS if tiny else WIDTHS
    return Case(
        title="CIFAR-10 UNet",
        peer_name="diffusers UNet2DModel",
        model=UNet,
        task=partial(task, widths),
        batch=batch,
        shape=Shape(2, 8, 8) if tiny else Shape(16, 32, 32),
        peer=partial(peer, widths),
        targets=(1.0, 1.6),
        peer_package="diffusers",
    )
