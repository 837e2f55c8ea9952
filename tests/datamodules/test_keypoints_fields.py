"""The fields of each label format that change what its labels mean."""

import base64
import json
import logging
import random

import numpy as np
import pytest

from taskzoo.datamodules.keypoints import KeypointData
from taskzoo.datamodules.keypoints.formats.image_finder import ImageFinder
from taskzoo.datamodules.keypoints.notes import Notes
from taskzoo.errors import DataError, UserError
from tests import keypoints_formats as formats
from tests.keypoints_data import coco_set, save_image, save_json, thing
from tests.videos import save_video


def listed(root, rules=None, **arguments):
    data = KeypointData(root=root, **arguments)
    data.listing_rules = rules or data.listing_rules
    return data, data.find_usable().items


def training(root, **arguments):
    return listed(root, **arguments)[1]["train"]


def counts(found):
    return {split: len(items) for split, items in found.items() if items}


def places(item):
    labels = item.all_labels().items()
    return {name: [each.points[0].round(6).tolist() for each in strokes] for name, strokes in labels}


# CVAT, laid out as its exporter does.


def cvat(root, *elements, meta=""):
    root.mkdir(parents=True, exist_ok=True)
    (root / "annotations.xml").write_text(
        f"<annotations><meta>{meta}</meta>{''.join(elements)}</annotations>"
    )


def still(root, name, *shapes):
    save_image(root / "images" / name)
    return f'<image name="{name}" width="80" height="60">{"".join(shapes)}</image>'


def task(number, subset, width=80, size=4, more=""):
    return (
        f"<task><id>{number}</id><size>{size}</size><mode>interpolation</mode><subset>{subset}</subset>{more}"
        f"<original_size><width>{width}</width><height>60</height></original_size></task>"
    )


def track(number, keyframes, about="", x=10):
    """`keyframes` gives each frame the flags of the nose and of the tail."""
    skeletons = (
        f'<skeleton frame="{frame}" keyframe="{max(flags)}">'
        f'<points label="nose" keyframe="{flags[0]}" outside="0" occluded="1" points="{x},{10 + frame}"/>'
        f'<points label="tail" keyframe="{flags[1]}" outside="0" points="{x + 20},40"/></skeleton>'
        for frame, flags in keyframes.items()
    )
    return f'<track id="{number}" label="rat" {about}>{"".join(skeletons)}</track>'


def test_a_cvat_projects_subsets_count_their_frames_from_zero_and_its_tasks_have_their_own_size(tmp_path):
    tasks = {1: ("Train", 80, [0, 1]), 2: ("Train", 96, [4, 5]), 3: ("Validation", 64, [0, 1])}
    tracks = []
    for number, (subset, width, frames) in tasks.items():
        tracks.append(track(number, dict.fromkeys(frames, "11"), f'task_id="{number}" subset="{subset}"'))
        for frame in frames:
            save_image(tmp_path / "images" / subset / f"frame_{frame:06d}.PNG", 60, width)
    about = "".join(task(number, *each[:2]) for number, each in tasks.items())
    cvat(tmp_path, *tracks, meta=f"<project><tasks>{about}</tasks></project>")
    _, found = listed(tmp_path)
    assert [item.labelled_size[1] for item in found["train"]] == [80, 80, 96, 96]
    assert [item.name for item in found["val"]] == [f"images/Validation/frame_00000{n}.PNG" for n in (0, 1)]
    assert len({item.video for items in found.values() for item in items}) == 3
    found["val"][0].files[0].unlink()
    with pytest.raises(UserError, match="Validation/frame_000000: there is no such image"):
        listed(tmp_path)


def test_only_cvats_keyframes_are_labels_but_in_a_stored_run(tmp_path, caplog):
    for frame in range(3):
        save_image(tmp_path / "images" / f"frame_{frame:06d}.PNG")
    first = track(0, {0: "11", 1: "00", 2: "10"})
    cvat(tmp_path, first, track(1, {0: "11", 1: "00", 2: "00"}, x=40), meta=task(1, "Validation"))
    one, other, last = training(tmp_path)
    assert "2 frame(s) have keypoints that CVAT interpolated" in caplog.text
    assert [item.individual for item in (one, other, last)] == ["0", "1", "0"]
    assert places(last) == {"nose": [[10, 12]]} and last.annotation.box.tolist() == [10, 12, 20, 28]
    assert [each.box.tolist() for each in last.ignored] == [[40, 12, 20, 28]]
    assert len(training(tmp_path, rules=3)) == 6


