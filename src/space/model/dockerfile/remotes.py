"""The URLs and git repositories that ADD takes. No refusal shows one, since it may hold a password."""

import re
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from space.model.dockerfile import paths
from space.model.dockerfile.steps import Download, GitCheckout
from space.model.dockerfile.words import boolean, check_size
from space.model.errors import InvalidRequest
from space.model.text import printable

MAX_URL_BYTES = 8192

_REMOTE = re.compile(r"(https?|git|ssh)://|[A-Za-z0-9_-]+@[A-Za-z0-9.-]+:")
_REF_PREFIXES = {"ref": "", "branch": "refs/heads/", "tag": "refs/tags/"}


def is_remote(source: str) -> bool:
    return bool(_REMOTE.match(source))


def remote(source: str, checksum: str, keeps_git_directory: bool) -> Download | GitCheckout:
    if not source.startswith(("http://", "https://", "git://")):
        raise InvalidRequest("ADD of a git repository over SSH is not supported: use its https:// URL")
    check_size(source, "a URL", MAX_URL_BYTES)
    try:
        url = urlsplit(source)
    except ValueError:
        raise InvalidRequest("the URL is malformed") from None
    if not url.hostname:
        raise InvalidRequest("the URL names no host")
    if url.scheme == "git" or url.path.endswith(".git"):
        return _checkout(url, checksum, keeps_git_directory)
    if checksum and not re.fullmatch("sha256:[0-9a-f]{64}", checksum):
        raise InvalidRequest("--checksum of a URL must be sha256: and 64 hexadecimal digits")
    name = unquote(url.path).rstrip("/").rpartition("/")[2]
    is_usable = name not in ("", ".", "..") and "\0" not in name
    return Download(source, name if is_usable else "__unnamed__", checksum.removeprefix("sha256:"))


def _checkout(url: SplitResult, checksum: str, keeps_git_directory: bool) -> GitCheckout:
    """Parses a git URL. Its options are written `#REF:DIRECTORY`, or as a query."""
    ref, _, directory = unquote(url.fragment).partition(":")
    options = {"ref": ref, "subdir": directory, "checksum": checksum}
    switches = {"keep-git-dir": keeps_git_directory, "submodules": True, "fetch-by-commit": False}
    for key, value in parse_qsl(url.query, keep_blank_values=True):
        if key in switches:
            switches[key] = boolean(key, value or "true")
            continue
        if key in _REF_PREFIXES:
            key, value = "ref", _REF_PREFIXES[key] + value.removeprefix(_REF_PREFIXES[key])
        if (key := "checksum" if key == "commit" else key) not in options:
            raise InvalidRequest(f"'{printable(key, 60)}' in a git URL's query is not supported")
        if options[key] not in ("", value):
            raise InvalidRequest(f"the repository's {key} is given twice")
        options[key] = value
    if not re.fullmatch("[0-9a-f]{0,64}", options["checksum"]):
        raise InvalidRequest("--checksum of a git repository must be a commit's hash, or its start")
    if options["ref"].startswith("-") or "\0" in options["ref"] + options["subdir"]:
        raise InvalidRequest("the repository's ref or directory is malformed")
    return GitCheckout(
        url._replace(query="", fragment="").geturl(),
        options["ref"] or (options["checksum"] if switches["fetch-by-commit"] else ""),
        paths.source(options["subdir"] or "."),
        options["checksum"],
        switches["keep-git-dir"],
        switches["submodules"],
    )
