"""Pick unlike frames from videos, as a project to label in DeepLabCut or SLEAP. It needs no model.

example:
  python -m taskzoo.tasks.keypoints.pick videos --output first --keypoints nose neck tail --format slp
"""

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from taskzoo.core.outputs import OutputFolder
from taskzoo.datamodules.keypoints import media
from taskzoo.errors import UserError, check_within
from taskzoo.io.dicom import DICOM_SUFFIXES
from taskzoo.io.files import name_inputs
from taskzoo.io.video import VIDEO_SUFFIXES
from taskzoo.tasks.keypoints.findings import Namer
from taskzoo.tasks.keypoints.outputs import picking
from taskzoo.tasks.keypoints.outputs.drafts import choose_drafts
from taskzoo.tasks.keypoints.outputs.results import Result
from taskzoo.tasks.keypoints.outputs.writer import LABEL_FORMATS

MOST_FRAMES = 10_000


def pick(
    inputs: Sequence[Path],
    output: Path,
    keypoints: Sequence[str],
    individuals: Sequence[str] = (),
    count: int = 20,
    label_format: str = "dlc",
) -> int:
    """Write `count` frames of each video without labels, and return how many there are in all."""
    check_within("--count", count, 1, MOST_FRAMES)
    for key, names in (("--keypoints", keypoints), ("--individuals", individuals)):
        if len(set(names)) < len(names):
            raise UserError(f"{key} has a name twice. Give each once.")
    if (output / label_format).exists():
        raise UserError(f"{output / label_format} exists, and may hold your labels. Choose another --output.")
    namer = Namer(keypoints, (), {}, min_confidence=0.05, colours={})
    videos = [_unlabelled(*each, namer) for each in name_inputs(inputs, (*VIDEO_SUFFIXES, *DICOM_SUFFIXES))]
    if not videos:
        raise UserError(f"{inputs[0]} holds no video.")
    drafts = choose_drafts(
        videos, lambda each: picking.first_frames(each.file, each.frames, count), namer, individuals
    )
    write, _ = LABEL_FORMATS[label_format]
    write(OutputFolder(output), drafts)
    return len(drafts.stills)


def _unlabelled(stem: str, file: Path, namer: Namer) -> Result:
    medium = media.probe(file)
    if medium.seconds is None:
        raise UserError(f"{file} is one image. Name videos or cines.")
    no_rows = np.empty((0, len(namer.names), 3), np.float32)
    frames = range(len(medium.seconds))
    return Result(stem, file.absolute(), medium, (), no_rows, None, namer, frames, np.empty(0, np.int64))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("inputs", nargs="+", type=Path, help="videos, cines, or folders of them")
    parser.add_argument("--output", required=True, type=Path, help="the project goes into its dlc/ or slp/")
    parser.add_argument("--keypoints", required=True, nargs="+", metavar="NAME")
    parser.add_argument("--individuals", nargs="+", default=(), metavar="NAME", help="for several animals")
    parser.add_argument("--count", type=int, default=20, help="frames of each video (20)")
    parser.add_argument("--format", choices=("dlc", "slp"), default="dlc")
    given = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    try:
        count = pick(
            given.inputs, given.output, given.keypoints, given.individuals, given.count, given.format
        )
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    print(f"Wrote {count} frame(s) to label to {given.output / given.format}")


if __name__ == "__main__":
    main()
