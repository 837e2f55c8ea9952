"""What the docs of the last release show still works, or has an upgrade step."""

import shutil

from tests.runs import ROOT

RELEASE1 = ROOT / "tests" / "fixtures" / "release1"


def test_release_1s_example_task_trains_and_predicts(cli, tmp_path):
    photos = shutil.copytree(RELEASE1.parent / "format1" / "frames", tmp_path / "photos")
    config = f"--config-dir={RELEASE1 / 'denoise' / 'conf'}"
    recipe = ["task=denoise", f"data.root={photos}", "trainer.max_steps=2"]
    result = cli.run("train", config, *recipe, f"run_dir={tmp_path / 'run'}").result
    assert result["metrics"]["psnr"] > 0
    weights = f"weights={tmp_path / 'run/checkpoints/last.ckpt'}"
    cli.run("predict", config, weights, f"input={photos}", f"output={tmp_path / 'out'}")
    assert len(list((tmp_path / "out").glob("*.png"))) == 2
