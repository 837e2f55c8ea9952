"""Lightning's callbacks, loggers, schedulers and Trainer arguments under the train command."""

import json

import pytest
import torch
from torch.optim import lr_scheduler

from tests.runs import checkpoint, column, distance, signal_in_step, table, wandb_records

STOCK = "_target_: pytorch_lightning.callbacks."


def journal(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def journalled(lab, file):
    return [
        lab({"callbacks/journal": "_target_: parts.Journal"}),
        "callbacks=journal",
        f"+callbacks.journal.file={file}",
    ]


def stop_and_resume(cli, arguments, run, step, **options):
    stopped = cli.start("train", *arguments, f"run_dir={run}", patch=signal_in_step(step), **options).wait()
    assert set(stopped.codes) == {143}, stopped.output
    return cli.run("train", arguments[0], f"resume={run}", **options)


def test_epoch_hooks_are_real(lab, small, cli, tmp_path):
    settings = [*journalled(lab, tmp_path / "notes"), *small, "data.batch_size=1", "trainer.max_steps=7"]
    cli.run(
        "train",
        *settings,
        "trainer.val_check_interval=1ep",
        "data.num_workers=1",
        f"run_dir={tmp_path / 'run'}",
    )
    notes = journal(tmp_path / "notes")
    assert notes[0][3] == {"logger": "MetricsFile", "log_dir": str(tmp_path / "run"), "epochs": 3}
    assert [note[:3] for note in notes[1:] if note[0] != "batch"] == [
        *(["epoch_start", 0, 0], ["validation", 0, 3], ["epoch_end", 0, 3]),
        *(["epoch_start", 1, 3], ["validation", 1, 6], ["epoch_end", 1, 6]),
        *(["epoch_start", 2, 6], ["validation", 2, 7], ["epoch_end", 2, 7]),
    ]
    batches = [note[3] for note in notes if note[0] == "batch"]
    assert [each["index"] for each in batches] == [*range(9), *range(9), *range(3)]
    assert len({each["names"][0] for each in batches[9:18]}) == 9


@pytest.mark.slow
@pytest.mark.parametrize("step", [2, 3, 6])
def test_a_stop_changes_no_hook_wherever_it_falls(step, lab, small, cli, tmp_path):
    """Step 3 ends an epoch and is validated, and step 6 also ends the run."""
    length = [*small, "trainer.max_steps=6", "trainer.val_check_interval=3"]
    cli.run("train", *journalled(lab, tmp_path / "a"), *length, f"run_dir={tmp_path / 'whole'}")
    stop_and_resume(cli, [*journalled(lab, tmp_path / "b"), *length], tmp_path / "parts", step)
    whole, parts = ([note for note in journal(tmp_path / name) if note[0] != "start"] for name in "ab")
    assert parts == whole


def test_stock_callbacks_do_their_work(lab, small, cli, tmp_path):
    files = {
        "callbacks/top": STOCK
        + "ModelCheckpoint\nmonitor: val/mae\nsave_top_k: 2\nsave_last: true\nfilename: '{step}'",
        "callbacks/rates": STOCK + "LearningRateMonitor",
        "callbacks/usage": STOCK + "DeviceStatsMonitor",
        "callbacks/shown": f"bar:\n  {STOCK}TQDMProgressBar\nsummary:\n  {STOCK}ModelSummary",
    }
    settings = [
        lab(files),
        *small,
        "callbacks=[top,rates,usage,shown]",
        "trainer.max_steps=8",
        "trainer.val_check_interval=2",
    ]
    done = stop_and_resume(cli, settings, tmp_path / "run", 5)
    run = done.run_dir
    scores = {step: value for step, value in column(run, "val/mae").items() if step}
    best = sorted(scores, key=scores.get)[:2]
    assert {file.name for file in run.glob("checkpoints/step=*")} == {f"step={step}.ckpt" for step in best}
    assert checkpoint(run)["global_step"] == 8 and not list(run.glob("checkpoints/last-*"))
    assert list(column(run, "lr-Adam").values()) == list(column(run, "train/lr").values())
    assert any("cpu_percent" in key for key in table(run / "metrics.csv")[0])
    assert "Epoch 2" in done.output and "Trainable params" in done.output and "Warning" not in done.output


def test_lightnings_early_stopping_ends_the_run_and_a_misspelt_monitor_costs_no_step(
    lab, small, cli, tmp_path
):
    option = lab({"callbacks/stop": STOCK + "EarlyStopping\nmonitor: val/mae\nmin_delta: 1.0\npatience: 1"})
    settings = [option, *small, "callbacks=stop", "trainer.max_steps=50", "trainer.val_check_interval=2"]
    assert cli.run("train", *settings, f"run_dir={tmp_path / 'run'}").result["step"] == 4
    output = cli.fails("train", *settings, "callbacks.stop.monitor=val_mae", f"run_dir={tmp_path / 'typo'}")
    assert "Did you mean val/mae?" in output and not column(tmp_path / "typo", "train/loss")


def test_self_log_reaches_every_logger_at_the_runs_own_steps(lab, small, cli, tmp_path):
    option = lab(
        {
            "logger/csv": "_target_: pytorch_lightning.loggers.CSVLogger\nsave_dir: ${hydra:runtime.output_dir}/own"
        }
    )
    settings = [
        *journalled(lab, tmp_path / "notes"),
        *small,
        "task._target_=parts.Chatty",
        "trainer.max_steps=6",
    ]
    cli.run(
        "train",
        *settings,
        "logger=[csv,wandb,tensorboard]",
        "logger.wandb.project=7",
        "trainer.log_every_n_steps=2",
        cwd=tmp_path,
    )
    (run,) = tmp_path.glob("runs/sr/*")
    assert list(column(run, "own/brightness")) == [2, 4, 6]
    assert column(run, "own/step") == {3: 1, 6: 4} and column(run, "own/seen") == {6: 1}
    log_dir = run / "own" / "lightning_logs" / "version_0"
    assert journal(tmp_path / "notes")[0][3] == {"logger": "CSVLogger", "log_dir": str(log_dir), "epochs": 2}
    assert {"own/brightness", "val/psnr", "train/loss"} <= table(log_dir / "metrics.csv")[0].keys()
    assert "own/brightness" in json.dumps(wandb_records(run)) and list(run.glob("tensorboard/events*"))
    scored = cli.run(
        "eval", option, f"weights={run}/checkpoints/last.ckpt", "task._target_=parts.Chatty", "logger=csv"
    )
    assert scored.result["metrics"]["own/seen"] == 1 and list(scored.run_dir.glob("own/*/*/metrics.csv"))


SCHEDULERS = {
    "step": (
        "_target_: torch.optim.lr_scheduler.StepLR\nstep_size: 2\ngamma: 0.5",
        1,
        lambda o: lr_scheduler.StepLR(o, 2, 0.5),
    ),
    "epoch": (
        "_target_: torch.optim.lr_scheduler.MultiStepLR\n_partial_: true\nmilestones: [1, 2]\ninterval: epoch",
        3,
        lambda o: lr_scheduler.MultiStepLR(o, [1, 2]),
    ),
    "nested": (
        """
        _target_: torch.optim.lr_scheduler.SequentialLR
        milestones: [2]
        schedulers:
          - {_target_: torch.optim.lr_scheduler.LinearLR, total_iters: 2}
          - {_target_: torch.optim.lr_scheduler.CosineAnnealingLR, T_max: "${trainer.max_steps}"}
        """,
        1,
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o, total_iters=2), lr_scheduler.CosineAnnealingLR(o, 8)], [2]
        ),
    ),
}


