"""Whatever diffusers can load: shards, variants, every schedule, and each autoencoder's scaling."""

import json

import pytest
import torch

import taskzoo
from taskzoo.commands.export_folder import write_folder
from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import read_weights
from taskzoo.models.adapters.diffusers_autoencoder import Autoencoder
from taskzoo.models.adapters.diffusers_dit import DiT
from taskzoo.models.diffusers_folders import read_tensors
from taskzoo.models.unet import UNet
from taskzoo.tasks.diffusion import Diffusion
from tests.diffusers_files import autoencoder, randomised

diffusers = pytest.importorskip("diffusers")

STATISTICS = {"latents_mean": [0.5, -1.0], "latents_std": [2.0, 0.25]}


def small_unet(channels=1):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    return diffusers.UNet2DModel(
        4, channels, channels, **blocks, layers_per_block=1, norm_num_groups=2
    ).eval()


def imported(folder, model=UNet):
    found = Diffusion.recognise(read_weights(folder), {})
    network = model(**found.model_args)
    network.load_state_dict(found.state)
    return Diffusion(network, **found.task_args, sampling_steps=3).eval().requires_grad_(False)


def kept(task):
    return task.process.scales[0] ** 2


@torch.no_grad()
def test_the_shared_cases(shared):
    folder = shared / "cases/diffusers_shards/input"
    theirs = diffusers.UNet2DModel.from_pretrained(folder / "unet")
    noisy, time = torch.randn(1, 3, 8, 8), torch.tensor([300.0])
    torch.testing.assert_close(imported(folder)(noisy, time), theirs(noisy, time).sample, atol=1e-4, rtol=0)
    case = shared / "cases/diffusers_scaled_linear"
    (wanted,) = json.loads((case / "expected.json").read_text()).values()
    assert kept(imported(case / "input"))[[499, 999]].tolist() == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("variant", [None, "fp16", "non_ema"])
@pytest.mark.parametrize("saving", [{}, {"max_shard_size": "9KB"}])
@pytest.mark.parametrize("is_safe", [True, False])
def test_every_form_of_the_weights_is_read(tmp_path, variant, saving, is_safe):
    network = small_unet()
    network.save_pretrained(tmp_path, variant=variant, safe_serialization=is_safe, **saving)
    assert (len(list(tmp_path.iterdir())) > 2) == bool(saving)
    torch.testing.assert_close(read_tensors(tmp_path), dict(network.state_dict()))


def test_plain_weights_go_first_and_no_shard_is_missed_or_sought_elsewhere(tmp_path):
    folder = tmp_path / "unet"
    network = small_unet()
    for variant in ("a", "b"):
        randomised(small_unet()).save_pretrained(folder, variant=variant)
    with pytest.raises(UserError, match="has the variants a, b"):
        read_tensors(folder)
    network.save_pretrained(folder, max_shard_size="9KB")
    torch.testing.assert_close(read_tensors(folder), dict(network.state_dict()))
    shard = next(folder.glob("*-00002-of-*"))
    shard.rename(tmp_path / shard.name)
    (index,) = folder.glob("*.index.json")
    for place in (shard.name, f"../{shard.name}"):
        index.write_text(index.read_text().replace(shard.name, place))
        with pytest.raises(UserError, match=f"lacks the shard.*{shard.name}"):
            read_tensors(folder)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("DDIM", {"beta_schedule": "scaled_linear", "beta_start": 0.0015, "beta_end": 0.0195}),
        ("PNDM", {"beta_schedule": "scaled_linear"}),
        ("DDPM", {"beta_schedule": "sigmoid", "prediction_type": "sample"}),
        ("DDPM", {"trained_betas": [(step + 1) / 400 for step in range(40)], "num_train_timesteps": 40}),
        ("DDIM", {"rescale_betas_zero_snr": True, "prediction_type": "v_prediction"}),
    ],
)
@torch.no_grad()
def test_a_schedule_is_diffusers_own_and_exports_again(tmp_path, kind, config):
    network, scheduler = small_unet(), getattr(diffusers, f"{kind}Scheduler")(**config)
    network.save_pretrained(tmp_path / "in/unet")
    scheduler.save_pretrained(tmp_path / "in/scheduler")
    task = imported(tmp_path / "in")
    torch.testing.assert_close(kept(task), scheduler.alphas_cumprod, atol=1e-6, rtol=0)
    noisy = torch.randn(2, 1, 4, 4)
    stepper = diffusers.DDPMScheduler.from_config(scheduler.config, clip_sample=False)
    wanted = stepper.step(network(noisy, 30).sample, 30, noisy).pred_original_sample
    torch.testing.assert_close(task.pipeline.denoise(noisy, 30), wanted, atol=1e-4, rtol=0)
    write_folder(task, "diffusers", tmp_path / "out")
    torch.testing.assert_close(imported(tmp_path / "out").sample(1), task.sample(1), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "config", "wanted"),
    [
        ("DDPM", {"clip_sample_range": 3.0}, {"clip": False}),
        ("DDIM", {"clip_sample": False, "thresholding": True}, {"clip": True}),
        (
            "DPMSolverMultistep",
            {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 3.0},
            {"process": "flow", "shift": 3},
        ),
        (
            "EulerDiscrete",
            {"timestep_type": "continuous", "prediction_type": "v_prediction"},
            "timestep_type",
        ),
        ("CMStochasticIterative", {}, "CMStochasticIterativeScheduler is none of them"),
        ("DDPM", {"trained_betas": [0.1, 0.2]}, "has 2 betas"),
    ],
)
def test_a_schedulers_other_fields_are_used_or_refused(tmp_path, kind, config, wanted):
    small_unet().save_pretrained(tmp_path / "unet")
    getattr(diffusers, f"{kind}Scheduler")(**config).save_pretrained(tmp_path / "scheduler")
    if isinstance(wanted, str):
        with pytest.raises(UserError, match=wanted):
            imported(tmp_path)
    else:
        assert wanted.items() <= Diffusion.recognise(read_weights(tmp_path), {}).task_args.items()


