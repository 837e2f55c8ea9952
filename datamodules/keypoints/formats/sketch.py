"""Sorts the shapes that are drawn on an image into objects, by their groups and by the boxes that hold them."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from taskzoo.datamodules.keypoints.formats.context import Context
from taskzoo.datamodules.keypoints.formats.figures import Figure, box_between
from taskzoo.datamodules.keypoints.labels import Array, positions_of
from taskzoo.errors import DataError

#: Boxes are drawn roughly, so a point in none may lie this share of a box's longer side beyond it.
MARGIN = 0.1


class Sketch:
    """The shapes of one image, which notes call `name`. A `group` of None is none."""

    def __init__(self, name: str, context: Context) -> None:
        self.name = name
        self.context = context
        self._groups: dict[object, Figure] = defaultdict(Figure)
        self._parts: list[Figure] = []  # each belongs to some object, which is yet to be found
        self._boxes: list[Figure] = []

    def figure(self, group: object) -> Figure:
        """Return what to add a shape's points to."""
        if group is not None:
            return self._groups[group]
        self._parts.append(Figure())
        return self._parts[-1]

    def add_box(self, group: object, box: Array, label: str, individual: str | None = None) -> None:
        if group is None:
            self._boxes.append(Figure())
        figure = self._boxes[-1] if group is None else self._groups[group]
        if not self.context.uses_all_fields:
            figure.box = box
        elif figure.box is None:
            _take_box(figure, Figure(box=box, category=label or Figure.category, individual=individual))
        else:  # such as a head's beside the body's
            figure.box = box_between(_corners(np.array([figure.box, box])).reshape(-1, 2))

    def figures(self) -> list[Figure]:
        """Return the objects. One without labels is a box of the same kind as those that have some."""
        groups = list(self._groups.values())
        if not self.context.uses_all_fields:
            return _with_lone_box(_with_rest(groups, [_joined(self._parts)]), self._boxes)
        boxes = [*(each for each in groups if each.box is not None and not each.labels), *self._boxes]
        groups = [each for each in groups if each.labels]
        spare = _give_boxes([each for each in groups if each.box is None], boxes)
        figures = groups + spare
        rest = _share_out(self._parts, [each for each in figures if each.box is not None])
        labelled = _with_rest([each for each in figures if each.labels], rest)
        empty = [each for each in spare if not each.labels]
        kinds = {each.category for each in (*boxes, *labelled) if each not in empty}
        if labelled and empty:
            self.context.notes.warn(
                "{count} image(s) have boxes that belong to no labelled object, and give no sample: {some}.",
                self.name,
            )
        return labelled + [each for each in empty if each.category in kinds]


def turned_box(box: Array, degrees: float, pivot: Array) -> Array:
    """Return the upright box around one that is turned clockwise about `pivot`."""
    if not degrees:
        return box
    x, y = box[:2] - pivot
    corners = complex(x, y) + np.array([0, box[2], 1j * box[3], box[2] + 1j * box[3]])
    corners *= np.exp(1j * np.radians(degrees))
    return box_between(np.stack([corners.real, corners.imag], 1).round(9) + pivot)


def _corners(boxes: Array) -> Array:
    """Turn n boxes into n x 2 x 2: the top left and the bottom right corner of each."""
    return np.stack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1)


def _boxes_of(figures: Sequence[Figure]) -> Array:
    return np.array([each.box for each in figures]).reshape(-1, 4)


def _shares_held(boxes: Array, figure: Figure, margin: float = 0) -> Array:
    """Return the share of the figure's positions that lies in each box."""
    reach = boxes[:, None, 2:] / 2 + margin * boxes[:, 2:].max(1)[:, None, None]
    offsets = positions_of(figure.labels) - (boxes[:, None, :2] + boxes[:, None, 2:] / 2)
    return np.asarray((np.abs(offsets) <= reach + 1e-9).all(2).mean(1))


def _holders(boxes: Array, figure: Figure, margin: float = 0) -> list[int]:
    """Return the boxes that hold the most of the figure, if that is more than half."""
    shares = _shares_held(boxes, figure, margin)
    return np.flatnonzero((shares > 0.5) & (shares == shares.max())).tolist()


def _absorb(figure: Figure, part: Figure) -> None:
    for name, strokes in part.labels.items():
        figure.labels[name] = figure.labels.get(name, ()) + strokes


def _joined(parts: Sequence[Figure]) -> Figure:
    whole = Figure(individual=parts[0].individual if len(parts) == 1 else None)
    for part in parts:
        _absorb(whole, part)
    return whole


def _repeats_a_name(parts: Sequence[Figure]) -> bool:
    names = [name for part in parts for name in part.labels]
    return len(set(names)) < len(names)


