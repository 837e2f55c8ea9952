"""spandrel's networks: training them, reading their files, and writing files that spandrel reads."""

import pickle

import pytest
import safetensors.torch
import spandrel
import torch
from spandrel.architectures import ESRGAN, HAT, Compact, LaMa, SCUNet, SwinIR

import taskzoo
from taskzoo.core.arguments import part_of
from taskzoo.core.checkpoint import Description, Export, Part
from taskzoo.core.weights import check_described
from taskzoo.errors import UserError
from taskzoo.models import swinir
from taskzoo.models.adapters.spandrel import SpandrelNetwork
from taskzoo.models.adapters.spandrel.architectures import build
from tests.configs import settings_of
from tests.runs import TINY, column, distance, signal_in_step
from tests.sr_networks import NETWORKS, TRANSFORMER, keys_for


@torch.no_grad()
def assert_as_in_spandrel(model, file):
    image = torch.rand(1, 3, 19, 26)
    theirs = spandrel.ModelLoader().load_from_file(file)
    torch.testing.assert_close(model(image).clamp(0, 1), theirs(image), rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_trains_on_two_ranks_resumes_and_goes_through_spandrel(name, cli, tmp_path):
    settings = [
        *TINY,
        "model=spandrel",
        *keys_for(name),
        "data.batch_size=2",
        "data.global_batch_size=4",
        "trainer.max_steps=3",
    ]
    settings += ["trainer.limit_val_batches=1", "task.ema_decay=0.5"]
    cli.run("train", *settings, f"run_dir={tmp_path / 'whole'}", ranks=2)
    stopped = cli.start(
        "train", *settings, f"run_dir={tmp_path / 'parts'}", ranks=2, patch=signal_in_step(1)
    ).wait()
    assert stopped.codes == [143, 143], stopped.output
    cli.run("train", f"resume={tmp_path / 'parts'}", ranks=2)
    assert distance(tmp_path / "parts", tmp_path / "whole") == 0
    weights = tmp_path / "whole" / "checkpoints" / "last.ckpt"
    for file in (tmp_path / "model.pth", tmp_path / "model.safetensors"):
        cli.run("export", f"weights={weights}", f"output={file}")
        assert_as_in_spandrel(taskzoo.load_model(weights), file)
        assert_as_in_spandrel(taskzoo.load_model(file), file)


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_the_default_is_the_published_size(name):
    with torch.device("meta"):
        network = SpandrelNetwork(name, scale=4)
    assert sum(each.numel() for each in network.parameters()) == NETWORKS[name][1]


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_an_export_of_span_holds_its_folded_kernels(suffix, cli, tmp_path):
    model = SpandrelNetwork("SPAN", arguments=NETWORKS["SPAN"][0])
    model.prepare_for("fit")
    frozen = [name for name, each in model.named_parameters() if not each.requires_grad]
    assert len(frozen) == 40 and all(".eval_conv." in name for name in frozen)
    torch.save(model.network.state_dict(), tmp_path / "stale.pth")
    cli.run("export", f"weights={tmp_path / 'stale.pth'}", f"output={(file := tmp_path / f'span{suffix}')}")
    saved = spandrel.ModelLoader().load_state_dict_from_file(file)
    image = torch.rand(1, 3, 5, 5)
    folded = torch.conv2d(image, saved["conv_1.eval_conv.weight"], saved["conv_1.eval_conv.bias"], padding=1)
    torch.testing.assert_close(folded, model.network.conv_1(image))
    assert_as_in_spandrel(taskzoo.load_model(file), file)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SPAN", "RealPLKSR", "ESRGAN", "SAFMN", "HAT"])
def test_onnx_is_right_or_refused(name, cli, tmp_path):
    torch.save(build(name, 2, 3, NETWORKS[name][0]).state_dict(), tmp_path / "model.pth")
    command = ["export", f"weights={tmp_path / 'model.pth'}", f"output={tmp_path / 'model.onnx'}"]
    if name == "HAT":
        assert "Export to .pth" in cli.fails(*command)
    else:
        assert "agrees with PyTorch" in cli.run(*command).output


FORMS = {
    "bare": lambda state: state,
    "with its average": lambda state: {"params": {key: 0 * state[key] for key in state}, "params_ema": state},
    "from DDP": lambda state: {"state_dict": {f"module.{key}": state[key] for key in state}, "epoch": 3},
    "from Lightning": lambda state: {"state_dict": {f"model.{key}": state[key] for key in state}},
}


@pytest.mark.parametrize("form", FORMS)
def test_files_load_as_people_save_them(form, tmp_path):
    """This is Real-ESRGAN's x2 network, which unshuffles its input. Its own keys begin with `model.`."""
    state = ESRGAN.ESRGAN(in_nc=12, num_filters=8, num_blocks=1, shuffle_factor=2).state_dict()
    torch.save(state, tmp_path / "clean.pth")
    torch.save(FORMS[form](state), tmp_path / "file.pth")
    task = taskzoo.load_task(tmp_path / "file.pth")
    assert task.scale == 2
    assert_as_in_spandrel(task, tmp_path / "clean.pth")


def test_a_relative_of_swinir_goes_to_spandrel_and_takes_another_scale(tmp_path):
    torch.save(HAT.HAT(**TRANSFORMER, window_size=4, upscale=2).state_dict(), file := tmp_path / "hat.pth")
    assert_as_in_spandrel(taskzoo.load_model(file), file)
    assert settings_of(f"weights={file}", "task.scale=3").model.call()(torch.rand(1, 3, 2, 5)).shape[2:] == (
        6,
        15,
    )


@pytest.mark.parametrize(
    ("channels", "window", "img_range"), [(3, 8, 1.0), (1, 7, 255.0)], ids=["noise", "jpeg"]
)
@torch.no_grad()
def test_swinirs_restorers_keep_our_network(channels, window, img_range, tmp_path):
    arguments = {"in_chans": channels, "window_size": window, "img_range": img_range, "img_size": 2 * window}
    theirs = SwinIR.SwinIR(**TRANSFORMER, **arguments).eval()
    for name, each in theirs.named_parameters():
        each *= 10 if "attn" in name else 1  # so that the windows matter
    torch.save({"params": theirs.state_dict()}, tmp_path / "theirs.pth")
    ours = taskzoo.load_model(tmp_path / "theirs.pth")
    assert isinstance(ours, swinir.SwinIR)
    image = torch.rand(2, channels, 19, 26)
    wanted = theirs(image)
    torch.testing.assert_close(ours(image), wanted, rtol=0, atol=1e-5)
    back = spandrel.MAIN_REGISTRY.load(ours.published_layout()).model.eval()
    torch.testing.assert_close(back(image), wanted, rtol=0, atol=1e-5)


def test_a_users_own_model_takes_the_tensors_of_a_file_that_spandrel_knows(tmp_path):
    torch.save(state := Compact.Compact(num_feat=4, num_conv=1).state_dict(), file := tmp_path / "mine.pth")
    (tmp_path / "conf" / "model").mkdir(parents=True)
    text = "_target_: spandrel.architectures.Compact.Compact\nnum_feat: 4\nnum_conv: 1"
    (tmp_path / "conf" / "model" / "mine.yaml").write_text(text)
    model = taskzoo.load_model(file, overrides=["task=sr", "model=mine"], config_dir=tmp_path / "conf")
    torch.testing.assert_close(model.state_dict(), state)


@pytest.mark.parametrize(
    ("name", "scale", "arguments"),
    [
        ("RCAN", 2, {"n_resgroups": 1, "n_resblocks": 1}),  # it scales its input in place
        (
            "DRUNet",
            1,
            {"in_nc": 4, "nb": 2, "nc": [4, 8, 16, 32]},
        ),  # it takes one image, and a map of the noise
        ("SAFMN", 3, {"dim": 8, "n_blocks": 1}),  # its sides must be multiples of 8
    ],
)
def test_any_batch_gives_what_spandrel_makes_of_each_image(name, scale, arguments):
    model = SpandrelNetwork(name, scale, arguments=arguments).eval()
    check_described(SpandrelNetwork, part_of(model).args, model.state_dict(), "its checkpoint")
    theirs = spandrel.MAIN_REGISTRY.load(model.published_layout()["params"])
    images = torch.rand(2, 3, 13, 18)
    wanted = torch.cat([theirs(image.clone()) for image in images.split(1)])
    for _ in range(2):
        torch.testing.assert_close(model(images).clamp(0, 1), wanted, rtol=0, atol=1e-5)
    assert model(torch.rand(1, 3, 1, 2)).shape == (1, 3, scale, 2 * scale)


def test_a_model_names_its_blocks_and_can_be_pickled():
    model = pickle.loads(
        pickle.dumps(SpandrelNetwork("ESRGAN", arguments={"num_filters": 4, "num_blocks": 3}))
    )
    assert [type(each).__name__ for each in model.blocks()] == ["RRDB"] * 3


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("RealPLSKR", {}, "Did you mean RealPLKSR"),
        ("Compact", {"num_feats": 8}, "Did you mean num_feat"),
        ("Compact", {"num_feat": 10**9}, "model.arguments.num_feat=1000000000 must be from"),
        ("Compact", {"num_feat": 2.5}, "cannot build Compact with .*num_feat=2.5"),
        ("Swin2SR", TRANSFORMER | {"upsampler": ""}, r"enlarges 3 channel\(s\) by 1"),
    ],
)
def test_a_mistake_in_the_arguments_is_named(name, arguments, message):
    with pytest.raises(UserError, match=message):
        SpandrelNetwork(name, arguments=arguments)


