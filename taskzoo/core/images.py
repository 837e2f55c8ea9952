"""A released import path for the names of `taskzoo.io.images`."""

from taskzoo.io.images import probe_image, read_image, read_pixels, read_tensor, write_image, write_pixels

__all__ = ["probe_image", "read_image", "read_pixels", "read_tensor", "write_image", "write_pixels"]
