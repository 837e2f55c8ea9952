"""Files that released versions wrote still open. The fixtures are never made again."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves

import taskzoo
from taskzoo.errors import UserError
from tests.runs import ROOT, checkpoint, table

FORMAT1 = ROOT / "tests" / "fixtures" / "format1"
FORMAT2 = FORMAT1.with_name("format2")
RELEASE1 = FORMAT1.with_name("release1")
TASKS = ("sr", "keypoints", "inversion", "flow", "diffusion")
RELEASE3 = FORMAT1.with_name("release3")
KINDS = ("gan", "pairs", "text", "animals", "piv", "noise2void")
ENCODERS = [f"task.text_encoder={RELEASE3 / 't5'}", f"task.repa_encoder={RELEASE3 / 'dinov2'}"]


def predictions(file):
    """The tensors that `predict` gives for the fixtures' two frames, or for two samples."""
    name = file.stem
    needs_generator = file.name == "inversion.ckpt"  # the export carries it
    task = taskzoo.load_task(
        file, overrides=[f"task.generator={file.with_name('generator.pt')}"] * needs_generator
    )
    outputs = (
        taskzoo.predict(task, count=2) if name == "diffusion" else taskzoo.predict(task, FORMAT1 / "frames")
    )
    return [each.float().contiguous() for each in tree_leaves(outputs[0]) if torch.is_tensor(each)]


@pytest.mark.parametrize("suffix", [".ckpt", ".safetensors"])
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("folder", [FORMAT1, FORMAT2], ids=["format1", "format2"])
def test_files_predict_what_they_did(folder, task, suffix):
    recorded = load_file(folder / "predictions.safetensors")
    wanted = [recorded[key] for key in sorted(recorded) if key.startswith(task)]
    tolerance = 1 if task == "sr" else 2e-3  # one level of 255, where the output is rounded
    assert wanted
    torch.testing.assert_close(
        predictions(folder / f"{task}{suffix}"), wanted, atol=tolerance, rtol=0, equal_nan=True
    )


def release3_predictions(name):
    overrides = [ENCODERS[0], "task.prompts=[a two]"] if name == "text" else []
    task = taskzoo.load_task(RELEASE3 / f"{name}.safetensors", overrides=overrides)
    is_drawn = name in ("gan", "text")
    outputs = taskzoo.predict(task, count=2) if is_drawn else taskzoo.predict(task, FORMAT1 / "frames")
    return [each.float().contiguous() for each in tree_leaves(outputs[0]) if torch.is_tensor(each)]


@pytest.mark.parametrize("name", KINDS)
def test_release_3s_exports_predict_what_they_did(name):
    recorded = load_file(RELEASE3 / "predictions.safetensors")
    wanted = [recorded[key] for key in sorted(recorded) if key.startswith(name)]
    tolerance = 1 if name == "noise2void" else 2e-3
    assert wanted
    torch.testing.assert_close(release3_predictions(name), wanted, atol=tolerance, rtol=0, equal_nan=True)


def test_a_format_1_run_resumes_to_the_unbroken_runs_scores(cli, tmp_path):
    run = shutil.copytree(FORMAT1 / "run", tmp_path / "run")
    result = cli.run("train", f"resume={run}").result
    assert result["metrics"] == pytest.approx(json.loads((FORMAT1 / "unbroken.json").read_text()), rel=1e-4)
    assert [int(row["step"]) for row in table(run / "metrics.csv")] == list(range(1, 9))


@pytest.mark.parametrize(
    ("saved", "changes", "ranks"),
    [
        (RELEASE1 / "ddp_sharded", [], 2),
        (RELEASE1 / "ddp_sharded", ["strategy=deepspeed", "strategy.stage=3"], 2),
        (RELEASE1 / "deepspeed", [], 2),
        (RELEASE1 / "deepspeed", ["strategy=auto", "trainer.devices=1"], 1),
        (RELEASE1 / "ranger", [], 1),
        (RELEASE1 / "ranger", ["strategy=ddp_sharded"], 2),
        (FORMAT2 / "run", [], 1),
        (RELEASE3 / "gan", [], 1),
        (RELEASE3 / "fine_tuned", [], 1),
        pytest.param(RELEASE3 / "text", ENCODERS, 1, id="text"),
    ],
    ids=lambda each: getattr(each, "name", str(each)),
)
def test_a_run_resumes_to_the_unbroken_runs_weights(saved, changes, ranks, cli, tmp_path):
    run = shutil.copytree(saved, tmp_path / "run")
    cli.run("train", f"resume={run}", *changes, ranks=ranks)
    wanted = load_file(saved.with_name(f"{saved.name}_unbroken.safetensors"))
    torch.testing.assert_close(dict(checkpoint(run)["state_dict"]), wanted, atol=1e-5, rtol=0)


def test_a_checkpoint_whose_names_release_1_took_for_config_opens():
    task = taskzoo.load_task(RELEASE1 / "awkward_names.ckpt")
    assert list(task.keypoint_names) == ["aortic-root", "???", "a.b", "a b"]


def test_a_newer_format_is_refused(cli, tmp_path):
    run = shutil.copytree(FORMAT1 / "run", tmp_path / "run")
    last = run / "checkpoints" / "last.ckpt"
    contents = torch.load(last, weights_only=True)
    contents["taskzoo"]["format"] = 99
    torch.save(contents, last)
    with pytest.raises(UserError, match="Upgrade taskzoo"):
        taskzoo.load_model(last)
    assert "Upgrade taskzoo" in cli.fails("train", f"resume={run}")
