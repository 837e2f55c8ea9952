"""Chambers in `predict` and `eval`, curves in label sets, stacks as cines, and the area of an ultrasound scan."""

import json

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from taskzoo.core.data.samples import collate
from taskzoo.core.outputs import OutputFolder, PredictOptions
from taskzoo.datamodules.keypoints import KeypointData, beating, media
from taskzoo.datamodules.keypoints.batch import KeypointInput
from taskzoo.datamodules.keypoints.labels import Origin, sample_stroke
from taskzoo.datamodules.keypoints.ultrasound import scanned_area
from taskzoo.errors import UserError
from taskzoo.io.dicom import Region, probe_dicom, read_dicom
from taskzoo.measures import cardiac
from taskzoo.samples import heart as sample
from taskzoo.tasks.keypoints import Keypoints, fine_tuning
from taskzoo.tasks.keypoints.prediction import Curve, KeypointPrediction
from tests.dicom_files import example, with_region
from tests.keypoints_data import open_data, perfect, save_json, score
from tests.measures.test_cardiac import beating as volumes
from tests.measures.test_cardiac import half_ellipse
from tests.tasks.test_keypoints_outputs import NAMES, FindsColours, column, predict, rows, spots

LV = {"lv": {"contour": "endo"}}
SPACING = (1.5, 1.0)


def contour(share, radius=25):
    """Return, in oblong pixels, a cavity that has contracted by this share from 104.7 to 46.1 mL."""
    outline = half_ellipse(radius * (1 - 0.28 * share), 80 - 12 * share, 51)
    return (outline @ [[0.96, 0.28], [-0.28, 0.96]] + (60, 10)) / SPACING


def make_task(names=("a", "b", "endo"), **arguments):
    lengths = {"across": ["a", "b"]} if "a" in names else None
    return Keypoints(FindsColours(), keypoint_names=names, curve_names=["endo"], lengths=lengths, **arguments)


def write(folder, cines, overlay=False, regions=(), **arguments):
    """Give the writer each cine's contours, spacing and confidence. Its diameter lies between the hinges."""
    task = make_task(**arguments)
    writer = task.writer(OutputFolder(folder / "out", options=PredictOptions(overlay=overlay)))
    records = []
    for name, (contours, spacing, confidence) in cines.items():
        count = len(contours)
        frames = np.random.default_rng(0).integers(0, 255, (count, 96, 64), np.uint8)
        metadata = {"axes": "TYX", "finterval": 0.1, "unit": "um"}
        tifffile.imwrite(folder / f"{name}.tif", frames, imagej=True, resolution=(2, 3), metadata=metadata)
        names, files, origins, own = (
            [each] * count for each in (name, folder / f"{name}.tif", Origin(name, (0, count)), regions)
        )
        batch = KeypointInput(names, *[None] * 4, torch.tensor([spacing] * count), files, origins, own)
        points = torch.tensor(np.array(contours)[:, [0, -1, 25]])[:, -len(task.keypoint_names) :]
        curves = [{"endo": Curve(*each)} for each in zip(contours, np.resize(confidence, count), strict=True)]
        prediction = KeypointPrediction(points, torch.ones(points.shape[:2]), None, None, curves, ())
        records.append(writer.finish_video(name, writer.add(batch, prediction)))
    writer.finish(records)
    return folder / "out"


def two_beats(radius=25):
    return [contour(2 * (1 - each), radius) for each in volumes(10, 0.5, 2.7)]


def test_predict_writes_each_beat_and_cine_and_pairs_the_views(tmp_path, caplog):
    cines = {
        "ann_A4C": (two_beats(), SPACING, 0.9),
        "ann_A2C": (two_beats(20), SPACING, 0.9),
        "unscaled": (two_beats(), (np.nan, np.nan), 0.9),
        "unsure": (two_beats(), SPACING, (0.9, 0.2)),
    }
    chambers = {"lv": {"contour": "endo", "diameter": "across", "biplane": ["a4c", "a2c"]}}
    out = write(tmp_path, cines, chambers=chambers)
    beats = rows(out / "beats.csv", image="ann_A4C")
    assert [(row["ed_frame"], row["es_seconds"]) for row in beats] == [("5", "0.9"), ("15", "1.9")]
    figures = ("edv_ml", "esv_ml", "ef_percent", "strain_percent", "fs_percent")
    table = {row["image"]: row for row in rows(out / "cines.csv")}
    wanted = {
        "ann_A4C": (104.72, 46.14, 55.94, -16.82, 28),
        "unscaled": (np.nan, np.nan, 55.94, -16.82, 28),  # by the pixel aspect that the file states
        "unsure": [np.nan] * 5,
        "ann_A4C+ann_A2C": (83.78, 36.92, 55.94, np.nan, np.nan),
    }
    for name, values in wanted.items():
        for row in (table[name], *rows(out / "beats.csv", image=name)):
            assert [column([row], each)[0] for each in figures] == pytest.approx(
                values, rel=0.003, nan_ok=True
            )
            assert "not a medical device" in row["notice"]
    assert table["ann_A4C"]["heart_rate_bpm"] == "60.0" and "no pixel spacing" in table["unscaled"]["note"]
    assert table["unsure"]["note"].startswith("too few confident frames: 12 of 23")
    assert "too few confident" in caplog.text and "2 cine(s) get no biplane figures" in caplog.text
    (size,) = rows(out / "chambers.csv", image="ann_A4C", frame="5")
    assert column([size], "area") + column([size], "wall_length") == pytest.approx(
        [3141.6, 176.46], rel=0.002
    )
    curve = rows(out / "curves.csv", image="ann_A4C", frame="5")
    np.testing.assert_allclose(
        np.c_[column(curve, "x_mm"), column(curve, "y_mm")], contour(0) * SPACING, atol=0.01
    )
    assert (column(curve, "length")[0], curve[0]["unit"]) == (pytest.approx(176.4, abs=0.1), "mm")
    assert {(row["x_mm"], row["unit"]) for row in rows(out / "curves.csv", image="unscaled")} == {("", "px")}


