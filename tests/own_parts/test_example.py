"""The lab folder in examples/, through every command."""

import json

import onnxruntime
import pytest

from tests.runs import ROOT, checkpoint, column, distance, signal_in_step, table

LAB = f"--config-dir={ROOT / 'examples' / 'lab' / 'conf'}"


def test_the_lab_trains_resumes_scores_predicts_and_exports(photos, cli, tmp_path):
    whole, run = tmp_path / "whole", tmp_path / "run"
    recipe = [
        LAB,
        "experiment=lab",
        f"data.root={photos}",
        "trainer.max_steps=60",
        "trainer.val_check_interval=20",
    ]
    recipe += ["scheduler.hold=10", "precision=32", "trainer.accelerator=cpu"]
    scores = cli.run("train", *recipe, f"run_dir={whole}", quiet_logger=False).result["metrics"]
    assert (
        scores["loss"] == pytest.approx(scores["loss_l1"] + scores["loss_edges"]) and scores["loss_edges"] > 0
    )
    assert column(whole, "val/psnr")[60] > column(whole, "val/psnr")[20]
    assert column(whole, "train/lr")[40] == pytest.approx(3e-3 * (10 / 39) ** 0.5)

    stopped = cli.start(
        "train", *recipe, f"run_dir={run}", quiet_logger=False, patch=signal_in_step(25)
    ).wait()
    assert stopped.codes == [143], stopped.output
    assert "Add the --config-dir" in cli.fails("train", f"resume={run}")
    cli.run("train", LAB, f"resume={run}")
    assert distance(run, whole) == 0
    assert column(run, "lab/samples_seen") == {step: 8 * step for step in range(2, 61, 2)}

    lines = [json.loads(line) for line in (whole / "metrics.jsonl").read_text().splitlines()]
    rows = table(whole / "csv" / "version_0" / "metrics.csv")
    for key in ("val/psnr", "train/loss", "lab/samples_seen"):
        assert {line["step"]: line[key] for line in lines if key in line} == column(whole, key)
        assert {int(row["step"]): float(row[key]) for row in rows if row[key]} == column(whole, key)
    assert checkpoint(run, "best_ssim.ckpt")["global_step"] == 60

    weights = f"weights={run}/checkpoints/best_ssim.ckpt"
    assert cli.run("eval", LAB, weights, "trainer.accelerator=cpu").result["metrics"] == pytest.approx(scores)
    assert "Add the --config-dir" in cli.fails("eval", weights)
    cli.run("predict", LAB, weights, f"input={photos}", f"output={tmp_path / 'out'}")
    assert len(list((tmp_path / "out").glob("*.png"))) == 10
    cli.run("export", LAB, weights, f"output={tmp_path / 'model.onnx'}")
    assert onnxruntime.InferenceSession(tmp_path / "model.onnx").get_outputs()[0].name == "upscaled"
    cli.run("export", LAB, weights, f"output={tmp_path / 'model.safetensors'}")
    exported = f"weights={tmp_path / 'model.safetensors'}"
    again = cli.run("eval", LAB, exported, f"data.root={photos}", "trainer.accelerator=cpu")
    assert again.result["metrics"]["psnr"] == pytest.approx(scores["psnr"])


def test_the_labs_own_group_overfits_one_batch(photos, cli, tmp_path):
    done = cli.run(
        "train", LAB, "experiment=lab", "+debug=overfit", f"data.root={photos}", f"run_dir={tmp_path}"
    )
    assert "8 training" in done.output and done.result["step"] == 20
