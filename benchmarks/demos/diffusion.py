"""Whether the demo draws the digits that it is asked for, and new ones."""

from collections.abc import Sequence
from pathlib import Path

import torch

import taskzoo
from taskzoo.datamodules.demo.digits import load_digits
from taskzoo.metrics.frechet import FrechetDistance
from taskzoo.tasks.diffusion import Diffusion

SAMPLES = 500


def extra_scores(run_dir: Path) -> dict[str, float]:
    return judge(run_dir, SAMPLES)


def judge(run_dir: Path, count: int, overrides: Sequence[str] = ()) -> dict[str, float]:
    """Judge samples by their nearest real digit, and by the Frechet distance between their pixels and real ones.

    `distance_ratio` is the median distance to it, over the median distance between neighbouring real
    digits: about 1 for new digits, and 0 for copies. `copies` is the share that come closer to a real
    digit than the closest 0.1% of real digits come to another.
    """
    task = taskzoo.load_task(run_dir / "checkpoints" / "last.ckpt", overrides=overrides)
    assert isinstance(task, Diffusion)
    images, digits = (torch.from_numpy(array) for array in load_digits())
    real = images.flatten(1)
    samples = task.sample(count, batch_size=250).flatten(1)
    distance, nearest = torch.cdist(samples, real).min(1)
    frechet = FrechetDistance(real.shape[1])
    frechet.update(real, real=True)
    frechet.update(samples, real=False)
    between_real = torch.cdist(real, real).fill_diagonal_(torch.inf).amin(1)
    asked = torch.tensor([int(name) for name in task.classes])[torch.arange(count) % len(task.classes)]
    return {
        "class_accuracy": (digits[nearest] == asked).double().mean().item(),
        "distance_ratio": (distance.median() / between_real.median()).item(),
        "copies": (distance < between_real.quantile(0.001)).double().mean().item(),
        "pixel_frechet": float(frechet.compute()),
    }
