"""How often a command composes its config, and what it makes of paths and of older runs."""

import shutil

import pytest
import torch
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl

from taskzoo.core.data import DataModule
from taskzoo.engine.config import stored, tree
from taskzoo.engine.config.components import import_target
from taskzoo.errors import UserError
from taskzoo.models.swinir import SwinIR
from tests.configs import settings_of
from tests.runs import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
LAB = ROOT / "examples" / "lab" / "conf"


@pytest.fixture
def calls(monkeypatch):
    """Every composition by Hydra, with none answered from the cache."""
    made = []
    compose = ConfigLoaderImpl.load_configuration

    def counted(self, config_name, *arguments, **keywords):
        made.append(config_name)
        return compose(self, config_name, *arguments, **keywords)

    monkeypatch.setattr(ConfigLoaderImpl, "load_configuration", counted)
    monkeypatch.setattr(tree, "_composed", tree._composed.__wrapped__)
    return made


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        (["experiment=lab", "data.root=photos"], 1),
        (["task=sr", "optimizer.lr=1e-3"], 1),
        (["task=flow", "preset=tiny"], 1),
        ([f"weights={FIXTURES / 'format2' / 'flow.ckpt'}"], 1),
        (["weights=published.pth"], 1),
        ([f"resume={FIXTURES / 'format2' / 'run'}", "scheduler=step"], 0),
    ],
)
def test_a_command_composes_at_most_once(arguments, count, calls, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(SwinIR(width=12, depths=[2], heads=2).published_layout(), "published.pth")
    settings_of(*arguments, config_dirs=[LAB])
    assert len(calls) == count


@pytest.mark.parametrize(
    "choices",
    [{"experiment": "lab"}, {"experiment": "sr_real_gan"}, {"task": "flow", "demo": "flow", "tiny": "flow"}],
)
def test_an_outline_has_the_values_that_hydra_composes(choices):
    composition = tree.compose("train", choices, [LAB])
    assert composition.values == composition.config


def test_a_changed_file_of_the_users_is_read_again(tmp_path):
    (tmp_path / "optimizer").mkdir()
    for rate in (0.25, 0.75):
        (tmp_path / "optimizer" / "mine.yaml").write_text(f"_target_: torch.optim.SGD\nlr: {rate}")
        assert (
            settings_of("preset=tiny", "optimizer=mine", config_dirs=[tmp_path]).optimizer.get("lr") == rate
        )


def test_a_file_that_holds_a_list_is_named(tmp_path):
    (tmp_path / "callbacks").mkdir()
    (tmp_path / "callbacks" / "mine.yaml").write_text("- _target_: pytorch_lightning.callbacks.Timer")
    with pytest.raises(UserError, match="mine.yaml holds a list"):
        settings_of("callbacks=mine", config_dirs=[tmp_path])


class OwnData(DataModule):
    def __init__(self, root=None, labels_file: str = "", **shared):
        super().__init__(root=root, **shared)


def test_the_roots_of_a_users_datamodule_are_paths_and_other_text_is_reported(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("builtins.OwnData", OwnData, raising=False)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "own.yaml").write_text("_target_: builtins.OwnData\nlabels_file: labels.csv")
    monkeypatch.setattr("taskzoo.engine.configure.log.handlers", [caplog.handler])
    settings = settings_of("data=own", "data.root=2024", "data.val_root=absent", config_dirs=[tmp_path])
    assert settings.preset == "full"
    assert [settings.data.get(name) for name in ("root", "val_root", "labels_file")] == [
        str(tmp_path / "2024"),
        str(tmp_path / "absent"),
        "labels.csv",
    ]
    assert "data.labels_file is passed as plain text" in caplog.text
    assert "data.root" not in caplog.text


@pytest.mark.parametrize(("old", "new"), stored.MOVED_CLASSES.items())
def test_a_stored_run_follows_moved_classes_and_loses_removed_keys(old, new, tmp_path):
    run = shutil.copytree(FIXTURES / "format1" / "run", tmp_path / "run")
    saved = yaml.safe_load((run / "config.yaml").read_text())
    saved["logger"]["_target_"] = old
    saved["limits"]["max_nesting"] = 50
    (run / "config.yaml").write_text(yaml.safe_dump(saved))
    settings = settings_of(f"resume={run}")
    assert settings.logger[0].factory is import_target("logger", new)
    assert "max_nesting" not in settings.as_config()["limits"]
