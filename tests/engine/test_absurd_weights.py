"""A weights file that describes a huge network is refused before that network is built."""

import contextlib
import functools
import json
import resource
import time

import psutil
import pytest
import safetensors.torch
import torch

import taskzoo
from taskzoo.core.checkpoint import FORMAT_1_MODELS, Description, Export, Part
from taskzoo.core.weights import check_described
from taskzoo.errors import UserError
from taskzoo.models.flownet import FlowNetS
from taskzoo.models.hrnet import HRNet
from taskzoo.models.raft import RAFT
from taskzoo.models.style_encoder import StyleEncoder
from taskzoo.models.stylegan2 import StyleGAN2
from taskzoo.models.stylegan2.pretrained import read_generator
from taskzoo.models.swinir import SwinIR
from taskzoo.models.unet import UNet
from taskzoo.tasks.sr import SuperResolution
from tests.configs import settings_of
from tests.memory import peak_growth

#: Each family's task, class and small arguments.
FAMILIES = {
    "swinir": ("sr", SwinIR, {"width": 12, "depths": [1]}),
    "hrnet": ("keypoints", HRNet, {"keypoint_count": 2, "widths": [4, 8], "stage_modules": [1]}),
    "raft": ("flow", RAFT, {"encoder_widths": [4, 4, 4, 4], "hidden_width": 4}),
    "flownets": ("flow", FlowNetS, {"width": 2}),
    "style_encoder": ("inversion", StyleEncoder, {"widths": [2, 4, 6, 8], "depths": [1] * 4, "n_styles": 2}),
    "unet": ("diffusion", UNet, {"widths": [8, 8], "groups": 2}),
}
CLAIMS = [
    ("swinir", {"depths": [10**7]}),
    ("swinir", {"depths": [128] * 32}),
    ("swinir", {"width": 3000}),
    ("swinir", {"window": 64, "depths": [12]}),
    ("swinir", {"width": "wide"}),
    ("hrnet", {"widths": [8000, 16000]}),
    ("hrnet", {"stage_modules": [128], "branch_blocks": 128}),
    ("raft", {"hidden_width": 16000}),
    ("raft", {"levels": 10**9}),
    ("flownets", {"width": 1000}),
    ("style_encoder", {"n_styles": 10**9}),
    ("style_encoder", {"widths": [2, 4, 6, 16000]}),
    ("unet", {"widths": [8000, 8000]}),
    ("unet", {"depth": 10**7}),
]


