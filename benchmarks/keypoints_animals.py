"""Scores the recipe for several animals: `python -m benchmarks.keypoints_animals DATA [KEY=VALUE ...]`.

DATA holds the labels of one video, whose last quarter validates. The model then labels those frames again, with
copies of an animal pasted ever closer beside it. `--run FOLDER` does only that, for a finished run.
"""

import argparse
import json
import math
import resource
from pathlib import Path

import numpy as np

import taskzoo
from benchmarks.probes import train
from taskzoo.datamodules.keypoints import KeypointData
from taskzoo.datamodules.keypoints.animals.body import poses_of
from taskzoo.datamodules.keypoints.animals.pasting import paste, turn_and_move
from taskzoo.datamodules.keypoints.geometry import transform
from taskzoo.engine.run.folder import new_folder
from taskzoo.metrics.keypoints_tracks import closest_pairs
from taskzoo.tasks.keypoints import Keypoints
from taskzoo.tasks.keypoints.animals.scores import MATCH_RADIUS
from taskzoo.tasks.keypoints.linking import pose_distances

SHORT_RUN = (
    "model.backbone=resnet18.a1_in1k",
    "trainer.max_steps=800",
    "data.val_fraction=0.25",
    "logger=none",
)
SCORES = ("error_px_median", "error_px", "missed", "extra", "identity_switches", "idf1")
#: Between the centres of neighbours, in animal sizes. Flies side by side touch at a quarter.
DISTANCES = (0.5, 0.35, 0.25)
FRAMES = 12


def crowded(run: Path, root: Path) -> None:
    """Put a copy on either side of an animal, within 30 degrees of its heading or of the opposite."""
    task = taskzoo.load_task(run / "checkpoints" / "last.ckpt")
    assert isinstance(task, Keypoints) and task.top_down is not None
    body = task.top_down.finder.body
    data = KeypointData(root=root, animals="auto", split="all")
    data.prepare_scoring()
    items = data.items["val"]
    chosen = np.linspace(0.75 * len(items), len(items) - 1, FRAMES).astype(int)
    for distance in DISTANCES:
        rng = np.random.default_rng(0)
        missed = extra = total = 0
        errors = []
        for index in chosen:
            (pixels,), scene = data.reader.read(items[index])
            assert pixels is not None
            poses = poses_of([each.labels for each in scene.animals], task.keypoint_names)
            centres = body.centres(poses)
            host = rng.integers(len(poses))
            offsets = poses[host][np.isfinite(poses[host, :, 0])] - centres[host]
            across = np.linalg.svd(offsets)[2][1]
            canvas = pixels.copy()
            for side in (-1, 1):
                angle = rng.uniform(-1, 1) * math.pi / 6 + rng.choice([0, math.pi])
                move = turn_and_move(
                    centres[host], centres[host] + side * distance * body.size * across, angle
                )
                paste(canvas, pixels, poses[host], move, body.size)
                poses = np.concatenate([poses, transform(move, poses[host, None])])
            (found,) = taskzoo.predict(task, canvas)[0].peaks()
            distances = pose_distances(poses[:, None], found[None, ..., :2])
            pairs = closest_pairs(np.where(distances <= MATCH_RADIUS * body.size, distances, np.nan))
            errors += [np.linalg.norm(poses[row] - found[column, :, :2], axis=1) for row, column in pairs]
            total += len(poses)
            missed += len(poses) - len(pairs)
            extra += len(found) - len(pairs)
        print(
            f"centres {distance * body.size:.0f} px apart: {missed} missed and {extra} extra of {total}; the others "
            f"have a median of {np.nanmedian(errors):.2f} px, and a mean of {np.nanmean(errors):.2f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("keys", nargs="*")
    parser.add_argument("--run", type=Path)
    options = parser.parse_intermixed_args()
    run = options.run or new_folder(Path("runs", "animals")) / "run"
    if options.run is None:
        train(
            "experiment=keypoints_animals",
            f"data.root={options.data}",
            *SHORT_RUN,
            *options.keys,
            f"run_dir={run}",
        )
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(f"{run}: {(usage.ru_utime + usage.ru_stime) / 60:.1f} CPU minutes")
    metrics = json.loads((run / "result.json").read_text())["metrics"]
    print(", ".join(f"{name} {metrics[name]:.2f}" for name in SCORES if name in metrics), flush=True)
    crowded(run, options.data)


if __name__ == "__main__":
    main()
