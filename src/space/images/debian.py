"""Debian's packages, fetched the way the host's apt is set up to."""

import re
import shlex
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from space.images import apt_sources, fake_owners
from space.images.apt_sources import Sources
from space.images.cache import ArtifactCache
from space.installation import is_rootless
from space.linux.commands import Argv, run
from space.linux.hardware import architecture
from space.model.errors import HostError

SUITE = "trixie"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")

_BUILD_TIMEOUT_S = 3600


def debian_architecture() -> str:
    return {"x86_64": "amd64", "aarch64": "arm64"}[architecture()]


class Debian:
    def __init__(self, cache: ArtifactCache, mirror: str | None, suite: str = SUITE) -> None:
        self._cache = cache
        self._mirror = mirror
        self._suite = suite
        self._sources_lock = threading.Lock()
        self._cached_sources: Sources = {}

    def unpacked(self, what: str, packages: Sequence[str]) -> Path:
        """Returns a tree of these packages and their dependencies. Nothing in it is run or installed."""

        def build(tree: Path) -> None:
            self.bootstrap(
                tree, ["--variant=extract", "--format=directory", f"--include={','.join(packages)}"]
            )
            for name in ("bin", "lib", "lib64"):  # base-files would make these.
                if (tree / "usr" / name).exists() and not (tree / name).exists():
                    (tree / name).symlink_to(f"usr/{name}")

        inputs = [self._suite, architecture(), packages]
        return self._cache.get(f"packages-{packages[0]}", inputs, f"Downloading {what}", build)

    def bootstrap(self, target: Path, options: Argv) -> None:
        with tempfile.TemporaryDirectory(prefix=".scratch", dir=target.parent) as scratch:
            try:
                self._bootstrap(target, options, Path(scratch))
            except HostError as error:
                raise HostError(
                    apt_sources.without_logins(error.message),
                    hint=f"The mirror must carry Debian {self._suite}; "
                    "the debian_mirror setting names another.",
                ) from None

    def _bootstrap(self, target: Path, options: Argv, scratch: Path) -> None:
        (apt_options := scratch / "apt.conf").write_bytes(_host_apt_options())
        apt_sources.write(self._sources(), host := scratch / "host", host)
        hooks: list[str | Path] = []
        if "--variant=extract" not in options:
            apt_sources.write(self.guest_sources(), guest := scratch / "guest", Path("/etc/apt"))
            hooks.append(
                '--customize-hook=cd "$1/etc" && rm -f apt/apt.conf.d/99mmdebstrap resolv.conf hostname && '
                f"cp -R {shlex.quote(str(guest))}/. apt && chmod -R go+rX apt"
            )
            hooks += fake_owners.HOOKS if is_rootless() else ()
        # In namespaces of its own, so that no mount or process survives an interruption.
        argv: list[str | Path] = ["unshare", "--mount", "--pid", "--kill-child", "--mount-proc"]
        argv += fake_owners.MMDEBSTRAP if is_rootless() else ["mmdebstrap"]
        argv += ["--mode=root", f"--aptopt={apt_options}", f"--keyring={KEYRING}"]
        argv += ["--skip=check/signed-by", '--aptopt=APT::Sandbox::User "root"']
        argv += [*options, *hooks, self._suite, target, "-"]
        # The sources go by stdin, since a mirror's address may hold a password.
        sources = (host / "sources.list").read_bytes()
        run(argv, stdin=sources, env={"TMPDIR": str(scratch)}, timeout_s=_BUILD_TIMEOUT_S, name="mmdebstrap")

    def guest_sources(self) -> Sources:
        """Returns the host's sources where a guest can reach them, and Debian's defaults for the rest."""
        usable = {suite: apt_sources.for_guests(mirrors) for suite, mirrors in self._sources().items()}
        if all(usable.values()):
            return usable
        defaults = apt_sources.defaults(self._suite)
        return {suite: found for suite in usable if (found := usable[suite] or defaults.get(suite))}

    def _sources(self) -> Sources:
        with self._sources_lock:
            self._cached_sources = self._cached_sources or self._find_sources()
            return self._cached_sources

    def _find_sources(self) -> Sources:
        if self._mirror:
            if not (named := apt_sources.resolved(self._mirror)):
                raise HostError(f"the list {self._mirror} names no mirror")
            return {self._suite: named}
        if not (main := apt_sources.of_host("Debian")):
            run(["sh", "-c", "apt-get update || true"], timeout_s=600, name="apt-get update")
            main = apt_sources.of_host("Debian")
        if not main:  # As on Ubuntu.
            return apt_sources.defaults(self._suite)
        security = apt_sources.of_host("Debian-Security")
        return {self._suite: main} | ({f"{self._suite}-security": security} if security else {})


def _host_apt_options() -> bytes:
    """Returns apt's proxies, certificates and logins, but not its choice of indexes or languages."""
    dumped = run(["apt-config", "dump", "--no-empty", "Acquire"]).splitlines()
    kept = [line for line in dumped if not re.match(rb"Acquire::(IndexTargets|Languages|Compression)", line)]
    logins = run(
        ["apt-config", "shell", "netrc", "Dir::Etc::netrc/f", "netrcparts", "Dir::Etc::netrcparts/d"]
    )
    for name, _, path in (word.partition("=") for word in shlex.split(logins.decode())):
        kept.append(f'Dir::Etc::{name} "{path}";'.encode())
    return b"\n".join([*kept, b""])
