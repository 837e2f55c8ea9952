from pathlib import Path

import pytest
import torch
import yaml
from torch.nn import functional

import taskzoo.conf
from taskzoo.errors import UserError
from taskzoo.models.unet.network import UNet, Upsample


def configured(name):
    folder = Path(taskzoo.conf.__file__).parent / "model"
    args = yaml.safe_load((folder / "unet.yaml").read_text()) | yaml.safe_load(
        (folder / f"{name}.yaml").read_text()
    )
    return {
        key: value for key, value in args.items() if key not in ("name", "_target_", "defaults", "channels")
    }


def small(**args):
    torch.manual_seed(0)
    model = UNet(**{"channels": 1, "widths": [8, 16], "depth": 1, "groups": 2, "heads": 2} | args)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return model.eval()


@pytest.mark.parametrize(
    ("name", "parameters", "tensors"),
    [
        ("unet", 35_746_307, 313),
        ("unet_imagenet64", 153_274_371, 621),
        ("unet_celebahq256", 113_673_219, 435),
    ],
)
def test_sizes_are_the_originals(name, parameters, tensors):
    with torch.device("meta"):
        model = UNet(**configured(name))
    assert sum(each.numel() for each in model.parameters()) == parameters
    assert len(model.state_dict()) == tensors - 9  # the original also saves nine schedule tables


@pytest.mark.parametrize("size", [(1, 1), (3, 5), (8, 8)])
def test_upsampling_equals_doubling_then_convolving(size):
    layer, features = Upsample(4).double(), torch.randn(2, 4, *size, dtype=torch.float64)
    doubled = functional.interpolate(features, scale_factor=2, mode="nearest")
    torch.testing.assert_close(
        layer(features), functional.conv2d(doubled, layer.weight, layer.bias, padding=1)
    )


@pytest.mark.parametrize("scale_shift", [False, True])
def test_time_and_labels_reach_the_output_and_every_parameter_learns(scale_shift):
    model, noisy = small(num_classes=3, scale_shift=scale_shift), torch.randn(2, 1, 4, 6)
    time, labels = torch.tensor([10.0, 10.0]), torch.tensor([0, 1])
    output = model(noisy, time, labels)
    assert (output - model(noisy, time + 500, labels)).abs().max() > 1e-4
    assert (output - model(noisy, time, labels.flip(0))).abs().max() > 1e-4
    torch.testing.assert_close(model(noisy, time), model(noisy, time[:1], torch.tensor([3, 3])))
    output.sum().backward()
    assert all(each.grad is not None for each in model.parameters())


def test_it_runs_under_autocast():
    model, noisy, time = small(), torch.randn(2, 1, 4, 4), torch.tensor([0.0, 999.0])
    with torch.autocast("cpu", torch.bfloat16):
        narrow = model(noisy, time)
    torch.testing.assert_close(narrow.float(), model(noisy, time), atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"widths": [8, 8], "groups": 8}, "cancels the time input"),
        ({"widths": [8, 9]}, "multiples of model.groups=2"),
        ({"heads": 3}, "model.heads=3 must divide"),
        ({"attention_levels": [2]}, "model.attention_levels=2"),
        ({"widths": []}, "model.widths"),
    ],
)
def test_impossible_shapes_are_refused(args, words):
    with pytest.raises(UserError, match=words):
        small(**args)


def test_wrong_inputs_are_named():
    with pytest.raises(UserError, match="multiples of 2, not 5 x 4"):
        small()(torch.zeros(1, 1, 5, 4), torch.zeros(1))
    with pytest.raises(UserError, match="without classes"):
        small()(torch.zeros(1, 1, 4, 4), torch.zeros(1), torch.tensor([0]))
