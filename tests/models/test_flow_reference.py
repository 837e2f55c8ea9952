"""PWC-Net, MaskFlowNet and SEA-RAFT against their original code, through the files that it saves."""

import re

import pytest
import safetensors.torch
import torch
from torch.nn import functional

import taskzoo
from taskzoo.datamodules.flow.batch import FlowBatch
from taskzoo.errors import UserError
from taskzoo.io import tensor_files
from taskzoo.losses.flow import DISTANCES, multiscale_loss
from taskzoo.models.maskflownet.layers import stretch

WORDS = ("One", "Two", "Thr", "Fou", "Fiv", "Six")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def frames(case, channels=None):
    images = (torch.atleast_3d(case[name] / 255).permute(2, 0, 1)[None] for name in ("image1", "image2"))
    return [image.expand(-1, channels or -1, -1, -1) for image in images]


def loaded(contents, folder):
    torch.save(contents, folder / "weights.pth")
    return taskzoo.load_task(folder / "weights.pth")


def assert_near(found, wanted, tolerance):
    assert found.shape == wanted.shape
    assert (found - wanted).abs().max() < tolerance


def in_colour(kernel):
    return torch.cat([kernel[:, :1].repeat(1, 3, 1, 1) / 3, kernel[:, 1:]], 1)


@pytest.mark.parametrize("name, parameters", [("pwcnet", 9_374_052 - 66), ("maskflownet", 20_655_140)])
def test_windflows_networks_and_losses(reference, tmp_path, name, parameters):
    case = reference(f"{name}_windflow")
    task = loaded(case.checkpoint(), tmp_path)
    assert (task.channels, task.wind_conversion) == (1, "windflow")
    assert sum(each.numel() for each in task.model.parameters()) == parameters  # 66 are stored but never used
    flows = task.model(*frames(case), all_outputs=True)
    for level, flow in enumerate(flows, 2):
        assert_near(flow, case[f"flow{level}"], case.tolerance)
    enlarged = functional.interpolate(case["flow2"], scale_factor=4, mode="bilinear")
    assert_near(task.model(*frames(case)), enlarged, case.tolerance)
    truth = case["target"].float()
    for loss, distance in DISTANCES.items():
        found = multiscale_loss(flows, truth, torch.ones_like(truth[:, 0], dtype=bool), distance)
        assert_near(found, case[f"loss_{loss.removesuffix('bonnier')}"], case.tolerance)


def as_sniklaus(key):
    if found := re.fullmatch(r"conv(\d)(a|aa|b)\.0\.(\w+)", key):
        order = ["aa", "a", "b"] if found[1] == "6" else ["a", "aa", "b"]
        return f"moduleExtractor.module{WORDS[int(found[1]) - 1]}.{2 * order.index(found[2])}.{found[3]}"
    if found := re.fullmatch(r"dc_conv(\d)(\.0)?\.(\w+)", key):
        return f"moduleRefiner.moduleMain.{2 * int(found[1]) - 2}.{found[3]}"
    layer, level, index, kind = re.fullmatch(r"([a-z_]+)(\d)(?:_(\d)\.0)?\.(\w+)", key).groups()
    inner = {
        "conv": f"{WORDS[int(index or 0)]}.0",
        "predict_flow": "Six.0",
        "deconv": "Upflow",
        "upfeat": "Upfeat",
    }
    return f"module{WORDS[int(level) - 1 - (layer in ('deconv', 'upfeat'))]}.module{inner[layer]}.{kind}"


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["nvlabs", "module", "net"])
def test_published_pwcnet(reference, tmp_path, layout):
    case = reference("pwcnet_windflow")
    state = case.checkpoint()["model"]
    # Only the blue channel counts, which is the first in the authors' frames and the last in ours.
    state["conv1a.0.weight"] = functional.pad(state["conv1a.0.weight"], (0, 0, 0, 0, 0, 2))
    contents = {"state_dict": state}
    if layout != "nvlabs":
        used = (key for key in state if not key.startswith("deconv2"))
        contents = {as_sniklaus(key).replace("module", layout): state[key] for key in used}
    task = loaded(contents, tmp_path)
    assert (task.channels, task.wind_conversion) == (3, "spherical")
    blue = [torch.cat([torch.rand(1, 2, 128, 192), frame], 1) for frame in frames(case)]
    wanted = functional.interpolate(case["published_flow2"], scale_factor=4, mode="bilinear")
    assert_near(task.model(*blue) / 20, wanted, case.tolerance)

    odd = [frame[..., :50, :101] for frame in blue]
    resized = [functional.interpolate(frame, (64, 128), mode="bilinear") for frame in odd]
    finest = task.model(*resized, all_outputs=True)[0]
    zoom = torch.tensor([101 / 128, 50 / 64])[:, None, None]
    assert_near(task.model(*odd), zoom * functional.interpolate(finest, (50, 101), mode="bilinear"), 1e-3)


