"""What this machine offers, and the choices that `auto` makes from it."""

import ctypes
import importlib.util
import logging
import os
import platform
import re
import shlex
import shutil
from collections.abc import Sequence

import torch

from taskzoo.core.kernels import set_tf32, tf32_settings
from taskzoo.errors import UserError

log = logging.getLogger(__name__)

PRECISIONS = {
    **dict.fromkeys(("32", "32-true", "fp32"), "32"),
    **dict.fromkeys(("bf16", "bf16-mixed"), "bf16"),
    **dict.fromkeys(("16", "16-mixed", "fp16"), "16"),
}
DTYPES = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}
ON_THE_CPU = "To run on the CPU instead, set trainer.accelerator=cpu."
OLD_CUDA = "cu126"  # torch's build for drivers of CUDA 12, and for GPUs from sm_50 to sm_90
NEW_CUDA = "cu130"
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4  # glibc's malloc.h


def choose_accelerator(asked: str) -> str:
    """Return cuda or cpu. `auto` says why it takes the CPU, and stops where a GPU is there but unusable."""
    if asked == "cpu":
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    cause, is_fault = _why_no_gpu()
    if is_fault or asked != "auto":
        raise UserError(f"trainer.accelerator={asked}, but torch finds no GPU here. {cause}\n{ON_THE_CPU}")
    level = logging.WARNING if shutil.which("nvidia-smi") else logging.INFO
    log.log(level, "trainer.accelerator=auto: running on the CPU. %s", cause)
    return "cpu"


def _why_no_gpu() -> tuple[str, bool]:
    """Return the cause, and whether it is a fault rather than a machine or a job that has no GPU."""
    if not torch.backends.cuda.is_built():
        advice = (
            f" For an NVIDIA GPU, run: {_install_command(NEW_CUDA)}" if shutil.which("nvidia-smi") else ""
        )
        return f"This torch ({torch.__version__}) was built without CUDA.{advice}", False
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES={shlex.quote(visible or '')} hides every GPU.", False
    said = "No CUDA GPUs are available"
    try:
        torch.cuda.init()  # `is_available` gives its reason only once in a process, and as a warning
    except RuntimeError as error:
        said = str(error)
    # In a forked process, torch 2.11 blames the fork even on a machine without a driver.
    if "no NVIDIA driver" in said or ("forked subprocess" in said and not shutil.which("nvidia-smi")):
        return "There is no NVIDIA driver.", False
    if re.search("No (CUDA|HIP) GPUs are available", said):
        return "The driver shows no GPU to this process. Under SLURM, ask for one with --gpus.", False
    if old := re.search(r"too old \(found version (\d+)", said):
        major, minor = divmod(int(old[1]) // 10, 100)
        other_torch = f", or run: {_install_command(OLD_CUDA)}" if major >= 12 else "."
        return (
            f"The NVIDIA driver is too old: it supports CUDA {major}.{minor}, and this torch was built for "
            f"CUDA {torch.version.cuda}. Update the driver{other_torch}"
        ), True
    return f"CUDA did not start: {said.splitlines()[0]} See whether nvidia-smi works.", True


def _install_command(build: str) -> str:
    return f"pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/{build}"


def select_gpu(device: torch.device) -> None:
    """Make `device` the GPU that this process asks and uses, unless this torch has no kernels for it."""
    capability = torch.cuda.get_device_capability(device)
    # A name is sm_86 for machine code, or compute_86 for code that the driver can translate for later GPUs.
    names = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    built = [(kind, (int(major), int(minor))) for kind, major, minor in names]
    earlier = [(kind, version) for kind, version in built if version <= capability]
    if built and not any(kind == "compute" or version[0] == capability[0] for kind, version in earlier):
        raise UserError(
            f"This torch ({torch.__version__}) has no kernels for GPU {device.index}, {gpu_names([device.index])} "
            f"(sm_{capability[0]}{capability[1]}). Choose another GPU with trainer.devices=[N], or run: "
            f"{_install_command(NEW_CUDA if earlier else OLD_CUDA)}\n{ON_THE_CPU}"
        )
    torch.cuda.set_device(device)


def gpu_names(indices: Sequence[int]) -> str:
    """Name these GPUs, each model once."""
    return ", ".join(dict.fromkeys(torch.cuda.get_device_name(index) for index in indices))


def choose_devices(asked: int | str | list[int], accelerator: str) -> list[int]:
    """Return this node's device indices; on the CPU, each is a process."""
    present = torch.cuda.device_count() if accelerator == "cuda" else 1
    if asked in ("auto", -1):
        return list(range(present))
    devices = list(range(asked)) if isinstance(asked, int) else asked
    if isinstance(devices, str) or not devices or min(devices) < 0 or len(set(devices)) < len(devices):
        raise UserError(f"trainer.devices={asked} must be a count, a list of GPUs such as [0,2], or auto.")
    if accelerator == "cpu" and isinstance(asked, list):
        raise UserError(f"trainer.devices={asked} names GPUs, but this run is on the CPU. Give a count.")
    if accelerator == "cpu" and len(devices) > (most := max(16, os.cpu_count() or 1)):
        raise UserError(
            f"trainer.devices={asked} would start that many processes on the CPU. Ask for at most {most}."
        )
    if accelerator == "cuda" and max(devices) >= present:
        raise UserError(f"trainer.devices={asked}, but this machine has {present} GPU(s). Ask for no more.")
    return devices


def has_bf16(accelerator: str) -> bool:
    """Whether the CPU, or the GPU of `select_gpu`, computes in bf16. Emulated, it is slower than float32."""
    if accelerator == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def choose_precision(asked: object, accelerator: str, training: bool) -> str:
    if asked == "auto":
        return "bf16" if training and has_bf16(accelerator) else "32"
    if str(asked) not in PRECISIONS:
        raise UserError(
            f"precision={asked} is not an option. Choose auto, 32, bf16 or 16; weights stay in float32."
        )
    return PRECISIONS[str(asked)]


def missing_compiler(accelerator: str) -> str | None:
    """Name what `torch.compile` needs here and does not have."""
    if accelerator == "cuda":
        if importlib.util.find_spec("triton") is None:
            return "Triton"
        return None if shutil.which(os.environ.get("CC", "gcc")) else "a C compiler"
    default = {"Darwin": "clang++", "Windows": "cl"}.get(platform.system(), "g++")
    return None if shutil.which(os.environ.get("CXX", default)) else "a C++ compiler"


def tune_for_training(accelerator: str, deterministic: bool) -> None:
    if accelerator == "cuda":
        products, convolutions = tf32_settings()  # convolutions use TF32 unless the user has said otherwise
        set_tf32("tf32" if products == "none" else products, convolutions)
        torch.backends.cudnn.benchmark = not deterministic
    else:
        _keep_freed_pages({M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1})


def tune_for_inference(accelerator: str) -> None:
    if accelerator == "cuda":
        set_tf32(*tf32_settings())  # nothing changes, except that Lightning can read a user's setting
    else:  # sizes vary from image to image, so the largest tensors still go back at once
        _keep_freed_pages({M_MMAP_THRESHOLD: 32 * 2**20, M_TRIM_THRESHOLD: 256 * 2**20})


def _keep_freed_pages(limits: dict[int, int]) -> None:
    """By default, glibc maps, zeroes and unmaps each large tensor anew."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in limits.items():
            ctypes.CDLL(None).mallopt(option, value)
