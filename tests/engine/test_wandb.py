"""W&B's real client, offline and against a stand-in server on loopback."""

import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import wandb
import yaml

from taskzoo.engine.config.request import Request
from taskzoo.engine.configure import configure
from taskzoo.engine.loggers import chosen, wandb_upload
from taskzoo.engine.loggers import wandb as ours
from taskzoo.engine.loggers.wandb_sweep import beside_sweep
from tests.runs import ROOT, TINY, column, during_step, result, signal_in_step, wandb_records
from tests.wandb_server import DEFAULT_ENTITY, KEY, StandIn

SHORT = (*TINY, "trainer.max_steps=4", "trainer.val_check_interval=2", "trainer.limit_val_batches=1")
SHORT += ("trainer.accelerator=cpu", "logger=wandb")
WANDB = Path(sys.executable).with_name("wandb")

pytestmark = pytest.mark.xdist_group("wandb")


@pytest.fixture
def server(tmp_path_factory):
    with StandIn(tmp_path_factory.mktemp("home")) as server:
        yield server


def saved_config(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def as_agent(folder, parameters):
    """The variables that `wandb agent` gives a trial."""
    file = folder / "trial.yaml"
    entries = {name: {"value": value} for name, value in parameters.items()}
    file.write_text(yaml.safe_dump({"wandb_version": 1} | entries))
    place = {"WANDB_ENTITY": "lab", "WANDB_PROJECT": "search", "WANDB_RUN_ID": "trial1"}
    return place | {"WANDB_SWEEP_ID": "sweep1", "WANDB_SWEEP_PARAM_PATH": str(file)}


@pytest.mark.parametrize(
    ("netrc", "reason"),
    [
        (f"machine api.wandb.ai login user password {KEY}", None),  # as every earlier `wandb login` wrote it
        (f"machine example.invalid login user password {KEY}", "you are not logged in"),
        ("machine api.wandb.ai login user password short", "the login cannot be used"),
    ],
)
def test_wandb_itself_says_whether_there_is_a_login(netrc, reason, monkeypatch, tmp_path):
    """This needs W&B's default address, so everything that could send is replaced by a failure."""
    monkeypatch.setattr(ours, "_answers", lambda _: True)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a look-up"))
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("W&B's service was started"))
    (tmp_path / "netrc").write_text(netrc)
    own = {"HOME": str(tmp_path), "NETRC": str(tmp_path / "netrc"), "WANDB_ERROR_REPORTING": "false"}
    monkeypatch.setattr(os, "environ", own | {"WANDB_DISABLE_GIT": "true", "WANDB_DIR": str(tmp_path)})
    wandb.teardown()
    try:
        given = ours.reason_to_stay_offline("online", ours.stored_settings().base_url)
    finally:
        wandb.teardown()
    assert given is None if reason is None else given.startswith(reason)


def test_variables_beat_our_defaults_and_a_typed_key_beats_them(monkeypatch):
    def planned(*overrides):
        settings = configure(Request.of("train", [*TINY, *overrides])).settings
        (logger,) = chosen.plan_loggers(settings.logger, Path("runs/folder"), settings)
        return [logger.get(key) for key in ("project", "name", "entity", "group", "id")]

    assert planned()[:4] == ["taskzoo", "folder", None, None]
    values = {"PROJECT": "2027", "NAME": "${odd}", "ENTITY": "lab", "RUN_GROUP": "g", "RUN_ID": "007"}
    for name, value in values.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    assert planned() == list(values.values())
    typed = ["logger.project=taskzoo", "logger.name=n", "logger.entity=e", "logger.group=h", "logger.id=i"]
    assert planned(*typed) == ["taskzoo", "n", "e", "h", "i"]


def test_a_workspace_takes_its_owner_from_the_variable(cli):
    assert "as its mode is offline" in cli.fails("workspace", "task=sr", env={"WANDB_ENTITY": "lab"})


