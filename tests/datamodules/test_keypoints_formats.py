"""The label formats of annotation tools, as they lie on disk."""

import json
import math
import random
import shutil

import numpy as np
import pytest

from taskzoo.datamodules.keypoints import KeypointData
from taskzoo.datamodules.keypoints.augmentation import Augmentation, typical_turn
from taskzoo.datamodules.keypoints.labels import Stroke
from taskzoo.errors import UserError
from tests import keypoints_formats as formats
from tests.keypoints_data import open_data, save_image, save_json
from tests.keypoints_formats import NAMES, WRITERS, assert_same, labels_of, random_set

NEW = WRITERS[2:]


def read(root, **arguments):
    return labels_of(open_data(root, **arguments)[1])


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))


@pytest.mark.parametrize("write", WRITERS)
def test_every_format_gives_the_same_positions(write, tmp_path):
    images = random_set(0)
    file = write(tmp_path, images)
    data, items = open_data(tmp_path)
    assert_same(labels_of(items), images)
    assert data.describe()["keypoint_names"] == NAMES
    assert data.framing == {formats.coco: "fit", formats.yolo: "box"}.get(write, "frame")
    named = read(tmp_path, labels_file=file)
    assert_same(named, {path: images[path] for path in named})


@pytest.mark.parametrize("write", WRITERS[1:])
def test_several_objects_stay_apart(write, tmp_path):
    images = random_set(1, objects=2)
    write(tmp_path, images)
    data, items = open_data(tmp_path)
    assert_same(labels_of(items), images)
    assert data.framing == "box"


@pytest.mark.parametrize("write", NEW)
@pytest.mark.parametrize("gone", [["day1/img01.png"], ["day1/img01.png", "day1/img02.png"]])
def test_a_missing_image_never_moves_labels_to_its_namesake(write, gone, tmp_path, caplog):
    images = random_set(2)
    write(tmp_path, images)
    for path in gone:
        next(tmp_path.rglob(path)).unlink()
    assert_same(
        read(tmp_path, on_error="skip"), {path: each for path, each in images.items() if path not in gone}
    )
    assert "img01" in caplog.text
    if write is not formats.yolo:  # there the images are the list, and a spare label file gets a warning
        with pytest.raises(UserError, match="img01"):
            read(tmp_path)


def test_a_frame_is_not_taken_from_a_video_without_labels(tmp_path):
    formats.lightning_pose(tmp_path, {"day1/img01.png": random_set(0)["day1/img01.png"]})
    (tmp_path / "labeled-data/day1").rename(tmp_path / "labeled-data/day9")
    with pytest.raises(UserError, match="no such image in day1"):
        read(tmp_path)


@pytest.mark.parametrize("write", NEW)
def test_damaged_files_give_labels_or_a_message(write, tmp_path):
    file = write(tmp_path, random_set(3))
    targets = [file, *tmp_path.glob("labels/train/day1/*.txt")]
    rng = random.Random(0)
    refused = 0
    for _ in range(40):
        target = rng.choice(targets)
        whole = target.read_text()
        at = rng.randrange(len(whole))
        scrap = rng.choice(["", "null", '"', ",", "[]", "-", "\n", "1e999", "{}"])
        target.write_text(whole[:at] + scrap + whole[at + rng.choice([0, 1, 9, len(whole)]) :])
        try:
            read(tmp_path)
        except UserError:
            refused += 1
        target.write_text(whole)
    assert refused > 10


def test_the_real_lightning_pose_project(shared):
    data, items = open_data(shared / "samples" / "mirror_mouse")
    first = labels_of(items)["labeled-data/img01.png"][0]
    assert len(items) == 90 and len(data.schema.names) == 17 and data.mirror is None
    assert first["paw1LH_top"] == [77.75, 36.75] and "tailBase_top" not in first


def test_a_table_as_a_german_spreadsheet_saves_it(tmp_path):
    images = random_set(4)
    file = formats.lightning_pose(tmp_path, images)
    text = (
        file.read_text().replace(",", ";").replace(".", ",").replace(",png", ".png").replace("\n", ";;\r\n")
    )
    file.write_bytes(f"Mice;;\r\n{text};;\r\n".encode("utf-16"))
    assert_same(read(tmp_path), images)


