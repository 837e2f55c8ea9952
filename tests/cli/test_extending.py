"""The guide's sixth task, from outside the package."""

import numpy as np
from PIL import Image

from tests.runs import ROOT

CONFIG = ("--config-dir", ROOT / "examples" / "denoise" / "conf")


def test_the_example_trains_resumes_scores_and_predicts(cli, tmp_path):
    photos, run, out = tmp_path / "photos", tmp_path / "run", tmp_path / "out"
    photos.mkdir()
    for index, colours in enumerate(np.random.default_rng(0).integers(0, 256, (6, 3, 3, 3), dtype=np.uint8)):
        Image.fromarray(colours).resize((48, 40), Image.Resampling.BICUBIC).save(photos / f"{index}.png")
    cli.run("train", *CONFIG, "task=denoise", f"data.root={photos}", "trainer.max_steps=30", f"run_dir={run}")
    trained = cli.run("train", *CONFIG, f"resume={run}", "trainer.max_steps=100").result
    assert trained["metrics"]["psnr"] > trained["baseline"]["psnr"] + 1
    weights = f"weights={run}/checkpoints/last.ckpt"
    assert (
        cli.run("eval", *CONFIG, weights, "trainer.accelerator=cpu").result["samples"] == trained["samples"]
    )
    cli.run("predict", *CONFIG, weights, f"input={photos}", f"output={out}")
    assert len(list(out.glob("*.png"))) == 6
    assert "--config-dir" in cli.fails("eval", weights)
    assert "no effect" in cli.fails("train", *CONFIG, "task=denoise", "model=swinir", f"data.root={photos}")
