"""Sweeps, and ranks that others start."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

from tests.commands import FORKED_JOBS, free_port
from tests.runs import TINY, column, distance, result, script, table, wandb_records

SHORT = (*TINY, "trainer.max_steps=3", "trainer.limit_val_batches=2", "trainer.accelerator=cpu")


def test_a_sweep_survives_a_failed_job_and_never_repeats_or_relabels_a_finished_one(cli, tmp_path):
    runs, fails = (partial(each, "train", patch=FORKED_JOBS) for each in (cli.run, cli.fails))
    sweep = ["-m", *SHORT, "optimizer.lr=-1,1e-3", "logger=wandb", "resume=auto", f"run_dir={tmp_path}"]
    assert "1 of 2 jobs did not finish" in fails(*sweep)
    good, bad = table(tmp_path / "summary.csv")
    assert (good["status"], bad["status"]) == ("finished", "failed")
    refused = result(tmp_path / bad["folder"])
    assert (
        refused["status"] == "failed" and "optimizer" in refused["error"] and bad["error"] == refused["error"]
    )
    assert refused["error"] in (tmp_path / bad["folder"] / "train.log").read_text()
    job = tmp_path / good["folder"]
    assert float(good["psnr"]) == result(job)["best"]["metrics"]["psnr"]
    assert (tmp_path / "comparison.png").is_file()
    assert "holds another sweep" in fails(*(each for each in sweep if each != "resume=auto"))
    saved = (job / "checkpoints" / "last.ckpt").stat().st_mtime_ns
    fewer = [each.replace("lr=-1,1e-3", "lr=1e-3") for each in sweep]  # the finished job gets another number
    assert "This run has finished" in runs(*fewer).output
    assert [row["folder"] for row in table(tmp_path / "summary.csv")] == [good["folder"]]
    config = (job / "config.yaml").read_bytes()
    assert "seed=5 would train nothing" in fails(*fewer, "seed=5")
    assert [(row["status"], row["psnr"]) for row in table(tmp_path / "summary.csv")] == [("failed", "")]
    assert (job / "config.yaml").read_bytes() == config
    assert (job / "checkpoints" / "last.ckpt").stat().st_mtime_ns == saved
    (records,) = wandb_records(job)
    run = json.dumps([record for record in records if record["type"] == "run"])
    assert "optimizer.lr=0.001" in run and tmp_path.name in run


@pytest.mark.slow
def test_a_sweep_over_rates_and_strategies(cli, tmp_path):
    swept = ["optimizer.lr=1e-4,3e-4", "strategy=ddp,ddp_sharded,deepspeed"]
    cli.run(
        "train",
        "-m",
        "task=sr",
        *swept,
        "trainer.devices=2",
        "trainer.max_steps=10",
        "logger=wandb",
        cwd=tmp_path,
    )
    (folder,) = (tmp_path / "runs" / "sweeps").iterdir()
    rows = table(folder / "summary.csv")
    assert len(rows) == len([each for each in folder.iterdir() if each.is_dir()]) == 6
    assert [float(row["psnr"]) for row in rows] == sorted((float(row["psnr"]) for row in rows), reverse=True)
    for row in rows:
        (records,) = wandb_records(folder / row["folder"])
        assert f"optimizer.lr={row['optimizer.lr']},strategy={row['strategy']}" in json.dumps(records)
        assert "val/psnr" in json.dumps([record for record in records if record["type"] == "history"])


@pytest.mark.slow
def test_an_interrupted_sweep_continues(cli, tmp_path):
    sweep = [
        "-m",
        *SHORT,
        "trainer.max_steps=300",
        "trainer.val_check_interval=20",
        "seed=0,1",
        "resume=auto",
    ]
    running = cli.start("train", *sweep, f"run_dir={tmp_path}")
    while not list(tmp_path.glob("0_*/checkpoints/last.ckpt")):
        assert running.processes[0].is_alive(), running.output
        time.sleep(0.05)
    os.kill(running.processes[0].pid, signal.SIGTERM)
    assert running.wait().codes == [143]
    assert [row["status"] for row in table(tmp_path / "summary.csv")] == ["interrupted"]
    assert "Resuming" in cli.run("train", *sweep, f"run_dir={tmp_path}").output
    assert [row["status"] for row in table(tmp_path / "summary.csv")] == ["finished"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("trials", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_optuna_maximises_the_lead_metric(trials, cli, tmp_path):
    search = [
        "hydra/sweeper=optuna",
        f"hydra.sweeper.n_trials={trials}",
        "optimizer.lr=tag(log,interval(1e-4,1e-2))",
    ]
    patch = """
import optuna
original = optuna.Study.tell
def tell(study, **given):
    print("TOLD", study.direction.name, given["values"][0], flush=True)
    return original(study, **given)
optuna.Study.tell = tell
"""
    done = cli.run("train", "-m", *SHORT, *search, f"run_dir={tmp_path}", patch=patch)
    rows = table(tmp_path / "summary.csv")
    assert len(rows) == trials
    assert all(f"TOLD MAXIMIZE {row['psnr']}" in done.output for row in rows)


@pytest.mark.slow
def test_submitit_runs_a_sweep(cli, tmp_path):
    cli.run("train", "-m", *SHORT, "hydra/launcher=submitit_local", "seed=0,1", f"run_dir={tmp_path}")
    assert [row["status"] for row in table(tmp_path / "summary.csv")] == ["finished"] * 2


@pytest.mark.slow
def test_two_torchrun_nodes_share_one_folder_and_train_as_two_devices(cli, tmp_path):
    reference = cli.run("train", *SHORT, f"run_dir={tmp_path / 'two'}", ranks=2)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = script("train", *SHORT, "logger=none")[1:]
    nodes = [subprocess.Popen([*torchrun, f"--node-rank={node}", *command], cwd=tmp_path) for node in "01"]
    assert [node.wait() for node in nodes] == [0, 0]
    (folder,) = (tmp_path / "runs" / "sr").iterdir()
    assert distance(folder, reference.run_dir) == 0
    assert column(folder, "val/psnr") == column(reference.run_dir, "val/psnr")
