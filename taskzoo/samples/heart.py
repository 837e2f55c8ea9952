"""Labelled frames of 200 drawn hearts in labelled/, DICOM cines of 3 others in cines/, and their truth.csv."""

from pathlib import Path

from taskzoo.datamodules.keypoints import beating
from taskzoo.datamodules.keypoints.phantoms import write_phantoms
from taskzoo.errors import import_extra
from taskzoo.io.dicom.probing import CENTIMETRES, MM_PER_CM, TWO_DIMENSIONAL
from taskzoo.io.text import write_records

SIDE = 96
LABELLED_FRAMES = 600
#: These phantoms eject 31%, 46% and 63% of their volume.
NEW_HEARTS = (1000, 1001, 1006)


def write(folder: Path) -> None:
    recordings, truth = beating.record(NEW_HEARTS, SIDE)
    (folder / "cines").mkdir()
    for recording in recordings:
        _write_dicom(folder / "cines" / f"{recording.name}.dcm", recording)
    write_records(folder / "truth.csv", truth)
    write_phantoms(folder / "labelled", list(beating.items(LABELLED_FRAMES, SIDE)))


def _write_dicom(file: Path, recording: beating.Recording) -> None:
    """Save a cine with its frame time and one calibrated region, as a scanner does."""
    pydicom = import_extra("pydicom", "dicom", "Writing the sample's cines")
    region = pydicom.Dataset()
    region.RegionSpatialFormat = TWO_DIMENSIONAL
    region.RegionLocationMinX0 = region.RegionLocationMinY0 = 0
    region.RegionLocationMaxX1 = region.RegionLocationMaxY1 = SIDE - 1
    region.PhysicalUnitsXDirection = region.PhysicalUnitsYDirection = CENTIMETRES
    region.PhysicalDeltaX = region.PhysicalDeltaY = recording.spacing / MM_PER_CM
    cine = pydicom.Dataset()
    cine.SOPClassUID = pydicom.uid.UltrasoundMultiFrameImageStorage
    cine.Modality = "US"
    cine.FrameTime = round(1000 / recording.frame_rate, 8)  # the field holds 16 characters
    cine.SequenceOfUltrasoundRegions = [region]
    cine.set_pixel_data(recording.frames, "MONOCHROME2", 8)
    cine.save_as(file, enforce_file_format=True)