def test_the_parts_of_an_offline_run_are_marked_for_appending(cli, tmp_path):
    run = tmp_path / "it's a run"
    env = {"WANDB_PROJECT": "from-variable", "WANDB_RUN_ID": "chosen"}
    first = cli.start("train", *SHORT, f"run_dir={run}", env=env, patch=signal_in_step(3)).wait()
    assert shlex.split(first.output.partition("To upload later: ")[2].splitlines()[0]) == [
        "wandb",
        "sync",
        f"{run}/wandb/offline-run-*",
    ]
    cli.run("train", f"resume={run}", env={"WANDB_RUN_ID": "another"})
    starts = [next(each["run"] for each in part if each["type"] == "run") for part in wandb_records(run)]
    places = [(each["project"], each["run_id"], each.get("resume")) for each in starts]
    assert places == [("from-variable", "chosen", True)] * 2


@pytest.mark.slow
def test_a_live_run_is_found_again_by_resuming_and_by_eval(server, cli, tmp_path):
    options = {"env": server.variables}
    stopped = cli.start("train", *SHORT, f"run_dir={tmp_path}", patch=signal_in_step(3), **options).wait()
    assert stopped.codes == [143] and f"W&B: {server.url}/{DEFAULT_ENTITY}/taskzoo" in stopped.output
    assert saved_config(tmp_path)["logger"]["entity"] == DEFAULT_ENTITY
    # A colleague's shell, which has another default.
    options = {"env": server.variables | {"WANDB_ENTITY": "other", "WANDB_PROJECT": "other"}}
    done = cli.run("train", f"resume={tmp_path}", "logger.log_checkpoint=true", **options)
    assert "Warning" not in done.output
    cli.run("eval", f"weights={tmp_path / 'checkpoints' / 'best.ckpt'}", "log_to_run=true", **options)
    (run,) = server.runs.values()
    assert run.column("val/psnr") == pytest.approx(column(tmp_path, "val/psnr"))
    assert run.summary["best/psnr"] == pytest.approx(result(tmp_path)["best"]["metrics"]["psnr"])
    assert "test/data/psnr" in run.summary and "val/worst_samples" in run.summary
    assert f"model-{saved_config(tmp_path)['logger']['id']}" in server.artifacts


@pytest.mark.slow
def test_a_trial_keeps_its_place_and_its_parameters_when_resumed_by_hand(server, cli, tmp_path):
    parameters = {"optimizer.lr": 0.002, "scheduler": "cosine"}
    flags = [f"--{key}={value}" for key, value in parameters.items()]
    arguments = [*SHORT, "logger.project=mine", f"run_dir={tmp_path / 'run'}", *flags]
    env = server.variables | as_agent(tmp_path, parameters)
    stopped = cli.start("train", *arguments, env=env, patch=signal_in_step(3)).wait()
    assert "logger.project is not used: the sweep's agent has chosen search" in stopped.output
    cli.run("train", f"resume={tmp_path / 'run'}", env=server.variables)
    assert list(server.runs) == ["lab/search/trial1"]
    run = server.runs["lab/search/trial1"]
    assert (run.details["sweep"], list(run.column("val/psnr"))) == ("sweep1", [2, 4])
    assert run.config.items() >= parameters.items()
    assert "lr" not in run.config["optimizer"] and run.config["scheduler_config"]["name"] == "cosine"


def test_each_parameter_of_a_sweep_appears_once(monkeypatch, tmp_path):
    parameters = {
        "seed": 3,
        "data": {"batch_size": 4},
        "trainer.max_epochs": 2,
        "+task.own": 1,
        "model": "raft",
    }
    monkeypatch.setenv("WANDB_SWEEP_PARAM_PATH", as_agent(tmp_path, parameters)["WANDB_SWEEP_PARAM_PATH"])
    config = {
        "seed": 3,
        "data": {"batch_size": 4, "root": "a"},
        "task": {"own": 1},
        "model": {"name": "raft"},
    }
    config["trainer"] = {"max_epochs": None, "max_steps": 80}
    assert beside_sweep(config, tmp_path / "wandb") == parameters | {
        "data": {"batch_size": 4, "root": "a"},
        "trainer": {"max_steps": 80},
        "task": {},
        "model_config": {"name": "raft"},
    }


