"""The ways in which people name the two sides of a pair, and what is said about the files that are left."""

import numpy as np
import pytest
from PIL import Image

from taskzoo.datamodules.sr import SuperResolutionData
from taskzoo.errors import UserError

NAMINGS = [
    ("gt/{}.png", "lq/{}.png"),
    ("HQ/{}.png", "LQ/{}.jpg"),
    ("train_sharp/{}.png", "train_blur_bicubic/X2/{}.png"),
    ("high_res/{}.png", "low res/{}.png"),
    ("train/target/{}.png", "train/input/{}.png"),
    ("HR/{}.png", "LR/{}_bicLRx2.png"),
    ("HR/{}_HR.png", "LR/{}_LR.png"),
    ("HR/hr_{}.png", "LR/lr_{}.png"),
    ("X2/HR/{}.png", "X2/LR/{}.png"),
    ("img_{}_SRF_2_HR.png", "img_{}_SRF_2_LR.png"),
    ("set/{}_GT.png", "set/{}_LR2.png"),
    ("HR-{}.png", "LR-{}.png"),
    ("{}.png", "{}_lq.png"),
    ("{}.png", "{}x2.png"),
]


def lay_out(root, *names):
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (8, 8), np.uint8)).save(root / name)


def found(root, **args):
    data = SuperResolutionData(root=root, **args)
    items = [item for part in data.find().values() for item in part]
    assert not data.problems
    return [tuple(file.relative_to(root).as_posix() for file in item.files) for item in items]


@pytest.mark.parametrize(("high", "low"), NAMINGS)
def test_each_naming_pairs_the_users_own_files_and_says_so(high, low, tmp_path, caplog):
    caplog.set_level("INFO")
    pairs = [(high.format(name), low.format(name)) for name in ("1", "10", "baby")]
    lay_out(tmp_path, *(name for pair in pairs for name in pair))
    assert found(tmp_path) == pairs
    assert caplog.messages == [f"{tmp_path}: 3 pair(s), such as {pairs[0][0]} with {pairs[0][1]}."]


@pytest.mark.parametrize(
    ("pair", "others"),
    [
        ("a_SRF_2_HR.png a_SRF_2_LR.png", "a_SRF_2_bicubic.png a_SRF_4_HR.png a_SRF_4_LR.png"),
        ("X2/HR/a.png X2/LR/a.png", "X4/HR/a.png X4/LR/a.png"),
        ("HR/a.png LR/X2/a.png", "LR/X4/a.png cover.png"),
        ("HR/a.png LR/a_x2.png", "LR/a_x4.png"),
        ("HR/a.png", "Set5_LR/a.png"),
        ("HR/a.png LR_bicubic/a.png", "LR_unknown/a.png"),
    ],
)
def test_images_in_no_pair_are_counted_and_named(pair, others, tmp_path, caplog):
    lay_out(tmp_path, *pair.split(), *others.split())
    assert found(tmp_path) == [tuple(pair.split())]
    (message,) = caplog.messages
    assert f"leaving out {len(others.split())} file(s)" in message
    assert all(name in message for name in others.split())


@pytest.mark.parametrize(
    "names", ["high/a.png low/b.png", "clean/a.png b.png", "box2.png fox.png sugar_gt.png"]
)
def test_photos_with_suggestive_names_stay_photos(names, tmp_path, caplog):
    lay_out(tmp_path, *names.split())
    assert sorted(found(tmp_path)) == sorted((name,) for name in names.split()) and not caplog.messages


@pytest.mark.parametrize("names", ["a.png a_lr.png b.png c.png", "LR/a.png b.png"])
def test_low_sides_that_pair_with_too_little_are_not_taken_as_truth(names, tmp_path):
    lay_out(tmp_path, *names.split())
    with pytest.raises(
        UserError, match=r"1 image\(s\) are named like low-resolution ones.*data.format=photos"
    ):
        found(tmp_path)
    assert len(found(tmp_path, format="photos")) == len(names.split())


@pytest.mark.parametrize("names", ["originals/a.png LR/a.png", "a_HR.png a_LR4.png"])
def test_a_low_side_that_cannot_be_placed_is_never_taken_as_truth_unasked(names, tmp_path):
    lay_out(tmp_path, *names.split())
    with pytest.raises(UserError, match="low.resolution.*data.format=photos"):
        found(tmp_path)
    assert len(found(tmp_path, format="photos")) == 2


def test_a_marked_image_without_its_partner_is_a_problem(tmp_path):
    lay_out(tmp_path, "a_HR.png", "a_LR.png", "b_HR.png", "c_LR.png")
    with pytest.raises(UserError, match=r"(?s)c_LR.png has no high.*b_HR.png has no low"):
        SuperResolutionData(root=tmp_path).prepare_training()


def test_an_earlier_run_keeps_the_samples_that_it_began_with(tmp_path):
    lay_out(tmp_path, "gt/a.png", "gt/b.gif", "lq/a.png")
    data = SuperResolutionData(root=tmp_path, scale=1)
    data.listing_rules = 1
    assert [item.files for item in data.find()["train"]] == [(tmp_path / "gt/a.png",)]


def test_scale_one_needs_degraded_partners(tmp_path):
    class Noisy(SuperResolutionData):
        def load(self, item, seed, train):
            sample = super().load(item, seed, train)
            return sample._replace(low=sample.low + 0.1)

    lay_out(tmp_path, "clean/a.png", "noisy/a.png")
    assert found(tmp_path, scale=1) == [("clean/a.png", "noisy/a.png")]
    with pytest.raises(UserError, match="task.scale=1 .* only learn to copy.*data.lr_root"):
        found(tmp_path / "clean", scale=1)
    assert len(Noisy(root=tmp_path / "clean", scale=1).find()["train"]) == 1


@pytest.mark.parametrize("case", ["gt_lq", "one_folder", "suffix"])
def test_the_shared_cases(case, shared):
    data = SuperResolutionData(root=shared / "cases" / "sr_pairs" / case)
    data.prepare_scoring()
    assert [len(item.files) for item in data.items["val"]] == [2, 2]
