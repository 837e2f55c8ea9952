"""Lists, reads and writes the files behind a URL through fsspec, and tries again where a connection fails."""

import errno
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from taskzoo.errors import UserError, import_extra
from taskzoo.io.files import atomic_write
from taskzoo.io.urls import MASK, NUMBER_RANGE, split_pattern, with_secret, without_secrets

T = TypeVar("T")

#: By scheme: the package that fsspec needs for it, and our extra that brings that.
PACKAGES = {
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("adlfs", "azure")),
    "hf": ("huggingface_hub", "hub"),
}
#: These list a whole tree at once, and replace an object only when its upload is complete.
OBJECT_STORES = ("s3fs", "gcsfs", "adlfs")
#: The first of these that a listing has tells a file from an earlier one of its size.
VERSION_FIELDS = ("md5Hash", "ETag", "etag", "blob_id", "Last-Modified", "mtime", "modify", "created")
#: Seconds before each further attempt.
PAUSES = (1, 2, 4, 8)
SILENCE_SECONDS = 60
CONNECTIONS = 8
MOST_NUMBERED = 100_000
UPLOAD_SUFFIX = ".uploading"

_SIGNATURE_LETTERS = 8  # a shorter part of a secret would match ordinary words


class Unreachable(UserError):
    """A store has failed in a way that may pass."""


class Stored(NamedTuple):
    """One file in a store."""

    path: str
    size: int
    version: str


