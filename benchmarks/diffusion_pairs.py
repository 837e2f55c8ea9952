"""Digits from their transposed negatives: `python -m benchmarks.diffusion_pairs [RUN]`.

It trains the demo unless RUN is there. The inputs are made and the errors measured here, on the held-out digits.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

import taskzoo
from benchmarks.probes import train
from taskzoo.datamodules.demo.digits import load_digits
from taskzoo.engine.run import console
from taskzoo.engine.run.folder import new_folder


def main() -> None:
    folder = Path(sys.argv[1]) if sys.argv[1:] else new_folder(Path("runs", "pairs")) / "demo"
    if not folder.exists():
        seconds = train("experiment=diffusion_pairs", "preset=demo", f"run_dir={folder}")
        print(f"Trained in {seconds:.0f} s", flush=True)
    images, _ = load_digits()
    rows = [
        int(name.partition("/")[2]) for name in json.loads((folder / "split.json").read_text())["held_out"]
    ]
    digits = images[rows]
    negatives = 1 - digits.transpose(0, 2, 1)
    drawn = taskzoo.predict(folder / "checkpoints" / "last.ckpt", negatives[..., None])
    samples = torch.cat([each.samples for each in drawn])[:, :, 0].numpy()
    answers = {
        "a sample": samples[:, 0],
        f"the mean of {samples.shape[1]} samples": samples.mean(1),
        "the mean training image": np.delete(images, rows, 0).mean(0),
        "the input": negatives,
    }
    errors = [[name, float(np.abs(answer - digits).mean())] for name, answer in answers.items()]
    print(console.table([f"{len(digits)} held-out digits", "mean error in 0..1"], errors))


if __name__ == "__main__":
    main()
