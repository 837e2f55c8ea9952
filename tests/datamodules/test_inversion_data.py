import numpy as np
import pytest
import torch
from PIL import Image

from taskzoo.core.items import Item
from taskzoo.datamodules.inversion import InversionData
from taskzoo.errors import UserError
from tests.inversion_files import write_photos

PIXELS = np.random.default_rng(0).integers(0, 256, (45, 70, 3), dtype=np.uint8)
GREY = np.repeat(PIXELS[:, :, :1], 3, 2)


def load(file, seed=0, train=False, **args):
    return InversionData(image_size=32, **args).load(Item("a", "a", (file,)), seed, train).image


@pytest.mark.parametrize("car_crop", [False, True])
@pytest.mark.parametrize("size", [(1, 1), (1, 70), (7, 5), (32, 32), (45, 70)])
def test_any_size_is_resized_as_pillow_does(tmp_path, size, car_crop):
    picture = Image.fromarray(PIXELS[: size[0], : size[1]])
    picture.save(tmp_path / "a.png")
    wanted = np.array(picture.resize((32, 24 if car_crop else 32), Image.Resampling.BILINEAR)) / 127.5 - 1
    found = load(tmp_path / "a.png", car_crop=car_crop).permute(1, 2, 0).numpy()
    np.testing.assert_allclose(found, wanted, atol=1.01 / 127.5)


@pytest.mark.parametrize(
    ("name", "pixels", "twin"),
    [
        ("grey.png", GREY[:, :, 0], GREY),
        ("deep.png", GREY[:, :, 0].astype(np.uint16) * 257, GREY),
        ("float.tiff", GREY[:, :, 0].astype(np.float32) / 255, GREY),
        ("alpha.PNG", np.dstack([PIXELS, np.full((45, 70), 255, np.uint8)]), PIXELS),
    ],
)
def test_odd_files_equal_their_clean_twin(tmp_path, name, pixels, twin):
    Image.fromarray(pixels).save(tmp_path / name)
    Image.fromarray(twin).save(tmp_path / "twin.png")
    torch.testing.assert_close(load(tmp_path / name), load(tmp_path / "twin.png"))


def test_half_of_the_training_draws_are_flipped(tmp_path):
    file = write_photos(tmp_path, 1) / "0.png"
    plain = load(file)
    draws = [load(file, seed, train=True) for seed in range(32)]
    assert [sum(torch.equal(draw, each) for draw in draws) for each in (plain, plain.flip(2))] == [16, 16]
    assert torch.equal(load(file, 1, train=True, flip=False), plain) and torch.equal(load(file, 1), plain)


def test_bad_files_are_all_named_at_the_start(tmp_path):
    write_photos(tmp_path, 4)
    (tmp_path / "empty.png").touch()
    (tmp_path / "cut.png").write_bytes((tmp_path / "0.png").read_bytes()[:300])
    with pytest.raises(UserError, match=r"(?s)cut\.png.*empty\.png"):
        InversionData(root=tmp_path).prepare_training()


def test_the_generator_stands_in_only_when_there_is_no_data(tmp_path, caplog):
    write_photos(tmp_path, 4)

    def files_per_item(**args):
        data = InversionData(generator_file="g.pt", generated_samples=20, **args)
        data.prepare_training()
        return {split: [len(item.files) for item in items] for split, items in data.items.items()}

    assert files_per_item(root=tmp_path) == {
        "train": [1] * 3,
        "val": [1],
    } and "generator" not in caplog.text.replace(str(tmp_path), "")
    assert files_per_item() == {"train": [0] * 20, "val": [0] * 2} and "from the generator" in caplog.text
    assert files_per_item(val_root=tmp_path) == {"train": [0] * 20, "val": [1] * 4}
    with pytest.raises(UserError, match="No data was given"):
        InversionData(generator_file="g.pt").prepare_scoring({"root": "/photos"})
    with pytest.raises(UserError, match="No data was given"):
        InversionData(generator_file="g.pt", generated_samples=0).prepare_training()