@pytest.mark.parametrize(
    ("write", "old", "new", "message"),
    [
        (formats.lightning_pose, ",,", ",3,", "line 5.*keypoint left_ear"),
        (formats.lightning_pose, ",,", ",", "line 5.*8 cell"),
        (formats.lightning_pose, "img02", "img01", "also labelled in"),
        (formats.lightning_pose, "coords,x,y", "coords,x,x", "column 3"),
        (formats.yolo, "[4, 3]", "[4, 2]", "17 values, but kpt_shape asks for 13"),
        (formats.yolo, "[0, 2, 1, 3]", "[1, 2, 0, 3]", "flip_idx"),
        (formats.yolo, "val: images/train", "val: images/val", "images/val, do not exist"),
        (formats.cvat, 'width="80"', 'width="160"', "made on 160 x 60"),
        (formats.cvat, "</annotations>", "", "cut off"),
        (formats.labelme, '"point"', '"point."', "unknown shape_type 'point.'"),
        (formats.label_studio, '"type": "keypointlabels"', '"type": null', "a point has the type None"),
        (formats.labelme, "img01.png", "img02.png", "not named like it"),
        (formats.label_studio, '"original_width": 80', '"original_width": 40', "made on 40 x 60"),
    ],
)
def test_a_doubtful_file_is_refused(write, old, new, message, tmp_path):
    edit(write(tmp_path, random_set(5)), old, new)
    with pytest.raises(UserError, match=message):
        read(tmp_path)


def test_an_accent_typed_on_a_mac_names_the_same_keypoint(tmp_path):
    spellings = {
        "v/a.png": "n\N{LATIN SMALL LETTER E WITH ACUTE}z",
        "v/b.png": "ne\N{COMBINING ACUTE ACCENT}z",
    }
    formats.labelme(tmp_path, {path: [{name: [5, 5]}] for path, name in spellings.items()})
    assert open_data(tmp_path)[0].schema.names == [spellings["v/a.png"]]


def test_deeplabcuts_scorer_skeleton_and_renamed_folders(tmp_path):
    images = random_set(6)
    table = formats.dlc(tmp_path, images)
    shutil.copy(table, table.with_name("CollectedData_bob.csv"))
    (tmp_path / "labeled-data/day2").rename(tmp_path / "labeled-data/day3")
    data, items = open_data(tmp_path)
    assert_same(labels_of(items), {path.replace("day2", "day3"): each for path, each in images.items()})
    assert data.describe()["data_skeleton"] == [["nose", "tail"]]
    assert list(read(table.parent, format="auto", labels_file=table)) == ["day1/img01.png", "day1/img02.png"]


def test_lightning_poses_other_videos_are_the_test_split(tmp_path):
    images = random_set(7)
    formats.lightning_pose(tmp_path, dict(list(images.items())[2:])).rename(
        tmp_path / "CollectedData_new.csv"
    )
    formats.lightning_pose(tmp_path, dict(list(images.items())[:2]))
    found = KeypointData(root=tmp_path).find()
    assert list(labels_of(found["test"])) == list(images)[2:] and len(found["train"]) == 2


def test_yolo_as_roboflow_exports_it_without_visibilities(tmp_path):
    for split in ("train", "valid"):
        save_image(tmp_path / split / "images" / "a.png")
        (tmp_path / split / "labels").mkdir()
        (tmp_path / split / "labels" / "a.txt").write_text("0 0.5 0.5 0.5 0.5 0.25 0.5 0 0\n")
    settings = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nkpt_shape: [2, 2]\n"
    (tmp_path / "data.yaml").write_text(settings + "flip_idx: [0, 1]\nnc: 1\nnames: ['no']\n")
    data = KeypointData(root=tmp_path)
    (item,) = data.find()["val"]
    assert labels_of([item]) == {"images/a.png": [{"1": [20, 30]}]}
    assert item.annotation.box.tolist() == [20, 15, 40, 30] and item.annotation.category == "no"
    assert data.mirror is None, "the plain order does not say that a flip changes no name"


def test_yolos_flip_idx_pairs_keypoints_without_names(tmp_path):
    file = formats.yolo(tmp_path, random_set(8))
    edit(file, "kpt_names", "unused")
    assert open_data(tmp_path)[0].describe()["data_flip_pairs"] == [["2", "3"]]


