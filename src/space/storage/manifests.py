"""What a stored directory holds, and which chunks make up each file."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from space.model.limits import MIB
from space.storage.objects import Damaged

CHUNKS, PENDING, SWEEPS = "chunks", "pending", "sweeps"
SNAPSHOTS, TEMPLATES, ENVIRONMENTS = SHELVES = ("snapshots", "templates", "environments")

CHUNK_BYTES = 512 * 1024
# A guest scatters its pages about. After 10 MB of writes, chunks of 256 KiB hold 21 MB and these 15.
MEMORY_CHUNK_BYTES = 64 * 1024
# The largest disk, full, with the largest memory takes a quarter of this.
MAX_MANIFEST_BYTES = 128 * MIB


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: Literal["file", "program", "directory", "link"]
    size: int = Field(0, ge=0, le=2**41)
    target: str | None = None
    chunk_bytes: int = Field(4096, ge=4096, le=4 * MIB)
    chunks: dict[Annotated[int, Field(ge=0)], Annotated[str, Field(pattern="^[0-9a-f]{64}$")]] = {}
    """Each one's sha256, by its position. The positions left out are zeros."""


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1]
    entries: dict[str, Entry]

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
            if max(entry.chunks, default=-1) * entry.chunk_bytes >= entry.size:
                raise ValueError("a chunk lies past its file's end")
        return self

    @property
    def chunks(self) -> set[str]:
        return {name for entry in self.entries.values() for name in entry.chunks.values()}

    @property
    def data_bytes(self) -> int:
        """Before compression, and without holes."""
        return sum(min(len(entry.chunks) * entry.chunk_bytes, entry.size) for entry in self.entries.values())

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
