"""`checkpoint.copy_to` and `resume=URL`."""

import itertools
import json
import os
import shutil
import signal
import time
import uuid

import pytest
import yaml
from fsspec.implementations.local import LocalFileSystem

from taskzoo.engine.run import offsite
from taskzoo.engine.run.offsite import LAST, Copier, restore
from taskzoo.errors import UserError
from taskzoo.io.files import atomic_write
from tests.configs import settings_of
from tests.datamodules.test_no_trained_sample_is_scored import photos
from tests.runs import ROOT, TINY, checkpoint, contents, distance, during_step, result, signal_in_step
from tests.stores import node, s3_server  # noqa: F401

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
