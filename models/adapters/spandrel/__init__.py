"""The networks of the `spandrel` library as upscalers and restorers. They need the `spandrel` extra."""

from taskzoo.models.adapters.spandrel.network import SpandrelNetwork

__all__ = ["SpandrelNetwork"]
