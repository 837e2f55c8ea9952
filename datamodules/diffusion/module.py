"""The DataModule of the diffusion task."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, cast

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.utils.data import DataLoader

from taskzoo.core.bounds import Texts, as_list, bounded
from taskzoo.core.data import SPLITS
from taskzoo.core.data.item_arrays import LazyItems
from taskzoo.core.data.listing import Fact, Listing
from taskzoo.core.data.loaders import make_loader
from taskzoo.core.data.samples import Samples
from taskzoo.core.data.seen import Content
from taskzoo.core.pictures import captioned, fit, panels, under_text
from taskzoo.datamodules.diffusion.arrays import Collection, array_items, demo_digits, torchvision_dataset
from taskzoo.datamodules.diffusion.batch import (
    DiffusionBatch,
    EditRequest,
    ImageItem,
    PackedImages,
    PairRequest,
    SampleRequest,
    as_tensor,
    with_place,
)
from taskzoo.datamodules.diffusion.captions import Captions, fingerprint_with_captions, mention_captions
from taskzoo.datamodules.diffusion.classes import find_labels, label_of, report_classes, with_classes
from taskzoo.datamodules.diffusion.inputs import check_input, list_inputs, read_input
from taskzoo.datamodules.diffusion.latents import Encode, LatentCache, Numbered
from taskzoo.datamodules.diffusion.pairs import DAMAGE_KEYS, PAIR_KEYS, SIDES, Kinds, Pairs, TargetDepth
from taskzoo.datamodules.diffusion.tokens import Encoder, TokenCache
from taskzoo.datamodules.folder_data import FolderData
from taskzoo.datamodules.image_folder import SPLIT_FOLDERS, split_images
from taskzoo.datamodules.normalised import NormalisedData
from taskzoo.datamodules.pairs.degradations import Degradation, DegradationKind, OwnDegradation
from taskzoo.datamodules.pairs.pairing import Format
from taskzoo.datamodules.resizing import array_at_size, in_range, read_at_size
from taskzoo.errors import UserError, check_choice, check_within, parse_size
from taskzoo.io.files import list_files
from taskzoo.io.images import Pixels, image_facts

log = logging.getLogger(__name__)

DEFAULT_COUNT = 16
#: Papers score 50,000 samples.
MAX_COUNT = 2_000_000
MAX_SIDE = 8192


class DiffusionData(NormalisedData[ImageItem, DiffusionBatch], FolderData[ImageItem, DiffusionBatch]):
    """Images at one size, from a folder, one of torchvision's data sets or the bundled digits.

    Args:
        image_size, channels, conditional, classes, condition, prompts, mask_file: the task's.
        scale, condition_channels, target_depth: the task's.
        autoencoder: the task's. With one, images are read in colour, and `channels` are those of the latents.
        flip: mirror half of the training images. That suits photos, but not text, digits or one-sided organs.
        dataset: one of torchvision's data sets in place of a folder. It lies under `root`, or else in PyTorch's cache.
        download: fetch `dataset` if it is missing.
        captions: where the captions are: a sidecar's suffix such as `.txt`, or a column of the metadata table.
        condition_root, val_condition_root: the image conditions, named like their targets in `root` and `val_root`.
        format: `paired` takes image conditions from folders in `root`, and `photos` makes them from every file.
        degradation: how an image condition is made from its target, where the data has none.
        damage: ranges that replace those of `degradation`, as for `sr`.
        noise_sigma: the deviation of the `noise` degradation, in levels of 255.
        jpeg_quality: the quality of the `jpeg` degradation.
        **shared: `normalise`, and the folders, splits and loader settings of `FolderData`.
    """

    batch_type = DiffusionBatch
    training_only = ("flip", "damage.clean_prob")
    locations = (*FolderData.locations, "dataset", "download")
    #: Besides the roots, these arguments name the user's own data.
    sources = ("dataset",)
    fixed_on_resume = (
        *FolderData.fixed_on_resume,
        "dataset",
        "normalise",
        "captions",
        "format",
        *DAMAGE_KEYS,
    )
    carried = DAMAGE_KEYS
    belongs_with: ClassVar[dict[str, tuple[str, ...]]] = {"degradation": ("damage",)}
    unused_by_predict = ("degradation",)

    labels = Fact[dict[str, int]]()
    _arrays = Fact[dict[str, Collection]]()
    _has_colour = Fact[bool]()
    _kinds = Fact[Kinds]()
    _most_tiles = Fact[int]()  # in an input of `predict`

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
        condition: Literal["image", "text"] | None = None,
        captions: str = "auto",
        prompts: Texts = (),
        scale: int = 1,
        condition_channels: int | None = None,
        target_depth: TargetDepth | None = None,
        condition_root: str | Path | None = None,
        val_condition_root: str | Path | None = None,
        format: Format = "auto",
        degradation: DegradationKind | OwnDegradation = "bicubic",
        damage: Mapping[str, Any] | None = None,
        noise_sigma: Annotated[float, Field(ge=0.01, le=255)] = 15.0,
        jpeg_quality: Annotated[int, Field(ge=1, le=100)] = 40,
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
        roots = SIDES.roots((self.root, condition_root), (self.val_root, val_condition_root))
        damaging = Degradation(degradation, scale, noise_sigma, jpeg_quality, damage)
        #: As the keys describe them. `pairs` adds what the files show.
        self._typed_pairs = Pairs(
            roots,
            format,
            self.image_size,
            damaging,
            condition_channels or 0,
            target_depth,
            self.val_batch_size,
        )
        self._kinds = Kinds()
        self._most_tiles = 1

    @property
    def pairs(self) -> Pairs | None:
        is_paired = self.condition == "image"
        return self._typed_pairs.settled(self._kinds, self._channels(), self.normalise) if is_paired else None

    def idle_arguments(self) -> dict[str, str]:
        idle = dict.fromkeys(PAIR_KEYS, "It is for task.condition=image. Set that, or leave it out.")
        if pairs := self.pairs:
            idle = dict(pairs.idle_arguments(self._kinds, "predict" in self.items))
        if self.dataset_name is None:
            idle["download"] = "Only data.dataset is downloaded. Add data.dataset=cifar10 or mnist."
        if self.condition != "text" or self._arrays:
            idle["captions"] = "It is for captioned files, with task.condition=text. Leave it out."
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
            labels = find_labels(found.get("train") or [item for part in found.values() for item in part])
            self.labels = self.labels or labels
        return found

    def discover(self, root: Path) -> dict[str, list[ImageItem]]:
        if self.pairs:
            return self.pairs.find(root, self.image_suffixes, self.report, self.listing_rules)
        files = list_files(root, self.image_suffixes)
        found = {
            split: with_classes(items, self._names_split, self.report if self.conditional else None)
            for split, items in split_images(root, files).items()
        }
        if self.condition == "text":
            captions = Captions(root, files, self.captions)
            return {split: captions.added_to(items, self.report) for split, items in found.items()}
        mention_captions(root, files)
        return found

    def find_usable(self) -> Listing[ImageItem]:
        listing = super().find_usable()
        if self.pairs and (example := self._kinds.target_alone or self.dataset_name):
            self.pairs.check_made(example)
        if self.condition == "text":  # so that a resumed run notices edited captions
            return replace(listing, fingerprint=fingerprint_with_captions(listing))
        return listing

    def _names_split(self, folder: str) -> bool:
        if self.listing_rules < 3:
            return folder.lower() in SPLIT_FOLDERS
        return self.split_names.of_folder(folder) in SPLITS

    def contents(self, item: ImageItem) -> Sequence[Content]:
        if item.files or not item.source_array:
            return super().contents(item)
        return [(self._array(item).tobytes(),)]

    def demo_items(self) -> dict[str, list[ImageItem]]:
        return self._array_items(demo_digits())

    def _array_items(self, arrays: dict[str, Collection]) -> dict[str, list[ImageItem]]:
        self._arrays = arrays
        self._has_colour = arrays["train"].pixels.shape[-1] == 3
        return array_items(arrays, with_captions=self.condition == "text")

    def check(self, item: ImageItem) -> None:
        if self._predicting and item.files:
            check_input(item)
            if pairs := self.pairs:
                self._most_tiles = max(self._most_tiles, pairs.tiles_in(item))
            return
        for file in item.files[:1]:
            height, width, channels, *_ = info = self.probe(file)
            if self.condition == "image":
                self._kinds = self._kinds.with_item(item, info, self.probe, self._typed_pairs.scale)
            if channels == 3 and not self._has_colour:  # setting a fact copies the listing
                self._has_colour = True
            rows, columns = self.image_size
            if height < rows or width < columns:
                fate = "mirrored up to it" if self.condition == "image" else "enlarged"
                self.remark(file, f"are smaller than {columns} x {rows}, and are {fate}")
        if self.conditional and (item.files or item.source_array):
            label_of(item, self.labels)

    def class_of(self, item: ImageItem) -> str | None:
        return item.class_name if self.conditional else None

    def review_split(self, listing: Listing[ImageItem]) -> None:
        if not listing.items["train"][0].files:
            return
        if self.channels is None:
            why = "colour, since some images have colour" if self._has_colour else "grey, as every image is"
            log.info("The model is %s. task.channels decides otherwise.", why)
        if self.conditional:
            report_classes(listing.items["train"], self.labels)

    def describe(self) -> dict[str, Any]:
        classes = list(self.labels) if self.conditional else None
        learnt = {"channels": self._channels(), "classes": classes, "num_classes": len(classes or ())}
        learnt |= self.pairs.describe(self.has_levels) if self.pairs else {"condition_channels": 0}
        return learnt | {"conditional": False} if self.condition else learnt

    def _channels(self) -> int:
        return self.channels or (3 if self._has_colour else 1)

    def dataset(self, split: str) -> Samples[ImageItem, DiffusionBatch]:
        samples = super().dataset(split)
        if split in ("val", "test"):
            samples.items = LazyItems(partial(with_place, samples.items), range(len(samples)))
        return samples

    def use_latents(self, encode: Encode, autoencoder_hash: str) -> None:
        """Encode the images that the cache lacks, on the Trainer's device. From then on, samples have a `latent`."""
        self._latents = self._encoded("task.autoencoder", encode, autoencoder_hash, self.items)

    def use_features(self, encode: Encode | None, teacher_hash: str) -> None:
        """Cache the `features` of the training samples. Without `encode`, they get an `image` beside any latent."""
        self._trains_on_pixels = encode is None
        if encode is not None:
            recipe = f"{teacher_hash}-{self._channels()}"
            self._features = self._encoded("task.losses.repa", encode, recipe, ["train"])

    def use_tokens(self, encoder: Encoder) -> None:
        """Cache the captions' tokens. From then on, samples have a `text` and a `text_mask`."""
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
        share = slice(self.trainer.local_rank, None, self.trainer.num_devices)
        parts = (self.items[split] for split in splits)
        missing = cache.missing(part[index] for part in parts for index in range(len(part))[share])
        samples: Samples[ImageItem, Any] = Samples(
            missing, self._load_to_encode, skip_errors=self.on_error == "skip"
        )
        loader = make_loader(self, samples, range(len(missing)), self.val_batch_size)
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
        condition = None
        if pairs := self.pairs:
            array = None if item.files else self._array(item)
            condition, image = (as_tensor(each, mirrored) for each in pairs.read(item, array, random, train))
        elif latent is None or not train or self._trains_on_pixels:
            image = as_tensor(self._read(item), mirrored)
        shape = tuple((image if latent is None else latent).shape)
        sample = PackedImages(
            item.name,
            seed,
            image,
            label_of(item, self.labels) if self.conditional else 0,
            torch.from_numpy(random.standard_normal(shape, dtype=np.float32)),
            np.float32(time),
            np.float32(label_draw),
            torch.tensor(item.place),
            latent,
            features=self._features.find(item, mirrored, self._read) if self._features and train else None,
            condition=condition,
        )
        if not item.captions:
            return sample
        caption = item.captions[random.integers(len(item.captions))]
        text, mask = self._tokens.read(caption, item.name) if self._tokens else (None, None)
        return sample._replace(caption=caption, text=text, text_mask=mask)

    def _read(self, item: ImageItem, keep: bool = True) -> Pixels:
        if item.files:
            return read_at_size(item.files[0], self._channels(), self.image_size, self.normalise, keep)
        return array_at_size(self._array(item), self._channels(), self.image_size)

    def _array(self, item: ImageItem) -> Pixels:
        return cast(Pixels, self._arrays[item.source_array].pixels[item.row])

    def predict_items(self, inputs: Sequence[Path], count: int | None) -> list[ImageItem]:
        if self.pairs:
            return self.pairs.list_inputs(inputs, count)
        if count is not None:
            check_within("count", count, 1, MAX_COUNT // max(1, len(self.prompts)))
        if len(self.prompts) > 1:  # they take turns
            count = len(self.prompts) * (count or (1 if inputs else DEFAULT_COUNT))
        if inputs:
            return list_inputs(inputs, self.mask_file, count, self.image_size, self._channels())
        return [ImageItem(f"{row:05d}", "", (), row=row) for row in range(count or DEFAULT_COUNT)]

    def load_input(self, item: ImageItem, seed: int) -> SampleRequest | EditRequest | PairRequest:
        if self.pairs:
            return self.pairs.read_input(item, seed)
        if item.files:
            return read_input(item, seed, self._channels(), self.image_size, self.normalise)
        return SampleRequest(item.name, seed, item.row)

    def inference_loader(self, split: str, *args: Any, **keywords: Any) -> DataLoader[Any]:
        if split == "predict" and self._most_tiles > 1:  # large inputs come in smaller batches
            self.val_batch_size = max(1, self._typed_pairs.tiles_at_once // self._most_tiles)
        return super().inference_loader(split, *args, **keywords)

    def survey(self, item: ImageItem) -> Iterable[tuple[str, str]]:
        for file, whose in zip(item.files, ("", "condition's "), strict=False):
            yield from ((whose + fact, value) for fact, value in image_facts(file, self.normalise))
        if self.conditional:
            yield "class", str(item.class_name)

    def draw(self, sample: DiffusionBatch) -> Tensor:
        if sample.condition is not None:
            return panels({"condition": (sample.condition + 1) / 2, "target": (sample.image + 1) / 2})
        picture = fit((sample.image + 1) / 2)
        if sample.caption is not None:
            return under_text(picture, sample.caption)
        return captioned(picture, list(self.labels)[sample.label]) if self.conditional else picture
