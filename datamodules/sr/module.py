"""The super-resolution DataModule."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from taskzoo.core.bounds import bounded
from taskzoo.core.data.listing import Fact, Listing
from taskzoo.core.data.listing_cache import LEAST_ITEMS
from taskzoo.core.data.loaders import Clip
from taskzoo.core.data.packed import Packed
from taskzoo.core.data.seen import Content
from taskzoo.core.data.splitter import Place
from taskzoo.core.items import spread
from taskzoo.core.pictures import panels
from taskzoo.datamodules.folder_data import FolderData
from taskzoo.datamodules.normalised import NormalisedData
from taskzoo.datamodules.pairs import crops
from taskzoo.datamodules.pairs.degradations import (
    MAX_SCALE,
    Degradation,
    DegradationKind,
    OwnDegradation,
    as_floats,
    is_reduction,
)
from taskzoo.datamodules.pairs.pairing import (
    Format,
    Pair,
    Pairing,
    SideNames,
    check_sizes,
    without_inputs,
)
from taskzoo.datamodules.pairs.reading import PairReader
from taskzoo.datamodules.pairs.real_world.single import sharpened
from taskzoo.datamodules.sr import demo, planes
from taskzoo.datamodules.sr.batch import (
    PairBatch,
    SuperResolutionBatch,
    UpscaleBatch,
    counted_batch,
    pair_batch,
)
from taskzoo.datamodules.sr.inputs import (
    check_format,
    check_stack_options,
    named_inputs,
    read_plane,
    read_still,
    read_video_frame,
)
from taskzoo.datamodules.sr.packed import PackedPair, PackedPhoto, PhotoPlan, on_canvas
from taskzoo.errors import DataError, UserError, check_choice, check_within
from taskzoo.io.images import ImageInfo, Pixels, image_facts, to_tensor
from taskzoo.io.images.stacks import probe_stack
from taskzoo.io.kinds import some
from taskzoo.io.video import is_video, probe_video

log = logging.getLogger(__name__)

MAX_NEIGHBOURS = 16
DAMAGE_KEYS = ("degradation", "damage", "noise_sigma", "jpeg_quality", "sharpen")


class SuperResolutionData(NormalisedData[Pair, PairBatch], FolderData[Pair, PairBatch]):
    """Photos or stacks, from which the inputs are made, or ready-made pairs.

    Args:
        scale: How many times longer a high-resolution side is than a low-resolution one.
        channels: 3 reads images as RGB, and 1 as grey.
        patch_size: The side of a training crop, in low-resolution pixels. A smaller image is mirrored up to it.
        augment: Flip training crops and turn them by right angles, at random.
        format: `photos` takes every image as a truth. `paired` needs folders or files with names such as `HR` and
            `LR`, and always reads their inputs. `auto` pairs the images if they have such names.
        lr_root: The inputs that belong to the images in `data.root`, for folders of any name.
        val_lr_root: The same for `data.val_root`.
        degradation: What makes a photo's input: `bicubic` reduction, that followed by `noise` or `jpeg`, `mild`
            resizing and compression, Real-ESRGAN's `real` damage, or the `_target_` of your own function.
        damage: The ranges from which `mild` and `real` draw, each as `[least,most]`. The defaults below are those of
            `real`.
        noise_sigma: The deviation under `data.degradation=noise`, in levels of 255.
        jpeg_quality: The quality under `data.degradation=jpeg`.
        sharpen: Give each photo an unsharp mask before it is degraded, and train towards that. Scores and the
            discriminator see the photo as it is.
        shuffle_colours: Put the channels of each training crop in a random order, which keeps a model from
            learning the palette of a few photos.
        neighbours: How many planes from before and from after a stack's plane follow it as channels.
        noisy: Take an image without a partner as an input that has no truth. `experiment=sr_noise2void` sets it.
        demo_images: What trains without `data.root`: the bundled `photos`, or pairs of clean and noisy `stacks`.
        **shared: `normalise`, and the folders, splits and loader settings of `FolderData`.
    """

    batch_type = SuperResolutionBatch
    training_only = ("patch_size", "augment", "shuffle_colours", "damage.clean_prob")
    fixed_on_resume = (
        *FolderData.fixed_on_resume,
        *DAMAGE_KEYS,
        "format",
        "normalise",
        "noisy",
        "demo_images",
    )
    carried = (*DAMAGE_KEYS, "noisy", "demo_images")
    belongs_with: ClassVar[dict[str, tuple[str, ...]]] = {"degradation": ("damage", "sharpen")}
    unused_by_predict = ("degradation",)

    _stored_channels = Fact[frozenset[int]]()  # of the files that were checked

    @bounded("data")
    def __init__(
        self,
        *,
        scale: int = 2,
        channels: int = 3,
        patch_size: Annotated[int, Field(ge=1, le=8192)] = 64,
        augment: bool = True,
        format: Format = "auto",
        lr_root: str | Path | None = None,
        val_lr_root: str | Path | None = None,
        degradation: DegradationKind | OwnDegradation = "bicubic",
        damage: Mapping[str, Any] | None = None,
        noise_sigma: Annotated[float, Field(ge=0.01, le=255)] = 15.0,
        jpeg_quality: Annotated[int, Field(ge=1, le=100)] = 40,
        sharpen: bool = False,
        shuffle_colours: bool = False,
        neighbours: int = 0,
        noisy: bool = False,
        demo_images: Literal["photos", "stacks"] = "photos",
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        check_choice("task.channels", channels, (1, 3))
        check_within("task.scale", scale, 1, MAX_SCALE)
        check_within("task.neighbours", neighbours, 0, MAX_NEIGHBOURS)
        self.scale = scale
        self.channels = channels
        self.patch_size = patch_size
        self.augment = augment
        self.format = format
        self.degradation = Degradation(degradation, scale, noise_sigma, jpeg_quality, damage)
        self.sharpen = sharpen
        self.shuffle_colours = shuffle_colours
        self.neighbours = neighbours
        self.noisy = noisy
        self.demo_images = demo_images
        if neighbours and (
            sharpen or degradation not in ("bicubic", "noise") or self.degradation.ranges.video_prob
        ):
            raise UserError(
                "task.neighbours needs pairs, or data.degradation=bicubic or noise without data.sharpen and codecs."
            )
        self._small: set[Path] = set()
        self._stored_channels = frozenset()
        self.low_roots = SideNames().roots((self.root, lr_root), (self.val_root, val_lr_root))

    def discover(self, root: Path) -> dict[str, list[Pair]]:
        low_root, made_by = self.low_roots.get(root), None if self.noisy else self.degradation
        pairing = Pairing(root, self.scale, self.report, self.listing_rules, SideNames())
        found = pairing.find(self.image_suffixes, low_root, self.format, made_by)
        if low_root is None and self._replaces_inputs(found):
            return without_inputs(found, root, self.degradation)
        return found

    @property
    def _degrades(self) -> bool:
        """Whether each sample's input is made anew, rather than read or kept."""
        return self.degradation.is_random or self.sharpen

    def _replaces_inputs(self, found: dict[str, list[Pair]]) -> bool:
        """Whether a layout's inputs give way to ours. Plain reductions do, but real damage is worth more.

        The first pair decides for all.
        """
        if not self._degrades or self.format != "auto":
            return False
        pair = next((item for items in found.values() for item in items if item.has_input), None)
        if pair is None or self.listing_rules <= 2:
            return True
        try:
            low, high = self.reader.pair(replace(pair, plane=0) if probe_stack(pair.files[0]) else pair)
            return self.scale > 1 and is_reduction(low, high, self.scale)
        except DataError:
            return False  # `check` reports it

    def find(self) -> dict[str, list[Pair]]:
        self.degradation.check_installed()
        found = super().find()
        # A subclass with a `load` of its own may spoil the input itself, as for denoising.
        copies = self.scale == 1 and not (self.degradation.is_random or self.noisy)
        if copies and self.listing_rules > 1 and not self.overrides("load"):
            alone = next((item for items in found.values() for item in items if not item.has_input), None)
            if alone is not None:
                raise UserError(
                    f"task.scale=1 would make {alone.files[0]} both the input and the truth, so the model could "
                    "only learn to copy. Raise task.scale, set data.degradation to noise, jpeg, mild or real, or name "
                    "degraded partners with data.lr_root=DIR. Without clean images, use experiment=sr_noise2void."
                )
        return planes.by_plane(found, self.report) if self.listing_rules > 3 else found

    def demo_items(self) -> dict[str, list[Pair]]:
        return demo.stack_pairs() if self.demo_images == "stacks" else demo.photo_items()

    def check(self, item: Pair) -> None:
        if is_video(item.files[0]):  # only `predict` lists them
            self.clip_of(item)
            return
        high, *others = (self._probe(file, item) for file in item.files)
        check_format(item.files[0], high, self.scale, self.predict_options.output_format)
        if new := {info.channels for info in (high, *others)} - self._stored_channels:
            self._stored_channels |= new
        if min(high.height, high.width) < self.scale * self.patch_size:
            self._small.add(item.files[0])
        for low in others:
            check_sizes(item, high, low, self.scale)

    def _probe(self, file: Path, item: Pair) -> ImageInfo:
        if (item.plane is not None or self._predicting) and (stack := probe_stack(file)):
            check_stack_options(stack, self.predict_options)
            return stack.plane
        return self.probe(file)

    def contents(self, item: Pair) -> Sequence[Content]:
        return super().contents(item) if item.plane is None else [(item.files[0], item.plane)]

    def places(self, items: Sequence[Pair], held_out: Sequence[str]) -> list[Place]:
        places = zip(items, super().places(items, held_out), strict=True)
        return [planes.place_in_stack(item, place, self.neighbours) for item, place in places]

    def review_split(self, listing: Listing[Pair]) -> None:
        if small := [item.name for item in listing.items["train"] if item.files[0] in self._small]:
            log.warning(
                "%s image(s) are smaller than a training crop of %d px, and are mirrored up to it: %s.",
                f"{len(small):,}",
                self.scale * self.patch_size,
                some(small),
            )

    def idle_arguments(self) -> dict[str, str]:
        idle = self.degradation.idle_arguments()
        items = [item for split in self.items.values() for item in spread(split, LEAST_ITEMS)]
        if "predict" in self.items:
            cause = "predict enlarges its inputs as they are. Leave it out."
            idle |= dict.fromkeys((*DAMAGE_KEYS, "format"), cause)
        elif all(item.has_input for item in items):
            cause = (
                "The data has inputs of its own, which are used as they are. Leave it out or, to have inputs "
                "made, name only the folder of the sharp images as data.root."
            )
            # `bicubic` asks for no damage, which is what such data gets.
            asked = DAMAGE_KEYS if self.degradation.is_random else DAMAGE_KEYS[1:]
            idle |= dict.fromkeys(asked, cause)
        if self.root is not None and self.demo_images == "stacks":
            idle["demo_images"] = "The data is not the demo's. Leave it out."
        if self._read_channels == 1:
            idle["shuffle_colours"] = "The images are grey. Leave it out."
        return idle

    @property
    def _read_channels(self) -> int:
        """Data that is all grey is degraded and scored as grey, whatever the model takes.

        A grey file among colour ones counts as three equal channels, as in the papers' figures for Set14.
        """
        return 1 if self._stored_channels == {1} and self.listing_rules > 2 else self.channels

    @property
    def reader(self) -> PairReader:
        return PairReader(self.scale, self._read_channels, self.normalise, self.neighbours)

    def load_packed(self, item: Pair, seed: int, train: bool) -> PairBatch | Packed[PairBatch]:
        random = np.random.default_rng(seed)
        is_degraded_here = self._degrades and not item.has_input
        if not train:
            images = (
                self._degraded(self.reader.high(item), random) if is_degraded_here else self.reader.pair(item)
            )
            return self._validation_sample(item, seed, *self._without_neighbours(map(to_tensor, images)))
        if not is_degraded_here:
            images = self.reader.cached_pair(item)
        elif self.degradation.is_batched and self.listing_rules > 3:  # older runs draw other noise
            return self._photo_to_damage(item, seed, random)
        else:
            images = self._degraded(self._surroundings(item, random), random, train=True)
        crop = self._draw_crop(images[0].shape, random)
        return PackedPair(
            item.name, seed, *self._without_neighbours(map(torch.from_numpy, crop.planes(images)))
        )

    def _without_neighbours(self, images: Iterable[Tensor]) -> list[Tensor]:
        """Drop the neighbouring planes of all but the input, which comes first."""
        low, *others = images
        return [low, *(each[: self.channels] for each in others)]

    def _validation_sample(self, item: Pair, seed: int, *images: Tensor) -> PairBatch:
        if not (self.has_levels or self.noisy):
            return pair_batch(item.name, seed, *images)
        batch = counted_batch(item, seed, self.normalise, *images)
        # All samples must have the same scores, so clean partners count only if every sample has one.
        lacks_truth = self.noisy and not (self._degrades or (item.has_input and self._all_have_partners))
        return batch._replace(high=None) if lacks_truth else batch

    @cached_property
    def _all_have_partners(self) -> bool:
        return all(each.has_input for split in ("val", "test") for each in self.items.get(split, ()))

    def _photo_to_damage(self, item: Pair, seed: int, random: np.random.Generator) -> PackedPhoto:
        photo = self._surroundings(item, random)
        damage = self.degradation.draw(photo.shape, random)
        crop = self._draw_crop((*damage.finish.resize.size, photo.shape[2]), random)
        plan = PhotoPlan(self.degradation.ranges, self.scale, self.sharpen, damage, crop)
        return PackedPhoto(item.name, seed, on_canvas(photo, self._context_side), plan)

    def _draw_crop(self, low_shape: tuple[int, ...], random: np.random.Generator) -> crops.Crop:
        corner = crops.draw_corner(low_shape, self.patch_size, random)
        orientation = int(random.integers(8)) if self.augment else 0
        colours = random.permutation(low_shape[2]).tolist() if self.shuffle_colours else range(low_shape[2])
        # Grey data gives each of a colour model's channels its only one.
        return crops.Crop(
            corner, self.patch_size, orientation, tuple(colours) * max(1, self.channels // len(colours))
        )

    @property
    def _context_side(self) -> int:
        return self.degradation.context(self.patch_size) * self.scale

    def _surroundings(self, item: Pair, random: np.random.Generator) -> Pixels:
        """Return a part of the photo that holds a training crop, as degrading all of it would be wasted."""
        high = self.reader.cached_high(item)
        side = self._context_side
        top, left = crops.draw_corner(high.shape, side, random)
        return high[top : top + side, left : left + side]

    def _degraded(self, high: Pixels, random: np.random.Generator, train: bool = False) -> list[Pixels]:
        if not self.sharpen:
            return [self.degradation.apply(high, random, train), high]
        target = sharpened(as_floats(high))
        return [self.degradation.apply(target, random, train), high, target]

    def predict_items(self, inputs: Sequence[Path], count: int | None) -> list[Pair]:
        return [Pair(name, name, (file,)) for name, file in named_inputs(inputs)]

    def load_input(self, item: Pair, seed: int) -> UpscaleBatch:
        return read_still(item.files[0], item.name, seed, self.scale, self.normalise, self.neighbours)

    def clip_of(self, item: Pair) -> Clip | None:
        if stack := probe_stack(file := item.files[0]):
            return Clip(range(len(stack)), [math.nan] * len(stack))
        if not is_video(file):
            return None
        video = probe_video(file)
        frames = self.predict_options.frames_of(file, video.frames)
        return Clip(frames, video.seconds[frames].tolist())

    def load_frame(self, item: Pair, seed: int, number: int) -> UpscaleBatch:
        if stack := probe_stack(item.files[0]):
            return read_plane(stack, item.name, seed, number, self.normalise, self.neighbours)
        return read_video_frame(item.files[0], item.name, seed, number, self.neighbours)

    def survey(self, item: Pair) -> Iterable[tuple[str, str]]:
        if item.plane is None:
            yield from image_facts(item.files[0], self.normalise)
        else:
            yield from planes.facts_of(item)
        if item.has_input or item.plane is not None:
            self.reader.pair(item)
        yield "low resolution", "from a file" if item.has_input or self.noisy else f"by {self.degradation}"

    def draw(self, sample: PairBatch) -> Tensor:
        enlarged = (
            sample.low[: self.channels].repeat_interleave(self.scale, 1).repeat_interleave(self.scale, 2)
        )
        return panels({"input": enlarged} | ({} if self.noisy else {"truth": sample.high}))
