"""The flow DataModule."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from taskzoo.core.pictures import panels
from taskzoo.core.seeds import derive_seed
from taskzoo.datamodules.flow import augment, demo
from taskzoo.datamodules.flow.augment import Random, Size
from taskzoo.datamodules.flow.batch import (
    PHOTO_OUTPUTS,
    WIND_OUTPUTS,
    Floats,
    FlowBatch,
    FlowInput,
    FlowItem,
    Pair,
)
from taskzoo.datamodules.flow.formats import FLOW_SUFFIXES, probe_flow, read_flow
from taskzoo.datamodules.flow.frame_pairs import (
    LAYOUTS,
    SINTEL_PASSES,
    Listing,
    find_pairs,
    layouts_in,
    split_of,
)
from taskzoo.datamodules.flow.frame_sequences import pair_frames
from taskzoo.datamodules.flow.netcdf import NETCDF_SUFFIXES, WINDS
from taskzoo.datamodules.flow.pictures import flow_colours
from taskzoo.datamodules.flow.series import Window, WindReader, find_windows
from taskzoo.datamodules.flow.winds import CONVERSIONS
from taskzoo.datamodules.folder_data import FolderData
from taskzoo.datamodules.image_folder import mention_unused
from taskzoo.errors import DataError, UserError, check_choice, check_within, parse_size
from taskzoo.io.files import list_files, name_inputs, relative_name
from taskzoo.io.images import IMAGE_SUFFIXES, image_facts, read_tensor
from taskzoo.io.kinds import some
from taskzoo.io.stems import fit_stems

log = logging.getLogger(__name__)

MAX_CROP = 8192
MAX_INPUT_FRAMES = 256
#: The least and the most `scale_input`.
GRID_FACTORS = (0.001, 16)
#: The crops for `crop_size=auto`. Those of the benchmarks come from RAFT's training stages.
USUAL_CROPS = {
    "g5nr": (512, 512),
    "sintel": (368, 768),
    "kitti": (288, 960),
    "chairs": (368, 496),
    "middlebury": (368, 496),
    "demo": (368, 496),
}


class FlowData(FolderData[FlowItem, FlowBatch]):
    """Frame pairs with their flow: photos in a benchmark's layout, or NetCDF fields with their winds.

    Args:
        format: `g5nr`, `sintel`, `kitti`, `chairs` or `middlebury`. `auto` recognises it from the files.
        channels: 1 for grey or 3 for RGB. None takes 1 for NetCDF and 3 for photos.
        crop_size: a side or [height, width] of the training crops. `auto` takes the format's usual size, or the
            frames' own where that is smaller.
        augment: flip crops at random, and also zoom and recolour photos. The crop is random either way.
        sintel_pass: which of Sintel's renderings to use: `clean`, `final` or `both`.
        variable: the NetCDF variable whose motion is tracked.
        input_frames: how many consecutive NetCDF frames are equalised together.
        scale_input: a factor by which the NetCDF grid is resampled. None keeps the grid.
        wind_conversion: how winds become pixels. `spherical` uses each axis's own spacing, and `windflow` the
            east-west spacing for both.
        **shared: the folders, splits and loader settings of `FolderData`.
    """

    batch_type = FlowBatch
    locations = (*FolderData.locations, "sintel_pass")
    fixed_on_resume = (
        *FolderData.fixed_on_resume,
        "format",
        "sintel_pass",
        "variable",
        "input_frames",
        "scale_input",
    )
    names_tell_videos = False  # a source such as `scene_2` is a whole scene here

    def __init__(
        self,
        format: str = "auto",
        channels: int | None = None,
        crop_size: int | Sequence[int] | str = "auto",
        augment: bool = True,
        sintel_pass: str = "both",
        variable: str = "QV",
        input_frames: int = 2,
        scale_input: float | None = None,
        wind_conversion: str = "spherical",
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        check_choice("data.format", format, ("auto", "g5nr", *LAYOUTS))
        check_choice("task.channels", channels, (None, 1, 3))
        check_choice("data.sintel_pass", sintel_pass, ("both", *SINTEL_PASSES))
        check_choice("task.wind_conversion", wind_conversion, CONVERSIONS)
        check_within("data.input_frames", input_frames, 2, MAX_INPUT_FRAMES)
        if scale_input is not None:
            check_within("data.scale_input", scale_input, *GRID_FACTORS)
        self.format = format
        self.channels = channels
        self.crop = None if crop_size == "auto" else parse_size("data.crop_size", crop_size)
        check_within("data.crop_size", max(self.crop or [1]), 1, MAX_CROP)
        self.augment = augment
        self.sintel_pass = sintel_pass
        self.input_frames = input_frames
        self.winds = WindReader(variable, scale_input, wind_conversion)
        self._sizes: dict[Path, Size] = {}  # of each checked pair's first frame

    # Finding.

    def discover(self, root: Path) -> dict[str, list[FlowItem]]:
        files = list_files(root, (*self.image_suffixes, *FLOW_SUFFIXES, *NETCDF_SUFFIXES))
        netcdf = [file for file in files if _is_netcdf(file)]
        listing = Listing(files)
        formats = [self.format] if self.format != "auto" else layouts_in(listing) + ["g5nr"] * bool(netcdf)
        if len(formats) > 1:
            raise UserError(f"{root} holds {' and '.join(formats)} data. Choose one with data.format.")
        if not formats:
            raise UserError(
                f"{root} holds no flow data in a known layout: G5NR (*.nc4), Sintel (clean/<scene>/ beside "
                "flow/<scene>/), KITTI (image_2/ beside flow_occ/), FlyingChairs (00001_img1.ppm, _img2.ppm, "
                "_flow.flo) or Middlebury (<scene>/frame10.png, frame11.png, flow10.flo)."
            )
        if formats == ["g5nr"]:
            found = self._find_winds(root, netcdf)
        else:
            found = find_pairs(root, listing, formats[0], self.sintel_pass, self.report)
        items = [item for part in found.values() for item in part]
        if items:
            example = ", ".join(relative_name(file, root) for file in items[0].files[:3])
            log.info(
                "%s: %s sample(s) in the %s layout, such as %s.", root, f"{len(items):,}", formats[0], example
            )
        used = {file for item in items for file in item.files}
        advice = "A sample needs consecutive frames and their true flow"
        mention_unused(root, [file for file in files if file not in used], "are in no sample", advice)
        return found

    def _find_winds(self, root: Path, netcdf: Sequence[Path]) -> dict[str, list[FlowItem]]:
        series = defaultdict(list)
        found: dict[str, list[FlowItem]] = defaultdict(list)
        for file in netcdf:
            series[file.parent.relative_to(root).as_posix()].append((relative_name(file, root), file))
        for window in find_windows(series, (self.winds.variable, *WINDS), self.input_frames, self.report):
            found[split_of(window.files[0].parent, root)].append(window)
        return dict(found)

    def demo_items(self) -> dict[str, list[FlowItem]]:
        return demo.demo_items()

    def predict_items(self, inputs: Sequence[Path], count: int | None) -> list[FlowItem]:
        # Files that are named one by one form a sequence in that order, wherever they lie.
        listed = {path: index for index, path in enumerate(inputs)}
        named = name_inputs(inputs, (*IMAGE_SUFFIXES, *NETCDF_SUFFIXES), PHOTO_OUTPUTS)
        listed_photos: list[tuple[str, Path]] = []
        other_photos: list[tuple[str, Path]] = []
        series: dict[str, list[tuple[str, Path]]] = defaultdict(list)
        for name, file in sorted(named, key=lambda entry: listed.get(entry[1], -1)):
            if _is_netcdf(file):
                series["" if file in listed else str(file.parent)].append((name, file))
            else:
                (listed_photos if file in listed else other_photos).append((name, file))
        pairs = pair_frames(listed_photos, other_photos, self.report)
        items = [*pairs, *find_windows(series, (self.winds.variable,), 2, self.report)]
        if not series:
            return items
        # The steps of one NetCDF file are numbered, which may give one the name of another file.
        names = fit_stems([item.name for item in items], (*PHOTO_OUTPUTS, *WIND_OUTPUTS))
        return [replace(item, name=name) for item, name in zip(items, names, strict=True)]

    def check(self, item: FlowItem) -> None:
        if isinstance(item, Window) or item.format == "demo":
            return  # a window was checked when it was listed, and the demo makes its own flow
        sizes = [(info.height, info.width) for info in map(self.probe, item.files[:2])]
        _check_sizes(item, [*sizes, *map(probe_flow, item.files[2:])])
        self._sizes[item.files[0]] = sizes[0]

    def may_be_frame(self, item: FlowItem) -> bool:
        return item.format in ("chairs", "kitti", "middlebury")  # the others' sources are whole sequences

    def divide(self, found: dict[str, list[FlowItem]], held_out: Sequence[str] = ()) -> None:
        super().divide(found, held_out)
        train = self.items["train"]
        self.channels = self._channels(train[0])
        if train[0].format == "demo":
            return
        rows, columns = self._crop(train[0])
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
        return self._sizes.get(item.files[0]) or probe_flow(item.files[2])

    def describe(self) -> dict[str, Any]:
        first = self.items["train"][0]
        if not isinstance(first, Window) and (self.winds.scale_input or self.input_frames != 2):
            raise UserError(
                f"data.scale_input and data.input_frames are for NetCDF, not {first.format} data."
            )
        return {"channels": self._channels(first)}

    # Reading.

    def load(self, item: FlowItem, seed: int, train: bool) -> FlowBatch:
        scale = torch.empty(2, 0, 1)
        if train:
            pair = self._augmented(item, Random(seed % 2**32))
        elif isinstance(item, Window):
            pair = self.winds.pair(item)
            scale = torch.from_numpy(self.winds.wind_scale(item))
        elif item.format == "demo":
            rows, columns = self._crop(item)
            fixed = Random(derive_seed(item.name) % 2**32)
            pair = demo.make_pair(item, (2 * rows, 2 * columns), self._channels(item), fixed)
        else:
            pair = self._read_pair(item)
        first, second = (self._tensor(item, image) for image in pair[:2])
        flow = np.array(pair.flow.transpose(2, 0, 1), order="C")
        valid = np.isfinite(flow[0]) & np.isfinite(flow[1])
        np.copyto(flow, 0, where=~valid)
        return FlowBatch(
            item.name,
            seed,
            first,
            second,
            flow=torch.from_numpy(flow),
            valid=torch.from_numpy(valid),
            wind_scale=scale,
            per_image=torch.tensor(item.format == "kitti"),
        )

    def load_input(self, item: FlowItem, seed: int) -> FlowInput:
        if not isinstance(item, Window):
            first, second = (read_tensor(file, self._channels(item)) for file in item.files[:2])
            return FlowInput(item.name, seed, first, second, torch.empty(2, 0, 1), torch.empty(0, 0), None)
        images, missing = self.winds.unlabelled(item)
        first, second = (self._tensor(item, image[..., None]) for image in images)
        scale = torch.from_numpy(self.winds.wind_scale(item))
        return FlowInput(item.name, seed, first, second, scale, torch.from_numpy(missing), item.frames[0])

    def _augmented(self, item: FlowItem, random: Random) -> Pair:
        size = self._crop(item)
        if item.format == "demo":
            return demo.make_pair(item, size, self._channels(item), random)
        if isinstance(item, Window):
            pair = self.winds.pair(item, random.randint(len(item.frames) - 1))
        else:
            pair = self._read_pair(item)
        if self.augment and not isinstance(item, Window):
            pair = augment.jitter_colours(augment.random_zoom(pair, size, random), random)
        else:
            pair = augment.random_crop(pair, size, random)
        if self.augment:
            # Scenes are seldom upside down, but weather has no preferred way up.
            vertical = 0.5 if isinstance(item, Window) else 0.1
            pair = augment.flip(pair, random.rand() < 0.5, random.rand() < vertical)
        return augment.pad_to(pair, size)

    def _read_pair(self, item: FlowItem) -> Pair:
        first, second = (
            read_tensor(file, self._channels(item)).permute(1, 2, 0).numpy() for file in item.files[:2]
        )
        pair = Pair(first, second, read_flow(item.files[2]))
        _check_sizes(item, [array.shape[:2] for array in pair])
        return pair

    def _channels(self, item: FlowItem) -> int:
        return self.channels or (1 if isinstance(item, Window) else 3)

    def _crop(self, item: FlowItem) -> Size:
        return self.crop or USUAL_CROPS[item.format]

    def _tensor(self, item: FlowItem, image: Floats) -> Tensor:
        planes = torch.from_numpy(np.array(image.transpose(2, 0, 1), order="C"))
        return planes.expand(self._channels(item), -1, -1)

    # For `check`.

    def survey(self, item: FlowItem) -> Iterator[tuple[str, str]]:
        sample = self.load(item, 0, train=False)
        height, width = sample.valid.shape
        yield "layout", item.format
        yield "known flow", f"{10 * round(10 * float(sample.valid.float().mean()))}% of pixels"
        longest = float(torch.hypot(*sample.flow).max())
        yield (
            "longest flow",
            next((f"under {top} px" for top in (4, 16, 64, 200) if longest < top), "200 px up"),
        )
        if isinstance(item, Window):
            yield "size", f"{width} x {height}"
            yield "interval", f"{(item.frames[1].seconds - item.frames[0].seconds) / 60:.3g} minutes"
        elif item.format != "demo":
            yield from image_facts(item.files[0])

    def draw(self, sample: FlowBatch) -> Tensor:
        colours = flow_colours(sample.flow, sample.valid)
        return panels({"first": sample.first, "second": sample.second, "flow": colours})


def _is_netcdf(file: Path) -> bool:
    return file.suffix.lower() in NETCDF_SUFFIXES


def _check_sizes(item: FlowItem, sizes: Sequence[tuple[int, ...]]) -> None:
    height, width = sizes[0]
    for file, size in zip(item.files, sizes, strict=True):
        if size != sizes[0]:
            raise DataError(
                f"{file} is {size[1]} x {size[0]}, but {item.files[0].name} is {width} x {height}. "
                "The frames of a pair and their flow must have one size."
            )
