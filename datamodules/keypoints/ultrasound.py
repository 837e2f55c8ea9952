"""Finds where an ultrasound frame shows the patient, and not text, a banner or the grey-scale bar.

The header does not say. Many files state no region, and a region is a rectangle that often holds the bar too.
"""

from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from taskzoo.datamodules.keypoints import media
from taskzoo.datamodules.keypoints.drawing import as_image
from taskzoo.io.dicom import Region, probe_dicom
from taskzoo.io.dicom.file import opened
from taskzoo.io.files import file_version

Mask = NDArray[np.bool_]

MODALITIES = ("US", "IVUS")
FRAMES_LOOKED_AT = 8
#: The screen's ground is a grey level below this.
DARK = 32
#: Text and bars are thinner than this share of the frame's shorter side.
THIN = 1 / 15
#: The scan reaches this share beyond its echoes.
MARGIN = 1 / 60
#: Echoes that cover less than this share of a region are too few to show the scan's outline.
LEAST_SHARE = 0.1


def scanned_area(file: Path) -> Mask | None:
    """Return the pixels of the scan, or None if the file is no ultrasound DICOM."""
    return _scanned_area(file, file_version(file)) if media.is_dicom_file(file) else None


@lru_cache(maxsize=16)
def _scanned_area(file: Path, _version: tuple[int, ...]) -> Mask | None:
    info = probe_dicom(file)
    with opened(file) as dicom:
        if dicom.header.get("Modality") not in MODALITIES and not info.regions:
            return None
    numbers = np.unique(np.linspace(0, info.frames - 1, FRAMES_LOOKED_AT).astype(int))
    brightest = np.max([np.asarray(as_image(media.read(file, int(each)))) for each in numbers], (0, 3))
    ground = np.bincount(brightest[:, [0, -1]].ravel(), minlength=DARK)[:DARK].argmax()
    thin, margin = (
        np.ones((round(each * min(brightest.shape)) | 1,) * 2, np.uint8) for each in (THIN, 2 * MARGIN)
    )
    echoes = cv2.morphologyEx(cv2.medianBlur((brightest > ground).astype(np.uint8), 3), cv2.MORPH_OPEN, thin)
    area = np.zeros(brightest.shape, bool)
    for region in info.regions or [Region(0, 0, info.width, info.height, (1, 1))]:
        part = np.s_[
            max(0, int(region.top)) : int(region.bottom), max(0, int(region.left)) : int(region.right)
        ]
        area[part] |= _outline(echoes[part], margin) if region.spacing and area[part].size else True
    return area


def _outline(echoes: NDArray[np.generic], margin: NDArray[np.uint8]) -> Mask:
    """Fill the hull of the middle and the patches that reach it, since blood is as black as the ground."""
    _, patches = cv2.connectedComponents(np.ascontiguousarray(echoes, np.uint8))
    height, width = patches.shape
    middle = np.s_[height // 4 : height - height // 4, width // 4 : width - width // 4]
    scan = (np.isin(patches, patches[middle]) & (patches > 0)).astype(np.uint8)
    if scan.mean() < LEAST_SHARE:
        return np.ones(scan.shape, bool)
    scan[middle] = 1
    cv2.fillConvexPoly(scan, cv2.convexHull(cv2.findNonZero(scan)), 1)
    return np.asarray(cv2.dilate(scan, margin) > 0)
