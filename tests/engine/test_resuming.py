"""A run's record says what ran, whatever happens between a stop and its resuming."""

import json
import math
import shlex
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image

from taskzoo.errors import UserError
from tests.configs import settings_of
from tests.runs import TINY, checkpoint, column, contents, distance, during_step, signal_in_step

pytestmark = pytest.mark.xdist_group("resuming")

RUN = (*TINY, "data.root=photos", "data.val_root=val", "trainer.accelerator=cpu", "precision=32")
RUN += ("trainer.max_steps=9", "trainer.val_check_interval=3", "run_dir=my run", "resume=auto")


def write_photos(folder, count, levels):
    """BMP files keep their size whatever they show. The more levels, the harder they are to enlarge."""
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(count)
    for index in range(count):
        Image.fromarray(random.integers(0, levels, (24, 24, 3), dtype=np.uint8)).save(folder / f"{index}.bmp")


def new_project(folder):
    write_photos(folder / "photos", 4, 256)
    write_photos(folder / "val", 2, 32)
    return folder


@pytest.fixture(scope="module")
def unbroken(cli, tmp_path_factory):
    return cli.run("train", *RUN, cwd=new_project(tmp_path_factory.mktemp("unbroken"))).run_dir


@pytest.fixture(scope="module")
def stopped(cli, tmp_path_factory):
    project = new_project(tmp_path_factory.mktemp("stopped"))
    done = cli.start("train", *RUN, cwd=project, patch=signal_in_step(4)).wait()
    assert done.codes == [143], done.output
    return done


@pytest.fixture
def project(stopped, tmp_path):
    """A copy of the stopped run's project. The original is still there."""
    return shutil.copytree(stopped.run_dir.parent, tmp_path / "copy")


def record(run):
    return {name: data for name, data in contents(run).items() if name != "train.log"}


def test_the_printed_argument_can_be_pasted(stopped):
    printed = stopped.output.rpartition("Continue with ")[2]
    assert shlex.split(printed) == [f"resume={stopped.run_dir}"]


def test_a_copied_project_reads_its_own_data_and_logs_an_unbroken_runs_rows(project, unbroken, cli):
    done = cli.run("train", *RUN, cwd=project)
    assert yaml.safe_load((done.run_dir / "config.yaml").read_text())["data"]["root"] == str(
        project / "photos"
    )
    assert "Warning" not in done.output and distance(done.run_dir, unbroken) == 0
    for key in ("train/loss", "train/grad_norm"):
        assert list(column(unbroken, key)) == [1, 3, 6, 9]  # so the row of step 6 spans the stop
        assert column(done.run_dir, key) == pytest.approx(column(unbroken, key), rel=1e-12)


def test_a_retyped_path_that_leads_nowhere_is_not_replaced_by_the_old_one(project, cli):
    shutil.rmtree(project / "photos")
    assert f"{project / 'photos'} does not exist" in cli.fails("train", *RUN, cwd=project)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_best_is_compared_on_the_validation_files_as_they_are_now(ranks, project, cli):
    write_photos(project / "val", 2, 256)  # the same names and sizes
    earlier = checkpoint(project / "my run", "best.ckpt")["progress"]["best_metrics"]["psnr"]
    watching = ["callbacks=early_stopping", "callbacks.early_stopping.patience=50"]
    done = cli.run("train", *RUN, *watching, cwd=project, ranks=ranks)
    assert "The validation data, or how it is scored, has changed. Step 3" in done.output
    scores = column(done.run_dir, "val/psnr")
    kept = cli.run(
        "eval", f"weights={done.run_dir}/checkpoints/best_until_00000004.ckpt", "data.root=val", cwd=project
    )
    comparable = [kept.result["metrics"]["psnr"], scores[4], scores[6], scores[9]]
    assert (
        done.result["best"]["metrics"]["psnr"] == pytest.approx(max(comparable))
        and max(comparable) < earlier - 10
    )
    assert checkpoint(done.run_dir, "best.ckpt")["global_step"] == done.result["best"]["step"]
    assert (
        "has changed" not in cli.run("train", *RUN, "trainer.max_steps=10", cwd=project, ranks=ranks).output
    )


