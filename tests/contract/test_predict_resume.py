"""`predict`, killed and repeated with `resume=auto`, leaves the files of an unbroken one."""

import itertools
import random

import pytest

from tests.runs import contents


def kill_at(output, moment):
    """Return a `patch` that kills the process when it opens, renames or removes its nth file in `output`."""
    return f"""
import itertools, os, signal, sys
touches = itertools.count(1)
def watch(event, arguments):
    if event in ("open", "os.rename", "os.remove") and str(arguments[0]).startswith({str(output)!r}):
        if next(touches) == {moment}:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(watch)
"""


@pytest.fixture
def arguments(weights, predict_arguments):
    return [f"weights={weights}", *predict_arguments, "trainer.accelerator=cpu", "data.val_batch_size=2"]


def test_kills_at_random_moments_change_nothing(task, arguments, cli, tmp_path):
    whole = tmp_path / "whole"
    parts = tmp_path / "parts"
    cli.run("predict", *arguments, f"output={whole}")
    moments = random.Random(task)
    command = ("predict", *arguments, f"output={parts}", "resume=auto")
    assert cli.start(*command, patch=kill_at(parts, moments.randint(2, 8))).wait().codes == [-9]
    for attempt in itertools.count(1):
        done = cli.start(*command, patch=kill_at(parts, moments.randint(8, 16) * attempt)).wait()
        if done.codes != [-9]:
            break
    assert done.codes == [0], done.output
    assert contents(parts) == contents(whole)
    written = {file: file.stat().st_mtime_ns for file in parts.rglob("*.*")}
    assert "from an earlier predict" in cli.run(*command).output
    assert written == {file: file.stat().st_mtime_ns for file in parts.rglob("*.*")}


@pytest.mark.slow
def test_a_kill_at_any_moment_changes_nothing(arguments, cli, tmp_path):
    whole = tmp_path / "whole"
    cli.run("predict", *arguments, f"output={whole}")
    for moment in itertools.count(1):
        parts = tmp_path / f"killed_at_{moment}"
        command = ("predict", *arguments, f"output={parts}", "resume=auto")
        if cli.start(*command, patch=kill_at(parts, moment)).wait().codes == [0]:
            break
        cli.run(*command)
        assert contents(parts) == contents(whole), moment
    assert moment > 10
