"""What every command would repeat at start-up. No tensor is touched, so forking stays safe."""

import contextlib
import gc
import importlib
import io
import pkgutil
import shutil

import matplotlib.figure

import taskzoo
from taskzoo.engine.config import tree
from taskzoo.engine.config.request import Request
from taskzoo.engine.configure import configure
from taskzoo.engine.run import console

gc.set_threshold(100_000)  # at the default of 700, collecting takes a tenth of the imports' time
console.start()  # its filters must be in place before the libraries are imported

#: Not diffusers: it asks for a GPU, and torch then refuses CUDA in every fork.
LIBRARIES = ["torch._inductor.compile_fx", "torch.distributed.optim", "wandb", "av", "onnxscript"]
if not shutil.which("nvidia-smi"):  # with a GPU, importing these starts CUDA, which cannot be forked
    importlib.import_module("taskzoo.engine.distributed.deepspeed").import_deepspeed("cpu")
    LIBRARIES += ["peft", "timm"]
for module in (*LIBRARIES, *(each.name for each in pkgutil.walk_packages(taskzoo.__path__, "taskzoo."))):
    with contextlib.suppress(Exception):  # a broken module fails its own tests
        importlib.import_module(module)
for task in tree.options("task"):
    with contextlib.suppress(Exception):
        configure(Request.of("train", [f"task={task}", "preset=tiny", "logger=none"]))
        tree.compose("predict", {"task": task})
        tree.compose("eval", {"task": task})
for command in ("eval", "predict", "export"):
    tree.outline(Request(command), {})
figure = matplotlib.figure.Figure()
figure.add_subplot(title="fonts").plot([0, 1])
figure.savefig(io.BytesIO())
gc.freeze()
