import shutil

import cv2
import numpy as np
import pytest
import torch

from taskzoo.core.data.samples import unpacked
from taskzoo.datamodules.flow import FlowData, augment
from taskzoo.datamodules.flow.batch import FlowItem, Pair
from taskzoo.datamodules.flow.packed import pack_crop
from taskzoo.errors import UserError
from tests.flow_files import texture, warp_error, write_flow, write_pair, write_scene

LAYOUTS = {
    "sintel": (
        "training/clean/s{0}/frame_0009.png",
        "training/clean/s{0}/frame_0010.png",
        "training/flow/s{0}/frame_0009.flo",
    ),
    "kitti": (
        "training/image_2/00000{0}_10.png",
        "training/image_2/00000{0}_11.png",
        "training/flow_occ/00000{0}_10.png",
    ),
    "chairs": ("data/0000{0}_img1.ppm", "data/0000{0}_img2.ppm", "data/0000{0}_flow.flo"),
    "middlebury": ("s{0}/frame10.png", "s{0}/frame11.png", "s{0}/flow10.pfm"),
    "middlebury official": (
        "other-data/s{0}/frame10.png",
        "other-data/s{0}/frame11.png",
        "other-gt-flow/s{0}/flow10.flo",
    ),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def lay_out(root, layout, **options):
    for scene in (1, 2, 3):
        write_pair(root, *(name.format(scene) for name in LAYOUTS[layout]), seed=scene, **options)
    return [root / name.format(2) for name in LAYOUTS[layout]]


def prepared(root, **args):
    data = FlowData(root=root, **args)
    data.prepare_training()
    return data


@each_layout
def test_layouts_are_recognised_and_validation_is_plain(tmp_path, layout):
    first, second, _ = lay_out(tmp_path, layout)
    (first.parent / f"._{first.name}").write_bytes(b"junk")
    second.rename(second.with_suffix(second.suffix.upper()))
    data = prepared(tmp_path)
    assert [len(data.items[split]) for split in ("train", "val")] == [2, 1]
    assert data.describe() == {"channels": 3} and data.crop == (24, 32)
    one, other = (data.load(data.items["val"][0], seed, train=False) for seed in (1, 2))
    assert torch.equal(one.first, other.first) and one.valid.all()
    assert warp_error(*one[2:6]) < 1e-6 and one.flow[:, 0, 0].tolist() == [3, -2]
    assert one.per_image == (layout == "kitti")


@each_layout
@pytest.mark.parametrize("fault", ["no partner", "frame size", "flow size", "cut off"])
def test_faults_name_their_file_and_can_be_skipped(tmp_path, layout, fault):
    first, second, flow = lay_out(tmp_path, layout)
    if fault == "no partner":
        second.unlink()
    elif fault == "frame size":
        cv2.imwrite(str(second), np.zeros((5, 5, 3), np.uint8))
    elif fault == "flow size":
        write_flow(flow, np.zeros((5, 5, 2), np.float32))
    else:
        flow.write_bytes(flow.read_bytes()[:-20])
    with pytest.raises(UserError) as error:
        prepared(tmp_path)
    assert str({"no partner": first, "frame size": second}.get(fault, flow)) in str(error.value)
    assert sum(map(len, prepared(tmp_path, on_error="skip").items.values())) == 2


def test_sintel_keeps_a_scenes_passes_together_and_leaves_out_its_unlabelled_test_set(tmp_path):
    lay_out(tmp_path, "sintel")
    for copy in ("training/final", "test/clean"):
        shutil.copytree(tmp_path / "training/clean", tmp_path / copy)
    items = prepared(tmp_path).items
    assert set(items) == {"train", "val"} and len(items["train"]) == 4
    assert len({item.files[2] for item in items["val"]}) == 1
    assert all("/final/" in item.name for item in prepared(tmp_path, sintel_pass="final").items["train"])


def test_two_images_of_one_stem_are_ambiguous_but_a_picture_of_the_flow_is_not(tmp_path):
    first, _, flow = lay_out(tmp_path, "chairs")
    cv2.imwrite(str(flow.with_suffix(".png")), np.zeros((24, 32, 3), np.uint8))
    assert len(prepared(tmp_path).items["train"]) == 2
    shutil.copy(first, first.with_suffix(".png"))
    with pytest.raises(UserError, match="00002_img1.png and 00002_img1.ppm"):
        prepared(tmp_path)


def test_chairs_follows_its_official_split(tmp_path):
    lay_out(tmp_path, "chairs")
    (tmp_path / "FlyingChairs_train_val.txt").write_bytes(b"2\r\n1\r\n2\r\n")
    assert [item.name for item in prepared(tmp_path / "data").items["train"]] == ["00002_img1.ppm"]


def test_mixed_and_unknown_layouts_ask_for_a_choice(tmp_path):
    with pytest.raises(UserError, match="known layout"):
        prepared(tmp_path)
    lay_out(tmp_path, "kitti"), lay_out(tmp_path, "chairs")
    with pytest.raises(UserError, match="kitti and chairs.*data.format"):
        prepared(tmp_path)
    assert prepared(tmp_path, format="kitti").items["train"][0].format == "kitti"


@pytest.mark.parametrize("size", [(1, 1), (3, 70), (33, 17)])
@pytest.mark.parametrize("channels", [1, 3])
def test_small_images_are_padded_with_unknown_flow(tmp_path, size, channels):
    lay_out(tmp_path, "middlebury", size=size)
    data = prepared(tmp_path, crop_size=[32, 40], channels=channels)
    for seed in range(10):
        sample = data.load(data.items["train"][0], seed, train=True)
        assert sample.first.shape == sample.second.shape == (channels, 32, 40)
        assert sample.valid.any() and sample.flow.isfinite().all() and not sample.flow[:, ~sample.valid].any()
        assert size != (1, 1) or sample.valid.sum() <= 16


@pytest.mark.parametrize("known", [1.0, 0.2])
def test_geometric_augmentation_keeps_the_flow_true(known):
    y, x = np.mgrid[:90, :120].astype(np.float32)
    flow = np.dstack([4 + y / 40, -5 + x / 50])
    second = texture(90, 120)
    first = cv2.remap(second, x + flow[..., 0], y + flow[..., 1], cv2.INTER_CUBIC, None, cv2.BORDER_REFLECT)
    flow[np.random.RandomState(0).rand(90, 120) > known] = np.nan
    augmentation, item = augment.Augmentation(True, augment.ZOOM, 0, True), FlowItem("a", "a", (), "chairs")
    for seed in range(40):
        crop = augmentation.draw(first.shape, (48, 64), np.random.RandomState(seed), is_photo=True)
        crop = crop._replace(
            rows=crop.rows._replace(flipped=seed // 2 % 2), columns=crop.columns._replace(flipped=seed % 2)
        )
        sample = unpacked(
            pack_crop(item, seed, Pair(first, second, flow), np.ones((90, 120), bool), crop, (48, 64), 3)
        )
        assert sample.valid.float().mean() == pytest.approx(known, abs=0.05)
        assert warp_error(*sample.plain, sample.flow, sample.valid) < 0.006


def test_training_samples_follow_their_seed_and_change_scale_and_colour(tmp_path):
    lay_out(tmp_path, "chairs", size=(64, 64))
    data, plain = (prepared(tmp_path, crop_size=32, augment=on) for on in (True, False))
    item = data.items["train"][0]
    samples = [data.load(item, seed, train=True) for seed in range(20)]
    assert torch.equal(samples[3].second, data.load(item, 3, train=True).second)
    speeds, levels = torch.tensor([(s.flow[0].mean(), s.first.mean()) for s in samples]).T
    assert speeds.min() < -3.5 and speeds.max() > 3.5 and levels.max() > 1.5 * levels.min()
    assert warp_error(*plain.load(item, 3, train=True)[2:6]) < 1e-6


def test_demo_flow_explains_its_frames_and_holds_photos_out():
    data = prepared(None, demo=True, crop_size=48)
    photos = [{file for item in data.items[split] for file in item.files} for split in ("train", "val")]
    assert not photos[0] & photos[1]
    samples = [data.load(item, 0, train=False) for item in data.items["val"]]
    true, off = (
        np.mean([warp_error(s.first, s.second, s.flow + shift, s.valid) for s in samples])
        for shift in (0, 0.3)
    )
    still = np.mean([warp_error(s.first, s.second, 0 * s.flow, s.valid) for s in samples])
    assert true < 0.6 * off and true < 0.2 * still


@pytest.mark.parametrize(
    "files, pairs",
    [
        (["f10", "f9", "f8"], [("f8", "f9"), ("f9", "f10")]),
        (["a/1", "a/2", "b/3", "b/4"], [("1", "2"), ("3", "4")]),
        (
            ["00001_10", "00001_11", "00002_10", "00002_11"],
            [("00001_10", "00001_11"), ("00002_10", "00002_11")],
        ),
    ],
)
def test_predict_pairs_each_frame_with_the_next_of_its_sequence(tmp_path, files, pairs):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        cv2.imwrite(str(tmp_path / f"{name}.png"), np.zeros((4, 4), np.uint8))
    data = FlowData()
    data.prepare_predicting([tmp_path])
    assert [tuple(file.stem for file in item.files) for item in data.items["predict"]] == pairs


def test_predict_takes_named_files_in_their_order_and_refuses_a_lone_one(tmp_path):
    write_scene(tmp_path / "a"), write_scene(tmp_path / "b")
    files = (tmp_path / "b/frame11.png", tmp_path / "a/frame10.png")
    data = FlowData()
    data.prepare_predicting(files)
    assert [item.files for item in data.items["predict"]] == [files]
    with pytest.raises(UserError, match="frame11.png has no partner"):
        FlowData().prepare_predicting(files[:1])
