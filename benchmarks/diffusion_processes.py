"""DDPM, EDM and rectified flow on the demo's digits: `python -m benchmarks.diffusion_processes [FOLDER]`.

The three train one UNet for equally many steps, and flow trains a DiT too. Runs that FOLDER holds are reused.
"""

import json
import sys
from pathlib import Path

from benchmarks.demos.diffusion import judge
from benchmarks.probes import train
from taskzoo.engine.run import console
from taskzoo.engine.run.folder import new_folder

RUNS = {
    "ddpm": [],
    "edm": ["task.process=edm"],
    "flow": ["task.process=flow"],
    "dit": ["task.process=flow", "model=dit"],
}
SAMPLES = 500
#: By the sampler and its steps. N steps of Heun's method take 2N - 1 evaluations.
COLUMNS = [("dpmpp_2m", 4), ("dpmpp_2m", 8), ("dpmpp_2m", 20), ("heun", 8)]


def main() -> None:
    parent = Path(sys.argv[1]) if sys.argv[1:] else new_folder(Path("runs", "processes"))
    rows = []
    for name, keys in RUNS.items():
        folder = parent / name
        if not folder.exists():
            seconds = train("task=diffusion", "preset=demo", *keys, f"run_dir={folder}")
            print(f"{name} trained in {seconds:.0f} s", flush=True)
        row = [name, json.loads((folder / "result.json").read_text())["metrics"]["image_error"]]
        for sampler, steps in COLUMNS:
            scores = judge(folder, SAMPLES, [f"task.sampler={sampler}", f"task.sampling_steps={steps}"])
            row.append(f"{scores['class_accuracy']:.1%} / {scores['pixel_frechet']:.3f}")
        rows.append(row)
    print(
        "The share of samples in the class asked for / the Frechet distance of their pixels from real digits'"
    )
    print(console.table(["", "image_error", *(f"{sampler} {steps}" for sampler, steps in COLUMNS)], rows))


if __name__ == "__main__":
    main()
