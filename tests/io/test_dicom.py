"""DICOM files, against pydicom's own examples and small changes to them."""

import logging

import numpy as np
import pytest

from taskzoo.errors import DataError
from taskzoo.io.dicom import is_dicom, probe_dicom, read_dicom
from tests.dicom_files import example, with_region

pydicom = pytest.importorskip("pydicom")


def test_a_cine_has_its_frames_times_and_colours():
    file = example("examples_ybr_color.dcm")
    info = probe_dicom(file)
    assert (info.frames, info.height, info.width) == (30, 240, 320)
    assert info.seconds[[0, 29]] == pytest.approx([0, 29 * 0.033333])
    last = read_dicom(file, 29)
    assert np.array_equal(last, pydicom.dcmread(file).pixel_array[29]) and not np.array_equal(
        last, read_dicom(file)
    )
    assert np.median(last[200:, :40], (0, 1)).max() < 10, "black would be green if YBR were converted twice"


def test_a_palette_becomes_colours_and_rgb_stays():
    data = pydicom.dcmread(example("examples_palette.dcm"))
    tables = [
        np.frombuffer(data[f"{each}PaletteColorLookupTableData"].value, "<u2")
        for each in ("Red", "Green", "Blue")
    ]
    assert np.array_equal(read_dicom(data.filename), np.stack(tables, 1)[data.pixel_array])
    file = example("examples_rgb_color.dcm")
    assert (
        np.array_equal(read_dicom(file), pydicom.dcmread(file).pixel_array) and probe_dicom(file).frames == 1
    )


@pytest.mark.parametrize(
    ("name", "doubt"),
    [
        ("examples_ybr_color.dcm", "overruns"),
        ("examples_palette.dcm", "overruns"),
        ("examples_rgb_color.dcm", "none"),
    ],
)
def test_no_example_has_a_spacing_to_trust(name, doubt):
    info = probe_dicom(example(name))
    assert info.spacing is None and doubt in info.doubt


def test_a_region_within_its_frame_gives_millimetres(tmp_path):
    assert probe_dicom(with_region(tmp_path / "a")).spacing == pytest.approx((0.3, 0.4))
    assert probe_dicom(with_region(tmp_path / "b", {"PhysicalUnitsXDirection": 4})).spacing is None
    assert probe_dicom(with_region(tmp_path / "c", {}, {"RegionSpatialFormat": 3})).spacing == pytest.approx(
        (0.3, 0.4)
    )
    assert "different scales" in probe_dicom(with_region(tmp_path / "d", {}, {"PhysicalDeltaX": 0.01})).doubt
    assert is_dicom(tmp_path / "a") and not is_dicom(__file__)


def test_grey_is_shown_through_its_window_and_spacing_is_rows_first(tmp_path):
    data = pydicom.dcmread(example("CT_small.dcm"))
    data.WindowCenter, data.WindowWidth, data.PixelSpacing = 40, 400, [0.5, 0.7]
    data.save_as(tmp_path / "a.dcm")
    shown = pydicom.pixels.apply_windowing(pydicom.pixels.apply_modality_lut(data.pixel_array, data), data)
    wanted = (shown - shown.min()) / np.ptp(shown)
    np.testing.assert_allclose(read_dicom(tmp_path / "a.dcm")[..., 0], wanted, atol=1e-5)
    assert probe_dicom(tmp_path / "a.dcm").spacing == (0.7, 0.5)
    data.PhotometricInterpretation = "MONOCHROME1"
    data.save_as(tmp_path / "b.dcm")
    np.testing.assert_allclose(read_dicom(tmp_path / "b.dcm")[..., 0], 1 - wanted, atol=1e-5)


def test_damage_gives_pixels_or_a_message_that_quotes_no_field(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    whole = with_region(tmp_path / "whole.dcm").read_bytes()
    rng = np.random.default_rng(0)
    messages = []
    for number in range(60):
        at = int(rng.integers(1500))
        file = tmp_path / f"{number}.dcm"
        file.write_bytes(whole[: at * 20] if number % 4 == 0 else whole[:at] + rng.bytes(3) + whole[at + 3 :])
        try:
            assert read_dicom(file, probe_dicom(file).frames - 1).ndim == 3
        except DataError as error:
            messages.append(str(error))
    assert len(messages) > 15 and "Hopper" not in " ".join(messages) + caplog.text


def test_a_report_is_no_image():
    with pytest.raises(DataError, match="holds no image"):
        probe_dicom(example("reportsi.dcm"))
