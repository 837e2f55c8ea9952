"""Downloads from a server on loopback and from a stand-in for the Hugging Face hub."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from taskzoo.errors import UserError
from taskzoo.io.downloads import fetch_url
from taskzoo.io.tensor_files import read_weights
from tests.image_forms import HTML_PAGE

BODY = b"weights" * 100
NAME = f"net-{hashlib.sha256(BODY).hexdigest()[:8]}.pth"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        kind = self.path.split("/")[1]
        body = {"html": HTML_PAGE, "altered": BODY[::-1]}.get(kind, BODY)
        self.send_response(404 if kind == "missing" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:99] if kind == "cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_file_is_downloaded_once(server, tmp_path):
    for _ in range(2):
        path = fetch_url(f"{server.url}/good/{NAME}", what="a net", advice="")
        assert path == tmp_path / "hub" / "checkpoints" / NAME and path.read_bytes() == BODY
    assert len(server.asked) == 1


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("missing", "Not Found"), ("cut", "cut off"), ("html", "web page"), ("altered", "checksum")],
)
def test_a_failed_download_is_explained_and_not_kept(kind, cause, server, tmp_path):
    with pytest.raises(UserError, match=rf"download a net.*{cause}.*Set x=0\.$"):
        fetch_url(f"{server.url}/{kind}/{NAME}", what="a net", advice="Set x=0.")
    assert not list(tmp_path.rglob("*.pth"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for `snapshot_download`, with the library's own matching of patterns."""
    library = pytest.importorskip("huggingface_hub")
    remote = []

    def snapshot_download(name, allow_patterns, ignore_patterns, local_files_only=False):
        folder = tmp_path / name
        if local_files_only and folder.is_dir():
            return folder
        if not remote:
            raise ConnectionError("no route")
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        for file in library.utils.filter_repo_objects(remote, **patterns):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            torch.save({"weight": torch.ones(1)}, folder / file)
        return folder

    monkeypatch.setattr(library, "snapshot_download", snapshot_download)
    return remote


@pytest.mark.parametrize(
    ("needed", "others"),
    [
        (["config.json", "unet/w.safetensors"], ["unet/w.bin", "unet/w.fp16.safetensors", "a.png", "run.py"]),
        (["config.json", "w.bin"], ["w.fp16.bin", "training_args.bin", "w.msgpack"]),
        (["config.json", "w.fp16.safetensors"], ["w.fp16.bin"]),
    ],
)
def test_only_what_is_needed_comes_from_the_hub_and_then_works_offline(needed, others, hub):
    hub += needed + others
    folder = read_weights("hf:owner/name").path
    assert sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*.*")) == needed
    hub.clear()
    assert read_weights("hf:owner/name").path == folder
    with pytest.raises(UserError, match="hf:owner/other could not be fetched.*no route"):
        read_weights("hf:owner/other")


def test_one_file_of_a_hub_model(hub):
    hub += ["config.json", "x4/net.pth"]
    assert list(read_weights("hf:owner/name/x4/net.pth").tensors()) == ["weight"]
    with pytest.raises(UserError, match="hf:owner/name has no file x2.pth"):
        read_weights("hf:owner/name/x2.pth")
