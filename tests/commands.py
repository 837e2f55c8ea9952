"""Runs real command lines in processes forked from an interpreter that has only done its imports.

done = cli.run("train", "task=sr", "preset=tiny", f"run_dir={folder}", ranks=2)
done.result  # its result.json
message = cli.fails("eval", "weights=nowhere.pth")  # exits non-zero without a traceback
"""

import importlib
import json
import multiprocessing.context
import os
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.deprecations import watch_deprecations

WARM = ["tests.warm"]
NO_CURVES = "import taskzoo.commands.train\ntaskzoo.commands.train.plot_curves = lambda *_: None\n"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _run_rank(command, arguments, environment, cwd, log, patch):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as in a real command
    if log:
        descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
    sys.argv = [f"{command}.py", *arguments]
    watch_deprecations()
    if patch:
        exec(patch, {})
    importlib.import_module(f"taskzoo.cli.{command}").main()


class _ForkedJob(multiprocessing.context.ForkProcess):
    """Stands in for the new interpreter that a sweep starts for each job."""

    def __init__(self, command_line, **variables):
        _, _, _, module, *arguments = command_line  # python -P -m taskzoo.cli.NAME ...
        job = (module.rpartition(".")[2], arguments, os.environ | variables, ".", None, None)
        super().__init__(target=_run_rank, args=job)
        self.start()

    def wait(self):
        self.join()
        return self.exitcode


#: A `patch` that spares each job of a sweep the seconds of its imports.
FORKED_JOBS = """
from taskzoo.commands.sweep import job
from tests.commands import _ForkedJob
job.start_child = _ForkedJob
"""


@dataclass
class Done:
    codes: list
    output: str
    run_dir: Path | None

    @property
    def result(self):
        return json.loads((self.run_dir / "result.json").read_text())


@dataclass
class Running:
    processes: list
    log: Path
    run_dir: Path | None

    @property
    def output(self):
        return self.log.read_text(errors="replace") if self.log.exists() else ""

    def wait(self, timeout=600):
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        stuck = [process for process in self.processes if process.is_alive()]
        for process in stuck:
            process.kill()
        assert not stuck, f"still running after {timeout} s:\n{self.output}"
        return Done([process.exitcode for process in self.processes], self.output, self.run_dir)


class Commands:
    def __enter__(self):
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(WARM)
        self.scratch = tempfile.TemporaryDirectory(prefix="taskzoo-commands-")
        self.started = []
        return self

    def __exit__(self, *_):
        for process in self.started:
            if process.is_alive():
                process.kill()
        self.scratch.cleanup()

    def start(
        self, command, *arguments, ranks=1, cwd=None, env=None, patch=None, quiet_logger=True, curves=False
    ):
        """Start a command. `patch` is Python source that each rank runs first, to inject a fault.

        A new run gets `logger=none`, unless it names a logger or `quiet_logger` is off. It draws curves.png only
        with `curves`, as that is a quarter of a tiny run's time.
        """
        if not curves:
            patch = NO_CURVES + (patch or "")
        arguments = [str(argument) for argument in arguments]
        keys = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
        if (
            command == "train"
            and quiet_logger
            and "logger" not in keys
            and keys.get("resume", "auto") == "auto"
        ):
            arguments.append("logger=none")
        if ranks > 1:
            arguments.append(f"trainer.devices={ranks}")
        folder = Path(tempfile.mkdtemp(dir=self.scratch.name))
        if command == "eval" and "run_dir" not in keys:
            keys["run_dir"] = str(folder / "eval")
            arguments.append(f"run_dir={keys['run_dir']}")
        port, processes = free_port(), []
        for rank in range(ranks):
            environment = {
                key: value for key, value in {**os.environ, **(env or {})}.items() if value is not None
            }
            if ranks > 1:
                environment |= {"LOCAL_RANK": str(rank), "NODE_RANK": "0", "WORLD_SIZE": str(ranks)}
                environment |= {"MASTER_PORT": str(port)}
            job = (command, arguments, environment, cwd or folder, folder / "output.txt", patch)
            processes.append(self.context.Process(target=_run_rank, args=job))
            processes[-1].start()
        self.started += processes
        run_dir = keys.get("run_dir") or keys.get("resume")
        return Running(processes, folder / "output.txt", run_dir and Path(cwd or folder, run_dir))

    def run(self, command, *arguments, **options):
        done = self.start(command, *arguments, **options).wait()
        assert not any(done.codes), f"exit {done.codes}:\n{done.output}"
        return done

    def fails(self, command, *arguments, **options):
        done = self.start(command, *arguments, curves=True, **options).wait()  # failures leave odd histories
        assert all(done.codes), f"should have failed:\n{done.output}"
        assert "Traceback" not in done.output, done.output
        return done.output
