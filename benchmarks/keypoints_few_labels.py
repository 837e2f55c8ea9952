"""Scores the few-labels recipe over seeds: `python -m benchmarks.keypoints_few_labels DATA [KEY=VALUE ...]`.

With `--video FILE`, the first run's model then labels that video, and the same video four times over, which shows
whether memory grows with its length.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import time
from pathlib import Path

from benchmarks.probes import train
from taskzoo.engine.distributed.processes import command_line
from taskzoo.engine.run.folder import new_folder
from taskzoo.io.video import probe_video, read_frames, write_video

SHORT_RUN = ("data.val_fraction=0.2", "data.batch_size=4", "trainer.max_steps=400", "logger=none")
REPEATS = 4


def score(folder: Path, seed: int, keys: list[str]) -> float:
    """Train with one seed, and return the last step's mean error."""
    seconds = train("experiment=keypoints_few_labels", *SHORT_RUN, *keys, f"seed={seed}", f"run_dir={folder}")
    result = json.loads((folder / "result.json").read_text())
    metrics = result["metrics"]
    print(
        f"seed {seed}: mean {metrics['error_px']:.2f} px, median {metrics['error_px_median']:.2f}, "
        f"baseline {result['baseline']['error_px']:.1f}, {seconds:.0f} s",
        flush=True,
    )
    return float(metrics["error_px"])


def label(weights: Path, video: Path, output: Path) -> None:
    start = time.perf_counter()
    command = [*command_line("predict"), f"weights={weights}", f"input={video}", f"output={output}"]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit(f"predict failed on {video}.")
    seconds = time.perf_counter() - start
    print(
        f"{probe_video(video).frames:,} frames: peak {usage.ru_maxrss / 1024:.0f} MB, {seconds:.0f} s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("keys", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--video", type=Path)
    options = parser.parse_intermixed_args()
    parent = new_folder(Path("runs", "few_labels"))
    keys = [f"data.root={options.data}", *options.keys]
    errors = [score(parent / str(seed), seed, keys) for seed in range(options.seeds)]
    print(f"mean over seeds: {statistics.mean(errors):.2f} px")
    if options.video:
        longer = parent / "longer.mp4"
        write_video(longer, itertools.chain.from_iterable(read_frames(options.video) for _ in range(REPEATS)))
        for video in (options.video, longer):
            label(parent / "0" / "checkpoints" / "last.ckpt", video, parent / f"{video.stem}_labelled")
    print(f"Runs and labelled videos: {parent}")


if __name__ == "__main__":
    main()
