"""URLs as text, and their secrets, which stay in the environment while everything else sees `***`."""

import itertools
import json
import os
import re
from pathlib import Path
from typing import NamedTuple, TypeGuard

from taskzoo.errors import UserError

#: Holds each URL with a secret by its masked form. The other ranks and a sweep's jobs inherit it.
SECRETS_VARIABLE = "TASKZOO_URL_SECRETS"
MASK = "***"
NUMBER_RANGE = re.compile(r"\{([0-9]+)\.\.([0-9]+)\}")

_SCHEME = r"[A-Za-z][\w+.-]+(?:::\w+)*"
# A password may hold `/`, as AWS's do, and `@`. In `host:80/a@b` there is none.
_PASSWORD = r"[^/:\[\s]*:(?!\d+/|/)[^@\s]*(?:@[^/@\s]*)*"
# A lone name before the host is a token on the web, and a container or a user anywhere else.
_LOGIN = rf"{_PASSWORD}|\*\*\*\d*|(?:(?<=http://)|(?<=https://))[^/?\s]+"
_URL = re.compile(rf"({_SCHEME})://(?:({_LOGIN})@)?([^?]*)(?:\?(.*))?", re.DOTALL)
_IN_TEXT = re.compile(rf"({_SCHEME}://(?:(?:{_LOGIN})@)?[^?\s]*(?:\?[^\s'\"]*[^\s'\".,:)\]])?)")

_LISTED = re.compile(rf"{_SCHEME}://[^'\",?\]]*(?:\?(?:(?!,\s*{_SCHEME}://)[^'\"\]])*)?")

#: By the path of a copy that this process reads, its URL.
_copies: dict[str, str] = {}


class Url(NamedTuple):
    scheme: str
    login: str
    place: str
    query: str

    @classmethod
    def of(cls, text: str) -> "Url":
        match = _URL.fullmatch(text)
        assert match is not None
        return cls(*match.groups(""))

    def __str__(self) -> str:
        login = self.login and f"{self.login}@"
        return f"{self.scheme}://{login}{self.place}{self.query and f'?{self.query}'}"

    def masked(self, mask: str = MASK) -> "Url":
        return self._replace(login=self.login and mask, query=self.query and mask)

    @property
    def is_masked(self) -> bool:
        return all(not each or each.startswith(MASK) for each in (self.login, self.query))


def is_url(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and _URL.fullmatch(value) is not None


def split_pattern(url: Url) -> tuple[Url, str]:
    """Take off a last part such as `train-*.tar` or `train-{000..099}.tar`, which picks files in a folder."""
    folder, _, name = url.place.rpartition("/")
    is_pattern = folder and ("*" in name or NUMBER_RANGE.search(name))
    return (url._replace(place=folder), name) if is_pattern else (url, "")


def note_copy(url: str, path: Path) -> None:
    _copies[str(path)] = url


def as_named(text: str | Path) -> str:
    """Return a path or a message with the URLs that the user knows, in place of their copies' paths."""
    text = str(text)
    for path, url in sorted(_copies.items()):
        folder = str(split_pattern(Url.of(url))[0]._replace(query="")).rstrip("/")
        text = _copies.get(text) or text.replace(f"{path}{os.sep}", f"{folder}/").replace(path, url)
    return text


def _secrets() -> dict[str, str]:
    return dict(json.loads(os.environ.get(SECRETS_VARIABLE, "{}")))


def hide_secret(text: str) -> str:
    """Return a URL with `***` for its login and its query, which `with_secret` gives back. Other text stays."""
    if not is_url(text) or (url := Url.of(text)).is_masked:
        return text
    known = _secrets()
    # Two files may differ in their queries alone.
    masks = itertools.chain([MASK], (f"{MASK}{number}" for number in itertools.count(2)))
    hidden = next(each for mask in masks if known.get(each := str(url.masked(mask)), text) == text)
    os.environ[SECRETS_VARIABLE] = json.dumps(known | {hidden: text})
    return hidden


def hide_secrets(typed: str) -> str:
    """Apply `hide_secret` to a typed value, which may be quoted, or a list of URLs."""
    if is_url(typed) and not re.search(f",\\s*{_SCHEME}://", typed):
        return hide_secret(typed)
    return _LISTED.sub(lambda match: hide_secret(match[0]), typed)


def with_secret(hidden: str) -> Url:
    url = Url.of(_secrets().get(hidden, hidden))
    if (url.login or url.query) and url.is_masked:
        raise UserError(
            f"{hidden} had a password or a query, which is never saved. Type the whole URL again."
        )
    return url


def joined(hidden: str, name: str) -> str:
    """Return the URL of `name` inside a folder."""
    url = with_secret(hidden)
    return hide_secret(str(url._replace(place=f"{url.place.rstrip('/')}/{name}")))


def without_known_secrets(text: str) -> str:
    """Mask the secrets that `hide_secret` has met, wherever `text` repeats them."""
    for hidden, whole in sorted(_secrets().items(), key=lambda pair: -len(pair[1])):
        url, masked = Url.of(whole), Url.of(hidden)
        text = text.replace(whole, hidden)
        text = text.replace(f"{url.login}@", f"{masked.login}@") if url.login else text
        text = text.replace(f"?{url.query}", f"?{masked.query}") if url.query else text
    return text


def without_secrets(text: str) -> str:
    """Mask every URL in a message. A library may have spelt ours otherwise, or been sent on to a signed one."""

    def mask(match: re.Match[str]) -> str:
        url = Url.of(match[1])
        return str(url if url.is_masked else url.masked())

    return _IN_TEXT.sub(mask, without_known_secrets(text)) if "://" in text or "@" in text else text
