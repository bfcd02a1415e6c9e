"""The Python package, with its dependencies as they are locked."""

from collections.abc import Iterator
from importlib.metadata import distribution
from tomllib import loads

from cyclonedx.model.bom import Bom, BomMetaData
from cyclonedx.model.component import Component, ComponentType
from cyclonedx.model.license import LicenseExpression
from packageurl import PackageURL
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from space import __version__
from tools import ROOT, licences, locks


def bill() -> Bom:
    project = loads((ROOT / "pyproject.toml").read_text())["project"]
    root = _component(project["name"], __version__, project["license"], ComponentType.APPLICATION)
    components = {
        name: _component(name, version, licences.licence_of(distribution(name)), ComponentType.LIBRARY)
        for name, version in locks.versions(locks.RUNTIME).items()
    }
    bom = Bom(metadata=BomMetaData(component=root), components=components.values())
    waiting = [(root, Requirement(text)) for text in project["dependencies"]]
    seen = set()
    while waiting:
        parent, requirement = waiting.pop()
        child = components[canonicalize_name(requirement.name)]
        bom.register_dependency(parent, [child])
        for extra in ("", *requirement.extras):
            if (child.name, extra) not in seen:
                seen.add((child.name, extra))
                waiting += [(child, needed) for needed in _requirements(child.name, extra, components)]
    return bom


def _requirements(name: str, extra: str, locked: dict[str, Component]) -> Iterator[Requirement]:
    for needed in map(Requirement, distribution(name).requires or []):
        applies = not needed.marker or needed.marker.evaluate({"extra": extra})
        if applies and canonicalize_name(needed.name) in locked:
            yield needed


def _component(name: str, version: str, licence: str | None, kind: ComponentType) -> Component:
    purl = PackageURL("pypi", name=name, version=version)
    licenses = [LicenseExpression(licence)] if licence else []
    return Component(name=name, version=version, type=kind, purl=purl, bom_ref=str(purl), licenses=licenses)
