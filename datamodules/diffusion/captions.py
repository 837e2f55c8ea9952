"""The captions of a folder of images: in sidecar files, as kohya's scripts keep them, or in Hugging Face's tables."""

import hashlib
import json
import logging
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from taskzoo.core.data.listing import Listing
from taskzoo.datamodules.diffusion.batch import ImageItem
from taskzoo.datamodules.image_folder import mention_unused
from taskzoo.errors import DataError, UserError, import_extra
from taskzoo.io import packs
from taskzoo.io.files import relative_name, unreadable
from taskzoo.io.kinds import some
from taskzoo.io.limits import check_label_bytes
from taskzoo.io.text import DELIMITERS, read_table, read_text

log = logging.getLogger(__name__)

SIDECARS = (".txt", ".caption")
#: Such a table lies beside the images or above them.
TABLES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
#: Of several, the first is taken.
FILE_COLUMNS = ("file_name", "filename", "image_file_name", "file", "image", "path", "image_path")
TEXT_COLUMNS = ("text", "caption", "captions", "prompt")


def mention_captions(root: Path, images: Sequence[Path]) -> None:
    """Say in one line that the folder has captions, which this run does not read."""
    loose = [relative_name(image, root) for image in images if not isinstance(image, packs.Member)]
    tables, sidecars = _find(root, loose, SIDECARS)
    files = sorted({*tables, *(file for files in sidecars.values() for file in files)})
    mention_unused(root, files, "hold captions", "To learn from them, add task.condition=text model=dit")


def fingerprint_with_captions(listing: Listing[ImageItem]) -> str:
    """Add the training captions to the listing's fingerprint, which covers only the images' files."""
    digest = hashlib.blake2b(listing.fingerprint.encode(), digest_size=12)
    for item in listing.items.get("train", ()):
        digest.update(ascii(item.captions).encode())
    return digest.hexdigest()


class Captions:
    """The captions of the `images` under `root`.

    Args:
        choice: A sidecar's suffix such as `.txt`, a table's column, or `auto` for whichever there is.
    """

    def __init__(self, root: Path, images: Sequence[Path], choice: str) -> None:
        self.root = root
        self.choice = choice
        names = [relative_name(image, root) for image in images]
        is_suffix = choice.startswith(".")
        suffixes = SIDECARS if choice == "auto" else (choice.lower(),) * is_suffix
        tables, self.sidecars = _find(root, names, suffixes)
        #: By the image's name and then by the table.
        self.rows: dict[str, dict[Path, list[str]]] = defaultdict(dict)
        for table in () if is_suffix else tables:
            self._add_table(table, names, choice)

    def _add_table(self, table: Path, names: Sequence[str], choice: str) -> None:
        by_spelling: dict[str, str | None] = {}
        for name in names:  # a loose spelling counts only where it fits one image
            by_spelling[_loosely(name)] = None if _loosely(name) in by_spelling else name
        known = set(names)
        unmatched = []
        for written, captions in _read_rows(table, choice):
            path = os.path.normpath(os.path.join(table.parent, written.replace("\\", "/")))
            name = relative_name(path, os.path.normpath(self.root))
            if match := name if name in known else by_spelling.get(_loosely(name)):
                self.rows[match].setdefault(table, []).extend(captions)
            else:
                unmatched.append(written)
        if unmatched:
            log.warning(
                "%s: %s row(s) name no image there: %s.", table, f"{len(unmatched):,}", some(unmatched)
            )

    def added_to(self, items: Iterable[ImageItem], report: Callable[[DataError], None]) -> list[ImageItem]:
        """Return the items with their captions, and report those that have none."""
        captioned = []
        for item in items:
            try:
                captioned.append(replace(item, captions=self.of(item.files[0])))
            except DataError as problem:
                report(problem)
        return captioned

    def of(self, image: Path) -> tuple[str, ...]:
        """Return the image's captions, of which a table may have several. DataError says why there are none."""
        name = relative_name(image, self.root)
        found = {file: [_read_sidecar(file)] for file in self.sidecars.get(name, ())} | self.rows.get(
            name, {}
        )
        # A table beside the shards may replace their own captions, if data.captions names its column.
        if (self.choice == "auto" or not found) and (packed := packs.caption_of(image)) is not None:
            found[image] = [packed]
        versions = {tuple(dict.fromkeys(map(_tidy, captions))) for captions in found.values() if captions}
        if len(versions) > 1:
            raise DataError(
                f"{image} has different captions in {' and '.join(file.name for file in found)}. "
                "Choose with data.captions: a suffix such as .txt, or a table's column."
            )
        if not versions:
            raise DataError(
                f"{image} has no caption. Add a .txt file of its name, or a row in metadata.jsonl."
            )
        return versions.pop()


