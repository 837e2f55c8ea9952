"""Tasks under a Trainer that the user has built."""

from functools import partial

import pytest
import pytorch_lightning as pl
import torch

import taskzoo
from taskzoo.core.schedules import StepDecay
from taskzoo.datamodules.sr import SuperResolutionData
from taskzoo.errors import UserError
from taskzoo.models.swinir import SwinIR
from taskzoo.tasks.sr import SuperResolution
from tests.own_parts import parts
from tests.runs import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Rates(pl.Callback):
    def __init__(self, halve_after=None):
        self.seen, self.halve_after = [], halve_after

    def on_before_optimizer_step(self, trainer, task, optimizer):
        self.seen.append(optimizer.param_groups[0]["lr"])

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.halve_after:
            trainer.optimizers[0].param_groups[0]["lr"] /= 2


def fit(task, photos, *callbacks, steps=4, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = pl.Trainer(
        accelerator="cpu", max_steps=steps, callbacks=list(callbacks), num_sanity_val_steps=0, **quiet
    )
    trainer.fit(
        task,
        datamodule=SuperResolutionData(scale=task.scale, root=photos, patch_size=8, batch_size=2),
        **options,
    )
    return trainer


def small_swinir(scale=2):
    return SwinIR(scale=scale, width=8, depths=(1,), heads=2, window=4)


def test_the_task_leaves_a_callbacks_rate_alone(photos):
    fit(SuperResolution(small_swinir()), photos, rates := Rates(halve_after=2))
    assert rates.seen == [1e-4, 1e-4, 5e-5, 5e-5]


def test_configure_optimizers_can_be_overridden(photos):
    fit(parts.OwnOptimizer(small_swinir()), photos, rates := Rates())
    assert rates.seen == [0.1, 0.05, 0.025, 0.0125]


def test_lightnings_own_resume_continues_the_schedule(photos, tmp_path):
    def task():
        built = SuperResolution(small_swinir())
        built.optimize_with(partial(torch.optim.SGD, lr=1.0), StepDecay(every=1, gamma=0.5))
        return built

    fit(task(), photos, steps=2).save_checkpoint(tmp_path / "own.ckpt")
    fit(task(), photos, rates := Rates(), steps=6, ckpt_path=tmp_path / "own.ckpt")
    assert rates.seen[:2] == [0.25, 0.125]


def test_its_checkpoint_is_read_by_weights_and_by_load_from_checkpoint(photos, cli, tmp_path):
    task = SuperResolution(small_swinir(3), scale=3, tile=64, ema_decay=0.5)
    trainer = fit(task, photos)
    trainer.validate(task, datamodule=trainer.datamodule, verbose=False)
    trainer.save_checkpoint(file := tmp_path / "own.ckpt")
    scored = cli.run("eval", f"weights={file}", "trainer.accelerator=cpu")
    assert "the run's held-out files" in scored.output
    assert scored.result["metrics"] == pytest.approx(task.scores.metrics)
    loaded = SuperResolution.load_from_checkpoint(file, tile=128)
    assert (loaded.scale, loaded.tile) == (3, 128)
    torch.testing.assert_close(loaded.state_dict(), task.state_dict())


def test_an_own_model_must_be_named_to_be_loaded(lab, photos, tmp_path):
    task = SuperResolution(parts.Net())
    fit(task, photos).save_checkpoint(file := tmp_path / "own.ckpt")
    with pytest.raises(UserError, match="model=mine"):
        taskzoo.load_model(file)
    with pytest.raises(UserError, match="model="):
        SuperResolution.load_from_checkpoint(file)
    lab({"model/mine": "_target_: parts.Net\nwidth: 4"})
    named = taskzoo.load_model(file, overrides=["model=mine"], config_dir=lab.folder)
    for model in (named, SuperResolution.load_from_checkpoint(file, model=parts.Net()).model):
        torch.testing.assert_close(model.state_dict(), task.model.state_dict())


def test_load_from_checkpoint_reads_the_engines_files():
    file = ROOT / "tests/fixtures/format1/sr.ckpt"
    loaded = SuperResolution.load_from_checkpoint(file).eval()
    torch.testing.assert_close(loaded.network.state_dict(), taskzoo.load_model(file).state_dict())


def test_a_loaded_task_keeps_its_held_out_photos_under_another_split_seed(photos, tmp_path):
    first = fit(SuperResolution(small_swinir()), photos, steps=1)
    first.save_checkpoint(tmp_path / "first.ckpt")
    for load in (taskzoo.load_task, SuperResolution.load_from_checkpoint):
        for seed in (1, 2, 3):
            data = SuperResolutionData(root=photos, patch_size=8, batch_size=2, split_seed=seed)
            trainer = pl.Trainer(accelerator="cpu", max_steps=0, logger=False, enable_checkpointing=False)
            trainer.fit(load(tmp_path / "first.ckpt").train(), datamodule=data)
            assert data.held_out == first.datamodule.held_out
