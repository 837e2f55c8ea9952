"""The keypoints DataModule."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field
from torch import Tensor

from taskzoo.core.bounds import Fraction, bounded
from taskzoo.core.data import DataModule
from taskzoo.core.data.listing import Fact, Listing
from taskzoo.core.data.loaders import Clip
from taskzoo.core.data.seen import Content
from taskzoo.core.data.splitter import Place
from taskzoo.datamodules.keypoints import checking, finding, idle, media, remarks, sources, spacing
from taskzoo.datamodules.keypoints.animals.body import Body, measure_body
from taskzoo.datamodules.keypoints.animals.crops import AnimalCropper
from taskzoo.datamodules.keypoints.animals.grouping import each_animal
from taskzoo.datamodules.keypoints.augmentation import Augmentation, faces_any_way
from taskzoo.datamodules.keypoints.batch import KeypointBatch, KeypointInput
from taskzoo.datamodules.keypoints.demo import demo_data
from taskzoo.datamodules.keypoints.formats import label_files
from taskzoo.datamodules.keypoints.framing import Framer, stored_input
from taskzoo.datamodules.keypoints.geometry import Size
from taskzoo.datamodules.keypoints.labels import KeypointItem, Schema
from taskzoo.datamodules.keypoints.mirror import check_sides, mirrored_names
from taskzoo.datamodules.keypoints.notes import Notes
from taskzoo.datamodules.keypoints.phantoms import PhantomItem
from taskzoo.datamodules.keypoints.samples import Cropper, Labeller
from taskzoo.datamodules.keypoints.scenes import SceneReader
from taskzoo.datamodules.keypoints.settings import (
    AnimalCount,
    AnimalSize,
    build_settings,
    check_names,
    check_shared_keys,
    parse_colours,
    parse_crop,
)
from taskzoo.datamodules.keypoints.targets import TargetStyle
from taskzoo.datamodules.keypoints.video_frames import PackedFrames
from taskzoo.datamodules.keypoints.views import PackedViews
from taskzoo.datamodules.normalised import NormalisedData
from taskzoo.datamodules.videos import GroupBy
from taskzoo.errors import UserError, check_choice
from taskzoo.io.digests import FileHash

DEFAULT_CROPS = {"frame": (640, 640), "fit": (640, 640), "box": (256, 256)}


class KeypointData(NormalisedData[KeypointItem, KeypointBatch]):
    """Labelled frames, at their own scale or fitted to the crop, or labelled objects scaled to it.

    Args:
        keypoint_names, curve_names, framing, neighbour_offset, targets, losses, loss_keypoints, colours: They follow
            the task's keys of the same names. Set those.
        animals, animal_size, centre_keypoints, chambers: They follow the task's keys of the same names. Set those.
        format: The labels' format: `dlc`, `slp`, `yolo`, `cvat`, `labelme`, `label_studio`, `coco` or `unity`.
            `auto` recognises it.
        labels_file: The one file to read the labels from. In `predict`, a COCO file that lists the ids of the images
            that a detector's boxes lie in.
        spacing_file: The table of centimetres per pixel, if it is not `01_database_physical.csv` in the data's folder.
        pixel_spacing: The millimetres per pixel of every image, or [x, y]. It replaces a table's or a DICOM header's.
        exif_labels: Whether an image with an EXIF rotation was labelled as `stored` or `upright`. `auto` goes by
            the labels' format and stated size, and stops if they do not tell.
        crop_size: The side or [height, width] of the network's input, in multiples of 32 from 64 to 8,192. `auto` is
            640, or 256 for boxes. For several animals it follows from their size.
        train_size: Training sees at most this much of the crop, which saves memory. None is all of it.
        box_padding: The factor by which an object's box is grown before it is scaled to the crop.
        augment: Whether training samples are distorted at random.
        augmentation: The limits of those distortions.
        flip: Whether they are also mirrored. `auto` does so only if each name has a left or right partner, or lies
            on the midline.
        flip_pairs: All pairs of names that trade places in a mirror, as in `[[a,b],[c,d]]`. None takes them from the
            labels or the names.
        demo_count: How many frames the demo draws.
        group_by: What is held out whole: each `file`, numbered `sequence` or `folder`. `auto` is the video that the
            labels state, or else the folder, or within a single folder the sequence.
        allow_swapped_size: Accept labels that state an image's width and height the wrong way round.
        any_heading: Turn images all the way round in training, as for animals seen from above. `auto` does so if the
            labelled shapes lie at all angles, which those of a short clip may not.
        min_box_score: `predict` leaves out a detector's boxes below this score.
        image_is_box: With `task.framing=box`, take an image without a box as already cut to its object.
        tracks_file: Another tracker's boxes and ids for several animals, in which `predict` then finds the keypoints.
            It is a table, or a folder with a table named after each video.
        demo_images: What the demo draws: `long_axis` stills, or apical views of `beating` hearts.
        **shared: The folders, splits and loader settings of `DataModule`.
    """

    batch_type = KeypointBatch
    training_only = ("train_size", "augment", "augmentation", "any_heading", "flip")
    #: The drafts of `predict` have a photo's pixels, but other bytes.
    file_hash: FileHash = staticmethod(media.pixel_hash)
    locations = (*DataModule.locations, "pixel_spacing", "exif_labels", "group_by", "allow_swapped_size")
    fixed_on_resume = ("normalise", "group_by", "exif_labels", "image_is_box")
    carried = ("crop_size", "box_padding", "image_is_box")

    schema = Fact[Schema]()
    framing = Fact[str]()
    any_heading = Fact[bool | str]()
    body = Fact[Body | None]()

    @bounded("data")
    def __init__(
        self,
        *,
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
        pixel_spacing: float | Sequence[float] | None = None,
        exif_labels: Literal["auto", "stored", "upright"] = "auto",
        crop_size: int | Sequence[int] | str = "auto",
        train_size: int | Sequence[int] | None = None,
        box_padding: Annotated[float, Field(ge=1, le=100)] = 1.25,
        augment: bool = True,
        augmentation: Mapping[str, float] | None = None,
        flip: bool | Literal["auto"] = "auto",
        flip_pairs: Sequence[Sequence[str]] | None = None,
        demo_count: Annotated[int, Field(ge=2, le=100_000)] = 640,
        group_by: GroupBy = "auto",
        allow_swapped_size: bool = False,
        colours: Mapping[str, Sequence[float]] | None = None,
        any_heading: bool | Literal["auto"] = False,
        min_box_score: Fraction = 0.0,
        image_is_box: bool = False,
        animals: AnimalCount = None,
        animal_size: AnimalSize = None,
        centre_keypoints: Sequence[str] | None = None,
        tracks_file: str | Path | None = None,
        demo_images: Literal["long_axis", "beating"] = "long_axis",
        chambers: Mapping[str, Any] | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        check_shared_keys(framing, neighbour_offset, animals)
        check_choice("data.format", format, label_files.FORMATS)
        if pixel_spacing is not None:
            spacing.parse_spacing(pixel_spacing)
        self.keypoint_names = None if keypoint_names is None else [str(name) for name in keypoint_names]
        self.curve_names = curve_names
        self.loss_keypoints = loss_keypoints
        self.framing = "frame" if animals else framing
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
        self.any_heading = any_heading
        self.min_box_score = min_box_score
        self.image_is_box = image_is_box
        self.animals = animals
        self.animal_size = animal_size
        self.centre_keypoints = centre_keypoints
        self.tracks_file = None if tracks_file is None else Path(tracks_file).expanduser()
        self.body = None
        self.demo_count = demo_count
        self.demo_images = demo_images
        self.chambers = chambers
        self.group_by = group_by
        self.colours = parse_colours(colours)
        self._reader = SceneReader(neighbour_offset, exif_labels, allow_swapped_size)
        self.schema = Schema()
        self.notes = Notes()
        self._folders = finding.LabelledFolders()
        self._checker = checking.Checker()

    # Finding and checking.

    @property
    def is_lenient(self) -> bool:
        """Whether a resumed run began under rules that accepted more labels, which must not stop it now."""
        return self.listing_rules < 3

    def discover(self, root: Path) -> dict[str, list[KeypointItem]]:
        return self._folders.read(self, root)

    def split_record(self) -> dict[str, Any]:
        roots = (self.root, self.val_root, self.test_root)
        return super().split_record() | spacing.record_of_spacing(self.pixel_spacing, roots)

    def demo_items(self) -> dict[str, list[KeypointItem]]:
        self.framing = "frame" if self.framing == "auto" else self.framing
        kind = "animals" if self.animals else self.demo_images
        self.schema, items = demo_data(kind, self.demo_count, min(self.crop))
        return {"train": items}

    def find(self) -> dict[str, list[KeypointItem]]:
        if self.labels_file is not None and not (self.root or self.val_root or self.test_root):
            raise UserError("data.labels_file needs data.root, the folder that holds its images.")
        try:
            found = super().find()
            items = [item for each in found.values() for item in each]
            self._folders.note_unused(self, items)
        finally:
            self._folders = finding.LabelledFolders()
            self.notes.say()
        remarks.refuse_shares(items)
        if self.keypoint_names is not None and self.schema.names:
            check_names(self.keypoint_names, self.schema.names)
        if self.animals and items:
            animals = [each for item in found.get("train") or items for each in item.animals]
            self.body = measure_body(animals, self.labeller.names, self.animal_size, self.centre_keypoints)
        return found

    def check(self, item: KeypointItem) -> None:
        self._checker.check(self, item)

    def settle_problems(self) -> None:
        self.notes.say()
        super().settle_problems()

    # Splitting.

    def follows_folder_names(self, found: dict[str, list[KeypointItem]]) -> bool:
        """Labels that name their own split may take images from any folder, as COCO's trainval does."""
        return "val" not in found and self.labels_file is None

    def contents(self, item: KeypointItem) -> Sequence[Content]:
        if item.files and item.frame is not None:
            return [media.frame_content(item.files[0], item.frame, item.dataset)]
        return [(item.name, item.side)] if isinstance(item, PhantomItem) else super().contents(item)

    def places(self, items: Sequence[KeypointItem], held_out: Sequence[str]) -> list[Place]:
        root = self.root or self.val_root or self.test_root
        if root is None or not items[0].files:
            return super().places(items, held_out)
        reach = None if self.is_lenient and held_out else max(1, self.neighbour_offset)
        return sources.Groupings(items, root, self.neighbour_offset > 0).places(
            self.group_by, held_out, reach
        )

    def review_split(self, listing: Listing[KeypointItem]) -> None:
        train, val = listing.items["train"], listing.items["val"]
        if self.root is not None and (self.is_lenient or not listing.held_out):
            groupings = sources.Groupings([*train, *val], self.root, self.neighbour_offset > 0)
            sources.warn_of_overlap(groupings, self.group_by, len(train), self.val_root is None)

    def prepare_training(self, held_out: Sequence[str] = ()) -> None:
        super().prepare_training(held_out)
        _ = self.mirror  # so that a mistake in the pairs is reported now, and not by a loader's worker
        train = each_animal(self.items["train"])
        if self.any_heading == "auto" and self.augment:
            self.any_heading = faces_any_way(train, self.labeller.names)
        self._checker.review_training(self, train)

    def idle_arguments(self) -> dict[str, str]:
        return idle.idle_arguments(self)

    def describe(self) -> dict[str, Any]:
        names = list(self.labeller.names)
        curves = self.schema.curves.intersection(names) if self.curve_names is None else self.labeller.curves
        colours = {name: colour for name, colour in self.schema.colours.items() if name in names}
        return {
            "keypoint_names": names,
            "curve_names": [*(name for name in names if name in curves), *sorted(curves.difference(names))],
            "colours": colours | self.colours,
            "framing": self.framing,
            "data_skeleton": [bone for bone in self.schema.skeleton if set(bone) <= set(names)],
            "data_flip_pairs": self.mirror
            and [[one, other] for one, other in self.mirror.items() if one < other],
            "data_individuals": self.schema.individuals,
            "keypoint_count": len(names),
            "in_channels": 9 if self.neighbour_offset else 3,
        } | (self.body.described(names) if self.body else {})

    def predict_items(self, inputs: Sequence[Path], count: int | None) -> list[KeypointItem]:
        self.framing = "frame" if self.framing == "auto" else self.framing
        return finding.items_to_predict(self, inputs)

    # Reading.

    @property
    def reader(self) -> SceneReader:
        return replace(self._reader, normalise=self.normalise)

    @cached_property
    def labeller(self) -> Labeller:
        names = self.keypoint_names or self.schema.names
        if not names:
            raise UserError(f"data.root: the labels in {self.root} name no keypoint.")
        trained = names if self.loss_keypoints is None else [str(name) for name in self.loss_keypoints]
        curves = self.schema.curves if self.curve_names is None else self.curve_names
        return Labeller(names, frozenset(map(str, curves)), trained, self.style, self.weighted)

    @cached_property
    def mirror(self) -> dict[str, str] | None:
        flip = self.flip if self.augment else False
        stated = self.schema.flip_pairs if self.labeller.names == self.schema.names else None
        pairs = stated if self.flip_pairs is None else self.flip_pairs
        if pairs is not None and flip is not False and not self.is_lenient:
            source = "The labels' flip_idx" if self.flip_pairs is None else "data.flip_pairs"
            check_sides(self.labeller.names, pairs, source)
        return mirrored_names(self.labeller.names, flip, pairs, self.listing_rules)

    @property
    def crop(self) -> Size:
        return self.crop_size or (self.body.crop if self.body else DEFAULT_CROPS[self.framing])

    @property
    def training_size(self) -> Size:
        crop = self.crop
        most = self.train_size or self.crop
        return min(crop[0], most[0]), min(crop[1], most[1])

    @property
    def framer(self) -> Framer:
        return Framer(self.framing, self.crop, self.training_size, self.box_padding)

    def load_packed(self, item: KeypointItem, seed: int, train: bool) -> PackedViews:
        augmentation, mirror = (self.augmentation, self.mirror) if train and self.augment else (None, None)
        cropper = Cropper(self.framer, self.labeller, train, augmentation, mirror, self.any_heading is True)
        sample = AnimalCropper(cropper, self.body).sample if self.body else cropper.sample
        return sample(item, seed, *self.reader.read(item, keep=train))

    def load_input(self, item: KeypointItem, seed: int) -> KeypointInput:
        make = stored_input if self.animals else self.framer.whole_input
        return make(item, seed, *self.reader.read(item))

    def clip_of(self, item: KeypointItem) -> Clip | None:
        if not (item.origin and item.origin.frames):
            return None
        frames = range(*item.origin.frames, self.predict_options.frame_step)
        return Clip(frames, media.times(item.files[0])[frames].tolist())

    def load_frame(self, item: KeypointItem, seed: int, number: int) -> KeypointInput | PackedFrames:
        make = partial(stored_input, number=number) if self.animals else self.framer.video_input
        return make(item, seed, *self.reader.read_frame(item, number))

    # The check command.

    def survey(self, item: KeypointItem) -> Iterable[tuple[str, str]]:
        return checking.survey(self, item)

    def draw(self, sample: KeypointBatch) -> Tensor:
        return checking.draw(self, sample)
