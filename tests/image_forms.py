"""Images in every form that users bring, written by other libraries than our own writer.

`GOOD[name](rgb)` turns H x W x 3 uint16 pixels into a `Form`: a file's bytes and what it shows.
`BAD[name]` is a function of the same pixels that gives bytes, and a pattern for the expected message.
"""

import io
import struct
import zlib
from typing import NamedTuple

import cv2
import imagecodecs
import numpy as np
import tifffile
from PIL import Image, ImageOps

UNDO_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
PNG_COLOURS = {1: 0, 2: 4, 3: 2, 4: 6}
XMP_TURNED = b'XML:com.adobe.xmp\0\0\0\0\0<rdf:Description tiff:Orientation="6"/>'
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a21\nsize 12345\n"
HTML_PAGE = b"\n<!DOCTYPE html><html><body>Sign in to continue</body></html>"


class Form(NamedTuple):
    suffix: str
    data: bytes
    pixels: np.ndarray
    alpha: np.ndarray | None = None

    def twin(self):
        """The same picture as an ordinary file."""
        if self.pixels.dtype == np.float32:
            return Form(".tif", tiff(self.pixels), self.pixels)
        return Form(".png", png(with_alpha(self.pixels, self.alpha)), self.pixels, self.alpha)

    def save(self, folder, stem="image"):
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"{stem}{self.suffix}"
        path.write_bytes(self.data)
        return path


def photo(height=24, width=40, seed=0):
    """Smooth colours with a little noise, using all 16 bits."""
    rng = np.random.default_rng(seed)
    smooth = cv2.resize(rng.random((4, 4, 3)), (width, height))
    return ((0.9 * smooth + 0.1 * rng.random((height, width, 3))) * 65535).astype(np.uint16)


def eight(pixels):
    return (pixels >> 8).astype(np.uint8)


def floats(pixels):
    return (pixels / 65535).astype(np.float32)


def with_alpha(pixels, alpha):
    return pixels if alpha is None else np.dstack([pixels, alpha])


def pil(pixels):
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(pixels, before=b"", after=b"", size=None):
    height, width, channels = pixels.shape
    colour = PNG_COLOURS[channels]
    header = struct.pack(">IIBB3x", *(size or (width, height)), 8 * pixels.itemsize, colour)
    rows = b"".join(b"\0" + row.astype(pixels.dtype.newbyteorder(">")).tobytes() for row in pixels)
    body = chunk(b"IHDR", header) + before + chunk(b"IDAT", zlib.compress(rows)) + after + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + body


def tiff(pixels, **options):
    channels = pixels.shape[2]
    file = io.BytesIO()
    options.setdefault("photometric", "rgb" if channels > 2 else "minisblack")
    if channels == 1:
        pixels = pixels[..., 0]
    elif options.setdefault("planarconfig", "contig") == "separate":
        pixels = pixels.transpose(2, 0, 1)
    if channels in (2, 4) and options["photometric"] != "separated":
        options.setdefault("extrasamples", ["unassalpha"])
    tifffile.imwrite(file, pixels, **options)
    return file.getvalue()


def opencv(suffix, pixels, *flags):
    order = {1: [0], 3: [2, 1, 0], 4: [2, 1, 0, 3]}[pixels.shape[2]]
    return cv2.imencode(suffix, np.ascontiguousarray(pixels[..., order]), list(flags))[1].tobytes()


def ppm(pixels, white, is_text=False):
    height, width, channels = pixels.shape
    header = (
        f"P{(2 if channels == 1 else 3) + 3 * (not is_text)}\n# a 5 x 5 comment\n{width} {height}\n{white}\n"
    )
    if is_text:
        return (header + " ".join(map(str, pixels.ravel())) + "\n").encode()
    return header.encode() + pixels.astype(">u2" if white > 255 else "u1").tobytes()


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


def by_pillow(suffix, data, mode="RGB"):
    """For lossy and converted forms, the truth is what Pillow shows."""
    shown = np.atleast_3d(np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert(mode)))
    if mode.endswith("A"):
        return Form(suffix, data, shown[..., :-1], shown[..., -1])
    return Form(suffix, data, shown)


