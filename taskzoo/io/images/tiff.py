"""Decides what the samples of a TIFF mean. tifffile parses the file, and imagecodecs decompresses it."""

import contextlib
import math
import re
import struct
from fractions import Fraction
from typing import IO, Any

import imagecodecs
import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, SAMPLEFORMAT, TiffPage

from taskzoo.io.images.appearance import UNITS_PER_INCH, Appearance, as_dpi
from taskzoo.io.images.calibration import calibration_of
from taskzoo.io.images.header import BadImage, Header, palette_channels
from taskzoo.io.images.levels import is_within_unit
from taskzoo.io.images.orientation import TURNS
from taskzoo.io.images.pixels import FLOAT32, UINT8, UINT16, Pixels, white

_COLOUR_BANDS: dict[int, int] = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
#: CorelDRAW writes 999 for straight alpha.
_ALPHA_KINDS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA, 999)
_PIXEL_TAGS = re.compile(
    "Image(Width|Length)|Sample|Compression|Photometric|FillOrder|Strip|Tile|Orientation|Planar|Predictor|JPEG"
)
_MOST_PAGES = 64


def open_tiff(file: IO[bytes], size: int) -> Header:
    """Describe the one image in a TIFF, or refuse a file whose meaning would be a guess."""
    tiff = tifffile.TiffFile(file)
    if not tiff.pages:
        raise ValueError("it has no page")
    page = tiff.pages.first
    _check_whole(tiff)
    _check_single(tiff)
    if "PhotometricInterpretation" not in page.tags and page.bitspersample >= 8:
        page.photometric = page.photometric or PHOTOMETRIC.MINISBLACK  # tifffile's default would invert it
    has_alpha = _has_alpha(page)
    dtype = depth_of(page)
    channels = min(_COLOUR_BANDS[page.photometric], 3)
    stored_as = "1 bit" if page.bitspersample == 1 else None
    if page.photometric == PHOTOMETRIC.PALETTE:
        channels = palette_channels(_palette(page))
        stored_as = "palette"
    elif page.photometric == PHOTOMETRIC.SEPARATED:
        stored_as = "CMYK"
    orientation = page.tags.valueof("Orientation", 1)
    orientation = int(orientation) if orientation in TURNS else 1
    ends = [offset + count for offset, count in zip(page.dataoffsets, page.databytecounts, strict=True)]

    def decode() -> Pixels:
        if len(ends) < math.prod(page.chunked) or not all(page.databytecounts) or not all(page.dataoffsets):
            # tifffile would fill them with black.
            raise BadImage("parts of it are not stored, as in a sparse or unfinished TIFF. Save it whole")
        if page.tilewidth * page.tilelength > max(2**24, 4 * page.imagewidth * page.imagelength):
            raise ValueError("its tiles are far larger than the image")
        is_plain_jpeg = page.compression == COMPRESSION.JPEG and page.planarconfig == PLANARCONFIG.CONTIG
        if page.photometric == PHOTOMETRIC.YCBCR and not is_plain_jpeg:
            return _with_libtiff(file, orientation)
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # planes x H x W x interleaved samples
        samples = np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
        return _interpret(samples, page, dtype)

    return Header(
        format="TIFF",
        height=int(page.imagelength),
        width=int(page.imagewidth),
        channels=channels,
        dtype=dtype,
        has_alpha=has_alpha,
        orientation=orientation,
        stored_as=stored_as,
        is_cut_off=max(ends) > size,
        decode=decode,
        appearance=lambda: _appearance(page)._replace(calibration=calibration_of(tiff)),
    )


def _appearance(page: TiffPage) -> Appearance:
    profile = page.tags.valueof("InterColorProfile")
    dpi = None
    with contextlib.suppress(TypeError, ValueError, ZeroDivisionError):  # the tags are absent or malformed
        x, y = (Fraction(*page.tags.valueof(f"{axis}Resolution")) for axis in "XY")
        dpi = as_dpi(x, y, UNITS_PER_INCH.get(page.tags.valueof("ResolutionUnit", 2)))
    return Appearance(profile if isinstance(profile, bytes) else None, dpi)


def _check_whole(tiff: tifffile.TiffFile) -> None:
    """Refuse a file that lost its later pages, or a tag that describes its pixels. tifffile only logs these."""
    page = tiff.pages.first
    handle = tiff.filehandle
    handle.seek(page.offset)
    (count,) = struct.unpack(tiff.tiff.tagnoformat, handle.read(tiff.tiff.tagnosize))
    offsets = range(handle.tell(), handle.tell() + count * tiff.tiff.tagsize, tiff.tiff.tagsize)
    handle.seek(offsets.stop)
    if any(handle.read(tiff.tiff.offsetsize)) and not tiff.pages.is_multipage:
        raise ValueError("its second page is missing")
    for offset in set(offsets) - {tag.offset for tag in page.tags}:
        name = tifffile.TiffTag.fromfile(tiff, offset=offset, validate=False).name
        if _PIXEL_TAGS.search(name):
            raise ValueError(f"its tag {name} is unreadable")
    for tag in page.tags:
        first = page.tags[tag.code]
        if tag is not first and _PIXEL_TAGS.search(tag.name) and not np.array_equal(tag.value, first.value):
            raise ValueError(f"it has two values for its tag {tag.name}")
    if page.samplesperpixel > 1 and ("BitsPerSample" not in page.tags or page.planarconfig not in (1, 2)):
        raise ValueError("it does not say how its bands are stored")


