"""Every task takes a user's model, which shares nothing with ours, and a user's loss, and trains by LoRA."""

from pathlib import Path

import pytest
import torch

import taskzoo
from tests.runs import checkpoint, column, distance, signal_in_step

OWN = f"--config-dir={Path(__file__).with_name('own_models') / 'conf'}"
OWN_LOSS = "task.losses.huber={_target_: torch.nn.HuberLoss, weight: 0.5}"
SHORT = ("trainer.max_steps=3", "trainer.limit_val_batches=1", "trainer.log_every_n_steps=1")


@pytest.fixture(scope="session")
def recipe(task, tiny):
    return [OWN, *tiny, f"model=own_{task}", OWN_LOSS, *SHORT]


@pytest.fixture(scope="session")
def own_run(recipe, cli, tmp_path_factory):
    return cli.run("train", *recipe, f"run_dir={tmp_path_factory.mktemp('own')}")


@pytest.fixture(scope="session")
def own_weights(own_run):
    return f"weights={own_run.run_dir / 'checkpoints' / 'last.ckpt'}"


def test_it_trains_with_the_users_loss(own_run):
    assert own_run.result["metrics"]["loss_huber"] > 0
    assert min(column(own_run.run_dir, "train/loss_huber").values()) > 0


def test_it_resumes(recipe, own_run, cli, tmp_path):
    stopped = cli.start("train", *recipe, f"run_dir={tmp_path}", patch=signal_in_step(2)).wait()
    assert stopped.codes == [143], stopped.output
    cli.run("train", OWN, f"resume={tmp_path}")
    assert distance(tmp_path, own_run.run_dir) == 0


def test_it_fine_tunes_from_its_own_checkpoint(tiny, own_run, own_weights, cli, tmp_path):
    cli.run("train", OWN, *tiny, own_weights, OWN_LOSS, *SHORT, "seed=5", f"run_dir={tmp_path}")
    assert column(tmp_path, "val/loss")[0] == pytest.approx(own_run.result["metrics"]["loss"], rel=1e-5)
    assert distance(tmp_path, own_run.run_dir) > 0


def test_it_exports_and_predicts(own_weights, predict_arguments, cli, tmp_path):
    for suffix in ("onnx", "safetensors"):  # the ONNX export compares itself with PyTorch
        cli.run("export", OWN, own_weights, f"output={tmp_path / f'model.{suffix}'}")
    exported = f"weights={tmp_path / 'model.safetensors'}"
    cli.run("predict", OWN, exported, *predict_arguments, f"output={tmp_path / 'out'}")
    assert list((tmp_path / "out").rglob("*.png"))


def test_a_model_without_forward_is_told_so(tiny, cli, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "empty.yaml").write_text("_target_: torch.nn.ModuleList")
    message = cli.fails("train", f"--config-dir={tmp_path}", *tiny, "model=empty")
    assert "it has no method forward(" in message


def test_lora_trains_our_model_and_is_merged_on_export(tiny, weights, cli, tmp_path):
    run = tmp_path / "run"
    cli.run(
        "train",
        *tiny,
        f"weights={weights}",
        "parameters.lora_rank=2",
        "trainer.max_steps=3",
        f"run_dir={run}",
    )
    groups = checkpoint(run)["optimizer_states"][0]["param_groups"]
    (group,) = (each for each in groups if each.get("name") != "discriminator")
    # Like a discriminator, a loss's own module is no part of the model, and is trained in full.
    assert all(".lora_" in name for name in group["param_names"] if not name.startswith("auxiliary."))
    export = tmp_path / "merged.safetensors"
    cli.run("export", f"weights={run / 'checkpoints' / 'last.ckpt'}", f"output={export}")
    before = dict(taskzoo.load_model(weights).named_parameters())
    after = dict(taskzoo.load_model(export).named_parameters())
    assert before.keys() == after.keys()
    assert any(not torch.equal(before[name], after[name]) for name in before)
    scored = cli.run("eval", f"weights={export}", "trainer.accelerator=cpu")
    assert scored.result["metrics"]["loss"] == pytest.approx(column(run, "val/loss")[3], rel=1e-4)
