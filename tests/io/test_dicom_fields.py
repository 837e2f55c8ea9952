"""Every file that comes with pydicom against pydicom's reading, and each field that changes what is shown."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest

from taskzoo.errors import DataError
from taskzoo.io.dicom import is_dicom, probe_dicom, read_dicom
from taskzoo.io.dicom.file import opened
from tests.dicom_files import example

pydicom = pytest.importorskip("pydicom")
uid = pydicom.uid
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# pydicom's own listing would download the files that its wheel lacks.
BUNDLED = sorted(file for file in (Path(pydicom.__file__).parent / "data").rglob("*") if file.is_file())
DAMAGED = {"MR_truncated.dcm", "badVR.dcm", "JPEG2000-embedded-sequence-delimiter.dcm"}
RAMP = np.arange(48 * 64).reshape(48, 64).astype(np.uint16)
BYTES = (RAMP % 256).astype(np.uint8)


def item(**fields):
    dataset = pydicom.Dataset()
    dataset.update(fields)
    return dataset


def table(entries, first, bits):
    dataset = pydicom.Dataset()
    dataset.add_new("LUTDescriptor", "US", [len(entries), first, bits])
    dataset.add_new("LUTData", "OW", entries.tobytes())
    return [dataset]


def save(path, values, syntax=uid.ExplicitVRLittleEndian, encode=None, **fields):
    """Save frames x H x W (x 3) `values` without pydicom's help with the pixels."""
    is_colour, bits = values.ndim == 4, 8 * values.itemsize
    data = item(
        **{"SOPClassUID": uid.SecondaryCaptureImageStorage, "SOPInstanceUID": "1.2.3", "BitsAllocated": bits},
        **dict(zip(("NumberOfFrames", "Rows", "Columns"), values.shape, strict=False)),
        **{"SamplesPerPixel": 3 if is_colour else 1, "PlanarConfiguration": 0, "BitsStored": bits},
        PhotometricInterpretation="RGB" if is_colour else "MONOCHROME2",
        PixelRepresentation=int(values.dtype.kind == "i"),
    )
    data.update(fields)
    if encode:
        data.add_new("PixelData", "OB", pydicom.encaps.encapsulate([bytes(encode(each)) for each in values]))
    elif values.dtype.kind == "f":
        data.FloatPixelData = values.tobytes()
    else:
        stored = np.moveaxis(values, -1, 1) if data.PlanarConfiguration else values
        order = "<" if syntax.is_little_endian else ">"
        data.add_new(
            "PixelData", "OW" if bits > 8 else "OB", stored.astype(values.dtype.newbyteorder(order)).tobytes()
        )
    data.file_meta = pydicom.dataset.FileMetaDataset(item(TransferSyntaxUID=syntax))
    data.save_as(path, enforce_file_format=True)
    return path


def as_floats(pixels):
    return pixels / (np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1)


def shown_by_pydicom(data):
    """Return frames x H x W x channels in 0..1."""
    frames = data.pixel_array.reshape(-1, data.Rows, data.Columns, data.SamplesPerPixel)
    if data.PhotometricInterpretation == "PALETTE COLOR":
        return as_floats(pydicom.pixels.apply_color_lut(frames[..., 0], data))
    if data.SamplesPerPixel == 3 or (data.BitsStored == 8 and "WindowWidth" not in data):
        return frames / (2**data.BitsStored - 1)
    values = pydicom.pixels.apply_modality_lut(frames, data).astype(float)
    if "WindowWidth" in data:
        values, ends = (
            pydicom.pixels.apply_windowing(each, data) for each in (values, np.array([-1e9, 1e9]))
        )
    else:
        ends = values[frames != data.get("PixelPaddingValue", np.nan)]
    shown = ((values - ends.min()) / (np.ptp(ends) or 1)).clip(0, 1)
    return 1 - shown if data.PhotometricInterpretation == "MONOCHROME1" else shown


def reason_to_refuse(file, data):
    if file.name in DAMAGED:
        return "damaged"
    if "Rows" in data and "PixelData" not in data:
        return "ends before its pixels"
    return "no image" if data.preamble or "SOPClassUID" in data else "without the header"


def test_pydicoms_files_are_read_as_it_reads_them_or_refused_for_a_true_reason():
    alike = 0
    for file in filter(is_dicom, BUNDLED):
        data = pydicom.dcmread(file, force=True)
        if file.name in DAMAGED or not data.get("Rows") or "PixelData" not in data:
            with pytest.raises((ValueError, RuntimeError, AttributeError)):
                shown_by_pydicom(data)
            with pytest.raises(DataError, match=reason_to_refuse(file, data)):
                read_dicom(file, probe_dicom(file).frames - 1)
            continue
        ours = np.array([as_floats(read_dicom(file, number)) for number in range(probe_dicom(file).frames)])
        try:
            theirs = shown_by_pydicom(data)
        except RuntimeError:  # it has no plugin for this one
            assert ours.shape[1:3] == (data.Rows, data.Columns) and ours.std() > 0, file.name
        else:
            assert ours.shape == theirs.shape and np.abs(ours - theirs).max() < 1e-5, file.name
            alike += 1
    assert alike > 80
    for file in (each for each in BUNDLED if not is_dicom(each)):
        assert b"\xe0\x7f\x10\0" not in file.read_bytes() or file.suffix == ".gz", (
            f"{file.name} has pixel data"
        )


