"""`data.batch_size=auto` takes the most that fits, and never changes the global batch."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import yaml

from taskzoo.engine.config.request import Request
from taskzoo.engine.configure import configure
from taskzoo.engine.fast import batch_size
from taskzoo.engine.plan import Batching
from taskzoo.errors import UserError
from tests.configs import decided, settings_of
from tests.engine import planted
from tests.runs import distance

TINY = ("task=sr", "preset=tiny", "trainer.max_steps=2", "trainer.limit_val_batches=1")
#: A card on which a training pass of more than five samples runs out of memory.
SMALL_CARD = """
import torch
from taskzoo.tasks.sr import SuperResolution
loss = SuperResolution.loss
def limited(self, batch):
    if self.training and len(batch.name) > 5:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return loss(self, batch)
SuperResolution.loss = limited
"""


def test_on_a_small_simulated_card_it_is_the_largest_divisor_that_fits(gpu, tmp_path):
    common = (*TINY, "data.global_batch_size=12")
    auto = gpu.run("train", *common, "data.batch_size=auto", f"run_dir={tmp_path / 'auto'}", patch=SMALL_CARD)
    assert "global batch 12 (accumulating 3)" in auto.output
    assert yaml.safe_load((auto.run_dir / "config.yaml").read_text())["data"]["batch_size"] == 4
    typed = gpu.run("train", *common, "data.batch_size=4", f"run_dir={tmp_path / 'typed'}")
    assert distance(auto.run_dir, typed.run_dir) == 0


def test_running_out_of_memory_says_what_to_type_and_that_works(cli, tmp_path):
    settings = (*TINY, "data.global_batch_size=12", "data.batch_size=6", f"run_dir={tmp_path}")
    message = cli.fails("train", *settings, patch=SMALL_CARD)
    advice = message.partition("Continue with: ")[2].splitlines()[0].split()
    assert advice == [f"resume={tmp_path}", "data.batch_size=3"]
    assert "global batch 12 (accumulating 4)" in cli.run("train", *advice, patch=SMALL_CARD).output


@pytest.mark.parametrize(("megabytes", "is_whole"), [(10_000, True), (2, False)])
def test_on_a_cpu_it_follows_the_free_memory_and_leaves_the_task_alone(
    megabytes, is_whole, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        batch_size.psutil, "virtual_memory", lambda: SimpleNamespace(available=megabytes * 1e6)
    )
    auto = ("data.batch_size=auto", "data.global_batch_size=48", "precision=32")  # in bf16, all would fit
    invocation, cluster, prepared = decided(tmp_path, *planted.arguments("none"), *auto)
    before = {name: each.clone() for name, each in prepared.task.state_dict().items()}
    batching = batch_size.fitted(prepared, cluster, invocation.request).plan.batching
    assert batching.per_device * batching.accumulate == batching.total == 48
    assert (batching.per_device == 48) == is_whole and prepared.data.batch_size == batching.per_device > 1
    torch.testing.assert_close(prepared.task.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("task", "total"), [("sr", 64), ("keypoints", 4)])
def test_typing_auto_keeps_the_recipes_global_batch(task, total):
    batch = settings_of(f"task={task}", "preset=full", "data.batch_size=auto").batch
    assert (batch.global_batch_size or batch.batch_size) == total


@pytest.mark.parametrize(
    ("typed", "accelerator", "is_resumed", "is_auto"),
    [
        ("task=sr", "cuda", False, True),
        ("task=sr", "cpu", False, False),
        ("task=sr", "cuda", True, False),
        ("task=sr preset=demo", "cuda", False, False),
        ("task=sr data.batch_size=16 data.global_batch_size=64", "cuda", False, False),
        ("task=keypoints", "cuda", False, False),
        ("task=keypoints data.batch_size=auto", "cpu", False, True),
    ],
)
def test_it_is_the_recipes_default_on_a_gpu(typed, accelerator, is_resumed, is_auto):
    invocation = configure(Request.of("train", ["preset=full", *typed.split()]))
    assert batch_size.is_auto(invocation.settings, invocation.request, accelerator, not is_resumed) == is_auto


def test_auto_in_a_file_needs_a_global_batch(tmp_path):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    text = "# @package _global_\ndata: {batch_size: auto, global_batch_size: null}"
    (tmp_path / "conf/experiment/mine.yaml").write_text(text)
    with pytest.raises(UserError, match="needs data.global_batch_size"):
        decided(tmp_path, *TINY, "experiment=mine", config_dirs=[tmp_path / "conf"])


def test_with_one_sample_a_smaller_batch_is_not_advised(tmp_path):
    plan = replace(decided(tmp_path, *planted.arguments("none"))[2].plan, batching=Batching(1, 8, 8))
    assert "activation_checkpointing=true" in str(batch_size.out_of_memory(plan, was_training=True))
    assert "data.val_batch_size" in str(batch_size.out_of_memory(plan, was_training=False))


@pytest.mark.gpu
def test_a_real_card_with_little_room_accumulates(cli, tmp_path):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    two_gigabytes = "2e9 / torch.cuda.get_device_properties(0).total_memory"
    patch = f"import torch\ntorch.cuda.set_per_process_memory_fraction({two_gigabytes})"
    done = cli.run("benchmark", "task=sr", "preset=full", "compile=false", "steps=2", patch=patch)
    assert "global batch 64 (accumulating" in done.output
