"""PWC-Net, MaskFlowNet and SEA-RAFT as new runs build them, and the warps that they and the losses share."""

import cv2
import numpy as np
import pytest
import torch
from torch.nn import functional
from torchvision.models import resnet18
from torchvision.ops import deform_conv2d

from taskzoo.errors import UserError
from taskzoo.models import warping
from taskzoo.models.maskflownet import MaskFlowNet
from taskzoo.models.maskflownet.layers import WarpingConv, stretch
from taskzoo.models.pwcnet import PWCNet
from taskzoo.models.pwcnet.layers import cost_volume
from taskzoo.models.sea_raft import SEARAFT, pretrained

PYRAMID = {"pyramid_widths": [4] * 6, "estimator_widths": [4, 4], "dilated_widths": [4] * 6, "radius": 1}
WIDTHS = dict.fromkeys(("feature_width", "context_width", "hidden_width", "motion_width", "head_width"), 4)
SEA_RAFT = WIDTHS | {
    "correlation_widths": [4],
    "flow_widths": [4, 4],
    "mask_width": 4,
    "levels": 2,
    "radius": 1,
}
TINY = {
    "pwcnet": lambda **args: PWCNet(**PYRAMID, **args),
    "maskflownet": lambda **args: MaskFlowNet(**PYRAMID, **args),
    "sea_raft": lambda **args: SEARAFT(encoder_widths=[4] * 4, encoder_depths=[1, 1, 3], **SEA_RAFT, **args),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("size", [(1, 1), (65, 33)])
@pytest.mark.parametrize("name", TINY)
def test_any_size_trains_every_parameter(name, size):
    model = TINY[name]()
    flow = model(*torch.rand(2, 1, 3, *size))
    flow.sum().backward()
    assert flow.shape == (1, 2, *size) and flow.isfinite().all()
    assert all(each.grad is not None and each.grad.isfinite().all() for each in model.parameters())


@pytest.mark.parametrize("name", TINY)
def test_flow_stays_float32_under_autocast(name):
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert TINY[name]()(*torch.rand(2, 1, 3, 16, 16)).dtype == torch.float32


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 1)])
@pytest.mark.parametrize("name", TINY)
def test_weights_adapted_to_other_channels_answer_grey_images_alike(name, before, after):
    old, new = (TINY[name](channels=channels).eval() for channels in (before, after))
    new.load_state_dict(new.adapt_weights(old.state_dict()))
    grey = torch.rand(2, 1, 1, 24, 24)
    flows = [model(*grey.expand(-1, -1, model.channels, -1, -1)) for model in (old, new)]
    torch.testing.assert_close(*flows, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["pwcnet", "maskflownet"])
def test_corrected_warps_follow_the_flow_that_the_network_outputs(name):
    arithmetic = TINY[name]().arithmetic
    features = torch.rand(1, 3, 8, 8)
    flow = torch.tensor([8.0, 4.0])[None, :, None, None].expand(-1, -1, 8, 8) / arithmetic.output_unit
    in_cells = arithmetic.in_pixels(flow, 2) if name == "maskflownet" else flow * arithmetic.warp_unit / 4
    wanted = functional.pad(features[..., 1:, 2:], (0, 2, 0, 1))
    torch.testing.assert_close(arithmetic.warp(features, in_cells), wanted)
    assert arithmetic.averages and not getattr(arithmetic, "self_matched", ())


def test_cost_volume_and_its_gradients_equal_shifted_products():
    first, second = (torch.randn(2, 5, 3, 7, requires_grad=True) for _ in range(2))
    padded = functional.pad(second, [2] * 4)
    products = [(first * padded[..., y : y + 3, x : x + 7]).mean(1) for y in range(5) for x in range(5)]
    volumes = (
        cost_volume(first, second, 2, averages=True),
        functional.leaky_relu(torch.stack(products, 1), 0.1),
    )
    weights = torch.randn(2, 25, 3, 7)
    torch.testing.assert_close(
        *((each, torch.autograd.grad(each, (first, second), weights)) for each in volumes)
    )


