"""The super-resolution DataModule."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from taskzoo.core.bicubic import reduce_pixels
from taskzoo.core.data import DataModule
from taskzoo.core.pictures import panels
from taskzoo.datamodules.demo import photos
from taskzoo.datamodules.image_folder import find_images
from taskzoo.datamodules.sr.resolution_pairs import Pair, make_pair, pair_folders, pair_layout
from taskzoo.errors import DataError, UserError, check_at_least, check_choice
from taskzoo.io.cache import cached_array
from taskzoo.io.files import list_files, name_inputs
from taskzoo.io.images import (
    IMAGE_SUFFIXES,
    Pixels,
    image_facts,
    probe_image,
    read_image,
    read_pixels,
    to_tensor,
)

SMALL_FILE_BYTES = 32_000  # decoding such a file is about as quick as opening a cached copy
DEMO_SQUARE = 144


class SuperResolutionBatch(NamedTuple):
    name: Any  # N strings
    seed: Any  # N integers
    low: Tensor  # N x C x H x W, 0..1
    high: Tensor  # N x C x (scale H) x (scale W), 0..1


class UpscaleBatch(NamedTuple):
    """An image to enlarge, with what its output must keep."""

    name: Any
    seed: Any
    low: Tensor  # N x (1 or 3, as in the file) x H x W, 0..1
    alpha: Tensor  # N x 1 x H x W, 0..1; N x 0 x H x W for files without alpha
    depth: Tensor  # N x 0. Its dtype is the files' own, which keeps other depths out of the batch
    suffix: Any  # N suffixes of the files to write


class SuperResolutionData(DataModule[Pair, SuperResolutionBatch]):
    """Photos, which are reduced by MATLAB bicubic, or ready-made pairs.

    Args:
        scale: how many times longer a high-resolution side is than a low-resolution one.
        channels: 3 reads images as RGB, and 1 as grey.
        patch_size: the side of a training crop, in low-resolution pixels.
        augment: flip training crops and turn them by right angles, at random.
        format: `photos` reduces every image, `paired` needs a high-resolution folder such as `HR`, and `auto`
            pairs the images if there is one.
        lr_root: the low-resolution partners of the images in `root`, for folders of any name.
        val_lr_root: the same for `val_root`.
        **shared: the folders, splits and loader settings of `DataModule`.
    """

    batch_type = SuperResolutionBatch

    def __init__(
        self,
        scale: int = 2,
        channels: int = 3,
        patch_size: int = 64,
        augment: bool = True,
        format: str = "auto",
        lr_root: str | Path | None = None,
        val_lr_root: str | Path | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        check_choice("data.format", format, ("auto", "photos", "paired"))
        check_choice("task.channels", channels, (1, 3))
        check_at_least("task.scale", scale)
        check_at_least("data.patch_size", patch_size)
        self.scale = scale
        self.channels = channels
        self.patch_size = patch_size
        self.augment = augment
        self.format = format
        self.low_roots: dict[Path, Path] = {}
        for key, high, low in (("val_", self.val_root, val_lr_root), ("", self.root, lr_root)):
            if low is not None and high is None:
                raise UserError(
                    f"data.{key}lr_root needs its high-resolution folder too: data.{key}root=DIR."
                )
            if low is not None and high is not None:
                self.low_roots[high] = Path(low).expanduser()

    def discover(self, root: Path) -> dict[str, list[Pair]]:
        if low_root := self.low_roots.get(root):
            if not low_root.is_dir():
                raise UserError(f"data.lr_root: {low_root} is not a folder. Name the low-resolution images.")
            highs = list_files(root, IMAGE_SUFFIXES)
            lows = list_files(low_root, IMAGE_SUFFIXES)
            return {"train": pair_folders(root, highs, low_root, lows, self.scale, self.report)}
        by_split = find_images(root)
        if self.format != "photos":
            files = [item.files[0] for items in by_split.values() for item in items]
            if (paired := pair_layout(root, files, self.scale, self.report)) is not None:
                return paired
        if self.format == "paired":
            raise UserError(f"{root} has no HR folder. Name the two folders: data.root=HR data.lr_root=LR.")
        return {
            split: [make_pair(root, item.files[0]) for item in items] for split, items in by_split.items()
        }

    def demo_items(self) -> dict[str, list[Pair]]:
        corners = [(top, left) for top in (0, DEMO_SQUARE) for left in (48, 48 + DEMO_SQUARE)]
        return {
            "train": [make_pair(file.parent, file) for file in photos.photo_files(photos.TRAIN)],
            "val": [
                Pair(f"{file.stem}_{top}_{left}", file.name, (file,), (top, left, DEMO_SQUARE))
                for file in photos.photo_files(photos.HELD_OUT)
                for top, left in corners
            ],
        }

    def check(self, item: Pair) -> None:
        high, *others = (probe_image(file) for file in item.files)
        for low in others:
            if (high.height // self.scale, high.width // self.scale) != (low.height, low.width):
                raise DataError(
                    f"{item.files[1]} is {low.width} x {low.height}, but {item.files[0]} at task.scale="
                    f"{self.scale} needs {high.width // self.scale} x {high.height // self.scale}. "
                    "Check the scale, or make that image again."
                )

    def load(self, item: Pair, seed: int, train: bool) -> SuperResolutionBatch:
        low, high = self._cached_pair(item) if train else self._pair(item)
        if train:
            low, high = self._crop(low, high, np.random.default_rng(seed))
        return SuperResolutionBatch(item.name, seed, to_tensor(low), to_tensor(high))

    def _high(self, item: Pair) -> Pixels:
        pixels = read_pixels(item.files[0], self.channels)
        if item.box:
            top, left, side = item.box
            pixels = pixels[top : top + side, left : left + side]
        pixels = _mirror_up_to(pixels, self.scale)
        height, width = (length - length % self.scale for length in pixels.shape[:2])
        return pixels[:height, :width]

    def _low(self, item: Pair, high: Pixels) -> Pixels:
        return (
            read_pixels(item.files[1], self.channels) if item.files[1:] else reduce_pixels(high, self.scale)
        )

    def _pair(self, item: Pair) -> tuple[Pixels, Pixels]:
        high = self._high(item)
        return self._low(item, high), high

    def _cached_pair(self, item: Pair) -> tuple[Pixels, Pixels]:
        """Return the pair mapped from the cache, so that a crop reads only its own rows."""
        file = item.files[0]
        if not file.is_file() or file.stat().st_size < SMALL_FILE_BYTES:
            return self._pair(item)
        tag = f"sr-x{self.scale}-c{self.channels}-{item.box}"
        high = cached_array([file], f"{tag}-high", lambda: self._high(item))
        return cached_array(item.files, f"{tag}-low", lambda: self._low(item, high)), high

    def _crop(self, low: Pixels, high: Pixels, random: np.random.Generator) -> tuple[Pixels, Pixels]:
        top, left = (int(random.integers(max(1, length - self.patch_size + 1))) for length in low.shape[:2])
        turns, flip = divmod(int(random.integers(8)) if self.augment else 0, 2)
        crops = []
        for pixels, zoom in ((low, 1), (high, self.scale)):
            side = self.patch_size * zoom
            crop = _mirror_up_to(pixels[top * zoom :, left * zoom :][:side, :side], side)
            crops.append(np.rot90(crop[:, ::-1] if flip else crop, turns))
        return crops[0], crops[1]

    def predict_items(self, inputs: Sequence[Path], count: int | None) -> list[Pair]:
        return [Pair(name, name, (file,)) for name, file in name_inputs(inputs, IMAGE_SUFFIXES)]

    def load_input(self, item: Pair, seed: int) -> UpscaleBatch:
        file = item.files[0]
        picture = read_image(file)
        low = to_tensor(picture.pixels)
        dtype = picture.pixels.dtype
        alpha = (
            torch.empty(0, *low.shape[1:]) if picture.alpha is None else to_tensor(picture.alpha[..., None])
        )
        suffix = file.suffix.lower()
        if suffix not in (".tif", ".tiff"):
            suffix = ".tif" if dtype.kind == "f" else ".png"
        return UpscaleBatch(item.name, seed, low, alpha, torch.from_numpy(np.empty(0, dtype)), suffix)

    def survey(self, item: Pair) -> Iterable[tuple[str, str]]:
        yield from image_facts(item.files[0])
        for file in item.files[1:]:
            read_image(file)
        yield "low resolution", "from a file" if item.files[1:] else "by bicubic reduction"

    def draw(self, sample: SuperResolutionBatch) -> Tensor:
        enlarged = sample.low.repeat_interleave(self.scale, 1).repeat_interleave(self.scale, 2)
        return panels({"input": enlarged, "truth": sample.high})


def _mirror_up_to(pixels: Pixels, side: int) -> Pixels:
    """Extend small pixels to `side` by mirroring them.

    The edge is repeated, since plain reflection would shift a low-resolution crop against its partner.
    """
    missing = [(0, max(0, side - length)) for length in pixels.shape[:2]]
    return np.pad(pixels, [*missing, (0, 0)], "symmetric") if min(pixels.shape[:2]) < side else pixels
