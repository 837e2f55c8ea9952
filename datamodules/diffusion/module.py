"""The DataModule of the diffusion task."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from taskzoo.core.loading import Samples
from taskzoo.core.pictures import captioned, fit
from taskzoo.datamodules.diffusion.arrays import DATASETS, Collection, demo_digits, torchvision_dataset
from taskzoo.datamodules.diffusion.batch import DiffusionBatch, ImageItem, SampleRequest
from taskzoo.datamodules.folder_data import FolderData
from taskzoo.datamodules.image_folder import SPLIT_FOLDERS, split_images
from taskzoo.errors import DataError, UserError, check_choice, check_within, parse_size
from taskzoo.io.cache import cached_array
from taskzoo.io.files import list_files, natural_key
from taskzoo.io.images import LUMA, image_facts, read_tensor, to_tensor
from taskzoo.io.kinds import some

log = logging.getLogger(__name__)

DEFAULT_COUNT = 16
#: Papers score 50,000 samples.
MAX_COUNT = 2_000_000
MAX_SIDE = 8192
#: Smaller files decode so quickly that caching them gains nothing.
CACHE_ABOVE_BYTES = 256 * 1024


def resize_and_crop(image: Tensor, size: tuple[int, int]) -> Tensor:
    """Scale the largest central region that has the shape of `size` to `size`."""
    height, width = image.shape[1:]
    if (height, width) == size:
        return image
    scale = min(height / size[0], width / size[1])
    rows, columns = (max(1, round(side * scale)) for side in size)
    top = (height - rows) // 2
    left = (width - columns) // 2
    region = image[None, :, top : top + rows, left : left + columns]
    return functional.interpolate(region, size, mode="bicubic", antialias=True)[0].clamp(0, 1)


class DiffusionData(FolderData[ImageItem, DiffusionBatch]):
    """Images at one size, from a folder, one of torchvision's data sets or the bundled digits.

    Args:
        image_size: a side or [height, width]. The largest central region of that shape is scaled to it.
        channels: 1 for grey or 3 for RGB. None takes 3 if any image has colour.
        conditional: give each image a class, which is its first subfolder inside its split.
        classes: the classes' names in the order of their labels. None reads them off the training data.
        flip: mirror training images left to right, at random.
        dataset: `cifar10` or `mnist` in place of a folder of images. It is kept under `root`, or else in
            PyTorch's cache.
        download: fetch `dataset` if it is missing.
        **shared: the folders, splits and loader settings of `FolderData`.
    """

    batch_type = DiffusionBatch
    locations = (*FolderData.locations, "dataset", "download")
    #: Besides the roots, these arguments name the user's own data.
    sources = ("dataset",)
    fixed_on_resume = (*FolderData.fixed_on_resume, "dataset")

    def __init__(
        self,
        image_size: int | Sequence[int] = 32,
        channels: int | None = None,
        conditional: bool = False,
        classes: Sequence[str | int] | None = None,
        flip: bool = True,
        dataset: str | None = None,
        download: bool = False,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        if channels is not None:
            check_choice("task.channels", channels, (1, 3))
        if dataset is not None:
            check_choice("data.dataset", dataset, DATASETS)
        self.image_size = parse_size("task.image_size", image_size)
        check_within("task.image_size", max(self.image_size), 1, MAX_SIDE)
        self.channels = channels
        self.flip = flip
        self.conditional = conditional
        self.dataset_name = dataset
        self.download = download
        self.labels = {str(name): label for label, name in enumerate(classes or ())}
        self._arrays: dict[str, Collection] = {}
        self._has_colour = False

    def find(self) -> dict[str, list[ImageItem]]:
        if self.dataset_name is None:
            found = super().find()
        elif self.val_root or self.test_root:
            raise UserError("data.dataset brings its own splits. Leave out data.val_root and data.test_root.")
        else:
            found = self._array_items(torchvision_dataset(self.dataset_name, self.root, self.download))
            found["test"] = found["val"] if self.split == "test" else []
        if self.conditional:
            self._settle_classes(found.get("train") or [item for part in found.values() for item in part])
        return found

    def discover(self, root: Path) -> dict[str, list[ImageItem]]:
        found = {}
        for split, items in split_images(root, list_files(root, self.image_suffixes)).items():
            paths = [item.name.split("/") for item in items]
            start = int(all(len(path) > 1 and path[0].lower() in SPLIT_FOLDERS for path in paths))
            found[split] = [
                ImageItem(item.name, item.source, item.files, path[start] if len(path) > start + 1 else None)
                for item, path in zip(items, paths, strict=True)
            ]
        return found

    def demo_items(self) -> dict[str, list[ImageItem]]:
        return self._array_items(demo_digits())

    def _array_items(self, arrays: dict[str, Collection]) -> dict[str, list[ImageItem]]:
        self._arrays = arrays
        self._has_colour = arrays["train"].pixels.shape[-1] == 3
        return {
            split: [
                ImageItem(f"{split}/{row:05d}", f"{split}/{row:05d}", (), class_name, split, row)
                for row, class_name in enumerate(array.class_names)
            ]
            for split, array in arrays.items()
        }

    def _settle_classes(self, items: Sequence[ImageItem]) -> None:
        names = {item.class_name for item in items if item.class_name is not None}
        if items and not names:
            raise UserError(
                f"task.conditional=true needs one subfolder for each class, and {items[0].files[0].parent} "
                "has none. Sort the images into subfolders, or set task.conditional=false."
            )
        if not self.labels:
            self.labels = {name: label for label, name in enumerate(sorted(names, key=natural_key))}

    def check(self, item: ImageItem) -> None:
        for file in item.files:
            height, width, channels, *_ = self.probe(file)
            self._has_colour |= channels == 3
            rows, columns = self.image_size
            if height < rows or width < columns:
                self.remark(file, f"are smaller than {columns} x {rows}, and are enlarged")
        if item.files or item.source_array:
            self._label(item)

    def _label(self, item: ImageItem) -> int:
        if not self.conditional:
            return 0
        where = item.files[0] if item.files else item.name
        if item.class_name is None:
            raise DataError(f"{where} lies outside the class subfolders. Move it into one.")
        if item.class_name not in self.labels:
            known = ", ".join(list(self.labels)[:10]) + (", ..." if len(self.labels) > 10 else "")
            raise DataError(f"{where} has the class {item.class_name}, not one of the model's ({known}).")
        return self.labels[item.class_name]

    def class_of(self, item: ImageItem) -> str | None:
        return item.class_name if self.conditional else None

    def divide(self, found: dict[str, list[ImageItem]], held_out: Sequence[str] = ()) -> None:
        super().divide(found, held_out)
        if not self.items["train"][0].files:
            return
        if self.channels is None:
            reason = (
                "colour, since some images have colour" if self._has_colour else "grey, as every image is"
            )
            log.info("The model is %s. task.channels decides otherwise.", reason)
        if self.conditional:
            self._report_classes()

    def _report_classes(self) -> None:
        counts = Counter(item.class_name for item in self.items["train"])
        sizes = [f"{name} ({counts[name]:,})" for name in self.labels]
        log.info("%d class(es), by subfolder, with their training images: %s.", len(sizes), some(sizes))
        if len(sizes) == 1:
            log.warning(
                "There is only one class. If the classes lie inside its folder, name that as data.root."
            )
        if untrained := [name for name in self.labels if not counts[name]]:
            log.warning(
                "%d class(es) have no training image, and are not learnt: %s.",
                len(untrained),
                some(untrained),
            )

    def describe(self) -> dict[str, Any]:
        classes = list(self.labels) if self.conditional else None
        return {"channels": self._channels(), "classes": classes, "num_classes": len(classes or ())}

    def _channels(self) -> int:
        return self.channels or (3 if self._has_colour else 1)

    def dataset(self, split: str) -> Samples[ImageItem, DiffusionBatch]:
        samples = super().dataset(split)
        if split in ("val", "test"):
            total = len(samples)
            samples.items = [replace(item, place=(index, total)) for index, item in enumerate(samples.items)]
        return samples

    def load(self, item: ImageItem, seed: int, train: bool) -> DiffusionBatch:
        image = self._read(item)
        random = np.random.default_rng(seed)
        time, label_draw, flip_draw = random.random(3).tolist()
        if train and self.flip and flip_draw < 0.5:
            image = image.flip(2)
        noise = torch.from_numpy(random.standard_normal(tuple(image.shape), dtype=np.float32))
        return DiffusionBatch(
            item.name,
            seed,
            image * 2 - 1,
            self._label(item),
            noise,
            np.float32(time),
            np.float32(label_draw),
            torch.tensor(item.place),
        )

    def _read(self, item: ImageItem) -> Tensor:
        channels = self._channels()
        size = self.image_size
        if not item.files:
            image = resize_and_crop(to_tensor(self._arrays[item.source_array].pixels[item.row]), size)
            if len(image) > channels:
                return (torch.tensor(LUMA).view(3, 1, 1) * image).sum(0, keepdim=True)
            return image.expand(channels, -1, -1)
        file = item.files[0]

        def decode() -> Tensor:
            return resize_and_crop(read_tensor(file, channels), size)

        if _bytes_in(file) < max(CACHE_ABOVE_BYTES, 4 * channels * size[0] * size[1]):
            return decode()
        tag = f"diffusion-{channels}x{size[0]}x{size[1]}"
        return torch.tensor(cached_array([file], tag, lambda: decode().contiguous().numpy()))

    def predict_items(self, inputs: Sequence[Path], count: int | None) -> list[ImageItem]:
        if inputs:
            raise UserError("input: diffusion starts from noise and reads no files. Ask for count=N images.")
        count = DEFAULT_COUNT if count is None else count
        check_within("count", count, 1, MAX_COUNT)
        return [ImageItem(f"{row:05d}", "", (), row=row) for row in range(count)]

    def load_input(self, item: ImageItem, seed: int) -> SampleRequest:
        return SampleRequest(item.name, seed, item.row)

    def survey(self, item: ImageItem) -> Iterable[tuple[str, str]]:
        if item.files:
            yield from image_facts(item.files[0])
        if self.conditional:
            yield "class", str(item.class_name)

    def draw(self, sample: DiffusionBatch) -> Tensor:
        picture = fit((sample.image + 1) / 2)
        return captioned(picture, list(self.labels)[sample.label]) if self.conditional else picture


def _bytes_in(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError:
        return 0  # reading the file will then report the error
