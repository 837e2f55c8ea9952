"""Reads the keys that name keypoints: the names, lengths, skeleton and curves' anchors. Unity's are built in."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from taskzoo.core.protocols import offers, require
from taskzoo.errors import UserError, suggestion
from taskzoo.tasks.keypoints.protocol import StatesKeypointCount


class Route(NamedTuple):
    """How to trace one curve."""

    anchors: tuple[str, ...] = ()  # the points it passes, in order; without any it follows its ridge
    vertices: int = 31  # of the result
    exponent: int = 4  # the higher, the further the path goes round a gap
    bridge: str | None = None  # another curve, whose map may carry it over gaps
    cornered: bool = False  # two legs that meet in a corner, the first on its own anchor's side


LENGTHS = {
    "lvid": ("lv-ivs-bottom", "lv-pw-top"),
    "septum": ("lv-ivs-top", "lv-ivs-bottom"),
    "posterior_wall": ("lv-pw-top", "lv-pw-bottom"),
}
ROUTES = {
    "curve-lv-endo": Route(("mv-ant-hinge", "lv-apex-endo", "mv-post-hinge"), 51, 8, "curve-lv-endo-jump"),
    "curve-rv-endo": Route(("tv-ant-hinge", "rv-apex-endo", "tv-sep-hinge"), 62, cornered=True),
    "curve-la-endo": Route(("mv-ant-hinge", "mv-post-hinge")),
    "curve-ra-endo": Route(("tv-ant-hinge", "tv-sep-hinge")),
    "curve-lv-antsep-endo": Route(("lv-antsep-endo-apex", "ao-valve-top-inner"), 11),
    "curve-lv-antsep-rv": Route(("lv-antsep-rv-apex", "rv-bottom-inner"), 11),
    "curve-lv-post-endo": Route(("lv-post-endo-apex", "mv-post-hinge"), 11),
    "curve-lv-post-epi": Route(("lv-post-epi-apex", "lv-post-epi-base"), 11),
}


def choose_names(given: Sequence[str] | None, model: nn.Module) -> list[str]:
    """Return `task.keypoint_names` as text, or numbers from 1 if there are none."""
    if not given:
        return numbered(require(model, StatesKeypointCount, "task.keypoint_names=null").keypoint_count)
    names = [str(name) for name in given]
    count = model.keypoint_count if offers(model, StatesKeypointCount) else len(names)
    if not len(names) == len(set(names)) == count:
        raise UserError(f"task.keypoint_names must list the network's {count} different names.")
    return names


def numbered(count: int) -> list[str]:
    return [str(number) for number in range(1, count + 1)]


def named(key: str, value: Any, known: Collection[str]) -> tuple[str, ...]:
    """Return the list of keypoints in the config key `key`, refusing names that are not `known`."""
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise UserError(f"{key}={value} must be a list of keypoint names, such as [a,b].")
    for name in map(str, value):
        if name not in known:
            raise UserError(
                f"{key}: {name} is not among the keypoints it can take. {suggestion(name, known)}"
            )
    return tuple(map(str, value))


def choose_lengths(
    given: Mapping[str, Sequence[str]] | None, points: Collection[str]
) -> dict[str, tuple[str, ...]]:
    if given is None:
        return {name: ends for name, ends in LENGTHS.items() if set(ends) <= set(points)}
    if not isinstance(given, Mapping):
        raise UserError(f"task.lengths={given} must name each length's ends, as in {{width:[a,b]}}.")
    lengths = {str(name): named(f"task.lengths.{name}", ends, points) for name, ends in given.items()}
    for name, ends in lengths.items():
        if len(ends) != 2 or ends[0] == ends[1]:
            raise UserError(f"task.lengths.{name} must name two different keypoints.")
    return lengths


def choose_skeleton(given: Sequence[Sequence[str]], points: Collection[str]) -> list[tuple[str, ...]]:
    bones = [named("task.skeleton", bone, points) for bone in given]
    if any(len(bone) != 2 for bone in bones):
        raise UserError(f"task.skeleton={given} must list pairs of keypoints, as in [[a,b],[b,c]].")
    return bones


def choose_routes(
    given: Mapping[str, Sequence[str]] | None, curves: Sequence[str], points: Collection[str]
) -> dict[str, Route]:
    routes = {name: ROUTES.get(name, Route()) for name in curves}
    for name, route in routes.items():
        if not set(route.anchors) <= set(points):
            routes[name] = Route(vertices=route.vertices)
    if not isinstance(given, Mapping | None):
        raise UserError(
            f"task.curve_anchors={given} must name each curve's anchors, as in {{outline:[a,b]}}."
        )
    for name, value in (given or {}).items():
        (curve,) = named("task.curve_anchors", [name], curves)
        anchors = named(f"task.curve_anchors.{name}", value, points)
        if len(anchors) == 1:
            raise UserError(
                f"task.curve_anchors.{name} needs two or more keypoints, or [] to follow the ridge."
            )
        routes[curve] = Route(anchors, routes[curve].vertices)
    return routes
