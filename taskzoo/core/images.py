"""The public names of `taskzoo.io.images`, for users' own DataModules and writers."""

from taskzoo.io.images import probe_image, read_image, read_pixels, read_tensor, write_image

__all__ = ["probe_image", "read_image", "read_pixels", "read_tensor", "write_image"]
