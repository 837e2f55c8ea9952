"""Frames of one video share a split, and the start-up report says what was assumed and left out."""

import re

import cv2
import numpy as np
import pytest
import skimage
from PIL import Image

from taskzoo.datamodules.demo.digits import load_digits
from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.datamodules.flow import FlowData
from taskzoo.datamodules.inversion import InversionData
from taskzoo.datamodules.sr import SuperResolutionData
from taskzoo.errors import UserError
from tests.flow_files import write_flow, write_pair

MODULES = {
    "sr": lambda **args: SuperResolutionData(patch_size=4, **args),
    "diffusion": lambda **args: DiffusionData(image_size=32, **args),
    "inversion": lambda **args: InversionData(image_size=32, **args),
}
every_module = pytest.mark.parametrize("build", MODULES.values(), ids=MODULES)
PHOTO = skimage.data.astronaut()[::2, ::2]


@pytest.fixture(autouse=True)
def whole_report(caplog):
    caplog.set_level("INFO", "taskzoo")


def save(root, name, pixels=None):
    if pixels is None:
        pixels = np.random.default_rng(list(name.encode())).integers(0, 256, (32, 32, 3), np.uint8)
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(root / name)


def pan(video, frame):
    """A camera that moves over its own part of a photo."""
    return PHOTO[60 * video :, 3 * frame + 20 * video :][:64, :64]


def prepared(data, held_out=()):
    data.prepare_training(held_out)
    return [[item.name for item in data.items[split]] for split in ("train", "val")]


def videos_in(names):
    return {re.search("[0-9]+", name)[0] for name in names}


@every_module
@pytest.mark.parametrize(
    "pattern",
    [
        "cam{}_frame{:03}.png",
        "video{}/{}.png",
        "clips/{}/{}.png",
        "{}_mp4-{}_jpg.rf.a7f3.png",
        "seq{}_{}.png",
    ],
)
def test_frames_that_are_named_as_such_share_a_split(build, pattern, tmp_path, caplog):
    for video, frame in np.ndindex(4, 5):
        save(tmp_path, pattern.format(video, frame))
    train, val = prepared(build(root=tmp_path))
    assert len(val) == 5 and videos_in(train).isdisjoint(videos_in(val))
    assert "takes 20 file(s) for 4 video(s)" in caplog.text and "Validation has 5 sample(s)" in caplog.text


@every_module
def test_frames_with_bare_numbers_are_known_by_their_pictures(build, tmp_path):
    for video, frame in np.ndindex(4, 6):
        save(tmp_path, f"{video}/{frame}.png", pan(video, frame))
    train, val = prepared(build(root=tmp_path))
    assert len(val) == 6 and videos_in(train).isdisjoint(videos_in(val))
    assert len(prepared(build(root=tmp_path, group_by="file"))[1]) == 2


def test_numbered_digits_and_faces_lose_no_class_and_little_data(tmp_path):
    images, labels = load_digits()
    for index in range(200):
        save(
            tmp_path / "digits",
            f"{labels[index]}/{index}.png",
            cv2.resize(np.uint8(255 * images[index]), (32, 32)),
        )
    for index, face in enumerate(skimage.data.lfw_subset()[:30]):
        save(tmp_path / "faces", f"IMG_{index:04}.png", np.uint8(255 * face))
    train, val = prepared(DiffusionData(image_size=8, root=tmp_path / "digits"))
    assert len(val) == 20 and len(train) == 170 and videos_in(train) == videos_in(val) == set("0123456789")
    train, val = prepared(DiffusionData(image_size=8, root=tmp_path / "faces"))
    assert len(val) == 3 and len(train) >= 26


def test_numbered_photos_are_no_video(tmp_path, caplog):
    for index in range(20):
        save(tmp_path, f"IMG_{index:04}.png")
    assert [len(each) for each in prepared(DiffusionData(root=tmp_path))] == [18, 2]
    assert "count as separate pictures" in caplog.text


@pytest.mark.parametrize("group_by", ["auto", "sequence", "folder"])
def test_a_mix_of_frames_and_photos_is_split_as_frames(tmp_path, group_by):
    for video, frame in np.ndindex(4, 6):
        save(tmp_path, f"{video}/{frame}.png", pan(video, frame) if video < 2 else None)
    train, val = prepared(DiffusionData(root=tmp_path, group_by=group_by))
    assert videos_in(train).isdisjoint(videos_in(val))


@every_module
def test_of_a_single_video_the_end_is_held_out_after_a_gap(build, tmp_path):
    for name in ["cover.png", *(f"frame{index}.png" for index in range(30))]:
        save(tmp_path, name)
    train, val = prepared(build(root=tmp_path))
    assert train[-1] == "frame25.png" and val == ["frame27.png", "frame28.png", "frame29.png"]


def test_a_class_that_is_one_video_is_still_trained_on(tmp_path):
    for name, frame in np.ndindex(3, 10):
        save(tmp_path, f"{'abc'[name]}/frame{frame}.png")
    assert prepared(DiffusionData(root=tmp_path, conditional=True))[1] == [
        f"{name}/frame9.png" for name in "abc"
    ]


@every_module
@pytest.mark.parametrize("group_by", ["auto", "file", "sequence", "folder"])
def test_a_run_keeps_the_split_that_it_recorded_however_it_was_grouped(build, group_by, tmp_path):
    for video, frame in np.ndindex(3, 4):
        save(tmp_path, f"video{video}/{frame}.png")
    first = build(root=tmp_path, group_by=group_by)
    splits = prepared(first)
    assert prepared(build(root=tmp_path, group_by=group_by), first.held_out) == splits
    scorer = build(root=tmp_path)
    scorer.prepare_scoring(first.split_record())
    assert [item.name for item in scorer.items["val"]] == splits[1]