@pytest.mark.slow
def test_the_real_agent_runs_the_documented_sweep(server, tmp_path):
    server.sweep = yaml.safe_load((ROOT / "examples" / "wandb_sweep.yaml").read_text())
    server.sweep["program"] = str(ROOT / server.sweep["program"])
    server.sweep["command"] += ["preset=tiny", "trainer.max_steps=2", "trainer.accelerator=cpu"]
    trials = {
        f"trial{index}": {
            name: choice["values"][index] if "values" in choice else (choice["min"], choice["max"])[index]
            for name, choice in server.sweep["parameters"].items()
        }
        for index in (0, 1)
    }
    server.trials = dict(trials)
    env = os.environ | server.variables | {"PATH": f"{WANDB.parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run([WANDB, "agent", "--count=2", "lab/search/sweep1"], env=env, cwd=tmp_path, check=True)
    for folder, (run_id, parameters) in zip(sorted(tmp_path.glob("runs/sr/*")), trials.items(), strict=True):
        config = saved_config(folder)
        run = server.runs[f"lab/search/{run_id}"]
        assert [config["logger"][key] for key in ("entity", "project", "id")] == ["lab", "search", run_id]
        assert config["optimizer"].items() >= {"lr": parameters["optimizer.lr"]}.items()
        assert config["task"]["ema_decay"] == parameters["task.ema_decay"]
        assert run.config.items() >= parameters.items() and run.exit_code == 0
        assert run.summary[server.sweep["metric"]["name"]] == pytest.approx(result(folder)["metrics"]["psnr"])


SIGNAL_AT_FINISH = """
import os, signal
from taskzoo.engine.loggers import chosen
finish = chosen._finish_run
chosen._finish_run = lambda *given: (os.kill(os.getpid(), signal.SIGTERM), finish(*given))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("moment", "status"), [("training", 143), ("uploading", 0)])
def test_a_server_that_is_down_does_not_hold_a_signalled_job(moment, status, server, tmp_path):
    """A real interpreter, since W&B waits once more as that exits. Uncapped, the wait is 900 s."""
    action = f"open({str(server.outage)!r}, 'w').close()"
    if moment == "training":
        program = during_step(3, f"{action}; os.kill(os.getpid(), signal.SIGUSR1)")
    else:
        program = during_step(3, action) + SIGNAL_AT_FINISH
    program += "from taskzoo.cli.train import main; main()"
    command = [sys.executable, "-c", program, *SHORT, f"run_dir={tmp_path}"]
    done = subprocess.run(
        command, env=os.environ | server.variables, cwd=ROOT, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == status and "W&B had not finished uploading" in done.stdout, done
    assert result(tmp_path)["status"] == ("interrupted" if status else "finished")
    server.outage.unlink()
    _, *advice = shlex.split(done.stdout.partition("To send the rest: ")[2].splitlines()[0])
    subprocess.run([WANDB, *advice], env=os.environ | server.variables, cwd=server.home, check=True)
    (run,) = server.runs.values()
    assert run.column("val/psnr") == pytest.approx(column(tmp_path, "val/psnr"))


def test_a_signal_that_also_ended_wandbs_process_leaves_the_rest_to_sync(monkeypatch):
    def finish():
        raise ConnectionResetError

    hooks = []
    monkeypatch.setattr(wandb_upload.atexit, "register", lambda *call: hooks.append(call))
    with pytest.raises(ConnectionResetError):
        wandb_upload.wait_for_upload(finish, 0)
    assert not wandb_upload.wait_for_upload(finish, 143) and hooks == [(os._exit, 143)]
