"""Fine-tunes DCTLSA with mild damage, and scores it on Set5: `python -m benchmarks.sr_finetune`."""

import argparse
import json
import resource
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import taskzoo
from benchmarks.demos import reference_folder
from benchmarks.probes import train
from taskzoo.core import bicubic
from taskzoo.core.checkpoint import STARTING_MODEL
from taskzoo.core.pictures import panels, stacked
from taskzoo.datamodules.sr import SuperResolutionData
from taskzoo.engine.run import console
from taskzoo.engine.run.folder import new_folder
from taskzoo.io.images import write_image
from taskzoo.metrics.sr import paper_scores
from taskzoo.tasks.sr.previews import centre

SCALE = 4
#: Sized for under ten minutes on one core.
RECIPE = ("experiment=sr_finetune", "preset=demo", "trainer.max_steps=600", "trainer.val_check_interval=200")
SHOWN_SIDE = 224


@torch.no_grad()
def compare(files: dict[str, Path], set5: Path, folder: Path) -> None:
    """Print each model's scores on Set5, with and without the damage, and save the images side by side."""
    models: dict[str, Callable[[Tensor], Tensor]] = {"bicubic": partial(bicubic.resize, factor=SCALE)}
    models |= {name: taskzoo.load_model(file) for name, file in files.items()}
    for degradation in ("mild", "bicubic"):
        data = SuperResolutionData(scale=SCALE, root=set5, degradation=degradation, num_workers=0)
        data.prepare_scoring()
        scores: dict[str, list[list[float]]] = {name: [] for name in models}
        rows = []
        for (batch,) in data.val_dataloader():
            outputs = {name: model(batch.low) for name, model in models.items()}
            for name, output in outputs.items():
                found = paper_scores(output, batch.high, SCALE)
                scores[name].append([float(found["psnr"]), float(found["ssim"])])
            shown = outputs | {"truth": batch.high}
            rows.append(panels({name: centre(image, SHOWN_SIDE)[0] for name, image in shown.items()}))
        means = [[name, *torch.tensor(values).mean(0).tolist()] for name, values in scores.items()]
        print(console.table([f"Set5, data.degradation={degradation}", "PSNR", "SSIM"], means))
        write_image(picture := folder / f"set5_{degradation}.png", stacked(rows))
        print(f"Look at {picture}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="that of an earlier call, to go on with")
    weights, set5 = reference_folder("samples/weights"), reference_folder("samples/set5")
    if not (weights and set5):
        return
    folder = parser.parse_args().folder or new_folder(Path("runs", "sr_finetune"))
    start, run = weights / "dctlsa-x4.pt", folder / "run"
    train(*RECIPE, f"weights={start}", "logger=none", f"run_dir={run}", "resume=auto")
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{run}: {usage.ru_utime + usage.ru_stime:.0f} s of CPU")
    result = json.loads((run / "result.json").read_text())
    columns = {"fine-tuned": result["metrics"], STARTING_MODEL: result["baselines"][STARTING_MODEL]}
    print(f"The demo's held-out photos:\n{console.score_table(columns)}")
    compare({STARTING_MODEL: start, "fine-tuned": run / "checkpoints" / "last.ckpt"}, set5, folder)


if __name__ == "__main__":
    main()
