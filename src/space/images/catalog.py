"""What set-up has made ready for the worker."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from space.installation import Installation
from space.linux import files
from space.model.digests import hex_of
from space.model.environment import Environment, MissingArtifacts, UndecodableEnvironment
from space.model.errors import HostError
from space.model.mirrors import Mirrors


@dataclass(frozen=True)
class Catalog:
    version: Literal[1]
    recipe: str
    """The digest of all of set-up's inputs. Until it changes, set-up has nothing to do."""
    environments: list[str]
    """One for each runtime that works here, the best first."""
    unavailable: dict[str, str]
    """For each other runtime, why it does not work."""
    notes: list[str]
    tags: dict[str, str]
    """Template digests by `name:tag`."""
    mirrors: Mirrors = field(default_factory=Mirrors)
    """The host's package mirrors, unless the settings name some."""


def read_catalog(installation: Installation) -> Catalog:
    try:
        return files.read_record(installation.catalog_file, Catalog)
    except FileNotFoundError:
        raise HostError(f"{installation.data_dir} has not been set up", hint="Run `space setup`.") from None


class Environments:
    """Every environment that this installation has, as `<digest>.json`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def add(self, environment: Environment) -> None:
        self._directory.mkdir(exist_ok=True)
        files.write_atomically(self.path(environment.digest), environment.encode())

    def get(self, digest: str) -> Environment:
        try:
            environment = Environment.decode(self.path(digest).read_bytes())
        except FileNotFoundError:
            raise self.absent(digest) from None
        if environment.digest != digest:
            raise UndecodableEnvironment(f"the stored environment {digest} does not match its digest")
        return environment

    def digests(self) -> list[str]:
        return [f"sha256:{path.stem}" for path in sorted(self._directory.glob("[!.]*.json"))]

    def remove(self, digest: str) -> None:
        self.path(digest).unlink()

    @staticmethod
    def absent(digest: str) -> MissingArtifacts:
        return MissingArtifacts(f"this worker has no environment {digest}")

    def path(self, digest: str) -> Path:
        return self._directory / f"{hex_of(digest)}.json"
