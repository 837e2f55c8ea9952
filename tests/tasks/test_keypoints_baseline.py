"""The baseline answers with training means and medians, and knows no more than the network is told."""

import csv
import shutil

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from taskzoo.core.data.samples import collate
from taskzoo.datamodules.keypoints import KeypointData
from tests.keypoints_data import coco_set, open_data, point, save_image, save_json, score, task_for, thing
from tests.runs import ROOT

WIDTH = {"width": ["a", "b"]}
#: Rods of 10, 20 and 30 px. They point in different ways, so their ends' mean places lie close together.
RODS = [(30, 20, 40, 20), (60, 30, 40, 30), (20, 10, 20, 40)]


def rods(root):
    def rod(x, y, u, v):
        return thing(
            keypoints=[x, y, 2, u, v, 2],
            bbox=[min(x, u) - 5, min(y, v) - 5, abs(u - x) + 10, abs(v - y) + 10],
        )

    coco_set(root, {f"{number}.png": [rod(*ends)] for number, ends in enumerate(RODS)})


def fitted(root, **arguments):
    data, items = open_data(root, **arguments)
    batch = collate([data.load(item, 0, train=False) for item in items])
    task = task_for(data, lengths=WIDTH)
    task.baseline_state = task.fit_baseline([batch])
    return task, batch


@pytest.mark.parametrize(("spacing", "unit"), [(None, "px"), (0.5, "mm")])
def test_lengths_are_the_training_mean(tmp_path, spacing, unit):
    rods(tmp_path)
    task, batch = fitted(tmp_path, pixel_spacing=spacing)
    scale = spacing or 1
    assert task.baseline(batch).lengths.flatten().tolist() == pytest.approx([20 * scale] * 3)
    assert score(task, batch, task.baseline(batch))[f"width_error_{unit}"] == pytest.approx(20 / 3 * scale)


def test_each_unit_has_its_own_mean(tmp_path):
    rods(tmp_path)
    (tmp_path / "01_database_physical.csv").write_text(
        "FileHash,PhysicalDeltaX,PhysicalDeltaY\n0,.1,9\n1,.2,9"
    )
    task, batch = fitted(tmp_path)
    assert task.baseline(batch).lengths.flatten().tolist() == pytest.approx([25, 25, 30])


def test_a_spacing_that_training_lacked_converts_its_mean(tmp_path):
    rods(tmp_path)
    task, _ = fitted(tmp_path)
    assert task.baseline(fitted(tmp_path, pixel_spacing=2)[1]).lengths.flatten().tolist() == [40] * 3


def test_a_length_that_training_never_showed_has_no_baseline(tmp_path):
    rods(tmp_path)
    task, batch = fitted(tmp_path)
    task.baseline_state = task.fit_baseline(
        [batch._replace(points=batch.points.index_fill(1, torch.tensor(1), torch.nan))]
    )
    assert not any("width" in key for key in score(task, batch, task.baseline(batch)))


@pytest.mark.parametrize("framing", ["fit", "frame", "box"])
def test_the_box_is_used_only_where_the_network_gets_it(tmp_path, framing):
    rods(tmp_path)
    task, batch = fitted(tmp_path, framing=framing)
    answers = task.baseline(batch).points.numpy()
    assert np.allclose(answers, np.mean(RODS, 0).reshape(2, 2)) == (framing != "box")


def test_the_median_place_errs_least_of_all_constant_answers(tmp_path):
    rods(tmp_path)
    task, batch = fitted(tmp_path, framing="fit")
    errors = {name: score(task, batch, each)["error_px"] for name, each in task.baselines(batch).items()}
    ends = np.reshape(RODS, (3, 2, 2))
    best = minimize(lambda at: np.linalg.norm(ends - at.reshape(2, 2), axis=2).mean(), ends.mean(0).ravel())
    assert errors["training mean"] > errors["training median"] == pytest.approx(best.fun, rel=1e-3)


@pytest.mark.parametrize(("framing", "wanted"), [("box", [10, 20, 60]), ("fit", [20, 20, 20])])
def test_the_median_length_grows_with_the_box_that_the_network_is_given(tmp_path, framing, wanted):
    things = {
        f"{n}.png": [thing(keypoints=[5, 9, 2, 5 + n, 9, 2], bbox=[5, 5, n, n / 2])] for n in (10, 20, 60)
    }
    coco_set(tmp_path, things)
    task, batch = fitted(tmp_path, framing=framing)
    assert task.baselines(batch)["training median"].lengths.flatten().tolist() == pytest.approx(wanted)


