import json
import shutil

import numpy as np
import pytest
import torch

from taskzoo.core.data.samples import collate
from taskzoo.metrics.keypoints import LengthErrors, curve_distance
from taskzoo.tasks.keypoints.lengths import with_lengths
from tests.keypoints_data import (
    VIDEO,
    coco_set,
    open_data,
    perfect,
    point,
    save_image,
    save_json,
    score,
    task_for,
    thing,
    unity_folder,
    unity_labels,
)


@pytest.mark.parametrize("crowded", [False, True])
def test_oks_ap_equals_pycocotools(shared, tmp_path, crowded):
    coco, cocoeval = pytest.importorskip("pycocotools.coco"), pytest.importorskip("pycocotools.cocoeval")
    root = shutil.copytree(
        shared / "samples/coco_keypoints", tmp_path / "coco", copy_function=shutil.copyfile
    )
    if crowded:
        contents = json.loads((root / "test_coco.json").read_text())
        contents["annotations"][4]["iscrowd"] = contents["annotations"][10]["iscrowd"] = 1
        (root / "test_coco.json").write_text(json.dumps(contents))
    data, items = open_data(root)
    task, batch = task_for(data), collate([data.load(item, 0, train=False) for item in items])
    truth, template, seen = coco.COCO(root / "test_coco.json"), task.predict(batch), set()
    numbers = [int(item.name.split("#")[1]) for item in items]
    generator = torch.Generator().manual_seed(0)
    for trial, noise in enumerate([0, 1, 2, 3, 4, 5, 6, 8, 12, 20]):
        points = batch.points.nan_to_num(100) + noise * torch.randn(batch.points.shape, generator=generator)
        for index in range(trial % 3, len(items), 3) if trial > 1 else ():
            # Land on another person of the image, who may be one that is ignored.
            others = truth.imgToAnns[truth.anns[numbers[index]]["image_id"]]
            other = others[(trial + index) % len(others)]
            triples = torch.tensor(other["keypoints"]).view(-1, 3).float()
            points[index] = (
                triples[:, :2].where(triples[:, 2:] > 0, torch.tensor(other["bbox"][:2])) + noise / 3
            )
        scores = torch.randint(1, 6, (len(items), 1), generator=generator) / 8  # with ties
        ours = score(task, batch, template._replace(points=points, confidence=scores.expand(-1, 17)))

        results = [
            {
                "image_id": truth.anns[number]["image_id"],
                "category_id": 1,
                "keypoints": torch.nn.functional.pad(each, (0, 1), value=1).flatten().tolist(),
                "score": confidence.item(),
            }
            for number, each, confidence in zip(numbers, points, scores, strict=True)
        ]
        theirs = cocoeval.COCOeval(truth, truth.loadRes(results), "keypoints")
        theirs.evaluate(), theirs.accumulate(), theirs.summarize()
        found = [ours[name] for name in ("oks_ap", "oks_ap50", "oks_ap75", "oks_ar")]
        assert found == pytest.approx(theirs.stats[[0, 1, 2, 5]], abs=1e-9)
        seen.add(round(ours["oks_ap"], 6))
    assert len(seen) >= 8


def test_unlabelled_points_reach_neither_loss_nor_metric(shared):
    data, items = open_data(shared / "samples/coco_keypoints")
    task, batch = perfect(data, items[4], losses={"clamp": 1})
    unlabelled = ~batch.known
    assert unlabelled.sum() == 2
    before, loss = score(task, batch), task.loss(batch)["clamp"]
    maps = [torch.rand_like(each).where(unlabelled[..., None, None], each) for each in task.model.maps]
    task.model.maps = [each.requires_grad_() for each in maps]
    with torch.no_grad():
        assert score(task, batch) == before
    assert before["error_px"] < 0.1 and "error_px/left_eye" not in before and "error_px/nose" in before
    task.loss(batch)["clamp"].backward()
    assert task.loss(batch)["clamp"] == loss and not any(each.grad[unlabelled].any() for each in maps)


def test_scores_by_hand(tmp_path):
    unity_folder(tmp_path)
    (tmp_path / "01_database_physical.csv").write_text(
        f"FileHash,PhysicalDeltaX,PhysicalDeltaY\n{VIDEO},0.04,0.0125"
    )
    data, (item,) = open_data(tmp_path)
    task, batch = perfect(data, item)
    exact = task.predict(batch)
    assert exact.lengths.item() == pytest.approx(13, abs=0.02)  # 30 px of 0.4 mm by 40 px of 0.125 mm

    points = batch.points.nan_to_num()
    points[0, 1] += torch.tensor([3.0, 4.0])
    confidence = torch.tensor([[1, 1, 1, 0.5, 1]])
    moved = with_lengths(batch, points, confidence, task.length_ends)._replace(
        curves=exact.curves, heatmaps=exact.heatmaps
    )
    scores = score(task, batch, moved)
    expected = {
        "error_px": 2.5,
        "error_px/lv-pw-top": 5,
        "pck": 0.5,
        "detection_rate": 1,
        "false_alarm_rate": 1,
    }
    expected |= {"lvid_error_mm": 1.3, "lvid_bias_mm": 1.3, "lvid_mm_samples": 1, "lvid_detection_rate": 1}
    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-5)
    assert not any("_px" in key for key in scores if key.startswith("lvid"))

    unknown = batch._replace(spacing=torch.full((1, 2), torch.nan))
    scores = score(task, unknown, with_lengths(unknown, points, confidence, task.length_ends))
    assert scores["lvid_error_px"] == pytest.approx(5) and "lvid_error_mm" not in scores