def exact(suffix, write, depth=eight, channels=3, has_alpha=False):
    def make(rgb):
        pixels = depth(rgb)[..., :channels]
        alpha = depth(rgb)[::-1, :, 1] if has_alpha else None
        return Form(suffix, write(with_alpha(pixels, alpha)), pixels, alpha)

    return make


def pillow(kind, **options):
    return lambda pixels: saved(pil(pixels), kind, **options)


def converted(suffix, kind, prepare, mode="RGB", **options):
    return lambda rgb: by_pillow(suffix, saved(prepare(pil(eight(rgb))), kind, **options), mode)


def turned(kind, orientation, **options):
    def write(pixels):
        stored = pil(pixels).transpose(UNDO_ORIENTATION[orientation])
        return saved(stored, kind, exif=exif(orientation), **options)

    return write


def _grey_palette(pixels):
    image = Image.fromarray(255 - pixels[..., 0]).convert("P")
    image.putpalette([255 - index for index in range(256) for _ in "rgb"])
    return image


def _transparent_key(channels, depth):
    def make(rgb):
        pixels = depth(rgb)[..., :channels]
        key = pixels[0, 0]
        alpha = np.where((pixels == key).all(2), 0, np.iinfo(pixels.dtype).max).astype(pixels.dtype)
        return Form(".png", png(pixels, before=chunk(b"tRNS", key.astype(">u2").tobytes())), pixels, alpha)

    return make


