"""Scores of the demos beyond `result.json`."""

import os
from pathlib import Path


def reference_folder(relative: str) -> Path | None:
    """Return a folder of real benchmark files, which may not be bundled, or say that it is missing."""
    shared = os.environ.get("TASKZOO_REFERENCE_DIR", Path(__file__).resolve().parents[3] / "shared")
    if (folder := Path(shared, relative)).is_dir():
        return folder
    print(f"Not scoring on {folder}, which is missing. Set TASKZOO_REFERENCE_DIR.")
    return None