def test_harder_validation_files_neither_stop_a_run_early_nor_lower_its_rate(cli, tmp_path):
    watching = ["callbacks=early_stopping", "callbacks.early_stopping.patience=1", "optimizer.lr=1e-5"]
    watching += ["scheduler=plateau", "scheduler.patience=0", "scheduler.warmup=0", "trainer.max_steps=3"]
    cli.run("train", *RUN, *watching, cwd=new_project(tmp_path))
    write_photos(tmp_path / "val", 2, 256)
    done = cli.run("train", *RUN, *watching, "trainer.max_steps=6", cwd=tmp_path)
    assert done.result["step"] == 6 and checkpoint(done.run_dir)["schedule"]["current"] == 1


def rescoring(change):
    """Return a patch that stands for a release which scores otherwise."""
    return f"""
from taskzoo.tasks.sr.task import SuperResolution
scored = SuperResolution.sample_scores
SuperResolution.sample_scores = lambda *arguments: (scores := scored(*arguments)) | {change}
"""


#: No step brings the gain that these ask for. The plateau first scores step 1, and early stopping step 0.
WAITING = ("callbacks=early_stopping", "callbacks.early_stopping.monitor=ssim", "scheduler=plateau")
WAITING += ("callbacks.early_stopping.min_delta=1", "scheduler.monitor=loss", "scheduler.threshold=0.99")
WAITING += ("scheduler.warmup=0", "trainer.val_check_interval=1")


@pytest.fixture(scope="module")
def waiting(cli, tmp_path_factory):
    project = new_project(tmp_path_factory.mktemp("waiting"))
    cli.run("train", *RUN, *WAITING, "trainer.max_steps=3", cwd=project)
    return project


@pytest.mark.parametrize(
    ("change", "stale", "gain"),
    [
        ("{'newer': scores['ssim']}", 4, 0),
        ("{'psnr': scores['psnr'] - 5}", 4, -5),
        pytest.param("{'ssim': scores['ssim'] / 2}", 0, 0, marks=pytest.mark.slow),
    ],
    ids=["a new metric", "the monitor", "early stopping's"],
)
def test_only_what_watches_a_redefined_metric_starts_anew(change, stale, gain, waiting, cli, tmp_path):
    project = shutil.copytree(waiting, tmp_path / "copy")
    earlier = checkpoint(project / "my run")["progress"]["best_metrics"]["psnr"]
    done = cli.run("train", *RUN, *WAITING, "trainer.max_steps=4", cwd=project, patch=rescoring(change))
    saved = checkpoint(done.run_dir)
    assert saved["schedule"]["stale"] == 3 and saved["callbacks"]["EarlyStopping[ssim]"]["stale"] == stale
    assert "validation data" not in done.output and ("How psnr is scored" in done.output) == bool(gain)
    best = max(earlier + gain, done.result["metrics"]["psnr"])
    assert done.result["best"]["metrics"]["psnr"] == pytest.approx(best)
    assert done.result["best"]["metrics"].keys() == done.result["metrics"].keys()


def test_validation_data_that_is_gone_is_not_replaced_by_training_files(project, cli):
    assert "has trained on" in cli.fails("train", *RUN, "data.val_root=null", cwd=project)


@pytest.mark.parametrize(
    "slip",
    [
        "checkpoint.monitor=psrn",
        "scheduler=plateau scheduler.monitor=psrn",
        "callbacks=early_stopping callbacks.early_stopping.monitor=psrn",
    ],
)
def test_a_misspelt_monitor_is_refused_before_any_training_or_writing(slip, project, cli):
    before = record(project / "my run")
    message = cli.fails("train", *RUN, *slip.split(), cwd=project, patch=during_step(5, "1 / 0"))
    assert f"{slip.split()[-1]} is not an option" in message
    assert record(project / "my run") == before


