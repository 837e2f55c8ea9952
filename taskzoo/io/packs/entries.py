"""What each format's reader yields about a pack, and the names that it gives to members."""

import re
from typing import NamedTuple

from taskzoo.io.kinds import START_BYTES, name_format

#: The size of an entry that has no bytes of its own, such as a link.
NO_FILE = -1
CUT_OFF = "the file is cut off or damaged. Download or copy it again"
_SUFFIXES = {"PNG": ".png", "JPEG": ".jpg", "TIFF": ".tif", "GIF": ".gif", "WebP": ".webp", "AVIF": ".avif"}
# What some system takes for a drive, a root or a folder above, and what cannot be printed.
_UNSAFE = re.compile(r"[%\\:\x00-\x1f\udc80-\udcff]|(?<![^/])/|/\Z|(?<![^/])\.(?=[./]|\Z)")


class Entry(NamedTuple):
    name: str
    start: int
    size: int


def safe_name(name: str) -> str:
    """Percent-escape `name` so that it cannot lead out of any folder, as in `%2E./a.png`. Unquoting undoes it."""
    return _UNSAFE.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", name)


def image_suffix(data: bytes | memoryview) -> str | None:
    """Return the suffix of a file with these contents, if they are of a usual kind of image."""
    words = (name_format(bytes(data[:START_BYTES])) or "").split()
    return next((_SUFFIXES[word] for word in words if word in _SUFFIXES), None)
