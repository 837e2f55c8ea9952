import pytest
import torch
import yaml
from torch.nn import functional
from torchvision.models.optical_flow import raft_large, raft_small

from taskzoo import conf
from taskzoo.core.weights import load_exactly
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import read_weights
from taskzoo.losses.flow import DISTANCES, multiscale_loss, sequence_loss
from taskzoo.models.flownet import FlowNetS
from taskzoo.models.raft import RAFT
from taskzoo.models.raft.encoder import InstanceNorm
from taskzoo.tasks.flow import OpticalFlow


def options(*names):
    args = {}
    for name in names:
        with open(f"{conf.__path__[0]}/{name}.yaml") as file:
            loaded = yaml.safe_load(file)
        args |= loaded.get("model", loaded)
    return {key: value for key, value in args.items() if key != "defaults"}


def tiny_raft(**args):
    return RAFT(**options("demo/flow", "tiny/flow") | args)


def imported(path):
    found = OpticalFlow.recognise(read_weights(path), {})
    base = ["model/raft"] * (found.model == "raft_small")
    args = options(*base, f"model/{found.model}") | found.model_args
    args = {key: value for key, value in args.items() if key not in ("name", "_target_")}
    model = (FlowNetS if found.model == "flownets" else RAFT)(**args)
    load_exactly(model, found.state, path)
    return model.eval(), found.task_args


def frames(case):
    images = (case[name] / 255 for name in ("image1", "image2"))
    return [torch.atleast_3d(image).permute(2, 0, 1)[None] for image in images]


@pytest.mark.parametrize("name, conversion", [("raft_windflow", "windflow"), ("raft_princeton", "spherical")])
@torch.no_grad()
def test_raft_matches_the_original(reference, tmp_path, name, conversion):
    case = reference(name)
    model, task_args = imported(case.save(tmp_path / "checkpoint.pth.tar"))
    flows = model(*frames(case), all_outputs=True)
    assert task_args["wind_conversion"] == conversion
    assert (flows[0] - case["flow_first"]).abs().max() < case.tolerance
    assert (flows[-1] - case["flow"]).abs().max() < case.tolerance
    assert torch.equal(model(*frames(case), iterations=2), flows[1])
    if "loss" in case.arrays:
        truth = case["target"].float()
        loss = sequence_loss(flows, truth, torch.ones_like(truth[:, 0], dtype=bool), max_flow=200)
        assert abs(loss - case["loss"]) < case.tolerance


@torch.no_grad()
def test_flownets_matches_the_original(reference, tmp_path):
    case = reference("flownets_windflow")
    model, task_args = imported(case.save(tmp_path / "checkpoint.pth.tar"))
    assert task_args == {"channels": 1, "wind_conversion": "windflow"}
    assert sum(each.numel() for each in model.parameters()) == 38_668_762
    flows, truth = model(*frames(case), all_outputs=True), case["target"].float()
    for level, flow in enumerate(flows, 2):
        assert (flow - case[f"flow{level}"]).abs().max() < case.tolerance
    enlarged = functional.interpolate(case["flow2"], scale_factor=4, mode="bilinear")
    assert (model(*frames(case)) - enlarged).abs().max() < case.tolerance
    for name, distance in DISTANCES.items():
        loss = multiscale_loss(flows, truth, torch.ones_like(truth[:, 0], dtype=bool), distance)
        assert abs(loss - case[f"loss_{name.removesuffix('bonnier')}"]) < case.tolerance


