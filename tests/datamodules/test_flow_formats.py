import struct

import cv2
import numpy as np
import pytest

from taskzoo.datamodules.flow.formats import probe_flow, read_flow, write_flo
from taskzoo.errors import DataError
from tests.flow_files import write_flow
from tests.memory import peak_growth

FLOW = np.random.RandomState(0).randint(-2000, 2000, (5, 7, 2)).astype(np.float32) / 64
FLOW[1, 2] = np.nan
SUFFIXES = [".flo", ".pfm", ".png"]


@pytest.mark.parametrize("name, tolerance", [("crop.flo", 0), ("crop.pfm", 0), ("crop_kitti.png", 1 / 64)])
def test_real_files_match_opencv(shared, name, tolerance):
    expected = cv2.readOpticalFlow(str(shared / "samples/flow/RubberWhale/flow10.flo"))[100:124, 132:164]
    assert np.abs(read_flow(shared / "samples/flow/formats" / name) - expected).max() <= tolerance


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_unknown_flow_is_nan_whatever_the_suffix_claims(tmp_path, suffix):
    write_flow(tmp_path / f"a{suffix}", FLOW)
    path = (tmp_path / f"a{suffix}").rename(tmp_path / "b.FLO")
    assert probe_flow(path) == (5, 7)
    np.testing.assert_array_equal(read_flow(path), FLOW)


@pytest.mark.parametrize("header, dtype", [(b"PF\n7 5\n1.0\n", ">f4"), (b"PF\r\n7  5\r\n-1\r\n", "<f4")])
def test_pfm_byte_orders_and_line_ends(tmp_path, header, dtype):
    (tmp_path / "a.pfm").write_bytes(header + np.dstack([FLOW, FLOW[..., 0]])[::-1].astype(dtype).tobytes())
    np.testing.assert_array_equal(read_flow(tmp_path / "a.pfm"), FLOW)


def test_opencv_reads_what_we_write(tmp_path):
    write_flo(tmp_path / "a.flo", np.asfortranarray(FLOW))
    read = cv2.readOpticalFlow(str(tmp_path / "a.flo"))
    np.testing.assert_array_equal(np.where(read > 1e9, np.nan, read), FLOW)


@pytest.mark.parametrize(
    "contents, cause",
    [
        (b"", "empty"),
        (b"<!DOCTYPE html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS"),
        (b"PIEH" + struct.pack("<ii", 100_000, 100_000), "max_pixels"),
        (b"PIEH" + struct.pack("<ii", 20_000, 20_000), "cut off"),
        (b"PIEH" + struct.pack("<ii", -1, -1) + bytes(8), "damaged"),
        (b"PF\n100000 100000\n-1\n", "max_pixels"),
        (b"Pf\n1 1\n-1\n" + bytes(4), "one-channel"),
        (b"PF\n1 1\n0\n" + bytes(12), "byte order"),
        (cv2.imencode(".png", np.zeros((2, 2, 3), np.uint8))[1].tobytes(), "16-bit"),
    ],
)
def test_bad_files_are_named_without_allocating(tmp_path, contents, cause):
    (tmp_path / "bad.flo").write_bytes(contents)
    with peak_growth() as growth, pytest.raises(DataError, match=f"bad.flo.*{cause}"):
        read_flow(tmp_path / "bad.flo")
    assert growth.bytes < 10**8


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_cut_off_and_altered_files_give_their_flow_or_our_error(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    random = np.random.RandomState(0)
    write_flow(path, FLOW)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(DataError, match=path.name):
            probe_flow(path)
    for _ in range(300):
        altered = bytearray(whole)
        altered[random.randint(random.choice([16, len(whole)]))] = random.randint(256)
        path.write_bytes(altered)
        try:
            flow = read_flow(path)
        except DataError as error:
            assert path.name in str(error)
        else:
            # Raw floats have no checksum: one pixel may change, or all with PFM's sign of byte order.
            changed = (~np.isclose(flow, FLOW, equal_nan=True)).any(2).sum()
            assert changed <= (suffix != ".png") or (suffix == ".pfm" and altered[7:8] != b"-")
