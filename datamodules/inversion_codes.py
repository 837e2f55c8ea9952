"""Saved codes as the input of inversion's `predict`, and the names of the files that it writes."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from taskzoo.core.items import Item
from taskzoo.core.outputs import OUTPUT_FORMATS
from taskzoo.errors import DataError, UserError
from taskzoo.io.arrays import ARRAY_SUFFIXES, read_arrays
from taskzoo.io.files import OUTPUT_MARKER, name_inputs
from taskzoo.io.images import IMAGE_SUFFIXES, probe_image

log = logging.getLogger(__name__)

#: What `predict` writes for an input: its reconstruction, its codes, and both pictures side by side.
OUTPUTS = ("{}.png", "{}.npy", "previews/{}.png")
TUNED_SUFFIX = ".pt"
EDITS_FOLDER = "edits"


class SavedCodes(NamedTuple):
    name: Any
    seed: Any
    codes: Tensor  # N x n_styles x style_dim, or N x 1 x style_dim for a single w
    file: Any  # N paths
    tuned_file: Any  # N paths of the generators that were tuned for these codes, or None
    size: Any = None  # N times the height and width of the reconstruction beside the file, or None


def strip_output(edit: str) -> str:
    return f"{EDITS_FOLDER}/{edit}/{{}}.png"


def edited_outputs(edit: str, amount: float) -> tuple[str, str]:
    """Return the patterns of an edited image and of its codes."""
    folder = f"{EDITS_FOLDER}/{edit}/{amount:+g}"
    return f"{folder}/{{}}.png", f"{folder}/{{}}.npy"


def all_outputs(edits: Mapping[str, Any], with_generator: bool) -> list[str]:
    """Return the pattern of every file that one input can give."""
    outputs = [*OUTPUTS, "{}" + TUNED_SUFFIX] if with_generator else list(OUTPUTS)
    for name, edit in edits.items():
        if edit is not None:
            outputs.append(strip_output(name))
            outputs += [each for amount in edit["amounts"] for each in edited_outputs(name, amount)]
    return outputs


def are_codes(inputs: Sequence[Path]) -> bool:
    """Whether the inputs are codes: NumPy files, folders that `predict` wrote, or folders without images."""
    kinds = {_holds_codes(path): path for path in inputs}
    if len(kinds) > 1:
        raise UserError(
            f"input: {kinds[True]} holds codes and {kinds[False]} does not. Give one kind at a time."
        )
    return True in kinds


def _holds_codes(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in ARRAY_SUFFIXES
    is_ours = (path / OUTPUT_MARKER).exists()
    has_codes = False
    for file in path.rglob("[!.]*"):
        if file.suffix.lower() in IMAGE_SUFFIXES and not is_ours:
            return False
        has_codes = has_codes or file.suffix.lower() in ARRAY_SUFFIXES
    return has_codes


def code_items(inputs: Sequence[Path], edits: Mapping[str, Any]) -> list[Item]:
    """List files of codes, each with the tuned generator beside it if there is one. Earlier edits are left out."""
    edited = [path / EDITS_FOLDER for path in inputs if (path / OUTPUT_MARKER).exists()]
    items = []
    for stem, file in name_inputs(inputs, ARRAY_SUFFIXES, all_outputs(edits, with_generator=True)):
        if not any(map(file.is_relative_to, edited)):
            tuned = file.with_suffix(TUNED_SUFFIX)
            items.append(Item(stem, stem, (file, tuned) if tuned.is_file() else (file,)))
    log.info(
        "The input is %d file(s) of codes, of which %d have a tuned generator beside them.",
        len(items),
        sum(len(item.files) > 1 for item in items),
    )
    return items


def load_codes(item: Item, seed: int) -> SavedCodes:
    """Read our own `.npy`, or the `.npz` of NVIDIA's projector."""
    file, *tuned = item.files
    codes = read_arrays(file, bare_as="w").get("w")
    if codes is None or not codes.numel() or not codes.ndim or codes.shape[:-2] not in ((), (1,)):
        found = "no array named w" if codes is None else f"an array of {list(codes.shape)}"
        raise DataError(
            f"{file}: it holds {found}, not the codes of one image. Save styles x length in each file."
        )
    if not codes.isfinite().all():
        raise DataError(f"{file}: its codes are not all finite.")
    styles = codes.reshape(-1, codes.shape[-1])
    return SavedCodes(item.name, seed, styles, file, tuned[0] if tuned else None, _size_beside(file))


def _size_beside(codes: Path) -> tuple[int, int] | None:
    """Codes do not say what shape their photo had, but the reconstruction that was saved with them does."""
    for suffix in OUTPUT_FORMATS:
        with contextlib.suppress(DataError):
            return probe_image(codes.with_suffix(f".{suffix}"))[:2]
    return None
