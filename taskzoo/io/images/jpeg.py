"""Takes the metadata out of a JPEG file without decoding it, so that its pixels stay exactly as they are."""

import re

START = b"\xff\xd8"
END = b"\xff\xd9"
#: Any marker that begins a segment or ends the image. In compressed data, 0xff is followed by 0 or a restart.
_MARKER = re.compile(b"\xff[^\x00\x01\xd0-\xd8\xff]")
#: The comment, and the application segments: EXIF, XMP, IPTC, thumbnails and the makers' own.
_METADATA = (0xFE, *range(0xE0, 0xF0))
#: How those of them begin that say what the colours mean.
_COLOUR = (b"JFIF\0", b"ICC_PROFILE\0", b"Adobe")


def without_metadata(jpeg: bytes) -> bytes:
    """Return the first image of a JPEG file. Phones append further ones, and clips, with metadata of their own."""
    parts = []
    done = 0
    while (marker := _MARKER.search(jpeg, done)) and marker[0] != END:
        body = marker.end() + 2
        end = marker.end() + int.from_bytes(jpeg[marker.end() : body])
        is_dropped = marker[0][1] in _METADATA and not jpeg.startswith(_COLOUR, body)
        parts.append(jpeg[done : marker.start() if is_dropped else end])
        done = end
    return b"".join([*parts, jpeg[done : marker.start() if marker else None], END])
