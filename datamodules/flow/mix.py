"""`data.mix`: several data sets in one run, each repeated by its weight, as in RAFT's later stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any

from pydantic import Field

from taskzoo.core.annotations import check_kind
from taskzoo.datamodules.flow.frame_pairs import Format, SintelPass
from taskzoo.errors import UserError, suggestion

MAX_ZOOM_POWER = 3


@dataclass(frozen=True)
class MixedSet:
    """One data set. None leaves a choice to the key of that name in `data`."""

    #: Relative to `data.root`, or absolute.
    folder: str
    #: How often each of its pairs comes up in an epoch.
    weight: Annotated[int, Field(ge=1, le=1000)] = 1
    format: Format | None = None
    sintel_pass: SintelPass | None = None
    zoom: Sequence[float] | None = None


def parse_mix(mix: Mapping[str, Any]) -> dict[str, MixedSet]:
    """Return the parts by name. An entry is a weight, a dict of `MixedSet`'s fields, or None to leave it out."""
    return {str(name): _part(str(name), entry) for name, entry in mix.items() if entry is not None}


def _part(name: str, entry: Any) -> MixedSet:
    key = f"data.mix.{name}"
    if "/" in name:
        raise UserError(f"{key}: a name cannot hold a slash. Give the path as its folder.")
    values: dict[str, Any] = {"folder": name, **(entry if isinstance(entry, Mapping) else {"weight": entry})}
    kinds = {field.name: field.type for field in fields(MixedSet)}
    for field, value in values.items():
        if field not in kinds:
            raise UserError(f"{key}.{field} is not a key. {suggestion(field, kinds)}")
        check_kind(f"{key}.{field}", value, kinds[field])
    part = MixedSet(**values)
    if part.zoom is not None:
        parse_zoom(f"{key}.zoom", part.zoom)
    return part


def parse_zoom(key: str, zoom: Sequence[float]) -> tuple[float, float]:
    if len(zoom) != 2 or not -MAX_ZOOM_POWER <= zoom[0] <= zoom[1] <= MAX_ZOOM_POWER:
        raise UserError(
            f"{key}={list(zoom)} must be the least and the most power of two, from {-MAX_ZOOM_POWER} to "
            f"{MAX_ZOOM_POWER}, as in [-0.2,0.6]."
        )
    return zoom[0], zoom[1]
