"""The inversion task with a user's encoder or loss."""

import pytest
import torch
from torch import nn

from taskzoo.core.trainable import ExtraLoss
from taskzoo.datamodules.inversion import InversionBatch
from taskzoo.errors import UserError
from taskzoo.tasks.inversion import Inversion
from tests.contract.own_models.own_inversion import OwnModel
from tests.inversion_files import generator_state, save


@pytest.fixture
def build(tmp_path):
    file = save(tmp_path / "g.pt", {"g_ema": generator_state()})

    def make(encoder=None, **args):
        torch.manual_seed(0)
        task = Inversion(
            OwnModel(8, 8) if encoder is None else encoder, generator=file, image_size=32, **args
        )
        task.setup("fit")
        return task.eval()

    return make


@pytest.fixture
def batch():
    image = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return InversionBatch(["a", "b"], torch.tensor([7, 8]), image)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"encoder": nn.Module()}, r"no method forward\(image\)"),
        ({"init": "normal"}, r"task.init=normal.*no method initialise\(scheme\)"),
        ({"trunk_start": "imagenet"}, r"task.trunk_start=imagenet.*no method load_trunk\(source, file\)"),
    ],
)
def test_a_model_is_told_what_it_lacks(build, args, message):
    with pytest.raises(UserError, match=message):
        build(**args)


@pytest.mark.parametrize(
    ("encoder", "words"),
    [(OwnModel(6, 8), "2 x 6 x 8"), (nn.Sequential(OwnModel(1, 8), nn.Flatten()), "2 x 8")],
)
def test_wrong_codes_are_told_what_is_wanted(build, batch, encoder, words):
    task = build(encoder)
    for step in (task.loss, task.predict):
        with pytest.raises(UserError, match=rf"a tensor of {words}, but must return W\+ codes of 2 x 8 x 8"):
            step(batch)


def test_an_average_that_cannot_be_used_is_not_passed_over_in_silence(build, caplog):
    build(start_from_average=False)
    assert not caplog.text
    build()
    assert "OwnModel has no method start_from(average)" in caplog.text


def test_a_model_is_started_once_and_not_after_a_checkpoint(build):
    class Starts(OwnModel):
        starts = 0

        def start_from(self, average):
            self.starts += 1

    task = build(Starts(8, 8))
    task.setup("fit")
    resumed = Inversion(Starts(8, 8), generator=task.generator_file, image_size=32)
    resumed.load_state_dict(task.state_dict())
    resumed.setup("fit")
    assert (task.model.starts, resumed.model.starts) == (1, 0)


def test_an_extra_loss_gets_the_reconstruction_and_the_image(build, batch):
    task = build(extra_losses={"signed": ExtraLoss(torch.sub, 0.5)})
    wanted = 0.5 * (task.generator(task.model(batch.image)) - batch.image).mean()
    for terms in (task.loss(batch), task.validation_loss(batch, task.predict(batch))):
        assert list(terms) == ["mse", "signed"] and terms["signed"].requires_grad
        torch.testing.assert_close(terms["signed"], wanted)


def test_refinement_lowers_an_extra_loss_as_it_does_our_own(build, batch):
    ours = build(refine_steps=3)
    theirs = build(refine_steps=3, losses={"mse": 0}, extra_losses={"own": ExtraLoss(nn.MSELoss())})
    assert list(theirs.loss(batch)) == ["own"]
    codes = theirs.predict(batch).codes
    assert not torch.equal(codes, theirs.encode(batch.image))
    torch.testing.assert_close(codes, ours.predict(batch).codes, rtol=0, atol=1e-4)