def _premultiplied(rgb):
    pixels = eight(rgb) // 5 * 5
    alpha = np.full(rgb.shape[:2], 51, np.uint8)
    return Form(".tif", tiff(with_alpha(pixels // 5, alpha), extrasamples=["assocalpha"]), pixels, alpha)


def _scaled_ppm(white, dtype, is_text=False):
    def make(rgb):
        stored = rgb % (white + 1)
        shown = np.rint(stored * (np.iinfo(dtype).max / white)).astype(dtype)
        return Form(".ppm", ppm(stored, white, is_text), shown)

    return make


def _with_thumbnail(pixels):
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(pixels, photometric="rgb")
        writer.write(pixels[::2, ::2], photometric="rgb", subfiletype=1)
    return file.getvalue()


def jpeg(rgb, **options):
    return saved(pil(eight(rgb)), "JPEG", quality=90, **options)


def jpeg2000(pixels, **options):
    return bytes(imagecodecs.jpeg2k_encode(pixels, reversible=True, **options))


def _jpeg2000_12_bits(rgb):
    shown = np.rint((rgb >> 4) * np.float32(65535 / 4095)).astype(np.uint16)
    return Form(".jp2", jpeg2000(rgb >> 4, bitspersample=12), shown)


def jpeg_with_thumbnail(rgb):
    """The thumbnail brings an end marker of its own, which must not pass for the file's."""
    segment = exif(1).tobytes() + jpeg(rgb[:8, :8])
    return b"\xff\xd8\xff\xe1" + struct.pack(">H", len(segment) + 2) + segment + jpeg(rgb)[2:]


def _stray_bytes_in_header(data):
    start = data.index(b"\xff\xdb")
    return data[:start] + b"junk" + data[start:]


def _orientation_as_text(orientation):
    """EXIF as ImageMagick stores it in a PNG."""
    block = exif(orientation).tobytes()
    return chunk(b"tEXt", f"Raw profile type exif\0\nexif\n{len(block)}\n{block.hex()}\n".encode())


def _interlaced(pixels):
    height, width, channels = pixels.shape
    passes = [
        (0, 8, 0, 8),
        (0, 8, 4, 8),
        (4, 8, 0, 4),
        (0, 4, 2, 4),
        (2, 4, 0, 2),
        (0, 2, 1, 2),
        (1, 2, 0, 1),
    ]
    stored = pixels.astype(pixels.dtype.newbyteorder(">"))
    rows = [row for top, down, left, across in passes for row in stored[top::down, left::across] if row.size]
    header = struct.pack(">IIBB2xB", width, height, 8 * pixels.itemsize, PNG_COLOURS[channels], 1)
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")


def _ycbcr_turned(orientation):
    def make(rgb):
        image = pil(eight(rgb)).convert("YCbCr")
        shown = by_pillow(".tif", saved(image, "TIFF", **LZW))
        stored = image.transpose(UNDO_ORIENTATION[orientation])
        return shown._replace(data=saved(stored, "TIFF", exif=exif(orientation), **LZW))

    return make


def _same(value):
    return value


def _cmyk(image):
    cyan, magenta, yellow, _ = image.convert("CMYK").split()
    return Image.merge("CMYK", (cyan, magenta, yellow, cyan.point(lambda value: value // 3)))


def _palette(colours=200):
    return lambda image: image.quantize(colours)


def _mode(mode):
    return lambda image: image.convert(mode)


def _lzw(pixels):
    return opencv(".tif", pixels, cv2.IMWRITE_TIFF_COMPRESSION, 5)


LZW = {"compression": "tiff_lzw"}
GOOD = {}
for _colour, _channels in (("grey", 1), ("rgb", 3)):
    for _extra, _alpha in (("", False), ("-alpha", True)):
        for _bits, _depth in (("8", eight), ("16", _same)):
            GOOD[f"png-{_colour}{_extra}-{_bits}"] = exact(".png", png, _depth, _channels, _alpha)
            GOOD[f"tiff-{_colour}{_extra}-{_bits}"] = exact(".tif", tiff, _depth, _channels, _alpha)
        GOOD[f"tiff-lzw-{_colour}{_extra}-8"] = exact(".tif", pillow("TIFF", **LZW), eight, _channels, _alpha)
    for _bits, _depth in (("8", eight), ("16", _same)):
        GOOD[f"png-{_colour}-key-{_bits}"] = _transparent_key(_channels, _depth)
        GOOD[f"ppm-{_colour}-{_bits}"] = exact(
            ".ppm", lambda p: ppm(p, np.iinfo(p.dtype).max), _depth, _channels
        )
    GOOD[f"tiff-{_colour}-float"] = exact(".tif", tiff, floats, _channels)
    GOOD[f"tiff-lzw-{_colour}-16"] = exact(".tif", _lzw, _same, _channels)
    GOOD[f"tiff-lzw-{_colour}-float"] = exact(".tif", _lzw, floats, _channels)
    GOOD[f"bmp-{_colour}"] = exact(".bmp", pillow("BMP"), eight, _channels)
for _kind, _suffix in (("PNG", ".png"), ("BMP", ".bmp"), ("TIFF", ".tif"), ("PPM", ".pbm")):
    GOOD[f"{_kind.lower()}-1-bit"] = converted(_suffix, _kind, _mode("1"), "L")
    if _kind != "PPM":
        GOOD[f"{_kind.lower()}-palette"] = converted(_suffix, _kind, _palette())
        GOOD[f"{_kind.lower()}-grey-palette"] = exact(
            _suffix, lambda p, k=_kind: saved(_grey_palette(p), k), eight, 1
        )
for _turn in UNDO_ORIENTATION:
    GOOD[f"png-exif-{_turn}"] = exact(".png", turned("PNG", _turn), has_alpha=True)
    GOOD[f"tiff-exif-{_turn}"] = exact(".tif", turned("TIFF", _turn, **LZW))
    GOOD[f"jpeg-exif-{_turn}"] = lambda rgb, turn=_turn: by_pillow(".jpg", turned("JPEG", turn)(eight(rgb)))
GOOD |= {
    "png-palette-4-bits": converted(".png", "PNG", _palette(16), bits=4),
    "png-palette-alpha": converted(".png", "PNG", _palette(), "RGBA", transparency=bytes(range(200))),
    "png-trailing-bytes": exact(".png", lambda p: png(p) + bytes(5000)),
    "png-odd-profile": exact(
        ".png", lambda p: png(p, before=chunk(b"iCCP", b"x\0\0" + zlib.compress(b"no")))
    ),
    "png-gamma": exact(".png", lambda p: png(p, before=chunk(b"gAMA", struct.pack(">I", 100000)))),
    "png-late-exif": exact(".png", lambda p: png(np.rot90(p), after=chunk(b"eXIf", exif(6).tobytes()[6:]))),
    "png-huge-profile": exact(
        ".png", lambda p: png(p, before=chunk(b"iCCP", b"x\0\0" + zlib.compress(bytes(2**21))))
    ),
    "png-huge-comment": exact(
        ".png", lambda p: png(p, before=chunk(b"zTXt", b"x\0\0" + zlib.compress(bytes(2**21))))
    ),
    "png-text-exif": exact(".png", lambda p: png(np.rot90(p), before=_orientation_as_text(6))),
    "png-late-text-exif": exact(".png", lambda p: png(np.rot90(p), after=_orientation_as_text(6))),
    "png-xmp-orientation": exact(".png", lambda p: png(np.rot90(p), before=chunk(b"iTXt", XMP_TURNED))),
    "png-1-bit-key": converted(".png", "PNG", _mode("1"), "LA", transparency=1),
    "png-interlaced": exact(".png", _interlaced, has_alpha=True),
    "png-interlaced-grey-alpha-16": exact(".png", _interlaced, _same, 1, has_alpha=True),
    "png-named-jpg": exact(".jpg", png),
    "png-upper-case": exact(".PNG", png),
    "jpeg": lambda rgb: by_pillow(".jpg", jpeg(rgb)),
    "jpeg-named-png": lambda rgb: by_pillow(".png", jpeg(rgb)),
    "jpeg-mixed-case": lambda rgb: by_pillow(".JpEg", jpeg(rgb)),
    "jpeg-progressive": lambda rgb: by_pillow(".jpg", jpeg(rgb, progressive=True)),
    "jpeg-grey": converted(".jpg", "JPEG", _mode("L"), "L"),
    "jpeg-cmyk": converted(".jpg", "JPEG", _cmyk),
    "jpeg-thumbnail": lambda rgb: by_pillow(".jpg", jpeg_with_thumbnail(rgb)),
    "jpeg-video-appended": lambda rgb: by_pillow(".jpg", jpeg(rgb) + b"ftypmp42" * 9000),
    "jpeg-zero-padded": lambda rgb: by_pillow(".jpg", jpeg(rgb)[:-2] + bytes(300) + b"\xff\xd9"),
    "jpeg-stray-header-bytes": lambda rgb: by_pillow(".jpg", _stray_bytes_in_header(jpeg(rgb))),
    "jpeg-broken-exif": lambda rgb: by_pillow(".jpg", jpeg(rgb))._replace(
        data=jpeg(rgb, exif=b"Exif\0\0II*\0\xff")
    ),
    "bmp-alpha": exact(".bmp", lambda p: opencv(".bmp", p), has_alpha=True),
    "webp-lossless": exact(".webp", pillow("WEBP", lossless=True)),
    "webp-lossless-alpha": exact(".webp", pillow("WEBP", lossless=True, exact=True), has_alpha=True),
    "webp-lossy": converted(".webp", "WEBP", _same),
    "webp-lossy-alpha": lambda rgb: by_pillow(".webp", pillow("WEBP")(eight(rgb[..., [0, 1, 2, 0]])), "RGBA"),
    "webp-exif-6": exact(".webp", turned("WEBP", 6, lossless=True)),
    "webp-named-jpg": exact(".jpg", pillow("WEBP", lossless=True)),
    "gif": converted(".gif", "GIF", _palette()),
    "gif-grey": exact(".gif", pillow("GIF"), eight, 1),
    "gif-transparent": converted(".gif", "GIF", _palette(), "RGBA", transparency=3),
    "avif": converted(".avif", "AVIF", _same),
    "avif-alpha": lambda rgb: by_pillow(".avif", pillow("AVIF")(eight(rgb[..., [0, 1, 2, 0]])), "RGBA"),
    "avif-turned": lambda rgb: by_pillow(".avif", turned("AVIF", 6)(eight(rgb))),
    "jpeg2000": exact(".jp2", pillow("JPEG2000")),
    "jpeg2000-grey-alpha": exact(".jp2", pillow("JPEG2000"), eight, 1, has_alpha=True),
    "jpeg2000-16": exact(".jp2", jpeg2000, _same),
    "jpeg2000-12": _jpeg2000_12_bits,
    "jpeg2000-4": lambda rgb: Form(
        ".jp2", jpeg2000(eight(rgb) >> 4, bitspersample=4), (eight(rgb) >> 4) * 17
    ),
    "jpeg2000-codestream": exact(".j2k", pillow("JPEG2000", no_jp2=True), _same, 1),
    "ppm-4-bits": _scaled_ppm(15, np.uint8),
    "ppm-10-bits": _scaled_ppm(1023, np.uint16),
    "ppm-text": _scaled_ppm(255, np.uint8, is_text=True),
    "ppm-text-10-bits": _scaled_ppm(1023, np.uint16, is_text=True),
    "tiff-big-endian": exact(".tiff", lambda p: tiff(p, byteorder=">"), _same),
    "tiff-bigtiff": exact(".tif", lambda p: tiff(p, bigtiff=True), _same),
    "tiff-planar": exact(".tif", lambda p: tiff(p, planarconfig="separate"), _same),
    "tiff-tiled-deflate": exact(
        ".tif", lambda p: tiff(p, tile=(16, 16), compression="zlib", predictor=2), _same
    ),
    "tiff-double": exact(".tif", lambda p: tiff(p.astype(np.float64)), floats),
    "tiff-white-is-zero": exact(".tif", lambda p: tiff(~p, photometric="miniswhite"), _same, 1),
    "tiff-thumbnail": exact(".tif", _with_thumbnail),
    "tiff-packbits": exact(".tif", pillow("TIFF", compression="packbits")),
    "tiff-premultiplied": _premultiplied,
    "tiff-exif-16": exact(".tif", lambda p: tiff(np.rot90(p), extratags=[(274, "H", 1, 6)]), _same),
    "tiff-lzw-rgb-alpha-16": exact(".tif", _lzw, _same, has_alpha=True),
    "tiff-lzw-palette": converted(".tif", "TIFF", _palette(), **LZW),
    "tiff-fax": converted(".tif", "TIFF", _mode("1"), "L", compression="group4"),
    "tiff-jpeg": converted(".tif", "TIFF", _same, compression="jpeg"),
    "tiff-jpeg-ycbcr": converted(".tif", "TIFF", _mode("YCbCr"), compression="jpeg"),
    "tiff-lzma": exact(".tif", lambda p: tiff(p, compression="lzma")),
    "tiff-zstd": exact(".tif", lambda p: tiff(p, compression="zstd")),
    "tiff-lzw-planar-16": exact(".tif", lambda p: tiff(p, compression="lzw", planarconfig="separate"), _same),
    "tiff-packbits-planar-grey-alpha": exact(
        ".tif", lambda p: tiff(p, compression="packbits", planarconfig="separate"), eight, 1, has_alpha=True
    ),
    "tiff-ycbcr-exif-3": _ycbcr_turned(3),
    "tiff-ycbcr-exif-6": _ycbcr_turned(6),
    "tiff-ycbcr-exif-8": _ycbcr_turned(8),
    "tiff-cmyk": converted(".tif", "TIFF", _cmyk),
    "tiff-lzw-cmyk": converted(".tif", "TIFF", _cmyk, **LZW),
}


def halved(data):
    return data[: len(data) // 2]


def _pages(kind, **options):
    return lambda rgb: saved(
        pil(eight(rgb)), kind, save_all=True, append_images=[pil(~eight(rgb))], **options
    )


def _first_page_of(stack):
    return stack[: tifffile.TiffFile(io.BytesIO(stack)).pages[1].offset]


def _overwritten(data, start, count, value=0):
    return data[:start] + bytes([value]) * count + data[start + count :]


#: Found from the header and the last bytes, and so before step 1.
BAD_HEADER = {
    "empty": (lambda rgb: b"", "empty"),
    "lfs-pointer": (lambda rgb: LFS_POINTER, "Git LFS pointer"),
    "html": (lambda rgb: HTML_PAGE, "HTML page"),
    "text": (lambda rgb: b"just some notes\n", "not a PNG, JPEG"),
    "halved-gif": (lambda rgb: halved(saved(pil(eight(rgb)), "GIF")), "cut off"),
    "halved-avif": (lambda rgb: saved(pil(eight(rgb)), "AVIF")[:-40], "cut off"),
    "halved-jpeg2000": (lambda rgb: halved(jpeg2000(rgb)), "cut off"),
    "signed-jpeg2000": (lambda rgb: jpeg2000(rgb.astype(np.int16)), "signed"),
    "five-band-jpeg2000": (lambda rgb: jpeg2000(rgb[..., [0] * 5].copy()), "5 bands"),
    "jpeg-ls": (lambda rgb: bytes(imagecodecs.jpegls_encode(eight(rgb))), "is a JPEG-LS"),
    "text-like-bmp": (lambda rgb: b"BMW price list\n" * 9, "not a PNG, JPEG"),
    "animated-gif": (_pages("GIF"), "animation"),
    "heic": (lambda rgb: b"\0\0\0\x18ftypheic" + bytes(99), "is a HEIC"),
    "halved-png": (lambda rgb: halved(png(rgb)), "cut off"),
    "halved-jpeg": (lambda rgb: halved(jpeg(rgb)), "cut off"),
    "jpeg-cut-after-thumbnail": (lambda rgb: jpeg_with_thumbnail(rgb)[:-30], "cut off"),
    "jpeg-never-filled": (lambda rgb: jpeg(rgb)[:-90] + bytes(90), "cut off"),
    "halved-bmp": (lambda rgb: halved(opencv(".bmp", eight(rgb))), "cut off"),
    "halved-tiff": (lambda rgb: halved(tiff(rgb)), "cut off"),
    "halved-lzw-tiff": (lambda rgb: halved(_lzw(rgb)), "cut off"),
    "halved-webp": (lambda rgb: halved(opencv(".webp", eight(rgb))), "cut off"),
    "halved-ppm": (lambda rgb: halved(ppm(rgb, 65535)), "cut off"),
    "huge-png": (lambda rgb: png(rgb, size=(100_000, 100_000)), "limits.max_pixels"),
    "huge-ppm": (lambda rgb: b"P6 100000 100000 255\n" + bytes(99), "limits.max_pixels"),
    "no-pixels": (lambda rgb: png(rgb, size=(0, 5)), "0 x 5 pixels"),
    "tiff-stack": (_pages("TIFF"), "stack of several pages"),
    "tiff-stack-cut-after-a-page": (lambda rgb: _first_page_of(_pages("TIFF")(rgb)), "cut off"),
    "tiff-two-orientations": (
        lambda rgb: tiff(rgb, extratags=[(274, "H", 1, 6), (274, "H", 1, 3)]),
        "two values for its tag Orientation",
    ),
    "animated-png": (_pages("PNG"), "animation"),
    "animated-webp": (_pages("WEBP"), "animation"),
    "signed-tiff": (lambda rgb: tiff(rgb[..., :1].astype(np.int16)), "16-bit signed integers"),
    "32-bit-tiff": (lambda rgb: tiff(rgb[..., :1].astype(np.uint32)), "32-bit integers"),
    "five-bands": (lambda rgb: tiff(rgb[..., [0] * 5], photometric="minisblack"), "5 bands"),
    "infrared-band": (lambda rgb: tiff(rgb[..., [0, 1, 2, 0]], extrasamples=["unspecified"]), "4 bands"),
    "lab-tiff": (lambda rgb: tiff(eight(rgb), photometric="cielab"), "Lab"),
}
#: Found only by decoding.
BAD_PIXELS = {
    "float-to-255": (lambda rgb: tiff(floats(rgb) * 255), "float pixels run from .* Scale them to 0..1"),
    "float-negative": (lambda rgb: tiff(floats(rgb) * 2 - 1), "float pixels run from -"),
    "float-nan": (lambda rgb: tiff(np.where(rgb == rgb.max(), np.nan, floats(rgb))), "NaN"),
    "png-altered": (lambda rgb: _overwritten(png(rgb), 200, 4), "damaged"),
    "png-too-few-rows": (lambda rgb: png(rgb[:-1], size=rgb.shape[1::-1]), "damaged"),
    "jpeg-cut-and-closed": (lambda rgb: jpeg(rgb)[:-90] + b"\xff\xd9", "damaged or cut off"),
    "jpeg-middle-lost": (lambda rgb: jpeg(rgb)[:-150] + jpeg(rgb)[-40:], "damaged"),
    "deflate-tiff-altered": (lambda rgb: _overwritten(tiff(rgb, compression="zlib"), 900, 9), "damaged"),
    "lzw-tiff-altered": (lambda rgb: _overwritten(_lzw(eight(rgb)), 300, 99, 255), "damaged"),
}
BAD = BAD_HEADER | BAD_PIXELS
