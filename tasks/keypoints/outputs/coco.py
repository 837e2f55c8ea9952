"""Writes drafts with their images as COCO labels, to be corrected and trained on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from taskzoo.core.outputs import OutputFolder
from taskzoo.datamodules.keypoints.formats.figures import box_between
from taskzoo.datamodules.keypoints.labels import BOX_FILL
from taskzoo.io.files import OUTPUT_MARKER
from taskzoo.tasks.keypoints.findings import Findings
from taskzoo.tasks.keypoints.outputs.drafts import Drafts
from taskzoo.tasks.keypoints.outputs.tables import write_json


def write_project(folder: OutputFolder, drafts: Drafts) -> None:
    """Write coco/annotations.json and coco/images. An input's own ids are kept, so that COCOeval can match them."""
    folder.path(f"coco/{OUTPUT_MARKER}").touch()
    namer = drafts.namer
    images = []
    annotations: list[dict[str, Any]] = []
    for number, still in enumerate(drafts.stills, 1):
        name = f"{still.folder}/{still.name}".removeprefix("images/")
        still.save(folder.path(f"coco/images/{name}"))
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
            findings = still.findings(row)
            box = origin.box or [0, 0, width, height]
            if still.result.individuals is not None and findings.found:
                points = np.concatenate([lines[0] for lines in findings.found.values()])
                box = box_between(points).round(2).tolist()
            entry |= {"bbox": box, "area": _area(origin.box, findings)}
            annotations.append(_annotation(entry, findings, namer.points))
        image_id = annotations[-1]["image_id"] if still.rows else number
        images.append({"id": image_id, "file_name": name, "width": width, "height": height})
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
