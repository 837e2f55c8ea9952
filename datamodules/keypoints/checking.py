"""Checks each sample at start-up, and describes it for the `check` command."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from taskzoo.datamodules.keypoints import drawing, remarks
from taskzoo.datamodules.keypoints.batch import KeypointBatch
from taskzoo.datamodules.keypoints.labels import KeypointItem
from taskzoo.datamodules.keypoints.phantoms import PhantomItem

if TYPE_CHECKING:
    from taskzoo.datamodules.keypoints.module import KeypointData


@dataclass
class Checker:
    """It is handed the data each time, since a DataModule may be copied."""

    #: How many labels the centred crop cuts off, for the samples that have any.
    cut_counts: dict[tuple[str, tuple[Path, ...]], int] = field(default_factory=dict)

    def check(self, data: "KeypointData", item: KeypointItem) -> None:
        if isinstance(item, PhantomItem) or item.is_clip:
            return
        for animal in item.animals[1:]:
            self.check(data, animal)
        scene, orientation = data.reader.probe(item)
        if data.schema.names:
            if not data.is_lenient:
                remarks.check_points(item, data.labeller.points)
            remarks.on_sample(item, scene, data.notes)
            remarks.on_orientation(item, scene, orientation, data.notes)
        if not data.animals and (cut := data.framer.count_cut(scene)):
            self.cut_counts[item.name, item.files] = cut

    def review_training(self, data: "KeypointData", train: Sequence[KeypointItem]) -> None:
        """Warn of keypoints that the samples never show, and of labels that the crop cuts off."""
        remarks.on_coverage(data.labeller.trained, train, data.notes)
        data.notes.say()
        remarks.on_cut_labels(
            [self.cut_counts.get((item.name, item.files), 0) for item in train], data.framing
        )


def survey(data: "KeypointData", item: KeypointItem) -> Iterator[tuple[str, str]]:
    _, scene = data.reader.read(item)
    yield from remarks.facts_of_file(item, data.normalise)
    if data.animals:
        yield "animals", str(len(scene.animals))
    else:
        yield "labels cut off by the centred crop", str(data.framer.count_cut(scene))
    if data.neighbour_offset:
        yield "neighbouring frames", str(sum(map(bool, data.reader.neighbours(item))))
    for each in scene.animals or (scene,):
        yield from remarks.facts_of_labels(each, data.labeller.names)


def draw(data: "KeypointData", sample: KeypointBatch) -> Tensor:
    """Tint the image with the targets that the loss will see."""
    colours = drawing.palette(data.labeller.names, data.schema.colours | data.colours)
    tints = [colours[name] for name in data.labeller.trained]
    return drawing.tinted(drawing.middle_frame(sample.image), sample.targets_half / 255, tints)
