"""Reads training images through the cache, where that is quicker than decoding them again."""

from pathlib import Path

from taskzoo.io.cache import cached_array
from taskzoo.io.images.levels import Normalise
from taskzoo.io.images.reading import Picture, probe_image, read_clipped

#: Smaller files decode so quickly that caching them gains little.
CACHE_ABOVE_BYTES = 256 * 1024
_UNCOMPRESSED = (".bmp", ".pgm", ".pnm", ".ppm")


def bytes_in(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError:
        return 0  # reading the file will then report the error


def read_kept(file: Path, normalise: Normalise = "range") -> Picture:
    """Do `read_clipped`, but decode a large file only once. The pixels may be read-only, and alpha is dropped."""
    if file.suffix.lower() in _UNCOMPRESSED or bytes_in(file) < CACHE_ABOVE_BYTES:
        return read_clipped(file, normalise)._replace(alpha=None)
    pixels = cached_array([file], f"upright-pixels-{normalise}", lambda: read_clipped(file, normalise).pixels)
    return Picture(pixels, None, probe_image(file).orientation)
