"""A URL as the user gave it, with its options, and what may be shown of them."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote

S3_SCHEMES = ("s3", "s3a")

_LINK = re.compile(
    # A password may hold any character, but "host:22/a@b" has none.
    r"(?P<scheme>[A-Za-z][\w+.-]*)://(?P<user>[^/:@]*:(?!\d+/)[^@]*@(?:[^/@]*@)*|[^/@]*@)?(?P<host>[^/?]*)(?P<path>.*)",
    re.S,
)
_SECRET_NAME = re.compile("key|secret|token|pass|sas|credential|connection_string|auth|cookie", re.I)


@dataclass(frozen=True, repr=False)
class ParsedUrl:
    """All of a URL but its path. A chain's other links, as in "zip://a::s3://b/c.zip", are `before` and `after`."""

    scheme: str
    host: str
    user: str = ""
    query: str = ""
    before: str = ""
    after: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str, options: Mapping[str, Any]) -> "tuple[ParsedUrl, str] | None":
        """Split a URL into its path and all the rest. Returns None if the text is not a URL."""
        chain = re.fullmatch(r"((?:\w+::)*)(.*?)(::\w+(?:::|://).*)?", text, re.S)
        link = chain and _LINK.fullmatch(chain[2])
        if not chain or not link:
            return None
        scheme = link["scheme"].lower()
        path, mark, query = (link["path"], "", "") if scheme in S3_SCHEMES else link["path"].partition("?")
        return cls(scheme, link["host"], link["user"] or "", mark + query, chain[1], chain[3] or "", options), path

    def link(self, parts: tuple[str, ...]) -> str:
        """The full URL, to pass to fsspec. It may hold credentials, so never show it."""
        return "/".join([f"{self.scheme}://{self.user}{self.host}", *parts]) + self.query

    def show(self, parts: tuple[str, ...]) -> str:
        user = "" if self._is_secret_user else self.user
        rest = ParsedUrl.parse(self.after[2:], {})
        after = f"::{rest[0].show(())}{rest[1]}" if rest else self.after
        return self.before + "/".join([f"{self.scheme}://{user}{self.host}", *parts]) + after

    @property
    def _is_secret_user(self) -> bool:
        return ":" in self.user or self.scheme.startswith("http")  # Otherwise it is a name, as in container@account.

    def redact(self, text: str) -> str:
        """Another library's message, without any credential that it repeats."""
        for secret in sorted(set(self._secrets()), key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) > 3 else text
        return text

    def _secrets(self) -> Iterator[str]:
        if self._is_secret_user:
            yield from (self.user[:-1], password := self.user[:-1].partition(":")[2], unquote(password))
        yield from (self.query, *(value for _, value in parse_qsl(self.query[1:])))
        if rest := ParsedUrl.parse(self.after[2:], {}):
            yield from rest[0]._secrets()
        yield from _secrets_in(self.options, secret=False)
        names = (name for name in os.environ if name.startswith(("AWS_", "AZURE_", "FSSPEC_")))
        yield from (os.environ[name] for name in names if _SECRET_NAME.search(name))


def _secrets_in(value: object, *, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets_in(item, secret=secret or bool(_SECRET_NAME.search(str(key))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in(item, secret=secret)
    elif isinstance(value, str) and secret:
        yield value
    # The URL of an endpoint or a proxy may hold credentials too.
    elif isinstance(value, str) and (inner := ParsedUrl.parse(value, {})):
        yield from inner[0]._secrets()
