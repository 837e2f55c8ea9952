import numpy as np
import pytest
import torch
from PIL import Image

from taskzoo.datamodules.sr import SuperResolutionData
from taskzoo.errors import UserError


def lay_out(root, names, scale=2):
    """Each low-resolution image is its partner's every `scale`-th pixel, so that pairs can be told."""
    for name in names:
        stem = name.rpartition("/")[2]
        low = np.random.default_rng([ord(stem[0]), "s002" in stem]).integers(
            0, 256, (6, 7, 3), dtype=np.uint8
        )
        is_low = "lr" in name.lower() or name.startswith("input")
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(low if is_low else low.repeat(scale, 0).repeat(scale, 1)).save(root / name)


def assert_aligned(sample, scale=2):
    assert torch.equal(sample.low.repeat_interleave(scale, 1).repeat_interleave(scale, 2), sample.high)


LAYOUTS = {
    "DIV2K": (
        "DIV2K_train_HR/a.png DIV2K_train_HR/b.png DIV2K_valid_HR/c.png DIV2K_train_LR_bicubic/X2/ax2.png "
        "DIV2K_train_LR_bicubic/X2/bx2.png DIV2K_train_LR_bicubic/X4/ax4.png DIV2K_train_LR_unknown/X2/ax2.png "
        "DIV2K_valid_LR_bicubic/X2/cx2.png",
        {"train": 2, "val": 1},
    ),
    "benchmark": (
        "HR/a.bmp HR/b.png LR_bicubic/X2/ax2.png LR_bicubic/X2/bx2.png LR_bicubic/X3/ax3.png",
        {"train": 2},
    ),
    "BasicSR": ("Set5/GTmod12/a.png Set5/LRbicx2/a.png Set5/LRbicx4/a.png Set5/original/a.png", {"train": 1}),
    "sub-images": (
        "DIV2K_train_HR/a.png DIV2K_train_LR_bicubic/X2/ax2.png DIV2K_train_HR_sub/a_s001.png "
        "DIV2K_train_HR_sub/a_s002.png DIV2K_train_LR_bicubic/X2_sub/a_s001.png "
        "DIV2K_train_LR_bicubic/X2_sub/a_s002.png",
        {"train": 2},
    ),
    "splits": (
        "train/hr/a.png train/lr/a.png val/hr/b.png val/lr/b.png test/hr/c.png test/lr/c.png",
        {"train": 1, "val": 1, "test": 1},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_pair_by_stem(layout, tmp_path):
    names, counts = LAYOUTS[layout]
    lay_out(tmp_path, names.split())
    data = SuperResolutionData(root=tmp_path)
    found = data.find()
    assert ({split: len(items) for split, items in found.items()}, data.problems) == (counts, [])
    for item in (item for items in found.values() for item in items):
        assert_aligned(data.load(item, 0, train=False))
    assert layout != "sub-images" or len({item.source for item in found["train"]}) == 1


@pytest.mark.parametrize("seed", range(25))
def test_crops_of_two_named_folders_stay_aligned(seed, tmp_path):
    scale, patch = np.random.default_rng(seed).integers([2, 1], [5, 16]).tolist()
    lay_out(tmp_path, ["target/a.png", "input/a.png"], scale)
    data = SuperResolutionData(
        scale=scale, patch_size=patch, root=tmp_path / "target", lr_root=tmp_path / "input"
    )
    sample = data.load(data.find()["train"][0], seed, train=True)
    assert sample.low.shape == (3, patch, patch)
    assert_aligned(sample, scale)


def test_augmentation_gives_all_eight_orientations(tmp_path):
    lay_out(tmp_path, ["a.png"])
    for augment, variety in ((True, 8), (False, 1)):
        data = SuperResolutionData(patch_size=7, augment=augment, root=tmp_path)
        (item,) = data.find()["train"]
        assert (
            len({data.load(item, seed, train=True).high.numpy().tobytes() for seed in range(60)}) == variety
        )


def test_a_cached_crop_follows_a_changed_photo(tmp_path):
    data = SuperResolutionData(patch_size=8, augment=False, root=tmp_path)
    for low in (0, 128):
        Image.fromarray(
            np.random.default_rng(0).integers(low, low + 128, (200, 200, 3), dtype=np.uint8)
        ).save(tmp_path / "a.png")
        assert int(data.load(data.find()["train"][0], 0, train=True).high.mean() > 0.5) == bool(low)


def test_every_unpaired_and_wrongly_sized_image_is_named(tmp_path):
    lay_out(
        tmp_path,
        ["HR/a.png", "HR/b.png", "HR/c.png", "HR/e.png", "LR/a.png", "LR/c.png", "LR/d.png", "LR/e.png"],
    )
    Image.new("RGB", (5, 5)).save(tmp_path / "LR/c.png")
    Image.new("RGB", (15, 13)).save(tmp_path / "HR/e.png")  # one pixel over is the benchmarks' own habit
    with pytest.raises(UserError, match="3 problem") as error:
        SuperResolutionData(root=tmp_path).prepare_training()
    assert all(
        part in str(error.value) for part in ("b.png has no low", "d.png has no high", "c.png is 5 x 5")
    )
    data = SuperResolutionData(root=tmp_path, on_error="skip")
    data.prepare_training()
    assert sorted(item.name for items in data.items.values() for item in items) == ["HR/a.png", "HR/e.png"]
