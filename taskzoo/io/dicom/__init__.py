"""Reads a DICOM image or cine: its pixels, its frames' times and its spacing. It needs the `dicom` extra.

No field about the patient, the study or the device is read, so none can reach an output or a message.
"""

from taskzoo.io.dicom.display import read_dicom
from taskzoo.io.dicom.file import DICOM_SUFFIXES, is_dicom
from taskzoo.io.dicom.probing import MM_PER_CM, DicomInfo, Region, Spacing, probe_dicom, spacing_within

__all__ = [
    "DICOM_SUFFIXES",
    "MM_PER_CM",
    "DicomInfo",
    "Region",
    "Spacing",
    "is_dicom",
    "probe_dicom",
    "read_dicom",
    "spacing_within",
]
