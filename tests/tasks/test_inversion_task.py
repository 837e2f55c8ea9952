from functools import partial

import numpy as np
import pytest
import torch
from torchvision.models import resnet34

from taskzoo.datamodules.inversion import InversionBatch
from taskzoo.errors import UserError
from taskzoo.io import downloads
from taskzoo.io.tensor_files import read_weights
from taskzoo.models.style_encoder import StyleEncoder
from taskzoo.tasks.inversion import Inversion
from tests.inversion_files import (
    alexnet_state,
    arcface_state,
    batch_of,
    generator_state,
    psp_checkpoint,
    published_state,
    save,
    small_encoder,
    small_task,
    with_statistics,
)


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError("no network")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(downloads, "_download", refuse)


@pytest.fixture
def build(tmp_path):
    return partial(small_task, tmp_path)


def test_terms_are_as_defined_and_only_the_encoder_learns(build):
    task, batch = build(losses={"mse": 2.0, "w_norm": 0.5}), batch_of(3)
    codes, terms = task.model(batch.image), task.loss(batch)
    torch.testing.assert_close(terms["mse"], 2 * (task.generator(codes) - batch.image).square().mean())
    norms = (codes - task.generator.latent_avg).flatten(1).norm(dim=1)
    torch.testing.assert_close(terms["w_norm"], 0.5 * norms.mean())
    sum(terms.values()).backward()
    assert all(each.grad is None for each in task.generator.parameters())
    assert all(key.startswith("model.") for key in task.state_dict())


def test_noise_follows_the_seeds_in_training_and_is_stored_otherwise(build):
    task, batch = build(), batch_of(2)
    other = batch._replace(seed=batch.seed + 50)
    assert task.loss(batch) == task.loss(other)
    task.train()
    assert task.loss(batch) == task.loss(batch) != task.loss(other)


def test_generated_targets_follow_the_seeds(build):
    task = build()
    targets = [
        task.predict(InversionBatch(["a", "b"], torch.tensor(seeds), None)).target
        for seeds in ([1, 2], [2, 3])
    ]
    torch.testing.assert_close(targets[0][1], targets[1][0])
    assert targets[0].shape == (2, 3, 32, 32) and (targets[0][0] - targets[0][1]).abs().mean() > 0.01


