"""Stacks as tifffile writes them for ImageJ and OME, read and written plane by plane; and levels."""

import numpy as np
import pytest
import tifffile

from taskzoo.errors import DataError
from taskzoo.io.images import read_appearance, read_image, read_normalised, write_pixels
from taskzoo.io.images.levels import find_levels
from taskzoo.io.images.stacks import StackWriter, probe_stack

IMAGEJ = {"imagej": True, "resolution": (1 / 0.2, 1 / 0.4)}
IMAGEJ_STEPS = {"unit": "um", "spacing": 1.5, "finterval": 0.25}
OME_STEPS = {"PhysicalSizeX": 0.2, "PhysicalSizeY": 0.4, "PhysicalSizeZ": 1.5, "PhysicalSizeXUnit": "nm"}
FORMS = {
    "imagej": (IMAGEJ, IMAGEJ_STEPS),
    "imagej-big-endian": (IMAGEJ | {"byteorder": ">"}, IMAGEJ_STEPS),
    "imagej-one-page": (IMAGEJ | {"truncate": True}, IMAGEJ_STEPS),
    "imagej-deflate": (IMAGEJ | {"compression": "zlib"}, IMAGEJ_STEPS),
    "ome": ({"ome": True}, OME_STEPS | {"Channel": {"Name": ["DAPI", "GFP"]}}),
    "ome-tiled-lzw": ({"ome": True, "tile": (16, 16), "compression": "lzw", "bigtiff": True}, OME_STEPS),
    "plain": ({}, {}),
}


def save(file, form, counts, axes):
    keywords, metadata = FORMS[form]
    tifffile.imwrite(file, counts, photometric="minisblack", metadata=metadata | {"axes": axes}, **keywords)
    return file


def counts_of(*shape, dtype=np.uint16):
    return np.random.default_rng(0).integers(100, 4000, shape).astype(dtype)


def check_steps(tiff, form):
    """They must be those of `FORMS`, with pixels of half the size."""
    if form.startswith("imagej"):
        assert tiff.imagej_metadata.items() >= IMAGEJ_STEPS.items()
        assert tiff.pages.first.resolution == pytest.approx((1 / 0.1, 1 / 0.2))
    elif form.startswith("ome"):
        pixels = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]
        assert pixels.items() >= (OME_STEPS | {"PhysicalSizeX": 0.1, "PhysicalSizeY": 0.2}).items()


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
@pytest.mark.parametrize("form", FORMS)
def test_a_stack_keeps_its_counts_axes_and_steps(form, dtype, tmp_path):
    counts = counts_of(2, 3, 2, 18, 20, dtype=dtype)
    stack = probe_stack(save(tmp_path / "a.tif", form, counts, "TZCYX"))
    writer = StackWriter(tmp_path / "b.tif", stack, 2)
    for number in range(len(stack)):
        assert not (tmp_path / "b.tif").exists()
        writer.write(stack.read(number).repeat(2, 0).repeat(2, 1))
    writer.finish()
    with tifffile.TiffFile(tmp_path / "b.tif") as tiff:
        assert (tiff.series[0].axes, tiff.series[0].dtype) == ("TZCYX", dtype)
        assert np.array_equal(tiff.asarray(), counts.repeat(2, 3).repeat(2, 4))
        check_steps(tiff, form)
        assert form != "ome" or 'Name="GFP"' in tiff.ome_metadata


@pytest.mark.parametrize("form", ["imagej", "ome-tiled-lzw"])
def test_a_single_plane_keeps_its_pixel_size(form, tmp_path):
    file = save(tmp_path / "a.tif", form, counts_of(18, 20), "YX")
    assert probe_stack(file) is None
    write_pixels(tmp_path / "b.tif", read_image(file).pixels, None, read_appearance(file).scaled(2, 2))
    with tifffile.TiffFile(tmp_path / "b.tif") as tiff:
        check_steps(tiff, form)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("share", [0.3, 0.6])
def test_a_cut_stack_is_never_read_as_a_shorter_one(form, share, tmp_path):
    file = save(tmp_path / "a.tif", form, counts_of(6, 2, 40, 40), "ZCYX")
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(DataError, match=r"a\.tif: "):
        probe_stack(file) or read_image(file)


def test_a_discarded_stack_leaves_no_file(tmp_path):
    stack = probe_stack(save(tmp_path / "a.tif", "ome-tiled-lzw", counts_of(5, 18, 20), "ZYX"))
    writer = StackWriter(tmp_path / "b.tif", stack, 1)
    writer.write(stack.read(0))
    writer.discard()
    assert [file.name for file in tmp_path.iterdir()] == ["a.tif"]


def test_neighbours_and_levels_stay_within_a_channel(tmp_path):
    counts = counts_of(2, 3, 2, 8, 8)
    counts[:, :, 1] //= 10
    stack = probe_stack(save(tmp_path / "a.tif", "imagej", counts, "TZCYX"))
    assert [stack.with_neighbours(number, 1) for number in (3, 5, 6)] == [[3, 1, 5], [5, 3, 5], [6, 6, 8]]
    assert [stack.position_of(number) for number in (0, 1, 2, 11)] == [0, 0, 1, 5]
    assert stack.levels(0, "auto") == stack.levels(10, "auto")
    assert stack.levels(1, "auto").white < 400 < 3900 < stack.levels(0, "auto").white


@pytest.mark.parametrize(
    ("dtype", "top", "has_levels"),
    [
        *((np.uint8, 20, False), (np.uint16, 65535, False), (np.float32, 1, False)),
        *(
            (np.uint16, 4095, True),
            (np.uint16, 16383, True),
            (np.float32, 900, True),
            (np.float32, 1e-4, True),
        ),
    ],
)
def test_auto_normalises_only_deep_images_that_do_not_fill_their_type(dtype, top, has_levels, tmp_path):
    counts = (np.random.default_rng(0).random((64, 64)) * top).astype(dtype)
    if dtype == np.uint16:
        counts[3, 3] = 65535  # a hot pixel
    tifffile.imwrite(tmp_path / "a.tif", counts)
    picture, levels = read_normalised(tmp_path / "a.tif", "auto")
    assert (levels is not None) == has_levels
    if levels:
        assert np.median(picture.pixels) == pytest.approx(0.5, abs=0.03)
    back = levels.to_counts(picture.pixels) if levels else picture.pixels
    assert back.dtype == dtype and np.allclose(back[..., 0], counts, rtol=0, atol=top * 1e-6)


@pytest.mark.parametrize("value", [0, -3.5, 1e9])
def test_a_flat_image_comes_back_as_it_was(value):
    counts = np.full((4, 4, 1), value, np.float32)
    levels = find_levels(counts, "percentile")
    assert value == 0 if levels is None else np.array_equal(levels.to_counts(levels.to_unit(counts)), counts)
