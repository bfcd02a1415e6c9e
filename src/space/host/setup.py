"""Makes a host ready. Each step is atomic and skipped once done, so set-up can be cut short and run again."""

import os
from contextlib import suppress
from pathlib import Path

import space.worker.runtimes
from space.host import keys, mirrors, packages, postgres
from space.host.terminal import Terminal
from space.images import base, system
from space.images.artifacts import Artifacts
from space.images.builder import IMAGES_SOURCE, ImageBuilder
from space.images.cache import source_digest
from space.images.catalog import Catalog, Environments, read_catalog
from space.images.templates import TemplateStore
from space.linux import files
from space.model.digests import digest_of
from space.model.errors import HostError, SpaceError
from space.model.mirrors import Mirrors
from space.settings import Settings
from space.tasks import in_background
from space.worker.runtimes import selection


def set_up(
    settings: Settings, terminal: Terminal, *, refresh: bool = False, is_cache_new: bool = False
) -> Catalog:
    """The caller holds the installation's lock. A container image brings a cache of its own."""
    installation = settings.installation
    os.environ.update(settings.proxies.variables)  # For apt, mmdebstrap and the downloads.
    packages.install(packages.missing(settings), terminal)
    keys.ensure(installation)
    if settings.has_own_database and not installation.database_dir.exists():
        with terminal.step("Creating the database"):
            postgres.initialize(installation)
    if not refresh and not is_cache_new and (catalog := current_catalog(settings)):
        return catalog
    with files.locked(installation.artifacts_lock):
        return _build(settings, terminal, refresh)


def _build(settings: Settings, terminal: Terminal, refresh: bool) -> Catalog:
    installation = settings.installation
    builder = ImageBuilder(settings, terminal.step)
    if refresh:
        builder.cache.clear()
    template = in_background(lambda: base.build_base(builder.cache, builder.debian))
    try:
        environments, unavailable = selection.select(builder)
    except Exception:
        template.exception()  # Waits, so that the build is not orphaned and the next run finds it done.
        raise
    manifest, rootfs = template.result()
    digest = TemplateStore(installation.templates_dir).add(manifest, rootfs)
    if not environments:
        raise HostError("\n  ".join(["no runtime works on this host:", *builder.notes]))
    for environment in environments:
        Environments(installation.environments_dir).add(environment)
    digests = [environment.digest for environment in environments]
    catalog = Catalog(
        version=1,
        recipe=_recipe(settings),
        environments=digests,
        unavailable=unavailable,
        notes=builder.notes,
        tags=dict.fromkeys(base.TAGS, digest),
        mirrors=Mirrors() if settings.package_mirrors else mirrors.discover(rootfs),
    )
    files.write_record(installation.catalog_file, catalog)
    return catalog


def current_catalog(settings: Settings) -> Catalog | None:
    """Returns the catalog, or None if set-up has work to do."""
    installation = settings.installation
    if not installation.catalog_file.exists():
        return None
    try:
        catalog = read_catalog(installation)
    except files.DamagedRecord:
        return None
    with suppress(SpaceError):
        for digest in catalog.environments:
            Artifacts(installation.artifacts_dir).check(
                Environments(installation.environments_dir).get(digest)
            )
        if catalog.recipe == _recipe(settings) and all(
            map(TemplateStore(installation.templates_dir).has, catalog.tags.values())
        ):
            return catalog
    return None


def _recipe(settings: Settings) -> str:
    sources = source_digest(IMAGES_SOURCE, system.AGENT_SOURCE, Path(space.worker.runtimes.__file__).parent)
    return digest_of(
        [sources, selection.conditions(settings), not settings.package_mirrors and mirrors.inputs()]
    )
