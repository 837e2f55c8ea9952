"""A small DiT with and without representation alignment: `python -m benchmarks.diffusion_repa [FOLDER]`.

Both learn 32 px crops of the bundled photos for equally many steps, from the same weights and in the same order.
No score uses DINOv2, which only one of them has seen. Runs that FOLDER holds are reused.
"""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

import taskzoo
from benchmarks.probes import train
from taskzoo.datamodules.demo import photos
from taskzoo.engine.run import console
from taskzoo.engine.run.folder import new_folder
from taskzoo.io.images import read_tensor
from taskzoo.metrics.frechet import FrechetDistance
from taskzoo.tasks.diffusion import Diffusion

SIDE = 32
TILE = 128
CROPS_PER_TILE = 12
SAMPLES = 600
SEEDS = (0, 1)
RECIPE = (
    *(
        "task=diffusion",
        "preset=demo",
        "task.process=flow",
        "task.conditional=false",
        f"task.image_size={SIDE}",
    ),
    *("model=dit", "model.patch_size=4", "model.layers=6", "optimizer.lr=2e-3", "data.batch_size=16"),
    *("trainer.max_steps=1000", "trainer.val_check_interval=1000", "task.preview_count=16", "logger=none"),
)


def write_crops(root: Path) -> None:
    """Cut the photos into tiles, and take crops of several sizes inside each. Every fifth tile is held out."""
    random = np.random.default_rng(0)
    pictures = [
        Image.open(file).convert("RGB") for file in photos.photo_files(photos.TRAIN + photos.HELD_OUT)
    ]
    tiles = [
        picture.crop((left, top, left + TILE, top + TILE))
        for picture in pictures
        for left, top in itertools.product(*(range(0, side - TILE + 1, TILE) for side in picture.size))
    ]
    for (number, tile), copy in itertools.product(enumerate(tiles), range(CROPS_PER_TILE)):
        side = int(random.integers(TILE // 2, TILE))
        left, top = random.integers(TILE - side + 1, size=2).tolist()
        (folder := root / ("train" if number % 5 else "val")).mkdir(parents=True, exist_ok=True)
        tile.crop((left, top, left + side, top + side)).resize((SIDE, SIDE)).save(
            folder / f"t{number}c{copy}x.png"
        )


@torch.no_grad()
def features(network: nn.Module, images: Tensor) -> Tensor:
    """Return ResNet-18's pooled features of images in 0..1, at twice their size."""
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    enlarged = functional.interpolate((images - mean) / deviation, scale_factor=2, mode="bilinear")
    return torch.cat([network(part) for part in enlarged.split(100)])


def frechet(real: Tensor, generated: Tensor) -> float:
    distance = FrechetDistance(real.shape[1])
    distance.update(real, real=True)
    distance.update(generated, real=False)
    return float(distance.compute())


def main() -> None:
    parent = Path(sys.argv[1]) if sys.argv[1:] else new_folder(Path("runs", "repa"))
    if not (root := parent / "crops").exists():
        write_crops(root)
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    real, held_out = (
        features(resnet, torch.stack([read_tensor(file, 3) for file in sorted((root / split).iterdir())]))
        for split in ("train", "val")
    )
    rows = []
    for seed, weight in itertools.product(SEEDS, (0, 0.5)):
        folder = parent / f"repa{weight}_seed{seed}"
        if not folder.exists():
            train(
                *RECIPE,
                f"data.root={root}",
                f"task.losses.repa={weight}",
                f"seed={seed}",
                f"run_dir={folder}",
            )
        metrics = json.loads((folder / "result.json").read_text())["metrics"]
        task = taskzoo.load_task(folder / "checkpoints" / "last.ckpt")
        assert isinstance(task, Diffusion)
        distance = frechet(real, features(resnet, task.sample(SAMPLES)))
        rows.append([seed, weight, metrics["loss"], metrics["image_error"], distance])
    print(
        console.table(["seed", "repa", "held-out loss", "image_error", "Frechet distance, ResNet-18"], rows)
    )
    print(
        f"The {len(held_out)} held-out crops lie {frechet(real, held_out):.1f} from the {len(real)} of training."
    )


if __name__ == "__main__":
    main()
