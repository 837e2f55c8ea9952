"""Fetches published files once, into the caches that PyTorch and Hugging Face already use."""

import http.client
import logging
import re
import urllib.parse
import urllib.request
from collections.abc import Sequence
from pathlib import Path

import torch
from filelock import FileLock
from tqdm import tqdm

from taskzoo.errors import UserError, import_extra
from taskzoo.io.files import atomic_write, file_hash, name_impostor

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30
# PyTorch's convention: `name-<first digits of the SHA-256>.pth`.
_HASH_IN_NAME = re.compile(r"-([0-9a-f]{8,})\.")


def fetch_url(url: str, *, what: str, advice: str) -> Path:
    """Return the file at `url` from the torch hub cache, downloading it first if it is not there."""
    path = Path(torch.hub.get_dir(), "checkpoints", Path(urllib.parse.urlparse(url).path).name)
    if path.is_file():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):  # one rank downloads, the others wait
            if not path.is_file():
                log.info("Downloading %s from %s", what, url)
                _download(url, path)
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", None) or error
        raise UserError(
            f"Could not download {what} from {url} ({cause}). A copy placed at {path} will be used. {advice}"
        ) from None
    return path


def _download(url: str, path: Path) -> None:
    # torch.hub.download_url_to_file has no timeout, and keeps a download that was cut off.
    request = urllib.request.Request(url, headers={"User-Agent": "taskzoo"})
    with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response, atomic_write(path) as partial:
        size = int(response.headers.get("Content-Length") or 0)
        bar = tqdm(total=size or None, unit="B", unit_scale=True, disable=None, leave=False)
        with partial.open("w+b") as file, bar:
            while block := response.read(2**20):
                bar.update(file.write(block))
            if file.tell() < size:
                raise OSError(f"the download was cut off after {file.tell():,} of {size:,} bytes")
            file.seek(0)
            if name_impostor(file.read(512)):
                raise OSError("the server sent a web page or a placeholder instead of the file")
        expected = _HASH_IN_NAME.search(path.name)
        if expected and not file_hash(partial).startswith(expected[1]):
            raise OSError("the file does not match the checksum in its name")


def fetch_hub(name: str, patterns: Sequence[str], ignore: Sequence[str] = ()) -> Path:
    """Return a folder with the files of the Hugging Face model `name` that match `patterns`.

    Without a connection, the copy from an earlier download is used.
    """
    name = name.removeprefix("hf:")
    hub = import_extra("huggingface_hub", "hub", f"hf:{name}")
    wanted = {"allow_patterns": list(patterns), "ignore_patterns": list(ignore) or None}
    try:
        return Path(hub.snapshot_download(name, **wanted))
    except Exception as error:  # its errors derive from OSError, ValueError and its HTTP client's own
        try:
            return Path(hub.snapshot_download(name, local_files_only=True, **wanted))
        except Exception:
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
            raise UserError(
                f"hf:{name} could not be fetched from Hugging Face and is not in its local cache ({cause}) "
                "Check the name and the connection, or name a folder that holds a copy."
            ) from None
