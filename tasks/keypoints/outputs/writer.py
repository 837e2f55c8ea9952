"""Writes predictions: tables, an overlay for each image, a labelled copy of each video, and labels to correct."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.datamodules.keypoints.batch import KeypointInput
from taskzoo.datamodules.keypoints.inputs import LABELLED_VIDEO, LENGTHS_PLOT, OVERLAY, TABLES
from taskzoo.errors import UserError
from taskzoo.io.images import write_pixels
from taskzoo.tasks.keypoints import plots
from taskzoo.tasks.keypoints.finder import ShapeFinder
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
        if self.smooth_frames % 2 == 0:
            raise UserError(f"task.smooth_frames={self.smooth_frames} must be odd, to have a middle frame.")


class KeypointWriter(Writer):
    """Draws each plain image at once. What needs all of a file's boxes or frames waits for the end."""

    shared_files: tuple[str, ...]  # type: ignore[misc]  # they follow the settings
    is_thread_safe = True

    def __init__(
        self, folder: OutputFolder, finder: ShapeFinder, namer: Namer, settings: OutputSettings
    ) -> None:
        super().__init__(folder)
        self.finder = finder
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

    def options_in_use(self, has_stills: bool, has_videos: bool) -> set[str]:
        drawn = {key for key, acts in (("output_format", has_stills), ("video_quality", has_videos)) if acts}
        return {"overlay", *(drawn if self.folder.options.overlay else ())}

    def needed(self, batch: Any, prediction: KeypointPrediction) -> tuple[Any, KeypointPrediction]:
        return batch._replace(image=None), prediction

    def add(self, batch: KeypointInput, prediction: KeypointPrediction) -> list[Record]:
        traced = prediction._replace(curves=prediction.curves or self.finder.trace(batch, prediction))
        records = results.records_of(batch, traced, self.folder.root)
        for record in records if self.folder.options.overlay else ():
            origin = record["origin"]
            if not (origin["frames"] or origin["coco_fields"]):
                self._draw_still(record["name"], Result.of([record], self.namer, self.folder))
        return records

    def finish_video(self, name: str, records: list[Record]) -> Record:
        if self.folder.options.overlay:  # refuse a name that is taken now, not hours later
            self.folder.check(LABELLED_VIDEO.format(records[0]["origin"]["stem"]))
        return results.joined(records)

    def finish(self, records: list[Record]) -> None:
        found = results.by_file(records, self.namer, self.folder)
        files = [each.smoothed(self.settings.smooth_frames) for each in found]
        tables.write_tables(self.folder, files, self.namer)
        for write, _ in self.formats:
            write(self.folder, label_sets.choose_stills(files, self.settings.frames_to_correct), self.namer)
        for result in files if self.folder.options.overlay else ():
            if result.is_video:
                self._draw_video(result)
            elif result.origin(0).coco_fields:
                self._draw_still(result.stem, result)

    def _draw_still(self, name: str, result: Result) -> None:
        overlays.write_overlay(self.folder.path(self.folder.options.image_name(OVERLAY.format(name))), result)

    def _draw_video(self, result: Result) -> None:
        if self.namer.lengths:
            plot = plots.lengths_over_time(result, result.seconds, list(self.namer.lengths))
            write_pixels(self.folder.path(LENGTHS_PLOT.format(result.stem)), plot)
        path = self.folder.path(LABELLED_VIDEO.format(result.stem))
        log.info("Drawing %s frames into %s", f"{len(result.frames):,}", path)
        overlays.write_labelled_video(path, result, self.folder.options.crf)
