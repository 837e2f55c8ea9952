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

from taskzoo.core.bounds import Texts, as_list, bounded
from taskzoo.core.data import SPLITS
from taskzoo.core.data.item_arrays import LazyItems
from taskzoo.core.data.listing import Fact, Listing
from taskzoo.core.data.samples import Samples
from taskzoo.core.data.seen import Content
from taskzoo.core.pictures import captioned, fit, under_text
from taskzoo.datamodules.diffusion.arrays import (
    Collection,
    captions_of_class,
    demo_digits,
    torchvision_dataset,
)
from taskzoo.datamodules.diffusion.batch import (
    DiffusionBatch,
    EditRequest,
    ImageItem,
    PackedImages,
    SampleRequest,
)
from taskzoo.datamodules.diffusion.captions import Captions, mention_captions
from taskzoo.datamodules.diffusion.inputs import check_input, list_inputs, read_input
from taskzoo.datamodules.diffusion.latents import Encode, LatentCache, Numbered
from taskzoo.datamodules.diffusion.tokens import Encoder, TokenCache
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
        condition: the task's. With `text`, each image has captions, and no class.
        captions: where those are: a sidecar's suffix such as `.txt`, a column of the metadata table, or `auto`.
        prompts: the task's, for each of which `predict` draws `count` images.
        **shared: `normalise`, and the folders, splits and loader settings of `FolderData`.
    """

    batch_type = DiffusionBatch
    training_only = ("flip",)
    locations = (*FolderData.locations, "dataset", "download")
    #: Besides the roots, these arguments name the user's own data.
    sources = ("dataset",)
    fixed_on_resume = (*FolderData.fixed_on_resume, "dataset", "normalise", "captions")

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
        condition: Literal["text"] | None = None,
        captions: str = "auto",
        prompts: Texts = (),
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
        self.conditional = conditional and not condition
        self.condition = condition
        self.captions = captions
        self.prompts = as_list(prompts)
        self.dataset_name = dataset
        self.download = download
        self.labels = {str(name): label for label, name in enumerate(classes or ())}
        self._arrays = {}
        self._has_colour = False
        self.mask_file = None if mask_file is None else Path(mask_file).expanduser()
        self._latents: LatentCache | None = None
        self._features: LatentCache | None = None
        self._tokens: TokenCache | None = None
        self._trains_on_pixels = False

    def idle_arguments(self) -> dict[str, str]:
        idle = {}
        if self.dataset_name is None:
            idle["download"] = "Only data.dataset is downloaded. Add data.dataset=cifar10 or mnist."
        if self.condition != "text" or self._arrays:
            idle["captions"] = (
                "It is for a folder of captioned images, with task.condition=text. Leave it out."
            )
        return idle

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
        if self.condition != "text":
            mention_captions(root, files)
        for split, items in split_images(root, files).items():
            paths = [item.name.split("/")[:-1] for item in items]
            # A class may be called train, but not where every folder beside it names a split too.
            if all(self._names_split(top) for top in {"/".join(path[:1]) for path in paths}):
                paths = [path[1:] for path in paths]
            found[split] = [
                ImageItem(item.name, item.source, item.files, self._class_name(item.files[0], path))
                for item, path in zip(items, paths, strict=True)
            ]
        if self.condition == "text":
            captions = Captions(root, files, self.captions)
            return {split: captions.added_to(items, self.report) for split, items in found.items()}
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
        captions_of = captions_of_class if self.condition == "text" else lambda _: ()
        return {
            split: [
                ImageItem(name, name, (), class_name, split, row, captions=captions_of(class_name))
                for row, class_name in enumerate(array.class_names)
                for name in [f"{split}/{row:05d}"]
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
        learnt = {"channels": self._channels(), "classes": classes, "num_classes": len(classes or ())}
        return learnt | {"conditional": False} if self.condition else learnt

    def _channels(self) -> int:
        return self.channels or (3 if self._has_colour else 1)

    def dataset(self, split: str) -> Samples[ImageItem, DiffusionBatch]:
        samples = super().dataset(split)
        if split in ("val", "test"):
            samples.items = LazyItems(partial(_with_place, samples.items), range(len(samples)))
        return samples

    def use_latents(self, encode: Encode, autoencoder_hash: str) -> None:
        """Encode the images that the cache lacks, on the Trainer's device. From then on, samples have a `latent`."""
        self._latents = self._encoded("task.autoencoder", encode, autoencoder_hash, self.items)

    def use_features(self, encode: Encode | None, teacher_hash: str) -> None:
        """Likewise give training samples their `features`, or without `encode` an `image` beside any latent."""
        self._trains_on_pixels = encode is None
        if encode is not None:
            recipe = f"{teacher_hash}-{self._channels()}"
            self._features = self._encoded("task.losses.repa", encode, recipe, ["train"])

    def use_tokens(self, encoder: Encoder) -> None:
        """Likewise give samples the `text` and `text_mask` of their captions."""
        assert self.trainer is not None
        captions = sorted({each for part in self.items.values() for item in part for each in item.captions})
        self._tokens = TokenCache(encoder, captions)
        self._tokens.fill(encoder, captions[self.trainer.local_rank :: self.trainer.num_devices])
        self.trainer.strategy.barrier()

    def _encoded(self, key: str, encode: Encode, network_hash: str, splits: Iterable[str]) -> LatentCache:
        assert self.trainer is not None
        recipe = network_hash if self.normalise == "range" else f"{network_hash}-{self.normalise}"
        cache = LatentCache(key, recipe, self.image_size, self.flip, self._arrays)
        # Every node goes through all images, since its cache may be on a disk of its own.
        items = list(dict.fromkeys(item for split in splits for item in self.items[split]))
        missing = cache.missing(items[self.trainer.local_rank :: self.trainer.num_devices])
        samples: Samples[ImageItem, Any] = Samples(
            missing, self._load_to_encode, skip_errors=self.on_error == "skip"
        )
        loader = self._loader(samples, range(len(missing)), self.val_batch_size)
        cache.fill(missing, loader, encode, self.trainer.strategy.root_device)
        self.trainer.strategy.barrier()
        return cache

    def _load_to_encode(self, item: ImageItem, index: int) -> Numbered:
        return Numbered(index, in_range(self._read(item, keep=False)))

    def load_packed(self, item: ImageItem, seed: int, train: bool) -> PackedImages:
        random = np.random.default_rng(seed)
        time, label_draw, flip_draw = random.random(3).tolist()
        mirrored = train and self.flip and flip_draw < 0.5
        latent = None if self._latents is None else self._latents.draw(item, mirrored, random, self._read)
        image: Any = None
        if latent is None or not train or self._trains_on_pixels:
            image = torch.from_numpy(self._read(item)[..., :: -1 if mirrored else 1].copy())
        shape = tuple((image if latent is None else latent).shape)
        sample = PackedImages(
            item.name,
            seed,
            image,
            self._label(item),
            torch.from_numpy(random.standard_normal(shape, dtype=np.float32)),
            np.float32(time),
            np.float32(label_draw),
            torch.tensor(item.place),
            latent,
            features=self._features.find(item, mirrored, self._read) if self._features and train else None,
        )
        if not item.captions:
            return sample
        caption = item.captions[random.integers(len(item.captions))]
        text, mask = self._tokens.read(caption, item.name) if self._tokens else (None, None)
        return sample._replace(caption=caption, text=text, text_mask=mask)

    def _read(self, item: ImageItem, keep: bool = True) -> Pixels:
        if item.files:
            return read_at_size(item.files[0], self._channels(), self.image_size, self.normalise, keep)
        return array_at_size(
            self._arrays[item.source_array].pixels[item.row], self._channels(), self.image_size
        )

    def predict_items(self, inputs: Sequence[Path], count: int | None) -> list[ImageItem]:
        if count is not None:
            check_within("count", count, 1, MAX_COUNT // max(1, len(self.prompts)))
        if len(self.prompts) > 1:  # they take turns
            count = len(self.prompts) * (count or (1 if inputs else DEFAULT_COUNT))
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
        if sample.caption is not None:
            return under_text(picture, sample.caption)
        return captioned(picture, list(self.labels)[sample.label]) if self.conditional else picture


def _with_place(items: Sequence[ImageItem], row: int) -> ImageItem:
    return replace(items[row], place=(row, len(items)))