def test_warping_conv_and_its_gradients_equal_torchvisions_deformable_one():
    layer = WarpingConv(3)
    features = torch.randn(2, 3, 6, 9, requires_grad=True)
    flow = (3 * torch.randn(2, 2, 6, 9)).requires_grad_()
    wanted = deform_conv2d(
        features, flow.flip(1).repeat(1, 9, 1, 1), layer.conv.weight, layer.conv.bias, padding=1
    )
    inputs = (features, flow, layer.conv.weight)
    results = (
        (each, torch.autograd.grad(each.square().sum(), inputs)) for each in (layer(features, flow), wanted)
    )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_stretch_reads_pixel_i_at_i_over_the_factor():
    assert stretch(torch.tensor([[[[0.0, 4.0]]]]), 4)[0, 0, 3].tolist() == pytest.approx(
        [0, 1, 2, 3, 4, 4, 4, 4]
    )


@pytest.mark.parametrize("size", [(1, 5), (7, 9)])
def test_warps_agree_with_opencv_and_with_each_other(size):
    image = torch.rand(1, 3, *size, requires_grad=True)
    flow = ((64 * torch.randn(1, 2, *size)).round() / 32).requires_grad_()  # OpenCV has 32 steps to a pixel
    x, y = (np.mgrid[: size[0], : size[1]][::-1] + flow[0].detach().numpy()).astype(np.float32)
    wanted = cv2.remap(image[0].detach().permute(1, 2, 0).numpy(), x, y, cv2.INTER_LINEAR)
    np.testing.assert_allclose(warping.warp(image, flow)[0].detach().permute(1, 2, 0), wanted, atol=1e-5)

    positions = warping.destinations(flow) + 0.01  # off the pixels, where the gradient jumps
    samples = (warping.sample(image, positions), warping.sample_by_gathering(image, positions))
    results = ((each, torch.autograd.grad(each.sum(), (image, positions))) for each in samples)
    torch.testing.assert_close(*results)

    ones = torch.ones(1, 1, *size, requires_grad=True)
    torch.testing.assert_close(warping.share_inside(flow), warping.warp(ones, flow))
    torch.testing.assert_close(
        warping.arrivals(flow), torch.autograd.grad(warping.warp(ones, flow).sum(), ones)[0]
    )


@pytest.mark.parametrize("channels", [3, 1])
def test_sea_rafts_encoders_start_as_the_resnet(monkeypatch, channels):
    resnet = resnet18().eval()
    for name, buffer in resnet.named_buffers():
        if "running" in name:
            buffer.uniform_(0.5, 1.5)
    monkeypatch.setattr(pretrained, "pretrained_state", lambda *_: resnet.state_dict())
    model = SEARAFT(channels, **SEA_RAFT).eval()
    model.load_pretrained()
    for ours, theirs in (
        ("layer2.0.downsample.1", "layer2.0.downsample.1"),
        ("layer3.1.convnormrelu2.0", "layer3.1.conv2"),
    ):
        for encoder in (model.feature_encoder, model.context_encoder):
            torch.testing.assert_close(
                encoder.get_submodule(ours).state_dict(), resnet.get_submodule(theirs).state_dict()
            )
    grey = torch.rand(1, 1, 16, 16)
    wanted = resnet.conv1(grey.expand(-1, 3, -1, -1))
    stems = [encoder.convnormrelu[0] for encoder in (model.feature_encoder, model.context_encoder)]
    for frames, stem in enumerate(stems, 1):
        torch.testing.assert_close(stem(grey.expand(-1, frames * channels, -1, -1)), frames * wanted)


def test_sea_raft_refuses_to_promise_imagenet_weights_for_another_size():
    with pytest.raises(UserError, match="model.pretrained=true needs"):
        TINY["sea_raft"](pretrained=True)
