"""The full-size HRNet beside the same network written plainly."""

import copy
import itertools
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.case import Case, Peer, Shape
from benchmarks.keypoints_targets import crowded_labels
from taskzoo.core.data.samples import collate
from taskzoo.datamodules.keypoints.batch import KeypointBatch
from taskzoo.datamodules.keypoints.labels import KeypointItem
from taskzoo.datamodules.keypoints.samples import Labeller
from taskzoo.datamodules.keypoints.scenes import Scene
from taskzoo.datamodules.keypoints.targets import TargetStyle
from taskzoo.models.hrnet import HRNet
from taskzoo.tasks.keypoints import Keypoints

NAMES = [f"point-{number}" for number in range(30)] + [f"curve-{number}" for number in range(7)]
_seeds = itertools.count()


class PlainHRNet(nn.Module):
    """Our weights, run layer by layer in NCHW as HigherHRNet's authors write it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.net: Any = copy.deepcopy(model)
        for module in self.net.modules():
            if isinstance(module, nn.Conv2d):
                module.__class__ = nn.Conv2d  # without our choice of kernels

    def run(self, layer: Any, x: Tensor) -> Any:
        if hasattr(layer, "conv2"):
            y = layer.bn2(layer.conv2(layer.bn1(layer.conv1(x)).relu_()))
            if hasattr(layer, "conv3"):
                y = layer.bn3(layer.conv3(y.relu_()))
                x = x if layer.downsample is None else self.run(layer.downsample, x)
            return y.add_(x).relu_()
        if not isinstance(layer, nn.Sequential):
            return layer(x)
        for inner in layer:
            x = self.run(inner, x)
        return x.relu_() if getattr(layer, "relu", False) else x

    def exchange(self, module: Any, features: list[Tensor]) -> list[Tensor]:
        features = [self.run(branch, x) for branch, x in zip(module.branches, features, strict=True)]
        outputs = []
        for target, links in enumerate(module.fuse_layers):
            total = self.run(links[0], features[0])
            for source in range(1, len(features)):
                term = self.run(links[source], features[source])
                if source > target:
                    term = functional.interpolate(term, scale_factor=2 ** (source - target))
                total = total + term
            outputs.append(total.relu_())
        return outputs

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        net = self.net
        features = [self.run(net.layer1, net.bn2(net.conv2(net.bn1(net.conv1(image)).relu_())).relu_())]
        for stage in range(1, net.stages + 1):
            links = getattr(net, f"transition{stage}")
            features = [self.run(link, x) for link, x in zip(links, [*features, features[-1]], strict=True)]
            for module in getattr(net, f"stage{stage + 1}"):
                features = self.exchange(module, features)
        quarter = net.final_layers[0](features[0]).sigmoid()
        upsampled = self.run(net.deconv_layers[0], torch.cat([features[0], quarter], 1))
        return quarter, net.final_layers[1](upsampled).sigmoid()


def build_task(tiny: bool) -> Keypoints:
    shape: dict[str, Any] = (
        {"widths": (8, 16), "stage_modules": (1,), "stem_width": 4, "head_width": 4} if tiny else {}
    )
    # With the default's tiny weights every output is the same in eval mode, and any two networks would agree.
    return Keypoints(HRNet(len(NAMES), init_std=0.025, init_confidence=0.5, **shape), keypoint_names=NAMES)


def make_batch(shape: Shape) -> KeypointBatch:
    count, side, _ = shape
    labeller = Labeller(NAMES, frozenset(NAMES[30:]), NAMES, TargetStyle(), weighted=False)
    samples = []
    for seed in itertools.islice(_seeds, count):
        rng = np.random.default_rng(seed)
        labels = dict(zip(NAMES, ((stroke,) for stroke in crowded_labels(rng, side)), strict=True))
        scene = Scene((side, side), dict(labels), None, (), (1.0, 1.0))
        image = torch.from_numpy(rng.random((3, side, side), np.float32) - 0.5)
        samples.append(labeller.sample(KeypointItem("", "", ()), seed, image, scene, np.eye(3), train=True))
    batch: KeypointBatch = collate(samples)
    return batch


def build_peer(task: Keypoints) -> Peer:
    plain = PlainHRNet(task.model)

    def loss(batch: KeypointBatch) -> Tensor:
        pairs = zip(plain(batch.image), (batch.targets_quarter, batch.targets_half), strict=True)
        mask = batch.known[..., None, None]
        return torch.stack([(mask * (maps - targets / 255) ** 2).mean() for maps, targets in pairs]).sum()

    return Peer(plain, loss, infer=lambda batch: plain(batch.image)[1])


def make_case(tiny: bool) -> Case:
    return Case(
        title="HRNet",
        peer_name="plain NCHW loop",
        model=HRNet,
        task=partial(build_task, tiny),
        batch=make_batch,
        shape=Shape(2, 128, 128) if tiny else Shape(2, 320, 320),
        peer=build_peer,
        targets=(1.0, 2.0),
        fresh_batches=True,
        infer=lambda task, batch: task(batch.image)[1],
    )
