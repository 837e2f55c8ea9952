"""Labels that fit only in part give the right sample or a stop, and the report counts what was guessed or left."""

import json
import logging

import pytest
from PIL import Image

from taskzoo.datamodules.keypoints import KeypointData
from taskzoo.errors import UserError
from tests.keypoints_data import (
    coco_set,
    open_data,
    perfect,
    point,
    save_image,
    save_json,
    score,
    thing,
)


@pytest.fixture(autouse=True)
def everything_is_logged(caplog):
    caplog.set_level(logging.INFO)


def coco(*annotations, **options):
    """Two images with these annotations each."""
    return lambda root: coco_set(root, dict.fromkeys(["a.png", "b.png"], annotations), **options)


def unity(label, keys=None, prefix=""):
    """Two frames in which the keypoint b has this label."""

    def write(root):
        frames = [save_image(root / name) for name in ("a.png", "b.png")]
        labels = {"a": point(5, 5), "b": label}
        save_json(root / "labels.json", {prefix + frame.name: {"labels": labels} for frame in frames})
        if keys:
            save_json(root / "keys.json", {name: {} for name in keys})

    return write


def with_table(root):
    coco(thing())(root)
    (root / "01_database_physical.csv").write_text("FileHash,PhysicalDeltaX,PhysicalDeltaY\na,0.1,0.1")


def with_categories(*lists):
    def write(root):
        file = coco(thing())(root)
        contents = json.loads(file.read_text())
        contents["categories"] += [
            {"id": 2 + n, "name": f"c{n}", "keypoints": each} for n, each in enumerate(lists)
        ]
        return save_json(file, contents)

    return write


def rotated(root):
    unity(point(9, 9))(root)
    exif = Image.Exif()
    exif[274] = 3
    Image.open(root / "a.png").save(root / "a.png", exif=exif)


REMARKS = {
    "crowd": (coco(thing(), thing(iscrowd=1)), "2 crowd annotation(s) are left out: a.png#1, b.png#3"),
    "box only": (coco(thing(), thing(0)), "2 annotation(s) have no labelled keypoint"),
    "no bbox": (coco(thing(bbox=None)), "2 object(s) have no bbox"),
    "no extent": (
        coco(thing(), thing(bbox=None, keypoints=[9, 9, 2, 0, 0, 0])),
        "2 object(s) have no box with an extent",
    ),
    "no area": (coco(thing(area=None)), "2 object(s) have no area, or a placeholder"),
    "flat box": (coco(thing(area=0, bbox=[5, 5, 30, 0])), "so OKS leaves them out"),
    "v=0": (
        coco(thing(keypoints=[9, 9, 2, 7, 7, 0])),
        "2 annotation(s) have keypoints with a position but v=0",
    ),
    "whole body": (coco(thing(face_kpts=[1, 1, 2])), "2 annotation(s) have foot_kpts"),
    "no names": (coco(thing(), names=[]), "numbered from 1: it"),
    "spare name": (coco(thing(), names=["a", "b", "c"]), "leaves 1 unlabelled: c"),
    "never labelled": (coco(thing(), names=["a", "b", "c"]), "1 keypoint(s) have a position in no training"),
    "other category": (with_categories(["z"]), "2 categories list different keypoints"),
    "same keypoints": (with_categories(["b", "a"]), "2 categories list the same keypoints"),
    "outside": (coco(thing(keypoints=[9, 9, 2, 85, 9, 2])), "2 label(s) reach outside their image"),
    "framing": (coco(thing()), "task.framing=auto chose box"),
    "framing without boxes": (coco(thing(bbox=None)), "task.framing=auto chose fit"),
    "framing of whole images": (
        coco(thing(bbox=[0, 0, 80, 60]), about=lambda name: {"width": 80, "height": 60}),
        "task.framing=auto chose fit",
    ),
    "unlabelled images": (
        lambda root: [
            coco_set(root, {"a.png": [thing()], "b.png": [thing()], "c.png": []}),
            save_image(root / "d.png"),
        ],
        "2 image(s) have no usable labels, so they are no samples: c.png, d.png",
    ),
    "label file elsewhere": (
        lambda root: [coco(thing())(root), save_json(root / "day2/labels.json", {})],
        "1 JSON file(s) are not used as labels: day2/labels.json",
    ),
    "spacing": (with_table, "1 sample(s) have no pixel spacing in the table"),
    "found by name": (unity(point(9, 9), prefix="gone/"), "2 image(s) are not at the path"),
    "no type": (unity({"x": 9, "y": 9}), "2 label(s) have a position but no type"),
    "not finite": (unity(point("nan", 9)), "2 label(s) have no finite position"),
    "off first": (unity([{"type": "off"}, point(9, 9)]), "2 label(s) are off or blurred"),
    "not in keys": (unity(point(9, 9), keys="a"), "Ignoring 1 keypoint(s) that keys.json lacks: b"),
    "point as curve": (unity(point("9 20", "9 20")), "1 keypoint(s) are taken for curves"),
    "empty frame": (unity({"type": "blurred"}, keys="b"), "2 frame(s) have no usable label"),
    "exif": (rotated, "1 image(s) have an EXIF rotation, and the labels are taken to be made on the stored"),
}


@pytest.mark.parametrize(("make", "remark"), REMARKS.values(), ids=REMARKS)
def test_the_report_says_it_once(tmp_path, make, remark, caplog):
    make(tmp_path)
    KeypointData(root=tmp_path, crop_size=128).prepare_training()
    assert caplog.text.count(remark) == 1, caplog.text


