"""Cross-validation holds out each source once, in every task."""

from collections import Counter

import pytest

from taskzoo.engine.build import build_data
from taskzoo.engine.config import tree
from taskzoo.errors import UserError
from tests.configs import settings_of
from tests.contract.test_files import LAYOUTS, plain, tiny_config
from tests.runs import TINY, table

every_task = pytest.mark.parametrize("name", tree.options("task"))


def folds_of(settings, count=5, **changes):
    folds = [build_data(settings, folds=count, fold=fold, **changes) for fold in range(count)]
    for data in folds:
        data.prepare_training()
    return folds


def assert_each_source_once(folds):
    everything = {item.name for split in ("train", "val") for item in folds[0].items[split]}
    assert Counter(item.name for data in folds for item in data.items["val"]) == Counter(everything)
    for data in folds:
        assert {item.source for item in data.items["train"]}.isdisjoint(data.held_out)
        assert len(data.items["train"]) + len(data.items["val"]) == len(everything)
    sizes = [len(data.held_out) for data in folds]
    assert max(sizes) - min(sizes) <= 1


@every_task
def test_on_the_bundled_data(name):
    folds = folds_of(settings_of(f"task={name}", "preset=tiny"))
    assert_each_source_once(folds)
    assert folds[3].dataset("val")[0].name == folds[3].items["val"][0].name


@every_task
def test_videos_of_any_length_stay_whole(name, tmp_path):
    lengths = (30, 2, 2, 3, 4, 2, 2)
    frames = [f"video{video}/frame{frame}" for video, length in enumerate(lengths) for frame in range(length)]
    LAYOUTS[name](tmp_path, {frame: plain(seed=seed) for seed, frame in enumerate(frames)})
    folds = folds_of(tiny_config(name), root=str(tmp_path))
    assert_each_source_once(folds)
    if name != "flow":  # there each of these folders is a scene of two frames
        videos = [video for data in folds for video in {item.name[:6] for item in data.items["val"]}]
        assert len(videos) == len(set(videos)) == len(lengths)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"fold": 1}, "Add data.folds"),
        ({"folds": 5, "fold": 5}, "data.fold=5 must be from 0 to 4"),
        ({"folds": 1}, "data.folds=1 must be at least 2"),
        ({"folds": 9000}, "needs as many sources"),
        ({"folds": 2, "val_root": "elsewhere"}, "Leave data.val_root out"),
    ],
)
def test_folds_that_cannot_work_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        build_data(tiny_config("sr"), **keys).prepare_training()


def test_eval_scores_the_runs_own_fold_and_all_of_other_data(cli, tmp_path):
    LAYOUTS["sr"](tmp_path / "ours", {name: plain(seed=seed) for seed, name in enumerate("abcdef")})
    LAYOUTS["sr"](tmp_path / "other", {name: plain(seed=seed) for seed, name in enumerate("ghij", 6)})
    keys = (f"data.root={tmp_path / 'ours'}", "data.folds=3", "data.fold=2", "trainer.max_steps=1")
    run = cli.run("train", *TINY, *keys, f"run_dir={tmp_path / 'run'}").run_dir
    weights = f"weights={run / 'checkpoints' / 'last.ckpt'}"
    held_out = table(run / "samples.csv")
    assert len(held_out) == 2
    assert table(cli.run("eval", weights).run_dir / "samples.csv") == held_out
    assert cli.run("eval", weights, f"data.root={tmp_path / 'other'}").result["samples"] == 4
    assert "are trained on" in cli.fails("eval", weights, "data.fold=0")
    assert "cannot change it" in cli.fails("train", f"resume={run}", "data.fold=1")
