"""Runs the relabelling loop on drawn animals: `python -m benchmarks.keypoints_relabelling [KEY=VALUE ...]`.

The first clip has a clean floor, and the later ones are littered, as recordings change over a study.
The drawings' true positions stand in for the person who labels. A second fine-tuning without the corrections shows
what the further steps alone would give. All three models are scored, at their last step, on clips that none has seen.
"""

import argparse
import csv
import json
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from benchmarks.probes import train
from taskzoo.datamodules.keypoints.animals.arena import ANIMAL_COUNT, SHAPE, arena_item
from taskzoo.datamodules.keypoints.formats.deeplabcut import DRAFTS, FRAMES_FOLDER
from taskzoo.datamodules.keypoints.labels import TO_OUR_PIXELS
from taskzoo.engine.distributed.processes import command_line
from taskzoo.engine.run.folder import new_folder
from taskzoo.io.video import write_video
from taskzoo.samples.animals import VIDEO_FRAMES, draw_frame
from taskzoo.tasks.keypoints.pick import pick

RECIPE = ("experiment=keypoints_animals", "preset=demo", "logger=none")
INDIVIDUALS = [f"mouse{number}" for number in range(ANIMAL_COUNT)]


def film(folder: Path, clips: Sequence[int], has_litter: bool = False) -> Path:
    folder.mkdir(parents=True)
    for clip in clips:
        frames = (draw_frame(clip, number, has_litter) for number in range(VIDEO_FRAMES))
        write_video(folder / f"{clip}.mp4", frames)
    return folder


def correct(project: Path) -> None:
    """Put the true positions into every row of a project's drafts."""
    for table in project.glob(f"{FRAMES_FOLDER}/*/{DRAFTS}"):
        rows = list(csv.reader(table.read_text().splitlines()))
        for row in rows[4:]:
            frame = arena_item(int(row[1]), int(row[2].removeprefix("img").removesuffix(".png")))
            truth = {INDIVIDUALS[int(each.individual or 0)]: each.labels for each in frame.animals}
            for column in range(3, len(row)):
                _, individual, name, axis = (header[column] for header in rows[:4])
                strokes = truth.get(individual, {}).get(name)
                row[column] = (
                    f"{strokes[0].points[0, 'xy'.index(axis)] - TO_OUR_PIXELS:.2f}" if strokes else ""
                )
        with table.open("w", newline="") as file:
            csv.writer(file).writerows(rows)


def labelled(videos: Path, output: Path, count: int) -> Path:
    pick([videos], output, list(SHAPE), INDIVIDUALS, count)
    correct(output / "dlc")
    return output / "dlc"


def score(title: str, folder: Path, *keys: str) -> Path:
    """Train, print the scores, and return the weights."""
    train(*RECIPE, *keys, f"run_dir={folder}")
    metrics = json.loads((folder / "result.json").read_text())["metrics"]
    cells = (f"{metrics[name]:.2f}" for name in ("error_px", "error_px_median", "missed", "extra"))
    print(f"| {title} | {' | '.join(cells)} |", flush=True)
    return folder / "checkpoints" / "last.ckpt"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", nargs="*", help="for all three runs")
    parser.add_argument("--first", type=int, default=3, help="frames in the first set")
    parser.add_argument("--corrected", type=int, default=10, help="frames of each of two further videos")
    parser.add_argument("--steps", type=int, default=200, help="of each run")
    parser.add_argument("--clean", action="store_true", help="the later clips have no litter, like the first")
    options = parser.parse_intermixed_args()
    has_litter = not options.clean
    parent = new_folder(Path("runs", "relabelling"))
    held_out = labelled(film(parent / "unseen", range(10, 14), has_litter), parent / "held_out", 10)
    project = labelled(film(parent / "day1", [0]), parent / "project", options.first)
    steps = (f"trainer.max_steps={options.steps}", f"trainer.val_check_interval={options.steps}")
    keys = (f"data.root={project}", f"data.val_root={held_out}", *steps, *options.keys)

    print("| Trained on | Mean error, px | Median | Missed | Extra |\n|---|---|---|---|---|")
    weights = f"weights={score(f'{options.first} frames', parent / 'first', *keys)}"
    score("those, for as many steps again", parent / "longer", weights, *keys)

    drafts = parent / "drafts"
    asked = ("task.output_formats=[dlc]", f"task.frames_to_correct={options.corrected}", "overlay=false")
    places = (f"input={film(parent / 'day2', [1, 2], has_litter)}", f"output={drafts}")
    subprocess.run(
        [*command_line("predict"), weights, *places, *asked], check=True, stdout=subprocess.DEVNULL
    )
    correct(drafts / "dlc")
    shutil.copytree(drafts / "dlc" / FRAMES_FOLDER, project / FRAMES_FOLDER, dirs_exist_ok=True)
    score(f"those and {2 * options.corrected} corrected drafts, likewise", parent / "second", weights, *keys)
    print(f"\nVideos, labels and runs: {parent}")


if __name__ == "__main__":
    main()
