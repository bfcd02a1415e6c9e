"""The execution environment: all that must be the same for a snapshot to restore."""

from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from space.model.digests import DIGEST_PATTERN, canonical, digest_of
from space.model.errors import FailedPrecondition
from space.model.runtimes import Isolation

Digest = Annotated[str, Field(pattern=DIGEST_PATTERN)]


class UndecodableEnvironment(FailedPrecondition):
    """It is not an environment that this release understands."""


class MissingArtifacts(FailedPrecondition):
    """A file that the environment names is absent here, or has other content."""


class UnauthorizedEnvironment(FailedPrecondition):
    """This node may not run it."""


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


class SnapshotProfile(_Value):
    format: str
    cpu_features: tuple[str, ...]


class Environment(_Value):
    """Any change to these fields, or to those of their parts, needs a new `schema_version`."""

    schema_version: Literal[1]
    host: Platform
    runtime: RuntimeBinding
    guest: Platform
    boot: BootProfile
    isolation: Isolation
    snapshot: SnapshotProfile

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
