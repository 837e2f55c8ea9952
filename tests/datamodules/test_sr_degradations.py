"""Damage that is made on the fly: its statistics, its alignment with the truth, and what it does to a layout."""

import io
import math

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage, stats

from taskzoo.core.bicubic import reduce_pixels
from taskzoo.datamodules.pairs.ranges import PassRanges
from taskzoo.datamodules.pairs.real_world import drawing, single
from taskzoo.datamodules.sr import SuperResolutionData
from taskzoo.errors import UserError
from taskzoo.io.images import to_tensor, write_pixels


def smooth_photo(height, width, channels=3, dtype=np.uint8, seed=0):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).random((height, width, channels)), (5, 5, 0))
    field = 0.2 + 0.6 * (field - field.min()) / max(np.ptp(field), 1e-9)
    return (field * np.iinfo(dtype).max).round().astype(dtype)


def data_of(folder, photo, **arguments):
    write_pixels(folder / "photo.png", photo)
    data = SuperResolutionData(root=folder, **arguments)
    return data, data.find()["train"][0]


@pytest.mark.parametrize("degradation", ["real", "mild", "noise", "jpeg"])
def test_any_photo_gives_a_pair_that_its_seed_decides(degradation, tmp_path):
    random = np.random.default_rng(1)
    for seed in range(12):
        scale, patch, height, width = (int(random.integers(1, most)) for most in (5, 12, 70, 70))
        channels = int(random.choice([1, 3]))
        photo = smooth_photo(height, width, dtype=(np.uint8, np.uint16)[seed % 2])
        arguments = {"scale": scale, "channels": channels, "patch_size": patch, "sharpen": seed % 3 == 0}
        data, item = data_of(tmp_path, photo, degradation=degradation, **arguments)
        for train in (True, False):
            sample = data.load(item, seed, train)
            sides = (patch, patch) if train else (max(1, height // scale), max(1, width // scale))
            assert sample.low.shape == (channels, *sides)
            assert all(each.shape == (channels, sides[0] * scale, sides[1] * scale) for each in sample[3:])
            assert sample.low.isfinite().all()
            assert all(map(torch.equal, sample[2:], data.load(item, seed, train)[2:]))


@pytest.mark.parametrize("degradation", ["real", "mild", "noise", "jpeg"])
def test_the_damaged_crop_lies_on_its_truth(degradation, tmp_path):
    data, item = data_of(tmp_path, smooth_photo(160, 200), scale=2, patch_size=24, degradation=degradation)
    samples = [data.load(item, seed, train=True) for seed in range(40)]
    low = torch.stack([each.low for each in samples])
    truth = torch.nn.functional.avg_pool2d(torch.stack([each.high for each in samples]), 2)

    def error(down, right):
        return (low.roll((down, right), (2, 3)) - truth)[..., 1:-1, 1:-1].square().mean()

    assert 1e-5 < error(0, 0) < min(error(*shift) for shift in [(0, 1), (0, -1), (1, 0), (-1, 0)])
    assert abs((low - truth).mean()) < 0.003


def test_stored_runs_keep_their_training_samples_and_all_runs_their_validation(tmp_path):
    """The figures are release 2's: the mean level of a corner of the input, for each of eight seeds."""
    arguments = {"degradation": "real", "sharpen": True, "shuffle_colours": True, "patch_size": 16}
    data, item = data_of(tmp_path, smooth_photo(90, 120), **arguments)

    def corners(train):
        return [float(data.load(item, seed, train).low[0, :4, :4].mean() * 255) for seed in range(8)]

    assert corners(False) == pytest.approx([110.8, 132.7, 120.3, 122.1, 110.6, 113.6, 113.8, 109.7], abs=0.5)
    data.listing_rules = 2
    assert corners(True) == pytest.approx([144.8, 115.0, 136.2, 112.8, 123.4, 135.7, 118.6, 107.6], abs=0.5)


def test_noise_is_neither_clipped_nor_rounded(tmp_path):
    data, item = data_of(
        tmp_path, np.zeros((64, 64, 3), np.uint8), scale=1, degradation="noise", noise_sigma=25
    )
    levels = data.load(item, 0, train=False).low * 255
    assert stats.kstest(levels.flatten() / 25, "norm").pvalue > 0.01
    assert not torch.equal(levels, data.load(item, 1, train=False).low * 255)


@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg_is_what_pillow_saves_of_the_reduced_photo(channels, tmp_path):
    photo = smooth_photo(64, 96, channels)
    data, item = data_of(tmp_path, photo, channels=channels, degradation="jpeg", jpeg_quality=20)
    Image.fromarray(reduce_pixels(photo, 2).squeeze()).save(file := io.BytesIO(), "JPEG", quality=20)
    wanted = to_tensor(np.asarray(Image.open(file)))
    torch.testing.assert_close(data.load(item, 0, train=False).low, wanted, rtol=0, atol=1.01 / 255)


def test_kernels_keep_brightness_and_place():
    random = np.random.default_rng(0)
    kernels = [drawing.draw_kernel(PassRanges(), random) for _ in range(600)]
    for kernel in kernels:
        assert len(kernel) % 2 and len(kernel) <= 21
        assert kernel.sum() == pytest.approx(1, abs=1e-5)
        np.testing.assert_allclose(kernel, kernel[::-1, ::-1], atol=1e-7)
    assert np.mean([kernel.min() < 0 for kernel in kernels]) == pytest.approx(0.1, abs=0.04)
    is_round = [np.allclose(kernel, np.rot90(kernel), atol=1e-7) for kernel in kernels]
    assert np.mean(is_round) == pytest.approx(0.1 + 0.9 * 0.69, abs=0.06)


def test_a_sinc_passes_only_what_is_below_its_cutoff():
    response = np.abs(np.fft.fft2(drawing.sinc_kernel(21, math.pi / 2), (64, 64)))[0]
    assert response[:13].min() > 0.85
    assert response[20:33].max() < 0.1


@pytest.mark.parametrize("keyed", [False, True])
def test_noise_on_a_flat_crop_has_the_strength_that_was_drawn(keyed):
    ranges = PassRanges(noise_range=(5, 5), poisson_scale_range=(2, 2))
    flat = np.full((96, 96, 3), 64 / 255, np.float32)
    drawn = [drawing.draw_noise(ranges, flat.shape, np.random.default_rng(seed), keyed) for seed in range(30)]
    noises = [single.noise_for(flat, each) for each in drawn]
    shot = 2 * math.sqrt(64 / 255 / 256)
    assert {round(float(each.std()), 2) for each in noises} == {round(5 / 255, 2), round(shot, 2)}
    assert {each.shape[2] for each in noises} == {1, 3}
    assert max(abs(each.mean()) for each in noises) < 0.003


def test_sharpening_follows_the_formula_and_leaves_the_truth_alone(tmp_path):
    photo = smooth_photo(80, 90)
    data, item = data_of(tmp_path, photo, sharpen=True)
    sample = data.load(item, 0, train=False)

    def blurred(values):
        return ndimage.gaussian_filter(values, (8, 8, 0), mode="mirror", radius=(25, 25, 0))

    image = photo / 255
    detail = image - blurred(image)
    share = blurred((np.abs(detail) > 10 / 255).astype(float))
    wanted = share * np.clip(image + detail / 2, 0, 1) + (1 - share) * image
    assert np.abs(wanted - image).max() > 0.02
    np.testing.assert_allclose(sample.sharpened.permute(1, 2, 0), wanted, atol=5e-4)
    assert torch.equal(sample.high, to_tensor(photo))


def test_a_layouts_own_inputs_give_way_unless_they_are_asked_for(tmp_path, caplog):
    photo = smooth_photo(16, 16)
    for name, pixels in (("HR/a.png", photo), ("LR/a.png", reduce_pixels(photo, 2))):
        (tmp_path / name).parent.mkdir()
        write_pixels(tmp_path / name, pixels)

    def files(**arguments):
        return len(SuperResolutionData(degradation="real", **arguments).find()["train"][0].files)

    assert files(root=tmp_path, format="paired") == files(root=tmp_path / "HR", lr_root=tmp_path / "LR") == 2
    assert "are not read" not in caplog.text
    assert files(root=tmp_path) == 1
    assert "are not read" in caplog.text


def test_scale_1_needs_some_damage(tmp_path):
    with pytest.raises(UserError, match="set data.degradation"):
        data_of(tmp_path, smooth_photo(8, 8), scale=1)


def test_shuffled_colours_stay_paired_and_spare_validation(tmp_path):
    photo = np.full((16, 16, 3), (0, 100, 200), np.uint8)
    data, item = data_of(tmp_path, photo, patch_size=4, shuffle_colours=True)
    samples = [data.load(item, seed, train=True) for seed in range(40)]
    assert all(torch.equal(each.low[:, 0, 0], each.high[:, 0, 0]) for each in samples)
    assert len({tuple(each.high[:, 0, 0].tolist()) for each in samples}) == 6
    assert all(torch.equal(data.load(item, seed, train=False).high, to_tensor(photo)) for seed in range(9))
