import hashlib
import pickle
import shutil
import struct
import tarfile

import cv2
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torchvision import datasets

from taskzoo.datamodules import resizing
from taskzoo.datamodules.demo.digits import load_digits
from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.datamodules.image_folder import find_images
from taskzoo.errors import UserError

RANDOM = np.random.default_rng(0)
COLOUR = RANDOM.integers(0, 256, (13, 19, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]


def lay_out(root, *names, pixels=COLOUR):
    """The first image is `pixels`. The others are shifted, since equal images would share a split."""
    for shift, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.roll(pixels, shift, 1)).save(root / name)
    return root


def scored(root, **args):
    """Every sample under `root`, unaugmented, by name."""
    data = DiffusionData(root=root, split="all", **{"image_size": 8} | args)
    data.prepare_scoring()
    return {item.name: data.load(item, 0, train=False) for item in data.items["val"]}


def test_the_digits_are_whole():
    images, labels = load_digits()
    assert (images.shape, images.dtype, images.min(), images.max()) == ((1797, 8, 8), np.float32, 0, 1)
    assert np.bincount(labels).tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a.png", "deep/er/b.png"], {"train": 2}),
        (["Train/a.png", "Train/x/b.png", "valid/c.png", "test/d.png"], {"train": 2, "val": 1, "test": 1}),
        (["a.png", "cats/b.png", "validation/c.png"], {"train": 2, "val": 1}),
        (["tractor/a.png", "train/b.png"], {"train": 2}),
        (["train/a.png", "val/b.png", "unlabelled/c.png"], {"train": 1, "val": 1}),
        (["test.png", "val.png"], {"train": 2}),
    ],
)
def test_split_folders(tmp_path, caplog, names, expected):
    assert {split: len(items) for split, items in find_images(lay_out(tmp_path, *names)).items()} == expected
    assert ("leaving out" in caplog.text) == (sum(expected.values()) < len(names))


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(COLOUR)).save(path, exif=exif)


@pytest.mark.parametrize(
    ("name", "write", "twin"),
    [
        ("16.png", lambda path: cv2.imwrite(path, COLOUR[..., ::-1].astype(np.uint16) * 257), COLOUR),
        ("grey16.PNG", lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path), GREY),
        ("float.tif", lambda path: tifffile.imwrite(path, (GREY / 255).astype(np.float32)), GREY),
        ("grey.bmp", lambda path: Image.fromarray(GREY).save(path), np.dstack([GREY] * 3)),
        ("opaque.png", lambda path: Image.fromarray(COLOUR).convert("RGBA").save(path), COLOUR),
        ("liar.jpg", lambda path: Image.fromarray(COLOUR).save(path, "PNG"), COLOUR),
        ("a [b], c=é.webp", lambda path: Image.fromarray(COLOUR).save(path, lossless=True), COLOUR),
        ("rotated.png", rotated, COLOUR),
    ],
)
def test_a_file_reads_like_its_clean_twin(tmp_path, name, write, twin):
    write(lay_out(tmp_path, "twin.png", pixels=twin) / name)
    samples = scored(tmp_path)
    assert len(samples[name].image) == (3 if twin.ndim == 3 else 1)
    torch.testing.assert_close(samples[name].image, samples["twin.png"].image, atol=1e-5, rtol=0)


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (40, 1), (7, 9), (8, 12), (33, 101)])
def test_any_size_becomes_the_training_size(tmp_path, shape):
    lay_out(tmp_path, "a.png", pixels=np.full(shape, 51, np.uint8))
    torch.testing.assert_close(
        scored(tmp_path, image_size=[8, 12])["a.png"].image, torch.full((1, 8, 12), -0.6)
    )


def test_resizing_takes_the_centre_as_pillow_would(tmp_path):
    pixels = RANDOM.integers(64, 192, (40, 70, 3), dtype=np.uint8)
    expected = Image.fromarray(pixels[:, 15:55]).resize((8, 8), Image.Resampling.BICUBIC)
    image = scored(lay_out(tmp_path, "a.png", pixels=pixels))["a.png"].image
    np.testing.assert_allclose((image.permute(1, 2, 0) + 1) * 127.5, expected, atol=1.1)


