"""What super-resolution asks of a user's own model, and gives to a user's own loss."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from taskzoo.core.published import published_layout
from taskzoo.core.trainable import ExtraLoss
from taskzoo.datamodules.sr.batch import SuperResolutionBatch
from taskzoo.errors import UserError
from taskzoo.tasks.sr import SuperResolution


class Answering(nn.Module):
    """Gives `answer(image)`, and notes the size that it was given."""

    def __init__(self, answer):
        super().__init__()
        self.answer = answer

    def forward(self, image):
        self.seen = image.shape[2:]
        return self.answer(image)


def doubled(image):
    return functional.interpolate(image, scale_factor=2)


@pytest.fixture
def batch():
    return SuperResolutionBatch(["a", "b"], None, torch.rand(2, 3, 8, 10), torch.rand(2, 3, 16, 20))


def test_a_model_without_the_right_forward_is_told_so():
    class Guided(nn.Module):
        def forward(self, image, guide):
            return image + guide

    with pytest.raises(UserError, match=r"Module .* no method forward\(image\).*Upscaler"):
        SuperResolution(nn.Module())
    with pytest.raises(UserError, match=r"Guided .* forward\(image, guide\) cannot be called"):
        SuperResolution(Guided())


@pytest.mark.parametrize("method", ["loss", "predict"])
@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda image: doubled(doubled(image)), r"\(2, 3, 32, 40\), but task.scale=2 needs \(2, 3, 16, 20\)"),
        (lambda image: image, r"into \(2, 3, 8, 10\), but task.scale=2"),
        (lambda image: doubled(image)[:, :1], r"into \(2, 1, 16, 20\)"),
        (lambda image: (doubled(image), image), "one tensor of images, not a tuple"),
    ],
)
def test_a_wrong_output_is_named(method, answer, message, batch):
    with pytest.raises(UserError, match=f"Answering .*{message}"):
        getattr(SuperResolution(Answering(answer)), method)(batch)


def test_a_model_without_a_published_layout_is_told_so():
    with pytest.raises(UserError, match=r"Answering has no method published_layout\(\)"):
        published_layout(Answering(doubled))


def test_the_papers_padding_follows_the_models_window_if_it_has_one(batch):
    task = SuperResolution(Answering(doubled), padding="paper")
    assert torch.equal(task.predict(batch), doubled(batch.low))
    assert task.model.seen == (16, 16)
    windowed = Answering(doubled)
    windowed.window = 3
    task = SuperResolution(windowed, padding="paper")
    assert torch.equal(task.predict(batch), doubled(batch.low))
    assert task.model.seen == (9, 12)


@pytest.mark.parametrize(("losses", "names"), [(None, ["l1", "own"]), ({"l1": 0}, ["own"])])
def test_an_extra_loss_joins_the_terms_or_stands_alone(losses, names, batch):
    extra = {"own": ExtraLoss(lambda output, truth: output - 2 * truth, weight=0.5)}
    task = SuperResolution(Answering(doubled), losses=losses, extra_losses=extra)
    for terms in (task.loss(batch), task.validation_loss(batch, task.predict(batch))):
        assert list(terms) == names
        torch.testing.assert_close(terms["own"], 0.5 * (batch.low.mean() - 2 * batch.high.mean()))
