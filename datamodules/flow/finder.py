"""Decides what kind of flow data a folder holds, and lists its samples."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from taskzoo.core.outputs import PredictOptions
from taskzoo.datamodules.flow.batch import (
    CONFIDENCE_OUTPUTS,
    PHOTO_OUTPUTS,
    VECTOR_OUTPUTS,
    VECTOR_PICTURE,
    WIND_OUTPUTS,
    FlowItem,
    Named,
)
from taskzoo.datamodules.flow.double_frames import folder_of
from taskzoo.datamodules.flow.formats import FLO5, FLOW_SUFFIXES
from taskzoo.datamodules.flow.frame_pairs import (
    FIRST_LAYOUTS,
    LAYOUTS,
    FileIndex,
    find_pairs,
    layouts_in,
    split_of,
)
from taskzoo.datamodules.flow.frame_sequences import pair_frames
from taskzoo.datamodules.flow.netcdf import abi
from taskzoo.datamodules.flow.netcdf.files import NETCDF_SUFFIXES, is_netcdf
from taskzoo.datamodules.flow.netcdf.series import WindReader
from taskzoo.datamodules.flow.photos import video_pairs
from taskzoo.datamodules.image_folder import mention_unused
from taskzoo.errors import Report, UserError
from taskzoo.io.files import list_files, name_inputs, relative_name
from taskzoo.io.kinds import FIRST_VIDEO_SUFFIXES
from taskzoo.io.stems import fit_stems
from taskzoo.io.video import VIDEO_SUFFIXES, is_video

log = logging.getLogger(__name__)

OUTPUTS = (*PHOTO_OUTPUTS, *VECTOR_OUTPUTS.values(), VECTOR_PICTURE, *CONFIDENCE_OUTPUTS.values())


@dataclass(frozen=True)
class SampleFinder:
    """The fields are the settings of `FlowData` that decide what is listed."""

    format: str
    sintel_pass: str
    pairing: str
    input_frames: int
    winds: WindReader
    image_suffixes: Sequence[str]
    listing_rules: int
    options: PredictOptions
    report: Report
    on_error: str
    problems: Callable[[], Sequence[str]]  # all that were reported

    def samples(self, root: Path) -> dict[str, list[FlowItem]]:
        """List what can be trained on or scored, by split."""
        suffixes = [*self.image_suffixes, *FLOW_SUFFIXES, *NETCDF_SUFFIXES]
        suffixes += [FLO5] if self.listing_rules > 1 else []
        if not self.winds.needs_truth:
            suffixes += VIDEO_SUFFIXES if self.listing_rules > 3 else FIRST_VIDEO_SUFFIXES
        files = list_files(root, suffixes)
        index = FileIndex(files)
        layout = self._recognise(root, files, index) if self.format == "auto" else self.format
        if layout in LAYOUTS:
            found = find_pairs(root, index, layout, self.sintel_pass, self.report, self.winds.needs_truth)
        else:
            found = defaultdict(list)
            for item in self._windows(root, files) if layout == "g5nr" else self._unlabelled(root, files):
                found[split_of(folder_of(item.files[0]), root)].append(item)
        items = [item for part in found.values() for item in part]
        if items:
            example = ", ".join(relative_name(file, root) for file in items[0].files[:3])
            log.info(
                "%s: %s sample(s) in the %s layout, such as %s.", root, f"{len(items):,}", layout, example
            )
        used = {file for item in items for file in item.files}
        advice = "A sample needs consecutive frames" + " and their true flow" * self.winds.needs_truth
        problems = "\n".join(self.problems())
        if not (problems and self.on_error == "stop"):  # their partners would be in no sample either
            unused = [file for file in files if file not in used and str(file) not in problems]
            mention_unused(root, unused, "are in no sample", advice)
        return dict(found)

    def _recognise(self, root: Path, files: Sequence[Path], index: FileIndex) -> str:
        known = LAYOUTS if self.listing_rules > 1 else FIRST_LAYOUTS
        # Where labels are optional, frames that merely have a benchmark's names are not in its layout.
        formats = layouts_in(index, known, with_truth=not self.winds.needs_truth)
        formats += ["g5nr"] * any(map(is_netcdf, files))
        if len(formats) > 1:
            raise UserError(
                f"{root} holds {' and '.join(formats)} data. Choose one with data.format, or train on several "
                "with data.mix."
            )
        if not formats and self.winds.needs_truth:
            raise UserError(
                f"{root} holds no flow data in a known layout, such as NetCDF (*.nc, *.nc4), Sintel (clean/<scene>/ "
                "beside flow/<scene>/), KITTI (image_2/ beside flow_occ/), FlyingChairs (00001_img1.ppm, _img2.ppm, "
                "_flow.flo) or Middlebury (<scene>/frame10.png, frame11.png, flow10.flo). For frames or videos "
                "without true flow, add task.loss=unsupervised."
            )
        return formats[0] if formats else "frames"

    def _windows(self, root: Path, files: Sequence[Path]) -> Sequence[FlowItem]:
        series = defaultdict(list)
        for file in filter(is_netcdf, files):
            source = file.parent.relative_to(root).as_posix()
            if product := abi.product_of(file):
                source = f"{split_of(file.parent, root)}/{product}"
            series[source].append((relative_name(file, root), file))
        return self.winds.windows(series, self.input_frames, self.report, self.pairing != "ab")

    def _unlabelled(self, root: Path, files: Sequence[Path]) -> list[FlowItem]:
        named = [(relative_name(file, root), file) for file in files]
        images = [(name, file) for name, file in named if file.suffix.lower() in self.image_suffixes]
        pairs = pair_frames([], images, self.pairing, self.report, self.listing_rules)
        return pairs + self._from_videos(named)

    def _from_videos(self, named: Sequence[Named]) -> list[FlowItem]:
        videos = ((name, file) for name, file in named if is_video(file))
        return [
            item
            for name, file in videos
            for item in video_pairs(
                name, file, self.pairing, self.report, self.options, self.listing_rules > 3
            )
        ]

    def inputs(self, paths: Sequence[Path], masks: Path | None, is_piv: bool) -> list[FlowItem]:
        """List what `predict` works on. Files that are named one by one form a sequence in that order."""
        listed = {path: index for index, path in enumerate(paths)}
        named = name_inputs(paths, (*self.image_suffixes, *NETCDF_SUFFIXES, *VIDEO_SUFFIXES), OUTPUTS)
        if masks:  # they are often kept among the frames
            named = [
                (name, file) for name, file in named if not file.resolve().is_relative_to(masks.resolve())
            ]
        listed_photos: list[Named] = []
        other_photos: list[Named] = []
        series: dict[str, list[Named]] = defaultdict(list)
        for name, file in sorted(named, key=lambda entry: listed.get(entry[1], -1)):
            if is_netcdf(file):
                series[abi.product_of(file) or ("" if file in listed else str(file.parent))].append(
                    (name, file)
                )
            elif not is_video(file):
                (listed_photos if file in listed else other_photos).append((name, file))
        pairs = pair_frames(listed_photos, other_photos, self.pairing, self.report, is_piv=is_piv)
        windows = self.winds.windows(series, 2, self.report, self.pairing != "ab", predicting=True)
        numbered = [*windows, *self._from_videos(named)]
        if not numbered:
            return pairs
        # The number of a step or frame within its file may give it the name of another file.
        items = [*pairs, *numbered]
        names = fit_stems([item.name for item in items], (*OUTPUTS, *WIND_OUTPUTS))
        return [replace(item, name=name) for item, name in zip(items, names, strict=True)]
