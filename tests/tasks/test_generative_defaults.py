"""What diffusion and inversion do unasked: flips, the shape of results, and which autoencoder counts as the same."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from taskzoo.core.data.samples import collate
from taskzoo.core.outputs import OutputFolder
from taskzoo.datamodules.inversion import InversionData
from taskzoo.engine.config import tree
from taskzoo.errors import UserError
from taskzoo.models.adapters.diffusers_autoencoder import Autoencoder
from taskzoo.tasks.diffusion.spaces import open_autoencoder
from taskzoo.tasks.inversion.results import Reconstruction
from taskzoo.tasks.inversion.writer import InversionWriter
from tests.diffusers_files import autoencoder
from tests.inversion_files import small_task, write_photos
from tests.tasks.test_diffusion_latents import set_up


@pytest.mark.parametrize(
    ("group", "option", "flips"),
    [
        ("task", "diffusion", False),
        ("task", "inversion", False),
        ("experiment", "diffusion_finetune", False),
        ("experiment", "diffusion_original", True),
        ("experiment", "inversion_e4e", True),
    ],
)
def test_only_a_recipe_that_asks_for_it_flips(group, option, flips):
    assert tree.compose("train", {group: option}).config["data"]["flip"] is flips


@pytest.mark.parametrize(
    ("photo", "written"),
    [
        ((64, 64), (32, 32)),
        ((60, 120), (32, 64)),
        ((48, 24), (48, 24)),
        ((4, 16), (8, 32)),
        ((1, 900), (1, 900)),
    ],
)
def test_a_reconstruction_has_the_shape_of_its_photo(tmp_path, photo, written):
    data = InversionData(image_size=32)
    (item,) = data.predict_items([write_photos(tmp_path / "photos", 1, photo)], None)
    batch = collate([data.load_input(item, 0)])
    perfect = Reconstruction(batch.image, torch.zeros(1, 8, 8), batch.image)
    InversionWriter(OutputFolder(tmp_path / "out")).add(batch, perfect)
    wanted = Image.open(item.files[0]).resize(written[::-1], Image.Resampling.BILINEAR)
    assert np.abs(np.array(Image.open(tmp_path / "out/0.png"), float) - np.array(wanted)).mean() < 4


def test_edits_of_saved_codes_keep_that_shape(tmp_path):
    edits = {"first": {"method": "sefa", "amounts": [1]}}
    task = small_task(tmp_path, stage="predict", edits=edits)
    given = write_photos(tmp_path / "photos", 1, (60, 120))
    for output in (tmp_path / "first", tmp_path / "second"):
        data = InversionData(image_size=32, edits=edits)
        batch = collate([data.load_input(*data.predict_items([given], None), 0)])
        with torch.no_grad():
            task.writer(OutputFolder(output)).add(batch, task.infer(batch))
        assert (
            Image.open(output / "0.png").size == Image.open(output / "edits/first/+1/0.png").size == (64, 32)
        )
        given = output / "0.npy"


def with_config(source, target, **changes):
    shutil.copytree(source, target)
    config = json.loads((source / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | changes))
    return target


@pytest.mark.filterwarnings("ignore:You have overridden")
def test_the_same_weights_under_another_config_are_another_autoencoder(tmp_path):
    autoencoder().save_pretrained(first := tmp_path / "first")
    other = with_config(first, tmp_path / "other", act_fn="relu")
    photos = write_photos(tmp_path / "photos", 3, (8, 8))
    cached = [set_up(vae, photos)[1] for vae in (first, other)]
    latents = [data.load(data.items["train"][0], 0, train=False).latent for data in cached]
    assert not torch.allclose(*latents, atol=1e-2)

    known = Autoencoder(first)
    with pytest.raises(UserError, match="its weights or its config differ"):
        open_autoencoder(other, known.hash)
    resaved = with_config(first, tmp_path / "resaved", _diffusers_version="0.1", sample_size=99)
    assert open_autoencoder(resaved, known.hash).hash == known.hash
    assert open_autoencoder(first, known.weights_hash).hash == known.hash
