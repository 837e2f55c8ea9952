"""e4e and ReStyle: their published files, and their authors' training steps."""

from functools import partial

import pytest
import torch
from torch.nn import functional

import taskzoo
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import read_weights
from taskzoo.models.style_encoder import E4E, ReStyle
from taskzoo.tasks.inversion import Inversion
from taskzoo.tasks.inversion import task as task_module
from taskzoo.tasks.inversion.progression import active_styles
from tests.configs import settings_of
from tests.inversion_files import (
    batch_of,
    generator_state,
    psp_checkpoint,
    published_state,
    save,
    small_encoder,
    small_task,
)

AUTO = {"mse": 1.0, "delta": "auto", "gan": "auto"}
e4e = partial(small_encoder, "ir_se", kind=E4E)
restyle = partial(small_encoder, kind=ReStyle)


@torch.no_grad()
def test_e4e_reference(reference, tmp_path):
    case = reference("e4e_encoder")
    close = partial(torch.testing.assert_close, rtol=0, atol=case.tolerance)
    contents = case.checkpoint()
    image = case["image"] / 127.5 - 1
    task = taskzoo.load_task(file := save(tmp_path / "e4e.pt", contents), overrides=["task.losses.lpips=0"])
    file.unlink()
    close(codes := task.encode(image), case["codes"])
    close(task.generator(codes), case["reconstruction"])
    delta = task.objective.terms(image, image, codes - task.generator.latent_avg)["delta"].mean()
    torch.testing.assert_close(delta / 2e-4, case["delta_loss"].reshape(()))
    task.model.active_deltas.fill_(4)
    close(task.model(image), case["codes_stage4"])


@pytest.mark.slow
@torch.no_grad()
def test_e4e_reference_from_the_average(reference, tmp_path):
    case = reference("e4e_encoder")
    contents = case.checkpoint() | {"latent_avg": case["latent_avg"]}
    contents["opts"]["start_from_latent_avg"] = True
    codes = taskzoo.load_model(file := save(tmp_path / "e4e.pt", contents))(case["image"] / 127.5 - 1)
    file.unlink()
    torch.testing.assert_close(codes, case["codes_from_average"], rtol=0, atol=case.tolerance)


def recognised(folder, encoder, average, extras=None, **options):
    contents = psp_checkpoint(published_state(encoder), generator_state(), average, **options)
    return Inversion.recognise(read_weights(save(folder / "file.pt", contents | (extras or {}))), {})


@pytest.mark.parametrize("rows", [8, 10])
def test_an_e4e_file_with_spare_heads_keeps_those_of_its_generator(tmp_path, rows):
    source = e4e(n_styles=10)
    image = batch_of(1).image
    found = recognised(tmp_path, source, torch.ones(rows, 8), encoder_type="Encoder4Editing")
    encoder = E4E(**found.model_args).eval()
    encoder.load_state_dict(found.state)
    torch.testing.assert_close(encoder(image), source(image)[:, :8] + 1)


@pytest.mark.parametrize(("step", "active"), [(None, 7), (19, 0), (20, 1), (25, 3), (999, 7)])
def test_an_early_e4e_file_leaves_out_its_untrained_deltas(tmp_path, step, active):
    options = {"encoder_type": "Encoder4Editing", "progressive_steps": [0, *range(20, 34, 2)]}
    assert (
        recognised(tmp_path, e4e(), torch.ones(8), {"global_step": step}, **options).state["active_deltas"]
        == active
    )


@torch.no_grad()
@pytest.mark.parametrize(
    ("encoder_type", "trunk", "deltas", "dataset", "rows"),
    [
        ("BackboneEncoder", "ir_se", False, "ffhq_encode", slice(0, 32)),
        ("ResNetProgressiveBackboneEncoder", "resnet", True, "cars_encode", slice(4, 28)),
    ],
)
def test_a_restyle_file_runs_its_passes(tmp_path, encoder_type, trunk, deltas, dataset, rows):
    source = restyle(trunk)
    average = torch.randn(8).repeat(8, 1)
    options = {"encoder_type": encoder_type, "n_iters_per_batch": 3, "input_nc": 6, "dataset_type": dataset}
    contents = psp_checkpoint(published_state(source), generator_state(), average, **options)
    contents["opts"]["start_from_latent_avg"] = False  # which ReStyle's own code never reads
    task = taskzoo.load_task(save(tmp_path / "restyle.pt", contents))
    image = batch_of(2).image[:, :, rows]
    codes = average.expand(2, -1, -1)
    for _ in range(3):
        step = source.offsets(torch.cat([image, task.generator(codes)[:, :, rows]], 1))
        if deltas:
            step[:, 1:] += step[:, :1]
        codes = codes + step
    torch.testing.assert_close(task.encode(image), codes)
    with pytest.raises(UserError, match="must be of task.image_size"):
        task.encode(image[..., :20])


