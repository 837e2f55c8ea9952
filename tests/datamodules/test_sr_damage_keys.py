"""The keys of `data.damage`, `mild`, video codecs and a user's own degradation."""

import math
import re
import sys
from functools import partial

import cv2
import numpy as np
import pytest
import torch
import yaml

from taskzoo.core.bicubic import reduce_pixels
from taskzoo.core.data.samples import collate
from taskzoo.datamodules.demo import photos
from taskzoo.datamodules.pairs import video_codecs
from taskzoo.datamodules.pairs.degradations import Degradation, as_floats
from taskzoo.datamodules.pairs.ranges import FOR_ANY_DEGRADATION, KEYS
from taskzoo.datamodules.pairs.real_world import single
from taskzoo.datamodules.sr.packed import pairs_at_once, pairs_one_by_one
from taskzoo.engine.config import tree
from taskzoo.errors import UserError
from taskzoo.io.images import read_pixels
from tests.configs import decided
from tests.datamodules.test_sr_batched_damage import assert_differ_by_rounding, data_in, packed_batch

#: For each key, less a 2 or 3 at its end, a value that neither `real` nor `mild` has.
OTHER = {
    "blur_prob": 0.3,
    "kernel_range": [23, 31],
    "sinc_prob": 0.7,
    "kernel_prob": [0, 0, 1, 1, 1, 1],
    "blur_sigma": [4, 6],
    "betag_range": [0.2, 9],
    "betap_range": [0.5, 6],
    "resize_prob": [1, 0.5, 0],
    "resize_range": [0.25, 2.5],
    "resize_mode_list": ["lanczos", "nearest-exact", "area"],
    "gaussian_noise_prob": 0.9,
    "noise_range": [30, 40],
    "poisson_scale_range": [3, 4],
    "gray_noise_prob": 0.9,
    "jpeg_prob": 0.3,
    "jpeg_range": [10, 20],
    "antialias": True,
    "final_sinc_prob": 0.3,
    "final_kernel_range": [3, 5],
    "clean_prob": 0.4,
    "video_prob": 0.9,
    "video_codecs": ["mpeg2"],
    "video_qp_range": [40, 44],
}


def other(key):
    return OTHER[key.rstrip("23")]


@pytest.fixture(scope="module")
def photo():
    return read_pixels(photos.photo_files(photos.TRAIN)[0], 3)[100:196, 180:276]


def training_input(degradation, photo, seed):
    random = np.random.default_rng(seed)
    if degradation.is_batched:
        return single.damaged(as_floats(photo), degradation.draw(photo.shape, random))
    return degradation.apply(photo, random, train=True)


def changes_samples(key, kind, damage, photo):
    both = [Degradation(kind, 2, damage=each) for each in (damage, damage | {key: other(key)})]
    inputs = ([training_input(each, photo[:24, :24], seed) for each in both] for seed in range(12))
    return not all(np.array_equal(*pair) for pair in inputs)


def test_the_config_lists_every_key():
    listed = yaml.safe_load((tree.ROOT / "data" / "sr.yaml").read_text())["damage"]
    assert listed == yaml.safe_load((tree.ROOT / "data" / "diffusion.yaml").read_text())["damage"]
    assert listed == dict.fromkeys(KEYS)


def test_every_key_changes_the_samples(photo):
    pytest.importorskip("av")
    damage = {"video_prob": 0.2, "video_codecs": ["mpeg4"]} | dict.fromkeys(
        ("kernel_prob", "kernel_prob2"), (1,) * 6
    )
    assert Degradation("real", 2, damage=damage).idle_arguments().keys() == {"noise_sigma", "jpeg_quality"}
    assert [key for key in KEYS if not changes_samples(key, "real", damage, photo)] == []