def test_a_missed_end_still_counts_in_its_lengths_error_and_blank_maps_give_no_nan(tmp_path):
    unity_folder(tmp_path)
    data, (item,) = open_data(tmp_path)
    task, batch = perfect(data, item)
    task.model.maps = [torch.zeros_like(each) for each in task.model.maps]
    scores = score(task, batch)
    assert scores["lvid_detection_rate"] == scores["detection_rate"] == 0
    assert scores["lvid_px_samples"] == 1 and scores["lvid_error_px"] == pytest.approx(50)
    assert np.isfinite(list(scores.values())).all() and scores["error_px"] > 10
    task.model.maps = [each + torch.nan for each in task.model.maps]
    assert np.isnan(score(task, batch)["error_px"])


MOUSE = {"snout": (300, 200), "left_ear": (315, 190), "right_ear": (315, 210), "tail": (400, 200)}


@pytest.mark.parametrize(("box", "pck"), [(None, 0.5), ([0, 0, 640, 480], 0.5), ([20, 20, 400, 200], 1)])
def test_pck_is_scaled_by_the_object_and_not_by_its_frame(tmp_path, box, pck):
    if box:
        keypoints = [value for place in MOUSE.values() for value in (*place, 2)]
        coco_set(tmp_path, {"a.png": [thing(keypoints=keypoints, bbox=box)]}, list(MOUSE))
    else:
        save_json(tmp_path / "labels.json", {"a.png": {"labels": {n: point(*at) for n, at in MOUSE.items()}}})
    save_image(tmp_path / "a.png", 480, 640)
    data, (item,) = open_data(tmp_path, framing="fit")
    task, batch = perfect(data, item)
    on_the_snout = task.predict(batch)._replace(points=batch.points[:, [0, 0, 0, 3]])
    assert score(task, batch, on_the_snout)["pck"] == pck


def test_a_lone_point_has_no_size_and_so_no_pck(tmp_path):
    unity_folder(tmp_path, {"tip": point(20, 20)})
    data, (item,) = open_data(tmp_path)
    assert "pck" not in score(*perfect(data, item))


@pytest.mark.parametrize("label_format", ["coco", "yolo"])
def test_without_an_area_oks_is_that_of_ultralytics(tmp_path, label_format):
    """Its OKS is exp(-d² / (2 (2 sigma)² 0.53 w h)). That is 0.62 here, and 0.78 with the whole box."""
    if label_format == "coco":
        coco_set(tmp_path, {"a.png": [thing(area=None)]})
    else:
        save_image(tmp_path / "a.png")
        (tmp_path / "a.txt").write_text(f"0 0.5 0.5 {50 / 80} {40 / 60} 0.3 0.3 0.6 0.6")
        (tmp_path / "data.yaml").write_text("train: .\nkpt_shape: [2, 2]")
    data, (item,) = open_data(tmp_path)
    task, batch = perfect(data, item)
    moved = task.predict(batch)._replace(points=batch.points + torch.tensor([3, 1]))
    oks = np.exp(-10 / (2 * 0.1**2 * 0.53 * 50 * 40))
    assert (
        score(task, batch, moved)["oks_ap"]
        == pytest.approx(np.mean(np.linspace(0.5, 0.95, 10) <= oks))
        == 0.3
    )


def test_the_nearest_instance_counts(tmp_path):
    unity_folder(tmp_path, unity_labels() | {"unclear": [point(5.3, 5.3), point(70, 30)]})
    data, (item,) = open_data(tmp_path)
    assert score(*perfect(data, item))["error_px/unclear"] < 0.1


def test_length_statistics_do_not_depend_on_batching():
    errors = torch.randn(11, 1, generator=torch.Generator().manual_seed(0)) + 0.5
    measured, metric = torch.arange(11)[:, None] % 4 > 0, LengthErrors(["a"], "mm")
    for part in (slice(1), slice(1, 8), slice(8, None)):
        metric.update(measured[part], errors.where(measured, torch.nan)[part])
    kept = errors[measured].double().numpy()
    expected = {
        "a_error_mm": abs(kept).mean(),
        "a_bias_mm": kept.mean(),
        "a_sd_mm": kept.std(ddof=1),
        "a_mm_samples": 8,
    }
    assert {key: value.item() for key, value in metric.compute().items()} == pytest.approx(expected, abs=1e-6)


def test_curve_distance():
    line = np.array([[0, 0], [10, 0.0]])
    assert curve_distance(line + [0, 3], [line + 50, line]) == pytest.approx(3)
    assert curve_distance(line / 2, [line]) == pytest.approx((0 + 1.25) / 2)
