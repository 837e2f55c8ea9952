"""Run folders, splits, extending, fine-tuning and callbacks, on the smallest task."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from taskzoo.errors import UserError
from tests.configs import settings_of
from tests.runs import TINY, checkpoint, column, table, wandb_records

pytestmark = pytest.mark.xdist_group("runs")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("my [photos]"), np.random.default_rng(0)
    for index in range(10):
        Image.fromarray(random.integers(0, 256, (24 + index, 30, 3), dtype=np.uint8)).save(
            folder / f"{index}.png"
        )
    return folder


@pytest.fixture(scope="module")
def finished(photos, cli, tmp_path_factory):
    settings = [
        f"data.root={photos}",
        "data.val_fraction=0.3",
        "scheduler=onecycle",
        "scheduler.warmup=0",
        "trainer.log_every_n_steps=1",
    ]
    return cli.run(
        "train", *TINY, *settings, "logger=wandb", f"run_dir={tmp_path_factory.mktemp('finished')}"
    ).run_dir


@pytest.fixture
def run(finished, tmp_path):
    """A copy, and so also a run folder that has moved."""
    return shutil.copytree(finished, tmp_path / "run", symlinks=True)


def test_eval_scores_the_held_out_files_even_after_the_data_has_moved(run, photos, cli, tmp_path):
    held_out, weights = (
        json.loads((run / "split.json").read_text())["held_out"],
        f"weights={run}/checkpoints/last.ckpt",
    )
    moved = shutil.copytree(photos, tmp_path / "moved")
    done = cli.run("eval", weights, f"data.root={moved}", "log_to_run=true")
    assert len(held_out) == 3 and "the run's held-out files" in done.output
    assert [row["name"] for row in table(done.run_dir / "samples.csv")] == held_out
    assert "test/data_" in json.dumps(wandb_records(run))
    assert cli.run("eval", weights, f"data.root={moved}", "data.split=all").result["samples"] == 10
    Image.new("RGB", (20, 20)).save(moved / "0.png")
    changed = cli.run("eval", weights, f"data.root={moved}").result
    assert changed["samples"] == len({*held_out, "0.png"}) == 10 - changed["already_trained"]


def test_fine_tuning_an_export_keeps_what_the_run_held_out(run, photos, cli, tmp_path):
    export = tmp_path / "first.safetensors"
    cli.run("export", f"weights={run}/checkpoints/last.ckpt", f"output={export}")
    # By itself, a new run would hold out one photo at this fraction, and not the run's three.
    keys = (f"data.root={shutil.copytree(photos, tmp_path / 'copy')}", "data.val_fraction=0.1")
    tuned = cli.run("train", *TINY, f"weights={export}", *keys, f"run_dir={tmp_path}/tuned").run_dir
    assert [row["name"] for row in table(tuned / "samples.csv")] == json.loads(
        (run / "split.json").read_text()
    )["held_out"]


def test_weights_without_a_record_of_their_samples_get_one_from_their_data(run, photos, cli, tmp_path):
    contents = torch.load(run / "checkpoints/last.ckpt")
    del contents["taskzoo"]["split"]["seen"]
    contents["taskzoo"]["split"]["listing_rules"] = 2
    torch.save(contents, tmp_path / "old.ckpt")
    (tmp_path / "renamed").mkdir()
    for file in photos.iterdir():
        shutil.copy(file, tmp_path / "renamed" / f"{'abcdefghij'[int(file.stem)]}.png")
    result = cli.run("eval", f"weights={tmp_path}/old.ckpt", f"data.root={tmp_path}/renamed").result
    assert (result["samples"], result["already_trained"]) == (3, 7)


def test_a_longer_run_recomputes_its_schedule(run, cli):
    assert "step 4. Raise trainer.max_steps" in cli.run("train", f"resume={run}").output
    assert cli.run("train", f"resume={run}", "trainer.max_steps=20", "logger=none").result["step"] == 20
    rates, peak = (
        column(run, "train/lr"),
        yaml.safe_load((run / "config.yaml").read_text())["optimizer"]["lr"],
    )
    assert list(rates) == list(range(1, 21))
    assert max(rates.values()) == pytest.approx(peak) and rates[20] < peak / 1000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("task=sr run_dir=RUN", "holds another run"),
        ("resume=RUN model.width=16", "resuming cannot change it"),
        ("resume=RUN task.scale=4", "resuming cannot change it"),
        ("resume=RUN task=flow", "resuming cannot change it"),
        ("resume=RUN optimizer=sgd", "resuming cannot change it"),
        ("resume=RUN trainer.max_steps=2", "at step 4"),
        ("task=flow weights=RUN/checkpoints/last.ckpt", "holds a sr model"),
        ("weights=RUN", "is a run folder"),
    ],
)
def test_a_refusal_leaves_the_run_as_it_was(arguments, message, run, cli):
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    assert message in cli.fails("train", *arguments.replace("RUN", str(run)).split())
    assert before == {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    "node",
    [
        {"_target_": "pathlib.Path.touch"},
        {"_target_": "taskzoo.engine.run.folder.subprocess.Popen"},
        {"_target_": "hydra.utils.get_method", "path": "os.system"},
    ],
)
def test_saved_files_cannot_name_code_to_run(node, run, cli, tmp_path):
    saved = yaml.safe_load((run / "config.yaml").read_text())
    for key in ("optimizer", "callbacks"):
        (run / "config.yaml").write_text(yaml.safe_dump(saved | {key: saved[key] | node}))
        assert "may not name code to run" in cli.fails("train", f"resume={run}", "trainer.max_steps=5")
    for change in ({"target": node["_target_"]}, {"args": {"depths": ({"act": node},)}}):
        contents = checkpoint(run)
        contents["taskzoo"]["model"] |= change
        torch.save(contents, tmp_path / "odd.ckpt")
        with pytest.raises(UserError, match="may not name code to run"):
            settings_of(f"weights={tmp_path / 'odd.ckpt'}", command="eval")


def test_saved_text_is_not_interpolated(run, tmp_path):
    contents = checkpoint(run)
    contents["taskzoo"]["task"]["args"] |= {"_target_": "nowhere.Nothing", "padding": "${oc.env:HOME}"}
    torch.save(contents, tmp_path / "odd.ckpt")
    task = settings_of(f"weights={tmp_path / 'odd.ckpt'}", command="eval").task
    assert (task.target, task.get("padding")) == ("taskzoo.tasks.sr.SuperResolution", "${oc.env:HOME}")


def test_fine_tuning_to_another_scale_says_what_it_reset(run, photos, cli, tmp_path):
    settings = [f"data.root={photos}", "task.scale=3", "trainer.max_steps=0", f"run_dir={tmp_path / 'tuned'}"]
    done = cli.run("train", f"weights={run}/checkpoints/last.ckpt", *settings)
    assert "Reset, because the file has nothing that fits: upsample.0." in done.output
    source, tuned = (checkpoint(each)["state_dict"] for each in (run, done.run_dir))
    for copy in ("model", "ema"):
        assert torch.equal(tuned[f"{copy}.conv_first.weight"], source["ema.conv_first.weight"])


def test_early_stopping_monitors_any_metric_and_numbered_checkpoints_stay(cli, tmp_path):
    settings = [
        "callbacks=early_stopping",
        "callbacks.early_stopping.patience=2",
        "callbacks.early_stopping.min_delta=1",
    ]
    settings += [
        "checkpoint.monitor=val/mae",
        "checkpoint.keep_every=2",
        "checkpoint.every=1",
        "logger=tensorboard",
    ]
    settings += ["trainer.max_steps=50", "trainer.val_check_interval=2", f"run_dir={tmp_path}", "resume=auto"]
    result = cli.run("train", *TINY, *settings).result
    assert (result["status"], result["step"]) == ("finished", 4)
    assert result["best"]["metrics"]["mae"] == min(column(tmp_path, "val/mae").values())
    assert checkpoint(tmp_path, "best.ckpt")["global_step"] == result["best"]["step"]
    kept = ["best.ckpt", "last.ckpt", "previous.ckpt", "step_00000002.ckpt", "step_00000004.ckpt"]
    assert sorted(os.listdir(tmp_path / "checkpoints")) == kept
    assert cli.run("train", *TINY, *settings).result["step"] == 4

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert {each.step: each.value for each in events.Scalars("val/mae")} == pytest.approx(
        column(tmp_path, "val/mae")
    )
    assert events.Tags()["images"] == ["val/comparison"]


def test_saving_by_the_clock(cli, tmp_path):
    cli.run("train", *TINY, "checkpoint.every_minutes=1e-9", f"run_dir={tmp_path}")
    assert checkpoint(tmp_path, "previous.ckpt")["global_step"] == 3


def test_without_a_login_it_says_so_and_trains(cli, tmp_path):
    env = {
        "WANDB_MODE": None,
        "WANDB_API_KEY": None,
        "NETRC": None,
        "HOME": str(tmp_path),
    }
    env["WANDB_BASE_URL"] = "http://127.0.0.1:9"  # so that even a fault here reaches no real server
    output = cli.run("train", *TINY, "logger=wandb", "trainer.accelerator=cpu", cwd=tmp_path, env=env).output
    assert "you are not logged in" in output
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["sr"]


def test_the_authors_layout_refuses_what_it_cannot_express(run, cli, tmp_path):
    message = cli.fails(
        "export", f"weights={run}/checkpoints/last.ckpt", f"output={tmp_path / 'out/model.pth'}"
    )
    assert "bicubic_skip" in message and not list((tmp_path / "out").iterdir())


def test_the_benchmark_command_measures_real_steps(cli, tmp_path):
    result = cli.run("benchmark", *TINY, "steps=4", f"run_dir={tmp_path}").result
    assert result["steps"] == 4 and 0 < result["data_wait"] < 1
    assert result["samples_per_second"] == pytest.approx(8 / result["seconds_per_step"])
    # At least the convolutions' multiply-adds, forward and backward, at 8 x 8 pixels.
    assert result["flops_per_second"] * result["seconds_per_step"] > 8 * 64 * 2 * 3 * 9 * 8 * (8 + 8 + 12)


def test_fetch_says_where_a_network_is_missing_and_accepts_it_once_it_is_there(cli, tmp_path):
    from taskzoo.losses.vgg import VGGFeatureLoss

    torch.save(VGGFeatureLoss().state_dict(), tmp_path / "served.pth")
    patch = f"import taskzoo.losses.vgg as vgg\nvgg.VGG16_BN_Weights.IMAGENET1K_V1.value.url = 'file://{tmp_path}/%s'"
    command, env = (
        ("fetch", "task=sr", "preset=full", "task.losses.vgg=1"),
        {"TORCH_HOME": str(tmp_path / "torch")},
    )
    assert "task.vgg_file" in cli.fails(*command, env=env, patch=patch % "absent.pth")
    cli.run(*command, env=env, patch=patch % "served.pth")
    (tmp_path / "served.pth").unlink()
    done = cli.run(
        "train",
        *TINY,
        "task.losses.vgg=1",
        "trainer.fast_dev_run=true",
        f"run_dir={tmp_path / 'run'}",
        env=env,
        patch=patch % "served.pth",
    )
    assert done.result["metrics"]["loss_vgg"] > 0
    assert not any("vgg" in key for key in checkpoint(done.run_dir)["state_dict"])


def test_a_workspace_shows_the_tasks_own_keys(cli):
    from taskzoo.commands.workspace import build_workspace

    settings = settings_of("task=sr", "logger.entity=lab", command="workspace")
    specification = build_workspace(settings, settings.logger[0])._to_model().spec.model_dump_json()
    assert all(
        key in specification for key in ("val/psnr", "baseline/psnr", "val/comparison", "train/grad_norm")
    )
    assert "offline" in cli.fails("workspace", "task=sr", "logger.entity=lab")


def test_the_original_recipe_takes_steps(photos, cli, tmp_path):
    from taskzoo.losses.vgg import VGGFeatureLoss
    from taskzoo.models.swinir import SwinIR

    torch.save(SwinIR().published_layout(), tmp_path / "swinir.pth")
    torch.save(VGGFeatureLoss().state_dict(), tmp_path / "vgg.pth")
    files = [
        f"weights={tmp_path / 'swinir.pth'}",
        f"task.vgg_file={tmp_path / 'vgg.pth'}",
        f"data.root={photos}",
    ]
    smaller = ["data.patch_size=8", "data.batch_size=2", "trainer.max_steps=2", f"run_dir={tmp_path / 'run'}"]
    done = cli.run("train", "experiment=sr_original", *files, *smaller)
    assert "0.91 M parameters" in done.output
    losses = column(done.run_dir, "val/loss")
    assert losses[2] < losses[0] and done.result["metrics"]["loss_vgg"] > 0


def test_a_value_typed_on_resume_reaches_the_keys_linked_to_it(cli, tmp_path):
    cli.run("train", *TINY, "callbacks=early_stopping", f"run_dir={tmp_path}")
    config = settings_of(f"resume={tmp_path}", "checkpoint.monitor=mae").as_config()
    assert config["callbacks"]["early_stopping"]["monitor"] == "mae"
    assert config["checkpoint"]["mode"] == "auto"


def test_a_run_says_when_its_best_checkpoint_is_its_start(cli, tmp_path):
    first = cli.run("train", *TINY, "trainer.max_steps=2", f"run_dir={tmp_path / 'first'}")
    weights = f"weights={first.run_dir / 'checkpoints' / 'best.ckpt'}"
    harmed = cli.run(
        "train", *TINY, weights, "trainer.max_steps=2", "optimizer.lr=1", f"run_dir={tmp_path / 'second'}"
    )
    assert harmed.result["best"]["step"] == 0
    assert "is in last.ckpt" in harmed.output and "is in last.ckpt" not in first.output
