"""Runs each demo as a user would, and reports its time and score: `python -m benchmarks.quality [TASK ...]`."""

import argparse
import json
import os
import subprocess
import time
from importlib import import_module, util
from pathlib import Path

from taskzoo.engine import console
from taskzoo.engine.config import tree
from taskzoo.engine.processes import command_line
from taskzoo.engine.run_folder import new_folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=tree.options("task"))
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    parent = new_folder(Path("runs", "demos"))
    for task in options.tasks:
        folder, start = parent / task, time.perf_counter()
        command = [
            *command_line("train"),
            f"task={task}",
            f"precision={options.precision}",
            f"run_dir={folder}",
        ]
        subprocess.run(
            command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"WANDB_MODE": "offline"}
        )
        seconds, result = time.perf_counter() - start, json.loads((folder / "result.json").read_text())
        lead, module = result["monitor"]["metric"], f"benchmarks.demos.{task}"
        scores = {
            "seconds": seconds,
            lead: result["metrics"][lead],
            f"baseline {lead}": result["baseline"][lead],
        }
        if util.find_spec(module):
            scores |= import_module(module).extra_scores(folder)
        print(console.table([task, ""], list(scores.items())), flush=True)
    print(f"Runs and previews: {parent}")


if __name__ == "__main__":
    main()
