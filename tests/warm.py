"""What every command would repeat at start-up. No tensor is touched, so forking stays safe."""

import contextlib
import gc
import importlib
import io
import shutil

import matplotlib.figure

from taskzoo.engine.config import tree
from taskzoo.engine.config.components import Component
from taskzoo.engine.run import console

console.start()  # its filters must be in place before the libraries are imported

for module in ("train", "evaluate", "predict", "export"):
    importlib.import_module(f"taskzoo.commands.{module}")
for module in ("torch._dynamo", "torch.distributed.optim", "wandb"):
    importlib.import_module(module)
if not shutil.which("nvidia-smi"):  # with a GPU, importing DeepSpeed starts CUDA, which cannot be forked
    importlib.import_module("taskzoo.engine.distributed.deepspeed").import_deepspeed("cpu")
for task in tree.options("task"):
    with contextlib.suppress(Exception):  # a broken task fails its own tests
        Component.of("task", tree.compose("train", {"task": task}).config["task"])
        tree.compose("train", {"task": task, "demo": task, "tiny": task})
        tree.compose("predict", {"task": task})
        tree.compose("eval", {"task": task})
tree.compose("train", {})
figure = matplotlib.figure.Figure()
figure.add_subplot(title="fonts").plot([0, 1])
figure.savefig(io.BytesIO())
gc.freeze()
