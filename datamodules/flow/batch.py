"""What the flow data passes around. Flow is in pixels: `first` at p matches `second` at p + flow(p)."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from taskzoo.core.items import Item
from taskzoo.io.images import Pixels

Floats = NDArray[np.float32]
#: An output's stem, and the frame's file.
Named = tuple[str, Path]

#: The `task.loss` that needs no true flow.
UNSUPERVISED = "unsupervised"
#: The formats of the items whose pairs are made anew, with exact flow.
DRAWN = ("demo", "particles")
#: What `predict` writes for a pair of photos, and for one of NetCDF frames: the flow, and its picture.
PHOTO_OUTPUTS = ("{}.flo", "{}_flow.png")
WIND_OUTPUTS = ("{}.nc", "{}_winds.png")
#: What `task.output_formats` adds for photos, and the picture of those vectors.
VECTOR_OUTPUTS = {"netcdf": "{}.nc", "openpiv": "{}.txt"}
VECTOR_PICTURE = "{}_vectors.png"
#: What `task.confidence` adds for photos.
CONFIDENCE_OUTPUTS = {"occlusion": "{}_occlusion.png", "uncertainty": "{}_uncertainty.tif"}


class FlowBatch(NamedTuple):
    name: Any
    seed: Any
    first: Tensor  # N x C x H x W in 0..1
    second: Tensor
    flow: Tensor  # N x 2 x H x W: along columns, then along rows; 0 where not valid
    valid: Tensor  # N x H x W, true where the flow is known
    wind_scale: Tensor | None  # N x 2 x H x 1, m/s per pixel of flow; None for photos and in training
    per_image: Tensor  # N, true where the benchmark averages the end-point error by image
    # The unsupervised loss reads the last two. They are None where they would make no difference.
    plain: Tensor | None = None  # N x 2 x C x H x W, both frames before they were recoloured or erased
    observed: Tensor | None = None  # N x H x W, false where a frame is padded or has no value


class FlowInput(NamedTuple):
    """Frames to predict on."""

    name: Any
    seed: Any
    first: Tensor  # as in FlowBatch
    second: Tensor
    # The rest is None for photos.
    wind_scale: Tensor | None = None
    missing: Tensor | None = None  # N x H x W on the file's own grid, true where a NetCDF frame has no value
    frame: Any = None  # each first frame's NetCDF `Frame`
    seconds: Any = None  # between the NetCDF frames


class Pair(NamedTuple):
    """One sample as H x W x C arrays. The frames have one depth, and unknown flow is NaN."""

    first: Pixels
    second: Pixels
    flow: Floats


@dataclass(frozen=True, slots=True)
class FlowItem(Item):
    """For photos, `files` are the two frames and then their flow, if there is one."""

    format: str
