"""Parses CVAT's XML 1.1 into frames, each with its shapes and with what its task says about it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from taskzoo.errors import DataError
from taskzoo.io.files import unreadable
from taskzoo.io.limits import check_label_bytes
from taskzoo.io.text import parse_number


class Task(NamedTuple):
    """One video or set of images. A project's export has several."""

    id: str
    subset: str
    size: dict[str, str]
    is_video: bool
    source: str  # the video's file name
    offset: int = 0  # a project numbers the frames of a subset's tasks in one row


class Shape(NamedTuple):
    """An element, with what it has itself or from its track."""

    element: Element
    label: str
    group: str | None
    is_automatic: bool
    individual: str | None  # its track, or its group if that is one of tracks


class Frame(NamedTuple):
    name: str
    shapes: list[Shape]
    size: dict[str, str]
    subset: str
    task: Task
    number: int | None = None  # in its video, for a frame of tracks


def root_tag(file: Path) -> str | None:
    """None for a file that cannot be parsed, so that reading it says why."""
    try:
        with file.open("rb") as stream:
            return str(next(ElementTree.iterparse(stream, ["start"]))[1].tag)
    except (ElementTree.ParseError, LookupError, OSError, ValueError):
        return None


def parse(file: Path) -> Element:
    try:
        check_label_bytes(file, file.stat().st_size)
        root = ElementTree.parse(file).getroot()
    except OSError as error:
        raise unreadable(file, error) from None
    except DataError:
        raise
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise DataError(f"{file}: it is cut off, or is not valid XML ({error}). Export it again.") from None
    if root.tag != "annotations":
        raise DataError(f"{file}: its root element is {root.tag}, so it is no export in CVAT 1.1.")
    return root


def drop_later_fields(root: Element) -> None:
    """Remove what listing rules before 4 did not read, so that a run that began under them keeps its samples."""
    for element in root.iter():
        for key in ("keyframe", "rotation", "task_id", *(("id", "subset") if element.tag == "track" else ())):
            element.attrib.pop(key, None)
        if element.tag in ("subset", "mode", "source", "svg"):
            element.text = ""


def is_outside(element: Element) -> bool:
    return element.get("outside", "0").strip().lower() in ("1", "true")


def is_keyframe(element: Element, default: bool = True) -> bool:
    """Tell a shape that was placed in this frame from one that CVAT interpolated or carried on."""
    return element.get("keyframe", str(default)).strip().lower() in ("1", "true")


def frames_of(root: Element, file: Path) -> list[Frame]:
    """Return the images and the video frames that show a shape."""
    only = Task(
        "",
        root.findtext("meta/*/subset", ""),
        _size(root.find("meta//original_size")),
        root.findtext("meta/*/mode") == "interpolation",
        root.findtext("meta/*/source") or root.findtext("meta/source", ""),
    )
    tasks = defaultdict(lambda: only, _project_tasks(root, file))
    stills = [_still(image, tasks[image.get("task_id")]) for image in root.findall("image")]
    return [frame for frame in (*stills, *_video_frames(root, tasks, file)) if frame.shapes]


def _size(element: Element | None) -> dict[str, str]:
    return {} if element is None else {side.tag: side.text or "" for side in element}


def _project_tasks(root: Element, file: Path) -> dict[str | None, Task]:
    tasks: dict[str | None, Task] = {}
    offsets: dict[str, int] = defaultdict(int)
    for each in root.iterfind("meta/project/tasks/task"):
        key, subset = each.findtext("id", ""), each.findtext("subset", "")
        size = _size(each.find("original_size"))
        is_video = each.findtext("mode") == "interpolation"
        tasks[key] = Task(key, subset, size, is_video, each.findtext("source", ""), offsets[subset])
        step = each.findtext("frame_filter", "").partition("step=")[2]
        stated = (each.findtext("start_frame") or 0, step or 1, each.findtext("size") or 0)
        start, stride, count = (int(parse_number(value, f"{file}, task {key}")) for value in stated)
        offsets[subset] += start + stride * count
    return tasks


def _shape(element: Element, owner: Element, track: str | None = None) -> Shape:
    group = None if owner.get("group_id", "") in ("", "0") else owner.get("group_id")
    individual = f"group {group}" if track and group else track
    return Shape(element, owner.get("label", ""), group, owner.get("source") == "auto", individual)


def _still(image: Element, task: Task) -> Frame:
    shapes = [_shape(each, each) for each in image if not is_outside(each)]
    return Frame(image.get("name", ""), shapes, image.attrib, image.get("subset", ""), task)


def _video_frames(root: Element, tasks: dict[str | None, Task], file: Path) -> Iterator[Frame]:
    """Yield the frames that tracks have shapes on, under the names that CVAT saves them with."""
    by_frame: dict[tuple[str | None, str, str], list[Shape]] = defaultdict(list)
    for track in root.findall("track"):
        task = track.get("task_id")
        subset = track.get("subset") or (tasks[task].subset if tasks[task].id else "")
        # A single shape is exported as a track too, which follows nothing.
        name = track.get("id") if sum(not is_outside(each) for each in track) > 1 else None
        for element in track:
            shapes = by_frame[task, subset, element.get("frame", "")]
            shapes += [] if is_outside(element) else [_shape(element, track, name)]
    for (key, subset, stated), shapes in by_frame.items():
        number = int(parse_number(stated, f"{file}, a track's frame")) - tasks[key].offset
        yield Frame(f"frame_{stated:0>6}", shapes, tasks[key].size, subset, tasks[key], number)


def edges_of(label: Element) -> list[list[str]]:
    """Return the pairs of keypoints that a skeleton's drawing joins."""
    with suppress(ElementTree.ParseError):
        drawing = ElementTree.fromstring(f"<g>{label.findtext('svg', '')}</g>")
        names = {each.get("data-node-id"): each.get("data-label-name", "") for each in drawing.iter("circle")}
        ends = ("data-node-from", "data-node-to")
        return [[names.get(line.get(end), "") for end in ends] for line in drawing.iter("line")]
    return []
