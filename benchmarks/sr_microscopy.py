"""Restoration of deep images and stacks: `python -m benchmarks.sr_microscopy {noise2void,depths}`."""

import argparse
from pathlib import Path

import cv2
import numpy as np
import tifffile
import torch

import taskzoo
from benchmarks.probes import train
from taskzoo.core.pictures import panels, stacked
from taskzoo.datamodules.demo import photos, stacks
from taskzoo.engine.run import console
from taskzoo.engine.run.folder import new_folder
from taskzoo.io.images import Pixels, write_image

DEMO = ("preset=demo", "logger=none", "resume=auto")
OWN_PHOTOS = ("astronaut.png", "camera.png", "coffee.png", "chelsea.png")
SIGMAS = np.arange(0.3, 4, 0.05)
#: Each depth's type, and how many of its counts make one 8-bit level.
DEPTHS = {"8 bits": (np.uint8, 1), "12 bits in 16": (np.uint16, 16), "float counts": (np.float32, 7.3)}
DEPTH_NOISE = 15
DEPTH_STEPS = 200


def rmse(image: Pixels, truth: Pixels) -> float:
    return float(np.sqrt(np.square(image.astype(np.float64) - truth).mean()))


def restored(run: Path, stack: Path) -> Pixels:
    (answer,) = taskzoo.predict(run / "checkpoints" / "best.ckpt", stack)
    return np.concatenate([plane.numpy() for plane in answer.frames[0]])


def against_blur(run: Path, pairs: list[tuple[Path, Path]]) -> None:
    """Print each stack's error in counts, beside that of the blur that suits it best, and save a plane of each."""
    rows, pictures = [], []
    for clean, noisy in pairs:
        truth, counts = (tifffile.imread(file).astype(np.float32) for file in (clean, noisy))
        blurs = (np.array([cv2.GaussianBlur(plane, (0, 0), sigma) for plane in counts]) for sigma in SIGMAS)
        best = min(blurs, key=lambda each: rmse(each, truth))
        answers = {"input": counts, "best blur": best, "ours": restored(run, noisy)}
        rows.append([noisy.stem, *(rmse(each, truth) for each in answers.values())])
        levels = {
            name: (each[0].astype(np.float32) - stacks.OFFSET) / stacks.GAIN
            for name, each in (answers | {"truth": truth}).items()
        }
        pictures.append(
            panels(
                {
                    name: torch.from_numpy(each.repeat(2, 0).repeat(2, 1))[None] / 255
                    for name, each in levels.items()
                }
            )
        )
    means = np.array([row[1:] for row in rows]).mean(0).tolist()
    print(console.table(["RMSE, counts", *answers], [*rows, ["mean", *means]]))
    write_image(run / "restored.png", stacked(pictures))
    print(f"Look at {run / 'restored.png'}")


def noise2void(folder: Path) -> None:
    """The demo, scored on its held-out stacks."""
    train("experiment=sr_noise2void", *DEMO, f"run_dir={folder / 'noise2void'}")
    against_blur(folder / "noise2void", stacks.stack_files(photos.HELD_OUT))


def depths(folder: Path) -> None:
    """The same noisy and clean images in three depths, under the default `data.normalise`."""
    pairs = [stacks.write_pair(photo, folder / "stacks") for photo in photos.photo_files(OWN_PHOTOS)]
    cleans = np.array([(tifffile.imread(clean) - stacks.OFFSET) / stacks.GAIN for clean, _ in pairs])
    noisies = np.random.default_rng(0).normal(cleans, DEPTH_NOISE).round().clip(0, 255)
    rows = []
    for name, (dtype, gain) in DEPTHS.items():
        root = folder / "depths" / name.replace(" ", "_")
        for side, levels in (("clean", cleans), ("noisy", noisies)):
            for index, planes in enumerate(levels):
                file = root / ("train" if index else "val") / side / f"{OWN_PHOTOS[index]}.tif"
                file.parent.mkdir(parents=True, exist_ok=True)
                tifffile.imwrite(file, (planes * gain).astype(dtype), imagej=True, metadata={"axes": "ZYX"})
        keys = (f"data.root={root}", "data.normalise=auto", f"trainer.max_steps={DEPTH_STEPS}")
        train("experiment=sr_microscopy", *DEMO, *keys, f"run_dir={root}_run")
        output = restored(Path(f"{root}_run"), root / "val" / "noisy" / f"{OWN_PHOTOS[0]}.tif")
        rows.append([name, rmse(noisies[0], cleans[0]), rmse(output / gain, cleans[0])])
    print(console.table(["RMSE, levels of 255", "input", "ours"], rows))


def main() -> None:
    parts = {part.__name__: part for part in (noise2void, depths)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", nargs="?", type=Path, help="that of an earlier call, to go on with")
    arguments = parser.parse_args()
    parts[arguments.part](arguments.folder or new_folder(Path("runs", "sr_microscopy")))


if __name__ == "__main__":
    main()
