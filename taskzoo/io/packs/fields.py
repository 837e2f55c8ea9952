"""The class and the caption that a pack keeps with an image."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from taskzoo.errors import DataError
from taskzoo.io.packs.member import Member
from taskzoo.io.packs.parquet import CAPTION_KEYS, CLASS_KEYS, first_text
from taskzoo.io.text import read_json


def class_of(image: Path) -> str | None:
    """Return the class in a member's `.cls` or `.json`. A loose file has none."""
    value = _field(image, ".cls", CLASS_KEYS)
    return (str(value).strip() or None) if isinstance(value, int | str) else None


def caption_of(image: Path) -> str | None:
    """Return the caption in a member's `.txt` or `.json`. A loose file has none."""
    text = first_text(_field(image, ".txt", CAPTION_KEYS))
    return None if text is None else text.strip()


def _field(image: Path, suffix: str, keys: Sequence[str]) -> Any:
    if not isinstance(image, Member):
        return None
    if file := _beside(image, suffix):
        try:
            return file.read_bytes().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise DataError(f"{file}: it is not UTF-8 text. Write the shard again.") from None
    record = read_json(file) if (file := _beside(image, ".json")) else None
    return next((record[key] for key in keys if key in record), None) if isinstance(record, dict) else None


def _beside(image: Path, suffix: str) -> Path | None:
    """WebDataset's key ends at the first dot, so `1.hr.png` may have `1.txt`."""
    stems = dict.fromkeys((image.stem, image.name.partition(".")[0]))
    return next((file for stem in stems if (file := image.with_name(stem + suffix)).exists()), None)
