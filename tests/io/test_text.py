import csv
import itertools
import json

import numpy as np
import pytest
import yaml

from taskzoo.errors import DataError
from taskzoo.io import text
from tests.image_forms import HTML_PAGE, LFS_POINTER

DOCUMENT = {"name": 'ü写 "[[" \\', "points": [[1, 2.5], [], {"}": None}]}
TABLE = "file,mm_per_pixel\nü 1.png,0.25\nb.png,1.5\n"
ROWS = [("ü 1.png", 0.25), ("b.png", 1.5)]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "labels"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def rows_of(path):
    rows = text.read_table(path, ["file", "mm_per_pixel"])
    return [(row["file"], text.parse_number(row["mm_per_pixel"], str(path))) for row in rows]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_encodings_and_line_ends(encoding, newline, save):
    document = json.dumps(DOCUMENT, indent=1, ensure_ascii=False)
    assert text.read_json(save(document.replace("\n", newline).encode(encoding))) == DOCUMENT
    assert rows_of(save(TABLE.replace("\n", newline).encode(encoding))) == ROWS


@pytest.mark.parametrize(
    "table",
    [
        "file;mm_per_pixel\nü 1.png;0,25\nb.png;1,5",
        "file\tmm_per_pixel\nü 1.png\t0.25\nb.png\t1.5\n",
        'file,mm_per_pixel\n"ü 1.png","0,25"\nb.png, "1,5"\n',
        " FILE , Mm per Pixel \n ü 1.png , 2.5E-1\nb.png,+1.50\n",
        'Spacing "study, 2024\n\n,,\nfile,mm_per_pixel,\n\nü 1.png,.25,\n,,\nb.png,1.5,\n\n',
        "file and mm_per_pixel, by scanner\nfile;mm_per_pixel\nü 1.png;0.25\nb.png;1.5\n",
        'sep=;\nnote;mm_per_pixel;file\n"two\nlines";0,25;ü 1.png\n;1,5;b.png\n',
        "file,mm_per_pixel\nü 1.png,0.25\nfile,mm_per_pixel\nb.png,1.5\n",
        "file,mm_per_pixel,note\nü 1.png,0.25\nb.png,1.5,fine\n",
    ],
)
def test_a_table_equals_its_clean_twin(table, save):
    assert rows_of(save(table)) == ROWS


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,mm_per_pixel\na.png,0,25\n", "line 2 has 3 cell.*decimal comma"),
        ("title\nfile,mm_per_pixel\na.png,1\nb.png\n", "line 4 has 1 cell"),
        ('file,mm_per_pixel\n"a.png,1\nb.png,2\n', "quotation mark"),
        ("file,mm_per_pixel,File\na,1,b\n", "column file twice"),
        ("name,size\na.png,1\n", "no row names the columns file, mm_per_pixel.*'name,size'"),
        (b"PK\x03\x04...", "workbook"),
        (b"file,mm_per_pixel\na.png,1\0\0\0\0", "damaged"),
        (b"", "empty"),
    ],
)
def test_an_ambiguous_table_is_refused(table, message, save):
    with pytest.raises(DataError, match=f"labels: .*{message}"):
        rows_of(save(table))


@pytest.mark.parametrize("title", ["", "Größe der Pixel\n", "Étalonnage (µm)\n", "sep=;\n"])
@pytest.mark.parametrize("encoding", [*ENCODINGS, "cp1252"])
def test_a_few_accented_names_in_a_short_table_keep_their_letters(encoding, title, save):
    names = ["José", "Müller", "Ångström", "Ñandú", "€", "é", "ÉÈÀ", "œuf", "a–b", "25°"]
    if encoding != "cp1252":
        names += ["写真", "снимок", "صورة", "😀"]
    for chosen in [*itertools.combinations(names, 1), *itertools.combinations(names, 2)]:
        table = title + "file;mm_per_pixel\r\n" + "".join(f"{name}.png;0,5\r\n" for name in chosen)
        assert rows_of(save(table.encode(encoding))) == [(f"{name}.png", 0.5) for name in chosen]


def test_a_foreign_code_page_in_an_unused_column_does_no_harm(save):
    assert rows_of(save("file,mm_per_pixel,note\na.png,1,あ、\n".encode("shift_jis"))) == [("a.png", 1)]