class Store:
    """The file or folder at a URL from `hide_secret`. Whatever fails is a UserError without the secret."""

    def __init__(self, hidden: str) -> None:
        self.url = hidden
        self._whole, self._pattern = split_pattern(with_secret(hidden))
        self._package = PACKAGES.get(self._whole.scheme, ("", ""))[0]
        self._is_web = self._whole.scheme in ("http", "https")
        if self._package:
            import_extra(*PACKAGES[self._whole.scheme], f"A {self._whole.scheme}:// URL")
        self._system, root = self._retried("open", self._open)
        self._root: str = root if self._is_web else root.rstrip("/")

    def _open(self) -> tuple[Any, str]:
        import fsspec  # here, since most commands need none of it

        url = self._whole
        if url.scheme not in fsspec.available_protocols() or "::" in url.login + url.place:
            raise UserError(f"{self.url}: taskzoo cannot read this kind of URL. Use s3, gs, az, hf or https.")
        options: dict[str, Any] = {}
        if self._is_web:
            import aiohttp

            # By default it gives up after five minutes, however well a download is going.
            timeout = aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
            options = {"encoded": True, "client_kwargs": {"timeout": timeout, "trust_env": True}}
            url = url._replace(place=quote(url.place, safe="%/:@[]+,=~"), query="")
        elif self._package == "s3fs":
            options = {"max_concurrency": 2}  # each part of each file takes 50 MB of memory
            if url.login:
                options["key"], options["secret"] = map(unquote, url.login.split(":", 1))
            url = url._replace(login="")
        elif self._package == "adlfs" and url.query:
            options = {"sas_token": url.query}
            url = url._replace(query="")
        if url.query or (url.login and self._package):
            raise UserError(f"{self.url}: such a URL takes no password or query. Log in as its own tools do.")
        # A new one, which remembers no listing and reads today's environment.
        system, root = fsspec.core.url_to_fs(str(url), skip_instance_cache=True, **options)
        return system, root

    def files(self) -> dict[str, Stored]:
        """Return every file by its name below the URL, sorted. A URL of one file gives it under the name ""."""
        self._system.invalidate_cache()
        if numbers := NUMBER_RANGE.search(self._pattern):
            found = self._numbered(numbers)
        elif self._package in OBJECT_STORES:
            found = list(self._retried("list", lambda: self._system.find(self._root, detail=True)).values())
        else:
            found = self._walk()
        files = {}
        for info in found:
            if info["name"].endswith("/"):  # consoles make these, to show empty folders
                continue
            name = self._name_of(info["name"])
            if self._pattern and not (numbers or fnmatchcase(name.partition("/")[0], self._pattern)):
                continue
            if info["size"] is None:
                raise UserError(f"{self.url}: the server does not give the size of {name or 'this file'}.")
            version = next((info[field] for field in VERSION_FIELDS if info.get(field)), "")
            files[name] = Stored(info["name"], int(info["size"]), str(version))
        return dict(sorted(files.items()))

    def _name_of(self, path: str) -> str:
        """A store's names are anybody's text, and must not lead out of the folder that they are copied to."""
        name = path.removeprefix(self._root)
        parts = [
            part for part in (unquote(name) if self._is_web else name).split("/") if part not in ("", ".")
        ]
        if any(map(_may_lead_out, parts)):
            raise UserError(f"{self.url} holds {name!r}, which cannot be a file's name. Rename or remove it.")
        return "/".join(parts)

    def _numbered(self, numbers: re.Match[str]) -> list[Mapping[str, Any]]:
        """Web servers often list nothing, so each name is asked for."""
        first, last = numbers.groups()
        if not 0 <= int(last) - int(first) < MOST_NUMBERED:
            raise UserError(
                f"{self.url}: {numbers[0]} must count upwards, over at most {MOST_NUMBERED:,} files."
            )
        names = (
            self._pattern.replace(numbers[0], str(each).zfill(len(first)))
            for each in range(int(first), int(last) + 1)
        )
        with ThreadPool(CONNECTIONS) as pool:
            return pool.map(
                self._info, [f"{self._root}/{quote(name) if self._is_web else name}" for name in names]
            )

    def _info(self, path: str) -> Mapping[str, Any]:
        action = f"find {path.removeprefix(self._root).lstrip('/')} in" if path != self._root else "find"
        return {**self._retried(action, lambda: self._system.info(self._signed(path))), "name": path}

    def _walk(self) -> list[Mapping[str, Any]]:
        """fsspec's own walk passes over a folder that it fails to list, and the data would shrink unnoticed."""
        if not (self._is_web or self._retried("find", lambda: self._exists(self._root))):
            return []
        top = self._info(self._root)
        if top["type"] != "directory" and top.get("mimetype") != "text/html":
            return [top]
        found = list(self._below(f"{self._root.rstrip('/')}/"))
        if not self._is_web:
            return found
        with ThreadPool(CONNECTIONS) as pool:
            return pool.map(self._info, [info["name"] for info in found])

    def _exists(self, path: str) -> bool:
        try:
            self._system.info(path)
        except FileNotFoundError:
            return False
        return True

    def _below(self, folder: str) -> Iterator[Mapping[str, Any]]:
        for info in self._retried("list", lambda: self._system.ls(folder, detail=True)):
            name = info["name"].removeprefix(folder)
            # An index page also links to itself, to its other orders and to its parent.
            if self._is_web and (name == info["name"] or re.search(r"[?#:]|(^|/)\.*/|^\.*$", name)):
                continue
            if info["type"] == "directory" or (info.get("islink") and os.path.isdir(info["name"])):
                yield from self._below(f"{info['name'].rstrip('/')}/")
            else:
                yield info

    def _signed(self, path: str) -> str:
        return f"{path}?{self._whole.query}" if self._is_web and self._whole.query else path

    def download(self, file: Stored, target: Path, advance: Callable[[int], object] = int) -> None:
        """Copy `file` to `target`, which is whole or untouched. `advance` is told of the bytes as they come."""
        from fsspec.callbacks import Callback

        def attempt() -> None:
            counter = Callback()
            counted = 0

            def count(**_: object) -> None:
                nonlocal counted
                advance(counter.value - counted)
                counted = counter.value

            counter.call = count
            try:
                with atomic_write(target, durable=file.size > 2**20) as partial:
                    self._system.get_file(self._signed(file.path), str(partial), callback=counter)
                    if (size := partial.stat().st_size) != file.size:
                        raise OSError(f"{size:,} bytes came, in place of {file.size:,}")
            except Exception:
                advance(-counted)
                raise
            advance(file.size - counted)

        name = self._name_of(file.path)
        self._retried(f"download {name} from" if name else "download", attempt)

    def read(self, name: str) -> bytes | None:
        """Return the contents of a small file, or None if there is none."""

        def attempt() -> bytes | None:
            self._system.invalidate_cache()
            try:
                return bytes(self._system.cat_file(f"{self._root}/{name}"))
            except FileNotFoundError:
                return None

        return self._retried(f"read {name} from", attempt)

    def upload(self, source: Path, name: str) -> None:
        """Copy `source` to `name`. Whenever this fails or is killed, what was there before stays whole."""
        system = self._system
        target = f"{self._root}/{name}"
        is_atomic = self._package in OBJECT_STORES
        folder, _, last = target.rpartition("/")
        partial = target if is_atomic else f"{folder}/.{last}{UPLOAD_SUFFIX}"

        def attempt() -> None:
            if not is_atomic:
                system.makedirs(folder, exist_ok=True)
            system.put_file(str(source), partial)
            if (size := system.size(partial)) != source.stat().st_size:
                raise OSError(f"{size:,} bytes arrived, in place of {source.stat().st_size:,}")
            if not is_atomic:
                system.mv(partial, target)

        self._retried(f"copy {name} to", attempt)

    def remove(self, name: str) -> None:
        path = f"{self._root}/{name}"
        self._retried(f"remove {name} from", lambda: self._exists(path) and self._system.rm_file(path))

    def _retried(self, action: str, attempt: Callable[[], T]) -> T:
        pauses = iter(PAUSES)
        while True:
            try:
                return attempt()
            except UserError:
                raise
            except Exception as error:  # each store's client has errors of its own
                # fsspec reports every failure of a web server as a missing file.
                is_disguised = self._is_web and isinstance(error, FileNotFoundError)
                failure = (is_disguised and error.__cause__) or error
                lasting = _lasting_cause(failure)
                if lasting is None and (pause := next(pauses, None)) is not None:
                    time.sleep(pause)
                    continue
                cause = self._in_words(failure)
            # Out here, as the client's error must not be chained to ours: it may hold the secret.
            if lasting:
                raise UserError(f"Could not {action} {self.url} ({cause}). {lasting}")
            raise Unreachable(
                f"Could not {action} {self.url} in {len(PAUSES) + 1} attempts ({cause}). Check the connection."
            )

    def _in_words(self, error: BaseException) -> str:
        text = without_secrets(f"{type(error).__name__}: {error}".strip(": \n").partition("\n")[0])
        values = [each.partition("=")[2] for each in self._whole.query.split("&")]
        for secret in (*self._whole.login.split(":", 1), *values):
            for spelling in (secret, unquote(secret)) if len(secret) >= _SIGNATURE_LETTERS else ():
                text = text.replace(spelling, MASK)
        return text


def _lasting_cause(error: BaseException) -> str | None:
    """Return the advice for a failure that another attempt would not mend."""
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, ImportError):
        return "Install the package that it names."
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
        return "Free some disk space."
    if isinstance(error, PermissionError) or status in (401, 403) or "Credentials" in type(error).__name__:
        return "Check your credentials and their rights."
    return "Check the URL." if isinstance(error, FileNotFoundError) or status in (404, 410) else None


def _may_lead_out(part: str) -> bool:
    has_drive = os.name == "nt" and ":" in part
    return ".." in part.split("\\") or part.startswith("\\") or "\0" in part or has_drive
