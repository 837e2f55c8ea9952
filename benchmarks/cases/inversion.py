"""IR-50 against a StyleGAN2, on MSE and LPIPS, beside the same step written as pSp writes it."""

import copy
import math
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.case import Case, Peer, Shape
from taskzoo.datamodules.inversion import InversionBatch
from taskzoo.losses.lpips import LPIPS
from taskzoo.models.style_encoder import StyleEncoder
from taskzoo.models.stylegan2 import StyleGAN2
from taskzoo.tasks.inversion import Inversion

SIZE = 256
TINY_SIZE = 32
#: Of a 1024 px generator. `make bench` takes the first seven, which make 256 px.
WIDTHS = (512, 512, 512, 512, 512, 256, 128, 64, 32)
LOSSES = {"mse": 1.0, "lpips": 0.8}


class PlainEncoder(nn.Module):
    """Our encoder's layers as stock convolutions, always channels first."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.layers: Any = copy.deepcopy(encoder)
        for layer in self.layers.modules():
            if isinstance(layer, nn.Conv2d):
                layer.__class__ = nn.Conv2d

    def forward(self, image: Tensor) -> Tensor:
        layers = self.layers
        fine = layers.body[:7](layers.input_layer(image))
        middle = layers.body[7:21](fine)
        pyramid = [layers.body[21:](middle)]
        for lateral in (layers.latlayer1(middle), layers.latlayer2(fine)):
            above = functional.interpolate(
                pyramid[-1], lateral.shape[2:], mode="bilinear", align_corners=True
            )
            pyramid.append(above + lateral)
        styles = [head(pyramid[level]) for head, level in zip(layers.styles, layers.levels, strict=True)]
        codes: Tensor = torch.stack(styles, 1) + layers.latent_avg
        return codes


def per_sample_conv(
    kernel: Any, features: Tensor, code: Tensor, *, demodulate: bool, doubles: bool
) -> Tensor:
    """A modulated convolution as a grouped one, with a copy of the weights for each sample."""
    count, inputs, height, width = features.shape
    affine = kernel.modulation
    scales = functional.linear(code, affine.weight * affine.scale, affine.bias)
    weight = kernel.scale * kernel.weight * scales.view(count, 1, inputs, 1, 1)
    if demodulate:
        weight = weight * torch.rsqrt(weight.square().sum((2, 3, 4), keepdim=True) + 1e-8)
    joined = features.reshape(1, count * inputs, height, width)
    if doubles:
        joined = functional.conv_transpose2d(
            joined, weight.transpose(1, 2).flatten(0, 1), stride=2, groups=count
        )
    else:
        joined = functional.conv2d(joined, weight.flatten(0, 1), padding=weight.shape[-1] // 2, groups=count)
    return joined.reshape(count, -1, *joined.shape[2:])


def plain_synthesis(generator: Any, codes: Tensor, fresh_noise: bool) -> Tensor:
    features = generator.input.input.repeat(len(codes), 1, 1, 1)
    heads = [generator.to_rgb1, *generator.to_rgbs]
    rendered: list[Tensor] = []
    layers = zip([generator.conv1, *generator.convs], generator.noises.buffers(), strict=True)
    for index, (layer, stored) in enumerate(layers):
        features = per_sample_conv(
            layer.conv, features, codes[:, index], demodulate=True, doubles=layer.doubles
        )
        if layer.doubles:
            features = functional.conv2d(features, layer.blur, padding=1, groups=len(layer.blur))
        noise = torch.randn_like(features[:, :1]) if fresh_noise else stored
        features = features + layer.noise.weight * noise
        features = functional.leaky_relu(features + layer.activate.bias[:, None, None], 0.2) * math.sqrt(2)
        if index % 2 == 0:
            head = heads[index // 2]
            rgb = per_sample_conv(head.conv, features, codes[:, index + 1], demodulate=False, doubles=False)
            rgb = rgb + head.bias
            if index:
                rgb = rgb + functional.conv_transpose2d(
                    rendered.pop(), head.blur, stride=2, padding=1, groups=3
                )
            rendered.append(rgb)
    return rendered.pop()


def write_networks(folder: Path, generator: StyleGAN2) -> dict[str, Any]:
    """Save `generator` and a random AlexNet. Return the task's arguments that name them."""
    alexnet = LPIPS().features
    for layer in alexnet:
        if isinstance(layer, nn.Conv2d):
            layer.reset_parameters()
    files = {"generator": folder / "generator.pt", "alexnet_file": folder / "alexnet.pth"}
    torch.save({"g_ema": generator.state_dict()}, files["generator"])
    torch.save(alexnet.state_dict(prefix="features."), files["alexnet_file"])
    return files


def build_task(tiny: bool, widths: Sequence[int]) -> Inversion:
    torch.manual_seed(0)
    generator = StyleGAN2((8, 8, 8, 8), style_dim=8) if tiny else StyleGAN2(widths)
    with tempfile.TemporaryDirectory() as folder:
        files = write_networks(Path(folder), generator)
        shape: dict[str, Any] = {"widths": (4, 8, 12, 16), "input_size": TINY_SIZE} if tiny else {}
        encoder = StyleEncoder(n_styles=generator.n_styles, style_dim=generator.style_dim, **shape)
        task = Inversion(encoder, image_size=min(SIZE, generator.size), losses=LOSSES, **files)
        task.setup("fit")
    return task


def build_batch(shape: Shape) -> InversionBatch:
    count, *sides = shape
    image = torch.rand(count, 3, *sides, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return InversionBatch([str(index) for index in range(count)], torch.arange(count), image)


def build_peer(task: Inversion) -> Peer:
    import lpips

    encoder = PlainEncoder(task.model)
    generator = copy.deepcopy(task.generator).requires_grad_(True)
    distance = lpips.LPIPS(pnet_rand=True, verbose=False).requires_grad_(False)
    backbone = task.objective.networks["lpips"].get_submodule("features")
    for theirs, ours in zip(distance.net.parameters(), backbone.parameters(), strict=True):
        theirs.copy_(ours)

    def reconstruct(batch: InversionBatch) -> Tensor:
        image = plain_synthesis(generator, encoder(batch.image), fresh_noise=encoder.training)
        return functional.adaptive_avg_pool2d(image, SIZE) if generator.size > SIZE else image

    def loss(batch: InversionBatch) -> Tensor:
        assert batch.image is not None
        image = reconstruct(batch)
        perceptual: Tensor = distance(image, batch.image).mean()
        return LOSSES["mse"] * functional.mse_loss(image, batch.image) + LOSSES["lpips"] * perceptual

    return Peer(encoder, loss, reconstruct, frozen=(generator, distance))


def make_case(tiny: bool, widths: Sequence[int] = WIDTHS[:7]) -> Case:
    return Case(
        title=f"IR-50 with a {2 ** (len(widths) + 1)} px generator",
        peer_name="a plain loop with per-sample weights",
        model=StyleEncoder,
        task=partial(build_task, tiny, widths),
        batch=build_batch,
        shape=Shape(2, TINY_SIZE, TINY_SIZE) if tiny else Shape(2, SIZE, SIZE),
        peer=build_peer,
        targets=(1.2, 2.0),
        peer_package="lpips",
    )
