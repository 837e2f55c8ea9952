"""Whether the demo draws the digits that it is asked for, and new ones."""

from pathlib import Path

import torch

import taskzoo
from taskzoo.datamodules.demo.digits import load_digits
from taskzoo.tasks.diffusion import Diffusion

SAMPLES = 500


def extra_scores(run_dir: Path) -> dict[str, float]:
    """Judge samples by their nearest real digit.

    `distance_ratio` is the median distance to it, over the median distance between neighbouring real
    digits: about 1 for new digits, and 0 for copies. `copies` is the share that come closer to a real
    digit than the closest 0.1% of real digits come to another.
    """
    task = taskzoo.load_task(run_dir / "checkpoints" / "last.ckpt")
    assert isinstance(task, Diffusion)
    images, digits = (torch.from_numpy(array) for array in load_digits())
    real = images.flatten(1)
    distance, nearest = torch.cdist(task.sample(SAMPLES).flatten(1), real).min(1)
    between_real = torch.cdist(real, real).fill_diagonal_(torch.inf).amin(1)
    asked = torch.tensor([int(name) for name in task.classes])[torch.arange(SAMPLES) % len(task.classes)]
    return {
        "class_accuracy": (digits[nearest] == asked).double().mean().item(),
        "distance_ratio": (distance.median() / between_real.median()).item(),
        "copies": (distance < between_real.quantile(0.001)).double().mean().item(),
    }
