"""Label files and tables, as editors and spreadsheets really save them."""

import csv
import functools
import io
import itertools
import json
import logging
import math
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import charset_normalizer
import yaml

from taskzoo.errors import DataError
from taskzoo.io.files import as_path, atomic_write, name_impostor, unreadable
from taskzoo.io.kinds import START_BYTES, name_format
from taskzoo.io.limits import check_label_bytes

log = logging.getLogger(__name__)

DELIMITERS = ",;\t|"
_LONGEST_HEADER = 2**16
# Latin-1 takes the five bytes that Windows-1252 leaves undefined.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?")
# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_NOT_TEXT = re.compile(
    r"\s*[=+\-@]|[\t\r]|'|\s*\.?[0-9][0-9.,:/\- ]*(?:e[+-]?[0-9]+|%)?\Z|(?:true|false)\Z", re.I
)


def read_text(path: str | Path) -> str:
    """Read a table or list in Unicode or Windows-1252, which is how Excel saves CSV in western countries."""
    # Only the start is judged, where the header is. Judging the names below it takes sound UTF-8 for a code
    # page, and with any finite threshold a short table of numbers passes for no text at all.
    match = charset_normalizer.from_bytes(
        _read_bytes(path),
        cp_isolation=_ENCODINGS,
        steps=1,
        chunk_size=16,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if match is None or "\0" in str(match):
        raise DataError(f"{path}: it is damaged or not text. Save it again as UTF-8.")
    if not match.encoding.startswith("utf"):
        log.warning(
            "%s is not UTF-8, so it is read as Windows-1252. If names differ, save it as UTF-8.", path
        )
    return str(match)


def read_json(path: str | Path) -> Any:
    """Parse a JSON file in UTF-8, UTF-16 or UTF-32."""
    data = _read_bytes(path)
    try:
        return json.loads(data, object_pairs_hook=partial(_json_object, path))
    except DataError:
        raise
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path}: byte {error.start} is not valid {error.encoding.upper()}, so the file is damaged "
            "or in a regional encoding. Save it as UTF-8."
        ) from None
    except json.JSONDecodeError as error:
        at_end = error.msg.startswith("Unterminated") or error.pos >= len(error.doc.rstrip())
        cause = "the JSON is cut off" if at_end else "it is not valid JSON"
        if error.msg == "Extra data" and error.colno == 1 and error.doc[error.pos] == "{":
            cause = "it is JSON Lines, which is not read. Save it as one JSON document"
        raise DataError(
            f"{path}: {cause} (line {error.lineno}, column {error.colno}: {error.msg})."
        ) from None
    except RecursionError:
        raise DataError(
            f"{path}: its JSON is nested deeper than Python can parse. Replace the file."
        ) from None
    except ValueError:
        raise DataError(f"{path}: it holds a number with thousands of digits, so it is damaged.") from None


