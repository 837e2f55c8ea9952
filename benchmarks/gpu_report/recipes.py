"""The full recipes that are timed, with made-up data in the layouts and at the sizes of the usual data sets."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.case import Case, Shape
from benchmarks.cases import diffusion, flow, inversion, keypoints, sr
from benchmarks.keypoints_targets import crowded_labels
from taskzoo.datamodules.demo import photos
from taskzoo.datamodules.flow.formats import write_flo
from taskzoo.models.stylegan2 import StyleGAN2

Size = tuple[int, int]  # height and width

TINY_SIZE = (128, 128)
FILES = 48


def write_photos(files: list[Path], size: Size) -> None:
    """Bundled photos, enlarged and with a sensor's noise, without which they would decode too quickly."""
    sources = photos.photo_files(photos.TRAIN)

    def write(index: int) -> None:
        photo = np.asarray(Image.open(sources[index % len(sources)]).convert("RGB").resize(size[::-1]))
        noise = np.random.default_rng(index).integers(0, 5, photo.shape, np.uint8)
        Image.fromarray(photo.clip(max=250) + noise).save(files[index], compress_level=1)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(len(files))))


def _photo_folder(root: Path, size: Size) -> None:
    write_photos([root / f"{index:05d}.png" for index in range(FILES)], size)


def _labelled_frames(root: Path, size: Size) -> None:
    _photo_folder(root, size)
    rng = np.random.default_rng(0)

    def labels() -> Iterator[tuple[str, dict[str, str]]]:
        for name, stroke in zip(keypoints.NAMES, crowded_labels(rng, min(size)), strict=True):
            x, y = (" ".join(map(str, axis)) for axis in stroke.points.T)
            yield name, {"type": name.partition("-")[0], "x": x, "y": y}

    frames = {file.name: {"labels": dict(labels())} for file in sorted(root.iterdir())}
    (root / "labels.json").write_text(json.dumps(frames))


def _flying_chairs(root: Path, size: Size) -> None:
    write_photos([root / f"{index // 2:05d}_img{index % 2 + 1}.ppm" for index in range(2 * FILES)], size)
    rng = np.random.default_rng(0)
    for index in range(FILES):
        write_flo(root / f"{index:05d}_flow.flo", 5 * rng.standard_normal((*size, 2), np.float32))


def _faces_and_networks(root: Path, size: Size) -> None:
    _photo_folder(root, size)
    inversion.write_networks(root.parent, StyleGAN2(inversion.WIDTHS[: size[0].bit_length() - 2]))


@dataclass(frozen=True)
class Recipe:
    keys: str  # of `train`
    make_case: Callable[[bool], Case] | None  # None for a recipe without a peer
    size: Size  # of the training files
    step: Shape  # the recipe's global batch
    inputs: Size | None  # of the files to predict on
    call: Shape  # what the network gets at once in `predict`
    write: Callable[[Path, Size], None] = _photo_folder
    full_keys: str = ""  # `{networks}` is where `write` puts any
    tiny_keys: str = "preset=tiny"
    package: str | None = None  # of an extra, which our own side needs


DIV2K = (1356, 2040)
RECIPES = {
    "sr": Recipe(
        "task=sr",
        sr.make_case,
        size=DIV2K,
        step=Shape(64, 64, 64),
        inputs=(678, 1020),
        call=Shape(1, 678, 1020),
        # Under the full preset, which alone gets the trial.
        tiny_keys="model.width=12 model.heads=2 model.depths=[2] data.patch_size=16 data.global_batch_size=16",
    ),
    "flow": Recipe(
        "task=flow",
        flow.make_case,
        size=(384, 512),
        step=Shape(8, 368, 496),
        inputs=(384, 512),
        call=Shape(1, 384, 512),
        write=_flying_chairs,
    ),
    "diffusion": Recipe(
        "task=diffusion",
        diffusion.make_case,
        size=(32, 32),
        step=Shape(128, 32, 32),
        inputs=None,
        call=Shape(64, 32, 32),
        tiny_keys="preset=tiny task.conditional=false",
    ),
    "keypoints": Recipe(
        "task=keypoints",
        keypoints.make_case,
        size=(640, 640),
        step=Shape(4, 640, 640),
        inputs=(640, 640),
        call=Shape(4, 640, 640),
        write=_labelled_frames,
    ),
    "sr_real": Recipe(
        "experiment=sr_real",
        sr.make_real_case,
        size=DIV2K,
        step=Shape(48, 64, 64),
        inputs=(339, 510),
        call=Shape(1, 339, 510),
        tiny_keys="preset=tiny model.arguments.num_filters=8 model.arguments.num_blocks=1",
        package="spandrel",
    ),
    "inversion": Recipe(
        "task=inversion",
        partial(inversion.make_case, widths=inversion.WIDTHS),
        size=(1024, 1024),
        step=Shape(8, 256, 256),
        inputs=(1024, 1024),
        call=Shape(4, 256, 256),
        write=_faces_and_networks,
        full_keys="task.generator={networks}/generator.pt task.alexnet_file={networks}/alexnet.pth",
    ),
    "gan": Recipe("task=gan", None, (256, 256), Shape(32, 256, 256), None, Shape(16, 256, 256)),
}
