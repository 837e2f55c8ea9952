"""The two sides of `task.condition=image`: each target, and the image that the model is given for it."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.random import Generator

from taskzoo.datamodules.diffusion.batch import ImageItem, PairRequest
from taskzoo.datamodules.pairs import crops
from taskzoo.datamodules.pairs.degradations import MAX_SCALE, Degradation, as_floats
from taskzoo.datamodules.pairs.pairing import Format, Pair, Pairing, SideNames, check_sizes
from taskzoo.datamodules.pairs.reading import PairReader
from taskzoo.errors import Report, UserError, check_choice, check_within
from taskzoo.io.files import name_inputs
from taskzoo.io.images import (
    IMAGE_SUFFIXES,
    ImageInfo,
    Levels,
    Normalise,
    Pixels,
    probe_image,
    read_as_shown,
    with_channels,
)

log = logging.getLogger(__name__)

SIDES = SideNames("condition_root", "condition", "target")
DAMAGE_KEYS = ("degradation", "damage", "noise_sigma", "jpeg_quality")
PAIR_KEYS = ("condition_root", "val_condition_root", "format", *DAMAGE_KEYS)
#: What `predict` may write for an input.
OUTPUTS = [f"{{}}_{part}.{suffix}" for part in ("00000", "mean", "spread") for suffix in ("png", "tif")]

TargetDepth = Literal["uint8", "uint16", "float32"]


@dataclass(frozen=True)
class Kinds:
    """What the files that were checked are: their channels and their type, for each side."""

    targets: frozenset[tuple[int, str]] = frozenset()
    conditions: frozenset[tuple[int, str]] = frozenset()
    #: One that has no partner, so that its condition is made.
    target_alone: Path | None = None

    def with_item(
        self, item: ImageItem, target: ImageInfo, probe: Callable[[Path], ImageInfo], scale: int
    ) -> Self:
        if not item.files[1:]:
            return replace(self, target_alone=self.target_alone or item.files[0])
        condition = probe(item.files[1])
        check_sizes(_as_pair(item), target, condition, scale)
        return replace(
            self,
            targets=self.targets | {(target.channels, target.dtype.name)},
            conditions=self.conditions | {(condition.channels, condition.dtype.name)},
        )

    @property
    def condition_channels(self) -> int | None:
        return max(self.conditions)[0] if self.conditions else None

    @property
    def target_depth(self) -> str | None:
        """The targets' deepest type, or None if they are files of the conditions' kind."""
        if not self.conditions or max(self.targets) == max(self.conditions):
            return None
        return max((depth for _, depth in self.targets), key=lambda depth: np.dtype(depth).itemsize)


@dataclass(frozen=True)
class Pairs:
    """Cuts both sides at their own resolution, so that the model can run in tiles on inputs of any size.

    The fields are keys of the task and the data. `settled` fills in those that follow from the files.
    """

    #: The conditions' folder for each folder of targets.
    roots: Mapping[Path, Path]
    format: Format
    size: tuple[int, int]
    degradation: Degradation
    condition_channels: int
    target_depth: str | None
    tiles_at_once: int
    channels: int = 0
    normalise: Normalise = "auto"

    def __post_init__(self) -> None:
        check_within("task.scale", self.scale, 1, MAX_SCALE)
        if self.condition_channels:
            check_choice("task.condition_channels", self.condition_channels, (1, 3))

    def settled(self, kinds: Kinds, channels: int, normalise: Normalise) -> Self:
        if any(side % self.scale for side in self.size):
            raise UserError(
                f"task.image_size={list(self.size)} does not suit task.scale={self.scale}. Set it to a multiple."
            )
        return replace(
            self,
            condition_channels=self.condition_channels or kinds.condition_channels or channels,
            target_depth=self.target_depth or kinds.target_depth,
            channels=channels,
            normalise=normalise,
        )

    @property
    def scale(self) -> int:
        return self.degradation.scale

    @property
    def makes_copies(self) -> bool:
        """Whether a condition that is made from its target would be that target."""
        return self.scale == 1 and not self.degradation.is_random and self.condition_channels >= self.channels

    def check_made(self, example: object) -> None:
        """Refuse to make conditions that are of no use: copies, or the targets' kind where the model takes another."""
        if self.target_depth is not None:
            raise UserError(
                f"{example} has no condition, and this model's cannot be made from its targets. Name them with "
                "data.condition_root=DIR, or set task.target_depth=null."
            )
        if self.makes_copies:
            raise UserError(
                f"task.condition=image would make {example} both the condition and the target. Name its partners with "
                "data.condition_root=DIR, or have them made: task.scale=4 reduces, task.condition_channels=1 takes "
                "the colour, and data.degradation=noise, jpeg, mild or real damages."
            )

    def find(
        self, root: Path, suffixes: Sequence[str], report: Report, rules: int
    ) -> dict[str, list[ImageItem]]:
        """Do `DataModule.discover`, under its listing `rules`."""
        pairing = Pairing(root, self.scale, report, rules, SIDES)
        self.degradation.check_installed()
        made_by = self.degradation if self.scale > 1 or self.degradation.is_random else "taking their colour"
        found = pairing.find(
            suffixes, self.roots.get(root), self.format, None if self.makes_copies else made_by
        )
        alone = next((each for part in found.values() for each in part if not each.files[1:]), None)
        if alone and self.roots:
            raise UserError(
                f"{alone.files[0]} has no condition, though other images have. Name its folder with "
                "data.condition_root or data.val_condition_root. Test data goes in test/ inside both roots."
            )
        log.info(
            "Pairs are cut to %d x %d at their own resolution. Scores take the central crop.",
            *self.size[::-1],
        )
        return {
            split: [ImageItem(each.name, each.source, each.files) for each in found[split]] for split in found
        }

    def describe(self, has_levels: bool) -> dict[str, Any]:
        described = {"condition_channels": self.condition_channels, "target_depth": self.target_depth}
        # Counts beyond the percentiles, such as the heaviest rain, must stay within a sample's reach.
        return described | {"clip": False} if has_levels else described

    def read(self, item: ImageItem, array: Pixels | None, random: Generator, train: bool) -> list[Pixels]:
        """Return the condition and the target as C x H x W: a random crop in training, and else the central one.

        `array` is the image of an item without files. Without damage, that is one of the demo's digits.
        """
        if array is not None:
            target = with_channels(array, self.channels)
            if not self.makes_copies:
                return self._made_from(target, random, train)
            negative = with_channels(1 - as_floats(array).swapaxes(0, 1), self.condition_channels)
            return self._cut(negative, target, random, train)
        pair = _as_pair(item)
        targets = PairReader(self.scale, self.channels, self.normalise, 0)
        if not item.files[1:]:
            return self._made_from(targets.cached_high(pair), random, train)
        if self.target_depth is None and self.channels == self.condition_channels:
            condition, target = targets.cached_pair(pair)
        else:  # the sides are different things, so each has levels of its own
            conditions = PairReader(1, self.condition_channels, self.normalise, 0)
            condition = conditions.cached_high(replace(pair, files=item.files[1:]))
            target = targets.cached_high(replace(pair, files=item.files[:1]))
        return self._cut(condition, target, random, train)

    def _made_from(self, target: Pixels, random: Generator, train: bool) -> list[Pixels]:
        """Damage only the crop's surroundings, as the rest would be wasted."""
        sides = [self.degradation.context(side // self.scale) * self.scale for side in self.size]
        top, left = _corner(target.shape, sides, random, train)
        target = crops.mirror_up_to(target[top : top + sides[0], left : left + sides[1]], self.scale)
        rows, columns = (length - length % self.scale for length in target.shape[:2])
        target = target[:rows, :columns]
        condition = self.degradation.apply(target, random, train)
        return self._cut(with_channels(condition, self.condition_channels), target, random, train)

    def _cut(self, condition: Pixels, target: Pixels, random: Generator, train: bool) -> list[Pixels]:
        rows, columns = (side // self.scale for side in self.size)
        top, left = _corner(condition.shape, (rows, columns), random, train)
        return [
            crops.mirror_up_to(
                pixels[top * zoom : (top + rows) * zoom, left * zoom : (left + columns) * zoom],
                (rows * zoom, columns * zoom),
            ).transpose(2, 0, 1)
            for pixels, zoom in ((condition, 1), (target, self.scale))
        ]

    def idle_arguments(self, kinds: Kinds, is_predicting: bool) -> Iterator[tuple[str, str]]:
        yield from self.degradation.idle_arguments().items()
        if is_predicting:
            for name in PAIR_KEYS:
                yield name, "predict takes its inputs as they are. Leave it out."
        elif kinds.conditions and not kinds.target_alone:
            for name in DAMAGE_KEYS:
                yield name, "The data has conditions of its own, which are used as they are. Leave it out."

    # Predicting.

    @staticmethod
    def list_inputs(inputs: Sequence[Path], count: int | None) -> list[ImageItem]:
        if count is not None:
            raise UserError(
                f"count={count}: this model draws for given images. Set task.samples_per_input instead."
            )
        named = name_inputs(inputs, IMAGE_SUFFIXES, OUTPUTS, ["previews/grid.png"])
        return [ImageItem(stem, stem, (file,), row=row) for row, (stem, file) in enumerate(named)]

    def tiles_in(self, item: ImageItem) -> int:
        """Return how many training crops the output of an input is worth."""
        info = probe_image(item.files[0])
        return math.ceil(info.height * info.width * self.scale**2 / math.prod(self.size))

    def read_input(self, item: ImageItem, seed: int) -> PairRequest:
        (counts, *_), appearance = read_as_shown(item.files[0], self.normalise)
        levels = appearance.levels or Levels.of_type(counts.dtype)
        pixels = with_channels(levels.to_unit(counts), self.condition_channels)
        if self.target_depth is not None:
            levels = Levels.of_type(np.dtype(self.target_depth))
            appearance = appearance._replace(profile=None, png_chunks=b"")
        appearance = appearance.scaled(self.scale, self.scale)._replace(levels=levels)
        condition = torch.from_numpy(pixels.transpose(2, 0, 1).copy()) * 2 - 1
        return PairRequest(item.name, seed, item.row, condition, appearance, self.tiles_at_once)


def _as_pair(item: ImageItem) -> Pair:
    return Pair(item.name, item.source, item.files)


def _corner(shape: Sequence[int], sides: Sequence[int], random: Generator, train: bool) -> list[int]:
    room = [max(0, length - side) for length, side in zip(shape, sides, strict=False)]
    return [int(random.integers(each + 1)) if train else each // 2 for each in room]
