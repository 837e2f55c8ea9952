"""`data.normalise`, which the DataModules of pictures share: how a run chooses it, and how weights keep it."""

import contextlib
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from taskzoo.core.bounds import bounded
from taskzoo.core.data import DataModule
from taskzoo.core.data.listing import Fact, Listing
from taskzoo.core.data.samples import BatchT
from taskzoo.core.items import ItemT
from taskzoo.errors import DataError
from taskzoo.io.images import Levels, Normalise, probe_image, read_normalised
from taskzoo.io.images.levels import PERCENTILES
from taskzoo.io.images.pixels import UINT8
from taskzoo.io.images.stacks import probe_stack

log = logging.getLogger(__name__)

#: The files of so many evenly spread samples decide for a run.
DECIDING_SAMPLES = 8


class NormalisedData(DataModule[ItemT, BatchT]):
    """Data whose deep images need not fill their type.

    Args:
        normalise: `range` takes the largest value of a file's type for white. `percentile` takes black and white
            from each file's own counts. `auto` does that for deep files that do not fill their type. Weights
            remember the choice.
        **shared: the folders, splits and loader settings of `DataModule`.
    """

    #: It stays `auto` where the files do not all agree, or none is deep. Each file then decides for itself.
    normalise = Fact[Normalise]()
    #: Whether some files are known to be normalised by their percentiles.
    has_levels = Fact[bool]()

    @bounded("data")
    def __init__(self, *, normalise: Normalise = "auto", **shared: Any) -> None:
        super().__init__(**shared)
        self.normalise = normalise
        self.has_levels = normalise == "percentile"

    def find_usable(self) -> Listing[ItemT]:
        self._follow_weights()
        listing = super().find_usable()
        if self.normalise == "auto":
            samples = list(dict.fromkeys(item.files for items in listing.items.values() for item in items))
            spread = samples[:: math.ceil(len(samples) / DECIDING_SAMPLES) or 1]
            choices = _choices(file for files in spread for file in files)
            self.has_levels = "percentile" in choices
            self.normalise = choices.pop() if len(choices) == 1 and not self.trained_on else "auto"
        return replace(listing, facts=self.listing.facts)

    def prepare_predicting(self, inputs: Sequence[Path], count: int | None = None) -> None:
        self._follow_weights()
        super().prepare_predicting(inputs, count)

    def split_record(self) -> dict[str, Any]:
        return super().split_record() | {"normalise": self.normalise}

    def _follow_weights(self) -> None:
        """Take the weights' choice. Those that record none were trained on the type's range."""
        if self.normalise == "auto" and (self.trained_on or self.listing_rules < 4):
            self.normalise = self.trained_on.get("normalise", "range")
            self.has_levels = self.normalise == "percentile"


def _choices(files: Iterable[Path]) -> set[Normalise]:
    """Return what `auto` makes of these files. An 8-bit one says nothing about deep inputs to come."""
    choices: set[Normalise] = set()
    example = ""
    for file in files:
        with contextlib.suppress(DataError):  # it is no image, or the loader will report it
            stack = probe_stack(file)
            if (stack.plane if stack else probe_image(file)).dtype == UINT8:
                choices.add("auto")
                continue
            levels = stack.levels(0, "auto") if stack else read_normalised(file, "auto")[1]
            if levels is None or levels == Levels.of_type(levels.dtype):
                choices.add("auto" if stack else "range")  # a stack's other channels may be dim
            else:
                choices.add("percentile")
                example = f"{levels.black:.4g} and {levels.white:.4g} in {file.name}"
    if example:
        log.info(
            "Deep images that do not fill their type take black and white from their percentiles %g and %g, such as "
            "%s. data.normalise=range turns that off.",
            *PERCENTILES,
            example,
        )
    return choices
