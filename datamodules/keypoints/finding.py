"""Lists the DataModule's items: the labelled ones under a folder, and those that `predict` works on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from taskzoo.datamodules.keypoints import remarks, spacing
from taskzoo.datamodules.keypoints.animals.grouping import whole_frames
from taskzoo.datamodules.keypoints.animals.tracks import with_tracks
from taskzoo.datamodules.keypoints.boxes import list_boxes
from taskzoo.datamodules.keypoints.formats import label_files
from taskzoo.datamodules.keypoints.formats.context import Context
from taskzoo.datamodules.keypoints.formats.handles import join_handles
from taskzoo.datamodules.keypoints.formats.image_finder import ImageFinder
from taskzoo.datamodules.keypoints.framing import choose_framing, one_per_image, with_boxes
from taskzoo.datamodules.keypoints.inputs import list_inputs
from taskzoo.datamodules.keypoints.labels import KeypointItem
from taskzoo.datamodules.keypoints.sources import Groupings
from taskzoo.errors import UserError

if TYPE_CHECKING:
    from taskzoo.datamodules.keypoints.module import KeypointData

Splits = dict[str, list[KeypointItem]]


@dataclass
class LabelledFolders:
    """Reads the folders of one listing. It is dropped afterwards, or every loader worker would carry their files."""

    finders: list[ImageFinder] = field(default_factory=list)
    cines: dict[tuple[Path, str], int] = field(default_factory=dict)

    def read(self, data: "KeypointData", root: Path) -> Splits:
        labels_file = data.labels_file if root == (data.root or root) else None
        self.finders.append(finder := ImageFinder(label_files.labelled_folder(root, data.format), data.notes))
        context = Context(
            finder,
            data.schema,
            data.report,
            data.notes,
            numbered=data.neighbour_offset > 0,
            listing_rules=data.listing_rules,
            split_names=data.split_names,
            finds_animals=bool(data.animals),
        )
        found = label_files.read_folder(context, labels_file, data.format)
        items = [item for each in found.values() for item in each]
        if context.uses_all_fields and not data.animals:
            items = join_handles(items, data.schema, data.keypoint_names or ())
        if data.chambers and items:
            items = self._in_cines(items, root, data)
        if data.framing == "auto":
            data.framing = choose_framing(items, data.notes)
        calibrator = _calibrator(data, [root])
        rest = iter(items)  # the steps above keep the items' order, so each split takes its own back
        return {
            split: calibrator.calibrate(_framed(data, list(islice(rest, len(each)))))
            for split, each in found.items()
        }

    def _in_cines(self, items: list[KeypointItem], root: Path, data: "KeypointData") -> list[KeypointItem]:
        """Number the frames' cines, which are what validation takes for a video."""
        videos = Groupings(items, root, data.neighbour_offset > 0).chosen(data.group_by).sources
        return [
            replace(item, cine=self.cines.setdefault((root, item.video or video), len(self.cines)))
            for item, video in zip(items, videos, strict=True)
        ]

    def note_unused(self, data: "KeypointData", items: Iterable[KeypointItem]) -> None:
        remarks.on_images(self.finders, (item for item in items if item.files), data.notes)


def _framed(data: "KeypointData", items: list[KeypointItem]) -> list[KeypointItem]:
    """Return the labelled items that suit the framing."""
    if data.animals:
        return whole_frames(items, data.keypoint_names or data.schema.names, data.notes)
    if data.framing != "box":
        return one_per_image(items, data.framing, data.report)
    if data.image_is_box or data.is_lenient:
        return items
    advice = "Use labels with boxes, or train on whole images with task.framing=fit."
    return with_boxes(items, data.notes, advice)


def _calibrator(data: "KeypointData", folders: Iterable[Path]) -> spacing.Calibrator:
    found = dict.fromkeys(table for folder in folders for table in spacing.find_tables(folder))
    table = spacing.SpacingTable([data.spacing_file] if data.spacing_file else found)
    of_run = data.trained_on.get("pixel_spacing") or {}
    return spacing.Calibrator(data.pixel_spacing, of_run, table, data.notes, data.is_lenient)


def items_to_predict(data: "KeypointData", inputs: Sequence[Path]) -> list[KeypointItem]:
    if not any(path.suffix.lower() == ".json" for path in inputs):
        items = list_inputs(inputs, data.report, data.predict_options)
    elif len(inputs) == 1 and data.framing == "box":
        items = list_boxes(
            inputs[0], data.root, data.labels_file, data.min_box_score, data.report, data.notes
        )
    else:
        raise UserError("input: a COCO file of boxes must be the only input, and needs task.framing=box.")
    if data.framing == "box" and not data.image_is_box:
        items = with_boxes(items, data.notes, "Give a COCO file or a detector's list of boxes as the input.")
    if data.animals and data.tracks_file:
        items = with_tracks(items, data.tracks_file)
    folders = dict.fromkeys(path if path.is_dir() else path.parent for path in inputs)
    return [_with_neighbours(data, item) for item in _calibrator(data, folders).calibrate(items)]


def _with_neighbours(data: "KeypointData", item: KeypointItem) -> KeypointItem:
    """List all files that decide a still's result, so that a resumed `predict` sees them change."""
    neighbours = () if item.is_clip else tuple(filter(None, data.reader.neighbours(item)))
    return replace(item, files=item.files + neighbours) if neighbours else item