@pytest.mark.parametrize("size", [16, 24, 32, 64])
def test_face_pool_and_car_crop(build, size):
    task = build(small_encoder(input_size=64), image_size=size, car_crop=True)
    result = task.predict(batch_of(2, size * 3 // 4, size))
    pooled = torch.nn.AdaptiveAvgPool2d(size)(task.generator(result.codes))
    torch.testing.assert_close(result.image, pooled[:, :, size // 8 : size * 7 // 8])
    assert task.decode(result.codes, full_size=True).shape == (2, 3, 24, 32)


def test_scores_are_of_the_clamped_picture(build, tmp_path):
    task, batch = build(stage="validate", alexnet_file=save(tmp_path / "a.pth", alexnet_state())), batch_of(2)
    white = task.predict(batch)._replace(image=torch.full_like(batch.image, 5), target=batch.image * 0)
    scores = task.sample_scores(batch, white)
    assert set(scores) == {"mse", "psnr", "ssim", "other_lpips"} and set(task.loss(batch)) == {"mse"}
    assert scores["mse"].tolist() == [1, 1] and scores["psnr"].tolist() == pytest.approx(
        [6.0206] * 2, abs=1e-4
    )


def test_scoring_alone_does_without_a_network_that_cannot_be_had(build, caplog):
    task, batch = build(stage="validate", losses={"mse": 1, "lpips": 0.8}), batch_of(1)
    assert set(task.sample_scores(batch, task.predict(batch))) == {"mse", "psnr", "ssim"}
    assert set(task.loss(batch)) == {"mse"} and "Scoring without lpips" in caplog.text
    with pytest.raises(UserError, match="typo.pth does not exist"):
        build(stage="validate", alexnet_file="typo.pth")


def test_refinement_treats_each_image_alone_and_never_loses(build):
    batch = batch_of(3)
    plain, task, wild = build(), build(refine_steps=5), build(refine_steps=2, refine_lr=1e3)
    with torch.inference_mode():
        before, after, kept = (each.sample_scores(batch, each.predict(batch)) for each in (plain, task, wild))
        alone = task.predict(InversionBatch(["1"], batch.seed[1:2], batch.image[1:2]))
        torch.testing.assert_close(alone.codes[0], task.predict(batch).codes[1], rtol=0, atol=1e-4)
    assert (after["mse"] < before["mse"]).all() and torch.equal(kept["mse"], before["mse"])


def test_codes_can_be_decoded_interpolated_and_mixed(build):
    task = build()
    first, second = task.encode(batch_of(2).image).numpy()
    assert torch.equal(task.decode(first), task.generator(torch.from_numpy(first)[None]))
    np.testing.assert_allclose(
        task.interpolate(first, second, 3), [first, (first + second) / 2, second], atol=1e-6
    )
    np.testing.assert_array_equal(task.mix(first, second, range(5, 8)), [np.vstack([first[:5], second[5:]])])


def test_bf16_stays_close_and_keeps_codes_wide(build):
    task, batch = build(), batch_of(2)
    with torch.autocast("cpu", torch.bfloat16):
        narrow, codes = task.loss(batch)["mse"], task.encode(batch.image)
    narrow.backward()
    assert codes.dtype == torch.float32
    assert narrow.item() == pytest.approx(task.loss(batch)["mse"].item(), rel=0.02)


def test_only_a_new_encoder_is_initialised(build):
    new = build(init="normal", ema_decay=0.9)
    assert torch.equal(new.ema.latent_avg[3], new.generator.latent_avg) and new.model.latent_avg.any()
    assert not build(start_from_average=False).model.latent_avg.any()
    trained = small_encoder()
    trained.load_state_dict(small_encoder().state_dict())
    torch.testing.assert_close(build(trained, init="normal").model.state_dict(), small_encoder().state_dict())


def test_a_trained_encoder_does_without_the_arcface_file_that_started_it(build, caplog):
    trained = small_encoder("ir_se")
    trained.load_state_dict(trained.state_dict())
    task = build(trained, trunk_start="arcface", arcface_file="gone.pth")
    batch = batch_of(1)
    assert set(task.sample_scores(batch, task.predict(batch))) == {"mse", "psnr", "ssim"}
    assert "Scoring without task.arcface_file" in caplog.text
    with pytest.raises(UserError, match="gone.pth does not exist"):
        build(trained, stage="validate", arcface_file="gone.pth")


def test_trunks_start_from_arcface_and_imagenet(build, tmp_path):
    arcface, resnet = arcface_state(), with_statistics(resnet34())
    shape = {"input_size": 32, "n_styles": 8, "style_dim": 8}
    files = {"arcface_file": save(tmp_path / "a.pth", arcface), "init": "normal"}
    state = build(StyleEncoder("ir_se", **shape), trunk_start="arcface", **files).model.state_dict()
    assert all(torch.equal(state[key], arcface[key]) for key in arcface if not key.startswith("output"))
    files = {"imagenet_file": save(tmp_path / "r.pth", resnet.state_dict()), "init": "normal"}
    encoder = build(
        StyleEncoder("resnet", depths=(3, 4, 6, 3), **shape), trunk_start="imagenet", **files
    ).model
    image = torch.randn(1, 3, 32, 32)
    wanted = resnet.layer4(resnet.layer3(resnet.layer2(resnet.layer1(resnet.bn1(resnet.conv1(image))))))
    torch.testing.assert_close(encoder.body(encoder.bn1(encoder.conv1(image))), wanted)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"generator": None}, "needs a generator.*task.generator=FILE"),
        ({"generator": "moved.pt"}, "moved.pt does not exist.*task.generator=FILE"),
        ({"generator_hash": "0" * 64}, "not the generator that this encoder was trained for"),
        ({"encoder": small_encoder(n_styles=10)}, "10 styles of 8, as for a 64 px generator.*makes 32 px"),
        ({"image_size": 64}, "task.image_size=64 is more than this encoder takes"),
        ({"image_size": 16, "face_pool": False}, "task.face_pool=false"),
        ({"losses": {"lpisp": 1}}, "Did you mean lpips"),
        ({"losses": {"mse": 0}}, "every weight is 0"),
        ({"losses": {"mse": -1}}, "task.losses.mse=-1"),
        ({"losses": {"lpips": 1}}, "AlexNet.*task.alexnet_file=FILE.*task.losses.lpips=0"),
        ({"losses": {"lpips": 1}, "image_size": 16}, "too small for LPIPS"),
        ({"losses": {"moco": 1}}, "MoCo.*task.moco_file=FILE.*task.losses.moco=0"),
        ({"losses": {"id": 1}}, "model_ir_se50.pth.*task.arcface_file=FILE.*task.losses.id=0"),
        ({"losses": {"id": 1}, "arcface_file": "gone.pth"}, "gone.pth does not exist.*task.losses.id=0"),
        ({"losses": {"id": 1}, "car_crop": True}, "ArcFace needs square"),
        ({"trunk_start": "arcface"}, "model=style_encoder_irse50"),
        ({"trunk_start": "arcface", "encoder": small_encoder("ir_se")}, "task.arcface_file=FILE"),
        ({"trunk_start": "imagenet", "encoder": small_encoder("resnet")}, "task.imagenet_file=FILE"),
    ],
)
def test_mistakes_are_named(build, args, message):
    with pytest.raises(UserError, match=message):
        build(**args)


