"""What the writer keeps of each input until the end, and how it reads that back."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from taskzoo.core.outputs import OutputFolder
from taskzoo.datamodules.keypoints import media
from taskzoo.datamodules.keypoints.batch import KeypointInput
from taskzoo.datamodules.keypoints.labels import Array, Origin
from taskzoo.io.dicom import Region
from taskzoo.tasks.keypoints.findings import Findings, Namer, Scale
from taskzoo.tasks.keypoints.linking import Linking
from taskzoo.tasks.keypoints.prediction import AnimalPrediction, Curve, KeypointPrediction

#: A stopped `predict` keeps these in a file, so they hold plain values and tensors only.
Record = dict[str, Any]
Indices = NDArray[np.int64]


def place_of(file: Path, output: Path) -> str:
    """Return an input's path relative to the output folder, so that both can be moved together."""
    try:
        return os.path.relpath(file, output).replace(os.sep, "/")
    except ValueError:  # on another Windows drive
        return file.absolute().as_posix()


def records_of(
    batch: KeypointInput, prediction: KeypointPrediction | AnimalPrediction, output: Path
) -> list[Record]:
    """Return the record of each image or frame."""
    peaks = torch.cat([prediction.points, prediction.confidence[..., None]], -1).float()
    places = {file: place_of(file, output) for file in set(batch.file)}
    records = []
    for index, (name, file) in enumerate(zip(batch.name, batch.file, strict=True)):
        record: Record = {
            "name": name,
            "place": places[file],
            "origin": ((batch.origin and batch.origin[index]) or Origin(name))._asdict(),
            "spacing": batch.spacing[index].tolist(),
            "regions": [tuple(each) for each in batch.regions[index]] if batch.regions else [],
        }
        if isinstance(prediction, AnimalPrediction):
            is_filled = prediction.score[index] > 0
            given = prediction.individual[index, is_filled]
            record |= {"peaks": peaks[index, is_filled], "curves": None}
            record |= {"counts": torch.tensor([len(given)]), "individuals": given}
        else:
            curves = {
                curve: (torch.from_numpy(points.copy()), float(confidence))
                for curve, (points, confidence) in prediction.curves[index].items()
            }
            record |= {"peaks": peaks[index, None].clone(), "curves": [curves] if curves else None}
        records.append(record)
    return records


def joined(records: Sequence[Record]) -> Record:
    """Return one record with the rows of all."""
    curves = [each for record in records for each in record["curves"]] if records[0]["curves"] else None
    keys = records[0].keys() & {"peaks", "counts", "individuals"}
    return (
        records[0]
        | {key: torch.cat([record[key] for record in records]) for key in keys}
        | {"curves": curves}
    )