def test_cvats_tracks_lines_and_boxes(tmp_path):
    save_image(tmp_path / "images" / "frame_000007.PNG")
    (tmp_path / "annotations.xml").write_text(
        """<annotations><meta><task><original_size><width>80</width><height>60</height></original_size></task></meta>
        <track id="0" label="apex"><points frame="7" outside="0" points="10.5,20"/>
          <points frame="8" outside="1" points="10.5,20"/></track>
        <track id="1" label="wall"><polyline frame="7" outside="0" points="10,10;40,10;40,50"/></track>
        <track id="2" label="heart"><box frame="7" outside="0" xtl="5" ytl="6" xbr="55" ybr="56"/></track>
        </annotations>"""
    )
    data, (item,) = open_data(tmp_path)
    assert data.schema.curves == {"wall"} and item.annotation.box.tolist() == [5, 6, 50, 50]
    line = data.load(item, 0, train=False).truth.shapes["wall"][0]
    assert (np.isclose(line[:, 1], 10) | np.isclose(line[:, 0], 40)).all(), "a polyline keeps its corners"


def test_label_studios_uploads_and_several_annotations(tmp_path):
    save_image(tmp_path / "my mouse.png")

    def annotation(x, **about):
        return {
            "result": [{"type": "keypointlabels", "value": {"x": x, "y": 50, "keypointlabels": ["a"]}}]
        } | about

    annotations = [annotation(25, updated_at="2026-02-01"), annotation(50, updated_at="2026-01-01")]
    task = {"data": {"img": "/data/upload/3/0a1b2c3d-my%20mouse.png"}, "annotations": annotations}
    save_json(tmp_path / "labels.json", [task])
    assert list(read(tmp_path).values()) == [[{"a": [20, 30]}]]
    annotations[1]["ground_truth"] = True
    save_json(tmp_path / "labels.json", [task])
    assert list(read(tmp_path).values()) == [[{"a": [40, 30]}]]
    (tmp_path / "labels.json").write_text(
        json.dumps([{"img": "my mouse.png", "annotation_id": 1, "kp-1": []}])
    )
    with pytest.raises(UserError, match="not as JSON-MIN"):
        read(tmp_path)


def test_two_formats_in_one_folder_need_a_choice(tmp_path):
    formats.lightning_pose(tmp_path, random_set(0))
    formats.cvat(tmp_path, random_set(1))
    with pytest.raises(UserError, match="data.format=dlc or data.format=cvat"):
        read(tmp_path)
    assert_same(read(tmp_path, format="cvat"), random_set(1))
    formats.coco(tmp_path, random_set(2))
    with pytest.raises(UserError, match="data.format=coco or data.format=dlc or data.format=cvat"):
        read(tmp_path)
    assert_same(read(tmp_path, format="coco"), random_set(2))


def turned_set(angles, mirrored=False):
    shape = np.array([20, 12 + 5j, 12 - 5j, -20])
    for number, angle in enumerate(angles):
        points = shape * np.exp(1j * math.radians(angle))
        points = (-points.conj() if mirrored and number % 2 else points) + 40 + 30j
        yield {name: [point.real, point.imag] for name, point in zip(NAMES, points, strict=True)}


@pytest.mark.parametrize(
    ("angles", "mirrored", "turns_freely"),
    [(range(0, 360, 23), False, True), (range(-15, 16, 2), False, False), (range(-15, 16, 2), True, False)],
    ids=["from above", "from the side", "from either side"],
)
def test_the_labels_say_whether_animals_face_any_way(angles, mirrored, turns_freely, tmp_path):
    formats.lightning_pose(
        tmp_path, {f"v/{n}.png": [each] for n, each in enumerate(turned_set(angles, mirrored))}
    )
    data = KeypointData(root=tmp_path, any_heading="auto", crop_size=64, flip=False)
    data.prepare_training()
    views = (data.load(data.items["train"][0], seed, train=True).to_source for seed in range(20))
    assert any(view[0, 0] < 0 for view in views) == turns_freely


def test_single_points_show_no_heading():
    assert typical_turn([{"a": (Stroke(np.array([[x, 1.0]])),)} for x in range(3)], ["a", "b"]) == 0


def test_any_heading_makes_all_rotations_equally_likely():
    rng = np.random.default_rng(0)
    angles = [Augmentation().draw(rng, flip=False, any_heading=True)[0].rotation_deg for _ in range(2000)]
    assert np.histogram(angles, 4, (-180, 180))[0].min() > 430
