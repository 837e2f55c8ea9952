"""Colour and grey photographs that scikit-image installs, and credits in `skimage.data`."""

from importlib.util import find_spec
from pathlib import Path

from taskzoo.errors import UserError

TRAIN = (
    "astronaut.png",
    "coffee.png",
    "motorcycle_left.png",
    "rocket.jpg",
    "ihc.png",
    "camera.png",
    "brick.png",
    "gravel.png",
)
HELD_OUT = ("chelsea.png", "coins.png")


def photo_files(names: tuple[str, ...]) -> list[Path]:
    """Return the photos' paths, without importing scikit-image, whose loaders may download."""
    spec = find_spec("skimage")
    folder = Path(spec.origin).parent / "data" if spec and spec.origin else Path("skimage/data")
    files = [folder / name for name in names]
    for file in files:
        if not file.is_file():
            raise UserError(
                f"The demo photo {file} is missing. Run: pip install --force-reinstall scikit-image"
            )
    return files
