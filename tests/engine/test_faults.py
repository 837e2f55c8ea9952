"""No fault loses a run."""

import os
import random
import signal
import socket
import subprocess
import time

import psutil
import pytest

from tests.runs import (
    TINY,
    checkpoint,
    column,
    distance,
    during_step,
    result,
    script,
    signal_in_step,
    table,
    wandb_records,
)

RUN = (*TINY, "trainer.max_steps=6", "trainer.val_check_interval=2", "trainer.limit_val_batches=2")
RUN += ("trainer.log_every_n_steps=1", "trainer.accelerator=cpu", "precision=32")
ENDLESS = (*TINY, "trainer.max_steps=1000000", "trainer.val_check_interval=5", "trainer.limit_val_batches=1")

pytestmark = pytest.mark.xdist_group("faults")


def in_second_save(action):
    return f"""
import os, resource, signal, torch
original, calls = torch.save, []
def save(value, file, *arguments, **options):
    calls.append(file)
    if len(calls) == 2:
        {action}
    return original(value, file, *arguments, **options)
torch.save = save
"""


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def unbroken(cli, tmp_path_factory):
    return cli.run("train", *RUN, f"run_dir={tmp_path_factory.mktemp('unbroken')}").run_dir


@pytest.fixture
def launch(tmp_path):
    """Starts a real, endless two-rank command in a process group of its own, and waits for a checkpoint."""
    started = []

    def start(*arguments):
        command = script(
            "train", *ENDLESS, "trainer.devices=2", "trainer.accelerator=cpu", "logger=none", *arguments
        )
        process = psutil.Popen(
            [*command, f"run_dir={tmp_path}"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        started.append(process)
        wait_for(lambda: (tmp_path / "checkpoints" / "last.ckpt").exists() or process.poll() is not None)
        assert process.poll() is None, process.communicate()[0]
        started.extend(process.children(recursive=True))
        return process

    yield start
    for process in started:
        if not has_ended(process):
            process.kill()


@pytest.mark.parametrize(
    ("name", "code", "step"),
    [("SIGTERM", 143, 3), ("SIGINT", 130, 4), ("SIGUSR1", 143, 6), ("SIGUSR2", 143, 1)],
)
def test_a_signal_saves_and_the_resumed_run_repeats_no_row(name, code, step, unbroken, cli, tmp_path):
    stopped = cli.start(
        "train", *RUN, f"run_dir={tmp_path}", patch=signal_in_step(step, name), curves=True
    ).wait()
    assert stopped.codes == [code], stopped.output
    assert (stopped.result["status"], stopped.result["step"]) == ("interrupted", step)
    resumed = cli.run("train", *RUN, f"run_dir={tmp_path}", "resume=auto").result
    assert distance(tmp_path, unbroken) == 0
    assert [int(row["step"]) for row in table(tmp_path / "metrics.csv")] == [1, 2, 3, 4, 5, 6]
    assert column(tmp_path, "val/psnr") == column(unbroken, "val/psnr")
    assert (resumed["status"], resumed["best"]) == ("finished", result(unbroken)["best"])


@pytest.mark.parametrize(
    "strategy",
    [
        ["strategy=ddp_sharded"],
        pytest.param(["strategy=deepspeed", "strategy.stage=3"], marks=pytest.mark.slow),
        pytest.param(["strategy=deepspeed", "strategy.stage=1"], marks=pytest.mark.slow),
        pytest.param(["strategy=deepspeed", "strategy.stage=2"], marks=pytest.mark.slow),
        pytest.param(["strategy=ddp", "precision=16"], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_signal_to_one_rank_stops_all_and_resumes_exactly(strategy, cli, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    cli.run("train", *RUN, *strategy, f"run_dir={whole}", ranks=2)
    stopped = cli.start(
        "train", *RUN, *strategy, f"run_dir={parts}", ranks=2, patch=signal_in_step(3, rank=1)
    ).wait()
    assert stopped.codes == [143, 143], stopped.output
    cli.run("train", f"resume={parts}", ranks=2)
    assert distance(parts, whole) == 0


def test_a_run_moves_between_strategies_and_process_counts(cli, tmp_path):
    settings = [
        *RUN,
        "model.drop_path=0",
        "optimizer=adamw",
        "optimizer.eps=1e-2",
        "scheduler=onecycle",
        "scheduler.warmup=0",
    ]
    settings += ["trainer.gradient_clip_val=0.01", "trainer.max_steps=9", "model.width=6"]
    whole, moved = tmp_path / "whole", tmp_path / "moved"
    cli.run("train", *settings, f"run_dir={whole}")
    legs = [
        (3, [*settings, "strategy=ddp_sharded", f"run_dir={moved}"]),
        (6, [f"resume={moved}", "strategy=deepspeed", "strategy.stage=3"]),
    ]
    for step, arguments in legs:
        stopped = cli.start("train", *arguments, ranks=2, patch=signal_in_step(step)).wait()
        assert stopped.codes == [143, 143], stopped.output
    done = cli.run("train", f"resume={moved}", "strategy=auto", "trainer.devices=1")
    assert "1 CPU process | global batch 8" in done.output
    assert distance(moved, whole) < 1e-5


@pytest.mark.parametrize(
    ("name", "code"), [("SIGTERM", 143), pytest.param("SIGINT", 130, marks=pytest.mark.slow)]
)
def test_a_signal_to_the_whole_group_saves(name, code, launch, cli, tmp_path):
    process = launch("data.num_workers=1")
    others = process.children(recursive=True)
    assert "in use by a live run" in cli.fails("train", *TINY, "resume=auto", f"run_dir={tmp_path}")
    os.killpg(process.pid, getattr(signal, name))
    output = process.communicate(timeout=120)[0]
    assert process.returncode == code and "Traceback" not in output, output
    assert result(tmp_path)["step"] == checkpoint(tmp_path)["global_step"]
    wait_for(lambda: all(map(has_ended, others)), 30)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_a_dead_rank_ends_the_other_and_leaves_no_lock(rank, cli, tmp_path):
    running = cli.start(
        "train", *ENDLESS, "trainer.devices=2", "trainer.accelerator=cpu", f"run_dir={tmp_path}"
    )
    first = psutil.Process(running.processes[0].pid)  # which starts the other itself
    wait_for(lambda: (tmp_path / "checkpoints" / "last.ckpt").exists() or has_ended(first))
    assert not has_ended(first), running.output
    ranks = [first, *first.children()]
    ranks[rank].kill()
    wait_for(lambda: all(map(has_ended, ranks)), 60)
    done = running.wait()
    assert all(done.codes) and "Traceback" not in done.output, done.output
    steps = checkpoint(tmp_path)["global_step"] + 1
    assert (
        cli.run("train", f"resume={tmp_path}", "trainer.devices=1", f"trainer.max_steps={steps}").result[
            "step"
        ]
        == steps
    )


@pytest.mark.slow
def test_a_stuck_rank_times_out(cli, tmp_path):
    patch = during_step(2, "__import__('time').sleep(9); os._exit(9)", rank=1)
    done = cli.start("train", *RUN, "strategy.timeout=6", f"run_dir={tmp_path}", ranks=2, patch=patch).wait()
    assert done.codes == [1, 9] and "strategy.timeout" in done.output


def test_a_kill_during_a_save_leaves_the_earlier_checkpoint(unbroken, cli, tmp_path):
    patch = in_second_save("file.write(b'half'); file.flush(); os.kill(os.getpid(), signal.SIGKILL)")
    assert cli.start("train", *RUN, f"run_dir={tmp_path}", patch=patch).wait().codes == [-9]
    assert checkpoint(tmp_path)["global_step"] == 2
    cli.run("train", f"resume={tmp_path}")
    assert distance(tmp_path, unbroken) == 0
    assert [int(row["step"]) for row in table(tmp_path / "metrics.csv")] == [1, 2, 3, 4, 5, 6]
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["best.ckpt", "last.ckpt", "previous.ckpt"]


def test_a_full_disk_leaves_the_earlier_checkpoint(cli, tmp_path):
    patch = in_second_save("resource.setrlimit(resource.RLIMIT_FSIZE, (30000, 30000))")
    assert "Cannot save" in cli.fails("train", *RUN, f"run_dir={tmp_path}", patch=patch)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["best.ckpt", "last.ckpt"]
    assert (checkpoint(tmp_path)["global_step"], result(tmp_path)["status"]) == (2, "failed")


def test_a_damaged_checkpoint_falls_back_to_the_one_before(unbroken, cli, tmp_path):
    cli.run("train", *RUN, f"run_dir={tmp_path}")
    last = tmp_path / "checkpoints" / "last.ckpt"
    last.write_bytes(last.read_bytes()[:5000])
    assert "Falling back to previous.ckpt, at step 4" in cli.run("train", f"resume={tmp_path}").output
    assert distance(tmp_path, unbroken) == 0
    for file in last.parent.glob("*.ckpt"):
        file.write_bytes(b"")
    assert "Every checkpoint" in cli.fails("train", f"resume={tmp_path}")


NAN_LOSS = "task.loss = lambda batch: {'l1': type(task).loss(task, batch)['l1'] + float('nan')}"


@pytest.mark.parametrize("strategy", ["auto", "deepspeed"])
def test_a_loss_that_stays_non_finite_stops_the_run(strategy, cli, tmp_path):
    settings = [*RUN, "trainer.max_steps=50", "trainer.max_nonfinite_steps=3", f"strategy={strategy}"]
    message = cli.fails("train", *settings, f"run_dir={tmp_path}", patch=during_step(4, NAN_LOSS))
    assert "non-finite since step 4" in message and result(tmp_path)["skipped_steps"] == 3
    assert result(tmp_path)["status"] == "failed"
    assert all(tensor.isfinite().all() for tensor in checkpoint(tmp_path)["state_dict"].values())


def test_one_non_finite_step_is_skipped(cli, tmp_path):
    patch = during_step(2, NAN_LOSS) + during_step(3, "del task.loss")
    cli.run("train", *RUN, f"run_dir={tmp_path}", patch=patch, curves=True)
    assert {
        float(state["step"]) for state in checkpoint(tmp_path)["optimizer_states"][0]["state"].values()
    } == {5}


def test_running_out_of_memory_names_the_keys(cli, tmp_path):
    message = cli.fails("train", *RUN, f"run_dir={tmp_path}", patch=during_step(2, "torch.empty(2**50)"))
    assert "data.batch_size" in message and "activation_checkpointing" in message


def test_a_failing_logger_does_not_end_training(cli, tmp_path):
    patch = "import wandb\nwandb.Run.log = lambda *arguments, **options: 1 / 0"
    done = cli.run("train", *RUN, "logger=wandb", f"run_dir={tmp_path}", patch=patch)
    assert "The logger failed" in done.output and done.result["status"] == "finished"


def test_an_unreachable_wandb_goes_offline_and_a_resume_continues_its_run(cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:  # accepts, and never answers
        server = f"http://127.0.0.1:{silent.getsockname()[1]}"
        env = {
            "WANDB_MODE": "online",
            "WANDB_API_KEY": "0" * 40,
            "WANDB_BASE_URL": server,
            "no_proxy": "127.0.0.1",
        }
        done = cli.run("train", *RUN, "logger=wandb", f"run_dir={tmp_path}", env=env)
    assert f"W&B is offline, as {server} is unreachable" in done.output
    cli.run("train", f"resume={tmp_path}", "trainer.max_steps=7")
    assert len(wandb_records(tmp_path)) == 2
    assert len({folder.name.rpartition("-")[2] for folder in (tmp_path / "wandb").glob("offline-run-*")}) == 1


@pytest.mark.slow
def test_twenty_kills_at_random_moments_change_nothing(cli, tmp_path):
    settings = [
        *RUN,
        "trainer.max_steps=700",
        "trainer.val_check_interval=50",
        "checkpoint.every=3",
        "resume=auto",
    ]
    whole, killed, moments = tmp_path / "whole", tmp_path / "killed", random.Random(0)
    cli.run("train", *settings, f"run_dir={whole}")
    for attempt in range(20):
        running = cli.start("train", *settings, f"run_dir={killed}")
        if attempt % 4:  # the others hit the start-up, however slow the machine is
            wait_for(lambda running=running: "task sr" in running.output)
        time.sleep(moments.uniform(0, 0.6))
        running.processes[0].kill()
        assert running.wait().codes == [-9]
    assert checkpoint(killed)["global_step"] > 0
    cli.run("train", *settings, f"run_dir={killed}")
    assert distance(killed, whole) == 0
    assert column(killed, "train/loss") == column(whole, "train/loss")
