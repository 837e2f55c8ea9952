"""Writes SLEAP's files: a video's whole tracks as predictions, and drafts to correct as labels."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from taskzoo.core.outputs import OutputFolder
from taskzoo.datamodules.keypoints.labels import TO_OUR_PIXELS
from taskzoo.errors import import_extra
from taskzoo.io.files import OUTPUT_MARKER, atomic_write
from taskzoo.io.video import is_video, probe_video
from taskzoo.tasks.keypoints.findings import Namer
from taskzoo.tasks.keypoints.outputs.drafts import Drafts, Still
from taskzoo.tasks.keypoints.outputs.results import Result

PROJECT = "slp/drafts.slp"


def library() -> ModuleType:
    return import_extra("sleap_io", "sleap", "Writing SLEAP's files")


def write_project(folder: OutputFolder, drafts: Drafts) -> None:
    """Write the drafts as labels, and list their frames as SLEAP's suggestions, which its space bar steps through."""
    sleap_io = library()
    folder.path(f"slp/{OUTPUT_MARKER}").touch()
    skeleton = _skeleton(drafts.namer)
    labels = sleap_io.Labels(skeletons=[skeleton], provenance={"description": "model-labelled"})
    tracks = {name: sleap_io.Track(name) for name in drafts.individuals}
    groups = defaultdict(list)
    for still in drafts.stills:
        groups[still.folder, still.result.medium.size].append(still)
    for stills in groups.values():
        video, numbers = _video_with(stills, folder)
        labels.videos.append(video)
        for still, number in zip(stills, numbers, strict=True):
            labels.suggestions.append(sleap_io.SuggestionFrame(video, number))
            instances = []
            for row in still.rows:
                points = still.findings(row).positions(drafts.namer.points) - TO_OUR_PIXELS
                name = _track_name(still.result, row, drafts.individuals)
                track = tracks.setdefault(name, sleap_io.Track(name)) if name else None
                if not np.isnan(points).all():
                    instances.append(sleap_io.Instance.from_numpy(points, skeleton, track=track))
            if instances:
                labels.append(sleap_io.LabeledFrame(video, number, instances), update=False)
    labels.tracks = list(tracks.values())
    with atomic_write(folder.path(PROJECT)) as temporary:
        sleap_io.save_slp(labels, str(temporary), verbose=False)


def _track_name(result: Result, row: int, individuals: Sequence[str]) -> str | None:
    if result.individuals is None or not result.is_video:
        return None
    number = int(result.individuals[row])
    return individuals[number] if number < len(individuals) else result.individual(row)


def _video_with(stills: Sequence[Still], folder: OutputFolder) -> tuple[Any, Sequence[int]]:
    """Return a video that SLEAP shows as we do, and the stills' numbers in it. Where none exists, save the images."""
    result = stills[0].result
    if is_video(result.file) and probe_video(result.file).orientation == 1:
        return _source_video(result), [still.frame for still in stills]
    files = [folder.path(f"slp/images/{still.folder}/{still.name}").absolute() for still in stills]
    for still, file in zip(stills, files, strict=True):
        still.save(file)
    return library().Video.from_filename([file.as_posix() for file in files]), range(len(files))


def _source_video(result: Result) -> Any:
    assert result.medium.seconds is not None
    name = result.file.as_posix()
    shape = (len(result.medium.seconds), *result.medium.size, 3)
    stated = {"type": "MediaVideo", "filename": name, "shape": shape, "grayscale": False, "bgr": True}
    return library().Video(
        name, backend_metadata=stated | {"dataset": "", "input_format": ""}, open_backend=False
    )


def _skeleton(namer: Namer) -> Any:
    return library().Skeleton(namer.points, edges=[tuple(bone) for bone in namer.skeleton])


def write_tracks(path: Path, result: Result) -> None:
    """Write every animal of every frame of a video as a predicted instance."""
    sleap_io = library()
    names, tracks = result.tracks()
    labels = sleap_io.Labels(
        videos=[_source_video(result)],
        skeletons=[_skeleton(result.namer)],
        tracks=[sleap_io.Track(name) for name in names or ["animal_0"]],
    )
    with atomic_write(path) as temporary:
        sleap_io.save_slp(labels, str(temporary), verbose=False)
        _fill_tables(temporary, result, tracks)


def _fill_tables(path: Path, result: Result, tracks: ArrayLike) -> None:
    """Fill the tables that sleap-io has left empty. Its objects would take gigabytes for an hour of video."""
    h5py = import_extra("h5py", "sleap", "Writing SLEAP's files")
    peaks = result.peaks[:, [name not in result.namer.curves for name in result.namer.names]]
    count, nodes, _ = peaks.shape
    x, y, confidence = peaks.reshape(-1, 3).T
    rows = np.arange(count)
    places = np.arange(len(result.frames))
    tables: dict[str, dict[str, ArrayLike]] = {
        "frames": {
            "frame_id": places,
            "frame_idx": np.asarray(result.frames),
            "instance_id_start": np.searchsorted(result.places, places),
            "instance_id_end": np.searchsorted(result.places, places, "right"),
        },
        "instances": {
            "instance_id": rows,
            "instance_type": 1,  # predicted
            "frame_id": result.places,
            "track": tracks,
            "from_predicted": -1,
            "score": peaks[..., 2].mean(1),
            "point_id_start": rows * nodes,
            "point_id_end": (rows + 1) * nodes,
        },
        "pred_points": {
            "x": x - TO_OUR_PIXELS,
            "y": y - TO_OUR_PIXELS,
            "visible": confidence >= result.namer.min_confidence,
            "score": confidence,
        },
    }
    with h5py.File(path, "r+") as file:
        for (name, columns), length in zip(tables.items(), (len(places), count, len(x)), strict=True):
            table = np.zeros(length, file[name].dtype)
            for column, values in columns.items():
                table[column] = values
            del file[name]
            file[name] = table
