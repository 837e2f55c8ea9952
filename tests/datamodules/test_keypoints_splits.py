"""Which label files are read, and which frames are held out together."""

import logging
import shutil

import pytest

from taskzoo.datamodules.keypoints import KeypointData
from taskzoo.errors import UserError
from tests.keypoints_data import coco_set, point, save_image, save_json, thing


@pytest.fixture(autouse=True)
def everything_is_logged(caplog):
    caplog.set_level(logging.INFO)


def write(root, names, **options):
    return coco_set(root, {name: [thing()] for name in names}, **options)


def split(root, held_out=(), listing_rules=3, **arguments):
    """Return the DataModule, and the images of its training and validation splits."""
    data = KeypointData(root=root, **arguments)
    data.listing_rules = listing_rules
    data.prepare_training(held_out)
    return data, *({item.name.split("#")[0] for item in data.items[name]} for name in ("train", "val"))


def own_split(root, whole):
    write(root, ["a.png", "b.png", "c.png", "d.png"], file=whole)
    write(root, ["a.png", "b.png"], file="annotations/train_data.json")
    write(root, ["c.png", "d.png"], file="annotations/myValidationData.json")


@pytest.mark.parametrize("whole", ["annotations/Tool keypoint.json", "labels.json", "all.json"])
def test_no_file_hides_the_users_own_split(tmp_path, whole, caplog):
    own_split(tmp_path, whole)
    assert split(tmp_path)[1:] == ({"a.png", "b.png"}, {"c.png", "d.png"})
    assert f"1 JSON file(s) are not used as labels: {whole}" in caplog.text
    assert "annotations/myValidationData.json (COCO) as val" in caplog.text


@pytest.mark.parametrize("whole", ["annotations/Tool keypoint.json", "labels.json"])
def test_an_old_run_keeps_the_file_that_hid_the_split(tmp_path, whole):
    own_split(tmp_path / "data", whole)
    assert split(tmp_path / "data", ["a.png"], listing_rules=1)[1:] == (
        {"b.png", "c.png", "d.png"},
        {"a.png"},
    )
    record = split(tmp_path / "data", ["a.png"], listing_rules=1)[0].split_record()
    del record["listing_rules"]
    for root in (tmp_path / "data", shutil.copytree(tmp_path / "data", tmp_path / "moved")):
        data = KeypointData(root=root)
        data.prepare_scoring(record)
        assert [item.name for item in data.items["val"]] == ["a.png#0"]


def test_rival_files_are_named_and_files_without_keypoints_are_no_rivals(tmp_path):
    write(tmp_path, ["a.png", "b.png"], file="keypoints.json")
    (tmp_path / "captions_train.json").write_text("never parsed")
    coco_set(tmp_path, {"a.png": [thing(0)]}, file="boxes.json")
    assert len(split(tmp_path)[1]) == 1
    write(tmp_path, ["a.png"], file="train.json")
    with pytest.raises(UserError, match="keypoints.json and .*train.json may both be the train labels"):
        split(tmp_path)


LAYOUTS = {
    "folders": ("labeled-data/clip{video}/img{frame}.png", None),
    "folders of unnumbered frames": ("{video}/{frame}-left.png", None),
    "sequences": ("mouse{video}_frame{frame:03d}.png", None),
    "vid_id": ("{video}{frame}.png", "vid_id"),
    "video_id across folders": ("camera{frame}/{video}.png", "video_id"),
}


def videos(root, pattern, field=None):
    video_of = {pattern.format(video=video, frame=frame): video for video in range(4) for frame in range(3)}
    write(root, video_of, about=lambda name: {field: video_of[name]} if field else {})
    return video_of


@pytest.mark.parametrize(("pattern", "field"), LAYOUTS.values(), ids=LAYOUTS)
def test_frames_of_one_video_stay_together(tmp_path, pattern, field, caplog):
    video_of = videos(tmp_path, pattern, field)
    for seed in range(4):
        data, train, val = split(tmp_path, val_fraction=0.25, split_seed=seed)
        assert len(val) == 3 and not {video_of[name] for name in train} & {video_of[name] for name in val}
        assert split(tmp_path, data.held_out)[1:] == (train, val)
    assert "The images form 4 " in caplog.text and "data.group_by=file" in caplog.text
    assert len(split(tmp_path, val_fraction=0.1, group_by="file")[2]) == 1


def test_sequences_within_several_folders_on_request(tmp_path):
    write(tmp_path, [f"{day}/{clip}_{frame}.png" for day in "xy" for clip in "ab" for frame in range(2)])
    assert len(split(tmp_path)[2]) == 4
    data, _, val = split(tmp_path, group_by="sequence")
    assert val == {data.held_out[0].replace("#", frame) + ".png" for frame in "01"}
    assert split(tmp_path, data.held_out)[2] == val  # as in `eval`, which is not told the key


def test_unity_labels_in_folders_stay_together(tmp_path):
    names = [f"{video}/{frame}.png" for video in "ab" for frame in range(3)]
    for name in names:
        save_image(tmp_path / name)
    save_json(tmp_path / "labels.json", {name: {"labels": {"a": point(5, 5)}} for name in names})
    assert split(tmp_path)[2] in (set(names[:3]), set(names[3:]))


@pytest.mark.parametrize(
    ("stated", "arguments"),
    [
        ({"vid_id": 7}, {}),
        ({}, {"neighbour_offset": 1}),
        ({}, {"group_by": "folder"}),
        ({}, {"group_by": "sequence"}),
    ],
)
def test_of_a_single_video_the_end_is_held_out_after_a_gap(tmp_path, stated, arguments):
    write(tmp_path, [f"a/{frame}.png" for frame in range(10)], about=lambda name: stated)
    data, train, val = split(tmp_path, **arguments)
    assert (train, val) == ({f"a/{frame}.png" for frame in range(8)}, {"a/9.png"})
    assert split(tmp_path, data.held_out, **arguments)[1:] == (train, val)


def test_numbered_photos_that_are_unrelated_need_no_gap(tmp_path):
    write(tmp_path, [f"a/{frame}.png" for frame in range(10)])
    assert [len(each) for each in split(tmp_path)[1:]] == [9, 1]


def test_the_folder_with_most_of_the_data_is_trained_on(tmp_path):
    write(tmp_path, [f"long/{frame}.png" for frame in range(6)] + ["short/0.png", "short/1.png"])
    for seed in range(6):
        assert split(tmp_path, split_seed=seed)[2] == {"short/0.png", "short/1.png"}


def test_an_old_run_keeps_its_held_out_images(tmp_path, caplog):
    videos(tmp_path, "{video}/{frame}.png")
    assert split(tmp_path, ["0/1.png", "2/0.png"], listing_rules=1)[2] == {"0/1.png", "2/0.png"}
    assert "2 of the folders are in both training and validation" in caplog.text


def test_an_own_split_that_parts_a_video_is_kept_and_warned_of(tmp_path, caplog):
    write(tmp_path, ["a.png", "b.png"], file="train.json", about=lambda name: {"vid_id": name[0]})
    write(tmp_path, ["c.png"], file="val.json", about=lambda name: {"vid_id": "b"})
    assert split(tmp_path)[2] == {"c.png"}
    assert "1 of the videos are in both training and validation" in caplog.text and "video b" in caplog.text


def test_the_real_case(shared):
    assert [len(each) for each in split(shared / "cases/own_split")[1:]] == [2, 2]
