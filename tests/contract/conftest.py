"""Every task in conf/task runs these tests, on its tiny preset."""

import runpy
from pathlib import Path

import pytest

from taskzoo.engine.config import tree

TASKS = [
    pytest.param(name, marks=pytest.mark.xdist_group(f"contract-{name}")) for name in tree.options("task")
]


@pytest.fixture(scope="session", params=TASKS)
def task(request):
    return request.param


@pytest.fixture(scope="session")
def tiny(task):
    return [f"task={task}", "preset=tiny", "trainer.accelerator=cpu", "precision=32"]


@pytest.fixture(scope="session")
def trained(tiny, cli, tmp_path_factory):
    """A finished run that logged to W&B."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    length = ["trainer.max_steps=4", "trainer.val_check_interval=2", "trainer.log_every_n_steps=1"]
    return cli.run("train", *tiny, *length, "logger=wandb", f"run_dir={folder}")


@pytest.fixture(scope="session")
def weights(trained):
    return trained.run_dir / "checkpoints" / "last.ckpt"


@pytest.fixture(scope="session")
def predict_arguments(task, tmp_path_factory):
    make = runpy.run_path(str(Path(__file__).with_name("inputs") / f"{task}.py"))["arguments"]
    return make(tmp_path_factory.mktemp("inputs"))
