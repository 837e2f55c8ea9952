"""Small data sets that take each way through the packed loaders. They use only what release 2 had too."""

import cv2
import numpy as np
import torch

from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.datamodules.flow import FlowData
from taskzoo.datamodules.inversion import InversionData
from taskzoo.datamodules.keypoints import KeypointData
from tests.flow_files import texture, write_flow, write_series
from tests.keypoints_data import coco_set, save_image, thing


def write_image(path, size, seed, dtype=np.uint8):
    pixels = texture(*size, seed) * np.iinfo(dtype).max
    assert cv2.imwrite(str(path), pixels.round().astype(dtype))


def pairs(root, **options):
    """One pair is smaller than the crop, one has sparse flow, and one has frames of two depths."""
    for number, size in enumerate([(70, 90), (20, 130), (70, 90), (66, 88), (70, 90)]):
        for frame in (1, 2):
            dtype = np.uint16 if (number, frame) == (3, 2) else np.uint8
            write_image(root / f"{number:05}_img{frame}.ppm", size, 2 * number + frame, dtype)
        flow = 8 * texture(*size, number, 2) - 4
        if number == 2:
            flow[np.random.RandomState(0).rand(*size) > 0.3] = np.nan
        write_flow(root / f"{number:05}_flow.flo", flow)
    return FlowData(root=root, crop_size=[40, 56], group_by="file", **options)


def winds(root, **options):
    write_series(root, range(0, 240, 30))
    return FlowData(root=root, crop_size=[16, 32], **options)


def labelled(root, **options):
    coco_set(root, {f"{name}.png": [thing()] for name in "abcd"})
    for seed, name in enumerate("bcd"):
        save_image(root / f"{name}.png", seed=seed)
    write_image(root / "a.png", (460, 500), 0)  # it is cached, and averaged before it is warped
    return KeypointData(root=root, **{"crop_size": 64} | options)


def images(kind, root, **options):
    for name, size, dtype in zip(
        "abcd",
        [(16, 16), (256, 300), (16, 16), (260, 256)],
        [np.uint8, np.uint8, np.uint16, np.uint16],
        strict=True,
    ):
        for copy in (0, 1):
            write_image(root / f"{name * (copy + 1)}.png", size, ord(name) + 9 * copy, dtype)
    return kind(root=root, image_size=16, **options)


CASES = {
    "flow": lambda root: pairs(root, eraser=0.5),
    "flow-grey-unsupervised": lambda root: pairs(root, eraser=0.5, channels=1, loss="unsupervised"),
    "flow-plain": lambda root: pairs(root, augment=False),
    "winds": lambda root: winds(root, channels=3, eraser=0.5, loss="unsupervised"),
    "keypoints": lambda root: labelled(
        root, framing="fit", augmentation={"contrast": 0.3, "noise": 0.1, "occlusion": 0.4}
    ),
    "keypoints-plain": lambda root: labelled(root, framing="frame", crop_size=96, augment=False),
    "inversion": lambda root: images(InversionData, root),
    "diffusion": lambda root: images(DiffusionData, root),
}


def prepared(case, root, listing_rules=None):
    data = CASES[case](root)
    data.listing_rules = listing_rules or data.listing_rules
    data.prepare_training()
    return data, sorted(data.items["train"] + data.items["val"], key=lambda item: item.name)


def signature(data, items):
    """Project 24 training samples on a fixed direction, so that a change of any part of them shows."""
    samples = [data.load(items[seed % len(items)], seed, train=True) for seed in range(24)]
    values = torch.cat(
        [each.flatten().double() for sample in samples for each in sample if torch.is_tensor(each)]
    )
    direction = np.random.RandomState(0).standard_normal(len(values))
    return float(values.nan_to_num().numpy() @ direction)
