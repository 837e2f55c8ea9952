"""Values from `${oc.env:...}` stay out of a run's records, and URLs out of keys that take a path."""

import shutil
from pathlib import Path

import pytest
import yaml

from taskzoo.engine.config.draft import typed_folder
from taskzoo.engine.config.request import Request
from taskzoo.engine.config.settings import PATH_KEYS
from taskzoo.errors import UserError
from tests.configs import settings_of
from tests.runs import ROOT, checkpoint, contents

SECRET = "Zelda-Quimby"
MODEL = """
from parts import Net

class Licensed(Net):
    def __init__(self, token, width=4):
        super().__init__(width)
        assert token == "key Zelda-Quimby"
"""


def record_of(settings):
    return settings.as_record(settings.as_config())


def test_a_value_stays_unresolved_however_it_reaches_its_key(lab, monkeypatch):
    monkeypatch.setenv("WHO", SECRET)
    monkeypatch.setenv("RATE", "0.125")
    recipe = """
    # @package _global_
    paths: {home: "/home/${oc.env:WHO}", data: "${.home}/photos", copy: "${paths.data}"}
    data: {root: "${paths.copy}/train", val_root: "${oc.env:NOT_SET,/default}"}
    optimizer: {lr: "${oc.decode:${oc.env:RATE}}"}
    logger: {tags: [plain, "by ${oc.select:paths.home}"], save_dir: "${hydra:run.dir}/logs"}
    """
    lab({"experiment/mine": recipe})
    settings = settings_of("experiment=mine", "run_dir=/runs/${oc.env:WHO}", config_dirs=[lab.folder])
    assert (settings.data.get("root"), settings.optimizer.get("lr")) == (
        f"/home/{SECRET}/photos/train",
        0.125,
    )
    assert str(settings.run_dir) == f"/runs/{SECRET}"
    record = record_of(settings)
    assert SECRET not in str(record) and "0.125" not in str(record)
    assert (record["data"]["val_root"], record["logger"]["save_dir"]) == ("/default", "${run_dir}/logs")


def test_the_wandb_project_is_recorded_as_it_is(monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "hearts")
    record = record_of(settings_of())
    assert record["logger"]["project"] == "hearts" and "from_environment" not in record


def test_a_run_reads_the_environment_again(lab, small, photos, cli, tmp_path, monkeypatch):
    option = lab({"model/licensed": "_target_: licensed.Licensed\ntoken: key ${oc.env:TOKEN,none}"})
    (lab.folder.parent / "licensed.py").write_text(MODEL)
    monkeypatch.setenv("TOKEN", SECRET)
    monkeypatch.setenv("PHOTOS", str(photos))
    run = tmp_path / "run"
    cli.run("train", option, *small, "model=licensed", "data.root=${oc.env:PHOTOS}", f"run_dir={run}")
    monkeypatch.setenv("PHOTOS", str(shutil.copytree(photos, tmp_path / "moved")))
    cli.run("train", option, f"resume={run}", "trainer.max_steps=5")
    assert checkpoint(run)["taskzoo"]["data"]["args"]["root"] == str(tmp_path / "moved")
    assert yaml.safe_load((run / "config.yaml").read_text())["data"]["root"] == "${oc.env:PHOTOS}"
    assert not [name for name, data in contents(run).items() if SECRET.encode() in data]

    weights = f"weights={run / 'checkpoints/last.ckpt'}"
    scoring = settings_of(weights, command="eval", config_dirs=[lab.folder])
    assert scoring.model.get("token") == f"key {SECRET}"
    assert SECRET not in str(record_of(scoring)) + str(scoring.model.as_part())

    monkeypatch.delenv("TOKEN")
    with pytest.raises(
        UserError, match=r"model\.token from the environment variable TOKEN, which is not set"
    ):
        settings_of(f"resume={run}", config_dirs=[lab.folder])
    lab({"model/licensed": "_target_: licensed.Licensed"})
    with pytest.raises(UserError, match=r"does not hold model\.token"):
        settings_of(weights, command="eval", config_dirs=[lab.folder])


def test_a_saved_interpolation_cannot_name_code(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/format2/run", tmp_path / "run")
    saved = yaml.safe_load((run / "config.yaml").read_text())
    saved["model"]["tail"] = "${oc.create:{_target_: os.getcwd}}"
    (run / "config.yaml").write_text(yaml.safe_dump(saved | {"from_environment": {"model.tail": []}}))
    with pytest.raises(UserError, match="may not name code"):
        settings_of(f"resume={run}")


@pytest.mark.parametrize("key", [*sorted(PATH_KEYS - {"sets", "input", "resume"}), "logger.save_dir"])
def test_a_url_is_no_local_path(key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=f"{key} takes a path on this machine, and not a memory:// URL"):
        settings_of(f"++{key}=memory://x")
    assert not any(tmp_path.iterdir())


def test_a_url_in_a_file_is_no_local_path(lab):
    lab({"experiment/mine": "# @package _global_\nrun_dir: memory://x"})
    with pytest.raises(UserError, match="run_dir takes a path on this machine"):
        settings_of("experiment=mine", config_dirs=[lab.folder])


def test_a_sweeps_folder_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("OUT", "/out")
    folders = [
        typed_folder(Request.of("train", words))
        for words in (["run_dir=${oc.env:OUT}/x"], ["run_dir=/a${b}"], [])
    ]
    assert folders == [Path("/out/x"), Path("/a${b}"), None]
