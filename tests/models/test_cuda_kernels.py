"""What CUDA's kernels refuse: some backward passes in deterministic mode, and very many attention heads."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision.models import resnet18

from taskzoo.losses.identity import IdentityDistance, MoCoDistance
from taskzoo.losses.lpips import LPIPS
from taskzoo.losses.vgg import VGGFeatureLoss
from taskzoo.models import attention
from taskzoo.models.deterministic import average_by_products, gather_windows
from taskzoo.models.raft.update import Correlation
from taskzoo.models.swinir.attention import WindowAttention
from taskzoo.tasks.inversion.generator import pool
from tests.inversion_files import small_encoder


def with_gradient(function, inputs):
    inputs = inputs.detach().requires_grad_()
    output = function(inputs)
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    (gradient,) = torch.autograd.grad(output, inputs, direction.to(output))
    return output.detach().cpu(), gradient.cpu()


@pytest.mark.parametrize("seed", range(20))
def test_pooling_by_products_equals_torchs(seed):
    height, width, side = random.Random(seed).choices(range(1, 40), k=3)
    images = torch.randn(2, 3, height, width, generator=torch.Generator().manual_seed(seed))
    ours = with_gradient(lambda each: average_by_products(each, side), images)
    theirs = with_gradient(lambda each: functional.adaptive_avg_pool2d(each, side), images)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-5)


def test_windows_around_a_lost_flow_stay_inside_the_map():
    centres = torch.tensor([[torch.nan, 0], [torch.inf, -torch.inf], [1e30, 1], [-9, 1]])
    windows = gather_windows(torch.ones(4, 3, 3), centres, radius=1)
    assert windows[:2].isnan().all() and not windows[2:].any()


def compare_look_ups():
    torch.use_deterministic_algorithms(True)
    for seed in range(4):
        torch.manual_seed(seed)
        features = torch.randn(2, 2, 4, 5 + seed, 11 - seed)
        flow = 4 * torch.randn(2, 2, *features.shape[3:])  # much of it leads outside

        def look_up(pair, flow=flow, radius=seed):
            return Correlation(*pair, levels=3, radius=radius).look_up(flow.to(pair.device))

        found = with_gradient(look_up, features.cuda())
        torch.testing.assert_close(found, with_gradient(look_up, features), atol=1e-4, rtol=1e-4)


def test_rafts_deterministic_look_up_equals_grid_sample(gpu):
    gpu.call(compare_look_ups)


def differentiate_on_both(name):
    """The contract suite runs every model, but only its task's default losses."""
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    small = nn.Sequential(nn.Conv2d(3, 2, 8, 8), nn.Flatten())
    build = {
        "id": lambda: IdentityDistance(small),
        "moco": lambda: MoCoDistance(resnet18()),
        "lpips": LPIPS,
        "vgg": VGGFeatureLoss,
        "squeeze and excite": lambda: small_encoder("ir_se"),
        "face pool": nn.Identity,
    }
    module = build[name]().eval().requires_grad_(False)
    for parameter in module.parameters() if name == "lpips" else ():
        parameter.normal_(0, 0.05)
    routes = {"face pool": lambda image: pool(image, 12), "squeeze and excite": module}
    route = routes.get(name, lambda image: module(image, image.flip(3)))
    images = torch.rand(1, 3, 32, 32)
    wanted = with_gradient(route, images)
    module.cuda()
    for ours, theirs in zip(with_gradient(route, images.cuda()), wanted, strict=True):
        assert theirs.norm() > 0 and (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["id", "moco", "lpips", "vgg", "squeeze and excite", "face pool"])
def test_optional_parts_have_deterministic_gradients(name, gpu):
    gpu.call(differentiate_on_both, name)


def attend_to_many_windows():
    torch.manual_seed(0)
    layer = WindowAttention(width=6, heads=6, window=2)
    windows = torch.randn(11_025, 4, 6)  # as many as an image of 840 x 840 has, at a window of 8
    mask = torch.randn(11_025, 1, 4, 4)
    wanted = with_gradient(lambda each: layer(each, mask), windows)
    layer.cuda()
    torch.testing.assert_close(with_gradient(lambda each: layer(each, mask.cuda()), windows.cuda()), wanted)


def test_swinir_takes_more_windows_than_a_kernel_takes_heads(gpu):
    gpu.call(attend_to_many_windows)


def attend_in_parts():
    shapes = []
    whole = functional.scaled_dot_product_attention

    def watched(query, *others, **options):
        shapes.append(query.shape[:2])
        return whole(query, *others, **options)

    parts = torch.randn(3, 7, 5, 4, 8)
    bias = torch.randn(5, 4, 4)
    wanted = whole(*parts), whole(*parts, bias, scale=0.2)
    attention.GRID_LIMIT = 3
    functional.scaled_dot_product_attention = watched
    found = [attention.fused_attention(*parts.cuda(), *others).cpu() for others in ((), (bias.cuda(), 0.2))]
    torch.testing.assert_close(found, wanted)
    return max(max(shape) for shape in shapes)


def test_every_attention_call_is_split_along_samples_and_heads(gpu):
    assert gpu.call(attend_in_parts) == 3