@contextlib.contextmanager
def refused_cheaply(match):
    """Within 2 s of CPU time and 200 MB. A miss runs out of address space, and spares the machine."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2 * 10**9, limits[1]))
    started = time.process_time()
    try:
        with peak_growth() as growth, pytest.raises(UserError, match=match):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert time.process_time() - started < 2 and growth.bytes < 2e8


@functools.cache
def state_of(family):
    _, network, arguments = FAMILIES[family]
    return network(**arguments).state_dict()


def described(family, claim):
    task, _, arguments = FAMILIES[family]
    return Description(Part(task), Part(family, arguments | claim, FORMAT_1_MODELS[family]))


def save_checkpoint(file, family, claim):
    state = {f"model.{key}": value for key, value in state_of(family).items()}
    torch.save({"state_dict": state, "taskzoo": described(family, claim).to_plain()}, file)
    return file


@pytest.fixture(scope="module", autouse=True)
def imports(tmp_path_factory):
    taskzoo.load_model(save_checkpoint(tmp_path_factory.mktemp("sound") / "sound.ckpt", "swinir", {}))


@pytest.mark.parametrize(("family", "claim"), CLAIMS, ids=str)
def test_a_checkpoint(family, claim, tmp_path):
    file = save_checkpoint(tmp_path / "absurd.ckpt", family, claim)
    with refused_cheaply("absurd.ckpt"):
        taskzoo.load_model(file)


def test_every_other_way_to_a_saved_model(tmp_path):
    file = save_checkpoint(tmp_path / "absurd.ckpt", "swinir", {"width": 3000})
    with refused_cheaply(r"conv_first.weight is \(12, 3, 3, 3\), not \(3000,"):
        settings_of(f"weights={file}", "task.scale=3")  # fine-tuning
    with refused_cheaply("absurd.ckpt"):
        SuperResolution.load_from_checkpoint(file)
    export = Export(described("swinir", {"depths": [10**7]}), state_of("swinir"), {})
    safetensors.torch.save_file(export.tensors({}), tmp_path / "a.safetensors", export.metadata())
    with refused_cheaply("a.safetensors describes a SwinIR .* model.depths.0=10000000 must be at most 128"):
        taskzoo.load_task(tmp_path / "a.safetensors")


def test_format_1_naming_any_option(tmp_path):
    entry = Description(Part("sr"), Part("swinir_classical", {"width": 3000})).to_plain() | {"format": 1}
    state = {f"model.{key}": value for key, value in state_of("swinir").items()}
    torch.save({"state_dict": state, "taskzoo": entry}, tmp_path / "absurd.ckpt")
    with refused_cheaply("absurd.ckpt"):
        taskzoo.load_model(tmp_path / "absurd.ckpt")


def test_saved_settings_that_share_one_list_over_and_over(tmp_path):
    entry = described("swinir", {}).to_plain()
    entry["task"]["args"]["losses"] = functools.reduce(lambda inner, _: [inner] * 9, range(12), [0])
    torch.save({"state_dict": {}, "taskzoo": entry}, tmp_path / "absurd.ckpt")
    with refused_cheaply("absurd.ckpt: its saved settings expand"):
        taskzoo.load_model(tmp_path / "absurd.ckpt")


@pytest.mark.parametrize(
    ("shape", "message"),
    [((3000, 3, 3, 3), "do not fit"), ((3,), "not their shapes"), ((0, 3), "not their shapes")],
)
def test_a_published_file_whose_first_tensor_misleads(shape, message, tmp_path):
    torch.save({"params": state_of("swinir") | {"conv_first.weight": torch.zeros(shape)}}, tmp_path / "a.pth")
    with refused_cheaply(f"a.pth.* {message}"):
        taskzoo.load_model(tmp_path / "a.pth")


@pytest.mark.parametrize("heads", [{0: 16000}, dict.fromkeys(range(20), 4)], ids=["wide", "of 4 million px"])
def test_a_generator_whose_heads_mislead(heads, tmp_path):
    claims = {
        f"to_rgbs.{level}.conv.weight": torch.zeros(1, 3, width, 1, 1) for level, width in heads.items()
    }
    torch.save({"g_ema": StyleGAN2([4, 4], 4, 1).state_dict() | claims}, tmp_path / "generator.pt")
    with refused_cheaply("generator.pt"):
        read_generator(tmp_path / "generator.pt")


def test_a_diffusers_folder_of_a_million_layers(tmp_path):
    network = {"_class_name": "UNet2DModel", "in_channels": 3, "out_channels": 3, "sample_size": 8}
    network |= {
        "block_out_channels": [32],
        "down_block_types": ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"],
    }
    schedule = {"num_train_timesteps": 1000, "beta_start": 1e-4, "beta_end": 0.02}
    (tmp_path / "config.json").write_text(json.dumps(network | {"layers_per_block": 10**6}))
    (tmp_path / "scheduler_config.json").write_text(json.dumps(schedule))
    torch.save(state_of("unet"), tmp_path / "diffusion_pytorch_model.bin")
    with refused_cheaply("far too few tensors"):
        settings_of("task=diffusion", f"weights={tmp_path}", command="predict")


def test_a_network_far_larger_than_its_file_passes_if_the_file_fits_it():
    """Wide windows have large tables of positions, which are not saved."""
    arguments = {"width": 6, "depths": [4], "window": 64}
    with torch.device("meta"):
        network = SwinIR(**arguments)
    assert sum(each.numel() for each in network.buffers()) > 6e7
    check_described(SwinIR, arguments, network.state_dict(), "sound.ckpt")
