"""Images to invert: a folder, the bundled digits, or draws from the generator itself."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from taskzoo.core.bounds import bounded
from taskzoo.core.data.listing import Fact
from taskzoo.core.data.packed import to_unit
from taskzoo.core.data.seen import Content
from taskzoo.core.items import Item
from taskzoo.datamodules.demo.digits import load_digits
from taskzoo.datamodules.folder_data import FolderData
from taskzoo.datamodules.image_folder import input_images, split_images
from taskzoo.datamodules.inversion_codes import SavedCodes, all_outputs, are_codes, code_items, load_codes
from taskzoo.datamodules.normalised import NormalisedData
from taskzoo.errors import check_within
from taskzoo.io.cache import cached_array
from taskzoo.io.files import list_files
from taskzoo.io.images import (
    Pixels,
    from_tensor,
    image_facts,
    probe_image,
    read_as_shown,
    read_clipped,
    to_tensor,
    with_channels,
)

log = logging.getLogger(__name__)

GENERATED = "generated"
GENERATED_FOR_VALIDATION = 64
#: Few, because the baseline is fitted before the generator has moved to the GPU.
GENERATED_FOR_BASELINE = 32
MAX_SIDE = 8192
#: Smaller images decode so quickly that caching them gains nothing.
LEAST_CACHED_PIXELS = 256**2
#: An image counts as distorted if resizing changes its aspect by more than this factor.
ASPECT_TOLERANCE = 1.05


class InversionBatch(NamedTuple):
    name: Any  # N strings
    seed: Any  # N integers
    image: Tensor | None  # N x 3 x H x W in -1..1; None where the task is to draw it from the generator


class PackedImage(NamedTuple):
    name: Any
    seed: Any
    planes: Any  # N x (1 or 3) x H x W, in any depth

    def unpack(self) -> InversionBatch:
        return InversionBatch(self.name, self.seed, _for_encoder(to_unit(self.planes)).contiguous())


class InversionInput(NamedTuple):
    """An image to invert, with what its reconstruction must keep."""

    name: Any
    seed: Any
    image: Tensor  # as in InversionBatch
    alpha: Tensor | None  # N x 1 x H x W in 0..1; None for files without alpha
    appearance: Any  # N profiles and resolutions, as `Appearance`
    size: Any  # N times the file's own height and width
    original: Tensor | None = None  # for pivotal tuning, N x 3 x H x W in -1..1 at the file's own size


def car_rows(side: int) -> slice:
    """The rows of a square image that are not the black bars of StyleGAN2's car models."""
    return slice(side // 8, side - side // 8)


def image_shape(side: int, car_crop: bool) -> tuple[int, int]:
    return side - 2 * (side // 8) if car_crop else side, side


class InversionData(NormalisedData[Item, InversionBatch], FolderData[Item, InversionBatch]):
    """Images resized to one shape, whatever their aspect.

    Args:
        image_size, car_crop, tune_steps, edits: follows the task's key of this name. Set that one.
        flip: mirror half of the training images. That is wrong for text, digits and one-sided organs.
        generator_file: follows `task.generator`. Set that one.
        generated_samples: without `data.root`, how many of the generator's own images make an epoch. 0 makes
            missing data an error.
        **shared: `normalise`, and the folders, splits and loader settings of `FolderData`.
    """

    batch_type = InversionBatch
    training_only = ("flip",)
    fixed_on_resume = (*FolderData.fixed_on_resume, "normalise")

    generates = Fact[bool]()
    _reads_codes = Fact[bool]()

    @bounded("data")
    def __init__(
        self,
        *,
        image_size: int = 256,
        car_crop: bool = False,
        flip: bool = True,
        generator_file: str | Path | None = None,
        generated_samples: Annotated[int, Field(ge=0, le=2_000_000)] = 50_000,
        tune_steps: int = 0,
        edits: Mapping[str, Any] | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        check_within("task.image_size", image_size, 1, MAX_SIDE)
        self.shape = image_shape(image_size, car_crop)
        self.flip = flip
        self.tunes = bool(tune_steps)
        self.edits = edits or {}
        self._reads_codes = False
        self.generated_samples = generated_samples
        self.generates = bool(generator_file and generated_samples and self.root is None and not self.demo)

    def idle_arguments(self) -> dict[str, str]:
        if self.generates:
            return {"flip": "The generator's own samples are never mirrored. Name photos with data.root."}
        if self.root is not None or self.demo:
            return {"generated_samples": "The generator is sampled only without data.root and a demo."}
        return {}

    def discover(self, root: Path) -> dict[str, list[Item]]:
        return split_images(root, list_files(root, self.image_suffixes))

    @cached_property
    def digits(self) -> Tensor:
        return torch.from_numpy(load_digits()[0])[:, None]

    def demo_items(self) -> dict[str, list[Item]]:
        return {"train": _numbered("digit", len(self.digits))}

    def contents(self, item: Item) -> Sequence[Content]:
        """Samples of the generator are drawn anew in training, and so have no contents to remember."""
        return super().contents(item) if item.files or self.generates else [(item.name,)]

    def find(self) -> dict[str, list[Item]]:
        if not self.generates:
            return super().find()
        log.warning("No data.root was given, so the images are samples drawn from the generator.")
        found = super().find() if self.val_root or self.test_root else {}
        if self.val_root is None:
            count = min(GENERATED_FOR_VALIDATION, max(1, round(self.val_fraction * self.generated_samples)))
            found["val"] = _numbered(f"{GENERATED}_val", count)
        return found | {"train": _numbered(GENERATED, self.generated_samples)}

    def prepare_scoring(self, trained_on: dict[str, Any] | None = None) -> str:
        # Generated samples score far better than photos. So a run that was trained on a folder asks for one
        # again, and is not scored on samples because the user left `data.root` out.
        if self.val_root or self.test_root or (trained_on or {}).get("root"):
            self.generates = False
        words = super().prepare_scoring(trained_on)
        return f"{words}, drawn from the generator" if self.generates else words

    def plain_training_batches(self, limit: int) -> Iterator[InversionBatch]:
        return super().plain_training_batches(min(limit, GENERATED_FOR_BASELINE) if self.generates else limit)

    def predict_items(self, inputs: Sequence[Path], count: int | None) -> list[Item]:
        self._reads_codes = self._reads_own_files and are_codes(inputs)
        if self._reads_codes:
            return code_items(inputs, self.edits)
        return input_images(inputs, all_outputs(self.edits, with_generator=self.tunes))

    @property
    def _reads_own_files(self) -> bool:
        """A subclass with a `load` of its own may read other kinds of file."""
        return not self.overrides("load")

    def check(self, item: Item) -> None:
        if self._reads_codes:
            load_codes(item, seed=0)
            return
        for file in item.files:
            height, width, *_ = self.probe(file)
            rows, columns = self.shape
            if not 1 / ASPECT_TOLERANCE <= height * columns / (width * rows) <= ASPECT_TOLERANCE:
                self.remark(file, f"have another shape than {columns} x {rows}, and are stretched to it")
            if height < rows and width < columns:
                self.remark(file, f"are smaller than {columns} x {rows}, and are enlarged")

    def load_packed(self, item: Item, seed: int, train: bool) -> InversionBatch | PackedImage:
        if item.files:
            planes = self._planes(item.files[0], train)
        elif item.name.startswith(GENERATED):
            return InversionBatch(item.name, seed, None)
        else:
            planes = self._resized(self.digits[int(item.name.partition("/")[2])], "bicubic").numpy()
        mirrored = train and self.flip and seed.bit_count() % 2
        return PackedImage(item.name, seed, planes[..., :: -1 if mirrored else 1].copy())

    def _planes(self, file: Path, train: bool) -> Pixels:
        """Return 3 x H x W at the encoder's size. A large training image is resized once, and kept in the cache."""
        # In 16 bits FFHQ fits the cache's default size. Runs with earlier listing rules resume on floats.
        dtype = np.dtype(np.uint16 if self.listing_rules > 3 else np.float32)

        def resized() -> Tensor:
            return self._resized(to_tensor(with_channels(read_clipped(file, self.normalise).pixels, 3)))

        if not train or math.prod(probe_image(file)[:2]) < max(LEAST_CACHED_PIXELS, math.prod(self.shape)):
            return resized().numpy()
        tag = f"inversion-{self.shape}-{dtype}-{self.normalise}"
        return cached_array([file], tag, lambda: from_tensor(resized(), dtype).transpose(2, 0, 1))

    def load_input(self, item: Item, seed: int) -> InversionInput | InversionBatch | SavedCodes:
        if self._reads_codes:
            return load_codes(item, seed)
        if not self._reads_own_files:
            return self.load(item, seed, train=False)
        (pixels, alpha, _), appearance = read_as_shown(item.files[0], self.normalise)
        if appearance.levels:
            pixels = appearance.levels.to_unit(pixels).clip(0, 1)
        height, width, _ = pixels.shape
        return InversionInput(
            item.name,
            seed,
            image=_for_encoder(self._resized(to_tensor(pixels))),
            alpha=None if alpha is None else self._resized(to_tensor(alpha)),
            appearance=appearance,
            size=(height, width),
            original=_for_encoder(to_tensor(pixels)) if self.tunes else None,
        )

    def _resized(self, image: Tensor, mode: str = "bilinear") -> Tensor:
        if image.shape[1:] == self.shape:
            return image
        return functional.interpolate(image[None], self.shape, mode=mode, antialias=True)[0]

    def survey(self, item: Item) -> Iterable[tuple[str, str]]:
        return [fact for file in item.files for fact in image_facts(file, self.normalise)]

    def draw(self, sample: InversionBatch) -> Tensor | None:
        return None if sample.image is None else (sample.image + 1) / 2


def _for_encoder(image: Tensor) -> Tensor:
    return image.clamp(0, 1).mul_(2).sub_(1).expand(*image.shape[:-3], 3, -1, -1)


def _numbered(kind: str, count: int) -> list[Item]:
    return [Item(name, name, ()) for name in (f"{kind}/{index:05d}" for index in range(count))]