def test_a_western_spreadsheet_encoding_is_read_and_said(save, caplog):
    assert rows_of(save(TABLE.encode("cp1252"))) == ROWS
    assert "Windows-1252" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": [1, 2', "cut off"),
        ('{"a": "b', "cut off"),
        ("{'a': 1}", "not valid JSON .line 1, column 2"),
        ('{"a": 1}\n{"a": 2}', "JSON Lines.*line 2"),
        ("1" * 5000, "digits"),
        ("[" * 500_000, "nested deeper than Python"),
        ('"é"'.encode("cp1252"), "Save it as UTF-8"),
        (LFS_POINTER, "Git LFS"),
        (HTML_PAGE, "HTML"),
    ],
    ids=range(9),
)
def test_bad_json_is_named(content, message, save):
    with pytest.raises(DataError, match=f"labels: .*{message}"):
        text.read_json(save(content))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_cut_off_files(encoding, save):
    document = json.dumps(DOCUMENT, ensure_ascii=False).encode(encoding)
    table = TABLE.encode(encoding)
    for length in range(len(document)):
        with pytest.raises(DataError):
            text.read_json(save(document[:length]))
    for length in range(len(table)):
        try:
            rows = rows_of(save(table[:length]))
        except DataError:
            continue
        # CSV has no end mark, so a cut inside the last number cannot be seen.
        assert rows[:-1] == ROWS[: max(len(rows) - 1, 0)]
        assert [name for name, _ in rows] == [name for name, _ in ROWS[: len(rows)]]


def test_altered_files_give_data_or_our_error(save):
    rng = np.random.default_rng(0)
    outcomes = set()
    for read, content in [(text.read_json, json.dumps(DOCUMENT)), (rows_of, TABLE)] * 400:
        data = np.frombuffer(content.encode(rng.choice(ENCODINGS[:3])), np.uint8).copy()
        data[rng.integers(0, len(data), 2)] = rng.choice([*b'\0\r\n",;[\\\xff1', rng.integers(256)], 2)
        try:
            read(save(data.tobytes()))
            outcomes.add((read, "data"))
        except DataError as error:
            assert "labels" in str(error)
            outcomes.add((read, "error"))
    assert len(outcomes) == 4


@pytest.mark.parametrize(("cell", "number"), [("0,5", 0.5), ("\N{MINUS SIGN}2", -2), (" 1e3 ", 1000), (7, 7)])
def test_numbers(cell, number):
    assert text.parse_number(cell, "here") == number


@pytest.mark.parametrize("cell", ["", "nan", "inf", "1e999", "1,234.5", "1_0", "0.5 mm", "1 2", None, True])
def test_what_is_no_number_is_refused(cell):
    with pytest.raises(DataError, match="here: .* is not a number"):
        text.parse_number(cell, "here")


def test_written_text_stays_text_and_comes_back(tmp_path):
    risky = ["=1+1", "+a", "-a.png", "@x", "007", "1e5", "2024-01-02", "1/2", "TRUE", "'=x"]
    plain = ["0001.png", "a,b", 'say "x"', "写真", "2nd"]
    path = tmp_path / "out.csv"
    text.write_csv(path, ["name", "value"], [(name, -1.5) for name in risky + plain])
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    rows = list(csv.reader(path.read_text("utf-8-sig").splitlines()))[1:]
    assert rows == [[f"'{name}", "-1.5"] for name in risky] + [[name, "-1.5"] for name in plain]
    assert [row["name"] for row in text.read_table(path, ["name"])] == risky + plain
    text.write_csv(path, ["name"], [["a"]])
    assert path.read_bytes() == b"name\r\na\r\n"


def test_a_repeated_json_key_is_named(tmp_path):
    file = tmp_path / "labels.json"
    file.write_text('{"a": {"x": 1}, "b": [{"x": 1, "y": 2}]}')
    assert text.read_json(file)["b"] == [{"x": 1, "y": 2}]
    file.write_text('{"frames": [{"nose": 1, "tail": 2, "n\\u006fse": 3}]}')
    with pytest.raises(DataError, match=r"labels\.json: the key 'nose' is there 2 times"):
        text.read_json(file)


def test_a_repeated_yaml_key_is_named():
    text.check_yaml_keys("sound.yaml", yaml.compose("a: &a {x: 1, self: *a}\nb: {<<: *a, x: 2}"))
    with pytest.raises(DataError, match=r"data\.yaml: the key '0' is there 2 times"):
        text.check_yaml_keys("data.yaml", yaml.compose("sets: [{names: {0: cat, 0: dog}}]"))
