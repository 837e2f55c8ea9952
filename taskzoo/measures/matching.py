"""How well a flow leads from the pattern of one frame to that of the other, which needs no true flow."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

#: At least this much of a window must have values in both frames.
LEAST_SHARE = 0.1


def local_correlation(
    first: ArrayLike, second: ArrayLike, flow: ArrayLike, window: int
) -> NDArray[np.float32]:
    """Correlate the detail of `first` in the window around each pixel with that of `second` where the flow leads.

    The frames are H x W, with NaN where they lack a value, and the flow is 2 x H x W. The answer is NaN where
    there is too little to compare.
    """
    before = np.asarray(first, np.float32)
    ends = np.indices(before.shape, np.float32) + np.asarray(flow, np.float32)[::-1]
    after = ndimage.map_coordinates(np.asarray(second, np.float32), ends, order=1, cval=np.nan)
    known = np.isfinite(before) & np.isfinite(after)

    def local_mean(values: Any) -> Any:
        return ndimage.uniform_filter(np.where(known, values, np.float32(0)), window, mode="mirror")

    with np.errstate(divide="ignore", invalid="ignore"):
        share = local_mean(np.float32(1))
        before, after = (each - local_mean(each) / share for each in (before, after))
        correlation = local_mean(before * after) / np.sqrt(local_mean(before**2) * local_mean(after**2))
    return np.where(share >= LEAST_SHARE, correlation, np.float32("nan"))
