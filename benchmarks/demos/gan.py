"""Whether the demo draws every digit, and new ones: `python -m benchmarks.demos.gan CHECKPOINT ...`."""

import argparse
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

import taskzoo
from taskzoo.datamodules.demo.digits import load_digits
from taskzoo.datamodules.gan import GANData
from taskzoo.tasks.gan import GAN

SAMPLES = 500


def extra_scores(run_dir: Path) -> dict[str, float]:
    return judge(run_dir / "checkpoints" / "best.ckpt")


def judge(weights: Path, seed: int = 0) -> dict[str, float]:
    """Judge the samples of `predict` by their nearest real digit, in grey at 8 x 8 and in 0..1.

    A sample shows the digit of that neighbour. It is a copy if it comes closer to a digit, as stored or as enlarged
    for training, than the closest 0.1% of real digits come to another.
    """
    task = taskzoo.load_task(weights, overrides=[f"seed={seed}"])
    assert isinstance(task, GAN)
    samples = _small(torch.cat(list(taskzoo.predict(task, count=SAMPLES))))
    images, digits = (torch.from_numpy(array) for array in load_digits())
    real = images.flatten(1)
    data = GANData(image_size=task.image_size, demo=True)
    enlarged = [data.load(item, 0, train=False).image for item in data.demo_items()["train"]]
    trained_on = _small((torch.stack(enlarged) + 1) / 2)
    distance, nearest = torch.cdist(samples, real).min(1)
    is_copy = torch.zeros(SAMPLES, dtype=torch.bool)
    for known in (real, trained_on):
        is_copy |= torch.cdist(samples, known).amin(1) < _between(known).quantile(0.001)
    shares = digits[nearest].bincount(minlength=10) / SAMPLES
    return {
        "rarest digit's share": float(shares.min()),
        "commonest digit's share": float(shares.max()),
        "copies": int(is_copy.sum()),
        "median distance": float(distance.median()),
        "that of real digits": float(_between(real).median()),
        "that of real digits, enlarged and reduced": float(_between(trained_on, real).median()),
    }


def _small(images: Tensor) -> Tensor:
    return functional.adaptive_avg_pool2d(images.mean(1), 8).flatten(1)


def _between(digits: Tensor, others: Tensor | None = None) -> Tensor:
    """Return each digit's distance to the nearest other one."""
    return torch.cdist(digits, digits if others is None else others).fill_diagonal_(torch.inf).amin(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path, nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for file in options.weights:
        print(f"{file}:", ", ".join(f"{name} {each:.3g}" for name, each in judge(file, options.seed).items()))
