"""Distances between the features of real and of generated images."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import poly_mmd

from taskzoo.core.distributed import gather_objects

log = logging.getLogger(__name__)

TOO_FEW = "A distance needs 2 real and 2 generated images, and there are %d and %d. It is reported as NaN."


class _GivenFeatures(nn.Identity):
    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features


class FrechetDistance(FrechetInceptionDistance):
    """torchmetrics' FID, fed with features of any network: `update(features, real=...)`."""

    def __init__(self, num_features: int) -> None:
        super().__init__(feature=_GivenFeatures(num_features))
        self.orig_dtype = torch.float64  # `update` sets it, but a rank may see no sample

    def update(self, features: Tensor, real: bool) -> None:
        super().update(features.double(), real)

    def compute(self) -> Tensor:
        counts = int(self.real_features_num_samples), int(self.fake_features_num_samples)
        if min(counts) < 2:
            log.warning(TOO_FEW, *counts)
            return torch.tensor(torch.nan)
        return super().compute()


class KernelDistance(Metric):
    """KID's estimate over random subsets. torchmetrics' own draws them anew, and by order of arrival.

    Here each row has a random key of its own, so the result is the same on any batch size and device count.
    Only the `most` lowest keys are kept, which bounds memory on a large data set.
    """

    def __init__(self, subsets: int = 100, subset_size: int = 1000, most: int = 50_000) -> None:
        super().__init__()
        self.subsets = subsets
        self.subset_size = subset_size
        self.most = most
        self.rows: dict[bool, list[tuple[int, Tensor]]] = {True: [], False: []}

    def update(self, features: Tensor, keys: Sequence[int], real: bool) -> None:
        self.rows[real] += zip(keys, (row.clone() for row in features.cpu()), strict=True)
        if len(self.rows[real]) > 2 * self.most:
            self.rows[real] = self._lowest(self.rows[real])

    def compute(self) -> Tensor:
        real, generated = (
            self._lowest([row for rank in gather_objects(self._lowest(self.rows[side])) for row in rank])
            for side in (True, False)
        )
        size = min(self.subset_size, len(real), len(generated))
        if size < 2:
            log.warning(TOO_FEW, len(real), len(generated))
            return torch.tensor(torch.nan)
        generator = torch.Generator().manual_seed(0)

        def subset(rows: list[tuple[int, Tensor]]) -> Tensor:
            chosen = torch.randperm(len(rows), generator=generator)[:size].tolist()
            return torch.stack([rows[index][1] for index in chosen]).to(self.device, torch.float64)

        repeats = 1 if size == len(real) == len(generated) else self.subsets
        return torch.stack([poly_mmd(subset(real), subset(generated)) for _ in range(repeats)]).mean()

    def reset(self) -> None:
        super().reset()
        self.rows = {True: [], False: []}

    def _lowest(self, rows: list[tuple[int, Tensor]]) -> list[tuple[int, Tensor]]:
        return sorted(rows, key=lambda row: row[0])[: self.most]
