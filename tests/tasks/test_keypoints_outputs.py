"""What `predict` writes for videos, DICOM files and boxes, and labels that it writes to be corrected."""

import csv
import json
import logging
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from taskzoo.core.outputs import OutputFolder, PredictOptions
from taskzoo.core.pipeline import WriteQueue, predictions
from taskzoo.datamodules.keypoints import KeypointData
from taskzoo.errors import UserError
from taskzoo.io.video import probe_video, read_frames
from taskzoo.metrics.keypoints import pairs_in
from taskzoo.tasks.keypoints import Keypoints, plots
from tests.dicom_files import PATIENT, example, with_region
from tests.keypoints_data import coco_set, open_data, perfect, save_json, score, thing
from tests.keypoints_formats import assert_same, labels_of
from tests.videos import save_video

NAMES = ["red", "green"]


class FindsColours(nn.Module):
    """Finds the red and the green spot of the middle frame. Cell i is centred on position 2 i."""

    def forward(self, image):
        middle = image.shape[1] // 2 - 1
        return nn.functional.avg_pool2d(image[:, middle : middle + 2] + 0.5, 2, padding=1)[..., :-1, :-1]


def spots(*places, size=(64, 96)):
    """Return an image with a red and a green spot for each object. None leaves one out."""
    y, x = np.mgrid[: size[0], : size[1]] + 0.5
    image = np.zeros((*size, 3))
    for number, at in enumerate(places):
        image[..., number % 2] += np.exp(-((x - at[0]) ** 2 + (y - at[1]) ** 2) / 32) if at else 0
    return (255 * image.clip(0, 1)).round().astype(np.uint8)


def predict(output, *inputs, data=(), options=(), **arguments):
    shared = {"framing": "frame", "neighbour_offset": 0} | arguments
    module = KeypointData(
        keypoint_names=NAMES,
        curve_names=None,
        framing=shared["framing"],
        neighbour_offset=shared["neighbour_offset"],
        crop_size=64,
        **dict(data),
    )
    module.val_batch_size = 3
    task = Keypoints(
        FindsColours(), keypoint_names=NAMES, lengths={"gap": NAMES}, targets={"dot_sd": 2}, **shared
    ).eval()
    module.predict_options = PredictOptions(**dict(options))
    module.prepare_predicting(inputs)
    writer = task.writer(OutputFolder(output, options=module.predict_options))
    records = {}
    with WriteQueue(writer, module.streamed, lambda written: records.update(written.records), 2) as queue:
        for batch, prediction in predictions(task, task.infer, module.predict_dataloader()):
            queue.put([batch], [prediction])
        queue.wait()
    writer.finish([records[item.name] for item in module.items["predict"]])
    return output


def rows(file, **wanted):
    with file.open(newline="") as stream:
        return [row for row in csv.DictReader(stream) if wanted.items() <= row.items()]


def column(table, name):
    return [float(row[name] or "nan") for row in table]


def files(folder):
    return sorted(file.name for file in folder.iterdir())


@pytest.fixture
def clip(tmp_path):
    """70 frames at uneven times, in which red walks right and jumps once, and green is gone in frame 40."""
    frames = [spots((10 + n, 50 if n == 33 else 20), None if n == 40 else (48, 44)) for n in range(70)]
    return save_video(tmp_path / "walk.mkv", frames, "ffv1", "bgr0", ticks=[n + (n > 9) for n in range(70)])


def test_a_video_gives_tables_by_frame_a_labelled_copy_and_a_plot(clip, tmp_path):
    Image.fromarray(spots((20, 20), (50, 20))).save(tmp_path / "still.png")
    out = predict(
        tmp_path / "out", clip, tmp_path / "still.png", data={"pixel_spacing": 0.5}, skeleton=[NAMES]
    )
    tables = ["keypoints.csv", "labels.json", "lengths.csv"]
    assert files(out) == [
        *tables,
        "still_overlay.png",
        "walk_lengths.png",
        "walk_overlay.mp4",
        "walk_tracks.csv",
    ]
    red = rows(out / "keypoints.csv", image="walk", keypoint="red")
    assert list(red[0]) == ["image", "keypoint", "x", "y", "confidence", "frame", "seconds"]
    assert column(red, "frame") == list(range(70)) and column(red, "seconds")[9:11] == [0.9, 1.1]
    assert column(red, "x") == pytest.approx(range(10, 80), abs=0.05)
    lengths = rows(out / "lengths.csv", unit="mm")
    assert [lengths[at]["value"] for at in (38, 40, 70)] == ["12.0", "", "15.0"] and lengths[70][
        "frame"
    ] == ""
    assert list(json.loads((out / "labels.json").read_text())) == ["still"]
    assert probe_video(out / "walk_overlay.mp4").seconds == pytest.approx(probe_video(clip).seconds)
    drawn = list(read_frames(out / "walk_overlay.mp4"))
    assert drawn[0][160, 145].min() > 150 > drawn[40][160, 245].max(), (
        "the length is drawn only where it is found"
    )


