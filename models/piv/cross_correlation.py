"""Classical PIV: cross-correlation in ever smaller windows, with the second frame deformed between passes."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.core.arguments import RemembersArguments
from taskzoo.core.bounds import MAX_STAGES, bounded
from taskzoo.models.piv.matching import CELL, normalised
from taskzoo.models.raft.padding import EvenPadding
from taskzoo.models.warping import destinations, sample, share_inside, warp

Side = Annotated[int, Field(ge=8, le=512, multiple_of=2)]
#: Of the median test. At the usual 0.1 px and 2, it takes the fastest vectors of a small vortex for outliers.
NOISE = 0.4
THRESHOLD = 3


class CrossCorrelation(nn.Module, RemembersArguments):
    """Flow in pixels (x, then y) from `first` to `second`, interpolated between the last windows' centres.

    Args:
        windows: The side of each pass's windows, which overlap by half. A pass finds up to a third of that.
    """

    needs_no_weights = True

    @bounded("model")
    def __init__(
        self,
        windows: Annotated[Sequence[Side], Field(min_length=1, max_length=MAX_STAGES)] = (64, 32, 16),
    ) -> None:
        super().__init__()
        self.windows = tuple(windows)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        padding = EvenPadding(first, CELL, levels=1)
        first, second = (
            normalised(padding.add(each.float().mean(1, keepdim=True))) for each in (first, second)
        )
        flow = torch.zeros_like(first).repeat(1, 2, 1, 1)
        pixels = destinations(flow)
        for side in self.windows:
            deformed = _windows(first * share_inside(flow), side), _windows(warp(second, flow), side)
            vectors = _without_outliers(_at_centres(flow, side) + _peaks(*deformed))
            flow = sample(vectors, (pixels + 0.5) / (side // 2))
        return padding.remove(flow)


def _windows(maps: Tensor, side: int) -> Tensor:
    """Return N x C x rows x columns x `side` x `side`, centred from one corner of the map to the other."""
    step = side // 2
    below, right = (step + -length % step for length in maps.shape[2:])
    return functional.pad(maps, (step, right, step, below)).unfold(2, side, step).unfold(3, side, step)


def _at_centres(flow: Tensor, side: int) -> Tensor:
    """Return the flow at the centres of `_windows`, each of which lies between four pixels."""
    step = side // 2
    below, right = (1 + -length % step for length in flow.shape[2:])
    return functional.avg_pool2d(functional.pad(flow, (1, right, 1, below), mode="replicate"), 2, step)


def _peaks(first: Tensor, second: Tensor) -> Tensor:
    """Return the shift of each pair of windows, from a Gaussian through the peak and its neighbours."""
    side = first.shape[-1]
    spectra = torch.fft.rfft2(first[:, 0]).conj() * torch.fft.rfft2(second[:, 0])
    lags = torch.arange(-(side // 3) - 1, side // 3 + 2, device=first.device)
    planes = torch.fft.irfft2(spectra, (side, side))[..., lags[:, None], lags]
    planes = planes / planes.amax((3, 4), keepdim=True).clamp(min=1e-6)
    # The slight pull towards no shift decides for windows that are blank.
    scores = planes - 1e-6 * (lags.abs()[:, None] + lags.abs())
    inner = functional.pad(scores[..., 1:-1, 1:-1], (1, 1, 1, 1), value=-torch.inf)
    peak = inner.flatten(3).argmax(3, keepdim=True)
    logs = planes.flatten(3).clamp(min=0.01).log()
    shifts = []
    for stride in (1, len(lags)):
        before, at, after = (logs.gather(3, peak + offset) for offset in (-stride, 0, stride))
        fraction = (after - before) / (4 * at - 2 * before - 2 * after).clamp(min=1e-6)
        shifts.append(lags[peak // stride % len(lags)] + fraction.clamp(-1, 1))
    return torch.stack(shifts, 1)[..., 0]


def _without_outliers(vectors: Tensor) -> Tensor:
    """Replace what fails Westerweel and Scarano's normalised median test by its neighbours' median."""
    for _ in range(2):  # the second round mends clusters
        around = functional.pad(vectors, (1, 1, 1, 1), mode="reflect").unfold(2, 3, 1).unfold(3, 3, 1)
        neighbours = around.flatten(4)[..., [0, 1, 2, 3, 5, 6, 7, 8]]
        median = _median(neighbours)
        residuals = (vectors - median) / (_median((neighbours - median[..., None]).abs()) + NOISE)
        vectors = torch.where(residuals.square().sum(1, keepdim=True) > THRESHOLD**2, median, vectors)
    return vectors


def _median(eight: Tensor) -> Tensor:
    return eight.sort().values[..., 3:5].mean(-1)
