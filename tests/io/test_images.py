import importlib.util
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import skimage
import tifffile
import torch
from PIL import Image, ImageOps

from taskzoo.errors import DataError, UserError
from taskzoo.io import image_encoders, images
from tests import image_forms as forms
from tests.image_forms import BAD, BAD_HEADER, GOOD, photo


def assert_shows(picture, form):
    assert picture.pixels.dtype == form.pixels.dtype
    np.testing.assert_array_equal(picture.pixels, form.pixels)
    assert (picture.alpha is None) == (form.alpha is None)
    if form.alpha is not None:
        assert picture.alpha.dtype == form.alpha.dtype
        np.testing.assert_array_equal(picture.alpha, form.alpha)


def assert_header_agrees(path, picture):
    found = (*picture.pixels.shape, picture.pixels.dtype, picture.alpha is not None, picture.orientation)
    assert images.probe_image(path) == found


@pytest.mark.parametrize("name", GOOD)
def test_every_form_shows_its_picture_quietly(name, tmp_path, capfd):
    form = GOOD[name](photo(23, 41))
    for each in (form, form.twin()):
        path = each.save(tmp_path)
        capfd.readouterr()
        picture = images.read_image(path)
        assert_shows(picture, form)
        assert_header_agrees(path, picture)
        assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("size", [(1, 1), (1, 3), (3, 1), (4, 3)])
@pytest.mark.parametrize(
    "name", ["png-rgb-16", "jpeg", "tiff-planar", "tiff-grey-8", "png-exif-7", "bmp-rgb"]
)
def test_smallest_sizes(name, size, tmp_path):
    form = GOOD[name](photo(*size))
    picture = images.read_image(form.save(tmp_path))
    assert_shows(picture, form)
    assert torch.from_numpy(picture.pixels).shape[:2] == size


@pytest.mark.parametrize("name", BAD)
def test_bad_files_are_named_with_their_cause(name, tmp_path, capfd):
    make, message = BAD[name]
    path = tmp_path / "scan 7.png"
    path.write_bytes(make(photo()))
    capfd.readouterr()
    for read in [images.read_image] + [images.probe_image] * (name in BAD_HEADER):
        with pytest.raises(DataError, match=rf"scan 7\.png: .*{message}"):
            read(path)
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif(bool(importlib.util.find_spec("imagecodecs")), reason="the package is installed")
def test_a_rare_compression_names_the_package_that_reads_it(tmp_path):
    (tmp_path / "a.tif").write_bytes(forms.tiff(photo(), compression="lzma"))
    with pytest.raises(DataError, match="pip install imagecodecs"):
        images.read_image(tmp_path / "a.tif")


def test_missing_files_and_broken_links_are_named(tmp_path):
    (tmp_path / "link.png").symlink_to("gone.png")
    (tmp_path / "folder.png").mkdir()
    for name, cause in (
        ("none", "does not exist"),
        ("link", "link to a file that is gone"),
        ("folder", "cannot"),
    ):
        with pytest.raises(DataError, match=f"{name}.png: .*{cause}"):
            images.probe_image(tmp_path / f"{name}.png")


def test_real_files_match_pillow():
    folder = Path(skimage.__file__).parent / "data"
    paths = [*folder.glob("*.png"), *folder.glob("*.jpg")]
    assert len(paths) > 5
    for path in paths:
        picture = images.read_image(path)
        assert_header_agrees(path, picture)
        pixels = images.read_pixels(path)
        pixels = forms.eight(pixels) if pixels.dtype == np.uint16 else pixels
        np.testing.assert_array_equal(pixels, Image.open(path).convert("RGB"), err_msg=path.name)


@pytest.mark.parametrize("name", GOOD)
def test_a_cut_off_file_is_refused_or_whole(name, tmp_path, capfd):
    form, rng = GOOD[name](photo()), np.random.default_rng(1)
    size = len(form.data)
    for length in [*rng.integers(0, size, 12), *rng.integers(0, 200, 6), size - 1, size - 2, size - 3]:
        path = form._replace(data=form.data[:length]).save(tmp_path)
        capfd.readouterr()
        try:
            picture = images.read_image(path)
        except DataError:
            pass
        else:
            assert_shows(picture, form)
        assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", GOOD)
def test_an_altered_file_is_refused_or_agrees_with_its_header(name, tmp_path, capfd, monkeypatch):
    """Only PNG has checksums throughout, so elsewhere an altered byte may just be another picture."""
    monkeypatch.setenv("_TASKZOO_MAX_PIXELS", "1000000")
    form, rng = GOOD[name](photo()), np.random.default_rng(2)
    for attempt in range(45):
        data = np.frombuffer(form.data, np.uint8).copy()
        part = (data, data[:200], data[-200:])[attempt % 3]  # directories sit at either end
        part[rng.integers(0, len(part), rng.integers(1, 4))] = rng.choice([0, 1, 255, rng.integers(256)])
        path = form._replace(data=data.tobytes()).save(tmp_path)
        capfd.readouterr()
        try:
            picture = images.read_image(path)
        except DataError:
            pass
        else:
            assert_header_agrees(path, picture)
            if name.startswith("png"):
                assert_shows(picture, form)
        assert capfd.readouterr() == ("", "")


def test_threads_each_get_their_own_verdict(tmp_path):
    good, bad = GOOD["jpeg"](photo()).save(tmp_path), tmp_path / "bad.jpg"
    bad.write_bytes(BAD["jpeg-cut-and-closed"][0](photo()))

    def is_readable(path):
        try:
            return images.read_image(path) is not None
        except DataError:
            return False

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(is_readable, [good, bad] * 50)) == [True, False] * 50


