import json

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import taskzoo
from benchmarks.demos.diffusion import extra_scores
from taskzoo.errors import UserError
from taskzoo.io.downloads import fetch_hub
from taskzoo.io.images import read_tensor
from taskzoo.io.text import read_table

SHORT = ("trainer.max_steps=2", "data.batch_size=2", "task.sampling_steps=2", "task.preview_count=1")

#: Replaces DINOv2 by 12 fixed features, so that the distributed arithmetic is tested quickly.
CHEAP_FEATURES = """
import torch
from taskzoo.models.image_features import Dinov2Features, InceptionFeatures

for network in (Dinov2Features, InceptionFeatures):
    network.width = 12
    network.__init__ = lambda self, _: torch.nn.Module.__init__(self)
    network.extract = lambda self, levels: levels.flatten(1)[:, 18:42:2] / 255
"""


def need_hub(name):
    try:
        fetch_hub(name, ["*.json", "*.safetensors"])
    except UserError as error:
        pytest.skip(f"the Hub cannot be reached: {error}")


@pytest.fixture(scope="module")
def weights(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("diffusion") / "run"
    cli.run("train", "task=diffusion", "preset=tiny", f"run_dir={folder}")
    return folder / "checkpoints/last.ckpt"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Two classes of colour, grey and 16-bit images of odd sizes."""
    root, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    forms = [((41, 33, 3), np.uint8), ((1, 1), np.uint8), ((9, 70), np.uint16), ((32, 32, 3), np.uint16)]
    for name in ("cat", "3"):
        (root / name).mkdir()
        for index, (shape, dtype) in enumerate(forms):
            cv2.imwrite(
                root / name / f"{index}.png", random.integers(np.iinfo(dtype).max, size=shape, dtype=dtype)
            )
    return root


def test_predict_writes_exactly_count_images_whatever_the_batch_and_ranks(cli, weights, tmp_path):
    common = (f"weights={weights}", "seed=5", "task.sampler=ddpm", "task.guidance=2")
    cli.run("predict", *common, "count=7", f"output={tmp_path / 'a'}", "data.val_batch_size=3", ranks=2)
    expected = taskzoo.load_task(weights, overrides=list(common[2:])).sample(7, seed=5)
    files = sorted((tmp_path / "a").glob("*.png"))
    assert [file.name for file in files] == [f"{number:05d}.png" for number in range(7)]
    written = torch.stack([read_tensor(file, 1) for file in files])
    torch.testing.assert_close(written, expected, atol=0.6 / 255, rtol=0)
    assert Image.open(files[0]).mode == "L"
    assert (tmp_path / "a/previews/grid.png").is_file()
    assert [row["class"] for row in read_table(tmp_path / "a/classes.csv", ["file", "class"])] == list(
        "0123456"
    )


@pytest.mark.slow
@pytest.mark.parametrize(("fraction", "real", "generated"), [(0.0105, 19, 30), (0.0001, 1, 2)])
def test_distances_are_the_same_on_one_and_two_processes(cli, tmp_path, fraction, real, generated):
    run = tmp_path / "run"
    asked = ("task.metrics=[fid,kid,fd_dinov2]", f"task.metric_samples={generated}")
    arguments = ("task=diffusion", "preset=tiny", f"data.val_fraction={fraction}", *asked, f"run_dir={run}")
    two = cli.run("train", *arguments, "data.val_batch_size=4", ranks=2, patch=CHEAP_FEATURES).result
    assert (two["samples"], two["metrics"]["generated_samples"]) == (real, generated)
    if real > 1:  # otherwise one rank sees nothing, and must still take part
        scored = (f"weights={run}/checkpoints/last.ckpt", "preset=demo")
        one = cli.run("eval", *scored, "data.val_batch_size=64", patch=CHEAP_FEATURES).result
        print(one["metrics"], two["metrics"])
        assert one["metrics"]["fid"] > 0.1
        assert one["metrics"] == pytest.approx(two["metrics"], rel=1e-4)


def test_missing_feature_weights_stop_the_run_before_any_step(cli, tmp_path):
    arguments = ("task=diffusion", "preset=tiny", "task.metrics=[fd_dinov2]", f"task.dinov2_root={tmp_path}")
    assert "task.dinov2_root=DIR" in cli.fails("train", *arguments, f"run_dir={tmp_path / 'run'}")
    assert not list(tmp_path.rglob("*.ckpt"))


def test_fine_tuning_takes_the_process_from_the_weights_and_the_classes_from_the_data(
    cli, weights, photos, tmp_path
):
    run = tmp_path / "run"
    cli.run("train", f"weights={weights}", f"data.root={photos}", *SHORT, f"run_dir={run}")
    task = taskzoo.load_task(run / "checkpoints/last.ckpt", overrides=["task.class_name=3"])
    assert (task.classes, task.image_shape, task.process.output_name) == (["3", "cat"], (1, 8, 8), "v")
    done = cli.run("eval", f"weights={run}/checkpoints/last.ckpt", f"data.root={photos}", "data.split=train")
    assert done.result["samples"] == 7


@pytest.mark.slow
@pytest.mark.parametrize("start", ["task.config_file={}/tiny.json", "weights={}/00000010.pt"])
def test_the_originals_files_start_a_run_that_outlives_them(cli, reference, photos, tmp_path, start):
    case, run = reference("diffusion_unet_ema"), tmp_path / "run"
    (tmp_path / "tiny.json").write_text(json.dumps(case.config))
    case.save(tmp_path / "00000010.pt")
    cli.run(
        "train", "task=diffusion", start.format(tmp_path), f"data.root={photos}", *SHORT, f"run_dir={run}"
    )
    (tmp_path / "tiny.json").unlink()
    task = taskzoo.load_task(run / "checkpoints/last.ckpt")
    assert (task.image_shape, task.process.timesteps) == ((3, 16, 24), 400)
    assert task.process.scales[0].square().tolist() == pytest.approx(
        case["buffer_alphas_cumprod"].tolist(), abs=1e-5
    )
    assert task.model.middle[0].attention.heads == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "parameters"),
    [("original", 35_746_307), ("imagenet64", 153_274_371), ("celebahq256", 113_673_219)],
)
def test_full_size_experiments_train_on_a_folder(cli, photos, tmp_path, experiment, parameters):
    arguments = (f"experiment=diffusion_{experiment}", f"data.root={photos}", "task.image_size=32", *SHORT)
    result = cli.run("train", *arguments, f"run_dir={tmp_path / 'run'}").result
    assert result["step"] == 2 and 0.5 < result["metrics"]["loss"] < 1.2
    model = taskzoo.load_model(tmp_path / "run/checkpoints/last.ckpt")
    assert sum(each.numel() for each in model.parameters()) == parameters
    assert model.out_conv.weight.any()  # it starts at zero
    for file in tmp_path.rglob("*.ckpt"):
        file.unlink()


@pytest.mark.slow
def test_the_published_model_draws_smooth_and_different_pictures(cli, tmp_path):
    need_hub("google/ddpm-cifar10-32")
    cli.run("predict", "weights=hf:google/ddpm-cifar10-32", "count=3", f"output={tmp_path / 'out'}")
    images = torch.stack([read_tensor(file) for file in (tmp_path / "out").glob("*.png")])
    assert images.shape == (3, 3, 32, 32) and images.std(0).mean() > 0.05
    assert images.diff().abs().mean() < 0.4 * images.std((2, 3)).mean()  # white noise gives 1.13


@pytest.mark.slow
def test_the_published_model_fine_tunes_with_classes_and_is_scored_by_dinov2(cli, photos, tmp_path):
    need_hub("google/ddpm-cifar10-32")
    need_hub("facebook/dinov2-small")
    arguments = (
        f"data.root={photos}",
        "task.conditional=true",
        "task.metrics=fd_dinov2",
        "data.val_fraction=0.4",
    )
    done = cli.run(
        "train", "weights=hf:google/ddpm-cifar10-32", *arguments, *SHORT, f"run_dir={tmp_path / 'run'}"
    )
    metrics = done.result["metrics"]
    assert metrics["loss"] < 0.5  # an untrained network scores 1
    assert metrics["fd_dinov2"] > 0 and metrics["generated_samples"] == done.result["samples"] == 3
    assert "Reset" not in done.output


@pytest.mark.slow
@pytest.mark.parametrize("lora", [[], ["parameters.lora_rank=4", "optimizer.lr=1e-3"]], ids=["full", "lora"])
@torch.no_grad()
def test_the_published_model_fine_tunes_and_goes_back_to_diffusers(cli, photos, tmp_path, lora):
    need_hub("google/ddpm-cifar10-32")
    diffusers = pytest.importorskip("diffusers")
    recipe = ("experiment=diffusion_finetune", "weights=hf:google/ddpm-cifar10-32", f"data.root={photos}")
    cli.run("train", *recipe, *lora, *SHORT, f"run_dir={tmp_path / 'run'}")
    tuned = tmp_path / "run/checkpoints/last.ckpt"
    cli.run("export", f"weights={tuned}", f"output={tmp_path / 'pipeline'}", "format=diffusers")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "pipeline", low_cpu_mem_usage=False)
    inputs = (
        torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0)),
        torch.tensor([20.0, 700.0]),
    )
    gap, change = (
        (taskzoo.load_model(each)(*inputs) - pipeline.unet(*inputs).sample).abs().max()
        for each in (tuned, "hf:google/ddpm-cifar10-32")
    )
    print(f"gap {gap:.1e}, change by fine-tuning {change:.1e}")
    assert gap < 1e-3 < change
    for file in tmp_path.rglob("*.ckpt"):
        file.unlink()


def test_lora_learns_new_classes(cli, weights, photos, tmp_path):
    recipe = ("experiment=diffusion_finetune", f"weights={weights}", f"data.root={photos}")
    cli.run("train", *recipe, "parameters.lora_rank=2", *SHORT, f"run_dir={tmp_path}")
    before, after = (taskzoo.load_model(each) for each in (weights, tmp_path / "checkpoints/last.ckpt"))
    assert torch.equal(before.stem.bias, after.stem.bias)
    assert not torch.equal(
        before.class_embedding.weight[-1], after.class_embedding.weight[1]
    )  # cat began as none


@pytest.mark.slow
def test_the_demo_beats_its_baseline_and_draws_new_digits_of_the_right_class(cli, tmp_path):
    result = cli.run("train", "task=diffusion", f"run_dir={tmp_path / 'run'}").result
    scores = extra_scores(tmp_path / "run")
    print(result["metrics"], result["baseline"], scores)
    assert result["metrics"]["loss"] < 0.7 * result["baselines"]["per-pixel linear"]["loss"]
    assert result["metrics"]["loss"] < 0.9 * result["baseline"]["loss"]
    assert scores["class_accuracy"] >= 0.85
    assert scores["distance_ratio"] > 0.8 and scores["copies"] < 0.01
