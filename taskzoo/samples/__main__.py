"""Write a folder of sample data for one of the guides. Nothing is downloaded."""

import argparse
import importlib
import pkgutil
import sys
import tempfile
from pathlib import Path

from taskzoo import samples
from taskzoo.errors import UserError

NAMES = [each.name for each in pkgutil.iter_modules(samples.__path__) if not each.name.startswith("_")]


def write_sample(name: str, folder: Path) -> str:
    """Make `folder`, whole or not at all, and return what it holds."""
    if folder.exists():
        raise UserError(f"{folder} exists. Name a new folder.")
    sample = importlib.import_module(f"{samples.__name__}.{name}")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
        draft = Path(scratch, folder.name)
        draft.mkdir()
        sample.write(draft)
        draft.rename(folder)
    return str(sample.__doc__).strip()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m taskzoo.samples", description=__doc__)
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("folder", nargs="?", type=Path, help="a new folder; by default, the sample's name")
    given = parser.parse_args()
    folder = given.folder or Path(given.name)
    try:
        print(f"{folder}: {write_sample(given.name, folder)}")
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
