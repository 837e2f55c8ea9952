"""Super-resolution against the authors' outputs, real benchmark files and peers."""

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.metrics import structural_similarity

import taskzoo
from taskzoo.core import bicubic
from taskzoo.io.images import read_pixels, to_tensor
from taskzoo.losses.vgg import VGGFeatureLoss
from taskzoo.metrics.images import psnr, ssim
from taskzoo.metrics.sr import paper_scores
from taskzoo.models.cpu import window_attention
from taskzoo.models.swinir import SwinIR
from taskzoo.models.swinir.attention import WindowAttention
from taskzoo.models.swinir.windows import shift_mask
from tests.configs import settings_of
from tests.runs import table


@pytest.mark.parametrize("name", ["swinir_light_x2", "swinir_classical_x4", "swinir_real_x4"])
@torch.no_grad()
def test_published_files_compute_the_authors_function(name, reference, tmp_path):
    case = reference(name)
    file = case.save(tmp_path / "swinir.pth")
    output = taskzoo.load_model(file)(to_tensor(case.arrays["input"])[None])
    torch.testing.assert_close(output, case["output"], atol=case.tolerance, rtol=0)
    for padding, key in (("model", "output_aligned"), ("paper", "output_paper")) if "light" in name else ():
        task = taskzoo.load_task(file, overrides=[f"task.padding={padding}"])
        output = task.upscale(to_tensor(case.arrays["input_aligned"])[None])
        torch.testing.assert_close(output, case[key], atol=case.tolerance, rtol=0)