def test_chosen_frames_keep_their_numbers_and_times(clip, tmp_path):
    options = {"frames": [3, 68], "frame_step": 2}
    out = predict(tmp_path / "out", clip, options=options, output_formats=["dlc"], frames_to_correct=1)
    red = rows(out / "keypoints.csv", keypoint="red")
    assert column(red, "frame") == list(range(3, 69, 2)) and column(red, "seconds")[3:5] == [0.9, 1.2]
    assert column(red, "x") == pytest.approx(range(13, 79, 2), abs=0.05)
    assert probe_video(out / "walk_overlay.mp4").seconds + 0.3 == pytest.approx(column(red, "seconds"))
    (still,) = (out / "dlc/labeled-data/walk").glob("*.png")
    assert np.array_equal(Image.open(still), list(read_frames(clip))[int(still.stem[3:])])
    assert (out / "dlc/videos/walkDLC_taskzoo.csv").read_text().splitlines()[-1].startswith("67,76.5")


def test_without_overlays_there_are_only_the_tables(clip, tmp_path):
    Image.fromarray(spots((20, 20), (50, 20))).save(tmp_path / "still.png")
    out = predict(tmp_path / "out", clip, tmp_path / "still.png", options={"overlay": False})
    assert files(out) == ["keypoints.csv", "labels.json", "lengths.csv", "walk_tracks.csv"]


def test_smoothing_removes_a_jump_and_keeps_motion_and_gaps(clip, tmp_path):
    table = predict(tmp_path / "out", clip, smooth_frames=5) / "keypoints.csv"
    red = rows(table, keypoint="red")
    assert column(red, "x") == pytest.approx(range(10, 80), abs=0.05)
    assert column(red, "y") == pytest.approx([20] * 70, abs=0.05)
    assert rows(table.with_name("lengths.csv"), frame="40")[0]["value"] == ""


def test_a_videos_neighbouring_frames_are_its_own(clip):
    data = KeypointData(
        keypoint_names=NAMES, framing="frame", neighbour_offset=5, crop_size=64, val_batch_size=32
    )
    data.prepare_predicting([clip])
    images = torch.cat([batch.image for step in data.predict_dataloader() for batch in step])
    assert torch.equal(images[5:, :3], images[:-5, 3:6]) and torch.equal(images[:-5, 6:], images[5:, 3:6])
    assert len(images) == 70 and images[:5, :3].max() == images[-5:, 6:].max() == -0.5


@pytest.mark.parametrize("label_format", ["coco", "dlc"])
def test_written_labels_read_back_as_training_data(label_format, clip, tmp_path):
    (tmp_path / "in" / "day1").mkdir(parents=True)
    Image.fromarray(spots((20.3, 21.6), None)).save(tmp_path / "in" / "day1" / "a.tif")
    settings = {"output_formats": ["coco", "dlc"], "frames_to_correct": 2, "skeleton": [NAMES]}
    out = predict(tmp_path / "out", tmp_path / "in", clip, **settings)
    for root, arguments in ((out / label_format, {}), (out, {"format": label_format})):
        data, items = open_data(root, **arguments)
        read = labels_of(items)
        assert data.describe()["data_skeleton"] == [NAMES] and len(read) == 3
        wanted = {"day1/a.png": [{"red": [20.3, 21.6]}], "walk/img000040.png": [{"red": [50, 20]}]}
        assert_same({path: read[path] for path in wanted}, wanted, tolerance=0.03)
    assert np.array_equal(Image.open(items[-1].files[0]), spots((50, 20), None))
    track = list(csv.reader((out / "dlc/videos/walkDLC_taskzoo.csv").read_text().splitlines()))
    assert track[2][:4] == ["coords", "x", "y", "likelihood"] and track[-1][:3] == ["69", "78.50", "19.50"]


