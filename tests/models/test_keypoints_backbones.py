"""timm's backbones and the published pose files, against timm and transformers themselves."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import taskzoo
from taskzoo.core.data.samples import collate
from taskzoo.errors import UserError
from taskzoo.losses.heatmap import heatmap_losses
from taskzoo.models.adapters import timm_heatmaps
from taskzoo.models.adapters.timm_heatmaps import TimmHeatmaps
from taskzoo.models.adapters.vitpose import ViTPose
from taskzoo.tasks.keypoints import Keypoints, grids
from tests.keypoints_data import coco_set, open_data, score, task_for, thing

timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("backbone", "stride"),
    [
        ("test_resnet", 4),
        ("test_convnext", 4),
        ("test_efficientnet", 4),
        ("test_vit", 4),
        pytest.param("hrnet_w18_small", 4, marks=SLOW),
        pytest.param("swin_tiny_patch4_window7_224", 4, marks=SLOW),
        pytest.param("vit_small_patch14_dinov2", 3.5, marks=SLOW),
        pytest.param("eva02_tiny_patch14_224", 3.5, marks=SLOW),
        pytest.param("mobilenetv3_small_050", 4, marks=SLOW),
    ],
)
def test_every_family_gives_heatmaps_and_a_gradient_to_all_that_it_trains(backbone, stride):
    model = TimmHeatmaps(3, backbone=backbone, head_width=8, coarsest_stride=16, data_crop_size=[64, 96])
    (maps,) = grids.ModelGrid(model, 3).run(model, torch.rand(2, 3, 64, 96) - 0.5).values()
    assert model.heatmap_strides == (stride,) and maps.shape == (2, 3, 16, 24) and 0 < maps.min() < 1
    maps.sum().backward()
    assert [name for name, each in model.named_parameters() if each.requires_grad and each.grad is None] == []
    assert next(model.backbone.parameters()).requires_grad and len(model.blocks()) > 1


def test_the_backbone_sees_what_it_was_trained_on():
    model = TimmHeatmaps(2, backbone="test_vit", head_width=4)
    seen = []
    model.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(torch.full((2, 3, 32, 32), 0.5))
    assert seen[0].unique().tolist() == [1], "a plain ViT's mean and std are 0.5"


def test_only_a_new_run_gets_the_published_weights(monkeypatch):
    def published(name, **arguments):
        return {key: each + 7 for key, each in timm.create_model(name, **arguments).state_dict().items()}

    monkeypatch.setattr(timm_heatmaps, "pretrained_state", published)
    for pretrained, is_fine_tuning, is_loaded in [
        (True, False, True),
        (True, True, False),
        (False, False, False),
    ]:
        task = Keypoints(TimmHeatmaps(2, backbone="test_resnet", pretrained=pretrained))
        task.network_set.start(is_fine_tuning)
        assert (next(task.model.backbone.parameters()).mean() > 6) == is_loaded


def seeded(network):
    torch.manual_seed(0)
    for name, tensor in network.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor.copy_(torch.rand_like(tensor) / 4 + (0.75 if name.endswith("running_var") else 0.25))
    return network.eval()


@pytest.mark.parametrize("layout", ["authors", pytest.param("mmpose", marks=SLOW)])
def test_an_official_hrnet_file_gives_timms_heatmaps(layout, tmp_path):
    trunk = seeded(timm.create_model("hrnet_w32", features_only=True, feature_location="", out_indices=(1,)))
    head = nn.Conv2d(32, 17, 1)
    unread = tuple(f"stage4.2.fuse_layers.{branch}" for branch in (1, 2, 3))
    prefixes = ("", "") if layout == "authors" else ("backbone.", "keypoint_head.")
    state = {
        prefixes[0] + key: each for key, each in trunk.state_dict().items() if not key.startswith(unread)
    }
    state |= {f"{prefixes[1]}final_layer.{key}": each for key, each in head.state_dict().items()}
    torch.save(
        state if layout == "authors" else {"state_dict": state},
        file := tmp_path / "pose_hrnet_w32_384x288.pth",
    )
    task = taskzoo.load_task(file)
    image = torch.rand(1, 3, 64, 96)
    with torch.no_grad():
        wanted = head(trunk((image - MEAN) / STD)[0])
        torch.testing.assert_close(task.model(image - 0.5), wanted, atol=1e-4, rtol=0)
    assert 0.01 < wanted.std((2, 3)).mean() < 10
    assert task.keypoint_names[:3] == ["nose", "left_eye", "right_eye"] and len(task.namer.skeleton) == 16
    assert (task.data_for_inputs.framing, task.data_for_inputs.crop) == ("box", (384, 288))


def saved_vitpose(folder, simple=True, experts=1, layers=2):
    backbone = transformers.VitPoseBackboneConfig(
        hidden_size=16,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_experts=experts,
        part_features=4,
        out_indices=[2],
    )
    config = transformers.VitPoseConfig(
        backbone_config=backbone, use_simple_decoder=simple, num_labels=17, initializer_range=0.1
    )
    network = seeded(transformers.VitPoseForPoseEstimation(config))
    network.save_pretrained(folder)
    return network


@pytest.mark.parametrize(
    ("settings", "name"), [({"layers": 3}, ""), ({"simple": False, "experts": 3}, "model.safetensors")]
)
def test_a_saved_vitpose_gives_transformers_heatmaps(settings, name, tmp_path):
    theirs = saved_vitpose(tmp_path, **settings)
    task = taskzoo.load_task(tmp_path / name)
    image = torch.rand(2, 3, 256, 192)
    with torch.no_grad():
        wanted = theirs((image - MEAN) / STD, dataset_index=torch.zeros(2, dtype=torch.long)).heatmaps
        torch.testing.assert_close(task.model(image - 0.5), wanted, atol=1e-4, rtol=0)
    assert wanted.std((2, 3)).mean() > 0.01
    assert task.keypoint_names[-1] == "right_ankle" and task.data_for_inputs.crop == (256, 192)
    assert task.signature().size_multiple is None
    with pytest.raises(UserError, match="task.framing=fit"):
        Keypoints(task.model, framing="frame")
    with pytest.raises(UserError, match="task.losses.kl needs"):
        Keypoints(task.model, losses={"kl": 1})


class Spots(nn.Module):
    """A perfect network for images in which each colour channel has one spot, on the grid that it states."""

    def __init__(self, stride, grid=None):
        super().__init__()
        self.heatmap_strides = (stride,)
        self.cell_grid = grid or (lambda side, cells: (0, stride))

    def forward(self, image):
        bright = (image + 0.5).double()
        distances = []
        for axis, profile in ((2, bright.sum(3)), (3, bright.sum(2))):
            side = image.shape[axis]
            centre = (profile * (torch.arange(side) + 0.5)).sum(2) / profile.sum(2)
            cells = int(np.ceil(side / self.heatmap_strides[0]))
            first, step = self.cell_grid(side, cells)
            distances.append((first + step * torch.arange(cells) - centre[..., None]) / 8)
        return torch.exp(-(distances[0][..., None] ** 2 + distances[1][:, :, None] ** 2) / 2).float()


SPOTS = {"left_eye": (31.3, 20.9), "right_eye": (49.6, 24.2), "nose": (40.1, 36.7)}


def spotted(root):
    coco_set(
        root, {"a.png": [thing(keypoints=[v for xy in SPOTS.values() for v in (*xy, 2)])]}, names=list(SPOTS)
    )
    y, x = np.mgrid[:60, :80] + 0.5
    spots = [np.exp(-((x - at[0]) ** 2 + (y - at[1]) ** 2) / 8) for at in SPOTS.values()]
    Image.fromarray((255 * np.dstack(spots)).round().astype(np.uint8)).save(root / "a.png")
    data, (item,) = open_data(root, crop_size=[128, 96], targets={"dot_sd": 2})
    return data, collate([data.load(item, 0, train=False)])


def udp(side, cells):
    return ViTPose.cell_grid(None, side, cells)


@pytest.mark.parametrize(("stride", "grid"), [(8, None), (3.5, None), (1, None), (4, udp)])
def test_targets_loss_and_decoding_follow_a_models_strides(stride, grid, tmp_path):
    data, batch = spotted(tmp_path)
    task = task_for(data, Spots(stride, grid), targets={"dot_sd": 2})
    assert score(task, batch)["error_px"] < (0.2 if stride == 8 else 0.03)
    assert (
        stride == 1 or task.loss(batch)["clamp"] < 2e-4 < batch.targets_quarter.div(255).square().mean() / 50
    )


def test_vitposes_grid_is_the_one_that_transformers_decodes(tmp_path):
    y, x = torch.meshgrid(torch.arange(64.0), torch.arange(48.0), indexing="ij")
    heatmaps = torch.exp(-((x - 40.3) ** 2 + (y - 21.8) ** 2) / 8).expand(1, 2, -1, -1)
    box = [10.0, 5.0, 50.0, 40.0]
    output = transformers.models.vitpose.modeling_vitpose.VitPoseEstimatorOutput(heatmaps=heatmaps)
    ((theirs,),) = transformers.VitPoseImageProcessor().post_process_pose_estimation(output, [[box]])
    model = Spots(4, udp)
    model.forward = lambda image: heatmaps
    coco_set(tmp_path, {"a.png": [thing(bbox=box)]})
    data, (item,) = open_data(tmp_path, crop_size=[256, 192])
    ours = task_for(data, model, targets={"dot_sd": 2}).predict(collate([data.load(item, 0, train=False)]))
    # Our crop spans the box's edges and theirs its corner pixels' centres, which is 0.16 px apart at most here.
    torch.testing.assert_close(ours.points[0], theirs["keypoints"], atol=0.16, rtol=0)


class SidedSpots(Spots):
    """Calls the spot that is further left the left eye, as a trained network would, and is `bias` px off."""

    def __init__(self, bias):
        super().__init__(4, lambda side, cells: (0, 4))
        self.bias = bias

    def forward(self, image):
        maps = super().forward(image.roll(self.bias, 3))
        columns = maps.sum(2).argmax(2)[0]
        return maps if columns[0] < columns[1] else maps[:, [1, 0, 2]]


def test_the_flip_test_swaps_the_sides_and_cancels_a_bias(tmp_path):
    data, batch = spotted(tmp_path)
    errors = {
        (bias, flip): score(task_for(data, SidedSpots(bias), flip_test=flip), batch)["error_px"]
        for bias in (0, 2)
        for flip in (False, True)
    }
    assert errors[2, False] > 1 and max(errors[0, False], errors[0, True], errors[2, True]) < 0.05
    with pytest.raises(UserError, match="task.flip_test needs"):
        Keypoints(Spots(4), keypoint_names=["paw1LH", "nose"], flip_test=True)


def test_kl_is_a_softmaxs_cross_entropy_and_teaches_absence():
    torch.manual_seed(0)
    logits = torch.randn(1, 1, 8, 8)
    targets = torch.randint(0, 10, (1, 1, 8, 8), dtype=torch.uint8)
    shares = targets.flatten() / targets.sum()

    def kl(heatmaps, targets):
        return heatmap_losses(["kl"], heatmaps, targets, torch.ones(1, 1), None)["kl"][0]

    wanted = nn.functional.kl_div(logits.flatten().log_softmax(0), shares, reduction="sum")
    torch.testing.assert_close(kl(logits.exp() / logits.exp().sum() * targets.sum() / 255, targets), wanted)
    absent = torch.zeros_like(targets)
    assert kl(targets / 255, targets).abs() < 1e-6 and kl(absent / 255, absent) == 0 < kl(
        targets / 255, absent
    )


@SLOW
def test_a_checkpoint_never_needs_the_download_again(cli, tmp_path):
    tiny = ["task=keypoints", "preset=tiny", "model=timm", "model.backbone=test_resnet", "logger=none"]
    offline = "import timm.models._builder as b\nb.load_pretrained = lambda *a, **k: 1 / 0"
    online = "import timm.models._builder as b\nb.load_pretrained = lambda *a, **k: None"
    assert (
        "Run the fetch command"
        in cli.start("train", *tiny, f"run_dir={tmp_path / 'a'}", patch=offline).wait().output
    )
    assert "Starting from timm's weights" in cli.run("fetch", *tiny, patch=online).output
    run = cli.run("train", *tiny, f"run_dir={tmp_path / 'b'}", patch=online).run_dir
    weights = f"weights={run / 'checkpoints' / 'last.ckpt'}"
    cli.run("train", f"resume={run}", "trainer.max_steps=5", patch=offline)
    cli.run("train", weights, "preset=tiny", "logger=none", f"run_dir={tmp_path / 'c'}", patch=offline)
    cli.run("eval", weights, f"run_dir={tmp_path / 'd'}", patch=offline)
    assert json.loads((tmp_path / "d" / "result.json").read_text())["status"] == "finished"


@SLOW
def test_the_vitpose_recipe_fine_tunes_on_other_keypoints(cli, tmp_path):
    saved_vitpose(tmp_path / "vitpose")
    coco_set(tmp_path / "data", {f"{n}.png": [thing()] for n in range(4)}, names=["nose", "tail"])
    keys = [
        f"weights={tmp_path / 'vitpose'}",
        f"data.root={tmp_path / 'data'}",
        "data.batch_size=2",
        "logger=none",
    ]
    done = cli.run(
        "train", "experiment=keypoints_vitpose", *keys, "trainer.max_steps=3", f"run_dir={tmp_path / 'run'}"
    )
    assert "Kept the trunk and the heads of 1 keypoint(s)" in done.output