def test_curves_have_a_baseline_whichever_end_they_were_drawn_from(tmp_path):
    lines = {"a": ("10 70", 10), "b": ("70 10", 20), "c": ("10 70", 45)}
    for name in lines:
        save_image(tmp_path / f"{name}.png")
    labels = {name: {"labels": {"curve-x": point(x, f"{y} {y}")}} for name, (x, y) in lines.items()}
    save_json(tmp_path / "labels.json", labels)
    data, items = open_data(tmp_path)
    task, batch = task_for(data), collate([data.load(item, 0, train=False) for item in items])
    task.baseline_state = task.fit_baseline([batch])
    errors = {name: score(task, batch, each)["error_px"] for name, each in task.baselines(batch).items()}
    assert errors == pytest.approx({"training mean": 40 / 3, "training median": 35 / 3}, abs=0.01)


def test_a_length_and_its_baseline_cover_the_same_samples(tmp_path):
    rods(tmp_path)
    task, batch = fitted(tmp_path)
    with torch.no_grad():
        found = task.predict(batch)._replace(length_confidence=torch.tensor([[1.0], [0], [0]]))
    ours, theirs = score(task, batch, found), score(task, batch, task.baseline(batch))
    assert ours["width_px_samples"] == theirs["width_px_samples"] == 3
    assert ours["width_detection_rate"] == pytest.approx(1 / 3)


def test_a_state_for_other_lengths_or_another_view_is_fitted_again(tmp_path):
    rods(tmp_path)
    task, _ = fitted(tmp_path)
    data, _ = open_data(tmp_path)
    for arguments, suits in [
        ({"lengths": WIDTH}, True),
        ({}, False),
        ({"lengths": WIDTH, "framing": "fit"}, False),
    ]:
        other = task_for(data, **arguments)
        other.baseline_state = task.baseline_state
        assert other.has_fitted_baseline() == suits


def test_weights_that_hold_only_means_are_scored_against_both_baselines(cli):
    result = cli.run(
        "eval", f"weights={ROOT / 'tests/fixtures/format2/keypoints.safetensors'}", "preset=tiny"
    ).result
    assert set(result["baselines"]) == {"training mean", "training median"}
    assert result["baseline"]["lvid_mm_samples"] == result["metrics"]["lvid_mm_samples"] == result["samples"]
    assert "curve_error_px" in result["baseline"]


def test_on_real_mouse_frames(shared, tmp_path):
    folder = shared / "samples/mirror_mouse"
    _, parts, _, *rows = csv.reader((folder / "CollectedData.csv").read_text().splitlines())
    names = parts[1::2]
    points = {row[0]: np.array([float(cell or "nan") for cell in row[1:]]).reshape(-1, 2) for row in rows}
    shutil.copytree(folder / "labeled-data", tmp_path / "labeled-data", copy_function=shutil.copyfile)
    (tmp_path / "labeled-data").chmod(0o755)
    triples = (np.nan_to_num(np.c_[each, 2 * np.isfinite(each[:, 0])]) for each in points.values())
    contents = {
        "images": [{"id": number, "file_name": name} for number, name in enumerate(points)],
        "annotations": [
            {"image_id": number, "keypoints": each.tolist()} for number, each in enumerate(triples)
        ],
        "categories": [{"id": 1, "keypoints": names}],
    }
    save_json(tmp_path / "annotations.json", contents)
    data = KeypointData(root=tmp_path, framing="fit", pixel_spacing=0.25, crop_size=64)
    data.prepare_training()
    assert data.mirror is None
    ends = ["paw1LH_bot", "paw2LF_bot"]
    task = task_for(data, lengths={"stride": ends})
    task.baseline_state = task.fit_baseline(data.plain_training_batches(task.baseline_samples))
    batch = collate([data.load(item, 0, train=False) for item in data.items["val"]])
    scores = score(task, batch, task.baseline(batch))

    train, val = (
        np.array([points[item.name.split("#")[0]] for item in data.items[each]]) for each in ("train", "val")
    )
    first, second = map(names.index, ends)
    learnt, true = (0.25 * np.linalg.norm(each[:, first] - each[:, second], axis=1) for each in (train, val))
    assert scores["stride_error_mm"] == pytest.approx(np.nanmean(abs(true - np.nanmean(learnt))), rel=1e-4)
    distances = np.linalg.norm(val - np.nanmean(train, 0), axis=2)
    assert scores["error_px"] == pytest.approx(np.nanmean(distances), rel=1e-4)
