"""Labelled images that are held in memory: CIFAR-10, MNIST and the bundled digits."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray

from taskzoo.datamodules.demo.digits import load_digits
from taskzoo.datamodules.diffusion.batch import ImageItem
from taskzoo.errors import UserError

#: torchvision's class for each option of `data.dataset`, and what it expects under `data.root`.
DATASETS = {
    "cifar10": ("CIFAR10", "cifar-10-batches-py/, unpacked from cifar-10-python.tar.gz"),
    "mnist": ("MNIST", "MNIST/raw/, with the four unpacked idx files"),
}

DIGIT_WORDS = dict(
    zip(
        "0123456789",
        ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"],
        strict=True,
    )
)
PHRASES = (
    "the digit {}",
    "a handwritten {}",
    "{}",
    "the number {}",
    "a {}, written by hand",
    "a picture of a {}",
)


class Collection(NamedTuple):
    pixels: NDArray[Any]  # N x H x W x C
    class_names: list[str]  # N, each image's class


def demo_digits() -> dict[str, Collection]:
    images, digits = load_digits()
    return {"train": Collection(images[..., None], [str(digit) for digit in digits])}


def captions_of_class(name: str) -> tuple[str, ...]:
    """These collections have no captions, so their classes are put in words."""
    if name in DIGIT_WORDS:
        return tuple(phrase.format(DIGIT_WORDS[name]) for phrase in PHRASES)
    return f"a photo of {'an' if name[0] in 'aeiou' else 'a'} {name}", name


def torchvision_dataset(name: str, root: Path | None, download: bool) -> dict[str, Collection]:
    """Return the training set, and the official test set as `val`."""
    from torchvision import datasets

    class_name, layout = DATASETS[name]
    root = root or Path(torch.hub.get_dir()) / "datasets"
    build = getattr(datasets, class_name)
    try:
        if download:
            root.mkdir(parents=True, exist_ok=True)
        # Every rank runs this, so a lock lets one download while the others wait.
        with FileLock(root / f".{name}.lock") if download else nullcontext():
            parts = {"train": build(root, download=download), "val": build(root, train=False)}
    except (RuntimeError, OSError, ValueError, AssertionError) as error:
        if download:
            cause = f"could not be downloaded to {root} ({' '.join(str(error).split())[:200]})"
        else:
            cause = f"is missing from {root} or damaged. Add data.download=true to fetch it"
        raise UserError(
            f"data.dataset={name} {cause}. To use a copy, set data.root to the folder that holds {layout}."
        ) from error
    collections = {}
    for split, part in parts.items():
        names = [label.partition(" - ")[0] for label in part.classes]  # MNIST says "7 - seven"
        pixels = np.asarray(part.data)
        if len(pixels) != len(part.targets):
            raise UserError(f"data.root: {name} in {root} has unequal numbers of images and labels.")
        collections[split] = Collection(
            pixels if pixels.ndim == 4 else pixels[..., None],
            [names[target] for target in np.asarray(part.targets)],
        )
    return collections


def array_items(arrays: dict[str, Collection], with_captions: bool) -> dict[str, list[ImageItem]]:
    captions_of = captions_of_class if with_captions else lambda _: ()
    return {
        split: [
            ImageItem(name, name, (), class_name, split, row, captions=captions_of(class_name))
            for row, class_name in enumerate(array.class_names)
            for name in [f"{split}/{row:05d}"]
        ]
        for split, array in arrays.items()
    }
