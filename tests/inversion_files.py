"""Seeded weights in the published layouts, and small stand-ins for the large ones."""

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision import models

from taskzoo.datamodules.inversion import InversionBatch
from taskzoo.models.arcface import ArcFace
from taskzoo.models.style_encoder import StyleEncoder
from taskzoo.models.stylegan2 import StyleGAN2
from taskzoo.models.stylegan2.layers import blur_kernel
from taskzoo.tasks.inversion import Inversion


def with_statistics(network):
    """Give BatchNorm values that a wrong fold could not get away with."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm1d):
            layer.running_mean.normal_(0, 0.1), layer.running_var.uniform_(0.8, 1.5)
            layer.weight.data.uniform_(0.5, 1), layer.bias.data.normal_(0, 0.1)
    return network.eval()


def generator_state(widths=(8, 8, 4, 4), style_dim=8, seed=0, mapping_depth=2):
    """A `g_ema` entry, with noise that shows and the filters that published files store."""
    torch.manual_seed(seed)
    state = StyleGAN2(widths, style_dim, mapping_depth).state_dict()
    del state["latent_avg"]
    for key, value in state.items():
        if key.endswith(("noise.weight", "activate.bias")):
            value.normal_(0, 0.2)
        elif key.startswith("to_rgb") and key.endswith("conv.weight"):
            value.mul_(0.15)
    for level in range(len(widths) - 1):
        state[f"convs.{2 * level}.conv.blur.kernel"] = blur_kernel()
        state[f"to_rgbs.{level}.upsample.kernel"] = blur_kernel()
    return state


def small_encoder(trunk="ir", n_styles=8, input_size=32, kind=StyleEncoder, **more):
    torch.manual_seed(1)
    return with_statistics(kind(trunk, (8, 12, 16, 20), (1, 2, 1, 1), input_size, n_styles, 8, **more))


def published_state(encoder):
    return {
        key: value
        for key, value in encoder.state_dict().items()
        if key not in ("latent_avg", "active_deltas")
    }


def psp_checkpoint(encoder, generator, average, **options):
    state = {f"encoder.{key}": value for key, value in encoder.items()}
    state |= {f"decoder.{key}": value for key, value in generator.items()}
    options = {"encoder_type": "GradualStyleEncoder", "start_from_latent_avg": True, "input_nc": 3} | options
    return {"state_dict": state, "opts": options, "latent_avg": average}


def save(path, contents):
    torch.save(contents, path)
    return path


def small_task(folder, encoder=None, stage="fit", **args):
    file = save(folder / "g.pt", {"g_ema": generator_state()})
    task = Inversion(encoder or small_encoder(), **{"generator": file, "image_size": 32} | args)
    task.setup(stage)
    return task.eval()


def batch_of(count, height=32, width=32):
    image = torch.rand(count, 3, height, width, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return InversionBatch([str(index) for index in range(count)], torch.arange(count) + 7, image)


def alexnet_state():
    torch.manual_seed(2)
    with torch.device("meta"):
        features = models.alexnet().features
    for layer in features.to_empty(device="cpu"):
        if isinstance(layer, nn.Conv2d):
            layer.reset_parameters()
    return features.state_dict(prefix="features.") | {"classifier.6.bias": torch.zeros(1000)}


def arcface_state():
    torch.manual_seed(3)
    return with_statistics(ArcFace()).state_dict()


def moco_checkpoint(resnet):
    state = {key: value for key, value in resnet.state_dict().items() if not key.startswith("fc.")}
    state |= {"fc.0.bias": torch.zeros(2048), "fc.2.bias": torch.zeros(128)}
    return {
        "epoch": 800,
        "arch": "resnet50",
        "state_dict": {f"module.encoder_q.{k}": v for k, v in state.items()},
    }


def write_photos(folder, count, size=(40, 56)):
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        coarse = np.random.default_rng(index).integers(0, 256, (5, 5, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize(size[::-1], Image.Resampling.BICUBIC).save(folder / f"{index}.png")
    return folder
