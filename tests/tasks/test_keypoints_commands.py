"""The keypoints task as users run it."""

import csv
import json

import numpy as np
import pytest
import torch

import taskzoo
from taskzoo.models.hrnet import HRNet
from tests.keypoints_data import SMALL, point, save_image, save_json

TINY = ("task=keypoints", "preset=tiny")
SMALL_MODEL = [f"model.{key}={value}".replace(" ", "") for key, value in SMALL.items()]


def read_rows(file):
    return list(csv.DictReader(file.read_text(encoding="utf-8-sig").splitlines()))


@pytest.fixture(scope="module")
def published(shared, tmp_path_factory):
    """A small nine-channel checkpoint in the original's layout, with the sample folder's keys.json."""
    folder = tmp_path_factory.mktemp("published")
    (folder / "keys.json").write_bytes((shared / "samples/unity/labels/unity/keys.json").read_bytes())
    torch.manual_seed(0)
    state = HRNet(10, 9, **SMALL, init_std=0.2, init_confidence=0.5).state_dict()
    torch.save({f"module.{key}": value for key, value in state.items()}, folder / "weights-10.pt")
    return folder / "weights-10.pt"


def test_published_weights_score_their_own_predictions_as_perfect(cli, shared, published, tmp_path):
    frames = shared / "samples/unity/png-cache/01/84"
    cli.run("predict", f"weights={published}", f"input={frames}", f"output={tmp_path / 'out'}")
    assert len(read_rows(tmp_path / "out/keypoints.csv")) == 2 * 8
    assert {row["unit"] for row in read_rows(tmp_path / "out/lengths.csv")} == {"mm"}
    result = cli.run("eval", f"weights={published}", f"data.root={tmp_path / 'out'}").result
    assert result["samples"] == 2 and result["metrics"]["error_px"] < 0.01
    assert set(result["baselines"]) == {"training mean", "training median"}


def test_fine_tuning_to_coco_then_scoring_on_two_ranks_and_predicting(cli, shared, published, tmp_path):
    coco = shared / "samples/coco_keypoints"
    options = [
        f"data.root={coco}",
        "data.train_on=[test_coco.json]",
        "task.neighbour_offset=0",
        "task.framing=box",
        "data.crop_size=[96,64]",
        "trainer.max_steps=2",
    ]
    done = cli.run("train", f"weights={published}", *options, f"run_dir={tmp_path / 'run'}")
    assert "Reset the heads (final_layers) of: nose, left_eye" in done.output
    assert "oks_ap" in done.result["metrics"] and "error_px" in done.result["baseline"]

    weights = tmp_path / "run/checkpoints/last.ckpt"
    one, two = (
        cli.run("eval", f"weights={weights}", f"data.root={coco}", "data.split=all", ranks=ranks).result
        for ranks in (1, 2)
    )
    assert one["samples"] == 12 and two["metrics"] == pytest.approx(one["metrics"], rel=1e-4)
    cli.run("predict", f"weights={weights}", f"input={coco / 'test_coco.json'}", f"output={tmp_path / 'out'}")
    assert len(read_rows(tmp_path / "out/keypoints.csv")) == 14 * 17


def test_the_original_recipe_logs_both_losses(cli, shared, tmp_path):
    options = [
        f"data.root={shared / 'samples/unity'}",
        "data.crop_size=256",
        "data.batch_size=2",
        *SMALL_MODEL,
    ]
    done = cli.run(
        "train", "experiment=keypoints_original", *options, "trainer.max_epochs=2", f"run_dir={tmp_path}"
    )
    metrics = done.result["metrics"]
    assert done.result["step"] == 4 and metrics["loss"] == metrics["loss_clamp"] < metrics["loss_sum"]
    assert "crop cuts off" in done.output
    logged = {key for row in read_rows(tmp_path / "metrics.csv") for key, value in row.items() if value}
    assert {"train/loss_sum", "train/labels_cut_off", "val/loss_sum", "val/lvid_error_mm"} <= logged