def imported(tmp_path, contents):
    return Inversion.recognise(read_weights(save(tmp_path / "file.pt", contents)), {})


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod."])
@pytest.mark.parametrize("trunk", ["ir", "ir_se", "resnet"])
def test_the_originals_checkpoints_are_read_off_their_tensors(tmp_path, trunk, prefix):
    source, image = small_encoder(trunk, input_size=64), batch_of(1).image
    state = {prefix + key: value for key, value in published_state(source).items()}
    found = imported(tmp_path, {"model": state, "epoch": 3, "optim": {}})
    encoder = StyleEncoder(**found.model_args).eval()
    encoder.load_state_dict(found.state)
    assert torch.equal(encoder(image), source(image)) and not found.task_args["start_from_average"]


@pytest.mark.parametrize(
    ("average", "options", "outcome"),
    [
        (torch.ones(8, 8), {}, 1),
        (torch.ones(8), {}, 1),
        (torch.ones(1, 8), {"learn_in_w": True}, 1),
        (torch.ones(8, 8), {"start_from_latent_avg": False}, 0),
        (None, {}, "holds no latent_avg"),
        (torch.ones(18, 8), {}, r"latent_avg is \(18, 8\)"),
        (torch.ones(8), {"encoder_type": "SingleStyleCodeEncoder"}, "encoder_type is SingleStyleCode"),
    ],
)
def test_psp_options(tmp_path, average, options, outcome):
    contents = psp_checkpoint(published_state(small_encoder()), generator_state(), average, **options)
    if isinstance(outcome, str):
        with pytest.raises(UserError, match=outcome):
            imported(tmp_path, contents)
    else:
        assert imported(tmp_path, contents).state["latent_avg"].tolist() == [[outcome] * 8] * 8


def test_other_files_are_left_alone_and_sketch_encoders_refused(tmp_path):
    assert imported(tmp_path, {"state_dict": {"encoder.conv1.weight": torch.zeros(4, 3, 3, 3)}}) is None
    sketch = published_state(small_encoder()) | {"input_layer.0.weight": torch.zeros(8, 1, 3, 3)}
    with pytest.raises(UserError, match="input_nc"):
        imported(tmp_path, {"model": sketch})
