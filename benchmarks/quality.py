"""Runs each demo as a user would, and reports its time and score: `python -m benchmarks.quality [TASK ...]`."""

import argparse
import json
from importlib import import_module, util
from pathlib import Path

from benchmarks.probes import train
from taskzoo.engine import hardware
from taskzoo.engine.config import tree
from taskzoo.engine.run import console
from taskzoo.engine.run.folder import new_folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=tree.options("task"))
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    parent, settings = new_folder(Path("runs", "demos")), [f"precision={options.precision}"]
    if options.precision == "bf16" and not hardware.has_bf16(hardware.choose_accelerator("auto")):
        print("No bf16 arithmetic here, so it is emulated: the scores count, and the times do not.")
        settings.append("+callbacks.bf16._target_=benchmarks.emulation.EmulatedBf16")
    for task in options.tasks:
        folder = parent / task
        seconds = train(f"task={task}", *settings, f"run_dir={folder}")
        result = json.loads((folder / "result.json").read_text())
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
