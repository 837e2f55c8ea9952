"""What the docs of the last release show still works, or has an upgrade step."""

import pkgutil
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from taskzoo.engine.config import tree
from taskzoo.engine.config.nested import contains
from taskzoo.engine.config.request import Request
from taskzoo.engine.config.sections import TrainerSettings
from taskzoo.engine.configure import configure
from taskzoo.errors import UserError
from tests.configs import settings_of
from tests.runs import ROOT

RELEASE1 = ROOT / "tests" / "fixtures" / "release1"
FORMAT2 = RELEASE1.with_name("format2")
DOCUMENTED = yaml.safe_load(Path(__file__).with_name("documented.yaml").read_text())


@pytest.mark.parametrize("module", DOCUMENTED["python"])
def test_names_can_be_imported(module):
    def exists(name):
        try:
            pkgutil.resolve_name(f"{module}:{name}")
        except AttributeError:
            return False
        return True

    assert [name for name in DOCUMENTED["python"][module] if not exists(name)] == []


def test_options_exist_and_have_their_keys():
    trainer_keys = {f"trainer.{name}" for name in TrainerSettings.model_fields}
    gone = []
    for words, keys in DOCUMENTED["config"].items():
        command, *choices = words.split()
        config = tree.outline(Request(command), dict(each.split("=") for each in choices)).values
        gone += [f"{words}: {key}" for key in keys if not (contains(config, key) or key in trainer_keys)]
    assert gone == []


@pytest.mark.parametrize("key", DOCUMENTED["withdrawn"])
def test_a_withdrawn_key_is_refused_by_name(key):
    with pytest.raises(UserError, match=f"{key} is not a key"):
        settings_of("preset=tiny", f"{key}=1")


@pytest.mark.parametrize(
    ("task", "line"), [(task, line) for task, lines in DOCUMENTED["commands"].items() for line in lines]
)
def test_command_lines_compose(task, line):
    """Stored files stand in for the weights and runs that they name. Of a sweep, the fixed keys count."""
    command, *words = (word for word in shlex.split(line) if word not in ("-m", "--cfg"))
    folders = [ROOT / words[1]] if words[0] == "--config-dir" else []
    request = Request.of(command, words[2 * len(folders) :], sweep=" -m " in line)
    words = [each.text for each in request.overrides if not (each.sweeps or each.key.startswith("hydra"))]
    if "weights" in request.values:
        words.append(f"weights={FORMAT2 / task}.ckpt")
    if request.values.get("resume") not in (None, "auto"):
        words.append(f"resume={FORMAT2 / 'run'}")
    config = configure(Request.of(command, words, folders)).settings.as_config()
    typed = [word.partition("=")[0] for word in words]
    assert [key for key in typed if not (contains(config, key) or key in tree.GROUPS)] == []


def test_release_1s_example_task_trains_and_predicts(cli, tmp_path):
    photos = shutil.copytree(RELEASE1.parent / "format1" / "frames", tmp_path / "photos")
    config = f"--config-dir={RELEASE1 / 'denoise' / 'conf'}"
    recipe = ["task=denoise", f"data.root={photos}", "trainer.max_steps=2"]
    result = cli.run("train", config, *recipe, f"run_dir={tmp_path / 'run'}").result
    assert result["metrics"]["psnr"] > 0
    weights = f"weights={tmp_path / 'run/checkpoints/last.ckpt'}"
    cli.run("predict", config, weights, f"input={photos}", f"output={tmp_path / 'out'}")
    assert len(list((tmp_path / "out").glob("*.png"))) == 2
