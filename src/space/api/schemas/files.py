"""Request and response bodies for a sandbox's files."""

import posixpath
from base64 import urlsafe_b64decode, urlsafe_b64encode
from binascii import a2b_base64
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field

from space.api.schemas.fields import PASSIVE, Body, GuestPath, UserName, guest_path
from space.guest.protocol import MAX_LISTED_FILES
from space.model import limits
from space.model.errors import InvalidRequest
from space.rpc.agent import replies

_MAX_TIMESTAMP = 2**35
_CURSOR_PREFIX = "fc1_"
_MAX_CURSOR_CHARS = 2 * limits.MAX_PATH_BYTES


class FileRequest(Body):
    synonyms: ClassVar = {"username": "user"}

    user: UserName | None = Field(None, description="By default, the template's.")


class Stat(FileRequest):
    path: GuestPath


class List(Stat):
    unsupported = ("recursive",)

    depth: int = Field(1, ge=1, le=limits.MAX_LIST_DEPTH)
    passive: bool = Field(False, description=PASSIVE)
    limit: int = Field(MAX_LISTED_FILES, ge=1, le=MAX_LISTED_FILES)
    cursor: str | None = Field(None, max_length=_MAX_CURSOR_CHARS, description="A page's `next_cursor`.")

    def after(self) -> str | None:
        if self.cursor is None:
            return None
        with suppress(ValueError):
            name = urlsafe_b64decode(self.cursor.removeprefix(_CURSOR_PREFIX)).decode(
                errors="surrogateescape"
            )
            if cursor_of(name) == self.cursor and not {"", ".", ".."} & {*name.split("/")}:
                return guest_path(name)
        raise InvalidRequest("the cursor did not come from a listing", field="cursor")


def cursor_of(after: str | None) -> str | None:
    return after and _CURSOR_PREFIX + urlsafe_b64encode(after.encode(errors="surrogateescape")).decode()


class Read(Stat):
    offset: int = Field(0, ge=0, lt=2**63)
    length: int = Field(ge=0, le=limits.MAX_INLINE_FILE_BYTES)


class Content(Body):
    path: GuestPath
    data_base64: str = Field(repr=False, examples=["aGk="])
    append: bool = False

    def data(self, max_bytes: int, used_bytes: int = 0) -> bytes:
        try:
            data = a2b_base64("".join(self.data_base64.split()), strict_mode=True)
        except ValueError:
            raise InvalidRequest("data_base64 is not base64", field="data_base64") from None
        if used_bytes + len(data) > max_bytes:
            raise InvalidRequest(
                f"over {max_bytes} bytes is too much data for JSON; PUT each file instead",
                field="data_base64",
            )
        return data


class Write(Content, FileRequest):
    parents: bool = False


class WriteBatch(FileRequest):
    entries: list[Content] = Field(max_length=limits.MAX_BATCH_FILES)
    parents: bool = False


class MakeDirectory(Stat):
    parents: bool = Field(True, description="Create missing parents, and accept an existing directory.")


class Remove(Stat):
    recursive: bool = False


class Rename(FileRequest):
    old_path: GuestPath
    new_path: GuestPath
    replace: bool = Field(True, description="If false, it fails with 409 when `new_path` exists.")


class Entry(BaseModel):
    path: str = Field(description="A byte that is not UTF-8 shows as a lone surrogate, U+DC80 to U+DCFF.")
    name: str
    file_type: Literal["file", "directory", "symlink", "other"]
    size_bytes: int
    mode: int
    modified_at: datetime | None
    owner_uid: int
    owner_gid: int
    symlink_target: str | None
    link_count: int
    leads_to_directory: bool = Field(description="Whether it is a directory, or a link to one.")

    @classmethod
    def of(cls, found: replies.FileEntry) -> "Entry":
        is_in_range = abs(found.modified_at) < _MAX_TIMESTAMP
        at = datetime.fromtimestamp(found.modified_at, UTC) if is_in_range else None
        fields: dict[str, Any] = dict(found) | {"name": posixpath.basename(found.path), "modified_at": at}
        return cls.model_construct(**fields)


class Described(BaseModel):
    entry: Entry


class Listed(BaseModel):
    entries: list[Entry]
    next_cursor: str | None = Field(description="Set if there are more entries.")


class Written(BaseModel):
    bytes_written: int


class BatchWritten(BaseModel):
    files_written: int
