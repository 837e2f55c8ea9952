"""How soon each demo reaches its usual score: with the default recipe, and with `<task>_fast`.

The target is the median, over three seeds, of the best score of the default recipe in this same run. A run reaches
it at the first validation that is as good. Its time includes start-up. The two recipes take turns.
"""

import argparse
import json
import math
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.demos import flow, sr
from benchmarks.probes import Validations, added, train
from taskzoo.engine.run import console
from taskzoo.engine.run.folder import new_folder

SEEDS = (0, 1, 2)
#: The length of each demo, and that length cut as `<task>_fast` cuts its own.
STEPS = {
    "sr": (1750, 875),
    "keypoints": (800, 400),
    "inversion": (2000, 700),
    "flow": (1000, 600),
    "diffusion": (1600, 1200),
}
#: `inversion_fast` was tuned on a generator that is fitted to the digits, and not on the demo's GAN.
KEYS = {"inversion": ["task.demo_generator={widths: [48,32,16], style_dim: 32, steps: 1000}"]}
UNSEEN_DATA = {"sr": sr.extra_scores, "flow": flow.extra_scores}


@dataclass(frozen=True)
class Run:
    folder: Path
    higher_is_better: bool
    #: The step, the seconds since the command was typed, and the score.
    validations: list[tuple[int, float, float]]

    @property
    def best(self) -> float:
        return (max if self.higher_is_better else min)(score for _, _, score in self.validations)

    def reaches(self, target: float) -> tuple[float, float]:
        """Return the steps and seconds that it took, which are infinite if it never got there."""
        for step, seconds, score in self.validations:
            if score >= target if self.higher_is_better else score <= target:
                return step, seconds
        return math.inf, math.inf


def run(folder: Path, *settings: str) -> Run:
    # One file serves all runs, so that `compare` finds no key but the seed that differs within a recipe.
    found, start = folder.with_name("validations.json"), time.time()
    train(*settings, *added(Validations, found), f"run_dir={folder}")
    monitor = json.loads((folder / "result.json").read_text())["monitor"]
    validations = [
        (each["step"], each["time"] - start, each[f"val/{monitor['metric']}"])
        for each in json.loads(found.read_text())
    ]
    return Run(folder, monitor["mode"] == "max", validations)


def extra_scores(task: str, runs: list[Run]) -> dict[str, float]:
    """Return the median scores on real data that the demo has never seen."""
    if task not in UNSEEN_DATA:
        return {}
    scores = [UNSEEN_DATA[task](each.folder) for each in runs]
    return {name: statistics.median(each[name] for each in scores) for name in scores[0]}


def summary(task: str, runs: list[Run], target: float) -> dict[str, float | str]:
    steps, seconds = map(statistics.median, zip(*(each.reaches(target) for each in runs), strict=True))
    return {
        "steps to the target": steps if math.isfinite(steps) else "not reached",
        "seconds to the target": seconds if math.isfinite(seconds) else "not reached",
        "seconds to the last step": statistics.median(each.validations[-1][1] for each in runs),
        "median score": statistics.median(each.best for each in runs),
        **{f"score of seed {seed}": each.best for seed, each in zip(SEEDS, runs, strict=True)},
        **extra_scores(task, runs),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.time_to_score", description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(STEPS))
    tasks = parser.parse_args().tasks
    parent = new_folder(Path("runs", "time_to_score"))
    print(__doc__)
    for task in tasks:
        steps, fewer = STEPS[task]
        recipes = {
            "default": [f"task={task}", f"trainer.max_steps={steps}"],
            "fast": [f"experiment={task}_fast", "preset=demo", f"trainer.max_steps={fewer}"],
        }
        runs: dict[str, list[Run]] = {name: [] for name in recipes}
        for seed in SEEDS:
            for name, settings in recipes.items():
                keys = (*settings, *KEYS.get(task, ()), f"seed={seed}")
                runs[name].append(run(parent / f"{task}_{name}_{seed}", *keys))
        target = statistics.median(each.best for each in runs["default"])
        default, fast = (summary(task, each, target) for each in runs.values())
        print(
            console.table([task, *recipes], [[name, default[name], fast[name]] for name in fast]), flush=True
        )
    print(f"Runs and previews: {parent}")


if __name__ == "__main__":
    main()
