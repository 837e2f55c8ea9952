"""Whether the demo draws the digit that a prompt names: `python -m benchmarks.diffusion_text [RUN_DIR]`.

The judge is the nearest real digit, by its pixels. A RUN_DIR that exists is reused.
"""

import sys
from pathlib import Path

import torch

import taskzoo
from benchmarks.probes import train
from taskzoo.datamodules.demo.digits import load_digits
from taskzoo.datamodules.diffusion.arrays import DIGIT_WORDS, PHRASES
from taskzoo.engine.run import console
from taskzoo.engine.run.folder import new_folder
from taskzoo.tasks.diffusion import Diffusion

#: Each has about 500 samples. The last names no digit, and so shows what chance gives.
PROMPTS = {
    "the captions' phrases": PHRASES,
    "other phrases": (
        "draw a {} for me",
        "digit {}",
        "this is the numeral {}",
        "an image of the digit {}",
        "{} in ink",
    ),
    "no digit named": ("a handwritten digit",),
}
SAMPLES = 500


def main() -> None:
    folder = Path(sys.argv[1]) if sys.argv[1:] else new_folder(Path("runs", "text")) / "run"
    if not folder.exists():
        train("task=diffusion", "preset=demo", "model=dit", "task.condition=text", f"run_dir={folder}")
    images, digits = (torch.from_numpy(array) for array in load_digits())
    real = images.flatten(1)
    neighbours = torch.cdist(real, real).fill_diagonal_(torch.inf).argmin(1)
    print(
        f"On real digits, the judge is right {(digits[neighbours] == digits).double().mean():.1%} of the time."
    )
    rows = []
    for guidance in (1, 2):
        task = taskzoo.load_task(
            folder / "checkpoints" / "last.ckpt", overrides=[f"task.guidance={guidance}"]
        )
        assert isinstance(task, Diffusion)
        row = [str(guidance)]
        for phrases in PROMPTS.values():
            prompts = [phrase.format(word) for phrase in phrases for word in DIGIT_WORDS.values()]
            samples = task.sample(round(SAMPLES / len(prompts)), prompts=prompts, batch_size=250).flatten(1)
            judged = digits[torch.cdist(samples, real).argmin(1)]
            row.append(f"{(judged == torch.arange(len(samples)) % 10).double().mean():.1%}")
        rows.append(row)
    print(console.table(["guidance", *PROMPTS], rows))


if __name__ == "__main__":
    main()