@dataclass(frozen=True)
class Result:
    """The answers for one file: a row for each object of a still, or of each frame of a video in turn."""

    stem: str  # of the file's own outputs
    file: Path
    medium: media.Medium
    records: Sequence[Record]
    peaks: NDArray[np.float32]  # rows x K x (x, y, confidence)
    curves: Sequence[dict[str, Any]] | None
    namer: Namer
    frames: range  # a video's
    places: Indices  # of each row's frame in `frames`; 0 in a still
    individuals: Indices | None = None  # of each row, where the network finds several animals

    @classmethod
    def of(
        cls, records: Sequence[Record], namer: Namer, folder: OutputFolder, linking: Linking | None = None
    ) -> "Result":
        whole = joined(records)
        file = Path(os.path.abspath(folder.root / whole["place"]))
        medium = media.probe(file)
        frames = range(0) if medium.seconds is None else folder.options.frames_of(file, len(medium.seconds))
        peaks = whole["peaks"].numpy()
        counts = whole["counts"].numpy() if linking else 1
        places = np.repeat(np.arange(len(frames)), counts) if frames else np.zeros(len(peaks), np.int64)
        stem = whole["origin"]["stem"]
        result = cls(stem, file, medium, records, peaks, whole["curves"], namer, frames, places)
        return result._linked(linking, whole["individuals"].numpy()) if linking else result

    def _linked(self, linking: Linking, given: Indices) -> "Result":
        """Link the whole video at once, so that the tracks do not depend on who predicted which stretch."""
        if not self.is_video:
            return replace(self, individuals=np.where(given < 0, np.arange(len(given)), given))
        linker = linking.start()
        individuals = np.empty_like(given)
        for place, frame in enumerate(self.frames):
            rows = self.rows_at(place)
            individuals[rows] = linker.link(frame, self.peaks[rows], given[rows])
        return replace(self, individuals=individuals)

    @property
    def is_video(self) -> bool:
        return self.medium.seconds is not None

    @property
    def seconds(self) -> Array:
        """When each of `frames` is shown."""
        return np.empty(0) if self.medium.seconds is None else self.medium.seconds[self.frames]

    def times(self) -> tuple[Array, str]:
        """Return what a plot counts `frames` in: seconds where they are known, and else their numbers."""
        is_timed = np.isfinite(self.seconds).all()
        return (self.seconds, "seconds") if is_timed else (np.asarray(self.frames, float), "frame")

    @cached_property
    def scale(self) -> Scale:
        record = self.records[0]
        return Scale.of(record["spacing"], [Region(*each) for each in record.get("regions", ())])

    def rows_at(self, place: int) -> range:
        """Return the rows of one of `frames`, or with 0 those of a still."""
        return range(*self.places.searchsorted((place, place + 1)))

    def _record(self, row: int) -> Record:
        """A still has a record for each box."""
        return self.records[row if not self.is_video and len(self.records) == len(self.peaks) else 0]

    def origin(self, row: int) -> Origin:
        return Origin(**self._record(row)["origin"])

    def name(self, row: int) -> str:
        """What the tables call the image, the box or the video."""
        return self.stem if self.is_video else str(self._record(row)["name"])

    def individual(self, row: int) -> str | None:
        return None if self.individuals is None else Linking.name(self.individuals[row])

    def tracks(self) -> tuple[list[str], Indices]:
        """Return the individuals' names, if they have any, and which of them each row is."""
        if self.individuals is None:
            return [], np.zeros(len(self.peaks), np.int64)
        numbers, of_rows = np.unique(self.individuals, return_inverse=True)
        return [Linking.name(number) for number in numbers], of_rows

    def runs(self) -> list[Indices]:
        """Return the rows of each stretch of frames in which one animal is seen without a gap."""
        _, tracks = self.tracks()
        rows = np.argsort(tracks, kind="stable")
        is_break = (np.diff(tracks[rows]) != 0) | (np.diff(self.places[rows]) != 1)
        return np.split(rows, np.flatnonzero(is_break) + 1) if len(rows) else []

    def traced(self, row: int) -> dict[str, Curve]:
        curves = self.curves[row] if self.curves else {}
        return {name: Curve(points.numpy(), confidence) for name, (points, confidence) in curves.items()}

    def findings(self, row: int) -> Findings:
        peaks = self.peaks[row].astype(float)
        found = self.namer.name(peaks[:, :2], peaks[:, 2], self.traced(row), self.scale)
        return found if self.individuals is None else found._replace(individual=int(self.individuals[row]))

    def __iter__(self) -> Iterator[Findings]:
        return map(self.findings, range(len(self.peaks)))

    def smoothed(self, window: int) -> "Result":
        """Move each confident point of a video to the median of the confident ones in `window` frames around it."""
        if window == 1 or not self.is_video:
            return self
        peaks = self.peaks.copy()
        for run in self.runs():
            for point, track in enumerate(peaks[run].swapaxes(0, 1)):
                is_found = (track[:, 2] >= self.namer.min_confidence) & ~np.isnan(track[:, 0])
                if is_found.any():
                    known: Array = np.where(is_found[:, None], track[:, :2], np.nan)
                    padded = np.pad(known, ((window // 2, window // 2), (0, 0)), mode="edge")
                    around = sliding_window_view(padded, window, 0)[is_found]
                    peaks[run[is_found], point, :2] = np.nanmedian(around, 2)
        return replace(self, peaks=peaks)


def by_file(
    records: Sequence[Record], namer: Namer, folder: OutputFolder, linking: Linking | None
) -> list[Result]:
    """Join the records of each file, which come in the order of the inputs."""
    groups = defaultdict(list)
    for record in records:
        groups[record["origin"]["stem"]].append(record)
    return [Result.of(group, namer, folder, linking) for group in groups.values()]
