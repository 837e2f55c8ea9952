"""The DataModule of the diffusion task."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from taskzoo.core.bounds import bounded
from taskzoo.core.data import SPLITS
from taskzoo.core.data.item_arrays import LazyItems
from taskzoo.core.data.listing import Fact, Listing
from taskzoo.core.data.samples import Samples
from taskzoo.core.data.seen import Content
from taskzoo.core.pictures import captioned, fit
from taskzoo.datamodules.diffusion.arrays import Collection, demo_digits, torchvision_dataset
from taskzoo.datamodules.diffusion.batch import (
    DiffusionBatch,
    EditRequest,
    ImageItem,
    PackedImages,
    SampleRequest,
)
from taskzoo.datamodules.diffusion.captions import mention_captions
from taskzoo.datamodules.diffusion.inputs import check_input, list_inputs, read_input
from taskzoo.datamodules.diffusion.latents import Encode, LatentCache, Numbered
from taskzoo.datamodules.folder_data import FolderData
from taskzoo.datamodules.image_folder import SPLIT_FOLDERS, split_images
from taskzoo.datamodules.normalised import NormalisedData
from taskzoo.datamodules.resizing import array_at_size, in_range, read_at_size
from taskzoo.errors import DataError, UserError, check_choice, check_within, parse_size
from taskzoo.io import packs
from taskzoo.io.files import list_files, natural_key
from taskzoo.io.images import Pixels, image_facts
from taskzoo.io.kinds import some

log = logging.getLogger(__name__)

DEFAULT_COUNT = 16
#: Papers score 50,000 samples.
MAX_COUNT = 2_000_000
MAX_SIDE = 8192


class DiffusionData(NormalisedData[ImageItem, DiffusionBatch], FolderData[ImageItem, DiffusionBatch]):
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
        autoencoder: the task's. With one, images are read in colour, and `channels` are those of the latents.
        mask_file: for `predict`, an image that is white where inputs are repainted, or a folder of them.
        **shared: `normalise`, and the folders, splits and loader settings of `FolderData`.
    """

    batch_type = DiffusionBatch
    training_only = ("flip",)
    locations = (*FolderData.locations, "dataset", "download")
    #: Besides the roots, these arguments name the user's own data.
    sources = ("dataset",)
    fixed_on_resume = (*FolderData.fixed_on_resume, "dataset", "normalise")

    labels = Fact[dict[str, int]]()
    _arrays = Fact[dict[str, Collection]]()
    _has_colour = Fact[bool]()

    @bounded("data")
    def __init__(
        self,
        *,
        image_size: int | Sequence[int] = 32,
        channels: int | None = None,
        conditional: bool = False,
        classes: Sequence[str | int] | None = None,
        flip: bool = True,
        dataset: Literal["cifar10", "mnist"] | None = None,
        download: bool = False,
        autoencoder: str | Path | None = None,
        mask_file: str | Path | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        if autoencoder:
            channels = 3
        if channels is not None:
            check_choice("task.channels", channels, (1, 3))
        self.image_size = parse_size("task.image_size", image_size)
        check_within("task.image_size", max(self.image_size), 1, MAX_SIDE)
        self.channels = channels
        self.flip = flip
        self.conditional = conditional
        self.dataset_name = dataset
        self.download = download
        self.labels = {str(name): label for label, name in enumerate(classes or ())}
        self._arrays = {}
        self._has_colour = False
        self.mask_file = None if mask_file is None else Path(mask_file).expanduser()
        self._latents: LatentCache | None = None

    def idle_arguments(self) -> dict[str, str]:
        if self.dataset_name is not None:
            return {}
        return {"download": "Only data.dataset is downloaded. Add data.dataset=cifar10 or mnist."}

    def find(self) -> dict[str, list[ImageItem]]:
        if self.dataset_name is None:
            found = super().find()
        elif self.val_root or self.test_root:
            raise UserError("data.dataset brings its own splits. Leave out data.val_root and data.test_root.")
        else:
            found = self._array_items(torchvision_dataset(self.dataset_name, self.root, self.download))
            # The official test set must not pick a checkpoint, but a stored run keeps its split.
            official = found.pop("val")
            found["val" if self.listing_rules < 3 and self.split != "test" else "test"] = official
        if self.conditional:
            self._settle_classes(found.get("train") or [item for part in found.values() for item in part])
        return found

    def discover(self, root: Path) -> dict[str, list[ImageItem]]:
        found = {}
        files = list_files(root, self.image_suffixes)
        mention_captions(root, [file for file in files if not isinstance(file, packs.Member)])
        for split, items in split_images(root, files).items():
            paths = [item.name.split("/")[:-1] for item in items]
            # A class may be called train, but not where every folder beside it names a split too.
            if all(self._names_split(top) for top in {"/".join(path[:1]) for path in paths}):
                paths = [path[1:] for path in paths]
            found[split] = [
                ImageItem(item.name, item.source, item.files, self._class_name(item.files[0], path))
                for item, path in zip(items, paths, strict=True)
            ]
        return found

    def _class_name(self, file: Path, folders: Sequence[str]) -> str | None:
        """A class that a pack states counts before the subfolder."""
        try:
            stated = packs.class_of(file) if self.conditional else None
        except DataError as problem:
            self.report(problem)
            return None
        return stated or (folders[0] if folders else None)

    def _names_split(self, folder: str) -> bool:
        if self.listing_rules < 3:
            return folder.lower() in SPLIT_FOLDERS
        return self.split_names.of_folder(folder) in SPLITS

    def contents(self, item: ImageItem) -> Sequence[Content]:
        if item.files or not item.source_array:
            return super().contents(item)
        return [(self._arrays[item.source_array].pixels[item.row].tobytes(),)]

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
                "has none. Sort the images into subfolders, or set task.conditional=false. "
                "In a pack, a .cls field or a label column also gives the class."
            )
        if not self.labels:
            self.labels = {name: label for label, name in enumerate(sorted(names, key=natural_key))}

    def check(self, item: ImageItem) -> None:
        if self._predicting and item.files:
            check_input(item)
            return
        for file in item.files:
            height, width, channels, *_ = self.probe(file)
            if channels == 3 and not self._has_colour:
                self._has_colour = True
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
            known = some(self.labels, 10)
            raise DataError(f"{where} has the class {item.class_name}, not one of the model's ({known}).")
        return self.labels[item.class_name]

    def class_of(self, item: ImageItem) -> str | None:
        return item.class_name if self.conditional else None

    def review_split(self, listing: Listing[ImageItem]) -> None:
        if not listing.items["train"][0].files:
            return
        if self.channels is None:
            reason = (
                "colour, since some images have colour" if self._has_colour else "grey, as every image is"
            )
            log.info("The model is %s. task.channels decides otherwise.", reason)
        if self.conditional:
            self._report_classes(listing.items["train"])

    def _report_classes(self, train: Sequence[ImageItem]) -> None:
        counts = Counter(item.class_name for item in train)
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
            samples.items = LazyItems(partial(_with_place, samples.items), range(len(samples)))
        return samples

    def use_latents(self, encode: Encode, autoencoder_hash: str) -> None:
        """Encode the images that the cache lacks, on the Trainer's device. From then on, samples have a `latent`."""
        assert self.trainer is not None
        recipe = autoencoder_hash if self.normalise == "range" else f"{autoencoder_hash}-{self.normalise}"
        self._latents = LatentCache(recipe, self.image_size, self.flip, self._arrays)
        # Every node goes through all images, since its cache may be on a disk of its own.
        items = list(dict.fromkeys(item for part in self.items.values() for item in part))
        missing = self._latents.missing(items[self.trainer.local_rank :: self.trainer.num_devices])
        samples: Samples[ImageItem, Any] = Samples(
            missing, self._load_to_encode, skip_errors=self.on_error == "skip"
        )
        loader = self._loader(samples, range(len(missing)), self.val_batch_size)
        self._latents.fill(missing, loader, encode, self.trainer.strategy.root_device)
        self.trainer.strategy.barrier()

    def _load_to_encode(self, item: ImageItem, index: int) -> Numbered:
        return Numbered(index, in_range(self._read(item, keep=False)))

    def load_packed(self, item: ImageItem, seed: int, train: bool) -> PackedImages:
        random = np.random.default_rng(seed)
        time, label_draw, flip_draw = random.random(3).tolist()
        mirrored = train and self.flip and flip_draw < 0.5
        latent = None if self._latents is None else self._latents.draw(item, mirrored, random, self._read)
        image: Any = None
        if latent is None or not train:
            image = torch.from_numpy(self._read(item)[..., :: -1 if mirrored else 1].copy())
        shape = tuple((image if latent is None else latent).shape)
        return PackedImages(
            item.name,
            seed,
            image,
            self._label(item),
            torch.from_numpy(random.standard_normal(shape, dtype=np.float32)),
            np.float32(time),
            np.float32(label_draw),
            torch.tensor(item.place),
            latent,
        )

    def _read(self, item: ImageItem, keep: bool = True) -> Pixels:
        if item.files:
            return read_at_size(item.files[0], self._channels(), self.image_size, self.normalise, keep)
        return array_at_size(
            self._arrays[item.source_array].pixels[item.row], self._channels(), self.image_size
        )

    def predict_items(self, inputs: Sequence[Path], count: int | None) -> list[ImageItem]:
        if count is not None:
            check_within("count", count, 1, MAX_COUNT)
        if inputs:
            return list_inputs(inputs, self.mask_file, count, self.image_size, self._channels())
        return [ImageItem(f"{row:05d}", "", (), row=row) for row in range(count or DEFAULT_COUNT)]

    def load_input(self, item: ImageItem, seed: int) -> SampleRequest | EditRequest:
        if item.files:
            return read_input(item, seed, self._channels(), self.image_size, self.normalise)
        return SampleRequest(item.name, seed, item.row)

    def survey(self, item: ImageItem) -> Iterable[tuple[str, str]]:
        if item.files:
            yield from image_facts(item.files[0], self.normalise)
        if self.conditional:
            yield "class", str(item.class_name)

    def draw(self, sample: DiffusionBatch) -> Tensor:
        picture = fit((sample.image + 1) / 2)
        return captioned(picture, list(self.labels)[sample.label]) if self.conditional else picture


def _with_place(items: Sequence[ImageItem], row: int) -> ImageItem:
    return replace(items[row], place=(row, len(items)))
