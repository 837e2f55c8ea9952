"""Tensor memory of training, measured on one sample: `python -m benchmarks.memory [ARGUMENTS ...]`.

Each argument is a quoted command line; the default is every shipped recipe, and `sr` with and without
activation checkpointing. Networks that would be downloaded are replaced by seeded ones.
"""

import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchvision.models import alexnet

from benchmarks.probes import storage_bytes
from taskzoo.core.data.samples import collate
from taskzoo.core.task.optional import as_in_a_run
from taskzoo.core.trainable import total_loss
from taskzoo.engine import build, preparation
from taskzoo.engine.blocks import wrap_blocks
from taskzoo.engine.config import tree
from taskzoo.engine.config.components import Component
from taskzoo.engine.config.request import Request
from taskzoo.engine.configure import configure
from taskzoo.engine.plan import plan_batches
from taskzoo.engine.run import console
from taskzoo.losses.vgg import VGG19Loss, VGGFeatureLoss
from taskzoo.models.arcface import ArcFace
from taskzoo.models.stylegan2 import StyleGAN2

OPTIMIZER_COPIES = 3  # Adam's two moments, and the slow weights of Lookahead and Ranger
#: What some experiments need to run on the bundled data, which has no boxes and is one set.
FOR_BUNDLED_DATA = {
    "keypoints_vitpose": "task.framing=fit",
    "flow_raft_sintel": "data.mix=null",
    "flow_sea_raft_mix": "data.mix=null",
}


class PeakOfNewTensors(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live: dict[int, int] = {}
        self.now = self.peak = 0

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        given = {
            each.untyped_storage().data_ptr() for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)
        }
        for storage in (each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)):
            if (address := storage.data_ptr()) not in given and address not in self.live:
                self.live[address] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, address)
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, address: int) -> None:
        self.now -= self.live.pop(address)


def seeded_files(component: Component, folder: Path) -> list[str]:
    task = component.name
    if component.get("autoencoder"):
        from diffusers import AutoencoderKL

        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
        stable_diffusions = AutoencoderKL(
            **blocks, block_out_channels=[128, 256, 512, 512], layers_per_block=2
        )
        stable_diffusions.save_pretrained(folder / "vae")
        return [f"task.autoencoder={folder / 'vae'}"]
    states: dict[str, object] = {}
    if task == "sr":
        states = {
            "vgg_file": VGGFeatureLoss().state_dict(),
            "vgg19_file": VGG19Loss().state_dict(),
            "alexnet_file": alexnet().state_dict(),
        }
    if task == "inversion":
        states = {
            "generator": {"g_ema": StyleGAN2().state_dict(), "latent_avg": torch.zeros(512)},
            "alexnet_file": alexnet().state_dict(),
            "arcface_file": ArcFace().state_dict(),
        }
    for key, state in states.items():
        torch.save(state, folder / f"{key}.pt")
    return [f"task.{key}={folder / key}.pt" for key in states]


def measure(arguments: list[str], folder: Path) -> list[object]:
    arguments = [*arguments, "preset=full"]
    asked = configure(Request.of("train", arguments)).settings.task
    settings = configure(Request.of("train", [*arguments, *seeded_files(asked, folder)])).settings
    data = build.build_data(settings, demo=True)
    data.prepare_training()
    task = build.build_task(*preparation.learn_from_data(settings, data, folder), settings.seed)
    task.load_for("fit")
    wrap_blocks(task.model, compile_them=False, checkpoint_them=settings.activation_checkpointing)
    for parameter in task.model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    batch = as_in_a_run(task, collate([data.dataset("train")[0]]))
    with PeakOfNewTensors() as activations:
        torch.autograd.backward(total_loss(task.loss(batch)))
    frozen = [each for network in task.network_set.frozen for each in network.parameters()]
    state = storage_bytes([*task.parameters(), *frozen]) + (1 + OPTIMIZER_COPIES) * storage_bytes(
        task.model.parameters()
    )
    batching = plan_batches(settings, 1)
    sizes = (state, activations.peak, state + batching.per_device * activations.peak)
    return [f"{batching.per_device} x {batching.accumulate}", *(f"{size / 1e9:.2f}" for size in sizes)]


def main() -> None:
    small = "task=sr data.patch_size=128 data.batch_size=1"
    shipped = [
        f"{group}={option} {FOR_BUNDLED_DATA.get(option, '')}".strip()
        for group in ("task", "experiment")
        for option in tree.options(group)
    ]
    rows = []
    for line in sys.argv[1:] or [small, f"{small} activation_checkpointing=true", *shipped]:
        with tempfile.TemporaryDirectory() as folder:
            rows.append([line, *measure(line.split(), Path(folder))])
    print(
        console.table(["float32", "batch x accumulation", "state GB", "GB per sample", "GB per device"], rows)
    )


if __name__ == "__main__":
    main()
