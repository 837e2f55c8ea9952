"""Reads weights files without running code from them."""

import collections
import glob
import itertools
import pickletools
import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from taskzoo.errors import UserError
from taskzoo.io.downloads import fetch_hub
from taskzoo.io.files import name_impostor, unreadable
from taskzoo.io.nvidia_pickles import is_nvidia_pickle, read_nvidia_pickle
from taskzoo.io.pickles import safe_globals

PREFIXES = ("module.", "model.")
#: Other copies of a repository's weights, which are fetched only if it has no plain ones.
HUB_VARIANTS = tuple(f"*.{variant}{end}*" for variant in ("fp16", "bf16", "non_ema") for end in ".-")
HUB_UNUSED = ("*training_args*", "onnx/*", "openvino/*")
#: Formats that are not read, by how their files begin.
OTHER_FORMATS = {
    rb"\x89HDF\r\n": "an HDF5 file, as Keras saves",
    rb"\x93NUMPY": "a NumPy array",
    rb"GGUF": "a GGUF file",
    rb".{4}TFL3": "a TensorFlow Lite model",
    rb"\x08[\x01-\x20][\x12\x3a]": "an ONNX model",
    rb"[\x81-\x8f][\xa1-\xbf]\w": "a MessagePack file, as Flax saves",
    rb"\(dp\d+\n|\}q[\x00\x01]": "a plain pickle",
}
ARCHIVES = rb"\x1f\x8b\x08|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!|.{257}ustar"
#: Before torch 1.6, a file was this many pickles and then the tensors' bytes.
LEGACY_PICKLES = 5
_AGAIN = "Download or copy it again."
_RESAVE = "If you trust it, load it yourself and save only its tensors: torch.save(model.state_dict(), FILE)."
_READABLE = "taskzoo reads PyTorch and safetensors files"


@dataclass(frozen=True)
class WeightsFile:
    """A file's contents on the CPU. For a folder, `contents` is empty."""

    path: Path
    contents: dict[str, Any]
    metadata: dict[str, str] = field(default_factory=dict)

    def tensors(self, *wrappers: str) -> dict[str, Tensor]:
        """Return the state dict under the first of `wrappers` that holds one, or else the bare one.

        Wrapper prefixes are stripped and half precision is widened to float32.
        """
        for candidate in (*map(self.contents.get, wrappers), self.contents):
            if isinstance(candidate, Mapping):
                state = {str(key): value for key, value in candidate.items() if isinstance(value, Tensor)}
                if state:
                    return {key: _widened(value) for key, value in strip_prefixes(state).items()}
        return {}


def _widened(tensor: Tensor) -> Tensor:
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return tensor.detach().float() if is_narrow else tensor.detach()


