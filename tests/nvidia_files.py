"""Writes pickles that are laid out as the snapshots of stylegan2-ada-pytorch are, without NVIDIA's code."""

import pickle
import sys
from collections import OrderedDict
from types import ModuleType
from unittest import mock

import numpy as np
import torch

from taskzoo.models.stylegan2.layers import blur_kernel


class Call:
    """Pickles as a call of `function`."""

    def __init__(self, function, *arguments):
        self.reduced = (function, arguments)

    def __reduce__(self):
        return self.reduced


def _reconstruct_persistent_obj(meta):
    raise AssertionError("NVIDIA's function would run the stored source")


_reconstruct_persistent_obj.__module__ = "torch_utils.persistence"


class Module:
    def __init__(self, tensors=(), children=(), **attributes):
        self.tensors = OrderedDict(tensors)
        self.children = OrderedDict(children)
        self.attributes = {"weight_gain": np.float64(0.5), "_non_persistent_buffers_set": set(), **attributes}
        self.source = ""

    def at(self, path):
        return self.children[path.partition(".")[0]].at(path.partition(".")[2]) if path else self

    def __reduce__(self):
        state = self.attributes | {"_parameters": {}, "_buffers": self.tensors, "_modules": self.children}
        return _reconstruct_persistent_obj, ({"type": "class", "module_src": self.source, "state": state},)


def generator(width=4, style_dim=8, levels=2, clamp=256):
    torch.manual_seed(0)
    blur = {"resample_filter": blur_kernel() / 4}

    def linear(outputs, **attributes):
        return Module({"weight": torch.randn(outputs, style_dim), "bias": torch.ones(outputs)}, **attributes)

    def layer(side):
        weight = torch.randn(width, width, 3, 3).contiguous(memory_format=torch.channels_last)
        tensors = blur | {"weight": torch.nn.Parameter(weight), "bias": torch.randn(width)}
        tensors |= {"noise_strength": torch.randn(()), "noise_const": torch.randn(side, side)}
        return Module(
            tensors, {"affine": linear(width)}, activation="lrelu", use_noise=True, conv_clamp=clamp
        )

    def block(side):
        head = {"weight": torch.randn(3, width, 1, 1), "bias": torch.randn(3)}
        children = {name: layer(side) for name in ("conv0", "conv1")[side == 4 :]}
        children["torgb"] = Module(head, {"affine": linear(width)}, conv_clamp=clamp)
        constant = {"const": torch.randn(width, 4, 4)} if side == 4 else {}
        return Module(blur | constant, children, architecture="skip")

    synthesis = Module(children={f"b{4 << level}": block(4 << level) for level in range(levels)})
    mapping = Module(
        {"w_avg": torch.randn(style_dim)}, {"fc0": linear(style_dim, activation="lrelu", bias_gain=0.01)}
    )
    sizes = {"z_dim": style_dim, "w_dim": style_dim, "c_dim": 0, "img_channels": 3}
    return Module(children={"synthesis": synthesis, "mapping": mapping}, **sizes)


def pickled(contents, protocol=3):
    persistence = ModuleType("torch_utils.persistence")
    persistence._reconstruct_persistent_obj = _reconstruct_persistent_obj
    with mock.patch.dict(sys.modules, {"torch_utils": persistence, persistence.__name__: persistence}):
        return pickle.dumps(contents, protocol)


def write_snapshot(path, network=None, protocol=3, **entries):
    path.write_bytes(pickled({"G_ema": network or generator(), "augment_pipe": None, **entries}, protocol))
    return path
