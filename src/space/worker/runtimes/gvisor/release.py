"""Where gVisor's programs come from. Each source gives a directory with `runsc` at its top."""

import datetime
import re
from collections.abc import Callable
from pathlib import Path

from space.images import downloads, programs
from space.images.workshop import Workshop
from space.linux import hardware
from space.model.digests import digest_of
from space.model.errors import HostError

_OLD_AFTER = datetime.timedelta(days=180)
_PROGRAMS = re.compile(r"runsc|gvisor-bin/\w[\w.-]*")


def sources(workshop: Workshop) -> list[Callable[[], Path]]:
    """The best first."""
    settings = workshop.settings
    if directory := settings.gvisor_dir:
        return [lambda: workshop.copied("gvisor", directory, _name_for)]
    official = [lambda: _official(workshop, url.get_secret_value())] if (url := settings.gvisor_url) else []
    return [*official, lambda: _debians(workshop)]


def advice_on(version: str, today: datetime.date) -> list[str]:
    dated = re.search(r"(?<=[-~])20\d{6}\b", version)
    if not dated or dated[0] > f"{today - _OLD_AFTER:%Y%m%d}":
        return []
    return [
        f"gVisor {version} is over {_OLD_AFTER.days} days old and lacks later security fixes; "
        "`space setup --refresh` fetches the current release, or gvisor_dir names a copy of it"
    ]


def _official(workshop: Workshop, releases: str) -> Path:
    url = f"{releases}/{hardware.architecture()}/gvisor.tar.bz2"

    try:
        if not (listed := re.match(r"[0-9a-f]{128}\b", downloads.read_text(f"{url}.sha512"))):
            raise HostError("gvisor.tar.bz2.sha512 holds no sum")

        def download(target: Path) -> None:
            target.mkdir()
            (target / "source").write_text(digest_of(url))
            downloads.unpack_programs(url, f"sha512:{listed[0]}", _name_for, target / "programs")

        step = "Downloading gVisor's current release"
        return workshop.cache.get("download-gvisor", [url, listed[0]], step, download) / "programs"
    except HostError as error:
        for earlier in workshop.cache.entries("download-gvisor"):
            if (earlier / "source").read_text() == digest_of(url):
                workshop.notes.append(f"using an earlier download of gVisor: {error.message}")
                return earlier / "programs"
        raise


def _name_for(path: str) -> str | None:
    return path if _PROGRAMS.fullmatch(path) else None


def _debians(workshop: Workshop) -> Path:
    return workshop.derive("gVisor", workshop.debian.unpacked("Debian's gVisor", ["runsc"]), _lift)


def _lift(packages: Path, target: Path) -> None:
    programs.copy_out(packages, "/usr/bin/runsc", target / "runsc")
