"""The demo's generator: a bundled GAN for the digits, and for other images a tiny one that is quick to fit."""

import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional
from tqdm import trange

from taskzoo.core.annotations import check_kind
from taskzoo.core.data import AnyData
from taskzoo.errors import UserError
from taskzoo.io.files import atomic_write
from taskzoo.models.stylegan2 import StyleGAN2
from taskzoo.models.stylegan2.pretrained import published_layout, read_generator

log = logging.getLogger(__name__)

DEMO_STEM = "demo_generator"
#: Made by `taskzoo-train task=gan`, and `taskzoo-export` of that run's best.ckpt.
DIGITS_GAN = Path(__file__).with_name("digits_gan.safetensors")
USUAL_FIT: dict[str, Any] = {"widths": [48, 32, 16], "style_dim": 32, "steps": 1000}
LABEL = "taskzoo's demo generator: a tiny StyleGAN2 fitted to a few images, not a trained GAN."
BATCH = 32
WEIGHT_RATE = 0.05
CODE_RATE = 0.1

DemoWidth = Annotated[int, Field(ge=1, le=1024)]
#: The keys of `task.demo_generator`. Seven widths make 256 px, at which its training images still fit in memory.
DEMO_KEYS = {
    "widths": Annotated[Sequence[DemoWidth], Field(min_length=1, max_length=7)],
    "style_dim": DemoWidth,
    "steps": Annotated[int, Field(ge=0, le=1_000_000)],
}


def check_demo_generator(settings: Mapping[str, Any] | str | None) -> None:
    """Refuse a `task.demo_generator` that cannot be fitted."""
    if not settings or settings == "auto":
        return
    if not isinstance(settings, Mapping) or settings.keys() != DEMO_KEYS.keys():
        raise UserError(
            f"task.demo_generator={settings} must be auto, or have a list of widths, a style_dim and steps, "
            "as in {widths: [48, 32, 16], style_dim: 32, steps: 1000}."
        )
    for name, annotation in DEMO_KEYS.items():
        check_kind(f"task.demo_generator.{name}", settings[name], annotation)


def write_demo_generator(settings: Mapping[str, Any] | str, data: AnyData, folder: Path) -> Path:
    """Save the generator that `task.demo_generator` asks for in the run's `folder`, and return its file."""
    file = free_demo_file(folder)
    if settings == "auto" and data.root is None:
        log.info("The generator is the bundled GAN that task=gan trained on the digits.")
        with atomic_write(file) as partial:
            torch.save(published_layout(read_generator(DIGITS_GAN)), partial)
    else:
        images = torch.cat([batch.image for batch in data.plain_training_batches(2048)])
        fit_demo_generator(images, file, **(USUAL_FIT if isinstance(settings, str) else settings))
    return file


def free_demo_file(folder: Path) -> Path:
    """Return an unused file name for the generator, since other weights may need an existing one."""
    endings = (f"_{number}" if number > 1 else "" for number in itertools.count(1))
    return next(file for ending in endings if not (file := folder / f"{DEMO_STEM}{ending}.pt").exists())


def fit_demo_generator(images: Tensor, file: Path, widths: Sequence[int], style_dim: int, steps: int) -> None:
    """Optimise a generator jointly with one z per image (Bojanowski et al., 2018), and save it as `file`."""
    log.info(
        "Fitting the demo generator to %d training images; it is no GAN, which task=gan trains.", len(images)
    )
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        generator = StyleGAN2(widths, style_dim, mapping_depth=2)
        images = functional.adaptive_avg_pool2d(images, generator.size)
        z = principal_components(images, style_dim).requires_grad_()
        groups = [{"params": generator.parameters(), "lr": WEIGHT_RATE}, {"params": [z], "lr": CODE_RATE}]
        optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: (1 + math.cos(math.pi * step / max(steps, 1))) / 2
        )
        for _ in trange(steps, desc="Demo generator", disable=None, leave=False):
            chosen = torch.randint(len(images), (BATCH,))
            seeds = torch.randint(2**62, (BATCH,))
            drawn = generator(generator.map(z[chosen]), generator.draw_noise(seeds))
            optimizer.zero_grad()
            functional.mse_loss(drawn, images[chosen]).backward()
            optimizer.step()
            schedule.step()
    state = generator.state_dict()
    del state["latent_avg"]
    with atomic_write(file) as partial:
        torch.save({"g_ema": state, "latent_avg": generator.map(z).mean(0).detach(), "about": LABEL}, partial)


def principal_components(images: Tensor, count: int) -> Tensor:
    """Return each image's place along the data's main axes: codes that put like images close together."""
    flat = functional.adaptive_avg_pool2d(images, 8).flatten(1)
    flat = flat - flat.mean(0)
    scores = flat @ torch.linalg.eigh(flat.T @ flat).eigenvectors[:, -count:]
    scores = functional.pad(scores, (0, count - scores.shape[1]))
    return scores / (scores.square().mean().sqrt() + 1e-8) + 0.01 * torch.randn_like(scores)
