"""`checkpoint.copy_to` and `resume=URL`, and whole runs on data behind URLs."""

import base64
import io
import itertools
import json
import os
import shutil
import signal
import time
import uuid
import zipfile

import pytest
import yaml
from fsspec.implementations.local import LocalFileSystem

from taskzoo.engine import build
from taskzoo.engine.config.request import Request
from taskzoo.engine.configure import configure
from taskzoo.engine.run import offsite
from taskzoo.engine.run.offsite import LAST, Copier, restore
from taskzoo.errors import UserError
from taskzoo.io.files import atomic_write
from tests.commands import FORKED_JOBS
from tests.configs import settings_of
from tests.datamodules.test_no_trained_sample_is_scored import photos
from tests.packs import WRITERS, two_classes
from tests.runs import ROOT, TINY, checkpoint, contents, distance, during_step, result, signal_in_step
from tests.slurm import srun, step
from tests.stores import Files, node, s3_server, serving  # noqa: F401

pytestmark = pytest.mark.usefixtures("node")
SHORT = (*TINY, "trainer.max_steps=6", "trainer.val_check_interval=2", "trainer.accelerator=cpu")
BEST = "checkpoints/best.ckpt"
NO_PAUSES = "from taskzoo.io import stores\nstores.PAUSES = (0, 0)\n"


def save(folder, step, *more):
    for name in ("config.yaml", "metrics.csv", BEST, LAST, *more):
        with atomic_write(folder / name, durable=False) as file:
            file.write_text(f"{name} {'x' * step}")
    return folder


def visible(folder):
    return {name: data for name, data in contents(folder).items() if "/." not in f"/{name}"}


def claimed(folder, url, is_resuming=True):
    copier = Copier(folder, url, is_resuming)
    copier.claim()
    return copier


def test_a_folder_comes_back_as_it_was_and_only_changes_are_sent(tmp_path, monkeypatch):
    url = f"memory://{uuid.uuid4().hex}/run"
    first = save(
        tmp_path / "first", 1, "result.json", "previews/a b.png", ".env", "checkpoints/previous.ckpt"
    )
    assert not restore(url, tmp_path / "second")
    assert claimed(first, url).close() is None
    assert restore(url, second := tmp_path / "second")
    (first / "checkpoints/previous.ckpt").unlink()
    assert visible(second) == visible(first) and not (second / ".env").exists()

    copier, sent = claimed(second, url), []
    upload = copier._store.upload
    monkeypatch.setattr(copier._store, "upload", lambda file, name: sent.append(name) or upload(file, name))
    (save(second, 2) / "result.json").unlink()
    copier.close()
    assert sent == ["metrics.csv", "config.yaml", BEST, LAST, offsite.RECORD]

    with pytest.raises(UserError, match="has gone further than"):
        Copier(first, url, True)
    assert restore(url, first) and visible(first) == visible(second)
    assert [file.read_text() for file in first.glob(f".replaced/*/{LAST}")] == [f"{LAST} x"]


@pytest.mark.parametrize("survived", range(5))
def test_a_kill_during_any_upload_leaves_a_whole_run(survived, tmp_path, monkeypatch):
    url = f"file://{tmp_path}/store"
    copier = claimed(run := save(tmp_path / "run", 1), url)
    copier.copy()
    old, new, uploads = visible(run), visible(save(run, 2)), itertools.count()

    def put_file(_, source, target):
        is_killed = next(uploads) == survived
        shutil.copyfile(source, target)
        if is_killed:
            os.truncate(target, 3)
            raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(LocalFileSystem, "put_file", put_file)
        copier.close()
    assert restore(url, tmp_path / "back")
    back = visible(tmp_path / "back")
    assert back.keys() == old.keys() and all(back[name] in (old[name], new[name]) for name in back)
    assert back[LAST] == old[LAST] or back == new
    assert claimed(run, url).close() is None and visible(tmp_path / "store") == new