def test_what_a_network_cannot_do_is_named(caplog):
    dat = SpandrelNetwork("DAT", arguments=NETWORKS["DAT"][0])
    with pytest.raises(UserError, match="data.batch_size=2"):
        dat(torch.rand(1, 3, 16, 16))
    with torch.autocast("cpu", torch.float16), pytest.raises(UserError, match="precision=16"):
        dat(torch.rand(2, 3, 16, 16))
    atd = SpandrelNetwork("ATD", arguments=NETWORKS["ATD"][0] | {"category_size": 16}).eval()
    with pytest.raises(UserError, match="misread this ATD.*category_size=256"):
        atd.published_layout()
    atd.state_for_library()
    assert "misread this ATD" in caplog.text


def test_files_that_cannot_run_are_named(tmp_path):
    state = build("Compact", 2, 3, NETWORKS["Compact"][0]).state_dict()
    torch.save({key: state[key] for key in state if key != "body.2.bias"}, tmp_path / "torn.pth")
    with pytest.raises(UserError, match="torn.pth looks like one of spandrel's.*body.2.bias"):
        taskzoo.load_model(tmp_path / "torn.pth")
    huge = Part("spandrel", {"architecture": "Compact", "arguments": {"num_feat": 16_000}}, None)
    description = Description(Part("sr"), huge)
    export = Export(description, {f"network.{key}": state[key] for key in state}, {}, "network.")
    safetensors.torch.save_file(export.tensors({}), tmp_path / "huge.safetensors", export.metadata())
    with pytest.raises(UserError, match="of another shape"):
        taskzoo.load_model(tmp_path / "huge.safetensors")