def test_a_finished_run_keeps_its_record(unbroken, cli, tmp_path):
    project = shutil.copytree(unbroken.parent, tmp_path / "copy")
    before = record(project / "my run")
    message = cli.fails("train", *RUN, "optimizer.lr=0.5", cwd=project)
    assert "optimizer.lr=0.5 would train nothing" in message
    assert "has finished" in cli.run("train", *RUN, "data.num_workers=1", cwd=project).output
    assert record(project / "my run") == before


@pytest.mark.parametrize(
    ("task", "key"),
    [
        ("diffusion", "task.prediction=noise"),
        ("diffusion", "task.schedule=linear"),
        ("diffusion", "task.timesteps=10"),
        ("diffusion", "task.classes=[b,a]"),
        ("keypoints", "task.keypoint_names=[b,a]"),
        ("keypoints", "data.keypoint_names=[b,a]"),
        ("keypoints", "task.framing=box"),
        ("flow", "task.wind_conversion=windflow"),
        ("flow", "data.variable=T"),
        ("inversion", "task.start_from_average=false"),
        ("inversion", "task.generator_hash=abc"),
        ("sr", "data.scale=3"),
        ("sr", "data.split_seed=3"),
    ],
)
def test_resuming_refuses_a_key_that_changes_what_the_weights_mean(task, key, tmp_path):
    began = ["task.prediction=v", "task.schedule=cosine"] if task == "diffusion" else []
    config = settings_of(f"task={task}", "preset=tiny", *began).as_config()
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(UserError, match="resuming cannot change it"):
        settings_of(f"resume={tmp_path}", key)
    assert settings_of(f"resume={tmp_path}", *began, "optimizer.lr=0.5").optimizer.get("lr") == 0.5


def test_a_time_limit_interrupts_and_the_next_command_gets_its_own(unbroken, cli, tmp_path):
    limited = (*RUN, "+trainer.max_time={hours:1}")
    an_hour_passes = "import time; now = time.monotonic; time.monotonic = lambda: now() + 3600"
    first = cli.start(
        "train", *limited, cwd=new_project(tmp_path), patch=during_step(2, an_hour_passes)
    ).wait()
    assert first.codes == [143], first.output
    assert (first.result["status"], first.result["step"]) == ("interrupted", 2)
    assert math.isfinite(first.result["metrics"]["psnr"])
    assert cli.run("train", *limited, cwd=tmp_path).result["status"] == "finished"
    assert distance(first.run_dir, unbroken) == 0


@pytest.mark.parametrize(("folder", "step"), [("val", 3), ("photos", 2)])
def test_a_file_that_turns_bad_costs_no_step(folder, step, cli, tmp_path):
    spoil = f"[open(file, 'wb').write(b'BM') for file in __import__('glob').glob('{folder}/*')]"
    message = cli.fails("train", *RUN, cwd=new_project(tmp_path), patch=during_step(2, spoil))
    assert "data.on_error=skip" in message
    assert checkpoint(tmp_path / "my run")["global_step"] == step


@pytest.mark.parametrize(
    "closing",
    [
        "import os, sys\nreader, writer = os.pipe()\nos.dup2(writer, 1)\nos.close(reader)\nsys.stdout = open(1, 'w')",
        "import os, sys\nos.close(1)\nsys.stdout = None",
    ],
    ids=["broken pipe", "closed at the start"],
)
def test_the_log_goes_on_without_stdout(closing, cli, tmp_path):
    done = cli.run("train", *RUN, cwd=new_project(tmp_path), patch=closing)
    assert "step 9  val/psnr" in (done.run_dir / "train.log").read_text()
    assert json.loads((done.run_dir / "result.json").read_text())["status"] == "finished"


@pytest.mark.parametrize(("place", "cause"), [("photos/0.bmp/run", "is a file"), ("x" * 300, "longer than")])
def test_a_folder_that_cannot_be_made_gets_a_message(place, cause, unbroken, cli):
    project = unbroken.parent
    assert cause in cli.fails("train", *RUN, f"run_dir={place}", cwd=project)
    weights = f"weights={unbroken}/checkpoints/last.ckpt"
    assert cause in cli.fails("eval", weights, f"run_dir={place}", cwd=project)
    assert cause in cli.fails("predict", weights, "input=val", f"output={place}", cwd=project)
