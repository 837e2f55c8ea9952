"""Training behind an autoencoder. tests/contract/variants/diffusion.py takes one through every command."""

import shutil

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from PIL import Image

import taskzoo
from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.errors import UserError
from taskzoo.models.adapters.diffusers_autoencoder import Autoencoder
from taskzoo.models.unet import UNet
from taskzoo.tasks.diffusion import Diffusion
from tests.diffusers_files import autoencoder, fit_autoencoder
from tests.runs import checkpoint

diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.filterwarnings("ignore:You have overridden")

#: Writes a line for each image that is encoded.
COUNTING = """
import hashlib
from taskzoo.models.adapters.diffusers_autoencoder import Autoencoder
encode = Autoencoder.encode
def counted(self, images):
    with open({file!r}, "a") as file:
        file.write("".join(hashlib.sha1(each.numpy().tobytes()).hexdigest() + "\\n" for each in images))
    return encode(self, images)
Autoencoder.encode = counted
"""


@pytest.fixture(scope="module")
def vae(tmp_path_factory):
    return fit_autoencoder(tmp_path_factory.mktemp("vae"), steps=10)


@pytest.fixture
def photos(tmp_path):
    random = np.random.default_rng(0)
    (tmp_path / "photos").mkdir()
    for name in "abcdef":
        Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(
            tmp_path / f"photos/{name}.png"
        )
    return tmp_path / "photos"


def set_up(vae, photos, **args):
    task = Diffusion(UNet(2, [8], 1, [], groups=2), image_size=8, autoencoder=vae, preview_count=0)
    data = DiffusionData(image_size=8, root=photos, autoencoder=vae, **args)
    trainer = pl.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    trainer.validate(task, datamodule=data, verbose=False)
    return task, data


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_each_image_and_its_mirror_image_are_encoded_once(cli, vae, photos, tmp_path, ranks):
    run, log = tmp_path / "run", tmp_path / "encoded.txt"
    options = {"patch": COUNTING.format(file=str(log)), "ranks": ranks}
    keys = (f"data.root={photos}", f"task.autoencoder={vae}", "task.conditional=false", "task.process=edm")
    done = cli.run("train", "task=diffusion", "preset=tiny", *keys, f"run_dir={run}", **options)
    assert done.result["baseline"]["loss"] > 0
    cli.run("train", f"resume={run}", "trainer.max_steps=6", **options)
    lines = log.read_text().split()
    assert len(lines) == len(set(lines)) == 12
    saved = checkpoint(run)
    assert saved["taskzoo"]["task"]["args"]["autoencoder_hash"] == Autoencoder(vae).hash
    assert not any("encoder" in key for key in saved["state_dict"])

    autoencoder().save_pretrained(tmp_path / "other")
    with pytest.raises(UserError, match="not the autoencoder that these weights were trained with"):
        taskzoo.load_task(run / "checkpoints/last.ckpt", overrides=[f"task.autoencoder={tmp_path / 'other'}"])


@pytest.mark.slow
def test_an_export_can_carry_its_autoencoder(cli, vae, tmp_path):
    shutil.copytree(vae, tmp_path / "pipeline/vae")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    diffusers.UNet2DModel(4, 2, 2, **blocks, norm_num_groups=2).save_pretrained(tmp_path / "pipeline/unet")
    diffusers.DDIMScheduler().save_pretrained(tmp_path / "pipeline/scheduler")
    expected = taskzoo.load_task(tmp_path / "pipeline").sample(1)
    cli.run(
        "export", f"weights={tmp_path / 'pipeline'}", f"output={tmp_path / 'all.safetensors'}", "embed=true"
    )
    shutil.rmtree(tmp_path / "pipeline")
    torch.testing.assert_close(taskzoo.load_task(tmp_path / "all.safetensors").sample(1), expected)


def test_samples_are_fresh_draws_of_the_image_or_of_its_mirror_image(vae, photos):
    task, data = set_up(vae, photos)
    item = data.items["train"][0]
    image = data.load(item, 0, train=False).image[None]
    posteriors = [task.space.autoencoder.encode(view)[0] for view in (image, image.flip(3))]
    draws = torch.stack([data.load(item, seed, train=True).latent for seed in range(200)])
    errors = torch.stack([(draws - mean) / deviation for mean, deviation in posteriors]).flatten(2)
    best = errors.square().mean(2).argmin(0)
    assert 70 < best.sum() < 130
    assert errors[best, torch.arange(200)].std() == pytest.approx(1, abs=0.06)


def test_a_cache_without_room_and_a_changed_file_are_reported(vae, photos, tmp_path, monkeypatch):
    _, data = set_up(vae, photos)
    item = data.items["train"][0]
    Image.new("RGB", (8, 8)).save(item.files[0])
    with pytest.raises(UserError, match="has changed.*Resume the run"):
        data.load(item, 0, train=True)
    monkeypatch.setenv("TASKZOO_CACHE_DIR", str(tmp_path / "small"))
    monkeypatch.setenv("TASKZOO_CACHE_GB", "0")
    with pytest.raises(UserError, match="no room for the latents.*TASKZOO_CACHE_GB"):
        set_up(vae, photos)


@pytest.mark.parametrize("kind", ["kl", "tiny"])
@torch.no_grad()
def test_latents_are_scaled_as_diffusers_pipelines_do(tmp_path, kind):
    if kind == "kl":
        stock = autoencoder(3, shift_factor=0.3)
    else:
        levels = {f"{part}_block_out_channels": [8, 8] for part in ("encoder", "decoder")}
        stock = diffusers.AutoencoderTiny(
            **levels, num_encoder_blocks=[1, 1], num_decoder_blocks=[1, 1]
        ).eval()
    stock.save_pretrained(tmp_path / "a")
    stock.save_pretrained(tmp_path / "b/vae", safe_serialization=False)
    ours, image = Autoencoder(tmp_path / "a"), torch.rand(2, 3, 8, 8)
    assert (ours.stride, ours.hash) == (2, Autoencoder(tmp_path / "b").hash)
    latent = stock.encode(image).latent_dist.mode() if kind == "kl" else stock.encode(image).latents
    scaled = (latent - 0.3) * 0.8 if kind == "kl" else latent
    torch.testing.assert_close(ours.encode(image)[:, 0], scaled)
    torch.testing.assert_close(ours.decode(scaled), stock.decode(latent).sample, atol=1e-5, rtol=0)


def test_a_wrong_autoencoder_or_size_is_refused(vae, tmp_path):
    for source, words in (
        (tmp_path, "no config.json"),
        (tmp_path / "x", "does not exist"),
        (vae / "config.json", "is a file"),
    ):
        with pytest.raises(UserError, match=f"task.autoencoder.*{words}"):
            Autoencoder(source)
    with pytest.raises(UserError, match="and its autoencoder: sides must be multiples of 4"):
        Diffusion(UNet(2, [8, 8], 1, [], groups=2), image_size=6, autoencoder=vae).sample(1)
