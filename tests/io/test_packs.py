"""Members of shards, parquet and LMDB list, stat and open as files do."""

import gzip
import io
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

import numpy as np
import pytest
import tifffile

from taskzoo.errors import DataError, UserError
from taskzoo.io.files import file_hash, list_files, name_inputs, relative_name
from taskzoo.io.images import IMAGE_SUFFIXES, probe_image, read_pixels
from taskzoo.io.images.stacks import probe_stack
from taskzoo.io.packs import caption_of, class_of, index
from taskzoo.io.packs.entries import safe_name
from tests.packs import (
    WRITERS,
    png,
    two_classes,
    write_lmdb,
    write_loose,
    write_parquet,
    write_shards,
    write_table,
    write_tar,
)


def listed(root):
    return {relative_name(file, root): file for file in list_files(root, IMAGE_SUFFIXES)}


@pytest.mark.parametrize("kind", ["shards", "parquet", "set.lmdb"])
def test_a_pack_gives_the_names_order_and_bytes_of_its_loose_files(tmp_path, kind):
    files = two_classes() | {"cat/large.png": png(99, 400), "dog/café 1.png": png(98)}
    loose, members = (listed(WRITERS[each](tmp_path / each, files)) for each in ("loose", kind))
    assert list(members) == list(loose)
    for name, member in pickle.loads(pickle.dumps(members)).items():
        assert relative_name(member, tmp_path / kind) == name
        assert member.read_bytes() == files[name]
        assert member.stat().st_size == len(files[name])
        assert file_hash(member) == file_hash(loose[name])
        assert np.array_equal(read_pixels(member), read_pixels(loose[name]))
        assert member.is_file() and not member.with_stem("other").exists()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda name: members[name].read_bytes(), files)) == list(files.values())


def test_classes_and_captions_come_along(tmp_path):
    fields = {"a.png": {"cls": 3, "txt": "ein Bär\n"}, "b.hr.png": {"json": {"label": "x", "caption": "two"}}}
    files = {name: png(number) for number, name in enumerate([*fields, "c.png"])}
    members = listed(write_shards(tmp_path / "shards", files, fields=lambda name: fields.get(name, {})))
    found = [(class_of(each), caption_of(each)) for each in members.values()]
    assert found == [("3", "ein Bär"), ("x", "two"), (None, None)]

    rows = [{"jpg": png(label + 1), "label": label, "text": [f"number {label}", "more"]} for label in (1, -1)]
    table = write_table(tmp_path / "set.parquet", rows, {"label": {"names": ["cat", "hot/dog"]}})
    found = {name: (class_of(each), caption_of(each)) for name, each in listed(table).items()}
    assert found == {"000001.png": (None, "number -1"), "hot_dog/000000.png": ("hot/dog", "number 1")}


def test_series_of_shards_are_folders_and_repeated_keys_take_their_shard(tmp_path):
    for number, name in enumerate(["set-train-0", "set-train-1", "set-val-0"]):
        write_tar(tmp_path / f"{name}.tar", {f"cat/{number % 2}.png": png(number)})
    assert list(listed(tmp_path)) == ["train/cat/0.png", "train/cat/1.png", "val/cat/0.png"]
    write_tar(tmp_path / "set-train-2.tar", {"./cat/0.png": png(3)})
    members = listed(tmp_path)
    assert len({member.read_bytes() for member in members.values()}) == 4
    assert members["train/cat/set-train-2.tar/0.png"].read_bytes() == png(3)


def test_loose_images_count_before_an_archive_unless_they_only_illustrate_it(tmp_path, caplog):
    write_tar(tmp_path / "a-0.tar", {"1.png": png(1)})
    write_loose(tmp_path, {"cover.png": png(0)})
    assert list(listed(tmp_path)) == ["cover.png"]
    assert "1 .tar file(s)" in caplog.text
    write_tar(tmp_path / "a-1.tar", {"2.png": png(2), "._2.png": b"junk", "clip.mp4": b"video"})
    assert list(listed(tmp_path)) == ["1.png", "2.png"]
    assert "(cover.png)" in caplog.text and "(a-1.tar/clip.mp4)" in caplog.text


def test_packs_of_metadata_change_no_name(tmp_path):
    write_tar(tmp_path / "images-0.tar", {"1.png": png(1)})
    write_tar(tmp_path / "notes.tar", {"1.txt": b"a note"})
    (tmp_path / "images-0.parquet").write_bytes(b"is not opened")
    assert list(listed(tmp_path)) == ["1.png"]


HOSTILE = [
    "../x.png",
    "/tmp/y.png",
    "a/../../z.png",
    "C:\\w.png",
    "..\\v.png",
    "a//b.png",
    "%2E./x.png",
    "a\nb.png",
]


