"""Trains the heart's demo, and measures 20 other beating phantoms with it: `python -m benchmarks.keypoints_heart`.

Each heart has two views, at different heart rates and frame rates. `--run FOLDER` takes a finished run instead.
"""

import argparse
import resource
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.probes import train
from taskzoo.datamodules.keypoints.beating import write_cines
from taskzoo.engine.distributed.processes import command_line
from taskzoo.engine.run.folder import new_folder
from taskzoo.io.text import read_records

HEARTS = 20
#: No demo draws so many hearts.
FIRST_HEART = 100_000
SIDE = 96
FIGURES = ("ef_percent", "edv_ml", "esv_ml", "strain_percent", "fs_percent", "heart_rate_bpm")
#: A beat counts as found if its end-diastole lies within this share of a beat of the true one.
TOLERANCE = 0.25


def report(truth: list[dict[str, str]], output: Path) -> None:
    cines = {row["image"]: row for row in read_records(output / "cines.csv")}
    beats = read_records(output / "beats.csv")
    offsets = []
    for row in (each for each in truth if each["beats"]):
        true = np.array(row["ed_frames"].split(), float)
        found = np.array([each["ed_frame"] for each in beats if each["image"] == row["image"]], float)
        period = 60 * float(row["frame_rate"]) / float(row["heart_rate_bpm"])
        offsets += (abs(true[:, None] - found).min(1, initial=np.inf) / period).tolist()
    hits = sum(each <= TOLERANCE for each in offsets)
    print(f"{hits} of {len(offsets)} whole beats found, and {len(beats) - hits} others")
    print(
        f"end-diastole is off by a median of {np.median(offsets):.1%} of a beat, and at most {max(offsets):.1%}"
    )
    for method in ("single plane", "biplane"):
        rows = [row for row in truth if cines[row["image"]]["method"] == method]
        for figure in (each for each in FIGURES if rows[0][each]):
            errors = np.array(
                [float(cines[row["image"]][figure] or "nan") - float(row[figure]) for row in rows]
            )
            print(
                f"{method}, {len(rows)} cines, {figure}: mean error {abs(errors).mean():.2f}, "
                f"bias {errors.mean():+.2f}, worst {abs(errors).max():.2f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path)
    parser.add_argument("--first", type=int, default=FIRST_HEART, help="the number of the first heart")
    options = parser.parse_args()
    folder = new_folder(Path("runs", "heart"))
    run = options.run or folder / "run"
    if options.run is None:
        train("experiment=keypoints_heart", "preset=demo", "logger=none", f"run_dir={run}")
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(f"{run}: {usage.ru_utime + usage.ru_stime:.0f} CPU seconds")
    write_cines(folder / "cines", range(options.first, options.first + HEARTS), SIDE)
    keys = [f"weights={run}/checkpoints/best.ckpt", f"input={folder}/cines", f"output={folder}/out"]
    subprocess.run([*command_line("predict"), *keys, "task.chambers.lv.biplane=[a4c,a2c]"], check=True)
    report(read_records(folder / "cines" / "truth.csv"), folder / "out")


if __name__ == "__main__":
    main()
