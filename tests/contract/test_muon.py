"""Muon trains every task alike on one process and sharded over two, and resumes exactly."""

import pytest

from tests.configs import without_dropout
from tests.contract.variants.keypoints import FLOAT64_BATCHNORM
from tests.runs import distance, signal_in_step


@pytest.mark.parametrize("strategy", [pytest.param("ddp", marks=pytest.mark.slow), "ddp_sharded"])
def test_it_shares_and_resumes_muon(strategy, task, tiny, cli, tmp_path):
    settings = [
        *tiny,
        "optimizer=muon",
        "optimizer.min_side=2",  # tiny networks have thin matrices
        "optimizer.eps=1e-2",
        "optimizer.lr=1e-3",
        "data.global_batch_size=4",
    ]
    settings += ["trainer.max_steps=3", "trainer.limit_val_batches=1", *without_dropout(*tiny)]
    # Muon magnifies the rounding of torch's BatchNorm in HRNet to 5e-4 on some processors.
    exact = FLOAT64_BATCHNORM if task == "keypoints" else None
    alone = cli.run("train", *settings, f"run_dir={tmp_path / 'alone'}", patch=exact).run_dir
    settings.append(f"strategy={strategy}")
    whole = cli.run("train", *settings, f"run_dir={tmp_path / 'whole'}", ranks=2).run_dir
    assert distance(whole, alone) < 1e-4  # orthogonalising magnifies rounding some hundred times
    parts = tmp_path / "parts"
    stopped = cli.start("train", *settings, f"run_dir={parts}", ranks=2, patch=signal_in_step(2)).wait()
    assert stopped.codes == [143, 143], stopped.output
    cli.run("train", f"resume={parts}", ranks=2)
    assert distance(parts, whole) == 0