@pytest.mark.parametrize(
    ("name", "twin"),
    [("MR_small_jpeg_ls_lossless.dcm", "MR_small.dcm"), ("SC_rgb_jpeg_gdcm.dcm", "SC_rgb_rle.dcm")],
)
def test_other_programs_lossless_jpegs_equal_their_twins(name, twin):
    np.testing.assert_array_equal(read_dicom(example(name)), read_dicom(example(twin)))


def test_the_shared_cases(shared):
    cases = shared / "cases"
    for name in ("big", "little"):
        file = cases / f"dicom_big_endian_palette/input/{name}.dcm"
        assert read_dicom(file).mean() == pytest.approx(36376.7, abs=0.1)
    cine = cases / "dicom_blank_first/input/blankfirst.dcm"
    np.testing.assert_allclose(
        read_dicom(cine, 3)[..., 0], pydicom.dcmread(cine).pixel_array[3] / 4080, atol=1e-6
    )
    assert read_dicom(cases / "dicom_deflated/input/deflated.dcm").mean() == pytest.approx(128.31, abs=0.01)
    with opened(cases / "dicom_jpeg_12_bit/input/twelve.dcm") as twelve:
        assert twelve.stored(0).mean() == pytest.approx(2053, abs=1)


SYNTAXES = {
    uid.ImplicitVRLittleEndian: None,
    uid.ExplicitVRBigEndian: None,
    uid.DeflatedExplicitVRLittleEndian: None,
    uid.JPEGLosslessSV1: lambda each: imagecodecs.jpeg8_encode(each, lossless=True, bitspersample=16),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: lambda each: imagecodecs.jpeg2k_encode(each, codecformat="j2k", reversible=True),
    uid.HTJ2KLossless: lambda each: imagecodecs.htj2k_encode(each, reversible=True),
}


@pytest.mark.parametrize("shape", [(2, 16, 24), (2, 16, 24, 3)], ids=["grey", "colour"])
@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_each_lossless_syntax_gives_the_same_frames_and_is_refused_when_cut(syntax, shape, tmp_path):
    values = np.random.default_rng(0).integers(0, 2**16, shape, np.uint16)
    values.flat[:2] = 0, 65535
    file = save(tmp_path / "a.dcm", values, syntax, SYNTAXES[syntax])
    assert read_dicom(file, 1).dtype.isnative
    np.testing.assert_allclose(as_floats(read_dicom(file, 1)).squeeze(), values[1] / 65535, atol=1e-6)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(DataError, match="cut off"):
        probe_dicom(file)


def test_a_jpeg_of_twelve_bits(tmp_path):
    def encode(frame):
        return imagecodecs.jpeg8_encode(frame, level=98, bitspersample=12)

    file = save(tmp_path / "a.dcm", RAMP[None], uid.JPEGExtended12Bit, encode, BitsStored=12)
    np.testing.assert_allclose(read_dicom(file)[..., 0], RAMP / RAMP.max(), atol=0.005)


def test_an_old_archives_file_without_a_preamble(tmp_path):
    data = pydicom.dcmread(save(tmp_path / "a.dcm", BYTES[None], uid.ImplicitVRLittleEndian))
    pydicom.dcmwrite(
        tmp_path / "IM1", pydicom.Dataset(dict(data.items())), implicit_vr=True, little_endian=True
    )
    assert b"DICM" not in (tmp_path / "IM1").read_bytes() and is_dicom(tmp_path / "IM1")
    np.testing.assert_array_equal(read_dicom(tmp_path / "IM1")[..., 0], BYTES)


def test_what_cannot_be_read_is_not_called_damaged(tmp_path):
    colour = np.stack([BYTES] * 3, -1)[None]
    refused = {
        "no decoder for MPEG-4": save(tmp_path / "a", colour, uid.MPEG4HP41, bytes),
        "YBR_PARTIAL_422": save(tmp_path / "b", colour, PhotometricInterpretation="YBR_PARTIAL_422"),
    }
    for cause, file in refused.items():
        with pytest.raises(DataError, match=cause):
            probe_dicom(file)