@pytest.mark.parametrize(
    ("kind", "damage", "key", "named"),
    [
        ("bicubic", {}, "jpeg_range", "data.degradation=real or mild"),
        ("noise", {}, "noise_range", "data.degradation=real or mild"),
        ("bicubic", {}, "clean_prob", "every sample clean"),
        ("mild", {}, "blur_sigma2", "data.damage.blur_prob2 is 0"),
        ("mild", {}, "noise_range", "data.damage.gaussian_noise_prob is 0"),
        ("mild", {}, "gray_noise_prob", "data.damage.noise_range is [0, 0]"),
        ("mild", {}, "gaussian_noise_prob2", "data.damage.noise_range2 is [0, 0]"),
        ("mild", {}, "final_kernel_range", "data.damage.final_sinc_prob is 0"),
        ("real", {}, "video_codecs", "data.damage.video_prob is 0"),
        ("real", {"jpeg_prob2": 0}, "jpeg_range2", "data.damage.jpeg_prob2 is 0"),
        ("real", {"sinc_prob": 1}, "blur_sigma", "data.damage.sinc_prob is 1"),
        ("real", {"kernel_prob": [1, 1, 1, 1, 0, 0]}, "betap_range", "data.damage.kernel_prob is"),
        ("real", {"resize_prob": [0, 0, 1]}, "resize_range", "data.damage.resize_prob is"),
        ("real", {"gaussian_noise_prob": 1}, "poisson_scale_range", "data.damage.gaussian_noise_prob is 1"),
    ],
)
def test_a_key_that_changes_nothing_is_idle(kind, damage, key, named, photo):
    assert named in Degradation(kind, 2, damage=damage | {key: other(key)}).idle_arguments()[f"damage.{key}"]
    assert not changes_samples(key, kind, damage, photo)


def test_a_command_takes_the_keys_and_refuses_idle_ones(tmp_path):
    keys = ["task=sr", "preset=tiny", "data.degradation=mild", "data.damage.jpeg_range=[50,60]"]
    assert decided(tmp_path, *keys)[2].data.degradation.ranges.first.jpeg_range == (50, 60)
    with pytest.raises(
        UserError, match=r"data\.damage\.blur_sigma.* has no effect\. data\.damage\.blur_prob"
    ):
        decided(tmp_path, *keys, "data.damage.blur_sigma=[1,2]")


def test_a_wrong_value_is_refused_by_its_key():
    cases = [("jpeg_rang", [1, 2]), ("jpeg_range", [90, 30]), ("jpeg_range", [30.5, 40]), ("clean_prob", 1)]
    cases += [("resize_range2", [0.3, 0.6]), ("resize_prob", [0, 0, 0]), ("final_kernel_range", [4, 9])]
    cases += [("blur_sigma", [0, 1]), ("noise_range", [1, 2, 3]), ("video_codecs", ["h265"])]
    for key in (key for key in KEYS if not key.endswith("2")):
        value = other(key)
        edges = (-1, math.nan, 10**9, "many")
        cases += [(key, [*value[:-1], edge] if isinstance(value, list) else edge) for edge in edges]
        cases += [(key, []), (key, value[0] if isinstance(value, list) else [value])]
    for key, value in cases:
        with pytest.raises(UserError, match=rf"^data\.damage\.{key}\b"):
            Degradation("real", 2, damage={key: value})
    with pytest.raises(UserError, match="Did you mean mild"):
        Degradation("mil", 2)


def test_mild_only_resizes_and_compresses_lightly():
    degradation, random = Degradation("mild", 4), np.random.default_rng(0)
    damages = [degradation.draw((400, 400, 3), random) for _ in range(300)]
    steps = [step for damage in damages for step in (*damage.passes, damage.finish)]
    assert all(step.kernel is None for step in steps)
    assert all(each.noise.strength == 0 for damage in damages for each in damage.passes)
    assert {step.quality for step in steps} == {None, *range(75, 96)}
    assert len({step.resize.method for step in steps}) == 4
    sides = np.array([[each.resize.size[0] for each in damage.passes] for damage in damages]) / (400, 100)
    np.testing.assert_allclose([sides.min(0), sides.max(0)], [(0.4, 0.6), (1.5, 1.2)], atol=0.04)


@pytest.mark.parametrize("seed", range(6))
def test_a_batch_follows_the_keys_as_single_images_do(seed, photo, tmp_path):
    random = np.random.default_rng(seed)
    keys = [key for key in KEYS if not key.startswith("video") and seed and random.random() < 0.5]
    damage = {key: other(key) for key in keys} | ({"jpeg_prob": 0, "jpeg_prob2": 0} if seed == 3 else {})
    arguments = {"scale": 1 + seed % 4, "patch_size": 15, "channels": 1 if seed == 2 else 3, "damage": damage}
    data = data_in(tmp_path, [photo, photo[:70, :61]], degradation=("mild", "real")[seed % 2], **arguments)
    stack = packed_batch(*data, range(10))
    assert_differ_by_rounding(*(make(stack.canvas, stack.plan) for make in (pairs_at_once, pairs_one_by_one)))


