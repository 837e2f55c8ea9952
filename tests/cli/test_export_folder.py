"""`overwrite=true` replaces what an export wrote, and never the user's own files."""

import json
from types import SimpleNamespace

import pytest

from taskzoo.commands.export_folder import write_folder
from taskzoo.errors import UserError
from taskzoo.tasks.diffusion.diffusers_export import _forget_sources
from tests.runs import contents

FIRST = {"index.json": b"1", "unet/config.json": b"1", "vae/config.json": b"1"}
SECOND = {"unet/config.json": b"2", "scheduler/config.json": b"2"}


def put(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def export(files, output):
    write_folder(SimpleNamespace(export_folder=lambda _, folder: put(folder, files) or {}), "made up", output)
    return {name: data for name, data in contents(output).items() if name != "taskzoo.json"}


def test_added_files_stay_and_stale_ones_go(tmp_path):
    export(FIRST, tmp_path)
    put(tmp_path, mine := {"README.md": b"mine", "unet/notes.txt": b"mine", "unet/lora/a.bin": b"mine"})
    assert export(SECOND, tmp_path) == SECOND | mine
    assert not (tmp_path / "vae").exists()


@pytest.mark.parametrize(
    "name", ["unet/config.json", "vae/config.json", "scheduler/config.json", "scheduler"]
)
def test_an_edited_file_or_one_in_the_way_stops_it(name, tmp_path):
    export(FIRST, tmp_path)
    put(tmp_path, {name: b"mine"})
    before = contents(tmp_path)
    with pytest.raises(UserError, match=f"holds {name}, which may be your own"):
        export(SECOND, tmp_path)
    assert contents(tmp_path) == before


def test_notes_that_list_only_folders_delete_nothing(tmp_path):
    notes = json.dumps({"entries": ["unet", "vae", ".."]}).encode()
    put(tmp_path, FIRST | {"taskzoo.json": notes, "unet/notes.txt": b"mine"})
    with pytest.raises(UserError, match="holds vae/config.json"):
        export(SECOND, tmp_path)
    (tmp_path / "vae/config.json").unlink()
    assert export(SECOND, tmp_path) == SECOND | {"index.json": b"1", "unet/notes.txt": b"mine"}
    assert not (tmp_path / "vae").exists()


def test_a_diffusers_config_loses_the_folder_that_it_came_from(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=2).save_pretrained(tmp_path / "Quorvane")
    loaded = diffusers.AutoencoderKL.from_pretrained(str(tmp_path / "Quorvane"), low_cpu_mem_usage=False)
    loaded.save_pretrained(part := tmp_path / "out" / "vae")
    assert "Quorvane" in (part / "config.json").read_text()
    _forget_sources(tmp_path / "out")
    assert "Quorvane" not in (part / "config.json").read_text()
    assert diffusers.AutoencoderKL.from_pretrained(part, low_cpu_mem_usage=False).config.norm_num_groups == 2