def test_a_failed_copy_is_reported_and_repeated_in_the_background(tmp_path, monkeypatch, caplog):
    def until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.005)

    monkeypatch.setattr(offsite, "RETRY_SECONDS", 0.01)
    copier = claimed(run := save(tmp_path / "run", 1), f"file://{tmp_path}/store")
    copier.copy()
    good = visible(run)
    with monkeypatch.context() as patch:
        patch.setattr(LocalFileSystem, "put_file", lambda _, __, target: open(target, "w").close())
        save(run, 2)
        copier.request()
        until(lambda: "0 bytes arrived" in caplog.text)
        assert visible(tmp_path / "store") == good
    until(lambda: (tmp_path / "store" / LAST).read_bytes() != good[LAST])
    assert copier.close() is None and visible(tmp_path / "store") == visible(run)


def test_nothing_of_anothers_is_overwritten(tmp_path):
    url = f"file://{tmp_path}/store"
    late = Copier(save(tmp_path / "late", 3), url, False)
    first = claimed(save(tmp_path / "first", 1), url)
    first.copy()
    kept = contents(tmp_path / "store")
    with pytest.raises(UserError, match="holds another run. Choose a new URL"):
        late.claim()
    with pytest.raises(UserError, match="holds another run than"):
        restore(url, tmp_path / "late")
    with pytest.raises(UserError, match="holds other files"):
        Copier(tmp_path / "first", f"file://{tmp_path}/late", True)
    with pytest.raises(UserError, match="inside the run's folder"):
        Copier(tmp_path / "first", f"file://{tmp_path}/first/copy", True)
    assert contents(tmp_path / "store") == kept

    restore(url, tmp_path / "second")  # while the first node is only thought to be dead
    claimed(save(tmp_path / "second", 2), url).close()
    save(tmp_path / "first", 9)
    assert "Another command has taken" in first.close()
    assert visible(tmp_path / "store") == visible(tmp_path / "second")


def test_a_folder_that_has_lost_its_checkpoints_gets_them_back(tmp_path):
    url = f"file://{tmp_path}/store"
    copier = claimed(run := save(tmp_path / "run", 1), url)
    copier.copy()
    shutil.rmtree(run / "checkpoints")
    copier.close()
    with pytest.raises(UserError, match="has gone further than"):
        Copier(run, url, True)
    assert restore(url, run) and (run / LAST).read_text() == f"{LAST} x"


def test_a_stored_run_resumes_from_its_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = f"memory://{uuid.uuid4().hex}/run"
    with pytest.raises(UserError, match="holds no copy of a run"):
        settings_of(f"resume={url}")
    run = shutil.copytree(ROOT / "tests/fixtures/format2/run", tmp_path / "run")
    claimed(run, url).close()
    settings = settings_of(f"resume={url}")
    assert settings.checkpoint.copy_to == url and settings.run_dir.is_relative_to(tmp_path / "runs")
    assert (settings.run_dir / LAST).read_bytes() == (run / LAST).read_bytes()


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


@pytest.mark.slow
def test_only_a_command_says_where_files_go(cli, tmp_path):
    url = f"file://{tmp_path}/store"
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/kept.yaml").write_text(
        f"# @package _global_\ncheckpoint:\n  copy_to: {url}\n"
    )
    words = (
        *SHORT,
        "experiment=kept",
        f"--config-dir={tmp_path}/conf",
        f"run_dir={tmp_path}/run",
        "resume=auto",
    )
    stopped = cli.start("train", *words, ranks=2, patch=signal_in_step(3)).wait()
    assert stopped.codes == [143, 143], stopped.output
    assert checkpoint(tmp_path / "store")["global_step"] == 3
    assert result(tmp_path / "store")["status"] == "interrupted"

    gift = shutil.copytree(tmp_path / "run", tmp_path / "gift")
    config = yaml.safe_load((gift / "config.yaml").read_text())
    config["checkpoint"]["copy_to"] = f"file://{tmp_path}/strangers"
    (gift / "config.yaml").write_text(yaml.safe_dump(config))
    assert "a saved file may not say where files are sent" in cli.fails("train", f"resume={gift}")
    assert not (tmp_path / "strangers").exists()

    shutil.rmtree(tmp_path / "run")
    full = "import fsspec.implementations.local as local; local.LocalFileSystem.put_file = lambda *_: 1 / 0"
    elsewhere = {"TASKZOO_CACHE_DIR": str(tmp_path / "another node")}
    output = cli.fails("train", *words, env=elsewhere, patch=NO_PAUSES + during_step(6, full))
    assert "at step 3" in output and "The copy lacks the run's end" in output
    cli.run("train", f"resume={tmp_path}/run")
    assert (
        result(tmp_path / "store")["status"] == "finished"
        and distance(tmp_path / "store", tmp_path / "run") == 0
    )


