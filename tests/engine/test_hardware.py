"""Choosing a GPU, and torch's process-wide switches."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from taskzoo.engine import hardware
from taskzoo.errors import UserError
from tests.runs import TINY, script

OLD_DRIVER = """
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int cuInit(unsigned flags) { return 0; }
"""
TOO_OLD = "The NVIDIA driver on your system is too old (found version {}). Please update your GPU driver"
CUDA_13_WHEEL = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.fixture
def driver_says(monkeypatch):
    def fail_with(message):
        def start():
            raise RuntimeError(message)

        monkeypatch.setattr(torch.cuda, "init", start)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return fail_with


@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("gcc") or (torch.version.cuda or "0") < "13",
    reason="needs Linux, gcc and a torch for CUDA 13",
)
def test_torch_itself_beside_a_stand_in_for_a_cuda_12_driver(tmp_path):
    build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=OLD_DRIVER, text=True, check=True)
    command = script("train", *TINY, "logger=none", f"run_dir={tmp_path / 'run'}")
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "supports CUDA 12.4" in done.stderr and "whl/cu126" in done.stderr
    assert "Traceback" not in done.stderr and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("message", "told"),
    [
        (TOO_OLD.format(12020), r"too old: it supports CUDA 12\.2.*pip install .*/cu126"),
        (TOO_OLD.format(11080), r"supports CUDA 11\.8.*Update the driver\.\n"),
        ("Error 803: system has unsupported display driver / cuda driver combination", "Error 803"),
    ],
)
def test_a_gpu_that_does_not_start_stops_the_run(message, told, driver_says):
    driver_says(message)
    with pytest.raises(UserError, match=told) as raised:
        hardware.choose_accelerator("auto")
    assert "trainer.accelerator=cpu" in str(raised.value)
    assert hardware.choose_accelerator("cpu") == "cpu"


@pytest.mark.parametrize(
    ("message", "visible", "is_built", "told"),
    [
        ("Found no NVIDIA driver on your system.", None, True, "no NVIDIA driver"),
        ("No CUDA GPUs are available", None, True, "shows no GPU"),
        (TOO_OLD.format(12020), "", True, "CUDA_VISIBLE_DEVICES"),
        ("", None, False, "built without CUDA. For an NVIDIA GPU, run: pip install"),
    ],
)
def test_auto_says_why_it_takes_the_cpu(message, visible, is_built, told, driver_says, monkeypatch):
    driver_says(message)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(hardware.log, "log", lambda _level, text, cause: said.append(text % cause))
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    said = []
    assert hardware.choose_accelerator("auto") == "cpu"
    assert len(said) == 1 and "running on the CPU" in said[0] and told in said[0]
    with pytest.raises(UserError, match=told):
        hardware.choose_accelerator("gpu")


def test_a_forked_process_takes_the_cpu_only_where_there_is_no_driver(driver_says, monkeypatch):
    driver_says("Cannot re-initialize CUDA in forked subprocess.")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(shutil, "which", lambda _: None)
    assert hardware.choose_accelerator("auto") == "cpu"
    monkeypatch.setattr(shutil, "which", lambda name: name)
    with pytest.raises(UserError, match="forked subprocess"):
        hardware.choose_accelerator("auto")


@pytest.mark.parametrize(
    ("capability", "built", "advice"),
    [
        ((7, 0), CUDA_13_WHEEL, "cu126"),
        ((7, 5), CUDA_13_WHEEL, None),
        ((8, 9), CUDA_13_WHEEL, None),
        ((12, 1), CUDA_13_WHEEL, None),
        ((12, 0), ["sm_70", "sm_90a"], "cu130"),
        ((12, 0), ["sm_90", "compute_90"], None),
        ((9, 4), ["gfx90a", "gfx942"], None),
    ],
)
def test_a_gpu_without_kernels_is_refused(capability, built, advice, monkeypatch):
    card = SimpleNamespace(name="Some card", major=capability[0], minor=capability[1])
    chosen = []
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    if advice:
        with pytest.raises(UserError, match=f"no kernels for GPU 1, Some card.*{advice}"):
            hardware.select_gpu(torch.device("cuda", 1))
    else:
        hardware.select_gpu(torch.device("cuda", 1))
    assert len(chosen) == (advice is None)


UNLIKE_GPUS = """
import torch
from types import SimpleNamespace
cards = [SimpleNamespace(name="Tesla T4", major=7, minor=5), SimpleNamespace(name="NVIDIA A10", major=8, minor=6)]
torch.cuda.get_device_properties = lambda which: cards[getattr(which, "index", which)]
"""


@pytest.mark.parametrize(("index", "name", "precision"), [(0, "Tesla T4", "32"), (1, "NVIDIA A10", "bf16")])
def test_the_first_line_names_the_chosen_gpu_and_its_precision(index, name, precision, gpu, tmp_path):
    settings = [*TINY, f"trainer.devices=[{index}]", "trainer.max_steps=0", "trainer.limit_val_batches=1"]
    done = gpu.run("train", *settings, f"run_dir={tmp_path}", gpus=2, patch=UNLIKE_GPUS)
    first_line = done.output.splitlines()[0]
    assert f"1 GPU ({name})" in first_line and f"precision {precision}" in first_line


WATCH_SWITCHES = """
import torch
from taskzoo.models.swinir import SwinIR
backends = torch.backends
{setting}
forward = SwinIR.forward
def watched(model, image):
    tf32 = backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32
    assert tf32 == (backends.cuda.matmul.fp32_precision == "tf32", backends.cudnn.conv.fp32_precision == "tf32")
    print("switches", model.training, *tf32, backends.cudnn.benchmark, flush=True)
    return forward(model, image)
SwinIR.forward = watched
"""


@pytest.mark.parametrize(
    ("setting", "in_training"),
    [
        ("", "True True"),
        ("backends.fp32_precision = 'tf32'", "True True"),
        ("backends.cuda.matmul.fp32_precision = backends.cudnn.conv.fp32_precision = 'ieee'", "False False"),
    ],
)
def test_tf32_and_tuning_are_for_training_steps_only(setting, in_training, gpu, tmp_path):
    settings = [*TINY, "trainer.max_steps=2", "trainer.val_check_interval=1", "trainer.limit_val_batches=1"]
    patch = WATCH_SWITCHES.format(setting=setting)
    done = gpu.run("train", *settings, "data.batch_size=1", f"run_dir={tmp_path}", patch=patch)
    seen = [
        line.removeprefix("switches ") for line in done.output.splitlines() if line.startswith("switches")
    ]
    assert set(seen) == {f"True {in_training} True", "False False False False"}
    assert seen.count(f"True {in_training} True") == 2  # so also after a validation