def strip_prefixes(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Remove what `torch.compile` adds to any key, and what DDP or Lightning add to all of them."""
    stripped = {re.sub(r"(?<![^.])_orig_mod\.", "", key): value for key, value in state.items()}
    while stripped and any(all(key.startswith(prefix) for key in stripped) for prefix in PREFIXES):
        stripped = {key.partition(".")[2]: value for key, value in stripped.items()}
    return stripped


def read_weights(source: str | Path, verify: bool = False, bare_as: str | None = None) -> WeightsFile:
    """Read a torch, safetensors or NVIDIA file, or locate a folder, `hf:owner/name` or `hf:owner/name/file`.

    `verify` first checks the checksums inside a torch file, which `torch.load` does not. A file of one bare
    tensor is refused, unless `bare_as` gives that tensor a name.
    """
    path = _from_hub(str(source)[3:]) if str(source).startswith("hf:") else Path(source).expanduser()
    try:
        if path.is_dir():
            return WeightsFile(path, {})
        with path.open("rb") as file:
            start = file.read(4096)
    except OSError as error:
        raise UserError(str(unreadable(path, error))) from None
    # A safetensors file begins with the length of its header, which is far below 2**32.
    if start[4:9] == b"\0\0\0\0{":
        return _read_safetensors(path)
    if cause := name_impostor(start):
        raise UserError(f"{path}: {cause}.")
    if start.startswith(b"PK"):
        _check_archive(path, verify)
    elif not start.startswith(b"\x80"):
        raise UserError(f"{path}: {_name_other_format(start)}")
    elif is_nvidia_pickle(start):
        return WeightsFile(path, read_nvidia_pickle(path))
    return WeightsFile(path, _read_torch(path, start.startswith(b"PK"), bare_as))


def _name_other_format(start: bytes) -> str:
    if re.match(ARCHIVES, start, re.DOTALL):
        return (
            "it is a compressed file or an archive, not a weights file. Unpack it and name the file inside."
        )
    for pattern, name in OTHER_FORMATS.items():
        if re.match(pattern, start, re.DOTALL):
            return f"it is {name}, which is not supported: {_READABLE}."
    if re.fullmatch(rb"[^\0-\x08]{9,}", start):
        return "it is text, not a PyTorch or safetensors file. Name the file that holds the weights."
    return "it is not a PyTorch or safetensors file: its format is another, or its start is cut off."


def _from_hub(name: str) -> Path:
    parts = name.strip("/").split("/", 2)
    repository = "/".join(parts[:2])
    if len(parts) == 3:
        path = fetch_hub(repository, [glob.escape(parts[2])]) / parts[2]
        if not path.is_file():
            raise UserError(f"hf:{repository} has no file {parts[2]}.")
        return path
    formats = (["*.safetensors"], ["*.bin", "*.pt", "*.pth", "*.ckpt"])
    for variants, patterns in itertools.product((HUB_VARIANTS, ()), formats):
        folder = fetch_hub(repository, ["*.json", *patterns], [*variants, *HUB_UNUSED])
        if any(any(folder.rglob(pattern)) for pattern in patterns):
            return folder
    raise UserError(f"hf:{name} holds no PyTorch or safetensors weights.")


def _read_safetensors(path: Path) -> WeightsFile:
    try:
        with safe_open(path, framework="pt", device="cpu") as file:
            # They are copied, as mapped tensors would change or crash when the file is overwritten.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            return WeightsFile(path, tensors, dict(file.metadata() or {}))
    except Exception as error:  # the library raises a bare Exception subclass
        if kind := re.search(r"unknown variant `(\w+)`|[Dd]type not understood: (\w+)", str(error)):
            raise UserError(
                f"{path}: it holds tensors of the type {kind[1] or kind[2]}, which is not supported. "
                "Save them as float32, float16 or bfloat16."
            ) from None
        raise UserError(f"{path}: this safetensors file is cut off or damaged ({error}). {_AGAIN}") from None


def _check_archive(path: Path, verify: bool) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()}
            # torch.serialization.set_crc32_options(False) writes zeros in place of checksums.
            has_checksums = any(entry.CRC for entry in archive.infolist())
            damaged = archive.testzip() if verify and has_checksums else None
    except Exception:  # a damaged directory fails in many ways
        raise UserError(f"{path}: the file is cut off or damaged. {_AGAIN}") from None
    if damaged:
        raise UserError(f"{path}: the file is damaged: the checksum of its part {damaged} does not match.")
    if "constants.pkl" in names:
        raise UserError(
            f"{path}: it is a TorchScript archive, which holds code, so it is never opened. If you trust it, "
            "save its weights alone: torch.save(torch.jit.load(FILE).state_dict(), NEW_FILE)."
        )
    if all(name.endswith(".npy") for name in archive.namelist()):
        raise UserError(f"{path}: it is a NumPy .npz file, which is not supported: {_READABLE}.")
    if "data.pkl" not in names:
        raise UserError(
            f"{path}: it is a zip archive, not a weights file. Unpack it and name the file inside."
        )


def _read_torch(path: Path, is_archive: bool, bare_as: str | None) -> dict[str, Any]:
    try:
        # The file is opened here, because torch.load treats a path that ends in .safetensors as that format.
        with (
            path.open("rb") as file,
            torch.serialization.safe_globals(safe_globals()),
            warnings.catch_warnings(action="ignore"),
        ):
            contents = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # damaged bytes make the unpickler raise nearly anything
        raise UserError(f"{path}: {_explain(path, error, is_archive)}") from None
    if isinstance(contents, Tensor) and bare_as:
        return {bare_as: contents}
    if isinstance(contents, Tensor):
        raise UserError(f"{path}: it holds one bare tensor, not a network's weights.")
    if not isinstance(contents, dict):
        raise UserError(f"{path}: it holds a {type(contents).__name__}, not a dict of weights.")
    return contents


def _explain(path: Path, error: Exception, is_archive: bool) -> str:
    # A file that ends inside the name of one of torch's own functions looks like a call to an unknown one.
    if (named := re.search(r"GLOBAL (\S+)", str(error))) and not _ends_in_name(path):
        return f"loading it would run code ({named[1]}), so it is refused. {_RESAVE}"
    if "Unsupported operand 149" in str(error):  # the FRAME opcode, which opens protocols 4 and 5
        return (
            f"it is a kind of pickle that cannot be loaded without the risk that it would run code. {_RESAVE}"
        )
    if "not plain data" in str(error):
        return f"{error}. {_RESAVE}"
    if isinstance(error, MemoryError) or "allocate memory" in str(error):
        return "it asks for more memory than there is, so it is damaged or too large for this machine."
    if not (is_archive or isinstance(error, EOFError)) and _after_pickles(path, 1) == b"":
        return f"it is a plain pickle, which is not supported. {_RESAVE}"
    has_unread_opcode = (
        "Unsupported operand" in str(error) and _after_pickles(path, LEGACY_PICKLES) is not None
    )
    if _matches_checksums(path) if is_archive else has_unread_opcode:
        return f"the file is whole, but it holds objects that are not supported. {_RESAVE}"
    return f"the file is {'damaged' if is_archive else 'cut off or damaged'}. {_AGAIN}"


def _after_pickles(path: Path, count: int) -> bytes | None:
    """Return the byte after `count` whole pickles, or None if there are fewer. Their opcodes are never run."""
    with path.open("rb") as file:
        try:
            for _ in range(count):
                collections.deque(pickletools.genops(file), maxlen=0)
        except (ValueError, MemoryError):  # a damaged length may be any number
            return None
        return file.read(1)


def _matches_checksums(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # a damaged entry fails in many ways
        return False


def _ends_in_name(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 64))
        return re.search(rb"c[\w.]*(\n\w*)?\Z", file.read()) is not None