def _check_single(tiff: tifffile.TiffFile) -> None:
    """Refuse a stack. Thumbnails, overviews and masks after the image do not count as pages."""
    first = tiff.pages.first
    if first.is_reduced:
        raise BadImage("its first page is only a preview, as in a camera raw file. Save it as a plain TIFF")
    # ImageJ gives a large stack one page, and counts the images in its description.
    is_stack = first.imagedepth > 1 or (tiff.imagej_metadata or {}).get("images", 1) > 1
    later = (
        page.aspage() for _, page in zip(range(_MOST_PAGES), tiff.pages, strict=False) if page is not first
    )
    if is_stack or any(not (page.is_reduced or page.is_mask) for page in later):
        raise BadImage(
            "it is a stack of several pages, not one image. Save each page as its own file or, for sr and "
            "keypoints' predict, the stack as an ImageJ or OME .tif"
        )


def _has_alpha(page: TiffPage) -> bool:
    """Tell whether alpha follows the colours, and refuse any other arrangement of bands."""
    if page.photometric not in _COLOUR_BANDS or page.is_dng:
        raise BadImage("it is a camera raw file, or in a colour space such as Lab. Save it as RGB or grey")
    extra = page.samplesperpixel - _COLOUR_BANDS[page.photometric]
    if extra != 0 and not (extra == 1 and all(kind in _ALPHA_KINDS for kind in page.extrasamples[:1])):
        raise BadImage(
            f"it has {page.samplesperpixel} bands that are not marked as grey, RGB or CMYK with or without "
            "alpha. Save the bands you want as a grey or RGB image"
        )
    return extra == 1


def depth_of(page: TiffPage) -> np.dtype[Any]:
    bits = page.bitspersample
    if page.sampleformat == SAMPLEFORMAT.IEEEFP and bits in (16, 32, 64):
        return FLOAT32
    if page.sampleformat in (SAMPLEFORMAT.UINT, SAMPLEFORMAT.VOID) and bits in (1, 2, 4, 8, 16):
        return UINT16 if bits == 16 and page.photometric != PHOTOMETRIC.PALETTE else UINT8
    kinds: dict[int, str] = {SAMPLEFORMAT.UINT: "integers", SAMPLEFORMAT.INT: "signed integers"}
    raise BadImage(
        f"its pixels are {bits}-bit {kinds.get(page.sampleformat, 'numbers of an unusual kind')}, so black "
        "and white are not defined. Save it as unsigned 8 or 16 bits, or as floats"
    )


def _palette(page: TiffPage) -> Pixels:
    """Return a palette as N x 3 bytes. The standard asks for 16 bits, but some programs write 8."""
    colours = np.asarray(page.colormap).reshape(3, 2**page.bitspersample).T
    return (colours >> 8 if colours.max() > 255 else colours).astype(UINT8)


def _with_libtiff(file: IO[bytes], orientation: int) -> Pixels:
    """Decode YCbCr as RGB. tifffile converts it only inside plain JPEG."""
    file.seek(0)
    pixels = imagecodecs.tiff_decode(file.read(), asrgb=True)
    # libtiff mirrors the image by its orientation, but never transposes it. Undo that half of the turn.
    mirror_x, mirror_y, _ = TURNS[(orientation - 1) % 4 + 1]
    return pixels[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]


def _interpret(samples: Pixels, page: TiffPage, dtype: np.dtype[Any]) -> Pixels:
    """Turn H x W x bands as stored into grey or RGB of `dtype`, followed by any alpha."""
    if page.photometric == PHOTOMETRIC.PALETTE:
        return np.concatenate(
            [_palette(page)[samples[..., 0].astype(UINT16)], samples[..., 1:]], 2, dtype=dtype
        )
    if dtype == FLOAT32:
        with np.errstate(over="ignore"):  # what float32 cannot hold becomes infinite, and is refused
            samples = samples.astype(FLOAT32, copy=False)
        check_finite(samples)
        if page.extrasamples or page.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB):
            samples = within_unit(samples)  # alpha, inks and inverted greys need a known white
    elif page.bitspersample < 8:
        samples = samples * np.uint8(255 // (2**page.bitspersample - 1))
    top = white(dtype)
    colours, alpha = np.split(samples, [_COLOUR_BANDS[page.photometric]], axis=2)
    if alpha.size and EXTRASAMPLE.ASSOCALPHA in page.extrasamples[:1]:
        colours = _rounded(colours / np.maximum(alpha / np.float32(top), 1e-9), dtype)
    elif page.photometric not in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.SEPARATED):
        return samples
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        colours = top - colours
    elif page.photometric == PHOTOMETRIC.SEPARATED:
        colours = _rounded((top - colours[..., :3]) * (1 - colours[..., 3:] / np.float32(top)), dtype)
    return np.concatenate([colours, alpha], 2)


def _rounded(values: Pixels, dtype: np.dtype[Any]) -> Pixels:
    values = values.clip(0, white(dtype))
    return (values if dtype == FLOAT32 else np.rint(values)).astype(dtype)


def check_finite(pixels: Pixels) -> None:
    if pixels.dtype.kind == "f" and not (math.isfinite(pixels.min()) and math.isfinite(pixels.max())):
        raise BadImage("its float pixels include NaN or infinity. Fill those in")


def within_unit(pixels: Pixels) -> Pixels:
    """Refuse floats that are not in 0..1, and clip those that nearly are."""
    if pixels.dtype.kind != "f":
        return pixels
    if not is_within_unit(pixels):
        raise BadImage(
            f"its float pixels run from {pixels.min():g} to {pixels.max():g}, so black and white are not defined. "
            "Scale them to 0..1 or, if the task has that key, set data.normalise=percentile"
        )
    return pixels.clip(0, 1)
