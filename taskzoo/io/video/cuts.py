"""Finds the signs that a video was cut off. FFmpeg takes most such files for shorter ones."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from taskzoo.io.video.opening import RAW_STREAMS, damaged

if TYPE_CHECKING:
    from av import VideoStream
    from av.container import InputContainer

_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_LONGEST_OGG_PAGE = 65_307
#: These formats end with their last frame, before which FFmpeg's position lies by so many bytes.
_FRAME_HEADS = {"yuv4mpegpipe": 0, "ivf": 12}


class Packet(NamedTuple):
    """A frame as it is stored."""

    stamp: Any  # or None
    size: int
    is_keyframe: bool


def whole_packets(path: str, container: "InputContainer", stream: "VideoStream") -> list[Packet]:
    """Return the packets of the frames that are shown, unless the file lacks some."""
    packets: list[Packet] = []
    ends: dict[int, float] = {}
    end_of_frames = 0
    for packet in container.demux():
        if packet.pts is not None:
            end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
            ends[packet.stream_index] = max(end, ends.get(packet.stream_index, end))
        if packet.stream_index != stream.index or not packet.size:
            continue
        if packet.is_corrupt:
            raise damaged(path, f"at frame {len(packets):,}")
        end_of_frames = (packet.pos or 0) + packet.size
        if not packet.is_discard:  # a trimmed clip keeps the frames that its first ones are built on
            packets.append(Packet(packet.pts, packet.size, packet.is_keyframe))
    form = container.format.name.partition(",")[0]
    reached, promised = max(ends.values(), default=0.0), (container.duration or 0) / 1e6
    # A stated duration is rounded, and that of MPEG and raw streams is only FFmpeg's guess.
    if reached < promised - max(0.25, promised / 100) and form not in ("mpeg", *RAW_STREAMS):
        raise damaged(path, f"it ends after {reached:.1f} of its {promised:.1f} seconds")
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        has_part_of_frame = form in _FRAME_HEADS and end_of_frames + _FRAME_HEADS[form] < size
        if has_part_of_frame or (form in _IS_CUT and _IS_CUT[form](file, size)):
            raise damaged(path, f"its end is missing, after frame {len(packets):,}")
    return packets


def _read(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(max(offset, 0))
    return file.read(count)


def _mp4_is_cut(file: BinaryIO, size: int) -> bool:
    """Its boxes state their lengths. Phones append data that is no box."""
    offset = 0
    while len(head := _read(file, offset, 16)) >= 8:
        length = int.from_bytes(head[8:] if head[:4] == b"\0\0\0\1" else head[:4])
        if length < 8:  # it runs to the end of the file
            break
        offset += length
        if offset > size:
            return head[4:8] in (b"mdat", b"moof", b"moov")
    return False


def _matroska_is_cut(file: BinaryIO, size: int) -> bool:
    """Its segment states its length. In a live recording only the elements inside do."""
    offset = 0
    while (head := _read(file, offset, 13)) and head[0] >= 0x10:
        # The first set bit of a name or a number tells how many bytes it has.
        name = head[: 9 - head[0].bit_length()]
        width = 9 - int.from_bytes(head[len(name) : len(name) + 1]).bit_length()
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(head[len(name) : len(name) + width]) & unknown
        offset += len(name) + width + (0 if length == unknown else length)
        if name == b"\x18\x53\x80\x67" and length != unknown:
            break
    return offset > size


def _program_stream_is_cut(file: BinaryIO, size: int) -> bool:
    """The packets of its last pack state their lengths."""
    pack = _read(file, size - 2**17, 2**17).rpartition(b"\0\0\1\xba")[2]
    if len(pack) < 10:
        return True
    offset = 10 + (pack[9] & 7) if pack[0] & 0x40 else 8  # MPEG-2's head, or MPEG-1's
    while pack[offset : offset + 3] == b"\0\0\1" and pack[offset + 3 : offset + 4] > b"\xba":
        offset += 6 + int.from_bytes(pack[offset + 4 : offset + 6])
    return offset > len(pack)


def _avi_is_cut(file: BinaryIO, size: int) -> bool:
    """It has a chunk for each gigabyte, which states its length unless it was written to a pipe."""
    offset = 0
    while (head := _read(file, offset, 8))[:4] == b"RIFF" and head[4:] != b"\xff" * 4:
        offset += 8 + int.from_bytes(head[4:], "little")
    return offset > size + 8  # some cameras count the chunk's own head


def _asf_is_cut(file: BinaryIO, size: int) -> bool:
    properties = _read(file, 0, 2**16).partition(_ASF_FILE_PROPERTIES)[2]
    is_broadcast = int.from_bytes(properties[72:76], "little") & 1
    return not is_broadcast and int.from_bytes(properties[24:32], "little") > size


def _flv_is_cut(file: BinaryIO, size: int) -> bool:
    """Each tag is followed by its length."""
    length = int.from_bytes(_read(file, size - 4, 4))
    return length > size or int.from_bytes(_read(file, size - 4 - length, 4)[1:]) not in (length - 11, length)


def _ogg_is_cut(file: BinaryIO, size: int) -> bool:
    """Its last page is marked as such, and lists the lengths of its parts."""
    page = _read(file, size - _LONGEST_OGG_PAGE, _LONGEST_OGG_PAGE).rpartition(b"OggS\0")[2]
    return len(page) < 22 or not page[0] & 4 or len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]])


def _transport_stream_is_cut(file: BinaryIO, size: int) -> bool:
    """Its packets have 188 bytes that begin with the sync byte G, and may have 4 more before them or 16 after."""
    tail = _read(file, size - 3 * 204, 3 * 204)
    return not any(tail[-last::-step][:3] == b"GGG" for last, step in ((188, 188), (188, 192), (204, 204)))


_IS_CUT: dict[str, Callable[[BinaryIO, int], bool]] = {
    "mov": _mp4_is_cut,
    "matroska": _matroska_is_cut,
    "avi": _avi_is_cut,
    "asf": _asf_is_cut,
    "flv": _flv_is_cut,
    "ogg": _ogg_is_cut,
    "dv": lambda _, size: size % 12_000 > 0,  # frames are made of blocks of this size
    "mjpeg": lambda file, size: b"\xff\xd9" not in _read(file, size - 64, 64),  # a JPEG's end
    "mpeg": _program_stream_is_cut,
    "mpegts": _transport_stream_is_cut,
}
