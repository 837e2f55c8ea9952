"""Shows that every label reader's time grows linearly: python -m benchmarks.label_readers [FORMAT ...]

The frames lie five to a folder under the same five names, and for most formats not where the labels say, since
the search among namesakes is what can grow faster. It fails if a label takes half as long again in the larger set.
"""

import logging
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from taskzoo.datamodules.keypoints import KeypointData
from taskzoo.errors import import_extra
from tests import keypoints_formats as formats
from tests.keypoints_data import save_image

COUNTS = (400, 4000)
MOST_GROWTH = 1.5

Images = dict[str, list[dict[str, list[float]]]]
Writer = Callable[[Path, Images], Any]


def labelled_frames(count: int) -> Images:
    positions = np.random.default_rng(0).uniform(1, formats.HEIGHT - 1, (count, len(formats.NAMES), 2))
    return {
        f"video{number // 5:04d}/img{number % 5}.png": [dict(zip(formats.NAMES, each, strict=True))]
        for number, each in enumerate(positions.tolist())
    }


def moved(write: Writer) -> Writer:
    """Put the videos' folders where only a search finds them."""

    def write_and_move(root: Path, images: Images) -> None:
        write(root, images)
        folders = list(root.rglob("video????"))
        (root / "moved").mkdir()
        for folder in folders:
            folder.rename(root / "moved" / folder.name)

    return write_and_move


def cvat_video(root: Path, images: Images) -> None:
    skeletons = []
    for frame, (only,) in enumerate(images.values()):
        save_image(root / "images" / f"frame_{frame:06d}.PNG")
        points = (f'<points label="{name}" keyframe="1" points="{x},{y}"/>' for name, (x, y) in only.items())
        skeletons.append(f'<skeleton frame="{frame}" keyframe="1">{"".join(points)}</skeleton>')
    track = f'<track id="0" label="mouse">{"".join(skeletons)}</track>'
    (root / "annotations.xml").write_text(f"<annotations>{track}</annotations>")


def sleap(root: Path, images: Images) -> None:
    sleap_io = import_extra("sleap_io", "sleap", "Writing a SLEAP project")
    files = [str(save_image(root / path)) for path in images]
    video = sleap_io.Video.from_filename(files)
    skeleton = sleap_io.Skeleton(list(formats.NAMES))
    frames = [
        sleap_io.LabeledFrame(
            video, number, [sleap_io.Instance.from_numpy(np.array([*only.values()]), skeleton)]
        )
        for number, (only,) in enumerate(images.values())
    ]
    sleap_io.save_slp(sleap_io.Labels(frames), str(root / "labels.slp"), verbose=False)


WRITERS: dict[str, Writer] = {
    "unity": moved(formats.unity),
    "coco": moved(formats.coco),
    "dlc": formats.dlc,
    "lightning_pose": moved(formats.lightning_pose),
    "sleap": moved(sleap),
    "yolo": formats.yolo,
    "cvat": moved(formats.cvat),
    "cvat_video": cvat_video,
    "labelme": formats.labelme,
    "label_studio": formats.label_studio,  # its addresses always need the search
}


def seconds_to_read(write: Writer, count: int) -> float:
    """Return the CPU time of listing the labels and checking their images' headers: the better of two tries."""
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), labelled_frames(count))
        seconds = []
        for _ in range(2):
            start = time.process_time()
            items = KeypointData(root=folder).find_usable().items["train"]
            seconds.append(time.process_time() - start)
            if len(items) != count:
                raise SystemExit(f"{len(items)} of {count} labelled frames were read.")
    return min(seconds)


def main() -> None:
    logging.disable(logging.WARNING)
    few, many = COUNTS
    print(
        f"| Format | CPU seconds, {few} frames | {many:,} frames | Time per frame grows by |\n|---|---|---|---|"
    )
    growths = []
    for name in sys.argv[1:] or WRITERS:
        short, long = (seconds_to_read(WRITERS[name], count) for count in COUNTS)
        growths.append(long / many / (short / few))
        print(f"| {name} | {short:.2f} | {long:.2f} | {growths[-1]:.2f} |", flush=True)
    if max(growths) > MOST_GROWTH:
        raise SystemExit("A reader's time grows faster than its labels.")


if __name__ == "__main__":
    main()
