"""Programs and configs that were written against release 1 still work."""

import pkgutil
import shutil

import pytest
import yaml

from taskzoo.engine.config import tree
from tests.release.surface import arguments_of
from tests.runs import ROOT, wandb_records

RELEASE1 = ROOT / "tests" / "fixtures" / "release1"
SURFACE = yaml.safe_load((RELEASE1 / "surface.yaml").read_text())


def dotted_keys(config, prefix=""):
    for key, value in config.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from dotted_keys(value, f"{prefix}{key}.")


def still_takes(released, current):
    """Released arguments keep their place and their default, and new ones are optional."""
    kept = all(new == old or new.startswith(f"{old}=") for old, new in zip(released, current, strict=False))
    return kept and len(current) >= len(released) and all("=" in new for new in current[len(released) :])


@pytest.mark.parametrize(
    ("current", "verdict"),
    [
        (["a", "b=1", "c=2"], True),
        (["a=0", "b=1"], True),
        (["a"], False),
        (["a", "b=2"], False),
        (["a", "c=2", "b=1"], False),
        (["a", "b=1", "c"], False),
    ],
)
def test_the_comparison_of_arguments(current, verdict):
    assert still_takes(["a", "b=1"], current) == verdict


def test_imports_and_their_arguments():
    changed = {}
    for name, released in SURFACE["python"].items():
        current = arguments_of(pkgutil.resolve_name(name))
        if released is not None and not still_takes(released, current):
            changed[name] = current
    assert changed == {}


def test_config_options_and_their_keys():
    gone = {}
    for words, released in SURFACE["config"].items():
        command, *choices = words.split()
        config = tree.compose(command, dict(each.split("=") for each in choices)).config
        if missing := set(released) - set(dotted_keys(config)):
            gone[words] = missing
    assert gone == {}


def test_yaml_that_names_released_targets(cli, tmp_path):
    files = {
        "logger": "backend: wandb\n_target_: taskzoo.engine.dashboards.wandb.WandbDashboard\nproject: our-lab",
        "callbacks": "stop: {_target_: taskzoo.engine.callbacks.early_stopping.EarlyStopping, monitor: psnr}",
        "optimizer": "name: mine\n_target_: taskzoo.core.optimizers.Lookahead\nlr: 1.0e-3",
        "scheduler": "name: mine\n_target_: taskzoo.core.schedules.StepDecay\nevery: 2",
    }
    for group, text in files.items():
        (tmp_path / "conf" / group).mkdir(parents=True)
        (tmp_path / "conf" / group / "mine.yaml").write_text(text)
    tiny = ["task=sr", "preset=tiny", f"--config-dir={tmp_path / 'conf'}"]
    run = cli.run("train", *tiny, *(f"{group}=mine" for group in files), f"run_dir={tmp_path / 'run'}")
    assert "our-lab" in str(wandb_records(run.run_dir))
    for name, target, events in (
        ("none", "base.Dashboard", 0),
        ("tensorboard", "tensorboard.TensorBoardDashboard", 1),
    ):
        text = f"backend: {name}\n_target_: taskzoo.engine.dashboards.{target}"
        (tmp_path / "conf" / "logger" / "mine.yaml").write_text(text)
        cli.run("train", *tiny, "logger=mine", f"run_dir={tmp_path / name}")
        assert len(list((tmp_path / name).rglob("events.out.*"))) == events


def test_its_example_task_trains_and_predicts(cli, tmp_path):
    photos = shutil.copytree(RELEASE1.parent / "format1" / "frames", tmp_path / "photos")
    config = f"--config-dir={RELEASE1 / 'denoise' / 'conf'}"
    recipe = ["task=denoise", f"data.root={photos}", "trainer.max_steps=2"]
    result = cli.run("train", config, *recipe, f"run_dir={tmp_path / 'run'}").result
    assert result["metrics"]["psnr"] > 0
    weights = f"weights={tmp_path / 'run/checkpoints/last.ckpt'}"
    cli.run("predict", config, weights, f"input={photos}", f"output={tmp_path / 'out'}")
    assert len(list((tmp_path / "out").glob("*.png"))) == 2
