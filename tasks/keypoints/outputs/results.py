"""What the writer keeps of each input until the end, and how it reads that back."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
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
from taskzoo.tasks.keypoints.findings import Findings, Namer
from taskzoo.tasks.keypoints.prediction import Curve, KeypointPrediction

#: A stopped `predict` keeps these in a file, so they hold plain values and tensors only.
Record = dict[str, Any]


def place_of(file: Path, output: Path) -> str:
    """Return an input's path relative to the output folder, so that both can be moved together."""
    try:
        return os.path.relpath(file, output).replace(os.sep, "/")
    except ValueError:  # on another Windows drive
        return file.absolute().as_posix()


def records_of(batch: KeypointInput, prediction: KeypointPrediction, output: Path) -> list[Record]:
    """Return the record of each image or frame."""
    peaks = torch.cat([prediction.points, prediction.confidence[..., None]], 2).float()
    places = {file: place_of(file, output) for file in set(batch.file)}
    records = []
    for index, (name, file) in enumerate(zip(batch.name, batch.file, strict=True)):
        curves = {
            curve: (torch.from_numpy(points.copy()), float(confidence))
            for curve, (points, confidence) in prediction.curves[index].items()
        }
        record = {
            "name": name,
            "place": places[file],
            "origin": ((batch.origin and batch.origin[index]) or Origin(name))._asdict(),
            "spacing": batch.spacing[index].tolist(),
            "regions": [tuple(each) for each in batch.regions[index]] if batch.regions else [],
            "peaks": peaks[index, None].clone(),
            "curves": [curves] if curves else None,
        }
        records.append(record)
    return records


def joined(records: Sequence[Record]) -> Record:
    """Return one record with the rows of all."""
    curves = [each for record in records for each in record["curves"]] if records[0]["curves"] else None
    return records[0] | {"peaks": torch.cat([record["peaks"] for record in records]), "curves": curves}


@dataclass(frozen=True)
class Result:
    """The answers for one file: a row for each object of a still, or for each frame of a video."""

    stem: str  # of the file's own outputs
    file: Path
    medium: media.Medium
    records: Sequence[Record]
    peaks: NDArray[np.float32]  # rows x K x (x, y, confidence)
    curves: Sequence[dict[str, Any]] | None
    namer: Namer
    frames: range  # a video's, one for each row

    @classmethod
    def of(cls, records: Sequence[Record], namer: Namer, folder: OutputFolder) -> "Result":
        whole = joined(records)
        file = Path(os.path.abspath(folder.root / whole["place"]))
        medium = media.probe(file)
        frames = range(0) if medium.seconds is None else folder.options.frames_of(file, len(medium.seconds))
        peaks = whole["peaks"].numpy()
        return cls(whole["origin"]["stem"], file, medium, records, peaks, whole["curves"], namer, frames)

    @property
    def is_video(self) -> bool:
        return self.medium.seconds is not None

    @property
    def seconds(self) -> Array:
        """When each of `frames` is shown."""
        return np.empty(0) if self.medium.seconds is None else self.medium.seconds[self.frames]

    def origin(self, row: int) -> Origin:
        return Origin(**self.records[0 if self.is_video else row]["origin"])

    def name(self, row: int) -> str:
        """What the tables call the image, the object or the video."""
        return self.stem if self.is_video else str(self.records[row]["name"])

    def findings(self, row: int) -> Findings:
        peaks = self.peaks[row].astype(float)
        traced = self.curves[row] if self.curves else {}
        curves = {name: Curve(points.numpy(), confidence) for name, (points, confidence) in traced.items()}
        record = self.records[0]
        regions = [Region(*each) for each in record.get("regions", ())]
        return self.namer.name(peaks[:, :2], peaks[:, 2], curves, np.array(record["spacing"]), regions)

    def __iter__(self) -> Iterator[Findings]:
        return map(self.findings, range(len(self.peaks)))

    def smoothed(self, window: int) -> "Result":
        """Move each confident point of a video to the median of the confident ones in `window` frames around it."""
        if window == 1 or not self.is_video:
            return self
        peaks = self.peaks.copy()
        for track in peaks.swapaxes(0, 1):
            is_found = track[:, 2] >= self.namer.min_confidence
            if is_found.any():
                known: Array = np.where(is_found[:, None], track[:, :2], np.nan)
                padded = np.pad(known, ((window // 2, window // 2), (0, 0)), mode="edge")
                track[is_found, :2] = np.nanmedian(sliding_window_view(padded, window, 0)[is_found], 2)
        return replace(self, peaks=peaks)


def by_file(records: Sequence[Record], namer: Namer, folder: OutputFolder) -> list[Result]:
    """Join the records of each file, which come in the order of the inputs."""
    groups = defaultdict(list)
    for record in records:
        groups[record["origin"]["stem"]].append(record)
    return [Result.of(group, namer, folder) for group in groups.values()]
