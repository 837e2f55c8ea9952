"""A user's own models, optimizers and losses, named in their YAML or on the command line."""

import pytest
import torch
from torch import nn

import taskzoo
from taskzoo.engine.optimization import optimizer_factory
from taskzoo.errors import UserError
from tests.configs import settings_of
from tests.runs import checkpoint, column, distance, during_step, signal_in_step

NET = "_target_: parts.Net\nwidth: 4"


@pytest.mark.parametrize(
    ("group", "text", "message"),
    [
        ("model", "_target_: parts.Net\nwidht: 4", "model.widht is not a key. Did you mean model.width?"),
        ("model", "_target_: parts.Open\nwidht: 4", "model.widht is not a key. Did you mean model.width?"),
        ("model", "_target_: parts.Net.wide", "model.times is needed by parts.Net.wide"),
        ("model", "_target_: parts.Nett", "cannot import parts.Nett"),
        ("model", "_target_: parts.Journal", "not a torch.nn.modules.module.Module"),
        (
            "model",
            NET + "\nactivation: {_target_: torch.nn.ELU, alhpa: 1}",
            "Did you mean model.activation.alpha?",
        ),
        ("optimizer", "_target_: torch.optim.SGD\nmomentun: 0.9", "Did you mean optimizer.momentum?"),
        ("optimizer", "_target_: torch.optim.LBFGS", "several times a step"),
        ("scheduler", "_target_: torch.optim.lr_scheduler.StepLR", "scheduler.step_size is needed"),
        ("callbacks", "_target_: parts.Unsaveable", "only running code could restore"),
        ("callbacks", "_target_: pytorch_lightning.callbacks.EMAWeightAveraging", "Use task.ema_decay"),
        ("callbacks", "_target_: pytorch_lightning.callbacks.BatchSizeFinder", "the benchmark command"),
        (
            "callbacks",
            "_target_: pytorch_lightning.callbacks.ModelCheckpoint\nfilename: best",
            "Choose another",
        ),
    ],
)
def test_a_slip_in_an_own_option_is_named_before_anything_is_written(
    group, text, message, lab, small, cli, tmp_path
):
    output = cli.fails(
        "train", lab({f"{group}/mine": text}), *small, f"{group}=mine", f"run_dir={tmp_path / 'run'}"
    )
    assert message in output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "width"),
    [
        ("_target_: parts.Open\nwidth: 5", 5),
        ("_target_: parts.make_net\nsize: 6", 6),
        ("_target_: parts.Net.wide\ntimes: 3", 12),
        (
            "_target_: parts.Net\n_args_: []\nwidth: 7\nnorm: {_target_: torch.nn.BatchNorm2d, _partial_: true}",
            7,
        ),
    ],
)
def test_any_callable_can_be_the_model_and_needs_no_name(text, width, lab, small, cli, tmp_path):
    option, run = lab({"model/mine": text}), tmp_path / "run"
    cli.run("train", option, *small, "model=mine", "trainer.max_steps=1", f"run_dir={run}")
    assert cli.run("train", option, f"resume={run}", "trainer.max_steps=2").result["step"] == 2
    assert (
        taskzoo.load_model(run / "checkpoints/last.ckpt", config_dir=lab.folder).first.out_channels == width
    )


def test_an_own_options_values_beat_the_tasks_and_lose_to_the_users_experiment(lab):
    lab(
        {
            "optimizer/mine": "_target_: torch.optim.RMSprop\nlr: 0.5",
            "optimizer/quiet": "defaults: [adam]\namsgrad: true",
            "experiment/slow": "# @package _global_\noptimizer: {lr: 0.25}",
        }
    )

    def rate(*arguments):
        optimizer = settings_of("task=sr", *arguments, config_dirs=[lab.folder]).optimizer
        return optimizer_factory(optimizer)([nn.Parameter(torch.ones(1))]).defaults["lr"]

    assert rate("optimizer=mine") == 0.5
    assert rate("optimizer=mine", "experiment=slow") == 0.25
    assert rate("optimizer=mine", "optimizer.lr=2") == 2
    assert (
        rate("optimizer=quiet") == rate("optimizer=adamw") == 3e-3
    )  # the demo's, as neither file of theirs sets one


