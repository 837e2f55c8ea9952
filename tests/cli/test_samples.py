import sys

import pytest

from taskzoo.samples import photos
from taskzoo.samples.__main__ import main


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["samples", *map(str, arguments)])
    main()


def test_a_sample_gets_a_folder_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(monkeypatch, "photos")
    assert [each.name for each in tmp_path.iterdir()] == ["photos"]
    counts = {each.name: len(list(each.iterdir())) for each in (tmp_path / "photos").iterdir()}
    assert counts == {"train": 12, "new": 3}


def test_an_existing_folder_is_refused_and_left_alone(tmp_path, monkeypatch, capsys):
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        run(monkeypatch, "photos", tmp_path)
    assert f"{tmp_path} exists" in capsys.readouterr().err
    assert [each.name for each in tmp_path.iterdir()] == ["mine.txt"]


def test_a_sample_that_fails_leaves_nothing_behind(tmp_path, monkeypatch, capsys):
    def write_half(folder):
        (folder / "first.png").touch()
        raise OSError("No space left on device")

    monkeypatch.setattr(photos, "write", write_half)
    with pytest.raises(SystemExit, match="2"):
        run(monkeypatch, "photos", tmp_path / "photos")
    assert "No space left" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
