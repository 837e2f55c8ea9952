"""Every strategy trains the same model, and a stop costs nothing."""

import statistics

import pytest
import torch

from tests.configs import without_dropout
from tests.runs import checkpoint, column, distance, signal_in_step

STRATEGIES = {
    "ddp": ["strategy=ddp"],
    "ddp_sharded": ["strategy=ddp_sharded"],
    **{f"deepspeed{stage}": ["strategy=deepspeed", f"strategy.stage={stage}"] for stage in (1, 2, 3)},
}
BIASES = "parameters.groups.biases={match: [*bias], lr_factor: 3.0, weight_decay: 0.5}"
NEEDS_GPUS = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]


@pytest.fixture(scope="session")
def revealing(tiny, trained):
    """Settings under which a wrongly scaled gradient shows: Adam alone would hide it.

    Biases are a second group, with a rate and a decay of their own.
    """
    clip = statistics.median(column(trained.run_dir, "train/grad_norm").values()) / 2
    return [
        *tiny,
        *without_dropout(*tiny),
        *(
            "optimizer=adamw",
            "optimizer.eps=1e-2",
            "optimizer.lr=2e-3",
            "scheduler=onecycle",
            "task.ema_decay=0.9",
        ),
        "scheduler.warmup=0",
        BIASES,
        *("data.global_batch_size=8", "trainer.accumulate_grad_batches=2", "data.batch_size=4"),
        *("trainer.max_steps=4", "trainer.val_check_interval=2", "trainer.limit_val_batches=1"),
        *("trainer.log_every_n_steps=1", f"trainer.gradient_clip_val={clip}"),
    ]


@pytest.fixture(scope="session")
def alone(revealing, reference_patch, cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return cli.run("train", *revealing, f"run_dir={folder}", patch=reference_patch).run_dir


def assert_same_training(run, reference, tolerance=1e-5):
    assert distance(run, reference) < tolerance
    # A clip that binds hides the gradient's scale from the weights, but not from its norm.
    for key in ("train/grad_norm", "train/loss"):
        assert column(run, key) == pytest.approx(column(reference, key), rel=100 * tolerance)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_processes_train_as_one(strategy, revealing, refused, alone, cli, tmp_path):
    if strategy in refused:
        assert refused[strategy] in cli.fails("train", *revealing, *STRATEGIES[strategy], ranks=2)
        return
    cli.run("train", *revealing, *STRATEGIES[strategy], f"run_dir={tmp_path}", ranks=2)
    assert any(key.startswith("ema.") for key in checkpoint(tmp_path)["state_dict"])
    groups = checkpoint(tmp_path)["optimizer_states"][0]["param_groups"]
    assert [group["name"] for group in groups if group["name"] != "discriminator"] == ["default", "biases"]
    assert_same_training(tmp_path, alone)


def test_the_comparison_fails_when_the_groups_are_merged(revealing, alone, cli, tmp_path):
    cli.run("train", *(each for each in revealing if each != BIASES), f"run_dir={tmp_path}")
    assert distance(tmp_path, alone) > 1e-5


def test_the_comparison_fails_when_gradients_are_not_averaged(revealing, alone, cli, tmp_path):
    patch = """
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from pytorch_lightning.strategies import DDPStrategy
DDPStrategy._register_ddp_hooks = lambda self: self.model.register_comm_hook(None, noop_hook)
"""
    cli.run("train", *revealing, "strategy=ddp", f"run_dir={tmp_path}", ranks=2, patch=patch)
    assert distance(tmp_path, alone) > 1e-5


def test_a_run_stopped_in_mid_epoch_resumes_bit_for_bit(tiny, cli, tmp_path):
    settings = [*tiny, "data.batch_size=3", "trainer.max_steps=5", "trainer.val_check_interval=3"]
    settings += ["trainer.limit_val_batches=1", "trainer.log_every_n_steps=1"]
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    cli.run("train", *settings, "data.num_workers=0", f"run_dir={whole}")
    stopped = cli.start(
        "train", *settings, "data.num_workers=1", f"run_dir={parts}", patch=signal_in_step(2)
    ).wait()
    assert stopped.codes == [143], stopped.output
    assert column(parts, "train/epoch")[2] % 1
    cli.run("train", f"resume={parts}", "data.num_workers=2")
    assert distance(parts, whole) == 0
    assert column(parts, "val/loss") == column(whole, "val/loss")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_activation_checkpointing_trains_the_same_model(strategy, revealing, refused, alone, cli, tmp_path):
    if strategy in refused:
        pytest.skip(f"{strategy} is refused")
    cli.run(
        "train",
        *revealing,
        *STRATEGIES[strategy],
        "activation_checkpointing=true",
        f"run_dir={tmp_path}",
        ranks=2,
    )
    assert_same_training(tmp_path, alone)


@pytest.mark.slow
def test_compiled_blocks_train_the_same_model(revealing, reference_patch, alone, cli, tmp_path):
    # A patched reference sums as several ranks do, and this run has one.
    plain = (
        cli.run("train", *revealing, f"run_dir={tmp_path / 'plain'}").run_dir if reference_patch else alone
    )
    compiled = cli.run("train", *revealing, "compile=true", f"run_dir={tmp_path / 'compiled'}").run_dir
    assert_same_training(compiled, plain, tolerance=1e-4)


@pytest.mark.parametrize("precision", ["bf16", pytest.param("16", marks=pytest.mark.slow)])
def test_mixed_precision_stays_close(precision, revealing, alone, cli, tmp_path):
    cli.run(
        "train", *revealing, f"precision={precision}", "activation_checkpointing=true", f"run_dir={tmp_path}"
    )
    assert distance(tmp_path, alone) > 0
    assert column(tmp_path, "train/loss")[1] == pytest.approx(column(alone, "train/loss")[1], rel=0.05)


@pytest.mark.parametrize("precision", ["32", "bf16", "16"])
@pytest.mark.parametrize("strategy", [pytest.param(name, marks=NEEDS_GPUS) for name in STRATEGIES])
def test_two_gpus_train_as_one(strategy, precision, revealing, refused, cli, tmp_path):
    if strategy in refused:
        pytest.skip(f"{strategy} is refused")
    on_gpu = [*revealing, "trainer.accelerator=gpu", f"precision={precision}"]
    several = [*on_gpu, *STRATEGIES[strategy], f"run_dir={tmp_path / 'two'}"]
    if precision == "16" and strategy.startswith("deepspeed"):
        assert "cannot work" in cli.fails("train", *several, ranks=2)
        return
    cli.run("train", *on_gpu, f"run_dir={tmp_path / 'one'}")
    cli.run("train", *several, ranks=2)
    assert_same_training(tmp_path / "two", tmp_path / "one", tolerance=1e-3)  # TF32 at best


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "extra",
    [["precision=32"], ["precision=16"], ["precision=bf16", "compile=true"], ["compile=graphs"]],
    ids=str,
)
def test_a_gpu_trains_as_the_cpu(extra, revealing, alone, cli, tmp_path):
    cli.run("train", *revealing, "trainer.accelerator=gpu", *extra, f"run_dir={tmp_path}")
    assert column(tmp_path, "train/loss")[1] == pytest.approx(column(alone, "train/loss")[1], rel=0.05)
    cli.run(
        "train",
        f"resume={tmp_path}",
        "trainer.accelerator=cpu",
        "precision=32",
        "compile=false",
        "trainer.max_steps=5",
    )
