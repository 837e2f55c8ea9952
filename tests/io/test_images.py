import io
import logging
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pytest
import skimage
import tifffile
import torch
from PIL import Image, ImageFile, ImageOps

from taskzoo.core.tiling import run_tiled
from taskzoo.errors import DataError, UserError
from taskzoo.io import images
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


def verdict(data):
    try:
        picture = images.read_image(data)
    except DataError as error:
        return str(error)
    return forms.with_alpha(picture.pixels, picture.alpha).tobytes()


@pytest.mark.parametrize("name", GOOD)
def test_every_form_shows_its_picture_quietly(name, tmp_path, capfd, caplog):
    form = GOOD[name](photo(23, 41))
    for each in (form, form.twin()):
        path = each.save(tmp_path)
        capfd.readouterr()
        picture = images.read_image(path)
        assert_shows(picture, form)
        assert_header_agrees(path, picture)
        assert capfd.readouterr() == ("", "")
    assert not caplog.records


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


@pytest.mark.parametrize("name", GOOD)
def test_bytes_read_as_their_file_does(name, tmp_path):
    form = GOOD[name](photo())
    path = form.save(tmp_path)
    assert_shows(images.read_image(form.data), form)
    assert images.probe_image(form.data) == images.probe_image(path)
    assert torch.equal(images.read_tensor(form.data, 1), images.read_tensor(path, 1))


@pytest.mark.parametrize("name", BAD)
def test_bad_bytes_go_by_the_name_they_were_given(name):
    make, message = BAD[name]
    with pytest.raises(DataError, match=f"^shard.tar/7: .*{message}"):
        images.read_pixels(make(photo()), name="shard.tar/7")


def test_a_sound_file_of_a_kind_we_cannot_read_is_not_called_damaged():
    pixels = forms.eight(photo())
    bmp = forms.opencv(".bmp", pixels)
    thunderscan = io.BytesIO(forms.tiff(pixels))
    tifffile.TiffFile(thunderscan).pages.first.tags["Compression"].overwrite(32809)
    twelve_bit_jpeg = imagecodecs.jpeg8_encode(photo() >> 4, bitspersample=12)
    png_in_bmp = bmp[:30] + b"\5" + bmp[31:54] + forms.png(pixels)
    for data in (twelve_bit_jpeg, png_in_bmp, thunderscan.getvalue()):
        with pytest.raises(DataError, match="this kind of image cannot be read.*Save it again as PNG"):
            images.read_image(data)


@pytest.mark.parametrize(
    "name",
    ["1_trns.png", "exif_imagemagick_orientation.png", "xmp_tags_orientation.png"]
    + ["old-style-jpeg-compression-no-samplesperpixel.tif"],
)
def test_public_images_show_what_pillow_shows(name, shared):
    path = shared / "cases" / "public_images" / name
    picture = images.read_image(path)
    mode = ("L" if picture.pixels.shape[2] == 1 else "RGB") + "A" * Image.open(path).has_transparency_data
    assert_shows(picture, forms.by_pillow(path.suffix, path.read_bytes(), mode))


@pytest.mark.parametrize(
    ("name", "is_planar"),
    [("hopper_lzma.tif", False), ("shapes_zstd.tif", False), ("house.tif", False)]
    + [("tiff_strip_planar_16bit_RGB.tiff", True), ("minisblack-2c-8b-alpha.tiff", True)],
)
def test_public_tiffs_hold_what_tifffile_reads(name, is_planar, shared):
    path = shared / "cases" / "public_images" / name
    stored = np.moveaxis(tifffile.imread(path), 0, -1) if is_planar else tifffile.imread(path)
    picture = images.read_image(path)
    bands = forms.with_alpha(picture.pixels, picture.alpha)
    if "alpha" in name:  # it is stored premultiplied
        np.testing.assert_array_equal(picture.alpha, stored[..., 1])
        np.testing.assert_allclose(bands[..., 0] * (picture.alpha / 255), stored.min(2), atol=1)
    else:
        np.testing.assert_array_equal(bands, stored)