@pytest.mark.parametrize("kind", ["real", pytest.param("noise", marks=pytest.mark.slow)])
def test_a_share_of_training_samples_stays_clean(kind, photo, tmp_path):
    data, (item,) = data_in(tmp_path, [photo], degradation=kind, patch_size=12, damage={"clean_prob": 0.3})

    def is_clean(seed, train):
        low, high = (side.permute(1, 2, 0).numpy() for side in data.load(item, seed, train)[2:])
        return np.abs(low - reduce_pixels(high, 2).clip(0, 1))[2:-2, 2:-2].max() < 1.1 / 255

    assert np.mean([is_clean(seed, True) for seed in range(60)]) == pytest.approx(0.3, abs=0.15)
    assert not any(is_clean(seed, False) for seed in range(12))


@pytest.mark.parametrize("codec", video_codecs.CODERS)
def test_a_codec_damages_by_its_quantiser_and_keeps_the_brightness(codec, photo, capfd):
    pytest.importorskip("av")
    for image in (photo[:71, :90], photo[:50, :33, :1]):
        errors = [video_codecs.compressed(image, codec, qp) - image.astype(float) for qp in (10, 26, 42)]
        fine, middle, coarse = (error.std() for error in errors)
        assert 0 < 1.3 * fine < middle < coarse / 1.3 < 15
        assert abs(errors[0].mean()) < 0.5
    assert video_codecs.compressed(photo[:1, :3], codec, 51).shape == (1, 3, 3)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("kind", ["bicubic", "mild"])
def test_video_damage_follows_from_the_seed(kind, photo, tmp_path):
    pytest.importorskip("av")
    data, (item,) = data_in(tmp_path, [photo], degradation=kind, patch_size=20, damage={"video_prob": 1})
    first, again = (collate([data.load(item, seed, True) for seed in range(8)]) for _ in range(2))
    assert torch.equal(first.low, again.low)
    plain = Degradation(kind, 2)
    for seed in range(3):
        low = data.load(item, seed, False).low.permute(1, 2, 0).numpy()
        assert 1 < np.abs(low - as_floats(plain.apply(photo, np.random.default_rng(seed)))).mean() * 255 < 12


def test_video_damage_names_its_extra_before_any_sample(photo, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UserError, match=r"data\.damage\.video_prob needs the 'video' extra"):
        data_in(tmp_path, [photo], damage={"video_prob": 0.01})


def dimmed(image, scale, random, most=1.0):
    image *= random.uniform(0.5, most)  # in place, which must not reach the truth
    return cv2.resize(image, None, fx=1 / scale, fy=1 / scale, interpolation=cv2.INTER_AREA)


@pytest.mark.parametrize("channels", [1, 3])
def test_an_own_degradation_gets_floats_and_the_samples_generator(channels, photo, tmp_path):
    own = partial(dimmed, most=0.8)
    data, (item,) = data_in(tmp_path, [photo], degradation=own, patch_size=8, channels=channels)
    assert str(data.degradation) == f"{__name__}.dimmed"
    factors = set()
    for train in (True, False):
        for seed in range(4):
            sample = data.load(item, seed, train)
            factor = sample.low.sum() * 4 / sample.high.sum()
            torch.testing.assert_close(sample.low, factor * torch.nn.functional.avg_pool2d(sample.high, 2))
            assert torch.equal(sample.low, data.load(item, seed, train).low)
            factors.add(float(factor))
    assert len(factors) == 8 and min(factors) > 0.5 and max(factors) < 0.8


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda image: image, "needs (48, 48, 3)"),
        (torch.from_numpy, "not a Tensor"),
        (lambda image: image[::2, ::2] * 255, "floats in about 0..1"),
        (lambda image: image[::2, ::2] * np.nan, "up to nan"),
        (lambda image: image[::2, ::2].astype(int), "gave int64"),
    ],
)
def test_a_wrong_answer_of_an_own_degradation_is_named(spoil, message, photo):
    with pytest.raises(UserError, match=rf"^data\.degradation: .*{re.escape(message)}"):
        Degradation(lambda image, scale, random: spoil(image), 2).apply(photo, np.random.default_rng(0))


def test_the_keys_for_any_degradation_are_not_idle_under_an_own_one():
    idle = Degradation(dimmed, 2, damage={"video_prob": 0.5}).idle_arguments()
    assert {key for key in KEYS if f"damage.{key}" not in idle} == set(FOR_ANY_DEGRADATION)


def test_the_report_does_not_describe_a_preset_whose_ranges_were_changed():
    assert str(Degradation("mild", 2, damage={"clean_prob": 0.1})) == "mild resizing and JPEG compression"
    assert (
        str(Degradation("mild", 2, damage={"blur_prob2": 1})) == "mild damage with the ranges of data.damage"
    )
    assert str(Degradation("noise", 2)) == "bicubic reduction and Gaussian noise"