def test_names_are_never_taken_for_config(cli, tmp_path):
    names = ["aortic-root", "???", "${seed}", "a.b", "_target_", "null", "1", "tip_file", "\\${x}"]
    data, run = tmp_path / "data", tmp_path / "run"
    points = {name: point(10 + 6 * index, 20) for index, name in enumerate(names)}
    frames = [save_image(data / f"{index}.png", seed=index) for index in range(4)]
    save_json(data / "labels.json", {frame.name: {"labels": points} for frame in frames})
    cli.run("train", *TINY, f"data.root={data}", f"run_dir={run}")
    trained = cli.run("train", f"resume={run}", "trainer.max_steps=6").result
    weights = f"weights={run / 'checkpoints/last.ckpt'}"
    assert cli.run("eval", weights).result["metrics"] == pytest.approx(trained["metrics"], rel=1e-4)
    cli.run("train", *TINY, weights, f"data.root={data}", f"run_dir={tmp_path / 'tuned'}")
    export = tmp_path / "model.safetensors"
    cli.run("export", f"weights={tmp_path / 'tuned/checkpoints/last.ckpt'}", f"output={export}")
    cli.run("predict", f"weights={export}", f"input={frames[0]}", f"output={tmp_path / 'out'}")
    (entry,) = json.loads((tmp_path / "out/labels.json").read_text()).values()
    assert list(entry["labels"]) == names


def test_a_bad_label_stops_training_with_its_place(cli, tmp_path):
    save_json(tmp_path / "data/labels.json", {"lost.png": {"labels": {"a": {"type": "off"}}}})
    output = cli.fails("train", *TINY, f"data.root={tmp_path / 'data'}", f"run_dir={tmp_path / 'run'}")
    assert "labels.json, frame lost.png" in output


@pytest.mark.slow
def test_onnx_at_another_size(cli, published, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    cli.run("export", f"weights={published}", f"output={tmp_path / 'model.onnx'}")
    session, model = onnxruntime.InferenceSession(tmp_path / "model.onnx"), taskzoo.load_model(published)
    for shape in ((3, 9, 160, 32), (1, 9, 32, 224)):
        image = torch.rand(shape) - 0.5
        for theirs, ours in zip(session.run(None, {"image": image.numpy()}), model(image), strict=True):
            assert np.abs(theirs - ours.detach().numpy()).max() < 1e-3 < ours.std()


@pytest.mark.slow
def test_a_small_model_overfits_real_coco_images(cli, shared, tmp_path):
    coco = shared / "samples/coco_keypoints"
    options = [f"data.root={coco}", f"data.val_root={coco}", "data.augment=false", "data.batch_size=4"]
    options += ["data.train_on=[test_coco.json]", "data.split=all"]
    options += ["data.crop_size=[128,96]", "trainer.max_steps=600", f"run_dir={tmp_path}"]
    result = cli.run("train", "task=keypoints", "preset=demo", *options).result
    print(result["metrics"]["error_px"], result["metrics"]["oks_ap"])
    assert result["samples"] == 12 and result["metrics"]["error_px"] < 3


@pytest.mark.slow
def test_the_demo_beats_its_baseline_fivefold(cli, tmp_path):
    result = cli.run("train", "task=keypoints", f"run_dir={tmp_path / 'run'}").result
    assert result["metrics"]["error_px"] <= result["baseline"]["error_px"] / 5
    weights, phantoms = tmp_path / "run/checkpoints/best.ckpt", tmp_path / "run/phantoms"
    cli.run("predict", f"weights={weights}", f"input={phantoms}", f"output={tmp_path / 'out'}")
    lengths = [row for row in read_rows(tmp_path / "out/lengths.csv") if row["length"] == "lvid"]
    assert result["metrics"]["lvid_error_mm"] < 2
    assert len(lengths) == 6 and all(row["unit"] == "mm" and 25 < float(row["value"]) < 70 for row in lengths)


@pytest.mark.slow
def test_the_full_network_trains_on_the_sample_folder_and_predicts(cli, shared, tmp_path):
    unity, run = shared / "samples/unity", tmp_path / "run"
    options = [f"data.root={unity}", "data.batch_size=1", "trainer.max_steps=2"]
    done = cli.run("train", "experiment=keypoints_original", *options, f"run_dir={run}")
    assert "66.9" in done.output and done.result["samples"] == 2
    frames = unity / "png-cache/01/9a"
    cli.run(
        "predict", f"weights={run / 'checkpoints/last.ckpt'}", f"input={frames}", f"output={tmp_path / 'out'}"
    )
    (entry,) = json.loads((tmp_path / "out/labels.json").read_text()).values()
    assert len(entry["labels"]) == 10 and (entry["width"], entry["height"]) == (1016, 708)
