import os
from pathlib import Path

import numpy as np
import pytest

from taskzoo.errors import DataError, UserError
from taskzoo.io import files

SUFFIXES = (".png", ".jpg")


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"x")


def listed(root):
    return [files.relative_name(file, root) for file in files.list_files(root, SUFFIXES)]


def test_order_is_natural_at_every_depth(tmp_path):
    names = [
        "a/2.png",
        "a/10.png",
        "b2/x.JPG",
        "B10/x.png",
        "f01.png",
        "f1.png",
        "f9.png",
        "f10.png",
        "²3.png",
    ]
    make(tmp_path, *reversed(names))
    assert listed(tmp_path) == names


def test_junk_is_passed_over(tmp_path):
    make(tmp_path, "a.png", ".DS_Store", "._a.png", "__MACOSX/a.png", "Thumbs.db", "notes.txt", "a.png.bak")
    make(tmp_path, ".ipynb_checkpoints/a-checkpoint.png", "@eaDir/a.png/thumb.jpg", "real.png/b.png")
    os.mkfifo(tmp_path / "pipe.png")
    assert listed(tmp_path) == ["a.png", "real.png/b.png"]
    assert files.list_folders(tmp_path) == [tmp_path / "real.png"]


@pytest.mark.parametrize("name", ["a b", "x[1]", "(a), b=c", "写真", "صورة", "é${x}", "*?", "\udcff"])
def test_any_name(name, tmp_path):
    make(tmp_path, f"{name}/{name}.png")
    assert listed(tmp_path / name) == [f"{name}.png"]
    assert files.name_inputs([tmp_path], SUFFIXES) == [(f"{name}/{name}", tmp_path / name / f"{name}.png")]


def test_home_trailing_slash_and_hidden_root(tmp_path, monkeypatch):
    make(tmp_path, ".data/a.png")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert files.list_files("~/.data/", SUFFIXES) == [tmp_path / ".data" / "a.png"]
    monkeypatch.chdir(tmp_path / ".data")
    assert listed(Path(".")) == ["a.png"]


def test_links_are_followed_but_loops_are_not(tmp_path):
    root = tmp_path / "data"
    make(tmp_path, "data/a/1.png", "elsewhere/2.png", "outside.png")
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    (root / "a" / "up").symlink_to(root)
    (root / "a" / "higher").symlink_to(tmp_path)
    (tmp_path / "elsewhere" / "back").symlink_to(root)
    (root / "self").symlink_to("self")
    (root / "broken.png").symlink_to("gone.png")
    assert listed(root) == ["a/1.png", "broken.png", "linked/2.png"]
    assert [folder.name for folder in files.list_folders(root)] == ["a", "linked"]


def test_a_link_to_a_folder_that_is_listed_anyway_adds_no_copies(tmp_path, caplog):
    make(tmp_path, "v1/a.png", "v2/a.png")
    (tmp_path / "latest").symlink_to("v2")
    (tmp_path / "v1" / "next").symlink_to("../v2")
    (tmp_path / "v2" / "previous").symlink_to("../v1")
    assert listed(tmp_path) == ["v1/a.png", "v2/a.png"]
    assert "3 link(s) to a folder that is read under its own name (latest, " in caplog.text


def test_our_own_output_is_read_only_when_named(tmp_path):
    make(tmp_path, "a.png", "out/a.png", f"out/{files.OUTPUT_MARKER}")
    assert listed(tmp_path) == ["a.png"]
    assert files.list_folders(tmp_path) == []
    assert listed(tmp_path / "out") == ["a.png"]


def test_a_folder_that_cannot_be_listed_is_named(tmp_path):
    with pytest.raises(DataError, match="nowhere: this folder cannot be listed"):
        files.list_files(tmp_path / "nowhere", SUFFIXES)


@pytest.mark.parametrize(
    ("names", "inputs", "stems"),
    [
        (["in/a.b.png", "in/sub/a.png"], ["in"], ["a.b", "sub/a"]),
        (["in/a.jpg", "in/a.png"], ["in"], ["a_jpg", "a_png"]),
        (["in/a.jpg", "in/a.png", "in/a_png.png"], ["in"], ["a_jpg", "a_png_2", "a_png"]),
        (["left/a.png", "right/a.png"], ["left", "right/a.png"], ["left/a", "right/a"]),
        (["1/in/a.png", "2/in/a.png"], ["1/in", "2/in"], ["a", "a_2"]),
        (["in/a.png"], ["in", "in/a.png", "in/../in"], ["a"]),
        (["in/scan.dat"], ["in/scan.dat"], ["scan"]),
    ],
)
def test_output_stems(names, inputs, stems, tmp_path):
    make(tmp_path, *names)
    named = files.name_inputs([tmp_path / each for each in inputs], SUFFIXES)
    assert named == [(stem, tmp_path / name) for stem, name in zip(stems, names, strict=True)]


@pytest.mark.parametrize("seed", range(20))
def test_stems_never_collide_even_where_case_is_ignored(seed, tmp_path):
    rng = np.random.default_rng(seed)
    parts = (["x/", "y/", "x/y/", "y/x/"], ["a", "A", "a_png", "a_2", "a_jpg"], [".png", ".jpg", ".PNG"])
    make(tmp_path, "x/a.png", "y/a.png", *("".join(map(rng.choice, parts)) for _ in range(25)))
    named = files.name_inputs([tmp_path / "x", tmp_path / "y"], SUFFIXES)
    assert len({stem.lower() for stem, _ in named}) == len(named) == len(listed(tmp_path))


def test_a_missing_input_is_named(tmp_path):
    with pytest.raises(UserError, match=r"input: .*gone does not exist"):
        files.name_inputs([tmp_path / "gone"], SUFFIXES)


@pytest.mark.parametrize("name", ["last.ckpt", "plain", "写" * 80 + ".png"])
def test_atomic_write_is_all_or_nothing(name, tmp_path):
    path = tmp_path / name
    with files.atomic_write(path) as temporary:
        temporary.write_text("old")
        assert temporary.name.endswith(path.suffix) and temporary.name.startswith(".") and not path.exists()
    with pytest.raises(KeyboardInterrupt), files.atomic_write(path, durable=False) as temporary:
        temporary.write_text("ne")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_only_our_partial_files_are_removed(tmp_path):
    make(tmp_path, "sub/keep.partial", "sub/.mine.partial.png")
    killed = files.atomic_write(tmp_path / "sub" / "last.ckpt")
    killed.__enter__().write_text("half")
    files.remove_partial_files(tmp_path)
    assert sorted(os.listdir(tmp_path / "sub")) == [".mine.partial.png", "keep.partial"]