@pytest.mark.slow
def test_an_inpainting_file_is_refused(tmp_path):
    torch.save(LaMa.LaMa(in_nc=4).state_dict(), tmp_path / "lama.pth")
    with pytest.raises(UserError, match="inpainting"):
        taskzoo.load_model(tmp_path / "lama.pth")


@pytest.mark.slow
def test_trained_dctlsa_scores_as_in_spandrel_and_fine_tunes_from_there(shared, cli, tmp_path):
    weights = f"weights={shared / 'samples/weights/dctlsa-x4.pt'}"
    set5 = shared / "samples" / "set5"
    whole = cli.run("eval", weights, f"data.root={set5}", "task.tile=null").result["metrics"]
    assert (round(whole["psnr"], 3), round(whole["ssim"], 4)) == (32.523, 0.8990)
    tiled = cli.run("eval", weights, f"data.root={set5}", "task.tile=96").result["metrics"]
    assert 0 < abs(tiled["psnr"] - whole["psnr"]) < 0.02
    small = ["data.patch_size=16", "data.batch_size=2", "trainer.max_steps=1", "precision=32"]
    cli.run(
        "train",
        weights,
        f"data.root={set5}",
        f"data.val_root={set5}",
        "data.split=all",
        *small,
        f"run_dir={tmp_path}",
    )
    assert round(column(tmp_path, "val/psnr")[0], 3) == 32.523


def test_a_network_that_spandrel_would_not_tile_runs_whole(tmp_path):
    networks = {None: SCUNet.SCUNet(config=[1] * 7), 256: Compact.Compact(num_feat=4, num_conv=1)}
    for tile, network in networks.items():
        torch.save(network.state_dict(), tmp_path / f"{tile}.pth")
        assert taskzoo.load_task(tmp_path / f"{tile}.pth").tile == tile
    assert taskzoo.load_task(tmp_path / "None.pth", overrides=["task.tile=128"]).tile == 128
