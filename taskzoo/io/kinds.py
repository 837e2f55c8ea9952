"""Knows the kinds of file that hold pictures or measurements, whether or not a reader of ours takes them."""

import re
from collections.abc import Collection
from itertools import islice
from pathlib import Path

from PIL import AvifImagePlugin, GifImagePlugin

_ENDINGS = {
    "stills": "png apng jpg jpeg jpe jfif mpo bmp dib tif tiff btf webp ppm pgm pbm pnm pam pfm gif avif jp2 j2k "
    "j2c jpc jpf jpx jxl jxr jls heic heif hif psd psb xcf exr hdr tga pcx dds ico qoi sgi svg eps pdf",
    "camera raw": "raw dng cr2 cr3 crw nef nrw arw srf sr2 raf orf rw2 pef srw 3fr iiq x3f",
    "science": "dcm dicom ima nii nii.gz nrrd mha mhd mrc dm3 dm4 czi nd2 lif lsm oib ims svs ndpi fits fit fts "
    "nc nc4 grib grib2 grb grb2 h5 hdf hdf5 mat npy npz",
    "video": "mp4 m4v mov avi mkv webm mpg mpeg wmv flv mts m2ts 3gp ogv y4m",
    "rarer video": "qt f4v 3g2 mj2 divx asf ts m2t vob ogm mxf nut ivf dv rm rmvb wtv dav cine ser "
    "h264 264 avc h265 265 hevc h266 266 vvc h263 m1v m2v mpv mjpeg mjpg obu vc1",
    "unread video": "yuv seq fmf ufmf r3d braw mlv lrv insv tod swf m3u8",
    "archives": "zip tar tgz tar.gz 7z rar parquet tfrecord mdb",
}
#: Files with these endings may be data. A listing that passes over one says so.
DATA_SUFFIXES = tuple(f".{ending}" for endings in _ENDINGS.values() for ending in endings.split())
STILL_SUFFIXES = tuple(f".{ending}" for ending in _ENDINGS["stills"].split())
#: How the name of a pack ends: a file that holds many samples, which `taskzoo.io.packs` reads.
PACK_NAME = r"\.tar|\.parquet|\bdata\.mdb"
#: Runs whose `listing_rules` are below 4 listed only these videos, and resume without the others.
FIRST_VIDEO_SUFFIXES = tuple(f".{ending}" for ending in _ENDINGS["video"].split())
VIDEO_SUFFIXES = (*FIRST_VIDEO_SUFFIXES, *(f".{ending}" for ending in _ENDINGS["rarer video"].split()))
#: How many of a file's first bytes `name_format` needs.
START_BYTES = 512
#: The 128 bytes before DICM may be anything, even a TIFF header. Old archives' files begin with their first field.
DICOM_START = rb".{128}DICM|([\x02\x08]\0[\0-\x18]\0|\0\x08\0[\0-\x18])(UL|CS|UI|OB|DA|[\x02-\x40]\0\0\0)"

_SIGNATURES = {
    rb"\x89PNG": "a PNG image",
    rb"\xff\xd8\xff": "a JPEG image",
    rb"II[*+]\0|MM\0[*+]": "a TIFF image",
    rb"GIF8[79]a": "a GIF",
    rb"RIFF....WEBP": "a WebP image",
    rb"....ftypavi": "an AVIF image",
    rb"....ftyp(hei|mif|hev|msf)": "a HEIC image",
    rb"....ftypcrx|FUJIFILMCCD|IIR[OS]|IIU\0": "a camera raw file",
    rb"....(ftyp|moov|mdat)|\x1aE\xdf\xa3": "a video",
    rb"FLV\x01|0&\xb2u|YUV4MPEG2|DKIF|\x06\x0e\+4\x02\x05|(....)?G@[\0\x11].{185,189}G": "a video",
    rb"\0\0\0?\x01[\x09\x27\x40\x46\x67\xb0\xb3\xba]": "a video",  # a raw stream, or an MPEG file
    rb"RIFF": "a video or sound file",
    rb"....jP  |\xff\x4f\xff\x51": "a JPEG 2000 image",
    rb"....JXL |\xff\x0a": "a JPEG XL image",
    rb"v/1\x01": "an OpenEXR image",
    rb"#\?R(ADIANCE|GBE)": "a Radiance HDR image",
    rb"%PDF": "a PDF",
    rb"8BPS": "a Photoshop file",
    rb"(<\?xml[^>]*>\s*)?(<!DOCTYPE svg|<svg)": "an SVG drawing",
    DICOM_START: "a DICOM file",
    rb"SIMPLE  =": "a FITS file",
    rb"GRIB": "a GRIB file",
    rb"\x0e\x03\x13\x01": "an HDF4 file",
    rb"\x93NUMPY": "a NumPy array",
    rb"MATLAB \d": "a MATLAB file",
    rb"PK\x03\x04": "a zip archive",
    rb"\x1f\x8b\x08|BZh[1-9]1AY|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a|.{257}ustar": "an archive",
}
_MAY_MOVE = {".gif": GifImagePlugin.GifImageFile, ".avif": AvifImagePlugin.AvifImageFile}


def name_format(start: bytes) -> str | None:
    """Say what a file that begins with `start` is, as in `a zip archive`, so that it is not called damaged."""
    return next((name for pattern, name in _SIGNATURES.items() if re.match(pattern, start, re.DOTALL)), None)


def format_of(path: str | Path) -> str | None:
    """Return `name_format` of a file, or None if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return name_format(file.read(START_BYTES))
    except OSError:
        return None


def is_animation(path: str) -> bool:
    """Tell whether a file is a GIF or AVIF of several frames, which is a video rather than a still."""
    reader = _MAY_MOVE.get(path[path.rfind(".") :].lower())
    if reader is None:
        return False
    try:
        with reader(path) as image:
            return bool(image.is_animated)  # type: ignore[attr-defined]
    except Exception:  # reading the file will name its fault
        return False


def some(names: Collection[object], count: int = 3, separator: str = ", ") -> str:
    """List the first `count` of `names`, and count the rest."""
    rest = f" and {len(names) - count:,} more" if len(names) > count else ""
    return separator.join(map(str, islice(names, count))) + rest
