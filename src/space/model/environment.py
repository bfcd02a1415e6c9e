"""The execution environment: all that must be the same for a snapshot to restore."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from space.model.digests import DIGEST_PATTERN, canonical, digest_of
from space.model.errors import FailedPrecondition
from space.model.runtimes import Isolation

Digest = Annotated[str, Field(pattern=DIGEST_PATTERN)]


class UnusableEnvironment(FailedPrecondition):
    """One of the three checks has failed. The detail `reason` says which, in other processes too."""

    reason: ClassVar[str]

    def __init__(self, message: str, /) -> None:
        super().__init__(message, reason=self.reason)


class UndecodableEnvironment(UnusableEnvironment):
    """The document is not an environment that this release understands."""

    reason = "undecodable"


class MissingArtifacts(UnusableEnvironment):
    """A file that the environment names is absent here, or has other content."""

    reason = "artifacts"


class UnauthorizedEnvironment(UnusableEnvironment):
    """This node may not run the environment."""

    reason = "unauthorized"


class OperatingSystem(StrEnum):
    LINUX = "linux"
    WINDOWS = "windows"
    MACOS = "macos"


class _Value(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)


class Platform(_Value):
    os: OperatingSystem
    architecture: Literal["x86_64", "aarch64"]


class RuntimeBinding(_Value):
    name: str
    version: str
    binaries: Digest
    """The artifact that holds the runtime's programs and their libraries."""


class BootProfile(_Value):
    """A runtime that brings its own kernel has neither `kernel` nor `initramfs`."""

    kernel: Digest | None
    initramfs: Digest | None
    system_image: Digest
    arguments: tuple[str, ...]


class SnapshotHost(_Value):
    """What KVM's saved state depends on."""

    cpu_vendor: str
    cpu_model: str
    kernel: str
    """The series, such as 6.12. Its updates do not count as another kernel."""

    @property
    def description(self) -> str:
        return f"Linux {self.kernel} on {self.cpu_vendor} {self.cpu_model}"


class SnapshotProfile(_Value):
    format: str
    cpu_features: tuple[str, ...]
    """What a host's processor must have. An emulated guest needs nothing of it."""
    host: SnapshotHost | None = Field(default=None, exclude_if=lambda host: host is None)
    """The only kind of host that may restore it. Schema 2 has this, and schema 1 does not."""


class Environment(_Value):
    """Any change to these fields, or to those of their parts, needs a new `schema_version`."""

    schema_version: Literal[1, 2]
    host: Platform
    runtime: RuntimeBinding
    guest: Platform
    boot: BootProfile
    isolation: Isolation
    snapshot: SnapshotProfile

    @model_validator(mode="after")
    def _matches_its_schema(self) -> Self:
        if (self.schema_version == 2) != (self.snapshot.host is not None):
            raise ValueError("schema_version 2 needs snapshot.host, and schema_version 1 has none")
        return self

    @property
    def digest(self) -> str:
        return digest_of(self.model_dump(mode="json"))

    @property
    def artifacts(self) -> list[str]:
        named = (self.runtime.binaries, self.boot.kernel, self.boot.initramfs, self.boot.system_image)
        return [digest for digest in named if digest]

    def encode(self) -> bytes:
        return canonical(self.model_dump(mode="json"))

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        try:
            return cls.model_validate_json(raw)
        except ValidationError as invalid:
            # Another schema explains every other complaint, so it comes first.
            problem = min(invalid.errors(), key=lambda error: error["loc"] != ("schema_version",))
            where = ".".join(map(str, problem["loc"])) or "the document"
            raise UndecodableEnvironment(
                f"cannot decode the environment: {where}: {problem['msg']}"
            ) from None


@dataclass(frozen=True)
class HostCapabilities:
    """What a host is, and what its operator lets it run."""

    platform: Platform
    cpu_features: frozenset[str]
    snapshot_host: SnapshotHost
    min_isolation: Isolation
    snapshot_formats: Mapping[str, tuple[str, ...]]
    """The formats of each runtime that the host may run."""

    def authorize(self, environment: Environment) -> None:
        host, name, snapshot = environment.host, environment.runtime.name, environment.snapshot
        if host != self.platform:
            why = f"it is for a {host.os} host on {host.architecture}"
        elif environment.guest.os is not OperatingSystem.LINUX:
            why = f"there is no adapter for a {environment.guest.os} guest"
        elif name not in self.snapshot_formats:
            why = f"runtime {name} is not enabled"
        elif snapshot.format not in self.snapshot_formats[name]:
            why = f"its {name} adapter does not know the snapshot format {snapshot.format}"
        elif not environment.isolation.is_at_least(self.min_isolation):
            why = f"it is {environment.isolation}, and min_isolation is {self.min_isolation}"
        elif snapshot.host and snapshot.host != self.snapshot_host:
            why = (
                f"its snapshots need {snapshot.host.description}, "
                f"and this is {self.snapshot_host.description}. "
                "`space start` boots a suspended sandbox here with its files and without its processes. "
                "To restore the memory too, use a host with that kernel and processor"
            )
        elif missing := sorted(set(snapshot.cpu_features) - self.cpu_features):
            why = f"the processor lacks {', '.join(missing[:8])}"
        else:
            return
        raise UnauthorizedEnvironment(f"this node may not run the environment: {why}")
