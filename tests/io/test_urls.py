"""Data behind URLs: its secrets, its copy in the cache, and stores that fail."""

import base64
import os
import random
import string
import subprocess
import sys
import uuid

import fsspec
import numpy as np
import pytest
from filelock import FileLock

from taskzoo.errors import UserError
from taskzoo.io import cache, mirrors, urls
from taskzoo.io.files import OUTPUT_MARKER
from taskzoo.io.stores import Store
from tests.runs import ROOT, contents
from tests.stores import Files, Hub, as_new_process, node, serving  # noqa: F401

pytestmark = pytest.mark.usefixtures("node")
FILES = {"a.tar": b"a" * 3000, "cat/b c%.png": b"b" * 2000, "cat/deep/é.png": b"c" * 1000}


def write(folder, files=FILES):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def in_memory(files=FILES):
    url = f"memory://{uuid.uuid4().hex}/photos"
    fsspec.filesystem("memory").pipe({f"{url}/{name}": data for name, data in files.items()})
    return url


def fetched(url):
    url = urls.hide_secret(url)
    return mirrors.local_paths([url])[url]


def read_by_another_job(path):
    return FileLock(path.parents[1] / "other.reader")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:p@ss@host/a.tar?sig=x%2Fy&e=1", "https://***@host/a.tar?***"),
        ("https://token@host:8000/a", "https://***@host:8000/a"),
        ("s3://AKIA:ab/c+d@bucket/a", "s3://***@bucket/a"),
        ("http://host:8000/a@2x.png", None),
        ("hf://datasets/lab/photos@v2/train", None),
        ("abfss://container@account.dfs.core.windows.net/a", None),
        ("file:///c:/a@b", None),
        ("photos?/a:b@c", None),
    ],
)
def test_only_secrets_are_masked(url, shown):
    assert urls.hide_secret(url) == (shown or url)
    if shown:
        assert str(urls.with_secret(shown)) == url


def test_any_secret_is_masked_in_a_message_and_comes_back():
    draw = random.Random(0)
    for _ in range(100):
        password, query = (
            "".join(draw.choices(string.ascii_letters + "%+=&-_.:~", k=12)) + "z" for _ in "ab"
        )
        url = f"https://me:{password}@host/{draw.choice('ab')}.tar?{query}"
        message = f"403, url='{url}', at {url}."
        unknown = urls.without_secrets(message)
        assert str(urls.with_secret(urls.hide_secret(url))) == url  # also where only the secret differs
        assert not any(secret in unknown + urls.without_secrets(message) for secret in (password, query))


def test_a_masked_url_asks_for_its_secret():
    with pytest.raises(UserError, match="never saved. Type the whole URL again"):
        fetched("https://***@127.0.0.1:9/a.tar")


def test_a_copy_follows_its_store_and_leaves_unchanged_files_alone():
    url = in_memory(FILES | {f"run/{OUTPUT_MARKER}": b"", "run/preview.png": b"ours"})
    path = fetched(url)
    assert (path.name, contents(path)) == ("photos", FILES)
    assert urls.as_named(f"{path}: {path / 'a.tar'}") == f"{url}: {url}/a.tar"
    before = (path / "a.tar").stat().st_ctime_ns, mirrors.versions()
    as_new_process()
    memory = fsspec.filesystem("memory")
    memory.rm(f"{url}/cat/deep/é.png")
    memory.pipe(f"{url}/cat/b c%.png", b"B" * 2000)
    with read_by_another_job(path), pytest.raises(UserError, match="another job on this node still reads"):
        fetched(url)
    assert contents(path) == FILES
    assert contents(fetched(url)) == {"a.tar": FILES["a.tar"], "cat/b c%.png": b"B" * 2000}
    assert not (path / "cat/deep").exists()
    assert (path / "a.tar").stat().st_ctime_ns == before[0] and mirrors.versions() != before[1]


def test_a_url_may_name_a_file_some_files_or_a_part_of_another():
    url = in_memory({f"{split}-{number:02}.tar": bytes([number]) for split in "ab" for number in range(12)})
    assert fetched(f"{url}/a-03.tar").read_bytes() == b"\3"
    assert sorted(contents(fetched(f"{url}/b-{{08..10}}.tar"))) == ["b-08.tar", "b-09.tar", "b-10.tar"]
    assert sorted(contents(fetched(f"{url}/a-1*.tar"))) == ["a-10.tar", "a-11.tar"]
    for wrong in ("c-*.tar", "a-{10..12}.tar", "none"):
        with pytest.raises(UserError, match="Check the URL"):
            fetched(f"{url}/{wrong}")
    url = in_memory()
    paths = mirrors.local_paths([f"{url}/cat", url])
    assert paths[f"{url}/cat"] == paths[url] / "cat"  # or its files would be trained on too


def test_other_ranks_ask_the_store_only_if_their_node_lacks_rank_zeros_files(node, monkeypatch):  # noqa: F811
    url = in_memory()
    fetched(url)
    versions = mirrors.versions()
    as_new_process()
    fsspec.filesystem("memory").pipe(f"{url}/late.png", b"late")
    mirrors.fetch(versions)
    assert contents(fetched(url)) == FILES
    as_new_process()
    monkeypatch.setenv("TASKZOO_CACHE_DIR", str(node / "second"))
    with pytest.raises(UserError, match="has changed while the nodes were copying"):
        mirrors.fetch(versions)