def test_a_large_photo_is_decoded_once(tmp_path, monkeypatch):
    lay_out(tmp_path, "a.png", pixels=RANDOM.integers(0, 256, (400, 400, 3), dtype=np.uint8))
    first = scored(tmp_path)["a.png"].image
    monkeypatch.setattr(resizing, "read_clipped", lambda *_: pytest.fail("decoded again"))
    assert torch.equal(scored(tmp_path)["a.png"].image, first)


def test_draws_follow_the_seed_and_flips_are_for_training(tmp_path):
    data = DiffusionData(root=lay_out(tmp_path, "a.png", "b.png"), image_size=8)
    data.prepare_training()
    item = data.items["train"][0]
    plain = data.load(item, 0, train=False).image
    samples = [data.load(item, seed, train=True) for seed in range(200)]
    flipped = sum(torch.equal(sample.image, plain.flip(2)) for sample in samples)
    assert 70 < flipped < 130 and flipped + sum(torch.equal(each.image, plain) for each in samples) == 200
    assert np.histogram([sample.time for sample in samples], 4, (0, 1))[0].min() > 30
    assert torch.stack([sample.noise for sample in samples]).std().item() == pytest.approx(1, abs=0.02)
    assert torch.equal(data.load(item, 7, train=True).noise, samples[7].noise)
    assert all(torch.equal(data.load(item, seed, train=False).image, plain) for seed in range(10))


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (["c10/a.png", "c2/deep/b.png", "c2/c.png"], ["c2", "c10"]),
        (["train/cat/a.png", "train/dog/b.png", "val/dog/c.png"], ["cat", "dog"]),
        (["tractor/a.png", "train/b.png"], ["tractor", "train"]),
    ],
)
def test_classes_are_subfolders(tmp_path, names, classes):
    data = DiffusionData(root=lay_out(tmp_path, *names), conditional=True)
    data.prepare_training()
    assert data.describe() == {"channels": 3, "classes": classes, "num_classes": 2, "condition_channels": 0}
    for item in data.items["train"] + data.items["val"]:
        sample = data.load(item, 0, train=True)
        assert f"{classes[sample.label]}/" in item.name
        assert data.draw(sample).shape[0] == 3
        assert ("class", classes[sample.label]) in data.survey(item)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["a.png", "b.png"], "needs one subfolder for each class"),
        (["cat/a.png", "cat/b.png", "stray.png"], "stray.png lies outside the class subfolders"),
        (["train/cat/a.png", "val/cow/b.png"], r"has the class cow, not one of the model's \(cat\)"),
    ],
)
def test_missing_classes_are_named(tmp_path, names, words):
    with pytest.raises(UserError, match=words):
        DiffusionData(root=lay_out(tmp_path, *names), conditional=True).prepare_training()


def test_every_bad_file_is_named_before_training(tmp_path):
    lay_out(
        tmp_path, "a.png", "b.png", "halved.jpg", pixels=RANDOM.integers(0, 256, (64, 64), dtype=np.uint8)
    )
    (tmp_path / "halved.jpg").write_bytes((tmp_path / "halved.jpg").read_bytes()[:1000])
    (tmp_path / "empty.png").touch()
    with pytest.raises(UserError, match=r"(?s)empty.png.*halved.jpg"):
        DiffusionData(root=tmp_path).prepare_training()
    data = DiffusionData(root=tmp_path, on_error="skip")
    data.prepare_training()
    assert data.split_record()["counts"] == {"train": 1, "val": 1}


