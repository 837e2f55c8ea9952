"""The diffusion task with a user's model or loss."""

import pytest
import torch
from torch import nn

from taskzoo.core.data.samples import collate
from taskzoo.core.trainable import ExtraLoss
from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.errors import UserError
from taskzoo.models.unet import UNet
from taskzoo.tasks.diffusion import Diffusion
from tests.contract.own_models.own_diffusion import OwnModel


class WithoutLabels(nn.Module):
    def __init__(self, answer):
        super().__init__()
        self.answer = answer

    def forward(self, noisy, time):
        assert time.shape == (len(noisy),)
        return self.answer(noisy)


def build(model, classes=(), **args):
    args = {"image_size": 8, "channels": 1, "sampling_steps": 2} | args
    return Diffusion(model, conditional=bool(classes), classes=classes, **args).eval()


@pytest.fixture(scope="module")
def batch():
    data = DiffusionData(image_size=8, demo=True, val_fraction=0.004)
    data.prepare_training()
    return collate([data.dataset("val")[index] for index in range(3)])


def test_a_model_without_labels_or_attributes_trains_and_samples(batch):
    task = build(WithoutLabels(torch.zeros_like))
    torch.testing.assert_close(task.loss(batch)["denoising"], batch.noise.square().mean())
    assert task.sample(3).shape == (3, 1, 8, 8) and task.signature().size_multiple is None


def test_guidance_gives_a_model_one_time_for_each_image():
    assert build(OwnModel(1, 2), ["a", "b"], guidance=2).sample(3).shape == (3, 1, 8, 8)


@pytest.mark.parametrize(
    ("model", "args", "message"),
    [
        (nn.Identity(), {}, r"cannot be called as forward\(noisy, time\)"),
        (WithoutLabels(None), {"classes": ["a"]}, r"task.conditional=true.*forward\(noisy, time, labels\)"),
        (OwnModel(1), {"channels": None}, "task.channels=null.*no attribute channels"),
    ],
)
def test_a_model_is_told_what_it_lacks(model, args, message):
    with pytest.raises(UserError, match=message):
        build(model, **args)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda noisy: noisy.repeat(1, 2, 1, 1), "a tensor of 3 x 2 x 8 x 8"),
        (lambda noisy: {"sample": noisy}, "an object of type dict"),
    ],
)
def test_a_wrong_output_is_told_what_is_wanted(batch, answer, words):
    task = build(WithoutLabels(answer))
    message = f"WithoutLabels returned {words}, but must return a tensor of 3 x 1 x 8 x 8"
    with pytest.raises(UserError, match=message):
        task.loss(batch)
    with pytest.raises(UserError, match=message):
        task.sample(3)


@pytest.mark.parametrize(("earlier", "warns"), [(["a", "b"], False), (["b", "a"], True), (None, True)])
def test_fine_tuning_warns_of_embeddings_that_may_mean_other_classes(caplog, earlier, warns):
    state = OwnModel(1, 2).state_dict()
    assert build(OwnModel(1, 2), ["a", "b"]).adapt_weights(state, {"classes": earlier}) == state
    assert ("OwnModel has no method adapt_classes" in caplog.text) == warns


def test_the_unet_keeps_weights_whose_classes_it_cannot_tell(caplog):
    task = build(UNet(1, [8], 1, [], groups=2, num_classes=2), ["a", "b"])
    for state in (OwnModel(1).state_dict(), task.model.state_dict()):
        assert task.adapt_weights(state, {}) == state
    assert "name no classes" in caplog.text


@pytest.mark.parametrize("prediction", ["noise", "v"])
def test_an_extra_loss_gets_the_output_and_its_target(batch, prediction):
    task = build(OwnModel(1), prediction=prediction, extra_losses={"own": ExtraLoss(nn.MSELoss(), 0.5)})
    for terms in (task.loss(batch), task.validation_loss(batch, task.predict(batch))):
        assert list(terms) == ["denoising", "own"] and terms["own"].requires_grad
        torch.testing.assert_close(terms["own"], 0.5 * terms["denoising"])


def test_an_extra_loss_may_be_the_only_one(batch):
    task = build(OwnModel(1), losses={"denoising": 0}, extra_losses={"l1": ExtraLoss(nn.L1Loss())})
    assert list(task.loss(batch)) == list(task.validation_loss(batch, task.predict(batch))) == ["l1"]
    with pytest.raises(UserError, match="every weight is 0"):
        build(OwnModel(1), losses={"denoising": 0})
