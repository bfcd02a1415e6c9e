"""What a stored directory holds, and which chunks make up each file."""

from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from space.model.limits import MIB
from space.storage.objects import Damaged

CHUNKS, PENDING, SWEEPS = "chunks", "pending", "sweeps"
MANIFEST_FOLDERS = ("snapshots", "templates", "environments", "volumes")
SNAPSHOTS, TEMPLATES, ENVIRONMENTS, VOLUMES = MANIFEST_FOLDERS

# About a million chunks. The largest disk, full, takes under half of this.
MAX_MANIFEST_BYTES = 128 * MIB


class Chunk(NamedTuple):
    offset: Annotated[int, Field(ge=0)]
    size: Annotated[int, Field(ge=1, le=4 * MIB)]
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class ManifestEntry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: Literal["file", "program", "directory", "link"]
    size: int = Field(0, ge=0, le=2**45)
    target: str | None = None
    chunks: list[Chunk] = []
    """In order. What lies between them is zeros."""


class DirectoryManifest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1]
    entries: dict[str, ManifestEntry]

    @model_validator(mode="after")
    def _stays_inside(self) -> Self:
        for path, entry in self.entries.items():
            parent = self.entries.get(path.rpartition("/")[0])
            if "\0" in path or {"", ".", ".."} & set(path.split("/")):
                raise ValueError("a path is not a plain relative one")
            if "/" in path and (not parent or parent.kind != "directory"):
                raise ValueError("a path is not in a directory")
            if entry.kind == "link" and "/" not in path:
                raise ValueError("a link is at the top, where the worker would follow it")
            if any(chunk.offset + chunk.size > entry.size for chunk in entry.chunks):
                raise ValueError("a chunk lies past its file's end")
        return self

    @property
    def chunks(self) -> set[str]:
        return {chunk.sha256 for entry in self.entries.values() for chunk in entry.chunks}

    @property
    def data_bytes(self) -> int:
        """Before compression, and without holes."""
        return sum(chunk.size for entry in self.entries.values() for chunk in entry.chunks)

    def encode(self) -> bytes:
        return self.model_dump_json(exclude_defaults=True).encode()

    @classmethod
    def decode(cls, raw: bytes, key: str) -> Self:
        try:
            return cls.model_validate_json(raw)
        except ValidationError as invalid:
            if any(
                error["type"] == "literal_error" and error["loc"] == ("version",)
                for error in invalid.errors()
            ):
                raise Damaged(f"{key} was stored by a later release; upgrade Space") from None
            raise Damaged(f"the manifest of {key} is damaged: {invalid.errors()[0]['msg']}") from None
