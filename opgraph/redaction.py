"""Removes credentials from the URIs in a text, so that the text may be shown or stored."""

import re
from urllib.parse import unquote

_AFTER_SCHEME = re.compile(r"""(?<=\w):/[^\s'"]+""")
"""One slash is enough, since `pathlib` turns `s3://bucket` into `s3:/bucket`."""
_PASSWORD = re.compile(r"(?:(?<=:/)|(?<=://))([^:@/?]*:(?:[^?]*|[^/=]*))@")
_TOKEN_AS_USER = re.compile(r"(?<=://)([^/?]*)@")
_HARMLESS_OPTION = re.compile(r"(region|scheme|endpoint_override)=(\w|[.:/\[\]-]|%3[Aa]|%2[Ff])*")


def shown_uri(uri: str) -> str:
    """The URI without its user and password. Of its query, only what names the server remains."""
    uri = _PASSWORD.sub("", uri, count=1)
    if not uri.startswith("abfs"):  # Azure writes the container's name where a user would be
        uri = _TOKEN_AS_USER.sub("", uri, count=1)
    path, _, query = uri.partition("#")[0].partition("?")
    kept = "&".join(filter(_HARMLESS_OPTION.fullmatch, query.split("&")))
    return f"{path}?{kept}" if kept else path


def without_secrets(text: str, uri: str = "") -> str:
    """The text with each URI as `shown_uri` gives it. The secrets of `uri` are also removed where
    they stand alone, as they may in the message of a library that has parsed it."""
    if uri:
        text = text.replace(uri, shown_uri(uri))
        for secret in _secrets_of(uri):
            text = text.replace(secret, "...").replace(unquote(secret), "...")

    def shown(match: re.Match[str]) -> str:
        scheme = "abfs" if text.endswith(("abfs", "abfss"), 0, match.start()) else ""
        return shown_uri(scheme + match[0]).removeprefix(scheme)

    return _AFTER_SCHEME.sub(shown, text)


def _secrets_of(uri: str) -> list[str]:
    """Short values, such as `true`, are left: removing them would garble a message."""
    options = [x for x in uri.partition("?")[2].split("&") if not _HARMLESS_OPTION.fullmatch(x)]
    found = [option.split("=", 1)[-1] for option in options]
    if password := _PASSWORD.search(uri):
        found += password[1].split(":", 1)
    return [secret for secret in found if len(secret) > 5]
