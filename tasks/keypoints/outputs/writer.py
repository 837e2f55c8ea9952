"""Writes predictions: tables, an overlay for each image, a labelled copy of each video, and labels to correct."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.datamodules.keypoints.batch import KeypointClips, KeypointInput
from taskzoo.datamodules.keypoints.inputs import LABELLED_VIDEO, LENGTHS_PLOT, OVERLAY, TABLES
from taskzoo.errors import UserError, check_choice, check_within
from taskzoo.io.images import write_pixels
from taskzoo.tasks.keypoints import plots
from taskzoo.tasks.keypoints.findings import Namer
from taskzoo.tasks.keypoints.outputs import label_sets, overlays, results, tables
from taskzoo.tasks.keypoints.outputs.results import Record, Result
from taskzoo.tasks.keypoints.prediction import KeypointPrediction

log = logging.getLogger(__name__)

#: Each further format's writer, and the file that it writes last.
LABEL_FORMATS = {
    "coco": (label_sets.write_coco, "coco/annotations.json"),
    "dlc": (label_sets.write_deeplabcut, "dlc/config.yaml"),
}


@dataclass(frozen=True)
class OutputSettings:
    """The task's arguments of the same names."""

    output_formats: Sequence[str]
    frames_to_correct: int
    smooth_frames: int

    def __post_init__(self) -> None:
        if isinstance(self.output_formats, str):
            raise UserError(
                f"task.output_formats must be a list, as in 'task.output_formats=[{self.output_formats}]'."
            )
        for name in self.output_formats:
            check_choice("task.output_formats", name, LABEL_FORMATS)
        check_within("task.frames_to_correct", self.frames_to_correct, 1, 10**9)
        check_within("task.smooth_frames", self.smooth_frames, 1, 101)
        if self.smooth_frames % 2 == 0:
            raise UserError(f"task.smooth_frames={self.smooth_frames} must be odd, to have a middle frame.")


class KeypointWriter(Writer):
    """Draws each plain image at once. What needs all of a file's boxes or frames waits for the end."""

    shared_files: tuple[str, ...]  # type: ignore[misc]  # they follow the settings

    def __init__(self, folder: OutputFolder, namer: Namer, settings: OutputSettings) -> None:
        super().__init__(folder)
        self.namer = namer
        self.settings = settings
        self.formats = [LABEL_FORMATS[name] for name in dict.fromkeys(settings.output_formats)]
        self.shared_files = (*TABLES, *(last for _, last in self.formats))
        if self.formats and not namer.points:
            raise UserError(
                "task.output_formats: these formats hold points only, and the network finds only curves."
            )
        if self.formats and namer.curves:
            log.warning("task.output_formats: these formats hold points only, so they leave the curves out.")

    def add(self, batch: KeypointInput | KeypointClips, prediction: KeypointPrediction) -> list[Record]:
        records = []
        start = 0
        for index, (name, file) in enumerate(zip(batch.name, batch.file, strict=True)):
            origin = results.origin_of(batch, index)
            rows = slice(start, start + (origin.frames[1] - origin.frames[0] if origin.frames else 1))
            start = rows.stop
            place = results.place_of(file, self.folder.root)
            records.append(results.record_of(batch, index, place, prediction, rows))
            if not (origin.frames or origin.coco_fields):
                result = Result.of(records[-1:], self.namer, self.folder.root)
                overlays.write_overlay(self.folder.path(OVERLAY.format(name)), result)
            elif origin.frames and origin.frames[0] == 0:  # a taken name must not show only after hours
                self.folder.check(LABELLED_VIDEO.format(origin.stem))
        return records

    def finish(self, records: list[Record]) -> None:
        found = results.by_file(records, self.namer, self.folder.root)
        files = [each.smoothed(self.settings.smooth_frames) for each in found]
        tables.write_tables(self.folder, files, self.namer)
        for write, _ in self.formats:
            write(self.folder, label_sets.choose_stills(files, self.settings.frames_to_correct), self.namer)
        for result in files:
            if result.is_video:
                self._show_video(result)
            elif result.origin(0).coco_fields:
                overlays.write_overlay(self.folder.path(OVERLAY.format(result.stem)), result)

    def _show_video(self, result: Result) -> None:
        seconds = result.medium.seconds
        assert seconds is not None
        if self.namer.lengths:
            plot = plots.lengths_over_time(result, seconds, list(self.namer.lengths))
            write_pixels(self.folder.path(LENGTHS_PLOT.format(result.stem)), plot)
        path = self.folder.path(LABELLED_VIDEO.format(result.stem))
        log.info("Drawing %s frames into %s", f"{len(seconds):,}", path)
        overlays.write_labelled_video(path, result)