def _json_object(path: str | Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise _repeated_key(path, [key for key, _ in pairs])
    return entries


def check_yaml_keys(path: str | Path, root: yaml.Node | None) -> None:
    """Refuse a composed YAML document in which a mapping has a key twice. PyYAML would keep the last."""
    waiting = [root]
    seen = set()  # an alias repeats a node
    while waiting:
        if (node := waiting.pop()) in seen or not isinstance(node, yaml.CollectionNode):
            continue
        seen.add(node)
        if isinstance(node, yaml.SequenceNode):
            waiting += node.value
            continue
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
        if len(set(keys)) < len(keys):
            raise _repeated_key(path, keys)
        waiting += [value for _, value in node.value]


def _repeated_key(path: str | Path, keys: Iterable[str]) -> DataError:
    ((key, count),) = Counter(keys).most_common(1)
    return DataError(
        f"{path}: the key {key[:200]!r} is there {count} times in one place, and only the last would be read. "
        "Merge those entries, or remove all but one."
    )


def _read_bytes(path: str | Path) -> bytes:
    """Read a file within the limit on its size, and refuse one that is plainly something other than text."""
    try:
        check_label_bytes(path, as_path(path).stat().st_size)
        data = as_path(path).read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None
    if cause := name_impostor(data):
        raise DataError(f"{path}: {cause}.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise DataError(f"{path}: it is a workbook or an archive, not text. Unpack it, or save it as CSV.")
    if b"\0" in data[:START_BYTES] and (name := name_format(data)):
        raise DataError(f"{path}: it is {name}, not text. Name a JSON file or a table.")
    return data


def read_table(path: str | Path, columns: Sequence[str]) -> list[dict[str, str]]:
    """Return the rows below the header that names all `columns`, keyed as `columns` spells them.

    Letter case, spaces and punctuation in the header do not matter, nor do the delimiter, titles above the
    header, blank rows or further columns.
    """
    text = read_text(path)
    wanted = [_plain(column) for column in columns]
    lines = io.StringIO(text, newline="")
    for number, line in enumerate(lines, 1):
        if not all(name in _plain(line) for name in wanted):
            continue
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True))
            header = [_plain(cell) for cell in cells]
            if set(wanted) <= set(header):
                return _read_rows(path, lines, number, delimiter, header, columns)
    first = text.strip()[:80].splitlines() or [""]
    raise DataError(
        f"{path}: no row names the columns {', '.join(columns)}. "
        f"Add that header; the file starts {first[0]!r}."
    )


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _read_rows(
    path: str | Path,
    lines: Iterable[str],
    above: int,
    delimiter: str,
    header: list[str],
    columns: Sequence[str],
) -> list[dict[str, str]]:
    if twice := [column for column in columns if header.count(_plain(column)) > 1]:
        raise DataError(f"{path}: the header names the column {twice[0]} twice. Remove one.")
    places = {column: header.index(_plain(column)) for column in columns}
    while not header[-1]:
        header = header[:-1]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    try:
        for cells in ([cell.strip() for cell in row] for row in reader):
            if not any(cells) or [_plain(cell) for cell in cells[: len(header)]] == header:
                continue  # a blank row, or the header again where two tables were joined
            if any(cells[len(header) :]) or len(cells) <= max(places.values()):
                may_be_split = delimiter == "," and len(cells) > len(header)
                fix = "Put a decimal comma in quotation marks." if may_be_split else "Mend that line."
                raise DataError(
                    f"{path}: line {above + reader.line_num} has {len(cells)} cell(s) under a header of "
                    f"{len(header)}. {fix}"
                )
            rows.append({column: _unguarded(cells[place]) for column, place in places.items()})
    except csv.Error as error:
        line = above + reader.line_num
        raise DataError(
            f"{path}: it is cut off or has a stray quotation mark (line {line}: {error})."
        ) from None
    return rows


def parse_number(text: object, where: str) -> float:
    """Return a finite number from a cell or a JSON value. A comma is a decimal mark, never a separator."""
    cleaned = str(text).strip().replace("\N{MINUS SIGN}", "-")
    if _NUMBER.fullmatch(cleaned) and math.isfinite(number := float(cleaned.replace(",", "."))):
        return number
    raise DataError(f"{where}: {str(text)[:40]!r} is not a number. Write it like 0.25, without a unit.")


def write_csv(path: str | Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table that spreadsheets open correctly.

    A string that one would run as a formula, or turn into a number or date, gets a leading apostrophe.
    The byte-order mark that Excel needs is written only if there is text outside ASCII.
    """
    # Whether the mark is needed shows only at the end, and a video's table may be too long to hold in memory.
    as_text: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
    with (
        atomic_write(path) as temporary,
        tempfile.TemporaryFile("w+", dir=temporary.parent, **as_text) as body,
    ):
        guarded = functools.lru_cache(4096)(_guarded)  # names recur in every row
        csv.writer(body).writerows(
            [guarded(cell) if isinstance(cell, str) else cell for cell in row]
            for row in itertools.chain([header], rows)
        )
        body.seek(0)
        is_ascii = all(line.isascii() for line in body)
        body.seek(0)
        with temporary.open("w", **as_text) as file:
            file.write("" if is_ascii else "\N{BYTE ORDER MARK}")
            shutil.copyfileobj(body, file)


def write_records(path: str | Path, records: Sequence[Mapping[str, object]]) -> None:
    """Write a table with a row for each record, and a column for every key that one has."""
    columns = list(dict.fromkeys(key for record in records for key in record))
    write_csv(path, columns, ([record.get(key) for key in columns] for record in records))


def read_records(path: str | Path) -> list[dict[str, str]]:
    """Read back a table that taskzoo has written."""
    header, *rows = list(csv.reader(io.StringIO(read_text(path), newline=""))) or [[]]
    return [dict(zip(map(_unguarded, header), map(_unguarded, row), strict=False)) for row in rows]


def _guarded(cell: str) -> str:
    return f"'{cell}" if _NOT_TEXT.match(cell) else cell


def _unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _NOT_TEXT.match(cell[1:]) else cell
