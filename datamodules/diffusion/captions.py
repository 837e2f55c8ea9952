"""Notices the captions that come with a folder of images."""

import os
from collections.abc import Sequence
from pathlib import Path

from taskzoo.datamodules.image_folder import mention_unused

SIDECARS = (".txt", ".caption")
#: Hugging Face's image folders keep theirs in a table, beside the images or above them.
TABLES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")


def mention_captions(root: Path, images: Sequence[Path]) -> None:
    """Say in one line that they are not read."""
    parents = {image.parent for image in images}
    captions = []
    for folder in sorted({above for parent in parents for above in (parent, *parent.parents)}):
        names = sorted(os.listdir(folder)) if folder.is_relative_to(root) else []
        parts = [os.path.splitext(name) for name in names]
        # A sidecar is `cat.txt` or `cat.jpg.txt`.
        others = {*names, *(stem for stem, suffix in parts if suffix.lower() not in SIDECARS)}
        captions += [
            folder / name
            for name, (stem, suffix) in zip(names, parts, strict=True)
            if name.lower() in TABLES or (suffix.lower() in SIDECARS and stem in others)
        ]
    advice = "The model learns from the images alone, and with task.conditional=true from their subfolders"
    mention_unused(root, captions, "hold captions", advice)