def test_cvats_frames_come_from_the_video_where_they_were_not_exported(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (6, 60, 80, 3), np.uint8)
    strided = task(1, "", size=3, more="<start_frame>1</start_frame><frame_filter>step=2</frame_filter>")
    about = strided + task(2, "", more="<source>rat.avi</source>")
    labels = track(0, {9: "11", 11: "11"}, 'task_id="2" subset="default"')
    cvat(tmp_path, labels, meta=f"<project><tasks>{about}</tasks></project>")
    with pytest.raises(UserError, match="from rat.avi, and there is no such video"):
        listed(tmp_path)
    save_video(tmp_path / "rat.avi", list(frames), "ffv1", "bgr0")
    data, found = listed(tmp_path)
    assert np.array_equal([data.reader.read(item)[0][0] for item in found["train"]], frames[[2, 4]])


def test_cvat_tasks_that_were_exported_apart_keep_their_subsets(tmp_path):
    for name, subset in (("a", "Train"), ("b", "Test")):
        cvat(
            tmp_path, still(tmp_path, f"{name}.png", '<points label="p" points="5,5"/>'), meta=task(1, subset)
        )
        (tmp_path / "annotations.xml").rename(tmp_path / f"{name}.xml")
    assert counts(listed(tmp_path)[1]) == {"train": 1, "test": 1}


def test_a_cvat_shape_of_several_points_is_one_object_and_needs_them_all(tmp_path):
    shapes = [f'<points label="fin" points="{x},5;{x},9;{x + 4},9"/>' for x in (5, 40)]
    images = [still(tmp_path, "a.png", *shapes), still(tmp_path, "b.png", shapes[0])]
    meta = "<task><labels><label><name>fin</name></label></labels></task>"
    cvat(tmp_path, *images, meta=meta)
    data, found = listed(tmp_path)
    assert data.schema.names == ["fin-1", "fin-2", "fin-3"]
    assert [places(item)["fin-1"] for item in found["train"]] == [[[5, 5]], [[40, 5]], [[5, 5]]]
    cvat(tmp_path, *images, still(tmp_path, "c.png", '<points label="fin" points="5,5;9,9"/>'), meta=meta)
    with pytest.raises(UserError, match="c.png: its shape fin has 2 point.* most have 3"):
        listed(tmp_path)


def test_cvats_skeletons_keep_their_numbered_points_apart_and_give_their_edges(tmp_path):
    def skeleton(label, count):
        points = (f'<points label="{n + 1}" points="{9 * count + n},{9 * n}"/>' for n in range(count))
        return f'<skeleton label="{label}">{"".join(points)}</skeleton>'

    svg = '<line data-node-from="7" data-node-to="8"></line>'
    svg += "".join(f'<circle data-node-id="{n + 6}" data-label-name="{n}"></circle>' for n in (1, 2))
    labels = f"<label><name>pen</name><svg>{svg.replace('<', '&lt;')}</svg></label>"
    labels += "".join(f"<label><name>{n}</name><parent>pen</parent></label>" for n in (1, 2))
    image = still(tmp_path, "a.png", skeleton("hand", 3), skeleton("pen", 2))
    cvat(tmp_path, image, meta=f"<job><labels>{labels}</labels></job>")
    schema = listed(tmp_path)[0].schema
    assert schema.names == ["pen-1", "pen-2", "hand-1", "hand-2", "hand-3"]
    assert schema.skeleton == [["pen-1", "pen-2"]]


def test_a_cvat_box_turns_about_its_centre(tmp_path):
    box = '<box label="m" xtl="20" ytl="25" xbr="60" ybr="35" rotation="30"/>'
    cvat(tmp_path, still(tmp_path, "a.png", box, '<points label="p" points="40,30"/>'))
    width, height = 40 * 0.75**0.5 + 5, 20 + 10 * 0.75**0.5
    (item,) = training(tmp_path)
    np.testing.assert_allclose(item.annotation.box, [40 - width / 2, 30 - height / 2, width, height])
    assert training(tmp_path, rules=3)[0].annotation.box.tolist() == [20, 25, 40, 10]


