"""What the inversion task asks of a model. Only `Encoder` is required."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from torch import Tensor


class Encoder(Protocol):
    """Any module that turns images into whole W+ codes. The task adds no average to them.

    Constructor arguments named `n_styles`, `style_dim`, `generator` and `generator_hash` get the generator's values.
    """

    def forward(self, image: Tensor) -> Tensor:
        """Map N x 3 x H x W, RGB in -1..1, to N x `n_styles` x `style_dim` of the generator."""


class Iterates(Protocol):
    """An encoder that corrects its own codes `passes` times, as ReStyle does. The task draws the images between."""

    passes: int

    def forward(self, image: Tensor, codes: Tensor | None) -> Tensor:
        """Return better codes. `image` is N x 6 x H x W: the target, then what `codes` draw. None is the average."""


class HasDeltas(Protocol):
    """An encoder that is trained in stages, as e4e is."""

    #: A buffer of one integer, which the task sets. Only styles 1 to this may differ from style 0.
    active_deltas: Tensor


class StatesStyleLength(Protocol):
    """Needed by `task.losses.gan`, whose discriminator reads single styles."""

    style_dim: int


class StatesInputSize(Protocol):
    """Lets the task check `image_size` against the longest side that the model takes."""

    input_size: int


class StatesCodeShape(Protocol):
    """Lets the task refuse weights that were made for a generator of another size, before any image is run."""

    def code_shape(self, state: Mapping[str, Tensor]) -> Sequence[int] | None:
        """Return the number and length of the styles that `state` gives, or None if it is another network's."""


class Initialises(Protocol):
    """Needed by `task.init`."""

    def initialise(self, scheme: str) -> None:
        """Draw new weights by the named scheme."""


class LoadsTrunk(Protocol):
    """Needed by `task.trunk_start`."""

    def load_trunk(self, source: str, file: str | Path | None) -> None:
        """Start the trunk from `arcface` or `imagenet` weights. `file` is None if the user named none."""


class StartsFromAverage(Protocol):
    """Used by `task.start_from_average`. A model without it has to learn the average."""

    def start_from(self, average: Tensor) -> None:
        """From now on, add the generator's `average`, one style long, to the codes. Keep it in a buffer."""


class StatesIfNew(Protocol):
    """With `is_new` false, the task keeps the model's weights and calls none of the three methods above."""

    is_new: bool
