"""Where Debian's packages come from: for the host's apt, and for a guest's, which has only the network."""

import re
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from space.installation import decode_text
from space.linux.commands import run

LISTS = "mirrors"
"""The directory, beside sources.list, of the mirror lists that it names."""

_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_MIRROR_LIST = re.compile(r"mirror(?:\+([^:]+))?:(.*)")
_HELPER = "/usr/lib/apt/apt-helper"
_TIMEOUT_S = 600


@dataclass(frozen=True)
class Mirror:
    url: str
    metadata: str = ""
    """The mirror's priority and limits, as in apt-transport-mirror(1)."""

    @property
    def is_for_guests(self) -> bool:
        parts = urlsplit(self.url)
        name = parts.hostname or "localhost"
        with suppress(ValueError):
            if (address := ip_address(name)).is_loopback or address.is_unspecified:
                return False
        return parts.scheme in ("http", "https") and name.rpartition(".")[2] != "localhost"


Sources = Mapping[str, list[Mirror]]
"""The mirrors of each suite."""


def without_logins(text: str) -> str:
    return _LOGIN.sub("", text)


def of_host(label: str) -> list[Mirror]:
    """Returns the host's first archive with this label that guests can use too, or else its first."""
    listed = run(["apt-get", "indextargets", "--format", "$(REPO_URI)", f"Label: {label}"]).decode()
    first: list[Mirror] = []
    for uri in dict.fromkeys(listed.splitlines()):
        if not uri.startswith("cdrom:"):  # An installer's disc has too few packages.
            if for_guests(mirrors := resolved(uri)):
                return mirrors
            first = first or mirrors
    return first


def resolved(uri: str) -> list[Mirror]:
    """Returns the mirrors that a source's address stands for."""
    found = [Mirror(uri)]
    if named := _MIRROR_LIST.fullmatch(uri):
        scheme = named[1] or "http"
        lines = (line.strip() for line in _fetch(f"{scheme}:{named[2].rstrip('/')}").splitlines())
        found = [Mirror(*line.split(maxsplit=1)) for line in lines if line and not line.startswith("#")]
        if scheme not in ("file", "copy"):  # As in apt, a list from the network cannot name the host's files.
            found = [mirror for mirror in found if not mirror.url.startswith(("file:", "copy:"))]
    # With file:, dpkg would look for each package inside the new root.
    return [replace(mirror, url=re.sub("^file:", "copy:", mirror.url)) for mirror in found]


def for_guests(mirrors: Iterable[Mirror]) -> list[Mirror]:
    """Returns the mirrors that guests can reach, without logins; none if they lack indexes or packages."""
    found = [replace(mirror, url=without_logins(mirror.url)) for mirror in mirrors if mirror.is_for_guests]
    return found if any("type:" not in mirror.metadata for mirror in found) else []


def defaults(suite: str) -> Sources:
    """Returns Debian's default sources, as mmdebstrap knows them. This downloads nothing."""
    options = [
        "--mode=root",
        "--variant=custom",
        "--format=null",
        "--skip=update,check/signed-by,chroot/mount",
    ]
    show = '--setup-hook=cat "$1/etc/apt/sources.list" >"$LISTED"'
    with tempfile.NamedTemporaryFile("r") as listed:
        argv = ["unshare", "--mount", "mmdebstrap", *options, show, suite, "/dev/null"]
        run(argv, env={"LISTED": listed.name}, timeout_s=_TIMEOUT_S, name="mmdebstrap")
        return {name: [Mirror(url)] for url, name in re.findall(r"(\S+://\S+) (\S+)", listed.read())}


def write(sources: Sources, directory: Path, seen_as: Path) -> None:
    """Makes sources.list and its mirror lists, for an apt that will find `directory` at `seen_as`."""
    directory.mkdir()
    lines = []
    for suite, mirrors in sources.items():
        uri = mirrors[0].url
        if len(mirrors) > 1:
            (directory / LISTS).mkdir(exist_ok=True)
            listed = (f"{mirror.url}\t{mirror.metadata}".strip() for mirror in mirrors)
            (directory / LISTS / f"{suite}.list").write_text("".join(f"{line}\n" for line in listed))
            uri = f"mirror+file:{quote(str(seen_as))}/{LISTS}/{suite}.list"
        lines.append(f"deb {uri} {suite} main\n")
    (directory / "sources.list").write_text("".join(lines))


def _fetch(url: str) -> str:
    """Fetches through apt, for its proxies, logins and decompression."""
    parts = urlsplit(url)
    if parts.scheme in ("file", "copy"):
        return decode_text(run([_HELPER, "cat-file", unquote(parts.path)]))
    with tempfile.TemporaryDirectory() as scratch:
        target, options = Path(scratch, f"list{Path(parts.path).suffix}"), ["-oAPT::Sandbox::User=root"]
        if parts.username:  # In a file, since anyone can read a process's arguments.
            login = f"login {unquote(parts.username)} password {unquote(parts.password or '')}"
            (netrc := Path(scratch, "netrc")).write_text(f"machine {without_logins(url)} {login}\n")
            options.append(f"-oDir::Etc::netrc={netrc}")
        run([_HELPER, *options, "download-file", without_logins(url), target], timeout_s=_TIMEOUT_S)
        return decode_text(run([_HELPER, "cat-file", target]))
