"""Reads images upright and in their own depth, whatever their name says, and writes them back."""

from taskzoo.io.images.appearance import Appearance, fill_hidden
from taskzoo.io.images.formats import IMAGE_SUFFIXES, LATER_SUFFIXES
from taskzoo.io.images.levels import Levels, Normalise
from taskzoo.io.images.orientation import orient_points
from taskzoo.io.images.pixels import LUMA, Pixels, from_tensor, to_tensor, with_channels
from taskzoo.io.images.reading import (
    ImageInfo,
    Picture,
    image_facts,
    probe_image,
    read_appearance,
    read_as_shown,
    read_clipped,
    read_counts,
    read_image,
    read_normalised,
    read_pixels,
    read_tensor,
)
from taskzoo.io.images.writing import write_image, write_pixels

__all__ = [
    "IMAGE_SUFFIXES",
    "LATER_SUFFIXES",
    "LUMA",
    "Appearance",
    "ImageInfo",
    "Levels",
    "Normalise",
    "Picture",
    "Pixels",
    "fill_hidden",
    "from_tensor",
    "image_facts",
    "orient_points",
    "probe_image",
    "read_appearance",
    "read_as_shown",
    "read_clipped",
    "read_counts",
    "read_image",
    "read_normalised",
    "read_pixels",
    "read_tensor",
    "to_tensor",
    "with_channels",
    "write_image",
    "write_pixels",
]
