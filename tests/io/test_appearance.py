"""Profiles and resolutions are read and written as Pillow does, and hidden colours are replaced."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

from taskzoo.io.images import Appearance, fill_hidden, read_appearance, read_as_shown, write_pixels
from tests import image_forms as forms

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
PIXELS = forms.eight(forms.photo())


def resolution_tags(**tags):
    exif = Image.Exif()
    exif.update({getattr(Image.ExifTags.Base, name): value for name, value in tags.items()})
    return exif


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP", "AVIF", "BMP"])
def test_what_pillow_wrote_is_read(kind):
    resolution = {"dpi": (300, 150)}
    if kind in ("WEBP", "AVIF"):
        resolution = {"exif": resolution_tags(XResolution=300, YResolution=150)}
    found = read_appearance(forms.saved(forms.pil(PIXELS), kind, icc_profile=PROFILE, **resolution))
    assert found.profile == (None if kind == "BMP" else PROFILE)
    assert found.dpi == pytest.approx((300, 150), abs=0.02)


@pytest.mark.parametrize("name", forms.GOOD)
def test_no_form_is_refused_for_its_appearance_or_given_one(name):
    found = read_appearance(forms.GOOD[name](forms.photo()).data)
    assert found.profile_for(3) is None and (found.dpi is None or name.startswith("bmp"))


def test_resolution_turns_with_the_image_and_may_be_per_centimetre():
    exif = resolution_tags(Orientation=6, XResolution=100, YResolution=50, ResolutionUnit=3)
    assert read_appearance(forms.jpeg(forms.photo(), exif=exif)).dpi == (127, 254)
    tiff = forms.tiff(PIXELS, resolution=(100, 50), resolutionunit="centimeter")
    assert read_appearance(tiff).dpi == (254, 127)


def test_the_profile_of_a_jpeg2000():
    data = forms.saved(forms.pil(PIXELS), "JPEG2000")
    header, colours = (data.index(kind) - 4 for kind in (b"jp2h", b"colr"))
    box = (11 + len(PROFILE)).to_bytes(4) + b"colr\2\0\0" + PROFILE
    length = (int.from_bytes(data[header : header + 4]) + len(box) - 15).to_bytes(4)
    data = data[:header] + length + data[header + 4 : colours] + box + data[colours + 15 :]
    assert read_appearance(data).profile == PROFILE


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jpg"])
def test_pillow_reads_what_is_written(suffix, tmp_path):
    path = tmp_path / f"a{suffix}"
    write_pixels(path, PIXELS, appearance=Appearance(PROFILE, (300, 100)).scaled(2, 3))
    with Image.open(path) as image:
        image.load()
        assert image.info["icc_profile"] == PROFILE
        assert list(map(float, image.info["dpi"])) == pytest.approx([600, 300], abs=0.02)
    write_pixels(path, PIXELS[..., :1], appearance=Appearance(PROFILE, (1e30, 1e30)))
    with Image.open(path) as image:
        assert "icc_profile" not in image.info and read_appearance(path).dpi is None


def profile_of_pale_inks():
    """A CMYK profile by which paper is white, all inks together black, and one a grey of L* = 50."""
    ramp = bytes(range(256))
    table = b"\xff\x80\x80" + b"\x80\x80\x80" * 14 + b"\0\x80\x80"
    lut = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + (np.eye(3) * 65536).astype(">i4").tobytes()
    lut += ramp * 4 + table + ramp * 3
    header = (144 + len(lut)).to_bytes(4) + bytes(4) + b"\2\x10\0\0prtrCMYKLab " + PROFILE[24:128]
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(lut)) + lut


@pytest.mark.parametrize(("name", "options"), [("a.jpg", {"quality": 100}), ("a.tif", {})])
def test_inks_are_shown_by_their_profile(name, options, tmp_path):
    cyan = Image.new("CMYK", (8, 6), (255, 0, 0, 0))
    cyan.putpixel((0, 0), (0, 0, 0, 0))
    for profile, shown in ((profile_of_pale_inks(), [119] * 3), (None, [0, 255, 255])):
        cyan.save(tmp_path / name, icc_profile=profile, exif=forms.exif(6), **options)
        picture, appearance = read_as_shown(tmp_path / name)
        expected = np.full((8, 6, 3), shown)
        expected[0, -1] = 255
        np.testing.assert_allclose(picture.pixels, expected, atol=4)
        assert appearance.profile_for(3) is None


def test_a_pngs_gamma_is_kept_and_a_broken_chunk_is_not(tmp_path):
    gamma = forms.chunk(b"gAMA", struct.pack(">I", 100_000))
    write_pixels(tmp_path / "a.png", PIXELS, appearance=read_appearance(forms.png(PIXELS, before=gamma)))
    with Image.open(tmp_path / "a.png") as image:
        assert image.info == {"gamma": 1}
    assert read_appearance(forms.png(PIXELS, before=gamma[:-1] + b"?")) == Appearance()


@pytest.mark.parametrize("seed", range(12))
def test_filling_depends_on_the_visible_pixels_alone_and_leaves_them(seed):
    rng = np.random.default_rng(seed)
    depth = (forms.eight, forms.floats, np.copy)[seed % 3]
    size = [(1, 9), (300, 200), (7, 2), (33, 47)][seed % 4]
    pixels, other = (depth(forms.photo(*size, seed=seed + offset)) for offset in (0, 99))
    visible = rng.random(size) < (0.3 if seed % 2 == 0 else 0)
    visible[0, 0], visible[-1, -1] = True, False
    alpha = depth(np.where(visible, rng.integers(256, 65536, size), 0).astype(np.uint16))
    filled = fill_hidden(pixels, alpha)
    np.testing.assert_array_equal(filled, fill_hidden(np.where(visible[..., None], pixels, other), alpha))
    np.testing.assert_array_equal(filled[visible], pixels[visible])
    assert (filled >= pixels[visible].min(0) - 1e-5).all() and (filled <= pixels[visible].max(0) + 1e-5).all()


def test_each_edge_is_continued_in_its_own_colour():
    pixels = np.zeros((16, 64, 1), np.uint8)
    alpha = np.zeros((16, 64), np.uint8)
    pixels[:, :8], pixels[:, -8:] = 250, 50
    alpha[:, :8] = alpha[:, -8:] = 255
    row = fill_hidden(pixels, alpha)[8, :, 0]
    assert row[[8, 9, -10, -9]].tolist() == pytest.approx([250, 250, 50, 50], abs=2)
