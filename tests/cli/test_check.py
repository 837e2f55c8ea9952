import re
import shutil
from pathlib import Path

import pytest

import taskzoo
from taskzoo.io.images import read_pixels
from tests.image_forms import BAD, GOOD, photo

TASKS = sorted(file.stem for file in (Path(taskzoo.__file__).parent / "conf" / "task").glob("*.yaml"))
SMALL = ("task=sr", "data.patch_size=8", "data.normalise=range", "count=4")


def photos(folder, count, form="png-rgb-8", start=0):
    seeds = range(start, start + count)
    return [GOOD[form](photo(20 + seed, 40, seed)).save(folder, f"{form}_{seed}") for seed in seeds]


def spoil(folder, *cases):
    for case in cases:
        (folder / f"{case}.png").write_bytes(BAD[case][0](photo()))


@pytest.mark.parametrize("task", TASKS)
def test_every_demo_passes_and_gets_a_sheet(task, cli, tmp_path):
    done = cli.run("check", f"task={task}", "preset=tiny", f"run_dir={tmp_path}", "count=4")
    assert done.output.startswith(f"task {task} | preset tiny")
    assert (
        "Training: " in done.output and "Validation: " in done.output and "No problems found." in done.output
    )
    assert read_pixels(tmp_path / "samples.png").std() > 10


def test_counts_facts_and_identical_files(cli, tmp_path):
    root = tmp_path / "my data [v=2]"
    first, *_ = photos(root / "train", 7) + photos(root / "train", 2, "tiff-grey-16", start=7)
    photos(root / "val", 2, start=20)
    # Same size and same middle as a training file, but other bytes.
    for split, last in (("train", b"a"), ("val", b"b")):
        (root / split / "near.png").write_bytes(GOOD["png-rgb-16"](photo(21, 99)).data + last)
    (root / "test").mkdir()
    for split in ("val", "test"):
        shutil.copy(first, root / split / "copy.png")
    before = sorted(root.rglob("*"))
    output = cli.run("check", *SMALL, f"data.root={root}/", "data.num_workers=2", cwd=tmp_path).output
    for expected in (
        r"Training: 10 sample\(s\)\n  size .* and 7 more; from 40 x 20 to 99 x 21",
        r"depth +8 bits \(7\), 16 bits \(3\)",
        r"colour +RGB \(8\), grey \(2\)",
        r"Validation: 3 sample\(s\), without 1 that are trained on\n",
        r"Warning: 1 sample\(s\) are not scored.*: val/copy.png",
        r"Warning: 1 test sample\(s\) are trained on.*\n.*test/copy.png",
        "sample 14/14",
    ):
        assert re.search(expected, output), output
    (folder,) = (tmp_path / "runs" / "sr").glob("*_check")
    assert "copy.png" in (folder / "check.log").read_text() and (folder / "samples.png").is_file()
    assert sorted(root.rglob("*")) == before


def test_every_problem_is_listed_once_and_decides_the_exit_status(cli, tmp_path):
    photos(tmp_path, 10)
    spoil(tmp_path, *BAD)
    output = cli.fails("check", *SMALL, f"data.root={tmp_path}", f"run_dir={tmp_path / 'report'}")
    listed = Path(re.search("Each in full: (.*)", output)[1]).read_text()
    for case, (_, message) in BAD.items():
        assert len(re.findall(rf"/{case}\.png: .*{message}", listed)) == 1, (case, listed)
        assert re.search(message, output), (case, output)
    assert f"Training would stop on the {len(BAD)} problem(s)" in output
    output = cli.run(
        "check", *SMALL, f"data.root={tmp_path}", "data.on_error=skip", "data.val_fraction=0.5"
    ).output
    assert f"{len(BAD)} problem(s):" in output and "would skip" in output


def test_data_that_cannot_be_split_is_still_surveyed(cli, tmp_path):
    photos(tmp_path, 1)
    spoil(tmp_path, "empty")
    output = cli.fails("check", *SMALL, f"data.root={tmp_path}", "data.on_error=skip")
    assert all(
        part in output for part in ("Training: 1 sample", "empty.png", "Training would stop.", "one source")
    )


def test_skipping_does_not_excuse_an_unreadable_split(cli, tmp_path):
    photos(tmp_path / "train", 2)
    (tmp_path / "val").mkdir()
    spoil(tmp_path / "val", "png-altered")
    output = cli.fails("check", *SMALL, f"data.root={tmp_path}", "data.on_error=skip")
    assert "no validation sample can be read" in output


def test_limits_reach_the_check(cli, tmp_path):
    photos(tmp_path, 5)
    output = cli.fails("check", *SMALL, f"data.root={tmp_path}", "limits.max_pixels=900")
    assert output.count("more than limits.max_pixels=900") == 2


def test_a_missing_folder_leaves_nothing_behind(cli, tmp_path):
    assert "does not exist" in cli.fails("check", *SMALL, "data.root=nowhere", cwd=tmp_path)
    assert not list(tmp_path.rglob("*_check"))


def test_a_tasks_key_without_effect_is_refused_as_in_training(cli, tmp_path):
    keys = ("task=sr", "preset=tiny", "count=0", "data.num_workers=0", "task.tile_overlap=4")
    output = cli.fails("check", *keys, "task.tile=null", cwd=tmp_path)
    assert "Training would stop. task.tile_overlap=4 has no effect" in output
    assert "No problems found." in cli.run("check", *keys, "task.tile=16", cwd=tmp_path).output