@pytest.fixture
def pair(tmp_path):
    """An image with two objects, their COCO labels, and a detector's boxes."""
    objects = [[(20, 20), (24, 40)], [(70, 24), (74, 44)]]
    boxes = [[2, 8, 40, 48], [52, 8, 40, 48]]
    things = [
        thing(bbox=box, keypoints=[*a, 2, *b, 2], iscrowd=0, num_keypoints=2)
        for box, (a, b) in zip(boxes, objects, strict=True)
    ]
    things = [each | {"id": number} for number, each in enumerate(things, 1)]  # COCOeval takes 0 for no match
    labels = coco_set(tmp_path / "data", {"x.png": [], "0001.png": things}, names=NAMES)
    Image.fromarray(spots(*objects[0], *objects[1])).save(tmp_path / "data" / "0001.png")
    detections = [{"image_id": 1, "category_id": 1, "bbox": box, "score": 0.9} for box in boxes]
    detections.append({"image_id": 1, "category_id": 1, "bbox": [0, 0, 9, 9], "score": 0.1})
    named = {"images/0001.png": [dict(zip(NAMES, each, strict=True)) for each in objects]}
    return labels, save_json(tmp_path / "data" / "detections.json", detections), named


@pytest.mark.parametrize("has_labels_file", [False, True])
def test_a_detectors_boxes_give_one_overlay_and_results_for_pycocotools(has_labels_file, pair, tmp_path):
    coco = pytest.importorskip("pycocotools.coco")
    labels, detections, objects = pair
    data = {"min_box_score": 0.5, "labels_file": labels if has_labels_file else None}
    out = predict(tmp_path / "out", detections, data=data, framing="box", output_formats=["coco", "dlc"])
    assert [file.name for file in out.glob("*.png")] == ["0001_overlay.png"]
    overlay = np.asarray(Image.open(out / "0001_overlay.png"))
    assert overlay[150, 110].min() == overlay[170, 360].min() == 255, "both objects have their line"
    assert [row["image"] for row in rows(out / "lengths.csv")] == ["0001_0", "0001_1"]
    for label_format in ("coco", "dlc"):
        assert_same(labels_of(open_data(out / label_format)[1]), objects, tolerance=0.1)
    truth = coco.COCO(labels)
    results = truth.loadRes(list(coco.COCO(out / "coco" / "annotations.json").anns.values()))
    judge = pytest.importorskip("pycocotools.cocoeval").COCOeval(truth, results, "keypoints")
    judge.params.kpt_oks_sigmas = np.full(2, 0.05)
    for step in (judge.evaluate, judge.accumulate, judge.summarize):
        step()
    assert judge.stats[0] == pytest.approx(1)


def test_detections_of_an_unknown_image_are_refused(pair, tmp_path):
    detections = save_json(pair[1], [{"image_id": 5, "bbox": [0, 0, 9, 9]}])
    with pytest.raises(UserError, match="named after the image_id 5.*data.labels_file"):
        predict(tmp_path / "out", detections, framing="box")


