"""A command replaces and deletes nothing of the user's in the folder that `run_dir` names."""

import pytest

from taskzoo.engine.run.folder import OWN_FILES, claimed_folder
from taskzoo.errors import UserError
from taskzoo.io.files import OUTPUT_MARKER
from taskzoo.tasks.inversion.demo import free_demo_file
from tests.runs import contents


@pytest.mark.parametrize("resuming", [False, True])
@pytest.mark.parametrize("name", ["split.json", "env.json", "curves.png", "result.json", "previews/a.png"])
def test_a_users_file_of_one_of_our_names_stops_the_command(tmp_path, name, resuming):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("[1, 2]")
    with pytest.raises(UserError, match="Choose a new folder"), claimed_folder(tmp_path, "sr", resuming):
        pass
    assert contents(tmp_path) == {name: b"[1, 2]"}


def test_commands_write_no_other_names_and_leave_the_users_files(cli, tmp_path):
    mine = {"notes.txt": b"mine", "export/.big.0123abcd.partial.onnx": b"being written"}
    weights = f"weights={tmp_path}/train/checkpoints/last.ckpt"
    tiny = ("task=sr", "preset=tiny")
    for command, keys in (("train", tiny), ("eval", [weights]), ("check", tiny)):
        (tmp_path / command / "export").mkdir(parents=True)
        for name, data in mine.items():
            (tmp_path / command / name).write_bytes(data)
        cli.run(command, *keys, f"run_dir={tmp_path / command}", curves=True)
        found = contents(tmp_path / command)
        assert mine.items() < found.items()
        written = {name.partition("/")[0] for name in found.keys() - mine.keys()}
        assert written <= {*OWN_FILES, OUTPUT_MARKER, f"{command}.log"}


def test_a_run_that_was_killed_as_it_began_starts_again(tmp_path):
    left = [OUTPUT_MARKER, "overrides.yaml", "split.json"]
    for name in (*left, ".config.0123abcd.partial.yaml"):
        (tmp_path / name).touch()
    with claimed_folder(tmp_path, "sr", resuming=True):
        assert sorted(contents(tmp_path)) == left


def test_a_mistake_leaves_no_mark_that_would_hide_the_users_folder(tmp_path):
    (tmp_path / "photo.png").touch()
    with pytest.raises(UserError), claimed_folder(tmp_path, "sr"):
        raise UserError("a mistake")
    assert list(contents(tmp_path)) == ["photo.png"]


def test_the_demo_generator_takes_a_free_name(tmp_path):
    free_demo_file(tmp_path).touch()
    assert free_demo_file(tmp_path).name == "demo_generator_2.pt"