def test_mnist_from_its_idx_files(tmp_path):
    with pytest.raises(UserError, match="data.download=true"):
        DiffusionData(dataset="mnist", root=tmp_path).prepare_training()
    raw = tmp_path / "MNIST/raw"
    pixels = RANDOM.integers(0, 256, (3, 28, 28), dtype=np.uint8)
    raw.mkdir(parents=True)
    for prefix, count in (("train", 3), ("t10k", 2)):
        images = struct.pack(">4i", 2051, count, 28, 28) + pixels[:count].tobytes()
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(images)
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, count) + bytes([7, 2, 7][:count])
        )
    data = DiffusionData(dataset="mnist", root=tmp_path, image_size=28, conditional=True)
    data.prepare_training()
    assert data.describe() == {
        "channels": 1,
        "classes": ["2", "7"],
        "num_classes": 2,
        "condition_channels": 0,
    }
    assert data.split_record()["counts"] == {"train": 2, "val": 1, "test": 2}
    assert data.items["val"][0].source_array == "train"  # the official test set picks no checkpoint
    stored = DiffusionData(dataset="mnist", root=tmp_path)
    stored.listing_rules = 2
    stored.prepare_training()
    assert stored.split_record()["counts"] == {"train": 3, "val": 2}
    assert DiffusionData(dataset="mnist", root=tmp_path).prepare_scoring() == "the test split"
    sample = data.load(data.items["test"][1], 0, train=False)
    assert sample.label == 0
    np.testing.assert_allclose(sample.image[0], pixels[1] / 127.5 - 1, atol=1e-6)

    (raw / "train-images-idx3-ubyte").write_bytes(images[:100])
    with pytest.raises(UserError, match="or damaged"):
        DiffusionData(dataset="mnist", root=tmp_path).prepare_training()


def test_cifar10_is_downloaded_only_when_asked(tmp_path, monkeypatch):
    """torchvision is pointed at an archive of our own in CIFAR-10's layout, with its checksums."""
    pixels = RANDOM.integers(0, 256, (2, 3, 32, 32), dtype=np.uint8)
    folder = tmp_path / "cifar-10-batches-py"
    folder.mkdir()

    def write(name, contents):
        (folder / name).write_bytes(pickle.dumps(contents))
        return [name, hashlib.md5((folder / name).read_bytes()).hexdigest()]

    batch = {"data": pixels.reshape(2, -1), "labels": [1, 0]}
    archive = tmp_path / "source.tar.gz"
    replaced = {
        "train_list": [write("data_batch_1", batch), write("data_batch_2", batch)],
        "test_list": [write("test_batch", batch)],
        "meta": datasets.CIFAR10.meta | {"md5": write("batches.meta", {"label_names": ["cat", "dog"]})[1]},
        "url": archive.as_uri(),
        "tgz_md5": None,
    }
    for name, value in replaced.items():
        monkeypatch.setattr(datasets.CIFAR10, name, value)
    monkeypatch.setattr(datasets.utils, "_get_redirect_url", lambda url, **_: url)
    monkeypatch.setattr(datasets.utils, "_urlretrieve", lambda _, target: shutil.copy(archive, target))

    root = tmp_path / "data"
    with pytest.raises(UserError, match="could not be downloaded.*cifar-10-batches-py"):
        DiffusionData(dataset="cifar10", root=root, download=True).prepare_training()
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, folder.name)
    with pytest.raises(UserError, match="data.download=true"):
        DiffusionData(dataset="cifar10", root=root).prepare_training()
    DiffusionData(dataset="cifar10", root=root, download=True).prepare_training()

    for split, count in (("train", 4), ("auto", 2), ("test", 2), ("all", 6)):
        data = DiffusionData(dataset="cifar10", root=root, conditional=True, split=split)
        data.prepare_scoring()
        assert len(data.items["val"]) == count
    sample = data.load(data.items["val"][0], 0, train=False)
    assert data.describe()["classes"][sample.label] == "dog"
    np.testing.assert_allclose(sample.image, pixels[0] / 127.5 - 1, atol=1e-6)

    grey = DiffusionData(dataset="cifar10", root=root, channels=1)
    grey.prepare_scoring()
    expected = np.array(Image.fromarray(pixels[0].transpose(1, 2, 0)).convert("L"))[None]
    np.testing.assert_allclose(
        (grey.load(grey.items["val"][0], 0, False).image + 1) * 127.5, expected, atol=0.6
    )