def test_dicom_gives_millimetres_only_where_trusted_and_no_patient_field(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    with_region(tmp_path / "in" / "IM0001")
    with_region(tmp_path / "in" / "loop.dcm", source="examples_ybr_color.dcm")
    shutil.copy(example("examples_palette.dcm"), tmp_path / "in")
    out = predict(tmp_path / "out", tmp_path / "in", output_formats=["coco", "dlc"], frames_to_correct=1)
    lengths = rows(out / "lengths.csv")
    assert {row["image"]: row["unit"] for row in lengths} == {
        "IM0001": "mm",
        "loop": "mm",
        "examples_palette": "px",
    }
    assert "overruns the frame" in caplog.text and probe_video(out / "loop_overlay.mp4").frames == 30
    assert column(lengths, "seconds")[-1] == pytest.approx(29 * 0.033333)
    red, green = (
        np.array([float(row["x"]), float(row["y"])]) for row in rows(out / "keypoints.csv", image="IM0001")
    )
    (measured,) = column(rows(out / "lengths.csv", image="IM0001"), "value")
    assert measured == pytest.approx(np.hypot(*(red - green) * (0.3, 0.4)), abs=0.02)
    everything = (
        b"".join(file.read_bytes() for file in out.rglob("*") if file.is_file()) + caplog.text.encode()
    )
    assert not any(value.encode() in everything for value in (*PATIENT.values(), "Hopper"))
    assert len(open_data(out, format="unity")[1]) == 2, "labels.json names the two stills, and reads back"


def test_a_runs_pixel_spacing_holds_for_its_own_folder_in_eval_and_predict_alike(tmp_path, caplog):
    for folder in ("own", "other"):
        coco_set(tmp_path / folder, {"a.png": [thing()]})
    record = KeypointData(root=tmp_path / "own", pixel_spacing=0.3).split_record()
    for folder, typed, wanted in [("own", None, (0.3, 0.3)), ("other", None, None), ("own", 2, (2, 2))]:
        scored = KeypointData(root=tmp_path / folder, split="all", pixel_spacing=typed)
        scored.prepare_scoring(record)
        predicted = KeypointData(pixel_spacing=typed)
        predicted.trained_on = record
        predicted.prepare_predicting([tmp_path / folder / "a.png"])
        assert scored.items["val"][0].spacing == predicted.items["predict"][0].spacing == wanted
    assert caplog.text.count("data.pixel_spacing=0.3 describes only the folders that it trained on") == 2


def test_each_keypoints_error_and_their_median(tmp_path):
    coco_set(
        tmp_path, {"a.png": [thing(keypoints=[20, 20, 2, 30, 20, 2, 40, 20, 2, 0, 0, 0])]}, names=list("abcd")
    )
    data, (item,) = open_data(tmp_path)
    task, batch = perfect(data, item)
    moved = task.predict(batch)._replace(
        points=batch.points.nan_to_num() + torch.tensor([[1, 0], [0, 2], [9, 0], [5, 5]])
    )
    row = task.sample_scores(batch, moved)
    assert [float(row[f"error_px/{name}"]) for name in "abcd"] == pytest.approx(
        [1, 2, 9, np.nan], nan_ok=True
    )
    assert (score(task, batch, moved)["error_px_median"], float(row["error_px"])) == (2, 4)


def test_bland_altman_plots_differences_against_means_with_their_limits(monkeypatch):
    monkeypatch.setattr(plots, "rendered", lambda figure, _: figure.axes)
    pairs = [(11, 1), (23, 3), (32, 2), (np.nan, np.nan)]
    table = [{"w_mm": value, "w_bias_mm": bias, "w_px": np.nan, "w_bias_px": np.nan} for value, bias in pairs]
    (panel,) = plots.bland_altman(pairs_in(table, [("w", "mm"), ("w", "px")]))
    assert panel.collections[0].get_offsets().tolist() == [[10.5, 1], [21.5, 3], [31, 2]]
    assert [line.get_ydata()[0] for line in panel.lines] == pytest.approx([2, 0.04, 3.96])
    assert plots.bland_altman(pairs_in(table[3:], [("w", "mm")])) is None


@pytest.mark.slow
def test_a_stopped_video_resumes_and_two_ranks_write_the_same(cli, clip, tmp_path):
    run = cli.run(
        "train", "task=keypoints", "preset=tiny", "logger=none", f"run_dir={tmp_path / 'run'}"
    ).run_dir
    weights = f"weights={run / 'checkpoints' / 'last.ckpt'}"
    keys = [weights, f"input={clip}", "data.val_batch_size=1", "task.min_confidence=0.01"]
    cli.run("predict", *keys, f"output={tmp_path / 'whole'}")
    cli.run("predict", *keys, f"output={tmp_path / 'ranks'}", "trainer.devices=2")
    crash = (
        "from taskzoo.tasks.keypoints.outputs.writer import KeypointWriter as W\nadd = W.add\n"
        "W.add = lambda self, batch, found: 1 / 0 if batch.name[0].endswith('64') else add(self, batch, found)"
    )
    assert cli.start("predict", *keys, f"output={tmp_path / 'parts'}", patch=crash).wait().codes != [0]
    resumed = cli.run("predict", *keys, f"output={tmp_path / 'parts'}", "resume=auto")
    assert "has 0 of them whole and 1 in part" in resumed.output
    for name in ("keypoints.csv", "curves.csv", "walk_overlay.mp4"):
        assert len({(tmp_path / folder / name).read_bytes() for folder in ("whole", "ranks", "parts")}) == 1
    cli.run("eval", weights, "task.min_confidence=0", f"run_dir={tmp_path / 'eval'}")
    assert (tmp_path / "eval" / "previews" / "bland_altman.png").is_file()
