"""The entries of `task.edits`, and the directions that they name."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor

from taskzoo.core.annotations import check_finite, check_kind
from taskzoo.core.kernels import plain_float32
from taskzoo.errors import UserError, check_choice, check_within
from taskzoo.models.stylegan2 import StyleGAN2
from taskzoo.models.stylegan2.directions import Direction, principal_components, read_directions, sefa
from taskzoo.tasks.inversion.results import Edited

METHODS = ("sefa", "pca")
EXAMPLE = "{file: age.pt, amounts: [-3, 3]}"
#: An edit's name is used for a folder, so it must be valid on every system.
NAME = re.compile(r'(?![. ])[^/\\:*?"<>|{}\x00-\x1f]{1,60}(?<![. ])')
Amounts = Annotated[Sequence[Annotated[float, Field(ge=-1e4, le=1e4)]], Field(min_length=1, max_length=64)]


@dataclass(frozen=True)
class Edit:
    """Which direction to take, and how far.

    Args:
        amounts: How far. Each gives one picture.
        file: A file of directions.
        method: Or how to compute them from the generator: `sefa` or `pca`.
        component: Which of several directions, from 0.
        layers: The styles that move. None is all.
    """

    amounts: Amounts = ()
    file: str | Path | None = None
    method: str | None = None
    component: int = 0
    layers: Annotated[Sequence[int], Field(min_length=1)] | None = None

    def check(self, key: str) -> None:
        """Refuse what is wrong for any generator. `key` is the edit's place in the config."""
        if (self.file is None) == (self.method is None):
            raise UserError(
                f"{key} needs either a file or a method ({' or '.join(METHODS)}), as in {EXAMPLE}."
            )
        if self.method is not None:
            check_choice(f"{key}.method", self.method, METHODS)

    def direction(self, key: str, generator: StyleGAN2) -> Direction:
        """Read or compute the direction."""
        self.check(key)
        layers = range(generator.n_styles) if self.layers is None else self.layers
        for layer in layers:
            check_within(f"{key}.layers", layer, 0, generator.n_styles - 1)
        if self.file is not None:
            try:
                found = read_directions(self.file, generator)
            except UserError as error:
                raise UserError(f"{key}.file: {error}") from None
        else:
            found = (
                sefa(generator, sorted(set(layers)))
                if self.method == "sefa"
                else principal_components(generator)
            )
        check_within(f"{key}.component", self.component, 0, len(found) - 1)
        return found[self.component].within(layers)


class Editor:
    """Makes the edits of `task.edits`. An entry that is null is left out."""

    def __init__(self, edits: Mapping[str, Any] | None) -> None:
        self.edits = {name: _parse(name, each) for name, each in (edits or {}).items() if each is not None}
        self._directions: dict[str, Direction] = {}

    def find_directions(self, generator: StyleGAN2) -> None:
        """Read or compute each direction, the first time that this is called."""
        if self.edits and not self._directions:
            with plain_float32(generator.latent_avg.device):
                self._directions = {
                    name: edit.direction(f"task.edits.{name}", generator) for name, edit in self.edits.items()
                }

    def apply(self, codes: Tensor, decode: Callable[[Tensor], Tensor]) -> dict[str, list[Edited]]:
        """Return each edit's result at each of its amounts."""
        return {
            name: [
                Edited(amount, decode(moved := direction.move(codes, amount)), moved)
                for amount in self.edits[name].amounts
            ]
            for name, direction in self._directions.items()
        }


def _parse(name: str, settings: object) -> Edit:
    key = f"task.edits.{name}"
    if not NAME.fullmatch(str(name)):
        raise UserError(f"{key}: this name cannot be a folder's. Use a short one of letters, digits and _.")
    if not isinstance(settings, Mapping):
        raise UserError(f"{key}={settings} must be a dict, as in {EXAMPLE}.")
    kinds = {each.name: each.type for each in fields(Edit)}
    for entry, value in settings.items():
        check_choice(key, entry, kinds)
        check_finite(f"{key}.{entry}", value)
        check_kind(f"{key}.{entry}", value, kinds[entry])
    edit = Edit(**settings)
    edit.check(key)
    if not edit.amounts or len({f"{amount:+g}" for amount in edit.amounts}) < len(edit.amounts):
        raise UserError(f"{key}.amounts must list one or more different numbers, as in {EXAMPLE}.")
    return edit
