import csv
import json

import numpy as np
import pytest
import torch

from taskzoo.core.data.samples import collate
from taskzoo.core.outputs import OutputFolder
from taskzoo.datamodules.keypoints import KeypointData
from taskzoo.errors import UserError
from taskzoo.models.hrnet import HRNet
from taskzoo.tasks.keypoints import Keypoints
from taskzoo.tasks.keypoints.heatmaps import run_in_tiles
from tests.keypoints_data import (
    FRAME,
    NAMES,
    SMALL,
    VIDEO,
    open_data,
    perfect,
    point,
    save_image,
    save_json,
    score,
    task_for,
    unity_folder,
)


def curve(points):
    return {"type": "curve", "x": [x for x, _ in points], "y": [y for _, y in points]}


def scene(root, labels, **arguments):
    save_image(root / "a.png", 150, 210)
    save_json(root / "labels.json", {"a": {"labels": labels}})
    data, (item,) = open_data(root)
    return perfect(data, item, **arguments)


ARCH = [(60, 130), (55, 70), (100.3, 20.6), (150, 70), (140, 130)]
RING = [(100 + 60 * np.cos(turn), 75 + 45 * np.sin(turn)) for turn in np.linspace(0, 2 * np.pi, 17)]


@pytest.mark.parametrize(
    ("name", "anchors", "count"),
    [
        ("curve-lv-endo", ["mv-ant-hinge", "lv-apex-endo", "mv-post-hinge"], 51),
        ("curve-rv-endo", ["tv-ant-hinge", "rv-apex-endo", "tv-sep-hinge"], 62),
        ("outline", ["a", "b", "c"], 31),
    ],
)
def test_a_curve_runs_between_its_anchors(tmp_path, name, anchors, count):
    labels = {anchor: point(*place) for anchor, place in zip(anchors, ARCH[::2], strict=True)}
    given = {name: anchors} if name == "outline" else None
    task, batch = scene(tmp_path, labels | {name: curve(ARCH)}, curve_anchors=given)
    points, confidence = task.predict(batch).curves[0][name]
    assert len(points) == count and confidence > 0.8 and score(task, batch)["curve_error_px"] < 0.5
    assert np.abs(points[[0, -1]] - [ARCH[0], ARCH[-1]]).max() < 0.3

    for maps in task.model.maps:
        maps[0, 1] *= 0.01
    assert name not in task.namer.findings(batch, task.predict(batch), 0).found


@pytest.mark.parametrize("points", [ARCH, RING, [(20, 20), (190, 31)]], ids=["arch", "ring", "line"])
def test_a_curve_without_anchors_follows_its_ridge(tmp_path, points):
    task, batch = scene(tmp_path, {"curve-lv-endo": curve(points)})
    assert score(task, batch)["error_px"] < 0.6
    assert task.sample_scores(batch, task.predict(batch))["error_px"] < 0.6


def test_the_jump_map_bridges_a_gap(tmp_path):
    anchors = zip(["mv-ant-hinge", "lv-apex-endo", "mv-post-hinge"], RING[2:15:6], strict=True)
    labels = {name: point(*place) for name, place in anchors}
    task, batch = scene(
        tmp_path, {"curve-lv-endo": curve(RING[2:15]), "curve-lv-endo-jump": curve(RING[2:9])} | labels
    )
    for maps in task.model.maps:
        maps[0, 0] = (maps[0, 0] - maps[0, 1]).relu()
    assert score(task, batch)["curve_error_px/curve-lv-endo"] < 1


def test_predictions_are_written_and_read_back(tmp_path):
    unity_folder(tmp_path / "data")
    table = f"FileHash,PhysicalDeltaX,PhysicalDeltaY\n{VIDEO},0.02,0.02"
    (tmp_path / "data/01_database_physical.csv").write_text(table)
    data, (item,) = open_data(tmp_path / "data")
    task, truth = perfect(data, item)
    data.prepare_predicting([item.files[0]])
    batch, out = collate([data.dataset("predict")[0]]), tmp_path / "out"
    writer = task.writer(OutputFolder(out))
    torch.save(writer.add(batch, task.infer(batch)), tmp_path / "records.pt")
    writer.finish(torch.load(tmp_path / "records.pt", weights_only=True))

    ((name, entry),) = json.loads((out / "labels.json").read_text()).items()
    assert name == FRAME[:-4] and (out / f"{name}_overlay.png").is_file()
    assert [each["type"] for each in entry["labels"].values()] == [
        "point",
        "point",
        "curve",
        "blurred",
        "blurred",
    ]
    assert entry["lengths"]["lvid"]["unit"] == "mm"
    assert entry["lengths"]["lvid"]["value"] == pytest.approx(10, abs=0.02)
    header, *rows = csv.reader((out / "keypoints.csv").read_text().splitlines())
    assert header == ["image", "keypoint", "x", "y", "confidence"]
    assert [row[:2] for row in rows] == [[name, each] for each in NAMES if each != "curve-wall"]
    assert list(map(float, rows[0][2:])) == pytest.approx([20.5, 10.25, 1], abs=0.05)

    again, (item,) = open_data(out)
    sample = again.load(item, 0, train=False)
    assert torch.equal(sample.image, truth.image[0])
    torch.testing.assert_close(sample.points, truth.points[0], atol=0.1, rtol=0, equal_nan=True)


