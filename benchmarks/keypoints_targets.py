"""Times the targets of one crowded 608 px sample: python -m benchmarks.keypoints_targets"""

import statistics
import time

import numpy as np

from taskzoo.datamodules.keypoints.labels import Stroke
from taskzoo.datamodules.keypoints.targets import STRIDES, TargetStyle, render

SIDE = 608


def crowded_labels(rng: np.random.Generator, side: int) -> list[Stroke]:
    """30 points, and 7 arches that are each about as long as the image is wide."""
    turns = np.linspace(0, np.pi, 9)
    arch = side * np.stack([0.25 * np.cos(turns), -0.38 * np.sin(turns)], 1)
    points = [Stroke(rng.uniform(0, side, (1, 2))) for _ in range(30)]
    return points + [Stroke(arch + side * rng.uniform([0.3, 0.45], [0.7, 0.9])) for _ in range(7)]


def main() -> None:
    rng = np.random.default_rng(0)
    for weighted, title in ((False, "targets"), (True, "targets and weights")):
        seconds = []
        for _ in range(21):
            channels, start = [[stroke] for stroke in crowded_labels(rng, SIDE)], time.process_time()
            for stride in STRIDES:
                render(channels, (SIDE, SIDE), stride, TargetStyle(), weighted)
            seconds.append(time.process_time() - start)
        print(f"{title}: {1000 * statistics.median(seconds):.1f} ms of one core, both strides")


if __name__ == "__main__":
    main()
