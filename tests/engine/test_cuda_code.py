"""The CUDA kernels that Inductor writes for our blocks, run in Triton's interpreter, give the eager gradients."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from taskzoo.engine.blocks import FIRST_TORCH_THAT_MERGES
from taskzoo.engine.config import tree
from tests.configs import without_dropout
from tests.runs import checkpoint

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(torch.__version__ < FIRST_TORCH_THAT_MERGES, reason="kernels are not merged"),
]


def first_gradients(tool, run_dir, *settings):
    """After one step, SGD's momentum is the gradient."""
    step = ["optimizer=sgd", "trainer.max_steps=1", "trainer.limit_val_batches=1"]
    step += ["data.batch_size=2", "data.global_batch_size=2", "data.num_workers=0", "logger=none"]
    done = subprocess.run(
        [sys.executable, "-m", "tests.engine.interpreted_cuda", tool, *settings, *step, f"run_dir={run_dir}"],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    state = checkpoint(run_dir)["optimizer_states"][0]["state"]
    merged = int(re.search(r"merged kernels: (\d+)", done.stdout)[1])
    return {key: each["momentum_buffer"] for key, each in state.items()}, merged


# The interpreter has no bfloat16, and a tiny network with BatchNorm magnifies float16's rounding to 20%.
@pytest.mark.parametrize(
    ("task", "precision", "tolerance"),
    [*((task, 32, 1e-4) for task in tree.options("task")), ("sr", 16, 0.02), ("diffusion", 16, 0.02)],
)
def test_merged_kernels_give_the_eager_gradients(task, precision, tolerance, gpu, tmp_path):
    settings = [f"task={task}", "preset=tiny", f"precision={precision}"]
    settings += without_dropout(*settings)
    wanted, _ = first_gradients(gpu.tool, tmp_path / "eager", *settings, "compile=false")
    found, merged = first_gradients(gpu.tool, tmp_path / "compiled", *settings, "compile=true")
    assert merged > 0
    largest = max(each.norm() for each in wanted.values())
    for key, gradient in wanted.items():
        assert (found[key] - gradient).norm() < tolerance * (gradient.norm() + 0.01 * largest), key
