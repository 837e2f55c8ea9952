"""The wheel holds everything, and works away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from taskzoo.engine.config import tree
from tests.runs import ROOT, result

PACKAGED = ("taskzoo", "tasks", "datamodules", "models", "conf")

pytestmark = pytest.mark.xdist_group("wheel")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in PACKAGED:
        shutil.copytree(
            ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"],
        cwd=source,
        check=True,
        capture_output=True,
    )
    return next((source / "dist").glob("*.whl"))


def test_the_wheel_has_every_file_under_one_name(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = (file for name in PACKAGED for file in (ROOT / name).rglob("*") if file.is_file())
    wanted = {file.relative_to(ROOT).as_posix() for file in files if "__pycache__" not in file.parts}
    assert packed == {"taskzoo/" + name.removeprefix("taskzoo/") for name in wanted}


@pytest.mark.parametrize(
    "task",
    [
        pytest.param(name, marks=[] if name == "diffusion" else pytest.mark.slow)
        for name in tree.options("task")
    ],
)
def test_the_installed_command_runs_beside_a_users_own_models_folder(task, wheel, tmp_path):
    site, work = tmp_path / "site", tmp_path / "work"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, wheel], check=True
    )
    (work / "models").mkdir(parents=True)
    (work / "models" / "__init__.py").write_text("raise SystemExit('the wrong models')")
    # -S keeps the editable install out of sight; the libraries come by path.
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(work), str(site), sysconfig.get_path("purelib")])}
    command = [
        sys.executable,
        "-S",
        site / "bin" / "taskzoo-train",
        f"task={task}",
        "preset=tiny",
        "run_dir=run",
    ]
    subprocess.run([*command, "logger=none"], cwd=work, env=env, check=True)
    assert result(work / "run")["status"] == "finished"
