"""`predict resume=auto` loses nothing of the user's, and keeps nothing that is outdated."""

import json
import os
import shutil
from dataclasses import dataclass

import pytest

from taskzoo.commands.predict import predict
from taskzoo.core.items import Item
from taskzoo.engine.config.request import Request
from taskzoo.engine.configure import configure
from taskzoo.engine.run.journal import FOLDER, Journal
from taskzoo.errors import UserError
from tests.engine.test_predict_journal import WEIGHTS, visible, write_input
from tests.runs import contents

pytestmark = pytest.mark.filterwarnings("ignore:You have overridden")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_input(tmp_path, "a", 0)
    write_input(tmp_path, "b", 1)


def run(*keys, task="keypoints"):
    usual = (f"weights={WEIGHTS / task}.ckpt", "input=in", "output=out", "trainer.accelerator=cpu")
    predict(configure(Request.of("predict", [*usual, *keys])))


def correct(file):
    """Change one character, and leave the size and the time as they were."""
    status = file.stat()
    file.write_bytes(file.read_bytes()[:-1] + b"9")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def refused(tmp_path, words, *keys, **options):
    before = contents(tmp_path / "out")
    with pytest.raises(UserError, match=words):
        run("resume=auto", *keys, **options)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("name", ["labels.json", "dlc/labeled-data/images/CollectedData_taskzoo.csv"])
def test_corrected_labels_stay(tmp_path, name):
    drafts = "task.output_formats=[dlc]"
    run(drafts)
    written = (file := tmp_path / "out" / name).read_bytes()
    correct(file)
    (tmp_path / "out/keypoints.csv").write_text("shorter")
    corrected = contents(tmp_path / "out")
    run(drafts, "resume=auto")
    assert contents(tmp_path / "out") == corrected
    run(drafts, "resume=auto", "overwrite=true")
    assert file.read_bytes() == written

    correct(file)
    write_input(tmp_path, "c", 2)
    refused(tmp_path, f"changed after predict wrote them.*{file.name}", drafts)


@pytest.mark.parametrize("task", ["sr", "keypoints"])
def test_another_folder_with_the_same_names_replaces_nothing(tmp_path, task):
    run(task=task)
    shutil.copytree(tmp_path / "in", tmp_path / "other")  # even the sizes and times agree
    refused(tmp_path, "results for other inputs of the same names", "input=other", task=task)
    shutil.rmtree(tmp_path / "in")
    write_input(tmp_path, "a", 5)
    (tmp_path / "in").rename(tmp_path / "later")
    refused(tmp_path, "results for other inputs of the same names", "input=later", task=task)


def test_tables_keep_the_rows_of_inputs_that_are_gone(tmp_path):
    run()
    shutil.rmtree(tmp_path / "in")
    write_input(tmp_path, "c", 2)
    refused(tmp_path, "labels.json exists")


def test_a_moved_input_folder_goes_on_and_removed_inputs_keep_their_results(tmp_path):
    run(task="sr")
    before = (tmp_path / "out/b.png").stat().st_ino
    write_input(tmp_path, "c", 2)
    (tmp_path / "in/a.png").unlink()
    (tmp_path / "in").rename(tmp_path / "moved")
    kept = visible(tmp_path / "out")
    run("resume=auto", "input=moved", task="sr")
    assert kept.items() < visible(tmp_path / "out").items()
    assert (tmp_path / "out/b.png").stat().st_ino == before


@pytest.mark.parametrize("again", ["resume=auto", "overwrite=true"])
def test_a_shorter_video_leaves_no_old_frames(tmp_path, again):
    videos = pytest.importorskip("tests.videos")
    keys = ("input=clip.mp4", "task.output_formats=[coco]", "task.frames_to_correct=4")
    videos.save_video(tmp_path / "clip.mp4", videos.moving_frames(40))
    run(*keys)
    *_, last = sorted((tmp_path / "out/coco/images/clip").iterdir())
    mine = {"coco/images/clip/mine.png": b"mine"}
    if again == "overwrite=true":
        mine[f"coco/images/clip/{last.name}"] = b"painted over"
    for name, data in mine.items():
        (tmp_path / "out" / name).write_bytes(data)
    videos.save_video(tmp_path / "clip.mp4", videos.moving_frames(6))
    run(*keys, again)
    run(*keys, "output=new")
    assert visible(tmp_path / "out") == visible(tmp_path / "new") | mine


@dataclass(frozen=True)
class Measured(Item):
    spacing: tuple = ()