@pytest.mark.parametrize("betas", [[0.1, 0.2], [0.1, 0.2, 1.0], [0.1, 0.2, 0.0]])
def test_a_list_of_betas_is_checked(betas):
    with pytest.raises(UserError, match="task.schedule must be a name, or a beta"):
        Diffusion(UNet(1, [8], 1, [], groups=2), image_size=4, schedule=betas, timesteps=3)


@torch.no_grad()
def test_a_dit_may_have_other_blocks(tmp_path):
    blocks = {"activation_fn": "geglu", "attention_bias": False, "norm_elementwise_affine": True}
    dit = diffusers.DiTTransformer2DModel(
        2, 8, 1, num_layers=1, sample_size=4, num_embeds_ada_norm=2, **blocks
    )
    randomised(dit).save_pretrained(tmp_path / "transformer")
    diffusers.DDIMScheduler().save_pretrained(tmp_path / "scheduler")
    given = torch.randn(1, 1, 4, 4), torch.tensor([300.0]), torch.tensor([1])
    torch.testing.assert_close(imported(tmp_path, DiT)(*given), dit(*given).sample, atol=1e-4, rtol=0)


@torch.no_grad()
def test_latents_are_standardised_by_the_autoencoders_statistics(tmp_path):
    stock = autoencoder(**STATISTICS)
    stock.save_pretrained(tmp_path)
    ours, image = Autoencoder(tmp_path), torch.rand(2, 1, 8, 8)
    mean, std = torch.tensor(list(STATISTICS.values())).view(2, 2, 1, 1)
    raw = stock.encode(image).latent_dist
    torch.testing.assert_close(ours.encode(image), torch.stack([raw.mean - mean, raw.std], 1) * 0.8 / std)
    torch.testing.assert_close(
        ours.decode(ours.encode(image)[:, 0]), stock.decode(raw.mean).sample, atol=1e-4, rtol=0
    )
    autoencoder(**STATISTICS | {"latents_std": [1.0, 0.0]}).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="latents_std"):
        Autoencoder(tmp_path)


@pytest.mark.parametrize("recorded", ["hash", "plain_hash", "weights_hash"])
def test_weights_keep_the_latents_that_they_were_trained_on_also_through_an_export(tmp_path, recorded):
    autoencoder(**STATISTICS).save_pretrained(tmp_path / "vae")
    known = {
        "autoencoder": tmp_path / "vae",
        "autoencoder_hash": getattr(Autoencoder(tmp_path / "vae"), recorded),
    }
    task = Diffusion(
        randomised(UNet(2, [8], 1, [], groups=2)), image_size=8, sampling_steps=3, **known
    ).eval()
    assert task.space.autoencoder.has_statistics == (recorded == "hash")
    write_folder(task, "diffusers", tmp_path / "out")
    if recorded == "weights_hash":  # an export that copied the statistics, and did not use them
        autoencoder(**STATISTICS).save_pretrained(tmp_path / "out/vae")
    torch.testing.assert_close(imported(tmp_path / "out").sample(1), task.sample(1), atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_pipeline_may_have_a_quantising_autoencoder(tmp_path):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    stock = diffusers.VQModel(**blocks, block_out_channels=[8, 8], norm_num_groups=2, vq_embed_dim=2).eval()
    stock.save_pretrained(tmp_path / "vqvae")
    small_unet(2).save_pretrained(tmp_path / "unet")
    diffusers.DDIMScheduler(beta_schedule="scaled_linear").save_pretrained(tmp_path / "scheduler")
    task = taskzoo.load_task(tmp_path, overrides=["task.sampling_steps=2"])
    latent = torch.randn(1, 2, 4, 4) / 1000
    torch.testing.assert_close(task.space.decode(latent), stock.decode(latent / 0.18215).sample)
    assert task.sample(1).shape == (1, 3, 8, 8)


def test_captions_are_mentioned_in_one_line(tmp_path, caplog):
    (tmp_path / "train").mkdir()
    images = [tmp_path / "train" / name for name in ("a.png", "b.jpg")]
    for file in (*images, tmp_path / "train/README.txt"):
        file.touch()
    DiffusionData().discover(tmp_path)
    assert not caplog.records
    for name in ("train/a.txt", "train/b.jpg.caption", "metadata.jsonl"):
        (tmp_path / name).touch()
    DiffusionData().discover(tmp_path)
    (line,) = caplog.messages
    assert "3 file(s) that hold captions: metadata.jsonl, train/a.txt, train/b.jpg.caption" in line
