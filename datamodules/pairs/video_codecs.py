"""A round trip through a video codec, as a key frame with 4:2:0 chroma."""

from fractions import Fraction
from types import ModuleType

import numpy as np

from taskzoo.errors import UserError, import_extra
from taskzoo.io.images import Pixels
from taskzoo.io.images.pixels import with_channels

#: FFmpeg's encoder and decoder for each of `data.damage.video_codecs`.
CODERS = {
    "h264": ("libx264", "h264"),
    "hevc": ("libx265", "hevc"),
    "mpeg2": ("mpeg2video", "mpeg2video"),
    "mpeg4": ("mpeg4", "mpeg4"),
}
#: Frames are padded to whole blocks of HEVC, which hold whole blocks of the others.
BLOCK = 32


def pyav_for(codec: str) -> ModuleType:
    av = import_extra("av", "video", "data.damage.video_prob")
    if CODERS[codec][0] not in av.codecs_available:
        raise UserError(f"This build of PyAV cannot encode {codec}. Take it out of data.damage.video_codecs.")
    return av


def compressed(image: Pixels, codec: str, qp: int) -> Pixels:
    """Return 8-bit H x W x (1 or 3) pixels as they come back. `qp` is the quantiser on H.264's scale."""
    av = pyav_for(codec)
    height, width, channels = image.shape
    padded = np.pad(with_channels(image, 3), ((0, -height % BLOCK), (0, -width % BLOCK), (0, 0)), "edge")
    encoder, decoder = map(av.CodecContext.create, CODERS[codec], "wr")
    encoder.height, encoder.width = padded.shape[:2]
    encoder.pix_fmt = "yuv420p"
    encoder.time_base = Fraction(1, 25)
    encoder.options = _options(codec, qp)
    encoder.thread_count = decoder.thread_count = 1  # the pixels may depend on the number of threads
    packets = [*encoder.encode(av.VideoFrame.from_ndarray(padded, "rgb24")), *encoder.encode(None)]
    (frame,) = (frame for packet in (*packets, None) for frame in decoder.decode(packet))
    # FFmpeg's direct way from 4:2:0 to RGB darkens by more than a level.
    decoded = frame.reformat(format="yuv444p").to_ndarray(format="rgb24")
    return with_channels(decoded[:height, :width], channels)


def _options(codec: str, qp: int) -> dict[str, str]:
    fixed = f"qp={qp}:ipratio=1"  # a key frame would otherwise get a finer quantiser
    if codec == "h264":
        return {"preset": "veryfast", "x264-params": f"{fixed}:cpu-independent=1"}
    if codec == "hevc":
        return {"preset": "veryfast", "x265-params": f"{fixed}:ctu={BLOCK}:pools=none:log-level=none"}
    # H.264's step doubles every 6 and is 1 at 4. MPEG's is twice its quantiser.
    quantiser = str(min(31, round(2 ** ((qp - 4) / 6) / 2)))
    return {"qmin": quantiser, "qmax": quantiser, "flags": "+bitexact"}
