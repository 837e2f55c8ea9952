"""Times the start of training on folders of many small images.

    python -m benchmarks.startup --task sr --counts 100 10000 100000

Each figure is a whole `train` command of one step and one validation batch with the tiny model, in a fresh
process and with the files in the page cache. Peak memory is mostly PyTorch's libraries. The folders are made
under --scratch, which needs 0.5 GB.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

TASKS = ("sr", "keypoints", "inversion", "flow", "diffusion")
SIDE = 32
# A child's peak memory starts from its parent's, so a small process in between does the measuring.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def write_folder(root: Path, task: str, count: int) -> None:
    """Write `count` PNG images in one folder, with the labels that `task` needs."""
    root.mkdir(parents=True)
    names = [f"{index:06d}.png" for index in range(count)]
    if task == "flow":
        names = [f"{index // 2:06d}_img{index % 2 + 1}.png" for index in range(count)]
        flow = b"PIEH" + np.array([SIDE, SIDE], "<i4").tobytes() + bytes(SIDE * SIDE * 8)
        for index in range(count // 2):
            (root / f"{index:06d}_flow.flo").write_bytes(flow)
    if task == "keypoints":
        labels = {"labels": {"apex": {"type": "point", "x": "10", "y": "20"}}}
        (root / "labels.json").write_text(json.dumps(dict.fromkeys(names, labels)))
    random = np.random.default_rng(0)
    for name in names:
        cv2.imwrite(str(root / name), random.integers(0, 256, (SIDE, SIDE, 3), np.uint8))


def run_command(command: str, *arguments: str) -> Cost:
    """Run a taskzoo command in a fresh process, and return what it cost."""
    line = [sys.executable, "-m", f"taskzoo.cli.{command}", *arguments]
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", LAUNCHER, *line], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(line)} failed:\n{done.stdout}{done.stderr}")
    cpu_seconds, peak = done.stdout.split()[-2:]
    peak_unit = 1 if sys.platform == "darwin" else 1024
    return Cost(time.perf_counter() - start, float(cpu_seconds), int(peak) * peak_unit)


def measure(task: str, count: int, scratch: Path | None = None) -> list[Cost]:
    """Return the cost of a first start, which reads every file for its digest, and of a second."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        write_folder(Path(folder, "data"), task, count)
        os.environ["TASKZOO_CACHE_DIR"] = f"{folder}/cache"
        return [
            run_command(
                "train",
                *(f"task={task}", "preset=tiny", f"data.root={folder}/data", f"run_dir={folder}/{start}"),
                *(
                    "data.val_fraction=0.1",
                    "trainer.max_steps=1",
                    "trainer.limit_val_batches=1",
                    "logger=none",
                ),
                *["task.conditional=false"] * (task == "diffusion"),
            )
            for start in ("cold", "warm")
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--task", nargs="+", choices=TASKS, default=["sr"])
    parser.add_argument("--counts", nargs="+", type=int, default=[100, 10_000, 100_000])
    parser.add_argument("--scratch", type=Path)
    options = parser.parse_args()
    print(
        "| Task | Images | First start, s | Later starts, s | CPU seconds | Peak MB |\n|---|---|---|---|---|---|"
    )
    for task in options.task:
        for count in options.counts:
            cold, warm = measure(task, count, options.scratch)
            figures = f"{cold.seconds:.1f} | {warm.seconds:.1f} | {warm.cpu_seconds:.1f} | {warm.peak_bytes / 1e6:.0f}"
            print(f"| {task} | {count:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