def _read_sidecar(file: Path) -> str:
    """Only Unicode is read, since a few words cannot tell one regional encoding from another."""
    try:
        check_label_bytes(file, file.stat().st_size)
        data = file.read_bytes()
        if "\0" not in (text := data.decode(json.detect_encoding(data))):
            return text
    except OSError as error:
        raise unreadable(file, error) from None
    except UnicodeDecodeError:
        pass
    raise DataError(f"{file}: it is damaged or in a regional encoding. Save it as UTF-8.")


def _tidy(caption: str) -> str:
    """Undo what depends on the editor. JSON can also hold half an emoji, which no tokenizer takes."""
    whole = caption.encode(errors="replace").decode()
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", whole)).strip()


def _loosely(name: str) -> str:
    """Windows and macOS find a file by this much of its name."""
    return unicodedata.normalize("NFC", name).casefold()


def _find(
    root: Path, names: Sequence[str], suffixes: Sequence[str]
) -> tuple[list[Path], dict[str, list[Path]]]:
    """Return the tables, and each image's sidecars, which are `cat.txt` or `cat.jpg.txt`."""
    tables = []
    by_stem = defaultdict(list)
    folders = {
        above
        for parent in set(map(posixpath.dirname, names))
        for above in (Path(parent), *Path(parent).parents)
    }
    for folder in sorted(folders):
        for entry in sorted(os.listdir(root / folder)) if os.path.isdir(root / folder) else ():
            stem, suffix = os.path.splitext(entry)
            if entry.lower() in TABLES:
                tables.append(root / folder / entry)
            elif suffix.lower() in suffixes:
                by_stem[(folder / stem).as_posix()].append(root / folder / entry)
    sidecars = {
        name: by_stem.get(posixpath.splitext(name)[0], []) + by_stem.get(name, [])
        for name in names
        if by_stem
    }
    return tables, sidecars


def _read_rows(table: Path, choice: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each row's file and its captions."""
    rows: Sequence[Mapping[str, Any]]
    if table.suffix.lower() == ".csv":
        headers = (re.split(f"[{DELIMITERS}]", line) for line in read_text(table).splitlines())
        cells = ([cell.strip(' "') for cell in header] for header in headers)
        header = next((each for each in cells if set(map(_plain, each)) & set(FILE_COLUMNS)), [])
        file, text = _choose_columns(table, filter(None, header), choice)
        rows = read_table(table, [file, text])
    else:
        rows = list(_read_lines(table)) if table.suffix.lower() == ".jsonl" else _read_parquet(table)
        file, text = _choose_columns(table, dict.fromkeys(key for row in rows for key in row), choice)
    for number, row in enumerate(rows, 1):
        value = row.get(text)
        captions = value if isinstance(value, list) else [] if value is None else [value]
        if not all(isinstance(each, str) for each in (row.get(file), *captions)):
            raise DataError(f"{table}: in row {number}, {file} and {text} must be text. Mend that row.")
        yield row[file], captions


def _plain(column: str) -> str:
    return column.strip().lower().replace(" ", "_")


def _choose_columns(table: Path, columns: Iterable[str], choice: str) -> tuple[str, str]:
    """Return the column of the files, and that of the captions."""
    written = {_plain(column): column for column in columns}
    file = next((written.pop(each) for each in FILE_COLUMNS if each in written), None)
    if file is None:
        raise DataError(f"{table} has no column file_name. Add one, with each image's path from that folder.")
    wanted = TEXT_COLUMNS if choice == "auto" else [_plain(choice)]
    if len(texts := [written[each] for each in wanted if each in written]) != 1:
        raise UserError(
            f"{table} has {'several columns' if texts else 'no column'} called {' or '.join(wanted)}. Name that "
            f"of the captions with data.captions=NAME, from: {some(written.values(), 10) or 'none'}."
        )
    return file, texts[0]


def _read_lines(table: Path) -> Iterator[dict[str, Any]]:
    # Not `splitlines`, which also breaks at characters that a caption may hold.
    for number, line in enumerate(re.split(r"\r\n?|\n", read_text(table)), 1):
        if not (line := line.strip().lstrip("\N{BYTE ORDER MARK}")):  # a mark stays where files were joined
            continue
        try:
            row = json.loads(line, parse_int=str, parse_float=str, strict=False)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise DataError(
                f'{table}: line {number} is not one JSON object, such as {{"file_name": "1.png", "text": "a cat"}}.'
            )
        yield row


def _read_parquet(table: Path) -> list[dict[str, Any]]:
    parquet = import_extra("pyarrow.parquet", "parquet", str(table))
    try:
        return list(parquet.read_table(table).to_pylist())
    except (OSError, ValueError) as error:
        raise DataError(f"{table}: it is damaged or not parquet ({error}).") from None