@pytest.mark.parametrize("name", ["../../out.png", "a/..\\..\\out.png"])
def test_no_name_leads_out_of_the_cache(name, tmp_path):
    with pytest.raises(UserError, match="cannot be a file's name"):
        fetched(in_memory({name: b"x"}))
    assert not list(tmp_path.rglob("*out.png"))


def test_data_larger_than_the_cache_is_refused_before_any_download(node, monkeypatch):  # noqa: F811
    monkeypatch.setenv("TASKZOO_CACHE_GB", "0.00001")
    with pytest.raises(UserError, match=r"needs 1\.1e-05 GB.*Set TASKZOO_CACHE_GB=1 or more"):
        fetched(in_memory({"a.tar": bytes(11_000)}))
    with pytest.raises(UserError, match="other data in use takes"):
        mirrors.local_paths([in_memory(), in_memory()])
    assert not list(node.rglob("*.tar"))
    monkeypatch.setattr(cache, "FREE_BYTES_KEPT", 10**18)
    with pytest.raises(UserError, match="TASKZOO_CACHE_DIR to a larger disk"):
        fetched(in_memory({"a.tar": b"a"}))


def test_the_cache_evicts_a_copy_only_when_nobody_reads_it(monkeypatch, tmp_path):
    monkeypatch.setenv("TASKZOO_CACHE_GB", "0.00001")
    first, second = fetched(in_memory()), in_memory()
    as_new_process()
    os.utime(first.parents[1] / "size", (0, 0))
    with read_by_another_job(first):
        with pytest.raises(UserError, match="other data in use"):
            fetched(second)
        cache.cached_array([tmp_path], "large", lambda: np.zeros(5000, np.uint8))
        assert cache.find_array([tmp_path], "large") is None  # arrays and copies share the bound
    assert contents(first) == FILES
    assert contents(fetched(second)) == FILES and not first.exists()


def test_dropped_and_cut_off_downloads_are_repeated(tmp_path, caplog):
    with serving(Files, folder=write(tmp_path / "web/photos").parent) as server:
        url = f"http://{server.host}/photos"
        server.faults += [
            ("GET", "a.tar", "cut"),
            ("GET", "b%20c", "drop"),
            *[("GET", "deep/%C3", "cut")] * 3,
        ]
        with pytest.raises(UserError, match="Could not download cat/deep/é.png from .* in 3 attempts"):
            fetched(url)
        assert not list(tmp_path.glob("cache/**/é.png"))
        assert contents(fetched(url)) == FILES and not server.faults
    as_new_process()
    assert contents(fetched(url)) == FILES and "Using the copy that the cache has" in caplog.text


def test_a_short_download_that_the_client_misses_is_refused(monkeypatch):
    url = in_memory()
    monkeypatch.setattr(
        type(fsspec.filesystem("memory")), "get_file", lambda _, __, to, **___: open(to, "w").close()
    )
    with pytest.raises(UserError, match="0 bytes came, in place of"):
        fetched(url)


def test_the_server_gets_the_secrets_and_no_error_does(tmp_path):
    login = "Basic " + base64.b64encode(b"me:hunter22").decode()
    with serving(Files, folder=write(tmp_path / "web"), query="sig=a%2Fb%3D", authorization=login) as server:
        assert fetched(f"http://me:hunter22@{server.host}/a.tar?sig=a%2Fb%3D").read_bytes() == FILES["a.tar"]
        with pytest.raises(UserError, match="403.*Check your credentials") as refusal:
            fetched(f"http://me:hunter22@{server.host}/a.tar?sig=expired1")
    assert "hunter22" not in str(refusal.value) and "expired1" not in str(refusal.value)
    assert refusal.value.__context__ is None


@pytest.mark.parametrize(
    ("scheme", "package", "extra"), [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs"), ("az", "adlfs", "azure")]
)
def test_a_missing_package_is_named(scheme, package, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(
        UserError, match=rf"(?s)needs the '{extra}' extra.*{package}.*pip install '\.\[{extra}\]'"
    ):
        Store(f"{scheme}://bucket/photos")


@pytest.mark.parametrize("url", ["nope://a", "zip::memory://a", "memory://a::memory://b"])
def test_unknown_and_chained_urls_are_refused(url):
    with pytest.raises(UserError, match="cannot read this kind of URL"):
        Store(url)


@pytest.mark.slow
def test_a_data_set_on_the_hub(tmp_path, node):  # noqa: F811
    code = (
        "import sys; from taskzoo.io.mirrors import local_paths; print(*local_paths(sys.argv[1:]).values())"
    )
    with serving(Hub, folder=write(tmp_path / "hub")) as server:
        variables = {"HF_ENDPOINT": f"http://{server.host}", "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": ""}
        variables |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0"}

        def fetch(url):  # the client reads its endpoint when it is imported
            command = [sys.executable, "-c", code, url]
            return subprocess.run(
                command, env=os.environ | variables, cwd=ROOT, capture_output=True, text=True
            )

        server.faults.append(("GET", "resolve/main/a.tar", "cut"))
        done = fetch("hf://datasets/lab/photos")
        assert done.returncode == 0, done.stderr
        assert contents(node / done.stdout.strip()) == FILES and not server.faults
        assert "There is no file at hf://datasets/lab/other" in fetch("hf://datasets/lab/other").stderr
