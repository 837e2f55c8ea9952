"""The original's matrices, warps, targets, weights and losses."""

import numpy as np
import pytest
import torch

from taskzoo.datamodules.keypoints.geometry import (
    Distortion,
    distort,
    place_frame,
    scaling,
    transform,
    translation,
)
from taskzoo.datamodules.keypoints.labels import Stroke
from taskzoo.datamodules.keypoints.targets import TargetStyle, render
from taskzoo.datamodules.keypoints.views import network_input
from taskzoo.losses.heatmap import heatmap_losses

CROP = (160, 160)
OUT = (128, 128)
STRIDES = {"quarter": 4, "half": 2}


@pytest.fixture(scope="module")
def case(reference):
    return reference("unity_heatmaps")


def matrices(sample):
    return place_frame(sample["frame_size"], CROP), distort(CROP, OUT, Distortion(**sample["affine"] or {}))


def assert_levels_match(ours, theirs, tolerance):
    difference = np.abs(ours.astype(int) - theirs)
    assert difference.max() <= tolerance["uint8_levels"]
    assert (difference > 0).mean() <= tolerance["uint8_fraction_differing"]


def test_matrices(case):
    swap = np.eye(3)[[1, 0, 2]]
    for index, sample in enumerate(case.manifest["samples"]):
        placement, distortion = matrices(sample)
        assert placement[[1, 0], 2].tolist() == case["shift_yx"][index].tolist()
        # The original's matrix acts on (y, x) in -1..1.
        unit = (
            translation(-1, -1) @ scaling(2 / 128, 2 / 128) @ distortion @ scaling(80, 80) @ translation(1, 1)
        )
        assert np.abs(swap @ unit @ swap - case.arrays["matrix"][index]).max() < case.tolerance["matrix"]


@pytest.mark.parametrize("index", [0, 1])
def test_warps(case, index):
    sample = case.manifest["samples"][index]
    placement, distortion = matrices(sample)
    # The original blackens what lies outside its crop, labels or not. We keep it, so hand over only the crop.
    left, top = (-placement[:2, 2]).clip(0).astype(int)
    frame = case.arrays[f"frame_{index}"][top : top + CROP[0], left : left + CROP[1], None]
    image = network_input([frame], distortion @ placement @ translation(left, top), OUT, sample["gamma"] or 1)
    assert (((image + 0.5) * 255).floor() - case[f"warped_{index}"]).abs().max() <= case.tolerance[
        "uint8_levels"
    ]


@pytest.mark.parametrize("name", STRIDES)
def test_targets_and_weights(case, name):
    settings = case.manifest["settings"]
    style = TargetStyle(**{key: value for key, value in settings.items() if key.startswith(("dot", "curve"))})
    for index, sample in enumerate(case.manifest["samples"]):
        placement, distortion = matrices(sample)
        labels = [sample["labels"].get(key, {"type": "blurred"}) for key in settings["keypoint_names"]]
        channels = [
            [
                Stroke(
                    transform(
                        distortion @ placement, np.array([each["x"].split(), each["y"].split()], float).T
                    )
                )
            ]
            if each["type"] in ("point", "curve")
            else []
            for each in labels
        ]
        targets, greatest = render(channels, OUT, STRIDES[name], style, weighted=True)
        expected = case.arrays[f"weights_{name}"][index]
        assert_levels_match(targets, case.arrays[f"heatmaps_{name}"][index], case.tolerance)
        assert_levels_match(greatest[0], expected.max(0), case.tolerance)
        for channel, label, weights in zip(channels, labels, expected, strict=True):
            ours = render([channel], OUT, STRIDES[name], style, weighted=True)[1][0]
            assert_levels_match(ours * (label["type"] != "blurred"), weights, case.tolerance)


def test_losses(case):
    totals = {"clamp": 0, "sum": 0}
    for name in STRIDES:
        weights = case[f"weights_{name}"]
        known = weights.amax((2, 3)) > 0
        assert torch.equal(known, weights.amin((2, 3)) > 0)
        arguments = case[f"prediction_{name}"] / 255, case[f"heatmaps_{name}"], known, weights.amax(1, True)
        for loss, values in heatmap_losses(totals, *arguments).items():
            totals[loss] += values.mean().item()
    for loss, total in totals.items():
        expected = case.manifest["expected"][f"{loss}_loss"]
        assert total == pytest.approx(expected, rel=case.tolerance["loss_relative"])
