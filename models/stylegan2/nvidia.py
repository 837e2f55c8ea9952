"""Translates a snapshot of NVlabs/stylegan2-ada-pytorch: its generator into the names of rosinality's files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from taskzoo.errors import UserError
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.models.stylegan2.generator import MAPPING_RATE
from taskzoo.models.stylegan2.layers import blur_kernel

SUPPORTED = "Only unconditional RGB generators with StyleGAN2's usual layers are supported."


class SnapshotModule:
    """One of the snapshot's modules. `name` is its place in the file, for messages."""

    def __init__(self, description: object, name: str, source: Path) -> None:
        self.name = name
        self.source = source
        state = description.get("state") if isinstance(description, Mapping) else None
        if not isinstance(state, Mapping):
            raise self.damaged("is not a module")
        self.attributes: Mapping[str, Any] = state
        self.members: dict[str, Any] = {}
        for kind in ("_parameters", "_buffers", "_modules"):
            if not isinstance(state.get(kind), Mapping):
                raise self.damaged(f"has no {kind}")
            self.members.update(state[kind])

    def damaged(self, cause: str) -> UserError:
        return UserError(f"{self.source}: {self.name} {cause}. The file is damaged or of another network.")

    def child(self, name: str) -> "SnapshotModule":
        return SnapshotModule(self.members.get(name), f"{self.name}.{name}", self.source)

    def tensor(self, name: str) -> Tensor:
        value = self.members.get(name)
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            raise self.damaged(f"has no tensor {name}")
        return value.float()

    def setting(self, name: str) -> str | float | None:
        value = self.attributes.get(name)
        if name not in self.attributes or not isinstance(value, str | int | float | None):
            raise self.damaged(f"has no plain value for {name}")
        return value

    def expect(self, name: str, wanted: object, kind: str) -> None:
        """Refuse the `kind` of generator in which this setting is not the `wanted` one."""
        if (found := self.setting(name)) != wanted:
            raise UserError(f"{self.source}: it is {kind} ({self.name}.{name} is {found!r}). {SUPPORTED}")


def holds_snapshot(file: WeightsFile) -> bool:
    return any(isinstance(each, Mapping) and "module_src" in each for each in file.contents.values())


def translate(file: WeightsFile) -> dict[str, Tensor]:
    """Return the tensors of `G_ema`, and among them its `conv_clamp` if it has one."""
    generator = SnapshotModule(file.contents.get("G_ema"), "G_ema", file.path)
    synthesis = generator.child("synthesis")
    if "input" in synthesis.members:
        raise UserError(f"{file.path}: it is a StyleGAN3 generator. {SUPPORTED}")
    generator.expect("c_dim", 0, "a conditional generator")
    generator.expect("img_channels", 3, "not an RGB generator")
    generator.expect("z_dim", generator.setting("w_dim"), "a generator whose z and w differ in length")
    state = _mapping(generator.child("mapping"))
    state["input.input"] = synthesis.child("b4").tensor("const")[None]
    clamp = synthesis.child("b4").child("conv1").setting("conv_clamp")
    for level in range(len(synthesis.members)):
        state |= _block(synthesis.child(f"b{4 << level}"), level, clamp)
    if isinstance(clamp, str) or not (clamp is None or 0 < clamp < 2**63):
        raise synthesis.damaged("has a conv_clamp that is no positive number")
    return state if clamp is None else state | {"conv_clamp": torch.tensor(float(clamp))}


def translate_discriminator(file: WeightsFile) -> dict[str, Tensor]:
    """Return the tensors of `D`, under the names of `Discriminator`."""
    network = SnapshotModule(file.contents.get("D"), "D", file.path)
    blocks = [network.child(f"b{4 << level}") for level in reversed(range(len(network.members)))]
    if not blocks or any(block.setting("architecture") != "resnet" for block in blocks):
        raise UserError(f"{file.path}: D is not a residual discriminator.")
    *halving, last = blocks
    layers = {"last": last.child("conv"), "hidden": last.child("fc"), "logit": last.child("out")}
    layers["from_rgb"] = blocks[0].child("fromrgb")
    state = {}
    for index, block in enumerate(halving):
        _check_filter(block)
        layers |= {
            f"blocks.{index}.first": block.child("conv0"),
            f"blocks.{index}.second": block.child("conv1"),
        }
        state[f"blocks.{index}.skip"] = block.child("skip").tensor("weight")
    return state | {
        f"{ours}.{name}": layers[ours].tensor(name) for ours in layers for name in ("weight", "bias")
    }


def _mapping(mapping: SnapshotModule) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    for index in range(len(mapping.attributes["_modules"])):
        layer = mapping.child(f"fc{index}")
        layer.expect("activation", "lrelu", "a generator with another activation")
        layer.expect("bias_gain", MAPPING_RATE, "a generator with another mapping rate")
        state |= {f"style.{index + 1}.{name}": layer.tensor(name) for name in ("weight", "bias")}
    return state | ({"latent_avg": mapping.tensor("w_avg")} if "w_avg" in mapping.members else {})


def _block(block: SnapshotModule, level: int, clamp: object) -> dict[str, Tensor]:
    block.expect("architecture", "skip", "a generator without skip connections")
    _check_filter(block)
    names = (
        {"conv0": f"convs.{2 * level - 2}", "conv1": f"convs.{2 * level - 1}"}
        if level
        else {"conv1": "conv1"}
    )
    state: dict[str, Tensor] = {}
    for index, (theirs, ours) in enumerate(names.items(), max(0, 2 * level - 1)):
        layer = block.child(theirs)
        layer.expect("activation", "lrelu", "a generator with another activation")
        layer.expect("use_noise", True, "a generator without noise inputs")
        _check_filter(layer)
        state |= _convolution(layer, ours, clamp)
        state[f"{ours}.activate.bias"] = layer.tensor("bias")
        state[f"{ours}.noise.weight"] = layer.tensor("noise_strength")[None]
        state[f"noises.noise_{index}"] = layer.tensor("noise_const")[None, None]
    head = block.child("torgb")
    ours = f"to_rgbs.{level - 1}" if level else "to_rgb1"
    return (
        state | _convolution(head, ours, clamp) | {f"{ours}.bias": head.tensor("bias")[None, ..., None, None]}
    )


def _convolution(layer: SnapshotModule, ours: str, clamp: object) -> dict[str, Tensor]:
    layer.expect("conv_clamp", clamp, "a generator whose layers are clamped differently")
    affine = layer.child("affine")
    return {
        f"{ours}.conv.weight": layer.tensor("weight")[None],
        f"{ours}.conv.modulation.weight": affine.tensor("weight"),
        f"{ours}.conv.modulation.bias": affine.tensor("bias"),
    }


def _check_filter(module: SnapshotModule) -> None:
    found = module.tensor("resample_filter")
    if found.shape != (4, 4) or not torch.allclose(4 * found, blur_kernel(), atol=1e-3):
        raise UserError(f"{module.source}: {module.name}.resample_filter is not [1, 3, 3, 1]. {SUPPORTED}")
