"""Runs on data behind URLs, and the secrets that those URLs hold."""

import base64
import io
import os
import shutil
import zipfile

import pytest
import yaml

from taskzoo.engine import build
from taskzoo.engine.config.request import Request
from taskzoo.engine.configure import configure
from taskzoo.engine.run.offsite import LAST
from taskzoo.errors import UserError
from tests.commands import FORKED_JOBS
from tests.configs import settings_of
from tests.datamodules.test_no_trained_sample_is_scored import photos
from tests.packs import WRITERS, two_classes
from tests.runs import ROOT, TINY, checkpoint, distance, result, signal_in_step
from tests.slurm import srun, step
from tests.stores import Files, node, serving  # noqa: F401

pytestmark = pytest.mark.usefixtures("node")
SHORT = (*TINY, "trainer.max_steps=6", "trainer.val_check_interval=2", "trainer.accelerator=cpu")


def test_settings_hold_urls_without_their_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("SET", "photos")
    words = ["data.root=https://me:hunter22@host/${oc.env:SET}", "+base=s3://key:hunter33@bucket"]
    words += ["data.val_root=${base}/val", "checkpoint.copy_to=az://runs/a?sig=hunter44&spr=https,http"]
    invocation = configure(Request.of("train", [*TINY, *words]))
    settings = invocation.settings
    assert (settings.data.get("val_root"), settings.checkpoint.copy_to) == (
        "s3://***@bucket/val",
        "az://runs/a?***",
    )
    assert "hunter" not in str(
        [invocation.overrides, settings.as_record(settings.as_config()), settings.data]
    )
    swept = Request.of("train", ["data.root=https://h/a?s=hunter55,x,https://h/b?s=hunter66"], sweep=True)
    assert swept.overrides[0].text == "data.root=https://h/a?***,https://h/b?***"
    with pytest.raises(UserError, match="copy_to=runs must be the URL of a store"):
        settings_of(*TINY, "checkpoint.copy_to=runs")


def test_a_saved_config_cannot_send_a_variable_to_a_server_of_its_choice(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter22")
    monkeypatch.setenv("STORE", "memory://mine")
    run = shutil.copytree(ROOT / "tests/fixtures/format2/run", tmp_path / "run")
    config = yaml.safe_load((run / "config.yaml").read_text())

    def resumed(root, *words):
        config["data"]["root"], config["from_environment"] = root, {"data.root": []}
        (run / "config.yaml").write_text(yaml.safe_dump(config))
        return settings_of(f"resume={run}", *words).data.get("root")

    for root in (
        "memory://theirs/${oc.env:TOKEN}",
        "${oc.env:STORE}@theirs",
        "${oc.env:X,memory}://${oc.env:TOKEN}",
    ):
        with pytest.raises(UserError, match="may not send the environment to a server"):
            resumed(root)
    assert resumed("${oc.env:STORE}/photos") == "memory://mine/photos"
    assert (
        resumed("memory://a/${oc.env:TOKEN}", "data.root=memory://a/${oc.env:TOKEN}") == "memory://a/hunter22"
    )


def test_a_url_gives_the_samples_of_its_folder(tmp_path):
    photos(tmp_path / "photos", range(4))
    photos(tmp_path / "photos/extra", range(4, 6))
    records = []
    for root in (f"{tmp_path}/photos", f"file://{tmp_path}/photos"):
        data = build.build_data(settings_of(*TINY, f"data.root={root}", f"data.val_root={root}/extra"))
        data.prepare_training()
        records.append(data.split_record())
        assert records[-1].pop("root") == root
    assert records[0] == records[1] and records[0]["counts"] == {"train": 4, "val": 2}


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRITERS)
def test_every_kind_of_data_behind_a_url_trains_the_same_weights(kind, cli, tmp_path):
    """With shards, two nodes of two ranks each are stopped, and one rank with an empty cache goes on."""
    root = WRITERS[kind](tmp_path / "web" / kind, two_classes())
    words = (
        "task=diffusion",
        *SHORT[1:],
        "data.global_batch_size=4",
        "data.num_workers=1",
        "model.dropout=0",
    )
    with serving(Files, folder=root.parent) as server:
        for name, place in (("disk", root), ("url", f"http://{server.host}/{kind}")):
            run = tmp_path / name
            first = (*words, f"data.root={place}", f"run_dir={run}")
            if kind == "shards":
                tasks = [task | {"TASKZOO_CACHE_DIR": f"{run}{task['SLURM_NODEID']}"} for task in step(2, 2)]
                started = srun(cli, tasks, "train", *first, patch=signal_in_step(3))
                assert [each.wait().codes for each in started] == [[143]] * 4, started[0].output
                cli.run("train", f"resume={run}", "trainer.devices=1", "trainer.num_nodes=1")
            else:
                cli.run("train", *first)
    assert distance(tmp_path / "disk", tmp_path / "url") == 0
    files = [file.relative_to(root.parent).as_posix() for file in root.rglob("*") if file.is_file()]
    assert {server.requests.count(("GET", f"/{file}")) for file in files} == {3 if kind == "shards" else 1}


