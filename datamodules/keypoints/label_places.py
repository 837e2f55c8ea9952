"""Where a folder's label files usually lie."""

from pathlib import Path

from taskzoo.core.data.split_names import SPLIT_WORDS
from taskzoo.io.files import list_folders


def in_usual_places(root: Path, suffix: str) -> list[Path]:
    """Return the files with this suffix in `root`, in annotations/, and in the folders named after a split."""
    inner = (each for each in list_folders(root) if each.name.lower() in ("annotations", *SPLIT_WORDS))
    files = (file for folder in (root, *inner) for file in sorted(folder.glob("[!.]*")))
    return [file for file in files if file.suffix.lower() == suffix]