def write_result(journal, name, text="12.5"):
    journal.claim(f"{name}.txt")
    (journal.output / f"{name}.txt").write_text(text)
    return journal.add([name], [f"{name}.txt"], {})


def items_in(tmp_path, spacings=(1.0, 1.0)):
    return [
        Measured(name, name, (tmp_path / f"in/{name}.png",), (mm,))
        for name, mm in zip("ab", spacings, strict=True)
    ]


def test_a_corrected_spacing_or_file_of_the_task_is_predicted_again(tmp_path):
    (direction := tmp_path / "age.pt").write_text("1")

    def journal(*spacings):
        return Journal(tmp_path / "out", {}, items_in(tmp_path, spacings), [direction])

    first = journal(0.5, 0.5)
    first.finish([write_result(first, name) for name in "ab"], [])
    assert journal(0.5, 0.5).earlier(overwrite=False).is_finished
    earlier = journal(0.5, 0.25).earlier(overwrite=False)
    assert (earlier.names, list(earlier.replaceable)) == ({"a"}, ["b.txt"])
    direction.write_text("2")
    assert not journal(0.5, 0.5).earlier(overwrite=False).names


def test_a_table_that_was_corrected_before_the_command_was_killed_stays(tmp_path):
    killed = Journal(tmp_path / "out", {}, items_in(tmp_path))
    write_result(killed, "a")
    killed.claim("table.csv")
    (tmp_path / "out/table.csv").write_text("12.5")
    killed.claim("long_video.mp4")
    earlier = Journal(tmp_path / "out", {}, items_in(tmp_path)).earlier(overwrite=False)
    assert earlier.may_replace(tmp_path / "out", "table.csv")
    correct(tmp_path / "out/table.csv")
    assert not earlier.may_replace(tmp_path / "out", "table.csv")
    with pytest.raises(UserError, match="table.csv"):
        Journal(tmp_path / "out", {}, items_in(tmp_path)).earlier(overwrite=False)


def test_a_journal_without_digests_resumes_and_guards_what_is_newer_than_it(tmp_path):
    def journal():
        return Journal(tmp_path / "out", {"seed": 0, "task.later_key": 1}, items_in(tmp_path))

    (tmp_path / "out" / FOLDER).mkdir(parents=True)
    lines = [{"settings": {"seed": 0}, "listing": journal().listing}]
    for name in "ab":
        (tmp_path / f"out/{name}.txt").write_text("12.5")
        status = (tmp_path / f"in/{name}.png").stat()
        step = {"inputs": {name: f"{status.st_size}:{status.st_mtime_ns}"}, "files": {f"{name}.txt": 4}}
        lines += [{"claim": f"{name}.txt"}, {"step": step | {"records": ""}}]
    part = tmp_path / "out" / FOLDER / f"{journal().listing}.0123abcd.jsonl"
    part.write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert journal().earlier(overwrite=False).names == {"a", "b"}
    os.utime(tmp_path / "in/b.png", (1, 1))
    assert list(journal().earlier(overwrite=False).replaceable) == ["b.txt"]
    os.utime(tmp_path / "out/b.txt", (part.stat().st_mtime + 1,) * 2)
    with pytest.raises(UserError, match="changed after predict wrote them"):
        journal().earlier(overwrite=False)
    os.utime(tmp_path / "in/a.png", (1, 1))
    with pytest.raises(UserError, match="other inputs"):
        journal().earlier(overwrite=False)


def test_a_corrected_spacing_table_is_noticed(tmp_path):
    inodes = []
    for mm in (0.5, 0.5, 0.25):
        (tmp_path / "mm.csv").write_text(f"FileHash,PhysicalDeltaX,PhysicalDeltaY\na,{mm},{mm}\nb,0.5,0.5\n")
        run("data.spacing_file=mm.csv", "resume=auto")
        inodes.append((tmp_path / "out/lengths.csv").stat().st_ino)
    assert inodes[0] == inodes[1] != inodes[2]


def test_a_shorter_series_leaves_no_results_for_its_lost_steps(tmp_path):
    series = tmp_path / "winds.nc"
    for steps in ("012", "0"):
        series.write_text(steps)
        journal = Journal(tmp_path / "out", {}, [Item(step, "winds", (series,)) for step in steps])
        earlier = journal.earlier(overwrite=False)
        journal.finish([write_result(journal, step) for step in steps], [], earlier)
    assert list(visible(tmp_path / "out")) == ["0.txt"]