def plain_rates(make, rate, every, steps):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], rate)
    scheduler, rates = make(optimizer), {}
    for step in range(1, steps + 1):
        rates[step] = optimizer.param_groups[0]["lr"]
        optimizer.step()
        if step % every == 0:
            scheduler.step()
    return rates


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_torch_scheduler_gives_the_rates_of_a_plain_loop_across_a_stop(name, lab, small, cli, tmp_path):
    text, every, make = SCHEDULERS[name]
    settings = [
        lab({"scheduler/mine": text}),
        *small,
        "scheduler=mine",
        "optimizer.lr=0.01",
        "trainer.max_steps=8",
    ]
    run = stop_and_resume(cli, settings, tmp_path / "run", 4).run_dir
    assert column(run, "train/lr") == plain_rates(make, 0.01, every, 8)
    cli.run("train", settings[0], f"resume={run}", "optimizer.lr=0.02", "trainer.max_steps=9")
    if name != "nested":  # whose length follows the run's
        assert column(run, "train/lr")[9] == plain_rates(make, 0.02, every, 9)[9]


def test_torchs_plateau_scheduler_steps_at_each_validation(lab, small, cli, tmp_path):
    text = "_target_: torch.optim.lr_scheduler.ReduceLROnPlateau"
    text += "\nmonitor: val/psnr\nmode: max\npatience: 0\nthreshold: 9.0"
    settings = [lab({"scheduler/mine": text}), *small, "scheduler=mine", "optimizer.lr=1e-3"]
    run = stop_and_resume(
        cli, [*settings, "trainer.max_steps=7", "trainer.val_check_interval=2"], tmp_path / "run", 5
    ).run_dir
    assert list(column(run, "train/lr").values()) == pytest.approx([1e-3] * 4 + [1e-4] * 2 + [1e-5])


