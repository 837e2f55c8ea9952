"""What every task gives users through train, eval, predict, export and Python."""

import json
import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils._pytree import tree_leaves

import taskzoo
from taskzoo.core.task.optional import lead_metric_of
from taskzoo.engine.plan import plan_batches
from tests.configs import settings_of, task_and_data
from tests.runs import checkpoint, column, contents, picture_distance, table, wandb_records


def first_samples(count):
    """oneDNN rounds by the batch's size, which moves the peaks of an untrained network's flat heatmaps."""
    return f"""
import torch
torch.backends.mkldnn.enabled = False
from taskzoo.core.data import DataModule
original = DataModule.prepare_scoring
def prepare(data, *arguments):
    words = original(data, *arguments)
    del data.items["val"][{count}:]
    return words
DataModule.prepare_scoring = prepare
"""


def test_a_run_leaves_its_folder_and_says_what_it_did(task, trained, weights):
    folder, result = trained.run_dir, trained.result
    names = "config.yaml overrides.yaml split.json env.json train.log metrics.csv curves.png checkpoints/best.ckpt"
    assert [name for name in names.split() if not (folder / name).is_file()] == []
    loaded = taskzoo.load_task(weights)
    assert (result["status"], result["task"], result["step"]) == ("finished", task, 4)
    assert result["seconds_per_step"] > 0 and result["samples"] >= 5
    for scores in (result["metrics"], result["baseline"], result["best"]["metrics"]):
        assert math.isfinite(scores[lead_metric_of(loaded, loaded.description.task.args)])
    assert column(folder, "val/loss").keys() == {2, 4}
    assert any(key.startswith("train/loss_") for key in table(folder / "metrics.csv")[0])
    assert {file.name for file in (folder / "previews").glob("*4.png")} == {
        f"{title}_00000004.png" for title in loaded.preview_titles
    }
    assert trained.output.startswith(f"task {task} | preset tiny")
    assert "Warning" not in trained.output


def test_wandb_reads_back(task, tiny, trained, weights):
    (records,) = wandb_records(trained.run_dir)
    text = {
        kind: json.dumps([each for each in records if each["type"] == kind])
        for kind in ("run", "history", "summary")
    }
    loaded = taskzoo.load_task(weights)
    lead = lead_metric_of(loaded, loaded.description.task.args)
    assert task in text["run"] and "global_batch_size" in text["run"]
    for key in ("train/loss", "train/lr", "train/grad_norm", "train/samples_per_second", f"val/{lead}"):
        assert key in text["history"]
    # A run that reads a network from the user's own folder sends only numbers.
    is_bundled = not any(Path(each.partition("=")[2]).is_absolute() for each in tiny)
    assert ("media/images" in text["history"]) == is_bundled
    # A GAN's scores compare whole sets, so no sample is the worst.
    assert ("val/worst_samples" in text["history"]) == (is_bundled and task != "gan")
    assert f"best/{lead}" in text["summary"] and f"baseline/{lead}" in text["summary"]


def test_eval_repeats_the_runs_scores(trained, weights, cli):
    done = cli.run("eval", f"weights={weights}", "trainer.accelerator=cpu")
    for key in ("metrics", "baseline", "samples"):
        assert done.result[key] == pytest.approx(trained.result[key], rel=1e-5)
    assert len(table(done.run_dir / "samples.csv")) == done.result["samples"]


@pytest.fixture(scope="session")
def score(weights, cli):
    return partial(cli.run, "eval", f"weights={weights}", "trainer.accelerator=cpu")


@pytest.fixture(scope="session")
def scored_alone(score):
    return score("data.val_batch_size=5", patch=first_samples(5)).result


@pytest.mark.parametrize(("ranks", "size"), [(2, 2), (3, 1)], ids=["on_two_processes", "on_three_processes"])
def test_scores_do_not_depend_on_processes_or_batch_size(ranks, size, score, scored_alone):
    shared = score(f"data.val_batch_size={size}", ranks=ranks, patch=first_samples(5)).result
    assert shared["samples"] == scored_alone["samples"] == 5
    for key in ("metrics", "baseline"):
        assert shared[key] == pytest.approx(scored_alone[key], rel=1e-5, abs=1e-7)


def test_a_process_without_a_sample_takes_part_in_scoring(score):
    assert score(ranks=2, patch=first_samples(1)).result["samples"] == 1


def test_fine_tuning_begins_with_the_files_scores(tiny, trained, weights, cli, tmp_path):
    cli.run("train", *tiny, f"weights={weights}", "trainer.max_steps=1", "seed=5", f"run_dir={tmp_path}")
    assert column(tmp_path, "val/loss")[0] == pytest.approx(trained.result["metrics"]["loss"], rel=1e-5)


