"""Servers on loopback that stand for the places behind URLs, and that fail on request."""

import contextlib
import hashlib
import http.client
import json
import logging
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from taskzoo.io import cache, mirrors, stores, urls


def as_new_process():
    """Forget what this process has fetched, and let go of it."""
    for reading in cache._readings.values():
        reading.release()
    for table in (cache._readings, mirrors._fetched, urls._copies):
        table.clear()


@pytest.fixture
def node(tmp_path, monkeypatch):
    """An empty cache, no known secret, and no pauses between attempts."""
    monkeypatch.setenv("TASKZOO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv(urls.SECRETS_VARIABLE, "{}")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(stores, "PAUSES", (0, 0))
    yield tmp_path / "cache"
    as_new_process()


@contextlib.contextmanager
def serving(handler, **attributes):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    vars(server).update(attributes, requests=[], faults=[], host=f"127.0.0.1:{server.server_port}")
    server.handle_error = lambda *_: None
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


class Faulty(BaseHTTPRequestHandler):
    """Each of the server's `faults` is a method, a part of a path and a kind, and strikes one request."""

    def log_message(self, *_):
        pass

    def fault(self):
        self.server.requests.append((self.command, self.path))
        for fault in list(self.server.faults):
            if fault[0] == self.command and fault[1] in self.path:
                with contextlib.suppress(ValueError):
                    self.server.faults.remove(fault)
                    return fault[2]
        return None

    def answer(self, status, headers, body, fault=None):
        if fault == "drop":
            self.connection.shutdown(socket.SHUT_RDWR)
            return
        self.send_response_only(status)
        for name, value in ({"Content-Length": str(len(body))} | headers | {"Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)


class Files(Faulty, SimpleHTTPRequestHandler):
    """Python's own file server on `folder`, which wants the server's `query` and `authorization`, if it has them."""

    def __init__(self, request, address, server):
        SimpleHTTPRequestHandler.__init__(self, request, address, server, directory=server.folder)

    def do_GET(self):
        fault = self.fault()
        given = {"query": urlsplit(self.path).query, "authorization": self.headers["Authorization"]}
        if any(getattr(self.server, name, value) != value for name, value in given.items()):
            self.answer(403, {}, b"")
        elif fault:
            with open(self.translate_path(self.path), "rb") as file:
                self.answer(200, {}, file.read(), fault)
        else:
            getattr(SimpleHTTPRequestHandler, f"do_{self.command}")(self)

    do_HEAD = do_GET


class Hub(Faulty):
    """The few routes of Hugging Face's Hub that serve `folder` as the data set `lab/photos`."""

    def do_GET(self):
        fault, folder = self.fault(), self.server.folder
        path = unquote(urlsplit(self.path).path)
        if (name := path.removeprefix("/datasets/lab/photos/resolve/main/")) != path:
            body = (folder / name).read_bytes()
            first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            part = body[int(first) : int(last or len(body)) + 1]
            return self.answer(206 if "Range" in self.headers else 200, {}, part, fault)
        if (name := path.removeprefix("/api/datasets/lab/photos/tree/main")) != path:
            files = sorted((folder / name.strip("/")).iterdir())
            return self.answer(200, {}, json.dumps([self.entry(file) for file in files]).encode())
        if path.startswith("/api/datasets/lab/photos"):
            return self.answer(200, {}, json.dumps({"id": "lab/photos", "sha": "0" * 40}).encode())
        return self.answer(404, {"X-Error-Code": "RepoNotFound"}, b"")

    do_HEAD = do_GET

    def entry(self, file):
        contents = file.read_bytes() if file.is_file() else b""
        return {
            "type": "file" if file.is_file() else "directory",
            "path": file.relative_to(self.server.folder).as_posix(),
            "size": len(contents),
            "oid": hashlib.sha1(contents).hexdigest(),
        }


class Relay(Faulty):
    """Passes requests on to the loopback port `behind`. The fault "stall" sends half an upload, and waits."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        fault = self.fault()
        self.close_connection = True
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if fault == "drop":
            return self.answer(0, {}, b"", fault)
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.behind)) as connection:
            connection.request(
                self.command, self.path, body[: len(body) // 2] if fault == "stall" else body, headers
            )
            if fault == "stall":
                self.server.stalled.set()
                return self.rfile.read(1)  # until the client has gone
            response = connection.getresponse()
            kept = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
            return self.answer(response.status, kept, response.read(), fault)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET


@contextlib.contextmanager
def s3_server():
    """Yield a relay in front of moto's S3 server. Its `environment` sends a client there and nowhere else."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    try:
        with serving(Relay, behind=moto.get_host_and_port()[1], stalled=threading.Event()) as relay:
            relay.environment = {
                "AWS_ENDPOINT_URL": f"http://{relay.host}",
                "AWS_ENDPOINT_URL_S3": f"http://{relay.host}",
                "AWS_ACCESS_KEY_ID": "dummy",
                "AWS_SECRET_ACCESS_KEY": "dummy",
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_CONFIG_FILE": os.devnull,
                "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
                "no_proxy": "*",
            }
            yield relay
    finally:
        moto.stop()
