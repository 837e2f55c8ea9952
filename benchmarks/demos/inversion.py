"""What refinement, pivotal tuning, e4e and ReStyle make of the demo, and what a generator that was never fitted does.

`python -m benchmarks.demos.inversion RUN [PART ...]` prints some parts for a finished demo run, and keeps the runs
that they need inside it.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import taskzoo
from taskzoo.core.pictures import beside, captioned, fit, stacked
from taskzoo.datamodules.inversion import InversionData
from taskzoo.io.images import write_image
from taskzoo.tasks.inversion import Inversion

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"
REFINED = "task.refine_steps=50"
TUNED = "task.tune_steps=350"
TUNED_DIGITS = 16
RESTYLE_STEPS = 500  # a quarter of the demo's, as each has five passes
#: The amounts of the strip. SeFa's are lengths, and the PCA's are standard deviations.
AMOUNTS = {"sefa": (-2, -1, 1, 2), "pca": (-2, -1, 1, 2)}


def _metrics(command: str, *arguments: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        return _run(Path(folder, "run"), command, *arguments)


def _run(run_dir: Path, command: str, *arguments: str) -> dict[str, float]:
    subprocess.run([sys.executable, SCRIPTS / f"{command}.py", *arguments, f"run_dir={run_dir}"], check=True)
    return dict(json.loads((run_dir / "result.json").read_text())["metrics"])


def _weights(run_dir: Path) -> Path:
    return run_dir / "checkpoints" / "last.ckpt"


def _train(model: str, run_dir: Path, *more: str) -> dict[str, float]:
    """Train another encoder for the demo's generator, unless that is done."""
    generator = f"task.generator={run_dir / 'demo_generator.pt'}"
    keys = ("task=inversion", "preset=demo", f"model={model}", generator, "logger=none", "resume=auto")
    return _run(run_dir / model, "train", *keys, *more)


def _encoded(run_dir: Path) -> tuple[Inversion, torch.Tensor]:
    """Return a run's task, and its codes for the held-out digits."""
    task = taskzoo.load_task(_weights(run_dir))
    assert isinstance(task, Inversion)
    data = InversionData(image_size=task.image_size, demo=True)
    data.prepare_training(json.loads((run_dir / "split.json").read_text())["held_out"])
    images: list[Any] = [data.load(item, 0, train=False).image for item in data.items["val"]]
    return task, task.encode(torch.stack(images))


def refinement(run_dir: Path) -> dict[str, float]:
    return {"mse_refined": _metrics("eval", f"weights={_weights(run_dir)}", REFINED)["mse"]}


def random_generator(_run_dir: Path) -> dict[str, float]:
    unfitted = "task.demo_generator={widths: [32, 32, 16], style_dim: 32, steps: 0}"
    scores = _metrics("train", "task=inversion", unfitted, "logger=none")
    return {"mse_random_generator": scores["mse"]}


def tuning(run_dir: Path) -> dict[str, float]:
    some = (
        f"weights={_weights(run_dir)}",
        f"data.val_batch_size={TUNED_DIGITS}",
        "trainer.limit_val_batches=1",
    )
    return {
        f"mse_refined, {TUNED_DIGITS} digits": _metrics("eval", *some, REFINED)["mse"],
        f"mse_tuned, {TUNED_DIGITS} digits": _metrics("eval", *some, REFINED, TUNED)["mse"],
    }


def e4e(run_dir: Path) -> dict[str, float]:
    """The spread is the mean distance of an image's styles from their own mean."""
    scores = {"e4e mse": _train("e4e", run_dir)["mse"]}
    for name, folder in (("e4e", run_dir / "e4e"), ("pSp", run_dir)):
        _, codes = _encoded(folder)
        scores[f"{name} spread"] = float((codes - codes.mean(1, keepdim=True)).norm(dim=2).mean())
    return scores


def restyle(run_dir: Path) -> dict[str, float]:
    scores = _train("restyle", run_dir, f"trainer.max_steps={RESTYLE_STEPS}")
    passes = [name for name in scores if name.startswith("mse_pass_")]
    return {f"ReStyle {name}": scores[name] for name in (*passes, "mse")}


def edits(run_dir: Path) -> dict[str, float]:
    """Draw the first two directions of each method as `edits.png`, and measure their largest amount's change."""
    task, codes = _encoded(run_dir)
    plain = task.decode(codes).clamp(-1, 1)
    rows = []
    scores = {}
    for method, amounts in AMOUNTS.items():
        for component in (0, 1):
            direction = task.direction(method=method, component=component)
            images = {"reconstruction": plain}
            for amount in amounts:
                edited = task.decode(task.edit(codes, direction, amount)).clamp(-1, 1)
                images[f"{amount:+g} {method} {component}"] = edited
            scores[f"{method} {component}, mse of the change"] = float((edited - plain).square().mean())
            rows.append(beside([captioned(fit((each[0] + 1) / 2), label) for label, each in images.items()]))
    write_image(run_dir / "edits.png", stacked(rows))
    return scores


PARTS = {part.__name__: part for part in (refinement, random_generator, tuning, e4e, restyle, edits)}


def extra_scores(run_dir: Path, parts: tuple[str, ...] = tuple(PARTS)) -> dict[str, float]:
    return {name: value for part in parts for name, value in PARTS[part](run_dir).items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("parts", nargs="*", default=tuple(PARTS), help=", ".join(PARTS))
    options = parser.parse_args()
    for label, score in extra_scores(options.run.absolute(), tuple(options.parts)).items():
        print(f"{label}: {score:.4g}")
