"""Image to image and inpainting."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import taskzoo
from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.errors import UserError
from taskzoo.models.unet import UNet
from taskzoo.tasks.diffusion import Diffusion
from tests.diffusers_files import autoencoder, randomised
from tests.runs import ROOT, contents

PIXELS = np.random.default_rng(0).integers(256, size=(8, 8), dtype=np.uint8)
HOLE = np.zeros((8, 8), bool)
HOLE[1:6, 3:6] = True


class AllPixelsEqual(torch.nn.Module):
    """The exact velocity for images of one grey level, which is standard normal."""

    channels = 1

    def forward(self, noisy, time):
        b = time.view(-1, 1, 1, 1) / 1000
        level = (1 - b) * noisy.mean((2, 3), keepdim=True) / ((1 - b) ** 2 + b**2 / noisy[0].numel())
        return (noisy - level) / b


@pytest.fixture
def mask(tmp_path):
    Image.fromarray(HOLE).save(tmp_path / "mask.png")
    return tmp_path / "mask.png"


def edit(image, model=None, count=None, **args):
    torch.manual_seed(0)
    model = model or randomised(UNet(2 if "autoencoder" in args else 1, [8], 1, [], groups=2))
    task = Diffusion(model, image_size=8, **{"sampling_steps": 3, "repaints": 2} | args).eval()
    shared = {key: args[key] for key in args.keys() & {"mask_file", "autoencoder"}}
    task.data_for_inputs = DiffusionData(image_size=8, channels=1, **shared)
    return torch.cat([each.image[:, 0] for each in taskzoo.predict(task, image, count=count)])


@pytest.mark.parametrize("process", ["ddpm", "edm", "flow"])
@pytest.mark.parametrize("sampler", ["dpmpp_2m", "heun", "ddpm"])
def test_inpainting_keeps_the_known_pixels_and_ignores_what_was_in_the_hole(mask, process, sampler):
    first, second = (
        edit(image, mask_file=mask, process=process, sampler=sampler)[0] for image in (PIXELS, PIXELS * ~HOLE)
    )
    assert torch.equal(first, second)
    assert np.array_equal((255 * first).round()[~HOLE], PIXELS[~HOLE])


def test_the_hole_follows_its_surroundings_and_more_so_with_repaints(mask):
    hole = np.arange(64).reshape(8, 8) >= 8
    Image.fromarray(hole).save(mask)
    grey = np.full((8, 8), 200, np.uint8)
    settings = {"mask_file": mask, "process": "flow", "sampling_steps": 10, "count": 8}
    once, often = (
        (edit(grey, AllPixelsEqual(), repaints=repaints, **settings)[:, hole] - 200 / 255).abs().mean()
        for repaints in (1, 5)
    )
    assert often < 0.7 * once and often < 0.1, (once, often)


def test_strength_is_how_far_an_image_moves():
    grey = np.full((8, 8), 200, np.uint8)
    settings = {"process": "flow", "sampling_steps": 20, "count": 8}
    moved = [
        (edit(grey, AllPixelsEqual(), strength=each, **settings) - 200 / 255).abs().mean()
        for each in (0.1, 0.6, 1)
    ]
    assert moved == sorted(moved) and moved[0] < 0.01 and moved[2] > 0.1


def test_the_known_pixels_survive_an_autoencoder(mask, tmp_path):
    autoencoder().save_pretrained(tmp_path / "vae")
    painted = (255 * edit(PIXELS, mask_file=mask, autoencoder=tmp_path / "vae")[0]).round().numpy()
    assert np.array_equal(painted[~HOLE], PIXELS[~HOLE]) and (painted[HOLE] != PIXELS[HOLE]).mean() > 0.8


@pytest.mark.parametrize("form", ["rgb.jpg", "deep.png", "large.png"])
def test_a_mask_reads_alike_however_it_is_saved(mask, tmp_path, form):
    scale = 3 if form == "large.png" else 1
    white = np.kron(HOLE, np.ones((scale, scale), np.uint8))
    cv2.imwrite(
        tmp_path / form, white * np.uint16(65535) if form == "deep.png" else np.dstack([white * 255] * 3)
    )
    grey = np.full(white.shape, 90, np.uint8)
    torch.testing.assert_close(
        edit(grey, mask_file=tmp_path / form), edit(grey[:8, :8], mask_file=mask), atol=1e-3, rtol=0
    )


def test_unusable_masks_are_refused(mask, tmp_path):
    Image.fromarray(HOLE.astype(np.uint8)).save(tmp_path / "ones.png")
    (tmp_path / "masks").mkdir()
    for image, file, words in (
        (PIXELS, "nowhere.png", "does not exist"),
        (PIXELS, "ones.png", "is all dark"),
        (PIXELS, "masks", "has no mask for"),
        (PIXELS[:6], "mask.png", "is 8 x 6, but its mask"),
    ):
        with pytest.raises(UserError, match=words):
            edit(image, mask_file=tmp_path / file)
    task = Diffusion(AllPixelsEqual(), image_size=8, mask_file=mask)
    task.data_for_inputs = DiffusionData(image_size=8, channels=1)
    with pytest.raises(UserError, match="Add input="):
        taskzoo.predict(task, count=1)


def test_predict_inpaints_a_folder_with_a_mask_for_each_image(cli, tmp_path):
    images = {"a": PIXELS, "sub/b": PIXELS * np.uint16(250)}
    for (name, pixels), hole in zip(images.items(), (HOLE, HOLE.T), strict=True):
        for folder, values in (("in", pixels), ("in/masks", hole * np.uint8(255))):
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(tmp_path / folder / f"{name}.png", values)
    weights = ROOT / "tests/fixtures/format1/diffusion.ckpt"
    keys = (
        f"input={tmp_path / 'in'}",
        f"task.mask_file={tmp_path / 'in/masks'}",
        f"output={tmp_path / 'out'}",
    )
    cli.run("predict", f"weights={weights}", *keys, "count=2")
    names = {name for name in contents(tmp_path / "out") if name.endswith(".png")}
    assert names == {"previews/grid.png", *(f"{name}_0000{copy}.png" for name in images for copy in (0, 1))}
    for (name, pixels), hole in zip(images.items(), (HOLE, HOLE.T), strict=True):
        first, second = (
            cv2.imread(tmp_path / f"out/{name}_0000{copy}.png", cv2.IMREAD_UNCHANGED) for copy in (0, 1)
        )
        assert np.array_equal(first[~hole], pixels[~hole]) and not np.array_equal(first, second)
