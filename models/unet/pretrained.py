"""Recognises published UNets: a diffusers pipeline's folder, or a checkpoint of the original script."""

from collections.abc import Mapping
from typing import Any

from taskzoo.core.published import Imported
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.models.unet import from_diffusers, from_original
from taskzoo.models.unet.from_original import read_settings

__all__ = ["read_settings", "recognise"]


def recognise(file: WeightsFile, args: Mapping[str, Any]) -> Imported | None:
    """Translate `file` if it holds a UNet. `args` are the task's arguments that the user typed."""
    return from_diffusers.recognise(file) if file.path.is_dir() else from_original.recognise(file, args)
