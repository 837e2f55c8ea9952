"""What the keypoints task receives. Positions are (x, y) in pixels of the upright source image."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from torch import Tensor

from taskzoo.datamodules.keypoints.labels import Annotation, Array, Origin
from taskzoo.io.dicom import Region


class FrameLabels(NamedTuple):
    """All the animals of a frame."""

    poses: Array  # A x K x 2; NaN for points without a position
    individuals: Sequence[str | None]
    video: str | None
    number: int | None  # of the frame in that video
    unlabelled: Array  # n x 4: the boxes of crowds and of animals without points

    @property
    def has_tracks(self) -> bool:
        names = set(self.individuals) - {None}
        return self.number is not None and len(names) == len(self.individuals)


class Tracked(NamedTuple):
    """An animal that another tracker has found, at the middle of its box."""

    individual: int
    x: float
    y: float


class Truth:
    """One sample's labels that fit no tensor. It is no dataclass, as Lightning would search one for tensors.

    Args:
        shapes: by keypoint name, each instance as a polyline. A point has one vertex.
        source: tells images apart, since several objects may share one.
        annotation: the object, for COCO labels.
        ignored: the image's crowds and objects without keypoints.
        cine: a number that the frames of one recording share.
    """

    def __init__(
        self,
        shapes: dict[str, list[Array]],
        source: str = "",
        annotation: Annotation | None = None,
        ignored: tuple[Annotation, ...] = (),
        cine: int | None = None,
    ) -> None:
        self.shapes = shapes
        self.source = source
        self.annotation = annotation
        self.ignored = ignored
        self.cine = cine
        #: Under `task.animals`, where the others describe only the frame's first animal.
        self.frame: FrameLabels | None = None


class Canvas(Protocol):
    """One input of a large frame, which gives its pixels a window at a time."""

    #: Height and width. Only samples that agree in `shape` are batched together.
    shape: tuple[int, int]

    def window(self, rows: slice, columns: slice) -> Tensor:
        """Return that part of the input, as (3 or 9) x height x width in -0.5..0.5."""


class KeypointInput(NamedTuple):
    """An image or a video's frame, without labels."""

    name: list[str]
    seed: Tensor
    #: N x (3 or 9) x H x W in -0.5..0.5; for large frames, a Canvas of that for each.
    #: Under `task.animals`, N x H x W x C as the frames are stored, since the task scales and crops them.
    image: Tensor | list[Canvas]
    to_source: Tensor  # N x 2 x 3: from positions in `image` to the source image
    frame_size: Tensor  # N x 2: the source image's width and height
    spacing: Tensor  # N x 2: mm per source pixel along x and y; NaN if unknown
    file: list[Path]
    origin: Sequence[Origin | None] | None = None  # None for whole images
    regions: Sequence[Sequence[Region]] = ()  # an ultrasound frame's, which replace its `spacing`
    tracked: Sequence[Sequence[Tracked]] | None = None  # from `data.tracks_file`


class KeypointBatch(NamedTuple):
    """A labelled image. K counts all keypoints, and L those that the loss covers."""

    name: list[str]
    seed: Tensor
    image: Tensor  # this and the next three as in KeypointInput
    to_source: Tensor
    frame_size: Tensor
    spacing: Tensor
    region: Tensor  # N x 4: x, y, width and height of the object's box, or else of the frame
    points: Tensor  # N x K x 2; NaN for curves and for points without a position
    absent: Tensor  # N x K bool: labelled as not in the image
    cut: Tensor  # N: how many labels lie wholly or partly outside `image`
    known: Tensor  # N x L bool: labelled with a position or as absent
    targets_quarter: Tensor  # N x L x H/4 x W/4 uint8, where 255 means 1
    targets_half: Tensor  # N x L x H/2 x W/2
    weights_quarter: Tensor  # N x 1 x H/4 x W/4 uint8; empty unless the sum loss is used
    weights_half: Tensor  # N x 1 x H/2 x W/2
    truth: list[Truth]
    # Under `task.animals`, the fields above are of a crop around one animal, and these are added.
    centre_image: Tensor | None = None  # N x 3 x 128 x 128: a wider view
    #: N x 2 x 32 x 32 uint8: the centres in it, and 1 where a cell counts.
    centre_targets: Tensor | None = None
    frame: Tensor | None = None  # N x H x W x C as stored; not in training