def test_cvats_attributes_count_in_its_coco_export(tmp_path):
    placed = thing(bbox=[10, 20, 40, 10], attributes={"track_id": 4, "keyframe": True, "rotation": 90.0})
    coco_set(tmp_path, {"a.png": [placed, thing(attributes={"track_id": 5, "keyframe": False})]})
    (item,) = training(tmp_path)
    assert (item.individual, item.annotation.box.tolist(), len(item.ignored)) == ("4", [25, 5, 10, 40], 1)
    assert len(training(tmp_path, rules=3)) == 2


# labelme, whose boxes are sorted as CVAT's and Label Studio's are.


def labelme(root, *shapes, name="a", **about):
    """A shape is its label, its coordinates, and perhaps its group."""
    entries = [
        {
            "label": label,
            "points": np.reshape(values, (-1, 2)).tolist(),
            "group_id": group[0] if group else None,
            "shape_type": {2: "point", 4: "rectangle", 8: "oriented_rectangle"}[len(values)],
        }
        for label, values, *group in shapes
    ]
    save_image(root / f"{name}.png")
    size = {"imageHeight": 60, "imageWidth": 80}
    return save_json(root / f"{name}.json", {"shapes": entries, "imagePath": f"{name}.png"} | size | about)


LEFT, RIGHT = ("ant", [0, 0, 30, 50]), ("ant", [45, 0, 75, 50])
POINTS = [("head", [10, 10]), ("tail", [20, 40]), ("head", [50, 10]), ("tail", [60, 40])]
TWO_ANTS = {
    "apart": [LEFT, RIGHT, *POINTS],
    "overlapping": [("ant", [0, 0, 55, 50]), RIGHT, *POINTS],
    "roughly drawn": [("ant", [0, 0, 30, 38]), RIGHT, *POINTS],
    "in an arena": [("arena", [0, 0, 80, 60]), LEFT, RIGHT, *POINTS],
    "with heads": [("face", [5, 5, 15, 15]), ("face", [47, 5, 55, 15]), LEFT, RIGHT, *POINTS],
    "only boxes grouped": [(*LEFT, 1), (*RIGHT, 2), *POINTS],
    "only points grouped": [
        ("ant", [0, 0, 70, 50]),
        RIGHT,
        *((*each, n // 2) for n, each in enumerate(POINTS)),
    ],
    "one grouped": [(*LEFT, 0), RIGHT, (*POINTS[0], 0), *POINTS[1:]],
    "turned": [("ant", [0, 25, 15, 0, 30, 25, 15, 50]), RIGHT, *POINTS],
}


@pytest.mark.parametrize("shapes", TWO_ANTS.values(), ids=TWO_ANTS)
def test_points_belong_to_the_box_that_holds_them_in_any_order(shapes, tmp_path):
    for seed in range(4):
        labelme(tmp_path, *random.Random(seed).sample(shapes, len(shapes)))
        items = sorted(training(tmp_path), key=lambda item: item.annotation.box[0])
        assert list(map(places, items)) == [{name: [xy] for name, xy in POINTS[n : n + 2]} for n in (0, 2)]
        assert items[1].annotation.box.tolist() == [45, 0, 30, 50] and items[0].annotation.has_own_box


def test_boxes_that_decide_nothing(tmp_path, caplog):
    labelme(tmp_path, ("ant", [0, 0, 70, 50]), ("ant", [5, 5, 75, 55]), *POINTS)
    with pytest.raises(UserError, match="a.json: the point head lies in 2 boxes"):
        training(tmp_path)
    assert len(training(tmp_path, rules=3)) == 1
    labelme(tmp_path, ("arena", [0, 0, 80, 60]), *((*each, n // 2) for n, each in enumerate(POINTS)))
    assert [item.annotation.has_own_box for item in training(tmp_path)] == [False, False]
    labelme(tmp_path, ("food", [8, 8, 12, 12]), ("food", [70, 50, 75, 55]), *POINTS[:2])
    (item,) = training(tmp_path)
    assert len(item.labels) == 2 and item.annotation is None and "no labelled object" in caplog.text
    labelme(tmp_path, LEFT, RIGHT, *POINTS[:2])
    assert [each.box[0] for each in training(tmp_path)[0].ignored] == [45]


@pytest.mark.parametrize("fate", ["gone", "resized", "renamed"])
def test_labelme_shows_its_embedded_image_where_the_file_is_not_that(fate, tmp_path):
    labelme(tmp_path / "clean", *POINTS[:2])
    copy = base64.b64encode((tmp_path / "clean/a.png").read_bytes()).decode()
    root = tmp_path / "twin"
    file = labelme(root, *POINTS[:2], imageData=copy, imagePath="b.png" if fate == "renamed" else "a.png")
    (root / "a.png").unlink() if fate == "gone" else save_image(root / "a.png", 30, 40)
    (clean, found), (data, twin) = listed(tmp_path / "clean"), listed(root)
    ours, theirs = data.load(twin["train"][0], 0, train=True), clean.load(found["train"][0], 0, train=True)
    assert ours.image.equal(theirs.image) and ours.points.equal(theirs.points)
    assert ("size", "80 x 60") in data.survey(twin["train"][0])
    file.write_text(file.read_text().replace(copy, copy[:400]))
    with pytest.raises(UserError, match="a.json: .*cut off"):
        listed(root)


def test_equal_names_in_different_folders_are_counted_apart(tmp_path, caplog):
    for folder in ("one", "two"):
        labelme(tmp_path / folder, *POINTS)
    training(tmp_path)
    assert "4 keypoint(s) are labelled more than once" in caplog.text and "head in one/a.png" in caplog.text


# Label Studio.


def region(key, name, x, y, *size, **about):
    kind = "rectanglelabels" if size else "keypointlabels"
    value = dict(zip(("x", "y", "width", "height"), (x, y, *size), strict=False)) | {kind: [name]}
    return {"id": key, "type": kind, "value": value, "to_name": "image", "image_rotation": 90} | about


def relation(one, other):
    return {"from_id": one, "to_id": other, "type": "relation", "direction": "right"}


def label_studio(root, results, data=None, **about):
    save_image(root / "a.png", 100, 100)
    tasks = [{"data": data or {"image": "a.png"}, "annotations": [{"result": results} | about]}]
    return save_json(root / "export.json", tasks)


REGIONS = [region(f"{name}{n // 2}", name, *xy) for n, (name, xy) in enumerate(POINTS)]
ALIKE = [region(f"box{n}", "ant", n, 0, 90, 90) for n in range(2)]
LINKS = {
    "to boxes": [*ALIKE, *(relation(each["id"], f"box{each['id'][-1]}") for each in REGIONS)],
    "from boxes, which also chase each other": [
        *ALIKE,
        relation("box0", "box1"),
        *(relation(f"box{each['id'][-1]}", each["id"]) for each in REGIONS),
    ],
    "in a chain": [*ALIKE, *(relation(f"head{n}", f"{end}{n}") for n in (0, 1) for end in ("tail", "box"))],
    "without boxes": [relation("head0", "tail0"), relation("tail1", "head1"), relation("head0", "head1")],
}


@pytest.mark.parametrize("links", LINKS.values(), ids=LINKS)
def test_label_studios_relations_part_the_objects(links, tmp_path):
    label_studio(tmp_path, REGIONS + links)
    wanted = [{name: [xy] for name, xy in POINTS[n : n + 2]} for n in (0, 2)]
    assert list(map(places, training(tmp_path))) == wanted
    assert len(training(tmp_path, rules=3)) == 1


def test_relations_that_draw_one_animals_limbs_do_not_part_it(tmp_path):
    points = [region(name, name, 9 * n, 9) for n, name in enumerate("abcd")]
    label_studio(tmp_path, [*points, relation("a", "b"), relation("c", "d")])
    assert [len(item.labels) for item in training(tmp_path)] == [4]


def test_a_label_studio_task_of_several_images(tmp_path):
    save_image(tmp_path / "b.png", 100, 100)
    for data, about in (
        ({"image": "a.png", "side": "b.png"}, {"to_name": "side"}),
        ({"pages": ["a.png", "b.png"]}, {"item_index": 1}),
    ):
        label_studio(tmp_path, [REGIONS[0], REGIONS[2] | about], data)
        found = {item.name: places(item) for item in training(tmp_path)}
        assert found == {"a.png": {"head": [[10, 10]]}, "b.png": {"head": [[50, 10]]}}
    label_studio(
        tmp_path, [REGIONS[0], REGIONS[2] | {"to_name": "img2"}], {"image": "a.png", "side": "b.png"}
    )
    with pytest.raises(UserError, match="none is known as img2"):
        training(tmp_path)


def test_label_studios_bare_points_renamed_uploads_and_rejections(tmp_path):
    save_image(tmp_path / "my ant (2).png", 100, 100)
    bare = {"type": "keypoint", "from_name": "sting", "value": {"x": 5, "y": 6}}
    label_studio(tmp_path, [bare], {"img": "/data/upload/1/0a1b2c3d-my_ant_2.png"})
    assert [(item.name, places(item)) for item in training(tmp_path)] == [
        ("my ant (2).png", {"sting": [[5, 6]]})
    ]
    label_studio(tmp_path, [bare], last_action="rejected")
    with pytest.raises(UserError, match="holds no data"):
        training(tmp_path)


def test_the_search_takes_the_longest_shared_path_and_no_namesake(tmp_path):
    for name in ("a.png", "x/v/a.png", "y/v/a.png", "v/a.png", "w/b.png", "loose/c.png"):
        save_image(tmp_path / name, 8, 8)
    finder = ImageFinder(tmp_path, Notes())
    wanted = {"/old/X/v/a": "x/v/a.png", "V/A.png": "v/a.png", "A": "a.png", "gone/c.png": "loose/c.png"}
    assert {name: finder.find(name) for name in wanted} == {
        name: tmp_path / each for name, each in wanted.items()
    }
    finder.expect(["loose/d.png"])
    for name, message in (("z/v/a.png", "it may be"), ("v/b.png", "no such"), ("gone/c.png", "no such")):
        with pytest.raises(DataError, match=message):
            finder.find(name)


# YOLO.


def test_yolos_path_wins_over_folders_beside_the_file(tmp_path, caplog):
    images = formats.random_set(0)
    formats.yolo(tmp_path / "real", images)
    file = formats.yolo(tmp_path / "stale", formats.random_set(1))
    file.write_text(file.read_text().replace("/elsewhere/mice", "../real"))
    formats.assert_same(formats.labels_of(training(file.parent)), images)
    assert "real/images/train is read, and not" in caplog.text
    formats.assert_same(formats.labels_of(training(file.parent, rules=3)), formats.random_set(1))


def test_yolos_subsets_under_any_name_with_lists_from_another_machine(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    images = formats.random_set(0)
    file = formats.yolo(tmp_path, images)
    subsets = ("default", "Train", "Valid set", "TEST")
    for subset, path in zip(subsets, images, strict=True):
        (tmp_path / f"{subset}.txt").write_text(f"/content/mice/images/train/{path}\n")
    label = tmp_path / "labels/train/day1/img01.txt"
    label.write_text(2 * label.read_text())
    settings = {each: f"{each}.txt" for each in subsets} | {"kpt_shape": [4, 3], "training": {"epochs": 3}}
    file.write_text(json.dumps(settings))
    assert counts(listed(tmp_path)[1]) == {"train": 2, "val": 1, "test": 1}
    assert "The subset(s) default name no split" in caplog.text


def test_the_shared_cases(shared):
    def case(name, inside=""):
        return listed(shared / "cases" / name / "input" / inside)

    def expected(name):
        return json.loads((shared / "cases" / name / "expected.json").read_text())

    for name in ("cvat_project_subsets", "yolo_cvat_subsets"):
        assert counts(case(name)[1]) == expected(name)
    for name in ("label_studio_relations", "labelme_ungrouped_boxes"):
        items = case(name)[1]["train"]
        assert len(items) == expected(name)["samples"]
        assert all(list(map(len, item.labels.values())) == [1, 1] for item in items)
    assert case("cvat_multi_point")[0].schema.names == expected("cvat_multi_point")["keypoints"]
    assert case("cvat_rotated_box", "cvat_rot")[1]["train"][0].annotation.box.tolist() == [35, 5, 10, 50]
    items = case("yolo_path_ignored", "yolo_dotdot/cfg")[1]["train"]
    assert [item.files[0].parents[3].name for item in items] == ["yolo_dotdot"] * 4