@pytest.mark.parametrize("kind", ["tar", "parquet", "lmdb"])
def test_no_members_name_leads_anywhere(tmp_path, kind, caplog):
    files = {name: png(number) for number, name in enumerate(HOSTILE)}
    outside = write_loose(tmp_path, {"x.png": png(50)}) / "x.png"
    pack = tmp_path / f"set.{kind}"
    if kind == "tar":
        write_tar(pack, files | {"link.png": outside})
    elif kind == "lmdb":
        write_lmdb(pack, files)
    else:
        write_table(pack, [{"image": {"bytes": data, "path": name}} for name, data in files.items()])
    named = name_inputs([pack], IMAGE_SUFFIXES)
    assert sorted(file.read_bytes() for _, file in named) == sorted(files.values())
    assert len({stem for stem, _ in named}) == len(files)
    for stem, file in named:
        assert Path(os.path.normpath(tmp_path / "out" / stem)).is_relative_to(tmp_path / "out")
        assert file.resolve().is_relative_to(pack) and not os.path.exists(file)
    assert ("link(s) in a pack" in caplog.text) == (kind == "tar")


def test_any_name_is_made_safe_without_loss():
    random = np.random.default_rng(0)
    for _ in range(2000):
        name = "".join(random.choice([*"./\\:%a2E\n", "..", "\udc80"], random.integers(1, 8)))
        safe = safe_name(name)
        assert unquote(safe, errors="surrogateescape") == name
        assert not {"", ".", ".."} & set(safe.split("/")) and not PureWindowsPath(safe).anchor


def test_the_path_in_a_row_without_bytes_is_not_read(tmp_path):
    row = {"image": {"bytes": None, "path": str(write_loose(tmp_path, {"x.png": png(0)}) / "x.png")}}
    with pytest.raises(UserError, match="holds the paths of images, and not their bytes"):
        listed(write_table(tmp_path / "a.parquet", [row]))
    members = listed(
        write_table(tmp_path / "b.parquet", [row, {"image": {"bytes": png(1), "path": "y.png"}}])
    )
    with pytest.raises(DataError, match=r"b\.parquet/x\.png: the file is empty"):
        probe_image(members["x.png"])


def test_a_shard_that_is_cut_off_anywhere_is_refused(tmp_path):
    whole = write_tar(tmp_path / "whole.tar", two_classes(3)).read_bytes()
    end = -(-len(whole.rstrip(b"\0")) // 512) * 512
    for size in [*range(0, end + 512, 256), 100]:
        (tmp_path / f"{size}.tar").write_bytes(whole[:size])
        with pytest.raises(UserError, match=rf"{size}\.tar: the file is (cut off|empty)"):
            listed(tmp_path / f"{size}.tar")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (gzip.compress, "Decompress it"),
        (lambda data: data + data, "joined into one"),
        (lambda data: data[:1536] + b"x" + data[1537:], "cut off or damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_other_faults_of_a_shard_are_named(tmp_path, change, cause):
    shard = write_tar(tmp_path / "a.tar", two_classes(3))
    shard.write_bytes(change(shard.read_bytes()))
    with pytest.raises(UserError, match=cause):
        listed(tmp_path)


def test_a_name_twice_in_one_shard_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"holds a\.png more than once"):
        listed(write_tar(tmp_path / "a.tar", [("a.png", png(0)), ("a.png", png(1))]))


@pytest.mark.parametrize(
    ("kind", "name"), [("parquet", "train-00001-of-00002.parquet"), ("set.lmdb", "data.mdb")]
)
def test_other_packs_that_are_cut_off_are_refused(tmp_path, kind, name):
    file = WRITERS[kind](tmp_path / kind, two_classes()) / name
    os.truncate(file, file.stat().st_size // 2)
    with pytest.raises(UserError, match=f"{name}: the file is cut off"):
        listed(tmp_path / kind)


def test_an_index_is_built_once_and_again_when_its_pack_changes(tmp_path, monkeypatch):
    built = []
    build = index._build
    monkeypatch.setattr(index, "_build", lambda pack, flat: built.append(pack) or build(pack, flat))
    monkeypatch.setenv("TASKZOO_CACHE_DIR", str(tmp_path / "cache"))
    root = write_parquet(tmp_path / "set", two_classes())
    listed(root)
    index.index_of.cache_clear()
    assert listed(root)["cat/0.png"].read_bytes() == png(0)
    assert len(built) == 2
    write_parquet(root, two_classes() | {"cat/0.png": png(77, 20)})
    assert listed(root)["cat/0.png"].read_bytes() == png(77, 20)
    assert len(list((tmp_path / "cache").rglob("*.bytes"))) == 2


def test_parquet_that_the_cache_cannot_hold_is_refused_before_any_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setenv("TASKZOO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TASKZOO_CACHE_GB", "0.00002")  # room for one of the two files
    with pytest.raises(UserError, match=r"Unpacking the parquet files in .*TASKZOO_CACHE_GB"):
        listed(write_parquet(tmp_path / "set", two_classes()))
    assert not list((tmp_path / "cache").rglob("*.bytes"))


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_stack_in_a_shard_is_read_by_plane(tmp_path, compression):
    planes = np.random.default_rng(0).integers(0, 2**16, (5, 200, 200), np.uint16)
    tifffile.imwrite(stream := io.BytesIO(), planes, imagej=True, compression=compression)
    (member,) = listed(write_tar(tmp_path / "a.tar", {"stack.tif": stream.getvalue()})).values()
    assert np.array_equal(probe_stack(member).read(3)[..., 0], planes[3])
