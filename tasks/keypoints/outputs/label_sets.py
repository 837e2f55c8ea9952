"""Writes predictions with their images as COCO or DeepLabCut labels, to be corrected and trained on."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import yaml

from taskzoo.core.outputs import OutputFolder
from taskzoo.datamodules.keypoints import media
from taskzoo.datamodules.keypoints.deeplabcut import DRAFTS, DRAFTS_SCORER, FRAMES_FOLDER, TO_OUR_PIXELS
from taskzoo.datamodules.keypoints.drawing import as_image
from taskzoo.datamodules.keypoints.labels import BOX_FILL
from taskzoo.io.files import OUTPUT_MARKER, atomic_write
from taskzoo.io.images import Appearance, jpeg, read_appearance, write_pixels
from taskzoo.io.stems import fit_stems
from taskzoo.tasks.keypoints.findings import Findings, Namer
from taskzoo.tasks.keypoints.outputs.results import Result
from taskzoo.tasks.keypoints.outputs.tables import rounded, write_json

JPEG_SUFFIXES = (".jpg", ".jpeg")


class Still(NamedTuple):
    """An image to correct. `rows` are the objects' rows in `result`, or that of a video's frame."""

    folder: str
    name: str
    result: Result
    rows: Sequence[int]


def choose_stills(results: Sequence[Result], frames_per_video: int) -> list[Still]:
    """Return every image, and the least confident frame from each of so many equal parts of each video."""
    places = [result.stem if result.is_video else _folder_of(result.stem) for result in results]
    # DeepLabCut has one level of folders, and validation holds out whole ones.
    wanted = {
        (place, result.is_video): place.replace("/", "_")
        for place, result in zip(places, results, strict=True)
    }
    folders = dict(zip(wanted, fit_stems(list(wanted.values()), ["{}"]), strict=True))
    stills = []
    for place, result in zip(places, results, strict=True):
        folder = folders[place, result.is_video]
        numbers = np.arange(len(result.peaks))
        if not result.is_video:
            suffix = result.file.suffix if _stays_jpeg(result) else ".png"
            stills.append(Still(folder, PurePosixPath(result.stem).name + suffix, result, numbers.tolist()))
            continue
        confidence = result.peaks[..., 2].mean(1)
        for part in np.array_split(numbers, min(frames_per_video, len(numbers))):
            row = int(part[confidence[part].argmin()])
            stills.append(Still(folder, f"img{result.frames[row]:06d}.png", result, [row]))
    return stills


def _folder_of(stem: str) -> str:
    return stem.rpartition("/")[0] or "images"


def _stays_jpeg(result: Result) -> bool:
    """Tools disagree on whether to obey an EXIF rotation, so a rotated photo is written upright, as a PNG."""
    if result.file.suffix.lower() not in JPEG_SUFFIXES or result.medium.orientation > 1:
        return False
    with result.file.open("rb") as file:
        return file.read(len(jpeg.START)) == jpeg.START


def _write_image(path: Path, still: Still) -> None:
    """Write the pixels that the network saw, and how to show them. Other metadata is dropped, as labels get shared."""
    file = still.result.file
    if path.suffix.lower() in JPEG_SUFFIXES:
        with atomic_write(path, durable=False) as temporary:
            temporary.write_bytes(jpeg.without_metadata(file.read_bytes()))
        return
    frame = still.result.frames[still.rows[0]] if still.result.is_video else 0
    pixels, alpha, _ = picture = media.read(file, frame)
    if pixels.dtype.kind == "f":
        pixels, alpha = np.asarray(as_image(picture._replace(alpha=None))), None
    write_pixels(path, pixels, alpha, read_appearance(file) if media.is_plain_image(file) else Appearance())


def write_coco(folder: OutputFolder, stills: Sequence[Still], namer: Namer) -> None:
    """Write coco/annotations.json and coco/images. An input's own ids are kept, so that COCOeval can match them."""
    folder.path(f"coco/{OUTPUT_MARKER}").touch()
    images = []
    annotations: list[dict[str, Any]] = []
    for number, still in enumerate(stills, 1):
        name = f"{still.folder}/{still.name}".removeprefix("images/")
        _write_image(folder.path(f"coco/images/{name}"), still)
        height, width = still.result.medium.size
        for row in still.rows:
            origin = still.result.origin(row)
            entry: dict[str, Any] = {
                "id": len(annotations) + 1,
                "image_id": number,
                "category_id": 1,
                "score": 1.0,
            }
            entry |= origin.coco_fields or {}
            findings = still.result.findings(row)
            entry |= {"bbox": origin.box or [0, 0, width, height], "area": _area(origin.box, findings)}
            annotations.append(_annotation(entry, findings, namer.points))
        images.append(
            {"id": annotations[-1]["image_id"], "file_name": name, "width": width, "height": height}
        )
    skeleton = [[namer.points.index(end) + 1 for end in bone] for bone in namer.skeleton]
    categories = [
        {"id": key, "name": f"object_{key}", "keypoints": namer.points, "skeleton": skeleton}
        for key in dict.fromkeys(each["category_id"] for each in annotations)
    ]
    contents = {"images": images, "annotations": annotations, "categories": categories}
    write_json(folder.path("coco/annotations.json"), {"info": {"description": "model-labelled"}} | contents)