def test_a_rate_that_a_callback_sets_is_kept_across_steps_and_a_stop(lab, small, cli, tmp_path):
    settings = [
        lab({"callbacks/brake": "_target_: parts.Brake"}),
        *small,
        "callbacks=brake",
        "scheduler=step",
    ]
    settings += ["scheduler.warmup=0", "scheduler.every=7", "optimizer.lr=6e-3", "trainer.max_steps=8"]
    run = stop_and_resume(cli, settings, tmp_path / "run", 5).run_dir
    assert list(column(run, "train/lr").values()) == pytest.approx([6e-3] * 3 + [3e-3] * 3 + [1e-3, 1e-4])


def test_weight_averaging_starts_is_scored_and_resumes(lab, small, cli, tmp_path):
    files = {
        "callbacks/swa": STOCK
        + "StochasticWeightAveraging\nswa_lrs: 0.02\nswa_epoch_start: 2\nannealing_epochs: 1",
        "model/mine": "_target_: parts.Net\nnorm: {_target_: torch.nn.BatchNorm2d, _partial_: true}",
    }
    settings = [
        lab(files),
        *small,
        "model=mine",
        "callbacks=swa",
        "trainer.max_steps=12",
        "checkpoint.keep_every=3",
    ]
    done = cli.run("train", *settings, f"run_dir={tmp_path / 'whole'}")
    run = done.run_dir
    assert done.result["step"] == 12 and column(run, "train/lr")[12] == pytest.approx(0.02)
    starts = [
        checkpoint(run, f"step_{step:08d}.ckpt")["state_dict"]["model.last.weight"] for step in (3, 6, 9)
    ]
    final = checkpoint(run)["state_dict"]
    torch.testing.assert_close(final["ema.last.weight"], torch.stack(starts).mean(0))
    assert final["ema.norm.num_batches_tracked"] == 3
    scored = cli.run("eval", settings[0], f"weights={run}/checkpoints/last.ckpt", "trainer.accelerator=cpu")
    assert scored.result["metrics"] == pytest.approx(done.result["metrics"])
    assert distance(stop_and_resume(cli, settings, tmp_path / "parts", 8).run_dir, run) == 0


def test_limit_train_batches_shortens_the_epoch(lab, small, cli, tmp_path):
    settings = ["trainer.limit_train_batches=2", "trainer.max_epochs=3", "trainer.check_val_every_n_epoch=2"]
    done = cli.run("train", *small, *settings, "trainer.num_sanity_val_steps=2", f"run_dir={tmp_path}")
    assert done.result["step"] == 6 and list(column(tmp_path, "val/loss")) == [0, 4, 6]


def test_overfit_batches_repeats_the_same_samples(lab, small, cli, tmp_path):
    cli.run(
        "train",
        *journalled(lab, tmp_path / "notes"),
        *small,
        "+trainer.overfit_batches=1",
        f"run_dir={tmp_path / 'run'}",
    )
    names = [tuple(note[3]["names"]) for note in journal(tmp_path / "notes") if note[0] == "batch"]
    assert len(names) == 4 and len(set(names)) == 1


def test_clipping_by_value_bounds_each_element(small, cli, tmp_path):
    settings = [
        "optimizer=sgd",
        "optimizer.lr=1",
        "scheduler=constant",
        "scheduler.warmup=0",
        "trainer.max_steps=1",
    ]
    clip = [
        "trainer.gradient_clip_val=1e-3",
        "trainer.gradient_clip_algorithm=value",
        "trainer.num_sanity_val_steps=1",
    ]
    cli.run("train", *small, *settings, *clip, f"run_dir={tmp_path}")
    before, after = (checkpoint(tmp_path, name)["state_dict"] for name in ("previous.ckpt", "last.ckpt"))
    moves = torch.cat(
        [(after[key] - before[key]).abs().flatten() for key in after if key.startswith("model.")]
    )
    assert moves.max() == pytest.approx(1e-3, rel=1e-3) and (moves > 0.99e-3).sum() > 1


def test_a_task_with_its_own_configure_optimizers_trains_and_resumes(lab, small, cli, tmp_path):
    task = "# @package _global_\ntask: {_target_: parts.OwnOptimizer}"
    settings = [lab({"experiment/own": task}), *small, "experiment=own"]
    cli.run("train", *settings, f"run_dir={tmp_path / 'whole'}")
    run = stop_and_resume(cli, settings, tmp_path / "parts", 2).run_dir
    assert list(column(run, "train/lr").values()) == [0.1, 0.05, 0.025, 0.0125]
    assert distance(run, tmp_path / "whole") == 0
    assert "cannot shard" in cli.fails(
        "train", *settings, "strategy=ddp_sharded", f"run_dir={tmp_path / 'sharded'}"
    )
