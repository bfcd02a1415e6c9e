"""The guest system: the Debian packages of its kernel and agent, and those of the default template."""

import gzip
import re
import tarfile
from collections.abc import Iterator
from email.parser import HeaderParser
from pathlib import Path

from cyclonedx.model.bom import Bom, BomMetaData
from cyclonedx.model.component import Component, ComponentType
from packageurl import PackageURL

from space import __version__
from space.images import base
from space.images.builder import ImageBuilder
from space.images.debian import SUITE
from space.model.errors import HostError


def bill(builder: ImageBuilder) -> Bom:
    """Builds the bill from set-up's cache, which this fills if needed."""
    manifest, rootfs = base.build_base(builder.cache, builder.debian)
    parts = {
        ("system", __version__): set(_unpacked(builder.guest_packages)),
        ("template-base", manifest.rootfs): set(_installed(rootfs)),
    }
    root = Component(name="space-guest", version=__version__, type=ComponentType.PLATFORM, bom_ref="guest")
    bom = Bom(metadata=BomMetaData(component=root))
    components = {purl: _component(purl) for purls in parts.values() for purl in purls}
    bom.components.update(components.values())
    for (name, version), purls in parts.items():
        part = Component(name=name, version=version, type=ComponentType.OPERATING_SYSTEM, bom_ref=name)
        bom.components.add(part)
        bom.register_dependency(root, [part])
        bom.register_dependency(part, [components[purl] for purl in purls])
    return bom


def _unpacked(tree: Path) -> Iterator[PackageURL]:
    """Nothing in it was installed, so dpkg has no record. Each changelog names a source package."""
    for directory in (tree / "usr/share/doc").iterdir():
        if not (directory / "copyright").exists():  # No package's own, as `perl` is only perl-base's.
            continue
        changelogs = [directory / name for name in ("changelog.Debian.gz", "changelog.gz")]
        first_lines = (_first_line(path) for path in changelogs if path.exists())
        if not (match := re.match(r"(\S+) \((\S+)\) ", next(first_lines, ""))):
            raise HostError(f"no changelog in {directory} says which version it is")
        yield _purl(match[1], match[2], arch="source")


def _first_line(path: Path) -> str:
    with gzip.open(path, "rt", errors="replace") as file:
        return file.readline()


def _installed(rootfs: Path) -> Iterator[PackageURL]:
    with tarfile.open(rootfs) as tar:
        if not (status := tar.extractfile("./var/lib/dpkg/status")):
            raise HostError(f"{rootfs} has no record of its packages")
        paragraphs = status.read().decode(errors="replace").strip().split("\n\n")
    for package in map(HeaderParser().parsestr, paragraphs):
        # Scanners find Debian's advisories by the source package, which they take from `upstream`.
        upstream = re.sub(r" \((.*)\)", r"@\1", package["Source"] or "")
        yield _purl(package["Package"], package["Version"], arch=package["Architecture"], upstream=upstream)


def _purl(name: str, version: str, **qualifiers: str) -> PackageURL:
    return PackageURL("deb", "debian", name, version, qualifiers | {"distro": SUITE})


def _component(purl: PackageURL) -> Component:
    return Component(name=purl.name, version=purl.version, purl=purl, bom_ref=str(purl))