def test_a_diameter_alone_gives_beats_and_a_strip_gives_no_millilitres(tmp_path):
    chambers = LV | {"plax": {"diameter": "across"}}
    regions = [Region(0, 0, 64, 50, SPACING), Region(0, 50, 64, 96, None)]
    out = write(tmp_path, {"a": (two_beats(), (np.nan, np.nan), 0.9)}, True, regions, chambers=chambers)
    lv, plax = rows(out / "cines.csv")
    assert (lv["edv_ml"], lv["beats"], plax["ef_percent"], plax["fs_percent"]) == ("", "2", "", "28.0")
    assert Image.open(out / "a_beats.png").height > 600


def test_the_missing_video_extra_is_named_once_and_each_stack_gets_its_plot(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("taskzoo.tasks.keypoints.outputs.writer.find_spec", lambda name: None)
    caplog.set_level("INFO")
    out = write(tmp_path, dict.fromkeys("ab", ([contour(0)] * 2, SPACING, 0.9)), True)
    assert caplog.text.count("no labelled videos") == 1
    assert (len(list(out.glob("*_lengths.png"))), list(out.glob("*.mp4"))) == (2, [])


@pytest.mark.parametrize("names", [("a", "b", "endo"), ("endo",)])
def test_curves_come_back_from_every_label_set(names, tmp_path):
    pytest.importorskip("sleap_io")
    formats = ["coco", "dlc", "slp"]
    settings = {"names": names, "output_formats": formats, "frames_to_correct": 1}
    out = write(tmp_path, {"a": ([contour(0)] * 3, SPACING, (0.9, 0.4, 0.9))}, **settings)
    for label_format in formats:
        data, (item,) = open_data(out, format=label_format)
        assert (data.describe()["keypoint_names"], data.describe()["curve_names"]) == (list(names), ["endo"])
        (line,) = data.load(item, 0, train=False).truth.shapes["endo"]
        assert cardiac.disc_volume(line * SPACING) == pytest.approx(104.72, rel=0.005)
    (table,) = (out / "dlc/labeled-data/a").glob("*.csv")
    *header, row = table.read_text().splitlines()
    assert "img000001" in row, "the frame whose curve is in doubt"
    table.write_text("\n".join([*header, ",".join([*row.split(",")[:-4], "", "", "7.5", "8.5"])]))
    (corrected,) = open_data(out / "dlc")[1][0].labels["endo"]
    assert len(corrected.points) == 20 and corrected.points[-1].tolist() == [8, 9]
    assert "endo@01" in open_data(out / "dlc", keypoint_names=["endo@01", "endo@02"])[0].schema.names


def test_eval_scores_each_cine_between_its_extreme_labels(tmp_path):
    labels = {}
    for cine, shares in (("ann", (0.5, 0, 1)), ("bo", (0, 0.5)), ("cy", (0,))):
        (tmp_path / cine).mkdir()
        for share in shares:
            name = f"{cine}/{share}.png"
            Image.fromarray(spots((len(labels), 9), size=(96, 64))).save(tmp_path / name)
            x, y = contour(share).T.tolist()
            labels[name] = {"labels": {"endo": {"type": "curve", "x": x, "y": y}}}
    save_json(tmp_path / "labels.json", labels)
    data, items = open_data(tmp_path, chambers=LV, pixel_spacing=SPACING)
    task, _ = perfect(data, items[0], chambers=LV)
    batch = collate([data.load(item, 0, train=False) for item in items])
    # Only ann's end-systole is wrong, and by so much that it looks like the largest frame.
    curves = [{"endo": Curve(contour(share), 0.01)} for share in (0.5, 0, 0, 0, 0.5, 0)]
    none = torch.zeros(6, 0)
    answer = KeypointPrediction(batch.points, torch.ones(6, 1), none, none, curves, ())
    scores = score(task, batch, answer)
    assert (scores["lv_ef_percent_samples"], scores["lv_volume_ml_samples"]) == (2, 6)
    assert scores["lv_ef_bias_percent"] == pytest.approx(-55.94 / 2, abs=0.1)
    assert scores["lv_strain_error_percent"] == pytest.approx(16.82 / 2, abs=0.1)
    assert scores["lv_esv_error_ml"] == pytest.approx((104.72 - 46.14) / 2, abs=0.2)
    columns = task.sample_scores(batch, answer)
    table = [{key: float(values[row]) for key, values in columns.items()} for row in range(6)]
    assert task.scorer.chambers.compare(table)["lv_ef", "percent"][1].mean() == scores["lv_ef_bias_percent"]


@pytest.mark.parametrize(
    ("chamber", "message"),
    [
        ("endo", "must name the chamber's curve"),
        ({}, "needs a contour or a diameter"),
        ({"contuor": "endo"}, "Did you mean contour"),
        ({"contour": "a"}, "a is not among the curves"),
        ({"diameter": "endo"}, "not among the task.lengths"),
        ({"contour": "endo", "biplane": "a4c"}, "two words"),
        ({"contour": "endo", "biplane": ["a4c", "A4C"]}, "two words"),
        ({"contour": "endo", "min_found": 80}, "min_found"),
    ],
)
def test_a_wrong_chamber_is_refused(chamber, message):
    with pytest.raises(UserError, match=f"task.chambers.lv.*{message}"):
        make_task(chambers={"lv": chamber})


def test_fine_tuning_keeps_the_chambers_that_the_labels_have():
    earlier = {"chambers": LV | {"la": {"contour": "atrium"}, "plax": {"diameter": "gone"}}}
    arguments = {"keypoint_names": ["endo"], "curve_names": ["endo"], "chambers": {}}
    assert fine_tuning.kept_arguments(arguments, earlier)["chambers"] == LV


def test_a_phantoms_labels_give_the_answer_that_it_states():
    for number in range(5):
        heart = beating.Heart.of(number, 96)
        ed, es = (sample_stroke(heart.labels(1, at)[beating.CURVE][0]) * heart.spacing for at in (0, 0.38))
        measured = [cardiac.disc_volume(ed), cardiac.disc_volume(es), cardiac.strain(ed, es)]
        stated = [heart.answer(1, 1)[key] for key in ("edv_ml", "esv_ml", "strain_percent")]
        assert measured == pytest.approx(stated, rel=0.01)


def test_the_samples_cines_and_frames_state_their_scale_and_times(tmp_path, monkeypatch):
    pytest.importorskip("pydicom")
    monkeypatch.setattr(sample, "LABELLED_FRAMES", 6)
    monkeypatch.setattr(sample, "NEW_HEARTS", [1000])
    sample.write(tmp_path)
    for name, frames, frame_rate, spacing in beating.record([1000], sample.SIDE)[0]:
        file = tmp_path / "cines" / f"{name}.dcm"
        info = probe_dicom(file)
        assert info.seconds == pytest.approx(np.arange(len(frames)) / frame_rate)
        assert info.regions[0].spacing == pytest.approx((spacing, spacing))
        assert np.array_equal(read_dicom(file, 3)[..., 0], frames[3])
    _, items = open_data(tmp_path / "labelled", chambers={"lv": {"contour": beating.CURVE}})
    drawn = [(each.cine, pytest.approx(each.spacing)) for each in beating.items(6, sample.SIDE)]
    assert [(each.cine, each.spacing) for each in items] == drawn


def test_a_stack_is_a_cine_with_its_own_times_and_levels(tmp_path):
    frames = np.stack([spots((10 + 5 * each, 20), (48, 44)) for each in range(4)])
    metadata = {"axes": "TYXS", "TimeIncrement": 40, "TimeIncrementUnit": "ms"}
    tifffile.imwrite(tmp_path / "a.ome.tif", frames, photometric="rgb", metadata=metadata)
    out = predict(tmp_path / "out", tmp_path / "a.ome.tif", options={"overlay": False})
    red = rows(out / "keypoints.csv", keypoint="red")
    assert column(red, "x") + column(red, "seconds") == pytest.approx(
        [10, 15, 20, 25, 0, 0.04, 0.08, 0.12], abs=0.02
    )
    dim = frames[..., 0].astype(np.uint16)
    tifffile.imwrite(tmp_path / "dim.tif", dim, imagej=True, metadata={"axes": "TYX"})
    assert media.read(tmp_path / "dim.tif", 2, normalise="auto").pixels.max() == 65535
    tifffile.imwrite(tmp_path / "c.tif", dim.reshape(2, 2, 64, 96), imagej=True, metadata={"axes": "TCYX"})
    with pytest.raises(UserError, match="planes lie along TC"):
        predict(tmp_path / "other", tmp_path / "c.tif")


@pytest.mark.parametrize(
    ("name", "scan", "screen"),
    [
        ("examples_palette.dcm", [(460, 110), (500, 300), (200, 340)], [(785, 120), (300, 30), (30, 200)]),
        ("examples_ybr_color.dcm", [(168, 30), (165, 110), (160, 195)], [(305, 70), (160, 232), (20, 18)]),
        ("examples_rgb_color.dcm", [(20, 60), (160, 120), (300, 160)], [(270, 15), (30, 35), (250, 231)]),
        ("examples_jpeg2k.dcm", [(30, 120), (320, 250), (600, 330)], [(100, 40), (320, 370), (500, 462)]),
    ],
)
def test_the_scan_is_told_from_the_rest_of_a_real_screen(name, scan, screen):
    area = scanned_area(example(name))
    assert [bool(area[y, x]) for x, y in scan + screen] == [True] * 3 + [False] * 3
    assert scanned_area(example("CT_small.dcm")) is None


@pytest.mark.parametrize("region", [{}, {"RegionLocationMaxX1": 199}])
def test_a_point_on_the_grey_scale_bar_or_outside_the_region_is_not_found(region, tmp_path):
    pixels = spots((160, 120), (308, 60) if not region else (230, 120), size=(240, 320))
    pixels[20:220, 60:260, 2] = 90
    file = with_region(tmp_path / "in/a.dcm", region, pixels=pixels)
    out = predict(tmp_path / "out", file, min_confidence=0)
    red, green = rows(out / "keypoints.csv")
    assert (float(red["x"]), green["x"], green["confidence"]) == (pytest.approx(160, abs=0.1), "", "0.0")
    assert rows(out / "lengths.csv")[0]["value"] == ""
    data = KeypointData(keypoint_names=NAMES, framing="frame", crop_size=64)
    data.prepare_predicting([file])
    task = Keypoints(FindsColours(), keypoint_names=NAMES, lengths={"gap": NAMES}).eval()
    found = task.infer(collate([data.dataset("predict")[0]]))
    assert found.lengths.isnan().all() and found.confidence[0, 0] > 0.5 > found.confidence[0, 1]


@pytest.mark.slow
def test_the_demo_measures_its_cines_alike_in_any_batches_ranks_and_parts(cli, tmp_path):
    keys = ["experiment=keypoints_heart", "preset=demo", "trainer.max_steps=250", "logger=none"]
    run = cli.run("train", *keys, f"run_dir={tmp_path / 'run'}").run_dir
    weights = f"weights={run / 'checkpoints' / 'last.ckpt'}"
    keys = [weights, f"input={run / 'cines'}", "task.chambers.lv.biplane=[a4c,a2c]", "overlay=false"]
    cli.run("predict", *keys, f"output={tmp_path / 'whole'}")
    cli.run("predict", *keys, f"output={tmp_path / 'ranks'}", "trainer.devices=2", "data.val_batch_size=5")
    crash = (
        "from taskzoo.tasks.keypoints.outputs.writer import KeypointWriter as W\nadd = W.add\n"
        "W.add = lambda self, batch, found: 1 / 0 if batch.name[0].endswith('64') else add(self, batch, found)"
    )
    assert cli.start("predict", *keys, f"output={tmp_path / 'parts'}", patch=crash).wait().codes != [0]
    assert "of them" in cli.run("predict", *keys, f"output={tmp_path / 'parts'}", "resume=auto").output
    for name in ("beats.csv", "cines.csv"):
        assert len({(tmp_path / folder / name).read_bytes() for folder in ("whole", "ranks", "parts")}) == 1
    found = {row["image"]: row for row in rows(tmp_path / "whole" / "cines.csv")}
    for row in rows(run / "cines" / "truth.csv"):
        assert found[row["image"]]["beats"] == row["beats"]
        assert float(found[row["image"]]["ef_percent"]) == pytest.approx(float(row["ef_percent"]), abs=10)
    tables = []
    for devices in (1, 2):
        folder = tmp_path / f"eval{devices}"
        cli.run("eval", weights, f"trainer.devices={devices}", f"run_dir={folder}")
        assert (folder / "previews" / "bland_altman_chambers.png").is_file()
        tables.append(json.loads((folder / "result.json").read_text())["metrics"]["lv_ef_error_percent"])
    assert tables[0] == pytest.approx(tables[1], abs=0.01)
