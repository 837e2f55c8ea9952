"""The larger benchmarks, mixes of them, and frames and videos without true flow."""

from collections import Counter
from typing import get_args

import cv2
import h5py
import numpy as np
import pytest
import torch

from taskzoo.datamodules.flow import FlowData
from taskzoo.datamodules.flow.formats import read_flow
from taskzoo.datamodules.flow.frame_pairs import LAYOUTS, Format
from taskzoo.errors import DataError, UserError
from tests.flow_files import texture, warp_error, write_flow, write_pair, write_scene
from tests.videos import moving_frames, save_video

SIZE = (24, 32)


def save_frame(path, number=0, seed=0):
    """Each frame is the one before, moved by 3 to the right and 2 up."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = (255 * texture(*SIZE, seed)).round().astype(np.uint8)
    assert cv2.imwrite(str(path), np.roll(image, (-2 * number, 3 * number), (0, 1)))


def save_flow(path, sign=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    flow = sign * np.full((*SIZE, 2), (3, -2), np.float32)
    if path.suffix != ".flo5":
        return write_flow(path, flow)
    with h5py.File(path, "w") as file:
        file.create_dataset(
            "flow", data=flow.repeat(2, 0).repeat(2, 1).astype(np.float16), compression="gzip"
        )


def write_things(root, scenes=("TRAIN/A/0000", "TRAIN/B/0000", "TEST/A/0000")):
    for seed, scene in enumerate(scenes):
        for number in (6, 7, 8):
            for rendering in ("clean", "final"):
                save_frame(root / f"frames_{rendering}pass/{scene}/left/{number:04}.png", number, 10 + seed)
            for direction, sign in (("Future", 1), ("Past", -1)):
                name = f"into_{direction.lower()}/left/OpticalFlowInto{direction}_{number:04}_L.pfm"
                save_flow(root / "optical_flow" / scene / name, sign)


def write_hd1k(root):
    for sequence in (0, 1):
        for number in (9, 10, 11):
            save_frame(root / f"hd1k_input/image_2/{sequence:06}_{number:04}.png", number, sequence)
            save_flow(root / f"hd1k_flow_gt/flow_occ/{sequence:06}_{number:04}.png")


def write_spring(root):
    for scene in ("train/0001", "train/0002", "test/0003"):
        for camera in ("left", "right"):
            for number in (1, 2, 3):
                save_frame(
                    root / f"{scene}/frame_{camera}/frame_{camera}_{number:04}.png", number, int(scene[-1])
                )
            for direction, sign, numbers in (("FW", 1, (1, 2)), ("BW", -1, (2, 3))) * ("train" in scene):
                for number in numbers:
                    save_flow(
                        root
                        / f"{scene}/flow_{direction}_{camera}/flow_{direction}_{camera}_{number:04}.flo5",
                        sign,
                    )


def prepared(root, **args):
    data = FlowData(root=root, **args)
    data.prepare_training()
    return data


def counts(data):
    return {split: len(items) for split, items in data.items.items()}


@pytest.mark.parametrize(
    ("write", "wanted"),
    [
        (write_things, {"train": 8, "val": 8, "test": 8}),
        (write_hd1k, {"train": 2, "val": 2}),
        (write_spring, {"train": 8, "val": 8}),
    ],
)
def test_every_pair_of_a_layout_has_the_flow_that_explains_it(tmp_path, write, wanted):
    write(tmp_path)
    data = prepared(tmp_path)
    assert counts(data) == wanted and len({item.source for item in data.items["val"]}) == 1
    samples = list(data.dataset("val"))
    assert len({sample.name for sample in samples}) == len(samples)
    assert all(sample.valid.all() and warp_error(*sample[2:6]) < 1e-6 for sample in samples)


def test_a_run_of_the_first_release_does_not_see_the_later_layouts(tmp_path):
    write_hd1k(tmp_path)
    write_scene(tmp_path / "a"), write_scene(tmp_path / "b", seed=1)
    with pytest.raises(UserError, match="middlebury and hd1k"):
        prepared(tmp_path)
    data = FlowData(root=tmp_path)
    data.listing_rules = 1
    data.prepare_training()
    assert counts(data) == {"train": 1, "val": 1}


def test_a_bad_flo5_file_is_named(tmp_path):
    save_flow(path := tmp_path / "a.flo5")
    whole = path.read_bytes()
    for length in (0, 100, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(DataError, match="a.flo5 is cut off"):
            read_flow(path)
    with h5py.File(path, "w") as file:
        file["disparity"] = np.zeros(SIZE)
    with pytest.raises(DataError, match="a.flo5 is not a .flo5 file"):
        read_flow(path)


def test_a_mix_repeats_each_sets_training_pairs_with_its_own_zoom(tmp_path):
    write_things(tmp_path / "root/things", ["TRAIN/A/0000"])
    write_hd1k(tmp_path / "elsewhere")
    write_scene(tmp_path / "root/own/val/a", seed=5), write_scene(tmp_path / "root/own/train/b")
    mix = {
        "things": {"sintel_pass": "clean", "zoom": [0, 0]},
        "hd1k": {"weight": 5, "folder": str(tmp_path / "elsewhere"), "zoom": [1, 1]},
        "own": 3,
        "absent": None,
    }
    data = prepared(tmp_path / "root", mix=mix, crop_size=12)
    train = data.items["train"]
    assert Counter(item.format for item in train) == {"things": 4, "hd1k": 20, "middlebury": 3}
    assert [item.name for item in data.items["val"]] == ["own/val/a/frame10.png"]
    for layout, speed in (("things", 3), ("hd1k", 6)):
        item = next(item for item in train if item.format == layout)
        speeds = [data.load(item, seed, train=True).flow[0].abs().mean() for seed in range(20)]
        assert np.mean(speeds) == pytest.approx(speed, rel=0.1)


@pytest.mark.parametrize(
    ("mix", "message"),
    [
        ({"a": 0}, "data.mix.a.weight=0 must be at least 1"),
        ({"a": 0.5}, "data.mix.a=0.5 must be a whole number"),
        ({"a": {"wieght": 2}}, "Did you mean weight"),
        ({"a": {"zoom": [1, 0]}}, "data.mix.a.zoom"),
        ({"b": 1}, "data.mix.b: .* is not a folder"),
    ],
)
def test_a_bad_mix_is_named(tmp_path, mix, message):
    with pytest.raises(UserError, match=message):
        prepared(tmp_path, mix=mix)


def test_the_eraser_changes_only_the_second_frame_and_not_what_the_unsupervised_loss_sees(tmp_path):
    write_scene(tmp_path / "a", size=(64, 64)), write_scene(tmp_path / "b", size=(64, 64), seed=1)
    plain, erased = (
        prepared(tmp_path, crop_size=40, eraser=chance, loss="unsupervised") for chance in (0, 1)
    )
    for seed in range(10):
        before, after = (data.load(data.items["train"][0], seed, train=True) for data in (plain, erased))
        changed = (before.second != after.second).any(0)
        assert changed.any() and len(after.second[0, changed].unique()) == 1
        assert torch.equal(before.first, after.first) and torch.equal(before.flow, after.flow)
        assert torch.equal(before.plain, after.plain) and not torch.equal(after.plain[0], after.first)
        assert warp_error(*after.plain, after.flow, after.valid) < 0.01


def test_flips_can_be_turned_off(tmp_path):
    write_hd1k(tmp_path)
    data = prepared(tmp_path, flip=False, crop_size=8)
    assert all(data.load(data.items["train"][0], seed, train=True).flow[0].min() > 0 for seed in range(20))


def test_frames_without_flow_need_the_unsupervised_loss(tmp_path):
    for number in range(1, 13):
        save_frame(tmp_path / f"frame{number}.png", number)
    with pytest.raises(UserError, match="task.loss=unsupervised"):
        prepared(tmp_path)
    data = prepared(tmp_path, loss="unsupervised")
    assert [data.items[split][-1].files[1].stem for split in ("train", "val")] == ["frame10", "frame12"]
    sample = data.dataset("val")[0]
    assert not sample.valid.any() and torch.equal(sample.first.roll((-2, 3), (1, 2)), sample.second)


def test_a_layout_keeps_its_truth_for_validation_and_its_pairs_that_have_none(tmp_path):
    for pair in ("train/00001", "train/00002", "val/00003"):
        write_pair(
            tmp_path, *(f"{pair}_{end}" for end in ("img1.ppm", "img2.ppm", "flow.flo")), seed=int(pair[-1])
        )
    (tmp_path / "train/00002_flow.flo").unlink()
    data = prepared(tmp_path, loss="unsupervised")
    assert counts(data) == {"train": 2, "val": 1} and data.dataset("val")[0].valid.all()


def test_videos_are_held_out_whole_and_a_single_one_by_time(tmp_path):
    frames = moving_frames(12)
    save_video(tmp_path / "a.mp4", frames)
    data = prepared(tmp_path, loss="unsupervised", channels=1)
    assert [[item.number for item in data.items[split]] for split in ("train", "val")] == [
        list(range(9)),
        [10],
    ]
    sample = data.dataset("val")[0]
    for found, frame in zip((sample.first, sample.second), frames[10:], strict=True):
        assert np.abs(255 * found[0].numpy() - cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)).mean() < 2
    save_video(tmp_path / "b.mp4", frames[::-1])
    (tmp_path / "c.mp4").write_bytes(b"cut off")
    with pytest.raises(UserError, match="c.mp4"):
        prepared(tmp_path, loss="unsupervised")
    assert counts(prepared(tmp_path, loss="unsupervised", on_error="skip")) == {"train": 11, "val": 11}


@pytest.mark.parametrize(
    "pairs",
    [
        [("exp1_001_a", "exp1_001_b"), ("exp1_002_a", "exp1_002_b")],
        [("A001a", "A001b"), ("A002a", "A002b")],
        [("CamA_1", "CamB_1"), ("CamA_2", "CamB_2")],
        [("a/data1", "b/data1"), ("a/data2", "b/data2")],
        [("B001_1", "B001_2"), ("B002_1", "B002_2")],
        [("frame8", "frame9"), ("frame10", "frame11")],
    ],
)
def test_ab_pairs_go_by_their_letters_or_else_two_by_two(tmp_path, pairs):
    wanted = [tuple(tmp_path / f"{name}.tif" for name in pair) for pair in pairs]
    for number, file in enumerate(file for pair in wanted for file in pair):
        save_frame(file, number)
    data = FlowData(pairing="ab")
    data.prepare_predicting([tmp_path])
    assert [item.files for item in data.items["predict"]] == wanted
    assert counts(prepared(tmp_path, pairing="ab", loss="unsupervised")) == {"train": 1, "val": 1}
    wanted[1][1].unlink()
    with pytest.raises(UserError, match=f"{wanted[1][0].name} has no partner"):
        FlowData(pairing="ab").prepare_predicting([tmp_path])


def test_every_layout_can_be_named_and_no_other():
    assert set(get_args(Format)) == {"auto", "g5nr", "frames", *LAYOUTS}
    with pytest.raises(UserError, match="data.format=sintl"):
        FlowData(format="sintl")
    with pytest.raises(UserError, match="data.mix.a.format=sintl"):
        FlowData(mix={"a": {"format": "sintl"}})
