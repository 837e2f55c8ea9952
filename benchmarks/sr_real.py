"""Trains the demo network on real-world damage, then adversarially: `python -m benchmarks.sr_real`."""

import argparse
from pathlib import Path

import torch
from torch import Tensor

import taskzoo
from benchmarks.demos import reference_folder
from benchmarks.probes import train
from taskzoo.core import bicubic
from taskzoo.core.pictures import panels, stacked
from taskzoo.datamodules.sr import SuperResolutionData
from taskzoo.engine.run import console
from taskzoo.engine.run.folder import new_folder
from taskzoo.io.images import write_image
from taskzoo.metrics.sr import eight_bit_levels, luma, paper_scores
from taskzoo.tasks.sr.previews import centre

SCALE = 2
BOTH_STAGES = ("task=sr", "preset=demo", "data.degradation=real", "data.shuffle_colours=true", "logger=none")
#: Each stage is sized for under ten minutes on two cores.
FIRST_STAGE = ("trainer.max_steps=5000",)
SECOND_STAGE = (
    "task.losses.gan=0.02",
    "optimizer.lr=1e-3",
    "optimizer.betas=[0.9,0.99]",
    "trainer.max_steps=2000",
)
SHOWN_SIDE = 224


def last_of(run: Path) -> Path:
    return run / "checkpoints" / "last.ckpt"


def trained(run: Path, *arguments: str) -> None:
    """A stage that the folder has finished is not repeated."""
    seconds = train(*BOTH_STAGES, *arguments, f"run_dir={run}", "resume=auto")
    print(f"{run}: {seconds:.0f} s", flush=True)


def edge_strength(image: Tensor) -> float:
    """The mean step in brightness between neighbouring pixels. Blur lowers it, and noise raises it too."""
    levels = luma(eight_bit_levels(image))
    return float(levels.diff(dim=2).abs().mean() + levels.diff(dim=3).abs().mean())


@torch.no_grad()
def compare(runs: dict[str, Path], set5: Path, picture: Path) -> None:
    """Print each stage's scores on Set5, degraded as `eval` degrades it, and save the images side by side."""
    data = SuperResolutionData(scale=SCALE, root=set5, degradation="real")
    data.prepare_scoring()
    models = {name: taskzoo.load_model(last_of(run)) for name, run in runs.items()}
    scores: dict[str, list[tuple[float, float]]] = {name: [] for name in ("bicubic", *models)}
    rows = []
    for (batch,) in data.val_dataloader():
        outputs = {"bicubic": bicubic.resize(batch.low, SCALE)}
        outputs |= {name: model(batch.low) for name, model in models.items()}
        for name, output in outputs.items():
            psnr = float(paper_scores(output, batch.high, SCALE)["psnr"])
            scores[name].append((psnr, edge_strength(output) / edge_strength(batch.high)))
        shown = outputs | {"truth": batch.high}
        rows.append(panels({name: centre(image, SHOWN_SIDE)[0] for name, image in shown.items()}))
    means = [[name, *torch.tensor(values).mean(0).tolist()] for name, values in scores.items()]
    print(console.table(["degraded Set5", "PSNR", "edges, as a share of the truth's"], means))
    write_image(picture, stacked(rows))
    print(f"Look at {picture}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="that of an earlier call, to go on with")
    folder = parser.parse_args().folder or new_folder(Path("runs", "sr_real"))
    runs = {"first stage": folder / "first", "adversarial": folder / "second"}
    trained(runs["first stage"], *FIRST_STAGE)
    trained(runs["adversarial"], f"weights={last_of(runs['first stage']).absolute()}", *SECOND_STAGE)
    if set5 := reference_folder("samples/set5"):
        compare(runs, set5, folder / "set5.png")


if __name__ == "__main__":
    main()
