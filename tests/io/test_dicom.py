"""DICOM files, against pydicom's own examples and small changes to them."""

import logging

import numpy as np
import pytest

from taskzoo.errors import DataError
from taskzoo.io.dicom import is_dicom, probe_dicom, read_dicom, spacing_within
from tests.dicom_files import M_MODE, changed, example, with_region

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
    assert info.spacing is None and not info.regions and doubt in info.doubt


def between(file, *points):
    info = probe_dicom(file)
    assert info.spacing is None, "no spacing holds for a whole ultrasound frame"
    return spacing_within(info.regions, np.array(points, float))


def test_a_region_within_its_frame_gives_millimetres(tmp_path):
    assert between(with_region(tmp_path / "a"), (0, 0), (320, 240)) == pytest.approx((0.3, 0.4))
    assert between(with_region(tmp_path / "b", {"PhysicalUnitsXDirection": 4}), (9, 9)) is None
    assert "centimetres" in probe_dicom(tmp_path / "b").doubt
    assert is_dicom(tmp_path / "a") and not is_dicom(__file__)


def test_an_m_mode_strip_does_not_get_its_thumbnails_spacing(tmp_path):
    file = with_region(tmp_path / "a", *M_MODE)
    assert between(file, (110, 10), (200, 70)) == pytest.approx((0.3, 0.4))
    for ends in ([(150, 100), (150, 200)], [(150, 40), (150, 200)], [(150, 40), (20, 40)]):
        assert between(file, *ends) is None


@pytest.mark.parametrize("scale", [0.03, 0.01])
def test_two_views_side_by_side_have_no_length_between_them(tmp_path, scale):
    right = {"RegionLocationMinX0": 160, "PhysicalDeltaX": scale}
    file = with_region(tmp_path / "a", {"RegionLocationMaxX1": 159}, right)
    assert between(file, (10, 10), (150, 10)) == pytest.approx((0.3, 0.4))
    assert between(file, (170, 10), (300, 10)) == pytest.approx((10 * scale, 0.4))
    assert between(file, (150, 10), (170, 10)) is None


@pytest.mark.parametrize(
    ("over", "has_mm"),
    [
        ({}, True),
        ({"RegionSpatialFormat": 4}, True),
        ({"RegionSpatialFormat": 3}, False),
        ({"PhysicalDeltaX": 1}, False),
    ],
    ids=["colour flow", "an ECG trace", "a Doppler strip", "a zoomed inset"],
)
def test_a_region_on_top_of_the_plane(tmp_path, over, has_mm):
    file = with_region(tmp_path / "a", {}, over | {"RegionLocationMinY0": 200})
    assert (between(file, (10, 10), (10, 220)) is not None) == has_mm


@pytest.mark.parametrize(
    ("fields", "spacing"),
    [
        ({}, None),
        ({"ImagerPixelSpacing": [0.2, 0.1]}, None),
        ({"NominalScannedPixelSpacing": [0.2, 0.1], "Modality": "OT"}, None),
        ({"ImagerPixelSpacing": [0.24, 0.12]}, (0.1, 0.2)),
        ({"PixelSpacingCalibrationType": "FIDUCIAL"}, (0.1, 0.2)),
    ],
)
def test_an_x_ray_has_millimetres_only_once_it_is_calibrated(tmp_path, fields, spacing):
    info = probe_dicom(changed(tmp_path / "a", **{"Modality": "DX", "PixelSpacing": [0.2, 0.1]} | fields))
    assert info.spacing == spacing and ("detector" in info.doubt) == (spacing is None)
    assert info.pixel_aspect == 0.5


@pytest.mark.parametrize(("rows", "spacing"), [((0.5, 0.5), (0.7, 0.5)), ((0.5, 0.6), None)])
def test_an_enhanced_file_has_the_spacing_that_its_frames_agree_on(tmp_path, rows, spacing):
    groups = [pydicom.Dataset() for _ in rows]
    for group, between_rows in zip(groups, rows, strict=True):
        group.PixelMeasuresSequence = [pydicom.Dataset()]
        group.PixelMeasuresSequence[0].PixelSpacing = [between_rows, 0.7]
    assert probe_dicom(changed(tmp_path / "a", PerFrameFunctionalGroupsSequence=groups)).spacing == spacing


def test_the_cases_of_a_spacing_stated_elsewhere(shared):
    folder = shared / "cases/dicom_spacing_elsewhere/input"
    assert probe_dicom(folder / "enhanced.dcm").spacing == (0.325, 0.564)
    assert read_dicom(folder / "enhanced.dcm").mean() == pytest.approx(0.24, abs=0.01)
    x_ray = probe_dicom(folder / "xray.dcm")
    assert x_ray.spacing is None and "ImagerPixelSpacing" in x_ray.doubt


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
