"""Reads and checks `task.chambers`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from taskzoo.errors import UserError, check_within, suggestion
from taskzoo.measures.beats import MIN_FOUND

NOTICE = "Research software, not a medical device. Not for diagnosis or treatment."
#: The length across each of Unity's contours.
DIAMETERS = {"curve-lv-endo": "lvid"}


class Chamber(NamedTuple):
    """An entry of `task.chambers`."""

    contour: str | None = None  # a curve from one hinge of the valve to the other
    diameter: str | None = None  # a length, for the fractional shortening
    biplane: Sequence[str] = ()  # the two words by which the names of one heart's two views differ
    min_confidence: float = 0.3  # stricter than the task's, as a wrong figure is worse than none
    min_found: float = MIN_FOUND  # the share of a cine's frames in which it must be found


def choose_chambers(
    given: Mapping[str, Any] | None, curves: Collection[str], lengths: Collection[str], has_animals: bool
) -> dict[str, Chamber]:
    """An entry of None is left out, which turns off a chamber that the weights or the experiment name."""
    chambers = {
        str(name): _chamber(f"task.chambers.{name}", fields, curves, lengths)
        for name, fields in (given or {}).items()
        if fields is not None
    }
    if chambers and has_animals:
        raise UserError("task.chambers measures one heart in a frame. Leave it out, or task.animals.")
    return chambers


def _chamber(key: str, fields: Any, curves: Collection[str], lengths: Collection[str]) -> Chamber:
    if not isinstance(fields, Mapping):
        raise UserError(f"{key}={fields} must name the chamber's curve, as in '{key}={{contour: endo}}'.")
    for field in map(str, fields):
        if field not in Chamber._fields:
            raise UserError(f"{key}.{field} is not a key. {suggestion(field, Chamber._fields)}")
    stated = Chamber(**{field: value for field, value in fields.items() if value is not None})
    contour = _among(f"{key}.contour", stated.contour, curves, "curves")
    diameter = _among(f"{key}.diameter", stated.diameter, lengths, "task.lengths")
    if contour is None and diameter is None:
        raise UserError(f"{key} needs a contour or a diameter, as in '{key}={{contour: endo}}'.")
    if "diameter" not in fields and DIAMETERS.get(str(contour)) in lengths:
        diameter = DIAMETERS[str(contour)]
    is_list = isinstance(stated.biplane, Sequence) and not isinstance(stated.biplane, str)
    views = [str(word).lower() for word in stated.biplane] if is_list else [""]
    if views and not (contour and len(views) == len(set(views)) == 2 and all(views)):
        raise UserError(
            f"{key}.biplane={stated.biplane} needs a contour, and the two words by which the names of a heart's "
            "two views differ, as in [a4c,a2c]."
        )
    for field in ("min_confidence", "min_found"):
        if not isinstance(share := getattr(stated, field), int | float):
            raise UserError(f"{key}.{field}={share} must be a number from 0 to 1.")
        check_within(f"{key}.{field}", share, 0, 1)
    return stated._replace(contour=contour, diameter=diameter, biplane=views)


def _among(key: str, name: object, known: Collection[str], kind: str) -> str | None:
    if name is not None and str(name) not in known:
        advice = suggestion(str(name), known) if known else "There are none."
        raise UserError(f"{key}: {name} is not among the {kind}. {advice}")
    return None if name is None else str(name)