@pytest.mark.parametrize("make", [coco(thing()), unity(point(9, 9))])
def test_clean_labels_get_no_warning(tmp_path, make, caplog):
    make(tmp_path)
    KeypointData(root=tmp_path, group_by="file").prepare_training()
    assert caplog.records and max(record.levelno for record in caplog.records) == logging.INFO


def without_category_id(root):
    file = with_categories(["b", "a"])(root)
    file.write_text(file.read_text().replace('"category_id"', '"class"'))


def namesake(root):
    coco_set(root, {name: [thing()] for name in ("one/a.png", "two/a.png")})
    (root / "one/a.png").unlink()


STOPS = {
    "boxes only": (coco(thing(0), names=[]), "annotations.json: no annotation has keypoints"),
    "boxes as labels.json": (coco(thing(0), file="labels.json"), "labels.json: no annotation has keypoints"),
    "uneven counts": (coco(thing(2), thing(3), names=list("abc")), "it has 6 keypoint values"),
    "pairs without v": (coco(thing(keypoints=[9, 9, 20, 20, 30, 30]), names=list("abc")), "Give x, y and v"),
    "nested pairs": (coco(thing(keypoints=[[9, 9], [8, 8], [7, 7]])), "not each as"),
    "too many values": (coco(thing(3)), "it has 9 keypoint values"),
    "no category": (without_category_id, "it has no category_id"),
    "shares": (coco(thing(keypoints=[0.2, 0.3, 2, 1.0, 0.5, 2])), "seem to be shares of the image"),
    "curve as point": (
        unity(point("9 20", "9 20"), keys="ab"),
        "keypoint b: it is a point, but its label has",
    ),
    "namesake": (namesake, "one/a.png: there is no such image"),
}


@pytest.mark.parametrize(("make", "message"), STOPS.values(), ids=STOPS)
def test_what_cannot_be_guessed_stops(tmp_path, make, message):
    make(tmp_path)
    with pytest.raises(UserError, match=message):
        open_data(tmp_path)


def test_a_swapped_size_is_named_and_its_key_reads_the_labels_as_they_are(tmp_path, caplog):
    coco(thing(), about=lambda name: {"width": 60, "height": 80})(tmp_path)
    with pytest.raises(UserError, match="width and height are swapped.*data.allow_swapped_size=true") as stop:
        open_data(tmp_path)
    assert "scale the labels" not in str(stop.value)
    data, items = open_data(tmp_path, allow_swapped_size=True)
    assert data.load(items[0], 0, train=False).points.tolist() == [[20, 20], [30, 20]]
    assert "width and height of 2 image(s) swapped" in caplog.text
    coco(thing(), about=lambda name: {"width": 120, "height": 160})(tmp_path)
    with pytest.raises(UserError, match="scale the labels"):
        open_data(tmp_path, allow_swapped_size=True)


@pytest.mark.parametrize("box", [[20, 20, 0, 0], None, [0, 0, 80, 60]])
def test_objects_with_one_input_become_one_sample_with_both(tmp_path, box, caplog):
    places = [(15, 15), (65, 45)]
    coco(*(thing(keypoints=[x, y, 2], bbox=box) for x, y in places), names=["tip"])(tmp_path)
    data, items = open_data(tmp_path, crop_size=128)
    assert len(items) == 2 and "2 sample(s) each hold several objects" in caplog.text
    task, batch = perfect(data, items[0])
    rows, columns = (batch.targets_half[0, 0] > 240).nonzero().T
    assert rows.max() - rows.min() > 15 and columns.max() - columns.min() > 25
    scores = score(task, batch)
    assert scores["error_px"] < 0.1 and "oks_ap" not in scores

    old = KeypointData(root=tmp_path)
    old.listing_rules = 1
    assert len(old.find()["train"]) == 4 and "same input as another" in caplog.text


@pytest.mark.parametrize("area", [1, 0, 0.4, 40, None])
def test_a_placeholder_area_scores_like_the_usual_share_of_the_box(tmp_path, area):
    def oks(area_of):
        sides = (20, 35, 50)
        coco_set(tmp_path, {f"{s}.png": [thing(bbox=[10, 5, s, s], area=area_of(s))] for s in sides})
        data, items = open_data(tmp_path)
        task, batch = perfect(data, items[-1])
        exact = task.predict(batch)
        return score(task, batch, exact._replace(points=exact.points + 1))["oks_ap"]

    assert oks(lambda side: area) == oks(lambda side: 0.53 * side * side) == 0.9
    assert oks(lambda side: side) < 0.9  # a thin object's small area is believed


def test_predicting_counts_the_images_without_a_box(tmp_path, caplog):
    file = coco_set(tmp_path, {"a.png": [thing(0), thing(iscrowd=1)], "b.png": []})
    KeypointData(framing="box").prepare_predicting([file])
    assert "1 image(s) of the COCO file have no box" in caplog.text and "1 crowd" in caplog.text


def test_the_real_cases(shared):
    cases = shared / "cases"
    for name in ("nested", "more_names_than_values"):
        data, items = open_data(cases / "coco_variants" / name)
        assert data.load(items[0], 0, train=False).points[:2].tolist() == [[30, 40], [90, 50]]
    with pytest.raises(UserError, match="no annotation has keypoints"):
        open_data(cases / "coco_variants/boxes_only")
    assert len(open_data(cases / "single_points")[1]) == 3
    assert len(open_data(cases / "swapped_size", allow_swapped_size=True)[1]) == 2
    assert open_data(cases / "flip_sides")[0].mirror["pawL"] == "pawR"
