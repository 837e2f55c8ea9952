"""The flow DataModule."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field
from torch import Tensor

from taskzoo.core.bounds import MAX_STEPS, Fraction, bounded
from taskzoo.core.data.listing import Fact
from taskzoo.core.data.loaders import Clip
from taskzoo.core.data.seen import Content
from taskzoo.core.data.splitter import Place, choose_held_out
from taskzoo.datamodules.flow import demo, particles, photos
from taskzoo.datamodules.flow.augment import ZOOM, Augmentation, Size
from taskzoo.datamodules.flow.batch import DRAWN, UNSUPERVISED, FlowBatch, FlowInput, FlowItem
from taskzoo.datamodules.flow.finder import SampleFinder
from taskzoo.datamodules.flow.frame_pairs import CHAIRS_SPLIT_FILE, Format, SintelPass, renderings_of
from taskzoo.datamodules.flow.idle import FOR_PIV, idle_for
from taskzoo.datamodules.flow.mix import parse_mix, parse_zoom
from taskzoo.datamodules.flow.netcdf.series import Window, WindReader
from taskzoo.datamodules.flow.packed import PackedCrop, PackedFrames
from taskzoo.datamodules.flow.pictures import draw_sample
from taskzoo.datamodules.flow.samples import SampleReader, facts_of
from taskzoo.datamodules.flow.setups import Setup, with_masks
from taskzoo.datamodules.flow.time_split import SERIES_FORMATS, places_by_time, places_in_turn
from taskzoo.datamodules.flow.winds import CONVERSIONS
from taskzoo.datamodules.folder_data import FolderData
from taskzoo.errors import UserError, check_choice, check_within, parse_size
from taskzoo.io.files import is_folder
from taskzoo.io.images import Pixels
from taskzoo.io.images.levels import FLOAT_TOLERANCE
from taskzoo.io.kinds import some
from taskzoo.io.video import probe_video
from taskzoo.measures.vectors import Scale

log = logging.getLogger(__name__)

MAX_CROP = 8192
#: The crops for `crop_size=auto`. Those of the benchmarks come from RAFT's and SEA-RAFT's training stages.
USUAL_CROPS = {
    "g5nr": (512, 512),
    "sintel": (368, 768),
    "kitti": (288, 960),
    "things": (400, 720),
    "hd1k": (368, 768),
    "spring": (540, 960),
}
OTHER_CROP = (368, 496)
#: Floats within a narrower range are a physical field, or a picture in which a network sees next to nothing.
LEAST_CONTRAST = 0.1

#: In mm or s.
Step = Annotated[float, Field(ge=1e-12, le=10**9)]


class FlowData(FolderData[FlowItem, FlowBatch]):
    """Frame pairs: photos in a benchmark's layout, NetCDF fields with their winds, or frames and videos alone.

    Args:
        format: A benchmark's layout, `g5nr` for any NetCDF series, or `frames` for images and videos without true
            flow. `auto` recognises it from the files.
        channels, wind_conversion, loss: The task's.
        crop_size: The side or [height, width] of the training crops; smaller frames are padded. `auto` takes the
            layout's usual size, or the frames' own where that is smaller.
        augment: Whether crops are flipped, and those of photos also zoomed and recoloured.
        sintel_pass: Which renderings of Sintel and FlyingThings3D to use.
        variable: The NetCDF field to track, by its name or CF standard name.
        input_frames: How many consecutive NetCDF frames are equalised together. Training draws one pair of them.
        scale_input: A factor by which the NetCDF grid is resampled. Winds are written on the file's own grid.
        level: The vertical level of a NetCDF field that has several, or a list of them, in the file's own units.
        wind_variables: The names of the eastward and the northward wind, as in `[ua,va]`. None finds `U` and `V` in
            any letter case, or CF's standard names.
        pairing: `consecutive` pairs each frame with the next, and `ab` takes frames two by two, as in PIV. Either
            pairs frames that are named as the two exposures of a double frame.
        pixel_spacing: For `predict`, the millimetres per pixel, or [x, y]. Without it, lengths are in pixels.
        frame_interval: For `predict`, the seconds between frames or pulses. Without it, velocities are per frame.
        mask: For `predict`, an image that is white, or painted on a transparent layer, where there is no flow. For a
            body that moves, a folder with a mask named like each first frame.
        mix: Folders under `data.root`, each with how often its pairs come up in an epoch. In place of that number, a
            dict may give the `weight`, and the set's own `folder`, `format`, `sintel_pass` and `zoom`.
        val_gap: How many samples separate training from validation in a single series. None is a fiftieth of them.
        zoom: The least and the most power of two by which photos are zoomed.
        eraser: The chance that rectangles of a crop's second frame are painted over, as RAFT's recipe does.
        flip: Whether augmenting includes flips. `auto` flips photos, but not winds.
        demo_images: What is drawn without `data.root`: moving `photos`, or the `particles` of PIV.
        **shared: The folders, splits and loader settings of `FolderData`.
    """

    batch_type = FlowBatch
    training_only = ("augment", "zoom", "eraser", "flip")
    # A scale holds for one recording, so weights never bring theirs.
    locations = (*FolderData.locations, "sintel_pass", "mix", *FOR_PIV)
    sources = ("mix",)
    fixed_on_resume = (
        *FolderData.fixed_on_resume,
        *("format", "sintel_pass", "pairing", "mix", "val_gap", "demo_images"),
        *("variable", "wind_variables", "level", "input_frames", "scale_input"),
    )
    carried = ("variable", "input_frames", "scale_input", "zoom", "demo_images")
    names_tell_videos = False  # a source such as `scene_2` is a whole scene here

    channels = Fact[int | None]()
    crop = Fact[Size | None]()

    @bounded("data")
    def __init__(
        self,
        *,
        format: Format = "auto",
        channels: int | None = None,
        crop_size: int | Sequence[int] | str = "auto",
        augment: bool = True,
        sintel_pass: SintelPass = "both",
        variable: str = "QV",
        input_frames: Annotated[int, Field(ge=2, le=256)] = 2,
        scale_input: Annotated[float, Field(ge=0.001, le=16)] | None = None,
        wind_conversion: str = "spherical",
        loss: str = "l1",
        level: float | Annotated[Sequence[float], Field(min_length=1)] | None = None,
        wind_variables: Sequence[str] | None = None,
        pairing: Literal["consecutive", "ab"] = "consecutive",
        pixel_spacing: Step | Annotated[Sequence[Step], Field(min_length=2, max_length=2)] | None = None,
        frame_interval: Step | None = None,
        mask: str | Path | None = None,
        mix: Mapping[str, int | Mapping[str, Any] | None] | None = None,
        val_gap: Annotated[int, Field(ge=0, le=MAX_STEPS)] | None = None,
        zoom: Sequence[float] = ZOOM,
        eraser: Fraction = 0.0,
        flip: bool | Literal["auto"] = True,
        demo_images: Literal["photos", "particles"] = "photos",
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        check_choice("task.channels", channels, (None, 1, 3))
        check_choice("task.wind_conversion", wind_conversion, CONVERSIONS)
        if wind_variables is not None and len(wind_variables) != 2:
            raise UserError(
                f"data.wind_variables={wind_variables} must be two names, eastward first, as in [u,v]."
            )
        self.format: str = format
        self.channels = channels
        self.crop = None if crop_size == "auto" else parse_size("data.crop_size", crop_size)
        check_within("data.crop_size", max(self.crop or [1]), 1, MAX_CROP)
        self.sintel_pass = sintel_pass
        self.scale = Scale(pixel_spacing, frame_interval)
        self.mask = None if mask is None else Path(mask).expanduser()
        self.input_frames = input_frames
        self.pairing = pairing
        self.mix = parse_mix(mix or {})
        self.val_gap = val_gap
        self.demo_images = demo_images
        self.augmentation = Augmentation(augment, parse_zoom("data.zoom", zoom), eraser, flip)
        wind_names = tuple(wind_variables) if wind_variables else None
        levels = tuple(dict.fromkeys(level)) if isinstance(level, Sequence) else level
        self._winds = WindReader(
            variable, scale_input, wind_conversion, levels, wind_names, loss != UNSUPERVISED
        )
        self._sizes: dict[Path, Size] = {}  # of each checked pair's first frame

    @property
    def winds(self) -> WindReader:
        return replace(self._winds, strict=self.listing_rules > 3)

    # Finding.

    def find(self) -> dict[str, list[FlowItem]]:
        if self.mix and self.root is None:
            raise UserError("data.mix names folders under data.root, which is not given. Add data.root=DIR.")
        if self.format == "frames" and self.winds.needs_truth:
            raise UserError("data.format=frames has no true flow. Add task.loss=unsupervised.")
        return super().find()

    def discover(self, root: Path) -> dict[str, list[FlowItem]]:
        if not self.mix or root != self.root:
            return self._finder().samples(root)
        found: dict[str, list[FlowItem]] = defaultdict(list)
        for name, part in self.mix.items():
            folder = root / Path(part.folder).expanduser()
            if not is_folder(folder):
                raise UserError(
                    f"data.mix.{name}: {folder} is not a folder. Name it as data.mix.{name}.folder."
                )
            splits = self._finder(part.format, part.sintel_pass).samples(folder)
            if not splits.get("train"):
                self.settle_problems()
                raise UserError(f"data.mix.{name}: {folder} holds no training data. Leave it out with null.")
            for split, items in splits.items():
                found[split] += [
                    replace(each, name=f"{name}/{each.name}", source=f"{name}/{each.source}")
                    for each in items
                ]
        return dict(found)

    def listed_from(self) -> list[Path]:
        if self.root is None:
            return []
        folders = [self.root, *(self.root / Path(part.folder).expanduser() for part in self.mix.values())]
        return [*super().listed_from(), *(folder.parent / CHAIRS_SPLIT_FILE for folder in folders)]

    def _finder(self, format: str | None = None, sintel_pass: str | None = None) -> SampleFinder:
        choices = (format or self.format, sintel_pass or self.sintel_pass, self.pairing, self.input_frames)
        rules = (self.image_suffixes, self.listing_rules, self.predict_options)
        return SampleFinder(*choices, self.winds, *rules, self.report, self.on_error, lambda: self.problems)

    def demo_items(self) -> dict[str, list[FlowItem]]:
        return particles.particle_items() if self.demo_images == "particles" else demo.demo_items()

    def predict_items(self, inputs: Sequence[Path], count: int | None) -> list[FlowItem]:
        return self._finder().inputs(inputs, self.mask, is_piv=self.scale.is_stated)

    def prepare_predicting(self, inputs: Sequence[Path], count: int | None = None) -> None:
        super().prepare_predicting(inputs, count)
        if self.mask:
            self.items = {"predict": with_masks(self.items["predict"], self.mask, self._sizes)}

    def setups(self) -> dict[str, Setup]:
        """Return the scale and mask of each pair of images to predict on, by its name."""
        setups = {}
        for item in self.items.get("predict", []):
            if not isinstance(item, Window):
                apart = self.predict_options.frame_step if isinstance(item, photos.VideoPair) else 1
                setups[item.name] = Setup(
                    self.scale._replace(frames_apart=apart), self.mask and item.files[-1]
                )
        return setups

    def check_arrays(self, arrays: Sequence[Pixels]) -> None:
        """`taskzoo.predict` takes arrays for pictures, but NetCDF fields are equalised to become pictures."""
        if not arrays or any(array.dtype.kind != "f" for array in arrays):
            return
        least = min(float(array.min()) for array in arrays)
        most = max(float(array.max()) for array in arrays)
        if 0 < most - least < LEAST_CONTRAST or least < -FLOAT_TOLERANCE or not most <= 1 + FLOAT_TOLERANCE:
            raise UserError(
                f"The arrays run from {least:g} to {most:g}, but frames are pictures in 0..1, so their flow would "
                "be wrong. For a field such as humidity, give its NetCDF file, or equalise it as the command "
                "does: taskzoo.predict(task, *taskzoo.datamodules.flow.equalise([first, second]))."
            )

    def check(self, item: FlowItem) -> None:
        # A window was checked when it was listed, and a drawn pair has no files of its own.
        if not (isinstance(item, Window) or item.format in DRAWN):
            self._sizes[item.files[0]] = photos.probe_size(item, self.probe)

    # Splitting.

    def may_be_frame(self, item: FlowItem) -> bool:
        return item.format in ("chairs", "kitti", "middlebury")  # the others' sources are whole sequences

    def contents(self, item: FlowItem) -> Sequence[Content]:
        """A pair is known by its frames, in each rendering that the data has of them."""
        if isinstance(item, Window):
            return [(frame.file, frame.step) for frame in item.frames]
        if item.format in DRAWN:  # from a photo, or from nothing
            return [(file,) for file in item.files[:1]]
        if isinstance(item, photos.VideoPair):
            return [(item.files[0], item.number + offset) for offset in (0, 1)]
        return [(file,) for frame in item.files[:2] for file in renderings_of(frame, item.format)]

    def places(self, items: Sequence[FlowItem], held_out: Sequence[str]) -> list[Place]:
        places = super().places(items, held_out)
        series = [item for item in items if item.format in SERIES_FORMATS]
        overlap = 0 if self.pairing == "ab" else self.input_frames - 1
        if self.listing_rules < 3:  # these rules split only a single series by time
            is_one = len(series) == len(items) and len({item.source for item in series}) == 1
            return places_in_turn(items, overlap) if is_one else places
        windows = [item for item in series if isinstance(item, Window)]
        pairs = [item for item in series if not isinstance(item, Window)]
        timed = {place.frame: place for place in (*places_by_time(windows), *places_in_turn(pairs, overlap))}
        return [timed.get(item.name, place) for item, place in zip(items, places, strict=True)]

    def choose_sources(self, sources: Iterable[str]) -> list[str]:
        """Hold some of every set of a mix out, so that a later stage on one of them has samples to validate on."""
        sets = defaultdict(set)
        for source in sources:
            sets[source.partition("/")[0] if self.mix else ""].add(source)
        parts = [part for part in sets.values() if len(part) > 1] or [set().union(*sets.values())]
        return sorted(
            source for part in parts for source in choose_held_out(part, self.val_fraction, self.split_seed)
        )

    def _settle_crop(self, train: Sequence[FlowItem]) -> None:
        rows, columns = self._reader(train[0]).crop
        if self.crop is None:
            height, width = self._size(train[0])
            rows = min(rows, height)
            columns = min(columns, width)
            self.crop = rows, columns
            log.info("Training crops are %d x %d. data.crop_size sets another size.", columns, rows)
        sizes = zip(train, map(self._size, train), strict=True)
        if small := [item.name for item, (height, width) in sizes if height < rows or width < columns]:
            log.warning(
                "data.crop_size is larger than %d sample(s), which are padded: %s.", len(small), some(small)
            )

    def _size(self, item: FlowItem) -> Size:
        if isinstance(item, Window):
            return self.winds.grid(item)[:2]
        return self._sizes.get(item.files[0]) or photos.probe_size(item, self.probe)

    def prepare_training(self, held_out: Sequence[str] = ()) -> None:
        super().prepare_training(held_out)
        train = self.items["train"]
        self.channels = self._reader(train[0]).channels
        if train[0].format not in DRAWN:
            self._settle_crop(train)
        if self.mix:
            train = [item for item in train for _ in range(self.mix[_set_of(item)].weight)]
            counts = Counter(map(_set_of, train))
            log.info(
                "An epoch is %s.", ", ".join(f"{counts[name] / len(train):.1%} {name}" for name in self.mix)
            )
            self.listing = self.listing.with_split("train", train)

    def describe(self) -> dict[str, Any]:
        return {"channels": self._reader(self.items["train"][0]).channels}

    def idle_arguments(self) -> dict[str, str]:
        return idle_for(self.items, self.augmentation.is_on, self.mix)

    # Reading.

    def load_packed(self, item: FlowItem, seed: int, train: bool) -> FlowBatch | PackedCrop:
        if not train:
            return self._reader(item).whole(item, seed)
        augmentation = self.augmentation
        if (part := self.mix.get(_set_of(item))) and part.zoom:
            augmentation = replace(augmentation, zoom=parse_zoom("data.mix", part.zoom))
        return self._reader(item).crop_of(item, seed, augmentation)

    def load_packed_input(self, item: FlowItem, seed: int) -> FlowInput | PackedFrames:
        return self._reader(item).frames(item, seed, self.predict_options.frame_step)

    def clip_of(self, item: FlowItem) -> Clip | None:
        if not isinstance(item, photos.VideoPair):
            return None
        step = self.predict_options.frame_step
        frames = range(item.number, item.number + step + 1, step)
        return Clip(frames, probe_video(item.files[0]).seconds[frames].tolist(), is_streamed=False)

    def _reader(self, item: FlowItem) -> SampleReader:
        channels = self.channels or (1 if isinstance(item, Window) else 3)
        return SampleReader(channels, self.crop or USUAL_CROPS.get(item.format, OTHER_CROP), self.winds)

    # For `check`.

    def survey(self, item: FlowItem) -> Iterator[tuple[str, str]]:
        return facts_of(item, self.load(item, 0, train=False))

    def draw(self, sample: FlowBatch) -> Tensor:
        return draw_sample(sample)


def _set_of(item: FlowItem) -> str:
    """Return the name in `data.mix` of the data set that an item comes from."""
    return item.name.partition("/")[0]