def test_colour_planes_and_colours_in_wider_words(tmp_path):
    colour = np.stack([BYTES, BYTES[::-1], 255 - BYTES], -1)
    np.testing.assert_array_equal(
        read_dicom(save(tmp_path / "a", colour[None], PlanarConfiguration=1)), colour
    )
    wide = save(tmp_path / "b", colour[None].astype(np.uint16), BitsStored=8)
    np.testing.assert_allclose(read_dicom(wide), colour / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "bits", "white"), [("<u2", 16, 65535), (">u2", 16, 65535), ("u1", 8, 255), ("<u2", 8, 255)]
)
def test_a_palette_in_each_form(dtype, bits, white, tmp_path):
    colours = np.random.default_rng(0).integers(0, white + 1, (1000, 3))
    fields = {"PhotometricInterpretation": "PALETTE COLOR"}
    for name, entries in zip(("Red", "Green", "Blue"), colours.T, strict=True):
        fields[f"{name}PaletteColorLookupTableDescriptor"] = [1000, 50, bits]
        fields[f"{name}PaletteColorLookupTableData"] = entries.astype(dtype).tobytes()
    syntax = uid.ExplicitVRBigEndian if dtype == ">u2" else uid.ExplicitVRLittleEndian
    pixels = read_dicom(save(tmp_path / "a", RAMP[None], syntax, **fields))
    np.testing.assert_array_equal(as_floats(pixels), colours[(RAMP.astype(int) - 50).clip(0, 999)] / white)


def test_a_segmented_palette(tmp_path):
    spring = pydicom.dcmread(next(file for file in BUNDLED if file.name == "spring.dcm"))
    fields = {each.keyword: each.value for each in spring.group_dataset(0x28) if "Lookup" in each.keyword}
    file = save(tmp_path / "a", BYTES[None], PhotometricInterpretation="PALETTE COLOR", **fields)
    np.testing.assert_array_equal(read_dicom(file), pydicom.pixels.apply_color_lut(BYTES, spring))


ROOTS = np.sqrt(np.arange(2000) / 1999)
LEVELS = RAMP.astype(float)
GREYS = {
    "sigmoid": (
        {"WindowCenter": 900, "WindowWidth": 500, "VOILUTFunction": "SIGMOID"},
        1 / (1 + np.exp(-4 * (LEVELS - 900) / 500)),
    ),
    "a narrow exact window": (
        {"RescaleSlope": 0.001, "WindowCenter": 1, "WindowWidth": 0.5, "VOILUTFunction": "LINEAR_EXACT"},
        (LEVELS - 750) / 500,
    ),
    "a table of 12 bits": (
        {"VOILUTSequence": table((ROOTS * 4095).round().astype("<u2"), 100, 12), "RescaleIntercept": -200},
        np.sqrt((LEVELS - 300).clip(0) / 1999),
    ),
    "a table of 8 bits": (
        {"VOILUTSequence": table((ROOTS * 255).round().astype("u1"), 0, 8)},
        np.sqrt(LEVELS / 1999),
    ),
    "a modality's table": (
        {"ModalityLUTSequence": table((ROOTS * 60_000).round().astype("<u2"), 0, 16)},
        np.sqrt(LEVELS / 1999),
    ),
    "a falling slope": ({"RescaleSlope": -1, "RescaleIntercept": 0}, 1 - LEVELS / 3071),
    "inverse": ({"PresentationLUTShape": "INVERSE"}, 1 - LEVELS / 3071),
    "inverse, said twice": (
        {"PresentationLUTShape": "INVERSE", "PhotometricInterpretation": "MONOCHROME1"},
        1 - LEVELS / 3071,
    ),
    "padding": ({"PixelPaddingValue": 0, "PixelPaddingRangeLimit": 70}, (LEVELS - 71) / 3000),
}


@pytest.mark.parametrize("name", GREYS)
def test_grey_is_shown_as_the_standard_says(name, tmp_path):
    fields, wanted = GREYS[name]
    pixels = read_dicom(save(tmp_path / "a", RAMP[None], **fields))
    np.testing.assert_allclose(pixels[..., 0], wanted.clip(0, 1), atol=0.0021)


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_a_cine_that_brightens_is_shown_over_the_range_of_all_frames(dtype, tmp_path):
    values = np.stack([RAMP * 0, RAMP // 9, RAMP]).astype(dtype) - 1000
    file = save(tmp_path / "a", values)
    np.testing.assert_allclose(
        [read_dicom(file, each)[..., 0] for each in range(3)], (values + 1000) / 3071, atol=1e-6
    )


def test_each_frame_of_an_enhanced_file_has_its_own_scale_and_time(tmp_path):
    groups = [
        item(
            PixelValueTransformationSequence=[item(RescaleSlope=slope, RescaleIntercept=0)],
            FrameContentSequence=[item(FrameReferenceDateTime=time)],
        )
        for slope, time in ((1, "20200101235959.9"), (2, "20200102000000.15"))
    ]
    shared = item(
        FrameVOILUTSequence=[item(WindowCenter=2000, WindowWidth=4000)],
        FramePixelDataPropertiesSequence=[item(ImagerPixelSpacing=[0.2, 0.1])],
    )
    fields = {"PerFrameFunctionalGroupsSequence": groups, "SharedFunctionalGroupsSequence": [shared]}
    file = save(tmp_path / "a", np.stack([RAMP * 2, RAMP]), **fields)
    for number in (0, 1):
        np.testing.assert_allclose(
            read_dicom(file, number)[..., 0], (2 * LEVELS / 3999).clip(0, 1), atol=1e-6
        )
    info = probe_dicom(file)
    assert info.seconds == pytest.approx([0, 0.25])
    assert info.spacing is None and "ImagerPixelSpacing" in info.doubt and info.pixel_aspect == 0.5
