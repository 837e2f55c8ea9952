import pytest
import torch

from taskzoo.errors import UserError
from taskzoo.models.arcface import ArcFace
from taskzoo.models.style_encoder.network import StyleEncoder
from tests.inversion_files import small_encoder


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda: StyleEncoder("ir"), 266_913_984),
        (lambda: StyleEncoder("ir_se"), 267_136_704),
        (lambda: StyleEncoder("resnet", depths=(3, 4, 6, 3)), 257_471_360),
        (ArcFace, 43_797_696),
    ],
)
def test_published_parameter_counts(build, count):
    with torch.device("meta"):
        assert sum(each.numel() for each in build().parameters()) == count


@pytest.mark.parametrize("trunk", ["ir", "ir_se", "resnet"])
@pytest.mark.parametrize("n_styles", [2, 6, 10])
def test_every_parameter_is_trained_whatever_the_generators_size(trunk, n_styles):
    encoder = small_encoder(trunk, n_styles).train()
    encoder(torch.randn(2, 3, 32, 32)).square().sum().backward()
    assert [name for name, each in encoder.named_parameters() if each.grad is None] == []


@pytest.mark.parametrize("trunk", ["ir", "resnet"])
@pytest.mark.parametrize(
    ("input_size", "shape"), [(32, (1, 1)), (32, (24, 32)), (32, (17, 9)), (50, (50, 50))]
)
def test_any_size_up_to_the_limit_gives_one_code_per_image(trunk, input_size, shape):
    encoder = small_encoder(trunk, input_size=input_size)
    assert encoder(torch.zeros(3, 3, *shape)).shape == (3, 8, 8)
    with pytest.raises(UserError, match=f"at most {input_size} px"):
        encoder(torch.zeros(1, 3, 8, input_size + 1))


@pytest.mark.parametrize(
    ("scheme", "std"),
    [
        ("normal", 0.02),
        ("xavier", 0.02 / 180**0.5),
        ("xavier_uniform", 1 / 180**0.5),
        ("kaiming", (2 / 180) ** 0.5),
        ("orthogonal", 0.02 / 180**0.5),
    ],
)
def test_initialisations_spare_the_equalised_layers(scheme, std):
    encoder = small_encoder()
    head, before = encoder.styles[0], encoder.styles[0].linear.weight.clone()
    encoder.initialise(scheme)
    assert head.convs[0].weight.std().item() == pytest.approx(std, rel=0.05)
    assert not head.convs[0].bias.any() and torch.equal(head.linear.weight, before)
    assert (encoder.input_layer[1].weight - 1).abs().max() < 0.1


@pytest.mark.parametrize(
    ("input_size", "shape"), [(16, (16, 16)), (64, (32, 32)), (64, (24, 64)), (64, (64, 64))]
)
def test_bfloat16_gives_no_gradient_to_taps_that_see_only_padding(input_size, shape):
    """oneDNN leaves them unwritten where a strided convolution gets one pixel, so freed memory is filled with NaN."""
    encoder = StyleEncoder("ir", (8, 8, 8, 64), (1, 1, 1, 1), input_size, n_styles=4, style_dim=8)
    for _ in range(4):
        with torch.autocast("cpu"):
            loss = encoder(torch.rand(32, 3, *shape)).square().mean()
        for power in range(8, 20):
            torch.full((2**power,), torch.nan)
        loss.backward()
    assert all(each.grad.isfinite().all() for each in encoder.parameters())
    assert not any(head.convs[-2].weight.grad[:, :, 0].any() for head in encoder.styles)
