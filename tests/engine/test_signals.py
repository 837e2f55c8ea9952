"""Signals at any moment of a command, and children that outlive no parent."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from taskzoo.core import signals
from taskzoo.engine.distributed.processes import PARENT_VARIABLE
from tests.runs import ROOT, TINY, during_step, signal_in_step
from tests.slurm import while_listing

RUN = (*TINY, "trainer.max_steps=3", "trainer.limit_val_batches=1", "trainer.accelerator=cpu")

SIGNAL_AT_THE_FIRST_LIBRARY = """
import os, runpy, signal, sys
def audit(event, arguments):
    if event == "import" and arguments[0].partition(".")[0] not in (*sys.stdlib_module_names, "taskzoo", "org"):
        os.kill(os.getpid(), signal.{name})
sys.addaudithook(audit)
runpy.run_path({script!r}, run_name="__main__")
"""


@pytest.mark.parametrize(
    ("name", "status"), [("SIGUSR1", 143), ("SIGHUP", 143), ("SIGTERM", 143), ("SIGINT", 130)]
)
def test_a_signal_is_handled_before_the_first_library_is_imported(name, status, tmp_path):
    program = SIGNAL_AT_THE_FIRST_LIBRARY.format(name=name, script=str(ROOT / "scripts" / "train.py"))
    program = f"import signal\nsignal.signal(signal.SIGHUP, signal.SIG_DFL)\n{program}"
    done = subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (status, b"")


def test_a_warning_while_the_data_is_listed_gives_the_status_that_requeues(cli, tmp_path):
    patch = while_listing("os.kill(os.getpid(), signal.SIGUSR1)")
    done = cli.start("train", *RUN, f"run_dir={tmp_path / 'run'}", patch=patch).wait()
    assert done.codes == [143], done.output
    assert not done.run_dir.exists()


def test_a_signal_that_arrives_in_a_finaliser_is_not_lost(cli, tmp_path):
    dropped = "type('Dropped', (), {'__del__': lambda _: signal.raise_signal(signal.SIGUSR1)})()"
    done = cli.start("train", *RUN, patch=while_listing(f"{dropped}; time.sleep(1)")).wait()
    assert (done.codes, done.output) == ([143], "")


def test_a_dropped_terminal_saves_the_run(cli, tmp_path):
    terminal = "import pty; far, near = pty.openpty(); os.dup2(near, 1); os.dup2(near, 2); os.close(far)"
    patch = "import signal\nsignal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
    patch += during_step(2, f"{terminal}; os.kill(os.getpid(), signal.SIGHUP)")
    done = cli.start("train", *RUN, f"run_dir={tmp_path}", patch=patch).wait()
    assert done.codes == [143], done.output
    assert (done.result["status"], done.result["step"]) == ("interrupted", 2)
    assert (tmp_path / "checkpoints" / "last.ckpt").is_file()


def test_a_hang_up_that_nohup_ignores_stays_ignored(cli, tmp_path):
    patch = "import signal\nsignal.signal(signal.SIGHUP, signal.SIG_IGN)\n"
    patch += signal_in_step(2, "SIGHUP")
    assert cli.run("train", *RUN, f"run_dir={tmp_path}", patch=patch).result["status"] == "finished"


def test_signals_that_a_system_lacks_are_left_out(monkeypatch):
    for name in ("SIGUSR1", "SIGUSR2", "SIGHUP"):
        monkeypatch.delattr(signal, name)
    assert signals.stop_signals() == [signal.SIGTERM, signal.SIGINT]


def test_a_child_follows_its_parent_through_a_wrapper():
    """On Windows a venv's python.exe starts the real one, so our parent is not the process that started us."""
    program = "from taskzoo.engine.distributed.processes import end_with_parent; import time\n"
    program += "end_with_parent(); time.sleep(0.5); print('alive', flush=True); time.sleep(60)"
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as parent:
        environment = os.environ | {PARENT_VARIABLE: str(parent.pid)}
        with psutil.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, env=environment) as child:
            first_line = child.stdout.readline()
            parent.kill()
            assert (first_line.strip(), child.wait()) == (b"alive", 1)