def test_a_transparent_grey_is_cut_to_the_depth_of_its_png():
    image = forms.pil(forms.eight(photo())).convert("1")
    picture = images.read_image(forms.saved(image, "PNG", transparency=255))
    np.testing.assert_array_equal(picture.alpha, 255 * ~np.array(image))


def test_only_our_pixel_limit_applies(monkeypatch):
    files = [GOOD[name](photo()) for name in ("png-rgb-8", "jpeg-cmyk", "bmp-rgb", "ppm-rgb-8", "tiff-fax")]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    for form in files:
        assert_shows(images.read_image(form.data), form)


def test_reading_changes_nothing_in_the_process_even_for_a_moment():
    def state():
        loggers = [logging.getLogger(name) for name in (None, "PIL", "tifffile", "imagecodecs")]
        return (
            [(os.fstat(descriptor).st_dev, os.fstat(descriptor).st_ino) for descriptor in (1, 2)],
            (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, cv2.utils.logging.getLogLevel()),
            [
                (logger.level, logger.disabled, len(logger.filters), len(logger.handlers))
                for logger in loggers
            ],
            (id(warnings.filters), len(warnings.filters), len(os.environ)),
        )

    def watch(frame, event, argument):
        if event == "call" and state() != before:
            changes.append(frame.f_code.co_qualname)

    files = [make(photo(8, 8)).data for make in GOOD.values()] + [make(photo()) for make, _ in BAD.values()]
    expected = list(map(verdict, files))  # this also completes the libraries' lazy imports
    before = state()
    changes = []
    sys.setprofile(watch)
    try:
        found = list(map(verdict, files))
    finally:
        sys.setprofile(None)
    assert found == expected and changes == []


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
    form = GOOD[name](photo())
    rng = np.random.default_rng(1)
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
@pytest.mark.filterwarnings("ignore:::PIL")  # its remarks on the altered EXIF
def test_an_altered_file_is_refused_or_agrees_with_its_header(name, tmp_path, capfd, monkeypatch):
    """Only PNG has checksums throughout, so elsewhere an altered byte may just be another picture."""
    monkeypatch.setenv("_TASKZOO_MAX_PIXELS", "1000000")
    form = GOOD[name](photo())
    rng = np.random.default_rng(2)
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


def test_threads_each_get_their_own_pixels_or_verdict():
    files = [make(photo(96, 160)).data for make in GOOD.values()] + [
        make(photo()) for make, _ in BAD.values()
    ]
    order = np.random.default_rng(3).permutation(4 * len(files)) % len(files)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(verdict, [files[index] for index in order]))
    expected = list(map(verdict, files))
    assert found == [expected[index] for index in order]
    assert sum(isinstance(each, str) for each in expected) == len(BAD)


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
    monkeypatch.setattr("taskzoo.io.images.pixels._BLOCK_VALUES", 150)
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
def test_what_is_written_comes_back(suffix, depth, channels, has_alpha, tmp_path):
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


@pytest.mark.parametrize("size", [(1, 1), (5000, 1), (1, 5000)])
def test_noise_of_any_shape_and_memory_order_is_written_as_png(size, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (3, *size), np.uint8).transpose(1, 2, 0)
    for each in (pixels, pixels[..., :1]):
        images.write_pixels(tmp_path / "a.png", each)
        np.testing.assert_array_equal(np.atleast_3d(Image.open(tmp_path / "a.png")), each)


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


def test_a_tiled_result_of_integers_is_written_without_a_second_copy():
    image = torch.from_numpy(forms.eight(photo())).permute(2, 0, 1)[None]
    result = run_tiled(lambda part: part, [image.float()], 16, 4, finish=lambda rows: rows.round().byte())
    assert torch.equal(result, image)
    assert result[0].permute(1, 2, 0).numpy().flags.c_contiguous
