"""What a listing passes over is counted, and outputs get names that neither collide nor overflow."""

import os

import numpy as np
import pytest

from taskzoo.errors import DataError, UserError
from taskzoo.io import files, text
from taskzoo.io.images import IMAGE_SUFFIXES, read_image
from taskzoo.io.stems import fit_stems
from tests import image_forms as forms
from tests.io.test_files import make

DICOM = bytes(128) + b"DICM"
WITH_PREVIEW = ("{}.png", "{}.npy", "previews/{}.png")


def test_one_warning_counts_and_names_all_that_may_be_data(tmp_path, caplog):
    make(tmp_path, "a.png", *(f"phone/{index}.HEIC" for index in range(5)), "b.cr2", "c.nii.gz", "d.mp4")
    make(tmp_path, ".e.png", ".old/f.png", "out/g.png", f"out/{files.OUTPUT_MARKER}")
    make(tmp_path, "notes.txt", "LICENSE", "._a.png", ".git/HEAD", ".ipynb_checkpoints/a.png", "Thumbs.db")
    (tmp_path / "IM0001").write_bytes(DICOM)
    (tmp_path / "1.2.840.7").write_bytes(DICOM)
    (tmp_path / "moving.gif").write_bytes(forms.BAD["animated-gif"][0](forms.photo()))
    forms.GOOD["gif"](forms.photo()).save(tmp_path, "still")
    assert [file.name for file in files.list_files(tmp_path, IMAGE_SUFFIXES)] == ["a.png", "still.gif"]
    (message,) = caplog.messages
    assert sorted(message.removeprefix(f"{tmp_path}: passing over ").rstrip(".").split("; ")) == [
        "1 .cr2 file(s) (b.cr2)",
        "1 .mp4 file(s) (d.mp4)",
        "1 .nii.gz file(s) (c.nii.gz)",
        "1 animation(s) (moving.gif)",
        "1 folder(s) that taskzoo wrote (out)",
        "2 file(s) without a suffix (1.2.840.7, IM0001)",
        "2 hidden file(s) or folder(s) (.e.png, .old)",
        "5 .heic file(s) (phone/0.HEIC, phone/1.HEIC, phone/2.HEIC and 2 more)",
    ]


def test_a_plain_folder_is_listed_in_silence(tmp_path, caplog):
    make(tmp_path, "a.png", "b.jpg", "labels.json", "README", ".DS_Store")
    caplog.set_level("INFO")
    assert len(files.name_inputs([tmp_path], IMAGE_SUFFIXES)) == 2 and not caplog.messages


@pytest.mark.parametrize(
    ("start", "name"),
    [
        (DICOM, "a DICOM file"),
        (b"8BPS\0\1", "a Photoshop file"),
        (b"\0\0\0\x18ftypisom", "a video"),
        (b"\0\0\0\x18ftypcrx ", "a camera raw file"),
        (b"v/1\x01\2\0", "an OpenEXR image"),
        (b"\x93NUMPY\1\0", "a NumPy array"),
    ],
)
@pytest.mark.parametrize("read", [read_image, text.read_json, text.read_text])
def test_a_file_of_another_kind_is_called_what_it_is(read, start, name, tmp_path):
    (tmp_path / "file").write_bytes(start + bytes(range(256)))
    with pytest.raises(DataError, match=f"it is {name}") as error:
        read(tmp_path / "file")
    assert "damaged" not in str(error.value)


@pytest.mark.parametrize(
    ("stems", "fitted"),
    [
        (["previews/b", "b", "previews/c"], ["previews/b_2", "b", "previews/c"]),
        (["B", "Previews/b", "previews/b_2"], ["B", "Previews/b_3", "previews/b_2"]),
        (["a", "a.png/b", "a.npy/c"], ["a_2", "a.png/b", "a.npy/c"]),
        (["grid"], ["grid_2"]),
    ],
)
def test_outputs_give_way_to_those_of_other_inputs(stems, fitted, caplog):
    caplog.set_level("INFO")
    assert fit_stems(stems, WITH_PREVIEW, shared=["previews/grid.png"]) == fitted
    assert "1 output(s) get another name" in caplog.text


def test_a_folder_named_like_a_shared_file_is_refused():
    with pytest.raises(UserError, match="labels.json/a lies in a folder"):
        fit_stems(["labels.json/a"], shared=["labels.json"])


@pytest.mark.parametrize("seed", range(20))
def test_every_output_of_awkward_stems_can_be_written_once(seed, tmp_path):
    rng = np.random.default_rng(seed)
    folders = ["", "", "previews/", "previews/previews/", "a.png/", "a_flow.png/"]
    names = ["a", "A", "a_2", "a_flow", "x" * 251, "x" * 250 + "y", "写" * 83, "\udcff" * 251]
    stems = [rng.choice(folders) + rng.choice(names) for _ in range(30)]
    outputs = (*WITH_PREVIEW, "{}_flow.png")
    for stem in fit_stems(stems, outputs):
        for path in (tmp_path / output.format(stem).lower() for output in outputs):
            assert not path.exists()
            with files.atomic_write(path, durable=False) as temporary:
                temporary.touch()
    assert sum(len(names) for _, _, names in os.walk(tmp_path)) == len(stems) * len(outputs)


def test_a_name_is_shortened_only_if_it_must_be():
    assert fit_stems(["x" * 251]) == ["x" * 251]
    assert len(fit_stems(["x" * 251], ["{}_flow.png"])[0]) == 246


def test_the_partial_files_of_one_path(tmp_path):
    writers = [files.atomic_write(tmp_path / name) for name in ("a[1].png", "a[1].npy", "a1.png")]
    partials = [writer.__enter__() for writer in writers]
    for partial in partials:
        partial.touch()
    assert files.partial_files_of(tmp_path / "a[1].png") == partials[:1]
    assert files.partial_files_of(tmp_path / "gone" / "a.png") == []
