"""The keypoints task with a user's model or loss."""

import pytest
import torch
from torch import nn

from taskzoo.core.data.samples import collate
from taskzoo.core.trainable import ExtraLoss
from taskzoo.datamodules.keypoints.batch import KeypointInput
from taskzoo.errors import UserError
from taskzoo.models.hrnet import HRNet
from taskzoo.tasks.keypoints import Keypoints
from tests.contract.own_models.own_keypoints import OwnModel
from tests.keypoints_data import NAMES, SMALL, open_data, score, task_for, unity_folder


class Answers(nn.Module):
    def __init__(self, output):
        super().__init__()
        self.output = output

    def forward(self, image):
        return self.output


@pytest.fixture
def scene(tmp_path):
    """The data, and a batch of one 64 x 96 frame."""
    unity_folder(tmp_path)
    data, (item,) = open_data(tmp_path)
    return data, collate([data.load(item, 0, train=False)])


@pytest.mark.parametrize(("field", "stride"), [("quarter", 4), ("half", 2)])
def test_one_perfect_heatmap_tensor_is_decoded_at_its_stride(scene, field, stride):
    data, batch = scene
    task = task_for(data, Answers(getattr(batch, f"targets_{field}") / 255))
    scores = score(task, batch)
    assert scores["error_px"] < 0.05 * stride and scores["curve_error_px"] < 0.5 * stride
    assert task.loss(batch)["clamp"] < 1e-10
    assert task.preview(batch, task.predict(batch))["keypoints"].isfinite().all()


@pytest.mark.parametrize(("stride", "name"), [(4, "heatmaps_quarter"), (2, "heatmaps_half")])
def test_one_heatmap_tensor_is_tiled_and_named_by_its_stride(stride, name):
    task = Keypoints(nn.AvgPool2d(stride), keypoint_names=["a", "b", "c"], tile=128)
    image = torch.rand(1, 3, 160, 288)
    batch = KeypointInput(
        ["a"], None, image, torch.eye(3)[None, :2], torch.tensor([[288.0, 160]]), torch.ones(1, 2), []
    )
    torch.testing.assert_close(task.predict(batch).heatmaps, (task(image),))
    assert list(task.signature().outputs) == [name]


@pytest.mark.parametrize(
    ("output", "words"),
    [
        (torch.zeros(1, 5, 64, 96), "a tensor of 1 x 5 x 64 x 96"),
        (torch.zeros(1, 4, 16, 24), "a tensor of 1 x 4 x 16 x 24"),
        (
            (torch.zeros(1, 5, 32, 48), torch.zeros(1, 5, 16, 24)),
            r"a tuple \(a tensor of 1 x 5 x 32 x 48, .*\)",
        ),
        ({"heatmaps": torch.zeros(1, 5, 16, 24)}, "an object of type dict"),
        (None, "None"),
    ],
)
def test_a_wrong_output_is_told_what_is_wanted(scene, output, words):
    data, batch = scene
    task = task_for(data, Answers(output))
    for step in (task.loss, task.predict):
        with pytest.raises(UserError, match=f"Answers returned {words}, but must return .* 1 x 5 x 16 x 24"):
            step(batch)


def test_a_model_is_told_what_it_lacks():
    with pytest.raises(UserError, match=r"no method forward\(image\)"):
        Keypoints(nn.Module(), keypoint_names=["a"])
    with pytest.raises(UserError, match="task.keypoint_names=null.*no attribute keypoint_count"):
        Keypoints(OwnModel(2))
    with pytest.raises(UserError, match="2 different names"):
        Keypoints(OwnModel(2), keypoint_names=["a", "a"])


@pytest.mark.parametrize(
    ("earlier", "warning"),
    [
        (["a", "b"], None),
        (
            ["b", "a"],
            "learnt the keypoints b, a, and this run has a, b. OwnModel has no method adapt_keypoints",
        ),
        (["x", "y"], "learnt the keypoints x, y"),
        (None, "name no keypoints"),
    ],
)
def test_fine_tuning_warns_of_a_head_that_may_mean_other_keypoints(caplog, earlier, warning):
    state = OwnModel(2).state_dict()
    assert (
        Keypoints(OwnModel(2), keypoint_names=["a", "b"]).adapt_weights(state, {"keypoint_names": earlier})
        == state
    )
    assert warning in caplog.text if warning else not caplog.text


def test_hrnet_leaves_another_networks_weights_to_be_refused():
    state = OwnModel(2).state_dict()
    assert Keypoints(HRNet(2, **SMALL)).adapt_weights(state, {"keypoint_names": ["a", "b"]}) == state


def test_an_extra_loss_gets_the_finest_maps_without_unlabelled_keypoints(scene):
    data, batch = scene
    half = torch.rand(1, len(NAMES), 32, 48, requires_grad=True)
    extra = {"l1": ExtraLoss(nn.L1Loss(), 0.5)}
    task = task_for(data, Answers((torch.rand(1, len(NAMES), 16, 24), half)), extra_losses=extra)
    assert batch.known[0].tolist() == [True, True, True, True, False]
    wanted = 0.5 * (half - batch.targets_half / 255)[:, :4].abs().sum() / half.numel()
    for terms in (task.loss(batch), task.validation_loss(batch, task.predict(batch))):
        assert list(terms) == ["clamp", "l1"]
        torch.testing.assert_close(terms["l1"], wanted)
    task.loss(batch)["l1"].backward()
    assert half.grad.flatten(2).any(2).tolist() == batch.known.tolist()


def test_an_extra_loss_may_be_the_only_one(scene):
    data, batch = scene
    task = task_for(data, losses={"clamp": None}, extra_losses={"l1": ExtraLoss(nn.L1Loss())})
    assert list(task.loss(batch)) == ["l1"]


def test_only_optional_metrics_go_unfed(scene):
    data, batch = scene
    task = task_for(data, OwnModel(len(NAMES)), losses={"clamp": 1, "sum": None}).requires_grad_(False)
    metrics = task.build_metrics()
    task.update_metrics(metrics, batch, task.predict(batch))
    assert tuple(name for name in metrics if not metrics[name].update_called) == task.optional_metrics
