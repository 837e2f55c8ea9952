"""Times the super-resolution loader on one core: `python -m benchmarks.sr_loading`."""

import argparse
import time

import torch

from taskzoo.datamodules.sr import SuperResolutionData
from taskzoo.datamodules.sr.degradations import DegradationKind
from taskzoo.engine.run import console

TARGET_SIDE = 256


def pairs_per_second(degradation: DegradationKind, scale: int, sharpen: bool, count: int) -> float:
    """By the processor's time, on the demo's photos, once they are in the cache."""
    data = SuperResolutionData(
        scale=scale, patch_size=TARGET_SIDE // scale, degradation=degradation, sharpen=sharpen, demo=True
    )
    data.prepare_training()
    items = data.items["train"]
    for item in items:
        data.load(item, 0, train=True)
    start = time.process_time()
    for seed in range(count):
        data.load(items[seed % len(items)], seed, train=True)
    return count / (time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=200)
    count = parser.parse_args().pairs
    torch.set_num_threads(1)
    cases: list[tuple[DegradationKind, int, bool]] = [
        ("bicubic", 4, False),
        ("real", 4, False),
        ("real", 4, True),
        ("noise", 1, False),
        ("jpeg", 1, False),
    ]
    rows = [
        [f"{kind} x{scale}" + ", sharpened" * sharpen, pairs_per_second(kind, scale, sharpen, count)]
        for kind, scale, sharpen in cases
    ]
    print(console.table(["data.degradation", f"pairs of {TARGET_SIDE} px a second"], rows))


if __name__ == "__main__":
    main()
