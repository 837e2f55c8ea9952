"""Writes predictions: tables, an overlay for each image, a labelled copy of each video, and labels to correct."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.datamodules.keypoints.batch import KeypointInput
from taskzoo.datamodules.keypoints.inputs import (
    LABELLED_VIDEO,
    LENGTHS_PLOT,
    OVERLAY,
    SLEAP_TRACKS,
    TABLES,
    TRACKS,
)
from taskzoo.errors import UserError, install_advice
from taskzoo.io.images import write_pixels
from taskzoo.tasks.keypoints import plots
from taskzoo.tasks.keypoints.finder import ShapeFinder
from taskzoo.tasks.keypoints.findings import Namer
from taskzoo.tasks.keypoints.heart import outputs as heart
from taskzoo.tasks.keypoints.heart.chambers import Chamber
from taskzoo.tasks.keypoints.linking import Linking
from taskzoo.tasks.keypoints.outputs import coco, deeplabcut, overlays, picking, results, sleap, tables
from taskzoo.tasks.keypoints.outputs.drafts import choose_drafts
from taskzoo.tasks.keypoints.outputs.results import Record, Result
from taskzoo.tasks.keypoints.prediction import AnimalPrediction, KeypointPrediction

log = logging.getLogger(__name__)

#: Each further format's writer, and the file that it writes last.
LABEL_FORMATS = {
    "coco": (coco.write_project, "coco/annotations.json"),
    "dlc": (deeplabcut.write_project, "dlc/config.yaml"),
    "slp": (sleap.write_project, sleap.PROJECT),
}


@dataclass(frozen=True)
class OutputSettings:
    """The task's arguments of the same names."""

    output_formats: Sequence[str]
    frames_to_correct: int
    smooth_frames: int
    individuals: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.smooth_frames % 2 == 0:
            raise UserError(f"task.smooth_frames={self.smooth_frames} must be odd, to have a middle frame.")


class KeypointWriter(Writer):
    """Draws each plain image at once. What needs all of a file's boxes or frames waits for the end."""

    shared_files: tuple[str, ...]  # type: ignore[misc]  # they follow the settings
    is_thread_safe = True

    def __init__(
        self,
        folder: OutputFolder,
        finder: ShapeFinder,
        namer: Namer,
        settings: OutputSettings,
        linking: Linking | None = None,
        chambers: Mapping[str, Chamber] | None = None,
    ) -> None:
        super().__init__(folder)
        self.finder = finder
        self.namer = namer
        self.settings = settings
        self.linking = linking
        self.chambers = chambers or {}
        #: Without the video extra, only TIFF stacks get this far.
        self._can_write_video = find_spec("av") is not None
        #: The files with a video's whole tracks, and their writers.
        self.tracks = {TRACKS: deeplabcut.write_tracks} if namer.points else {}
        if "slp" in settings.output_formats:
            sleap.library()  # so that a missing extra shows before the work
            if namer.points:
                self.tracks[SLEAP_TRACKS] = sleap.write_tracks
        self.formats = [LABEL_FORMATS[name] for name in dict.fromkeys(settings.output_formats)]
        further = [*([tables.CURVES] if namer.curves else []), *(heart.TABLES if chambers else ())]
        self.shared_files = (*TABLES, *further, *(last for _, last in self.formats))

    def options_in_use(self, has_stills: bool, has_videos: bool) -> set[str]:
        drawn = {key for key, acts in (("output_format", has_stills), ("video_quality", has_videos)) if acts}
        return {"overlay", *(drawn if self.folder.options.overlay else ())}

    def needed(self, batch: Any, prediction: Any) -> tuple[Any, Any]:
        return batch._replace(image=None), prediction

    def add(self, batch: KeypointInput, prediction: KeypointPrediction | AnimalPrediction) -> list[Record]:
        if isinstance(prediction, KeypointPrediction) and not prediction.curves:
            prediction = self.finder.finish(batch, prediction)
        records = results.records_of(batch, prediction, self.folder.root)
        for record in records:
            origin = record["origin"]
            if self.folder.options.overlay and not (origin["frames"] or origin["coco_fields"]):
                self._draw_still(record["name"], Result.of([record], self.namer, self.folder, self.linking))
        return records

    def finish_video(self, name: str, records: list[Record]) -> Record:
        # Refuse a name that is taken now, not hours later.
        for pattern in [*self.tracks, LABELLED_VIDEO] if self.folder.options.overlay else self.tracks:
            self.folder.check(pattern.format(records[0]["origin"]["stem"]))
        return results.joined(records)

    def finish(self, records: list[Record]) -> None:
        found = results.by_file(records, self.namer, self.folder, self.linking)
        files = [each.smoothed(self.settings.smooth_frames) for each in found]
        tables.write_tables(self.folder, files, self.namer)
        if self.chambers:
            heart.write_chambers(self.folder, files, self.chambers)
        for result in (each for each in files if each.is_video):
            for pattern, write in self.tracks.items():
                write(self.folder.path(pattern.format(result.stem)), result)
        if self.formats:
            self._write_drafts(files, unsmoothed={each.stem: each for each in found})
        if not self.folder.options.overlay:
            return
        if not self._can_write_video and any(each.is_video for each in files):
            log.info("The stacks get no labelled videos. %s", install_advice("video"))
        for result in files:
            if result.is_video:
                self._draw_video(result)
            elif result.origin(0).coco_fields:
                self._draw_still(result.stem, result)

    def _write_drafts(self, files: list[Result], unsmoothed: dict[str, Result]) -> None:
        """Smoothing hides the jumps that show where the network fails, so frames are picked without it."""
        count = self.settings.frames_to_correct
        drafts = choose_drafts(
            files,
            lambda result: picking.frames_to_correct(unsmoothed[result.stem], count),
            self.namer,
            self.settings.individuals if self.linking else (),
        )
        for write, _ in self.formats:
            write(self.folder, drafts)

    def _draw_still(self, name: str, result: Result) -> None:
        overlays.write_overlay(self.folder.path(self.folder.options.image_name(OVERLAY.format(name))), result)

    def _draw_video(self, result: Result) -> None:
        if self.namer.lengths:
            times, unit = result.times()
            names = list(self.namer.lengths)
            plot = plots.lengths_over_time(result, times[result.places], unit, names, result.runs())
            write_pixels(self.folder.path(LENGTHS_PLOT.format(result.stem)), plot)
        if self._can_write_video:
            path = self.folder.path(LABELLED_VIDEO.format(result.stem))
            log.info("Drawing %s frames into %s", f"{len(result.frames):,}", path)
            overlays.write_labelled_video(path, result, self.folder.options.crf)