@pytest.mark.slow
def test_a_run_survives_its_node_in_a_bucket(cli, tmp_path, monkeypatch):
    s3fs = pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    data = photos(tmp_path / "photos", range(12))
    words = (*SHORT, "data.num_workers=2", "data.batch_size=2")
    cli.run("train", *words, f"data.root={data}", f"run_dir={tmp_path}/unbroken")
    with s3_server() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        bucket = s3fs.S3FileSystem(
            endpoint_url=f"http://{server.host}", skip_instance_cache=True, use_listings_cache=False
        )
        bucket.mkdir("lab")
        bucket.put(str(data), "lab/photos", recursive=True)
        first, second = sorted(file.name for file in data.glob("*.png"))[:2]
        # More in a row than s3fs gets over by itself.
        server.faults += [*[("GET", first, "cut")] * 6, ("GET", second, "drop"), ("PUT", "best.ckpt", "drop")]

        def has_first_save():
            record = f"lab/run/{offsite.RECORD}"
            return bucket.exists(record) and LAST in json.loads(bucket.cat_file(record))["files"]

        def paused_in(step):
            return during_step(
                step, f"while not os.path.exists('{tmp_path}/go{step}'): __import__('time').sleep(0.05)"
            )

        words += ("data.root=s3://lab/photos", "checkpoint.copy_to=s3://lab/run", f"run_dir={tmp_path}/lost")
        running = cli.start("train", *words, patch=paused_in(3) + paused_in(5).replace("fault", "later"))
        deadline = time.monotonic() + 300
        while not has_first_save():
            assert running.processes[0].is_alive() and time.monotonic() < deadline, running.output
            time.sleep(0.3)
        server.faults.append(("PUT", "last.ckpt", "stall"))
        (tmp_path / "go3").touch()
        assert server.stalled.wait(300), running.output
        os.kill(running.processes[0].pid, signal.SIGKILL)  # in the middle of copying step 4
        running.wait()
        assert not server.faults
        shutil.rmtree(tmp_path / "lost")
        shutil.rmtree(tmp_path / "cache")

        server.faults.append(("GET", "last.ckpt", "cut"))
        monkeypatch.setenv("TASKZOO_CACHE_DIR", str(tmp_path / "another node"))
        done = cli.run("train", "resume=s3://lab/run", f"run_dir={tmp_path}/found")
        assert "at step 2." in done.output and "Warning" not in done.output and not server.faults
        bucket.get("lab/run", str(tmp_path / "stored"), recursive=True)
        assert distance(tmp_path / "unbroken", tmp_path / "found") == 0
        assert distance(tmp_path / "unbroken", tmp_path / "stored") == 0

        assert "holds another run" in cli.fails("train", *words)
        bucket.put(str(next(photos(tmp_path / "more", [50]).glob("*.png"))), f"lab/photos/{first}")
        done = cli.run("train", "resume=s3://lab/run", f"run_dir={tmp_path}/found")
        assert "Files at s3://lab/photos were added, removed or written again" in done.output
