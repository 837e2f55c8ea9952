"""A made-up name is in every path, file name and variable. Neither W&B nor an export may get it."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Literal

import pytest
import yaml

import taskzoo
from taskzoo.core.checkpoint import Description, Part
from taskzoo.engine.config import tree
from taskzoo.engine.loggers import chosen
from taskzoo.engine.loggers.wandb_privacy import checkpoint_to_send, sends_data
from taskzoo.engine.run.console import NO_TELEMETRY
from taskzoo.engine.run.sharing import WITHHELD, public_config, public_description
from taskzoo.errors import UserError
from tests.configs import settings_of
from tests.flow_files import write_scene
from tests.keypoints_data import save_image, save_json
from tests.runs import ROOT, TINY, checkpoint, contents, wandb_records
from tests.wandb_server import StandIn

NAME = "Quorvane"
SHORT = ("preset=tiny", "trainer.accelerator=cpu", "precision=32", "trainer.max_steps=1")
RUN = f"{NAME}_run"
BEST = f"{RUN}/checkpoints/best.ckpt"
TASKS = [
    pytest.param(each, marks=() if each == "diffusion" else pytest.mark.slow) for each in tree.options("task")
]


def write_data(task, root):
    """Return the keys that the task needs beside `data.root`."""
    if task == "flow":
        for index in range(4):
            write_scene(root / f"{NAME}_set" / f"{NAME}_{index}", size=(24, 32), seed=index)
        return [f"data.mix={{{NAME}_set:2}}"]
    names = [f"{NAME}_{'ab'[index % 2]}/{NAME}_{letter}.png" for index, letter in enumerate("uvwxyz")]
    for index, name in enumerate(names):
        save_image(root / name, 32, 32, index)
    if task == "keypoints":
        points = [8, 8, 2, 20, 20, 2]
        labels = {
            "images": [{"id": index, "file_name": name} for index, name in enumerate(names)],
            "categories": [{"id": 1, "name": NAME, "keypoints": ["top", "bottom"]}],
            "annotations": [
                {"id": index, "image_id": index, "category_id": 1, "keypoints": points} for index in range(6)
            ],
        }
        save_json(root / f"{NAME}.json", labels)
        return [f"data.labels_file={root / NAME}.json", "data.pixel_spacing=0.3"]
    return ["task.conditional=false"] if task == "diffusion" else []  # an export keeps its classes


@pytest.fixture
def server(tmp_path):
    (tmp_path / f"{NAME}_home").mkdir()
    with StandIn(tmp_path / f"{NAME}_home") as server:
        yield server


@pytest.fixture
def place(server, tmp_path):
    """The folder and variables of a user whose W&B client collects what it does by default."""
    (work := tmp_path / f"{NAME}_work").mkdir()
    identity = ["-c", f"user.name={NAME}", "-c", f"user.email={NAME}@example.invalid"]
    for words in (
        ["init"],
        ["remote", "add", "origin", f"/{NAME}.git"],
        ["commit", "--allow-empty", "-m", NAME],
    ):
        subprocess.run(["git", *identity, *words], cwd=work, check=True, capture_output=True)
    named = (
        "USER",
        "LOGNAME",
        "HOSTNAME",
        "SLURM_JOB_NAME",
        "SLURM_SUBMIT_DIR",
        "WANDB_HOST",
        "WANDB_DOCKER",
    )
    env = server.variables | dict.fromkeys(named, NAME) | {"WANDB__DISABLE_META": None}
    return {"cwd": work, "env": env | {"DATA": str(work / NAME), "TASKZOO_CACHE_DIR": str(work / "cache")}}


def offline(place):
    return place | {"env": place["env"] | {"WANDB_MODE": "offline"}}


def told(server, run):
    """All that the server has got, and all that `wandb sync` would send."""
    files = [contents(folder) for folder in run.glob("wandb/*run-*/files")]
    return b"\n".join([*server.received, json.dumps(wandb_records(run)).encode(), repr(files).encode()])


def mentions(data, word=NAME):
    """Each place where `word` is, with what surrounds it."""
    data = data.lower()
    start = data.find(word.lower().encode())
    return (
        [] if start < 0 else [data[max(0, start - 80) : start + 40], *mentions(data[start + 1 :], word)[:3]]
    )


@pytest.mark.parametrize("task", TASKS)
def test_the_name_is_in_no_record_and_no_export(task, server, place, cli):
    work = place["cwd"]
    keys = [f"task={task}", *SHORT, *write_data(task, work / NAME), "data.root=${oc.env:DATA}"]
    done = cli.run("train", *keys, "logger=wandb", "logger.log_checkpoint=true", f"run_dir={RUN}", **place)
    assert done.output.count("W&B gets numbers and a config without paths or names") == 1
    assert "logger failed" not in done.output
    (run,) = server.runs.values()
    assert run.column("val/loss") and run.config["task"]["name"] == task and server.artifacts
    assert run.config["optimizer"]["lr"] == settings_of(*keys[:2]).optimizer.get("lr")
    cli.run("train", f"resume={RUN}", "trainer.max_steps=2", "logger.log_checkpoint=false", **offline(place))
    cli.run("eval", f"weights={BEST}", f"data.root={NAME}", "log_to_run=true", "logger=wandb", **place)
    assert any(key.startswith("test/data_") for key in run.summary)
    assert not mentions(sent := told(server, work / RUN))
    assert b"media/images" not in sent and b"requirements.txt" not in sent

    cli.run("export", f"weights={BEST}", f"output={NAME}.safetensors", **place)
    assert mentions((work / BEST).read_bytes())
    assert not mentions((work / f"{NAME}.safetensors").read_bytes())
    scores = cli.run("eval", f"weights={NAME}.safetensors", f"data.root={NAME}", **place).result
    assert scores["samples"] == done.result["samples"]  # the digests still tell what was held out
    inputs = ["count=1"] if task in ("diffusion", "gan") else [f"input={NAME}"]
    cli.run("predict", f"weights={NAME}.safetensors", *inputs, "output=out", **place)
    assert "data.root" in cli.fails("eval", f"weights={NAME}.safetensors", **place)  # and not the demo's data


@pytest.mark.slow
@pytest.mark.parametrize("task", tree.options("task"))
def test_the_other_exports_hold_neither_the_name_nor_a_source_file(task, place, cli):
    work = place["cwd"]
    plain = ["model.bicubic_skip=false"] if task == "sr" else []
    keys = [f"task={task}", *SHORT, *write_data(task, work / NAME), f"data.root={NAME}", *plain]
    cli.run("train", *keys, f"run_dir={RUN}", **place)
    cli.run("export", f"weights={BEST}", f"output=out/{NAME}.onnx", **place)
    if task == "sr":
        cli.run("export", f"weights={BEST}", f"output=out/{NAME}.pth", **place)
    if task == "diffusion":
        cli.run("export", f"weights={BEST}", f"output=out/{NAME}", "format=diffusers", **place)
    for data in contents(work / "out").values():
        assert not [
            each for word in (NAME, str(ROOT), "site-packages", '.py"') for each in mentions(data, word)
        ]


def test_the_search_finds_the_name_where_it_is_sent(server, place, cli):
    work = place["cwd"]
    write_data("sr", work / NAME)
    keys = ["task=sr", *SHORT, f"data.root={NAME}", "logger=wandb", "logger.send_data=true", f"run_dir={RUN}"]
    assert "W&B gets numbers, previews, file names" in cli.run("train", *keys, **place).output
    sent = told(server, work / RUN)
    for word in (
        f"data.root={NAME}",
        f"{NAME}.git",
        f'"host":"{NAME}"',
        RUN,
        "media/images",
        "requirements.txt",
    ):
        assert mentions(sent, word), word
    (run,) = server.runs.values()
    assert run.config["data"]["root"] == str(work / NAME) and "val/worst_samples" in run.summary


@pytest.mark.slow
def test_an_offline_run_with_the_machines_load_is_private_once_it_is_synced(server, place, cli):
    work = place["cwd"]
    write_data("sr", work / NAME)
    place["env"] |= {"WANDB__DISABLE_STATS": None, "WANDB__STATS_SAMPLING_INTERVAL": "0.2"}
    cli.run(
        "train", "task=sr", *SHORT, f"data.root={NAME}", "logger=wandb", f"run_dir={RUN}", **offline(place)
    )
    env = {key: each for key, each in (os.environ | place["env"]).items() if each is not None}
    command = [Path(sys.executable).with_name("wandb"), "sync", *work.glob(f"{RUN}/wandb/offline-run-*")]
    subprocess.run(command, env=env, cwd=work, check=True)
    (run,) = server.runs.values()
    assert run.column("val/psnr") and mentions(sent := told(server, work / RUN), "memory_percent")
    assert not mentions(sent)


@pytest.mark.slow
def test_lightnings_own_logger_is_as_private(server, place, cli):
    work = place["cwd"]
    write_data("sr", work / NAME)
    (work / "conf" / "logger").mkdir(parents=True)
    (work / "conf" / "logger" / "lab.yaml").write_text("_target_: pytorch_lightning.loggers.WandbLogger")
    keys = ["--config-dir=conf", "task=sr", *SHORT, f"data.root={NAME}", "logger=lab"]
    assert "without paths or names" in cli.run("train", *keys, f"run_dir={RUN}", **place).output
    (run,) = server.runs.values()
    assert run.column("val/psnr") and run.config["task"]["scale"] == 2
    assert not mentions(sent := told(server, work / RUN)) and b"media/images" not in sent
    assert "send_data=true" in cli.fails("train", *keys, "+logger.log_model=true", **place)
    cli.run("train", *keys, "+logger.send_data=true", **place)
    assert mentions(told(server, work / RUN))


def test_only_the_bundled_data_is_sent_unasked():
    def is_sent(*keys):
        settings = settings_of(*keys)
        return sends_data(settings.logger[0], settings, Path("/run"))

    assert all(is_sent(f"task={task}") for task in tree.options("task"))
    assert is_sent(
        "task=inversion", "preset=demo", "task.generator=/run/generator.pt"
    )  # a resumed demo's own
    assert is_sent(*TINY, "data.root=a", "logger.send_data=true")
    text = ("experiment=diffusion_text", "preset=demo")
    assert is_sent(*text) and not is_sent(*text, "task.text_encoder=/mine/t5")
    for key in ("data.root=a", "data.val_root=a", "data.lr_root=a", "logger.send_data=false"):
        assert not is_sent(*TINY, key)
    assert not is_sent("task=inversion", "preset=demo", "task.generator=faces.pt")
    with pytest.raises(UserError, match="send_data=no must be"):
        is_sent(*TINY, "logger.send_data='no'")


@pytest.mark.parametrize("task", tree.options("task"))
def test_a_recipe_arrives_whole(task):
    config = settings_of(f"task={task}", "preset=full").as_config()
    assert public_config(config) == config


class Chooser:
    def __init__(self, way: Literal["widdershins"] | None, label: str): ...


def test_an_annotations_choices_are_sent_though_no_docstring_names_them():
    node = {"_target_": f"{__name__}.Chooser", "way": "widdershins", "label": NAME}
    assert public_config({"data": node})["data"] == node | {"label": WITHHELD}


def test_names_leave_the_config_and_numbers_and_choices_stay():
    config = settings_of(
        "task=diffusion", "task.process=edm", "task.sampler=heun", "scheduler.warmup=5%"
    ).as_config()
    config["task"] |= {"classes": [NAME, f"{NAME}2"], "class_name": NAME, "autoencoder": f"hf:{NAME}/vae"}
    config["data"] |= {"root": "${oc.env:DATA}", "val_root": f"${{oc.env:V,{NAME}}}", "test_root": "auto"}
    config["data"] |= {"mix": {NAME: 3}}
    config["model"] |= {"activation": "mish", "start": f"{NAME}.pt", "more": {"a": [f"/{NAME}", 2]}}
    config |= {
        "note": NAME,
        "weights": NAME,
        "callbacks": {"mail": {"_target_": "builtins.dict", "to": NAME}},
    }
    config["unused"] = {"_target_": "not_installed.Class", "root": NAME}
    public = public_config(config)
    assert not mentions(json.dumps(public).encode())
    assert [public["task"][key] for key in ("process", "sampler", "classes")] == ["edm", "heun", WITHHELD]
    assert [public["data"][key] for key in ("root", "test_root")] == ["${oc.env:DATA}", WITHHELD]
    assert list(public["data"]["mix"].values()) == [3] and public["scheduler"]["warmup"] == "5%"
    assert public["model"]["activation"] == "mish" and public["model"]["more"] == {"a": [WITHHELD, 2]}


def planned(run, *keys, **recorded):
    settings = settings_of(*TINY, *keys)
    logger = settings.logger[0]
    logger = logger.without("send_data").with_values(**recorded) if recorded else logger
    (logger,) = chosen.plan_loggers([logger], run, settings)
    return logger.get("name"), logger.get("group")


def test_a_run_is_named_after_its_folder_only_where_that_is_no_name(tmp_path):
    root = f"data.root={NAME}"
    assert planned(tmp_path / NAME) == (NAME, None)
    assert planned(tmp_path / NAME, root)[0].startswith("sr-")
    assert planned(tmp_path / NAME, root, f"logger.name={NAME}")[0] == NAME  # it was typed for W&B
    assert planned(tmp_path / "2027-01-02_03-04-05", root)[0] == "2027-01-02_03-04-05"


def test_a_sweeps_job_is_named_after_its_public_values(tmp_path):
    (job := tmp_path / NAME / "job").mkdir(parents=True)
    values = {"optimizer.lr": 0.001, "data.root": NAME, "scheduler": "cosine", "task.ema_decay": None}
    save_json(job / "job.json", {"job": 3, "values": values})
    name, group = planned(job, *(f"{key}={'null' if each is None else each}" for key, each in values.items()))
    assert name == "job 3,optimizer.lr=0.001,scheduler=cosine,task.ema_decay=null"
    assert group.startswith("sweep-")


def test_a_stored_run_no_longer_sends_the_names_of_its_folders(tmp_path):
    (run := tmp_path / NAME / RUN).joinpath("checkpoints").mkdir(parents=True)
    root = f"data.root={NAME}"
    assert planned(run, root, id="a", name=RUN) == (None, None)
    assert planned(run, root, id="a", name=root, group=NAME) == (None, None)
    assert planned(run, root, id="a", name="first try", group="paper") == ("first try", "paper")


def test_a_description_keeps_what_the_weights_mean():
    settings = settings_of("task=inversion", "preset=full", command="export")
    edits = {"age": {"file": NAME, "amounts": [1]}, "pose": {"method": "sefa", "amounts": [1]}}
    model = {"width": 8, "act": "gelu", "hub": "google/vit", "start": f"/{NAME}"}
    model["trunk"] = {"_target_": "lab.Trunk", "depth": 2, "file": f"{NAME}.pt"}
    whole = Description(
        Part("inversion", {"generator": f"/{NAME}.pt", "image_size": 64, "edits": edits}),
        Part("own", model),
        Part("inversion", {"root": f"/{NAME}", "demo": True, "flip": False}),
        split={
            "root": NAME,
            "held_out": [NAME],
            "pixel_spacing": {"folders": [NAME]},
            "seen": {"files": "AA=="},
        },
        run_dir=NAME,
        logger={"name": NAME},
    )
    own = settings.model_copy(update={"model": replace(settings.model, target="torch.nn.Identity")})
    public = public_description(whole, own)
    assert not mentions(json.dumps(public.to_plain()).encode())
    assert public.task.args == {"image_size": 64, "edits": {"pose": edits["pose"]}}
    trunk = {"_target_": "lab.Trunk", "depth": 2}
    assert public.model.args == {"width": 8, "act": "gelu", "hub": "google/vit", "trunk": trunk}
    assert public.data.args == {"flip": False}
    assert public.split == {"root": WITHHELD, "seen": {"files": "AA=="}}


@pytest.mark.slow
def test_a_variable_for_a_users_model_is_sent_nowhere_even_with_send_data(server, place, cli):
    work = place["cwd"]
    (work / "conf" / "model").mkdir(parents=True)
    (work / "conf" / "model" / "own.yaml").write_text("_target_: own.Network\ntoken: ${oc.env:TOKEN}")
    (work / "own.py").write_text(
        "from taskzoo.models.swinir import SwinIR\n"
        "def Network(token: str):\n"
        "    return SwinIR(width=8, depths=[2], heads=2)\n"
    )
    place["env"] |= {"TOKEN": (token := "hunter2hunter2")}
    keys = ["task=sr", "model=own", *SHORT, "logger=wandb", "logger.log_checkpoint=true", f"run_dir={RUN}"]
    assert "previews, file names" in cli.run("train", "--config-dir=conf", *keys, **place).output
    cli.run("export", "--config-dir=conf", f"weights={BEST}", "output=own.safetensors", **place)
    cli.run("eval", "--config-dir=conf", "weights=own.safetensors", **place)
    sent = told(server, work / RUN)
    assert mentions(sent, "${oc.env:TOKEN}") and server.artifacts
    assert not mentions(sent + (work / "own.safetensors").read_bytes(), token)


def test_the_checkpoint_for_wandb_loads_and_holds_no_folder(tmp_path):
    run = ROOT / "tests" / "fixtures" / "format2" / "run"
    stored = run / "checkpoints" / "last.ckpt"
    folder = checkpoint(run)["taskzoo"]["run_dir"]
    assert folder == yaml.safe_load((run / "config.yaml").read_text())["run_dir"]
    assert checkpoint_to_send(settings_of(*TINY), True, stored, tmp_path) == stored
    copy = checkpoint_to_send(settings_of(*TINY), False, stored, tmp_path)
    assert mentions(stored.read_bytes(), folder) and not mentions(copy.read_bytes(), folder)
    ours, theirs = (taskzoo.load_model(each).state_dict() for each in (copy, stored))
    assert all(ours[key].equal(value) for key, value in theirs.items())


def test_a_command_turns_the_libraries_reports_off_unless_the_user_has_chosen():
    program = (
        "import os; from taskzoo.cli.arguments import exit_status; exit_status(lambda: os.system('env'))"
    )
    variables = {name: value for name, value in os.environ.items() if name not in NO_TELEMETRY}
    variables["HF_HUB_DISABLE_TELEMETRY"] = "0"
    lines = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True).splitlines()
    assert {"ORT_DISABLE_TELEMETRY=1", "WANDB_ERROR_REPORTING=false", "HF_HUB_DISABLE_TELEMETRY=0"} <= set(
        lines
    )
