"""Takes the image out of a labelme file, which may be the only copy of it."""

import base64
from pathlib import Path

from taskzoo.datamodules.keypoints.values import fields
from taskzoo.errors import DataError
from taskzoo.io.text import read_json


def image_in(file: Path) -> Path | bytes:
    """Return what `taskzoo.io.images` reads for a sample's file: a labelme file's image, or else the file itself."""
    if file.suffix.lower() != ".json":
        return file
    contents = read_json(file)
    try:
        return base64.b64decode(fields(contents, "the file")["imagedata"])
    except (KeyError, TypeError, ValueError):
        raise DataError(f"{file}: its imageData is no image in base64. Save it again in labelme.") from None