@pytest.mark.parametrize("orientation", range(1, 9))
def test_points_stay_on_their_pixels(orientation, tmp_path):
    stored = forms.eight(photo(5, 9))
    path = tmp_path / "turned.png"
    Image.fromarray(stored).save(path, exif=forms.exif(orientation))
    points = np.stack(np.meshgrid(np.arange(9), np.arange(5)), -1)
    moved = images.orient_points(points, orientation, 5, 9).astype(int)
    upright = images.read_image(path).pixels
    np.testing.assert_array_equal(upright, ImageOps.exif_transpose(Image.open(path)))
    np.testing.assert_array_equal(upright[moved[..., 1], moved[..., 0]], stored)


def test_depths_share_one_scale(tmp_path):
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16, 1)
    expected = torch.arange(256).reshape(1, 16, 16).expand(3, -1, -1) / 255
    for data in (forms.png(ramp), forms.png(ramp * np.uint16(257)), forms.tiff(ramp / np.float32(255))):
        (tmp_path / "ramp").write_bytes(data)
        assert torch.equal(images.read_tensor(tmp_path / "ramp"), expected)


def test_alpha_is_dropped_and_grey_is_luma(tmp_path):
    form = GOOD["png-rgb-alpha-16"](photo())
    path = form.save(tmp_path)
    np.testing.assert_array_equal(images.read_pixels(path), form.pixels)
    np.testing.assert_allclose(
        images.read_pixels(path, 1)[..., 0], form.pixels @ [0.299, 0.587, 0.114], atol=3
    )
    with pytest.raises(UserError, match="not 4"):
        images.read_pixels(path, 4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("depth", [forms.eight, forms.floats, np.copy])
def test_to_tensor_copies_any_view(depth, monkeypatch):
    monkeypatch.setattr(images, "_BLOCK_VALUES", 150)
    pixels = depth(photo())
    pixels.flags.writeable = False
    view = pixels[::-1, 3:20:2]
    tensor = images.to_tensor(view)
    assert tensor.is_contiguous() and not np.shares_memory(tensor.numpy(), pixels)
    np.testing.assert_array_equal(images.from_tensor(tensor, pixels.dtype), view)


def test_from_tensor_clamps_and_rounds_without_touching_its_input():
    image = torch.tensor([[[-1, 0.4 / 255, 0.6 / 255, 254.6 / 255, 7]]])
    before = image.clone()
    assert images.from_tensor(image).ravel().tolist() == [0, 0, 1, 255, 255]
    assert torch.equal(image, before)


@pytest.mark.parametrize("has_alpha", [False, True])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("suffix", "depth"),
    [
        (".png", forms.eight),
        (".PNG", np.copy),
        (".tif", forms.eight),
        (".tiff", np.copy),
        (".tif", forms.floats),
    ],
)
def test_what_is_written_comes_back(suffix, depth, channels, has_alpha, tmp_path, monkeypatch):
    monkeypatch.setattr(image_encoders, "_BLOCK_BYTES", 25)
    pixels = depth(photo(3, 4))[..., :channels]
    alpha = pixels[::-1, :, 0] if has_alpha else None
    path = tmp_path / "новая папка" / f"a{suffix}"
    images.write_image(
        path, images.to_tensor(pixels), pixels.dtype, images.to_tensor(alpha) if has_alpha else None
    )
    assert_shows(images.read_image(path), forms.Form(suffix, b"", pixels, alpha))
    assert list(path.parent.iterdir()) == [path]
    if "tif" in suffix or depth is forms.eight:
        theirs = tifffile.imread(path) if "tif" in suffix else np.array(Image.open(path))
        np.testing.assert_array_equal(np.atleast_3d(theirs), forms.with_alpha(pixels, alpha))


@pytest.mark.parametrize("suffix", [".bmp", ".webp", ".ppm", ".jpg"])
def test_other_formats_are_written_by_suffix(suffix, tmp_path):
    pixels = forms.eight(photo())
    images.write_pixels(tmp_path / f"a{suffix}", pixels)
    with Image.open(tmp_path / f"a{suffix}") as image:
        assert image.format == Image.registered_extensions()[suffix]
        assert np.abs(np.array(image, int) - pixels).mean() <= 8 * (suffix == ".jpg")


@pytest.mark.parametrize("channels", [1, 3])
def test_a_16_bit_ppm_comes_back(channels, tmp_path):
    images.write_pixels(tmp_path / "a.ppm", photo()[..., :channels])
    np.testing.assert_array_equal(images.read_image(tmp_path / "a.ppm").pixels, photo()[..., :channels])


def test_a_format_that_would_lose_data_is_refused(tmp_path):
    rgb = photo()
    cases = [("a.jpg", rgb, None), ("a.png", forms.floats(rgb), None), ("a.xyz", forms.eight(rgb), None)]
    for name, pixels, alpha in [*cases, ("a.bmp", forms.eight(rgb), forms.eight(rgb)[..., 0])]:
        with pytest.raises(UserError, match="cannot be written"):
            images.write_pixels(tmp_path / name, pixels, alpha)
    assert not list(tmp_path.iterdir())


def test_facts(tmp_path):
    def facts(name, rgb=None):
        return dict(images.image_facts(GOOD[name](photo() if rgb is None else rgb).save(tmp_path)))

    assert facts("jpeg-cmyk") == {"size": "40 x 24", "format": "JPEG", "depth": "8 bits", "colour": "CMYK"}
    assert facts("png-1-bit")["depth"] == "1 bit"
    assert facts("png-exif-6").items() >= {"alpha": "partly transparent", "EXIF orientation": "6"}.items()
    assert facts("png-grey-16")["depth"] == "16 bits"
    assert "4095" in facts("png-grey-16", photo() >> 4)["depth"]