def test_flow_pairs_that_were_cut_from_videos_share_a_split(tmp_path):
    for video, frame in np.ndindex(3, 6):
        for offset in (0, 1):
            save(tmp_path, f"{video}/{frame:05}_img{offset + 1}.png", pan(video, frame + offset))
        write_flow(tmp_path / f"{video}/{frame:05}_flow.flo", np.zeros((64, 64, 2), np.float32))
    train, val = prepared(FlowData(root=tmp_path))
    assert len(val) == 6 and videos_in(train).isdisjoint(videos_in(val))


@every_module
def test_transparent_and_small_images_are_counted(build, tmp_path, caplog):
    save(tmp_path, "val/a.png")
    save(tmp_path, "train/clear.png", np.zeros((32, 32, 4), np.uint8))
    save(tmp_path, "train/small.png", PHOTO[:4, :4])
    prepared(build(root=tmp_path))
    assert re.search(r"1 image\(s\) have an alpha channel.*clear.png", caplog.text)
    assert re.search(r"1 image\(s\) are smaller than.*small.png", caplog.text)


def test_classes_and_channels_are_said(tmp_path, caplog):
    for name in ("train/pets/cat/a.png", "train/pets/dog/b.png", "val/pets/cat/c.png"):
        save(tmp_path, name)
    prepared(DiffusionData(root=tmp_path, conditional=True))
    assert all(part in caplog.text for part in ("pets (2)", "only one class", "The model is colour"))
    prepared(DiffusionData(root=tmp_path, conditional=True, classes=["pets", "cars"]))
    assert "1 class(es) have no training image, and are not learnt: cars." in caplog.text


def test_flow_says_its_layout_and_counts_frames_without_flow(tmp_path, caplog):
    for scene, size in ((1, (24, 32)), (2, (24, 32)), (3, (8, 8))):
        folder = f"{'val' if scene == 2 else 'train'}/s{scene}"
        write_pair(tmp_path / folder, "frame10.png", "frame11.png", "flow10.flo", seed=scene, size=size)
    save(tmp_path, "train/s1/frame12.png")
    prepared(FlowData(root=tmp_path))
    assert "3 sample(s) in the middlebury layout" in caplog.text
    assert "leaving out 1 file(s) that are in no sample: train/s1/frame12.png" in caplog.text
    assert "larger than 1 sample(s), which are padded: train/s3/frame10.png" in caplog.text


def test_pairs_beyond_the_chairs_list_are_counted(tmp_path, caplog):
    for pair in (1, 2, 3):
        write_pair(
            tmp_path, *(f"0000{pair}_{end}" for end in ("img1.ppm", "img2.ppm", "flow.flo")), seed=pair
        )
    (tmp_path / "FlyingChairs_train_val.txt").write_text("1\n2\n")
    prepared(FlowData(root=tmp_path))
    assert re.search(r"1 pair\(s\) have no line in .*: 00003_img1.ppm", caplog.text)


@pytest.mark.parametrize(
    ("stems", "pairs", "warning"),
    [
        ("cat1 cat2 dog1 dog2", "cat1-cat2 dog1-dog2", None),
        ("a1 a2 b1 b2", "a1-a2 b1-b2", "a1.png and .*b1.png may be the two"),
        ("left right", "left-right", None),
        ("cover f1 f2 f3", "f1-f2 f2-f3", "Leaving out 1 image.*cover.png"),
        ("00001_10 00001_11 00002_10 00002_11 map", "00001_10-00001_11 00002_10-00002_11", "map.png"),
        ("f1 f2 f3 f9", "f1-f2 f2-f3", "1 pair.*f3.png to f9.png"),
    ],
)
def test_predict_pairs_frames_within_their_sequence(stems, pairs, warning, tmp_path, caplog):
    for stem in stems.split():
        save(tmp_path, f"{stem}.png")
    items = FlowData().predict_items([tmp_path], None)
    assert ["-".join(file.stem for file in item.files) for item in items] == pairs.split()
    assert re.search(warning, caplog.text) if warning else not caplog.messages


@pytest.mark.parametrize("value", [-1, 10**9, float("nan"), float("inf")])
@pytest.mark.parametrize(
    ("module", "key"),
    [(SuperResolutionData, key) for key in ("scale", "channels", "patch_size")]
    + [(FlowData, key) for key in ("channels", "crop_size", "input_frames", "scale_input")]
    + [(DiffusionData, key) for key in ("image_size", "channels")]
    + [(InversionData, key) for key in ("image_size", "generated_samples")],
)
def test_meaningless_numbers_are_refused_by_name(module, key, value):
    with pytest.raises(UserError, match=rf"\.{key}="):
        module(**{key: value})


def test_an_absurd_count_is_refused():
    with pytest.raises(UserError, match="count=1000000000"):
        DiffusionData().predict_items([], 10**9)


@every_module
def test_an_earlier_releases_weights_are_scored_on_the_files_that_their_run_held_out(build, tmp_path):
    for name in ("a.png", "b.png", "c.png"):
        save(tmp_path / "then", name)
    trained = build(root=tmp_path / "then")
    trained.prepare_training()
    record = trained.split_record()
    del record["listing_rules"]
    save(tmp_path / "then", "d.gif")  # which that release passed over
    moved = (tmp_path / "then").rename(tmp_path / "now")
    data = build(root=moved)
    assert data.prepare_scoring(record) == "the run's held-out files"
    everything = build(root=moved, split="all")
    everything.prepare_scoring(record)
    assert len(everything.items["val"]) == 4