def test_predicting_in_the_boxes_of_a_coco_file(shared):
    data = KeypointData(framing="box")
    data.prepare_predicting([shared / "samples/coco_keypoints/test_coco.json"])
    labelled, items = open_data(shared / "samples/coco_keypoints", crop_size="auto")
    sample = data.dataset("predict")[0]
    assert len(data.items["predict"]) == 14 and sample.name == "000000000785_442619"
    assert torch.equal(sample.image, labelled.load(items[0], 0, train=False).image)


def test_tiles_agree_with_the_whole_frame():
    torch.manual_seed(0)
    task = Keypoints(HRNet(2, **SMALL, init_std=0.2), tile=512).eval()
    image = torch.rand(1, 3, 160, 736) - 0.5
    with torch.no_grad():
        for tiled, whole in zip(
            run_in_tiles(task._heatmaps, image, task.tile, 2).values(), task(image), strict=True
        ):
            assert (tiled - whole).abs().max() < whole.std() / 100


def test_a_loss_can_be_logged_or_limited_to_some_keypoints(tmp_path):
    unity_folder(tmp_path)
    options = {"losses": {"clamp": 0, "sum": 2.0}, "loss_keypoints": ["gone", "lv-pw-top"]}
    data, (item,) = open_data(tmp_path, **options)
    task, batch = task_for(data, **options), collate([data.load(item, 0, train=False)])
    (name, loss), *others = task.loss(batch).items()
    loss.backward()
    assert name == "sum" and not others
    assert (task.model.final_layers[1].bias.grad != 0).tolist() == [False, True, False, True, False]
    with torch.no_grad():
        assert score(task, batch)["loss_clamp"] == pytest.approx(task.stepper.reported["loss_clamp"].item())


def test_lengths_are_logged_on_augmented_batches(tmp_path):
    unity_folder(tmp_path)
    data, (item,) = open_data(tmp_path, pixel_spacing=0.3, crop_size=128)
    task, batch = perfect(data, item, train=True, log_lengths=True)
    task.loss(batch)
    assert task.stepper.reported["lvid_error_mm"] < 0.03 and task.stepper.reported["lvid_error_px"].isnan()


def test_the_baseline_is_the_mean_place(tmp_path):
    save_image(tmp_path / "a.png", 40, 100)
    save_image(tmp_path / "b.png", 80, 200)
    save_json(
        tmp_path / "labels.json",
        {"a": {"labels": {"p": point(10, 10)}}, "b": {"labels": {"p": point(60, 60)}}},
    )
    data, items = open_data(tmp_path)
    task, batches = task_for(data), [collate([data.load(item, 0, train=False)]) for item in items]
    assert task.baseline(batches[0]) is None
    task.baseline_state = task.fit_baseline(batches)
    assert task.baseline(batches[0]).points.flatten().tolist() == pytest.approx([20, 20])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lengths": {"width": ["apex", "bass"]}}, "task.lengths.width: bass.*Did you mean base"),
        ({"lengths": {"width": ["apex"]}}, "two different keypoints"),
        ({"loss_keypoints": ["tip"]}, "task.loss_keypoints: tip"),
        ({"losses": {"clamp": 0}}, "every weight is 0"),
        ({"losses": {"clmap": 1}}, "Did you mean clamp"),
        ({"targets": {"dot_weight": 300}}, "task.targets.dot_weight"),
        ({"curve_anchors": {"apex": ["base", "apex"]}}, "task.curve_anchors: apex"),
        ({"neighbour_offset": 5}, "3 input channels"),
    ],
)
def test_bad_keys_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        Keypoints(HRNet(2, **SMALL), keypoint_names=["apex", "base"], **arguments)