@pytest.mark.parametrize(
    ("model", "scale", "parameters"),
    [
        ("swinir", 2, 910_152),
        ("swinir", 3, 918_267),
        ("swinir_classical", 2, 11_752_487),
        ("swinir_real", 4, 11_715_559),
        ("swinir_real_large", 4, 28_013_059),
    ],
)
def test_the_variants_have_the_published_sizes(model, scale, parameters):
    settings = settings_of(f"model={model}", f"task.scale={scale}")
    assert sum(each.numel() for each in settings.model.call().parameters()) == parameters


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_resizing_and_scores_follow_the_protocol(scale, reference):
    case = reference("sr_protocol")
    high = to_tensor(case.arrays["hr"])[None]
    high = high[..., : high.shape[2] // scale * scale, : high.shape[3] // scale * scale]
    low, enlarged = (to_tensor(case.arrays[f"{key}_x{scale}"])[None] for key in ("lr", "sr"))
    for ours, key in (
        (bicubic.resize(high, 1 / scale), f"down_x{scale}"),
        (bicubic.resize(low, scale), f"up_x{scale}"),
    ):
        torch.testing.assert_close(ours[0].permute(1, 2, 0), case[key].float(), atol=case.tolerance, rtol=0)
    wanted, tolerance = case.manifest["metrics"][f"x{scale}"], case.manifest["metric_tolerance"]
    inner = [image[..., scale:-scale, scale:-scale] for image in (enlarged, high)]
    for name, score in (("psnr", psnr), ("ssim", ssim)):
        ours = {
            "y": paper_scores(enlarged, high, scale)[name],
            "y_no_border": paper_scores(enlarged, high, 0)[name],
            "rgb": score(*inner),
        }
        for variant, value in ours.items():
            assert float(value) == pytest.approx(wanted[f"{name}_{variant}"], abs=tolerance[name])


def test_resizing_rounds_the_size_up(reference):
    case = reference("sr_protocol")
    ours = bicubic.resize(to_tensor(case.arrays["hr"]), 1 / 4).permute(1, 2, 0)
    torch.testing.assert_close(ours, case["down_x4_uncropped"].float(), atol=case.tolerance, rtol=0)


@pytest.mark.parametrize("scale", [2, 4])
def test_our_reduction_is_set5s_bit_for_bit(scale, shared):
    files = sorted((shared / "samples/set5/HR").glob("*.png"))
    assert len(files) == 5
    for file in files:
        high = read_pixels(file)
        high = high[: high.shape[0] // scale * scale, : high.shape[1] // scale * scale]
        official = Image.open(shared / f"samples/set5/LR_bicubic/X{scale}/{file.stem}x{scale}.png")
        np.testing.assert_array_equal(bicubic.reduce_pixels(high, scale), official)


@pytest.mark.parametrize(
    ("scale", "printed", "baby"), [(2, ("33.678", "0.9304"), 37.0875), (4, ("28.431", "0.8113"), 31.7861)]
)
def test_eval_prints_the_bicubic_baseline(scale, printed, baby, shared, cli, tmp_path):
    torch.save(SwinIR(scale, width=6, depths=[1], heads=1, window=4).state_dict(), tmp_path / "bare.pth")
    set5 = shared / "samples/set5"
    done = cli.run(
        "eval", f"weights={tmp_path / 'bare.pth'}", f"sets.paired={set5}", f"sets.photos={set5 / 'HR'}"
    )
    assert all(done.output.count(figure) == 2 for figure in printed), done.output
    assert done.result["sets"]["paired"]["metrics"] == done.result["sets"]["photos"]["metrics"]
    assert [row["set"] for row in table(done.run_dir / "samples.csv")] == ["paired"] * 5 + ["photos"] * 5
    high, low = (
        to_tensor(read_pixels(set5 / name))[None]
        for name in ("HR/baby.png", f"LR_bicubic/X{scale}/babyx{scale}.png")
    )
    assert float(paper_scores(bicubic.resize(low.double(), scale), high, scale)["psnr"]) == pytest.approx(
        baby, abs=2e-4
    )


def test_ssim_equals_scikit_images():
    first, noise = torch.rand(
        2, 1, 1, 30, 41, generator=torch.Generator().manual_seed(0), dtype=torch.float64
    )
    second = 0.8 * first + 0.2 * noise
    wanted = structural_similarity(
        first[0, 0].numpy(),
        second[0, 0].numpy(),
        data_range=1,
        gaussian_weights=True,
        use_sample_covariance=False,
    )
    assert float(ssim(first, second)) == pytest.approx(wanted)


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("at_once", [4, 32])
def test_the_attention_for_gpus_equals_the_one_for_cpus(shifted, at_once, monkeypatch):
    monkeypatch.setattr(window_attention, "WINDOWS_AT_ONCE", at_once)
    torch.manual_seed(0)
    attention, windows = WindowAttention(10, 2, 4), torch.randn(12, 16, 10, requires_grad=True)
    inputs = [windows, *attention.parameters()]
    mask = shift_mask(8, 12, 4, torch.device("cpu")) if shifted else None
    plain, fused = attention(windows, mask), attention.fused(windows, mask)
    assert type(plain.grad_fn) is not type(fused.grad_fn)
    torch.testing.assert_close(fused, plain)
    with torch.no_grad():
        torch.testing.assert_close(attention(windows, mask), fused)
    weights = torch.randn_like(plain)
    torch.testing.assert_close(
        torch.autograd.grad(fused, inputs, weights), torch.autograd.grad(plain, inputs, weights)
    )


@pytest.mark.parametrize(
    "model",
    [{}, {"tail": "pixelshuffle", "scale": 3}, {"tail": "nearest+conv", "scale": 4, "group_conv": "3conv"}],
    ids=str,
)
def test_spandrel_loads_an_export_and_gives_our_output(model, cli, tmp_path):
    from spandrel import ModelLoader

    torch.manual_seed(0)
    ours = SwinIR(**({"depths": [2, 2]} | model if model else {})).eval()
    torch.save(ours.state_dict(), tmp_path / "ours.pt")
    cli.run("export", f"weights={tmp_path / 'ours.pt'}", f"output={tmp_path / 'theirs.pth'}")
    theirs, image = (
        ModelLoader().load_from_file(tmp_path / "theirs.pth").model.eval(),
        torch.rand(1, 3, 21, 26),
    )
    with torch.no_grad():
        torch.testing.assert_close(theirs(image), ours(image), atol=2e-5, rtol=0)


def test_the_feature_loss_follows_its_formula(tmp_path):
    from torchvision.models import vgg

    torch.manual_seed(0)
    network = vgg.make_layers(vgg.cfgs["D"], batch_norm=True).eval()
    state = {
        f"features.{key}": value for key, value in network.state_dict().items() if "num_batches" not in key
    }
    torch.save(state | {"classifier.0.bias": torch.zeros(1)}, tmp_path / "vgg.pth")
    images = torch.rand(2, 2, 3, 32, 32)
    normalised = (images - torch.tensor([0.485, 0.456, 0.406])[:, None, None]) / torch.tensor(
        [0.229, 0.224, 0.225]
    )[:, None, None]
    wanted = 0
    with torch.no_grad():
        for layer, weight in ((22, 5), (32, 15), (42, 2)):
            ours, theirs = (network[: layer + 1](each) for each in normalised)
            grams = [torch.einsum("nchw,ndhw->ncd", each, each) / each[0].numel() for each in (ours, theirs)]
            wanted += (
                weight * (ours - theirs).abs().mean() + 5000 * weight**2 * (grams[0] - grams[1]).abs().mean()
            )
        torch.testing.assert_close(
            VGGFeatureLoss.pretrained(tmp_path / "vgg.pth").eval()(*images), wanted, rtol=1e-4, atol=0
        )


@pytest.mark.parametrize("tail", ["pixelshuffledirect", "pixelshuffle", "nearest+conv"])
def test_autocast_rounds_no_pixels(tail):
    model, seen = SwinIR(width=8, depths=[1], heads=2, tail=tail, tail_width=8), []
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(lambda _layer, _inputs, output: seen.append(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        model(torch.rand(1, 3, 8, 8))
    assert seen[0] == seen[-1] == torch.float32 and set(seen[1:-1]) == {torch.bfloat16}