def _take_box(figure: Figure, box: Figure) -> None:
    figure.box = box.box
    figure.individual = figure.individual or box.individual
    if figure.category == Figure.category:  # a skeleton has its own
        figure.category = box.category


def _give_boxes(groups: list[Figure], boxes: list[Figure]) -> list[Figure]:
    """Give each group the box that fits it best, and return the other boxes."""
    if not (groups and boxes):
        return boxes
    stated = _boxes_of(boxes)
    holds = np.array([_shares_held(stated, group, MARGIN) > 0.5 for group in groups])
    around = _corners(np.array([box_between(positions_of(group.labels)) for group in groups]))
    misfit = np.abs(around[:, None] - _corners(stated)).sum((2, 3))
    group_in: dict[int, int] = {}
    boxless = np.ones(len(groups), bool)
    for group, box in np.argwhere(holds)[np.argsort(misfit[holds], kind="stable")].tolist():
        if boxless[group] and box not in group_in:
            group_in[box] = group
            boxless[group] = False
    # A box that also holds a group without one, such as an arena's, is no single object's.
    group_in = {box: group for box, group in group_in.items() if not holds[boxless, box].any()}
    for box, group in group_in.items():
        _take_box(groups[group], boxes[box])
    return [each for box, each in enumerate(boxes) if box not in group_in]


def _share_out(parts: list[Figure], hosts: list[Figure]) -> list[Figure]:
    """Add each part to the figure whose box holds it, and return the parts that none holds."""
    if not (parts and hosts):
        return parts
    # Boxes of one label may be the objects, and those of another their heads or their arena.
    by_label = defaultdict(list)
    for host in sorted(hosts, key=lambda each: _boxes_of([each])[0, 2:].prod()):
        by_label[host.category].append(host)
    trials = (_Sorting(parts, each) for each in (*by_label.values(), hosts))
    sorting = next((each for each in trials if each.is_clean), None)
    sorting = sorting or _Sorting(parts if _repeats_a_name(parts) else [_joined(parts)], hosts)
    for part, count in sorting.undecided:
        if count > 1:
            raise DataError(
                f"the point {next(iter(part.labels))} lies in {count} boxes, and nothing says whose it is. "
                "Group it with its own box, or link it to that."
            )
    for host, held in zip(sorting.hosts, sorting.held, strict=True):
        _absorb(host, _joined(held))
    return [part for part, _ in sorting.undecided]


class _Sorting:
    """Finds each part's box. Where several hold it, or it is only near, that is the one that still lacks its names."""

    def __init__(self, parts: list[Figure], hosts: list[Figure]) -> None:
        self.hosts = hosts
        self.held: list[list[Figure]] = [[] for _ in hosts]
        boxes = _boxes_of(hosts)
        waiting = {}
        for part in parts:
            if len(inside := _holders(boxes, part)) == 1:
                self.held[inside[0]].append(part)
            else:
                waiting[part] = inside or _holders(boxes, part, MARGIN)
        while placed := [part for part, options in waiting.items() if self._place(part, options)]:
            for part in placed:
                del waiting[part]
        #: The other parts, each with the number of boxes that it may belong to.
        self.undecided = [(part, len(options)) for part, options in waiting.items()]

    def _place(self, part: Figure, options: list[int]) -> bool:
        free = [
            host
            for host in options
            if all(
                each.labels.keys().isdisjoint(part.labels) for each in (self.hosts[host], *self.held[host])
            )
        ]
        if len(free) == 1:
            self.held[free[0]].append(part)
        return len(free) == 1

    @property
    def is_clean(self) -> bool:
        objects = ([host, *held] for host, held in zip(self.hosts, self.held, strict=True))
        return not self.undecided and not any(map(_repeats_a_name, objects))


def _with_rest(figures: list[Figure], parts: list[Figure]) -> list[Figure]:
    """Add the parts that no box holds. They are one object, but for shapes of several points that repeat."""
    wholes = [part for part in parts if len(part.labels) > 1]
    if len(wholes) > 1 and all(_repeats_a_name(pair) for pair in combinations(wholes, 2)):
        figures = figures + wholes
        parts = [part for part in parts if len(part.labels) == 1]
    rest = _joined(parts)
    if len(figures) == 1 and not _repeats_a_name([figures[0], rest]):
        _absorb(figures[0], rest)
        return figures
    return [*figures, rest] if rest.labels else figures


def _with_lone_box(figures: list[Figure], boxes: list[Figure]) -> list[Figure]:
    """Under listing rules before 4, a box outside any group counts only for an image's one object."""
    is_lone = len(boxes) == len(figures) == 1 and figures[0].labels and figures[0].box is None
    if is_lone and _holders(_boxes_of(boxes), figures[0]):
        figures[0].box = boxes[0].box
    return [figure for figure in figures if figure.labels]
