"""Copies a parquet file's images end to end into a flat file, since reading one row costs its whole row group.

A row becomes the members that WebDataset would give it: an image, and a `.cls` and a `.txt` of the same stem.
"""

import json
import os
import posixpath
from collections.abc import Iterator, Sequence
from typing import IO, Any

from taskzoo.errors import DataError, import_extra
from taskzoo.io.kinds import STILL_SUFFIXES, some
from taskzoo.io.packs.entries import CUT_OFF, Entry, image_suffix, safe_name

#: The names of columns, and of the keys in a `.json` member.
CLASS_KEYS = ("label", "labels", "cls", "class", "fine_label")
CAPTION_KEYS = ("text", "caption", "txt", "prompt")
#: The columns of diffusers' paired sets, and the folders by which such pairs are known.
PAIR_FOLDERS = {
    **dict.fromkeys(("conditioning_image", "input_image", "original_image"), "input/"),
    **dict.fromkeys(("image", "edited_image"), "target/"),
}
ROWS_AT_ONCE = 64

Row = dict[str, Any]


def parquet_entries(path: str, flat: IO[bytes]) -> Iterator[Entry]:
    """Write the members' bytes to `flat`, and yield where they lie in it."""
    arrow = import_extra("pyarrow", "parquet", f"Reading {path}")
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {path}")
    if not os.access(path, os.R_OK):
        raise DataError(f"{path}: the file cannot be read (Permission denied).")
    try:
        with parquet.ParquetFile(path, pre_buffer=False, page_checksum_verification=True) as file:
            yield from _entries(path, file, flat)
    except (arrow.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the disk's fault; the library's own errors have no number
            raise
        raise DataError(f"{path}: {CUT_OFF}.") from None


def _entries(path: str, file: Any, flat: IO[bytes]) -> Iterator[Entry]:
    columns = file.schema_arrow.names
    first = next(file.iter_batches(ROWS_AT_ONCE, use_threads=False), None)
    images = _image_columns(path, first.to_pylist() if first else [], columns)
    if not images:
        return
    classes = _class_names(file.schema_arrow.metadata or {})
    label = next((key for key in (*CLASS_KEYS, *classes) if key in columns), None)
    caption = next((key for key in CAPTION_KEYS if key in columns), None)
    wanted = list(dict.fromkeys([*images, *filter(None, (label, caption))]))
    folders = _folders(images)

    def put(data: bytes) -> tuple[int, int]:
        return flat.tell(), flat.write(data)

    stems, rows = [], []
    for batch in file.iter_batches(ROWS_AT_ONCE, columns=wanted, use_threads=False):
        for row in batch.to_pylist():
            name = _class_name(row.get(label), classes.get(label or "", ()))
            texts = {".cls": name, ".txt": first_text(row.get(caption))}
            fields = [(suffix, *put(text.encode())) for suffix, text in texts.items() if text is not None]
            rows.append(
                [
                    (folder, *member)
                    for column, folder in zip(images, folders, strict=True)
                    for data in [_bytes_of(row[column])]
                    for member in [(_suffix(row[column], data), *put(data)), *fields]
                ]
            )
            stems.append((f"{name.replace('/', '_')}/" if name else "", _stem(row[images[0]])))
    names = [stem if "/" in stem else folder + stem for folder, stem in stems]
    if not all(stem for _, stem in stems) or len(set(names)) < len(names):
        names = [f"{folder}{number:06d}" for number, (folder, _) in enumerate(stems)]
    for name, members in zip(names, rows, strict=True):
        for folder, suffix, start, size in members:
            yield Entry(safe_name(folder + name + suffix), start, size)


def _folders(images: Sequence[str]) -> list[str]:
    """With several images in a row, each column is a folder, as `hr/` and `lr/` are."""
    sides = [PAIR_FOLDERS.get(column, "") for column in images]
    if sorted(sides) == ["input/", "target/"]:
        return sides
    return [f"{column}/" if len(images) > 1 else "" for column in images]


def _image_columns(path: str, rows: Sequence[Row], columns: Sequence[str]) -> list[str]:
    """Judge the columns by their first rows. A table without images, such as a set's metadata, has none."""
    images = [key for key in columns if any(_holds_image(row[key]) for row in rows)]
    named = [key for key in columns if any(_stated_suffix(row[key]) for row in rows)]
    if named and not images:
        raise DataError(
            f"{path}: its column {some(named)} holds the paths of images, and not their bytes. Name the folder of "
            "those images, or save the set with its images embedded."
        )
    return images


def _holds_image(cell: Any) -> bool:
    data = _bytes_of(cell)
    return bool(data and (image_suffix(data) or _stated_suffix(cell)))


def _bytes_of(cell: Any) -> bytes:
    """An image is plain bytes or, from Hugging Face, a struct of `bytes` and `path`."""
    data = cell.get("bytes") if isinstance(cell, dict) else cell
    return data if isinstance(data, bytes) else b""


def _stated_path(cell: Any) -> str:
    """Return the name that an image had. The folders of the machine that it was on say nothing."""
    path = cell.get("path") if isinstance(cell, dict) else None
    path = path.replace("\\", "/") if isinstance(path, str) else ""
    return posixpath.basename(path) if path.startswith(("/", ".")) or ":" in path else path


def _stem(cell: Any) -> str:
    return posixpath.splitext(_stated_path(cell))[0]


def _stated_suffix(cell: Any) -> str | None:
    suffix = posixpath.splitext(_stated_path(cell))[1]
    return suffix if suffix.lower() in STILL_SUFFIXES else None


def _suffix(cell: Any, data: bytes) -> str:
    """Bytes that are no image are listed all the same, so that the check reports their row."""
    return _stated_suffix(cell) or image_suffix(data) or ".png"


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, Sequence[str]]:
    """Return the names of each `ClassLabel` column's classes, which Hugging Face keeps in the schema."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {key: each["names"] for key, each in features.items() if "names" in each}
    except (KeyError, TypeError, ValueError):
        return {}


def _class_name(label: Any, names: Sequence[str]) -> str | None:
    if isinstance(label, int) and names:  # -1 marks a row without a label
        return str(names[label]) if 0 <= label < len(names) else None
    return str(label) if isinstance(label, int | str) else None


def first_text(value: Any) -> str | None:
    """Return a caption, or the first of several."""
    value = value[0] if isinstance(value, list) and value else value
    return value if isinstance(value, str) else None