def every_byte(*folders):
    for file in (file for folder in folders for file in folder.rglob("*")):
        yield file, os.fsencode(file)
        if file.is_file():
            yield file, (data := file.read_bytes())
            if zipfile.is_zipfile(file):
                archive = zipfile.ZipFile(io.BytesIO(data))
                yield from ((file, archive.read(name)) for name in archive.namelist())


@pytest.mark.slow
def test_no_byte_that_commands_write_holds_a_secret(cli, tmp_path, node):  # noqa: F811
    photos(tmp_path / "photos", range(6))
    (web := tmp_path / "web").mkdir()
    for number, file in enumerate(sorted((tmp_path / "photos").glob("*.png"))):
        shutil.copyfile(file, web / f"{number}.png")
    (work := tmp_path / "work").mkdir()
    (scratch := tmp_path / "scratch").mkdir()
    login = base64.b64encode(b"me:hunter22").decode()
    options = {"cwd": work, "env": {"TMPDIR": str(scratch), "WANDB__DISABLE_META": None}}
    with serving(Files, folder=web, query="e=1&sig=hunter33", authorization=f"Basic {login}") as server:
        url, other = (
            f"http://me:hunter22@{server.host}/{{{first}..5}}.png?e=1&sig=hunter33" for first in "01"
        )
        logged = (*SHORT, "logger=wandb", "logger.send_data=true", f"checkpoint.copy_to=file://{work}/copy")
        outputs = [cli.run("train", *logged, f"data.root={url}", "run_dir=run", **options).output]
        outputs.append(cli.fails("train", "resume=run", "trainer.max_steps=8", **options))
        assert "Type the whole URL again" in outputs[-1]
        outputs.append(
            cli.run("train", "resume=run", "trainer.max_steps=8", f"data.root={url}", **options).output
        )
        assert checkpoint(work / "copy")["global_step"] == 8
        weights = f"weights=run/{LAST}"
        assert "may not choose a server" in cli.fails("eval", weights, **options)
        outputs.append(cli.run("eval", weights, f"data.root={url}", "run_dir=eval", **options).output)
        assert "the run's held-out files" in outputs[-1]
        outputs.append(cli.run("predict", weights, f"input={other}", "output=out", **options).output)
        assert len(list(work.glob("out/*.png"))) == 5
        sweep = (
            "-m",
            *SHORT,
            f"data.root={url},{other}",
            f"checkpoint.copy_to=file://{work}/jobs",
            "run_dir=sweep",
        )
        outputs.append(cli.run("train", *sweep, patch=FORKED_JOBS, **options).output)
        assert [result(job)["status"] for job in (work / "jobs").iterdir()] == ["finished"] * 2
        shutil.rmtree(work / "sweep")
        outputs.append(cli.run("train", *sweep, "resume=auto", patch=FORKED_JOBS, **options).output)
        assert outputs[-1].count("This run has finished") == 2
        for words in ([f"data.root={url}x"], [f"data.rot={url}"], [f"data.root={url}", "seed=x"]):
            outputs.append(cli.fails("train", *SHORT, *words, **options))
    assert not [output for output in outputs if "hunter" in output]
    assert list(work.glob("run/wandb/offline-run-*/*.wandb"))
    secrets = (b"hunter", login.encode())
    assert not {
        file for file, data in every_byte(work, scratch, node) if any(map(data.__contains__, secrets))
    }
    saved = {file.name for file, data in every_byte(work / "run") if os.fsencode(node) in data}
    assert not saved & {"config.yaml", "split.json", "last.ckpt", "train.log"}
    assert b"copy_to" not in (work / "run" / LAST).read_bytes()
