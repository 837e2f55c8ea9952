"""Whole commands give the same results from shards, parquet and LMDB as from loose files."""

import pytest

from tests.packs import WRITERS, png, two_classes, write_tar
from tests.runs import contents, distance, signal_in_step, table

pytestmark = pytest.mark.slow

TRAIN = (
    "task=diffusion",
    "preset=tiny",
    "precision=32",  # in bf16, one rank and two round their gradients differently
    "task.conditional=true",
    "data.num_workers=2",
    "data.val_fraction=0.1",
)
#: Makes even these few samples a listing that is kept in arrays, sent to the ranks and cached.
AS_IF_LARGE = "from taskzoo.core.data import listing_cache; listing_cache.LEAST_ITEMS = 2\n"


def test_every_storage_trains_the_same_weights_and_resumes_on_two_ranks(cli, tmp_path):
    for kind, write in WRITERS.items():
        keys = (*TRAIN, "model.dropout=0", f"data.root={write(tmp_path / kind, two_classes(40, 8))}")
        whole, stopped = (tmp_path / name / kind for name in ("whole", "stopped"))
        patch = "" if kind == "loose" else AS_IF_LARGE
        cli.run("train", *keys, f"run_dir={whole}", patch=patch)
        cli.start("train", *keys, f"run_dir={stopped}", patch=patch + signal_in_step(2)).wait()
        output = cli.run("train", f"resume={stopped}", ranks=2, patch=patch).output
        assert "at step 2" in output and ("comes from the cache" in output) == bool(patch)
        assert distance(whole, tmp_path / "whole/loose") == 0
        assert distance(stopped, tmp_path / "stopped/loose") == 0
        assert distance(stopped, whole) < 1e-4


def test_check_eval_and_predict_take_shards_and_no_name_leaves_the_output(cli, tmp_path):
    data, output = tmp_path / "in/data", tmp_path / "out/deep"
    outside = tmp_path / "secret.png"
    outside.write_bytes(png(0))
    names = ["../x.png", "../../y.png", f"{tmp_path}/z.png", "same.png"]
    write_tar(
        data / "0.tar", {name: png(number + 1) for number, name in enumerate(names)} | {"link.png": outside}
    )
    write_tar(data / "1.tar", {"same.png": png(10)})
    keys = ("task=sr", "preset=tiny", f"data.root={data}", "data.train_on=['test_*']")
    assert "Training: 4 sample(s)" in cli.run("check", *keys, f"run_dir={tmp_path / 'runs/check'}").output
    run = cli.run("train", *keys, "trainer.max_steps=1", f"run_dir={tmp_path / 'runs/train'}").run_dir
    weights = f"weights={run / 'checkpoints/last.ckpt'}"
    scored = cli.run("eval", weights).run_dir
    assert [row["name"] for row in table(scored / "samples.csv")] == [
        row["name"] for row in table(run / "samples.csv")
    ]
    before = contents(tmp_path)
    cli.run("predict", weights, f"input={data}", f"output={output}")
    written = contents(tmp_path).keys() - before.keys()
    assert all(name.startswith("out/deep/") for name in written)
    assert sum(name.endswith(".png") for name in written) == 5
    assert contents(output)["0.tar/same.png"] != contents(output)["1.tar/same.png"]
    after = contents(output)
    cli.run("predict", weights, f"input={data}", f"output={output}", "resume=auto")
    assert contents(output) == after
