"""The calls that edit and search a guest's files, and read them by line."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from space.guest.file_limits import MAX_SKIPPED_PATHS
from space.guest.protocol import FileOp, Message, encode_inline
from space.rpc.agent.calls import unexpected_reply
from space.rpc.agent.files import FilesClient
from space.rpc.agent.replies import Edited, LinesHeader, Omissions, SkippedPath, Stopped

T = TypeVar("T")


@dataclass
class Findings(Generic[T]):
    results: list[T] = field(default_factory=list)
    stopped_by: str | None = None
    skipped: list[SkippedPath] = field(default_factory=list)
    skipped_count: int = 0
    binary_files: int = 0

    def summary(self) -> dict[str, Any]:
        return {
            "truncated": self.stopped_by is not None,
            "truncated_by": self.stopped_by,
            "skipped": [{"path": each.path, "reason": each.reason} for each in self.skipped],
            "skipped_count": max(self.skipped_count, len(self.skipped)),  # One that is killed has no counts.
        }


async def edit(
    files: FilesClient,
    path: str,
    old_text: str,
    new_text: str,
    *,
    replace_all: bool,
    encoding: str | None,
    once: str,
) -> Edited:
    """The guest applies only the first of the requests that have the same `once`, unless that is empty."""
    async with files.open_call(
        FileOp.EDIT,
        path=path,
        old_text=encode_inline(old_text.encode()),
        new_text=encode_inline(new_text.encode()),
        replace_all=replace_all,
        encoding=encoding,
        once=once,
    ) as call:
        return await call.wait_for(Edited)


async def read_lines(
    files: FilesClient, path: str, start_line: int, limit: int, max_bytes: int, encoding: str | None
) -> tuple[LinesHeader, list[str]]:
    content = bytearray()
    async with files.open_call(
        FileOp.READ_LINES,
        path=path,
        start_line=start_line,
        limit=limit,
        max_bytes=max_bytes,
        encoding=encoding,
    ) as call:
        header = await call.wait_for(LinesHeader)
        async for part in call.download():
            content += part
            if len(content) > max_bytes + 1:  # The last line's ending is not counted.
                raise unexpected_reply()
    if content.count(b"\n") > limit:
        raise unexpected_reply()
    return header, content.decode(errors="replace").split("\n")[:-1]


async def search(
    files: FilesClient, op: FileOp, kind: type[T], max_results: int, options: Message
) -> Findings[T]:
    """`options` are the handler's, in `space.guest.fs.search`."""
    async with files.open_call(op, **options) as call:
        replies = await call.gather(object, max_results + MAX_SKIPPED_PATHS + 2)
    findings = Findings[T]()
    for reply in replies:
        if isinstance(reply, kind) and len(findings.results) < max_results:
            findings.results.append(reply)
        elif isinstance(reply, SkippedPath) and len(findings.skipped) < MAX_SKIPPED_PATHS:
            findings.skipped.append(reply)
        elif isinstance(reply, Stopped):
            findings.stopped_by = reply.reason
        elif isinstance(reply, Omissions):
            findings.skipped_count, findings.binary_files = reply.skipped, reply.binary_files
        else:
            raise unexpected_reply()
    return findings
