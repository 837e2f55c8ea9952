"""Numbers that mean nothing are refused by their key, and users' names stay text."""

import json
import math
import re

import pytest
import torch

from taskzoo.core.data.samples import collate
from taskzoo.core.outputs import OutputFolder
from taskzoo.datamodules.keypoints import KeypointData
from taskzoo.datamodules.keypoints.augmentation import Augmentation
from taskzoo.datamodules.keypoints.targets import TargetStyle
from taskzoo.errors import UserError
from taskzoo.io.text import read_table
from taskzoo.models.hrnet import HRNet
from taskzoo.tasks.keypoints import Keypoints
from tests.keypoints_data import (
    SMALL,
    coco_set,
    open_data,
    perfect,
    point,
    save_image,
    save_json,
    score,
    thing,
)

MAY_BE_ZERO = r"augmentation|colours|neighbour_offset|min_confidence|losses|min_box_score"
KEYS = [
    *(f"data.{key}" for key in ("pixel_spacing", "crop_size", "train_size", "box_padding", "demo_count")),
    *("data.min_box_score", "task.smooth_frames", "task.frames_to_correct"),
    *(f"data.augmentation.{key}" for key in vars(Augmentation())),
    *(f"task.{key}" for key in ("neighbour_offset", "min_confidence", "pck_threshold", "tile")),
    *(f"task.targets.{key}" for key in vars(TargetStyle())),
    *("task.oks_sigmas.a", "task.colours.a", "task.losses.clamp"),
]


@pytest.mark.parametrize("key", KEYS)
def test_meaningless_numbers_are_refused(key):
    section, name, *inner = key.split(".")
    model = HRNet(2, **SMALL)
    for value in [math.nan, math.inf, -math.inf, -1, 2**40, *([] if re.search(MAY_BE_ZERO, key) else [0])]:
        value = [1, value, 0] if name == "colours" else value
        argument = {name: {inner[0]: value} if inner else value}
        with pytest.raises(UserError, match=re.escape(key)):
            KeypointData(**argument) if section == "data" else Keypoints(
                model, keypoint_names=["a", "b"], **argument
            )


def test_the_largest_augmentation_gives_finite_samples(tmp_path):
    coco_set(tmp_path, {"a.png": [thing()]})
    limits = dict(shift=4, scale=4, aspect=4, rotation=360, shear=89, gamma=4, blank_middle=1)
    data, (item,) = open_data(tmp_path, augmentation=limits, box_padding=100)
    assert all(data.load(item, seed, train=True).image.isfinite().all() for seed in range(100))


def test_typed_colours_reach_the_task(tmp_path):
    coco_set(tmp_path, {"a.png": [thing()]})
    assert open_data(tmp_path, colours={"b": [0, 1, 0]})[0].describe()["colours"] == {"b": [0, 1, 0]}


AWKWARD = [
    "$x^$",
    "a\nb",
    "a/b",
    "a.b",
    "${x}",
    "???",
    "=1+1",
    "007",
    'it\'s "x", y',
    "🐭",
    "{0}%s",
    "x" * 20_000,
]


def test_awkward_names_come_back_as_they_were(tmp_path):
    save_image(tmp_path / "data/a.png")
    labels = {name: {"x": 8 + 5 * number, "y": 20} for number, name in enumerate(AWKWARD)}
    curve = {"type": "curve", "x": "10 40 70", "y": "40 55 45"}
    save_json(tmp_path / "data/labels.json", {"a.png": {"labels": labels | {"7": curve}}})
    data, (item,) = open_data(tmp_path / "data")
    lengths = {name: [name, AWKWARD[number - 1]] for number, name in enumerate(AWKWARD)}
    task, batch = perfect(data, item, lengths=lengths, curve_anchors={7: []}, log_lengths=True)
    assert data.mirror is None and all("\n" not in fact for fact, _ in data.survey(item))
    task.loss(batch)
    prediction = task.predict(batch)
    scores = score(task, batch)
    assert all(scores[f"error_px/{name}"] < 0.1 and scores[f"{name}_error_px"] < 0.1 for name in AWKWARD)
    assert task.preview(batch, prediction)["keypoints"].isfinite().all()

    data.prepare_predicting(item.files)
    writer = task.writer(OutputFolder(out := tmp_path / "out"))
    writer.finish(writer.add(collate([data.dataset("predict")[0]]), prediction))
    assert list(json.loads((out / "labels.json").read_text())["a"]["lengths"]) == AWKWARD
    for file, column in (("keypoints.csv", "keypoint"), ("lengths.csv", "length")):
        assert [row[column] for row in read_table(out / file, [column, "confidence"])] == AWKWARD
    assert open_data(out)[0].describe()["keypoint_names"] == [*AWKWARD, "7"]


def test_no_length_replaces_another_score(tmp_path):
    save_image(tmp_path / "a.png")
    labels = {"a": point(10, 10), "b": point(40, 10), "c": point(10, 50), "curve-x": point("9 60", "30 30")}
    save_json(tmp_path / "labels.json", {"a.png": {"labels": labels}})
    data, (item,) = open_data(tmp_path)
    lengths = {"error": ["a", "b"], "curve": ["a", "c"], "x": ["b", "c"], "x_bias": ["a", "b"]}
    task, batch = perfect(data, item, lengths=lengths)
    rows = {key: float(value) for key, value in task.sample_scores(batch, task.predict(batch)).items()}
    assert len(rows) == 2 + 2 * 2 * len(lengths) + len(task.keypoint_names)
    assert rows["error_px"] < 0.1 and abs(rows["x_bias_px"]) < 0.1
    assert [rows["length_error_px"], rows["length_curve_px"]] == pytest.approx([30, 40], abs=0.1)


def test_a_name_never_turns_an_error_into_a_score_that_should_rise():
    assert not any(
        map(Keypoints.maximises, ["error_px/soil_samples", "error_px/detection_rate", "oks_gap_sd_mm"])
    )
    assert all(map(Keypoints.maximises, ["oks_ap", "pck", "width_detection_rate", "width_mm_samples"]))


def test_a_microscopic_length_keeps_its_digits(tmp_path):
    coco_set(tmp_path, {"a.png": [thing()]})
    data, (item,) = open_data(tmp_path, pixel_spacing=1.23e-4, framing="frame")
    task, batch = perfect(data, item, lengths={"gap": ["a", "b"]})
    data.prepare_predicting(item.files)
    writer = task.writer(OutputFolder(tmp_path / "out"))
    with torch.no_grad():
        writer.finish(writer.add(collate([data.dataset("predict")[0]]), task.predict(batch)))
    (row,) = read_table(tmp_path / "out" / "lengths.csv", ["value"])
    assert float(row["value"]) == pytest.approx(1.23e-3, rel=0.01)