def _area(box: Sequence[float] | None, findings: Findings) -> float:
    """Estimate an object's area from its box, or else from its points. The image's area would inflate OKS."""
    lines = [line for each in findings.found.values() for line in each]
    sides = box[2:] if box else np.ptp(np.concatenate(lines), axis=0) if lines else (0, 0)
    return round(BOX_FILL * float(sides[0] * sides[1]), 2)


def _annotation(entry: dict[str, Any], findings: Findings, names: Sequence[str]) -> dict[str, Any]:
    triples = [
        [*findings.found[name][0][0].round(2).tolist(), 2] if name in findings.found else [0, 0, 0]
        for name in names
    ]
    confidence = float(np.nan_to_num([findings.shapes[name].confidence for name in names]).mean())
    return entry | {
        "keypoints": [value for triple in triples for value in triple],
        "num_keypoints": sum(name in findings.found for name in names),
        "iscrowd": 0,
        "score": round(entry["score"] * confidence, 4),
    }


def write_deeplabcut(folder: OutputFolder, stills: Sequence[Still], namer: Namer) -> None:
    """Write a project into dlc/, with each video's whole track in dlc/videos as DeepLabCut's analysis would."""
    folder.path(f"dlc/{OUTPUT_MARKER}").touch()
    most = max(len(still.rows) for still in stills)
    individuals = [f"individual{number + 1}" for number in range(most)]
    by_folder = defaultdict(list)
    for still in stills:
        _write_image(folder.path(f"dlc/{FRAMES_FOLDER}/{still.folder}/{still.name}"), still)
        by_folder[still.folder].append(still)
    for name, members in by_folder.items():
        table = folder.path(f"dlc/{FRAMES_FOLDER}/{name}/{DRAFTS}")
        rows = (_label_row(still, namer.points, most) for still in members)
        _write_table(table, 3, individuals, namer.points, ("x", "y"), rows)
        if (result := members[0].result).is_video:
            track = (
                [number, *_track_cells(each, namer.points)]
                for number, each in zip(result.frames, result, strict=True)
            )
            table = folder.path(f"dlc/videos/{name}DLC_{DRAFTS_SCORER}.csv")
            _write_table(table, 1, individuals[:1], namer.points, ("x", "y", "likelihood"), track)
    with atomic_write(folder.path("dlc/config.yaml")) as temporary:
        settings = _project(folder.root.absolute() / "dlc", individuals, list(by_folder), namer)
        temporary.write_text(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), encoding="utf-8")


def _position(findings: Findings, name: str) -> list[float | None]:
    return [rounded(value - TO_OUR_PIXELS, 2) for value in findings.shapes[name].points[0]]


def _label_row(still: Still, names: Sequence[str], individuals: int) -> list[Any]:
    cells: list[float | None] = []
    for findings in map(still.result.findings, still.rows):
        for name in names:
            cells += _position(findings, name) if name in findings.found else [None, None]
    return [
        FRAMES_FOLDER,
        still.folder,
        still.name,
        *cells,
        *[None] * (2 * len(names) * individuals - len(cells)),
    ]


def _track_cells(findings: Findings, names: Sequence[str]) -> list[float | None]:
    return [
        cell
        for name in names
        for cell in (*_position(findings, name), rounded(findings.shapes[name].confidence, 3))
    ]


def _write_table(
    path: Path,
    index_width: int,
    individuals: Sequence[str],
    names: Sequence[str],
    coordinates: Sequence[str],
    rows: Iterable[Sequence[Any]],
) -> None:
    """DeepLabCut compares these names with its config's, so they get none of `write_csv`'s guards for spreadsheets."""
    columns = [
        (DRAFTS_SCORER, one, name, axis) for one in individuals for name in names for axis in coordinates
    ]
    titles = ("scorer", "individuals", "bodyparts", "coords")
    with (
        atomic_write(path) as temporary,
        temporary.open("w", newline="", encoding="utf-8", errors="replace") as file,
    ):
        writer = csv.writer(file)
        for title, cells in zip(titles, zip(*columns, strict=True), strict=True):
            if title != "individuals" or len(individuals) > 1:
                writer.writerow([title, *[""] * (index_width - 1), *cells])
        writer.writerows(rows)


def _project(path: Path, individuals: list[str], videos: Sequence[str], namer: Namer) -> dict[str, Any]:
    parts: dict[str, Any] = {"bodyparts": namer.points}
    if len(individuals) > 1:
        parts = {"individuals": individuals, "uniquebodyparts": [], "multianimalbodyparts": namer.points}
        parts["bodyparts"] = "MULTI!"
    return {
        "Task": "predictions",
        "scorer": DRAFTS_SCORER,
        "multianimalproject": len(individuals) > 1,
        "project_path": str(path),
        "video_sets": {
            f"videos/{name}.mp4": {} for name in videos
        },  # DeepLabCut finds the folders by these names
        **parts,
        "skeleton": [list(bone) for bone in namer.skeleton],
        "pcutoff": namer.min_confidence,
        "dotsize": 6,
        "colormap": "rainbow",
    }
