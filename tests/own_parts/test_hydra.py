"""What Hydra's users do by habit."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from taskzoo.errors import UserError
from tests.configs import settings_of
from tests.runs import ROOT, table


@pytest.mark.parametrize("start", ["---\n", "# Our recipe.\n\n", "\ufeff", "---\r\n"])
def test_the_package_line_need_not_come_first(start, lab):
    lab({"experiment/mine": f"{start}# @package _global_\ndefaults: [override /task: flow]\nseed: 7"})
    settings = settings_of("experiment=mine", config_dirs=[lab.folder])
    assert (settings.task.name, settings.seed) == ("flow", 7)


@pytest.mark.parametrize(
    ("name", "text", "argument"),
    [
        ("experiment/mine", "defaults: [override /task: flow]\nseed: 7", "experiment=mine"),
        ("debug/mine", "trainer: {max_steps: 1}", "+debug=mine"),
        ("task/mine", "task: {_target_: parts.Chatty}", "task=mine"),
    ],
)
def test_a_missing_package_line_is_named(name, text, argument, lab):
    lab({name: text})
    with pytest.raises(UserError, match=rf"{name}\.yaml .* # @package _global_"):
        settings_of(argument, config_dirs=[lab.folder])


def test_own_groups_and_keys_that_only_serve_interpolation(lab):
    lab(
        {
            "paths/cluster": "data: /scratch/photos\nout: ${hydra:runtime.cwd}/out",
            "debug/short": "# @package _global_\ntrainer: {max_steps: 3}",
            "experiment/mine": """
            # @package _global_
            defaults: [/paths: cluster]
            data: {root: "${paths.data}"}
            hydra:
              run:
                dir: ${paths.out}/${hydra:runtime.choices.task}_${seed}
            """,
        }
    )
    arguments = ["experiment=mine", "+debug=short", "paths.data=/other", "seed=2"]
    settings = settings_of(*arguments, config_dirs=[lab.folder])
    assert (settings.data.get("root"), settings.trainer.max_steps) == ("/other", 3)
    assert settings.run_dir == Path.cwd() / "out" / "sr_2"


def test_a_file_that_one_of_ours_hides_is_refused(lab):
    lab({"optimizer/adam": "_target_: torch.optim.SGD"})
    with pytest.raises(UserError, match=r"adam\.yaml would not be used"):
        settings_of(config_dirs=[lab.folder])
    assert settings_of(config_dirs=[ROOT / "conf"]).optimizer.name == "adam"


def test_hydra_run_dir_and_ckpt_path_lead_to_our_keys(small, cli, tmp_path):
    cli.run("train", *small, "seed=3", f"hydra.run.dir={tmp_path}/seed_${{seed}}")
    last = tmp_path / "seed_3" / "checkpoints" / "last.ckpt"
    cli.run("train", f"ckpt_path={last}", "trainer.max_steps=5", quiet_logger=False)
    assert cli.run("eval", f"ckpt_path={last}").result["step"] == 5
    assert "weights=" in cli.fails("train", f"ckpt_path={last.with_name('best.ckpt')}")


def test_info_and_cfg(lab, cli):
    option = lab({"experiment/mine": "---\n# @package _global_\nseed: 7"})
    assert "experiment: mine" in cli.run("train", option, "experiment=mine", "--info", "defaults-tree").output
    assert "sweeper" in cli.run("train", "--cfg", "hydra").output
    shown = cli.run("train", "optimizer=sgd", "--cfg", "job", "--package", "optimizer").output
    assert yaml.safe_load(shown)["momentum"] == 0.9


def test_tab_completion_in_bash(lab):
    option = lab({"experiment/sr_mine": "# @package _global_\nseed: 7"})
    line = f"python scripts/train.py {option} experiment=sr_"
    script = f"""
    eval "$(python scripts/train.py -sc install=bash)"
    export COMP_LINE="{line}" COMP_POINT={len(line)} COMP_CWORD=3
    hydra_bash_completion
    echo "${{COMPREPLY[@]}}"
    """
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    offered = subprocess.run(["bash", "-c", script], cwd=ROOT, env=env, capture_output=True, text=True).stdout
    ours = [file.stem for file in (ROOT / "conf/experiment").glob("sr_*.yaml")]
    assert "sr_real" in ours
    assert sorted(offered.split()) == sorted(f"experiment={name}" for name in [*ours, "sr_mine"])


@pytest.mark.slow
def test_a_sweep_takes_own_groups_and_tells_each_job_its_number(lab, small, cli, tmp_path):
    debug = "---\n# @package _global_\nseed: ${hydra:job.num}\ntrainer: {max_steps: %d}"
    option = lab({"debug/one": debug % 1, "debug/two": debug % 2})
    cli.run("train", "-m", option, *small, "+debug=one,two", f"hydra.sweep.dir={tmp_path / 'sweep'}")
    for row in table(tmp_path / "sweep" / "summary.csv"):
        run = tmp_path / "sweep" / row["folder"]
        assert yaml.safe_load((run / "config.yaml").read_text())["seed"] == int(row["job"])
        assert json.loads((run / "result.json").read_text())["step"] == int(row["job"]) + 1
