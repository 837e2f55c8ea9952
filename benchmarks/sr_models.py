"""Sizes and times each named super-resolution model at x4: `python -m benchmarks.sr_models [--quick] [MODEL ...]`."""

import argparse
import statistics
from collections.abc import Callable

import torch

from benchmarks.sides import timed
from taskzoo.core.trainable import total_loss
from taskzoo.datamodules.sr.batch import SuperResolutionBatch
from taskzoo.engine import build, hardware
from taskzoo.engine.config.request import Request
from taskzoo.engine.configure import configure

SCALE = 4
MODELS = (
    *("compact", "span", "swinir", "realplksr", "esrgan"),
    *("swinir_classical", "swinir_real", "swinir_real_large", "dat", "hat"),
)


def median_seconds(work: Callable[[], object], repeats: int, device: str) -> float:
    """The first call warms up, and does not count."""
    seconds = [timed(work, device) for _ in range(repeats + 1)]
    return statistics.median(seconds[1:])


def measure(model: str, batch_size: int, patch: int, side: int, repeats: int, device: str) -> str:
    """Return the model's row. A step is the forward and backward pass and Adam's update, uncompiled, in float32."""
    settings = configure(Request.of("train", [f"model={model}", f"task.scale={SCALE}"])).settings
    task = build.build_task(settings.task.with_values(ema_decay=None), settings.model, seed=0).to(device)
    task.load_for("fit")
    optimizer = task.optimization.build_optimizer()
    low, high = (torch.rand(batch_size, 3, each, each, device=device) for each in (patch, SCALE * patch))
    image = torch.rand(1, 3, side, side, device=device)

    def step() -> None:
        optimizer.zero_grad()
        total_loss(task.loss(SuperResolutionBatch([], [], low, high))).backward()
        optimizer.step()

    step_seconds = median_seconds(step, repeats, device)
    task.eval()
    with torch.no_grad():
        inference_seconds = median_seconds(lambda: task.run_inference(task, image), repeats, device)
    parameters = sum(each.numel() for each in task.model.parameters())
    return f"| `{model}` | {parameters / 1e6:.1f} M | {step_seconds:.3g} | {inference_seconds:.3g} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--quick", action="store_true", help="small inputs, for a few minutes on two cores")
    options = parser.parse_args()
    batch_size, patch, side, repeats = (2, 32, 64, 3) if options.quick else (4, 64, 256, 7)
    device = hardware.choose_accelerator("auto")
    hardware.tune_for_training(device, False)
    print(f"| `model=` | Parameters | Step of {batch_size} x {patch} px (s) | Enlarging {side} px (s) |")
    for model in options.models:
        print(measure(model, batch_size, patch, side, repeats, device), flush=True)


if __name__ == "__main__":
    main()
