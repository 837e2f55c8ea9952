"""What optical flow asks of a user's own model, and gives to a user's own loss."""

import pytest
import torch
from torch import nn

from taskzoo.core.trainable import ExtraLoss
from taskzoo.datamodules.flow.batch import FlowBatch
from taskzoo.errors import UserError
from taskzoo.losses.flow import multiscale_loss
from taskzoo.models.flow_output import FlowOutput
from taskzoo.models.flownet import FlowNetS
from taskzoo.tasks.flow import OpticalFlow

ONES = torch.ones(2, 2, 8, 12)


class Plain(nn.Module):
    """Gives `answer`, whatever the frames."""

    def __init__(self, answer=ONES):
        super().__init__()
        self.answer = answer

    def forward(self, first, second):
        return self.answer


class WithStages(Plain):
    def staged_flow(self, first, second):
        return self(first, second)


class Counting(nn.Module):
    """Its flow is the number of iterations so far."""

    def forward(self, first, second, iterations=1):
        return iterations * ONES

    def iterated_flow(self, first, second, iterations):
        flows = [self(first, second, count + 1) for count in range(iterations)]
        return FlowOutput(flows[-1], flows)


@pytest.fixture
def batch():
    first, second = torch.rand(2, 2, 3, 8, 12)
    valid = torch.ones(2, 8, 12, dtype=torch.bool)
    return FlowBatch(["a", "b"], None, first, second, 0 * ONES, valid, None, None)


def test_a_model_that_lacks_something_is_told_what():
    class HalfIterative(Plain):
        iterated_flow = Counting.iterated_flow

    with pytest.raises(UserError, match=r"Identity .* cannot be called as forward\(first, second\)"):
        OpticalFlow(nn.Identity())
    with pytest.raises(UserError, match=r"HalfIterative .* as forward\(first, second, iterations\)"):
        OpticalFlow(HalfIterative())


@pytest.mark.parametrize("method", ["loss", "predict"])
@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (ONES[..., ::2, ::2], r"gave \(2, 2, 4, 6\) .* need \(2, 2, 8, 12\)"),
        (ONES[:, :1], r"gave \(2, 1, 8, 12\)"),
        ([ONES], "one tensor as its flow, not a list"),
    ],
)
def test_a_wrong_flow_is_named(method, answer, message, batch):
    with pytest.raises(UserError, match=f"Plain .*{message}"):
        getattr(OpticalFlow(Plain(answer)), method)(batch)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ([ONES], "FlowOutput, not a list"),
        (FlowOutput(ONES[:1], [ONES]), r"\(1, 2, 8, 12\) as its flow"),
        (FlowOutput(ONES, []), "no stages"),
        (FlowOutput(ONES, [ONES[..., :1, :1], ONES]), "a stage without pyramid_stride"),
        (FlowOutput(ONES, [ONES] * 4, pyramid_stride=1), "a pyramid of 5"),
        (FlowOutput(ONES, [ONES[..., :2, :3]] * 5, pyramid_stride=2), "covers .* pyramid_stride=2"),
    ],
)
def test_wrong_stages_are_named(answer, message, batch):
    with pytest.raises(UserError, match=f"WithStages .*{message}"):
        OpticalFlow(WithStages(answer)).loss(batch)


def test_the_loss_reads_the_stages_that_a_model_gives(batch):
    assert OpticalFlow(Plain()).loss(batch) == {"sequence": 1}
    staged = WithStages(FlowOutput(ONES, [4 * ONES, ONES]))
    assert OpticalFlow(staged, gamma=0.5).loss(batch) == {"sequence": 0.5 * 4 + 1}


def test_an_iterative_model_is_given_the_tasks_iterations(batch):
    task = OpticalFlow(Counting(), iterations=5, train_iterations=2, gamma=0.5)
    assert task.loss(batch) == {"sequence": 0.5 * 1 + 2}
    assert torch.equal(task.predict(batch), 5 * ONES)


def test_flownets_is_trained_on_its_pyramid(batch):
    model = FlowNetS(width=2).eval()
    frames = (batch.first, batch.second)
    wanted = multiscale_loss(model(*frames, all_outputs=True), batch.flow, batch.valid)
    assert OpticalFlow(model).loss(batch) == {"multiscale": wanted}
    assert torch.equal(model.staged_flow(*frames).flow, model(*frames))


def test_channels_come_from_the_model_only_if_it_names_them():
    assert OpticalFlow(Plain(), channels=1).example_inputs(1)[0].shape[1] == 1
    assert OpticalFlow(FlowNetS(channels=1, width=2)).channels == 1
    with pytest.raises(UserError, match="task.channels=3, but FlowNetS.channels is 1"):
        OpticalFlow(FlowNetS(channels=1, width=2), channels=3)


def test_weights_are_adapted_by_a_model_that_can():
    state = FlowNetS(channels=3, width=2).state_dict()
    assert OpticalFlow(Plain()).adapt_weights(state, {}) is state
    adapted = OpticalFlow(FlowNetS(channels=1, width=2)).adapt_weights(state, {})
    assert adapted["conv1.0.weight"].shape[1] == 2


def test_an_extra_loss_sees_only_the_pixels_that_count(batch):
    batch.valid[:, :2] = False
    batch.flow[:, :, 2] = torch.nan
    batch.flow[:, :, 3] = 1000
    batch.flow[:, :, 4:] = 3
    flow = ONES.clone().requires_grad_()
    extra = {"own": ExtraLoss(lambda ours, truth: ours - truth, weight=0.25)}
    task = OpticalFlow(Plain(flow), extra_losses=extra)
    for terms in (task.loss(batch), task.validation_loss(batch, flow)):
        assert len(terms) == 2
        assert terms["own"] == 0.25 * (1 - 3) / 2
        (gradient,) = torch.autograd.grad(terms["own"], flow)
        assert not gradient[:, :, :4].any() and gradient[:, :, 4:].all()