def test_full_size_restyle_has_no_pyramid():
    with torch.device("meta"):
        state = ReStyle().state_dict()
    assert state["input_layer.0.weight"].shape == (64, 6, 3, 3)
    assert "styles.17.convs.6.weight" in state and "styles.17.convs.8.weight" not in state
    assert not any(key.startswith("latlayer") for key in state)


def test_restyle_takes_a_pretrained_stem_for_the_target_only(tmp_path):
    source = small_encoder("resnet")
    encoder = restyle("resnet")
    before = encoder.conv1.weight.clone()
    encoder.load_trunk("imagenet", save(tmp_path / "trunk.pth", source._trunk_as_published().state_dict()))
    assert torch.equal(encoder.conv1.weight, torch.cat([source.conv1.weight, before[:, 3:]], 1))


@pytest.mark.parametrize("recomputed_side", [1, 1000])
def test_restyles_gradient_is_that_of_one_backward_per_pass(tmp_path, monkeypatch, recomputed_side):
    monkeypatch.setattr(task_module, "RECOMPUTED_SIDE", recomputed_side)
    task = small_task(tmp_path, restyle(passes=3)).train()
    batch = batch_of(2)
    found = torch.autograd.grad(task.loss(batch)["mse"], task.model.parameters())
    codes = task.generator.latent_avg.expand(2, 8, -1)
    drawn = task.generator(codes)
    for index in range(3):
        codes = codes.detach() + task.model.offsets(torch.cat([batch.image, drawn.detach()], 1))
        drawn = task.generator(codes, task.generator.draw_noise(batch.seed + 2 * index))
        functional.mse_loss(drawn, batch.image).backward()
    torch.testing.assert_close(
        found, tuple(each.grad for each in task.model.parameters()), rtol=1e-3, atol=1e-5
    )


def test_each_pass_is_scored(tmp_path):
    batch = batch_of(2)
    three, two = (small_task(tmp_path, restyle(passes=count)) for count in (3, 2))
    scores = three.sample_scores(batch, three.predict(batch))
    assert torch.equal(scores["mse_pass_2"], two.sample_scores(batch, two.predict(batch))["mse"])
    assert "mse_pass_1" in scores and "mse_pass_3" not in scores


def deltas_in_use(task, step):
    task.stepper.set_phase(step)
    codes = task.eval().encode(batch_of(1).image)[0]
    return [index for index in range(8) if not torch.equal(codes[index], codes[0])]


def test_deltas_join_one_at_a_time_and_a_trained_encoder_keeps_its_own(tmp_path):
    task = small_task(tmp_path, e4e())
    for step, count in ((0, 0), (19_999, 0), (20_000, 1), (21_999, 1), (22_000, 2), (10**6, 7)):
        assert deltas_in_use(task, step) == list(range(1, count + 1))
    trained = e4e()
    trained.load_state_dict(task.model.state_dict())
    assert len(deltas_in_use(small_task(tmp_path, trained), 0)) == 7


def test_e4es_terms_are_as_its_authors_define_them(tmp_path):
    task = small_task(tmp_path, e4e(), losses=AUTO).train()
    task.model.active_deltas.fill_(3)
    batch = batch_of(3)
    terms = task.loss(batch)
    codes = task.model(batch.image)
    deltas = sum((codes[:, index] - codes[:, 0]).norm(dim=1).mean() for index in (1, 2, 3))
    torch.testing.assert_close(terms["delta"], 2e-4 * deltas)
    torch.testing.assert_close(
        terms["gan"], 0.1 * functional.softplus(-task.adversary.discriminator(codes[:, :4])).mean()
    )
    sum(terms.values()).backward()
    assert all(each.grad.isfinite().all() for each in task.model.parameters())
    assert not task.model.styles[4].linear.weight.grad.any() and task.model.styles[3].linear.weight.grad.any()
    assert set(task.eval().loss(batch)) == {"mse", "delta"}
    psp = small_task(tmp_path, losses=AUTO)
    assert psp.adversary is None and set(psp.train().loss(batch)) == {"mse"}


def test_the_discriminator_is_shown_every_active_style_equally():
    encoder = e4e()
    encoder.active_deltas.fill_(2)
    codes = torch.arange(8.0)[None, :, None].expand(6, -1, 1)
    chosen = active_styles(codes, encoder.active_deltas + 1, 2**63 - 1 - torch.arange(6))
    assert all(place.flatten().long().bincount().tolist() == [2, 2, 2] for place in chosen.unbind(1))


@pytest.mark.parametrize(("name", "network"), [("e4e", E4E), ("restyle", ReStyle)])
def test_the_recipes_are_their_authors(name, network):
    settings = settings_of(f"experiment=inversion_{name}")
    assert settings.model.factory is network and settings.model.get("trunk") == "ir_se"
    assert (settings.optimizer.name, settings.optimizer.get("lr")) == ("ranger", 1e-4)
    assert settings.task.get("losses").items() >= {"mse": 1, "lpips": 0.8, "id": 0.1}.items()
