"""Captions as people save them."""

import csv
import io
import json
import random
import tarfile
import unicodedata

import pytest

from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.errors import UserError
from tests.keypoints_data import save_image

AWKWARD = [
    "007",
    "no",
    "${x}",
    "???",
    "=1+1",
    "../a",
    'a "big" cat, asleep; 2',
    "two\nlines",
    "café 🐈",
    "<html>",
    "",
]
NAMES = [f"{'ab'[index % 2]}/é {chr(97 + index)}.png" for index in range(len(AWKWARD))]
WANTED = {name: (caption,) for name, caption in zip(NAMES, AWKWARD, strict=True)}


@pytest.fixture
def root(tmp_path):
    for index, name in enumerate(NAMES):
        save_image(tmp_path / name, 8, 8, index)
    return tmp_path


def read(root, **args):
    items = DiffusionData(root=root, condition="text", image_size=8, **args).find_usable().items["train"]
    return {item.name: item.captions for item in items}


def json_lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def table(header=("file_name", "text"), names=NAMES, **options):
    csv.writer(text := io.StringIO(newline=""), **options).writerows(
        [header, *zip(names, AWKWARD, strict=True)]
    )
    return text.getvalue()


ROWS = [
    {"file_name": name, "text": caption, "score": 5} for name, caption in zip(NAMES, AWKWARD, strict=True)
]
AS_ON_WINDOWS = [".\\" + unicodedata.normalize("NFD", name).upper().replace("/", "\\") for name in NAMES]
TABLES = {
    "jsonl": json_lines(ROWS).encode(),
    "jsonl from PowerShell": (json_lines(ROWS, ensure_ascii=False) + "\n")
    .replace("\n", "\r\n")
    .encode("utf-16"),
    "jsonl joined": b"".join(json_lines([row]).encode("utf-8-sig") for row in ROWS),
    "csv": table().encode(),
    "csv from Excel": ("sep=;\r\n" + table(("File Name", "Caption"), delimiter=";")).encode("utf-8-sig"),
    "csv with other spellings": table(names=AS_ON_WINDOWS, quoting=csv.QUOTE_ALL).encode(),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_gives_its_captions_unchanged(root, kind):
    (root / f"metadata.{kind.split()[0]}").write_bytes(TABLES[kind])
    assert read(root) == WANTED


def test_a_parquet_table_does_too(root):
    parquet = pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pytest.importorskip("pyarrow").Table.from_pylist(ROWS), root / "metadata.parquet")
    assert read(root) == WANTED


@pytest.mark.parametrize("seed", range(4))
def test_sidecars_do_in_any_naming_and_encoding(root, seed):
    draw = random.Random(seed).choice
    for name, (caption,) in WANTED.items():
        text = (draw(["", " "]) + caption + draw(["", "\n", "\n\n"])).replace("\n", draw(["\n", "\r\n"]))
        sidecar = draw([name, name.removesuffix(".png")]) + draw([".txt", ".TXT", ".caption"])
        (root / sidecar).write_bytes(text.encode(draw(["utf-8", "utf-8-sig", "utf-16"])))
    assert read(root) == WANTED


@pytest.mark.parametrize(
    ("caption", "encoding"), [("café", "cp1252"), ("кошка", "cp1251"), ("猫", "shift_jis")]
)
def test_a_sidecar_in_a_regional_encoding_is_not_guessed_at(root, caption, encoding):
    for name in NAMES:
        (root / name).with_suffix(".txt").write_bytes(caption.encode(encoding))
    with pytest.raises(UserError, match="regional encoding. Save it as UTF-8"):
        read(root)


def test_tables_in_subfolders_may_give_several_captions_and_samples_draw_from_them(root, caplog):
    name = NAMES[0].removeprefix("a/")
    rows = [
        {"file_name": name, "text": ["one", "two"]},
        {"file_name": name, "text": 1.5},
        {"file_name": "gone.png"},
    ]
    (root / "a/metadata.jsonl").write_text(json_lines(rows).replace("1.5", "1.50"))
    data = DiffusionData(root=root, condition="text", image_size=8, on_error="skip")
    (item,) = data.find_usable().items["train"]
    assert {data.load(item, seed, train=True).caption for seed in range(30)} == {"one", "two", "1.50"}
    assert "1 row(s) name no image there: gone.png" in caplog.text


def test_a_choice_settles_what_is_ambiguous(root):
    (root / "metadata.jsonl").write_text(json_lines(row | {"prompt": "other"} for row in ROWS))
    with pytest.raises(UserError, match="several columns.*data.captions=NAME, from: text, score, prompt"):
        read(root)
    assert read(root, captions="text") == WANTED
    (root / "metadata.jsonl").write_bytes(TABLES["jsonl"])
    (root / NAMES[0]).with_suffix(".txt").write_text("tags")
    with pytest.raises(UserError, match="different captions in é a.txt and metadata.jsonl"):
        read(root)
    assert read(root, captions=".txt", on_error="skip") == {NAMES[0]: ("tags",)}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("notes.md", "none", "has no caption. Add a .txt file"),
        ("metadata.jsonl", json_lines(ROWS)[:-9], "line 11 is not one JSON object"),
        ("metadata.jsonl", json.dumps(ROWS), "line 1 is not one JSON object"),
        (
            "metadata.jsonl",
            '{"file_name": "a.png", "text": {"en": "a"}}',
            "in row 1, file_name and text must be text",
        ),
        ("metadata.csv", "name,text\na.png,cat", "no column file_name"),
        ("metadata.csv", "file_name,words\na.png,cat", "data.captions=NAME, from: words"),
        ("metadata.csv", "file_name,text\na.png,a cat, asleep", "line 2 has 3 cell"),
    ],
)
def test_a_mistake_is_named(root, name, text, message):
    (root / name).write_text(text)
    with pytest.raises(UserError, match=message):
        read(root)


def test_a_shard_gives_its_members_captions(root, tmp_path_factory):
    for name, (caption,) in WANTED.items():
        (root / name).with_suffix(".txt").write_text(caption, encoding="utf-8")
    with tarfile.open(shard := tmp_path_factory.mktemp("shards") / "0.tar", "w") as archive:
        for folder in "ab":
            archive.add(root / folder, folder)
    assert read(shard) == read(shard.parent) == WANTED
