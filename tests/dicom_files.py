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


def example(name):
    return Path(pytest.importorskip("pydicom.data").get_testdata_file(name, download=False))


def with_region(path, *changes, source="examples_rgb_color.dcm"):
    """Save an ultrasound example of 320 x 240 px with a made-up patient, and a region for each of `changes`."""
    pydicom = pytest.importorskip("pydicom")
    data = pydicom.dcmread(example(source))
    data.update(PATIENT)
    data.SequenceOfUltrasoundRegions = [pydicom.Dataset() for _ in changes or [{}]]
    for region, change in zip(data.SequenceOfUltrasoundRegions, changes or [{}], strict=True):
        region.update(REGION | change)
    path.parent.mkdir(parents=True, exist_ok=True)
    data.save_as(path)
    return path
