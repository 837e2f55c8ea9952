"""What `predict resume=auto` repeats, keeps and refuses."""

import shutil

import numpy as np
import pytest
from PIL import Image

from taskzoo.core.items import Item
from taskzoo.core.outputs import OutputFolder
from taskzoo.engine.run.journal import Journal
from taskzoo.errors import UserError
from tests.runs import ROOT, contents

pytestmark = pytest.mark.xdist_group("journal")

WEIGHTS = ROOT / "tests" / "fixtures" / "format2"
PREDICT = (
    "predict",
    f"weights={WEIGHTS / 'keypoints.ckpt'}",
    "input=in",
    "output=out",
    "trainer.accelerator=cpu",
)
STOP_IN_THIRD = """
import os, signal
from taskzoo.tasks.keypoints import Keypoints
original = Keypoints.infer
def infer(task, batch):
    if batch.name == ["2"]:
        os.kill(os.getpid(), signal.SIGTERM)
    return original(task, batch)
Keypoints.infer = infer
"""


def write_input(folder, name, seed):
    (folder / "in").mkdir(exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (40, 40), dtype=np.uint8)
    Image.fromarray(pixels).save(folder / "in" / f"{name}.png")


@pytest.fixture(scope="module")
def stopped(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    for index in range(4):
        write_input(folder, index, index)
    done = cli.start(*PREDICT, "data.val_batch_size=1", cwd=folder, patch=STOP_IN_THIRD).wait()
    assert done.codes == [143] and "resume=auto" in done.output, done.output
    return folder


@pytest.fixture
def project(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "copy")


def visible(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".")}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_only_the_rest_is_written_and_the_tables_are_whole(ranks, project, cli):
    first = (project / "out" / "0_overlay.png").stat().st_ino
    assert "Add resume=auto" in cli.fails(*PREDICT, cwd=project)
    assert "Wrote 2 result(s)" in cli.run(*PREDICT, "resume=auto", cwd=project, ranks=ranks).output
    assert (project / "out" / "0_overlay.png").stat().st_ino == first
    cli.run(*PREDICT, "output=new", cwd=project)
    assert visible(project / "out") == visible(project / "new")


def test_changed_and_added_inputs_and_cut_outputs_are_predicted_again(project, cli):
    write_input(project, 0, 7)
    write_input(project, 4, 8)
    (project / "out" / "1_overlay.png").write_bytes(b"")
    assert "Wrote 5 result(s)" in cli.run(*PREDICT, "resume=auto", cwd=project).output
    cli.run(*PREDICT, "output=new", cwd=project)
    assert visible(project / "out") == visible(project / "new")


def test_results_of_other_settings_are_not_mixed_in(project, cli):
    other = (*PREDICT, "resume=auto", "task.min_confidence=0.9")
    before = contents(project / "out")
    assert "another task.min_confidence" in cli.fails(*other, cwd=project)
    assert contents(project / "out") == before
    assert "Wrote 4 result(s)" in cli.run(*other, "overwrite=true", cwd=project).output


def test_resuming_never_overwrites_a_file_that_predict_did_not_write(project, cli):
    (project / "out" / "3_overlay.png").write_text("mine")
    assert "3_overlay.png exists" in cli.fails(*PREDICT, "resume=auto", cwd=project)
    assert (project / "out" / "3_overlay.png").read_text() == "mine"


class Findings:
    """Only running code could restore one."""


def test_a_record_that_is_not_plain_is_made_again_and_never_unpickled(tmp_path):
    items = [Item(name, name, ()) for name in "ab"]
    journal = Journal(tmp_path, {}, items)
    journal.add(["a"], [], {"a": Findings()})
    journal.add(["b"], [], {"b": {"x": 1.5}})
    earlier = Journal(tmp_path, {}, items).earlier(overwrite=False)
    assert (earlier.names, earlier.records) == ({"b"}, {"b": {"x": 1.5}})


def test_commands_with_other_inputs_share_a_folder(tmp_path):
    left, right = ([Item(f"{side}{index}", side, ()) for index in range(2)] for side in "lr")
    Journal(tmp_path, {"seed": 0}, left).add(["l0"], [], {})
    other = Journal(tmp_path, {"seed": 1}, right)
    other.finish([other.add(["r0", "r1"], [], {})], [])
    assert Journal(tmp_path, {"seed": 0}, left).earlier(overwrite=False).names == {"l0"}


def test_one_result_never_replaces_another(tmp_path):
    folder = OutputFolder(tmp_path, overwrite=True)
    folder.path("a.png").touch()
    with pytest.raises(UserError, match="two results"):
        folder.path("a.png")