@pytest.mark.slow
def test_published_maskflownet(reference, tmp_path):
    case = reference("maskflownet_windflow")
    state = case.checkpoint()["model"]
    for stem in ("MaskFlownet_S.conv1a.0.weight", "conv1x.0.weight"):
        state[stem] = in_colour(state[stem])
    model = loaded(state, tmp_path).model

    def finest(first, second):
        return model.second_stage(first, second, model.first_stage(first, second))[0]

    first, second = frames(case, 3)
    assert_near(finest(first, second), case["published_flow2"], case.tolerance)
    # The case leaves out what the authors do around the network: centring, and turning y, x into pixels.
    mean = torch.cat([first, second]).mean()
    wanted = stretch(finest(first - mean, second - mean), 4).flip(1)
    assert_near(model(first, second) / 20, wanted, case.tolerance)


@pytest.mark.slow
def test_maskflownets_first_stage_alone(reference, tmp_path):
    case = reference("maskflownet_windflow")
    state = case.checkpoint()["model"]
    prefix = "MaskFlownet_S."
    model = loaded({key.removeprefix(prefix): state[key] for key in state if prefix in key}, tmp_path).model
    assert sum(each.numel() for each in model.parameters()) == 10_513_968
    assert_near(model(*frames(case), all_outputs=True)[0], case["s_flow2"], case.tolerance)
    assert_near(model.first_stage(*frames(case)).mask.sigmoid(), case["s_mask"], case.tolerance)


def test_sea_raft_with_its_uncertainty_and_loss(reference, tmp_path):
    case = reference("sea_raft_s")
    task = taskzoo.load_task(case.save(tmp_path / "weights.pth"), overrides=["task.gamma=0.85"])
    assert_near(task.model(*frames(case)), case["flow"], case.tolerance)
    output = task.model.iterated_flow(*frames(case), task.iterations)
    assert_near(output.flow, case["flow"], case.tolerance)
    assert_near(output.stages[0][..., ::3, ::3], case["flow_start"], case.tolerance)
    assert_near(output.extras["uncertainty"][..., ::3, ::3], case["uncertainty"], case.tolerance)
    batch = FlowBatch(["a"], None, *frames(case), case["target"].float(), case["valid"].bool(), None, None)
    assert_near(task.loss(batch)["mixture"], case["loss"], case.tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("dropped", [".downsample.1.", ".bn3."])
def test_sea_raft_m_from_the_hub(reference, tmp_path, monkeypatch, dropped):
    case = reference("sea_raft_s")
    state = {key: value for key, value in case.checkpoint().items() if dropped not in key}
    for key in [key for key in state if re.search(r"layer\d\.1\.", key)]:
        for block in range(2, {"1": 3, "2": 4, "3": 6}[key[10]]):
            # A block whose last norm gives zeros changes nothing, so this M computes what S does.
            is_last = key.endswith(("bn2.weight", "bn2.bias"))
            state[f"{key[:12]}{block}{key[13:]}"] = state[key] * (not is_last)
    safetensors.torch.save_file(
        {key: value.clone() for key, value in state.items()}, tmp_path / "model.safetensors"
    )
    monkeypatch.setattr(tensor_files, "fetch_hub", lambda *_: tmp_path)
    model = taskzoo.load_model("hf:owner/sea-raft")
    assert len(model.feature_encoder.layer3) == 6
    assert_near(model(*frames(case)), case["flow"], case.tolerance)


@pytest.mark.slow
def test_a_missing_tensor_is_named(reference, tmp_path):
    contents = reference("pwcnet_windflow").checkpoint()
    del contents["model"]["upfeat4.weight"]
    with pytest.raises(UserError, match="1 missing: feature_doublers.3.weight"):
        loaded(contents, tmp_path)
