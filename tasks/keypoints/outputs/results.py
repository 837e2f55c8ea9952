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

from taskzoo.datamodules.keypoints import media
from taskzoo.datamodules.keypoints.batch import KeypointClips, KeypointInput
from taskzoo.datamodules.keypoints.labels import Array, Origin
from taskzoo.io.dicom import Region
from taskzoo.tasks.keypoints.findings import Findings, Namer
from taskzoo.tasks.keypoints.prediction import Curve, KeypointPrediction

#: A stopped `predict` keeps these in a file, so they hold plain values and tensors only.
Record = dict[str, Any]


def place_of(file: Path, output: Path) -> str:
    """Return the way from the output folder to an input, which still holds when both are moved together."""
    try:
        return os.path.relpath(file, output).replace(os.sep, "/")
    except ValueError:  # on another Windows drive
        return file.absolute().as_posix()


def origin_of(batch: KeypointInput | KeypointClips, index: int) -> Origin:
    return (batch.origin and batch.origin[index]) or Origin(batch.name[index])


def record_of(
    batch: KeypointInput | KeypointClips, index: int, place: str, prediction: KeypointPrediction, rows: slice
) -> Record:
    """Return the record of one input, whose answers are the `rows` of `prediction`."""
    peaks = torch.cat([prediction.points[rows], prediction.confidence[rows, :, None]], 2)
    curves = [
        {
            name: (torch.from_numpy(curve.points.copy()), float(curve.confidence))
            for name, curve in each.items()
        }
        for each in prediction.curves[rows]
    ]
    return {
        "name": batch.name[index],
        "place": place,
        "origin": origin_of(batch, index)._asdict(),
        "spacing": batch.spacing[index].tolist(),
        "regions": [tuple(each) for each in batch.regions[index]] if batch.regions else [],
        "peaks": peaks.float(),
        "curves": curves if any(curves) else None,
    }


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

    @classmethod
    def of(cls, records: Sequence[Record], namer: Namer, output: Path) -> "Result":
        file = Path(os.path.abspath(output / records[0]["place"]))
        peaks = torch.cat([record["peaks"] for record in records]).numpy()
        curves = [each for record in records for each in record["curves"]] if records[0]["curves"] else None
        return cls(records[0]["origin"]["stem"], file, media.probe(file), records, peaks, curves, namer)

    @property
    def is_video(self) -> bool:
        return self.medium.seconds is not None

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


def by_file(records: Sequence[Record], namer: Namer, output: Path) -> list[Result]:
    """Join the records of each file, which come in the order of the inputs."""
    groups = defaultdict(list)
    for record in records:
        groups[record["origin"]["stem"]].append(record)
    return [Result.of(group, namer, output) for group in groups.values()]