@pytest.fixture(scope="session")
def predicted(weights, predict_arguments, cli, tmp_path_factory):
    """The folder that `predict` wrote, and what it said."""
    folder = tmp_path_factory.mktemp("predicted") / "out"
    arguments = (f"weights={weights}", *predict_arguments, "trainer.accelerator=cpu", f"output={folder}")
    return folder, cli.run("predict", *arguments).output


def test_predict_writes_the_same_files_on_two_processes_and_from_an_export(
    weights, predict_arguments, predicted, cli, tmp_path
):
    export, first, second = tmp_path / "model.safetensors", predicted[0], tmp_path / "second"
    cli.run("export", f"weights={weights}", f"output={export}")
    settings = [*predict_arguments, "trainer.accelerator=cpu"]
    cli.run("predict", f"weights={export}", *settings, f"output={second}", ranks=2)
    assert picture_distance(first, second) < 0.05
    before = contents(first)
    assert "overwrite=true" in cli.fails("predict", f"weights={weights}", *settings, f"output={first}")
    assert before == contents(first)


def test_onnx_matches_pytorch(weights, refused, cli, tmp_path):
    import onnxruntime

    if "onnx" in refused:
        assert refused["onnx"] in cli.fails(
            "export", f"weights={weights}", f"output={tmp_path / 'model.onnx'}"
        )
        return
    done = cli.run("export", f"weights={weights}", f"output={tmp_path / 'model.onnx'}")
    loaded = taskzoo.load_task(weights)
    inputs = loaded.example_inputs(4)
    feed = {name: tensor.numpy() for name, tensor in zip(loaded.signature().inputs, inputs, strict=True)}
    outputs = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed)
    with torch.no_grad():
        wanted = loaded(*inputs)
    for ours, theirs in zip([wanted] if torch.is_tensor(wanted) else wanted, outputs, strict=True):
        np.testing.assert_allclose(theirs, ours, atol=1e-3)
    assert all(f"Input {name}" in done.output for name in feed)


def test_python_loads_the_ema_and_predicts(trained, weights, predict_arguments, predicted):
    model, state = taskzoo.load_model(weights), checkpoint(trained.run_dir)["state_dict"]
    prefix = "ema." if any(key.startswith("ema.") for key in state) else "model."
    assert not model.training
    assert all(torch.equal(value, state[prefix + key]) for key, value in model.state_dict().items())
    keys = dict(argument.split("=", 1) for argument in predict_arguments)
    inputs, count = (
        [keys["input"]] if "input" in keys else [],
        int(keys["count"]) if "count" in keys else None,
    )
    results = taskzoo.predict(taskzoo.load_task(weights), *inputs, count=count)
    assert f"Wrote {len(results)} result" in predicted[1] and len(set(results.names)) == len(results)
    first, second = (
        torch.cat([each.flatten().float() for each in tree_leaves(result) if torch.is_tensor(each)])
        for result in results[:2]
    )
    assert first.isfinite().any() and not torch.equal(first.nan_to_num(), second.nan_to_num())


@pytest.mark.filterwarnings("ignore")
def test_a_users_own_trainer_works(tiny, tmp_path):
    module, data = task_and_data(settings_of(*tiny), tmp_path)
    before = [each.clone() for each in module.model.parameters()]
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=2,
        limit_train_batches=2,
        default_root_dir=tmp_path,
        enable_progress_bar=False,
    )
    trainer.fit(module, datamodule=data)
    assert trainer.callback_metrics[f"val/{module.lead_metric}"].isfinite()
    assert trainer.current_epoch == 2
    assert any(not torch.equal(old, new) for old, new in zip(before, module.model.parameters(), strict=True))


def test_benchmark_and_fetch_take_the_task(task, tiny, weights, cli, tmp_path):
    result = cli.run("benchmark", *tiny, "steps=2", f"run_dir={tmp_path}").result
    assert (result["task"], result["steps"]) == (task, 2)
    assert 0 < result["fastest_step"] <= result["seconds_per_step"] <= result["slowest_step"]
    batch = plan_batches(settings_of(*tiny), 1).total
    assert result["samples_per_second"] * result["seconds_per_step"] == pytest.approx(batch)
    # A sample's forward pass alone multiplies by each weight and adds.
    parameters = sum(each.numel() for each in taskzoo.load_model(weights).parameters())
    assert result["flops_per_second"] / result["samples_per_second"] > 2 * parameters
    assert (
        "Every network that this config uses loads" in cli.run("fetch", f"task={task}", "preset=tiny").output
    )
