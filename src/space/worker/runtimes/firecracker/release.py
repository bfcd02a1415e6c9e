"""Where Firecracker's programs come from."""

import re
from pathlib import Path

from space.images import downloads
from space.images.workshop import Workshop
from space.linux import hardware
from space.linux.commands import run
from space.model.errors import HostError

# Not 1.16, where users report hangs after a restore.
VERSION = "1.15.1"
SNAPSHOT_VERSION = "9.0.0"
SHA256 = {
    "x86_64": "d4a32ab2322d887ca1bc4a4e7afa9cc35393e6362dfc2b3becb389d362e4275a",
    "aarch64": "00654ac1e702a22744121ea9f10a4f792ebd7c3a744cba587dfac9fcb79b41a5",
}

_HINT = "The firecracker_dir setting names a directory with the release's firecracker and jailer."


def programs(workshop: Workshop) -> Path:
    """A directory that holds `firecracker` and `jailer`."""
    settings = workshop.settings
    if settings.firecracker_dir:
        return workshop.copied("firecracker", settings.firecracker_dir, _name_for)
    if not settings.firecracker_url:
        raise HostError("its download is turned off.", hint=_HINT)
    architecture = hardware.architecture()
    url = (
        f"{settings.firecracker_url.get_secret_value()}/v{VERSION}/firecracker-v{VERSION}-{architecture}.tgz"
    )
    digest = f"sha256:{SHA256[architecture]}"
    try:
        return workshop.cache.get(
            "download-firecracker",
            digest,
            f"Downloading Firecracker {VERSION}",
            lambda target: downloads.unpack_programs(url, digest, _name_for, target),
        )
    except HostError as error:
        raise HostError(f"{error.message}.", hint=f"`space setup --refresh` tries again. {_HINT}") from None


def version_of(directory: Path) -> str:
    if lacking := [name for name in ("firecracker", "jailer") if not (directory / name).is_file()]:
        raise HostError(f"its directory has no {lacking[0]}.", hint=_HINT)

    def ask(program: str, option: str) -> str:
        # Alone in a root, as under the jailer: a program that needs libraries fails here.
        said = run(["chroot", directory, f"/{program}", option], name=f"{program} {option}")
        return "".join(re.findall(r"\bv(\d\S+)", said.decode(errors="replace"))[:1])

    version = ask("firecracker", "--version")
    if ask("jailer", "--version") != version or ask("firecracker", "--snapshot-version") != SNAPSHOT_VERSION:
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
