import json

import pytest
import torch

import taskzoo
from benchmarks.cases.keypoints import PlainHRNet
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import read_weights
from taskzoo.models.hrnet import HRNet
from taskzoo.tasks.keypoints import Keypoints
from tests.keypoints_data import SMALL


def test_reference_case_through_the_public_route(reference, tmp_path, caplog):
    case = reference("hrnet_unity")
    model = taskzoo.load_model(case.save(tmp_path / "weights-300.pt"))
    assert sum(each.numel() for each in model.parameters()) == 66_887_178
    assert len(model.state_dict()) == 2434
    assert "numbered 1 to 5" in caplog.text
    for folded in (True, False):
        with torch.set_grad_enabled(not folded):
            quarter, half = model.requires_grad_()(case["input"])
        assert (quarter - case["heatmaps_quarter"]).abs().max() < case.tolerance
        assert (half - case["heatmaps_half"]).abs().max() < case.tolerance


@pytest.mark.parametrize("branches", [2, 3, 4])
def test_any_shape_trains_every_weight_and_is_recognised(branches, tmp_path):
    shape = SMALL | {"widths": [8, 12, 16, 20][:branches], "stage_modules": [2, 1, 2][: branches - 1]}
    model = HRNet(3, 9, **shape)
    quarter, half = model(torch.rand(2, 9, 64, 96))
    assert (quarter.shape, half.shape) == ((2, 3, 16, 24), (2, 3, 32, 48))
    (quarter.sum() + half.sum()).backward()
    assert all(each.grad is not None for each in model.parameters())
    blocks = model.blocks()
    assert not any(inner in blocks for block in blocks for inner in list(block.modules())[1:])

    torch.save({f"module.{key}": value for key, value in model.state_dict().items()}, tmp_path / "w.pt")
    imported = Keypoints.recognise(read_weights(tmp_path / "w.pt"), {})
    assert imported.model_args == shape | {"keypoint_count": 3, "in_channels": 9}
    assert imported.task_args["neighbour_offset"] == 5


def test_gradients_equal_those_of_the_plainly_written_network():
    torch.manual_seed(0)
    model = HRNet(2, **SMALL | {"widths": [8, 12, 16, 20], "stage_modules": [1, 2, 2]}, init_std=0.2).double()
    plain, image = PlainHRNet(model), torch.rand(2, 3, 64, 96).double()
    for network in (model, plain):
        sum(maps.square().sum() for maps in network(image)).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 1e-4 * theirs.grad.norm()


def test_bad_sizes_are_named():
    with pytest.raises(UserError, match="multiples of 32"):
        HRNet(1, **SMALL)(torch.zeros(1, 3, 64, 70))
    with pytest.raises(UserError, match="model.stage_modules"):
        HRNet(1, widths=[8, 16])


def recognise(tmp_path, keys=None, **extras):
    state = HRNet(2, **SMALL).state_dict()
    torch.save({"model_state_dict": state, **extras} if extras else state, tmp_path / "w.pt")
    if keys:
        (tmp_path / "keys.json").write_text(json.dumps(keys))
    return Keypoints.recognise(read_weights(tmp_path / "w.pt"), {}).task_args


def test_names_come_from_the_file_then_keys_json_then_numbers(tmp_path):
    assert recognise(tmp_path)["keypoint_names"] == ["1", "2"]
    found = recognise(tmp_path, {"b": {"rgb": "1 0.5 0"}, "a": {"type": "curve"}})
    assert (found["keypoint_names"], found["curve_names"]) == (["b", "a"], ["a"])
    assert found["colours"] == {"b": [1, 0.5, 0]}
    found = recognise(tmp_path, keypoint_names=["x", "curve-y"], MODEL_CODE_NAME="HRNetV2M7")
    assert (found["keypoint_names"], found["curve_names"]) == (["x", "curve-y"], ["curve-y"])


def test_files_that_do_not_fit_are_refused(tmp_path):
    with pytest.raises(UserError, match="HRNetV2M10"):
        recognise(tmp_path, MODEL_CODE_NAME="HRNetV2M10")
    with pytest.raises(UserError, match=r"has 2 keypoints, but .*keys.json has 3"):
        recognise(tmp_path, {"a": {}, "b": {}, "c": {}})
    torch.save({"conv1.weight": torch.zeros(1)}, tmp_path / "other.pt")
    assert Keypoints.recognise(read_weights(tmp_path / "other.pt"), {}) is None


def test_fine_tuning_moves_heads_by_name_and_says_what_it_reset(caplog):
    old = HRNet(3, **SMALL, init_std=0.2).eval()
    new = Keypoints(HRNet(3, 9, **SMALL), keypoint_names=["c", "fresh", "a"], neighbour_offset=5).eval()
    before = new.model.final_layers[0].weight[1].clone()
    new.model.load_state_dict(new.adapt_weights(old.state_dict(), {"keypoint_names": ["a", "b", "c"]}))
    frames = torch.rand(1, 9, 64, 64)
    torch.testing.assert_close(new.model(frames)[0][:, [2, 0]], old(frames[:, 3:6])[0][:, [0, 2]])
    assert torch.equal(new.model.final_layers[0].weight[1], before)
    assert "(final_layers) of: fresh" in caplog.text and "lack: b" in caplog.text