@pytest.mark.parametrize("build", [raft_large, raft_small])
def test_torchvision_weights_give_its_flow_and_gradients(tmp_path, build):
    torch.manual_seed(0)
    peer = build()
    for name, parameter in peer.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    torch.save(peer.state_dict(), tmp_path / "raft.pth")
    model, _ = imported(tmp_path / "raft.pth")
    first, second = torch.rand(2, 1, 3, 128, 136)
    theirs = peer(2 * first - 1, 2 * second - 1, num_flow_updates=2)[-1]
    ours = model.train()(first, second, iterations=2)
    assert (ours - theirs).abs().max() < 1e-3
    (ours.square().mean() + theirs.square().mean()).backward()
    for name in ("feature_encoder.convnormrelu.0.weight", "context_encoder.convnormrelu.0.weight"):
        expected = peer.get_parameter(name).grad
        assert (model.get_parameter(name).grad - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("key", ["update_block.gru.convr1.bias", "fnet.layer1.0.conv1.weight"])
def test_a_missing_tensor_is_named(reference, tmp_path, key):
    state = reference("raft_princeton").checkpoint()
    del state[f"module.{key}"]
    torch.save(state, tmp_path / "raft.pth")
    with pytest.raises(UserError, match="grus.0|layer1.0"):
        imported(tmp_path / "raft.pth")


@pytest.mark.parametrize("size", [(1, 1), (7, 130), (65, 33)])
@pytest.mark.parametrize(
    "build",
    [lambda: tiny_raft(stride=8, levels=4), lambda: tiny_raft(matching_skip=True), lambda: FlowNetS(width=2)],
)
def test_any_size_trains_every_parameter(build, size):
    model = build()
    flow = model(*torch.rand(2, 1, 3, *size))
    flow.sum().backward()
    assert flow.shape == (1, 2, *size) and flow.isfinite().all()
    assert all(each.grad is not None and each.grad.isfinite().all() for each in model.parameters())


def test_instance_norm_is_accurate_on_nearly_flat_features():
    features = (1 + 0.01 * torch.randn(1, 8, 200, 200)).to(memory_format=torch.channels_last)
    expected = functional.instance_norm(features.double())
    assert (InstanceNorm(8)(features) - expected).abs().max() < 1e-3


def test_instance_norm_in_bf16_normalises_each_sample_by_itself():
    torch.manual_seed(0)
    features = torch.randn(3, 8, 20, 30) * (1 + torch.rand(3, 8, 1, 1)) + torch.randn(3, 8, 1, 1)
    features = features.to(torch.bfloat16, memory_format=torch.channels_last).requires_grad_()
    found, wanted = InstanceNorm(8)(features), functional.instance_norm(features.double()).bfloat16()
    weights = torch.randn_like(found)
    gradients = [torch.autograd.grad(each, features, weights) for each in (found, wanted)]
    torch.testing.assert_close(found, wanted, atol=0.01, rtol=0.01)
    torch.testing.assert_close(*gradients, atol=0.01, rtol=0.01)


def test_mixed_precision_keeps_correlation_and_flow_in_float32():
    model, seen = tiny_raft(matching_skip=True), []
    model.update_block.register_forward_pre_hook(lambda _, args: seen.append([x.dtype for x in args[:3]]))
    with torch.autocast("cpu", torch.bfloat16):
        flow = model(*torch.rand(2, 1, 3, 16, 16), iterations=2)
    flow.sum().backward()
    assert seen == [[torch.bfloat16, torch.float32, torch.float32]] * 2
    assert flow.dtype == torch.float32


def test_inference_upsamples_once_and_convolves_the_context_once():
    model, calls = tiny_raft().eval(), []
    for name in ("upsampler", "context_shares.0"):
        model.get_submodule(name).register_forward_hook(lambda *_, name=name: calls.append(name))
    model(*torch.rand(2, 1, 3, 16, 16), iterations=5)
    assert calls == ["context_shares.0", "upsampler"]


def test_frozen_batch_norm_keeps_its_statistics_but_learns_its_gain():
    model = tiny_raft(freeze_batch_norm=True).train()
    norm = model.get_submodule("context_encoder.convnormrelu.1")
    model(*torch.rand(2, 2, 3, 16, 16)).sum().backward()
    assert not norm.running_mean.any() and norm.weight.grad.any()


@pytest.mark.parametrize("build", [tiny_raft, lambda channels: FlowNetS(channels, width=2)])
@pytest.mark.parametrize("before, after", [(1, 3), (3, 1)])
def test_weights_adapted_to_other_channels_answer_grey_images_alike(build, before, after):
    old, new = build(channels=before).eval(), build(channels=after).eval()
    new.load_state_dict(new.adapt_weights(old.state_dict()))
    grey = torch.rand(2, 1, 1, 24, 24)
    flows = [model(*grey.expand(-1, -1, model.channels, -1, -1)) for model in (old, new)]
    torch.testing.assert_close(*flows, atol=1e-3, rtol=0)
