"""Where Firecracker's programs come from."""

import re
from pathlib import Path

from space.images import downloads
from space.images.builder import ImageBuilder
from space.linux import hardware
from space.linux.commands import run
from space.model.errors import HostError

# Its vsock device hangs after a pause. Space uses none.
VERSION = "1.16.1"
SNAPSHOT_VERSION = "10.0.0"
EARLIER_SNAPSHOT_VERSIONS = ("9.0.0",)
"""Each restores with the programs of its own environment, so the calls to them must suit 1.15.1 too."""
SHA256 = {
    "x86_64": "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6",
    "aarch64": "8d0e69f6d6f9a1724551f607f18504052c16c1828ee3d4d7b6e6c73380871e0e",
}

_HINT = "The firecracker_dir setting names a directory with the release's firecracker and jailer."


def programs(builder: ImageBuilder) -> Path:
    """Returns a directory that holds `firecracker` and `jailer`."""
    settings = builder.settings
    if settings.firecracker_dir:
        return builder.copied("firecracker", settings.firecracker_dir, _name_for)
    if not settings.firecracker_url:
        raise HostError("its download is turned off.", hint=_HINT)
    architecture = hardware.architecture()
    url = (
        f"{settings.firecracker_url.get_secret_value()}/v{VERSION}/firecracker-v{VERSION}-{architecture}.tgz"
    )
    digest = f"sha256:{SHA256[architecture]}"
    try:
        return builder.cache.get(
            "download-firecracker",
            digest,
            f"Downloading Firecracker {VERSION}",
            lambda target: downloads.unpack_programs(url, digest, _name_for, target),
        )
    except HostError as error:
        raise HostError(f"{error.message}.", hint=f"`space setup --refresh` tries again. {_HINT}") from None


def version_of(directory: Path) -> str:
    if missing := [name for name in ("firecracker", "jailer") if not (directory / name).is_file()]:
        raise HostError(f"its directory has no {missing[0]}.", hint=_HINT)

    def read_version(program: str, option: str) -> str:
        # Alone in a root, as under the jailer: a program that needs libraries fails here.
        output = run(["chroot", directory, f"/{program}", option], name=f"{program} {option}")
        return "".join(re.findall(r"\bv(\d\S+)", output.decode(errors="replace"))[:1])

    version = read_version("firecracker", "--version")
    if (
        read_version("jailer", "--version") != version
        or read_version("firecracker", "--snapshot-version") != SNAPSHOT_VERSION
    ):
        raise HostError(
            f"Space needs Firecracker {VERSION} with its own jailer, and this is {version or 'not it'}"
        )
    return version


def _name_for(path: str) -> str | None:
    """The release names its programs with their version and architecture."""
    match = re.fullmatch(
        rf"(?:release-[^/]+/)?(firecracker|jailer)(?:-v[\d.]+-{hardware.architecture()})?", path
    )
    return match[1] if match else None
