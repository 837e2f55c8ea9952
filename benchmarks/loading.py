"""Times the loader of each full recipe on one core, with a warm cache: `python -m benchmarks.loading [CASE ...]`.

"Loading" is the CPU time that a GPU cannot take over: reading one step's samples and stacking them. "Unpacking" is
the stage that runs on the GPU if there is one, and otherwise on this core.
"""

import argparse
import json
import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch.utils._pytree import tree_leaves

from taskzoo.core.data import AnyData
from taskzoo.core.data.packed import moved, unpack_together
from taskzoo.core.data.samplers import Draw
from taskzoo.core.data.samples import collate_in_order
from taskzoo.datamodules.demo import photos
from taskzoo.datamodules.flow.formats import write_flo
from taskzoo.engine.build import build_data
from taskzoo.engine.config.request import Request
from taskzoo.engine.configure import configure
from taskzoo.engine.hardware import tune_for_training
from taskzoo.engine.run import console

FILES = 6
KEYPOINTS = 17
UNPACKED_STEPS = 2


def write_photos(folder: Path, size: tuple[int, int], name: str = "{}.png") -> None:
    for number, file in enumerate((photos.photo_files(photos.TRAIN) * FILES)[:FILES]):
        Image.open(file).convert("RGB").resize(size).save(folder / name.format(number), compress_level=1)


def write_chairs(folder: Path) -> None:
    for frame in (1, 2):
        write_photos(folder, (512, 384), f"{{:05}}_img{frame}.ppm")
    for number in range(FILES):
        write_flo(folder / f"{number:05}_flow.flo", np.ones((384, 512, 2), np.float32))


def write_winds(folder: Path) -> None:
    degrees = np.arange(560) / 16
    field = gaussian_filter(np.random.RandomState(0).rand(560, 560), 3)
    for frame in range(2 * FILES):
        with netCDF4.Dataset(folder / f"{frame}.nc4", "w") as file:
            for name, values in {"time": np.array([30.0 * frame]), "lat": degrees, "lon": degrees}.items():
                file.createDimension(name, len(values))
                file.createVariable(name, "f8", (name,))[:] = values
            file["time"].units = "minutes since 2006-07-01"
            for name in ("QV", "U", "V"):
                file.createVariable(name, "f4", ("time", "lat", "lon"))[0] = np.roll(field, frame)


def write_labelled(folder: Path) -> None:
    """Frames the size of the mouse video's, with COCO's number of keypoints."""
    write_photos(folder, (396, 406))
    points = np.random.RandomState(0).uniform(50, 350, (FILES, KEYPOINTS, 3))
    points[..., 2] = 2
    labels = {
        "images": [{"id": n, "file_name": f"{n}.png", "width": 396, "height": 406} for n in range(FILES)],
        "annotations": [
            {"id": n, "image_id": n, "category_id": 1, "keypoints": each.ravel().tolist()}
            for n, each in enumerate(points)
        ],
        "categories": [{"id": 1, "name": "mouse", "keypoints": [f"point{n}" for n in range(KEYPOINTS)]}],
    }
    (folder / "labels.json").write_text(json.dumps(labels))


write_div2k = partial(write_photos, size=(2040, 1356))
#: Each case's keys, and what writes its data.
CASES: dict[str, tuple[str, Callable[[Path], None]]] = {
    "sr": ("task=sr", write_div2k),
    "sr_real": ("experiment=sr_real", write_div2k),
    "keypoints": ("task=keypoints task.framing=frame", write_labelled),
    "keypoints_few_labels": ("experiment=keypoints_few_labels", write_labelled),
    "flow": ("task=flow", write_chairs),
    "flow_g5nr": ("task=flow", write_winds),
    "inversion": ("task=inversion", partial(write_photos, size=(1024, 1024))),
    "diffusion": ("task=diffusion", partial(write_photos, size=(32, 32))),
}


def prepared(keys: str, root: Path) -> AnyData:
    """Return a recipe's DataModule, with a whole step as its batch."""
    words = [*keys.split(), "preset=full", f"data.root={root}", "data.group_by=file"]
    settings = configure(Request.of("train", words)).settings
    count = int(settings.batch.global_batch_size or settings.batch.batch_size)
    data = build_data(settings, batch_size=count)
    data.prepare_training()
    return data


def measure(data: AnyData, steps: int, device: torch.device) -> list[float]:
    """Return the median milliseconds of loading a step and of unpacking it, and the megabytes that it sends."""
    samples = data.dataset("train").left_packed()
    for index in range(len(samples)):  # fills the cache
        samples[index]
    loading, unpacking, sizes = [], [], []
    for step in range(steps):
        seeds = range(step * data.batch_size, (step + 1) * data.batch_size)
        start = time.process_time()
        stacks = collate_in_order([samples[Draw(seed % len(samples), seed)] for seed in seeds])
        loading.append(time.process_time() - start)
        sizes.append(sum(each.nbytes for each in tree_leaves(stacks) if torch.is_tensor(each)))
        if step < UNPACKED_STEPS or device.type == "cuda":
            unpacking.append(seconds_to_unpack(stacks, device))
    return [1000 * statistics.median(loading), 1000 * min(unpacking), statistics.median(sizes) / 1e6]


def seconds_to_unpack(stacks: list[Any], device: torch.device) -> float:
    clock = time.perf_counter if device.type == "cuda" else time.process_time
    start = clock()
    moved(unpack_together(stacks, device), device)
    if device.type == "cuda":
        torch.cuda.synchronize()
    return clock() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--steps", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tune_for_training(device.type, deterministic=False)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TASKZOO_CACHE_DIR"] = str(Path(scratch, "cache"))
        roots: dict[object, Path] = {}
        for name in options.cases:
            keys, write = CASES[name]
            if write not in roots:
                roots[write] = Path(tempfile.mkdtemp(dir=scratch))
                write(roots[write])
            data = prepared(keys, roots[write])
            rows.append(
                [name, data.batch_size, *(f"{each:.1f}" for each in measure(data, options.steps, device))]
            )
    titles = [
        "recipe",
        "samples a step",
        "loading, ms of CPU",
        f"unpacking, ms of {device.type}",
        "MB a step",
    ]
    print(console.table(titles, rows))


if __name__ == "__main__":
    main()
