"""Representation alignment. tests/contract/variants/diffusion.py takes it through every command."""

import pytest
import pytorch_lightning as pl
import torch
from safetensors.torch import load_file
from torch.nn import functional

from taskzoo.core.data.samples import collate
from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.errors import UserError
from taskzoo.models.adapters.diffusers_dit import DiT
from taskzoo.models.image_features import Dinov2Patches
from taskzoo.tasks.diffusion import Diffusion, alignment
from tests.diffusers_files import autoencoder, randomised
from tests.keypoints_data import save_image
from tests.runs import checkpoint
from tests.transformers_files import dinov2

pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:You have overridden")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return dinov2(tmp_path_factory.mktemp("dinov2"))


@pytest.fixture
def photos(tmp_path):
    for index, name in enumerate("abcde"):
        save_image(tmp_path / f"photos/{name}.png", 8, 8, index)
    return tmp_path / "photos"


def repa_task(teacher, channels=3, **args):
    torch.manual_seed(0)
    model = randomised(DiT(channels, width=8, layers=4, heads=2))
    return Diffusion(model, image_size=8, losses={"repa": 0.5}, repa_encoder=teacher, preview_count=0, **args)


def fit(task, data):
    options = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_checkpointing": False,
        "limit_val_batches": 0,
    }
    trainer = pl.Trainer(accelerator="cpu", max_steps=1, enable_model_summary=False, **options)
    trainer.fit(task.train(), datamodule=data)
    return trainer


def test_the_loss_is_the_papers(teacher, photos):
    """The second of four blocks is aligned with the patches of the clean image, and no later one learns from it."""
    task = repa_task(teacher)
    task.load_for("fit")
    data = DiffusionData(image_size=8, channels=3, root=photos)
    data.prepare_training()
    batch = collate([data.dataset("train")[index] for index in range(3)])
    seen = []
    task.model.blocks()[1].register_forward_hook(lambda _block, _inputs, output: seen.append(output))
    terms = task.loss(batch)
    pixels = functional.interpolate((batch.image + 1) / 2, 16, mode="bicubic", antialias=True).clamp(0, 1)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    wanted = transformers.Dinov2Model.from_pretrained(teacher)((pixels - mean) / deviation).last_hidden_state[
        :, 1:
    ]
    cosines = (
        functional.normalize(wanted, dim=2) * functional.normalize(task.auxiliary(seen[0]), dim=2)
    ).sum(2)
    assert list(terms) == ["denoising", "repa"]
    torch.testing.assert_close(terms["repa"], 0.5 * (1 - cosines.mean()))
    terms["repa"].backward()
    assert [block.attn1.to_q.weight.grad is not None for block in task.model.blocks()] == [
        True,
        True,
        False,
        False,
    ]


def test_cached_features_are_those_of_the_pixels_also_beside_latents(teacher, photos, tmp_path, monkeypatch):
    autoencoder().save_pretrained(vae := tmp_path / "vae")
    batches = []
    for limit in (alignment.CACHED_BYTES, 0):
        monkeypatch.setattr(alignment, "CACHED_BYTES", limit)
        data = DiffusionData(image_size=8, root=photos, autoencoder=vae, flip=True, batch_size=2)
        fit(repa_task(teacher, 2, autoencoder=vae), data)
        batches.append(collate([data.load(data.items["train"][0], seed, train=True) for seed in range(8)]))
    cached, plain = batches
    assert cached.image is None and plain.features is None and torch.equal(cached.latent, plain.latent)
    assert len(plain.image.unique(dim=0)) == 2  # mirrored or not
    torch.testing.assert_close(
        cached.features.float(), Dinov2Patches(teacher, (2, 2))(plain.image), atol=2e-3, rtol=0
    )


def test_an_own_trainer_trains_and_saves_the_projector_and_can_load_without_it(teacher, photos, tmp_path):
    task = repa_task(teacher)
    task.load_for("fit")
    before = task.auxiliary[0].weight.clone()
    fit(task, DiffusionData(image_size=8, channels=3, root=photos, batch_size=2)).save_checkpoint(
        file := tmp_path / "own.ckpt"
    )
    assert not torch.equal(torch.load(file)["state_dict"]["auxiliary.0.weight"], before)
    loaded = Diffusion.load_from_checkpoint(file)
    assert loaded.auxiliary is None and torch.equal(loaded.model.patches.weight, task.model.patches.weight)


def test_alignment_alone_is_refused():
    with pytest.raises(UserError, match="task.losses.repa alone"):
        Diffusion(DiT(1, width=8, layers=1, heads=2), losses={"denoising": 0, "repa": 1})


@pytest.mark.slow
def test_the_projector_is_resumed_but_not_exported(cli, teacher, tmp_path):
    run, export = tmp_path / "run", tmp_path / "model.safetensors"
    keys = (
        "task=diffusion",
        "preset=tiny",
        "model=dit",
        "task.losses.repa=0.5",
        f"task.repa_encoder={teacher}",
    )
    assert "the network shows 2 block" in cli.fails(
        "train", *keys, "task.repa_block=3", f"run_dir={tmp_path / 'no'}"
    )
    cli.run("train", *keys, f"run_dir={run}")
    assert "auxiliary.4.weight" in checkpoint(run)["optimizer_states"][0]["param_groups"][0]["param_names"]
    assert "resuming cannot switch" in cli.fails(
        "train", f"resume={run}", "task.losses.repa=0", "trainer.max_steps=6"
    )
    cli.run("export", f"weights={run}/checkpoints/last.ckpt", f"output={export}")
    names = {key.removeprefix("model.") for key in load_file(export) if not key.startswith("baseline.")}
    assert names == DiT(1, 10, width=8, layers=2, heads=2).state_dict().keys()
    cli.run("export", f"weights={export}", "format=diffusers", f"output={tmp_path / 'pipeline'}")
