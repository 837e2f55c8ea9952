"""The keypoints DataModule."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from taskzoo.core.data import DataModule
from taskzoo.datamodules.keypoints import drawing, geometry, samples
from taskzoo.datamodules.keypoints.batch import KeypointBatch, KeypointInput
from taskzoo.datamodules.keypoints.frames import neighbour
from taskzoo.datamodules.keypoints.geometry import Augmentation, Distortion, Size
from taskzoo.datamodules.keypoints.inputs import list_inputs
from taskzoo.datamodules.keypoints.label_files import read_folder
from taskzoo.datamodules.keypoints.labels import Array, KeypointItem, Schema
from taskzoo.datamodules.keypoints.mirror import mirrored_names
from taskzoo.datamodules.keypoints.phantoms import PHANTOM_SCHEMA, PhantomItem, phantom_items
from taskzoo.datamodules.keypoints.samples import Labeller, Scene
from taskzoo.datamodules.keypoints.settings import FRAMINGS, build_settings, check_names, parse_crop
from taskzoo.datamodules.keypoints.spacing import SpacingTable, find_tables
from taskzoo.datamodules.keypoints.targets import TargetStyle
from taskzoo.errors import DataError, UserError, check_at_least, check_choice
from taskzoo.io.images import image_facts, probe_image, read_image

log = logging.getLogger(__name__)

DEFAULT_CROPS = {"frame": (640, 640), "fit": (640, 640), "box": (256, 256)}
LARGEST_PHANTOM = 192


class KeypointData(DataModule[KeypointItem, KeypointBatch]):
    """Unity frames at their own scale, or COCO objects scaled to the crop.

    The arguments up to `loss_keypoints` must be the task's.

    Args:
        keypoint_names: the keypoints in the order of the network's channels. None takes the labels' own.
        curve_names: those of them that are curves. None takes them from the labels.
        framing: `frame` keeps the pixels' size, `fit` scales the whole image to the crop, and `box` scales each
            object's box to it. `auto` is `box` for COCO labels and otherwise `frame`.
        neighbour_offset: if above 0, the frames this far before and after are added, for 9 channels.
        targets: the widths and weights of the heatmaps, by the field names of `TargetStyle`.
        losses: the task's loss weights. Weight maps are drawn only if `sum` is among them.
        loss_keypoints: the keypoints to draw targets for. None means all.
        format: `unity` or `coco`. `auto` recognises it from each file.
        labels_file: the labels of the images in `root`, where they are not in a usual place.
        spacing_file: the table of centimetres per pixel, where it is not in a usual place.
        pixel_spacing: the millimetres per pixel of every image, in place of a table.
        exif_labels: whether an image with an EXIF rotation was labelled as `stored` or `upright`. `auto` goes by
            the labels' format and stated size, and refuses the image if they do not tell.
        crop_size: a side or [height, width] of the network's input, in multiples of 32. `auto` is 640, or 256 for
            boxes.
        train_size: training sees at most this much of the crop. None means all of it.
        box_padding: the factor by which an object's box is grown before it is scaled.
        augment: distort training samples at random.
        augmentation: the limits of those distortions, by the field names of `Augmentation`.
        flip: also mirror them. `auto` does so only if the keypoints have left and right pairs.
        flip_pairs: the pairs of names that trade places in a mirror. None finds them from the names.
        demo_count: how many phantoms the demo draws.
        **shared: the folders, splits and loader settings of `DataModule`.
    """

    batch_type = KeypointBatch
    locations = (*DataModule.locations, "pixel_spacing", "exif_labels")

    def __init__(
        self,
        keypoint_names: Sequence[str] | None = None,
        curve_names: Sequence[str] | None = None,
        framing: str = "auto",
        neighbour_offset: int = 0,
        targets: Mapping[str, float] | None = None,
        losses: Mapping[str, float | None] | None = None,
        loss_keypoints: Sequence[str] | None = None,
        format: str = "auto",
        labels_file: str | Path | None = None,
        spacing_file: str | Path | None = None,
        pixel_spacing: float | None = None,
        exif_labels: str = "auto",
        crop_size: int | Sequence[int] | str = "auto",
        train_size: int | Sequence[int] | None = None,
        box_padding: float = 1.25,
        augment: bool = True,
        augmentation: Mapping[str, float] | None = None,
        flip: bool | str = "auto",
        flip_pairs: Sequence[Sequence[str]] | None = None,
        demo_count: int = 640,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        check_choice("task.framing", framing, FRAMINGS)
        check_choice("data.format", format, ("auto", "unity", "coco"))
        check_choice("data.exif_labels", exif_labels, ("auto", "stored", "upright"))
        check_choice("data.flip", flip, ("auto", True, False))
        check_at_least("task.neighbour_offset", neighbour_offset, 0)
        check_at_least("data.box_padding", box_padding)
        check_at_least("data.demo_count", demo_count, 2)
        if pixel_spacing is not None and not (isinstance(pixel_spacing, int | float) and pixel_spacing > 0):
            raise UserError(f"data.pixel_spacing={pixel_spacing} must be a positive number of mm per pixel.")
        self.keypoint_names = None if keypoint_names is None else [str(name) for name in keypoint_names]
        self.curve_names = curve_names
        self.loss_keypoints = loss_keypoints
        self.framing = framing
        self.neighbour_offset = neighbour_offset
        self.style = build_settings(TargetStyle, "task.targets", targets)
        self.weighted = (losses or {}).get("sum") is not None
        self.format = format
        self.pixel_spacing = pixel_spacing
        self.exif_labels = exif_labels
        self.labels_file = None if labels_file is None else Path(labels_file).expanduser()
        self.spacing_file = None if spacing_file is None else Path(spacing_file).expanduser()
        self.crop_size = None if crop_size == "auto" else parse_crop("data.crop_size", crop_size)
        self.train_size = None if train_size is None else parse_crop("data.train_size", train_size)
        self.box_padding = box_padding
        self.augment = augment
        self.flip = flip
        self.flip_pairs = flip_pairs
        self.augmentation = build_settings(Augmentation, "data.augmentation", augmentation)
        self.demo_count = demo_count
        self.schema = Schema()
        self._cut_counts: dict[tuple[str, tuple[Path, ...]], int] = {}

    # Finding and checking.

    def discover(self, root: Path) -> dict[str, list[KeypointItem]]:
        labels_file = self.labels_file if root == (self.root or root) else None
        found = read_folder(
            root, labels_file, self.format, self.schema, self.report, self.neighbour_offset > 0
        )
        if self.framing == "auto":
            self.framing = (
                "box" if any(item.annotation for items in found.values() for item in items) else "frame"
            )
        table = SpacingTable([self.spacing_file] if self.spacing_file else find_tables(root))
        return {
            split: self._with_spacing(self._one_per_image(items), table) for split, items in found.items()
        }

    def _one_per_image(self, items: list[KeypointItem]) -> list[KeypointItem]:
        """Report images with several objects unless boxes are used, as nothing else says which one is meant."""
        counts = Counter(item.files for item in items if item.annotation and self.framing != "box")
        if not counts:
            return items
        for files, count in counts.items():
            if count > 1:
                cause = f"task.framing={self.framing} takes one object per image, and it has {count}"
                self.report(DataError(f"{files[0]}: {cause}. Use task.framing=box."))
        return [item for item in items if counts[item.files] < 2]

    def _with_spacing(self, items: list[KeypointItem], table: SpacingTable) -> list[KeypointItem]:
        fixed = None if self.pixel_spacing is None else (float(self.pixel_spacing), float(self.pixel_spacing))
        spacings = (fixed or table.get(item.files[0]) for item in items)
        return [
            replace(item, spacing=each) if each else item for item, each in zip(items, spacings, strict=True)
        ]

    def demo_items(self) -> dict[str, list[KeypointItem]]:
        self.schema = PHANTOM_SCHEMA
        self.framing = "frame" if self.framing == "auto" else self.framing
        return {"train": list(phantom_items(self.demo_count, min(*self.crop, LARGEST_PHANTOM)))}

    def find(self) -> dict[str, list[KeypointItem]]:
        if self.labels_file is not None and not (self.root or self.val_root or self.test_root):
            raise UserError("data.labels_file needs data.root, the folder that holds its images.")
        found = super().find()
        if self.keypoint_names is not None and self.schema.names:
            check_names(self.keypoint_names, self.schema.names)
        if self.schema.names:
            # Computing these checks the names, so a mistake is reported now and not by a loader's worker.
            _ = self.labeller
            _ = self.mirror
        return found

    def check(self, item: KeypointItem) -> None:
        if isinstance(item, PhantomItem):
            return
        info = probe_image(item.files[0])
        scene = samples.upright_scene(item, (info.height, info.width), info.orientation, self.exif_labels)
        samples.check_positions(item, scene)
        for file in filter(None, self._neighbours(item)):
            other = probe_image(file)
            self._check_neighbour(item, file, (other.height, other.width), scene.size)
        if cut := self._count_cut(scene):
            self._cut_counts[item.name, item.files] = cut

    def _neighbours(self, item: KeypointItem) -> list[Path | None]:
        offsets = (-self.neighbour_offset, self.neighbour_offset) if self.neighbour_offset else ()
        return [neighbour(item.files[0], offset) if item.files else None for offset in offsets]

    @staticmethod
    def _check_neighbour(item: KeypointItem, file: Path, size: Sequence[int], expected: Size) -> None:
        if tuple(size) != expected:
            raise DataError(
                f"{file} is not the size of its neighbour {item.files[0].name}. Replace or remove it."
            )

    def prepare_training(self, held_out: Sequence[str] = ()) -> None:
        super().prepare_training(held_out)
        train = self.items["train"]
        val = self.items["val"]
        cut = [count for item in train if (count := self._cut_counts.get((item.name, item.files)))]
        if cut:
            remedy = "data.box_padding" if self.framing == "box" else "data.crop_size and data.train_size"
            log.warning(
                "The centred training crop cuts off %d label(s) in %d of %d samples. Raise %s to keep them.",
                *(sum(cut), len(cut), len(train), remedy),
            )
        if self.val_root is None and (both := {i.source for i in train} & {i.source for i in val}):
            log.warning(
                "%d video(s) or image(s) are in training and validation, first %s.", len(both), min(both)
            )
        if self.neighbour_offset and not any(any(self._neighbours(item)) for item in train):
            log.warning(
                "task.neighbour_offset=%d: no frame has a neighbour that far off.", self.neighbour_offset
            )

    def describe(self) -> dict[str, Any]:
        names = list(self.labeller.names)
        return {
            "keypoint_names": names,
            "curve_names": [name for name in names if name in self.labeller.curves],
            "colours": {name: self.schema.colours[name] for name in names if name in self.schema.colours},
            "framing": self.framing,
            "keypoint_count": len(names),
            "in_channels": 9 if self.neighbour_offset else 3,
        }

    def predict_items(self, inputs: Sequence[Path], count: int | None) -> list[KeypointItem]:
        self.framing = "frame" if self.framing == "auto" else self.framing
        items = list_inputs(inputs, self.framing, self.root, self.report)
        folders = dict.fromkeys(path if path.is_dir() else path.parent for path in inputs)
        tables = dict.fromkeys(table for folder in folders for table in find_tables(folder))
        return self._with_spacing(items, SpacingTable([self.spacing_file] if self.spacing_file else tables))

    # Reading.

    @cached_property
    def labeller(self) -> Labeller:
        names = self.keypoint_names or self.schema.names
        if not names:
            raise UserError(f"data.root: the labels in {self.root} name no keypoint.")
        trained = names if self.loss_keypoints is None else [str(name) for name in self.loss_keypoints]
        curves = self.schema.curves if self.curve_names is None else self.curve_names
        return Labeller(names, frozenset(curves), trained, self.style, self.weighted)

    @cached_property
    def mirror(self) -> dict[str, str] | None:
        return mirrored_names(self.labeller.names, self.flip, self.flip_pairs)

    @property
    def crop(self) -> Size:
        return self.crop_size or DEFAULT_CROPS[self.framing]

    @property
    def training_size(self) -> Size:
        crop = self.crop
        most = self.train_size or self.crop
        return min(crop[0], most[0]), min(crop[1], most[1])

    def _count_cut(self, scene: Scene) -> int:
        return samples.count_cut_when_centred(
            scene.labels, self._place(scene, self.crop), self.crop, self.training_size
        )

    def _place(self, scene: Scene, crop: Size, rng: np.random.Generator | None = None) -> Array:
        if self.framing == "frame":
            return geometry.place_frame(scene.size, crop, rng)
        if self.framing == "fit":
            return geometry.place_box(scene._replace(annotation=None).region, crop, 1)
        return geometry.place_box(scene.region, crop, self.box_padding)

    def _whole_view(self, scene: Scene) -> tuple[Array, Size]:
        size = geometry.padded_size(scene.size, self.crop) if self.framing == "frame" else self.crop
        return self._place(scene, size), size

    def _training_view(
        self, scene: Scene, distortion: Distortion, rng: np.random.Generator | None = None
    ) -> tuple[Array, Size]:
        crop = self.crop
        size = self.training_size
        return geometry.distort(crop, size, distortion) @ self._place(scene, crop, rng), size

    def _read(self, item: KeypointItem) -> tuple[list[NDArray[Any] | None], Scene]:
        """Return the frames in time order, and the middle one's labels."""
        if isinstance(item, PhantomItem):
            pixels = item.pixels()
            orientation = 1
        else:
            picture = read_image(item.files[0])
            pixels = picture.pixels
            orientation = picture.orientation
        scene = samples.upright_scene(item, (pixels.shape[0], pixels.shape[1]), orientation, self.exif_labels)
        frames: list[NDArray[Any] | None] = []
        for file in self._neighbours(item):
            other = None if file is None else read_image(file).pixels
            if file is not None and other is not None:
                self._check_neighbour(item, file, other.shape[:2], scene.size)
            frames.append(other)
        return [*frames[:1], pixels, *frames[1:]], scene

    def load(self, item: KeypointItem, seed: int, train: bool) -> KeypointBatch:
        frames, scene = self._read(item)
        gamma = 1.0
        if train and self.augment:
            rng = np.random.default_rng(seed)
            distortion, gamma = self.augmentation.draw(rng, flip=self.mirror is not None)
            matrix, size = self._training_view(scene, distortion, rng)
            if distortion.mirrored and self.mirror is not None:
                scene = samples.renamed(scene, self.mirror)
            if (
                sum(frame is not None for frame in frames) > 1
                and rng.random() < self.augmentation.blank_middle
            ):
                frames[1] = None
        else:
            matrix, size = self._training_view(scene, Distortion()) if train else self._whole_view(scene)
        image = samples.network_input(frames, matrix, size, gamma)
        return self.labeller.sample(item, seed, image, scene, matrix, train)

    def load_input(self, item: KeypointItem, seed: int) -> KeypointInput:
        frames, scene = self._read(item)
        matrix, size = self._whole_view(scene)
        image = samples.network_input(frames, matrix, size)
        fields: list[Any] = [item.name, seed, image, *samples.view_fields(scene, matrix), item.files[0]]
        return KeypointInput(*fields)

    # The check command.

    def survey(self, item: KeypointItem) -> Iterable[tuple[str, str]]:
        _, scene = self._read(item)
        yield from image_facts(item.files[0]) if item.files else ()
        yield "pixel spacing", "known" if item.spacing else "unknown"
        cut = self._count_cut(scene)
        yield "labels cut off by the centred crop", str(cut)
        if self.neighbour_offset:
            yield "neighbouring frames", str(sum(map(bool, self._neighbours(item))))
        for name in self.labeller.names:
            label = scene.labels.get(name)
            yield f"keypoint {name}", "unlabelled" if label is None else "labelled" if label else "off"

    def draw(self, sample: KeypointBatch) -> Tensor:
        """Tint the image with the targets that the loss will see."""
        colours = drawing.palette(self.labeller.names, self.schema.colours)
        tints = [colours[name] for name in self.labeller.trained]
        return drawing.tinted(drawing.middle_frame(sample.image), sample.targets_half / 255, tints)
