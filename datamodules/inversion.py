"""Images to invert: a folder, the bundled digits, or draws from the generator itself."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from taskzoo.core.data import DataModule
from taskzoo.core.items import Item
from taskzoo.datamodules.demo.digits import load_digits
from taskzoo.datamodules.image_folder import find_images, input_images
from taskzoo.errors import check_at_least
from taskzoo.io.images import image_facts, probe_image, read_tensor

log = logging.getLogger(__name__)

GENERATED = "generated"
GENERATED_FOR_VALIDATION = 64
#: Few, because the baseline is fitted before the generator has moved to the GPU.
GENERATED_FOR_BASELINE = 32


class InversionBatch(NamedTuple):
    name: Any  # N strings
    seed: Any  # N integers
    image: Tensor  # N x 3 x H x W in -1..1; N x 0 where the task is to draw it from the generator


def car_rows(side: int) -> slice:
    """The rows of a square image that are not the black bars of StyleGAN2's car models."""
    return slice(side // 8, side - side // 8)


class InversionData(DataModule[Item, InversionBatch]):
    """Images resized to one shape, whatever their aspect.

    Args:
        image_size: the side that the encoder takes.
        car_crop: resize to 3:4 instead, which is the part of a car generator's square between its black bars.
        flip: mirror training images left to right, at random.
        generator_file: the task's generator. It is not opened here: having one allows generated samples.
        generated_samples: without `root` or `demo`, how many images an epoch draws from the generator. 0 makes
            missing data an error.
        **shared: the folders, splits and loader settings of `DataModule`.
    """

    batch_type = InversionBatch

    def __init__(
        self,
        image_size: int = 256,
        car_crop: bool = False,
        flip: bool = True,
        generator_file: str | Path | None = None,
        generated_samples: int = 50_000,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        check_at_least("task.image_size", image_size)
        check_at_least("data.generated_samples", generated_samples, 0)
        self.shape = (len(range(image_size)[car_rows(image_size)]) if car_crop else image_size, image_size)
        self.flip = flip
        self.generated_samples = generated_samples
        self.generates = bool(generator_file and generated_samples and self.root is None and not self.demo)

    def discover(self, root: Path) -> dict[str, list[Item]]:
        return find_images(root)

    @cached_property
    def digits(self) -> Tensor:
        return torch.from_numpy(load_digits()[0])[:, None]

    def demo_items(self) -> dict[str, list[Item]]:
        return {"train": _numbered("digit", len(self.digits))}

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
        return input_images(inputs)

    def check(self, item: Item) -> None:
        for file in item.files:
            probe_image(file)

    def load(self, item: Item, seed: int, train: bool) -> InversionBatch:
        if item.files:
            image = read_tensor(item.files[0])
            mode = "bilinear"
        elif item.name.startswith(GENERATED):
            return InversionBatch(item.name, seed, torch.empty(0))
        else:
            image = self.digits[int(item.name.partition("/")[2])]
            mode = "bicubic"
        if image.shape[1:] != self.shape:
            image = functional.interpolate(image[None], self.shape, mode=mode, antialias=True)[0]
        if train and self.flip and seed.bit_count() % 2:
            image = image.flip(2)
        return InversionBatch(item.name, seed, image.clamp(0, 1).mul_(2).sub_(1).expand(3, -1, -1))

    def survey(self, item: Item) -> Iterable[tuple[str, str]]:
        return [fact for file in item.files for fact in image_facts(file)]

    def draw(self, sample: InversionBatch) -> Tensor | None:
        return (sample.image + 1) / 2 if sample.image.numel() else None


def _numbered(kind: str, count: int) -> list[Item]:
    return [Item(name, name, ()) for name in (f"{kind}/{index:05d}" for index in range(count))]
