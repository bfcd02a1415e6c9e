"""Reads the host's own choice of package mirrors."""

import configparser
import os
import re
import tarfile
from contextlib import suppress
from pathlib import Path

from space.images.apt_sources import LISTS
from space.images.cache import stamp
from space.installation import decode_text
from space.linux import commands
from space.model.errors import HostError
from space.model.mirrors import URL_PATTERN, Mirrors
from space.settings import Settings

# Later ones override earlier ones.
_PIP_FILES = ("/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf")
_VARIABLES = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "NPM_CONFIG_REGISTRY", "npm_config_registry")

# In the default template: the sources that it was built from, and pip's own defaults.
_APT_SOURCES = ("./etc/apt/sources.list", f"./etc/apt/{LISTS}/")
_PIP_DEFAULTS = "./usr/lib/python3/dist-packages/pip/_internal/models/index.py"


def inputs() -> list[object]:
    """Returns the inputs of `discover`. Its result is valid until they change."""
    paths = (Path(name).expanduser() for name in (*_PIP_FILES, "~/.npmrc"))
    return [[stamp(path) for path in paths], [os.environ.get(name) for name in _VARIABLES]]


def discover(base_rootfs: Path) -> Mirrors:
    with tarfile.open(base_rootfs) as archive:
        texts = {
            member.name: content.read().decode(errors="replace")
            for member in archive
            if member.name.startswith((*_APT_SOURCES, _PIP_DEFAULTS))
            and (content := archive.extractfile(member))
        }
    default = re.search(
        r'PackageIndex\(\s*"(\S+?)/?",\s*file_storage_domain="(\S+?)"', texts.get(_PIP_DEFAULTS, "")
    )
    index, *extra = pip_indexes()
    sources = "\n".join(text for name, text in texts.items() if name.startswith(_APT_SOURCES))
    others = re.findall(r"https?://\S+", sources)
    if default and not index:
        index = f"{default[1]}/simple"
        others.append(f"https://{default[2]}")
    return Mirrors(pip=_usable([index, *extra]), npm=_usable([_npm_registry()]), others=_usable(others))


def with_defaults(settings: Settings, found: Mirrors) -> Settings:
    """Uses the host's mirrors where the operator named none."""
    return settings.model_copy(update={"package_mirrors": settings.package_mirrors or found})


def pip_indexes() -> list[str]:
    """Returns pip's main index, which may be empty, and then its extra ones."""
    parser = configparser.RawConfigParser(strict=False)
    for name in _PIP_FILES:
        with suppress(OSError, ValueError, configparser.Error):
            parser.read_string(decode_text(Path(name).expanduser().read_bytes()))
    sections = [parser[name] for name in ("global", "install") if name in parser]
    options = {key.replace("_", "-"): value for section in sections for key, value in section.items()}
    index = os.environ.get("PIP_INDEX_URL") or options.get("index-url", "")
    return [
        index.strip(),
        *(os.environ.get("PIP_EXTRA_INDEX_URL") or options.get("extra-index-url", "")).split(),
    ]


def _npm_registry() -> str:
    with suppress(HostError):
        if npm := commands.find("npm"):
            return commands.run([npm, "config", "get", "registry"], cwd=Path("/")).decode().strip()
    return ""


def _usable(urls: list[str]) -> list[str]:
    """Returns the valid URLs, without their logins."""
    bare = (re.sub(r"(?<=://)[^/]*@", "", url) for url in urls)
    return [url for url in dict.fromkeys(bare) if re.fullmatch(URL_PATTERN, url)][:64]
