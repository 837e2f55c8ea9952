"""What this machine offers, and the choices that `auto` makes from it."""

import ctypes
import importlib.util
import logging
import os
import platform
import shutil

import torch

from taskzoo.errors import UserError

log = logging.getLogger(__name__)

PRECISIONS = {
    **dict.fromkeys(("32", "32-true", "fp32"), "32"),
    **dict.fromkeys(("bf16", "bf16-mixed"), "bf16"),
    **dict.fromkeys(("16", "16-mixed", "fp16"), "16"),
}
DTYPES = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4  # glibc's malloc.h


def choose_accelerator(asked: str) -> str:
    if asked in ("gpu", "cuda") and not torch.cuda.is_available():
        raise UserError(
            f"trainer.accelerator={asked}, but torch finds no GPU here. Use trainer.accelerator=cpu."
        )
    return "cuda" if asked != "cpu" and torch.cuda.is_available() else "cpu"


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
    if accelerator == "cuda" and max(devices) >= present:
        raise UserError(f"trainer.devices={asked}, but this machine has {present} GPU(s). Ask for no more.")
    return devices


def has_bf16(accelerator: str) -> bool:
    """Whether bf16 is arithmetic of the hardware's own; emulated, it is slower than float32."""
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
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
        torch.backends.cudnn.benchmark = not deterministic
    else:
        _keep_freed_pages({M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1})


def tune_for_inference(accelerator: str) -> None:
    if accelerator != "cuda":  # sizes vary from image to image, so the largest tensors still go back at once
        _keep_freed_pages({M_MMAP_THRESHOLD: 32 * 2**20, M_TRIM_THRESHOLD: 256 * 2**20})


def _keep_freed_pages(limits: dict[int, int]) -> None:
    """By default, glibc maps, zeroes and unmaps each large tensor anew."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in limits.items():
            ctypes.CDLL(None).mallopt(option, value)
