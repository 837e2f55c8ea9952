"""The DICOM files that come with pydicom, and one with regions of our choosing."""

from pathlib import Path

import pytest

PATIENT = {"PatientName": "Hopper^Ada", "PatientID": "ID-73519", "PatientBirthDate": "19061209"}
REGION = {
    "RegionSpatialFormat": 1,
    "RegionLocationMaxX1": 319,
    "RegionLocationMaxY1": 239,
    "PhysicalUnitsXDirection": 3,
    "PhysicalUnitsYDirection": 3,
    "PhysicalDeltaX": 0.03,
    "PhysicalDeltaY": 0.04,
}
#: A small plane at the top, and a strip over time below it.
M_MODE = (
    {"RegionLocationMinX0": 100, "RegionLocationMaxX1": 219, "RegionLocationMaxY1": 79},
    {"RegionSpatialFormat": 2, "RegionLocationMinY0": 80, "PhysicalUnitsXDirection": 4},
)


def example(name):
    return Path(pytest.importorskip("pydicom.data").get_testdata_file(name, download=False))


def changed(path, **fields):
    """Save a CT slice with these fields."""
    data = pytest.importorskip("pydicom").dcmread(example("CT_small.dcm"))
    data.update(fields)
    data.save_as(path)
    return path


def with_region(path, *changes, source="examples_rgb_color.dcm", pixels=None):
    """Save an ultrasound example of 320 x 240 px with a made-up patient, and a region for each of `changes`."""
    pydicom = pytest.importorskip("pydicom")
    data = pydicom.dcmread(example(source))
    data.update(PATIENT)
    if pixels is not None:
        data.set_pixel_data(pixels, "RGB", 8)
    data.SequenceOfUltrasoundRegions = [pydicom.Dataset() for _ in changes or [{}]]
    for region, change in zip(data.SequenceOfUltrasoundRegions, changes or [{}], strict=True):
        region.update(REGION | change)
    path.parent.mkdir(parents=True, exist_ok=True)
    data.save_as(path)
    return path
