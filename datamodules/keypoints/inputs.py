"""Lists what `predict` works on: images, or the boxes of a COCO file."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from taskzoo.datamodules.keypoints.coco import read_coco
from taskzoo.datamodules.keypoints.context import Context
from taskzoo.datamodules.keypoints.frames import ImageFinder
from taskzoo.datamodules.keypoints.labels import KeypointItem, Schema
from taskzoo.datamodules.keypoints.notes import Notes
from taskzoo.errors import Report, UserError
from taskzoo.io.files import name_inputs
from taskzoo.io.images import IMAGE_SUFFIXES
from taskzoo.io.stems import fit_stems
from taskzoo.io.text import read_json

log = logging.getLogger(__name__)

#: What `predict` writes for each input, and for all together. The inputs' names must suit them.
OVERLAY = "{}_overlay.png"
TABLES = ("labels.json", "keypoints.csv", "lengths.csv")


def list_inputs(
    inputs: Sequence[Path], framing: str, root: Path | None, report: Report, notes: Notes
) -> list[KeypointItem]:
    """Return an item for each image, or for each box if the input is a COCO file."""
    if not any(path.suffix.lower() == ".json" for path in inputs):
        if inputs and framing == "box":
            log.warning(
                "These weights expect a box around each object, so each image is taken as one box. "
                "To give boxes, name a COCO file as the input."
            )
        named = name_inputs(inputs, IMAGE_SUFFIXES, [OVERLAY], TABLES)
        return [KeypointItem(name, name, (file,), labelled_as="upright") for name, file in named]
    file = inputs[0]
    if len(inputs) > 1 or framing != "box":
        raise UserError("input: a COCO file of boxes must be the only input, and needs task.framing=box.")
    folder = file.absolute().parent
    finder = ImageFinder(root or (folder.parent if folder.name.lower() == "annotations" else folder), notes)
    items = read_coco(file, read_json(file), Context(finder, Schema(), report, notes), unlabelled=True)
    stems: dict[str, None] = {}
    for item in items:
        number = "".join(filter(str.isalnum, item.name.rsplit("#", 1)[1]))
        stem = f"{item.files[0].stem}_{number}"
        while stem in stems:
            stem += f"_{len(stems)}"
        stems[stem] = None
    fitted = fit_stems(list(stems), [OVERLAY], TABLES)
    return [replace(item, name=stem) for item, stem in zip(items, fitted, strict=True)]
