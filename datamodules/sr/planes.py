"""Lists a stack as one sample for each plane, which all stay in one split where the data allows."""

from dataclasses import replace

from taskzoo.core.data.splitter import Place
from taskzoo.datamodules.pairs.pairing import Pair
from taskzoo.errors import DataError, Report
from taskzoo.io.images.stacks import probe_stack


def by_plane(found: dict[str, list[Pair]], report: Report) -> dict[str, list[Pair]]:
    """Replace each stack with a sample for each of its planes."""
    return {split: [each for item in found[split] for each in _planes_of(item, report)] for split in found}


def _planes_of(item: Pair, report: Report) -> list[Pair]:
    try:
        stacks = list(map(probe_stack, item.files))
    except DataError as problem:
        report(problem)
        return []
    high, low = (stack.shape if stack else (1,) for stack in (stacks[0], stacks[-1]))
    if high != low:
        counts = [" x ".join(map(str, shape)) for shape in (low, high)]
        cause = f"{item.files[1]} has {counts[0]} plane(s), but {item.files[0]} has {counts[1]}."
        report(DataError(f"{cause} Save both with the same planes."))
        return []
    if stacks[0] is None:
        return [item]
    return [replace(item, name=f"{item.name}[{plane}]", plane=plane) for plane in range(len(stacks[0]))]


def place_in_stack(item: Pair, place: Place, neighbours: int) -> Place:
    """Order a stack's planes like a video's frames, so that the data's only stack can give its end to validation."""
    if item.plane is None or place.span or not (stack := probe_stack(item.files[0])):
        return place
    position = stack.position_of(item.plane)
    return place._replace(frame=item.name, span=(position, position + max(1, 2 * neighbours)))


def facts_of(item: Pair) -> list[tuple[str, str]]:
    """Return what `check` counts about a plane."""
    stack = probe_stack(item.files[0])
    assert stack is not None
    height, width, _, dtype, *_ = stack.plane
    return [
        ("size", f"{width} x {height}"),
        ("format", f"plane of a TIFF stack ({stack.axes}YX)"),
        ("depth", "float" if dtype.kind == "f" else f"{8 * dtype.itemsize} bits"),
    ]
