"""A service's `volumes`. No sandbox sees the user's machine, so a bind mount gets a copy."""

import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from space.integrations.environments.values import Section

SHARED_DIRECTORY = "/srv/space/shared"
"""A bind mount's source below this is a new directory of the sandbox that runs Docker."""

_WINDOWS_DRIVE = re.compile(r"[A-Za-z]:[\\/]")
_MODES = {"ro", "rw", "z", "Z", "nocopy", "cached", "delegated", "consistent"}


@dataclass(frozen=True)
class Mount:
    settings: dict[str, Any]
    """Compose's long form. It lacks `source` if there is a `local` one."""
    local: Path | None = None


def read_mounts(service: Section, directory: Path) -> list[Mount]:
    by_target = {}
    for at, entry in enumerate(service.items("volumes")):
        section = service.adopt(_long_form(entry) if isinstance(entry, str) else entry, f"volumes.{at}")
        if not (target := section.text("target")):
            raise section.invalid("target", "given")
        by_target[posixpath.normpath(target)] = _read_mount(section, directory)
    return list(by_target.values())


def _long_form(text: str) -> dict[str, Any]:
    drive = text[:2] if _WINDOWS_DRIVE.match(text) and ":/" in text[2:] else ""
    source, *rest = text.removeprefix(drive).split(":", 2)
    if not rest:
        return {"type": "volume", "target": source}
    modes = set(rest[1].split(",")) if rest[1:] else set()
    return {
        "type": "bind" if drive or source.startswith((".", "/", "~")) else "volume",
        "source": drive + source,
        "target": rest[0],
        "read_only": "ro" in modes,
        **({"volume": {"nocopy": True}} if "nocopy" in modes else {}),
        **dict.fromkeys(modes - _MODES, True),
    }


def _read_mount(section: Section, directory: Path) -> Mount:
    settings = section.take_all(("type", "target", "read_only", "volume", "tmpfs"))
    source, kind = section.text("source"), settings.get("type")
    section.take("consistency")  # A hint about speed on macOS.
    if kind in ("volume", "tmpfs"):
        return Mount(settings | ({"source": source} if source else {}))
    if kind != "bind":
        section.refuse("type", "it must be bind, volume or tmpfs")
        return Mount(settings)
    if not source:
        raise section.invalid("source", "given")
    options = section.section("bind")
    options.take("selinux")
    may_be_missing = "create_host_path" not in options or options.flag("create_host_path")
    if (shared := posixpath.normpath(source)).startswith(f"{SHARED_DIRECTORY}/"):
        return Mount(settings | {"source": shared})
    local = Path(os.path.realpath(directory / source))
    if not source.startswith("..") and (source[0] == "~" or not local.is_relative_to(directory.resolve())):
        section.refuse("source", "a path outside the project")
    elif not (local.is_file() or local.is_dir() or (may_be_missing and not local.exists())):
        section.refuse("source", "neither a file nor a directory")
    return Mount(settings, local)
