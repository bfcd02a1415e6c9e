"""The default template."""

import shlex
from pathlib import Path

from space.images.cache import ArtifactCache, source_digest
from space.images.debian import SUITE, Debian
from space.images.kernel import SCRIPTS
from space.linux import files
from space.linux.hardware import architecture
from space.model.limits import MIB
from space.model.template import DEFAULT_TEMPLATE, Manifest

TAGS = (f"{DEFAULT_TEMPLATE}:latest", "seed:latest")

# Raise it when a template that is already in the cache must be built again.
_REVISION = 2
_FINISH = SCRIPTS / "base.sh"
_OPTIONS = (
    "--variant=minbase",
    "--format=tar",
    "--include=bash,coreutils,procps,iproute2,curl,git,ca-certificates,sudo,netbase,"
    "python3,python-is-python3,python3-pip,python3-venv,"
    "adduser,jq,less,make,openssh-client,patch,ripgrep,rsync,unzip,wget,xz-utils",
    "--dpkgopt=force-unsafe-io",
    *(f"--dpkgopt=path-exclude=/usr/share/{what}/*" for what in ("man", "info", "locale", "doc")),
    "--dpkgopt=path-include=/usr/share/doc/*/copyright",
)


def build_base(cache: ArtifactCache, debian: Debian) -> tuple[Manifest, Path]:
    """Builds the default template. Returns its manifest and the tar of its root filesystem."""
    rootfs = cache.get(
        "template-base",
        [_REVISION, SUITE, architecture(), _OPTIONS, source_digest(_FINISH)],
        f"Building the template {DEFAULT_TEMPLATE} (Debian {SUITE}); this is the slow step",
        lambda tar: debian.bootstrap(
            tar, [*_OPTIONS, f'--customize-hook=sh {shlex.quote(str(_FINISH))} "$1"']
        ),
    )
    manifest = Manifest(
        version=1,
        architecture=architecture(),
        rootfs=files.digest_file(rootfs),
        # Room for the rounding to blocks, the inode tables and the journal.
        min_disk_mib=rootfs.stat().st_size * 5 // 4 // MIB + 48,
        env={"LANG": "C.UTF-8"},
        warm_up=["/bin/sh", "-c", "bash -c true; python3 -c pass"],
    )
    return manifest, rootfs