def test_a_typed_target_is_kept_on_resume_and_cannot_be_swapped(small, cli, tmp_path):
    adamw = [*small, "optimizer._target_=torch.optim.AdamW", "optimizer.weight_decay=0.5"]
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    cli.run("train", *adamw, f"run_dir={whole}")
    assert cli.start("train", *adamw, f"run_dir={parts}", patch=signal_in_step(2)).wait().codes == [143]
    assert "cannot change it" in cli.fails("train", f"resume={parts}", "optimizer._target_=torch.optim.Adam")
    cli.run("train", f"resume={parts}")
    assert distance(parts, whole) == 0
    assert checkpoint(parts)["optimizer_states"][0]["param_groups"][0]["decoupled_weight_decay"]


def test_a_model_and_a_callback_that_an_experiment_spells_out_resume_and_load(lab, small, cli, tmp_path):
    recipe = """
    # @package _global_
    model: {_target_: parts.Net, width: 5}
    callbacks:
      journal: {_target_: parts.Journal}
    """
    option, run = lab({"experiment/2027/inline": recipe}), tmp_path / "run"
    cli.run("train", option, *small, "experiment=2027/inline", f"run_dir={run}")
    cli.run("train", option, f"resume={run}", "trainer.max_steps=7")
    assert checkpoint(run)["callbacks"]["Journal"] == {"epochs": 2}
    last = run / "checkpoints/last.ckpt"
    assert taskzoo.load_model(last, config_dir=lab.folder).first.out_channels == 5
    with pytest.raises(UserError, match=r"needs parts\.Net for model.*--config-dir"):
        taskzoo.load_model(last)

    lab({"experiment/2027/inline": recipe.replace("parts.Net", "parts.Open")})
    assert "needs parts.Net" in cli.fails("train", option, f"resume={run}", "trainer.max_steps=8")


def test_a_plain_state_dict_loads_into_the_model_that_the_user_names(lab, photos, cli, tmp_path):
    option = lab({"model/mine": NET})
    model = settings_of("model=mine", config_dirs=[lab.folder]).model.call()
    torch.save(
        {"epoch": 3, "model": {f"module.{key}": each for key, each in model.state_dict().items()}},
        file := tmp_path / "own.pt",
    )
    loaded = taskzoo.load_model(file, overrides=["task=sr", "model=mine"], config_dir=lab.folder)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    assert "task=sr model=mine" in cli.fails("eval", option, f"weights={file}", f"data.root={photos}")
    tuning = ["model=mine", f"weights={file}", f"data.root={photos}", "trainer.max_steps=0", "compile=false"]
    run = cli.run("train", option, *tuning, f"run_dir={tmp_path / 'run'}").run_dir
    assert torch.equal(checkpoint(run)["state_dict"]["ema.last.weight"], model.last.weight)


@pytest.mark.parametrize("target", ["torch.nn.MSELoss", "torch.nn.functional.mse_loss"])
def test_an_own_loss_alone_trains_as_the_same_built_in_one(target, small, cli, tmp_path):
    cli.run("train", *small, "task.losses.l1=0", "task.losses.mse=2", f"run_dir={tmp_path / 'ours'}")
    own = f"task.losses.own={{_target_:{target},weight:2}}"
    cli.run("train", *small, "task.losses.l1=0", own, f"run_dir={tmp_path / 'own'}")
    assert distance(tmp_path / "own", tmp_path / "ours") < 1e-6
    assert column(tmp_path / "own", "val/loss_own") == pytest.approx(
        column(tmp_path / "ours", "val/loss_mse")
    )


def test_a_tasks_own_slips_are_reported(lab, small, cli, tmp_path):
    forgetful = [lab({}), *small, "task._target_=parts.Forgetful"]
    untrained = during_step(1, "raise SystemExit('trained')")
    output = cli.fails("train", *forgetful, f"run_dir={tmp_path / 'run'}", patch=untrained)
    assert "builds the metric dice but never feeds it" in output
    own = ["task._target_=parts.OnlyL1", "task.losses.own={_target_:torch.nn.MSELoss}"]
    output = cli.fails("train", lab({}), *small, *own, f"run_dir={tmp_path / 'other'}")
    assert "would have no effect" in output
    with pytest.raises(UserError, match="Add the comma"):
        type("Segment", (taskzoo.core.task.Task,), {"higher_is_better": "dice"})
