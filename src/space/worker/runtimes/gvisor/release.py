"""Where gVisor's programs come from. Each source gives a directory with `runsc` at its top."""

import datetime
import re
from collections.abc import Callable
from pathlib import Path

from space.images import downloads, programs
from space.images.builder import ImageBuilder
from space.linux import hardware
from space.model.digests import digest_of
from space.model.errors import HostError

VERSION = "20261109.0"
SHA512 = {
    "x86_64": "1a6b8f74c37b4931ef473f67ec1f601690855bedc52ac709f2fac965c69677aa"
    "0426ef44598d8eee1aed72cfdb9df87a2a5f352cb3348880fc61a7732bc10f2a",
    "aarch64": "411f2d6f7f98a93643725ce9933ff67a7f96f884c2317be3e2b579b976ceb540"
    "65bd1d4292a9d61de38da1940ef21b7e41070127874086b7992fb7b5e7a85897",
}

_OLD_AFTER = datetime.timedelta(days=180)
_PROGRAMS = re.compile(r"runsc|gvisor-bin/\w[\w.-]*")


def sources(builder: ImageBuilder) -> list[Callable[[], Path]]:
    """Returns the sources to try, the best first."""
    settings = builder.settings
    if directory := settings.gvisor_dir:
        return [lambda: builder.copied("gvisor", directory, _name_for)]
    official = [lambda: _official(builder, url.get_secret_value())] if (url := settings.gvisor_url) else []
    return [*official, lambda: _from_debian(builder)]


def date_of(version: str) -> str | None:
    """Returns the release's date as YYYYMMDD. A build from source may have none."""
    dated = re.search(r"(?<=[-~])20\d{6}\b", version)
    return dated[0] if dated else None


def advice_on(version: str, today: datetime.date) -> list[str]:
    if not (date := date_of(version)) or date > f"{today - _OLD_AFTER:%Y%m%d}":
        return []
    return [
        f"gVisor {version} is over {_OLD_AFTER.days} days old and lacks later security fixes; "
        "upgrade Space, or name a later release in gvisor_url or gvisor_dir, and run `space setup --refresh`"
    ]


def _official(builder: ImageBuilder, release: str) -> Path:
    architecture = hardware.architecture()
    url = f"{release}/{architecture}/gvisor.tar.bz2"
    ours = SHA512[architecture] if release.endswith(f"/{VERSION}") else None
    if pinned := builder.settings.gvisor_sha512 or ours:
        return _download(builder, url, pinned)
    try:
        if not (listed := re.match(r"[0-9a-f]{128}\b", downloads.read_text(f"{url}.sha512"))):
            raise HostError("gvisor.tar.bz2.sha512 holds no sum")
        downloaded = _download(builder, url, listed[0])
    except HostError as error:
        for earlier in builder.cache.entries("download-gvisor"):
            if (earlier / "source").read_text() == digest_of(url):
                builder.notes.append(f"using an earlier download of gVisor: {error.message}")
                return earlier / "programs"
        raise
    builder.notes.append("gVisor was checked only against the sum published with it; gvisor_sha512 pins one")
    return downloaded


def _download(builder: ImageBuilder, url: str, sha512: str) -> Path:
    def download(target: Path) -> None:
        target.mkdir()
        (target / "source").write_text(digest_of(url))
        downloads.unpack_programs(url, f"sha512:{sha512}", _name_for, target / "programs")

    return builder.cache.get("download-gvisor", [url, sha512], "Downloading gVisor", download) / "programs"


def _name_for(path: str) -> str | None:
    return path if _PROGRAMS.fullmatch(path) else None


def _from_debian(builder: ImageBuilder) -> Path:
    return builder.derive("gVisor", builder.debian.unpacked("Debian's gVisor", ["runsc"]), _extract_runsc)


def _extract_runsc(packages: Path, target: Path) -> None:
    programs.copy_out(packages, "/usr/bin/runsc", target / "runsc")
