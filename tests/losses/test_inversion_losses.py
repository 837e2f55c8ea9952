import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision.models import resnet50

from taskzoo.errors import UserError
from taskzoo.losses.identity import IdentityDistance, MoCoDistance
from taskzoo.losses.lpips import LPIPS
from tests.inversion_files import alexnet_state, moco_checkpoint, save, with_statistics


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lpips_and_its_gradient_equal_the_package(tmp_path):
    torch.manual_seed(0)
    theirs = pytest.importorskip("lpips").LPIPS(pnet_rand=True, verbose=False)  # its own learned heads
    state = {f"features.{key.partition('.')[2]}": value for key, value in theirs.net.state_dict().items()}
    ours = LPIPS.pretrained(save(tmp_path / "alexnet.pth", state))
    for shape in [(2, 3, 256, 256), (1, 3, 31, 47)]:
        image, target = (torch.rand(shape) * 2 - 1).requires_grad_(), torch.rand(shape) * 2 - 1
        distances = [ours(image, target), theirs(image, target).flatten()]
        torch.testing.assert_close(*distances, rtol=1e-5, atol=0)
        found, wanted = (torch.autograd.grad(each.sum(), image)[0] for each in distances)
        # Rounding can flip a ReLU, which moves the gradient in its receptive field, and nowhere else.
        assert (found - wanted).abs().median() < 1e-4 * wanted.abs().median()
        assert (found - wanted).norm() < 0.05 * wanted.norm()


def test_lpips_has_a_gradient_where_nothing_is_active(tmp_path):
    state = alexnet_state()
    state["features.10.bias"].fill_(-100)
    image = torch.rand(1, 3, 32, 32, requires_grad=True)
    LPIPS.pretrained(save(tmp_path / "alexnet.pth", state))(image, torch.zeros_like(image)).sum().backward()
    assert image.grad.isfinite().all() and image.grad.any()


def test_heads_of_another_backbone_are_refused(tmp_path):
    heads = {f"lin{i}.model.1.weight": torch.ones(1, n, 1, 1) for i, n in enumerate((64, 128, 256, 512, 512))}
    with pytest.raises(UserError, match=r"vgg\.pth"):
        LPIPS.pretrained(save(tmp_path / "alexnet.pth", alexnet_state()), save(tmp_path / "vgg.pth", heads))


@torch.no_grad()
def test_moco_features_equal_torchvisions(tmp_path):
    torch.manual_seed(0)
    resnet = with_statistics(resnet50())
    ours = MoCoDistance.pretrained(save(tmp_path / "moco.pth.tar", moco_checkpoint(resnet)))
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in ours.modules())
    resnet.fc = nn.Identity()
    images = torch.stack([torch.rand(3, 192, 256) * 2 - 1, torch.linspace(-1, 1, 256).expand(3, 192, 256)])
    wanted = functional.normalize(resnet(functional.interpolate(images, 224)))
    torch.testing.assert_close(ours.extract(images)[0], wanted, rtol=0, atol=1e-6)
    torch.testing.assert_close(ours(images[:1], images[1:]), 1 - wanted[:1] @ wanted[1], rtol=0, atol=1e-6)


@torch.no_grad()
def test_arcface_reference(reference, tmp_path):
    case = reference("arcface_irse50")
    ours = IdentityDistance.pretrained(case.save(tmp_path / "model_ir_se50.pth"))
    found = {name: ours.extract(case[name] / 127.5 - 1) for name in ("prediction", "target")}
    for name, (embedding,) in found.items():
        torch.testing.assert_close(embedding, case[f"{name}_embedding"], rtol=0, atol=case.tolerance)
    torch.testing.assert_close(
        ours.compare(*found.values()).mean(), case["loss"], rtol=0, atol=case.tolerance
    )
