"""The real images that a GAN learns from: a folder, or the bundled digits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from taskzoo.core.bounds import bounded
from taskzoo.core.data.item_arrays import LazyItems
from taskzoo.core.data.packed import to_unit
from taskzoo.core.data.samples import Samples
from taskzoo.core.data.seen import Content
from taskzoo.core.items import Item
from taskzoo.core.seeds import derive_seed
from taskzoo.datamodules.demo.digits import load_digits
from taskzoo.datamodules.folder_data import FolderData
from taskzoo.datamodules.image_folder import split_images
from taskzoo.datamodules.normalised import NormalisedData
from taskzoo.datamodules.resizing import array_at_size, read_at_size
from taskzoo.errors import UserError, check_within
from taskzoo.io.files import list_files
from taskzoo.io.images import Pixels, image_facts

DEFAULT_COUNT = 16
MAX_COUNT = 2_000_000

GroupSize = Annotated[int, Field(ge=1, le=1024)]
InterpolationSteps = Annotated[int, Field(ge=1, le=MAX_COUNT)]


class GANBatch(NamedTuple):
    name: Any
    seed: Any
    image: Tensor  # N x 3 x S x S in -1..1
    place: Tensor  # N x 2: a scored sample's position in its split, and the split's length


class PackedImages(GANBatch):
    """Its `image` is still in the file's depth, or in 0..1."""

    def unpack(self) -> GANBatch:
        return GANBatch(self.name, self.seed, to_unit(self.image) * 2 - 1, self.place)


class SampleRequest(NamedTuple):
    """Asks for image `number` of `predict`, which lies `progress` of the way from one sample to the next."""

    name: Any
    seed: Any
    number: Any
    next_seed: Any
    progress: Any


@dataclass(frozen=True, slots=True)
class PlacedItem(Item):
    place: tuple[int, int]


def _placed(items: Sequence[Item], index: int) -> Item:
    item = items[index]
    return PlacedItem(item.name, item.source, item.files, (index, len(items)))


class GANData(NormalisedData[Item, GANBatch], FolderData[Item, GANBatch]):
    """The largest central square of each image, in RGB at one size.

    Args:
        image_size, interpolation_steps: follows the task's key of this name. Set that one.
        flip: mirror half of the training images. That is wrong for text, digits and one-sided organs.
        kept_together: follows `task.deviation_group`, so that each group stays on one device. Set that one.
        **shared: `normalise`, and the folders, splits and loader settings of `FolderData`.
    """

    batch_type = GANBatch
    training_only = ("flip",)
    fixed_on_resume = (*FolderData.fixed_on_resume, "normalise")

    @bounded("data")
    def __init__(
        self,
        *,
        image_size: Annotated[int, Field(ge=4, le=4096)] = 256,
        flip: bool = False,
        kept_together: GroupSize = 4,
        interpolation_steps: InterpolationSteps = 1,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.image_size = image_size
        self.flip = flip
        self.kept_together = kept_together
        self.interpolation_steps = interpolation_steps

    def discover(self, root: Path) -> dict[str, list[Item]]:
        return split_images(root, list_files(root, self.image_suffixes))

    def demo_items(self) -> dict[str, list[Item]]:
        # Named as inversion's are, so that both demos hold out the same digits.
        names = (f"digit/{row:05d}" for row in range(len(_digits())))
        return {"train": [Item(name, name, ()) for name in names]}

    def contents(self, item: Item) -> Sequence[Content]:
        return super().contents(item) if item.files else [(item.name,)]

    def check(self, item: Item) -> None:
        for file in item.files:
            height, width, *_ = self.probe(file)
            if height != width:
                self.remark(file, "are not square, and are cut to their centre")
            if min(height, width) < self.image_size:
                self.remark(file, f"are smaller than {self.image_size} px, and are enlarged")

    def dataset(self, split: str) -> Samples[Item, GANBatch]:
        samples = super().dataset(split)
        if split in ("val", "test"):
            samples.items = LazyItems(partial(_placed, samples.items), range(len(samples)))
        return samples

    def load_packed(self, item: Item, seed: int, train: bool) -> PackedImages:
        size = (self.image_size, self.image_size)
        if item.files:
            planes = read_at_size(item.files[0], 3, size, self.normalise, keep=True)
        else:
            planes = _digit_at_size(int(item.name.partition("/")[2]), size)
        mirrored = train and self.flip and seed.bit_count() % 2
        image = torch.from_numpy(planes[..., :: -1 if mirrored else 1].copy())
        return PackedImages(item.name, seed, image, torch.tensor(getattr(item, "place", (0, 1))))

    def predict_items(self, inputs: Sequence[Path], count: int | None) -> list[Item]:
        if inputs:
            raise UserError(
                "input: a GAN draws new images and reads none. Leave it out, and set count=N. "
                "To redraw or edit a photo, train task=inversion with this checkpoint as task.generator."
            )
        count = DEFAULT_COUNT if count is None else count
        check_within("count", count, 1, MAX_COUNT)
        return [Item(f"{number:05d}", "", ()) for number in range(count)]

    def load_input(self, item: Item, seed: int) -> SampleRequest:
        number = int(item.name)
        sample, step = divmod(number, self.interpolation_steps)
        start, end = (derive_seed(self.seed, "predict", each) for each in (sample, sample + 1))
        return SampleRequest(item.name, start, number, end, np.float32(step / self.interpolation_steps))

    def survey(self, item: Item) -> Iterable[tuple[str, str]]:
        return [fact for file in item.files for fact in image_facts(file, self.normalise)]

    def draw(self, sample: GANBatch) -> Tensor:
        return (sample.image + 1) / 2


@cache
def _digits() -> Pixels:
    return load_digits()[0][..., None]


@lru_cache(2048)  # enlarging them anew would take a tenth of the demo's time
def _digit_at_size(row: int, size: tuple[int, int]) -> Pixels:
    return array_at_size(_digits()[row], 3, size)
